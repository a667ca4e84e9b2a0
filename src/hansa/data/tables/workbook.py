"""Reads one sheet of an xlsx workbook as rows of cells."""

import re
import zipfile
import zlib
from pathlib import Path

import fastexcel
import polars as pl

from hansa.data.tables.numbers import spell_stored
from hansa.data.tables.source import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES, Source
from hansa.errors import InputError


def read_sheet(path: Path, name: str | None) -> tuple[Source, pl.DataFrame]:
    """Gives a grid of the named sheet, or else of the largest visible one, which passes over covers and notes."""
    try:
        _refuse_oversized(path)
        book = fastexcel.read_excel(path)
        sheet = _choose_sheet(path, book, name)
        source = Source(path, sheet=sheet.name)
        source.require_width(sheet.width)
        views = [sheet, _load(book, sheet.name, "float"), _load(book, sheet.name, "boolean")]
        columns = list(zip(*(view.to_polars() for view in views), strict=True))
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or is not an xlsx workbook; save it again as xlsx or CSV") from error
    cells = pl.DataFrame([_spell(*column) for column in columns])
    return source, cells.select(cells=pl.concat_list(pl.all())).with_row_index("row", offset=1)


def _choose_sheet(path: Path, book: fastexcel.ExcelReader, wanted: str | None) -> fastexcel.ExcelSheet:
    names = [name for name in book.sheet_names if wanted is None or name.casefold() == wanted.casefold()]
    if not names:
        raise InputError(f"{path} has no sheet {wanted!r}; its sheets are {', '.join(map(repr, book.sheet_names))}")
    loaded = (_load(book, name, "string") for name in names)
    if not (sheets := [sheet for sheet in loaded if sheet.width and (wanted or sheet.visible == "visible")]):
        raise InputError(f"{Source(path, sheet=wanted)} is empty; it needs a row of column names and rows of data")
    largest = max(sheets, key=lambda sheet: sheet.width * sheet.height)
    if len(alike := [repr(sheet.name) for sheet in sheets if sheet.width == largest.width]) > 1:
        raise InputError(f"{path} has tables of one width in the sheets {', '.join(alike)}; name one with --sheet")
    return largest


def _load(book: fastexcel.ExcelReader, name: str, dtype: fastexcel.DType) -> fastexcel.ExcelSheet:
    return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)  # empty rows stay, to keep the numbering


def _spell(text: pl.Series, numbers: pl.Series, truths: pl.Series) -> pl.Series:
    """As text, fastexcel rounds numbers to nine decimals. This restores the fifteen digits that Excel shows."""
    rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    exact = numbers.round_sig_figs(15).cast(pl.String).zip_with(rounded, text)
    is_stored_number = truths.is_not_null()  # text has no truth value, even if it looks like a number
    return spell_stored(exact).zip_with(is_stored_number, text).str.strip_chars().fill_null("").alias(text.name)


def _refuse_oversized(path: Path) -> None:
    """A sheet is held as a full rectangle, so one cell in a far corner can take all memory."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path} unzips to over {MAX_WORKBOOK_BYTES:,} bytes; save it as CSV or Parquet")
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                with archive.open(name) as part:
                    corner = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', part.read(4096))
                if corner and _column_number(corner[1]) * int(corner[2]) > MAX_SHEET_CELLS:
                    raise InputError(
                        f"{path} has a sheet that reaches cell {(corner[1] + corner[2]).decode()}, which spans over "
                        f"{MAX_SHEET_CELLS:,} cells; delete the unused rows and columns, or save it as CSV"
                    )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
