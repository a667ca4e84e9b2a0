"""Chooses an engine for each chunk of clients, by a rule that never looks at a clock."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from torch import Tensor, nn

from hansa import randomness
from hansa.core.steps import Host
from hansa.errors import InputError
from hansa.local.assignment import Assignment, Outcome, Unfit
from hansa.local.loop import Loop
from hansa.local.network import Network
from hansa.local.stacked import Stacked
from hansa.local.together import SideBySide, Together
from hansa.local.training import LocalTraining
from hansa.local.trial import require_agreement
from hansa.local.vmapped import Vmapped

T = TypeVar("T")

_TOGETHER: dict[str, Callable[[Loop, Sequence[Tensor]], Together]] = {"stacked": Stacked, "vmap": Vmapped}
_WIDE_BATCH = 512  # rows at which one client's batch already keeps a core busy, and padding would only cost
_SMALL_MODEL = 50_000  # parameters up to which vmap beats the loop on a CPU
_FEW_FOR_VMAP = 4


class Chooser:
    """Runs `LocalTraining` on the engine that the host asks for, and notes which that was and why."""

    def __init__(self, network: Network, host: Host, training: LocalTraining) -> None:
        self.host, self.loop = host, Loop(network, host, training)
        self._found: dict[object, Any] = {}
        self._convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in network.template.modules())

    def __call__(self, assignment: Assignment) -> Outcome:
        obstacles, side_by_side = [], cache(partial(SideBySide, assignment.data))
        for name in {"auto": _TOGETHER, "loop": ()}.get(self.host.engine, [self.host.engine]):
            try:
                outcome = self._run(name, assignment, side_by_side)
            except Unfit as obstacle:
                obstacles.append(f"not {name}: {obstacle}")
            else:
                self.host.notes["engine"] = "; ".join([name, *obstacles])
                return outcome
        outcome = self.loop(assignment)  # first, as a fault in a client's data is better told by the loop
        if self.host.engine in _TOGETHER and outcome.examples.any():
            raise InputError(f'the engine is {obstacles[0].replace(":", ", because", 1)}; use engine="auto"')
        self.host.notes["engine"] = "; ".join(["loop", *obstacles])
        return outcome

    def _run(self, name: str, assignment: Assignment, side_by_side: Callable[[], SideBySide]) -> Outcome:
        try:
            data, is_auto = side_by_side(), self.host.engine == "auto"
            if is_auto:
                self._require_gain(name, data)
            engine = self._once((name, data.layout), lambda: _TOGETHER[name](self.loop, data.largest))
            if is_auto and engine.fitting(int(data.rows.max())) < 2:
                raise Unfit("one client's tensors fill the cache")
            self._once(engine, lambda: require_agreement(engine, self.loop, data.largest))
            return engine(assignment, data)
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(_failure(error)) from error

    def _require_gain(self, name: str, data: SideBySide) -> None:
        on_cpu, largest = self.host.device.type == "cpu", data.rows.max()
        if on_cpu and min(largest, self.loop.training.batch_size or largest) > _WIDE_BATCH:
            raise Unfit("batches are large")
        if len(data.rows) < (_FEW_FOR_VMAP if name == "vmap" else 2):
            raise Unfit("too few clients run together")
        if name == "vmap" and on_cpu and (self._convolves or self.loop.network.size > _SMALL_MODEL):
            raise Unfit("on a CPU it is slower than the loop for such a model")

    def _once(self, key: object, attempt: Callable[[], T]) -> T:
        """Remembers what an attempt gave, or why it failed."""
        if key not in self._found:
            try:
                with randomness.borrowed_globals(0, self.host.device), warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop anyway
                    self._found[key] = attempt()
            except Exception as error:
                self._found[key] = str(error) if isinstance(error, Unfit) else _failure(error)
        if isinstance(found := self._found[key], str):
            raise Unfit(found)
        return found


def _failure(error: Exception) -> str:
    return f"it failed with {type(error).__name__}: {next(iter(str(error).splitlines()), '')[:120]}"
