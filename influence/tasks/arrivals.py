"""Instances of new users: those whose first action falls in the label window of a forecast time.

Their label is conditional on that first action, as an unlaunched item's is on its launch. Most of them are anonymous:
the model gets the user index -1, and so neither the edges nor the attributes that the tables may hold for the user.
"""

import numpy as np

from influence.data.first_seen import compute_first_action_times, compute_listing_times
from influence.data.queries import Queries
from influence.tasks.instances import Instances, Stratum
from influence.tasks.sampling import InstanceSampler, deduplicate_queries, sample_time_ranges

NEGATIVES_PER_POSITIVE = 3
MAX_SMALL_DATA_FACTOR = 8  # by which that ratio may grow if there are fewer positives than requested


def sample_arrival_instances(
    sampler: InstanceSampler, times: np.ndarray, max_positives: int, rng: np.random.Generator
) -> Instances:
    """Return weighted instances at the sorted forecast `times`, with about `max_positives` positives at most."""
    tables = sampler.tables
    log = sampler.log
    first_times = compute_first_action_times(tables, "user")
    rows = np.flatnonzero(log.time - sampler.horizon < first_times[log.user])
    starts = np.maximum(log.time[rows] - sampler.horizon, sampler.previous_event_times[rows])
    ranges, positive_times, fraction = sample_time_ranges(
        times, starts, first_times[log.user[rows]], max_positives, rng
    )
    positives = Queries.from_arrays(log.user[rows[ranges]], log.item[rows[ranges]], positive_times)

    # Negatives pair a uniform draw of (forecast time, user who arrives after it) with a draw of an item.
    first_indices = np.searchsorted(times, first_times - sampler.horizon)
    time_counts = np.searchsorted(times, first_times) - first_indices
    population = max(time_counts.sum(), 1)
    draw_count = NEGATIVES_PER_POSITIVE * min(max_positives, MAX_SMALL_DATA_FACTOR * len(positive_times))
    users = np.searchsorted(time_counts.cumsum(), rng.integers(population, size=draw_count), "right")
    draw_times = times[first_indices[users] + rng.integers(time_counts[users])]
    items = sampler.item_sampler.sample_ids(draw_times, rng)
    draws, _ = deduplicate_queries(Queries.from_arrays(users, items, draw_times).take(items >= 0))
    queries = Queries.from_chunks([positives, draws.take(sampler.is_negative(draws))])
    expected_draws = sampler.item_sampler.compute_probability(queries.item, queries.time) * draw_count / population

    # Half of the users whom only the users table knows keep their attributes, so that both cases are learned.
    is_listed = compute_listing_times(tables, "user")[queries.user] <= queries.time
    is_unseen = sampler.user_sampler.first_seen_time[queries.user] > queries.time
    keeps_attributes = is_listed & is_unseen & (tables.users.keys[queries.user] % 2 == 0)
    strata = np.where(keeps_attributes, Stratum.LISTED_ARRIVAL, Stratum.ANONYMOUS_ARRIVAL).astype(np.int8)
    labels = np.arange(len(strata)) < len(positive_times)
    return Instances.from_sample(queries, labels, strata, np.full(len(strata), fraction), expected_draws)
