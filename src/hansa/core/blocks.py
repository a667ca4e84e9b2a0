"""Blocks: one tensor of a value, for every client of a chunk, with the few reductions that must be fast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_WORTH_A_CALL = 2**15  # entries


def wide(dtype: torch.dtype) -> torch.dtype:
    """Gives the type in which to add values up: at least float32, or int64."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else torch.int64


def scaled(values: Tensor, factors: Tensor) -> Tensor:
    """Multiplies along the leading axes. A factor of zero gives zeros, where `0 * NaN` would give NaN."""
    factors = factors.reshape([*factors.shape, *[1] * (values.dim() - factors.dim())])
    product = (values.to(wide(values.dtype)) * factors).to(values.dtype)
    return product if factors.all() else product.masked_fill_(factors == 0, 0)


class Block:
    """A tensor [clients, ...]."""

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense

    def take(self, positions: list[int]) -> Block:
        return Block(self.dense[positions])

    def _rows(self) -> Tensor:
        return self.dense.reshape(len(self.dense), math.prod(self.dense.shape[1:])).to(wide(self.dense.dtype))

    def checksum(self) -> Tensor:
        """Gives a number for each client that is finite only if its entries are. A sum is the cheapest such pass."""
        return self._rows().sum(1)

    def norms(self, order: float) -> Tensor:
        rows = self._rows()
        if order == math.inf and rows.is_floating_point():  # ten times as fast as vector_norm on a CPU
            return torch.maximum(rows.amax(1), -rows.amin(1)) if rows.numel() else rows.sum(1)
        return torch.linalg.vector_norm(rows, order, dim=1)

    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        if factors is None:
            total += self.dense.sum(0, dtype=total.dtype)
        else:
            total.view(-1).addmv_(self._rows().T, factors.to(total.dtype))


class Term(NamedTuple):
    """`coefficient * left.mT @ right`, from [clients, rank, rows] and [clients, rank, columns]."""

    coefficient: float
    left: Tensor
    right: Tensor


class Product(Block):
    """A matrix for each client, kept as a sum of terms. All but the first term may leave out the last clients.

    A linear layer's update has this form, with a term for each step and a rank for each example. The whole chunk's sum
    is then one matrix product a term, and no client's matrix is ever written out unless something asks for it.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self._norms: dict[float, Tensor] = {}

    @cached_property
    def _joined(self) -> Term:
        def joined(parts: list[Tensor]) -> Tensor:
            missing = [len(parts[0]) - len(part) for part in parts]
            return torch.cat([F.pad(p, (0, 0, 0, 0, 0, n)) if n else p for p, n in zip(parts, missing, strict=True)], 1)

        return Term(1.0, joined([t.left * t.coefficient for t in self.terms]), joined([t.right for t in self.terms]))

    @cached_property
    def dense(self) -> Tensor:  # type: ignore[override]
        return self._joined.left.mT @ self._joined.right

    @property
    def _written_out(self) -> bool:
        return "dense" in vars(self)

    def take(self, positions: list[int]) -> Block:
        if self._written_out:
            return super().take(positions)
        return Product([Term(1.0, self._joined.left[positions], self._joined.right[positions])])

    def checksum(self) -> Tensor:
        # The products of the norms bound every entry.
        bound = self.terms[0].left.new_zeros(len(self.terms[0].left))
        for coefficient, left, right in self.terms:
            norms = (torch.linalg.vector_norm(factor, dim=(1, 2)) for factor in (left, right))
            bound[: len(left)].addcmul_(*norms, value=abs(coefficient))
        return bound

    def norms(self, order: float) -> Tensor:
        _, left, right = self._joined
        if order == 2 and not self._written_out:
            return (left @ left.mT).mul_(right @ right.mT).sum((1, 2)).clamp_(min=0).sqrt_()
        if not self._written_out and left.is_cpu and left.shape[2] * right.shape[2] >= _WORTH_A_CALL:
            self._write_out_measuring()
        return self._norms[order] if order in self._norms else super().norms(order)

    def _write_out_measuring(self) -> None:
        """Takes each matrix's norms while it is still in the cache."""
        _, left, right = self._joined
        self.dense, found = left.new_empty(len(left), left.shape[2], right.shape[2]), []
        for matrix, first, second in zip(self.dense, left.mT, right, strict=True):
            entries = torch.mm(first, second, out=matrix).view(-1)
            found += [*entries.aminmax(), entries.dot(entries)]
        least, most, squares = torch.stack(found).view(-1, 3).T
        self._norms = {math.inf: torch.maximum(most, -least), 2: squares.sqrt()}

    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        if self._written_out:
            return super().add_to(total, factors)
        common = 1.0
        if factors is not None and factors.is_cpu and (factors == factors[0]).all():
            common, factors = float(factors[0]), None  # the product applies one factor for free
        for coefficient, left, right in self.terms:
            weighted = left if factors is None else left * factors[: len(left), None, None].to(total.dtype)
            total.addmm_(weighted.flatten(0, 1).T, right.flatten(0, 1), alpha=coefficient * common)
        return None
