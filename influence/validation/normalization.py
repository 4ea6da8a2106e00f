"""Repair of placeholder and off-grid action timestamps, and rejection of those beyond repair.

A placeholder is a value such as 0 that stands for a missing time. A time grid is the set of regular timestamps, such as
midnights, to which a coarse log is rounded. `horizon` is the length of the forecast window in
ticks, the log's integer time unit.
"""

import numpy as np

from influence.data.log import MAX_TIME
from influence.data.row_counts import find_distinct_rows
from influence.data.tables import Tables
from influence.data.time_grid import TimeGrid, may_have_coarser_grid
from influence.errors import ValidationError
from influence.validation.gap_detection import MIN_HISTORY_ROWS
from influence.validation.report import Finding
from influence.validation.timeline import (
    find_coarse_grid,
    find_log_span,
    get_event_mask,
    split_by_action_type,
    validate_edge_end_times,
)
from influence.validation.timestamp_anomalies import MAX_UNDATED_FRACTION, count_placeholders


def normalize_timestamps(tables: Tables, horizon: int, anomalies: list[Finding]) -> Tables:
    """Return the tables with a few placeholder or off-grid timestamps repaired; the same object if there are none.

    A repair that the user should know of is appended to `anomalies`.

    Raises:
        ValidationError: If too many timestamps are placeholders to repair them.
    """
    return _snap_to_grid(_replace_placeholders(tables, horizon, anomalies), horizon)


def validate_timestamps(tables: Tables, horizon: int) -> None:
    """Raise `ValidationError` for times coarser than `horizon`, and for placeholders in other rows."""
    _validate_time_resolution(tables, horizon)
    start, end = find_log_span(tables, horizon, warn=False)
    validate_edge_end_times(tables, end)
    for typed_tables in split_by_action_type(tables).values():
        if typed_tables.log.time[0] < start or typed_tables.log.time[-1] > end:
            count_placeholder_rows(typed_tables, horizon)  # raises if there are too many


def count_placeholder_rows(tables: Tables, horizon: int) -> int:
    """Return the number of leading log rows whose timestamps are placeholders.

    Raises:
        ValidationError: If both ends together have more than a few, or a placeholder would count as the log's end.
    """
    times = tables.events.time
    row_count = len(times)
    leading_count, trailing_count = count_placeholders(times, horizon, tables.time_encoding)
    ends_at_placeholder = trailing_count and find_log_span(tables, horizon, warn=False)[1] >= times[-trailing_count]
    if leading_count + trailing_count > max(MAX_UNDATED_FRACTION * row_count, 1) or ends_at_placeholder:
        row_ranges = (range(leading_count), range(row_count - trailing_count, row_count))
        description = " and ".join(_describe_rows(tables, rows) for rows in row_ranges if rows)
        raise ValidationError(
            f"{tables.source_names.get('actions')} has {description}, so far from its other times that they are "
            "placeholders: give those rows their real times, or remove them"
        )
    return leading_count


def _replace_placeholders(tables: Tables, horizon: int, anomalies: list[Finding]) -> Tables:
    """Replace each leading placeholder by its item's first real time. Trailing ones stay, as no forecast reads them."""
    placeholder_count = count_placeholder_rows(tables, horizon)
    if not placeholder_count:
        return tables
    message = (
        f"{tables.source_names.get('actions')} has {_describe_rows(tables, range(placeholder_count))}, "
        "far before the rest; they are taken to be as old as their items"
    )
    anomalies.append(Finding("placeholder_dates", message))
    events = tables.events
    first_times = np.full(len(tables.items), MAX_TIME)  # which drops the rows of an item without a real time
    np.minimum.at(first_times, events.item[placeholder_count:], events.time[placeholder_count:])
    actions = tables.activity or tables.log
    is_placeholder = get_event_mask(tables) & (actions.time <= events.time[placeholder_count - 1])
    return tables.replace_action_times(np.where(is_placeholder, first_times[actions.item], actions.time))


def _snap_to_grid(tables: Tables, horizon: int) -> Tables:
    """Move the few off-grid rows onto the log's time grid, unless its step is negligible."""
    grid = find_coarse_grid(tables, horizon)
    event_times = tables.events.time
    if grid is None or grid.is_on_grid(event_times[find_distinct_rows(event_times)]).all():
        return tables
    times = (tables.activity or tables.log).time
    is_off_grid = get_event_mask(tables) & ~grid.is_on_grid(times)
    times = times.copy()
    times[is_off_grid] = grid.to_observed_times(grid.to_indices(times[is_off_grid]), event_times)
    return tables.replace_action_times(times)


def _validate_time_resolution(tables: Tables, horizon: int) -> None:
    """Raise `ValidationError` if only a part of the log is on a time grid whose step exceeds `horizon`.

    The parts are the last half, quarter and so on of the rows, and each eighth of them.
    """
    times = tables.events.time
    row_count = len(times)
    suffixes = [range(row_count - (row_count >> shift), row_count) for shift in range(1, row_count.bit_length())]
    eighths = [range(row_count * index // 8, row_count * (index + 1) // 8) for index in range(8)]
    for rows in suffixes + eighths:
        part_times = times[rows.start : rows.stop]
        if not _has_repeated_timestamps(part_times, horizon):
            continue
        part_grid = TimeGrid.from_times(part_times, tables.time_encoding)
        if not part_grid or part_grid.step <= horizon:
            continue
        log_grid = TimeGrid.from_times(times, tables.time_encoding)
        if log_grid and log_grid.step > horizon:
            return  # the whole log is coarse: `influence.tasks.forecast_times` reports which horizons suit it
        raise ValidationError(
            f"{tables.source_names.get('actions')} has {_describe_rows(tables, rows)} whose times are "
            f"{tables.time_encoding.format_duration(part_grid.step)} apart, and the horizon is shorter: "
            "export their full times, or train with a `horizon` of at least that"
        )


def _has_repeated_timestamps(times: np.ndarray, horizon: int) -> bool:
    """Return whether the sorted `times` repeat enough to lie on a grid coarser than `horizon`."""
    if len(times) < MIN_HISTORY_ROWS:
        return False
    sample = times[:: len(times) // 1000 + 1]
    if len(sample) > 500 and times[-1] - times[0] < 100 * horizon and (np.diff(sample) > 0).mean() > 0.5:
        return False  # fast path: such a grid would have under 100 points, and most of the sample would repeat them
    if not may_have_coarser_grid(times, horizon):
        return False
    row_counts = np.diff(find_distinct_rows(times), append=len(times))
    is_single_import = row_counts.max() >= len(times) / 2
    return len(row_counts) + 1 < len(times) / 2 and not is_single_import


def _describe_rows(tables: Tables, rows: range) -> str:
    """Describe consecutive events by count, time range and an example, so that users can find them in the file."""
    log = tables.events
    start = tables.time_encoding.format_time(log.time[rows[0]])
    end = tables.time_encoding.format_time(log.time[rows[-1]])
    user_id = tables.users.ids[int(log.user[rows[0]])]
    item_id = tables.items.ids[int(log.item[rows[0]])]
    period = f"at {start}" if start == end else f"from {start} to {end}"
    return f"{len(rows):,} action(s) {period} (such as user {user_id!r} on item {item_id!r})"
