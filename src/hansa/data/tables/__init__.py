"""One site's CSV, Parquet or xlsx file, read into clean columns."""

from hansa.data.tables.column import Cell as Cell
from hansa.data.tables.column import Column as Column
from hansa.data.tables.column import Kind as Kind
from hansa.data.tables.column import Reading as Reading
from hansa.data.tables.reading import read_table, stream_table
from hansa.data.tables.table import Table
from hansa.data.tables.words import column_key as column_key
from hansa.data.tables.words import quoted as quoted

__all__ = ["Table", "read_table", "stream_table"]
