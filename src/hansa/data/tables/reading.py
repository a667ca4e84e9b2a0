"""Opens a file of any supported format as a table."""

from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path

import polars as pl

from hansa.data.tables.conventions import Conventions
from hansa.data.tables.delimited import find_separator, read_delimited
from hansa.data.tables.layout import Batch, lay_out
from hansa.data.tables.parquet import read_parquet
from hansa.data.tables.source import Source
from hansa.data.tables.table import Table
from hansa.data.tables.workbook import read_sheet
from hansa.errors import InputError


def read_table(
    path: str | PathLike[str],
    *,
    encoding: str = "utf-8",
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
) -> Table:
    """Reads a CSV, TSV, Parquet or xlsx file.

    `decimal` ("," or ".") and `dates` ("dmy" or "mdy") say what 1,234 and 01/02/2024 mean, where the file does not.
    """
    source, read = _open(Path(path), encoding, sheet)
    conventions = Conventions(source, lambda: (batch.text for batch in batches), decimal, dates)
    batches = list(_requiring_rows(source, read()))
    return Table(pl.concat(batch.text for batch in batches), pl.concat(batch.rows for batch in batches), conventions)


def stream_table(
    path: str | PathLike[str],
    *,
    encoding: str = "utf-8",
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    column: str | None = None,
) -> Iterator[Table]:
    """Yields the rows of `read_table` in batches of a few megabytes; a workbook is one batch.

    A cell has the same value in a batch as in the whole table, but a column's `kind` describes that batch alone.
    A fault is raised when it is reached, which may be after the last batch. In a file of one column, `column` tells
    its name from a title above it.
    """
    source, read = _open(Path(path), encoding, sheet, column)
    conventions = Conventions(source, lambda: (batch.text for batch in read()), decimal, dates)
    for batch in _requiring_rows(source, read()):
        yield Table(batch.text, batch.rows, conventions)


def _open(
    path: Path, encoding: str, sheet: str | None, column: str | None = None
) -> tuple[Source, Callable[[], Iterator[Batch]]]:
    """Goes by a file's first bytes, since exports are often misnamed. The function reads it from the start."""
    signature = _signature(path)
    if signature == b"PAR1":
        return Source(path), lambda: read_parquet(Source(path))
    if signature == b"PK\3\4":
        source, grid = read_sheet(path, sheet)
        return source, lambda: lay_out(source, [grid], column)
    source = Source(path, separator=find_separator(path, encoding))
    return source, lambda: lay_out(source, read_delimited(source, encoding), column)


def _signature(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a {'folder' if path.is_dir() else 'stream'}; name a CSV, Parquet or xlsx file")
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def _requiring_rows(source: Source, batches: Iterator[Batch]) -> Iterator[Batch]:
    first = next(batches, None)
    if first is None or first.rows.is_empty():
        raise InputError(f"{source} has column names but no rows; check the export")
    yield first
    yield from batches
