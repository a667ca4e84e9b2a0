"""How much the grouping of rows in a round's trees says about their labels."""

import numpy as np
from numpy.typing import NDArray

from hansa.boosting.vertical.descent import Mask
from hansa.kernels.histograms import Integers
from hansa.metrics import Task


def secrets_of(labels: NDArray[np.generic], task: Task) -> Mask:
    """Gives a fact about each row for each tree [trees, rows]: its class, or that its label is above the median."""
    if task.kind == "regression":
        return np.greater(labels, np.median(labels.astype(np.float64)))[None]
    return labels == (np.arange(task.classes)[:, None] if task.kind == "multi" else np.array([[1]]))


def leakage(leaves: Integers, owned: Mask, secrets: Mask) -> float | None:
    """Gives the AUC of a partner that ranks in the best order the groups of rows that it has seen, averaged over trees.

    It has seen the nodes above the `leaves` [trees, rows], and the leaves themselves below the splits that it `owned`.
    """
    groups = np.where(owned.take(leaves >> 1), leaves, leaves & -2)
    areas = [_best_area(*tree) for tree in zip(groups, secrets, strict=True) if 0 < tree[1].sum() < len(tree[1])]
    return float(np.mean(areas)) if areas else None


def _best_area(groups: Integers, secret: Mask) -> float:
    rows, positives = np.bincount(groups), np.bincount(groups, secret)
    order = np.argsort(positives / rows.clip(min=1))
    positives, negatives = positives[order], (rows - positives)[order]
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))
