"""Blocks: one tensor of a value, for every client of a chunk, with the few reductions that must be fast."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor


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


class Product(Block):
    """A matrix for each client, kept as `left.mT @ right`: [clients, rank, rows] and [clients, rank, columns].

    A linear layer's update has this form, with one rank for each example seen. The whole chunk's sum is then a single
    matrix product, and no client's matrix is ever written out unless something asks for it.
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right

    @cached_property
    def dense(self) -> Tensor:  # type: ignore[override]
        return self.left.mT @ self.right

    @property
    def _written_out(self) -> bool:
        return "dense" in vars(self)

    def take(self, positions: list[int]) -> Block:
        return super().take(positions) if self._written_out else Product(self.left[positions], self.right[positions])

    def checksum(self) -> Tensor:
        # The product of the norms bounds every entry.
        return Block(self.left).norms(2) * Block(self.right).norms(2)

    def norms(self, order: float) -> Tensor:
        if order != 2 or self._written_out:
            return super().norms(order)
        return (self.left @ self.left.mT).mul_(self.right @ self.right.mT).sum((1, 2)).clamp_(min=0).sqrt_()

    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        if self._written_out:
            super().add_to(total, factors)
        else:
            left = self.left if factors is None else self.left * factors.to(total.dtype)[:, None, None]
            total.addmm_(left.flatten(0, 1).T, self.right.flatten(0, 1))
