"""The time extent of an action log: where it starts and ends, and up to which time it is complete.

`tables.events` holds the rows that are forecast, such as the first adoptions, and `tables.activity` the actions of all
types. Times are in ticks, the log's integer unit. `horizon` is the length of the forecast window, and the forecast time
is its start. A time grid is the set of regular timestamps, such as midnights, to which a coarse log is rounded.
"""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from influence.data.action_appending import index_activity
from influence.data.activity import ActivityLog, RowSelection
from influence.data.derived import TableChange, cache_per_tables, maintain_across_appends
from influence.data.graph import AdjacencyIndex
from influence.data.log import MAX_TIME
from influence.data.point_in_time import get_degree_at
from influence.data.row_storage import Splice, splice_arrays
from influence.data.tables import Tables
from influence.data.time_grid import TimeGrid, get_ticks_per_day
from influence.errors import ValidationError
from influence.kernels import bare_kernel
from influence.validation.gap_detection import (
    MIN_HISTORY_ROWS,
    Resolution,
    count_isolated_rows,
    find_complete_times,
    has_resumed,
)
from influence.validation.timestamp_anomalies import MAX_UNDATED_FRACTION, count_trailing_outliers

logger = logging.getLogger("influence")
MAX_STEPS_PER_HORIZON = 1000  # a time grid with more steps than this in a horizon is treated as continuous time
MIN_ACTIVITY_RATIO = 0.1  # an action type is checked if it has at least this many rows per adoption


def get_event_mask(tables: Tables) -> np.ndarray:
    """Return whether each row of `tables.activity`, or else of `tables.log`, is an event."""
    activity = tables.activity
    if activity is None:
        return np.ones(len(tables.log.time), bool)
    if tables.repeats:
        return activity.get_type_mask(activity.adoption_types or activity.action_types)
    return activity.adoption_mask


def _count_history_rows(activity: ActivityLog) -> Counter[str]:
    counts = np.bincount(activity.action_type[~activity.adoption_mask])
    return Counter(dict(zip(activity.action_types, counts.tolist(), strict=False)))


def _update_history_counts(counts: Counter[str], change: TableChange) -> Counter[str]:
    if change.activity is None:
        return counts
    return counts + _count_history_rows(change.activity.rows) - _count_history_rows(change.activity.old_rows)


@maintain_across_appends(_update_history_counts)
def count_history_rows(tables: Tables) -> Counter[str]:
    """Return the number of rows of `tables.activity` that are no adoptions, by action type."""
    assert tables.activity is not None
    return _count_history_rows(tables.activity)


@cache_per_tables
def split_by_action_type(tables: Tables) -> dict[str, Tables]:
    """Return the result of `select_action_type` for each action type that is frequent enough to check."""
    activity = tables.activity
    if activity is None:
        return {}
    row_counts = count_history_rows(tables)
    event_types = (activity.adoption_types or activity.action_types) if tables.repeats else ()
    min_count = max(MIN_ACTIVITY_RATIO * len(tables.events.time), MIN_HISTORY_ROWS)
    return {
        action_type: select_action_type(tables, action_type)
        for action_type in activity.action_types
        if action_type not in event_types and row_counts[action_type] >= min_count
    }


@cache_per_tables
def select_action_type(tables: Tables, action_type: str) -> Tables:
    """Return tables whose log is built from the non-adoption rows of `action_type`, so that log checks apply to it."""
    description = f"{action_type!r} rows" if action_type else "repeats"
    source = f"{tables.source_names.get('actions')}, in its {description},"
    log = index_activity(tables, RowSelection((action_type,))).log
    return replace(tables, log=log, activity=None, source_names=tables.source_names | {"actions": source})


def validate_edge_end_times(tables: Tables, time: int) -> None:
    """Raise `ValidationError` if most edges have ended by `time` at a placeholder, such as 1900 or the export time."""
    followees = tables.graph.followees
    if not len(followees.validity_interval):
        return
    if not tables.is_compact and _has_valid_edges(followees, len(tables.users), time, _bound_end_count(tables)):
        return  # Both errors need more edges with one end time than valid edges.
    tables = tables.compact()
    common_end, ended_count = tables.graph.find_most_common_end(time)
    if not ended_count:
        return
    active_count = int(tables.graph.followees.is_valid_at(slice(None), time).sum())
    ended_before_log = ended_count > max(active_count, MIN_HISTORY_ROWS) and common_end < tables.events.time[0]
    if ended_count > 10 * active_count or ended_before_log:
        format_time = tables.time_encoding.format_time
        raise ValidationError(
            f"{tables.source_names.get('follows')} has {active_count:,} edge(s) left at {format_time(time)}, and "
            f"{ended_count:,} that end at {format_time(common_end)}: leave `end` empty for an edge that has not ended"
        )


def _count_commonest_end(adjacency: AdjacencyIndex) -> int:
    """Return the largest number of edges that end at one time."""
    if not len(adjacency.validity_interval):
        return 0
    closes = adjacency.validity_interval["closes"][adjacency.layout.list_slots(slice(None))]
    return int(np.unique(closes[closes < MAX_TIME], return_counts=True)[1].max(initial=0))


def _update_end_count(count: int, change: TableChange) -> int:
    return count + (_count_commonest_end(change.edges.graph.followees) if change.edges else 0)


@maintain_across_appends(_update_end_count)
def _bound_end_count(tables: Tables) -> int:
    """Return an upper bound of the number of edges that end at any one time."""
    return _count_commonest_end(tables.graph.followees)


@bare_kernel
def _has_valid_edges(adjacency: AdjacencyIndex, user_count: int, time: int, min_count: int) -> bool:
    """Return whether at least `min_count` edges are valid at `time`."""
    for user in range(user_count):
        min_count -= get_degree_at(adjacency, user, time)
        if min_count <= 0:
            return True
    return False


def find_log_span(tables: Tables, horizon: int, warn: bool = True, until: int = MAX_TIME) -> tuple[int, int]:
    """Return the first and last event time up to `until`, excluding outliers far from all other rows.

    If `warn`, excluded trailing rows are logged as a warning.
    """
    return _find_span(tables, get_times_until(tables, until), horizon, warn)


def find_last_action_time(tables: Tables, horizon: int, until: int = MAX_TIME, warn: bool = True) -> int:
    """Return the end that `find_log_span` finds, or a later time if actions of other types continue."""
    _, last_adoption = find_log_span(tables, horizon, warn, until)
    if tables.activity is None:
        return last_adoption
    times = _sort_action_times(tables)
    stop = np.searchsorted(times, until, "right")
    _, last_action = _find_span(tables, times[:stop], horizon, warn=False)
    return max(last_adoption, last_action)


def _update_action_times(times: np.ndarray, change: TableChange) -> np.ndarray:
    if change.activity is None or not change.activity.is_new.any():
        return times
    new_times = np.sort(change.activity.rows.time[change.activity.is_new])
    positions = np.searchsorted(times, new_times, "right")
    return splice_arrays(Splice(positions, positions, np.ones_like(positions), [times], [new_times]))[0]


@maintain_across_appends(_update_action_times)
def _sort_action_times(tables: Tables) -> np.ndarray:
    assert tables.activity is not None
    return np.sort(tables.activity.time)


def _find_span(tables: Tables, times: np.ndarray, horizon: int, warn: bool) -> tuple[int, int]:
    """Return the first and last of the sorted `times`, excluding outliers, a few future rows and isolated rows."""
    encoding = tables.time_encoding
    leading_count = count_trailing_outliers(times[::-1], horizon)
    trailing_count = count_trailing_outliers(times, horizon)
    resolution = get_resolution(tables, horizon)
    if trailing_count and has_resumed(times, trailing_count, resolution):
        trailing_count = 0
    now = encoding.get_current_tick()
    if now is not None:
        future_count = len(times) - int(np.searchsorted(times, now + resolution.ticks_per_day, "right"))
        if future_count <= MAX_UNDATED_FRACTION * len(times):
            trailing_count = max(trailing_count, future_count)
    trailing_count += int(count_isolated_rows(times, times[[-trailing_count - 1]], resolution)[0])
    end = times[-trailing_count - 1]
    if trailing_count and warn:
        logger.warning(
            "%s has %d stray action(s) from %s on, far after the rest; the log is taken to end at %s",
            tables.source_names.get("actions"),
            trailing_count,
            encoding.format_time(times[-trailing_count]),
            encoding.format_time(end),
        )
    return int(times[leading_count]), int(end)


@cache_per_tables
def find_coarse_grid(tables: Tables, horizon: int) -> TimeGrid | None:
    """Return the time grid of the events, such as whole days, unless its step is negligible beside `horizon`."""
    grid = TimeGrid.from_times(tables.events.time, tables.time_encoding)
    return grid if grid is not None and grid.step >= horizon // MAX_STEPS_PER_HORIZON else None


def floor_to_grid(tables: Tables, horizon: int, times: np.ndarray) -> np.ndarray:
    """Move each forecast time back to the previous point of the log's time grid, but not past any action.

    In a log of whole months, the 1st and the 15th have the same history and the same months ahead, and training has
    seen only the 1st. The times are returned unchanged if the log has no coarse grid.
    """
    grid = find_coarse_grid(tables, horizon) if horizon else None
    if grid is None:
        return times
    indices = grid.to_indices(times)
    # `to_indices` rounds up a time that is just before a grid point.
    indices[grid.to_observed_times(indices, tables.events.time) > times] -= 1
    grid_times = grid.to_observed_times(indices, tables.events.time)
    action_times = tables.events.time if tables.activity is None else _sort_action_times(tables)
    previous_actions = action_times[np.maximum(np.searchsorted(action_times, times, "right") - 1, 0)]
    return np.minimum(np.maximum(grid_times, previous_actions), times)


def get_resolution(tables: Tables, horizon: int) -> Resolution:
    """Return the time scales that the completeness checks use for these tables."""
    grid = find_coarse_grid(tables, horizon) if horizon else None
    return Resolution(horizon, get_ticks_per_day(tables.time_encoding), grid)


def find_complete_until(tables: Tables, horizon: int, times: np.ndarray) -> np.ndarray:
    """Return, for each forecast time in `times`, the time up to which the log is complete. No later row is read.

    That is the forecast time itself, the last row before an implausible gap, or the grid point before an incomplete
    period. A gap takes long to detect in rare adoptions, so actions of all types are checked too.
    """
    logs = [tables.events.time] if tables.activity is None else [tables.events.time, _sort_action_times(tables)]
    return np.min([find_complete_times(log_times, times, get_resolution(tables, horizon)) for log_times in logs], 0)


def get_times_until(tables: Tables, until: int) -> np.ndarray:
    """Return the sorted event times up to and including `until`."""
    return tables.events.time[: np.searchsorted(tables.events.time, until, "right")]
