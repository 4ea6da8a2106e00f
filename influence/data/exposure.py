"""Exposure lookups: the active followees of a query, and the users who are exposed to an item.

A query is a (user, item, time) triple. An active followee is someone whom the user follows and who had adopted (first
acted on) the item by that time. A user with at least one active followee is exposed to the item.
"""

import numpy as np

from influence.data.graph import AdjacencyIndex
from influence.data.log import MAX_TIME, EventLog
from influence.data.point_in_time import (
    count_started_edges,
    find_active_edges,
    find_adoption_time,
    find_item_range,
    get_nth_edge,
    is_edge_valid,
    select_most_recent,
)
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.kernels import bare_kernel
from influence.runtime import get_scratch_array, run_in_parallel


def get_edge_buffer(tables: Tables) -> np.ndarray:
    """Return this thread's int64 [2, users + 1] output buffer for `find_active_edges`."""
    return get_scratch_array("edges", (2, len(tables.users) + 1), np.int64)


def get_exposure_test_buffer(tables: Tables) -> np.ndarray:
    """Return a buffer for `was_exposed`. If no edge ends, the first edge found decides, so one column suffices."""
    return get_edge_buffer(tables) if len(tables.graph.followees.validity_interval) else np.empty((2, 1), np.int64)


def count_active_followees(tables: Tables, queries: Queries, max_count: int | None = None) -> np.ndarray:
    """Return int32 [queries]: how many followees had adopted the item. Capping counts at `max_count` is faster."""
    query_count = len(queries.user)
    active_counts = np.zeros(query_count, np.int32)

    def fill_chunk(start: int, stop: int) -> None:
        edge_buffer = get_edge_buffer(tables) if max_count is None else np.empty((2, max_count), np.int64)
        _fill_active_counts(start, stop, queries, tables.graph.followees, tables.log, edge_buffer, active_counts)

    run_in_parallel(fill_chunk, query_count, min_chunk_size=2048)
    return active_counts


def find_adoption_times(tables: Tables, queries: Queries) -> np.ndarray:
    """Return int64 [queries]: when each user first adopted the item, also if after the query's time, or MAX_TIME."""
    times = np.full(len(queries.user), MAX_TIME)
    run_in_parallel(_fill_adoption_times, len(times), queries, tables.log, times, min_chunk_size=16384)
    return times


def list_active_followees(
    tables: Tables, queries: Queries, max_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List each query's `max_count` most recent active followees, most recent first.

    Returns:
        Three arrays of equal length: the query's row, the followee, and the followee's adoption time.
    """
    counts = count_active_followees(tables, queries, max_count)
    rows = np.repeat(np.arange(len(counts)), counts)
    followee = np.empty(len(rows), np.int32)
    time = np.empty(len(rows), np.int64)
    _fill_active_followees(
        queries, tables.graph.followees, tables.log, get_edge_buffer(tables), max_count, followee, time
    )
    return rows, followee, time


def find_exposed_users(tables: Tables, item: int, time: int) -> np.ndarray:
    """Return the sorted indices of the users who, at `time`, are exposed to `item` and have not adopted it."""
    seen = get_scratch_array("seen", len(tables.users), np.bool_)
    exposed_users = get_scratch_array("listed users", len(tables.users), np.int32)
    count = _fill_exposed_users(tables.graph.followers, tables.log, item, time, seen, exposed_users)
    return np.sort(exposed_users[:count])


@bare_kernel
def _fill_active_counts(
    start: int,
    stop: int,
    queries: Queries,
    followees: AdjacencyIndex,
    log: EventLog,
    edge_buffer: np.ndarray,
    active_counts: np.ndarray,
) -> None:
    for row in range(start, stop):
        user = queries.user[row]
        item = queries.item[row]
        if user >= 0 and item >= 0:
            active_counts[row] = find_active_edges(followees, log, user, item, queries.time[row], edge_buffer)


@bare_kernel
def _fill_adoption_times(start: int, stop: int, queries: Queries, log: EventLog, times: np.ndarray) -> None:
    for row in range(start, stop):
        if queries.user[row] >= 0:
            times[row] = find_adoption_time(log, queries.user[row], queries.item[row])


@bare_kernel
def _fill_active_followees(
    queries: Queries,
    followees: AdjacencyIndex,
    log: EventLog,
    edge_buffer: np.ndarray,
    max_count: int,
    followee: np.ndarray,
    time: np.ndarray,
) -> None:
    output_row = 0
    for row in range(len(queries.user)):
        count = find_active_edges(followees, log, queries.user[row], queries.item[row], queries.time[row], edge_buffer)
        for rank in range(select_most_recent(edge_buffer, count, max_count)):
            followee[output_row] = followees.user[edge_buffer[0, rank]]
            time[output_row] = edge_buffer[1, rank]
            output_row += 1


@bare_kernel
def _fill_exposed_users(
    followers: AdjacencyIndex, log: EventLog, item: int, time: int, seen: np.ndarray, exposed_users: np.ndarray
) -> int:
    """Write the adopters' followers who have not adopted to `exposed_users`, and return their count.

    `seen` is a bool [users] workspace, which is all False on entry and on return.
    """
    (start, stop) = find_item_range(log, item, time)
    count = 0
    for index in range(start, stop):
        seen[log.item_user[index]] = True
    for index in range(start, stop):
        for rank in range(count_started_edges(followers, log.item_user[index], time)):
            edge = get_nth_edge(followers, log.item_user[index], rank)
            user = followers.user[edge]
            if not seen[user] and is_edge_valid(followers, edge, time):
                seen[user] = True
                exposed_users[count] = user
                count += 1
    for index in range(start, stop):
        seen[log.item_user[index]] = False
    for index in range(count):
        seen[exposed_users[index]] = False
    return count
