"""Numbers as people write them. Cells come in folded, unless a function says otherwise."""

import polars as pl

_UNIT = r"(?:\p{Sc}|r\$|us\$)"
_DIGITS = r"[0-9.,](?:[0-9.,' ]*[0-9.,])?(?:e[+-]?[0-9]+)?"
_AMOUNT = rf"(?:{_UNIT} ?)?{_DIGITS}(?: ?(?:{_UNIT}|%))?"
# A sign leads, trails or follows the currency; accountants write brackets instead.
SHAPE = rf"^(?:[+-]? ?{_AMOUNT}|{_UNIT} ?(?:-{_DIGITS}|\({_DIGITS}\))|{_AMOUNT}-|\({_AMOUNT}\))$"
THOUSANDS_POINT = r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}(?:[eE].*)?$"  # 1.234 may be over a thousand


def read_plain(cells: pl.Series) -> pl.Series:
    """The values of the cells that a program would have written, which need no pattern. Nor folding."""
    values = cells.cast(pl.Float64, strict=False)
    return values.set(values.is_finite().not_().fill_null(False), None)


def spell_stored(cells: pl.Series) -> pl.Series:
    """Writes 1.234 as 1.2340, for numbers that were stored as such and so are in no doubt."""
    return cells.str.replace(r"^(-?[1-9][0-9]{0,2}\.[0-9]{3})(e|$)", "${1}0${2}")


def read_number(cell: pl.Expr, decimal: str) -> pl.Expr:
    """The value of each cell of the right `SHAPE` if `decimal` is its decimal mark, or null if it cannot be."""
    group = rf"[{',' if decimal == '.' else '.'}' ]"
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}"  # or lakhs
    digits = cell.str.extract(_DIGITS, 0)
    fits = digits.str.contains(rf"^(?:{whole})(?:[{decimal}][0-9]*)?(?:e.*)?$")
    size = digits.str.replace_all(group, "").str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    sign = pl.when(cell.str.contains(r"^[^0-9]*[(-]|-$")).then(-1).otherwise(1)
    scale = pl.when(cell.str.contains("%", literal=True)).then(100).otherwise(1)
    return pl.when(fits & size.is_finite()).then(sign * size / scale)
