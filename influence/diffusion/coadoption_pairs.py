"""Find co-adoption pairs: two adoptions of the same item, one by a user and one by a followee of that user.

An adoption is a user's first action on an item. The input is the action log and the follower graph up to an end time.
The output is the input of the shuffle test and of the persuasion model. Times are in ticks, the log's integer unit.
"""

from typing import NamedTuple

import numpy as np

from influence.data.graph import AdjacencyIndex, Graph
from influence.data.log import MAX_TIME, compute_row_offsets
from influence.data.point_in_time import count_started_edges, get_edge_start_time
from influence.data.tables import Tables
from influence.kernels import kernel
from influence.runtime import require_memory, run_in_parallel

PEAK_BYTES_PER_PAIR = 80  # an estimate that includes the temporary arrays of the analyses that read the pairs


class CoadoptionPairs(NamedTuple):
    """The adoptions up to `end_time`, and the co-adoption pairs among them.

    Either adoption of a pair may be the earlier one. Two users whose edge has several validity intervals have one pair
    for each interval.
    """

    graph: Graph
    end_time: int
    user: np.ndarray  # [adoptions], sorted by item and then by time
    item: np.ndarray  # [adoptions]
    time: np.ndarray  # [adoptions]
    follower_row: np.ndarray  # [pairs], ascending: the index of the follower's adoption
    followee_row: np.ndarray  # [pairs]: the index of the followee's adoption
    valid_from: np.ndarray  # [pairs]: the edge is valid in [valid_from, valid_until)
    valid_until: np.ndarray  # [pairs]: MAX_TIME if the edge is still valid at `end_time`

    @classmethod
    def from_tables(cls, tables: Tables, end_time: int) -> "CoadoptionPairs":
        """Find the pairs among the adoptions and edges of `tables` up to and including `end_time`.

        Raises:
            ResourceError: If the pairs do not fit in memory.
        """
        log = tables.log
        item_count = len(tables.items)
        is_observed = log.item_time <= end_time
        item = np.repeat(np.arange(item_count, dtype=np.int32), np.diff(log.item_offsets))[is_observed]
        user = log.item_user[is_observed]
        time = log.item_time[is_observed]
        kernel_inputs = (tables.graph.followees, end_time, compute_row_offsets(item, item_count), user)

        # The first pass counts each adoption's pairs. The leading zero turns the cumulative sum into offsets.
        pair_counts = np.zeros(len(user) + 1, np.int64)
        no_output = np.empty((3, 0), np.int64)
        run_in_parallel(_find_pairs, item_count, *kernel_inputs, pair_counts[1:], no_output, min_chunk_size=1)
        pair_count = pair_counts.sum()
        require_memory(
            PEAK_BYTES_PER_PAIR * pair_count, "Comparing the adoptions of connected users", "give a shorter log"
        )

        # The second pass writes them.
        pair_columns = np.empty((3, pair_count), np.int64)
        run_in_parallel(_find_pairs, item_count, *kernel_inputs, pair_counts.cumsum(), pair_columns, min_chunk_size=1)
        follower_row = np.repeat(np.arange(len(user)), pair_counts[1:])
        followee_row, valid_from, valid_until = pair_columns
        return cls(tables.graph, end_time, user, item, time, follower_row, followee_row, valid_from, valid_until)

    def compute_degrees(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's followee count and follower count at `end_time`, including edges that have ended."""
        followee_counts = _count_edges_per_user(self.graph.followees, self.end_time)
        follower_counts = _count_edges_per_user(self.graph.followers, self.end_time)
        return followee_counts, follower_counts


@kernel
def _count_edges_per_user(edges: AdjacencyIndex, end_time: int) -> np.ndarray:
    """Return the number of each user's edges that started at or before `end_time`."""
    return np.array([count_started_edges(edges, user, end_time) for user in range(len(edges.start) - 1)])


@kernel
def _find_pairs(
    start: int, stop: int, followees: AdjacencyIndex, end_time: int, item_offsets: np.ndarray, users: np.ndarray,
    cursors: np.ndarray, pair_columns: np.ndarray,
) -> None:  # fmt: skip
    """For the items in [start, stop), increment `cursors[row]` once for each pair whose follower's adoption is `row`.

    Unless `pair_columns` [3, pairs] is empty, also write (followee_row, valid_from, valid_until) at the cursor.
    """
    row_by_user = np.full(len(followees.start), -1, np.int32)  # -1 for a user who has not adopted the current item
    for item in range(start, stop):
        for row in range(item_offsets[item], item_offsets[item + 1]):
            row_by_user[users[row]] = row
        for row in range(item_offsets[item], item_offsets[item + 1]):
            for edge in range(followees.start[users[row]], followees.start[users[row] + 1]):
                followee_row = row_by_user[followees.user[edge]]
                if followee_row < 0:
                    continue
                valid_from = get_edge_start_time(followees, edge)
                valid_until = MAX_TIME
                if len(followees.validity_interval):
                    valid_from = followees.validity_interval[edge].opens
                    valid_until = followees.validity_interval[edge].closes
                if valid_from <= end_time and valid_from < valid_until:
                    if pair_columns.size:
                        pair = pair_columns[:, cursors[row]]
                        pair[0] = followee_row
                        pair[1] = valid_from
                        pair[2] = valid_until if valid_until <= end_time else MAX_TIME
                    cursors[row] += 1
        for row in range(item_offsets[item], item_offsets[item + 1]):
            row_by_user[users[row]] = -1
