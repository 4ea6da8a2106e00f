"""The item's adoption history: its popularity, its trend, its recent adopters, and its timing relative to the user's.

An adoption is a user's first action on an item, and an item's launch is its first adoption. An item without adopters is
treated as launched at the query time. Ages and windows are measured in horizons (lengths of the prediction window).
"""

from typing import Any

import numpy as np

from influence.data.log import EventLog
from influence.data.point_in_time import find_item_range, find_user_range, get_launch_time
from influence.features.base import (
    MAX_AGE,
    MIN_AGE,
    TRAILING_WINDOWS,
    FeatureColumn,
    FeatureContext,
    FeatureGroup,
    FeatureRequest,
    compute_age,
    count_in_window,
    is_same_as_previous,
)
from influence.features.item_cache import ItemCache, use_item_cache
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel

MAX_ADOPTERS = 32  # latest adopters of the item whose histories are read
MAX_USER_ITEMS = 8  # latest items of the user whose launch times are compared
COLUMNS = {
    "adopters": FeatureColumn(1, "number of the item's adopters"),
    **{
        f"within_{name}": FeatureColumn(1, f"number of the item's adoptions with an age below {length:g}")
        for name, length in TRAILING_WINDOWS.items()
    },
    "since_last": FeatureColumn(MIN_AGE, "age of the item's latest adoption"),
    "since_fourth_last": FeatureColumn(MIN_AGE, "age of the 4th latest adoption, or of the first if there are fewer"),
    "since_sixteenth_last": FeatureColumn(
        MIN_AGE, "age of the 16th latest adoption, or of the first if there are fewer"
    ),
    "since_median": FeatureColumn(MIN_AGE, "age of the item's median adoption"),
    "since_first": FeatureColumn(MIN_AGE, "age of the item's launch"),
    **{
        f"share_within_{name}": FeatureColumn(
            0, f"(`within_{name}` + 1) / (number of adoptions of all items in the same window + 1)"
        )
        for name in ("quarter", "1", "4")
    },
    "quick_trend": FeatureColumn(0, "(`within_quarter` + 1) / (`within_1` + 1)"),
    "slow_trend": FeatureColumn(0, "(`within_1` + 1) / (`within_4` + 1)"),
    "first_timers": FeatureColumn(0.3, f"fraction of the latest {MAX_ADOPTERS} adopters who had no earlier adoption"),
    "adopters_experience": FeatureColumn(
        0, f"geometric mean of (1 + number of earlier adoptions) over the latest {MAX_ADOPTERS} adopters"
    ),
    "adopters_since_user_acted": FeatureColumn(
        0.3, "fraction of the item's adoptions that came after the user's latest adoption"
    ),
    "user_adoptions_since_launch": FeatureColumn(1, "number of the user's adoptions after the item's launch"),
    "user_adoptions_since_median": FeatureColumn(1, "number of the user's adoptions after the item's median adoption"),
    "usual_launch_gap": FeatureColumn(
        0, f"geometric mean time between the item's launch and those of the user's latest {MAX_USER_ITEMS} items"
    ),
    "least_launch_gap": FeatureColumn(
        0, f"minimum time between the item's launch and those of the user's latest {MAX_USER_ITEMS} items"
    ),
}


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    with use_item_cache(request, GROUP.name, out.dtype, 1) as cache:
        _fill_records(request.context, cache, out)


@bare_kernel
def _fill_records(context: FeatureContext, cache: ItemCache, out: np.ndarray) -> None:
    """Compute `COLUMNS`. Consecutive queries with the same item and time share the user-independent columns."""
    queries = context.queries
    log = context.log
    horizon = context.horizon
    item_start = 0
    item_stop = 0
    launch_time = 0
    median_time = 0
    for query in range(len(out)):
        row = out[query]
        time = queries.time[query]
        if is_same_as_previous(queries.item, queries.time, query):
            out[query] = out[query - 1]
        else:
            item = queries.item[query]
            item_start, item_stop = find_item_range(log, item, time)
            launch_time = time
            median_time = time
            if item_stop > item_start:
                launch_time = log.item_time[item_start]
                median_time = log.item_time[(item_start + item_stop) // 2]
            is_cacheable = 0 <= item < len(cache.is_filled)
            if is_cacheable and cache.is_filled[item]:
                out[query] = cache.values[item, 0]
            else:
                _fill_item_columns(log, item_start, item_stop, time, horizon, row)
                if is_cacheable:
                    cache.values[item, 0] = row

        start, stop = find_user_range(log, queries.user[query], time)
        row.adopters_since_user_acted = 1.0
        if stop > start and item_stop > item_start:
            later_count = item_stop - find_upper_bound(log.item_time, item_start, item_stop, log.user_time[stop - 1])
            row.adopters_since_user_acted = later_count / (item_stop - item_start)
        row.user_adoptions_since_launch = stop - find_upper_bound(log.user_time, start, stop, launch_time)
        row.user_adoptions_since_median = stop - find_upper_bound(log.user_time, start, stop, median_time)
        gap_product = 1.0
        min_gap = MAX_AGE
        for adoption in range(max(start, stop - MAX_USER_ITEMS), stop):
            other_launch_time = get_launch_time(log, log.user_item[adoption])
            gap = min(abs(other_launch_time - launch_time) / horizon + MIN_AGE, MAX_AGE)
            gap_product *= gap
            min_gap = min(min_gap, gap)
        row.usual_launch_gap = gap_product ** (1 / min(stop - start, MAX_USER_ITEMS)) if stop > start else MAX_AGE
        row.least_launch_gap = min_gap


@inner_kernel
def _fill_item_columns(log: EventLog, start: int, stop: int, time: int, horizon: int, row: Any) -> None:
    """Compute the user-independent columns of the item whose adoptions are `log.item_time[start:stop]`."""
    times = log.item_time
    row.adopters = stop - start
    row.within_sixteenth = count_in_window(times, start, stop, time, horizon / 16)
    row.within_quarter = count_in_window(times, start, stop, time, horizon / 4)
    row.within_1 = count_in_window(times, start, stop, time, horizon * 1.0)
    row.within_4 = count_in_window(times, start, stop, time, horizon * 4.0)
    row.within_16 = count_in_window(times, start, stop, time, horizon * 16.0)

    log_stop = find_upper_bound(log.time, 0, len(log.time), time)
    total_within_quarter = count_in_window(log.time, 0, log_stop, time, horizon / 4)
    total_within_1 = count_in_window(log.time, 0, log_stop, time, horizon * 1.0)
    total_within_4 = count_in_window(log.time, 0, log_stop, time, horizon * 4.0)
    row.share_within_quarter = (row.within_quarter + 1) / (total_within_quarter + 1)
    row.share_within_1 = (row.within_1 + 1) / (total_within_1 + 1)
    row.share_within_4 = (row.within_4 + 1) / (total_within_4 + 1)
    row.quick_trend = (row.within_quarter + 1.0) / (row.within_1 + 1.0)
    row.slow_trend = (row.within_1 + 1.0) / (row.within_4 + 1.0)
    if stop > start:
        row.since_last = compute_age(times[stop - 1], time, horizon)
        row.since_fourth_last = compute_age(times[max(stop - 4, start)], time, horizon)
        row.since_sixteenth_last = compute_age(times[max(stop - 16, start)], time, horizon)
        row.since_median = compute_age(times[(start + stop) // 2], time, horizon)
        row.since_first = compute_age(times[start], time, horizon)

    new_user_count = 0.0
    experience_product = 1.0
    for adoption in range(max(start, stop - MAX_ADOPTERS), stop):
        history_start, history_stop = find_user_range(log, log.item_user[adoption], times[adoption] - 1)
        if history_stop == history_start:
            new_user_count += 1
        experience_product *= 1 + history_stop - history_start
    adopter_count = max(min(stop - start, MAX_ADOPTERS), 1)
    row.first_timers = new_user_count / adopter_count
    row.adopters_experience = experience_product ** (1 / adopter_count)


GROUP = FeatureGroup("item", 1, COLUMNS, fill_features, sort_key="item")
