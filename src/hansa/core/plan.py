"""Compiles a graph to exchanges: the only thing that a runtime sees."""

from collections.abc import Sequence
from dataclasses import dataclass

from hansa.core.exchange import Exchange
from hansa.core.graph import Guard, Node, Parameter, Remember, ancestors, guards
from hansa.core.reducers import Reducer
from hansa.core.steps import Pause


@dataclass(frozen=True)
class Plan:
    """The exchanges in order, and the server's steps after the last."""

    exchanges: tuple[Exchange, ...]
    update: tuple[Node, ...]

    @property
    def bytes_sent(self) -> int:
        """What one client sends in a round, counting every tensor whose size the types fix."""
        return sum(node.op.bytes_sent or 0 for exchange in self.exchanges for node in exchange.reductions)


def compile_plan(nodes: Sequence[Node], results: Sequence[Node]) -> Plan:
    """Uses as few exchanges as the dependencies allow. Clients compute nothing early, and nothing twice."""
    needed = ancestors(nodes, [*results, *guards(nodes)])
    stage = _stages(needed)
    client_results = [node.inputs[1] if isinstance(node.op, Remember) else node for node in results if node.per_client]
    goals = [node for node in needed if _needs_clients(node) or node in client_results]
    done = {node for node in needed if isinstance(node.op, Parameter | Remember)}
    exchanges = []
    for number in sorted({stage[goal] for goal in goals if goal not in done}):
        due = [
            node for node in ancestors(needed, [goal for goal in goals if stage[goal] == number]) if node not in done
        ]
        done.update(due)
        wanted_later = {source for node in needed if node not in done for source in node.inputs}
        exchanges.append(_exchange(due, wanted_later.union(client_results)))
    return Plan(tuple(exchanges), tuple(node for node in needed if node not in done))


def _needs_clients(node: Node) -> bool:
    return isinstance(node.op, Reducer) or (isinstance(node.op, Guard | Pause) and node.per_client)


def _stages(nodes: Sequence[Node]) -> dict[Node, int]:
    """Counts the aggregations and pauses that must finish, one after another, before each node can start."""
    stage: dict[Node, int] = {}
    least = 0
    for node in nodes:
        stage[node] = max([least, *(stage[source] + isinstance(source.op, Reducer) for source in node.inputs)])
        if isinstance(node.op, Pause):
            least = stage[node] + 1
    return stage


def _exchange(due: Sequence[Node], wanted_later: set[Node]) -> Exchange:
    work = [node for node in due if node.per_client]
    reductions = [node for node in due if isinstance(node.op, Reducer)]
    inputs = dict.fromkeys(source for node in work + reductions for source in node.inputs if source not in work)
    return Exchange(
        prepare=tuple(node for node in due if node not in work and node not in reductions),
        message=tuple(node for node in inputs if not node.per_client),
        reads=tuple(node for node in inputs if node.per_client),
        work=tuple(work),
        reductions=tuple(reductions),
        keeps=tuple(node for node in work if node in wanted_later),
    )
