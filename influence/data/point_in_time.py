"""Compiled point-in-time accessors: what an `EventLog` or an `AdjacencyIndex` held at a given time.

Times are int64 ticks, and "up to `time`" is inclusive. An adoption is a user's first action on an item. An edge is
valid from its start time until just before its end time, and is identified by its index in the `AdjacencyIndex`. An
active followee is one who has adopted the item, which makes the follower exposed to it. A user or item index of -1
stands for an id that is not in the tables, and has no adoptions and no edges.

The accessors read both the compact layout and the one that appends produce (see `row_storage.py`).
"""

import numpy as np

from influence.data.constants import MAX_TIME, MIN_TIME, USER_MASK
from influence.data.graph import AdjacencyIndex
from influence.data.log import EventLog
from influence.kernels import bare_kernel, find_sorted_index, find_upper_bound, inner_kernel, prefetch_element


@inner_kernel
def prefetch_rows(offsets: np.ndarray, values: np.ndarray, entities: np.ndarray) -> None:
    """Prefetch the first and last `values` of each entity's CSR row, so that the memory accesses overlap."""
    for entity in entities:
        prefetch_element(offsets, entity)
    for entity in entities:
        prefetch_element(values, offsets[entity])
        prefetch_element(values, offsets[entity + 1] - 1)


@inner_kernel
def get_user_rows(log: EventLog, user: int) -> tuple[int, int]:
    """Return the range of `log.user_*` and `log.lookup_*` with all of a known user's rows, whatever their times."""
    return log.user_offsets[user], log.user_offsets[user + log.user_stop_shift]


@inner_kernel
def get_item_rows(log: EventLog, item: int) -> tuple[int, int]:
    """Return the range of `log.item_*` with all of a known item's rows, whatever their times."""
    return log.item_offsets[item], log.item_offsets[item + log.item_stop_shift]


@inner_kernel
def get_edge_range(adjacency: AdjacencyIndex, user: int) -> tuple[int, int]:
    """Return the range of all of a known user's edges, whatever their times."""
    return adjacency.start[user], adjacency.start[user + adjacency.stop_shift]


@inner_kernel
def get_sort_key(index: int, sorted_count: int, added_keys: np.ndarray) -> int:
    """Return `Vocabulary.get_sort_keys` of one index, given that vocabulary's `sorted_count` and `added_sort_keys`."""
    if index < sorted_count:
        return np.int64(index) << 32 | USER_MASK  # type: ignore[return-value]
    return added_keys[index - sorted_count]


@inner_kernel
def find_key_bound(
    indices: np.ndarray, start: int, stop: int, key: int, sorted_count: int, added_keys: np.ndarray
) -> int:
    """Do what `find_upper_bound` does for the sort keys of `indices[start:stop]`, which are in the order of the ids."""
    while start < stop:
        middle = (start + stop) >> 1
        if get_sort_key(indices[middle], sorted_count, added_keys) <= key:
            start = middle + 1
        else:
            stop = middle
    return start


@inner_kernel
def _find_time_bound(times: np.ndarray, start: int, stop: int, time: int) -> int:
    """Call `find_upper_bound`, unless no time exceeds `time`, as in a forecast from the end of the log."""
    return stop if start == stop or times[stop - 1] <= time else find_upper_bound(times, start, stop, time)


@inner_kernel
def find_user_range(log: EventLog, user: int, time: int) -> tuple[int, int]:
    """Return the range of `log.user_item` and `log.user_time` with a user's adoptions up to `time`, oldest first."""
    if user < 0:
        return 0, 0
    start, stop = get_user_rows(log, user)
    return start, _find_time_bound(log.user_time, start, stop, time)


@bare_kernel
def find_item_range(log: EventLog, item: int, time: int) -> tuple[int, int]:
    """Return the range of `log.item_user` and `log.item_time` with an item's adoptions up to `time`, oldest first."""
    if item < 0:
        return 0, 0
    start, stop = get_item_rows(log, item)
    return start, _find_time_bound(log.item_time, start, stop, time)


@inner_kernel
def get_launch_time(log: EventLog, item: int) -> int:
    """Return the time of an item's first adoption. The item must have one."""
    return log.item_time[log.item_offsets[item]]


@inner_kernel
def find_adoption_time(log: EventLog, user: int, item: int) -> int:
    """Return when a user adopted an item, or `MAX_TIME`. The caller must compare it with the forecast time."""
    start, stop = get_user_rows(log, user)
    index = find_sorted_index(log.lookup_item, start, stop, item)
    return log.lookup_time[index] if index >= 0 else MAX_TIME


@inner_kernel
def find_pair_range(log: EventLog, user: int, item: int, time: int) -> tuple[int, int]:
    """Return the range of `log.lookup_time` with a (user, item) pair's rows up to `time`, in a log with repeats."""
    if user < 0:
        return 0, 0
    user_start, user_stop = get_user_rows(log, user)
    pair_start = find_upper_bound(log.lookup_item, user_start, user_stop, item - 1)
    pair_stop = find_upper_bound(log.lookup_item, pair_start, user_stop, item)
    return pair_start, find_upper_bound(log.lookup_time, pair_start, pair_stop, time)


@inner_kernel
def find_attribute_row(offsets: np.ndarray, times: np.ndarray, entity: int, time: int) -> int:
    """Return the `AttributeTable` row in effect for a user or item at `time`, or -1."""
    if entity < 0:
        return -1
    row = find_upper_bound(times, offsets[entity], offsets[entity + 1], time) - 1
    return row if row >= offsets[entity] else -1


@inner_kernel
def get_edge_start_time(adjacency: AdjacencyIndex, edge: int) -> int:
    """Return an edge's start time, or `MIN_TIME` if it is undated."""
    return adjacency.time[edge] if len(adjacency.time) else MIN_TIME


@inner_kernel
def is_edge_valid(adjacency: AdjacencyIndex, edge: int, time: int) -> bool:
    """Return whether an edge that had started by `time` was still valid at `time`."""
    return (
        not len(adjacency.validity_interval)
        or adjacency.validity_interval[edge].opens <= time < adjacency.validity_interval[edge].closes
    )


@inner_kernel
def count_started_edges(adjacency: AdjacencyIndex, user: int, time: int) -> int:
    """Count a user's edges that had started by `time`, including those that had ended."""
    if user < 0:
        return 0
    start, stop = get_edge_range(adjacency, user)
    return (_find_time_bound(adjacency.sorted_time, start, stop, time) if len(adjacency.time) else stop) - start


@inner_kernel
def count_ended_edges(adjacency: AdjacencyIndex, user: int, time: int) -> int:
    """Count a user's edges that had ended by `time`."""
    if user < 0 or not len(adjacency.validity_interval):
        return 0
    start, stop = get_edge_range(adjacency, user)
    return find_upper_bound(adjacency.validity_interval["sorted_closes"], start, stop, time) - start


@inner_kernel
def get_degree_at(adjacency: AdjacencyIndex, user: int, time: int) -> int:
    """Count a user's edges that were valid at `time`."""
    if user < 0 or not len(adjacency.validity_interval):
        return count_started_edges(adjacency, user, time)
    start, stop = get_edge_range(adjacency, user)
    opened_count = find_upper_bound(adjacency.validity_interval["sorted_opens"], start, stop, time) - start
    return opened_count - count_ended_edges(adjacency, user, time)


@inner_kernel
def get_nth_edge(adjacency: AdjacencyIndex, user: int, rank: int) -> int:
    """Return the index of a user's edge with this `rank` by start time, where 0 is the oldest.

    For a `rank` below `count_started_edges`, later edges do not affect the result. The edge may have ended: check it
    with `is_edge_valid`.
    """
    start = adjacency.start[user]
    return start + (adjacency.time_order[start + rank] if len(adjacency.time) else rank)


@inner_kernel
def sample_neighbors(adjacency: AdjacencyIndex, user: int, time: int, neighbors: np.ndarray) -> int:
    """Fill `neighbors` with a user's neighbors at `time`, evenly spaced if not all fit, and return their count."""
    degree = get_degree_at(adjacency, user, time)
    count = min(degree, len(neighbors))
    if len(adjacency.validity_interval) and count and degree < count_started_edges(adjacency, user, time):
        rank = 0
        valid_count = 0
        next_sample_rank = 0
        sample_count = 0
        while sample_count < count:
            edge = get_nth_edge(adjacency, user, rank)
            rank = rank + 1
            if is_edge_valid(adjacency, edge, time):
                if valid_count == next_sample_rank:
                    neighbors[sample_count] = adjacency.user[edge]
                    sample_count = sample_count + 1
                    next_sample_rank = sample_count * degree // count
                valid_count += 1
        return count
    if count == degree and count and not len(adjacency.time):
        row = adjacency.user[adjacency.start[user] :]
        for rank in range(count):
            neighbors[rank] = row[rank]
        return count
    for rank in range(count):
        neighbors[rank] = adjacency.user[
            get_nth_edge(adjacency, user, rank if count == degree else rank * degree // count)
        ]
    return count


@inner_kernel
def find_last_edge(adjacency: AdjacencyIndex, user: int, other: int) -> int:
    """Return the index of the latest edge from `user` to `other`, whatever its times, or -1."""
    start, stop = get_edge_range(adjacency, user)
    added_keys = adjacency.added_sort_keys
    if not len(added_keys):
        return find_sorted_index(adjacency.user, start, stop, other)
    if other >= adjacency.sorted_user_count + len(added_keys):
        return -1
    key = get_sort_key(other, adjacency.sorted_user_count, added_keys)
    edge = find_key_bound(adjacency.user, start, stop, key, adjacency.sorted_user_count, added_keys) - 1
    return edge if edge >= start and adjacency.user[edge] == other else -1


@inner_kernel
def find_edge(adjacency: AdjacencyIndex, user: int, other: int, time: int) -> int:
    """Return the index of the edge from `user` to `other` that is valid at `time`, or -1."""
    edge = find_last_edge(adjacency, user, other)
    while edge >= 0 and not is_edge_valid(adjacency, edge, time):
        edge = edge - 1 if edge > adjacency.start[user] and adjacency.user[edge - 1] == other else -1
    return edge if edge >= 0 and get_edge_start_time(adjacency, edge) <= time else -1


@inner_kernel
def find_active_edges(
    followees: AdjacencyIndex, log: EventLog, user: int, item: int, time: int, edge_buffer: np.ndarray
) -> int:
    """Find the edges to a user's followees who had adopted an item by `time`, and return their count.

    `edge_buffer` is int64 [2, capacity]. Row 0 receives edge indices in `followees` and row 1 adoption times; the
    search stops when it is full. It iterates over the followees or the adopters, whichever were fewer at `time`. The
    order therefore depends on no later data, and neither a high degree nor a popular item makes it slow.
    """
    start, stop = find_item_range(log, item, time)
    degree = get_degree_at(followees, user, time)
    count = 0
    if degree <= stop - start:
        for rank in range(count_started_edges(followees, user, time) if len(followees.validity_interval) else degree):
            edge = get_nth_edge(followees, user, rank)
            adoption_time = find_adoption_time(log, followees.user[edge], item)
            if adoption_time <= time and is_edge_valid(followees, edge, time):
                edge_buffer[0, count] = edge
                edge_buffer[1, count] = adoption_time
                count += 1
                if count == edge_buffer.shape[1]:
                    break
    else:
        for adoption in range(start, stop):
            edge = find_edge(followees, user, log.item_user[adoption], time)
            if edge >= 0:
                edge_buffer[0, count] = edge
                edge_buffer[1, count] = log.item_time[adoption]
                count += 1
                if count == edge_buffer.shape[1]:
                    break
    return count


@inner_kernel
def was_exposed(
    followees: AdjacencyIndex,
    log: EventLog,
    user: int,
    item: int,
    exposure_time: int,
    time: int,
    edge_buffer: np.ndarray,
) -> bool:
    """Return whether a user was exposed to an item at `exposure_time`, by an edge still valid at the later `time`."""
    search_time = time if len(followees.validity_interval) else exposure_time
    for index in range(find_active_edges(followees, log, user, item, search_time, edge_buffer)):
        if max(edge_buffer[1, index], get_edge_start_time(followees, edge_buffer[0, index])) <= exposure_time:
            return True
    return False


@inner_kernel
def find_active_edges_excluding(
    followees: AdjacencyIndex,
    log: EventLog,
    user: int,
    item: int,
    time: int,
    excluded_followee: int,
    edge_buffer: np.ndarray,
) -> int:
    """Like `find_active_edges`, but as if `excluded_followee` had not adopted the item."""
    count = 0
    for index in range(find_active_edges(followees, log, user, item, time, edge_buffer)):
        if followees.user[edge_buffer[0, index]] != excluded_followee:
            edge_buffer[0, count] = edge_buffer[0, index]
            edge_buffer[1, count] = edge_buffer[1, index]
            count += 1
    return count


@inner_kernel
def select_most_recent(edge_buffer: np.ndarray, count: int, max_count: int) -> int:
    """Move the `max_count` most recent of `count` results of `find_active_edges` to the front, most recent first.

    Returns:
        The number of entries selected.
    """
    edges = edge_buffer[0]
    times = edge_buffer[1]
    for index in range(1, count):
        edge = edges[index]
        time = times[index]
        slot = min(index, max_count - 1)
        if index >= max_count and time <= times[slot]:
            continue
        while slot > 0 and times[slot - 1] < time:
            edges[slot] = edges[slot - 1]
            times[slot] = times[slot - 1]
            slot -= 1
        edges[slot] = edge
        times[slot] = time
    return min(count, max_count)
