"""Conversion of durations such as `1d` or `3mo` to ticks, the integer time unit of an action log.

The horizon is the length of a forecast window. Calendar months vary in length, so they have their own rules.
"""

import re

import numpy as np
import polars as pl

from influence.data.tables import Tables
from influence.data.time_grid import TimeGrid, compute_max_month_span, get_ticks_per_day
from influence.errors import InputError, OptionError
from influence.validation.normalization import count_placeholder_rows

MONTH_DURATION_PATTERN = re.compile(r"0*(?P<count>[1-9]\d{0,2}) ?(?:(?P<months>mo|mos|months?)|y|yrs?|years?)", re.I)
MAX_MONTH_COUNT = 1200


def parse_horizon(tables: Tables, text: str) -> int:
    """Return the duration `text` in ticks. Calendar months (`1mo`, `3mo`, `1y`) give the longest such window.

    Raises:
        InputError: If `text` is no valid duration for the log's time unit.
    """
    month_count = _parse_month_count(tables, text)
    if month_count:
        return compute_max_month_span(month_count, get_ticks_per_day(tables.time_encoding))
    try:
        return tables.time_encoding.parse_duration(text)
    except InputError:
        # Many placeholder timestamps make the inferred time unit wrong. If so, this raises for that root cause.
        count_placeholder_rows(tables, 1)
        raise


def compute_window_lengths(tables: Tables, text: str, times: np.ndarray) -> np.ndarray:
    """Return the length in ticks of the horizon `text` from each of `times`.

    Calendar months follow the calendar, except in a log with monthly timestamps, where every window has the maximum
    length, as in training.
    """
    month_count = _parse_month_count(tables, text)
    grid = TimeGrid.from_times(tables.events.time, tables.time_encoding) if month_count else None
    if not month_count or (grid and grid.step_months):
        return np.full(len(times), parse_horizon(tables, text), np.int64)
    ticks_per_day = get_ticks_per_day(tables.time_encoding)
    start_dates = pl.Series(np.asarray(times, np.int64) // ticks_per_day).cast(pl.Date)
    end_dates = start_dates.dt.offset_by(f"{month_count}mo")
    return (end_dates - start_dates).dt.total_days().to_numpy() * ticks_per_day


def _parse_month_count(tables: Tables, text: str) -> int:
    """Return the number of calendar months in the duration `text`, or 0 if it has a fixed length."""
    match = MONTH_DURATION_PATTERN.fullmatch(str(text).strip())
    if not match:
        return 0
    if tables.time_encoding.get_current_tick() is None:
        raise OptionError(
            f"the times in {tables.source_names.get('actions')} are not dates or Unix times, so {text} has no length: "
            "give a duration such as 30d, or a bare number in their unit"
        )
    month_count = int(match["count"]) * (1 if match["months"] else 12)
    if month_count > MAX_MONTH_COUNT:
        raise OptionError(f"the duration {text} is too long: give one such as 1mo or 1y")
    return month_count
