"""How well a partner could tell labels from the groups in which it has seen the rows, over all rounds so far.

It is taken to know the labels of half the rows. Each round it moves its guesses for a group by what they miss among the
known rows there, which is boosting on the groups. The measure is its AUC on the other half: 0.5 is chance.
"""

import numpy as np
from numpy.typing import NDArray

from hansa.boosting.objectives import Floats
from hansa.boosting.vertical.descent import Mask
from hansa.kernels.histograms import Integers
from hansa.metrics import Task
from hansa.vertical.leakage import auc_of

_CAUTION = 10  # a group of so many known rows is half believed


class Leakage:
    """There is a fact to guess for each tree and row: the row's class, or that its label is above the median."""

    def __init__(self, labels: NDArray[np.generic], task: Task) -> None:
        if task.kind == "regression":
            self._facts = np.greater(labels, np.median(labels.astype(np.float64)))[None]
        else:
            self._facts = labels == (np.arange(task.classes)[:, None] if task.kind == "multi" else np.array([[1]]))
        self.is_known = np.random.default_rng(0).permutation(len(labels)) % 2 == 0

    def first_guesses(self) -> Floats:
        """Gives [trees, rows]."""
        return np.zeros(self._facts.shape) + self._facts[:, self.is_known].mean(1, keepdims=True)

    def improved(self, guesses: Floats, leaves: Integers, owned: Mask) -> Floats:
        """A partner sees the nodes above the `leaves` [trees, rows], and the leaves below splits that it `owned`."""
        groups = np.where(owned.take(leaves >> 1), leaves, leaves & -2)
        known, misses = groups[:, self.is_known].ravel(), (self._facts - guesses)[:, self.is_known].ravel()
        rows, missed = (np.bincount(known, weights, 2 * len(owned)) for weights in (None, misses))
        return guesses + (missed / (rows + _CAUTION)).take(groups)

    def auc(self, guesses: Floats) -> float | None:
        """Averages over the trees for which it is defined."""
        pairs = zip(guesses[:, ~self.is_known], self._facts[:, ~self.is_known], strict=True)
        areas = [auc_of(own, facts) for own, facts in pairs if 0 < facts.sum() < len(facts)]
        return float(np.mean(areas)) if areas else None
