"""Takes rows one level down trees whose splits have several owners.

A partner hears only of the rows that reach its own splits, and the label holder only which way those rows go.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hansa.boosting.forest import Splits
from hansa.boosting.quantiles import Matrix
from hansa.boosting.vertical.messages import Directions, RowsAtSplits, require
from hansa.kernels.histograms import Integers
from hansa.wire.channel import Channel, Peers

Mask: TypeAlias = NDArray[np.bool_]


async def descend(
    peers: Peers, owned: Mapping[str, Mask], own: Splits, x: Matrix, positions: Integers, depth: int
) -> Integers:
    """Takes the nodes of a level that each partner has `owned`, and each row's node in each tree [trees, rows]."""
    asked = {partner: nodes.take(positions) for partner, nodes in owned.items()}
    for partner, pairs in asked.items():
        await RowsAtSplits.send(peers[partner], np.where(pairs, within_trees(positions, depth), -1))
    left = own.go_left(x, positions)
    for partner, pairs in asked.items():
        left[pairs] = await Directions.receive(peers[partner], int(pairs.sum()))
    return 2 * positions + ~left


async def give_directions(lead: Channel, own: Splits, x: Matrix, depth: int) -> None:
    """Answers `descend`."""
    nodes = await RowsAtSplits.receive(lead, len(own.feature) >> depth, len(x))
    require(((nodes >= -1) & (nodes < 2**depth)).all(), lead, "nodes that the trees do not have")
    pairs, positions = nodes >= 0, through_trees(nodes.clip(min=0), depth)
    require(not (pairs & (own.low > own.high).take(positions)).any(), lead, "rows for splits that are not held here")
    await Directions.send(lead, own.go_left(x, positions)[pairs])


def within_trees(positions: Integers, depth: int) -> Integers:
    """Numbers each tree's nodes from 0, which takes fewer bytes."""
    return positions & 2**depth - 1


def through_trees(nodes: NDArray[np.integer], depth: int) -> Integers:
    return nodes + (np.arange(len(nodes), dtype=np.int64)[:, None] << depth)
