"""An exchange: the server sends one message, each client works, and their values are reduced to one reply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from hansa import tree
from hansa.core import types
from hansa.core.columns import Column, Listed, Same, to_device
from hansa.core.conform import conform
from hansa.core.graph import Guard, Node
from hansa.core.steps import Chunk, Host, Step
from hansa.core.types import OpaqueType
from hansa.randomness import CPU

# Some clients, and for each of the exchange's `reads` their values.
Group = tuple[Sequence[int], Sequence[Sequence[Any]]]


@dataclass
class Reply:
    """What any number of clients give back. Only `kept` and `absent` grow with their number."""

    totals: list[Any]
    kept: dict[int, list[Any]] = field(default_factory=dict)
    absent: dict[int, str] = field(default_factory=dict)  # why a client is not in the totals
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Exchange:
    prepare: tuple[Node, ...]  # the server's steps before it
    message: tuple[Node, ...]  # what every client receives
    reads: tuple[Node, ...]  # what each client already holds
    work: tuple[Node, ...]  # the clients' steps
    reductions: tuple[Node, ...]  # all that leaves a client
    keeps: tuple[Node, ...]  # what each client holds on to

    @cached_property
    def footprint(self) -> int:
        """The bytes of a client's largest value, from which a runtime sizes its chunks."""
        return max((types.nbytes(node.member) or 0 for node in self.reads + self.work), default=0)

    @cached_property
    def steps(self) -> list[Step]:
        return [node.op for node in self.work if isinstance(node.op, Step)]

    def serve(self, host: Host, message: Sequence[Any], groups: Iterable[Group]) -> Reply:
        """Runs the clients' side, one group at a time, and accumulates as it goes."""
        message = to_device(list(message), host.device)
        reply = Reply([to_device(node.op.zero(), host.device) for node in self.reductions])
        for clients, held in groups:
            chunk = Chunk(host, clients)
            columns: dict[Node, Column] = {
                node: Same(value, len(chunk)) for node, value in zip(self.message, message, strict=True)
            }
            columns |= {node: _checked(chunk, node, values) for node, values in zip(self.reads, held, strict=True)}
            self._work(chunk, columns, reply)
        reply.totals, reply.notes = to_device(reply.totals, CPU), dict(host.notes)
        return reply

    def _work(self, chunk: Chunk, columns: dict[Node, Column], reply: Reply) -> None:
        for node in self.work:
            if not isinstance(node.op, Guard):
                columns[node] = node.op.many(chunk, *(columns[source] for source in node.inputs))
            elif not all(passed := columns[node.inputs[0]].stacked().tolist()):
                reply.absent |= {
                    client: node.op.reason for client, ok in zip(chunk.clients, passed, strict=True) if not ok
                }
                if not (staying := [position for position, ok in enumerate(passed) if ok]):
                    return
                chunk = Chunk(chunk.host, [chunk.clients[position] for position in staying])
                columns = {source: column.take(staying) for source, column in columns.items()}
        for position, node in enumerate(self.reductions):
            reply.totals[position] = node.op.accumulate(chunk, reply.totals[position], columns[node.inputs[0]])
        if self.keeps:
            for client, *values in zip(chunk.clients, *(columns[node].each() for node in self.keeps), strict=True):
                reply.kept[client] = tree.map(_own_copy, values)

    def merge(self, replies: Sequence[Reply]) -> Reply:
        """Joins replies in the order given, never that of arrival, so that float sums repeat bit for bit."""
        merged, *others = replies
        for other in others:
            parts = zip(self.reductions, merged.totals, other.totals, strict=True)
            merged.totals = [node.op.merge(total, part) for node, total, part in parts]
            merged.kept |= other.kept
            merged.absent |= other.absent
            merged.notes = other.notes | merged.notes
        return merged


def _checked(chunk: Chunk, node: Node, values: Sequence[Any]) -> Column:
    if isinstance(node.member, OpaqueType):
        return Listed(values)
    what = getattr(node.op, "name", "value")
    return Listed(
        [
            conform(node.member, value, f"client {chunk.host.name(client)}'s `{what}`", chunk.host.device)
            for client, value in zip(chunk.clients, values, strict=True)
        ]
    )


def _own_copy(leaf: Any) -> Any:
    """A client's slice of a stacked tensor would keep the whole chunk alive."""
    return leaf.to(CPU, copy=True) if isinstance(leaf, torch.Tensor) else leaf
