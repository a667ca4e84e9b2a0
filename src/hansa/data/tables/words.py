"""Which spellings mean the same thing, and which mean nothing."""

import unicodedata

import polars as pl

SPREADSHEET_ERRORS = [
    "#N/A",
    "#DIV/0!",
    "#VALUE!",
    "#REF!",
    "#NAME?",
    "#NUM!",
    "#NULL!",
    "#SPILL!",
    "#CALC!",
    "#ERROR!",
]
# Letter case counts here: Na is sodium and Nan is a name.
MISSING = [
    *["", "?", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "<NA>"],
    *["null", "Null", "NULL", r"\N", "NaN", "nan", "NAN", "-nan", "NaT"],
    *SPREADSHEET_ERRORS,
]
DASHES = ["-", "--", "\N{EN DASH}", "\N{EM DASH}"]
# These stand for no value among numbers or dates, and are categories among text.
PLACEHOLDERS = [*DASHES, ".", "none", "unknown", "missing", "inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"]
# Word processors and phones swap these in as people type, and copying from the web brings invisible ones.
_PLAIN_MARKS = {
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2010\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\ufeff", ""),
}
_TO_PLAIN_MARKS = str.maketrans(_PLAIN_MARKS)
_MISSING = pl.Series(MISSING).implode()


def blank_missing(cells: pl.Series) -> pl.Series:
    missing = cells.is_in(_MISSING)
    return cells.set(missing, None) if missing.any() else cells


def column_key(name: str) -> str:
    """The form in which column names are compared.

    >>> column_key("  Blood   PRESSURE ")
    'blood pressure'
    """
    return " ".join(unicodedata.normalize("NFKC", name).translate(_TO_PLAIN_MARKS).casefold().split())


def fold(text: pl.Expr) -> pl.Expr:
    """The form in which cells are compared: one Unicode form, lower case, single spaces, plain punctuation."""
    lower = text.str.normalize("NFKC").str.to_lowercase()
    return lower.str.replace_many(_PLAIN_MARKS).str.replace_all(r"\s+", " ")


def quoted(text: str) -> str:
    """Shows a cell or a name in a message, cut short if it is long."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
