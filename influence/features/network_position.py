"""The user's neighborhood in the follower graph, independent of the item: degrees, followee activity and past exposure.

Followees are the accounts that the user follows; averages over them use a sample of up to 32. An adoption (a first
action on an item) follows an exposure if a followee had adopted the item strictly earlier. Ages are measured in
horizons (lengths of the prediction window).
"""

import numpy as np

from influence.data.exposure import get_exposure_test_buffer
from influence.data.point_in_time import (
    count_started_edges,
    find_user_range,
    get_degree_at,
    get_nth_edge,
    is_edge_valid,
    prefetch_rows,
    sample_neighbors,
    was_exposed,
)
from influence.features.base import (
    MIN_AGE,
    UNDATED_EDGE_AGE,
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    compute_edge_age,
    is_same_as_previous,
)
from influence.kernels import bare_kernel

MAX_FOLLOWEES = 32  # sampled followees
MAX_USER_ITEMS = 16  # latest adoptions of the user that are tested for exposure
COLUMNS = {
    "followees": FeatureColumn(1, "number of accounts that the user follows"),
    "followers": FeatureColumn(1, "number of accounts that follow the user"),
    "followees_adoptions": FeatureColumn(1, "estimated total number of adoptions by the followees"),
    "followees_usual_adoptions": FeatureColumn(0, "geometric mean of (1 + number of adoptions) over the followees"),
    "followees_recency": FeatureColumn(0.05, "mean of 1 / (1 + age of the latest adoption) over the followees"),
    "followees_followers": FeatureColumn(0, "geometric mean of (1 + number of followers) over the followees"),
    "adoptions_after_exposure": FeatureColumn(
        1, f"number of the user's latest {MAX_USER_ITEMS} adoptions that followed an exposure"
    ),
    "share_after_exposure": FeatureColumn(0.3, "`adoptions_after_exposure` / (number of adoptions tested + 1)"),
    "since_newest_tie": FeatureColumn(MIN_AGE, "age of the user's newest edge to a followee"),
}


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    neighbor_buffer = np.empty(MAX_FOLLOWEES, np.int32)
    _fill_records(request.context, neighbor_buffer, get_exposure_test_buffer(request.tables), out)


@bare_kernel
def _fill_records(
    context: FeatureContext, neighbor_buffer: np.ndarray, exposure_buffer: np.ndarray, out: np.ndarray
) -> None:
    """Compute `COLUMNS`. The buffers are scratch space for `sample_neighbors` and `was_exposed`."""
    queries, log, followees, followers, _, horizon = context
    for query in range(len(out)):
        if is_same_as_previous(queries.user, queries.time, query):
            out[query] = out[query - 1]
            continue
        row = out[query]
        user = queries.user[query]
        time = queries.time[query]
        degree = get_degree_at(followees, user, time)
        row.followees = degree
        row.followers = get_degree_at(followers, user, time)

        sample = neighbor_buffer[: sample_neighbors(followees, user, time, neighbor_buffer)]
        prefetch_rows(log.user_offsets, log.user_time, sample)
        prefetch_rows(log.user_offsets, log.lookup_item, sample)
        adoption_sum = 0.0
        adoption_product = 1.0
        recency_sum = 0.0
        follower_product = 1.0
        for followee in sample:
            start, stop = find_user_range(log, followee, time)
            adoption_sum += stop - start
            adoption_product *= 1 + stop - start
            follower_product *= 1 + get_degree_at(followers, followee, time)
            if stop > start:
                recency_sum += horizon / (horizon + time - log.user_time[stop - 1])
        sample_weight = 1 / max(len(sample), 1)
        row.followees_adoptions = adoption_sum * sample_weight * degree
        row.followees_usual_adoptions = adoption_product**sample_weight
        row.followees_recency = recency_sum * sample_weight
        row.followees_followers = follower_product**sample_weight

        start, stop = find_user_range(log, user, time)
        for adoption in range(max(start, stop - MAX_USER_ITEMS), stop):
            item = log.user_item[adoption]
            if was_exposed(followees, log, user, item, log.user_time[adoption] - 1, time, exposure_buffer):
                row.adoptions_after_exposure += 1
        row.share_after_exposure = row.adoptions_after_exposure / (min(stop - start, MAX_USER_ITEMS) + 1)

        row.since_newest_tie = UNDATED_EDGE_AGE
        for rank in range(count_started_edges(followees, user, time) - 1, -1, -1):  # newest first
            edge = get_nth_edge(followees, user, rank)
            if is_edge_valid(followees, edge, time):
                row.since_newest_tie = compute_edge_age(followees, edge, time, horizon)
                break


GROUP = FeatureGroup("circle", 1, COLUMNS, fill_features, uses_graph=True, is_user_only=True)
