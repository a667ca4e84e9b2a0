"""Chooses an engine for each chunk of clients, by a rule that never looks at a clock."""

import warnings
from collections.abc import Callable, Sequence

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

_TOGETHER: dict[str, Callable[[Loop, Sequence[Tensor]], Together]] = {"stacked": Stacked, "vmap": Vmapped}
_WIDE_BATCH = 512  # rows at which one client's batch already keeps a core busy, and padding would only cost
_SMALL_MODEL = 50_000  # parameters up to which vmap beats the loop on a CPU
_FEW_FOR_VMAP = 4


class Chooser:
    """Runs `LocalTraining` on the engine that the host asks for, and notes which that was and why."""

    def __init__(self, network: Network, host: Host, training: LocalTraining) -> None:
        self.host, self.loop = host, Loop(network, host, training)
        self._made: dict[tuple[str, object], Together | str] = {}
        self._convolves = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in network.template.modules())

    def __call__(self, assignment: Assignment) -> Outcome:
        obstacles = []
        for name in {"auto": _TOGETHER, "loop": ()}.get(self.host.engine, [self.host.engine]):
            try:
                outcome = self._run(name, assignment)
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

    def _run(self, name: str, assignment: Assignment) -> Outcome:
        try:
            data = SideBySide(assignment.data)
            if self.host.engine == "auto":
                self._require_gain(name, data)
            return self._engine(name, data)(assignment, data)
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

    def _engine(self, name: str, data: SideBySide) -> Together:
        if (name, data.layout) not in self._made:
            self._made[name, data.layout] = self._make(name, data.largest)
        if isinstance(made := self._made[name, data.layout], str):
            raise Unfit(made)
        return made

    def _make(self, name: str, example: Sequence[Tensor]) -> Together | str:
        """Gives an engine, or the reason that there is none."""
        try:
            with randomness.borrowed_globals(0, self.host.device), warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop anyway
                require_agreement(engine := _TOGETHER[name](self.loop, example), self.loop, example)
                return engine
        except Exception as error:
            return str(error) if isinstance(error, Unfit) else _failure(error)


def _failure(error: Exception) -> str:
    return f"it failed with {type(error).__name__}: {next(iter(str(error).splitlines()), '')[:120]}"
