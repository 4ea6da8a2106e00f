"""Builds the `TrainingSample` that a run stores, with which later tables are compared."""

import numpy as np

from influence.data.first_seen import compute_listing_times, get_first_times
from influence.data.graph import MIN_TIME
from influence.data.log import MAX_TIME
from influence.data.tables import Tables
from influence.validation.action_compatibility import OLDEST_EVENT_COUNT
from influence.validation.edge_compatibility import (
    MIN_CHECKED_DEGREE,
    get_edge_column_mask,
    get_endpoint_degrees,
    has_edges,
)
from influence.validation.timeline import find_log_span, split_by_action_type, validate_edge_end_times
from influence.validation.training_sample import TrainingSample, hash_action_type

SAMPLE_SIZE = 2000  # rows or keys sampled from each table


def build_training_sample(tables: Tables) -> TrainingSample:
    """Sample evenly spaced events, and edges that are active at the end of the log.

    Raises:
        ValidationError: If the edges' end times are placeholders.
    """
    log = tables.events
    user_keys = tables.users.keys
    item_keys = tables.items.keys
    _, end = find_log_span(tables, 0, warn=False)
    validate_edge_end_times(tables, end)
    graph = tables.graph.snapshot_at(end) if len(tables.graph.followees.validity_interval) else tables.graph
    adjacency = graph.followees
    edges = _sample_indices(len(adjacency.user))
    followers = np.searchsorted(adjacency.start, edges, "right") - 1
    endpoints = np.stack([followers, adjacency.user[edges]])  # [2, edges]
    rows = np.union1d(_sample_indices(len(log.time)), np.arange(min(OLDEST_EVENT_COUNT, len(log.time))))
    activity_type, activity_pairs, activity_time = _sample_activity(tables)
    return TrainingSample(
        connected_users=np.sort(user_keys[graph.get_connected_mask()])[:SAMPLE_SIZE],
        user=user_keys[log.user[rows]],
        item=item_keys[log.item[rows]],
        time=log.time[rows],
        edge_columns=get_edge_column_mask(tables.graph),
        edge_endpoints=user_keys[endpoints],
        edge_start_time=adjacency.time[edges] if len(adjacency.time) else np.full(len(edges), MIN_TIME),
        edge_is_one_way=~has_edges(adjacency, endpoints[1], endpoints[0]),
        edge_has_min_degree=get_endpoint_degrees(graph, endpoints) >= MIN_CHECKED_DEGREE,
        all_items=item_keys.astype(np.uint32),
        launch_times=get_first_times(log.item_offsets, log.item_time),
        activity_type=activity_type,
        activity_pairs=activity_pairs,
        activity_time=activity_time,
        users_with_attributes=np.sort(user_keys[compute_listing_times(tables, "user") < MAX_TIME])[:SAMPLE_SIZE],
        items_with_attributes=np.sort(item_keys[compute_listing_times(tables, "item") < MAX_TIME])[:SAMPLE_SIZE],
    )


def _sample_activity(tables: Tables) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `activity_type`, `activity_pairs` and `activity_time` for evenly spaced rows of each frequent type."""
    type_hashes = []
    pairs = []
    times = []
    for action_type, typed_tables in split_by_action_type(tables).items():
        log = typed_tables.log
        rows = _sample_indices(len(log.time))
        type_hashes.append(np.full(len(rows), hash_action_type(action_type)))
        pairs.append(np.stack([tables.users.keys[log.user[rows]], tables.items.keys[log.item[rows]]]))
        times.append(log.time[rows])
    if not type_hashes:
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64)
    return np.hstack(type_hashes), np.hstack(pairs), np.hstack(times)


def _sample_indices(count: int) -> np.ndarray:
    """Return at most `SAMPLE_SIZE` distinct, evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, SAMPLE_SIZE)).round().astype(np.int64)
