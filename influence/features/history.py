"""Computes the feature matrix that the history-based models take as input.

The input is a batch of queries, each a (user, item, time) triple, and a `FeaturePlan`, which lists the feature groups.
The output is a `HistoryInputs`: one row per query, and a few extra rows for the query's active followees (accounts
that the user follows and that have adopted the item).
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.features.base import (
    FeatureContext,
    FeatureRequest,
    FolloweeRows,
)
from influence.features.layout import (
    DISTINCT_USERS,
    GroupLayout,
    RowSet,
    apply_log_transform,
    build_row_sets,
    gather_rows,
    get_layout,
    get_log_offsets,
)
from influence.features.plan import Feature, FeaturePlan
from influence.features.user_cache import UserFeatureCache, fill_from_user_cache, get_user_cache_entry
from influence.runtime import run_in_parallel

MIN_QUERIES_FOR_USER_CACHE = 4000  # the cache is used only for this many queries with one common time
# Minimum queries per chunk, by sort key. The shared work for one item can cost as much as 100 queries.
MIN_CHUNK_SIZES = {"item": 200, "user": 1024}


@dataclass(frozen=True)
class HistoryInputs:
    """The features of N queries.

    Attributes:
        x: The feature matrix, float32 [N, features].
        features: The definition of each column of `x`.
        followee_offsets: int64 [N + 1]. Query i has rows `followee_offsets[i]:followee_offsets[i + 1]` of
            `followee_features`.
        followee_features: float32 [rows, followee columns], for each query's latest active followees.
    """

    x: np.ndarray
    features: list[Feature]
    followee_offsets: np.ndarray
    followee_features: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def get_followee_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `followee_offsets` of the queries at indices `rows`, and their indices in `followee_features`."""
        counts = self.followee_offsets[rows + 1] - self.followee_offsets[rows]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        indices = np.arange(offsets[-1]) + np.repeat(self.followee_offsets[rows] - offsets[:-1], counts)
        return offsets, indices

    def take(self, rows: np.ndarray) -> "HistoryInputs":
        """Return the inputs of the queries at indices `rows`."""
        offsets, indices = self.get_followee_rows(rows)
        return HistoryInputs(self.x[rows], self.features, offsets, self.followee_features.take(indices, 0))

    def drop_components(self, components: Collection[str]) -> "HistoryInputs":
        """Return the inputs without the features of `components`.

        The followee rows are also dropped if `components` contains "attention" or "exposures".
        """
        is_retained = [feature.component not in components for feature in self.features]
        features = [feature for feature in self.features if feature.component not in components]
        x = self.x if all(is_retained) else self.x.compress(is_retained, 1)
        if "attention" in components or "exposures" in components:
            return HistoryInputs(x, features, np.zeros_like(self.followee_offsets), self.followee_features[:0])
        return HistoryInputs(x, features, self.followee_offsets, self.followee_features)

    def drop_graph_features(self) -> "HistoryInputs":
        """Return the inputs without the followee rows and the features that read the graph."""
        features = [feature for feature in self.features if not feature.uses_graph]
        x = self.x[:, : len(features)]  # the graph features are the last columns
        return HistoryInputs(x, features, np.zeros_like(self.followee_offsets), self.followee_features[:0])


def build_history_inputs(
    tables: Tables,
    queries: Queries,
    plan: FeaturePlan,
    use_graph: bool = True,
    with_followees: bool = True,
    user_cache: UserFeatureCache | None = None,
) -> HistoryInputs:
    """Compute each query's features from the events up to its time.

    Args:
        tables: The action log, the graph and the attributes.
        queries: The (user, item, time) triples.
        plan: The feature groups and their settings.
        use_graph: If False, the graph is not read and the features that need it are omitted.
        with_followees: If False, the result has no followee rows.
        user_cache: A dictionary that the caller passes to successive calls on the same `tables`, so that user-only
            features are computed once per user.

    Returns:
        The features, in the order of `queries`.
    """
    use_graph = use_graph and plan.uses_graph
    layout = get_layout(plan, use_graph)
    query_count = len(queries.user)
    has_one_time = query_count > 0 and queries.time.min() == queries.time.max()
    if not has_one_time or query_count < MIN_QUERIES_FOR_USER_CACHE:
        user_cache = None
    row_sets, row_indices = build_row_sets(queries, has_one_time)

    # Each group writes a contiguous [rows, columns] block of the buffer, in the order that suits it.
    sizes = [len(row_sets[group.row_set].query_indices) * len(group.log_offsets) for group in layout.groups]
    block_offsets = np.cumsum([0, *sizes])
    buffer = np.zeros(block_offsets[-1], np.float32)
    blocks = [
        buffer[start:stop].reshape(-1, len(group.log_offsets))
        for group, (start, stop) in zip(layout.groups, pairwise(block_offsets), strict=True)
    ]

    def get_feature(query_indices: np.ndarray, name: str) -> np.ndarray:
        index, column = layout.sources[name]
        return blocks[index][row_indices[layout.groups[index].row_set, query_indices], column]

    def fill_chunk(start: int, stop: int, group: GroupLayout, rows: RowSet, out: np.ndarray) -> FolloweeRows | None:
        graph = tables.graph
        chunk = rows.queries.take(slice(start, stop))
        horizon = plan.settings.horizon
        context = FeatureContext(chunk, tables.log, graph.followees, graph.followers, not graph.undirected, horizon)
        get_chunk_feature = partial(get_feature, rows.query_indices[start:stop])
        request = FeatureRequest(context, tables, plan.settings, use_graph, get_chunk_feature)
        followee_rows = group.group.fill_features(request, out[start:stop].reshape(-1).view(group.record_dtype))
        apply_log_transform(out[start:stop], group.log_offsets)
        return followee_rows if with_followees else None

    def fill_rows(group: GroupLayout, rows: RowSet, out: np.ndarray) -> list[Any]:
        min_chunk_size = MIN_CHUNK_SIZES[group.group.sort_key]
        return run_in_parallel(fill_chunk, len(out), group, rows, out, min_chunk_size=min_chunk_size)

    followee_offsets = np.zeros(query_count + 1, np.int64)
    followee_features = np.empty((0, sum(len(group.followee_columns) for group in plan.groups)), np.float32)
    for group, block in zip(layout.groups, blocks, strict=True):
        rows = row_sets[group.row_set]
        if group.row_set == DISTINCT_USERS and user_cache is not None:
            key = (queries.time[0], plan.settings.horizon, plan.settings.ticks_per_day)
            entry = get_user_cache_entry(user_cache, group, key, len(tables.users))
            fill_from_user_cache(entry, rows, partial(fill_rows, group), block)
            continue
        chunk_results = fill_rows(group, rows, block)
        if with_followees and group.group.followee_columns:
            followee_offsets, followee_features = _merge_followee_rows(chunk_results, rows.query_indices)
            apply_log_transform(followee_features, get_log_offsets(group.group.followee_columns))

    x = np.empty((query_count, len(layout.features)), np.float32)
    arrays = (buffer, block_offsets, row_indices, layout.segments, x)
    run_in_parallel(gather_rows, query_count, *arrays, min_chunk_size=2048)
    return HistoryInputs(x, layout.features, followee_offsets, followee_features)


def _merge_followee_rows(chunk_results: list[Any], order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the chunks' (row counts, rows), undo the sort `order`, and return the offsets and the rows."""
    sorted_counts = np.concatenate([counts for counts, _ in chunk_results])
    sorted_rows = np.concatenate([rows for _, rows in chunk_results])
    sorted_rows = sorted_rows.view(np.float32).reshape(-1, len(sorted_rows.dtype.descr))
    offsets = np.zeros(len(order) + 1, np.int64)
    offsets[1:][order] = sorted_counts
    np.cumsum(offsets, out=offsets)
    shifts = offsets[order] - (sorted_counts.cumsum() - sorted_counts)
    rows = np.empty_like(sorted_rows)
    rows[np.arange(len(rows)) + np.repeat(shifts, sorted_counts)] = sorted_rows
    return offsets, rows
