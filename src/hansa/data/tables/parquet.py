"""Reads a Parquet file as text, so that its cells mean what they would in a CSV file."""

from collections.abc import Iterator

import polars as pl

from hansa.data.tables.header import is_unnamed, require_names
from hansa.data.tables.layout import Batch
from hansa.data.tables.numbers import spell_stored
from hansa.data.tables.source import Source
from hansa.errors import InputError

BATCH_CELLS = 1 << 20


def read_parquet(source: Source) -> Iterator[Batch]:
    try:
        scan = pl.scan_parquet(source.path, glob=False)
        names = [name for name in scan.collect_schema() if not is_unnamed(name)]
        require_names(str(source), names)
        source.require_width(len(names))
        row = 1
        for stored in scan.collect_batches(chunk_size=max(BATCH_CELLS // len(names), 1)):
            text = [
                _spell(stored[name].alias("")).str.strip_chars().fill_null("").alias(name.strip()) for name in names
            ]
            yield Batch(pl.DataFrame(text), pl.int_range(row, row + stored.height, eager=True))
            row += stored.height
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{source} is damaged or is not a Parquet file; export it again") from error


def _spell(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        return column.to_frame("value").to_struct().struct.json_encode()
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    return spell_stored(column.cast(pl.String)) if column.dtype.is_numeric() else column.cast(pl.String)
