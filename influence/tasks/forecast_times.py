"""The forecast times at which training and testing draw their instances.

They are equally spaced, and lie on the log's time grid (such as whole days) if it has one. Each is followed by a label
window of one horizon. All times are integer ticks.
"""

import logging

import numpy as np

from influence.data.row_counts import count_rows_between
from influence.data.tables import Tables
from influence.data.time_grid import CALENDAR_CYCLE, TimeGrid, get_ticks_per_day
from influence.errors import OptionError, ValidationError
from influence.validation.anomalies import describe_change, find_traffic_changes
from influence.validation.timeline import find_complete_until, find_log_span

logger = logging.getLogger("influence")
FORECAST_TIMES_PER_HORIZON = 4
MAX_FORECAST_TIMES = 1_000_000
MIN_TRAINING_HORIZONS = 3  # one each for training, validation and the test
MIN_CLEAN_WINDOWS = 8  # with fewer, the windows near anomalies are kept
RECOVERY_HORIZONS = 4  # the longest time after an anomaly that training skips
IMPORT_RATIO = 3  # of the rows at the log's first time to those of the next horizon
FINE_GRID_POINTS = 10  # in a window with this many grid points, one more or fewer hardly matters


def sample_forecast_times(tables: Tables, horizon: int, after: int | None, rng: np.random.Generator) -> np.ndarray:
    """Return sorted forecast times with a random phase, whose label window the log fully records.

    Args:
        tables: The validated tables.
        horizon: The length of a label window.
        after: The end of a run's training data, to test it on what follows. None for training.
        rng: The source of the phase.

    Raises:
        InputError: If the log is too short, or its time grid does not suit `horizon`.
    """
    times, end = list_window_starts(tables, horizon, after, rng)
    return _drop_affected_times(tables, horizon, times, end) if len(times) else times


def list_window_starts(
    tables: Tables, horizon: int, after: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return the times of `sample_forecast_times` with those near anomalies, and the end of the complete log."""
    log_times = tables.events.time
    start, end = find_log_span(tables, horizon)
    end = int(find_complete_until(tables, horizon, np.array([end]))[0])
    grid = TimeGrid.from_times(log_times, tables.time_encoding)
    if grid is None:
        step = max(int(np.gcd.reduce(np.diff(log_times))), 1)
        grid = TimeGrid(step, get_ticks_per_day(tables.time_encoding), start % step)
    points_per_window = _count_points_per_window(tables, grid, horizon)
    if after is not None:
        start = max(start, after)
    _validate_log_length(tables, horizon, start, end, after)

    first_point, last_point = grid.to_indices(np.array([start, end]))
    stride = max(points_per_window // FORECAST_TIMES_PER_HORIZON, (last_point - first_point) // MAX_FORECAST_TIMES, 1)
    if grid.to_observed_times(first_point, log_times) < start:
        first_point += 1
    stop_point = last_point - points_per_window + 1
    phase = rng.integers(max(min(stride, stop_point - first_point), 1))
    points = np.arange(first_point + phase, stop_point, stride)
    times = grid.to_observed_times(points, log_times)
    if points_per_window < FINE_GRID_POINTS:
        # When daylight saving time ends, a window falls an hour short of its last grid point.
        times = times[grid.to_observed_times(points + points_per_window, log_times) <= times + horizon]
    return times, end


def _validate_log_length(tables: Tables, horizon: int, start: int, end: int, after: int | None) -> None:
    source = tables.source_names.get("actions")
    encoding = tables.time_encoding
    if after is not None and end - start < horizon:
        raise ValidationError(
            f"{source} ends at {encoding.format_time(end)}, less than one horizon after the run's data "
            f"({encoding.format_time(after)}): give a newer log, or no tables to see the run's own test"
        )
    if after is None and end - start < MIN_TRAINING_HORIZONS * horizon:
        raise ValidationError(
            f"{source} spans {encoding.format_duration(end - start)}, and a horizon of "
            f"{encoding.format_duration(horizon)} leaves too few positives to train, validate and test in turn: "
            "give a longer log, or a `horizon` under a tenth of the span"
        )


def _count_points_per_window(tables: Tables, grid: TimeGrid, horizon: int) -> int:
    """Return how many grid points a window holds. Raise `OptionError` if that can be 0, or varies too much."""
    source = tables.source_names.get("actions")
    format_duration = tables.time_encoding.format_duration
    if grid.step_months:
        counts = grid.to_indices(grid.to_nominal_times(CALENDAR_CYCLE) + horizon) - CALENDAR_CYCLE
        if counts.min() == 0 or counts.min() < counts.max() < FINE_GRID_POINTS:
            raise OptionError(
                f"the times in {source} are {grid.step_months} calendar month(s) apart, so a window of "
                f"{format_duration(horizon)} can hold {counts.min() or 'none'} of them: give whole months, as in "
                f"`horizon='{max(counts.max(), 1) * grid.step_months}mo'`"
            )
        return int(counts.max())
    if horizon < grid.step:
        raise OptionError(
            f"the times in {source} are {format_duration(grid.step)} apart, and `horizon` is shorter: "
            "give at least that"
        )
    return horizon // grid.step


def _drop_affected_times(tables: Tables, horizon: int, times: np.ndarray, end: int) -> np.ndarray:
    """Drop the times whose label window overlaps an anomaly, and those whose recent history does.

    In a log with many anomalies, the second kind or both are kept, so that enough windows remain.
    """
    changes = [change for change in find_traffic_changes(tables, horizon) if change.is_large(horizon)]
    changes = [
        change for change in changes if change.end > times[0] - RECOVERY_HORIZONS * horizon and change.start < end
    ]
    has_clean_label = np.ones(len(times), bool)
    has_clean_history = np.ones(len(times), bool)
    for change in changes:
        recovery_time = change.end + min(int(change.equivalent_duration), RECOVERY_HORIZONS * horizon)
        first_row = np.searchsorted(times, change.start - horizon, "right")
        has_clean_label[first_row : np.searchsorted(times, change.end)] = False
        has_clean_history[first_row : np.searchsorted(times, recovery_time)] = False
    # History that was imported when the log began has no earlier rows to be compared with.
    log_times = tables.events.time
    import_count = np.searchsorted(log_times, log_times[0], "right")
    if import_count > IMPORT_RATIO * count_rows_between(log_times, log_times[0], log_times[0] + horizon) > 0:
        has_clean_history &= times >= log_times[0] + RECOVERY_HORIZONS * horizon

    # A window's weight is its row count up to the median, so that neither long gaps nor spikes count for much.
    row_counts = count_rows_between(log_times, times, times + horizon)
    weights = np.minimum(row_counts, np.median(row_counts[row_counts > 0]))
    for is_kept, min_fraction in ((has_clean_history, 1 / 2), (has_clean_label, 1 / 4)):
        kept_windows = np.unique((times[is_kept] - times[0]) // horizon)
        if weights @ is_kept >= min_fraction * weights.sum() and len(kept_windows) >= MIN_CLEAN_WINDOWS:
            if changes:
                description = describe_change(tables, changes[0])
                logger.info("%s; forecast times near %d such period(s) are left out", description, len(changes))
            return times[is_kept]
    return times[has_clean_label | (row_counts > 0)]
