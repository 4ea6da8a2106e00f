"""Detection of a gap at the end of a log, as from a late export, which leaves the log complete only up to some time.

`times` holds the log's sorted timestamps in ticks, its integer time unit. No function reads a row after the time that
it is asked about.
"""

from typing import NamedTuple

import numpy as np

from influence.data.row_counts import compute_quantiles, count_reference_rows, estimate_max_quiet_rows
from influence.data.time_grid import TimeGrid

MIN_GAP_DIVISOR = 8  # gaps shorter than horizon / 8 are negligible
MIN_PERIOD_DIVISOR = 64  # a grid period shorter than horizon / 64 may be incomplete
MIN_HISTORY_ROWS = 100  # rows needed to estimate a log's rate
RECENT_ROW_COUNT = 12  # rows from which the latest rate is estimated
REFERENCE_PERIOD_COUNT = 8  # earlier intervals that a gap is compared with
MIN_LATE_ROWS = 12  # missing rows that are significant
MAX_ISOLATED_ROWS = 32
EXPECTED_ROWS_PER_ISOLATED_ROW = 4
MIN_RESUMED_ROWS = 8  # rows after a gap that are needed to show that logging has resumed


class Resolution(NamedTuple):
    horizon: int  # the length of the forecast window
    ticks_per_day: int
    grid: TimeGrid | None  # the regular times, such as midnights, to which the log is rounded


def find_complete_times(times: np.ndarray, forecast_times: np.ndarray, resolution: Resolution) -> np.ndarray:
    """Return the time up to which the log is complete, for each of `forecast_times`."""
    complete_times, inverse = np.unique(np.asarray(forecast_times, np.int64), return_inverse=True)
    has_history = complete_times >= times[0]
    checked_times = complete_times[has_history]
    isolated_counts = count_isolated_rows(times, checked_times, resolution)
    last_times = times[np.searchsorted(times, checked_times, "right") - 1 - isolated_counts]
    missing_counts = estimate_missing_rows(times, last_times, checked_times, resolution)
    has_gap = (isolated_counts > 0) | (missing_counts >= MIN_LATE_ROWS)
    is_incomplete = _is_period_incomplete(times, last_times, resolution)
    previous_times = times[np.searchsorted(times, last_times) - 1]
    complete_times[has_history] = np.select([is_incomplete, has_gap], [previous_times, last_times], checked_times)
    return complete_times[inverse]


def estimate_missing_rows(
    times: np.ndarray, gap_starts: np.ndarray, gap_ends: np.ndarray, resolution: Resolution
) -> np.ndarray:
    """Return a low estimate of the rows that each gap (start, end] should have held; 0 for a negligible gap.

    It is the minimum of three estimates: from the latest rows, from the intervals before the gap, and from the same
    clock times on earlier days and weeks.
    """
    horizon, ticks_per_day, grid = resolution
    missing_counts = np.zeros(len(gap_starts))
    stops = np.searchsorted(times, gap_starts, "right")
    is_checked = (gap_ends - gap_starts >= max(horizon // MIN_GAP_DIVISOR, 1)) & (stops >= MIN_HISTORY_ROWS)
    if not is_checked.any():
        return missing_counts
    starts = gap_starts[is_checked]
    lengths = gap_ends[is_checked] - starts
    latest_rate = RECENT_ROW_COUNT / np.maximum(starts - times[stops[is_checked] - 1 - RECENT_ROW_COUNT], 1)
    step = grid.step if grid else 1
    if grid:  # Only whole periods count, and bounds between the grid points tolerate periods of unequal length.
        lengths = lengths // step * step
        starts = starts + step // 2
    # A gap that is long relative to the log is compared with shorter intervals, whose counts are scaled up.
    periods = np.maximum(np.minimum(lengths, (starts - times[0]) // REFERENCE_PERIOD_COUNT) // step, 1) * step
    recent_counts = compute_quantiles(
        count_reference_rows(times, starts, starts + periods, periods, REFERENCE_PERIOD_COUNT), 0.3
    )
    seasonal_counts = estimate_max_quiet_rows(times, starts, starts + lengths, ticks_per_day, 0.5)
    estimates = [latest_rate * lengths, recent_counts * lengths / periods, seasonal_counts]
    missing_counts[is_checked] = np.fmin.reduce(estimates)
    return missing_counts


def count_isolated_rows(times: np.ndarray, until: np.ndarray, resolution: Resolution) -> np.ndarray:
    """Return, for each time in `until`, how many of the last rows up to it are isolated by a preceding gap.

    A few rows from a client with a wrong clock are no evidence that the log is complete up to their time.
    """
    counts = np.zeros(len(until), np.int64)
    last_rows = np.searchsorted(times, until, "right") - 1
    spans = until - times[np.maximum(last_rows - MAX_ISOLATED_ROWS, 0)]
    candidates = np.flatnonzero((last_rows > MIN_HISTORY_ROWS) & (spans >= resolution.horizon // MIN_GAP_DIVISOR))
    if not len(candidates):
        return counts
    last_rows = last_rows[candidates]
    row_counts = 1 + np.argmax(-np.diff(times[last_rows[:, None] - np.arange(MAX_ISOLATED_ROWS + 1)]), axis=1)
    gap_starts = times[last_rows - row_counts]
    gap_ends = times[last_rows - row_counts + 1]
    lengths = gap_ends - gap_starts
    missing_counts = estimate_missing_rows(times, gap_starts, gap_ends - np.maximum(lengths // 8, 1), resolution)
    is_isolated = missing_counts >= MIN_LATE_ROWS + EXPECTED_ROWS_PER_ISOLATED_ROW * row_counts
    # Rows that arrive at over a third of the rate before the gap show that the service has resumed.
    is_frequent = (times[last_rows] - gap_ends) * missing_counts < 3 * row_counts * lengths
    is_isolated &= (row_counts < MIN_RESUMED_ROWS) | ~is_frequent
    counts[candidates] = np.where(is_isolated & (resolution.horizon > 0), row_counts, 0)
    return counts


def has_resumed(times: np.ndarray, row_count: int, resolution: Resolution) -> bool:
    """Return whether the last `row_count` rows, which follow a long gap, are usual traffic after a closure."""
    earlier, later = np.split(times, [-row_count])
    step = resolution.grid.step if resolution.grid else 0
    earlier_span = int(earlier[-1]) - int(earlier[len(earlier) // 2])  # of the later half, which has no placeholder
    is_frequent = (int(later[-1]) - int(later[0]) + step) * len(earlier) < 6 * row_count * earlier_span
    is_plausible = int(later[0]) - int(earlier[-1]) < 2 * earlier_span
    return is_frequent and is_plausible and len(later if step else np.unique(later)) >= MIN_RESUMED_ROWS


def _is_period_incomplete(times: np.ndarray, period_times: np.ndarray, resolution: Resolution) -> np.ndarray:
    """Return whether each grid point in `period_times` denotes a period, such as a day, that was only partly exported.

    Such a point has far fewer rows than each of the 14 before it, or than the previous one and its last four weekdays.
    """
    is_incomplete = np.zeros(len(period_times), bool)
    if resolution.grid is None or resolution.grid.step < resolution.horizon // MIN_PERIOD_DIVISOR:
        return is_incomplete
    bounds = [np.searchsorted(times, period_times, "right")]
    for _ in range(29):
        bounds.append(np.searchsorted(times, times[np.maximum(bounds[-1] - 1, 0)]))
    row_counts = -np.diff(bounds, axis=0)  # [lags, periods]; 0 before the start of the log
    for reference_counts in (row_counts[1:15], row_counts[[1, 7, 14, 21, 28]]):
        min_counts = compute_quantiles(np.where(reference_counts > 0, reference_counts, np.nan), 0, min_count=5)
        # The less the counts vary, the smaller the shortfall that is detected.
        min_ratio = np.clip((min_counts / reference_counts.max(0).clip(1)) ** 2, 0.35, 0.8)
        is_incomplete |= row_counts[0] < np.minimum(min_ratio * min_counts, min_counts - 3 * np.sqrt(min_counts))
    return is_incomplete
