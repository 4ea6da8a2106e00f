"""`EventLog`, the index of adoptions by user, by item and by time, and the sorting helpers that build it.

An adoption is a user's first action on an item. Users and items are vocabulary indices, and times are int64 ticks. The
per-user and per-item arrays are in compressed sparse row (CSR) form: row k is `offsets[k]:offsets[k + 1]`. After an
append it is `offsets[k]:offsets[k + stop_shift]`: see `row_storage.py`.
"""

from typing import NamedTuple

import numpy as np

from influence.data.constants import MAX_TIME as MAX_TIME
from influence.data.row_storage import RowLayout

# The rank of each user and of each item in the order of the ids, or None if that is the order of the indices.
IdRanks = tuple[np.ndarray, np.ndarray] | None


def compute_row_offsets(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return the CSR offsets, int64 [at least row_count + 1], of entries that belong to the given `rows`."""
    return np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=row_count))]).astype(np.int64)


def argsort_keys(keys: np.ndarray) -> np.ndarray:
    """Return a stable argsort of keys in [0, 2**31), by sorting `key << 32 | index`, which is several times faster."""
    packed = keys.astype(np.int64) << 32
    packed |= np.arange(len(keys))
    packed.sort()
    return packed & 0xFFFFFFFF


def argsort_times(time: np.ndarray) -> np.ndarray:
    """Return a stable argsort of int64 times: an unstable argsort, followed by a sort of equal times by index."""
    order = np.argsort(time)
    sorted_times = time[order]
    order[1:] |= np.cumsum(sorted_times[1:] != sorted_times[:-1]) << 32  # the rank of the time, above the index
    order.sort()
    return order & 0xFFFFFFFF


def is_in_sorted(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return whether each of `values` is in `sorted_values`. Unlike `np.isin`, this does not sort again."""
    return np.searchsorted(sorted_values, values, "right") > np.searchsorted(sorted_values, values)


class EventLog(NamedTuple):
    """Adoptions in four sort orders. Kernels take the whole tuple.

    `index_log` can also index other actions in this form, in which case a (user, item) pair may repeat. Equal times
    are in the order of the ids, which appended ids make different from that of the indices.
    """

    user_offsets: np.ndarray  # int64 [users + 1]
    user_item: np.ndarray  # int32 [adoptions], each user's sorted by (time, item)
    user_time: np.ndarray  # int64
    lookup_item: np.ndarray  # int32 [adoptions], each user's sorted by item index
    lookup_time: np.ndarray  # int64
    item_offsets: np.ndarray  # int64 [items + 1]
    item_user: np.ndarray  # int32 [adoptions], each item's sorted by (time, user)
    item_time: np.ndarray  # int64
    user: np.ndarray  # int32 [adoptions], all sorted by (time, user, item)
    item: np.ndarray  # int32
    time: np.ndarray  # int64
    user_stop_shift: int = 1
    item_stop_shift: int = 1

    def get_layout(self, entity: str) -> RowLayout:
        """Return the rows of the users (`entity="user"`) or of the items."""
        return RowLayout(getattr(self, f"{entity}_offsets"), getattr(self, f"{entity}_stop_shift"))


def build_log(
    user_count: int, item_count: int, user: np.ndarray, item: np.ndarray, time: np.ndarray, id_ranks: IdRanks = None
) -> EventLog:
    """Index actions given in any order, keeping the earliest time of each (user, item) pair."""
    pair = user.astype(np.int64) * max(item_count, 1) + item
    order = np.argsort(pair)
    pair_starts = np.flatnonzero(np.diff(pair[order], prepend=-1))
    lookup_user = user[order[pair_starts]].astype(np.int32)
    lookup_item = item[order[pair_starts]].astype(np.int32)
    lookup_time = np.minimum.reduceat(time[order].astype(np.int64), pair_starts)
    return index_log(user_count, item_count, lookup_user, lookup_item, lookup_time, id_ranks)[0]


def index_log(
    user_count: int,
    item_count: int,
    lookup_user: np.ndarray,
    lookup_item: np.ndarray,
    lookup_time: np.ndarray,
    id_ranks: IdRanks = None,
) -> tuple[EventLog, np.ndarray, np.ndarray, np.ndarray]:
    """Index rows that are already sorted by (user, item, time), keeping repeated pairs.

    Returns:
        The log; the permutation that sorts the input rows by time; and the two permutations that sort those
            time-ordered rows by user and by item.
    """
    if id_ranks is None:
        order = argsort_times(lookup_time)
    else:
        user_ranks, item_ranks = id_ranks
        order = np.argsort(user_ranks[lookup_user].astype(np.int64) << 32 | item_ranks[lookup_item], kind="stable")
        order = order[argsort_times(lookup_time[order])]
    user = lookup_user[order]
    item = lookup_item[order]
    time = lookup_time[order]
    by_user = argsort_keys(user)
    by_item = argsort_keys(item)
    log = EventLog(
        user_offsets=compute_row_offsets(user, user_count),
        user_item=item[by_user],
        user_time=time[by_user],
        lookup_item=lookup_item,
        lookup_time=lookup_time,
        item_offsets=compute_row_offsets(item, item_count),
        item_user=user[by_item],
        item_time=time[by_item],
        user=user,
        item=item,
        time=time,
    )
    return log, order, by_user, by_item
