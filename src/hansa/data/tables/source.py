"""A file as messages name it, and the limits on what it may hold."""

from dataclasses import dataclass
from pathlib import Path

from hansa.errors import InputError

MAX_COLUMNS = 20_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_WORKBOOK_BYTES = 2_000_000_000
MAX_SHEET_CELLS = 100_000_000


@dataclass(frozen=True)
class Source:
    """Where cells come from. Only a text file has a separator, and only a workbook a sheet."""

    path: Path
    separator: str | None = None
    sheet: str | None = None

    def __str__(self) -> str:
        return f"{self.path}, sheet {self.sheet!r}" if self.sheet else str(self.path)

    def at(self, row: int) -> str:
        return f"{self}, {'line' if self.separator else 'row'} {row}"

    def require_width(self, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise InputError(f"{self} has {columns:,} columns and the limit is {MAX_COLUMNS:,}; remove some")
