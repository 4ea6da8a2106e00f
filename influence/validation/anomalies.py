"""The anomalies of an action log: spikes, gaps and promotions of one item. None of them is an error.

Times are in ticks, the log's integer unit, and `horizon` is the forecast window's length.
"""

from typing import Any

import numpy as np

from influence.data.constants import MIN_TIME
from influence.data.derived import cache_per_tables
from influence.data.promotions import detect_promotions
from influence.data.row_counts import count_rows_between
from influence.data.tables import Tables
from influence.data.time_grid import get_ticks_per_day
from influence.data.traffic_changes import (
    GAP_RATIO,
    Binning,
    Detection,
    DetectionMemo,
    TrafficChange,
    detect_traffic_changes,
)
from influence.validation.report import Finding
from influence.validation.timeline import find_coarse_grid, find_last_action_time, find_log_span, split_by_action_type

DetectionState = dict[tuple[Binning, str | None], dict[Any, Any]]  # `DetectionMemo.current` of each action type


def find_anomalies(tables: Tables, horizon: int) -> list[Finding]:
    """Return the whole log's anomalies in time order, with the codes "spike", "gap" and "promotion"."""
    return [
        Finding(change.kind, describe_change(tables, change), change.start, change.end)
        for change in find_traffic_changes(tables, horizon)
    ]


def find_traffic_changes(tables: Tables, horizon: int) -> list[TrafficChange]:
    """Return the changes that are known at the last action, in time order, without those that are part of another."""
    if not horizon:
        return []
    start, end = find_log_span(tables, horizon, warn=False)
    last_action_time = find_last_action_time(tables, horizon, warn=False)
    detections = detect_anomalies(tables, horizon)
    known = [change for known_from, known_until, change in detections if known_from <= last_action_time < known_until]
    known = [change for change in known if change.level == 1 and not _is_first_seasonal_gap(tables, change, start, end)]
    changes: list[TrafficChange] = []
    for change in known:
        if not any(other.overlaps(change) for other in changes if other.item in (-1, change.item)):
            changes.append(change)
    return sorted(changes, key=lambda change: change.start)


@cache_per_tables
def detect_anomalies(tables: Tables, horizon: int, since: int = MIN_TIME) -> list[Detection]:
    """Return the detections that end after `since`: in the events, in each other action type, and then by item."""
    return update_detections(tables, horizon, since, {}, MIN_TIME)[0]


def update_detections(
    tables: Tables, horizon: int, since: int, previous: DetectionState, first_change_time: int
) -> tuple[list[Detection], DetectionState]:
    """Return the result of `detect_anomalies`, and the state from which that of later tables is cheap to compute.

    `previous` is the state for tables with the same item indices, and the same actions before `first_change_time`.
    """
    binning = Binning.from_horizon(horizon, get_ticks_per_day(tables.time_encoding), find_coarse_grid(tables, horizon))
    state: DetectionState = {}

    def create_memo(action_type: str | None) -> DetectionMemo:
        key = (binning, action_type)
        return DetectionMemo(previous.get(key, {}), first_change_time, state.setdefault(key, {}))

    detections = list(detect_traffic_changes(tables.events, binning, since, create_memo(None)))
    spikes = [detection for detection in detections if detection.change.kind == "spike"]
    for action_type, typed_tables in split_by_action_type(tables).items():
        for detection in detect_traffic_changes(typed_tables.log, binning, since, create_memo(action_type)):
            detections.append(detection._replace(change=detection.change._replace(action_type=action_type)))
    for promotion in detect_promotions(tables.events, binning, since, create_memo(None)):
        # In a spike of the whole log, every popular item has a burst.
        known = [change for start, stop, change in spikes if start <= promotion.known_from < stop]
        if not any(spike.overlaps(promotion.change) for spike in known):
            detections.append(promotion)
    return [detection for detection in detections if detection.change.end > since], state


def _is_first_seasonal_gap(tables: Tables, change: TrafficChange, start: int, end: int) -> bool:
    """Return whether a gap in the first week of a log from `start` to `end` recurs, as a night or a weekend does."""
    day = get_ticks_per_day(tables.time_encoding)
    period = 7 * day if change.end + 7 * day <= end else day
    if change.kind != "gap" or change.start > start + 7 * day or change.end + period > end:
        return False
    later_count = count_rows_between(tables.events.time, np.array(change.start + period), np.array(change.end + period))
    return bool(later_count < GAP_RATIO * change.expected_count)


def describe_change(tables: Tables, change: TrafficChange) -> str:
    """Return a sentence with the change's period, and its observed and expected row counts."""
    subject = f" of {change.action_type!r} rows" if change.action_type else ""
    if change.item >= 0:
        subject = f" of item {tables.items.ids[change.item]!r}"
    return (
        f"{tables.source_names.get('actions')} has a {change.kind}{subject} {_describe_period(tables, change)}: "
        f"{change.row_count:,} row(s), where about {change.expected_count:,.0f} are usual"
    )


def _describe_period(tables: Tables, change: TrafficChange) -> str:
    """Describe (start, end]. On a grid of days or longer, that is the first and the last grid point in it."""
    format_time = tables.time_encoding.format_time
    day = get_ticks_per_day(tables.time_encoding)
    grid = find_coarse_grid(tables, day)
    start = change.start
    if grid is not None and grid.step >= day:
        next_point = grid.to_observed_times(grid.to_indices(np.array([start])) + 1, tables.events.time)[0]
        start = min(int(next_point), change.end)
    if start == change.end:
        return f"at {format_time(start)}"
    return f"from {format_time(start)} to {format_time(change.end)}"
