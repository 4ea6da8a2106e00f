"""Item-to-item collaborative filtering: the item's similarity to those that the user and the user's followees adopted.

The similarity of two items is the sum, over the users who adopted (acted on) both, of 1 / sqrt(that user's adoption
count), divided by the square root of the product of the two items' adopter counts. The recent-adopter similarity gives
more weight to the item's latest adopters. The sequence similarity gives more weight to pairs of adoptions that are
close in time and in order. Ages are measured in horizons (lengths of the prediction window). If repeats are
forecast, the queried user's items are those of their latest actions, repeats included.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from influence.data.log import EventLog
from influence.data.point_in_time import (
    find_item_range,
    find_user_range,
    get_degree_at,
    prefetch_rows,
    sample_neighbors,
)
from influence.data.tables import Tables
from influence.features.base import FeatureColumn, FeatureContext, FeatureGroup, FeatureRequest, is_same_as_previous
from influence.features.item_cache import ItemCache, use_item_cache
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel
from influence.runtime import get_scratch_array

MAX_ADOPTERS = 256  # latest adopters of the queried item
MAX_USER_ITEMS = 128  # latest items of each adopter, and of the queried user
MAX_FOLLOWEES = 32  # sampled followees
MAX_FOLLOWEE_ITEMS = 16  # latest items of each sampled followee
HALF_WEIGHT_RANK = 16  # in the recent-adopter similarity, an adopter with this many later adopters has weight 1/2
COLUMNS = {
    "likeness_sum": FeatureColumn(1e-3, f"sum of the item's similarities to the user's latest {MAX_USER_ITEMS} items"),
    "likeness_mean": FeatureColumn(1e-3, "mean similarity to the user's items"),
    "likeness_recent": FeatureColumn(1e-4, "`likeness_sum` with each adoption weighted by 1 / (1 + age)"),
    "likeness_max": FeatureColumn(1e-3, "maximum similarity to one of the user's items"),
    "likeness_last": FeatureColumn(1e-3, "similarity to the user's latest item"),
    "likeness_lift": FeatureColumn(
        1e-5, "`likeness_mean` normalized by the product of the adopter counts instead of its square root"
    ),
    "late_mean": FeatureColumn(1e-3, "mean recent-adopter similarity to the user's items"),
    "late_recent": FeatureColumn(
        1e-4, "sum of recent-adopter similarities to the user's items, weighted by 1 / (1 + age)"
    ),
    "sequence_recent": FeatureColumn(
        1e-4, "sum of sequence similarities to the user's items, weighted by 1 / (1 + age)"
    ),
    "sequence_last": FeatureColumn(1e-4, "sequence similarity to the user's latest item"),
    "followees_sum": FeatureColumn(1e-3, "`followees_mean` times the number of followees", "followee-tastes"),
    "followees_mean": FeatureColumn(
        1e-4,
        f"mean similarity to a followee's latest {MAX_FOLLOWEE_ITEMS} items, averaged over up to {MAX_FOLLOWEES} "
        "followees",
        "followee-tastes",
    ),
}
# The three similarities of an item to the queried one, and `scale`, 1 / sqrt(product of their adopter counts).
SIMILARITY_DTYPE = np.dtype([(name, np.float32) for name in ("base", "recent_adopter", "sequence", "scale")])


class CoadoptionWorkspace(NamedTuple):
    """One thread's scratch arrays. The two similarity arrays are all zeros before and after each kernel call."""

    item_similarity: np.ndarray  # SIMILARITY_DTYPE [items]: similarity to the queried item
    touched_items: np.ndarray  # indices of the nonzero entries of `item_similarity`
    followee_similarity: np.ndarray  # float32 [users]: cached mean similarity of a user's items; 0 if not computed
    touched_users: np.ndarray  # indices of the nonzero entries of `followee_similarity`
    neighbor_buffer: np.ndarray  # output of `sample_neighbors`; empty if the graph must not be read


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    tables = request.tables
    workspace = _get_workspace(tables, request.use_graph)
    with use_item_cache(request, GROUP.name, SIMILARITY_DTYPE, len(tables.items)) as cache:
        _fill_records(request.context, tables.events, workspace, cache, out)


def list_similar_items(tables: Tables, context: FeatureContext) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the items that are similar to each query's item.

    Returns:
        The offsets of each query's rows, each row's item, and float32 [rows, 3] with the three similarities.
    """
    offsets = np.zeros(len(context.queries.item) + 1, np.int64)
    capacity = (len(offsets) - 1) * min(len(tables.items), MAX_ADOPTERS * MAX_USER_ITEMS)
    items = np.empty(capacity, np.int32)
    similarities = np.empty((capacity, 3), np.float32)
    _write_similar_items(context, _get_workspace(tables, use_graph=False), offsets, items, similarities)
    return offsets, items, similarities


def _get_workspace(tables: Tables, use_graph: bool) -> CoadoptionWorkspace:
    user_count = len(tables.users)
    item_count = len(tables.items)
    return CoadoptionWorkspace(
        item_similarity=get_scratch_array("co-adoption item similarity", item_count, SIMILARITY_DTYPE),
        touched_items=get_scratch_array("listed items", item_count + 1, np.int32),
        followee_similarity=get_scratch_array("co-adoption followee similarity", user_count, np.float32),
        touched_users=get_scratch_array("listed users", user_count, np.int32),
        neighbor_buffer=np.empty(MAX_FOLLOWEES if use_graph else 0, np.int32),
    )


@bare_kernel
def _write_similar_items(
    context: FeatureContext, workspace: CoadoptionWorkspace, offsets: np.ndarray, items: np.ndarray, values: np.ndarray
) -> None:
    queries = context.queries
    row = 0
    for query in range(len(queries.item)):
        touched_count = _compute_item_similarities(context, queries.item[query], queries.time[query], workspace)
        for item in workspace.touched_items[:touched_count]:
            items[row] = item
            values[row, 0] = workspace.item_similarity[item].base
            values[row, 1] = workspace.item_similarity[item].recent_adopter
            values[row, 2] = workspace.item_similarity[item].sequence
            row += 1
        offsets[query + 1] = row
        _clear_workspace(workspace, touched_count, 0)


@bare_kernel
def _fill_records(
    context: FeatureContext, events: EventLog, workspace: CoadoptionWorkspace, cache: ItemCache, out: np.ndarray
) -> None:
    """Compute `COLUMNS`. Consecutive queries with the same item and time share the similarities in `workspace`."""
    queries, log, followees, _, _, horizon = context
    touched_item_count = 0
    touched_user_count = 0
    similarities = workspace.item_similarity
    for query in range(len(out)):
        row = out[query]
        user = queries.user[query]
        time = queries.time[query]
        if not is_same_as_previous(queries.item, queries.time, query):
            _clear_workspace(workspace, touched_item_count, touched_user_count)
            touched_item_count = 0
            touched_user_count = 0
            item = queries.item[query]
            is_cacheable = 0 <= item < len(cache.is_filled)
            if is_cacheable and cache.is_filled[item]:
                similarities = cache.values[item]
            else:
                touched_item_count = _compute_item_similarities(context, item, time, workspace)
                similarities = workspace.item_similarity
                if is_cacheable:
                    for other_item in range(len(similarities)):
                        cache.values[item, other_item] = similarities[other_item]

        sample_size = sample_neighbors(followees, user, time, workspace.neighbor_buffer)
        prefetch_rows(log.user_offsets, log.user_time, workspace.neighbor_buffer[:sample_size])
        prefetch_rows(log.user_offsets, log.user_item, workspace.neighbor_buffer[:sample_size])
        _fill_user_columns(events, similarities, user, time, horizon, row)
        sample_sum = 0.0
        for followee in workspace.neighbor_buffer[:sample_size]:
            if workspace.followee_similarity[followee] == 0:
                start, stop = find_user_range(log, followee, time)
                followee_sum = 1e-20  # nonzero, which marks the cache entry as computed
                for adoption in range(max(start, stop - MAX_FOLLOWEE_ITEMS), stop):
                    followee_sum += similarities[np.uint32(log.user_item[np.uint64(adoption)])].base
                workspace.followee_similarity[followee] = followee_sum / max(min(stop - start, MAX_FOLLOWEE_ITEMS), 1)
                workspace.touched_users[touched_user_count] = followee
                touched_user_count += 1
            sample_sum += workspace.followee_similarity[followee]
        if sample_size:
            row.followees_sum = sample_sum * get_degree_at(followees, user, time) / sample_size
            row.followees_mean = sample_sum / sample_size
    _clear_workspace(workspace, touched_item_count, touched_user_count)


@inner_kernel
def _fill_user_columns(log: EventLog, similarities: np.ndarray, user: int, time: int, horizon: int, row: Any) -> None:
    """Aggregate `similarities` over the user's latest items into `row`."""
    start, stop = find_user_range(log, user, time)
    base_sum = 0.0
    base_decayed_sum = 0.0
    base_max = 0.0
    lift_sum = 0.0
    recent_adopter_sum = 0.0
    recent_adopter_decayed_sum = 0.0
    sequence_decayed_sum = 0.0
    for adoption in range(max(start, stop - MAX_USER_ITEMS), stop):
        similarity = similarities[np.uint32(log.user_item[np.uint64(adoption)])]
        decay = horizon / (horizon + time - log.user_time[np.uint64(adoption)])
        base_sum += similarity.base
        base_decayed_sum += similarity.base * decay
        base_max = max(base_max, similarity.base)
        lift_sum += np.float64(similarity.base) * similarity.scale
        sequence_decayed_sum += similarity.sequence * decay
        recent_adopter_sum += similarity.recent_adopter
        recent_adopter_decayed_sum += similarity.recent_adopter * decay
    if stop > start:
        count = min(stop - start, MAX_USER_ITEMS)
        latest = similarities[log.user_item[stop - 1]]
        row.likeness_sum = base_sum
        row.likeness_mean = base_sum / count
        row.likeness_recent = base_decayed_sum
        row.likeness_max = base_max
        row.likeness_last = latest.base
        row.likeness_lift = lift_sum / count
        row.late_mean = recent_adopter_sum / count
        row.late_recent = recent_adopter_decayed_sum
        row.sequence_recent = sequence_decayed_sum
        row.sequence_last = latest.sequence


@inner_kernel
def _compute_item_similarities(context: FeatureContext, item: int, time: int, workspace: CoadoptionWorkspace) -> int:
    """Fill `workspace.item_similarity` for `item`, and return the number of items with a nonzero similarity."""
    log = context.log
    horizon = context.horizon
    touched_count = 0
    item_start, item_stop = find_item_range(log, item, time)
    recent_start = max(item_start, item_stop - MAX_ADOPTERS)
    adopters = log.item_user[recent_start:item_stop]
    prefetch_rows(log.user_offsets, log.user_time, adopters)
    prefetch_rows(log.user_offsets, log.user_item, adopters)
    for adoption in range(recent_start, item_stop):
        start, stop = find_user_range(log, log.item_user[adoption], time)
        # The index of this adoption in the adopter's own history.
        own_index = find_upper_bound(log.user_time, start, stop, log.item_time[adoption] - 1)
        adopter_weight = 1 / math.sqrt(stop - start)
        later_adopter_count = item_stop - 1 - adoption
        rank_weight = HALF_WEIGHT_RANK / (HALF_WEIGHT_RANK + later_adopter_count)
        adoption_time = log.item_time[adoption]
        # Unsigned indices need no wraparound check, and always writing the touched item avoids a branch.
        for other_index in range(max(start, stop - MAX_USER_ITEMS), stop):
            other_item = np.uint32(log.user_item[np.uint64(other_index)])
            similarity = workspace.item_similarity[other_item]
            workspace.touched_items[np.uint64(touched_count)] = other_item
            touched_count += similarity.base == 0
            time_distance = abs(log.user_time[np.uint64(other_index)] - adoption_time)
            distance = (horizon + time_distance) * (1.0 + abs(other_index - own_index))
            similarity.base += adopter_weight
            similarity.recent_adopter += adopter_weight * rank_weight
            # An item adopted before the queried one counts twice as much as one adopted after it.
            similarity.sequence += horizon / distance * (1.0 if other_index < own_index else 0.5)
    for other_item in workspace.touched_items[:touched_count]:
        start, stop = find_item_range(log, other_item, time)
        similarity = workspace.item_similarity[np.uint32(other_item)]
        if other_item == item:
            similarity.base = similarity.recent_adopter = similarity.sequence = 0
        similarity.scale = 1 / math.sqrt((stop - start) * min(item_stop - item_start, MAX_ADOPTERS))
        similarity.base *= similarity.scale
        similarity.sequence *= similarity.scale
        similarity.recent_adopter /= math.sqrt(stop - start)
    return touched_count


@inner_kernel
def _clear_workspace(workspace: CoadoptionWorkspace, touched_item_count: int, touched_user_count: int) -> None:
    """Reset the touched entries of the two similarity arrays to zero."""
    for item in workspace.touched_items[:touched_item_count]:
        similarity = workspace.item_similarity[np.uint32(item)]
        similarity.base = 0
        similarity.recent_adopter = 0
        similarity.sequence = 0
        similarity.scale = 0
    for user in workspace.touched_users[:touched_user_count]:
        workspace.followee_similarity[user] = 0


GROUP = FeatureGroup("co-adoption", 1, COLUMNS, fill_features, sort_key="item")
