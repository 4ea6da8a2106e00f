"""The instances of the `forecast` protocol: how a budget is shared among kinds of instance, and the split by time.

An instance is a user, an item and a forecast time, labeled by what happens in the window of one horizon after that
time. It is exposed if the user follows someone who has already adopted the item.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from influence.data.exposure import count_active_followees
from influence.data.queries import Queries
from influence.errors import ValidationError
from influence.runtime import map_in_parallel
from influence.tasks.arrivals import sample_arrival_instances
from influence.tasks.instances import ARRIVAL_STRATA, Instances, Split, Stratum
from influence.tasks.sampling import InstanceSampler, SamplingBudget, get_headline_strata, sample_systematically


class BudgetShares(NamedTuple):
    """The largest fractions of the budget for the positives of each stratum, and for each source of negatives."""

    positives: dict[Stratum, float]
    exposure_draws: float
    activity_draws: float  # with repeats, as many pairs with a history are drawn too


# By whether there is a graph, and whether repeats are forecast.
BUDGET_SHARES = {
    (True, False): BudgetShares({Stratum.UNEXPOSED: 0.15, Stratum.EXPOSED: 0.11, Stratum.LAUNCH: 0.04}, 0.35, 0.45),
    (False, False): BudgetShares({Stratum.UNEXPOSED: 0.26, Stratum.LAUNCH: 0.04}, 0, 0.7),
    (True, True): BudgetShares(
        {Stratum.UNEXPOSED: 0.07, Stratum.EXPOSED: 0.05, Stratum.LAUNCH: 0.02, Stratum.REPEAT: 0.2}, 0.1, 0.35
    ),
    (False, True): BudgetShares({Stratum.UNEXPOSED: 0.12, Stratum.LAUNCH: 0.02, Stratum.REPEAT: 0.2}, 0, 0.4),
}
ARRIVAL_POSITIVE_FRACTION = 0.03
MAX_NEGATIVES_PER_POSITIVE = 30  # from each source
PERIOD_COUNT = 8  # periods with equally many positives, which get equally many negatives
HOLDOUT_PERCENT = 15  # of the positives in the headline strata, in validation and again in the test
CALIBRATION_DIVISOR = 6  # the calibration split gets a sixth as many negatives as all the others together
SAME_ITEM_POSITIVES = 3000  # at most this many test positives are compared with other users for their item
SAME_ITEM_DRAWS = 8
TOO_FEW_EVENTS_HINT = "A positive is a known user's action within the horizon: give a longer log or another `horizon`"
TOO_FEW_EXPOSED_HINT = (
    "A positive is an adoption within the horizon by a user whose followee had adopted earlier: "
    "give a longer log or another `horizon`, and check the edges' direction (or give `undirected=True`)"
)


@dataclass(frozen=True)
class ForecastWindows:
    """The sorted forecast times, and the `Split` of each one's label window (time, time + horizon]. All in ticks."""

    time: np.ndarray
    split: np.ndarray
    horizon: int


def sample_forecast_instances(
    sampler: InstanceSampler, times: np.ndarray, budget: int, rng: np.random.Generator, only_test: bool = False
) -> tuple[Instances, ForecastWindows]:
    """Draw instances, and split them in time order with 70%, 15% and 15% of the positives in the headline strata.

    Args:
        sampler: The sampler for the tables and the horizon.
        times: The sorted forecast times.
        budget: About how many instances to draw at most.
        rng: The source of randomness.
        only_test: Whether to put every instance in the test split.

    Raises:
        ValidationError: If a split has too few positives or negatives.
    """
    tables = sampler.tables
    horizon = sampler.horizon
    source = f"{tables.source_names.get('actions')} with a horizon of {tables.time_encoding.format_duration(horizon)}"
    positives, sampled_fraction = sampler.sample_positives(times, 4 * budget, rng)
    strata = sampler.assign_strata(positives, count_active_followees(tables, positives, max_count=1))
    headline_strata = get_headline_strata(tables)
    headline_times = np.sort(positives.time[np.isin(strata, headline_strata)])
    hint = TOO_FEW_EVENTS_HINT if Stratum.UNEXPOSED in headline_strata else TOO_FEW_EXPOSED_HINT
    if not len(headline_times):
        raise ValidationError(f"{source} leaves no positives. {hint}")
    splits = np.full(len(times), Split.TEST) if only_test else _split_times(times, headline_times, horizon)

    shares = BUDGET_SHARES[tables.has_graph, tables.repeats]
    positives, kept_fractions = _subsample_positives(positives, strata, shares, budget, rng)
    positive_rates = kept_fractions * sampled_fraction
    exposure_draws = _count_negative_draws(shares.exposure_draws * budget, (strata == Stratum.EXPOSED).sum())
    activity_draws = _count_negative_draws(shares.activity_draws * budget, len(positives.time))
    quantile_times = np.quantile(positives.time, np.arange(1, PERIOD_COUNT) / PERIOD_COUNT)
    boundaries = np.unique([0, *np.searchsorted(times, quantile_times), len(times)])
    period_count = len(boundaries) - 1
    period_arguments = []
    for start, stop in pairwise(boundaries):
        period = SamplingBudget(times[start:stop], exposure_draws // period_count, activity_draws // period_count)
        is_in_period = (positives.time >= times[start]) & (positives.time <= times[stop - 1])
        period_arguments.append(
            (period, positives.take(is_in_period), positive_rates, sampler.sample_draws(period, rng))
        )
    chunks = map_in_parallel(lambda arguments: sampler.build_instances(*arguments), period_arguments)
    arrival_positives = max(int(ARRIVAL_POSITIVE_FRACTION * budget), 1)
    chunks.append(sample_arrival_instances(sampler, times, arrival_positives, rng))
    instances = Instances.from_chunks(chunks)
    instances = instances._replace(split=splits[np.searchsorted(times, instances.time)].astype(np.int8))
    instances.take(instances.is_in_strata(*headline_strata)).validate_label_counts(source, hint, only_test)

    chunks = [instances]
    is_test_positive = (instances.split == Split.TEST) & instances.label & ~instances.is_in_strata(*ARRIVAL_STRATA)
    test_positives = instances.take(is_test_positive)
    if not only_test:
        period = SamplingBudget(
            times[splits == Split.TEST], exposure_draws // CALIBRATION_DIVISOR, activity_draws // CALIBRATION_DIVISOR
        )
        for chunk in (
            sampler.sample_instances(period, test_positives.queries, positive_rates, rng),
            sample_arrival_instances(sampler, period.times, -(-arrival_positives // CALIBRATION_DIVISOR), rng),
        ):
            chunks.append(chunk._replace(split=np.full_like(chunk.split, Split.CALIBRATION)))
    rows = rng.permutation(np.flatnonzero(test_positives.is_in_strata(*headline_strata)))
    rows = rows[: min(SAME_ITEM_POSITIVES, budget // 100)]
    negatives = sampler.sample_same_item_negatives(test_positives.queries.take(rows), SAME_ITEM_DRAWS, rng)
    chunks.append(Instances.from_queries(negatives, np.zeros(len(negatives.user), bool), Split.SAME_ITEM))
    return Instances.from_chunks(chunks), ForecastWindows(times, splits, horizon)


def _subsample_positives(
    positives: Queries, strata: np.ndarray, shares: BudgetShares, budget: int, rng: np.random.Generator
) -> tuple[Queries, np.ndarray]:
    """Cut each stratum to its share of `budget`. Return the positives kept, and the fraction kept by stratum."""
    kept_fractions = np.ones(len(Stratum))
    kept_rows = []
    for stratum, budget_fraction in shares.positives.items():
        rows = np.flatnonzero(strata == stratum)
        kept_fractions[stratum] = min(1.0, budget_fraction * budget / max(len(rows), 1))
        kept_rows.append(rows[sample_systematically(len(rows), kept_fractions[stratum], rng)])
    return positives.take(np.concatenate(kept_rows)), kept_fractions


def _count_negative_draws(max_draws: float, positive_count: int) -> int:
    return int(min(max_draws, MAX_NEGATIVES_PER_POSITIVE * max(positive_count, 100)))


def _split_times(times: np.ndarray, positive_times: np.ndarray, horizon: int) -> np.ndarray:
    """Return each time's `Split`: the test comes last, and validation before it. No label window spans two splits."""
    holdout_count = max(len(positive_times) * HOLDOUT_PERCENT // 100, 1)
    test_start = positive_times[-holdout_count]
    count_before_test = np.searchsorted(positive_times, test_start - horizon, "right")
    validation_start = positive_times[max(count_before_test - holdout_count, 0)]
    is_test = times >= test_start
    is_validation = (times >= validation_start) & (times + horizon <= test_start)
    is_training = times + horizon <= validation_start
    return np.select([is_test, is_validation, is_training], [Split.TEST, Split.VALID, Split.TRAIN], Split.GAP)
