"""The clients' side of a round, as the author of an algorithm sees it while the round is traced."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch import nn

from hansa.core import operators
from hansa.core.computation import accepted
from hansa.core.operators import BOOL
from hansa.core.state import key, round_number, state
from hansa.core.steps import Host
from hansa.core.types import CLIENTS, SERVER, AtClients, TensorType
from hansa.core.value import Value, apply, value, zip_at
from hansa.errors import InputError, require_between
from hansa.local.assignment import Engine
from hansa.local.engines import Chooser
from hansa.local.loop import ByHand, Gradient
from hansa.local.network import Network
from hansa.local.optimizers import Schedule, initial_state
from hansa.local.steps import Train
from hansa.local.training import LocalTraining

Training: TypeAlias = LocalTraining | Callable[[nn.Module, Any], Any]


def require_training(name: str, given: object) -> None:
    if not (isinstance(given, LocalTraining) or callable(given)):
        raise InputError(f"`{name}` must be a hansa.LocalTraining or a function of (model, data), not {given!r}")


@dataclass(frozen=True)
class Trained:
    """What local training gave, at the clients. `update`, `buffers` and `personal` are initial less trained values."""

    update: Value
    buffers: Value
    personal: Value
    examples: Value
    steps: Value
    loss: Value
    metrics: Value


@dataclass
class Client:
    """A model and data at each client. A client with no examples, or a result that is not finite, leaves the round."""

    network: Network
    training: Training
    data: Value
    server_weights: Value
    buffers: Value
    personal: Value
    weighted: bool = True

    def train(
        self, weights: Value, *, correction: Value | None = None, optimizer_state: Value | None = None
    ) -> Trained:
        """Trains from some weights.

        `correction` is added to every gradient. With an `optimizer_state`, every step starts from that state.
        """
        options = {"correction": correction, "optimizer_state": optimizer_state}
        given = {name: option for name, option in options.items() if option is not None}
        if not given and not isinstance(self.training, LocalTraining):
            return self._run(partial(ByHand, train=self.training), weights, None)
        if self.settings.keep_optimizer:
            initial = initial_state(self.settings.optimizer, self.network.parameters)
            self._optimizer = state("own_optimizer", initial, CLIENTS)
            given["own_optimizers"] = self._optimizer.value
        if self.settings.schedule:
            given["factor"] = self.factor
        return self._run(partial(Chooser, training=self.settings), weights, self.settings, **given)

    def gradient(self, weights: Value) -> Trained:
        """Gives, as the update, the gradient of the mean loss over all of a client's rows."""
        once = replace(self.settings, epochs=1, steps=None)
        return self._run(partial(Gradient, training=once), weights, once)

    def weight(self, trained: Trained) -> Value:
        """Gives each client's weight in a mean."""
        return trained.examples if self.weighted else value(1.0, CLIENTS)

    @property
    def settings(self) -> LocalTraining:
        if not isinstance(self.training, LocalTraining):
            raise InputError("this algorithm changes the local steps, so `train` must be a hansa.LocalTraining")
        return self.training

    @cached_property
    def factor(self) -> Value:
        """This round's factor on the local learning rate."""
        return operators.broadcast(scheduled(self.settings.schedule))

    def _run(
        self,
        make_engine: Callable[[Network, Host], Engine],
        weights: Value,
        training: LocalTraining | None,
        **options: Value,
    ) -> Trained:
        step = Train(self.network, make_engine, training, tuple(options))
        weights = accepted(AtClients(self.network.weights), weights, "the weights to train")
        given = {"weights": weights, "buffers": self.buffers, "personal": self.personal, "data": self.data}
        result = apply(step, [zip_at(given | {"key": key(CLIENTS)} | options, CLIENTS)], step.returns)
        trained = Trained(*islice(result, len(fields(Trained))))
        if "own_optimizers" in options:
            self._optimizer.set(result["optimizer"])
        has_examples = operators.map(lambda examples: examples > 0, trained.examples, returns=BOOL, batched=True)
        operators.require(has_examples, "no examples")
        operators.require(operators.is_finite([trained.update, trained.buffers, trained.personal]), "update not finite")
        if training:  # a coordinator would refuse it, and a simulation must count the same clients
            operators.require(operators.is_finite(trained.loss), "loss not finite")
        return trained


ClientWork: TypeAlias = Callable[[Client, Value], Trained]


def scheduled(schedule: Schedule | None) -> Value:
    """Gives this round's factor on a learning rate, at the server."""
    if schedule is None:
        return value(torch.tensor(1.0, dtype=torch.float64), SERVER)

    def factor(round: torch.Tensor) -> float:
        require_between(f"schedule({int(round)})", found := schedule(int(round)), 0)
        return float(found)

    return operators.map(factor, round_number(), returns=TensorType(torch.float64))
