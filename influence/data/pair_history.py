"""Lookups of a (user, item) pair's events in a log that may have several for one pair. Times are in ticks."""

import numpy as np

from influence.data.constants import MAX_TIME, MIN_TIME
from influence.data.log import EventLog, argsort_times
from influence.data.point_in_time import find_pair_range, get_user_rows
from influence.data.queries import Queries
from influence.kernels import bare_kernel
from influence.runtime import run_in_parallel


def find_next_event_times(log: EventLog, queries: Queries) -> np.ndarray:
    """Return int64 [queries]: the time of each pair's first event after the query's time, or `MAX_TIME`."""
    times = np.full(len(queries.user), MAX_TIME)
    run_in_parallel(_fill_next_event_times, len(times), queries, log, times, min_chunk_size=16384)
    return times


def count_pair_events(log: EventLog, queries: Queries) -> np.ndarray:
    """Return int64 [queries]: how many events each pair has up to the query's time."""
    counts = np.zeros(len(queries.user), np.int64)
    run_in_parallel(_fill_event_counts, len(counts), queries, log, counts, min_chunk_size=16384)
    return counts


def compute_previous_event_times(log: EventLog) -> np.ndarray:
    """Return, for each row of `log.time`, the time of the same pair's previous event, or `MIN_TIME`."""
    previous_times = np.roll(log.lookup_time, 1)
    previous_times[np.diff(log.lookup_item, prepend=-1) != 0] = MIN_TIME
    previous_times[log.user_offsets[:-1][np.diff(log.user_offsets) > 0]] = MIN_TIME
    return previous_times[argsort_times(log.lookup_time)]


@bare_kernel
def _fill_next_event_times(start: int, stop: int, queries: Queries, log: EventLog, times: np.ndarray) -> None:
    for row in range(start, stop):
        user = queries.user[row]
        if user >= 0:
            _, index = find_pair_range(log, user, queries.item[row], queries.time[row])
            if index < get_user_rows(log, user)[1] and log.lookup_item[index] == queries.item[row]:
                times[row] = log.lookup_time[index]


@bare_kernel
def _fill_event_counts(start: int, stop: int, queries: Queries, log: EventLog, counts: np.ndarray) -> None:
    for row in range(start, stop):
        pair_start, pair_stop = find_pair_range(log, queries.user[row], queries.item[row], queries.time[row])
        counts[row] = pair_stop - pair_start
