"""Tells the row of column names from the titles and comments above it."""

import re
from collections import Counter

from hansa.data.tables.words import MISSING, column_key, quoted
from hansa.errors import InputError

HEAD_ROWS = 200
_TITLE_ROWS = 10
_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,:/ -]*(?:[eE][+-]?\d+)?")
_PANDAS_INDEX = re.compile(r"Unnamed: \d+(?:\.\d+)?|__index_level_\d+__")


def usual_length(lengths: list[int]) -> int:
    """The length of row that accounts for the most cells."""
    counts = Counter(lengths)
    return max(counts, key=lambda length: length * counts[length])


def find_header(head: list[list[str]], column: str | None = None) -> int:
    """The index of the header among a file's first rows, none of which is empty.

    Above a single column, a title has the shape of a header. Only the `column`'s name tells them apart.
    """
    by_shape = _header_by_shape(head)
    if column is None or column_key(column) in map(column_key, head[by_shape]):
        return by_shape
    names = [[column_key(cell) for cell in row if cell] for row in head[:_TITLE_ROWS]]
    return names.index([column_key(column)]) if [column_key(column)] in names else by_shape


def _header_by_shape(head: list[list[str]]) -> int:
    length = usual_length([len(row) for row in head])
    fullest = max(_filled(row) for row in head if len(row) == length)
    # Titles fill few cells, and a comment only looks like a row if its commas happen to fit.
    wide = [
        index
        for index, row in enumerate(head)
        if 2 * (_filled(row) + (not row[0] and len(row) == 2)) > fullest
        and (len(row) == length or not _is_comment(row))
    ]
    # Export details and group names can be wide too, but then a full row of words follows, with figures below it.
    full = next((index for index in wide if _filled(head[index]) >= fullest and not _is_comment(head[index])), None)
    if full is not None and not _has_figures(head[full]) and any(map(_has_figures, head[full + 1 : full + 2])):
        return wide[0] if _names_all(head[wide[0]], fullest) else full
    return wide[0]


def is_unnamed(name: str) -> bool:
    return not name.strip() or bool(_PANDAS_INDEX.fullmatch(name))


def require_header(place: str, names: list[str]) -> None:
    if any(map(_NUMERIC.fullmatch, names)) and all(name in MISSING or _NUMERIC.fullmatch(name) for name in names):
        raise InputError(f"{place} holds numbers where the column names should be; add a first row that names them")
    require_names(place, names)


def require_names(place: str, names: list[str]) -> None:
    if not names:
        raise InputError(f"{place}: no column has a name; name them")
    seen: dict[str, str] = {}
    for name in names:
        if (key := column_key(name)) in seen:
            raise InputError(f"{place}: columns {quoted(seen[key])} and {quoted(name)} have the same name; rename one")
        seen[key] = name


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#")


def _has_figures(row: list[str]) -> bool:
    return any(map(_NUMERIC.fullmatch, row))


def _names_all(row: list[str], fullest: int) -> bool:
    """Whether a row is a header already: it is full, but perhaps for an index, and is no remark."""
    return _filled(row) + (not row[0]) >= fullest and not row[0].startswith("# ")
