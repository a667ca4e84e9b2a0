"""Turns a grid of cells into named columns, and refuses rows that are not data.

A grid is a frame of `row`, the number that the user sees, and `cells`, a list of trimmed text.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import polars as pl

from hansa.data.tables.header import HEAD_ROWS, find_header, is_unnamed, require_header
from hansa.data.tables.source import Source
from hansa.data.tables.words import quoted
from hansa.errors import InputError

_CELLS = pl.col("cells")
_HAS_CONTENT = _CELLS.list.join("").str.contains(r"[^-\x{2013}\x{2014}]")  # a row of dashes is a ruled line
_TOTAL = r"(?i)^(?:(?:grand |sub-?)?totals?|totale|sum|summe|gesamt|average|mean)(?: ?:| ?\(.*\))?$"


@dataclass(frozen=True)
class Batch:
    text: pl.DataFrame
    rows: pl.Series


def lay_out(source: Source, grids: Iterable[pl.DataFrame], column: str | None) -> Iterator[Batch]:
    grids = (grid.filter(_HAS_CONTENT) for grid in grids)
    start = _take_head(source, grids)
    source.require_width(start["cells"].head(HEAD_ROWS).list.len().sort()[-1])
    head = start["cells"].head(HEAD_ROWS).to_list()
    index = find_header(head, column)
    layout = _Layout(source, head[index], lengths=[len(row) for row in head[index : index + 2]])
    require_header(source.at(start["row"][index]), [head[index][position] for position in layout.named])
    batches = (layout.batch(grid) for grid in chain([start[index + 1 :]], grids) if grid.height)
    yield from _refusing_footers(source, (batch for batch in batches if batch.rows.len()))


def _take_head(source: Source, grids: Iterator[pl.DataFrame]) -> pl.DataFrame:
    taken = []
    for grid in grids:
        taken.append(grid)
        if sum(map(len, taken)) >= HEAD_ROWS:
            break
    if not any(map(len, taken)):
        raise InputError(f"{source} is empty; it needs a row of column names and rows of data")
    return pl.concat(taken)


class _Layout:
    """Which cells of a row go to which column. Unnamed columns on the left are an index; others must be empty."""

    def __init__(self, source: Source, header: list[str], lengths: list[int]) -> None:
        self.source = source
        self.header = header
        self.lengths = lengths  # the header's and the first row's, as either may lack the other's trailing separator
        self.named = [position for position, name in enumerate(header) if not is_unnamed(name)]

    def batch(self, grid: pl.DataFrame) -> Batch:
        self._refuse_ragged(grid)
        grid = self._without_repeated_headers(grid)
        self._refuse_unnamed_values(grid)
        cells = grid["cells"].list
        text = [cells.get(position).alias(self.header[position]) for position in self.named]
        return Batch(pl.DataFrame(text), grid["row"].cast(pl.Int64))

    def _refuse_ragged(self, grid: pl.DataFrame) -> None:
        length = _CELLS.list.len()
        ragged = grid.filter(~length.is_in(self.lengths) | (length <= self.named[-1]))
        if ragged.height:
            row, cells = ragged.row(0)
            way_out = "add the missing cells, or delete the line if it is a note"
            if len(cells) > len(self.header):
                way_out = f"put quotes around any cell that contains {self.source.separator!r}"
            raise InputError(
                f"{self.source.at(row)}, which starts with {quoted(cells[0])}, has {len(cells)} "
                f"cell{'s' * (len(cells) > 1)} where the header has {len(self.header)}; {way_out}"
            )

    def _without_repeated_headers(self, grid: pl.DataFrame) -> pl.DataFrame:
        # Three names are proof enough. Files joined end to end also repeat their byte-order mark.
        repeats = (
            _CELLS.list.get(position).str.strip_chars('\ufeff"').str.to_lowercase() == self.header[position].lower()
            for position in self.named[:3]
        )
        return grid.filter(~pl.all_horizontal(repeats))

    def _refuse_unnamed_values(self, grid: pl.DataFrame) -> None:
        blank = {position for position, name in enumerate(self.header) if not name}
        for position in sorted(blank.union(range(len(self.header), max(self.lengths)))):
            cell = _CELLS.list.get(position, null_on_oob=True)
            if position > self.named[0] and (found := grid.select("row", cell).filter(_CELLS != "")).height:
                row, text = found.row(0)
                cause = ", as when a number such as 1,007 lacks quotes" * (self.source.separator == ",")
                raise InputError(
                    f"{self.source.at(row)}: {quoted(text)} is in column {position + 1}, which has no name; "
                    f"name the column, or check the row for a cell too many{cause}"
                )


def _refusing_footers(source: Source, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Passes batches on, then checks the last row. "Total" is just a category if other rows start with it too."""
    batch, totals = None, 0
    for batch in batches:
        totals += int(_is_total(batch.text).sum())
        yield batch
    if batch is None:
        return
    last = batch.text.row(-1)
    is_total = len(last) > 1 and totals == 1 and _is_total(batch.text.tail(1)).any()
    is_note = len(last) > 2 and " " in last[0] and not any(last[1:])
    if is_total or is_note:
        text = quoted(next(filter(None, last)))
        raise InputError(f"{source.at(batch.rows[-1])}: {text} looks like a total or a footnote; delete that row")


def _is_total(text: pl.DataFrame) -> pl.Series:
    first_filled = pl.coalesce(cells.alias("").replace("", None) for cells in text[:, :3])
    return pl.select(first_filled.str.contains(_TOTAL)).to_series()
