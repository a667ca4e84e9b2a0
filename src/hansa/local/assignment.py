"""What an engine is given for a chunk of clients, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hansa.core.blocks import Block
from hansa.core.steps import Chunk
from hansa.local.batches import Indices
from hansa.local.changes import Parts
from hansa.local.optimizers import OptimizerState, Weights


@dataclass(frozen=True)
class Assignment:
    """A model's tensors are in `shared` if all clients start from the same, else in `own`, with an axis of clients."""

    chunk: Chunk
    data: Sequence[Any]
    keys: Indices
    shared: Weights
    own: Weights
    factor: float = 1.0  # on the learning rate
    correction: Weights = field(default_factory=dict)  # added to every gradient; has an axis of clients
    optimizer_state: OptimizerState | None = None  # every step starts from it
    own_optimizers: Sequence[OptimizerState] = ()  # each client goes on from its own

    def start(self, position: int) -> Weights:
        return self.shared | at(self.own, position)

    def stacked_start(self, name: str) -> Tensor:
        return self.own[name] if name in self.own else self.shared[name].expand(len(self.chunk), *self.shape(name))

    def shape(self, name: str) -> torch.Size:
        return self.own[name].shape[1:] if name in self.own else self.shared[name].shape

    def take(self, positions: list[int]) -> Assignment:
        return replace(
            self,
            chunk=Chunk(self.chunk.host, [self.chunk.clients[position] for position in positions]),
            data=[self.data[position] for position in positions],
            keys=self.keys[positions],
            own=at(self.own, positions),
            correction=at(self.correction, positions),
        )


def at(stacked: Weights, positions: int | slice | list[int]) -> Weights:
    return {name: tensor[positions] for name, tensor in stacked.items()}


@dataclass(frozen=True)
class Outcome:
    """Everything has an axis of clients. A change is the initial value less the trained one."""

    changes: dict[str, Block]
    examples: Tensor
    steps: Tensor
    loss: Tensor  # the mean over the examples visited
    metrics: Sequence[dict[str, Tensor]] | None = None
    optimizers: Sequence[OptimizerState | None] = ()

    @staticmethod
    def idle(assignment: Assignment) -> Outcome:
        """For clients that take no step."""
        size, starts = len(assignment.chunk), assignment.start(0)
        changes = {name: Block(torch.zeros_like(start).expand(size, *start.shape)) for name, start in starts.items()}
        zeros = torch.zeros(size, device=assignment.chunk.host.device)
        return Outcome(changes, zeros, zeros, zeros)

    @staticmethod
    def joined(parts: Sequence[Outcome], places: Sequence[Tensor]) -> Outcome:
        """`places` says where in the whole each part's clients are."""
        changes: dict[str, Block] = {name: Parts([p.changes[name] for p in parts], places) for name in parts[0].changes}
        back = torch.cat(list(places)).argsort()
        examples, steps, loss = torch.cat([torch.stack([p.examples, p.steps, p.loss]) for p in parts], 1)[:, back]
        return Outcome(changes, examples, steps, loss)


Engine: TypeAlias = Callable[[Assignment], Outcome]


class Unfit(Exception):
    """An engine cannot run this job. The message says why."""


def buffer_change(start: Tensor, end: Tensor) -> Tensor:
    """Subtracts, but lets a buffer hold infinities, as masks and running extremes do. See `changed_buffer`."""
    return torch.where(start.to(end.dtype) == end, 0, _finite(start) - end)


def changed_buffer(start: Tensor, change: Tensor) -> Tensor:
    end = _finite(start) - change
    # Rounding must not turn a variance that fell to zero into a negative one.
    end = end.masked_fill(end.abs() < 8 * torch.finfo(end.dtype).eps * _finite(start).abs(), 0)
    return torch.where(change == 0, start, end)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)
