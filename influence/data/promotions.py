"""Detection of promotions: short bursts on one established item that stop abruptly.

A cascade starts at an item's launch or fades gradually, and the model learns that. All times are in ticks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from influence.data.constants import MAX_TIME
from influence.data.log import EventLog
from influence.data.row_counts import count_rows_between
from influence.data.splicing import SortKey, find_equal_ranges
from influence.data.traffic_changes import Binning, Detection, DetectionMemo, TrafficChange

BURST_RATIO = 8  # of a burst's rate to the item's rates before and after it
MIN_BIN_ROWS = 8
MIN_PROMOTION_ROWS = 30
MIN_WINDOW_SHARE = 0.01  # of the log's usual rows per window
MIN_AGE_WINDOWS = 4  # since the item's launch
REFERENCE_WINDOWS = 8  # over which the item's usual rate is measured


class _Bursts(NamedTuple):
    """Periods in which an item has far more rows than before. Each field has one entry for each."""

    item: np.ndarray
    period: np.ndarray
    row_count: np.ndarray
    expected_count: np.ndarray
    usual_rate: np.ndarray  # the whole log's rows per tick, before the period

    def take(self, indices: np.ndarray) -> "_Bursts":
        return _Bursts(*(column[indices] for column in self))


def detect_promotions(log: EventLog, binning: Binning, since: int, memo: DetectionMemo) -> Iterator[Detection]:
    """Yield the promotions after `since`. Each is known once as much time has passed as it lasted.

    Short ones are searched for in single bins, and long ones in periods of a window.
    """
    first_row = np.searchsorted(log.time, since)
    if first_row == len(log.time):
        return
    bin_rows = binning.find_bin_rows(log.time, int(first_row), memo)
    bins = binning.to_bins(log.time[bin_rows])
    for period_bins in sorted({1, binning.window_bins}):
        periods, first_bins = np.unique(-(-bins // period_bins), return_index=True)
        period_rows = bin_rows[first_bins]
        previous = memo.previous.get(("bursts", period_bins))
        # The period of the last unchanged row may have changed, and the earlier ones have not.
        unchanged_count = 0 if previous is None else np.searchsorted(log.time[period_rows], memo.first_change_time) - 1
        first = max(int(unchanged_count), 0)
        bursts = _find_bursts(log, binning, periods[first:], period_rows[first:], period_bins)
        if previous is not None and first:
            unchanged = previous.take(previous.period < periods[first])
            bursts = _Bursts(*map(np.append, unchanged, bursts))
        memo.current["bursts", period_bins] = bursts
        yield from _select_promotions(log, binning, bursts.take(np.lexsort([bursts.period, bursts.item])), period_bins)


def _find_item_rows(log: EventLog, items: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the index in `log.item_time` after each item's rows up to its time."""
    return find_equal_ranges(*log.get_layout("item").get_bounds(items), SortKey(log.item_time, times))[1]


def _find_bursts(
    log: EventLog, binning: Binning, periods: np.ndarray, period_rows: np.ndarray, period_bins: int
) -> _Bursts:
    """Return the bursts in the log's last `periods` that have rows, given the first row of each."""
    item_count = log.get_layout("item").row_capacity
    keys = np.repeat(np.arange(len(periods)) * item_count, np.diff(period_rows, append=len(log.time)))
    keys += log.item[period_rows[0] :]
    if len(periods) * item_count <= len(keys):
        keys = np.flatnonzero(np.bincount(keys) >= MIN_BIN_ROWS)
    else:
        keys, key_counts = np.unique(keys, return_counts=True)
        keys = keys[key_counts >= MIN_BIN_ROWS]
    period_ranks, items = np.divmod(keys, item_count)
    periods = periods[period_ranks]

    window = max(binning.window, binning.grid.ticks_per_day)  # so that the reference is not a night
    launch_times = log.item_time[log.item_offsets[items]]
    starts = binning.to_end_times((periods - 1) * period_bins, log.time)
    ends = binning.to_end_times(periods * period_bins, log.time)
    counts = _find_item_rows(log, items, ends) - _find_item_rows(log, items, starts)
    reference_ends = starts - window  # so that the reference excludes the burst's earlier periods
    reference_starts = np.maximum(reference_ends - REFERENCE_WINDOWS * window, launch_times - 1)
    reference_lengths = np.maximum(reference_ends - reference_starts, window)
    reference_counts = _find_item_rows(log, items, reference_ends) - _find_item_rows(log, items, reference_starts)
    expected = reference_counts / reference_lengths * (ends - starts)
    rows = np.flatnonzero((counts > BURST_RATIO * expected) & (starts - launch_times >= MIN_AGE_WINDOWS * window))
    log_counts = count_rows_between(log.time, reference_starts[rows], reference_ends[rows])
    usual_rates = np.maximum(log_counts, 1) / reference_lengths[rows]
    return _Bursts(items[rows], periods[rows], counts[rows], expected[rows], usual_rates)


def _select_promotions(log: EventLog, binning: Binning, bursts: _Bursts, period_bins: int) -> Iterator[Detection]:
    """Yield the runs of consecutive `bursts`, which are sorted by item and period, that are large, short and over."""
    if not len(bursts.item):
        return
    first_bursts = np.flatnonzero(np.append(True, (np.diff(bursts.item) != 0) | (np.diff(bursts.period) > 1)))
    lengths = np.diff(first_bursts, append=len(bursts.item))
    items, periods, _, _, usual_rates = bursts.take(first_bursts)
    row_counts = np.add.reduceat(bursts.row_count, first_bursts)
    expected_counts = np.maximum(np.add.reduceat(bursts.expected_count, first_bursts), 1.0)  # It may have been dormant.
    starts, ends, known_times = (
        binning.to_end_times((periods - 1 + multiple * lengths) * period_bins, log.time) for multiple in range(3)
    )
    start_rows, end_rows, known_rows = (_find_item_rows(log, items, times) for times in (starts, ends, known_times))
    is_large = row_counts >= np.maximum(MIN_PROMOTION_ROWS, MIN_WINDOW_SHARE * usual_rates * binning.window)
    is_short = lengths * period_bins <= 2 * binning.window_bins
    has_stopped = BURST_RATIO * (known_rows - end_rows) <= row_counts
    for run in np.flatnonzero(is_large & is_short & has_stopped):
        user_count = len(np.unique(log.item_user[start_rows[run] : end_rows[run]]))
        if user_count >= MIN_PROMOTION_ROWS:  # A few users' repeats are no promotion.
            change = TrafficChange(
                kind="promotion",
                start=int(starts[run]),
                end=int(ends[run]),
                row_count=int(row_counts[run]),
                expected_count=float(expected_counts[run]),
                usual_rate=float(usual_rates[run]),
                item=int(items[run]),
            )
            yield Detection(int(known_times[run]), MAX_TIME, change)
