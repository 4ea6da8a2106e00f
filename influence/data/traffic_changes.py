"""Online detection of spikes and gaps: temporary changes in the rate of a log's rows.

One method finds both. An onset is a trailing window whose row count is far from that of its reference intervals. From
an onset, a CUSUM statistic against a typical earlier week locates the start and the end. A change that does not end is
a new level, not an anomaly. Every result records when it became known, so a forecast can ignore later rows.

All times are in ticks. A checkpoint is a time at which the statistics are evaluated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from influence.data.constants import MAX_TIME, MIN_TIME
from influence.data.log import EventLog
from influence.data.row_counts import (
    count_reference_rows,
    count_rows_between,
    estimate_max_quiet_rows,
    estimate_recent_rows,
    estimate_seasonal_rows,
    find_boundaries,
)
from influence.data.time_grid import TimeGrid

BINS_PER_WINDOW = 24
SPIKE_RATIO_RANGE = (1.6, 2.2)  # of a window's rows to its expected rows, at an onset
MAX_GROWTH_RATIO = 2  # per window
GAP_RATIO = 1 / 3
EMPTY_RATIO = 0.02  # under this ratio, a period counts as empty
SPIKE_CUSUM_RATIO = 1.4  # the statistic grows while the ratio is beyond these
GAP_CUSUM_RATIO = 0.5
MIN_DEVIATIONS = 5  # Poisson standard deviations between a window's rows and its expected rows
MIN_SPIKE_ROWS = 50
MAX_EPISODE_WINDOWS = 21  # a change is tracked for this long, not counting empty periods
MAX_ONGOING_SPIKE_WINDOWS = 2.5  # a spike that has not ended by then is expected to continue
SETTLED_DRAWDOWN = 0.25  # the fall of the statistic that ends an episode, in windows of usual rows
ENDED_DRAWDOWN = 0.03  # the fall from which a change provisionally counts as ended
TYPICAL_CYCLE_COUNT = 5  # earlier weeks from which a typical one is composed
CHECKPOINT_RANKS = (32 * 2 ** np.arange(0, 26, 0.5)).astype(np.int64)  # rows of a bin that are checkpoints too


class TrafficChange(NamedTuple):
    """A period (start, end] with far more or far fewer rows than expected."""

    kind: Literal["spike", "gap", "promotion"]
    start: int
    end: int
    row_count: int
    expected_count: float
    usual_rate: float  # the whole log's rows per tick, before the change
    is_ongoing: bool = False
    level: float = 1.0  # if the change is expected to last, the ratio of the new rate to the usual one
    item: int = -1  # of a promotion, which is a spike of one item
    action_type: str | None = None  # None for the events that are forecast

    @property
    def ratio(self) -> float:
        return self.row_count / self.expected_count

    @property
    def excess_count(self) -> float:
        return self.row_count - self.expected_count

    @property
    def equivalent_duration(self) -> float:
        """The time in which the log usually gets as many rows as the change added or removed."""
        return abs(self.excess_count) / self.usual_rate

    def overlaps(self, other: "TrafficChange") -> bool:
        return self.start < other.end and other.start < self.end

    def is_large(self, horizon: int) -> bool:
        """Return whether the change distorts the total of a forecast window that contains it."""
        return self.equivalent_duration >= horizon / 10


class Detection(NamedTuple):
    """What is known about one change at the times in [known_from, known_until)."""

    known_from: int
    known_until: int
    change: TrafficChange


@dataclass
class DetectionMemo:
    """The intermediate results of detection in one log, so that after an append only the latest rows are examined.

    Attributes:
        previous: The `current` of an earlier version of the log, with the same binning and the same `since`.
        first_change_time: The two versions have the same rows before this time.
        current: The results for this version.
    """

    previous: dict[Any, Any] = field(default_factory=dict)
    first_change_time: int = MIN_TIME
    current: dict[Any, Any] = field(default_factory=dict)


class Binning(NamedTuple):
    """The resolution of the detection. Bin k ends at point k of `grid`."""

    grid: TimeGrid
    window_bins: int
    is_log_grid: bool  # whether the rows lie on the grid's points

    @classmethod
    def from_horizon(cls, horizon: int, ticks_per_day: int, log_grid: TimeGrid | None) -> "Binning":
        """Use windows of one horizon up to a day, and then of a quarter of it, in whole days or weeks."""
        window = max(min(horizon, ticks_per_day), horizon // 4)
        for unit in (ticks_per_day, 7 * ticks_per_day):
            if window > unit:
                window -= window % unit
        step = max(window // BINS_PER_WINDOW, 1)
        if log_grid is not None and log_grid.step >= step:
            return cls(log_grid, max(window // log_grid.step, 1), is_log_grid=True)
        return cls(TimeGrid(step, ticks_per_day), window // step, is_log_grid=False)

    @property
    def window(self) -> int:
        return self.window_bins * self.grid.step

    @property
    def slack(self) -> int:
        """What to add to a bin's end before counting rows, so that unequal periods each keep their own rows."""
        return self.grid.step // 2 if self.is_log_grid else 0

    def to_bins(self, times: np.ndarray) -> np.ndarray:
        return self.grid.to_indices(times) if self.is_log_grid else -(-times // self.grid.step)

    def find_bin_rows(self, times: np.ndarray, first_row: int, memo: DetectionMemo) -> np.ndarray:
        """Return the first row of each bin that has any of the sorted `times[first_row:]`."""
        key = ("bin rows", first_row)
        rows = memo.previous.get(key, np.empty(0, np.int64))
        rows = rows[rows < np.searchsorted(times, memo.first_change_time)]
        if not len(rows):
            rows = np.array([first_row])
        later_rows = find_boundaries(times[rows[-1] :], lambda first, last: self.to_bins(first) != self.to_bins(last))
        memo.current[key] = np.append(rows, rows[-1] + later_rows)
        return memo.current[key]

    def to_end_times(self, bins: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.grid.to_observed_times(bins, times)


def detect_traffic_changes(log: EventLog, binning: Binning, since: int, memo: DetectionMemo) -> Iterator[Detection]:
    """Yield the successive states of each spike and gap of `log`, ignoring those that are over before `since`."""
    times = log.time
    checkpoints, known_times = _find_checkpoints(times, binning, since, memo)
    is_spike, is_gap = _update_onsets(times, checkpoints + binning.slack, binning, memo)
    active_time = np.cumsum(np.minimum(np.diff(checkpoints, prepend=checkpoints[0]), binning.window))
    previous_end = checkpoints[0]
    next_onset = 0
    for onset in np.flatnonzero(is_spike | is_gap).tolist():
        if onset < next_onset:
            continue
        first = np.searchsorted(checkpoints, max(previous_end, checkpoints[onset] - 2 * binning.window), "right") - 1
        stop = np.searchsorted(active_time, active_time[onset] + MAX_EPISODE_WINDOWS * binning.window)
        key = ("episode", int(checkpoints[first]), int(checkpoints[onset]))
        states, next_checkpoint = memo.previous.get(key, ([], MAX_TIME))
        if next_checkpoint >= memo.first_change_time - 2 * binning.grid.step:  # A new row also adds its bin's start.
            states = _track_episode(log, binning, checkpoints[first:stop], onset - first, bool(is_spike[onset]))
        last = onset + len(states) - 1
        if last == stop - 1 and stop < len(checkpoints) and states[-1] is not None and states[-1].level != 1:
            states = [*states[:-1], None]  # By now the features and the drift correction have adapted to the new level.
        if last + 1 < len(checkpoints):
            memo.current[key] = (states, int(checkpoints[last + 1]))
        valid_until = np.append(known_times[onset + 1 : last + 1], MAX_TIME)
        for known_from, known_until, change in zip(known_times[onset:], valid_until, states, strict=False):
            if change is not None and known_from < known_until:
                yield Detection(int(known_from), int(known_until), change)
        next_onset = last + 1
        if states[-1] is not None:
            previous_end = states[-1].end


def _find_checkpoints(
    times: np.ndarray, binning: Binning, since: int, memo: DetectionMemo
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted checkpoints, and the time from which each is known to be one.

    They are the bounds of the bins that have rows, the ends of the three windows after those bins, and some rows of
    large bins, so that an import is detected before its bin ends.
    """
    last_earlier_time = times[max(int(np.searchsorted(times, since)) - 1, 0)]
    first_row = np.searchsorted(times, last_earlier_time - 3 * binning.window)
    bin_rows = binning.find_bin_rows(times, int(first_row), memo)
    bins = binning.to_bins(times[bin_rows])
    checkpoints = binning.to_end_times(np.unique(bins + binning.window_bins * np.arange(4)[:, None]), times)
    if not binning.is_log_grid:
        row_counts = np.diff(bin_rows, append=len(times))
        ranks = CHECKPOINT_RANKS[row_counts.max() > CHECKPOINT_RANKS]
        checkpoints = np.union1d(checkpoints, times[(bin_rows[:, None] + ranks)[row_counts[:, None] > ranks]])
    # A bin's start after an empty period is a checkpoint only once the bin's first row has arrived.
    bin_starts = np.setdiff1d(binning.to_end_times(bins - 1, times), checkpoints)
    known_times = np.append(checkpoints, times[np.searchsorted(times, bin_starts, "right")])
    checkpoints = np.append(checkpoints, bin_starts)
    order = np.argsort(checkpoints)
    return checkpoints[order], np.maximum.accumulate(known_times[order])


def _update_onsets(times: np.ndarray, ends: np.ndarray, binning: Binning, memo: DetectionMemo) -> np.ndarray:
    """Return the two results of `_find_onsets`, computing only those that `memo` lacks."""
    old_ends, old_onsets = memo.previous.get("onsets", (ends[:0], np.empty((2, 0), bool)))
    count = min(int(np.searchsorted(old_ends, memo.first_change_time)), len(ends))
    count = int(np.argmin(np.append(old_ends[:count] == ends[:count], False)))
    onsets = np.hstack([old_onsets[:, :count], _find_onsets(times, ends[count:], binning)])
    memo.current["onsets"] = (ends, onsets)
    return onsets


def _find_onsets(times: np.ndarray, ends: np.ndarray, binning: Binning) -> tuple[np.ndarray, np.ndarray]:
    """Return whether the window up to each of `ends` has far too many rows, and whether it has far too few."""
    ticks_per_day = binning.grid.ticks_per_day
    starts = ends - binning.window
    counts = count_rows_between(times, starts, ends)
    recent = estimate_recent_rows(times, starts, ends)
    # Growth is no spike, so the trend of the previous two windows is extrapolated too.
    earlier = count_reference_rows(times, starts, ends, ends - starts)
    trend = earlier[0] * np.clip(earlier[0] / np.maximum(earlier[1], 1), 1, MAX_GROWTH_RATIO)
    # A steady log needs a smaller excess than a noisy one.
    spread = np.fmax.reduce(earlier) / np.maximum(np.fmin.reduce(earlier), 1)
    spike_ratio = np.clip(1.25 * spread, *SPIKE_RATIO_RANGE)
    seasonal = np.fmax.reduce(estimate_seasonal_rows(times, starts, ends, ticks_per_day))
    high = np.maximum(recent, np.fmax(trend, seasonal))
    is_spike = (counts > spike_ratio * high + MIN_DEVIATIONS * np.sqrt(high)) & (counts >= MIN_SPIKE_ROWS)

    low = np.minimum(recent, np.nan_to_num(estimate_max_quiet_rows(times, starts, ends, ticks_per_day), nan=np.inf))
    is_gap = (counts < GAP_RATIO * low) & (low - counts >= MIN_DEVIATIONS * np.sqrt(low))
    if binning.window_bins >= 4:  # An empty quarter of a window is a gap too, unless it holds few of the window's rows.
        starts = ends - binning.window_bins // 4 * binning.grid.step
        seasonal = estimate_max_quiet_rows(times, starts, ends, ticks_per_day) / 2
        low = np.minimum(estimate_recent_rows(times, starts, ends), np.fmin(recent, seasonal))
        is_large = low >= np.maximum(recent / 8, MIN_DEVIATIONS**2)
        is_gap |= is_large & (count_rows_between(times, starts, ends) <= EMPTY_RATIO * low)
    return is_spike, is_gap


def _track_episode(
    log: EventLog, binning: Binning, checkpoints: np.ndarray, onset: int, is_spike: bool
) -> list[TrafficChange | None]:
    """Return what is known at each checkpoint from index `onset` on, until the change has clearly ended.

    The statistic is the cumulative excess of rows over a multiple of the expected rows (for a gap, the shortfall). The
    change runs from its minimum before the onset to its maximum so far. None means that there is nothing to adjust.
    """
    rows = np.searchsorted(log.time, checkpoints + binning.slack, "right")
    expected, usual_rate = _extrapolate_typical_cycle(log.time, checkpoints + binning.slack, binning)
    statistic = rows - SPIKE_CUSUM_RATIO * expected if is_spike else GAP_CUSUM_RATIO * expected - rows
    # Usually empty hours leave the statistic constant. They belong to an adjacent gap, but not to a spike.
    minima = np.flatnonzero(statistic[: onset + 1] == statistic[: onset + 1].min())
    first = peak = int(minima[-1] if is_spike else minima[0])
    usual_count = usual_rate * binning.window
    min_rate = usual_rate / 2 if is_spike else 0  # so that a spike in usually empty hours keeps some rows

    def measure_change(start: int, stop: int, current: int) -> TrafficChange:
        min_count = max(min_rate * (checkpoints[stop] - checkpoints[start]), 1e-9)
        return TrafficChange(
            kind="spike" if is_spike else "gap",
            start=int(checkpoints[start]),
            end=int(checkpoints[stop]),
            row_count=int(rows[stop] - rows[start]),
            expected_count=float(max(expected[stop] - expected[start], min_count)),
            usual_rate=usual_rate,
            is_ongoing=stop == current,
        )

    states: list[TrafficChange | None] = []
    for index in range(first, len(checkpoints)):
        if statistic[index] > statistic[peak] or (statistic[index] == statistic[peak] and not is_spike):
            peak = index
        if index < onset:
            continue
        drawdown = statistic[peak] - statistic[index]
        has_ended = drawdown >= max(ENDED_DRAWDOWN * usual_count, np.sqrt(usual_count))
        change = measure_change(first, peak, index)
        if is_spike and 2 * np.bincount(log.item[rows[first] : rows[peak]], minlength=1).max() >= change.excess_count:
            states.append(None)  # A burst of one item is a cascade, which the model forecasts, or a promotion.
        elif not is_spike and change.expected_count < MIN_DEVIATIONS**2:
            states.append(None)
        elif has_ended or _is_temporary(change, binning.window):
            if is_spike:
                start, stop = first + _trim_spike(rows[first : peak + 1], expected[first : peak + 1], change.ratio)
                change = measure_change(start, stop, index)
            states.append(change)
        else:
            # The new level is that of the whole change or of its latest window, whichever is closer to the old one.
            change = measure_change(first, index, index)
            window_start = max(int(np.searchsorted(expected, expected[index] - usual_count, "right")) - 1, first)
            ratios = [change.ratio, measure_change(window_start, index, index).ratio]
            level = max(min(ratios), 1) if is_spike else min(max(ratios), 1)
            states.append(change._replace(level=level) if level != 1 else None)
        if has_ended and drawdown >= SETTLED_DRAWDOWN * usual_count:
            break
    return states


def _trim_spike(rows: np.ndarray, expected: np.ndarray, ratio: float) -> np.ndarray:
    """Return the indices of the most likely start and end of a spike of this `ratio`, given cumulative counts.

    This excludes adjacent hours that were merely busy.
    """
    threshold = (ratio - 1) / np.log(ratio) if ratio > SPIKE_CUSUM_RATIO else 0  # of the Poisson likelihood ratio
    statistic = rows - max(threshold, SPIKE_CUSUM_RATIO) * expected
    stop = np.argmax(statistic - np.minimum.accumulate(statistic))
    return np.array([stop - np.argmin(statistic[stop::-1]), stop])


def _is_temporary(change: TrafficChange, window: int) -> bool:
    """Return whether a change that has not ended is expected to: a short spike, or a closure."""
    if change.kind == "gap":
        return change.ratio <= EMPTY_RATIO
    return change.end - change.start <= MAX_ONGOING_SPIKE_WINDOWS * window


def _extrapolate_typical_cycle(times: np.ndarray, ends: np.ndarray, binning: Binning) -> tuple[np.ndarray, float]:
    """Return the cumulative expected rows from `ends[0]` to each of `ends`, and their mean per tick.

    They repeat a typical cycle before `ends[0]`. A cycle is a week, or a day or a window if the log is shorter.
    """
    day = binning.grid.ticks_per_day
    history = ends[0] - times[0]
    periods = [period for period in (7 * day, day) if binning.window <= period <= history]
    period = periods[0] if periods and periods[0] % binning.grid.step == 0 else binning.window
    cycle_starts = ends[0] - period * np.arange(1, np.clip(history // period, 1, TYPICAL_CYCLE_COUNT) + 1)[:, None]
    # Each day of a week comes from the week in which that day has the upper median count, to avoid earlier anomalies.
    part_count = max(period // max(day, binning.window), 1)
    part_bounds = cycle_starts + period * np.arange(part_count + 1) // part_count
    part_totals = count_rows_between(times, part_bounds[:, :-1], part_bounds[:, 1:])
    typical = np.argsort(part_totals, 0, kind="stable")[len(cycle_starts) * 3 // 5]
    parts = np.arange(part_count)
    cumulative_totals = np.append(0, np.cumsum(part_totals[typical, parts]))

    cycle_counts, phases = np.divmod(ends - ends[0], period)
    end_parts = np.searchsorted(part_bounds[0] - cycle_starts[0], phases, "right") - 1
    cycles = typical[end_parts]
    partial_counts = count_rows_between(times, part_bounds[cycles, end_parts], cycle_starts[cycles, 0] + phases)
    expected = cycle_counts * cumulative_totals[-1] + cumulative_totals[end_parts] + partial_counts
    return expected, max(int(cumulative_totals[-1]), 1) / period
