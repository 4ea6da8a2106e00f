"""The values, such as ratings, that the accounts that the user follows (followees) gave the item.

These features distinguish a negative review from a recommendation. A value is encoded as a quantile rank from -0.5 to
0.5, as in the `values` group. The columns aggregate the latest value of each of the 32 followees whose first value for
the item is most recent. Ages are measured in horizons (lengths of the prediction window).
"""

from functools import partial

import numpy as np

from influence.data.exposure import get_edge_buffer
from influence.data.point_in_time import (
    find_active_edges_excluding,
    find_pair_range,
    find_user_range,
    select_most_recent,
)
from influence.features.base import (
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    compute_age,
    compute_recent_mean,
)
from influence.features.streams import ActionStream, build_prefixed_columns, fill_stream_features
from influence.kernels import bare_kernel

MAX_AGGREGATED_FOLLOWEES = 32
MAX_FOLLOWEE_VALUES = 16  # latest values, for any item, that define a followee's own mean
COLUMNS = {
    "average": FeatureColumn(None, "mean of the followees' values for the item"),
    "least": FeatureColumn(None, "minimum of the followees' values for the item"),
    "greatest": FeatureColumn(None, "maximum of the followees' values for the item"),
    "last": FeatureColumn(None, "value of the followee whose first value for the item is most recent"),
    "above_usual": FeatureColumn(
        None,
        f"mean difference between a followee's value and the smoothed mean of their latest {MAX_FOLLOWEE_VALUES} "
        "values for any item",
    ),
    "recent_high": FeatureColumn(0.02, "sum of (0.5 + value) / (1 + age) over the followees"),
    "recent_low": FeatureColumn(0.02, "sum of (0.5 - value) / (1 + age) over the followees"),
}


def build_columns(settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return one copy of `COLUMNS` for each action stream that has values."""
    return build_prefixed_columns(settings.value_streams, COLUMNS)


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    fill_stream = partial(_fill_records, request.context, get_edge_buffer(request.tables))
    fill_stream_features(request.tables, request.settings.value_streams, COLUMNS, fill_stream, out)


@bare_kernel
def _fill_records(context: FeatureContext, edge_buffer: np.ndarray, stream: ActionStream, out: np.ndarray) -> None:
    """Compute `COLUMNS` for one stream. Row 0 of `edge_buffer` receives the edges to the followees with a value."""
    queries = context.queries
    followees = context.followees
    log = stream.log
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        active_count = find_active_edges_excluding(
            followees, stream.first_event_log, user, item, time, queries.masked_followee[query], edge_buffer
        )
        selected_count = select_most_recent(edge_buffer, active_count, MAX_AGGREGATED_FOLLOWEES)
        for rank in range(selected_count):
            followee = followees.user[edge_buffer[0, rank]]
            latest_index = find_pair_range(log, followee, item, time)[1] - 1
            value = stream.lookup_value[latest_index]
            decay = 1 / (1 + compute_age(log.lookup_time[latest_index], time, context.horizon))
            if rank == 0:
                row.least = value
                row.greatest = value
                row.last = value
            row.least = min(row.least, value)
            row.greatest = max(row.greatest, value)
            row.average += value / selected_count
            followee_range = find_user_range(log, followee, time)
            followee_mean = compute_recent_mean(stream.user_value, followee_range, MAX_FOLLOWEE_VALUES)
            row.above_usual += (value - followee_mean) / selected_count
            row.recent_high += (0.5 + value) * decay
            row.recent_low += (0.5 - value) * decay


GROUP = FeatureGroup("followee-values", 1, build_columns, fill_features, uses_graph=True)
