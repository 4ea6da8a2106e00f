"""Adds actions to the adoption log or to an `ActivityLog`, and keeps the indexes of its row selections up to date.

Only the (user, item) pairs that the new rows name are examined. An adoption is a user's first action on an item.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from influence.data.activity import ActivityLog, RowSelection, argsort_distinct_actions
from influence.data.constants import MAX_TIME
from influence.data.derived import TableChange, maintain_across_appends
from influence.data.log import EventLog, index_log, is_in_sorted
from influence.data.row_storage import RowLayout, Splice, append_values, splice_rows
from influence.data.splicing import LogEdits, SortKey, find_equal_ranges, splice_log


class ActivityChange:
    """All rows, old and new, of the pairs that an append names.

    Attributes:
        rows: Those rows, sorted.
        is_new: bool [rows]: whether the append added each.
    """

    def __init__(self, rows: ActivityLog, is_new: np.ndarray) -> None:
        self.rows = rows
        self.is_new = is_new

    @cached_property
    def old_rows(self) -> ActivityLog:
        return self.rows.take(~self.is_new)

    def compute_edits(self, selection: RowSelection) -> LogEdits:
        """Return the edits that update an index of `selection`."""
        rows = self.rows
        is_selected = np.zeros(len(rows.time), bool)
        was_selected = np.zeros(len(rows.time), bool)
        is_selected[selection.select_rows(rows)] = True
        was_selected[np.flatnonzero(~self.is_new)[selection.select_rows(self.old_rows)]] = True
        starts_triple = np.any([np.diff(column, prepend=column[:1] - 1) != 0 for column in rows.columns[:3]], axis=0)
        triples = np.cumsum(starts_triple) - 1
        is_edited = np.bincount(triples, is_selected != was_selected) > 0
        edited_rows = np.flatnonzero(starts_triple)[is_edited]
        return LogEdits(
            user=rows.user[edited_rows],
            item=rows.item[edited_rows],
            time=rows.time[edited_rows],
            counts=np.bincount(triples[is_selected], minlength=len(is_edited))[is_edited],
            values=selection.encode_values(rows.value[is_selected & is_edited[triples]]),
        )


def compute_adoption_edits(log: EventLog, user: np.ndarray, item: np.ndarray, time: np.ndarray) -> LogEdits:
    """Return the edits that add these actions to a log of adoptions, which has a row for each of the users."""
    pairs = user.astype(np.int64) << 32 | item
    order = np.lexsort([time, pairs])
    order = order[np.diff(pairs[order], prepend=-1) > 0]
    user, item, time = (column[order] for column in (user, item, time))
    starts, stops = find_equal_ranges(*log.get_layout("user").get_bounds(user), SortKey(log.lookup_item, item))
    old_time = np.full(len(user), MAX_TIME)
    old_time[starts < stops] = log.lookup_time[starts[starts < stops]]
    added = np.flatnonzero(time < old_time)
    replaced = added[old_time[added] < MAX_TIME]
    rows = np.append(added, replaced)
    counts = np.repeat([1, 0], [len(added), len(replaced)])
    return LogEdits(user[rows], item[rows], np.append(time[added], old_time[replaced]), counts)


def append_activity(
    activity: ActivityLog, columns: list[np.ndarray], action_types: tuple[str, ...], user_count: int
) -> tuple[ActivityLog, ActivityChange]:
    """Add the rows that are not duplicates.

    Args:
        activity: The earlier actions.
        columns: The new rows' [user, item, time, action_type, value].
        action_types: The sorted types that the new rows index, which include the earlier ones.
        user_count: The size of the user vocabulary, with any new users.
    """
    if action_types != activity.action_types:
        codes = np.array([*map(action_types.index, activity.action_types)], np.int32)
        activity = replace(activity, action_type=codes[activity.action_type], action_types=action_types)
    if activity.user_rows is None:
        offsets = np.searchsorted(activity.user, np.arange(user_count + 1, dtype=np.int32))
        layout, row_numbers = RowLayout(offsets), np.arange(len(activity.user))
    else:
        layout, row_numbers = activity.user_rows
    layout = layout.reserve_rows(user_count)

    user, item = columns[:2]
    old_rows = row_numbers[layout.list_slots(np.unique(user))]
    old_pairs = activity.user[old_rows].astype(np.int64) << 32 | activity.item[old_rows]
    old_rows = old_rows[is_in_sorted(np.unique(user.astype(np.int64) << 32 | item), old_pairs)]
    merged = [
        np.append(old[old_rows], new.astype(old.dtype)) for old, new in zip(activity.columns, columns, strict=True)
    ]
    order = argsort_distinct_actions(merged)
    rows = activity.replace_columns([column[order] for column in merged])
    change = ActivityChange(rows, order >= len(old_rows))
    added = rows.take(change.is_new)
    if not len(added.user):
        return activity, change

    sizes = layout.get_sizes(added.user)
    new_numbers = len(activity.user) + np.arange(len(sizes))
    splice = Splice(sizes, sizes, np.ones_like(sizes), [row_numbers], [new_numbers])
    layout, (row_numbers,) = splice_rows(layout, added.user, [splice], with_slack=True)
    extended = activity.replace_columns(list(map(append_values, activity.columns, added.columns)))
    return replace(extended, user_rows=(layout, row_numbers)), change


class IndexedActions(NamedTuple):
    """The rows of a `RowSelection`, indexed like the adoptions."""

    log: EventLog
    values: list[np.ndarray]  # none, or float32 arrays aligned with `user_time`, `lookup_time` and `item_time`


def _update_index(index: IndexedActions, change: TableChange, selection: RowSelection) -> IndexedActions:
    edits = change.activity.compute_edits(selection) if change.activity else LogEdits.create_empty()
    return IndexedActions(*splice_log(*index, edits, change.after.users, change.after.items))


@maintain_across_appends(_update_index)
def index_activity(tables: Any, selection: RowSelection) -> IndexedActions:
    """Index a selection of the rows of `tables.activity`."""
    activity: ActivityLog = tables.activity
    rows = selection.select_rows(activity)
    log, time_order, user_order, item_order = index_log(
        len(tables.users),
        len(tables.items),
        activity.user[rows],
        activity.item[rows],
        activity.time[rows],
        tables.id_ranks,
    )
    values = selection.encode_values(activity.value[rows])
    if values is None:
        return IndexedActions(log, [])
    return IndexedActions(log, [values[time_order[user_order]], values, values[time_order[item_order]]])
