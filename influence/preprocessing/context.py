"""Context features: what is known about each node of an ego network at the query's forecast time.

A query asks whether a user (the ego) adopts an item within the horizon, a fixed period after the forecast time. Its ego
network is a sample of the users near the ego, one per slot, with the ego last. A node is active if it has adopted the
item, and an exposure is an active followee of the ego. The `forecast` protocol adds these features to DeepInf's inputs.
"""

import math
from typing import Any

import numpy as np

from influence.data.log import MAX_TIME
from influence.data.point_in_time import find_adoption_time, find_edge, find_item_range, find_user_range, get_degree_at
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.features.base import (
    MAX_AGE,
    MIN_AGE,
    FeatureContext,
    FeatureSettings,
    compute_age,
    compute_edge_age,
    count_in_window,
)
from influence.features.exposures import MAX_RELATIONS, compute_relation_ranks
from influence.kernels import bare_kernel, inner_kernel
from influence.preprocessing.ego import EgoNetworks
from influence.runtime import run_in_parallel

QUANTIZATION_STEP = 1 / 32  # feature value = stored int8 * QUANTIZATION_STEP
MAX_EGO_ITEMS = 32  # how many of the ego's latest items are looked up in a followee's history
MAX_WINDOW = 2.0**61  # keeps `time - window` within int64
COLUMNS = {
    "adopted": "recency of the user's adoption of the item",
    "adoptions": "the user's adoption count",
    "recent": "the user's adoption count in the last four horizons",
    "acted": "recency of the user's latest adoption of any item",
    "followers": "the user's follower count",
    "followed": "1 if the ego follows the user",
    "follows": "1 if the user follows the ego",
    "weight": "weight of the edge from the ego to the user",
    "tied": "recency of that edge's start",
    **{f"relation_{k}": f"1 if that edge's relation has rank {k + 1} by edge count" for k in range(MAX_RELATIONS)},
    "shared": f"for an active followee, how many of the ego's latest {MAX_EGO_ITEMS} items it has also adopted",
    "led": "how many of those items the followee adopted before the ego",
    "item_adopters": "the item's adopter count, equal for all nodes",
    "item_recent": "the item's adopter count in the last horizon, equal for all nodes",
    "ego_adoptions": "the ego's adoption count, equal for all nodes",
    "ego_exposures": "number of the ego's active followees in the network, equal for all nodes",
}
CONTEXT_DTYPE = np.dtype([(name, np.int8) for name in COLUMNS])


def compute_ego_context(tables: Tables, queries: Queries, egos: EgoNetworks, settings: FeatureSettings) -> np.ndarray:
    """Compute the `COLUMNS` for every node. Counts, recencies and weights are on a logarithmic scale.

    The adoption of the item by `queries.masked_followee` is omitted from that user's history and the item's counts.

    Args:
        tables: The follower graph and the action log.
        queries: One query per network.
        egos: The networks. Their nodes must be user indices of `tables`.
        settings: Provides the horizon and the relation names.

    Returns:
        int8 [networks, slots, len(COLUMNS)], in units of `QUANTIZATION_STEP`. Padding has only the per-network columns.
    """
    graph = tables.graph
    records = np.zeros(egos.nodes.shape, CONTEXT_DTYPE)
    context = FeatureContext(
        queries, tables.log, graph.followees, graph.followers, not graph.undirected, settings.horizon
    )
    relation_ranks = compute_relation_ranks(tables, settings)
    run_in_parallel(_fill_records, len(records), context, relation_ranks, egos, records, min_chunk_size=128)
    return records.view(np.int8).reshape(*records.shape, len(COLUMNS))


@inner_kernel
def _quantize_value(value: float) -> int:
    """Convert to units of `QUANTIZATION_STEP`, clipped to the int8 range."""
    return int(min(max(value / QUANTIZATION_STEP + 0.5, -127), 127))


@inner_kernel
def _encode_count(count: float) -> int:
    """Quantize log(1 + count) / 3, which reaches the int8 limit at a count of about 160,000."""
    return _quantize_value(math.log(np.float32(1 + count)) / 3) if count else 0


@inner_kernel
def _encode_recency(age: float) -> int:
    """Quantize the recency of an age in horizons: 0 at `MAX_AGE` or more, and nearly 3 at age 0."""
    return _quantize_value(math.log(np.float32(MAX_AGE / (min(age, MAX_AGE) + MIN_AGE))) / 4)


@bare_kernel
def _fill_records(
    start: int, stop: int, context: FeatureContext, relation_ranks: np.ndarray, egos: EgoNetworks, records: np.ndarray
) -> None:
    """Fill the zero-initialized `records[start:stop]`."""
    queries, log, _, followers, _, horizon = context
    ego_slot = records.shape[1] - 1
    for query in range(start, stop):
        ego = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        omitted_user = queries.masked_followee[query]
        omitted_time = find_adoption_time(log, omitted_user, item) if omitted_user >= 0 else MAX_TIME
        exposure_count = 0
        for slot in range(ego_slot + 1):
            user = egos.nodes[query, slot]
            record = records[query, slot]
            if user < 0:
                continue
            record.followers = _encode_count(get_degree_at(followers, user, time))
            _fill_history_columns(context, user, time, omitted_time if user == omitted_user else MAX_TIME, record)
            if egos.active[query, slot]:
                record.adopted = _encode_recency(compute_age(find_adoption_time(log, user, item), time, horizon))
            is_ego_neighbor = egos.adjacency[query, ego_slot, slot >> 6] >> np.uint64(slot & 63) & np.uint64(1)
            if is_ego_neighbor:
                _fill_edge_columns(context, relation_ranks, ego, user, time, record)
            if record.followed and egos.active[query, slot]:
                _fill_overlap_columns(context, ego, user, time, record)
                exposure_count += 1

        item_start, item_stop = find_item_range(log, item, time)
        adopter_count = item_stop - item_start
        if omitted_time <= time:
            adopter_count -= 1
        recent_count = _count_recent_adoptions(log.item_time, item_start, item_stop, time, 1.0 * horizon, omitted_time)
        item_adopters = _encode_count(adopter_count)
        item_recent = _encode_count(recent_count)
        ego_adoptions = records[query, ego_slot].adoptions
        ego_exposures = 2 * _encode_count(exposure_count)
        for record in records[query]:
            record.item_adopters = item_adopters
            record.item_recent = item_recent
            record.ego_adoptions = ego_adoptions
            record.ego_exposures = ego_exposures


@inner_kernel
def _count_recent_adoptions(
    times: np.ndarray, start: int, stop: int, time: int, window: float, omitted_time: int
) -> int:
    """Count `times[start:stop]` in (time - window, time], without one at `omitted_time` (`MAX_TIME` omits none)."""
    count = count_in_window(times, start, stop, time, window)
    is_omitted_in_window = time - int(min(window, MAX_WINDOW)) < omitted_time <= time
    return count - 1 if is_omitted_in_window else count


@inner_kernel
def _fill_history_columns(context: FeatureContext, user: int, time: int, omitted_time: int, record: Any) -> None:
    """Set `adoptions`, `recent` and `acted` from a user's adoptions, without one at `omitted_time`."""
    log = context.log
    start, stop = find_user_range(log, user, time)
    adoption_count = stop - start
    if omitted_time <= time:
        adoption_count -= 1
    if adoption_count > 0:
        latest = stop - 2 if log.user_time[stop - 1] == omitted_time else stop - 1
        recent_count = _count_recent_adoptions(log.user_time, start, stop, time, 4.0 * context.horizon, omitted_time)
        record.adoptions = _encode_count(adoption_count)
        record.recent = _encode_count(recent_count)
        record.acted = _encode_recency(compute_age(log.user_time[latest], time, context.horizon))


@inner_kernel
def _fill_edge_columns(
    context: FeatureContext, relation_ranks: np.ndarray, ego: int, user: int, time: int, record: Any
) -> None:
    """Set `follows`, and the columns that describe the edge from the ego to the user if it exists at `time`."""
    followees = context.followees
    one = _quantize_value(1.0)
    record.follows = one if find_edge(context.followers, ego, user, time) >= 0 else 0
    edge = find_edge(followees, ego, user, time)
    if edge < 0:
        return
    record.followed = one
    record.tied = _encode_recency(compute_edge_age(followees, edge, time, context.horizon))
    record.weight = _quantize_value(math.log(followees.weight[edge]) / 3) if len(followees.weight) else 0
    rank = relation_ranks[followees.relation[edge]] if len(followees.relation) else -1
    record.relation_0 = one if rank == 0 else 0
    record.relation_1 = one if rank == 1 else 0
    record.relation_2 = one if rank == 2 else 0
    record.relation_3 = one if rank == 3 else 0


@inner_kernel
def _fill_overlap_columns(context: FeatureContext, ego: int, user: int, time: int, record: Any) -> None:
    """Set `shared` and `led` by looking up the ego's latest items in the user's history."""
    log = context.log
    shared_count = 0
    led_count = 0
    start, stop = find_user_range(log, ego, time)
    for ego_adoption in range(max(start, stop - MAX_EGO_ITEMS), stop):
        user_adoption_time = find_adoption_time(log, user, log.user_item[ego_adoption])
        if user_adoption_time <= time:
            shared_count += 1
        if user_adoption_time < log.user_time[ego_adoption]:
            led_count += 1
    record.shared = 3 * _encode_count(shared_count)
    record.led = 3 * _encode_count(led_count)
