"""Similarity between the item's attributes and those of the items that the user has adopted (acted on).

These features can rank users for an item that has no adopters yet. Each of the first 16 item attributes that are
numbers, categories or dates gets these columns, however rare its values are. The match score of two items is 1 for
equal categories and 0 for different ones. For numbers and dates it is 1 minus the distance between their quantile
ranks. A missing value scores 0. Ages are measured in horizons (lengths of the prediction window).
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from influence.data.attribute_types import Encoding, get_attribute_type
from influence.data.attributes import AttributeTable
from influence.data.point_in_time import find_attribute_row, find_user_range, sample_neighbors
from influence.features.base import (
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    allocate_records,
    is_same_as_previous,
)
from influence.features.encodings import compute_quantile_ranks, get_date_seconds, get_visibility_times
from influence.features.streams import build_prefixed_columns
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel

SCALAR_TYPES = ("number", "category", "date")
MAX_ATTRIBUTES = 16
MAX_USER_ITEMS = 128  # latest adoptions of the user that are compared
MAX_GLOBAL_ITEMS = 256  # latest adoptions of all users that are compared
MAX_FOLLOWEES = 16  # sampled followees
MAX_FOLLOWEE_ITEMS = 8  # latest adoptions of each sampled followee
PRIOR_COUNT = 2  # weight of the global mean in `share`, in adoptions
SCORE_OFFSET = 0.002  # keeps ratios and logarithms of mean scores finite
COLUMNS = {
    "matches": FeatureColumn(1, f"sum of the item's match scores with the user's latest {MAX_USER_ITEMS} items"),
    "recent": FeatureColumn(0.01, "`matches` with each adoption weighted by 1 / (1 + age)"),
    "last": FeatureColumn(None, "match score with the user's latest item"),
    "usual": FeatureColumn(SCORE_OFFSET, f"mean match score over the latest {MAX_GLOBAL_ITEMS} adoptions of all users"),
    "share": FeatureColumn(
        SCORE_OFFSET, f"the user's mean match score, smoothed toward `usual` with a weight of {PRIOR_COUNT} adoptions"
    ),
    "lift": FeatureColumn(0.05, f"(`share` + {SCORE_OFFSET}) / (`usual` + {SCORE_OFFSET})"),
    "followees": FeatureColumn(
        0.01,
        f"mean match score with a followee's latest {MAX_FOLLOWEE_ITEMS} items, averaged over up to {MAX_FOLLOWEES} "
        "followees",
        "followee-tastes",
    ),
}


class EncodedAttribute(NamedTuple):
    """One column of the items table, which has a row for each version of an item."""

    offsets: np.ndarray  # each item's first row, as in `AttributeTable`
    time: np.ndarray  # the time from which each row applies
    visible_from: np.ndarray  # the time from which each row may be read without leaking the future
    encoded_value: np.ndarray  # float64 [rows]: a quantile rank or an integer category code; NaN if missing


def _encode_attribute(table: AttributeTable, name: str, encoding: Encoding) -> np.ndarray:
    """Return numbers and dates as quantile ranks, and categories as integer codes."""
    attribute_type = get_attribute_type(encoding)
    if attribute_type == "date":
        return compute_quantile_ranks(pl.Series(get_date_seconds(table, name, encoding)), encoding["date_quantiles"])
    if attribute_type == "number":
        return compute_quantile_ranks(table.frame[name], encoding["quantiles"])
    cells = table.frame[name]
    # A hash depends on no other row, and 53 of its bits are exact in a float.
    return np.where(cells.is_null(), np.nan, cells.cast(pl.String).hash().to_numpy() >> np.uint64(11))


def select_encodings(settings: FeatureSettings) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the encoding of each attribute that gets columns."""
    encodings = settings.item_attributes.items()
    return [entry for entry in encodings if get_attribute_type(entry[1]) in SCALAR_TYPES][:MAX_ATTRIBUTES]


def build_columns(settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return one copy of `COLUMNS` for each item attribute."""
    return build_prefixed_columns([repr(name) for name, _ in select_encodings(settings)], COLUMNS)


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    tables = request.tables
    item_table = tables.item_attributes
    assert item_table is not None
    neighbor_buffer = np.empty(MAX_FOLLOWEES if request.use_graph else 0, np.int32)
    for name, encoding in select_encodings(request.settings):
        encode = partial(_encode_attribute, name=name, encoding=encoding)
        encoded_values = item_table.map_rows(("affinity", name, repr(encoding)), encode)
        visible_from = get_visibility_times(tables, "item", name, encoding)
        attribute = EncodedAttribute(item_table.offsets, item_table.time, visible_from, encoded_values)
        records = allocate_records(len(out), COLUMNS)
        _fill_records(request.context, attribute, neighbor_buffer, records)
        for column in COLUMNS:
            out[f"{name!r} {column}"] = records[column]


@bare_kernel
def _fill_records(
    context: FeatureContext, attribute: EncodedAttribute, neighbor_buffer: np.ndarray, out: np.ndarray
) -> None:
    """Compute `COLUMNS` for one attribute. The queries are sorted by item and time."""
    queries = context.queries
    log = context.log
    horizon = context.horizon
    item_value = 0.0
    global_mean = 0.0
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        time = queries.time[query]
        if not is_same_as_previous(queries.item, queries.time, query):
            item_value = _get_value_at(attribute, queries.item[query], time)
            log_stop = find_upper_bound(log.time, 0, len(log.time), time)
            global_items = log.item[max(log_stop - MAX_GLOBAL_ITEMS, 0) : log_stop]
            global_mean = _compute_mean_match(attribute, item_value, global_items, time)

        start, stop = find_user_range(log, user, time)
        score = 0.0
        score_sum = 0.0
        decayed_sum = 0.0
        for adoption in range(max(start, stop - MAX_USER_ITEMS), stop):
            score = _compute_match(attribute, item_value, log.user_item[adoption], time)
            score_sum += score
            decayed_sum += score * horizon / (horizon + time - log.user_time[adoption])
        row.matches = score_sum
        row.recent = decayed_sum
        row.last = score
        row.usual = global_mean
        row.share = (score_sum + PRIOR_COUNT * global_mean) / (min(stop - start, MAX_USER_ITEMS) + PRIOR_COUNT)
        row.lift = (row.share + SCORE_OFFSET) / (global_mean + SCORE_OFFSET)

        sample_size = sample_neighbors(context.followees, user, time, neighbor_buffer)
        followee_sum = 0.0
        for followee in neighbor_buffer[:sample_size]:
            start, stop = find_user_range(log, followee, time)
            followee_items = log.user_item[max(start, stop - MAX_FOLLOWEE_ITEMS) : stop]
            followee_sum += _compute_mean_match(attribute, item_value, followee_items, time)
        row.followees = followee_sum / max(sample_size, 1)


@inner_kernel
def _get_value_at(attribute: EncodedAttribute, item: int, time: int) -> float:
    """Return the item's encoded value at `time`, or NaN if it is missing or not yet visible."""
    row = find_attribute_row(attribute.offsets, attribute.time, item, time)
    return attribute.encoded_value[row] if row >= 0 and attribute.visible_from[row] <= time else np.nan


@inner_kernel
def _compute_match(attribute: EncodedAttribute, value: float, item: int, time: int) -> float:
    """Return max(0, 1 - |value - the item's value|), or 0 if either is NaN."""
    distance = abs(value - _get_value_at(attribute, item, time))
    return 1 - distance if distance < 1 else 0.0


@inner_kernel
def _compute_mean_match(attribute: EncodedAttribute, value: float, items: np.ndarray, time: int) -> float:
    """Return the mean match score of `value` with `items`, or 0 if there are none."""
    total = 0.0
    for item in items:
        total += _compute_match(attribute, value, item, time)
    return total / max(len(items), 1)


GROUP = FeatureGroup("affinity", 1, build_columns, fill_features, sort_key="item")
