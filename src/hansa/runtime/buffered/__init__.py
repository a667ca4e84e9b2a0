"""The timeline of buffered rounds: clients work at their own pace, and a round ends when enough have finished."""

from hansa.core.cohort import Runtime
from hansa.errors import InputError
from hansa.runtime.buffered.filling import Filling, Limits
from hansa.runtime.buffered.real import RealFilling
from hansa.runtime.buffered.simulated import SimulatedFilling
from hansa.runtime.coordinator import Coordinator
from hansa.runtime.simulator import Simulator

__all__ = ["Limits", "filling_for"]


def filling_for(sites: Runtime, seed: int, limits: Limits) -> Filling:
    if isinstance(sites, Simulator):
        return SimulatedFilling(sites, seed, limits)
    if isinstance(sites, Coordinator):
        return RealFilling(sites, seed, limits)
    raise InputError(f"FedBuff needs a hansa.Simulator or a hansa.Coordinator, not a {type(sites).__name__}")
