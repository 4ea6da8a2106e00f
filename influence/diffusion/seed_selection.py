"""Estimate the extra adopters that seed users would cause, and select the best seeds.

A *seed* is a user who is assumed to adopt an item at the forecast time. An *extra adopter* adopts within the horizon
(the forecast window) because of the seeds' cascade, and would not have adopted otherwise. `SeedSelector` estimates
that count by simulation, for a given seed set or for each user. `add_seed_effects` adds it to a forecast of adopter
counts, for the option `if_adopted`. Times are in ticks, the log's integer unit.
"""

import heapq
import logging

import numpy as np
import polars as pl

from influence.data.exposure import find_adoption_times
from influence.data.first_seen import compute_user_first_seen_times
from influence.data.graph import Graph
from influence.data.log import MAX_TIME
from influence.data.point_in_time import find_item_range
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.diffusion.cascade_simulation import (
    DELAY_QUANTILE_COUNT,
    HORIZON_STEPS,
    DiffusionParameters,
    compute_cumulative_susceptibility,
    estimate_individual_spread,
    estimate_uncovered_fraction,
    simulate_seed_set,
)
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.diffusion.persuasion import PersuasionModel, fit_persuasion
from influence.diffusion.shuffle_test import ShuffleTestResult, run_shuffle_test
from influence.errors import OptionError, ValidationError
from influence.inference.adopters import remove_adopters
from influence.inference.predictor import Predictor
from influence.retrieval.candidates import Candidates

logger = logging.getLogger("influence")

# Ranking has two passes. The coarse pass simulates a few truncated cascades for every user.
COARSE_SIMULATION_COUNT = 16
COARSE_MAX_ADOPTERS = 1000
# The refined pass, and the greedy selection, simulate complete cascades for the best users of the coarse pass.
REFINED_USER_COUNT = 2000
SIMULATION_COUNT = 256
MAX_SIMULATED_ADOPTIONS = 3e8  # the refined pass runs fewer simulations if its total adoptions would exceed this
MIN_SIMULATION_COUNT = 8
SPREAD_DECIMALS = 12  # spreads are compared at this precision, so that rounding errors do not decide the order

SCENARIO_SIMULATION_COUNT = 1024  # for the estimate of one given seed set
INTERVAL_COVERAGE = 0.8
MAX_RELATIVE_EFFECT_ERROR = 0.5  # limits the shuffle test's relative standard error in that interval

_EFFECT_SCHEMA = {
    "item": pl.String,
    "seeds": pl.Int64,
    "extra_adopters": pl.Float64,
    "extra_low": pl.Int64,
    "extra_high": pl.Int64,
}


class SeedSelector:
    """Simulates the cascades of seeds who adopt at `time`. Item index -1 denotes a new item, with a virality of 1.

    Attributes:
        predictor: Predicts which users are likely to adopt anything at `time`, and who would adopt without the seeds.
        time: The forecast time.
        persuasion_model: The estimated strength and delay of influence along edges.
        shuffle_result: The significance test for influence, whose `shrinkage_factor` multiplies every estimate.
        base_parameters: The simulation's parameters for a new item.
    """

    def __init__(self, predictor: Predictor, time: int) -> None:
        """Fit the diffusion model to the predictor's tables up to `time`, or take it from the predictor's cache.

        Raises:
            OptionError: If the run was trained under the paper protocol.
        """
        if not predictor.run.horizon:
            raise OptionError(
                "a run of `protocol='paper'` has no horizon to simulate cascades in: train under forecast"
            )
        predictor.tables.require_graph("simulating cascades")
        self.predictor = predictor
        self.time = time
        tables = predictor.tables
        cutoff_times, window_lengths = predictor.resolve_window(np.array([time]))
        cutoff_time = int(cutoff_times[0])
        window_length = int(window_lengths[0])
        shuffle_result, model = predictor.caches.derived.get_or_compute(
            (SeedSelector, cutoff_time), lambda: _estimate_influence(tables, predictor.run.horizon, cutoff_time)
        )
        self.shuffle_result = shuffle_result
        self.persuasion_model = model
        if not shuffle_result.is_significant:
            logger.warning("%s Every effect is taken to be 0.", shuffle_result.summary_text)

        graph = tables.graph.snapshot_at(time)
        in_window_probability = np.interp(window_length, model.delay_bin_edges, model.delay_cdf)
        self.base_parameters = DiffusionParameters(
            followers=graph.followers,
            cumulative_susceptibility=compute_cumulative_susceptibility(
                graph.followers, self._predict_susceptibility(graph)
            ),
            rate=model.persuasion * in_window_probability,
            log_rate_std=np.zeros(graph.user_count),
            delay_quantiles=_compute_delay_quantiles(model, window_length, in_window_probability),
            user_keys=tables.users.keys,
            adoption_value=np.ones(graph.user_count),
        )

    def estimate_extra_adopters(self, item: int, seeds: np.ndarray) -> tuple[float, int, int]:
        """Estimate the extra adopters that one seed set causes.

        Args:
            item: The item's index, or -1 for a new item.
            seeds: The indices of distinct users.

        Returns:
            The expected count, and the lower and upper bounds of an 80% prediction interval.
        """
        # Each user's persuasion has a squared coefficient of variation of 1 / its effective sample size.
        log_rate_std = np.sqrt(np.log1p(1 / self.persuasion_model.effective_sample_size))
        parameters = self._build_item_parameters(item)._replace(log_rate_std=log_rate_std)
        # The first pass finds the reachable users, so that the predictor scores only those.
        is_reached = np.zeros((1, len(log_rate_std)), bool)
        simulate_seed_set(parameters, seeds, SCENARIO_SIMULATION_COUNT, is_reached)
        self._subtract_organic_probability(parameters, item, np.flatnonzero(is_reached))
        spreads = simulate_seed_set(parameters, seeds, SCENARIO_SIMULATION_COUNT)

        # The overall strength of influence is uncertain too, with the relative error of the shuffle test's effect.
        result = self.shuffle_result
        relative_error = min(result.standard_error / max(result.effect, 1e-9), MAX_RELATIVE_EFFECT_ERROR)
        strength = np.random.default_rng(0).lognormal(-(relative_error**2) / 2, relative_error, len(spreads))
        low, high = np.quantile(spreads * strength, [(1 - INTERVAL_COVERAGE) / 2, (1 + INTERVAL_COVERAGE) / 2])
        # The test can miss real influence, so the upper bound is not shrunk.
        return float(spreads.mean() * result.shrinkage_factor), round(low * result.shrinkage_factor), round(high)

    def rank_influencers(self, item: int, users: np.ndarray, max_count: int, together: bool) -> pl.DataFrame:
        """Rank users by the extra adopters that each would cause as a seed.

        Args:
            item: The item's index, or -1 for a new item.
            users: The ascending indices of the eligible users. Those who have adopted `item` are skipped.
            max_count: The maximum number of rows.
            together: Whether to select a seed set greedily and report marginal gains, instead of scoring users alone.

        Returns:
            The columns `user` (ids) and `extra_adopters`, best first. The order is that before shrinkage, so it is
            informative even if every estimate shrinks to 0.
        """
        tables = self.predictor.tables
        parameters = self._build_item_parameters(item)
        self._subtract_organic_probability(parameters, item, np.flatnonzero(np.diff(tables.graph.followees.start)))
        users = users[parameters.adoption_value[users] >= 0]

        spreads = estimate_individual_spread(parameters, users, COARSE_SIMULATION_COUNT, COARSE_MAX_ADOPTERS)
        refined = np.argsort(-spreads, kind="stable")[:REFINED_USER_COUNT]
        simulation_count = _choose_simulation_count(parameters, users[refined], spreads[refined])
        spreads[refined] = estimate_individual_spread(parameters, users[refined], simulation_count)

        follower_counts = np.diff(parameters.followers.start)[users]
        order = np.lexsort([-follower_counts, -spreads.round(SPREAD_DECIMALS)])
        users = users[order]
        spreads = spreads[order]
        if together:
            users, spreads = _select_seeds_greedily(parameters, users, spreads, max_count, simulation_count)
        extra_adopters = spreads[:max_count] * self.shuffle_result.shrinkage_factor
        return pl.DataFrame({"user": tables.users.ids.gather(users[:max_count]), "extra_adopters": extra_adopters})

    def _predict_susceptibility(self, graph: Graph) -> np.ndarray:
        """Return each user's fitted susceptibility times the user's current activity, [users].

        Current activity is the predicted probability of adopting a new item. It replaces the persuasion model's
        `activity_level`, and is scaled to give the same total over all edges.
        """
        model = self.persuasion_model
        followee_counts = np.diff(graph.followees.start)
        users_with_followees = np.flatnonzero(followee_counts)
        queries = Queries.from_arrays(users_with_followees, -1, self.time)
        probability = np.zeros(graph.user_count)
        probability[users_with_followees] = self.predictor.predict_queries(queries).probability
        edge_weight = followee_counts * model.susceptibility
        fitted_total = edge_weight @ model.activity_level
        predicted_total = max(edge_weight @ probability, 1e-300)
        return probability * (model.susceptibility * fitted_total / predicted_total)

    def _build_item_parameters(self, item: int) -> DiffusionParameters:
        """Return `base_parameters` with the item's virality applied and its existing adopters marked."""
        log = self.predictor.tables.log
        start, stop = find_item_range(log, item, self.time)
        adoption_value = self.base_parameters.adoption_value.copy()
        adoption_value[log.item_user[start:stop]] = -1
        virality = self.persuasion_model.virality[item] if item >= 0 else 1
        return self.base_parameters._replace(rate=self.base_parameters.rate * virality, adoption_value=adoption_value)

    def _subtract_organic_probability(self, parameters: DiffusionParameters, item: int, users: np.ndarray) -> None:
        """Reduce the `adoption_value` of `users`, in place, by the probability that they adopt without the seeds."""
        if item >= 0:
            queries = Queries.from_arrays(users, item, self.time)
            parameters.adoption_value[users] -= self.predictor.predict_queries(queries).probability


def _estimate_influence(tables: Tables, horizon: int, end_time: int) -> tuple[ShuffleTestResult, PersuasionModel]:
    """Run the shuffle test and fit the persuasion model on the data up to `end_time`."""
    pairs = CoadoptionPairs.from_tables(tables, end_time)
    return run_shuffle_test(pairs, horizon), fit_persuasion(pairs, len(tables.items), horizon)


def _compute_delay_quantiles(model: PersuasionModel, window_length: int, in_window_probability: float) -> np.ndarray:
    """Return the quantiles, in simulation steps, of the delay conditional on arrival within the window."""
    levels = (np.arange(DELAY_QUANTILE_COUNT) + 0.5) / DELAY_QUANTILE_COUNT * in_window_probability
    window_fractions = np.interp(levels, model.delay_cdf, model.delay_bin_edges) / window_length
    return np.ceil(window_fractions * HORIZON_STEPS).clip(1, HORIZON_STEPS).astype(np.int64)


def _choose_simulation_count(parameters: DiffusionParameters, users: np.ndarray, coarse_spreads: np.ndarray) -> int:
    """Return the simulation count that fits `MAX_SIMULATED_ADOPTIONS`, for users sorted by descending coarse spread."""
    # Coarse cascades are truncated. The first user's complete cascades show by how much that lowers the spreads.
    complete_spread = estimate_individual_spread(parameters, users[:1], COARSE_SIMULATION_COUNT).sum()
    truncation_ratio = complete_spread / (coarse_spreads[:1].sum() + 1e-9)
    adoptions_per_simulation = coarse_spreads.sum() * truncation_ratio + 1
    return int(np.clip(MAX_SIMULATED_ADOPTIONS / adoptions_per_simulation, MIN_SIMULATION_COUNT, SIMULATION_COUNT))


def _select_seeds_greedily(
    parameters: DiffusionParameters, users: np.ndarray, spreads: np.ndarray, max_count: int, simulation_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` seeds and their marginal gains, from `users` sorted by descending individual `spreads`.

    This is lazy greedy selection (CELF): a marginal gain can only decrease as the seed set grows, so it is recomputed
    only when it reaches the top of the heap.
    """
    covered = np.zeros((simulation_count, len(parameters.rate)), bool)
    seeds: list[int] = []
    gains: list[float] = []
    # Entries are (-gain, index in `users`, seed count when the gain was computed). A sorted list is a valid heap.
    heap = [(-spread, index, 0) for index, spread in enumerate(spreads.round(SPREAD_DECIMALS).tolist())]
    while heap and len(seeds) < max_count:
        negative_gain, index, evaluated_seed_count = heapq.heappop(heap)
        user = int(users[index])
        if evaluated_seed_count < len(seeds) and negative_gain < 0:
            uncovered_spread = spreads[index] * estimate_uncovered_fraction(parameters, user, covered)
            # Where the other seeds reach this user, making the user a seed removes one extra adopter.
            lost_value = covered[:, user].mean() * parameters.adoption_value[user]
            gain = uncovered_spread - lost_value
            heapq.heappush(heap, (min(max(negative_gain, -gain), 0), index, len(seeds)))
            continue
        seeds.append(user)
        gains.append(abs(negative_gain))
        simulate_seed_set(parameters, np.array([user]), simulation_count, covered)
        covered[:, user] = True
    return np.array(seeds, np.int64), np.array(gains, np.float64)


def resolve_seed_items(
    seeds: pl.DataFrame, candidates: Candidates, restrict_to_listed: bool
) -> tuple[pl.DataFrame, list[str]]:
    """Normalize the item ids of `seeds`, and determine which items to forecast.

    Args:
        seeds: The table `if_adopted`, with the columns `user` and `item`.
        candidates: Lists the items that would be forecast without seeds.
        restrict_to_listed: Whether to drop the seeds of all other items.

    Returns:
        The remaining seeds, with known item ids spelled as in the tables; and the ids of the listed items followed by
        those of the seeds' items, possibly with duplicates.

    Raises:
        OptionError: If `restrict_to_listed` would drop every seed.
    """
    items = candidates.tables.items
    item_indices = items.get_indices(seeds["item"])
    normalized_ids = pl.when(pl.Series(item_indices >= 0)).then(items.ids.gather(item_indices)).otherwise("item")
    seeds = seeds.with_columns(item=normalized_ids)
    listed_ids = candidates.item_ids.gather(candidates.items)
    if restrict_to_listed:
        is_listed = seeds["item"].is_in(listed_ids.implode())
        if not is_listed.any():
            raise OptionError(
                f"no row of `if_adopted` is for `item` (the first is for {seeds['item'][0]!r}): drop `item`"
            )
        seeds = seeds.filter(is_listed)
    return seeds, [*listed_ids, *seeds["item"].unique()]


def add_seed_effects(frame: pl.DataFrame, selector: SeedSelector, seeds: pl.DataFrame) -> pl.DataFrame:
    """Adjust a forecast of adopter counts for the scenario in which `seeds` adopt at the forecast time.

    Args:
        frame: The result of `forecast_adopter_counts`, one row per item.
        selector: The cascade simulator for the same predictor and forecast time.
        seeds: Distinct pairs of ids, in the columns `user` and `item`.

    Returns:
        `frame` with the seeds counted in `adopters` and no longer expected to adopt, and the extra adopters added to
        `expected`, `from_exposed`, `low` and `high`. The new columns are `extra_adopters`, by which the rows are
        sorted, and its interval `extra_low` and `extra_high`.

    Raises:
        ValidationError: If `frame` lacks a seed's item, or no seed user is known at the forecast time.
    """
    _validate_seeds(seeds, frame["item"], selector)
    tables = selector.predictor.tables
    new_adopters = {}
    effect_rows = []
    for (item_id,), item_seeds in seeds.group_by("item"):
        item = int(tables.items.get_indices(item_seeds["item"][:1])[0])
        users = tables.users.get_indices(item_seeds["user"])
        known_users = np.unique(users[users >= 0])
        adoption_times = find_adoption_times(tables, Queries.from_arrays(known_users, item, selector.time))
        seed_users = known_users[adoption_times > selector.time]  # those who have not already adopted
        new_adopters[item_id] = seed_users
        seed_count = len(seed_users) + np.count_nonzero(users < 0)
        effect_rows.append((item_id, int(seed_count), *selector.estimate_extra_adopters(item, seed_users)))
    effects = pl.DataFrame(effect_rows, _EFFECT_SCHEMA, orient="row")

    frame = remove_adopters(frame, selector.predictor, selector.time, new_adopters)
    frame = frame.join(effects, "item", "left").with_columns(pl.col(effects.columns[1:]).fill_null(0))
    frame = frame.with_columns(
        pl.col("adopters") + pl.col("seeds"),
        pl.col("expected", "from_exposed") + pl.col("extra_adopters"),
        _combine_bounds("low", sign=-1),
        _combine_bounds("high", sign=1),
    )
    return frame.drop("seeds").sort("extra_adopters", "expected", "item", descending=[True, True, False])


def _validate_seeds(seeds: pl.DataFrame, forecast_item_ids: pl.Series, selector: SeedSelector) -> None:
    """Reject seeds whose item has no forecast or whose users are all unknown, and warn if some users are unknown."""
    missing_item_ids = seeds["item"].filter(~seeds["item"].is_in(forecast_item_ids.implode()))
    if len(missing_item_ids):
        raise ValidationError(
            f"this run cannot forecast {missing_item_ids[0]!r}, an item that nobody has acted on: train a new run"
        )
    tables = selector.predictor.tables
    first_seen_times = np.append(compute_user_first_seen_times(tables), MAX_TIME)  # index -1 is an unknown id
    is_unknown = first_seen_times[tables.users.get_indices(seeds["user"])] > selector.time
    if is_unknown.all():
        raise ValidationError(
            f"no user in `if_adopted` is known at the forecast time (the first is {seeds['user'][0]!r}): "
            "use the user ids of the tables"
        )
    if is_unknown.any():
        example_id = seeds["user"].filter(is_unknown)[0]
        logger.warning(
            "%d user(s) in `if_adopted`, such as %r, are new and have no followers", is_unknown.sum(), example_id
        )


def _combine_bounds(column: str, sign: int) -> pl.Expr:
    """Return the bound `column` ("low" or "high") of the sum of the forecast and the extra adopters.

    The two errors are treated as independent, so the distances to their bounds add in quadrature.
    """
    expected = pl.col("expected")
    extra = pl.col("extra_adopters")
    distance = ((pl.col(column) - expected) ** 2 + (pl.col(f"extra_{column}") - extra) ** 2).sqrt()
    bound = (expected + extra + sign * distance).round().clip(0).cast(pl.Int64)
    return pl.when(pl.col("extra_high") + extra > 0).then(bound).otherwise(column).alias(column)
