"""A row's gradient, hessian and a count of one as a single number, in fields that no sum over rows overflows."""

from collections.abc import Sequence

import numpy as np

from hansa.boosting.objectives import Objective
from hansa.kernels.histograms import Integers


class Packing:
    """A gradient is raised by its bound, so that no field is negative. The count says how often to take that off."""

    def __init__(self, objective: Objective, rows: int) -> None:
        self._raise = objective.most_gradient
        self._bits = [(rows * most).bit_length() for most in (2 * self._raise, objective.most_hessian, 1)]
        self.width = sum(self._bits)

    def pack(self, gradients: Integers) -> list[int]:
        """Takes gradients and hessians [2, rows]."""
        _, hessian_bits, count_bits = self._bits
        return [((g + self._raise) << hessian_bits | h) << count_bits | 1 for g, h in gradients.T.tolist()]

    def unpack(self, plaintexts: Sequence[int], slots: int) -> Integers:
        """Takes numbers that each hold `slots` sums side by side, and gives [3, sums]."""
        sums = [plaintext >> slot * self.width & 2**self.width - 1 for plaintext in plaintexts for slot in range(slots)]
        fields, below = np.empty((3, len(sums)), np.int64), self.width
        for field, bits in zip(fields, self._bits, strict=True):
            below -= bits
            field[:] = [total >> below & 2**bits - 1 for total in sums]
        fields[0] -= fields[2] * self._raise
        return fields
