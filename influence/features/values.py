"""Recent means of the action log's `value` column, such as ratings or amounts, for the user, the item and the pair.

Adoptions (first actions) get these columns, and so does each other action type that has values. A value is encoded as
its quantile rank among that type's training values, centered to lie from -0.5 to 0.5. A smoothed mean is
sum / (count + 1), so it is 0 if there are no values.
"""

from functools import partial

import numpy as np

from influence.data.point_in_time import find_item_range, find_pair_range, find_user_range
from influence.features.base import (
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    compute_recent_mean,
)
from influence.features.streams import ActionStream, build_prefixed_columns, fill_stream_features
from influence.kernels import bare_kernel

LONG_WINDOW_VALUES = 64
SHORT_WINDOW_VALUES = 4
COLUMNS = {
    "user_mean": FeatureColumn(None, f"smoothed mean of the user's latest {LONG_WINDOW_VALUES} values"),
    "user_lately": FeatureColumn(None, f"smoothed mean of the user's latest {SHORT_WINDOW_VALUES} values"),
    "item_mean": FeatureColumn(None, f"smoothed mean of the item's latest {LONG_WINDOW_VALUES} values"),
    "item_lately": FeatureColumn(None, f"smoothed mean of the item's latest {SHORT_WINDOW_VALUES} values"),
    "pair_last": FeatureColumn(None, "the user's latest value for the item, or 0 if there is none"),
}


def build_columns(settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return one copy of `COLUMNS` for each action stream that has values."""
    return build_prefixed_columns(settings.value_streams, COLUMNS)


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's values into `out`, one record per query."""
    fill_stream = partial(_fill_records, request.context)
    fill_stream_features(request.tables, request.settings.value_streams, COLUMNS, fill_stream, out)


@bare_kernel
def _fill_records(context: FeatureContext, stream: ActionStream, out: np.ndarray) -> None:
    """Compute `COLUMNS` for one stream."""
    queries = context.queries
    log = stream.log
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        user_range = find_user_range(log, user, time)
        row.user_mean = compute_recent_mean(stream.user_value, user_range, LONG_WINDOW_VALUES)
        row.user_lately = compute_recent_mean(stream.user_value, user_range, SHORT_WINDOW_VALUES)
        item_range = find_item_range(log, item, time)
        row.item_mean = compute_recent_mean(stream.item_value, item_range, LONG_WINDOW_VALUES)
        row.item_lately = compute_recent_mean(stream.item_value, item_range, SHORT_WINDOW_VALUES)
        start, stop = find_pair_range(log, user, item, time)
        row.pair_last = stream.lookup_value[stop - 1] if stop > start else 0


GROUP = FeatureGroup("values", 1, build_columns, fill_features)
