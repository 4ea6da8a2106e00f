"""Random draws of users or items at a forecast time, in favor of recently active ones, with known probabilities.

The distribution is a mixture of sources. A numeric source `k` draws a random adoption from the last `k` horizons and
takes its user or item. The two named sources draw uniformly by the time at which each was first seen.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from influence.data.log import EventLog
from influence.data.point_in_time import find_item_range, find_user_range
from influence.data.tables import Entity
from influence.kernels import bare_kernel

Source = float | str
SourceT = TypeVar("SourceT")
UNIFORM_SOURCE = "uniform"  # among all that are known at the forecast time
LAUNCH_SOURCE = "launch"  # among the items that are first seen within the horizon after it
SOURCE_WEIGHTS: dict[Entity, dict[Source, float]] = {
    "user": {UNIFORM_SOURCE: 0.25, 0.5: 0.2, 4: 0.3, 1000: 0.25},
    "item": {UNIFORM_SOURCE: 0.15, 0.25: 0.25, 1: 0.25, 8: 0.3, LAUNCH_SOURCE: 0.05},
}
MAX_LOOKBACK = 2**61  # ticks; keeps `time - lookback` within int64


def sample_mixture(
    source_weights: Mapping[SourceT, float],
    find_pool_range: Callable[[SourceT, np.ndarray], tuple[np.ndarray, np.ndarray]],
    times: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[SourceT, np.ndarray, np.ndarray]]:
    """For each forecast time, draw a source by weight, and then a uniform row of that source's pool.

    Args:
        source_weights: The probability of each source.
        find_pool_range: Returns a source's range of rows [start, stop) at each of some times.
        times: The forecast times.
        rng: The source of randomness.

    Yields:
        Each source, the indices into `times` that drew it and found its range not empty, and their pool rows.
    """
    source_numbers = rng.choice(len(source_weights), len(times), p=[*source_weights.values()])
    for number, source in enumerate(source_weights):
        rows = np.flatnonzero(source_numbers == number)
        starts, stops = find_pool_range(source, times[rows])
        has_rows = stops > starts
        yield source, rows[has_rows], rng.integers(starts[has_rows], stops[has_rows])


class EntitySampler:
    """Draws the users or the items of a log."""

    def __init__(self, log: EventLog, entity: Entity, first_seen_time: np.ndarray, horizon: int) -> None:
        """`first_seen_time` has an entry for each user or item. It and `horizon` are in ticks."""
        self.log = log
        self.entity = entity
        self.first_seen_time = first_seen_time
        self.horizon = horizon
        self.source_weights = SOURCE_WEIGHTS[entity]
        self.arrival_order = np.argsort(first_seen_time, kind="stable")
        self.arrival_times = first_seen_time[self.arrival_order]

    def sample_ids(self, times: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one index for each forecast time, or -1 where the source that was drawn is empty."""
        indices = np.full(len(times), -1)
        adoption_indices = self.log.user if self.entity == "user" else self.log.item
        for source, rows, pool_rows in sample_mixture(self.source_weights, self._find_pool_range, times, rng):
            pool = self.arrival_order if isinstance(source, str) else adoption_indices
            indices[rows] = pool[pool_rows]
        return indices

    def compute_probability(self, indices: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the probability that `sample_ids` gives each index at its time."""
        probability = np.zeros(len(indices))
        distinct_times, time_indices = np.unique(times, return_inverse=True)
        first_seen = self.first_seen_time[indices]
        for source, weight in self.source_weights.items():
            start_times, end_times = self._get_period(source, times)
            if source == UNIFORM_SOURCE:
                occurrences = first_seen <= end_times
            elif source == LAUNCH_SOURCE:
                occurrences = (first_seen > start_times) & (first_seen <= end_times)
            else:
                occurrences = self.count_adoptions(indices, start_times, end_times)
            starts, stops = self._find_pool_range(source, distinct_times)
            probability += weight * occurrences / np.maximum(stops - starts, 1)[time_indices]
        return probability

    def count_adoptions(self, indices: np.ndarray, start_times: np.ndarray, end_times: np.ndarray) -> np.ndarray:
        """Return how many adoptions each user or item has in (start time, end time], as float64."""
        counts = np.empty(len(indices))
        is_user = self.entity == "user"
        _count_adoptions(self.log, is_user, indices.astype(np.int32), start_times.copy(), end_times.copy(), counts)
        return counts

    def _get_period(self, source: Source, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the period (start, end] that a source draws from at each forecast time."""
        if source == LAUNCH_SOURCE:
            return times, times + self.horizon
        if isinstance(source, str):
            return np.full(len(times), np.iinfo(np.int64).min), times
        return times - min(int(source * self.horizon), MAX_LOOKBACK), times

    def _find_pool_range(self, source: Source, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return that period as a range of rows: of `arrival_order` for a named source, and otherwise of the log."""
        start_times, end_times = self._get_period(source, times)
        pool_times = self.arrival_times if isinstance(source, str) else self.log.time
        stops = np.searchsorted(pool_times, end_times, "right")
        if source == UNIFORM_SOURCE:
            return np.zeros(len(times), np.int64), stops
        return np.searchsorted(pool_times, start_times, "right"), stops


@bare_kernel
def _count_adoptions(
    log: EventLog,
    is_user: bool,
    indices: np.ndarray,
    start_times: np.ndarray,
    end_times: np.ndarray,
    counts: np.ndarray,
) -> None:
    for row in range(len(indices)):
        if is_user:
            _, start = find_user_range(log, indices[row], start_times[row])
            _, stop = find_user_range(log, indices[row], end_times[row])
        else:
            _, start = find_item_range(log, indices[row], start_times[row])
            _, stop = find_item_range(log, indices[row], end_times[row])
        counts[row] = stop - start
