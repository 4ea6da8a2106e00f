"""The follower graph, indexed in both directions in compressed sparse row (CSR) form, and its construction.

An edge says that a follower follows a followee. It may have a start time, an end time, a weight and a relation (a
category), and is valid from its start until just before its end. Users are vocabulary indices, and times are int64
ticks, with `MIN_TIME` for an undated start and `MAX_TIME` for no end.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from influence.data.constants import MAX_TIME
from influence.data.constants import MIN_TIME as MIN_TIME
from influence.data.log import argsort_keys, argsort_times, compute_row_offsets
from influence.data.row_storage import RowLayout
from influence.runtime import track_progress

MIN_PARTITION_EDGES = 1 << 22  # large graphs are sorted in partitions of at least about this many edges
MAX_PARTITIONS = 32  # each partition costs one pass over all edges
# An edge is valid in [opens, closes). The last two fields hold the same times again, ascending within each row.
VALIDITY_INTERVAL_DTYPE = np.dtype([(name, np.int64) for name in ("opens", "closes", "sorted_opens", "sorted_closes")])
COLUMN_NAMES = ("user", "time", "weight", "relation", "time_order", "sorted_time", "validity_interval")


class EdgeList(NamedTuple):
    """Edges in any order. The fields are the arguments of `build_graph`."""

    follower: np.ndarray
    followee: np.ndarray
    time: np.ndarray | None
    weight: np.ndarray | None
    relation: np.ndarray | None
    relations: tuple[str, ...]
    end: np.ndarray | None


class AdjacencyIndex(NamedTuple):
    """One direction of a graph, with a row per user. Kernels take the whole tuple; an absent column is an empty array.

    If edges end, a pair of users has one edge for each period of following, oldest first. At most one of them is valid
    at a time: an edge that starts during an earlier one opens only when that one closes.
    """

    start: np.ndarray  # int64 [users + 1], CSR offsets
    user: np.ndarray  # int32 [edges], the neighbor, in the order of the ids within a row
    time: np.ndarray  # int64 [edges], the start time, or MIN_TIME
    weight: np.ndarray  # float32 [edges]
    relation: np.ndarray  # int16 [edges], an index into Graph.relations, or -1
    time_order: np.ndarray  # int32 [edges], offsets within the row, sorted by (time, user)
    sorted_time: np.ndarray  # int64 [edges], `time` in that order
    validity_interval: np.ndarray = np.empty(0, VALIDITY_INTERVAL_DTYPE)  # [edges] if any ends or ages are hidden
    stop_shift: int = 1  # row k is `start[k]:start[k + stop_shift]`: see `row_storage.py`
    # The `Vocabulary` attributes that give the order of the ids, if edges were appended after new ids.
    sorted_user_count: int = 0
    added_sort_keys: np.ndarray = np.empty(0, np.int64)

    @property
    def layout(self) -> RowLayout:
        return RowLayout(self.start, self.stop_shift)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns that are present."""
        return [name for name in COLUMN_NAMES if len(getattr(self, name))]

    def rows(self) -> np.ndarray:
        """Return int32 [edges]: the row (the source user) of each edge."""
        return np.repeat(np.arange(len(self.start) - 1, dtype=np.int32), np.diff(self.start))

    def is_valid_at(self, edges: np.ndarray | slice, times: np.ndarray | int) -> np.ndarray:
        """Return whether each of `edges` had started and not ended at its time."""
        if len(self.validity_interval):
            times = np.minimum(times, MAX_TIME - 1)
            return (self.validity_interval["opens"][edges] <= times) & (times < self.validity_interval["closes"][edges])
        return self.time[edges] <= times if len(self.time) else np.ones(len(self.user[edges]), bool)


@dataclass(frozen=True)
class Graph:
    """Influence flows from followee to follower. In an undirected graph both directions are one object.

    `user_count`, `mutual`, `get_connected_mask`, `find_most_common_end` and `snapshot_at` need the compact layout.
    """

    followees: AdjacencyIndex
    followers: AdjacencyIndex
    relations: tuple[str, ...] = ()

    @property
    def user_count(self) -> int:
        return len(self.followees.start) - 1

    @property
    def undirected(self) -> bool:
        return self.followees is self.followers

    @cached_property
    def mutual(self) -> AdjacencyIndex:
        """The symmetrized graph, with every edge in both directions, for walks, embeddings and vertex features."""
        adjacency = self.followees
        if self.undirected:
            return adjacency
        rows = adjacency.rows()
        directions = [(rows, adjacency.user), (adjacency.user, rows)]
        columns = (adjacency.time, adjacency.weight, adjacency.relation)
        if len(adjacency.validity_interval) and not len(
            adjacency.time
        ):  # any start times are in the validity intervals alone
            opens = adjacency.validity_interval["opens"]
            closes = adjacency.validity_interval["closes"]
            return _hide_edge_ages(
                _build_interval_adjacency(self.user_count, directions, opens, *columns[1:], closes, merge=False)
            )
        if len(adjacency.validity_interval):
            return _build_interval_adjacency(
                self.user_count, directions, *columns, adjacency.validity_interval["closes"], merge=False
            )
        return _build_adjacency(self.user_count, directions, *columns)

    def map_directions(self, convert: Callable[[AdjacencyIndex], AdjacencyIndex]) -> "Graph":
        """Return the graph with `convert` applied to each direction."""
        followees = convert(self.followees)
        return Graph(followees, followees if self.undirected else convert(self.followers), self.relations)

    def is_connected(self, users: np.ndarray) -> np.ndarray:
        """Return whether each of `users` has an edge in either direction. The index -1 has none."""
        return self.followees.layout.get_sizes(users) + self.followers.layout.get_sizes(users) > 0

    def get_connected_mask(self) -> np.ndarray:
        """Return bool [users]: whether each user has an edge in either direction."""
        return (np.diff(self.followees.start) > 0) | (np.diff(self.followers.start) > 0)

    def drop_columns(self, *columns: str) -> "Graph":
        """Return the graph as if its table had lacked `columns`, which are among "time", "weight" and "relation"."""
        adjacency = self.followees
        if (
            "time" in columns and len(adjacency.time) and len(adjacency.validity_interval)
        ):  # the intervals hold the times too
            weight = adjacency.weight if len(adjacency.weight) else None
            relation = adjacency.relation if len(adjacency.relation) else None
            ends = adjacency.validity_interval["closes"]
            undated = build_graph(
                self.user_count,
                adjacency.rows(),
                adjacency.user,
                None,
                weight,
                relation,
                self.relations,
                self.undirected,
                ends,
            )
            return undated.drop_columns(*columns)
        names = [*columns, "time_order", "sorted_time"] if "time" in columns else columns
        followees, followers = (
            adjacency._replace(**{name: getattr(adjacency, name)[:0] for name in names})
            for adjacency in (self.followees, self.followers)
        )
        relations = () if "relation" in columns else self.relations
        return Graph(followees, followees if self.undirected else followers, relations)

    def hide_edge_ages(self) -> "Graph":
        """Return a graph whose edges look undated to the features, but still exist only from their start time."""
        return self.map_directions(_hide_edge_ages)

    def find_most_common_end(self, until: int) -> tuple[int, int]:
        """Return the most common edge end time up to `until` and its edge count, or `(MAX_TIME, 0)`."""
        closes = self.followees.validity_interval["closes"]
        ends, counts = np.unique(closes[closes <= until], return_counts=True)
        return (int(ends[counts.argmax()]), int(counts.max())) if len(ends) else (MAX_TIME, 0)

    def snapshot_at(self, time: int) -> "Graph":
        """Return the graph of the edges that were valid at `time`, with the same users."""
        if not len(self.followees.validity_interval) and self.followees.time.max(initial=MIN_TIME) <= time:
            return self
        return self.map_directions(partial(_filter_valid_edges, time=time))


def _hide_edge_ages(edges: AdjacencyIndex) -> AdjacencyIndex:
    """Move the start times from `time`, which features read, to the validity intervals."""
    intervals = edges.validity_interval
    if not len(intervals):
        intervals = np.empty(len(edges.user), VALIDITY_INTERVAL_DTYPE)
        intervals["opens"] = edges.time
        intervals["sorted_opens"] = edges.sorted_time
        intervals["closes"] = MAX_TIME
        intervals["sorted_closes"] = MAX_TIME
    return edges._replace(
        time=edges.time[:0],
        time_order=edges.time_order[:0],
        sorted_time=edges.sorted_time[:0],
        validity_interval=intervals,
    )


def estimate_graph_bytes(edge_count: int, undirected: bool, columns: Collection[str]) -> int:
    """Estimate the peak memory of reading and indexing edges. An undirected edge is assumed to be listed once."""
    input_bytes = 8 + 8 * ("time" in columns) + 4 * ("weight" in columns) + 4 * ("relation" in columns)
    index_bytes = 4 + 20 * ("time" in columns) + 4 * ("weight" in columns) + 2 * ("relation" in columns)
    interval_bytes = (300 if undirected else 180) * ("end" in columns)
    return edge_count * (input_bytes + 2 * index_bytes + interval_bytes + (6 if undirected else 3))


def build_graph(
    user_count: int,
    follower: np.ndarray,
    followee: np.ndarray,
    time: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    relation: np.ndarray | None = None,
    relations: tuple[str, ...] = (),
    undirected: bool = False,
    end: np.ndarray | None = None,
) -> Graph:
    """Index edges given in any order.

    Self-loops are dropped. Among duplicates the earliest row is kept, then the one with the highest weight. With `end`,
    rows are duplicates only if they also share `time`, and they get their earliest end, so repeating a row with an
    `end` ends its edge.

    Args:
        user_count: The size of the user vocabulary.
        follower: Each edge's follower.
        followee: Each edge's followee.
        time: Each edge's start time, or `MIN_TIME`.
        weight: Each edge's weight.
        relation: Each edge's index into `relations`, or -1.
        relations: The names of the relations.
        undirected: Whether each edge holds in both directions.
        end: Each edge's exclusive end time, or `MAX_TIME`.
    """
    columns = [
        np.empty(0, dtype) if column is None else column.astype(dtype, copy=False)
        for column, dtype in ((time, np.int64), (weight, np.float32), (relation, np.int16))
    ]
    build_index: Callable[..., AdjacencyIndex] = (
        _build_adjacency if end is None else partial(_build_interval_adjacency, end=end, merge=True)
    )
    forward = (follower, followee)
    backward = (followee, follower)
    if undirected:
        adjacency = build_index(user_count, [forward, backward], *columns)
        return Graph(adjacency, adjacency, relations)
    return Graph(build_index(user_count, [forward], *columns), build_index(user_count, [backward], *columns), relations)


def _build_adjacency(
    user_count: int,
    directions: list[tuple[np.ndarray, np.ndarray]],
    time: np.ndarray,
    weight: np.ndarray,
    relation: np.ndarray,
) -> AdjacencyIndex:
    """Index the (row, neighbor) arrays in `directions`, one partition of rows at a time to limit peak memory."""
    capacity = sum(len(row) for row, _ in directions)
    columns = (time, weight, relation)
    # Capacity that duplicate edges leave unused is never written, so it takes no physical memory.
    outputs = [
        np.empty(capacity, np.int32),
        *(np.empty(capacity if len(column) else 0, column.dtype) for column in columns),
    ]
    outputs += [np.empty(capacity if len(time) else 0, dtype) for dtype in (np.int32, np.int64)]
    degree = np.zeros(user_count + 1, np.int64)
    edge_count = 0
    for selections in _partition_rows(user_count, [row for row, _ in directions]):
        pair = np.concatenate(
            [
                _pack_pairs(row[selection], other[selection])
                for (row, other), selection in zip(directions, selections, strict=True)
            ]
        )
        values = [
            np.concatenate([column[selection] for selection in selections]) if len(column) else column
            for column in columns
        ]
        row, *fields = _sort_partition(pair, *values)
        for output, part in zip(outputs, fields, strict=True):
            output[edge_count : edge_count + len(part)] = part
        degree[1:] += np.bincount(row, minlength=user_count)
        edge_count += len(row)
    used_outputs: list[Any] = [output[:edge_count] for output in outputs]
    return AdjacencyIndex(np.cumsum(degree), *used_outputs)


def _partition_rows(user_count: int, rows: list[np.ndarray]) -> Iterator[Sequence[np.ndarray | slice]]:
    """Split users into consecutive ranges with similar edge counts, and yield each range's entries of each array."""
    partition_count = min(MAX_PARTITIONS, sum(map(len, rows)) // MIN_PARTITION_EDGES)
    if partition_count <= 1:
        yield [slice(None)] * len(rows)
        return
    sample = np.sort(np.concatenate([row[:: len(row) // 100_000 + 1] for row in rows]))
    user_partition = np.searchsorted(
        sample[np.arange(1, partition_count) * len(sample) // partition_count], np.arange(user_count)
    ).astype(np.uint8)
    labels = [user_partition[row] for row in rows]
    for partition in track_progress(range(partition_count), "indexing edges"):
        yield [np.flatnonzero(label == partition) for label in labels]


def _pack_pairs(row: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Pack each pair into the sortable int64 `row << 32 | other`, with -1 for a self-loop."""
    pair = row.astype(np.int64)
    pair <<= 32
    pair |= other
    pair[row == other] = -1
    return pair


def _sort_partition(pair: np.ndarray, time: np.ndarray, weight: np.ndarray, relation: np.ndarray) -> list[np.ndarray]:
    """Sort and deduplicate packed pairs. Return rows, then `AdjacencyIndex` fields `user` to `sorted_time`."""
    if len(time) or len(weight) or len(relation):
        order = np.argsort(pair)
        pair = pair[order]
        is_first = np.diff(pair, prepend=-1) > 0
        # Order the duplicates of each pair by earliest time, then highest weight, then lowest relation.
        repeated = np.flatnonzero(~is_first | ~np.append(is_first[1:], True))
        duplicates = order[repeated]
        keys = [sign * column[duplicates] for sign, column in ((1, relation), (-1, weight), (1, time)) if len(column)]
        order[repeated] = duplicates[np.lexsort([*keys, pair[repeated]])]
        order = order[is_first]
        time, weight, relation = (column[order] if len(column) else column for column in (time, weight, relation))
    else:
        pair.sort()
        is_first = np.diff(pair, prepend=-1) > 0
    pair = pair[is_first]
    row = pair >> 32
    other = pair.astype(np.int32)
    if not len(time):
        return [row, other, time, weight, relation, time, time]
    by_time = argsort_within_rows(row, time)
    return [row, other, time, weight, relation, by_time - compute_row_offsets(row, 0)[row], time[by_time]]


def argsort_within_rows(row: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return a stable argsort by (row, time)."""
    order = argsort_times(time)
    return order[argsort_keys(row[order])]


def _build_interval_adjacency(
    user_count: int,
    directions: list[tuple[np.ndarray, np.ndarray]],
    time: np.ndarray,
    weight: np.ndarray,
    relation: np.ndarray,
    end: np.ndarray,
    merge: bool,
) -> AdjacencyIndex:
    """Like `_build_adjacency`, for edges with end times. `merge` combines edges with the same pair and start time."""
    pair = np.concatenate([_pack_pairs(row, other) for row, other in directions])
    time, weight, relation, end = (np.tile(column, len(directions)) for column in (time, weight, relation, end))
    order = np.lexsort([key for key in (relation, -weight, time, pair) if len(key)])
    order = order[pair[order] >= 0]
    pair = pair[order]
    end = end[order]
    start_time = time[order] if len(time) else np.full(len(order), MIN_TIME)
    if merge:
        group_starts = np.flatnonzero((np.diff(pair, prepend=-1) > 0) | (start_time != np.roll(start_time, 1)))
        order = order[group_starts]
        pair = pair[group_starts]
        start_time = start_time[group_starts]
        end = np.minimum.reduceat(end, group_starts)
    time, weight, relation = (column[order] if len(column) else column for column in (time, weight, relation))

    # The latest end among each pair's edges so far: a running maximum of ranks, offset to restart at each pair.
    is_new_pair = np.diff(pair, prepend=-1) > 0
    (distinct_ends, rank) = np.unique(end, return_inverse=True)
    pair_offset = np.cumsum(is_new_pair) * len(distinct_ends)
    covered_until = np.where(
        is_new_pair, MIN_TIME, np.roll(distinct_ends[np.maximum.accumulate(rank + pair_offset) - pair_offset], 1)
    )
    row = pair >> 32
    intervals = np.empty(len(pair), VALIDITY_INTERVAL_DTYPE)
    opens = np.minimum(np.maximum(start_time, covered_until), end)
    for name, times in (("opens", opens), ("closes", end)):
        intervals[name] = times
        intervals[f"sorted_{name}"] = times[argsort_within_rows(row, times)]
    start = compute_row_offsets(row, user_count)
    by_time = argsort_within_rows(row, time)
    offsets = (by_time - start[row[by_time]]).astype(np.int32)
    return AdjacencyIndex(start, pair.astype(np.int32), time, weight, relation, offsets, time[by_time], intervals)


def _filter_valid_edges(adjacency: AdjacencyIndex, time: int) -> AdjacencyIndex:
    """Keep the edges that are valid at `time`. Both sort orders within a row are preserved, so no sort is needed."""
    keep = adjacency.is_valid_at(slice(None), time)
    kept_before = np.zeros(len(keep) + 1, np.int32 if len(keep) < 2**31 else np.int64)
    np.cumsum(keep, out=kept_before[1:])
    start = kept_before[adjacency.start].astype(np.int64)
    user, start_time, weight, relation = (
        column[keep] if len(column) else column
        for column in (adjacency.user, adjacency.time, adjacency.weight, adjacency.relation)
    )
    if not len(adjacency.time):
        return AdjacencyIndex(start, user, start_time, weight, relation, adjacency.time_order, adjacency.sorted_time)
    oldest_first = (
        np.repeat(adjacency.start[:-1].astype(kept_before.dtype), np.diff(adjacency.start)) + adjacency.time_order
    )
    keep_by_time = keep[oldest_first]
    by_time = kept_before[oldest_first[keep_by_time]]
    by_time -= np.repeat(kept_before[adjacency.start[:-1]], np.diff(start))
    return AdjacencyIndex(
        start,
        user,
        start_time,
        weight,
        relation,
        by_time.astype(np.int32, copy=False),
        adjacency.sorted_time[keep_by_time],
    )
