"""Two-hop paths in the follower graph from the user, through a followee, to an adopter of the item.

An adopter is a user who has acted on the item, and u -> x means that u follows x. A path u -> x -> v to an adopter v
has the weight 1 / sqrt((1 + followees of x) * (1 + followers of v)). In a directed graph, the shared-followee paths
u -> x <- v are summed separately, with followees and followers swapped in the weight. Paths end at the item's latest
256 adopters and pass through a sample of up to 128 followees. Ages are measured in horizons (lengths of the prediction
window).
"""

import math
from typing import NamedTuple

import numpy as np

from influence.data.exposure import get_exposure_test_buffer
from influence.data.graph import AdjacencyIndex
from influence.data.point_in_time import find_item_range, get_degree_at, prefetch_rows, sample_neighbors, was_exposed
from influence.data.tables import Tables
from influence.features.base import FeatureColumn, FeatureContext, FeatureGroup, FeatureRequest, is_same_as_previous
from influence.features.item_cache import ItemCache, use_item_cache
from influence.kernels import bare_kernel, inner_kernel
from influence.runtime import get_scratch_array

MAX_ADOPTERS = 256  # latest adopters at which paths end
MAX_PROFILED_ADOPTERS = 16  # latest adopters whose follower count and own exposure are read
MAX_ADOPTER_NEIGHBORS = 256  # sampled edges of each adopter
MAX_FOLLOWEES = 128  # sampled followees of the user
# With at most this many queries for one item and time, path sums are computed only for those users' followees.
MAX_TARGETED_QUERIES = 64
ALL_USERS = -1  # in place of a target count: compute path sums for every intermediate user
PATH_FLAG = 1  # set for v if u -> x -> v for some x
SHARED_FOLLOWEE_FLAG = 2  # set for v if u -> x <- v for some x
MAX_FLAGGED_EDGES_PER_QUERY = 20_000  # budget of edges traversed to set the flags
COLUMNS = {
    "adopters_followers": FeatureColumn(
        0, f"geometric mean of (1 + number of followers) over the item's latest {MAX_PROFILED_ADOPTERS} adopters"
    ),
    "adopters_exposed": FeatureColumn(
        0.3, f"fraction of the item's latest {MAX_PROFILED_ADOPTERS} adopters who adopted after one of their followees"
    ),
    "paths_sum": FeatureColumn(1e-3, "estimated total weight of the paths from the user to adopters"),
    "paths_mean": FeatureColumn(1e-4, "path weight per followee, divided by sqrt(number of adopters)"),
    "paths_recent": FeatureColumn(
        1e-5, "path weight per followee, with each path multiplied by 1 / (1 + age of the adoption)"
    ),
    "paths_max": FeatureColumn(1e-3, "maximum total path weight through one followee"),
    "paths_share": FeatureColumn(0.05, "fraction of the followees who follow an adopter"),
    "shared_sum": FeatureColumn(1e-3, "estimated total weight of the shared-followee paths"),
    "shared_mean": FeatureColumn(1e-4, "shared-followee path weight per followee, divided by sqrt(number of adopters)"),
}
# Total weights through one intermediate user x: of the paths, of the age-weighted paths, and of shared-followee paths.
PATH_SUMS_DTYPE = np.dtype([(name, np.float32) for name in ("paths", "recent", "shared")])


class TwoHopWorkspace(NamedTuple):
    """One thread's scratch arrays. `path_sums` and `is_touched` are all zeros before and after each kernel call."""

    path_sums: np.ndarray  # PATH_SUMS_DTYPE [users]
    touched_users: np.ndarray  # indices of the entries of `path_sums` in use
    is_touched: np.ndarray  # bool [users]: membership in `touched_users`
    neighbor_buffer: np.ndarray  # output of `sample_neighbors`
    two_hop_flags: np.ndarray  # see `_compute_two_hop_flags`
    adopter_buffer: np.ndarray  # the adopters whose edges are prefetched


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    workspace = _get_workspace(request.tables, _compute_two_hop_flags(request))
    with use_item_cache(request, GROUP.name, np.float64, 2) as cache:
        _fill_records(request.context, workspace, get_exposure_test_buffer(request.tables), cache, out)


def list_path_sums(tables: Tables, context: FeatureContext) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the intermediate users of the paths to the adopters of each query's item.

    Returns:
        The offsets of each query's rows, each row's user, and float32 [rows, 3] with the fields of `PATH_SUMS_DTYPE`.
        `paths` and `shared` are divided by sqrt(number of adopters).
    """
    offsets = np.zeros(len(context.queries.item) + 1, np.int64)
    capacity = (len(offsets) - 1) * min(len(tables.users), 2 * MAX_ADOPTERS * MAX_ADOPTER_NEIGHBORS)
    users = np.empty(capacity, np.int32)
    sums = np.empty((capacity, 3), np.float32)
    _write_path_sums(context, _get_workspace(tables, np.empty(0, np.uint8)), offsets, users, sums)
    return offsets, users, sums


def _get_workspace(tables: Tables, two_hop_flags: np.ndarray) -> TwoHopWorkspace:
    user_count = len(tables.users)
    return TwoHopWorkspace(
        path_sums=get_scratch_array("two-hop path sums", user_count, PATH_SUMS_DTYPE),
        touched_users=get_scratch_array("listed users", user_count + 1, np.int32),
        is_touched=get_scratch_array("two-hop touched mask", user_count, np.bool_),
        neighbor_buffer=np.empty(MAX_ADOPTER_NEIGHBORS, np.int32),
        two_hop_flags=two_hop_flags,
        adopter_buffer=np.empty(MAX_ADOPTERS, np.int32),
    )


@bare_kernel
def _write_path_sums(
    context: FeatureContext, workspace: TwoHopWorkspace, offsets: np.ndarray, users: np.ndarray, values: np.ndarray
) -> None:
    queries = context.queries
    row = 0
    for query in range(len(queries.item)):
        start, stop = find_item_range(context.log, queries.item[query], queries.time[query])
        start = max(start, stop - MAX_ADOPTERS)
        touched_count = _accumulate_paths(context, start, stop, queries.time[query], workspace, np.int64(ALL_USERS))
        adopter_scale = 1 / math.sqrt(max(stop - start, 1))
        for user in workspace.touched_users[:touched_count]:
            users[row] = user
            values[row, 0] = workspace.path_sums[user].paths * adopter_scale
            values[row, 1] = workspace.path_sums[user].recent
            values[row, 2] = workspace.path_sums[user].shared * adopter_scale
            row += 1
        offsets[query + 1] = row
        _clear_workspace(workspace, touched_count)


def _compute_two_hop_flags(request: FeatureRequest) -> np.ndarray:
    """If all queries have the same user, flag the users who are two hops from that user at any time.

    Scoring many items for one user can then skip the unflagged adopters, which are the majority.

    Returns:
        uint8 [users] of `PATH_FLAG` and `SHARED_FOLLOWEE_FLAG` bits, or an empty array if flags do not apply or would
        cost too much.
    """
    query_users = request.context.queries.user
    if len(query_users) < 2 or query_users[0] < 0 or (query_users != query_users[0]).any():
        return np.empty(0, np.uint8)
    user = query_users[0]
    user_count = len(request.tables.users)
    followees = request.context.followees
    followers = request.context.followers
    intermediates = followees.user[followees.start[user] : followees.start[user + followees.stop_shift]]
    edge_count = sum(
        (adjacency.start[intermediates + adjacency.stop_shift] - adjacency.start[intermediates]).sum()
        for adjacency in (followees, followers)
    )
    clearing_cost = user_count // 64  # zeroing one cache line of flags costs about as much as one edge
    if edge_count + clearing_cost > MAX_FLAGGED_EDGES_PER_QUERY * len(query_users):
        return np.empty(0, np.uint8)
    flags = get_scratch_array("two-hop flags", user_count, np.uint8)
    flags[:] = 0
    _flag_neighbors(followees, intermediates, PATH_FLAG, flags)
    _flag_neighbors(followers, intermediates, SHARED_FOLLOWEE_FLAG, flags)
    return flags


@bare_kernel
def _flag_neighbors(adjacency: AdjacencyIndex, users: np.ndarray, flag: int, flags: np.ndarray) -> None:
    """Set the bit `flag` for every neighbor of `users`, regardless of edge times."""
    for user in users:
        for neighbor in adjacency.user[adjacency.start[user] : adjacency.start[user + adjacency.stop_shift]]:
            flags[np.uint32(neighbor)] |= flag


@bare_kernel
def _fill_records(
    context: FeatureContext, workspace: TwoHopWorkspace, exposure_buffer: np.ndarray, cache: ItemCache, out: np.ndarray
) -> None:
    """Compute `COLUMNS`. Consecutive queries with the same item and time share the path sums in `workspace`."""
    queries, log, followees, _, _, _ = context
    path_sums = workspace.path_sums
    touched_count = 0
    mean_followers = 1.0
    exposed_fraction = 0.0
    adopter_scale = 1.0
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        if not is_same_as_previous(queries.item, queries.time, query):
            _clear_workspace(workspace, touched_count)
            start, stop = find_item_range(log, item, time)
            target_count = _select_targets(context, query, workspace) if stop > start else 0
            recent_start = max(start, stop - MAX_ADOPTERS)
            touched_count = _accumulate_paths(context, recent_start, stop, time, workspace, target_count)
            is_cacheable = 0 <= item < len(cache.is_filled)
            if is_cacheable and cache.is_filled[item]:
                summary = (cache.values[item, 0], cache.values[item, 1])
            else:
                summary = _summarize_adopters(context, item, start, stop, time, exposure_buffer)
                if is_cacheable:
                    cache.values[item, 0], cache.values[item, 1] = summary
            mean_followers, exposed_fraction = summary
            adopter_scale = 1 / math.sqrt(max(stop - recent_start, 1))

        degree = get_degree_at(followees, user, time)
        sample_size = sample_neighbors(followees, user, time, workspace.neighbor_buffer[:MAX_FOLLOWEES])
        path_sum = 0.0
        decayed_sum = 0.0
        shared_sum = 0.0
        path_max = 0.0
        connected_count = 0.0
        for followee in workspace.neighbor_buffer[:sample_size]:
            sums = path_sums[followee]
            path_sum += sums.paths
            decayed_sum += sums.recent
            shared_sum += sums.shared
            path_max = max(path_max, sums.paths)
            connected_count += sums.paths > 0  # branch-free count
        sample_weight = 1 / max(sample_size, 1)
        row.adopters_followers = mean_followers
        row.adopters_exposed = exposed_fraction
        row.paths_sum = path_sum * sample_weight * degree
        row.paths_mean = path_sum * sample_weight * adopter_scale
        row.paths_recent = decayed_sum * sample_weight
        row.paths_max = path_max
        row.paths_share = connected_count * sample_weight
        row.shared_sum = shared_sum * sample_weight * degree
        row.shared_mean = shared_sum * sample_weight * adopter_scale
    _clear_workspace(workspace, touched_count)


@inner_kernel
def _summarize_adopters(
    context: FeatureContext, item: int, start: int, stop: int, time: int, exposure_buffer: np.ndarray
) -> tuple[float, float]:
    """Return `adopters_followers` and `adopters_exposed` for the adopters `log.item_user[start:stop]` of `item`."""
    _, log, followees, followers, _, _ = context
    follower_product = 1.0
    exposed_count = 0.0
    for adoption in range(max(start, stop - MAX_PROFILED_ADOPTERS), stop):
        adopter = log.item_user[adoption]
        follower_product *= 1 + get_degree_at(followers, adopter, time)
        if was_exposed(followees, log, adopter, item, log.item_time[adoption] - 1, time, exposure_buffer):
            exposed_count += 1
    adopter_count = max(min(stop - start, MAX_PROFILED_ADOPTERS), 1)
    return follower_product ** (1 / adopter_count), exposed_count / adopter_count


@inner_kernel
def _select_targets(context: FeatureContext, first_query: int, workspace: TwoHopWorkspace) -> int:
    """Mark as touched the sampled followees of the queries that share the item and time of `first_query`.

    Return their count, or `ALL_USERS` (marking none) if there are more than `MAX_TARGETED_QUERIES` such queries.
    """
    queries = context.queries
    stop = first_query + 1
    while stop < len(queries.user) and is_same_as_previous(queries.item, queries.time, stop):
        stop += 1
        if stop - first_query > MAX_TARGETED_QUERIES:
            return ALL_USERS
    time = queries.time[first_query]
    target_count = 0
    for user in queries.user[first_query:stop]:
        sample_size = sample_neighbors(context.followees, user, time, workspace.neighbor_buffer[:MAX_FOLLOWEES])
        for followee in workspace.neighbor_buffer[:sample_size]:
            target_count = _mark_touched(workspace, target_count, followee)
    return target_count


@inner_kernel
def _accumulate_paths(
    context: FeatureContext, start: int, stop: int, time: int, workspace: TwoHopWorkspace, target_count: int
) -> int:
    """Fill `workspace.path_sums` from the adopters `log.item_user[start:stop]`, and return the touched user count.

    `target_count` is the result of `_select_targets`.
    """
    _, log, followees, followers, directed, horizon = context
    path_sums, touched_users, _, neighbor_buffer, flags, _ = workspace
    if not target_count:
        return 0
    include_all = target_count == ALL_USERS
    touched_count = max(target_count, 0)
    _prefetch_adopter_edges(followers, log.item_user[start:stop], PATH_FLAG, workspace)
    _prefetch_adopter_edges(followees, log.item_user[start:stop], SHARED_FOLLOWEE_FLAG, workspace)
    for adoption in range(start, stop):
        adopter = log.item_user[adoption]
        if _may_have_path(flags, adopter, PATH_FLAG):
            decay = horizon / (horizon + time - log.item_time[adoption])
            weight = 1 / math.sqrt(1 + get_degree_at(followers, adopter, time))
            count = sample_neighbors(followers, adopter, time, neighbor_buffer)
            count, touched_count = _select_intermediates(workspace, count, touched_count, include_all)
            for user in neighbor_buffer[:count]:
                path_sums[np.uint32(user)].paths += weight
                path_sums[np.uint32(user)].recent += weight * decay
        if directed and _may_have_path(flags, adopter, SHARED_FOLLOWEE_FLAG):
            weight = 1 / math.sqrt(1 + get_degree_at(followees, adopter, time))
            count = sample_neighbors(followees, adopter, time, neighbor_buffer)
            count, touched_count = _select_intermediates(workspace, count, touched_count, include_all)
            for user in neighbor_buffer[:count]:
                path_sums[np.uint32(user)].shared += weight
    for user in touched_users[:touched_count]:
        degree_scale = 1 / math.sqrt(1 + get_degree_at(followees, user, time))
        path_sums[user].paths *= degree_scale
        path_sums[user].recent *= degree_scale
        path_sums[user].shared /= math.sqrt(1 + get_degree_at(followers, user, time))
    return touched_count


@inner_kernel
def _select_intermediates(
    workspace: TwoHopWorkspace, count: int, touched_count: int, include_all: bool
) -> tuple[int, int]:
    """Mark the first `count` users of `neighbor_buffer` as touched, or keep only those that are. Return both counts."""
    neighbors = workspace.neighbor_buffer
    if include_all:
        for user in neighbors[:count]:
            touched_count = _mark_touched(workspace, touched_count, user)
        return count, touched_count
    kept_count = 0
    for user in neighbors[:count]:  # a branch-free filter
        neighbors[np.uint64(kept_count)] = user
        kept_count += workspace.is_touched[np.uint32(user)]
    return kept_count, touched_count


@inner_kernel
def _may_have_path(flags: np.ndarray, adopter: int, flag: int) -> bool:
    """Return whether the adopter has the bit `flag`, or True if no flags were computed."""
    return len(flags) == 0 or (flags[adopter] & flag) > 0


@inner_kernel
def _prefetch_adopter_edges(
    adjacency: AdjacencyIndex, adopters: np.ndarray, flag: int, workspace: TwoHopWorkspace
) -> None:
    """Prefetch into the CPU cache the edges of the adopters that pass `_may_have_path`."""
    count = 0
    for adopter in adopters:
        workspace.adopter_buffer[count] = adopter
        count += _may_have_path(workspace.two_hop_flags, adopter, flag)  # branch-free filter
    prefetch_rows(adjacency.start, adjacency.user, workspace.adopter_buffer[:count])


@inner_kernel
def _mark_touched(workspace: TwoHopWorkspace, touched_count: int, user: int) -> int:
    """Append `user` to `workspace.touched_users` unless it is there, and return the new count."""
    is_new = not workspace.is_touched[np.uint32(user)]
    workspace.is_touched[np.uint32(user)] = True
    workspace.touched_users[np.uint64(touched_count)] = user  # Always writing avoids a branch.
    return touched_count + is_new


@inner_kernel
def _clear_workspace(workspace: TwoHopWorkspace, touched_count: int) -> None:
    """Reset the touched entries of `path_sums` and `is_touched` to zero."""
    for user in workspace.touched_users[:touched_count]:
        workspace.path_sums[user].paths = 0
        workspace.path_sums[user].recent = 0
        workspace.path_sums[user].shared = 0
        workspace.is_touched[user] = False


GROUP = FeatureGroup("two-hop", 1, COLUMNS, fill_features, uses_graph=True, sort_key="item")
