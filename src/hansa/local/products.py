"""The matrix products whose fastest form depends on the processor.

On AMD's processors PyTorch's BLAS leaves AVX-512 unused, and oneDNN multiplies about twice as fast. Elsewhere it is no
faster, and `@` is used. On Intel's, small products take up to five times as long when their right side is transposed.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hansa.core.blocks import Product

_FEATURES: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
PREFERS_ONEDNN = bool(_FEATURES.get("avx512_f") and _FEATURES.get("sse4a"))  # only AMD has SSE4a
PREFERS_COLUMNS = bool(_FEATURES.get("avx512_f") and not _FEATURES.get("sse4a"))
_ROWS_WORTH_A_COPY = 16


def _suits_onednn(matrix: Tensor) -> bool:
    is_usable = PREFERS_ONEDNN and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_usable) and matrix.is_cpu and matrix.dtype == torch.float32


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Gives `rows @ matrix` as a new tensor, worked out in the matrix's precision."""
    if _suits_onednn(matrix):
        return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
    return rows @ matrix if rows.dtype == matrix.dtype else (rows.to(matrix.dtype) @ matrix).to(rows.dtype)


def inner_products(rows: Tensor, others: Sequence[Tensor]) -> Iterator[Tensor]:
    """Gives each client's `rows @ other.mT`, for each of the others."""
    if others and PREFERS_COLUMNS and rows.is_cpu and rows.shape[1] >= _ROWS_WORTH_A_COPY:
        columns = rows.mT.contiguous()
        return (torch.bmm(other, columns).mT for other in others)
    return (torch.bmm(rows, other.mT) for other in others)


class SharedProduct(Product):
    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        if self._written_out or not _suits_onednn(total):
            return super().add_to(total, factors)
        for coefficient, left, right in self.terms:
            weighted = left if factors is None else left * factors[: len(left), None, None].to(total.dtype)
            total.add_(times(weighted.flatten(0, 1).T, right.flatten(0, 1)), alpha=coefficient)
        return None
