"""Adds edges to a `Graph`. Only the pairs of users that the new rows name are merged again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from influence.data.constants import MAX_TIME, MIN_TIME
from influence.data.graph import VALIDITY_INTERVAL_DTYPE, AdjacencyIndex, EdgeList, Graph, build_graph
from influence.data.row_storage import expand_ranges
from influence.data.splicing import SortKey, find_equal_ranges, reserve_adjacency_rows, splice_adjacency
from influence.data.vocabulary import Vocabulary


class EdgeChange(NamedTuple):
    """All edges, old and new, between the pairs of users that an append names."""

    graph: Graph  # compact, with local indices
    local_users: np.ndarray  # the vocabulary index of each local index


def reserve_graph_rows(graph: Graph, user_count: int) -> Graph:
    """Return the same edges with a row for each of that many users."""
    return graph.map_directions(lambda adjacency: reserve_adjacency_rows(adjacency, user_count))


def merge_edges(graph: Graph, edges: EdgeList, users: Vocabulary) -> EdgeChange | None:
    """Merge `edges` with those of the same pairs in `graph`, as `build_graph` would. None if all are self-loops."""
    if (edges.follower == edges.followee).all():
        return None
    adjacency = graph.followees
    follower, followee = edges.follower, edges.followee
    if graph.undirected:
        follower, followee = np.minimum(follower, followee), np.maximum(follower, followee)
    pairs = np.unique(follower.astype(np.int64) << 32 | followee)
    follower, followee = np.divmod(pairs, 1 << 32)
    starts, stops = find_equal_ranges(*adjacency.layout.get_bounds(follower), SortKey(adjacency.user, followee, users))
    slots = expand_ranges(starts, stops - starts)
    relations = tuple(sorted({*graph.relations, *edges.relations}))

    def concatenate_column(old: np.ndarray, new: np.ndarray | None, default: float) -> np.ndarray | None:
        """Return the old edges' values and the new ones, with `default` where either lacks the column."""
        if not len(old) and new is None:
            return None
        old_values = old[slots] if len(old) else np.full(len(slots), default, old.dtype)
        return np.append(old_values, np.full(len(edges.follower), default, old.dtype) if new is None else new)

    relation = concatenate_column(adjacency.relation, edges.relation, -1)
    if relation is not None:
        relation[: len(slots)] = _map_relations(relation[: len(slots)], graph.relations, relations)
        relation[len(slots) :] = _map_relations(relation[len(slots) :], edges.relations, relations)
    endpoints = [np.repeat(follower, stops - starts), edges.follower, adjacency.user[slots], edges.followee]
    local_users, local_indices = np.unique(np.concatenate(endpoints), return_inverse=True)
    local_followers, local_followees = np.split(local_indices, 2)
    local_graph = build_graph(
        len(local_users),
        local_followers,
        local_followees,
        time=concatenate_column(adjacency.time, edges.time, MIN_TIME),
        weight=concatenate_column(adjacency.weight, edges.weight, 1),
        relation=relation,
        relations=relations,
        undirected=graph.undirected,
        end=concatenate_column(adjacency.validity_interval["closes"], edges.end, MAX_TIME),
    )
    return EdgeChange(local_graph, local_users)


def apply_edge_change(graph: Graph, change: EdgeChange, users: Vocabulary) -> Graph:
    """Return `graph`, which has a row for each of `users`, with the edges of `change` in place of the same pairs'."""
    relations = change.graph.relations

    def apply_to_direction(adjacency: AdjacencyIndex, replacement: AdjacencyIndex) -> AdjacencyIndex:
        if relations != graph.relations:
            adjacency = adjacency._replace(relation=_map_relations(adjacency.relation, graph.relations, relations))
        return splice_adjacency(_add_missing_columns(adjacency, replacement), replacement, change.local_users, users)

    followees = apply_to_direction(graph.followees, change.graph.followees)
    followers = followees if graph.undirected else apply_to_direction(graph.followers, change.graph.followers)
    return Graph(followees, followers, relations)


def _map_relations(codes: np.ndarray, names: Sequence[str], all_names: Sequence[str]) -> np.ndarray:
    """Convert indices into `names` to indices into `all_names`. -1 stays, and an unused slot may hold anything."""
    return np.array([-1, *map(all_names.index, names)], np.int16).take(codes + 1, mode="clip")


def _add_missing_columns(adjacency: AdjacencyIndex, example: AdjacencyIndex) -> AdjacencyIndex:
    """Give `adjacency` the columns that only `example` has, with their default values."""
    slot_count = len(adjacency.user)
    for name, default in (("weight", 1), ("relation", -1)):
        if len(getattr(example, name)) and not len(getattr(adjacency, name)):
            column: Any = np.full(slot_count, default, getattr(example, name).dtype)
            adjacency = adjacency._replace(**{name: column})
    if len(example.time) and not len(adjacency.time):
        starts, stops = adjacency.layout.get_bounds(slice(None))
        time_order = np.empty(slot_count, np.int32)
        time_order[expand_ranges(starts, stops - starts)] = expand_ranges(np.zeros_like(starts), stops - starts)
        undated = np.full(slot_count, MIN_TIME)
        adjacency = adjacency._replace(time=undated, time_order=time_order, sorted_time=undated)
    if len(example.validity_interval) and not len(adjacency.validity_interval):
        intervals = np.empty(slot_count, VALIDITY_INTERVAL_DTYPE)
        intervals["opens"] = adjacency.time if len(adjacency.time) else MIN_TIME
        intervals["sorted_opens"] = adjacency.sorted_time if len(adjacency.time) else MIN_TIME
        intervals["closes"] = MAX_TIME
        intervals["sorted_closes"] = MAX_TIME
        adjacency = adjacency._replace(validity_interval=intervals)
    return adjacency
