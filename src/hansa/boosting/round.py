"""Boosting over rows at many sites, as federated computations. All that leaves a site is added up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hansa.boosting import answers
from hansa.boosting.bins import Bins
from hansa.boosting.forest import Forest, Splits, Tensors, no_trees, with_round
from hansa.boosting.growth import Growth
from hansa.boosting.objectives import Objective, Origin
from hansa.boosting.rows import OnRows
from hansa.boosting.settings import Trees, bins_by_feature
from hansa.core import operators
from hansa.core.graph import about
from hansa.core.operators import COUNTS, INTEGER
from hansa.core.state import measure, round_number, state
from hansa.core.types import OpaqueType, TensorType, Type, as_type
from hansa.core.value import Value, apply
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
    def bins(self) -> list[int]:
        return bins_by_feature(self.trees.bins, self.features, self.categorical)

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
        sums = self.on_rows(answers.label_sums, TensorType(torch.float64, (None,)), data)
        with about("the number of rows of each class, or the sums of the labels and their squares"):
            return exact_sum(sums)

    def count_values(self, cells: Value, data: Value) -> Value:
        """One step of the search for the bins."""
        counts = self.on_rows(answers.counts, COUNTS, data, operators.broadcast({"cells": cells}))
        with about("the number of each feature's values in the ranges that are asked for"):
            return _added(counts, answers.like_counts)

    def round(self, data: Value) -> Value:
        """Grows a tree, or one for each class, with an exchange for each level."""
        round_number()
        forest = state("weights", dict(self.empty.state_dict()), type=self.forest_type)
        state("buffers", {})
        edges = state("edges", torch.full((self.features, max(self.bins) - 1), torch.inf)).value
        width, question = self.objective.width, operators.broadcast({"forest": forest.value, "edges": edges})

        terms = as_type((TensorType(torch.int64, (width, 2, None)), torch.float64))
        gradients, loss = self.on_rows(answers.gradients, terms, data, question)
        with about(f"the training loss, and {_HISTOGRAMS}"):
            totals = [_added(self.on_rows(answers.roots, COUNTS, data, question, gradients, loss), answers.like_roots)]
        growth = operators.map(self._begin, totals[0], edges, returns=_GROWTH)

        # A secure sum knows the same values again by the question, so two rounds must not ask the same one.
        grown = operators.map(lambda held: len(held["leaves"]), forest.value, returns=INTEGER)
        for level in range(1, self.trees.depth):
            asked = as_type(([*map(torch.from_numpy, Splits.none(width, 2**level - 1))], _NODES))
            splits, wanted = operators.map(_question, growth, returns=asked)
            question = operators.broadcast({"splits": splits, "wanted": wanted, "edges": edges, "grown": grown})
            with about(f"the number of rows, and {_HISTOGRAMS}"):
                totals.append(
                    _added(self.on_rows(answers.level, COUNTS, data, question, gradients), answers.like_level)
                )
            growth = operators.map(_deepen, growth, totals[-1], returns=_GROWTH)

        forest.set(operators.map(_extended, forest.value, growth, returns=self.forest_type))
        measure(splits=operators.map(_count_splits, growth, returns=INTEGER))
        summary = as_type({"examples": INTEGER, "bytes_sent": INTEGER, "metrics": {"loss": torch.float64}})
        return operators.map(_summary, growth, *totals, returns=summary)

    def on_rows(self, function: Callable[..., Any], returns: Type, data: Value, *values: Value) -> Value:
        return apply(OnRows(function, self.objective, self.features), [data, *values], returns)

    def _begin(self, roots: Tensors, edges: Tensor) -> Growth:
        return Growth.begin(Bins(edges.numpy(), self.categorical), self.trees, roots["histograms"].numpy())


def _added(sums: Value, like: Callable[[answers.Question], Tensors]) -> Value:
    return operators.reduce(answers.Answers(COUNTS, like), sums, COUNTS)


def _question(growth: Growth) -> tuple[list[Any], Integers]:
    return list(Splits.joined(growth.splits)), growth.level.wanted


def _deepen(growth: Growth, total: Tensors) -> Growth:
    return growth.deepened(total["histograms"].numpy(), int(total["rows"]))


def _extended(forest: Tensors, growth: Growth) -> Tensors:
    trees = with_round(forest, growth.splits, growth.level.weights)
    return forest | trees | {"gains": forest["gains"] + torch.from_numpy(growth.gains)}


def _count_splits(growth: Growth) -> int:
    return sum(int((splits.low <= splits.high).sum()) for splits in growth.splits)


def _summary(growth: Growth, *totals: Tensors) -> dict[str, Any]:
    """Takes each level's totals, which are as large as what one site sent."""
    sent = sum(tensor.nbytes for total in totals for tensor in total.values())
    return {"examples": growth.rows, "bytes_sent": sent, "metrics": {"loss": totals[0]["loss"] / growth.rows}}
