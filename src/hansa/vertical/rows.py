"""One party's prepared columns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """`features` [rows, columns] of the same people in the same order at every party. Only one has `labels`."""

    features: Tensor
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, which: Tensor) -> "Rows":
        return Rows(self.features[which], None if self.labels is None else self.labels[which])
