"""Tries a fast engine against the loop, as tracing and `vmap` can both lose what a model does on the side."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hansa.core.steps import Chunk
from hansa.local.assignment import Assignment, Unfit
from hansa.local.batches import batch_loss
from hansa.local.loop import Loop, afresh
from hansa.local.network import Replica
from hansa.local.sgd import Sgd
from hansa.local.together import SideBySide, Together

_ROWS, _RATE = 8, 0.01


def require_agreement(engine: Together, loop: Loop, example: Sequence[Tensor]) -> None:
    """Takes two steps of plain SGD on each, with some of one client's rows."""
    rows = torch.linspace(0, len(example[0]) - 1, 2 * _ROWS).long()
    data = tuple(part[rows].nan_to_num(0, 0, 0) for part in example)
    _require_no_side_effect(loop, data)
    network, engine, loop = loop.network, copy.copy(engine), copy.copy(loop)
    engine.training = loop.training = replace(
        loop.training, epochs=1, steps=None, batch_size=_ROWS, precision="float32"
    )
    engine.sgd_rate = loop.sgd_rate = _RATE
    engine.sgd = dict.fromkeys(network.trainable, Sgd(_RATE))
    start = {name: t.to(engine.device) for name, t in (network.weights | network.buffers | network.personal).items()}
    assignment = Assignment(Chunk(loop.host, [0, 0]), [data] * 2, np.arange(2), start, {})
    found, expected = engine(assignment, SideBySide(assignment.data)).changes, loop(assignment).changes
    for name, change in expected.items():
        if (
            change.dense.numel()
            and (found[name].dense - change.dense).abs().max() > change.dense.abs().max() / 50 + 1e-6
        ):
            raise Unfit(f"in a trial it gave another `{name}` than the loop")


def _require_no_side_effect(loop: Loop, batch: Sequence[Tensor]) -> None:
    """A counter, say, may matter only after many steps."""
    model, loss = Replica(loop.network.template, loop.host.device).model.train(), afresh(loop.initial_loss)
    watched = {"model": model} | ({"loss": loss} if isinstance(loss, nn.Module) else {})
    # The model's buffers are each client's own, and the loss's would be shared.
    before = {name: _attributes(module, with_writes=name == "loss") for name, module in watched.items()}
    batch_loss(model, loss, [part.to(loop.host.device) for part in batch])
    for name, module in watched.items():
        after = _attributes(module, with_writes=name == "loss")
        if [(id(held), mark) for held, mark in before[name]] != [(id(held), mark) for held, mark in after]:
            raise Unfit(f"the {name} changes its own attributes as it runs")


def _attributes(module: nn.Module, *, with_writes: bool) -> list[tuple[object, int]]:
    """Gives each with a number that changes when it grows, or perhaps when it is written to."""

    def mark(held: object) -> int:
        if isinstance(held, Tensor):
            return held._version * with_writes
        return len(held) if isinstance(held, list | dict | set | deque) else 0

    owned = (held for layer in module.modules() for held in (*vars(layer).values(), *layer._buffers.values()))
    return [(held, mark(held)) for held in owned]
