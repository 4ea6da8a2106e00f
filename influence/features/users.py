"""The user's adoption history: its volume, recency and time of day, and the state of the items when adopted.

An adoption is a user's first action on an item. Ages and windows are measured in horizons (lengths of the prediction
window). An adoption's session weight is min(1, 2 * horizons since the user's previous adoption), so that a burst of
adoptions counts as about one session.
"""

import math

import numpy as np

from influence.data.point_in_time import find_item_range, find_user_range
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
from influence.kernels import bare_kernel

MAX_USER_ITEMS = 128  # latest adoptions in the session and decayed sums
MAX_PROFILED_ITEMS = 16  # latest adoptions whose items' histories are read
TIME_OF_DAY_CONCENTRATION = 6  # of the von Mises kernel that compares two times of day
COLUMNS = {
    "adoptions": FeatureColumn(1, "number of the user's adoptions"),
    **{
        f"within_{name}": FeatureColumn(1, f"number of the user's adoptions with an age below {length:g}")
        for name, length in TRAILING_WINDOWS.items()
    },
    "since_last": FeatureColumn(MIN_AGE, "age of the user's latest adoption"),
    "since_second_last": FeatureColumn(MIN_AGE, "age of the user's 2nd latest adoption"),
    "since_fourth_last": FeatureColumn(MIN_AGE, "age of the user's 4th latest adoption"),
    "since_first": FeatureColumn(MIN_AGE, "age of the user's first adoption"),
    "sessions": FeatureColumn(1, f"sum of the session weights of the latest {MAX_USER_ITEMS} adoptions"),
    "recent_sessions": FeatureColumn(0.02, "`sessions` with each adoption weighted by 1 / (1 + age / 2)"),
    "recent_adoptions": FeatureColumn(1e-3, f"sum of 1 / (1 + age / 2)^2 over the latest {MAX_USER_ITEMS} adoptions"),
    "sessions_at_this_hour": FeatureColumn(
        1, "sessions over 12 hours old, weighted by closeness in time of day to the middle of the prediction window"
    ),
    "share_at_this_hour": FeatureColumn(0.1, "`sessions_at_this_hour` / (`sessions` + 1)"),
    "usual_item_age": FeatureColumn(
        0, f"geometric mean age of the user's latest {MAX_PROFILED_ITEMS} items when the user adopted them"
    ),
    "usual_item_size": FeatureColumn(
        0, f"geometric mean adopter count of the user's latest {MAX_PROFILED_ITEMS} items when the user adopted them"
    ),
    "usual_item_pace": FeatureColumn(0, "`usual_item_size` counting only the adopters of the preceding horizon"),
}


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's raw values into `out`, one record per query."""
    _fill_records(request.context, request.settings.ticks_per_day, out)


@bare_kernel
def _fill_records(context: FeatureContext, ticks_per_day: int, out: np.ndarray) -> None:
    """Compute `COLUMNS`. Times are integer ticks; the time-of-day columns stay 0 if `ticks_per_day` is 0."""
    queries = context.queries
    log = context.log
    horizon = context.horizon
    times = log.user_time
    for query in range(len(out)):
        if is_same_as_previous(queries.user, queries.time, query):
            out[query] = out[query - 1]
            continue
        row = out[query]
        time = queries.time[query]
        start, stop = find_user_range(log, queries.user[query], time)
        count = stop - start
        row.adoptions = count
        row.within_sixteenth = count_in_window(times, start, stop, time, horizon / 16)
        row.within_quarter = count_in_window(times, start, stop, time, horizon / 4)
        row.within_1 = count_in_window(times, start, stop, time, horizon * 1.0)
        row.within_4 = count_in_window(times, start, stop, time, horizon * 4.0)
        row.within_16 = count_in_window(times, start, stop, time, horizon * 16.0)
        row.since_last = compute_age(times[stop - 1], time, horizon) if count >= 1 else MAX_AGE
        row.since_second_last = compute_age(times[stop - 2], time, horizon) if count >= 2 else MAX_AGE
        row.since_fourth_last = compute_age(times[stop - 4], time, horizon) if count >= 4 else MAX_AGE
        row.since_first = compute_age(times[start], time, horizon) if count >= 1 else MAX_AGE

        sessions = 0.0
        decayed_sessions = 0.0
        decayed_adoptions = 0.0
        same_hour_sessions = 0.0
        for adoption in range(max(start, stop - MAX_USER_ITEMS), stop):
            decay = 1 / (1 + (time - times[adoption]) / horizon / 2)
            weight = 1.0 if adoption == start else min(1.0, 2 * (times[adoption] - times[adoption - 1]) / horizon)
            sessions += weight
            decayed_sessions += weight * decay
            decayed_adoptions += decay**2
            if ticks_per_day and time - times[adoption] > ticks_per_day // 2:
                # The fraction of a day from the adoption's time of day to that of the prediction window's middle.
                phase = (time + horizon // 2 - times[adoption]) % ticks_per_day / ticks_per_day
                same_hour_sessions += weight * math.exp(TIME_OF_DAY_CONCENTRATION * (math.cos(2 * math.pi * phase) - 1))
        row.sessions = sessions
        row.recent_sessions = decayed_sessions
        row.recent_adoptions = decayed_adoptions
        row.sessions_at_this_hour = same_hour_sessions
        row.share_at_this_hour = same_hour_sessions / (sessions + 1)

        age_product = 1.0
        size_product = 1.0
        rate_product = 1.0
        for adoption in range(max(start, stop - MAX_PROFILED_ITEMS), stop):
            item_start, item_stop = find_item_range(log, log.user_item[adoption], times[adoption])
            age_product *= compute_age(log.item_time[item_start], times[adoption], horizon) + MIN_AGE
            size_product *= item_stop - item_start
            rate_product *= count_in_window(log.item_time, item_start, item_stop, times[adoption], horizon * 1.0)
        exponent = 1 / max(min(count, MAX_PROFILED_ITEMS), 1)
        row.usual_item_age = age_product**exponent
        row.usual_item_size = size_product**exponent
        row.usual_item_pace = rate_product**exponent


GROUP = FeatureGroup("user", 1, COLUMNS, fill_features, is_user_only=True)
