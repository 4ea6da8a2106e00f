"""Random draws of pairs that have had an event by a forecast time, with known probabilities.

The distribution is a mixture of sources. Each draws a random row from a trailing window of a log, and takes its pair.
"""

from dataclasses import dataclass

import numpy as np

from influence.data.log import EventLog
from influence.data.pair_history import count_pair_events
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.tasks.entity_sampler import MAX_LOOKBACK, sample_mixture

EVENT_SOURCE_WEIGHTS = {1: 0.2, 8: 0.25, 1000: 0.2}  # by the window's length in horizons
ADOPTION_SOURCE_WEIGHT = 0.35  # of a uniform draw among all adopted pairs


@dataclass(frozen=True, eq=False)
class _Source:
    log: EventLog
    lookback: int  # ticks
    weight: float

    def find_rows(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of `log.time` in the window before each time."""
        return np.searchsorted(self.log.time, times - self.lookback, "right"), np.searchsorted(
            self.log.time, times, "right"
        )


class RepeatSampler:
    """Draws pairs in favor of those with many recent events, as the top of a list has them."""

    def __init__(self, tables: Tables, horizon: int) -> None:
        self.sources = [
            _Source(tables.events, min(length * horizon, MAX_LOOKBACK), weight)
            for length, weight in EVENT_SOURCE_WEIGHTS.items()
        ]
        self.sources.append(_Source(tables.log, MAX_LOOKBACK, ADOPTION_SOURCE_WEIGHT))

    def sample_queries(self, times: np.ndarray, rng: np.random.Generator) -> Queries:
        """Return one query for each forecast time, except where the source that was drawn is empty."""
        weights = {source: source.weight for source in self.sources}
        chunks = [
            Queries.from_arrays(source.log.user[log_rows], source.log.item[log_rows], times[rows])
            for source, rows, log_rows in sample_mixture(weights, _Source.find_rows, times, rng)
        ]
        return Queries.from_chunks(chunks)

    def compute_probability(self, queries: Queries) -> np.ndarray:
        """Return the probability that `sample_queries` gives each pair at its time."""
        probability = np.zeros(len(queries.user))
        for source in self.sources:
            earlier_counts = count_pair_events(source.log, queries._replace(time=queries.time - source.lookback))
            starts, stops = source.find_rows(queries.time)
            counts = count_pair_events(source.log, queries) - earlier_counts
            probability += source.weight * counts / np.maximum(stops - starts, 1)
        return probability
