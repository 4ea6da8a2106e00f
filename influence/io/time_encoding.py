"""Conversion between the times in input tables (dates, Unix times or plain numbers) and ticks.

A tick is the int64 time unit used throughout the package. A `TimeEncoding` is inferred from the action log's time
column. It parses all other times and durations, and converts ticks back to the form of the input.
"""

import re
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl

from influence.errors import OptionError, ValidationError
from influence.io.cells import (
    CellError,
    cast_ids_to_text,
    normalize_missing_values,
    normalize_number_text,
    parse_floats,
    reject_cells,
)
from influence.io.dates import infer_day_first, parse_dates, parse_dates_with_format

UNIT_EXPONENTS = {"s": 0, "ms": 3, "us": 6, "ns": 9}  # A second is 10**exponent units.
UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
SECONDS_PER_UNIT = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
DURATION_UNIT_PATTERN = (
    "w|weeks?|d|days?|h|hrs?|hours?|(?-i:m)|mins?|minutes?|s|secs?|seconds?"  # a capital M may mean months
)
MAX_TICKS = 2**62  # ticks stay within this, so that a difference or an added horizon cannot overflow
PLAUSIBLE_EPOCH_RANGE = (6.3e8, 4.2e9)  # Unix seconds from 1990 to about 2100
TEXT_EPOCHS = (-30_610_224_000, 253_402_300_800)  # Unix seconds of the years 1000 to 9999, which `parse_dates` parses
DATE_SERIALS = (32_874, 55_153)  # a spreadsheet's day numbers from 1990 to 2050
MAX_SERIAL_SPAN = 7_305  # 20 years of those, or two hours of seconds
MAX_EPOCH_DIGITS = 11  # A number of more digits is assumed to be in a finer unit than seconds.
DAY_AFTER_YEAR_PATTERN = r"%[Yy][^%]*%[-_0]?[de][^%]*%[-_0]?m"  # in a `date_format`
MEDIAN_SAMPLE_SIZE = 10_000
COMPACT_DATE_FORMATS = {  # By digit count.
    6: "%Y%m",
    8: "%Y%m%d",
    10: "%Y%m%d%H",
    12: "%Y%m%d%H%M",
    14: "%Y%m%d%H%M%S",
    17: "%Y%m%d%H%M%S%3f",
}
DATETIME_OUTPUT_FORMAT = "%Y-%m-%d %H:%M:%S%.f UTC"


def infer_epoch_unit(value: float) -> str | None:
    """Return the unit in which `value` is a Unix time within `PLAUSIBLE_EPOCH_RANGE`, or None if there is none."""
    for unit, exponent in UNIT_EXPONENTS.items():
        if PLAUSIBLE_EPOCH_RANGE[0] <= value / 10**exponent < PLAUSIBLE_EPOCH_RANGE[1]:
            return unit
    return None


def _infer_unit_from_magnitude(value: float) -> str:
    """Return the coarsest unit in which `value` is below 10**MAX_EPOCH_DIGITS seconds."""
    for unit, exponent in UNIT_EXPONENTS.items():
        if abs(value) < 10 ** (MAX_EPOCH_DIGITS + exponent):
            return unit
    return "ns"


def _estimate_numeric_median(cells: pl.Series, date_format: str | None) -> float | None:
    """Return the median of a sample of a column's nonzero numbers, or None for a column of dates."""
    sample = cells.drop_nulls().gather_every(cells.count() // MEDIAN_SAMPLE_SIZE + 1)
    if cells.dtype.is_temporal():
        return None
    if cells.dtype.is_integer() and not date_format:
        integers = sample.cast(pl.Float64).to_numpy()
        integers = np.sort(integers[integers != 0])
        return float(integers[(len(integers) - 1) // 2]) if len(integers) else 0.0
    if date_format and parse_dates_with_format(cast_ids_to_text(sample), date_format).count():
        return None
    values, is_invalid = parse_floats(sample, decimal_comma=True)  # 15,000 is a number under either convention.
    if is_invalid.sum() > values.count():
        return None
    median = values.filter(values.is_finite() & (values != 0)).quantile(0.5, "lower")
    return median if isinstance(median, float) else 0.0


@dataclass(frozen=True)
class TimeEncoding:
    """The mapping between times and ticks. Given the encoding, a time's tick depends on no other row.

    A tick is a microsecond for dates and for Unix times in seconds, milliseconds or microseconds; a nanosecond for
    Unix nanoseconds; and a millionth of the unit for any other numbers.
    """

    is_datetime: bool = False  # whether the action log gave dates, not numbers
    decimals: int = 6  # the number n is n * 10**decimals ticks
    unit: str | None = None  # the `time_unit` option, if it was given
    median_tick: int = 0  # the action log's median tick
    date_format: str | None = None
    day_first: bool | None = None  # for dates such as 03/04/2024, where the action log or the format determines it
    date_serials: bool = False  # whether the action log's numbers look like a spreadsheet's day numbers
    # The form of the action log that was read last, which `decode_ticks` restores. It is not stored.
    output_type: str | None = field(default=None, compare=False)  # "number", "date", or a datetime's unit
    output_zone: str | None = field(default=None, compare=False)

    @classmethod
    def from_column(
        cls, cells: pl.Series, time_unit: str | None = None, date_format: str | None = None
    ) -> "TimeEncoding":
        """Infer the encoding of an action log's time column. `median_tick` is provisional until `fit_median_tick`.

        Args:
            cells: The time column, as strings, numbers or dates.
            time_unit: The unit of numeric times, a key of `UNIT_EXPONENTS`.
            date_format: The strptime format of date strings.

        Raises:
            OptionError: If `time_unit` or `date_format` is invalid.
            CellError: If values such as 20240301 could be either dates or numbers.
        """
        median = _estimate_numeric_median(cells, date_format)
        if median is None:
            day_first = None if cells.dtype.is_temporal() else infer_day_first(cast_ids_to_text(cells))
            return cls(is_datetime=True, day_first=day_first).override_format(time_unit, date_format)
        if not time_unit:
            _reject_compact_dates(cells, median)
        if date_format and not time_unit and not infer_epoch_unit(median):  # Beside Unix times, it is another table's.
            raise CellError(0, f"{cells.name} {str(cells[0])!r} {_describe_format_mismatch(date_format)}")
        decimals = max(0, 6 - UNIT_EXPONENTS.get(time_unit or _infer_unit_from_magnitude(median), 0))
        return replace(
            cls().override_format(time_unit, date_format), decimals=decimals, median_tick=int(median * 10**decimals)
        )

    def fit_median_tick(self, ticks: np.ndarray) -> "TimeEncoding":
        """Return a copy with `median_tick` and `date_serials` computed from the nonzero `ticks`."""
        ticks = ticks[ticks != 0]
        if not len(ticks):
            return replace(self, median_tick=0)
        min_time = ticks.min() / 10**self.decimals
        max_time = ticks.max() / 10**self.decimals
        date_serials = DATE_SERIALS[0] <= min_time and max_time <= min(DATE_SERIALS[1], min_time + MAX_SERIAL_SPAN)
        median = np.partition(ticks, len(ticks) // 2)[len(ticks) // 2]
        return replace(self, median_tick=int(median), date_serials=bool(date_serials) and not self.is_datetime)

    def fit_output_type(self, cells: pl.Series) -> "TimeEncoding":
        """Return a copy that decodes ticks to the type of `cells`. Dates in text become UTC datetimes."""
        if isinstance(cells.dtype, pl.Datetime):
            return replace(self, output_type=cells.dtype.time_unit, output_zone=cells.dtype.time_zone)
        if cells.dtype == pl.Date:
            return replace(self, output_type="date", output_zone=None)
        may_hold_dates = self.date_format or not cells.dtype.is_numeric()
        if may_hold_dates and _estimate_numeric_median(cells, self.date_format) is None:
            return replace(self, output_type="us", output_zone="UTC")
        return replace(self, output_type="number", output_zone=None)

    def override_format(self, time_unit: str | None, date_format: str | None) -> "TimeEncoding":
        """Return an encoding with the same ticks that parses numbers in `time_unit` and dates in `date_format`."""
        if time_unit and time_unit not in UNIT_EXPONENTS:
            raise OptionError(f"`time_unit` is {time_unit!r}: give one of {', '.join(UNIT_EXPONENTS)}")
        encoding = self
        if time_unit:
            encoding = replace(self, unit=time_unit, decimals=self._second_exponent - UNIT_EXPONENTS[time_unit])
        day_first = {"%d": True, "%m": False}.get((date_format or "").replace("%-", "%")[:2], self.day_first)
        return replace(encoding, date_format=date_format or self.date_format, day_first=day_first)

    @property
    def _assumed_unit(self) -> str:
        return self.unit or ("s" if self.is_datetime else _infer_unit_from_magnitude(self._median_value))

    @property
    def _median_value(self) -> float:
        return self.median_tick / 10.0**self.decimals

    @property
    def _second_exponent(self) -> int:
        """The base-10 logarithm of the number of ticks per second."""
        return self.decimals + UNIT_EXPONENTS[self._assumed_unit]

    @property
    def _is_calendar_time(self) -> bool:
        """Whether ticks represent calendar dates."""
        return self.is_datetime or infer_epoch_unit(self.median_tick / 10**self._second_exponent) == "s"

    def parse_column(self, cells: pl.Series, decimal_comma: bool = False, null_value: int | None = None) -> np.ndarray:
        """Convert a column of times to int64 ticks.

        Args:
            cells: Strings, numbers or dates.
            decimal_comma: Whether the string `1,234` means 1.234.
            null_value: The tick for an empty cell, or None to reject empty cells.

        Raises:
            CellError: If a cell is invalid or out of range.
        """
        if cells.dtype in (pl.Date, pl.Datetime):
            unit = cells.dtype.time_unit if isinstance(cells.dtype, pl.Datetime) else "us"
            ticks = self._encode_dates(cells.cast(pl.Datetime(unit)).to_physical(), UNIT_EXPONENTS[unit], cells)
        elif cells.dtype.is_numeric() and not self.date_format:
            ticks = self._encode_numbers(cells.fill_nan(None) if cells.dtype.is_float() else cells, cells)
        else:
            ticks = self._encode_text(cast_ids_to_text(cells), decimal_comma)
        if null_value is None:
            reject_cells(ticks.is_null(), cells, "is empty: fill it in or remove the row")
        return ticks.fill_null(null_value or 0).to_numpy()

    def _encode_text(self, text: pl.Series, decimal_comma: bool) -> pl.Series:
        """Return ticks for strings, parsed by `date_format` if it fits any, and else as numbers or built-in formats."""
        if not self.date_format:
            integers = text.cast(pl.Int64, strict=False)
            if integers.null_count() == text.null_count():
                return self._encode_numbers(integers, text)
        formatted = (
            parse_dates_with_format(normalize_missing_values(text), self.date_format)
            if self.date_format
            else text.clear(len(text)).cast(int)
        )
        remaining = normalize_number_text(text, decimal_comma).set(formatted.is_not_null(), None)
        numbers = remaining.cast(pl.Decimal(38, 9), strict=False)
        if self.date_format and formatted.count():
            is_unmatched = remaining.is_not_null() & (remaining != "0")  # 0 marks an edge that has always existed.
            reject_cells(is_unmatched, text, _describe_format_mismatch(self.date_format))
        if self.date_format and re.search(DAY_AFTER_YEAR_PATTERN, self.date_format):
            # The built-in formats would read the month after the year, against what `date_format` says.
            is_year_first = remaining.str.contains(r"^\s*\d{4}([-/. ]\d\d?[-/. ]\d|\d{4}T)")
            reject_cells(is_year_first, text, _describe_format_mismatch(self.date_format))
        dates = formatted.fill_null(parse_dates(remaining.set(numbers.is_not_null(), None), self.day_first))
        return self._encode_dates(dates, 6, text).fill_null(self._encode_numbers(numbers, text))

    def _encode_numbers(self, numbers: pl.Series, cells: pl.Series) -> pl.Series:
        """Return ticks for numbers in the column's unit. `cells` has the original values, for messages."""
        if self.is_datetime:
            is_too_small = (numbers != 0) & (
                numbers.cast(pl.Float64) < 10.0 ** (8 + UNIT_EXPONENTS[self._assumed_unit])
            )
            cause = "is a small number, but the action log's times are dates"
            reject_cells(is_too_small, cells, f"{cause}: give a date or a Unix time, not a spreadsheet's date serial")
        if numbers.dtype.is_integer():
            return _rescale_to_ticks(numbers, self.decimals, cells)
        exact = numbers.cast(pl.Decimal(38, 9), strict=False)
        reject_cells(exact.is_null() & numbers.is_not_null(), cells, "is out of range: correct it or remove the row")
        return _rescale_to_ticks(exact.to_physical(), self.decimals - 9, cells)

    def _encode_dates(self, counts: pl.Series, exponent: int, cells: pl.Series) -> pl.Series:
        """Return ticks for Unix times in units of 10**-exponent seconds."""
        if not self.get_ticks_per_day():
            cause = "is a date, but the action log's times are numbers that do not look like Unix times"
            reject_cells(counts.is_not_null(), cells, f"{cause}: use one kind of time throughout, or give `time_unit`")
        return _rescale_to_ticks(counts, self._second_exponent - exponent, cells)

    def validate_unit(self, cells: pl.Series, name: str, reference: str, *, same_span: bool = False) -> None:
        """Reject numeric times whose magnitude shows that they are in another unit than this encoding's.

        Args:
            cells: The times to check.
            name: Their source, for the message.
            reference: The source of this encoding, for the message.
            same_span: Whether `cells` logs the same events as `reference`, so that any large ratio is suspect.

        Raises:
            ValidationError: If the units differ.
        """
        median = _estimate_numeric_median(cells, self.date_format)
        if not median or not (self.median_tick or self.is_datetime):
            return
        expected_unit = infer_epoch_unit(self._median_value)
        actual_unit = infer_epoch_unit(median)
        smaller, larger = sorted([max(abs(median), 1), max(abs(self._median_value), 1)])
        is_suspect = expected_unit or (actual_unit and median == larger) or (same_span and larger >= 1e5)
        min_ratio = 20 if expected_unit else 300  # Plain numbers vary more than Unix times do.
        if larger < min_ratio * smaller or not is_suspect:
            return
        actual = f"Unix {UNIT_NAMES[actual_unit]}" if actual_unit else "plain numbers"
        if self.is_datetime:
            expected = "dates"
            expected_median = self.format_time(self.median_tick)
        else:
            expected = f"Unix {UNIT_NAMES[expected_unit]}" if expected_unit else "plain numbers"
            expected_median = self._format_number(self.median_tick)
        fix = "Export both in one unit"
        if actual_unit and expected_unit and (same_span or self.is_datetime):
            fix += f", or give `time_unit={actual_unit!r}`"
        raise ValidationError(
            f"{name} has another time unit than {reference}: its times look like {actual} (around {median:.0f}), not "
            f"{expected} (around {expected_median}). {fix}"
        )

    def parse_duration(self, text: str | float | timedelta) -> int:
        """Return the ticks in a duration such as `90m`, `1h`, `30d`, `45s` or `2w`, or a number in the column's unit.

        Raises:
            OptionError: If `text` is malformed or out of range, or has a suffix while the column's unit is ambiguous.
        """
        if isinstance(text, timedelta):
            text = f"{Decimal(text // timedelta(microseconds=1)).scaleb(-6):f}s"
        match = re.fullmatch(
            rf"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?) ?({DURATION_UNIT_PATTERN})?", str(text).strip(), re.I
        )
        if not match:
            raise OptionError(f"{text!r} is not a duration: give one such as 90m, 1h or 30d, or a number above 0")
        seconds = SECONDS_PER_UNIT[match[2][0].lower()] if match[2] else None
        unit = self._assumed_unit
        if seconds and not self.unit and unit != "s":
            raise OptionError(
                f"the duration {text} needs the unit of the times, which look like {UNIT_NAMES[unit]} (around "
                f"{self._format_number(self.median_tick)}) and not seconds: give `time_unit={unit!r}`, or a bare "
                "number in their unit"
            )
        if seconds and not self.unit and self.date_serials:
            raise OptionError(
                f"the duration {text} needs the unit of the times, which look like Excel date serials (days, around "
                f"{self._format_number(self.median_tick)}): format the column as dates and export it again, or give "
                "the duration as a bare number of days. If the times are seconds, give `time_unit='s'`"
            )
        exponent = self._second_exponent if seconds or self.is_datetime else self.decimals
        ticks = round(Fraction(match[1]) * (seconds or 1) * Fraction(10) ** exponent)
        if not 0 < ticks < MAX_TICKS:
            raise OptionError(f"the duration {text} is too {'long' if ticks else 'short'}: give one such as 1h or 30d")
        return ticks

    def parse_time(self, value: str | float | datetime | date, option: str = "`at`") -> int:
        """Return the tick of one time in any form that tables accept. An `InputError` names it as `option`."""
        match = re.fullmatch(r"(.*:\d\d\.\d{6})(\d{3}) UTC", str(value))
        if match and self._second_exponent == 9:
            return self.parse_time(f"{match[1]} UTC", option) + int(match[2])  # dates are parsed to the microsecond
        if self.date_format and re.fullmatch(r"\d{4}-\d\d-\d\d [\d:.]+ UTC", str(value)):  # as `format_time` writes it
            return replace(self, date_format=None).parse_time(value, option)
        is_date = isinstance(value, date) and value == value  # pandas' NaT is a datetime that equals nothing
        cells = pl.Series(option, [value if is_date else str(value)])
        try:
            if not is_date and infer_epoch_unit(cells.cast(pl.Float64, strict=False)[0] or 0):
                self.validate_unit(cells, option, "the action log")
            return int(self.parse_column(cells)[0])
        except CellError as error:
            raise OptionError(error.cause) from None

    def decode_ticks(self, ticks: np.ndarray, as_integers: bool | None = None) -> pl.Series:
        """Convert ticks to the form of the input times: dates, datetimes, or numbers in the column's unit.

        Dates and datetimes get a finer type than the input's if that cannot hold the ticks.
        Numbers are integers if `as_integers` is true, or if it is None and all are integral. Otherwise they are floats.
        """
        ticks = np.asarray(ticks, np.int64)
        if self.output_type != "number" and (self.output_type or self.is_datetime):
            zone = self.output_zone if self.output_type else "UTC"
            times = pl.Series("time", ticks).cast(pl.Datetime("ns" if self._second_exponent == 9 else "us", zone))
            unit: Any = self.output_type or "us"
            converted = times.cast(pl.Date) if unit == "date" else times.dt.cast_time_unit(unit)
            return converted if converted.cast(times.dtype, strict=False).equals(times) else times
        if self.decimals <= 0:
            return pl.Series("time", ticks * 10**-self.decimals)
        units, remainders = np.divmod(ticks, 10**self.decimals)
        as_integers = not remainders.any() if as_integers is None else as_integers
        return pl.Series("time", units if as_integers else ticks / 10**self.decimals)

    def format_time(self, tick: int) -> str:
        """Format a tick as a UTC datetime if it represents one, and else as a number. `parse_time` is the inverse."""
        in_range = (
            abs(int(tick)) < MAX_TICKS and TEXT_EPOCHS[0] <= int(tick) // 10**self._second_exponent < TEXT_EPOCHS[1]
        )
        if self.is_datetime or (self._is_calendar_time and in_range):
            dtype = pl.Datetime("ns" if self._second_exponent == 9 else "us")
            return pl.Series([int(tick)]).cast(dtype).dt.to_string(DATETIME_OUTPUT_FORMAT).item()
        return self._format_number(tick)

    def _format_number(self, tick: int) -> str:
        """Format a tick as a number in the time column's unit."""
        return f"{Decimal(int(tick)).scaleb(-self.decimals).normalize():f}"

    def format_readable_time(self, text: str) -> str:
        """Reformat a time as a UTC datetime to the minute, or return it unchanged if times are not calendar dates."""
        if not self._is_calendar_time:
            return text
        return f"{datetime.fromtimestamp(self.parse_time(text) / 10**self._second_exponent, UTC):%Y-%m-%d %H:%M} UTC"

    def format_duration(self, ticks: int) -> str:
        """Format a duration such as `36h` or `2.5d` if the unit is known, and otherwise as a bare number."""
        if not self.get_ticks_per_day():
            return self._format_number(ticks)
        seconds = Decimal(int(ticks)).scaleb(-self._second_exponent)
        suffixes = [suffix for suffix in "dhm" if abs(seconds) >= SECONDS_PER_UNIT[suffix]]
        for suffix in suffixes[:2]:
            if seconds % SECONDS_PER_UNIT[suffix] == 0:
                return f"{seconds // SECONDS_PER_UNIT[suffix]:f}{suffix}"
        if suffixes and (abs(seconds) >= 600 or seconds % 1):
            return f"{seconds / SECONDS_PER_UNIT[suffixes[0]]:.1f}{suffixes[0]}"
        return f"{seconds.normalize():f}s"

    def get_ticks_per_day(self) -> int | None:
        """Return the ticks per day, or None unless times are dates, plausible Unix times or have an explicit unit."""
        return SECONDS_PER_UNIT["d"] * 10**self._second_exponent if self._is_calendar_time or self.unit else None

    def get_current_tick(self) -> int | None:
        """Return the tick of the current time, or None unless times are dates or plausible Unix times."""
        return time.time_ns() * 10**self._second_exponent // 10**9 if self._is_calendar_time else None


def _rescale_to_ticks(counts: pl.Series, exponent: int, cells: pl.Series) -> pl.Series:
    """Return `counts * 10**exponent` rounded to the nearest tick, or raise `CellError` if it reaches `MAX_TICKS`."""
    if exponent < 0:
        step = pl.lit(10**-exponent, pl.Int128)
        counts = pl.select((pl.lit(counts).cast(pl.Int128) + step // 2) // step).to_series()
        exponent = 0
    is_out_of_range = counts.cast(pl.Float64).abs() >= MAX_TICKS / 10**exponent
    reject_cells(
        is_out_of_range, cells, "is far beyond the other times, perhaps in another unit: correct it or remove the row"
    )
    return counts.cast(pl.Int64) * 10**exponent


def _describe_format_mismatch(date_format: str) -> str:
    return f"does not match `date_format` {date_format!r}: correct one of them"


def _reject_compact_dates(cells: pl.Series, median: float) -> None:
    """Reject numbers such as 20240301 that are all valid dates. As numbers, each month would end with a gap of 70."""
    digit_count = len(f"{median:.0f}")
    date_format = COMPACT_DATE_FORMATS.get(digit_count)
    if not date_format:
        return
    year = median // 10 ** (digit_count - 4)
    if 1970 <= year <= 2100 and not parse_dates_with_format(cast_ids_to_text(cells), date_format).has_nulls():
        fix = f"give `date_format={date_format!r}` if these are dates, or `time_unit` if they are not"
        raise CellError(0, f"{cells.name} {str(cells[0])!r} may be a date or a number: {fix}")
