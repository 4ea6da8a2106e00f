"""Conversion of appended indexes to the arrays that a fresh read gives: sorted ids, and rows without unused slots.

The rows are already in the right order, so they are copied and renumbered, not sorted again.
"""

from typing import Any

import numpy as np

from influence.data.activity import ActivityLog
from influence.data.graph import COLUMN_NAMES, AdjacencyIndex
from influence.data.log import EventLog
from influence.data.row_storage import pack_rows
from influence.data.vocabulary import Vocabulary
from influence.kernels import bare_kernel
from influence.runtime import run_in_parallel


def compact_log(log: EventLog, users: Vocabulary, items: Vocabulary) -> EventLog:
    """Return `log` in the compact layout, for the sorted vocabularies."""
    user_offsets, (user_item, user_time, lookup_item, lookup_time) = pack_rows(
        log.get_layout("user"), [log.user_item, log.user_time, log.lookup_item, log.lookup_time], users.sort_order
    )
    item_offsets, (item_user, item_time) = pack_rows(
        log.get_layout("item"), [log.item_user, log.item_time], items.sort_order
    )
    lookup_item = _renumber_indices(lookup_item, items)
    if not items.is_sorted:
        pairs = np.repeat(np.arange(len(users)) << 32, np.diff(user_offsets)) | lookup_item
        order = np.argsort(pairs, kind="stable")  # fast, since nearly all are in order
        lookup_item = lookup_item[order]
        lookup_time = lookup_time[order]
    return EventLog(
        user_offsets=user_offsets,
        user_item=_renumber_indices(user_item, items),
        user_time=user_time,
        lookup_item=lookup_item,
        lookup_time=lookup_time,
        item_offsets=item_offsets,
        item_user=_renumber_indices(item_user, users),
        item_time=item_time,
        user=_renumber_indices(log.user, users),
        item=_renumber_indices(log.item, items),
        time=log.time,
    )


def compact_adjacency(adjacency: AdjacencyIndex, users: Vocabulary) -> AdjacencyIndex:
    """Return `adjacency` in the compact layout, for the sorted vocabulary."""
    if adjacency.stop_shift == 1 and users.is_sorted and not adjacency.sorted_user_count:  # nothing was appended
        return adjacency
    offsets, columns = pack_rows(
        adjacency.layout, [getattr(adjacency, name) for name in COLUMN_NAMES], users.sort_order
    )
    fields: dict[str, Any] = dict(zip(COLUMN_NAMES, columns, strict=True))
    packed = AdjacencyIndex(offsets, **fields)
    return packed._replace(user=_renumber_indices(packed.user, users, out=packed.user))


def compact_activity(activity: ActivityLog, users: Vocabulary, items: Vocabulary) -> ActivityLog:
    """Return the sorted actions, for the sorted vocabularies."""
    columns = [_renumber_indices(activity.user, users), _renumber_indices(activity.item, items), *activity.columns[2:]]
    return ActivityLog.from_columns(columns, activity.action_types, activity.adoption_types)


def _renumber_indices(indices: np.ndarray, vocabulary: Vocabulary, out: np.ndarray | None = None) -> np.ndarray:
    """Return the indices that the same ids have in the sorted vocabulary."""
    if vocabulary.is_sorted:
        return indices
    out = np.empty_like(indices) if out is None else out
    run_in_parallel(
        _gather_values, len(out), vocabulary.ranks, indices, out, min_chunk_size=1 << 16, chunks_per_thread=1
    )
    return out


@bare_kernel
def _gather_values(start: int, stop: int, table: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    indices = indices[start:stop]
    out = out[start:stop]
    for index in range(len(out)):
        out[index] = table[np.uint32(indices[index])]
