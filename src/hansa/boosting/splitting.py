"""Chooses among splits of which only the sums are known. Sums are int64 [3, ...]: gradient, hessian and rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hansa.boosting.objectives import UNIT, Floats
from hansa.boosting.settings import Trees
from hansa.kernels.histograms import Integers

_LEAF_STEP = 2.0**-24  # sums of its multiples are exact in float64, in whatever order


class Choice(NamedTuple):
    """For each node: the best split's `gain` and `left` sums, and which candidates [nodes, candidates] have those.

    A node with no admissible split has the gain -inf, and no `winners`.
    """

    gain: Floats
    left: Integers
    winners: NDArray[np.bool_]

    @property
    def is_split(self) -> NDArray[np.bool_]:
        return self.gain > -np.inf

    @property
    def first(self) -> Integers:
        """The first winner of each node that is split."""
        return self.winners[self.is_split].argmax(1) if self.is_split.any() else np.zeros(0, np.int64)


def choose(left: Integers, totals: Integers, trees: Trees) -> Choice:
    """Takes candidates' left sums [3, nodes, candidates] and the nodes' own [3, nodes].

    The highest gain wins, then the fewest rows on the left, the lowest gradient and the lowest hessian. So the order of
    the candidates is of no account, and several win only if their sums are the same.
    """
    gain = gains(left, totals[..., None], trees)
    best = gain.max(1, initial=-np.inf)
    winners = gain == np.where(best > -np.inf, best, np.nan)[:, None]
    nodes, tied = np.divmod(np.flatnonzero(winners), max(gain.shape[1], 1))
    sums = left[:, nodes, tied]
    order = np.lexsort((sums[1], sums[0], sums[2], nodes))
    firsts = order[np.unique(nodes[order], return_index=True)[1]]
    chosen = np.zeros_like(totals)
    chosen[:, nodes[firsts]] = sums[:, firsts]
    winners[nodes, tied] = (sums == chosen[:, nodes]).all(0)
    return Choice(best, chosen, winners)


def gains(left: Integers, totals: Integers, trees: Trees) -> Floats:
    """Gives S(left) + S(right) - S(both), where S = G² / (H + l2), or -inf for a split that is not admissible."""
    right = totals - left
    gain = (_score(left, trees) + _score(right, trees) - _score(totals, trees)) / UNIT
    is_admissible = (gain > trees.least_gain) & (np.minimum(left[2], right[2]) >= trees.least_rows)
    is_admissible &= np.minimum(left[1], right[1]) >= trees.least_hessian * UNIT
    return np.where(is_admissible, gain, -np.inf)


def leaf_weights(sums: Integers, trees: Trees) -> Floats:
    """Gives -rate * G / (H + l2)."""
    weights = -trees.rate * _shrunk(sums[0], trees) / _damped(sums[1], trees)
    return (np.rint(weights / _LEAF_STEP) * _LEAF_STEP).astype(np.float32).astype(np.float64)


def _score(sums: Integers, trees: Trees) -> Floats:
    return np.square(_shrunk(sums[0], trees)) / _damped(sums[1], trees)


def _shrunk(gradient: Integers, trees: Trees) -> Floats:
    penalty = trees.l1 * UNIT
    return gradient - gradient.clip(-penalty, penalty) if penalty else gradient.astype(np.float64)


def _damped(hessian: Integers, trees: Trees) -> Floats:
    return np.add(hessian, max(trees.l2 * UNIT, 1), dtype=np.float64)  # so that nothing is divided by zero
