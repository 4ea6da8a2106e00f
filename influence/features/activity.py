"""Counts and ages of non-adoption actions, such as views and repeats, by the user, on the item, and for the pair.

An adoption is a user's first action of the predicted type on an item. The group needs a log with an `action` or `value`
column. Each action type gets these columns; with more than eight types, the rarest share one set. Ages and windows are
measured in horizons (lengths of the prediction window).
"""

from functools import partial

import numpy as np

from influence.data.point_in_time import find_item_range, find_pair_range, find_user_range
from influence.features.base import (
    MAX_AGE,
    MIN_AGE,
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    compute_age,
    count_in_window,
)
from influence.features.streams import ActionStream, build_prefixed_columns, fill_stream_features
from influence.kernels import bare_kernel, inner_kernel

SCOPE_DESCRIPTIONS = {"user": "by the user", "item": "on the item", "pair": "by the user on the item"}
COLUMNS = {
    f"{scope}_{name}": column
    for scope, phrase in SCOPE_DESCRIPTIONS.items()
    for name, column in {
        "count": FeatureColumn(1, f"number of actions of this type {phrase}"),
        "within_1": FeatureColumn(1, f"number of actions of this type {phrase} in the last horizon"),
        "within_4": FeatureColumn(1, f"number of actions of this type {phrase} in the last 4 horizons"),
        "since_last": FeatureColumn(MIN_AGE, f"age of the latest action of this type {phrase}"),
    }.items()
}


def build_columns(settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return one copy of `COLUMNS` for each action stream."""
    return build_prefixed_columns(settings.activity_streams, COLUMNS)


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    fill_stream = partial(_fill_records, request.context)
    fill_stream_features(request.tables, request.settings.activity_streams, COLUMNS, fill_stream, out)


@bare_kernel
def _fill_records(context: FeatureContext, stream: ActionStream, out: np.ndarray) -> None:
    """Compute `COLUMNS` for one stream."""
    queries = context.queries
    log = stream.log
    horizon = context.horizon
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        summary = _summarize_actions(log.user_time, find_user_range(log, user, time), time, horizon)
        row.user_count, row.user_within_1, row.user_within_4, row.user_since_last = summary
        summary = _summarize_actions(log.item_time, find_item_range(log, item, time), time, horizon)
        row.item_count, row.item_within_1, row.item_within_4, row.item_since_last = summary
        summary = _summarize_actions(log.lookup_time, find_pair_range(log, user, item, time), time, horizon)
        row.pair_count, row.pair_within_1, row.pair_within_4, row.pair_since_last = summary


@inner_kernel
def _summarize_actions(
    times: np.ndarray, index_range: tuple[int, int], time: int, horizon: int
) -> tuple[int, int, int, float]:
    """Return the total count, the counts within 1 and 4 horizons, and the latest age of a range of sorted `times`."""
    start, stop = index_range
    count_within_1 = count_in_window(times, start, stop, time, horizon * 1.0)
    count_within_4 = count_in_window(times, start, stop, time, horizon * 4.0)
    latest_age = compute_age(times[stop - 1], time, horizon) if stop > start else MAX_AGE
    return stop - start, count_within_1, count_within_4, latest_age


GROUP = FeatureGroup("activity", 1, build_columns, fill_features)
