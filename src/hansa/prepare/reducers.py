"""The two ways in which values leave a site. Neither result depends on the order of the sites."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

import msgspec
import torch

from hansa.core import operators
from hansa.core.columns import Column
from hansa.core.reducers import Reducer
from hansa.core.steps import Chunk
from hansa.core.types import OpaqueType, PlainForm
from hansa.core.value import Value
from hansa.errors import InputError
from hansa.prepare.limits import MAX_CHARACTERS, MAX_ENTRIES

# A site's entries are tuples of strings, each with a count of rows. Their union keeps the counts by site.
Entries = dict[tuple[str, ...], int]
United = dict[tuple[str, ...], dict[int, int]]

UNITED = OpaqueType("counts by entry and site")

_Text = Annotated[str, msgspec.Meta(max_length=MAX_CHARACTERS)]
_Rows = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


def entries_of(strings: int) -> OpaqueType:
    """The type of a site's entries, each of so many strings."""
    entry = Annotated[tuple[_Text, ...], msgspec.Meta(min_length=strings, max_length=strings)]
    listed = Annotated[list[tuple[entry, _Rows]], msgspec.Meta(max_length=MAX_ENTRIES)]
    return OpaqueType(
        f"counts of up to {MAX_ENTRIES} entries, each {strings} strings of up to {MAX_CHARACTERS} characters",
        # Sorted, as the order in which a site met them could tell something of its rows.
        PlainForm(lambda entries: sorted(entries.items()), lambda plain: dict(msgspec.convert(plain, listed))),
    )


def union(entries: Value) -> Value:
    return operators.reduce(Union(entries.member), entries, UNITED)


def exact_sum(matrices: Value) -> Value:
    """Adds float64 matrices whose height only the data reveals, rounding once at the end."""
    return operators.reduce(ExactSum(matrices.member), matrices, matrices.member)


def bounded(entries: Entries) -> Entries:
    """Holds a site to the size that `entries_of` states."""
    if len(entries) > MAX_ENTRIES:
        raise InputError(f"the columns have over {MAX_ENTRIES:,} categories in all; leave some out with --ignore")
    if long := next((text for entry in entries for text in entry if len(text) > MAX_CHARACTERS), None):
        raise InputError(f"the name or class that starts {long[:40]!r} has over {MAX_CHARACTERS:,} characters; cut it")
    return entries


class Union(Reducer):
    fate = "to be listed by site"

    def zero(self) -> United:
        return {}

    def accumulate(self, chunk: Chunk, total: United, column: Column) -> United:
        for site, entries in zip(chunk.clients, column.each(), strict=True):
            self.merge(total, {entry: {site: count} for entry, count in entries.items()})
        return total

    def merge(self, total: United, other: United) -> United:
        for entry, counts in other.items():
            total.setdefault(entry, {}).update(counts)
        return total


@dataclass
class _Total:
    shape: torch.Size
    terms: list[Fraction]


class ExactSum(Reducer):
    """Keeps the total as fractions, since adding floats in another order would change the last bits."""

    fate = "to be added up"

    def check(self, total: Any, value: Any) -> None:
        super().check(total, value)
        if total is not None and total.shape != value.shape:
            raise InputError("a matrix has another height than at the sites before")

    def zero(self) -> None:
        return None

    def accumulate(self, chunk: Chunk, total: Any, column: Column) -> Any:
        for matrix in column.each():
            total = self.merge(total, _Total(matrix.shape, [*map(Fraction, matrix.flatten().tolist())]))
        return total

    def merge(self, total: Any, other: Any) -> Any:
        if total is None or other is None:
            return total or other
        return _Total(total.shape, [left + right for left, right in zip(total.terms, other.terms, strict=True)])

    def report(self, total: _Total) -> torch.Tensor:
        return torch.tensor([*map(float, total.terms)], dtype=torch.float64).reshape(total.shape)
