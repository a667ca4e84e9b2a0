"""One site's CSV, Parquet or xlsx file, read into clean columns."""

from hansa.data.tables.column import Cell, Column, Kind, Reading
from hansa.data.tables.reading import read_table, stream_table
from hansa.data.tables.table import Table
from hansa.data.tables.words import column_key, quoted

__all__ = ["Cell", "Column", "Kind", "Reading", "Table", "column_key", "quoted", "read_table", "stream_table"]
