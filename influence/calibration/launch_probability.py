"""The probability that a new item or a new user is launched, which means its first action, within the horizon.

The model scores either as if its launch were certain. For one in the items table or the users table, that score is
multiplied by the recent launch rate of such listed ones. One that no table has yet is assumed to launch.
"""

from functools import cached_property

import numpy as np

from influence.data.first_seen import compute_listing_times, find_first_seen_times, find_listing_times
from influence.data.first_times import find_first_action_times
from influence.data.log import MAX_TIME
from influence.data.queries import Queries
from influence.data.tables import Entity, Tables

TRAILING_HORIZONS = 4  # over which launches are counted


class LaunchModel:
    """Launch rates of two groups of listed items, or users: those listed within the last horizon, and older ones."""

    def __init__(self, tables: Tables, horizon: int, entity: Entity = "item") -> None:
        self.tables = tables
        self.horizon = horizon
        self.entity = entity

    @cached_property
    def _rates(self) -> tuple["_LaunchRate", "_LaunchRate"]:
        """The rates of the recently listed ones and of the older ones."""
        listing_times = compute_listing_times(self.tables, self.entity)
        rows = np.flatnonzero(listing_times < MAX_TIME)
        listed = listing_times[rows]
        seen = find_first_seen_times(self.tables, self.entity, rows)
        near_launch = find_first_action_times(self.tables, self.entity, rows) - self.horizon
        return (
            _LaunchRate(listed, np.minimum(listed + self.horizon, seen), near_launch),
            _LaunchRate(listed + self.horizon, seen, near_launch),
        )

    def is_new(self, queries: Queries) -> np.ndarray:
        """Return bool [queries]: whether the item has no action yet, or the user no action, edge or dated row."""
        return find_first_seen_times(self.tables, self.entity, getattr(queries, self.entity)) > queries.time

    def is_listed(self, queries: Queries) -> np.ndarray:
        """Return bool [queries]: whether the item or user has a row in its table by the query's time."""
        return find_listing_times(self.tables, self.entity, getattr(queries, self.entity)) <= queries.time

    def compute_launch_probability(self, queries: Queries) -> np.ndarray:
        """Return the probability that each query's new item or user launches within the horizon after its time."""
        listing_times = find_listing_times(self.tables, self.entity, getattr(queries, self.entity))
        if (listing_times > queries.time).all():
            return np.ones(len(listing_times))
        recently_listed, long_listed = self._rates
        # [TRAILING_HORIZONS, queries]: earlier forecast times whose windows have ended
        past_times = queries.time - self.horizon * np.arange(1, TRAILING_HORIZONS + 1)[:, None]
        return np.select(
            [listing_times > queries.time, listing_times > queries.time - self.horizon],
            [1, recently_listed.estimate_rate(past_times)],
            long_listed.estimate_rate(past_times),
        )


class _LaunchRate:
    """Item k belongs to a group at the times [starts[k], ends[k]), and is about to launch from `near_launch[k]` on."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray, near_launch: np.ndarray) -> None:
        self.waiting = _Intervals(starts, ends)
        self.launching = _Intervals(np.maximum(starts, near_launch), ends)

    def estimate_rate(self, times: np.ndarray) -> np.ndarray:
        """Return the smoothed fraction of the group that was about to launch, pooled over each column of `times`."""
        return (self.launching.count_containing(times).sum(0) + 0.5) / (self.waiting.count_containing(times).sum(0) + 1)


class _Intervals:
    """Half-open intervals [start, end). Empty ones are dropped."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        self.starts = np.sort(starts[starts < ends])
        self.ends = np.sort(ends[starts < ends])

    def count_containing(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, times, "right") - np.searchsorted(self.ends, times, "right")
