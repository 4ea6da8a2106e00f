"""How the feature groups' values become the columns of one matrix.

Each group fills a contiguous block, with rows in the order that lets it share work. The matrix is then written once.
"""

from typing import NamedTuple

import numpy as np

from influence.data.queries import Queries
from influence.features.base import FeatureColumn, FeatureGroup, allocate_records
from influence.features.plan import Feature, FeaturePlan
from influence.kernels import bare_kernel, prefetch_element

LOG_BLOCK_ROWS = 2048
PREFETCH_DISTANCE = 8  # in queries
# The sets of rows for which groups are computed: all queries in either order, or one for each user and time.
BY_USER, BY_ITEM, DISTINCT_USERS = range(3)


class RowSet(NamedTuple):
    query_indices: np.ndarray
    queries: Queries  # at those indices

    def take(self, rows: np.ndarray) -> "RowSet":
        return RowSet(self.query_indices[rows], self.queries.take(rows))


class GroupLayout(NamedTuple):
    group: FeatureGroup
    row_set: int
    record_dtype: np.dtype
    log_offsets: np.ndarray


class Layout(NamedTuple):
    """Where each column of the feature matrix comes from."""

    features: list[Feature]
    groups: list[GroupLayout]  # those with columns
    sources: dict[str, tuple[int, int]]  # by feature name: the index into `groups`, and the column in that group
    # int64 [runs of adjacent columns, 5]: the index into `groups`, its row set and width, the first column, the length
    segments: np.ndarray


def get_layout(plan: FeaturePlan, use_graph: bool) -> Layout:
    if use_graph not in plan.layouts:
        plan.layouts[use_graph] = _build_layout(plan, use_graph)
    return plan.layouts[use_graph]


def _build_layout(plan: FeaturePlan, use_graph: bool) -> Layout:
    features = [feature for feature in plan.features if use_graph or not feature.uses_graph]
    groups: list[GroupLayout] = []
    sources: dict[str, tuple[int, int]] = {}
    for group in plan.groups:
        columns = group.get_columns(plan.settings)
        if columns and (use_graph or not group.uses_graph):
            sources |= {f"{group.name}.{name}": (len(groups), column) for column, name in enumerate(columns)}
            row_set = DISTINCT_USERS if group.is_user_only else BY_USER if group.sort_key == "user" else BY_ITEM
            groups.append(GroupLayout(group, row_set, allocate_records(0, columns).dtype, get_log_offsets(columns)))
    segments: list[list[int]] = []
    previous_source = None
    for index, column in (sources[feature.name] for feature in features):
        if previous_source != (index, column - 1):
            segments.append([index, groups[index].row_set, len(groups[index].log_offsets), column, 0])
        segments[-1][-1] += 1
        previous_source = (index, column)
    return Layout(features, groups, sources, np.array(segments, np.int64).reshape(-1, 5))


def build_row_sets(queries: Queries, has_one_time: bool) -> tuple[list[RowSet], np.ndarray]:
    """Return the three row sets, and each query's row in each of them as int32 [3, queries]."""
    row_sets = []
    row_indices = np.empty((3, len(queries.user)), np.int32)
    for row_set, keys in ((BY_USER, queries.user), (BY_ITEM, queries.item)):
        if has_one_time:  # Sorting packed values is several times faster than a stable argsort.
            order = np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF
        else:
            order = np.lexsort([queries.time, keys])
        row_sets.append(RowSet(order, queries.take(order)))
        row_indices[row_set, order] = np.arange(len(order), dtype=np.int32)
    order, by_user = row_sets[BY_USER]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (by_user.user[1:] != by_user.user[:-1]) | (by_user.time[1:] != by_user.time[:-1])
    row_sets.append(row_sets[BY_USER].take(np.flatnonzero(is_first)))
    row_indices[DISTINCT_USERS, order] = is_first.cumsum(dtype=np.int32) - 1
    return row_sets, row_indices


def get_log_offsets(columns: dict[str, FeatureColumn]) -> np.ndarray:
    """Return float32 [columns], with NaN for a column that is not transformed."""
    return np.array([column.log_offset for column in columns.values()], np.float32)


def apply_log_transform(values: np.ndarray, log_offsets: np.ndarray) -> None:
    """Replace `values` [rows, columns] by log(value + offset), except in the columns whose offset is NaN."""
    raw_columns = np.flatnonzero(np.isnan(log_offsets))
    if len(raw_columns) == len(log_offsets):
        return
    raw_values = values[:, raw_columns]
    # numpy is fast only along a long axis, so it gets many rows at once.
    tiled_offsets = np.tile(log_offsets, min(len(values), LOG_BLOCK_ROWS))
    for start in range(0, len(values), LOG_BLOCK_ROWS):
        block = values[start : start + LOG_BLOCK_ROWS].reshape(-1)
        block += tiled_offsets[: len(block)]
        np.log(block, out=block)
    values[:, raw_columns] = raw_values


@bare_kernel
def gather_rows(
    start: int,
    stop: int,
    buffer: np.ndarray,
    block_offsets: np.ndarray,
    row_indices: np.ndarray,
    segments: np.ndarray,
    x: np.ndarray,
) -> None:
    """Assemble the rows `start:stop` of `x` from the groups' blocks in `buffer`."""
    for query in range(start, stop):
        upcoming_query = min(query + PREFETCH_DISTANCE, stop - 1)
        row = x[query]
        column = np.uint64(0)  # Unsigned indices need no wraparound check, so the copy is vectorized.
        for segment in range(len(segments)):
            row_set = segments[segment, 1]
            width = segments[segment, 2]
            first_value = block_offsets[segments[segment, 0]] + segments[segment, 3]
            length = segments[segment, 4]
            upcoming_source = first_value + row_indices[row_set, upcoming_query] * width
            prefetch_element(buffer, upcoming_source)
            prefetch_element(buffer, upcoming_source + length - 1)
            source = np.uint64(first_value + row_indices[row_set, query] * width)
            for offset in range(np.uint64(length)):
                row[column + offset] = buffer[source + offset]
            column += np.uint64(length)
