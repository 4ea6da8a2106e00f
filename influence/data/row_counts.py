"""Observed and expected row counts of time intervals. The expected count comes from comparable earlier intervals.

`times` holds a log's sorted timestamps, and an interval is (start, end], in ticks. Its reference intervals are the five
before it, and the same clock times on the five previous days and in the five previous weeks. So nights and weekends
are expected, and no row after an interval's start is read.
"""

from collections.abc import Callable

import numpy as np

UPPER_QUANTILE = 0.75  # the second highest of five counts, which ignores one spike and three closures
SEARCH_BLOCK_ROWS = 128


def find_boundaries(times: np.ndarray, is_boundary: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Return each row k for which `is_boundary(times[k - 1], times[k])` holds. Few rows are read if there are few.

    `is_boundary` must also hold for any two times that enclose such a pair, so that other blocks can be skipped.
    """
    block_bounds = np.append(times[::SEARCH_BLOCK_ROWS], times[-1:])
    blocks = np.flatnonzero(is_boundary(block_bounds[:-1], block_bounds[1:]))
    if 4 * SEARCH_BLOCK_ROWS * len(blocks) > len(times):
        return np.flatnonzero(is_boundary(times[:-1], times[1:])) + 1
    rows = (blocks[:, None] * SEARCH_BLOCK_ROWS + np.arange(1, SEARCH_BLOCK_ROWS + 1)).ravel()
    rows = rows[rows < len(times)]
    return rows[is_boundary(times[rows - 1], times[rows])]


def find_distinct_rows(times: np.ndarray) -> np.ndarray:
    """Return the first row of each distinct time."""
    return np.append(0, find_boundaries(times, np.not_equal))


def count_rows_between(times: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the number of rows in each interval (start, end]."""
    return np.searchsorted(times, end, "right") - np.searchsorted(times, start, "right")


def count_reference_rows(
    times: np.ndarray, starts: np.ndarray, ends: np.ndarray, period: np.ndarray, lag_count: int = 5
) -> np.ndarray:
    """Return [lags, intervals]: the intervals' row counts 1 to `lag_count` periods earlier. NaN before the log."""
    offsets = np.arange(1, lag_count + 1)[:, None] * period
    return np.where(starts - offsets >= times[0], count_rows_between(times, starts - offsets, ends - offsets), np.nan)


def compute_quantiles(counts: np.ndarray, level: float, min_count: int = 1) -> np.ndarray:
    """Return each column's quantile, rounded down to one of its values. NaN if under `min_count` are not NaN."""
    value_counts = np.isfinite(counts).sum(0)
    ranks = ((value_counts - 1) * level).astype(np.int64)
    return np.where(value_counts >= min_count, np.sort(counts, 0)[ranks, np.arange(len(ranks))], np.nan)


def estimate_recent_rows(times: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the upper quantile of the preceding intervals that have rows, or NaN if fewer than two have."""
    counts = count_reference_rows(times, starts, ends, ends - starts)
    return compute_quantiles(np.where(counts > 0, counts, np.nan), UPPER_QUANTILE, min_count=2)


def estimate_seasonal_rows(
    times: np.ndarray, starts: np.ndarray, ends: np.ndarray, ticks_per_day: int, level: float = UPPER_QUANTILE
) -> np.ndarray:
    """Return [estimates, intervals]: the quantile `level` of the same clock times on earlier days and weeks.

    Each is also shifted by an hour either way, for daylight saving time and irregular opening hours. An estimate is
    NaN if the log is too short for it, or if the interval covers a whole day or week.
    """
    hour = ticks_per_day // 24
    estimates = np.full((2, 3, len(starts)), np.nan)  # [periods, shifts, intervals]
    shifts = np.array([[-hour], [0], [hour]])
    for index, period in enumerate((ticks_per_day, 7 * ticks_per_day)):
        is_short = ends - starts < period * 3 // 4
        if is_short.any():
            shifted_starts, shifted_ends = ((bounds[is_short] + shifts).ravel() for bounds in (starts, ends))
            counts = count_reference_rows(times, shifted_starts, shifted_ends, np.array(period))
            estimates[index][:, is_short] = compute_quantiles(counts, level).reshape(3, -1)
    return estimates.reshape(6, len(starts))


def estimate_max_quiet_rows(
    times: np.ndarray, starts: np.ndarray, ends: np.ndarray, ticks_per_day: int, level: float = UPPER_QUANTILE
) -> np.ndarray:
    """Return an upper bound on the expected rows that is low only in usually quiet hours; NaN without references.

    It is twice the lowest seasonal estimate. The intervals are trimmed, because a gap's bounds are the irregular times
    of closing and opening.
    """
    margins = np.minimum((ends - starts) // 8, ticks_per_day // 12)
    return 2 * np.fmin.reduce(estimate_seasonal_rows(times, starts + margins, ends - margins, ticks_per_day, level))
