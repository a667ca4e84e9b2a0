"""Exact histograms of gradients, for growing trees."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]


def histograms(slots: NDArray[np.integer], size: int, terms: Integers, groups: Integers, count: int) -> Integers:
    """Adds up each row's two `terms` [2, rows], and a 1, by group and slot. The result is [3, count, size].

    A row is in one slot for each feature, as `slots` [features, rows] says, and in one of `count` groups, or in none
    if its entry of `groups` is negative.

    >>> histograms(np.array([[0, 1, 1]]), 2, np.array([[5, 6, 7], [1, 2, 3]]), np.array([0, 0, 0]), 1)[:, 0].tolist()
    [[5, 13], [1, 5], [1, 2]]
    """
    rows = np.flatnonzero(groups >= 0)
    offsets, (first, second) = groups[rows] * size, terms.take(rows, axis=1)
    sums = np.zeros((3, count * size), np.int64)
    for column in slots:
        cells = column.take(rows) + offsets
        np.add.at(sums[0], cells, first)
        np.add.at(sums[1], cells, second)
        np.add.at(sums[2], cells, 1)
    return sums.reshape(3, count, size)
