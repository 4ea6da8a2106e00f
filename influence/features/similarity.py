"""Similarity of [text, tags, vectors and categories](attributes.md) to those in the history of the query's other side.

The item is compared with the items that the user has adopted, and the user with the item's adopters. So an item or a
user without any action can be ranked. The similarity of two values is the cosine of their vectors, and 0 if either is
missing. The first 16 such attributes of each table get these columns. Each value x but `max` and `last` is given as
asinh(x / scale), with a scale of 0.002 for categories, 0.01 for text and tags, and 0.2 for vectors. Ages are measured
in horizons (lengths of the prediction window).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from influence.data.point_in_time import find_attribute_row, find_item_range, find_user_range, sample_neighbors
from influence.data.tables import Entity
from influence.features.base import (
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    allocate_records,
    count_in_window,
    is_same_as_previous,
)
from influence.features.encodings import get_row_vectors, get_visibility_times
from influence.features.streams import build_prefixed_columns
from influence.features.vectorizers import RowVectors
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel

MAX_ATTRIBUTES = 16
MAX_HISTORY = 128  # latest adoptions of the user, or latest adopters of the item, that are compared
MAX_GLOBAL_ADOPTIONS = 1024  # sampled recent adoptions of all users
MAX_FOLLOWEES = 16  # sampled followees
MAX_FOLLOWEE_ITEMS = 4  # latest adoptions of each sampled followee
PRIOR_COUNT = 2  # weight of `usual` in `mean`, in adoptions
SCALES = {"category": 0.002, "text": 0.01, "tags": 0.01, "vector": 0.2}
SCALED_COLUMNS = ("mean", "recent", "close", "usual", "followees")
USER_COLUMNS = {
    "mean": FeatureColumn(
        None,
        f"mean similarity over the latest {MAX_HISTORY} adoptions of the history, smoothed toward `usual` with a "
        f"weight of {PRIOR_COUNT} adoptions",
    ),
    "recent": FeatureColumn(None, "`mean` with each adoption weighted by 1 / (1 + age)"),
    "close": FeatureColumn(None, "sum over those adoptions of max(similarity, 0) ** 3 / (1 + age)"),
    "max": FeatureColumn(None, "highest similarity among those adoptions, or 0 if none is positive"),
    "last": FeatureColumn(None, "similarity for the latest adoption of the history"),
    "usual": FeatureColumn(
        None,
        f"mean similarity over {MAX_GLOBAL_ADOPTIONS:,} evenly spaced adoptions of all users in the last horizon, or "
        f"over the latest {MAX_GLOBAL_ADOPTIONS:,} if it has fewer",
    ),
    "lift": FeatureColumn(None, "`mean` minus `usual`, after scaling"),
    "popularity": FeatureColumn(
        None, "`usual` minus the mean similarity to the table's rows in training, after scaling"
    ),
}
ITEM_COLUMNS = USER_COLUMNS | {
    "followees": FeatureColumn(
        None,
        f"mean similarity to the latest {MAX_FOLLOWEE_ITEMS} items of each of up to {MAX_FOLLOWEES} followees",
        "followee-tastes",
    )
}


class VectorAttribute(NamedTuple):
    """One vectorized column of the users table or the items table."""

    is_item: bool
    offsets: np.ndarray  # each entity's first row, as in `AttributeTable`
    time: np.ndarray  # the time from which each row applies
    visible_from: np.ndarray  # the time from which each row may be read without leaking the future
    vectors: RowVectors


def select_encodings(side: Entity, settings: FeatureSettings) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the encoding of each attribute that gets columns."""
    encodings = settings.get_attribute_encodings(side)
    return [(name, encoding) for name, encoding in encodings.items() if "arrays" in encoding][:MAX_ATTRIBUTES]


def build_columns(side: Entity, settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return one copy of the side's columns for each vectorized attribute."""
    prefixes = [repr(name) for name, _ in select_encodings(side, settings)]
    return build_prefixed_columns(prefixes, ITEM_COLUMNS if side == "item" else USER_COLUMNS)


def fill_features(side: Entity, request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's values into `out`, one record per query."""
    table = request.tables.get_attributes(side)
    assert table is not None
    context = request.context
    time_order = np.argsort(context.queries.time, kind="stable")
    neighbor_buffer = np.empty(MAX_FOLLOWEES if request.use_graph and side == "item" else 0, np.int32)
    for name, encoding in select_encodings(side, request.settings):
        vectors = get_row_vectors(table, name, encoding)
        visible_from = get_visibility_times(request.tables, side, name, encoding)
        attribute = VectorAttribute(side == "item", table.offsets, table.time, visible_from, vectors)
        records = allocate_records(len(out), ITEM_COLUMNS)
        dense = np.zeros(vectors.dimension_count, np.float32)
        _fill_global_columns(context, attribute, time_order, MAX_GLOBAL_ADOPTIONS, dense, records)
        _fill_history_columns(context, attribute, neighbor_buffer, dense, records)
        scale = SCALES[encoding["type"]]
        for column in SCALED_COLUMNS:
            records[column] = np.arcsinh(records[column] / scale)
        records["lift"] = records["mean"] - records["usual"]
        records["popularity"] = records["usual"] - np.arcsinh(records["popularity"] / scale)
        for column in ITEM_COLUMNS if side == "item" else USER_COLUMNS:
            out[f"{name!r} {column}"] = records[column]


@bare_kernel
def _fill_global_columns(
    context: FeatureContext,
    attribute: VectorAttribute,
    time_order: np.ndarray,
    max_count: int,
    total: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `usual`, and the row's density as `popularity`.

    `total` holds the sum of up to `max_count` vectors for one time. It is zero before and after the call.
    """
    queries = context.queries
    log = context.log
    entities = queries.item if attribute.is_item else queries.user
    log_entities = log.item if attribute.is_item else log.user
    start = 0
    while start < len(time_order):
        time = queries.time[time_order[start]]
        log_stop = find_upper_bound(log.time, 0, len(log.time), time)
        count = min(log_stop, max_count)
        span = max(count_in_window(log.time, 0, log_stop, time, context.horizon * 1.0), count)
        for index in range(count):
            row = _find_visible_row(attribute, log_entities[log_stop - 1 - index * span // count], time)
            _add_vector(attribute.vectors, row, total)
        while start < len(time_order) and queries.time[time_order[start]] == time:
            query = time_order[start]
            row = _find_visible_row(attribute, entities[query], time)
            if row >= 0:
                out[query].usual = _compute_dot_product(attribute.vectors, row, total) / max(count, 1)
                out[query].popularity = attribute.vectors.density[row]
            start += 1
        for index in range(count):
            row = _find_visible_row(attribute, log_entities[log_stop - 1 - index * span // count], time)
            _clear_vector(attribute.vectors, row, total)


@bare_kernel
def _fill_history_columns(
    context: FeatureContext, attribute: VectorAttribute, neighbor_buffer: np.ndarray, dense: np.ndarray, out: np.ndarray
) -> None:
    """Write the columns that read the history, given `usual`. The zeroed `dense` holds the query's own vector."""
    queries = context.queries
    log = context.log
    horizon = context.horizon
    vectors = attribute.vectors
    entities = queries.item if attribute.is_item else queries.user
    history_entities = log.user_item if attribute.is_item else log.item_user
    history_times = log.user_time if attribute.is_item else log.item_time
    own_row = -1
    for query in range(len(out)):
        record = out[query]
        time = queries.time[query]
        if not is_same_as_previous(entities, queries.time, query):
            _clear_vector(vectors, own_row, dense)
            own_row = _find_visible_row(attribute, entities[query], time)
            _add_vector(vectors, own_row, dense)
        if own_row < 0:
            continue

        if attribute.is_item:
            start, stop = find_user_range(log, queries.user[query], time)
        else:
            start, stop = find_item_range(log, queries.item[query], time)
        start = max(start, stop - MAX_HISTORY)
        similarity = 0.0
        max_similarity = 0.0
        similarity_sum = PRIOR_COUNT * float(record.usual)
        decayed_sum = similarity_sum
        decayed_count = float(PRIOR_COUNT)
        cubed_sum = 0.0
        for adoption in range(start, stop):
            row = _find_visible_row(attribute, history_entities[adoption], time)
            similarity = _compute_dot_product(vectors, row, dense)
            decay = horizon / (horizon + time - history_times[adoption])
            max_similarity = max(max_similarity, similarity)
            similarity_sum += similarity
            decayed_sum += similarity * decay
            decayed_count += decay
            cubed_sum += max(similarity, 0.0) * similarity * similarity * decay
        record["mean"] = similarity_sum / (stop - start + PRIOR_COUNT)
        record.recent = decayed_sum / decayed_count
        record.close = cubed_sum
        record["max"] = max_similarity
        record.last = similarity

        followee_sum = 0.0
        followee_item_count = 0
        sample_size = sample_neighbors(context.followees, queries.user[query], time, neighbor_buffer)
        for followee in neighbor_buffer[:sample_size]:
            start, stop = find_user_range(log, followee, time)
            for item in log.user_item[max(start, stop - MAX_FOLLOWEE_ITEMS) : stop]:
                followee_sum += _compute_dot_product(vectors, _find_visible_row(attribute, item, time), dense)
                followee_item_count += 1
        record.followees = followee_sum / max(followee_item_count, 1)


@inner_kernel
def _find_visible_row(attribute: VectorAttribute, entity: int, time: int) -> int:
    """Return the row in effect for a user or an item at `time`, or -1 if there is none or it is not yet visible."""
    row = find_attribute_row(attribute.offsets, attribute.time, entity, time)
    return row if row >= 0 and attribute.visible_from[row] <= time else -1


@inner_kernel
def _get_entry_range(vectors: RowVectors, row: int) -> tuple[np.uint64, np.uint64]:
    """Return the range of a row's entries, which is empty for row -1. Unsigned indices need no wraparound check."""
    return np.uint64(vectors.offsets[max(row, 0)]), np.uint64(vectors.offsets[row + 1])


@inner_kernel
def _add_vector(vectors: RowVectors, row: int, dense: np.ndarray) -> None:
    start, stop = _get_entry_range(vectors, row)
    for entry in range(start, stop):
        dense[vectors.dimension[entry]] += vectors.weight[entry]


@inner_kernel
def _clear_vector(vectors: RowVectors, row: int, dense: np.ndarray) -> None:
    start, stop = _get_entry_range(vectors, row)
    for entry in range(start, stop):
        dense[vectors.dimension[entry]] = 0


@inner_kernel
def _compute_dot_product(vectors: RowVectors, row: int, dense: np.ndarray) -> float:
    start, stop = _get_entry_range(vectors, row)
    total = 0.0
    for entry in range(start, stop):
        total += vectors.weight[entry] * dense[vectors.dimension[entry]]
    return total


# The documentation finds this module through `fill_features.__module__`, which a `partial` would not give.
USER_GROUP = FeatureGroup(
    "user-similarity", 1, partial(build_columns, "user"), lambda request, out: fill_features("user", request, out)
)
ITEM_GROUP = FeatureGroup(
    "item-similarity",
    1,
    partial(build_columns, "item"),
    lambda request, out: fill_features("item", request, out),
    sort_key="item",
)
