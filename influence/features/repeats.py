"""Counts, recency, intervals and periodicity of the events of the pair, the user and the item, in a run with repeats.

An event is any action of an adoption type. A user's step is the set of their events with one timestamp, such as an
order. A session starts with an event and lasts half a horizon. A visit is a pair's first event within a session, and is
a return unless it is the pair's first of all. Ages and intervals are measured in horizons.
"""

import math
from typing import Any

import numpy as np

from influence.data.log import EventLog
from influence.data.point_in_time import find_item_range, find_pair_range, find_user_range
from influence.features.base import (
    MAX_AGE,
    MIN_AGE,
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    compute_age,
    count_in_window,
    is_same_as_previous,
)
from influence.features.sessions import SessionIndex, index_sessions
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel

MAX_TIMES = 64  # latest events of a pair, and latest sessions of a user, that are summarized
MAX_RECENT_EVENTS = 64  # latest events of a user or an item in `recent_return_rate`
DAYS_PER_WEEK = 7


def _define_timing_columns(unit: str) -> dict[str, FeatureColumn]:
    """Return the columns that `_fill_timing_columns` computes from the times of "visit"s or "session"s."""
    return {
        **{
            f"decayed_{length}": FeatureColumn(0.02, f"sum of exp(-age / {length}) over the latest {MAX_TIMES} {unit}s")
            for length in (1, 4, 16, 64)
        },
        "since_second_last": FeatureColumn(MIN_AGE, f"age of the 2nd latest {unit}"),
        "mean_interval": FeatureColumn(0, f"mean interval between the {unit}s"),
        "irregularity": FeatureColumn(0.2, "standard deviation of those intervals over their mean; 1 without two"),
        "overdue": FeatureColumn(0.05, f"(age of the latest {unit} + 1/2) / `mean_interval`"),
        "hazard": FeatureColumn(
            0.02, f"smoothed fraction of the intervals longer than the latest {unit}'s age that ended a horizon later"
        ),
        "daily_phase": FeatureColumn(
            0.3, f"how many times more {unit}s than under a uniform phase fell at the forecast window's time of day"
        ),
        "weekly_phase": FeatureColumn(0.3, "`daily_phase` for the time of week"),
    }


def _define_count_columns(scope: str) -> dict[str, FeatureColumn]:
    """Return the columns that `_fill_count_columns` computes for the "user" or the "item"."""
    return {
        "events": FeatureColumn(1, f"number of the {scope}'s events"),
        "since_last": FeatureColumn(MIN_AGE, f"age of the {scope}'s latest event"),
        "events_within_quarter": FeatureColumn(1, "number of those events with an age below 0.25"),
        **{
            f"visits_within_{length}": FeatureColumn(1, f"number of the {scope}'s visits with an age below {length}")
            for length in (1, 4, 16)
        },
        "returns_within_4": FeatureColumn(1, f"number of the {scope}'s returns with an age below 4"),
        "return_rate": FeatureColumn(0.01, "(returns + 0.3) / (visits + 2)"),
        "recent_return_rate": FeatureColumn(0.01, f"`return_rate` within the latest {MAX_RECENT_EVENTS} events"),
        "retention": FeatureColumn(0.01, f"(the {scope}'s pairs with a return + 0.3) / (the {scope}'s pairs + 2)"),
    }


PAIR_COLUMNS = {
    "events": FeatureColumn(0.3, "number of the pair's events"),
    "visits": FeatureColumn(0.3, f"number of visits among the pair's latest {MAX_TIMES} events"),
    "since_last": FeatureColumn(MIN_AGE, "age of the pair's latest event"),
    "since_first": FeatureColumn(MIN_AGE, "age of the pair's first event"),
    "burst": FeatureColumn(0.02, "sum of exp(-4 age) over the pair's events"),
    "steps_since": FeatureColumn(1, "number of the user's steps after the pair's latest event"),
    "sessions_since": FeatureColumn(1, "number of the user's sessions after that of the pair's latest event"),
    "item_events_since": FeatureColumn(1, "number of the item's events after the pair's latest event"),
    **{
        f"step_share_{length}": FeatureColumn(
            0.003, f"fraction of the user's steps with the item, weighted by exp(-later steps / {length})"
        )
        for length in (2, 8, 32)
    },
    **{
        f"session_share_{length}": FeatureColumn(
            0.003, f"fraction of the user's sessions with the item, weighted by exp(-later sessions / {length})"
        )
        for length in (4, 16)
    },
    "loyalty": FeatureColumn(0.01, "(`visits` - 1) / (the user's sessions after the first of those visits + 1)"),
    "user_share": FeatureColumn(0.001, "`events` / (the user's events + 1)"),
    "item_share": FeatureColumn(0.001, "`events` / (the item's events + 1)"),
    **_define_timing_columns("visit"),
}
USER_COLUMNS = {
    **_define_count_columns("user"),
    "sessions": FeatureColumn(1, "number of the user's sessions"),
    "session_size": FeatureColumn(0.5, "the user's visits per session"),
    **_define_timing_columns("session"),
}
ITEM_COLUMNS = _define_count_columns("item")


def _get_kernel_arguments(request: FeatureRequest) -> tuple[FeatureContext, SessionIndex, int]:
    """Return the context with the events as its log, their index, and the ticks in a day (0 if unknown)."""
    tables = request.tables
    context = request.context._replace(log=tables.events)
    return context, index_sessions(tables, context.horizon), tables.time_encoding.get_ticks_per_day() or 0


def fill_pair_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the raw values of `PAIR_COLUMNS` into `out`, one record per query."""
    _fill_pair_records(*_get_kernel_arguments(request), np.empty(MAX_TIMES, np.int64), out)


def fill_user_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the raw values of `USER_COLUMNS` into `out`, one record per query."""
    _fill_user_records(*_get_kernel_arguments(request), out)


def fill_item_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the raw values of `ITEM_COLUMNS` into `out`, one record per query."""
    context, index, _ = _get_kernel_arguments(request)
    _fill_item_records(context, index, out)


@bare_kernel
def _fill_pair_records(
    context: FeatureContext, index: SessionIndex, ticks_per_day: int, visit_times: np.ndarray, out: np.ndarray
) -> None:
    """Compute `PAIR_COLUMNS`. `visit_times` is a buffer of `MAX_TIMES` ticks."""
    queries = context.queries
    events = context.log
    horizon = context.horizon
    for query in range(len(out)):
        row = out[query]
        time = queries.time[query]
        start, stop = find_pair_range(events, queries.user[query], queries.item[query], time)
        visit_count = 0
        row.since_last = MAX_AGE
        row.since_first = MAX_AGE
        if stop > start:
            visit_count = _fill_pair_shares(events, index, queries.user[query], start, stop, time, visit_times, row)
            last_time = events.lookup_time[stop - 1]
            item_start, item_stop = find_item_range(events, queries.item[query], time)
            row.events = stop - start
            row.since_last = compute_age(last_time, time, horizon)
            row.since_first = compute_age(events.lookup_time[start], time, horizon)
            row.item_events_since = item_stop - find_upper_bound(events.item_time, item_start, item_stop, last_time)
            row.item_share = (stop - start) / (item_stop - item_start + 1)
            for event_time in events.lookup_time[max(start, stop - MAX_TIMES) : stop]:
                row.burst += math.exp(-4 * compute_age(event_time, time, horizon))
        _fill_timing_columns(visit_times[:visit_count], time, horizon, ticks_per_day, row)


@inner_kernel
def _fill_pair_shares(
    events: EventLog,
    index: SessionIndex,
    user: int,
    start: int,
    stop: int,
    time: int,
    visit_times: np.ndarray,
    row: Any,
) -> int:
    """Compare the pair's events `lookup_time[start:stop]` with the user's. Fill `visit_times`, and return its count."""
    user_start, user_stop = find_user_range(events, user, time)
    last_step = index.user_step[user_stop - 1]
    last_session = index.user_session[user_stop - 1]
    first = max(start, stop - MAX_TIMES)
    visit_count = 0
    for event in range(first, stop):
        weight = math.exp((index.lookup_step[event] - last_step) / 32)
        row.step_share_32 += weight
        row.step_share_8 += weight**4
        row.step_share_2 += weight**16
        if event == first or index.lookup_session[event] != index.lookup_session[event - 1]:
            visit_times[visit_count] = events.lookup_time[event]
            visit_count += 1
            weight = math.exp((index.lookup_session[event] - last_session) / 16)
            row.session_share_16 += weight
            row.session_share_4 += weight**4
    row.step_share_2 /= _sum_weights(last_step + 1, 2)
    row.step_share_8 /= _sum_weights(last_step + 1, 8)
    row.step_share_32 /= _sum_weights(last_step + 1, 32)
    row.session_share_4 /= _sum_weights(last_session + 1, 4)
    row.session_share_16 /= _sum_weights(last_session + 1, 16)
    row.visits = visit_count
    row.steps_since = last_step - index.lookup_step[stop - 1]
    row.sessions_since = last_session - index.lookup_session[stop - 1]
    row.loyalty = (visit_count - 1) / (last_session - index.lookup_session[first] + 1)
    row.user_share = (stop - start) / (user_stop - user_start + 1)
    return visit_count


@inner_kernel
def _sum_weights(count: int, length: int) -> float:
    """Return the sum of exp(-k / length) for k from 0 to `count` - 1."""
    return math.expm1(-count / length) / math.expm1(-1 / length)


@bare_kernel
def _fill_user_records(context: FeatureContext, index: SessionIndex, ticks_per_day: int, out: np.ndarray) -> None:
    queries = context.queries
    events = context.log
    for query in range(len(out)):
        if is_same_as_previous(queries.user, queries.time, query):
            out[query] = out[query - 1]
            continue
        row = out[query]
        time = queries.time[query]
        start, stop = find_user_range(events, queries.user[query], time)
        _fill_count_columns(events.user_time, index.user_totals, start, stop, time, context.horizon, row)
        session_count = index.user_session[stop - 1] + 1 if stop > start else 0
        row.sessions = session_count
        row.session_size = (index.user_totals[stop, 0] - index.user_totals[start, 0]) / max(session_count, 1)
        session_stop = index.session_offsets[queries.user[query]] + session_count
        session_times = index.session_time[session_stop - min(session_count, MAX_TIMES) : session_stop]
        _fill_timing_columns(session_times, time, context.horizon, ticks_per_day, row)


@bare_kernel
def _fill_item_records(context: FeatureContext, index: SessionIndex, out: np.ndarray) -> None:
    queries = context.queries
    events = context.log
    for query in range(len(out)):
        if is_same_as_previous(queries.item, queries.time, query):
            out[query] = out[query - 1]
            continue
        time = queries.time[query]
        start, stop = find_item_range(events, queries.item[query], time)
        _fill_count_columns(events.item_time, index.item_totals, start, stop, time, context.horizon, out[query])


@inner_kernel
def _fill_count_columns(
    times: np.ndarray, totals: np.ndarray, start: int, stop: int, time: int, horizon: int, row: Any
) -> None:
    """Summarize the events `times[start:stop]` of a user or an item, with the `totals` of a `SessionIndex`."""
    row.events = stop - start
    row.since_last = compute_age(times[stop - 1], time, horizon) if stop > start else MAX_AGE
    row.events_within_quarter = count_in_window(times, start, stop, time, horizon / 4)
    start_1 = stop - count_in_window(times, start, stop, time, horizon * 1.0)
    start_4 = stop - count_in_window(times, start, stop, time, horizon * 4.0)
    start_16 = stop - count_in_window(times, start, stop, time, horizon * 16.0)
    row.visits_within_1 = totals[stop, 0] - totals[start_1, 0]
    row.visits_within_4 = totals[stop, 0] - totals[start_4, 0]
    row.visits_within_16 = totals[stop, 0] - totals[start_16, 0]
    row.returns_within_4 = totals[stop, 1] - totals[start_4, 1]
    visit_count = totals[stop, 0] - totals[start, 0]
    return_count = totals[stop, 1] - totals[start, 1]
    row.return_rate = (return_count + 0.3) / (visit_count + 2)
    row.retention = (totals[stop, 2] - totals[start, 2] + 0.3) / (visit_count - return_count + 2)
    recent = max(start, stop - MAX_RECENT_EVENTS)
    row.recent_return_rate = (totals[stop, 1] - totals[recent, 1] + 0.3) / (totals[stop, 0] - totals[recent, 0] + 2)


@inner_kernel
def _fill_timing_columns(times: np.ndarray, time: int, horizon: int, ticks_per_day: int, row: Any) -> None:
    """Summarize the ascending `times` of a pair's visits or of a user's sessions."""
    count = len(times)
    row.since_second_last = compute_age(times[count - 2], time, horizon) if count > 1 else MAX_AGE
    row.mean_interval = MAX_AGE
    row.irregularity = 1.0
    row.daily_phase = _compute_phase_lift(times, time, horizon, ticks_per_day)
    row.weekly_phase = _compute_phase_lift(times, time, horizon, DAYS_PER_WEEK * ticks_per_day)
    if not count:
        return
    last_age = (time - times[count - 1]) / horizon
    square_sum = 0.0
    longer_count = 0
    due_count = 0
    for index in range(count):
        weight = math.exp((times[index] - time) / horizon / 64)
        row.decayed_64 += weight
        row.decayed_16 += weight**4
        row.decayed_4 += weight**16
        row.decayed_1 += weight**64
        if index:
            interval = (times[index] - times[index - 1]) / horizon
            square_sum += interval**2
            longer_count += interval > last_age
            due_count += last_age < interval <= last_age + 1
    row.hazard = due_count / (longer_count + 1)
    if count > 1:
        mean_interval = (times[count - 1] - times[0]) / horizon / (count - 1)
        row.mean_interval = mean_interval
        row.overdue = (last_age + 0.5) / mean_interval
        if count > 2:
            row.irregularity = math.sqrt(max(square_sum / (count - 1) / mean_interval**2 - 1, 0.0))


@inner_kernel
def _compute_phase_lift(times: np.ndarray, time: int, horizon: int, period: int) -> float:
    """Return (matches + 1/2) / (expected matches + 1/2), or 1 if `period` is under two horizons.

    A time matches if it lies a whole number of periods before the forecast window. The window's edges are blurred by
    a quarter of its length on each side.
    """
    if period < 2 * horizon:
        return 1.0
    match_sum = 0.0
    for past_time in times:
        distance = abs((time + horizon // 2 - past_time + period // 2) % period - period // 2) / horizon
        match_sum += min(max(1.5 - 2 * distance, 0.0), 1.0)
    return (match_sum + 0.5) / (len(times) * horizon / period + 0.5)


PAIR_GROUP = FeatureGroup("pair", 1, PAIR_COLUMNS, fill_pair_features)
USER_GROUP = FeatureGroup("user-events", 1, USER_COLUMNS, fill_user_features, is_user_only=True)
ITEM_GROUP = FeatureGroup("item-events", 1, ITEM_COLUMNS, fill_item_features, sort_key="item")
