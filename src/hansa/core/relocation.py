"""Records part of one graph in another, at another placement or at none."""

from collections.abc import Mapping, Sequence
from typing import Any

from hansa import tree
from hansa.core import types
from hansa.core.computation import Computation, accepted
from hansa.core.graph import Node, Remember, ancestors, current, guards
from hansa.core.steps import Broadcast, Constant, Pack, Pick
from hansa.core.types import Placement
from hansa.core.value import Value


def replay(
    nodes: Sequence[Node], known: Mapping[Node, Value], goals: Sequence[Node], at: Placement | None
) -> list[Value]:
    """Records, at one placement, the steps that lead from the known nodes to the goals."""
    copies = {node: value.node for node, value in known.items()}
    for node in ancestors(nodes, goals, known):
        inputs = tuple(copies[source] for source in node.inputs)
        if isinstance(node.op, Broadcast | Remember):
            copies[node] = inputs[-1]
        else:
            shared = isinstance(node.op, Constant | Pick | Pack) and not any(source.per_client for source in inputs)
            copies[node] = current().add(node.op, inputs, types.placed(node.member, at, shared))
    return [Value(copies[goal]) for goal in goals]


def call_at(at: Placement, function: Computation, *arguments: Any) -> Any:
    """Calls a computation that has no placements on placed values. Its steps stay visible, so they stay fast."""
    known = {
        node: accepted(types.placed(node.type, at), argument, f"`{node.op.name}` of `{function.__name__}`")
        for node, argument in zip(function.inputs, arguments, strict=True)
    }
    outputs = tree.flatten(function.outputs)
    copies = replay(function.nodes, known, [*outputs, *guards(function.nodes)], at)
    return tree.pack_as(function.outputs, copies[: len(outputs)])
