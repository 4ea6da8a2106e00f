"""Batched whole-graph inference for the `ica` and `propagation` models.

A cascade is one item's adoptions up to one time, optionally with one adopter masked (treated as not having adopted).
Queries that share a cascade share one computation over all users. Each cascade of a batch is one column, or lane.
A followee is a user whom another user follows, and is active if they have adopted the item by the query's time.
"""

from collections.abc import Callable

import numpy as np

from influence.data.graph import AdjacencyIndex
from influence.data.point_in_time import find_item_range
from influence.kernels import kernel
from influence.models.inputs import GraphInputs
from influence.runtime import get_thread_count, run_in_parallel, track_progress

CASCADES_PER_BATCH = 32


class CascadeBatch:
    """Up to `CASCADES_PER_BATCH` cascades, each on the graph at its own time.

    Arrays are float32 [users + 1, CASCADES_PER_BATCH]. The last row has no edges and serves index -1, an unknown user.

    Attributes:
        active: 1 where the user has adopted the item, else 0.
        degree: The number of followees.
    """

    def __init__(self, inputs: GraphInputs, item: np.ndarray, time: np.ndarray, masked_user: np.ndarray) -> None:
        log = inputs.tables.log
        self.followees = inputs.tables.graph.followees
        self.time = np.resize(time, CASCADES_PER_BATCH)
        self.active = np.zeros((len(self.followees.start), CASCADES_PER_BATCH), np.float32)
        for lane in range(len(item)):
            start, stop = find_item_range(log, item[lane], time[lane])
            self.active[log.item_user[start:stop], lane] = 1
            self.active[masked_user[lane], lane] = 0
        if len(self.followees.time) or len(self.followees.validity_interval):
            self.degree = self.sum_over_followees(np.ones_like(self.active))
        else:
            static_degree = np.append(np.diff(self.followees.start), 0).astype(np.float32)
            self.degree = static_degree[:, None].repeat(CASCADES_PER_BATCH, 1)

    def sum_over_followees(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over each user's followees at each lane's time."""
        totals = np.zeros_like(values)
        _sum_followees(self.followees, self.time, values, totals)
        return totals


def map_cascade_batches(
    inputs: GraphInputs, compute_states: Callable[[CascadeBatch], list[np.ndarray]], width: int
) -> np.ndarray:
    """Apply `compute_states` to all distinct cascades of the queries, in parallel.

    Args:
        inputs: The tables and the queries.
        compute_states: Maps a batch to `width` arrays of the shape of its `active`.
        width: The number of those arrays.

    Returns:
        float32 [queries, width]: each array's entry for the query's user and cascade.
    """
    queries = inputs.queries
    keys = np.column_stack([queries.item, queries.time, queries.masked_followee])
    cascades, cascade_index = np.unique(keys, axis=0, return_inverse=True)
    order = np.argsort(cascade_index, kind="stable")
    first_cascades = np.arange(0, len(cascades) + CASCADES_PER_BATCH, CASCADES_PER_BATCH)
    query_offsets = np.searchsorted(cascade_index[order], first_cascades)
    batch_count = len(query_offsets) - 1
    result = np.zeros((len(cascade_index), width), np.float32)

    def process_batches(start: int, stop: int, first_batch: int) -> None:
        for index in range(first_batch + start, first_batch + stop):
            rows = order[query_offsets[index] : query_offsets[index + 1]]
            item, time, masked_user = cascades[first_cascades[index] : first_cascades[index + 1]].T
            states = compute_states(CascadeBatch(inputs, item, time, masked_user))
            lanes = cascade_index[rows] % CASCADES_PER_BATCH
            result[rows] = np.column_stack([state[queries.user[rows], lanes] for state in states])

    step = 16 * get_thread_count()  # batches per progress update
    for first_batch in track_progress(range(0, batch_count, step), "cascades"):
        run_in_parallel(process_batches, min(step, batch_count - first_batch), first_batch, min_chunk_size=1)
    return result


@kernel
def _sum_followees(followees: AdjacencyIndex, time: np.ndarray, values: np.ndarray, totals: np.ndarray) -> None:
    """Set totals[user, lane] to the sum of values[followee, lane] over the edges that exist at time[lane]."""
    min_time = time.min()
    sums = np.zeros(len(time), np.float32)
    for user in range(len(followees.start) - 1):
        for edge in range(followees.start[user], followees.start[user + 1]):
            followee = np.uint32(followees.user[edge])
            # Multiplying by a 0/1 mask keeps the lane loops free of branches, so that they vectorize.
            if len(followees.validity_interval):
                opens = followees.validity_interval[edge].opens
                closes = followees.validity_interval[edge].closes
                for lane in range(CASCADES_PER_BATCH):
                    sums[lane] += values[followee, lane] * np.float32((opens <= time[lane]) & (time[lane] < closes))
            elif not len(followees.time) or followees.time[edge] <= min_time:
                for lane in range(CASCADES_PER_BATCH):
                    sums[lane] += values[followee, lane]
            else:
                for lane in range(CASCADES_PER_BATCH):
                    sums[lane] += values[followee, lane] * np.float32(followees.time[edge] <= time[lane])
        for lane in range(CASCADES_PER_BATCH):
            totals[user, lane] = sums[lane]
            sums[lane] = 0
