"""Non-adoption actions on the item, such as views and repeats, by the accounts that the user follows (followees).

An adoption is a user's first action of the predicted type on an item. Each action type gets these columns. Ages are
measured in horizons (lengths of the prediction window).
"""

from functools import partial

import numpy as np

from influence.data.exposure import get_edge_buffer
from influence.data.point_in_time import find_active_edges_excluding, find_pair_range, get_degree_at, select_most_recent
from influence.features.base import (
    MAX_AGE,
    MIN_AGE,
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    compute_age,
)
from influence.features.streams import ActionStream, build_prefixed_columns, fill_stream_features
from influence.kernels import bare_kernel

MAX_AGGREGATED_FOLLOWEES = 32  # the followees whose first action on the item is most recent
COLUMNS = {
    "followees": FeatureColumn(1, "number of followees with an action of this type on the item"),
    "share": FeatureColumn(0.01, "fraction of the followees with an action of this type on the item"),
    "actions": FeatureColumn(
        1, f"number of such actions by the {MAX_AGGREGATED_FOLLOWEES} followees whose first one is most recent"
    ),
    "recent": FeatureColumn(0.02, "sum of 1 / (1 + age of the latest action) over the followees in `actions`"),
    "since_last": FeatureColumn(MIN_AGE, "age of the latest action counted in `actions`"),
}


def build_columns(settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return one copy of `COLUMNS` for each action stream."""
    return build_prefixed_columns(settings.activity_streams, COLUMNS)


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    fill_stream = partial(_fill_records, request.context, get_edge_buffer(request.tables))
    fill_stream_features(request.tables, request.settings.activity_streams, COLUMNS, fill_stream, out)


@bare_kernel
def _fill_records(context: FeatureContext, edge_buffer: np.ndarray, stream: ActionStream, out: np.ndarray) -> None:
    """Compute `COLUMNS` for one stream. Row 0 of `edge_buffer` receives the edges to the followees who acted."""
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
        row.followees = active_count
        row.share = active_count / max(get_degree_at(followees, user, time), 1)
        row.since_last = MAX_AGE
        for rank in range(select_most_recent(edge_buffer, active_count, MAX_AGGREGATED_FOLLOWEES)):
            followee = followees.user[edge_buffer[0, rank]]
            start, stop = find_pair_range(log, followee, item, time)
            age = compute_age(log.lookup_time[stop - 1], time, context.horizon)
            row.actions += stop - start
            row.recent += 1 / (1 + age)
            row.since_last = min(row.since_last, age)


GROUP = FeatureGroup("followee-activity", 1, build_columns, fill_features, uses_graph=True)
