"""Boosting over rows at many sites, as federated computations. All that leaves a site is added up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hansa.boosting import quantiles
from hansa.boosting.bins import Bins
from hansa.boosting.forest import Forest, Splits, Tensors, no_trees, origin_of, with_round
from hansa.boosting.growth import Growth, node_histograms
from hansa.boosting.objectives import Objective, Origin
from hansa.boosting.rows import OnRows, Rows
from hansa.boosting.settings import MOST_BINS, Trees
from hansa.core import operators
from hansa.core.graph import about
from hansa.core.operators import COUNTS, INTEGER
from hansa.core.state import measure, round_number, state
from hansa.core.types import OpaqueType, TensorType, Type, as_type
from hansa.core.value import Value, apply
from hansa.errors import InputError
from hansa.kernels.histograms import Integers
from hansa.prepare.reducers import exact_sum

_GROWTH = OpaqueType("a round's trees so far")
_NODES = TensorType(torch.int64, (None,))
_HISTOGRAMS = "the sums of gradients, hessians and rows by node, feature and bin"


@dataclass(frozen=True)
class Horizontal:
    objective: Objective
    features: int
    categorical: tuple[int, ...]
    trees: Trees

    @property
    def empty(self) -> Forest:
        origin = Origin(np.zeros(self.objective.width), 1.0)
        return Forest.of(no_trees(self.objective.width, self.trees.depth), origin, np.zeros(self.features))

    @property
    def forest_type(self) -> Type:
        """Leaves the number of rounds open."""
        tensors = self.empty.state_dict().items()
        return as_type(
            {name: TensorType(t.dtype, (None, *t.shape[1:]) if t.dim() == 3 else t.shape) for name, t in tensors}
        )

    def sum_labels(self, data: Value) -> Value:
        sums = self.on_rows(_label_sums, TensorType(torch.float64, (None,)), data)
        with about("the number of rows of each class, or the sums of the labels and their squares"):
            return exact_sum(sums)

    def count_values(self, cells: Value, data: Value) -> Value:
        """One step of the search for the bins."""
        counts = self.on_rows(_count_values, COUNTS, data, operators.broadcast(cells))
        with about("the number of each feature's values in the ranges that are asked for"):
            return operators.tally(counts)

    def round(self, data: Value) -> Value:
        """Grows a tree, or one for each class, with an exchange for each level."""
        round_number()
        forest = state("weights", dict(self.empty.state_dict()), type=self.forest_type)
        state("buffers", {})
        edges = state("edges", torch.full((self.features, self.trees.bins - 1), torch.inf)).value
        width, known = self.objective.width, operators.broadcast(edges)

        terms = as_type((TensorType(torch.int64, (width, 2, None)), torch.float64))
        gradients, loss = self.on_rows(_gradients, terms, data, operators.broadcast(forest.value))
        with about(f"the training loss, and {_HISTOGRAMS}"):
            roots = operators.tally(self.on_rows(_root_histograms, COUNTS, data, known, gradients, loss))
        growth = operators.map(self._begin, roots, edges, returns=_GROWTH)

        # A secure sum knows the same values again by the question, so two rounds must not ask the same one.
        grown = operators.broadcast(operators.map(lambda held: len(held["leaves"]), forest.value, returns=INTEGER))
        for level in range(1, self.trees.depth):
            asked = as_type(([*map(torch.from_numpy, Splits.none(width, 2**level - 1))], _NODES))
            question = operators.broadcast(operators.map(_question, growth, returns=asked))
            built = self.on_rows(_level_histograms, COUNTS, data, known, gradients, question, grown)
            with about(_HISTOGRAMS):
                growth = operators.map(_deepen, growth, operators.tally(built), returns=_GROWTH)

        forest.set(operators.map(_extended, forest.value, growth, returns=self.forest_type))
        measure(splits=operators.map(_count_splits, growth, returns=INTEGER))
        summary = as_type({"examples": INTEGER, "metrics": {"loss": torch.float64}})
        return operators.map(_summary, roots, growth, returns=summary)

    def on_rows(self, function: Callable[..., Any], returns: Type, data: Value, *values: Value) -> Value:
        return apply(OnRows(function, self.objective, self.features), [data, *values], returns)

    def _begin(self, roots: Mapping[str, Tensor], edges: Tensor) -> Growth:
        bins = Bins(edges.numpy(), self.categorical)
        return Growth.begin(bins, self.trees, _sums(roots, self.objective.width, bins))


def received(total: Mapping[str, Tensor], name: str, dtype: torch.dtype, *shape: int) -> Any:
    """A tally's type does not fix its shapes, but the server knows what it has asked for."""
    if name not in total or (total[name].dtype, total[name].shape) != (dtype, shape):
        raise InputError(f"the sites' {name} do not fit what was asked; use the same version of Hansa everywhere")
    return total[name].numpy()


def _label_sums(rows: Rows) -> Tensor:
    return torch.from_numpy(rows.objective.label_sums(rows.labels))


def _count_values(rows: Rows, cells: Tensor) -> Tensors:
    if len(cells) > MOST_BINS * rows.x.shape[1]:
        raise InputError("more ranges are asked for than any search for bins needs")
    return {"counts": torch.from_numpy(quantiles.count_parts(rows.x, cells.numpy()))}


def _gradients(rows: Rows, forest: Tensors) -> tuple[Tensor, Tensor]:
    given = rows.margins(forest), rows.labels, origin_of(forest)
    return torch.from_numpy(rows.objective.gradients(*given)), rows.objective.losses(*given).sum()


def _root_histograms(rows: Rows, edges: Tensor, gradients: Tensor, loss: Tensor) -> Tensors:
    width = rows.objective.width
    return _histograms(rows, edges, gradients, Splits.none(width, 0), np.arange(width)) | {"losses": loss}


def _level_histograms(rows: Rows, edges: Tensor, gradients: Tensor, question: Any, _: Tensor) -> Tensors:
    splits, wanted = question
    return _histograms(rows, edges, gradients, Splits(*(field.numpy() for field in splits)), wanted.numpy())


def _histograms(rows: Rows, edges: Tensor, gradients: Tensor, trees: Splits, wanted: Integers) -> Tensors:
    (bins, slots), level = rows.binned(edges), trees.feature.shape[1].bit_length()
    if len(wanted) > rows.objective.width << level:
        raise InputError("more nodes are asked for than the level has")
    sums = node_histograms(slots, bins.size, gradients.numpy(), rows.positions(trees), wanted, level)
    return {"histograms": torch.from_numpy(sums)}


def _sums(total: Mapping[str, Tensor], nodes: int, bins: Bins) -> Integers:
    return received(total, "histograms", torch.int64, 3, nodes, bins.size)


def _question(growth: Growth) -> tuple[list[Any], Integers]:
    return list(Splits.joined(growth.splits)), growth.level.wanted


def _deepen(growth: Growth, total: Mapping[str, Tensor]) -> Growth:
    return growth.deepened(_sums(total, len(growth.level.wanted), growth.bins))


def _extended(forest: Tensors, growth: Growth) -> Tensors:
    trees = with_round(forest, growth.splits, growth.level.weights)
    return forest | trees | {"gains": forest["gains"] + torch.from_numpy(growth.gains)}


def _count_splits(growth: Growth) -> int:
    return sum(int((splits.low <= splits.high).sum()) for splits in growth.splits)


def _summary(roots: Mapping[str, Tensor], growth: Growth) -> dict[str, Any]:
    rows = int(roots["histograms"][2, 0, : growth.bins.starts[1]].sum())
    return {"examples": rows, "metrics": {"loss": torch.from_numpy(received(roots, "losses", torch.float64)) / rows}}
