"""What the engines that train many clients at once have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hansa import randomness
from hansa.core.blocks import Block
from hansa.data.clients import as_tensors
from hansa.local import optimizers
from hansa.local.assignment import Assignment, Outcome, Unfit
from hansa.local.descent import ELEMENTWISE
from hansa.local.loop import Loop
from hansa.local.timetable import Lesson, Timetable


class Models(Protocol):
    """The models of a chunk of clients."""

    def learn(self, lesson: Lesson) -> Tensor:
        """Takes a step at the first clients, and returns their losses."""

    def changes(self) -> dict[str, Block]: ...


class Together(ABC):
    """Takes its settings from the loop that it must agree with."""

    def __init__(self, loop: Loop) -> None:
        self.network, self.training, self.loss = loop.network, loop.training, loop.loss
        self.device, self.sgd_rate = loop.host.device, loop.sgd_rate
        if type(optimizer := loop.trial_optimizer) not in ELEMENTWISE or optimizers.has_hooks(optimizer):
            raise Unfit(f"this {type(optimizer).__name__} is not known to treat each weight alone")
        if any(
            parameter.dtype not in (torch.float32, torch.float64) for parameter in self.network.template.parameters()
        ):
            raise Unfit("the model is not in float32 or float64")
        if self.training.collate:
            raise Unfit("batches are made by a `collate` function")

    @abstractmethod
    def models(self, assignment: Assignment, timetable: Timetable) -> Models: ...

    def __call__(self, assignment: Assignment, data: Sequence[Sequence[Tensor]]) -> Outcome:
        order = np.argsort([-tensors[0].shape[0] for tensors in data], kind="stable")
        if (order == np.arange(len(order))).all():
            return self._train(assignment, data)
        outcome = self._train(assignment.take(order.tolist()), [data[position] for position in order])
        return outcome.take(order.argsort().tolist())

    def _train(self, assignment: Assignment, data: Sequence[Sequence[Tensor]]) -> Outcome:
        timetable = Timetable(self.training, data, assignment.keys, self.device)
        models = self.models(assignment, timetable)
        loss = torch.zeros(len(data), device=self.device)
        for lesson in timetable:
            loss[: len(lesson.sizes)] += models.learn(lesson) * torch.from_numpy(lesson.sizes).to(self.device)
        counts = np.stack([timetable.rows, timetable.steps, timetable.seen]).astype(np.float32)
        examples, steps, seen = torch.from_numpy(counts).to(self.device)
        return Outcome(models.changes(), examples, steps, loss / seen.clamp(min=1))


@contextmanager
def drawing_nothing(what: str) -> Iterator[None]:
    """Only the loop seeds the global generators for each client, so only it may run code that draws from them."""
    before = randomness.global_states()
    yield
    if randomness.global_states() != before:
        raise Unfit(f"{what} draws random numbers")


Layout = tuple[tuple[torch.dtype, torch.Size], ...]


def side_by_side(data: Sequence[Any]) -> tuple[list[Sequence[Tensor]], Layout]:
    """Views each client's data as `(*inputs, labels)` tensors, and gives the type of a row, which must be common."""
    tensors: list[Any] = [as_tensors(item) for item in data]
    if not all(isinstance(parts, tuple | list) and all(isinstance(p, Tensor) for p in parts) for parts in tensors):
        raise Unfit("the data is not a tuple of tensors or a TensorDataset")
    layouts = {tuple((part.dtype, part.shape[1:]) for part in parts) for parts in tensors if parts[0].shape[0]}
    if len(layouts) > 1:
        raise Unfit("the clients' rows differ in shape or dtype")
    return tensors, next(iter(layouts), ())
