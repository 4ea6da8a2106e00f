"""Features of the active followees: the accounts that the user follows and that have adopted (acted on) the item.

Each such adoption is an exposure. The 8 most recent active followees get a row each, for models that attend over
followees. The query's counts and `since_first` cover all of them; its sums, maxima and edge columns cover the 32 most
recent. Ages, delays and windows are measured in horizons (lengths of the prediction window).

Saved runs store the column names, so they cannot change. In them, a tie is an edge, and `follow_through` and
`times_followed` refer to the user adopting an item after the followee did.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from influence.data.exposure import get_edge_buffer
from influence.data.point_in_time import (
    find_active_edges,
    find_active_edges_excluding,
    find_adoption_time,
    find_edge,
    find_user_range,
    get_degree_at,
    get_edge_range,
    prefetch_rows,
    sample_neighbors,
    select_most_recent,
)
from influence.data.tables import Tables
from influence.features.base import (
    MAX_AGE,
    MIN_AGE,
    TRAILING_WINDOWS,
    UNDATED_EDGE_AGE,
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    FeatureSettings,
    FolloweeRows,
    allocate_records,
    compute_age,
    compute_edge_age,
    is_same_as_previous,
)
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel

MAX_RELATIONS = 4  # most frequent relations (edge types), with a column each; the kernels name all four
MAX_FOLLOWEE_ROWS = 8  # latest active followees that get a row
MAX_AGGREGATED_FOLLOWEES = 32  # latest active followees that are aggregated
MAX_USER_ITEMS = 64  # latest items of the user that are looked up in a followee's history
FOLLOWEE_SAMPLE_SIZE = 32  # sampled followees of the user that are looked up among a followee's followees
MAX_PREFETCHED_NEIGHBORS = 128
EDGE_CACHE_SIZE = 512  # edges whose item-independent columns are cached for the same user's next queries
# The first argument of `FeatureColumn` is the offset c in the model's input, log(value + c).
FOLLOWEE_COLUMNS = {
    "exposure_age": FeatureColumn(MIN_AGE, "age of the followee's adoption of the item"),
    "user_adoptions_since": FeatureColumn(1, "number of the user's adoptions after the followee adopted the item"),
    "follow_through": FeatureColumn(0.02, "`times_followed` / (`adoptions` + 2)"),
    "quick_follow_through": FeatureColumn(
        0.02, "sum of 1 / (1 + delay) over the items counted in `times_followed`, divided by sqrt(`adoptions` + 2)"
    ),
    "shared_items": FeatureColumn(
        0.02,
        f"number of the user's latest {MAX_USER_ITEMS} items that the followee has adopted, divided by "
        "sqrt((the user's adoptions + 1) (`adoptions` + 1))",
    ),
    "shared_followees": FeatureColumn(0.02, "smoothed cosine similarity of the sets of accounts that the two follow"),
    "follows_back": FeatureColumn(0.5, "1 if the followee follows the user"),
    "weight": FeatureColumn(0, "weight of the edge to the followee"),
    **{
        f"relation_{rank}": FeatureColumn(0.5, f"1 if the edge's relation has rank {rank + 1} by edge count")
        for rank in range(MAX_RELATIONS)
    },
    "times_followed": FeatureColumn(
        1, f"number of the user's latest {MAX_USER_ITEMS} items that the followee adopted strictly earlier"
    ),
    "adoptions": FeatureColumn(1, "number of the followee's adoptions"),
    "followers": FeatureColumn(1, "number of the followee's followers"),
    "since_last": FeatureColumn(MIN_AGE, "age of the followee's latest adoption of any item"),
    "tie_age": FeatureColumn(MIN_AGE, "age of the edge to the followee"),
}
COLUMNS = {
    "active_followees": FeatureColumn(1, "number of followees who have adopted the item"),
    "active_share": FeatureColumn(0.01, "fraction of the followees who have adopted the item"),
    "active_followers": FeatureColumn(1, "number of followers who have adopted the item; 0 in an undirected graph"),
    **{
        f"within_{name}": FeatureColumn(1, f"number of exposures with an age below {TRAILING_WINDOWS[name]:g}")
        for name in ("quarter", "1", "4")
    },
    "since_last": FeatureColumn(MIN_AGE, "age of the latest exposure"),
    "since_first": FeatureColumn(MIN_AGE, "age of the first exposure"),
    "user_adoptions_since": FeatureColumn(1, "number of the user's adoptions after the latest exposure"),
    **{
        f"{name}_{aggregate}": FeatureColumn(0.02, f"{aggregate} of `{name}` over the aggregated followees")
        for name in ("follow_through", "shared_items", "shared_followees")
        for aggregate in ("sum", "max")
    },
    "recent_follow_through": FeatureColumn(
        0.02, "sum of `quick_follow_through` / (1 + `exposure_age`) over the aggregated followees"
    ),
    "narrow_exposures": FeatureColumn(0.02, "sum of 1 / sqrt(1 + `followers`) over the aggregated followees"),
    "choosy_exposures": FeatureColumn(
        0.02, "sum of 1 / ((1 + `exposure_age`) sqrt(1 + `adoptions`)) over the aggregated followees"
    ),
    "newest_tie": FeatureColumn(MIN_AGE, "age of the newest edge to an aggregated followee"),
    "mutual": FeatureColumn(1, "number of aggregated followees who follow the user"),
    "weight": FeatureColumn(0.01, "total weight of the edges to the aggregated followees"),
    **{
        f"relation_{rank}": FeatureColumn(1, f"sum of `relation_{rank}` over the aggregated followees")
        for rank in range(MAX_RELATIONS)
    },
}


class ExposureWorkspace(NamedTuple):
    """One thread's scratch arrays, including a direct-mapped cache with edge e in slot e % EDGE_CACHE_SIZE."""

    edge_buffer: np.ndarray  # output of `find_active_edges`: a row of edge indices and a row of adoption times
    neighbor_buffer: np.ndarray  # output of `sample_neighbors`
    relation_rank: np.ndarray  # see `compute_relation_ranks`
    cached_features: np.ndarray  # each slot's record of FOLLOWEE_COLUMNS
    cached_edge: np.ndarray  # each slot's edge index, or -1 if it is empty
    cached_time: np.ndarray  # the query time for which each slot was computed


def compute_relation_ranks(tables: Tables, settings: FeatureSettings) -> np.ndarray:
    """Map each of the graph's relation codes to its index in `settings.relations`, or to -1 if it is not there.

    The result has one extra entry, -1, which is read for edges without a relation (code -1).
    """
    rank_by_name = {name: rank for rank, name in enumerate(settings.relations)}
    ranks = [rank_by_name.get(name, -1) for name in tables.graph.relations]
    return np.array([*ranks, -1], np.int64)


def fill_features(request: FeatureRequest, out: np.ndarray) -> FolloweeRows:
    """Write raw values into the zero-initialized `out`, and return the rows of each query's latest active followees."""
    workspace = ExposureWorkspace(
        edge_buffer=get_edge_buffer(request.tables),
        neighbor_buffer=np.empty(FOLLOWEE_SAMPLE_SIZE, np.int32),
        relation_rank=compute_relation_ranks(request.tables, request.settings),
        cached_features=allocate_records(EDGE_CACHE_SIZE, FOLLOWEE_COLUMNS),
        cached_edge=np.full(EDGE_CACHE_SIZE, -1),
        cached_time=np.zeros(EDGE_CACHE_SIZE, np.int64),
    )
    row_counts = np.zeros(len(out), np.int64)
    followee_rows = np.empty(len(out) * MAX_FOLLOWEE_ROWS, workspace.cached_features.dtype)
    _fill_records(request.context, workspace, out, row_counts, followee_rows)
    return FolloweeRows(row_counts, followee_rows[: row_counts.sum()])


@bare_kernel
def _fill_records(
    context: FeatureContext,
    workspace: ExposureWorkspace,
    out: np.ndarray,
    row_counts: np.ndarray,
    followee_rows: np.ndarray,
) -> None:
    """Compute `COLUMNS` into `out`, and append `row_counts[query]` records per query to `followee_rows`."""
    queries, log, followees, followers, directed, horizon = context
    edge_buffer = workspace.edge_buffer
    edges = edge_buffer[0]
    exposure_times = edge_buffer[1]
    written_count = 0
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        if user >= 0 and not is_same_as_previous(queries.user, queries.time, query):
            for adjacency in (followees, followers):
                first_edge, last_edge = get_edge_range(adjacency, user)
                neighbors = adjacency.user[first_edge : min(last_edge, first_edge + MAX_PREFETCHED_NEIGHBORS)]
                prefetch_rows(log.user_offsets, log.lookup_item, neighbors)
        row.active_followers = find_active_edges(followers, log, user, item, time, edge_buffer) if directed else 0
        masked_followee = queries.masked_followee[query]  # An explanation treats this followee as a non-adopter.
        active_count = find_active_edges_excluding(followees, log, user, item, time, masked_followee, edge_buffer)
        oldest_age = 0.0
        for exposure in range(active_count):
            age = compute_age(exposure_times[exposure], time, horizon)
            oldest_age = max(oldest_age, age)
            row.within_quarter += age < 0.25  # branch-free counts
            row.within_1 += age < 1
            row.within_4 += age < 4
        row.since_last = MAX_AGE
        row.since_first = oldest_age if active_count else MAX_AGE
        row.newest_tie = UNDATED_EDGE_AGE
        if not active_count:
            continue

        row.active_followees = active_count
        row.active_share = active_count / get_degree_at(followees, user, time)
        start, stop = find_user_range(log, user, time)
        for rank in range(select_most_recent(edge_buffer, active_count, MAX_AGGREGATED_FOLLOWEES)):
            edge = edges[rank]
            slot = edge % EDGE_CACHE_SIZE
            followee_row = workspace.cached_features[slot]
            if workspace.cached_edge[slot] != edge or workspace.cached_time[slot] != time:
                workspace.cached_edge[slot] = edge
                workspace.cached_time[slot] = time
                _fill_edge_columns(context, workspace, user, edge, time, followee_row)
            exposure_time = exposure_times[rank]
            followee_row.exposure_age = compute_age(exposure_time, time, horizon)
            followee_row.user_adoptions_since = stop - find_upper_bound(log.user_time, start, stop, exposure_time)
            if rank == 0:
                row.since_last = followee_row.exposure_age
                row.user_adoptions_since = followee_row.user_adoptions_since
            if rank < MAX_FOLLOWEE_ROWS:
                followee_rows[written_count] = followee_row
                row_counts[query] = rank + 1
                written_count += 1
            _accumulate_followee(row, followee_row)


@inner_kernel
def _accumulate_followee(row: Any, followee_row: Any) -> None:
    """Add one record of `FOLLOWEE_COLUMNS` to the aggregates in a record of `COLUMNS`."""
    decay = 1 / (1 + followee_row.exposure_age)
    row.follow_through_sum += followee_row.follow_through
    row.follow_through_max = max(row.follow_through_max, followee_row.follow_through)
    row.shared_items_sum += followee_row.shared_items
    row.shared_items_max = max(row.shared_items_max, followee_row.shared_items)
    row.shared_followees_sum += followee_row.shared_followees
    row.shared_followees_max = max(row.shared_followees_max, followee_row.shared_followees)
    row.recent_follow_through += followee_row.quick_follow_through * decay
    row.narrow_exposures += 1 / math.sqrt(1 + followee_row.followers)
    row.choosy_exposures += decay / math.sqrt(1 + followee_row.adoptions)
    row.newest_tie = min(row.newest_tie, followee_row.tie_age)
    row.mutual += followee_row.follows_back
    row.weight += followee_row.weight
    row.relation_0 += followee_row.relation_0
    row.relation_1 += followee_row.relation_1
    row.relation_2 += followee_row.relation_2
    row.relation_3 += followee_row.relation_3


@inner_kernel
def _fill_edge_columns(
    context: FeatureContext, workspace: ExposureWorkspace, user: int, edge: int, time: int, row: Any
) -> None:
    """Compute the `FOLLOWEE_COLUMNS` that do not depend on the item, for one of the user's edges."""
    _, log, followees, followers, _, horizon = context
    followee = followees.user[edge]
    user_start, user_stop = find_user_range(log, user, time)
    followee_start, followee_stop = find_user_range(log, followee, time)
    followed_count = 0.0  # items that the user adopted after the followee
    delay_weighted_count = 0.0
    shared_item_count = 0.0
    for adoption in range(max(user_start, user_stop - MAX_USER_ITEMS), user_stop):
        followee_time = find_adoption_time(log, followee, log.user_item[adoption])  # MAX_TIME if never
        if followee_time <= time:
            shared_item_count += 1
        if followee_time < log.user_time[adoption]:
            followed_count += 1
            delay_weighted_count += horizon / (horizon + log.user_time[adoption] - followee_time)
    adoption_count = float(followee_stop - followee_start)
    row.adoptions = adoption_count
    row.times_followed = followed_count
    row.follow_through = followed_count / (adoption_count + 2)
    row.quick_follow_through = delay_weighted_count / math.sqrt(adoption_count + 2)
    row.shared_items = shared_item_count / math.sqrt((adoption_count + 1) * (user_stop - user_start + 1))

    degree = get_degree_at(followees, user, time)
    sample_size = sample_neighbors(followees, user, time, workspace.neighbor_buffer)
    shared_followee_count = 0.0
    for other_followee in workspace.neighbor_buffer[:sample_size]:
        if find_edge(followees, followee, other_followee, time) >= 0:
            shared_followee_count += 1
    shared_followee_count *= degree / sample_size  # extrapolate from the sample
    row.shared_followees = shared_followee_count / math.sqrt(degree * (get_degree_at(followees, followee, time) + 1))

    row.follows_back = find_edge(followers, user, followee, time) >= 0
    row.weight = followees.weight[edge] if len(followees.weight) else 1.0
    relation_rank = workspace.relation_rank[followees.relation[edge]] if len(followees.relation) else -1
    row.relation_0 = relation_rank == 0
    row.relation_1 = relation_rank == 1
    row.relation_2 = relation_rank == 2
    row.relation_3 = relation_rank == 3
    row.followers = get_degree_at(followers, followee, time)
    row.tie_age = compute_edge_age(followees, edge, time, horizon)
    row.since_last = compute_age(log.user_time[followee_stop - 1], time, horizon)


GROUP = FeatureGroup(
    "exposures",
    version=1,
    columns=COLUMNS,
    fill_features=fill_features,
    uses_graph=True,
    followee_columns=FOLLOWEE_COLUMNS,
)
