"""Dates as people write them. Cells come in folded."""

import polars as pl

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: str(number) for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_PART = r"[0-9]{1,2}|[a-z]{3,9}"
_BREAK = r"(?:st|nd|rd|th)?(?:[-/]|[.,] ?| )"
_DAY = rf"(?<first>[0-9]{{4}}|{_PART})(?<mark>{_BREAK})(?<second>{_PART}){_BREAK}(?<third>[0-9]{{4}}|[0-9]{{1,2}})"
_CLOCK = (
    r"(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])(?::(?<seconds>[0-5][0-9](?:\.[0-9]+)?))?(?: ?(?<half>[ap])m)?"
)
_ZONE = r" ?(?:z|utc|gmt)?(?:(?<zone_sign>[+-])(?<zone_hour>[01][0-9]):?(?<zone_minute>[0-5][0-9])?)?"
SHAPE = rf"^{_WEEKDAY}{_DAY}(?:(?:t|,? ){_CLOCK}{_ZONE})?$"


def read_date(order: str) -> pl.Expr:
    """Days since 1970 from the groups of `SHAPE`, or null. `order` settles only what the spelling leaves open."""
    first, second, third = pl.col("first"), pl.col("second"), pl.col("third")
    named_first, named_second = first.is_in(list(_MONTH_NUMBERS)), second.is_in(list(_MONTH_NUMBERS))
    # Without a month's name or a full year, 1.2.10 is a version and 10 11 12 is a list.
    short = (third.str.len_bytes() == 2) & ~named_first & ~named_second
    unlikely = short & ~pl.col("mark").is_in(["/", "-"]) & ((pl.col("mark") != ".") | (second.str.len_bytes() == 1))
    day = (
        pl.when(first.str.contains("^[0-9]{4}$"))
        .then(_day(first, second, third))
        .when(unlikely)
        .then(None)
        .when(named_first | (~named_second & (order == "mdy")))
        .then(_day(_full_year(third), first, second))
        .otherwise(_day(_full_year(third), second, first))
    )
    return day + _seconds() / 86_400


def _day(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    iso = pl.concat_str(year, month.replace(_MONTH_NUMBERS), day, separator="-")
    return iso.str.to_date("%Y-%m-%d", strict=False).cast(pl.Int32)


def _full_year(year: pl.Expr) -> pl.Expr:
    """Two digits mean 1969 to 2068, as in POSIX."""
    century = pl.when(year >= "69").then(pl.lit("19")).otherwise(pl.lit("20"))
    return pl.when(year.str.len_bytes() == 2).then(century + year).when(year.str.len_bytes() == 4).then(year)


def _seconds() -> pl.Expr:
    """The time since midnight, in UTC where the cell names an offset."""
    hour, minute, seconds, zone_hour, zone_minute = (
        pl.col(name).cast(pl.Float64).fill_null(0) for name in ("hour", "minute", "seconds", "zone_hour", "zone_minute")
    )
    hour = pl.when(pl.col("half").is_null()).then(hour).otherwise(hour % 12 + 12 * (pl.col("half") == "p"))
    east = pl.when(pl.col("zone_sign") == "-").then(-1).otherwise(1)
    return 3600 * (hour - east * zone_hour) + 60 * (minute - east * zone_minute) + seconds
