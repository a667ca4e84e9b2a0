"""The batches of many clients, side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hansa.local.batches import Indices, epoch_orders
from hansa.local.training import LocalTraining


@dataclass(frozen=True)
class Lesson:
    """One batch of each client that is still training: tensors [clients, width, ...], short batches padded."""

    tensors: list[Tensor]
    sizes: Indices

    @property
    def is_full(self) -> bool:
        return bool(self.sizes.min() == self.tensors[0].shape[1])

    def by_size(self) -> Iterator[tuple[int, slice | list[int]]]:
        """Groups the clients whose batches have the same number of rows."""
        sizes = np.unique(self.sizes).tolist()
        for size in sizes:
            yield size, slice(None) if len(sizes) == 1 else np.flatnonzero(self.sizes == size).tolist()


class Timetable:
    """Clients come largest first, so those still training at any step are a prefix of them."""

    def __init__(
        self, training: LocalTraining, data: Sequence[Sequence[Tensor]], keys: Indices, device: torch.device
    ) -> None:
        self.rows = [tensors[0].shape[0] for tensors in data]
        self.width = min(training.batch_size or self.rows[0], self.rows[0])
        self.steps = np.zeros(len(data), np.int64)
        self.seen = np.zeros(len(data), np.int64)
        held: list[Sequence[Tensor]] = []
        tables, sizes, first, offset = [], [], 0, 0
        for rows, group in groupby(filter(None, self.rows)):
            members = slice(first, first := first + len(list(group)))
            table, batch_sizes = self._batches(training, rows, keys[members])
            self.steps[members], self.seen[members] = len(batch_sizes), batch_sizes.sum()
            own = data[members]
            if table[0].size < rows:  # a few steps on many rows: copy only the rows that they use
                own = [[leaf[used.ravel()] for leaf in tensors] for tensors, used in zip(own, table, strict=True)]
                table, rows = (
                    np.broadcast_to(np.arange(table[0].size).reshape(table[0].shape), table.shape),
                    table[0].size,
                )
            tables.append((table + offset + rows * np.arange(len(own))[:, None, None]).reshape(-1, self.width))
            sizes.append(np.tile(batch_sizes, len(own)))
            held += own
            offset += rows * len(own)
        self._pool = [torch.cat(parts).to(device) for parts in zip(*held, strict=True)]
        self._table, self._sizes = np.concatenate(tables), np.concatenate(sizes)

    def _batches(self, training: LocalTraining, rows: int, keys: Indices) -> tuple[Indices, Indices]:
        """Gives row numbers [clients, steps, width] and sizes [steps]. A short batch repeats its last row."""
        tables, sizes = [], []
        for order in epoch_orders(training, rows, keys):
            starts = np.arange(0, order.shape[1], self.width)
            tables.append(order[:, np.minimum(starts[:, None] + np.arange(self.width), order.shape[1] - 1)])
            sizes.append(np.minimum(order.shape[1] - starts, self.width))
        return np.concatenate(tables, axis=1), np.concatenate(sizes)

    def __iter__(self) -> Iterator[Lesson]:
        firsts = self.steps.cumsum() - self.steps
        for step in range(self.steps[0]):
            batches = firsts[self.steps > step] + step
            indices = torch.from_numpy(self._table[batches].ravel()).to(self._pool[0].device)
            tensors = [leaf.index_select(0, indices).unflatten(0, (-1, self.width)) for leaf in self._pool]
            yield Lesson(tensors, self._sizes[batches])
