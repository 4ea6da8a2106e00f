"""The order of each user's events, and running counts of visits, for the feature groups of a run with repeats.

An event is any action of an adoption type. A user's *step* is the set of their events with one timestamp, such as an
order. A *session* starts with an event and lasts half a horizon. A *visit* is a pair's first event within a session,
and is a *return* unless it is the pair's first of all. Every value here depends only on earlier events.
"""

from typing import NamedTuple

import numpy as np

from influence.data.derived import TableChange, maintain_across_appends
from influence.data.log import EventLog
from influence.data.point_in_time import find_pair_range, get_item_rows, get_user_rows
from influence.data.splicing import reserve_log_rows
from influence.data.tables import Tables
from influence.kernels import bare_kernel, inner_kernel

VISIT, RETURN, FIRST_RETURN = 1, 2, 4  # the bits of `SessionIndex.lookup_flags`


class SessionIndex(NamedTuple):
    """Arrays that are aligned with those of `Tables.events`. Kernels take the whole tuple."""

    user_step: np.ndarray  # int32, aligned with `user_time`: how many steps the user had before this one
    user_session: np.ndarray  # int32, likewise for sessions
    lookup_step: np.ndarray  # the same two, aligned with `lookup_time`
    lookup_session: np.ndarray
    session_offsets: np.ndarray  # int64, where each user's entries of `session_time` start
    session_time: np.ndarray  # int64: when each of a user's sessions started
    user_totals: np.ndarray  # int32 [rows + 1, 3]: running counts of visits, returns and first returns in `user_time`
    item_totals: np.ndarray  # likewise for `item_time`
    lookup_flags: np.ndarray  # uint8, aligned with `lookup_time`: a bit for each of those three


def _build_index(events: EventLog, user_count: int, item_count: int, horizon: int) -> SessionIndex:
    row_count = len(events.user_time)
    step, session, lookup_step, lookup_session = np.zeros((4, row_count), np.int32)
    user_totals, item_totals = (
        np.zeros((len(times) + 1, 3), np.int32) for times in (events.user_time, events.item_time)
    )
    session_time = np.zeros(row_count, np.int64)
    flags = np.zeros(row_count, np.uint8)
    index = SessionIndex(
        step, session, lookup_step, lookup_session, events.user_offsets, session_time, user_totals, item_totals, flags
    )
    _fill_user_rows(events, np.arange(user_count), horizon // 2, index)
    _fill_item_totals(events, np.arange(item_count), events.item_offsets[:item_count], index)
    return index


def _update_index(index: SessionIndex, change: TableChange, horizon: int) -> SessionIndex:
    """Fill the entries of the rows that an append wrote. No earlier version reads those, so the arrays are shared."""
    before: EventLog = change.before.events
    events: EventLog = change.after.events
    if events.user_time is not before.user_time or events.item_time is not before.item_time:
        return _build_index(events, len(change.after.users), len(change.after.items), horizon)  # All rows have moved.
    index = index._replace(session_offsets=events.user_offsets)
    if change.activity is None:
        return index
    rows = change.activity.rows.take(change.activity.is_new)
    before = reserve_log_rows(before, len(change.after.users), len(change.after.items))
    users = np.unique(rows.user).astype(np.int64)
    users = users[events.user_offsets[users] != before.user_offsets[users]]
    _fill_user_rows(events, users, horizon // 2, index)

    # A late event can shift its user's later sessions, and so change which of their earlier events are visits.
    old_slots = before.get_layout("user").list_slots(users)
    old_users = np.repeat(users, before.get_layout("user").get_sizes(users))
    changed_items = np.zeros(len(change.after.items), bool)
    _mark_changed_items(before, old_users, old_slots, events, index.lookup_flags, changed_items)
    if changed_items.any():
        index = index._replace(item_totals=index.item_totals.copy())
    items = np.union1d(rows.item, np.flatnonzero(changed_items)).astype(np.int64)
    old_starts, old_stops = before.get_layout("item").get_bounds(items)
    starts = events.item_offsets[items]
    _fill_item_totals(events, items, np.where((starts == old_starts) & ~changed_items[items], old_stops, starts), index)
    return index


@maintain_across_appends(_update_index)
def index_sessions(tables: Tables, horizon: int) -> SessionIndex:
    """Index the sessions of `tables.events`, for a horizon in ticks."""
    return _build_index(tables.events, len(tables.users), len(tables.items), horizon)


@bare_kernel
def _fill_user_rows(events: EventLog, users: np.ndarray, duration: int, index: SessionIndex) -> None:
    """Write all entries of `users`, except those of `item_totals`."""
    times = events.user_time
    for user in users:
        start, stop = get_user_rows(events, user)
        step = -1
        session = -1
        for row in range(start, stop):
            step += row == start or times[row] > times[row - 1]
            if row == start or times[row] - index.session_time[start + session] > duration:
                session += 1
                index.session_time[start + session] = times[row]
            index.user_step[row] = step
            index.user_session[row] = session
            # The pair's earlier events have their sessions by now.
            pair_start, pair_stop = find_pair_range(events, user, events.user_item[row], times[row])
            event = pair_stop - 1
            index.lookup_step[event] = step
            index.lookup_session[event] = session
            flags = VISIT
            if event > pair_start:
                is_visit = session != index.lookup_session[event - 1]
                is_first_return = index.lookup_session[event - 1] == index.lookup_session[pair_start]
                flags = is_visit * (VISIT | RETURN | is_first_return * FIRST_RETURN)
            index.lookup_flags[event] = flags
            _add_flags(index.user_totals, row, flags)


@bare_kernel
def _fill_item_totals(events: EventLog, items: np.ndarray, first_rows: np.ndarray, index: SessionIndex) -> None:
    """Write the `item_totals` after each row of `items[k]` from `first_rows[k]` on."""
    for position, item in enumerate(items):
        for row in range(first_rows[position], get_item_rows(events, item)[1]):
            _, stop = find_pair_range(events, events.item_user[row], item, events.item_time[row])
            _add_flags(index.item_totals, row, index.lookup_flags[stop - 1])


@inner_kernel
def _add_flags(totals: np.ndarray, row: int, flags: int) -> None:
    for column in range(3):
        totals[row + 1, column] = totals[row, column] + (flags >> column & 1)


@bare_kernel
def _mark_changed_items(
    before: EventLog, users: np.ndarray, slots: np.ndarray, events: EventLog, flags: np.ndarray, is_changed: np.ndarray
) -> None:
    """Mark the items of the rows `before.lookup_*[slots]`, of `users`, whose flags differ in `events`."""
    for position, slot in enumerate(slots):
        item = before.lookup_item[slot]
        _, stop = find_pair_range(events, users[position], item, before.lookup_time[slot])
        is_changed[item] |= flags[stop - 1] != flags[slot]
