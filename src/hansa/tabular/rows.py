"""A site's table as tensors, split into rows to train on and rows held out."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from hansa.data.tables import Table
from hansa.prepare import Columns, Preparation, canonical_order, held_out

Pair: TypeAlias = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class SiteRows:
    training: Pair
    held_out: Pair


def as_pair(table: Table, preparation: Preparation) -> Pair:
    """Gives features and labels. Every row must have a label."""
    labels = preparation.labels(table)
    return preparation.features(table), labels[:, None] if preparation.kind == "regression" else labels


def split(table: Table, preparation: Preparation, columns: Columns, share: float, seed: int) -> SiteRows:
    """The result is the same however the file's rows and columns are ordered."""
    (features, labels), order = as_pair(table, preparation), canonical_order(table, columns)
    is_held = held_out(table, columns, share, seed)[order]
    return SiteRows(*((features[rows], labels[rows]) for rows in (order[~is_held], order[is_held])))
