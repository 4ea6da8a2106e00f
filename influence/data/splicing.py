"""Edits of an `EventLog` (actions) or an `AdjacencyIndex` (edges) that touch only the rows concerned.

Each function finds where the new entries belong in every sort order, and has `row_storage` put them there. A row has
the same order as after a fresh read: by the text of the ids, whatever their indices.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from influence.data.graph import AdjacencyIndex, argsort_within_rows
from influence.data.log import EventLog
from influence.data.point_in_time import find_key_bound
from influence.data.row_storage import RowLayout, Splice, expand_ranges, splice_arrays, splice_rows
from influence.data.vocabulary import Vocabulary
from influence.kernels import bare_kernel, find_upper_bound


class SortKey(NamedTuple):
    """One level of a sort order."""

    column: np.ndarray
    targets: np.ndarray  # the values to search for
    vocabulary: Vocabulary | None = None  # if the column holds its indices, in the order of their ids

    def get_comparable_targets(self) -> np.ndarray:
        """Return `targets` as int64 values that sort as the column does."""
        return self.targets.astype(np.int64) if self.vocabulary is None else self.vocabulary.get_sort_keys(self.targets)


class LogEdits(NamedTuple):
    """Distinct (user, item, time) triples, each of whose rows in a log are replaced by `counts[k]` new ones."""

    user: np.ndarray
    item: np.ndarray
    time: np.ndarray
    counts: np.ndarray
    values: np.ndarray | None = None  # [counts.sum()], if the log has values

    @classmethod
    def create_empty(cls) -> "LogEdits":
        indices = np.empty(0, np.int64)
        return cls(indices, indices, indices, indices)


def find_equal_ranges(starts: np.ndarray, stops: np.ndarray, *keys: SortKey) -> tuple[np.ndarray, np.ndarray]:
    """Narrow each range `starts[k]:stops[k]` to the entries that equal target k of every key.

    Within each range, the columns must be sorted lexicographically. With no match, the result is the empty range at the
    insertion point.
    """
    starts = starts.copy()
    stops = stops.copy()
    for key in keys:
        targets = key.get_comparable_targets()
        if key.vocabulary is None:
            _narrow_by_value(key.column, targets, starts, stops)
        else:
            vocabulary = key.vocabulary
            _narrow_by_id(key.column, targets, starts, stops, vocabulary.sorted_count, vocabulary.added_sort_keys)
    return starts, stops


def reserve_log_rows(log: EventLog, user_count: int, item_count: int) -> EventLog:
    """Return the same log with a row for each of that many users and items."""
    return _replace_layouts(
        log, log.get_layout("user").reserve_rows(user_count), log.get_layout("item").reserve_rows(item_count)
    )


def splice_log(
    log: EventLog, values: Sequence[np.ndarray], edits: LogEdits, users: Vocabulary, items: Vocabulary
) -> tuple[EventLog, list[np.ndarray]]:
    """Return the edited log, and the edited `values`.

    `values` is empty, or holds the three arrays that are aligned with `user_time`, `lookup_time` and `item_time`.
    """
    log = reserve_log_rows(log, len(users), len(items))
    if not len(edits.user):
        return log, list(values)
    value_starts = edits.counts.cumsum() - edits.counts

    def build_splice(
        layout: RowLayout, rows: np.ndarray, value_columns: Sequence[np.ndarray], *keys: SortKey
    ) -> Splice:
        order = np.lexsort([*(key.get_comparable_targets() for key in reversed(keys)), rows])
        row_starts, row_stops = layout.get_bounds(rows[order])
        sorted_keys = [key._replace(targets=key.targets[order]) for key in keys]
        starts, stops = find_equal_ranges(row_starts, row_stops, *sorted_keys)
        counts = edits.counts[order]
        new_values = [np.repeat(key.targets, counts) for key in sorted_keys]
        if value_columns:
            assert edits.values is not None
            new_values.append(edits.values[expand_ranges(value_starts[order], counts)])
        columns = [*(key.column for key in keys), *value_columns]
        return Splice(starts - row_starts, stops - row_starts, counts, columns, new_values)

    user, item, time = edits[:3]
    user_layout = log.get_layout("user")
    item_layout = log.get_layout("item")
    by_user = build_splice(
        user_layout, user, values[:1], SortKey(log.user_time, time), SortKey(log.user_item, item, items)
    )
    by_pair = build_splice(
        user_layout, user, values[1:2], SortKey(log.lookup_item, item), SortKey(log.lookup_time, time)
    )
    by_item = build_splice(
        item_layout, item, values[2:], SortKey(log.item_time, time), SortKey(log.item_user, user, users)
    )
    time_keys = (SortKey(log.time, time), SortKey(log.user, user, users), SortKey(log.item, item, items))
    by_time = build_splice(RowLayout(np.array([0, len(log.time)])), np.zeros_like(user), [], *time_keys)

    user_layout, user_columns = splice_rows(user_layout, np.sort(user), [by_user, by_pair])
    item_layout, item_columns = splice_rows(item_layout, np.sort(item), [by_item], with_slack=True)
    orders = {
        ("user_time", "user_item"): user_columns[: len(by_user.columns)],
        ("lookup_item", "lookup_time"): user_columns[len(by_user.columns) :],
        ("item_time", "item_user"): item_columns,
        ("time", "user", "item"): splice_arrays(by_time),
    }
    fields: dict[str, Any] = {
        name: column for names, columns in orders.items() for name, column in zip(names, columns, strict=False)
    }
    new_values = [column for names, columns in orders.items() for column in columns[len(names) :]]
    return _replace_layouts(log._replace(**fields), user_layout, item_layout), new_values


def _replace_layouts(log: EventLog, user_layout: RowLayout, item_layout: RowLayout) -> EventLog:
    return log._replace(
        user_offsets=user_layout.offsets,
        user_stop_shift=user_layout.stop_shift,
        item_offsets=item_layout.offsets,
        item_stop_shift=item_layout.stop_shift,
    )


def reserve_adjacency_rows(adjacency: AdjacencyIndex, user_count: int) -> AdjacencyIndex:
    """Return the same edges with a row for each of that many users."""
    layout = adjacency.layout.reserve_rows(user_count)
    return adjacency._replace(start=layout.offsets, stop_shift=layout.stop_shift)


def splice_adjacency(
    adjacency: AdjacencyIndex, replacement: AdjacencyIndex, local_users: np.ndarray, users: Vocabulary
) -> AdjacencyIndex:
    """Replace all edges of each pair of users that has an edge in `replacement`.

    Args:
        adjacency: The edges, with a row for each of `users`.
        replacement: A compact index of at least one edge with the same columns, whose user k is `local_users[k]`.
        local_users: Indices into `users`.
        users: The user vocabulary.
    """
    rows = local_users[replacement.rows()]
    neighbors = local_users[replacement.user]
    order = np.lexsort([users.get_sort_keys(neighbors), rows])
    rows = rows[order]
    neighbors = neighbors[order]
    first_edges = np.flatnonzero((np.diff(rows, prepend=-1) != 0) | (np.diff(neighbors, prepend=-1) != 0))
    rows = rows[first_edges]
    row_starts, row_stops = adjacency.layout.get_bounds(rows)
    starts, stops = find_equal_ranges(row_starts, row_stops, SortKey(adjacency.user, neighbors[first_edges], users))
    names = replacement.column_names
    splice = Splice(
        starts - row_starts,
        stops - row_starts,
        np.diff(first_edges, append=len(order)),
        [getattr(adjacency, name) for name in names],
        [neighbors if name == "user" else getattr(replacement, name)[order] for name in names],
    )
    layout, columns = splice_rows(adjacency.layout, rows, [splice])
    spliced = adjacency._replace(
        start=layout.offsets,
        stop_shift=layout.stop_shift,
        sorted_user_count=users.sorted_count,
        added_sort_keys=users.added_sort_keys,
        **dict(zip(names, columns, strict=True)),
    )
    _sort_row_times(spliced, np.unique(rows))
    return spliced


def _sort_row_times(adjacency: AdjacencyIndex, rows: np.ndarray) -> None:
    """Rewrite the columns that are in time order, for `rows` that have just moved to slots of their own."""
    intervals = adjacency.validity_interval
    if not len(adjacency.time) and not len(intervals):
        return
    sizes = adjacency.layout.get_sizes(rows)
    slots = adjacency.layout.list_slots(rows)
    row_numbers = np.repeat(np.arange(len(rows)), sizes)
    if len(adjacency.time):
        sorted_slots = slots[argsort_within_rows(row_numbers, adjacency.time[slots])]
        adjacency.time_order[slots] = sorted_slots - np.repeat(adjacency.start[rows], sizes)
        adjacency.sorted_time[slots] = adjacency.time[sorted_slots]
    for name in ("opens", "closes") if len(intervals) else ():
        times = intervals[name][slots]
        intervals[f"sorted_{name}"][slots] = times[argsort_within_rows(row_numbers, times)]


@bare_kernel
def _narrow_by_value(column: np.ndarray, targets: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    for index in range(len(targets)):
        stop = find_upper_bound(column, starts[index], stops[index], targets[index])
        is_found = stop > starts[index] and column[stop - 1] == targets[index]
        starts[index] = find_upper_bound(column, starts[index], stop, targets[index] - 1) if is_found else stop
        stops[index] = stop


@bare_kernel
def _narrow_by_id(
    column: np.ndarray,
    keys: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    sorted_count: int,
    added_keys: np.ndarray,
) -> None:
    for index in range(len(keys)):
        stops[index] = find_key_bound(column, starts[index], stops[index], keys[index], sorted_count, added_keys)
        starts[index] = find_key_bound(column, starts[index], stops[index], keys[index] - 1, sorted_count, added_keys)
