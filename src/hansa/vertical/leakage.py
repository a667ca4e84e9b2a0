"""How well a party could tell labels from the gradients that it receives (Li et al., 2022)."""

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_KNOWN = 5  # rows of each class whose labels the party is taken to know
_MOST_CLASSES = 20


def leakage(gradients: Tensor, classes: Tensor) -> float | None:
    """Gives the AUC of the better of two guesses for each class, on average: 0.5 is chance, and 1 is every label.

    One guess is by a gradient's length, and the other by its likeness to those of a few known rows of the class.
    """
    gradients = gradients.detach().flatten(1).float().cpu()
    lengths, directions = gradients.norm(dim=1), F.normalize(gradients, dim=1, eps=1e-30)
    found = []
    for chosen in classes.unique()[:_MOST_CLASSES]:
        is_of_class = classes == chosen
        is_known = is_of_class & (is_of_class.cumsum(0) <= _KNOWN)
        truth, likeness = is_of_class[~is_known], directions @ directions[is_known].sum(0)
        if truth.any() and not truth.all():
            by_length, by_likeness = (auc_of(guess[~is_known].numpy(), truth.numpy()) for guess in (lengths, likeness))
            found.append(max(by_length, 1 - by_length, by_likeness))
    return sum(found) / len(found) if found else None


def auc_of(guesses: NDArray[np.floating], truth: NDArray[np.bool_]) -> float:
    """Gives the chance that a row with `truth` has a higher guess than one without. A tie counts half."""
    positives, negatives = np.sort(guesses[truth]), np.sort(guesses[~truth])
    twice_below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(twice_below.mean() / (2 * len(negatives)))
