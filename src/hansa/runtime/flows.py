"""Derives a manifest's flows from computations."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from hansa.core import types
from hansa.core.computation import Computation
from hansa.core.exchange import Exchange
from hansa.core.graph import Node
from hansa.core.plain import require_plain
from hansa.core.types import StructType, Type
from hansa.manifest import Flow
from hansa.wire.codec import Parcel
from hansa.wire.limits import MAX_UNSIZED

RECEIPT = Flow("every step", "a code for how the step went, and the number of any state kept", "two integers", 64)


@dataclass(frozen=True)
class Step:
    """An exchange as a site offers it. `data` is the node that stands for the site's own data."""

    name: str
    exchange: Exchange
    data: Node | None
    flows: tuple[Flow, ...]


def steps_of(computations: Mapping[str, Computation], at_most: bool = False) -> Iterator[Step]:
    """A computation's last argument at the clients is taken for the site's data."""
    for purpose, computation in computations.items():
        data = next((node for node in reversed(computation.inputs) if node.per_client), None)
        exchanges = computation.plan.exchanges
        for number, exchange in enumerate(exchanges, 1):
            name = f"{purpose}, step {number} of {len(exchanges)}" if len(exchanges) > 1 else purpose
            for node in (*exchange.message, *exchange.keeps):
                require_plain(node.member)
            yield Step(name, exchange, data, tuple(_flow(name, node, at_most) for node in exchange.reductions))


def flows_of(computations: Mapping[str, Computation], *, at_most: bool = False) -> tuple[Flow, ...]:
    """Lists all that a site sends for computations, which are named by their purpose.

    With `at_most`, the computations are the largest that will be run, and the flows cover smaller ones too.
    """
    return RECEIPT, *(flow for step in steps_of(computations, at_most) for flow in step.flows)


def most_bytes(members: Iterable[Type]) -> int:
    """Bounds the size of values as messages of their own. It is exact for types that fix every shape."""
    return sum(map(_most_bytes, members))


def _most_bytes(type_: Type) -> int:
    fixed = [types.tensors(leaf)[0] for leaf in types.leaves(type_) if types.is_fixed(leaf)]
    hollow = [torch.empty(leaf.size, dtype=leaf.dtype, device="meta") for leaf in fixed]
    if types.is_fixed(type_):
        return Parcel(hollow if isinstance(type_, StructType) else hollow[0]).size
    return MAX_UNSIZED + (Parcel(hollow).size if hollow else 0)


def _flow(step: str, reduction: Node, at_most: bool) -> Flow:
    reducer, sent = reduction.op, reduction.inputs[0].member
    require_plain(sent)
    return Flow(step, f"{reducer.about or 'a value'}, {reducer.fate}", str(sent), _most_bytes(sent), at_most)
