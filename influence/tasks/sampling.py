"""Weighted samples of (user, item, forecast time) triples, drawn without enumerating them.

A triple is positive if the pair has an event within the horizon after that time. Negatives have three sources:

- Exposures: uniform draws of a follower of someone who has adopted the item.
- Activity: independent draws of a user and an item that favor recently active ones, as the top of a list does.
- Repeats, if they are forecast: as many draws again, of pairs that have had an event.

A triple that all sources together are expected to draw n times is in the sample with probability `q = 1 - exp(-n)`,
and has the weight `1 / q`. If positives are kept at the rate `r`, the sample's log odds exceed the true ones by
`log(r / q)`. That is the instance's offset, which training adds to the model's logit.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from influence.data.constants import MIN_TIME
from influence.data.exposure import count_active_followees
from influence.data.first_seen import compute_item_launch_times, compute_user_first_seen_times
from influence.data.pair_history import compute_previous_event_times
from influence.data.point_in_time import find_item_range
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.tasks.entity_sampler import EntitySampler
from influence.tasks.instances import UNCONDITIONAL_STRATA, Instances, Stratum
from influence.tasks.repeat_sampler import RepeatSampler
from influence.tasks.target import Target

MAX_DRAWS_PER_EXPOSURE = 5  # beyond this, nearly every exposure is in the sample anyway


class SamplingBudget(NamedTuple):
    """Some sorted forecast times, and how many negatives to draw among them from each source."""

    times: np.ndarray
    exposure_draws: int
    activity_draws: int


class NegativeDraws(NamedTuple):
    """Drawn triples, which may still be duplicates, positives or no candidates."""

    queries: Queries
    per_exposure: float  # the expected number of draws of a triple, for each of its active followees


def get_headline_strata(tables: Tables | None) -> tuple[Stratum, ...]:
    """Return the strata that the splits are sized by and the headline metrics cover.

    For first adoptions on a graph, those are the exposed pairs, as in DeepInf. Otherwise they are all known pairs.
    """
    return (Stratum.EXPOSED,) if tables is None or (tables.has_graph and not tables.repeats) else UNCONDITIONAL_STRATA


class InstanceSampler:
    """Draws instances from tables.

    A user is a candidate once the tables know them. An item is one from a horizon before its first action.
    """

    def __init__(self, tables: Tables, horizon: int, target: Target) -> None:
        self.tables = tables
        self.horizon = horizon
        self.target = target
        self.log = target.get_events(tables)
        self.user_sampler = EntitySampler(self.log, "user", compute_user_first_seen_times(tables), horizon)
        self.item_sampler = EntitySampler(self.log, "item", compute_item_launch_times(tables), horizon)
        self.repeat_sampler = RepeatSampler(tables, horizon) if self.log is not tables.log else None

    @cached_property
    def previous_event_times(self) -> np.ndarray:
        """For each event, the time of the same pair's previous one, or `MIN_TIME`."""
        if self.repeat_sampler is None:
            return np.broadcast_to(MIN_TIME, self.log.time.shape)
        return compute_previous_event_times(self.log)

    def sample_positives(self, times: np.ndarray, max_count: int, rng: np.random.Generator) -> tuple[Queries, float]:
        """Return about `max_count` positives of known users at most, and the fraction of all those that they are.

        An event is one positive for each of the sorted forecast `times` within a horizon before it, unless the pair
        has another event in between.
        """
        start, stop = np.searchsorted(self.log.time, [times[0], times[-1] + self.horizon], "right")
        event_times = self.log.time[start:stop]
        earliest_times = np.maximum(event_times - self.horizon, self.previous_event_times[start:stop])
        events, forecast_times, fraction = sample_time_ranges(times, earliest_times, event_times, max_count, rng)
        positives = Queries.from_arrays(self.log.user[start + events], self.log.item[start + events], forecast_times)
        is_known_user = self.user_sampler.first_seen_time[positives.user] <= positives.time
        return positives.take(is_known_user), fraction

    def assign_strata(self, queries: Queries, active_counts: np.ndarray) -> np.ndarray:
        """Return each query's `Stratum`, given how many of the user's followees have adopted the item."""
        is_unlaunched = self.item_sampler.first_seen_time[queries.item] > queries.time
        return Stratum.from_masks(active_counts > 0, is_unlaunched, self.target.find_repeats(self.tables, queries))

    def sample_instances(
        self, budget: SamplingBudget, positives: Queries, positive_rates: np.ndarray, rng: np.random.Generator
    ) -> Instances:
        """Return `positives` followed by newly drawn negatives, with weights and offsets. The split is left at 0.

        Args:
            budget: The forecast times and the numbers of draws.
            positives: Sampled positives at those times.
            positive_rates: For each `Stratum`, the fraction of all positives that `positives` holds.
            rng: The source of randomness.
        """
        return self.build_instances(budget, positives, positive_rates, self.sample_draws(budget, rng))

    def sample_draws(self, budget: SamplingBudget, rng: np.random.Generator) -> NegativeDraws:
        """Draw from every source of negatives. This is the random part of `sample_instances`."""
        times = rng.choice(budget.times, budget.activity_draws)
        users = self.user_sampler.sample_ids(times, rng)
        items = self.item_sampler.sample_ids(times, rng)
        activity_draws = Queries.from_arrays(users, items, times).take((users >= 0) & (items >= 0))
        exposure_draws, draws_per_exposure = self._sample_exposures(budget.times, budget.exposure_draws, rng)
        draws = [activity_draws, exposure_draws]
        if self.repeat_sampler is not None:
            draws.append(self.repeat_sampler.sample_queries(times, rng))
        return NegativeDraws(Queries.from_chunks(draws), draws_per_exposure)

    def build_instances(
        self, budget: SamplingBudget, positives: Queries, positive_rates: np.ndarray, draws: NegativeDraws
    ) -> Instances:
        """Filter and weight the result of `sample_draws`. This is the deterministic part of `sample_instances`."""
        distinct_draws, _ = deduplicate_queries(draws.queries)
        queries = Queries.from_chunks([positives, distinct_draws.take(self.is_negative(distinct_draws))])
        labels = np.arange(len(queries.user)) < len(positives.user)

        active_counts = count_active_followees(self.tables, queries)
        probability = self.user_sampler.compute_probability(queries.user, queries.time)
        probability *= self.item_sampler.compute_probability(queries.item, queries.time)
        if self.repeat_sampler is not None:
            probability += self.repeat_sampler.compute_probability(queries)
        expected_draws = active_counts * draws.per_exposure + probability * budget.activity_draws / len(budget.times)
        strata = self.assign_strata(queries, active_counts)
        return Instances.from_sample(queries, labels, strata, positive_rates[strata], expected_draws)

    def sample_same_item_negatives(self, positives: Queries, draw_count: int, rng: np.random.Generator) -> Queries:
        """For each positive, draw up to `draw_count` negatives of the headline strata with its item and time."""
        if Stratum.UNEXPOSED in get_headline_strata(self.tables):
            draws = positives.take(np.repeat(np.arange(len(positives.user)), draw_count))
            known_counts = np.searchsorted(self.user_sampler.arrival_times, draws.time, "right")
            draws = draws._replace(user=self.user_sampler.arrival_order[rng.integers(known_counts)].astype(np.int32))
            return draws.take(self.is_negative(draws))
        log = self.tables.log
        follower_counts = np.diff(self.tables.graph.followers.start)
        cumulative_followers = np.append(0, np.cumsum(follower_counts[log.item_user]))
        cascades = zip(positives.item, positives.time, strict=True)
        ranges = np.repeat([find_item_range(log, item, time) for item, time in cascades], draw_count, axis=0)
        # Draw an adopter in proportion to their followers, and then one of those followers.
        points = rng.integers(cumulative_followers[ranges[:, 0]], cumulative_followers[ranges[:, 1]])
        adopters = log.item_user[np.searchsorted(cumulative_followers, points, "right") - 1]
        items = np.repeat(positives.item, draw_count)
        draws = self._sample_followers(adopters, items, np.repeat(positives.time, draw_count), rng)
        distinct_draws, inverse = deduplicate_queries(draws)
        active_counts = count_active_followees(self.tables, distinct_draws)[inverse]
        # A user who follows k adopters is drawn k times as often, and so is accepted with probability 1 / k.
        is_accepted = rng.random(len(active_counts)) * active_counts < 1
        return draws.take(self.is_negative(draws) & is_accepted)

    def is_negative(self, queries: Queries) -> np.ndarray:
        """Return bool [queries]: whether each is a candidate with no event within the horizon."""
        is_candidate = self.target.filter_candidates(self.tables, queries)
        return is_candidate & ~self.target.compute_labels(self.tables, queries, self.horizon)

    def _sample_exposures(self, times: np.ndarray, draw_count: int, rng: np.random.Generator) -> tuple[Queries, float]:
        """Draw (adoption, follower of the adopter, later forecast time) uniformly. Also return the draws per triple."""
        if not draw_count:
            return Queries.from_arrays(np.empty(0), 0, 0), 0.0
        log = self.tables.log
        first_time_indices = np.searchsorted(times, log.time)
        follower_counts = np.diff(self.tables.graph.followers.start)[log.user]
        cumulative_exposures = np.cumsum(follower_counts * (len(times) - first_time_indices), dtype=float)
        exposure_count = cumulative_exposures[-1]
        draw_count = int(min(draw_count, MAX_DRAWS_PER_EXPOSURE * exposure_count))
        rows = np.searchsorted(cumulative_exposures, np.sort(rng.random(draw_count)) * exposure_count, "right")
        drawn_times = times[rng.integers(first_time_indices[rows], len(times))]
        draws = self._sample_followers(log.user[rows], log.item[rows], drawn_times, rng)
        return draws, draw_count / max(exposure_count, 1)

    def _sample_followers(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray, rng: np.random.Generator
    ) -> Queries:
        """Return a query for a random follower of each user, unless that edge does not exist at the time."""
        followers = self.tables.graph.followers
        edges = rng.integers(followers.start[users], followers.start[users + 1])
        return Queries.from_arrays(followers.user[edges], items, times).take(followers.is_valid_at(edges, times))


def sample_systematically(count: int, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a fraction of `range(count)`, at equal steps from a random start."""
    return np.arange(rng.random() / fraction, count, 1 / fraction).astype(np.int64)


def sample_time_ranges(
    times: np.ndarray, starts: np.ndarray, stops: np.ndarray, max_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """Sample about `max_count` at most of all the pairs of a range [start, stop) and one of the sorted `times` in it.

    Returns:
        The index of each sampled pair's range, its time, and the fraction of all pairs that were sampled.
    """
    first_indices = np.searchsorted(times, starts)
    time_counts = np.maximum(np.searchsorted(times, stops) - first_indices, 0)
    # Number all pairs consecutively, range by range, and sample those numbers.
    offsets = np.cumsum(np.append(0, time_counts))
    fraction = min(1.0, max_count / max(offsets[-1], 1))
    numbers = sample_systematically(offsets[-1], fraction, rng)
    ranges = np.searchsorted(offsets, numbers, "right") - 1
    # Without a random rotation, equal steps could always select the same lead time.
    rotations = rng.integers(2**31, size=len(starts))
    return ranges, times[first_indices[ranges] + (numbers + rotations[ranges]) % time_counts[ranges]], fraction


def deduplicate_queries(queries: Queries) -> tuple[Queries, np.ndarray]:
    """Return each distinct triple once, and each query's index among those. A hub is drawn often, and is costly."""
    order = np.lexsort([queries.user, queries.item, queries.time])
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.any([np.diff(column[order]) != 0 for column in (queries.user, queries.item, queries.time)], 0)
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return queries.take(order[is_first]), inverse
