"""An embedding's table at many clients. Tokens are [clients, count], for the clients that are still training."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hansa.core.blocks import Block
from hansa.local.changes import FewRows


def look_up(tokens: Tensor, tables: Tensor) -> Tensor:
    """For tables [clients, rows, width] that an optimizer steps."""
    return F.embedding(_keys(tokens, tables.shape[1]), tables.flatten(0, 1))


def sparing(padding: int | None, tokens: Tensor, found: Tensor) -> Tensor:
    """Keeps gradients from the padding's row."""
    return found if padding is None else torch.where((tokens == padding)[..., None], found.detach(), found)


def _keys(tokens: Tensor, rows: int) -> Tensor:
    """Numbers the rows of all the clients' tables."""
    least, most = tokens.aminmax()
    if least < 0 or most >= rows:  # it would be read from another client's table
        raise IndexError("a token is out of range")
    return tokens + rows * torch.arange(len(tokens), device=tokens.device)[:, None]


class Sparse:
    """A shared table under plain SGD. Each client has a copy of only the rows that it has looked up, `most` in all."""

    def __init__(self, start: Tensor, clients: int, most: int, rate: float) -> None:
        self.start, self.clients, self.rate = start, clients, rate
        self.slots = torch.full([clients * len(start)], -1, dtype=torch.int32, device=start.device)  # by key
        self.copies = start.new_empty(min(most, len(self.slots)), start.shape[1])
        self.keys = self.slots.new_empty(0, dtype=torch.int64)  # by slot

    @staticmethod
    def pays(shape: torch.Size, tokens: int) -> bool:
        """`tokens` are those of a batch. A dense copy costs the same at every step, however few they are."""
        return shape[0] >= 4 * tokens

    def __call__(self, tokens: Tensor) -> Tensor:
        keys = _keys(tokens, len(self.start)).flatten()
        self._copy(keys.masked_select(self.slots.index_select(0, keys) < 0).unique())
        slots = self.slots.index_select(0, keys).long()

        def descend(gradient: Tensor) -> None:
            self.copies.index_add_(0, slots, gradient * -self.rate)

        found = self.copies.index_select(0, slots).requires_grad_()
        found.register_hook(descend)
        return found

    def _copy(self, keys: Tensor) -> None:
        first, self.keys = len(self.keys), torch.cat([self.keys, keys])
        self.slots.index_copy_(0, keys, torch.arange(first, len(self.keys)).to(self.slots))
        torch.index_select(self.start, 0, keys % len(self.start), out=self.copies[first : len(self.keys)])

    def change(self) -> Block:
        clients, rows = self.keys // len(self.start), self.keys % len(self.start)
        changes = self.start.index_select(0, rows).sub_(self.copies[: len(rows)])
        return FewRows(clients, rows, changes, (self.clients, *self.start.shape))
