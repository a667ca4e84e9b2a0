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
from hansa.local.batches import Indices
from hansa.local.descent import ELEMENTWISE
from hansa.local.loop import Loop
from hansa.local.network import hooks_of
from hansa.local.timetable import Lesson, Timetable


class SideBySide:
    """Each client's data as `(*inputs, labels)` tensors. `layout` is the type of a row, which all must share."""

    def __init__(self, data: Sequence[Any]) -> None:
        self.tensors: list[Any] = [as_tensors(item) for item in data]
        try:
            described = [[(part.dtype, part.shape) for part in parts] for parts in self.tensors]
        except (TypeError, AttributeError):
            raise Unfit("the data is not a tuple of tensors or a TensorDataset") from None
        self.rows: Indices = np.array([parts[0][1][0] for parts in described])
        distinct = {tuple(parts) for parts in described if parts[0][1][0]}
        layouts = {tuple((dtype, shape[1:]) for dtype, shape in parts) for parts in distinct}
        if len(layouts) != 1:
            raise Unfit("the clients' rows differ in shape or dtype" if layouts else "no client has examples")
        self.layout = layouts.pop()

    @property
    def largest(self) -> Sequence[Tensor]:
        return self.tensors[self.rows.argmax()]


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
        if self.sgd_rate is None:
            optimizer = optimizers.trial(self.training.optimizer, loop.parameters)
            if type(optimizer) not in ELEMENTWISE or optimizers.has_hooks(optimizer):
                raise Unfit(f"this {type(optimizer).__name__} is not known to treat each weight alone")
        if any(
            parameter.dtype not in (torch.float32, torch.float64) for parameter in self.network.template.parameters()
        ):
            raise Unfit("the model is not in float32 or float64")
        if any(hooks for parameter in self.network.template.parameters() for hooks in hooks_of(parameter)):
            raise Unfit("a parameter has a hook")
        if self.training.keep_optimizer:
            raise Unfit("each client keeps its optimizer")
        if self.training.collate:
            raise Unfit("batches are made by a `collate` function")

    @abstractmethod
    def models(self, assignment: Assignment, timetable: Timetable) -> Models: ...

    def __call__(self, assignment: Assignment, data: SideBySide) -> Outcome:
        order = np.argsort(-data.rows, kind="stable")
        if (order == np.arange(len(order))).all():
            return self._train(assignment, data.tensors, data.rows)
        tensors = [data.tensors[position] for position in order]
        return self._train(assignment.take(order.tolist()), tensors, data.rows[order]).take(order.argsort().tolist())

    def _train(self, assignment: Assignment, data: Sequence[Sequence[Tensor]], rows: Indices) -> Outcome:
        timetable = Timetable(self.training, data, rows, assignment.keys, self.device)
        models = self.models(assignment, timetable)
        loss = torch.zeros(len(data), device=self.device)
        for lesson in timetable:
            loss[: len(lesson.sizes)].addcmul_(models.learn(lesson), torch.from_numpy(lesson.sizes).to(loss))
        counts = np.stack([rows, timetable.steps, np.maximum(timetable.seen, 1)]).astype(np.float32)
        examples, steps, seen = torch.from_numpy(counts).to(self.device)
        return Outcome(models.changes(), examples, steps, loss / seen)


@contextmanager
def drawing_nothing(what: str) -> Iterator[None]:
    """Only the loop seeds the global generators for each client, so only it may run code that draws from them."""
    before = randomness.global_states()
    yield
    if randomness.global_states() != before:
        raise Unfit(f"{what} draws random numbers")
