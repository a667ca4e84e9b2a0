"""Reads each cell alone. No row can change how another is read, or stop a site with an error."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from hansa.data.tables import Column, Table
from hansa.data.tables.conventions import Conventions
from hansa.data.tables.source import Source
from hansa.prepare.moments import Floats


def settled(table: Table, kinds: Iterable[tuple[str, str]] = ()) -> Table:
    """Fixes the conventions that the file's other rows would settle, and blanks cells not of their column's kind."""
    given = next(iter(table)).conventions
    conventions = replace(given, decimal=given.decimal or ".", dates=given.dates or "dmy")
    cells = {column.name: column.spelled for column in table}
    for name, kind in set(kinds):
        if kind != "text":
            column = replace(table[name], conventions=conventions)
            cells[column.name] = cells[column.name].set(pl.Series(np.isnan(values_of(column, kind))), "")
    return Table(pl.DataFrame(cells), table.rows, conventions)


def values_of(column: Column, kind: str) -> Floats:
    """Gives numbers, or dates as days, with NaN for any other cell."""
    return (column.as_dates if kind == "date" else column.as_numbers).values.cast(pl.Float64).to_numpy()


def as_categories(spellings: Iterable[str]) -> list[str | None]:
    """Gives the form in which a cell so spelled is compared."""
    cells = pl.Series([spelling.strip() for spelling in spellings], dtype=pl.String)
    conventions = Conventions(Source(Path()), list, ".", "dmy")
    return Column("", cells, pl.int_range(len(cells), eager=True), conventions).categories().to_list()
