"""Parsing of date and time strings to Unix microseconds. A string without a time zone is in UTC."""

import re
import warnings
from itertools import product

import polars as pl

from influence.errors import OptionError
from influence.io.cells import AMBIGUOUS_NUMBER_MESSAGE, AMBIGUOUS_NUMBER_PATTERN, CellError

DATE_FORMATS = [
    *(f"%Y{separator}%m{separator}%d" for separator in "-/. "),
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a, %d %B %Y",
]
TIME_FORMATS = ["T%H:%M:%S%.f", " %H:%M:%S%.f", "T%H:%M", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p", ", %H:%M:%S%.f"]
ZONE_FORMATS = ["", "%#z", " UTC", " GMT", "%#z UTC"]
DATETIME_FORMATS = ["%Y%m%dT%H%M%S%.f", "%Y%m%dT%H%M%S%.f%#z", "%a %b %d %H:%M:%S %z %Y", "%a %b %d %H:%M:%S %Y"]
YEAR_1000 = -30_610_224_000_000_000  # In Unix microseconds. An earlier result is a misparsed two-digit year.


def infer_day_first(text: pl.Series) -> bool | None:
    """Return whether dates such as 13/04/2024 have the day first, or None if all are ambiguous or they conflict."""
    has_day_first = text.str.contains(r"^\s*(1[3-9]|[23]\d)[-/.]\d\d?[-/.]\d{4}(\D|$)").any()
    has_month_first = text.str.contains(r"^\s*\d\d?[-/.](1[3-9]|[23]\d)[-/.]\d{4}(\D|$)").any()
    return None if has_day_first == has_month_first else has_day_first


def parse_dates_with_format(text: pl.Series, date_format: str) -> pl.Series:
    """Return Unix microseconds, null where `date_format` does not match. An invalid format raises `OptionError`."""
    if "%Z" in date_format:
        raise OptionError("`date_format` has %Z, but names of zones are ambiguous: export offsets and use %z")
    if not re.search(r"%[-_0]?[YyGgFDscxv+]", date_format):
        raise OptionError(f"`date_format` {date_format!r} has no year: add one to the times, and %Y to the format")
    if re.search(r"%-?[HIkl]", date_format) and not re.search(r"%-?M", date_format):  # polars needs minutes too.
        text = text + " 00"
        date_format += " %M"
    try:
        with warnings.catch_warnings(action="ignore"):
            pattern = date_format.replace(".%f", "%.f")
            if "%f" not in pattern:
                return _parse_format(text, pattern)
            # In polars a bare %f counts nanoseconds, while %3f, %6f and %9f are fractions of a second.
            attempts = [_parse_format(text, pattern.replace("%f", f"%{digit_count}f")) for digit_count in (3, 6, 9)]
            return pl.select(pl.coalesce(attempts)).to_series()
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise OptionError(f"`date_format` {date_format!r} is not usable ({cause}): give one such as %d/%m/%Y") from None


def parse_dates(text: pl.Series, day_first: bool | None) -> pl.Series:
    """Parse dates in any mixture of the built-in formats, no two of which interpret a string differently.

    Args:
        text: The strings to parse.
        day_first: The order of day and month in dates such as 03/04/2024, or None to infer it from `text`.

    Returns:
        Unix microseconds, with null for null.

    Raises:
        CellError: If a string matches no format.
    """
    if day_first is None:
        day_first = infer_day_first(text)
    date_formats = list(DATE_FORMATS)
    if day_first is not None:
        field_order = ("%d", "%m", "%Y") if day_first else ("%m", "%d", "%Y")
        date_formats += [separator.join(field_order) for separator in "/.-"]
    microseconds = pl.Series(text.name, dtype=pl.Int64).extend_constant(None, len(text))
    pending_rows = text.is_not_null().arg_true()
    while len(pending_rows):  # Find the format of the first pending row, and apply it to all of them.
        pending = text.gather(pending_rows)
        first_cell = pending[0]
        formats = map("".join, product(date_formats, TIME_FORMATS, ZONE_FORMATS)) if ":" in first_cell else date_formats
        for pattern in (*formats, *DATETIME_FORMATS):
            if _parse_format(pending[:1], pattern)[0] is not None:
                break
        else:
            raise CellError(
                pending_rows[0], f"{text.name} {first_cell[:60]!r} {_describe_failure(first_cell, day_first)}"
            )
        parsed = _parse_format(pending, pattern)
        microseconds = microseconds.scatter(pending_rows, parsed)
        pending_rows = pending_rows.filter(parsed.is_null())
    return microseconds


def _parse_format(text: pl.Series, pattern: str) -> pl.Series:
    microseconds = text.str.to_datetime(pattern, time_unit="us", time_zone="UTC", strict=False).to_physical()
    is_too_early = microseconds < YEAR_1000
    return microseconds.set(is_too_early, None) if is_too_early.any() else microseconds


def _describe_failure(cell: str, day_first: bool | None) -> str:
    """Return the cause and fix for a cell that matches no format."""
    if re.match(AMBIGUOUS_NUMBER_PATTERN, cell):
        return AMBIGUOUS_NUMBER_MESSAGE
    if day_first is not None and re.match(r"\d\d?[-/.]\d\d?[-/.]\d{4}", cell):
        return f"is not a date with the {'day' if day_first else 'month'} first: correct it, or give `date_format`"
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d", cell):
        return "is ambiguous in the order of day and month: give `date_format`, such as '%d/%m/%Y' or '%m/%d/%Y %H:%M'"
    return "is not a number or a date in a known form: correct it, or give `date_format`"
