"""Simulates a follower graph and an action log for which the true adoption probabilities are known.

An adoption is a user's first action on an item, and a cascade is the sequence of one item's adoptions. The hazard
(instantaneous adoption rate) is defined in `influence.data.simulate.cascades`. Times are Unix seconds.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from influence import runtime
from influence.data.simulate import extras
from influence.data.simulate.cascades import (
    DAY,
    DURATION,
    MAX_TIME,
    RATING_MULTIPLIERS,
    START,
    STRONG_EDGE_WEIGHT,
    HazardParameters,
    estimate_adoption_probabilities,
    simulate_cascade,
)
from influence.data.simulate.random_graph import SimulatedGraph, generate_random_graph
from influence.data.simulate.repeats import MAX_REPEAT_FRACTION, simulate_repeats
from influence.errors import OptionError

TOPIC_COUNT = 8
MAX_STRENGTH = 10.0  # upper bound of `influence`, `homophily`, `variety` and `persuasion`
MAX_Z_SCORE = 2.5  # normal variates are clipped to this magnitude
# The first key of `_derive_seed`, which gives each use an independent random stream.
LOG_STREAM = 0
PROBABILITY_STREAM = 1
INTERVENTION_STREAM = 3


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated tables, with integer ids from 0, and the model that generated them.

    Attributes:
        follows: The edges, with the columns `follower` and `followee`.
        actions: The columns `user`, `item` and `time`, sorted by time, which lies in (START, START + DURATION].
        network: The graph in compressed sparse row form.
        planted: The true parameters of the hazard.
        seed: The random seed.
        users: The users table, if an option gave it columns.
        items: The items table, if an option gave it columns.
        repeat_parameters: With `repeats`, the true `affinity` and habitual `interval` of each adopted pair.
    """

    follows: pl.DataFrame
    actions: pl.DataFrame
    network: SimulatedGraph = field(repr=False)
    planted: HazardParameters = field(repr=False)
    seed: int
    users: pl.DataFrame | None = None
    items: pl.DataFrame | None = None
    repeat_parameters: pl.DataFrame | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"Simulation({len(self.follows):,} edges, {len(self.actions):,} actions, seed={self.seed})"

    def write(self, folder: str | Path) -> None:
        """Write follows.parquet, actions.parquet and any users.parquet and items.parquet to an existing directory."""
        for name in ("follows", "actions", "users", "items"):
            table = getattr(self, name)
            if table is not None:
                table.lazy().sink_parquet(Path(folder, f"{name}.parquet"))

    def probability(
        self, user: ArrayLike, item: ArrayLike, time: ArrayLike, horizon: int, continuations: int = 128
    ) -> np.ndarray:
        """Estimate the true probability of adoption in (time, time + horizon], given the log up to `time`.

        Given the other users' adoptions, it is exactly 1 - exp(-integrated hazard). Those after `time` are unknown, so
        the result is a mean over simulated continuations of the cascade: unbiased, and exact without peer influence.

        Args:
            user: User ids. `user`, `item` and `time` are broadcast together.
            item: Item ids.
            time: Forecast times, in Unix seconds.
            horizon: The length of the window, in seconds.
            continuations: The number of simulated continuations.

        Returns:
            A flat array of probabilities, with 0 for a user who has already adopted.

        Raises:
            OptionError: If an argument is outside the simulation's range.
        """
        users, items, times = [np.ravel(array).astype(np.int64) for array in np.broadcast_arrays(user, item, time)]
        user_count = len(self.network.community)
        for name, values, minimum, maximum in (
            ("user", users, 0, user_count - 1),
            ("item", items, 0, len(self.planted.topic) - 1),
            ("time", times, START, START + DURATION),
            ("horizon", np.array(horizon), 1, 2**31),
            ("continuations", np.array(continuations), 1, 2**31),
        ):
            invalid = values[(values < minimum) | (values > maximum)]
            if len(invalid):
                raise OptionError(
                    f"{name} {invalid[0]} is outside this simulation: give a value from {minimum} to {maximum}"
                )
        queries = pl.DataFrame({"item": items, "start": times - START}).with_row_index("row")
        query_groups = queries.group_by("item", "start").agg("row").rows()
        cascades = self._select_adoptions().partition_by("item", as_dict=True)
        probabilities = np.empty(len(users))

        def estimate_groups(group_start: int, group_stop: int) -> None:
            adoption_times = np.full((2, user_count), MAX_TIME)
            new_adopters = np.empty((2, user_count), np.int32)
            for group_item, start, rows in query_groups[group_start:group_stop]:
                cascade = cascades.get((group_item,), self.actions.clear())
                cascade_times = cascade["time"].to_numpy() - START
                past_adopters = cascade["user"].to_numpy()[cascade_times <= start]
                adoption_times[:, past_adopters] = cascade_times[: len(past_adopters)]
                stop = start + int(horizon)
                seed = _derive_seed(self.seed, PROBABILITY_STREAM, group_item, start)
                probabilities[rows] = estimate_adoption_probabilities(
                    self.network,
                    self.planted,
                    group_item,
                    past_adopters,
                    start,
                    stop,
                    seed,
                    continuations,
                    users[rows],
                    adoption_times,
                    new_adopters,
                )
                adoption_times[:, past_adopters] = MAX_TIME

        runtime.run_in_parallel(estimate_groups, len(query_groups), min_chunk_size=4)
        return probabilities

    def extra_adopters(self, seeds: ArrayLike, item: int, time: int, horizon: int, continuations: int = 1000) -> float:
        """Estimate the true number of additional adopters in (time, time + horizon] if `seeds` adopt at `time`.

        Args:
            seeds: Ids of the users who are made to adopt. They are not counted in the result.
            item: The item's id.
            time: The time of the intervention, in Unix seconds.
            horizon: The length of the window, in seconds.
            continuations: The number of paired simulations, with and without the intervention.

        Raises:
            OptionError: If `item` or one of `seeds` is not an id of this simulation.
        """
        user_count = len(self.network.community)
        item_count = len(self.planted.topic)
        past = self._select_adoptions().filter(pl.col("time") <= time, item=item)
        past_adopters = past["user"].to_numpy()
        seed_users = np.setdiff1d(np.asarray(seeds), past["user"]).astype(np.int32)
        if not 0 <= item < item_count or not np.isin(seed_users, np.arange(user_count)).all():
            raise OptionError(
                f"item {item} or one of the seeds is outside this simulation: give an item below {item_count} and "
                f"seeds below {user_count}, none of them negative"
            )
        start = time - START
        stop = start + int(horizon)
        past_times = np.full(user_count, MAX_TIME)
        past_times[past_adopters] = past["time"].to_numpy() - START
        new_adopters = np.empty(user_count, np.int32)

        def count_new_adopters(forced_users: np.ndarray, seed: np.uint64) -> int:
            """Simulate one continuation in which `forced_users` adopt, and count the new non-seed adopters."""
            times = past_times.copy()
            times[forced_users] = start
            adopters = np.append(past_adopters, forced_users)
            count = simulate_cascade(
                self.network, self.planted, item, adopters, start, stop, seed, -1, times, new_adopters
            )
            return int((~np.isin(new_adopters[:count], seed_users)).sum())

        total_difference = 0
        for continuation in range(continuations):
            seed = _derive_seed(self.seed, INTERVENTION_STREAM, item, continuation)
            total_difference += count_new_adopters(seed_users, seed) - count_new_adopters(seed_users[:0], seed)
        return total_difference / continuations

    def _select_adoptions(self) -> pl.DataFrame:
        """Return `actions` without the views and the repeats."""
        actions = self.actions.filter(action="adopt") if "action" in self.actions else self.actions
        return actions.unique(["user", "item"], keep="first", maintain_order=True)


def simulate(
    users: int,
    ties: int,
    items: int,
    *,
    seed: int = 0,
    influence: float = 1.0,
    homophily: float = 1.0,
    variety: float = 1.0,
    persuasion: float = 0.0,
    repeats: float = 0.0,
    browsing: float | None = None,
    ratings: float | None = None,
    unfollowing: float | None = None,
    pausing: float | None = None,
    attributes: bool = False,
    hindsight: bool = False,
) -> Simulation:
    """Simulate a follower graph and 30 days of cascades on it.

    With `influence`, `homophily` and `variety` all 0, the hazard is constant. `browsing`, `ratings`, `unfollowing` and
    `pausing` each add a column unless they are None. They range from 0, where the column is uninformative, to 1.

    Args:
        users: The number of users.
        ties: The number of edges.
        items: The number of items.
        seed: The random seed. The graph depends only on `users`, `ties` and `seed`.
        influence: The strength of peer influence relative to external exposure.
        homophily: The scale of the differences in topic preference between communities.
        variety: The scale of all other differences between users and between items.
        persuasion: The scale of the differences in how strongly users influence their followers.
        repeats: The approximate fraction of the actions, views aside, that repeat an adoption. It only adds rows.
        browsing: The fraction of adoptions that a view precedes.
        ratings: How strongly an adopter's rating scales their influence.
        unfollowing: The fraction of edges that end.
        pausing: The fraction of a user's hazard that a pause removes.
        attributes: Whether to add the true traits of users and items as attributes.
        hindsight: Whether to add attributes that summarize the whole log, and so leak the future.

    Returns:
        The tables and the model that generated them.

    Raises:
        OptionError: If an argument is out of range.
        ResourceError: If the simulation would not fit in memory.

    >>> simulate(100, 600, 3).follows.shape
    (600, 2)
    """
    for name, value, minimum, maximum in (
        ("users", users, 2, 2**31 - 2),
        ("ties", ties, 1, min(users * (users - 1), 2**31 - 1)),
        ("items", items, 1, 2**31 - 1),
        ("seed", seed, 0, 2**64 - 1),
        ("influence", influence, 0, MAX_STRENGTH),
        ("homophily", homophily, 0, MAX_STRENGTH),
        ("variety", variety, 0, MAX_STRENGTH),
        ("persuasion", persuasion, 0, MAX_STRENGTH),
        ("repeats", repeats, 0, MAX_REPEAT_FRACTION),
        ("browsing", browsing or 0, 0, 1),
        ("ratings", ratings or 0, 0, 1),
        ("unfollowing", unfollowing or 0, 0, 1),
        ("pausing", pausing or 0, 0, 1),
    ):
        if not minimum <= value <= maximum:
            raise OptionError(f"`{name}` is {value}: give a number from {minimum} to {maximum}")
    triggers_per_item = min(7 * math.sqrt(users), 0.7 * users)
    required_bytes = 14 * ties + 250 * users + items * (60 * triggers_per_item / (1 - repeats) + 500)
    runtime.require_memory(required_bytes, "This simulation", "lower `users`, `ties` or `items`")

    graph_rng, hazard_rng, view_rng, persuasion_rng, repeat_rng = np.random.default_rng(seed).spawn(5)
    graph = generate_random_graph(users, ties, graph_rng)
    parameters, activity = _draw_parameters(graph, items, triggers_per_item, influence, homophily, variety, hazard_rng)
    persuasion_factors = np.exp(persuasion * persuasion_rng.standard_normal(users).clip(-MAX_Z_SCORE, MAX_Z_SCORE))
    parameters = parameters._replace(
        persuasion=persuasion_factors / np.average(persuasion_factors, weights=np.diff(graph.follower_offsets)),
        max_peer_effect=parameters.max_peer_effect * (1 + (ratings or 0) * (max(RATING_MULTIPLIERS) - 1)),
        ratings=float(ratings or 0),
        unfollowing=float(unfollowing or 0),
        pausing=float(pausing or 0),
    )
    followers = np.repeat(np.arange(users, dtype=np.int32), np.diff(graph.followee_offsets))
    follows = pl.DataFrame({"follower": followers, "followee": graph.followee})
    actions = _simulate_actions(graph, parameters, seed)
    if unfollowing is not None:
        follows = follows.with_columns(extras.build_end_column(follows, parameters))
    if ratings is not None:
        actions = actions.with_columns(extras.build_rating_column(actions, parameters))
    if browsing is not None:
        actions = extras.add_views(actions, users, items, browsing, view_rng)

    user_table = extras.build_user_table(graph, activity)
    item_table = extras.build_item_table(parameters)
    if not attributes:
        user_table = user_table.select("user")
        item_table = item_table.select("item")
    if hindsight:
        user_table = extras.add_leaky_columns(user_table, actions)
        item_table = extras.add_leaky_columns(item_table, actions)
    if pausing is not None:
        user_table = extras.add_pause_rows(user_table, parameters)
    repeat_parameters = None
    if repeats:
        adoptions = actions.filter(action="adopt") if browsing is not None else actions
        repeated_actions, repeat_parameters = simulate_repeats(adoptions, repeats, repeat_rng)
        actions = pl.concat([actions, repeated_actions]).sort("time", "item", "user", maintain_order=True)
    return Simulation(
        follows,
        actions,
        graph,
        parameters,
        seed,
        users=user_table if user_table.width > 1 else None,
        items=item_table if item_table.width > 1 else None,
        repeat_parameters=repeat_parameters,
    )


def _derive_seed(seed: int, *keys: int) -> np.uint64:
    """Return an independent 64-bit seed for each combination of `seed` and `keys`."""
    return np.random.SeedSequence(seed, spawn_key=(2, *keys)).generate_state(1, np.uint64)[0]


def _draw_parameters(
    graph: SimulatedGraph,
    item_count: int,
    triggers_per_item: float,
    influence: float,
    homophily: float,
    variety: float,
    rng: np.random.Generator,
) -> tuple[HazardParameters, np.ndarray]:
    """Draw the hazard's parameters and each user's activity multiplier. Only topic preferences depend on the graph.

    An adoption triggers `branching_ratio` < 1 followers on average for any mean degree, so cascades are subcritical.
    External triggers make up the rest of `triggers_per_item`, so no cascade dies out.
    """

    def draw_multipliers(sigma: float, *shape: int) -> np.ndarray:
        """Draw clipped log-normal values, normalized to a mean of 1."""
        values = np.exp(sigma * rng.standard_normal(shape).clip(-MAX_Z_SCORE, MAX_Z_SCORE))
        return values / values.mean()

    user_count = len(graph.community)
    branching_ratio = 2 * influence / (1 + 2 * influence)
    activity = draw_multipliers(0.8 * variety, user_count)
    preferences = draw_multipliers(homophily, TOPIC_COUNT, graph.community.max() + 1)  # [topics, communities]
    cumulative_weights = np.pad(preferences[:, graph.community] * activity, ((0, 0), (1, 0))).cumsum(axis=1)
    susceptibility = activity * branching_ratio / max(len(graph.followee) / user_count, 1)
    external_triggers = triggers_per_item * (1 - branching_ratio) * draw_multipliers(0.6 * variety, item_count)
    burst_fraction = 0.7 * min(variety, 1)
    parameters = HazardParameters(
        cumulative_share=np.ascontiguousarray(cumulative_weights / cumulative_weights[:, -1:]),
        susceptibility=susceptibility,
        persuasion=np.ones(user_count),
        max_peer_effect=STRONG_EDGE_WEIGHT * susceptibility.max(),
        edge_seed=rng.integers(2**63, dtype=np.uint64),
        topic=rng.integers(TOPIC_COUNT, size=item_count),
        launch_time=(rng.permutation(item_count) / item_count * (DURATION - DAY) * min(variety, 1)).astype(np.int64),
        burst_decay_time=max(2 * DAY, DURATION / item_count) * draw_multipliers(0.5 * variety, item_count),
        steady_rate=external_triggers * (1 - burst_fraction) / DURATION,
        burst_size=external_triggers * burst_fraction,
        ratings=0.0,
        unfollowing=0.0,
        pausing=0.0,
        # Each user is paused either from the start to a random time, or from a random time on.
        pause_interval=np.sort(
            np.column_stack([rng.integers(1, DURATION, user_count), rng.choice([0, MAX_TIME], user_count)])
        ),
    )
    return parameters, activity


def _simulate_actions(graph: SimulatedGraph, parameters: HazardParameters, seed: int) -> pl.DataFrame:
    """Simulate every item's cascade, and return the (user, item, time) rows sorted by time."""
    user_count = len(graph.community)

    def simulate_items(start: int, stop: int) -> pl.DataFrame:
        times = np.full(user_count, MAX_TIME)
        buffer = np.empty(user_count, np.int32)
        no_adopters = np.empty(0, np.int32)
        cascades = []
        for item in range(start, stop):
            item_seed = _derive_seed(seed, LOG_STREAM, item)
            count = simulate_cascade(graph, parameters, item, no_adopters, 0, DURATION, item_seed, -1, times, buffer)
            adopters = buffer[:count].copy()
            cascades.append((adopters, np.full(count, item, np.int32), START + times[adopters]))
            times[adopters] = MAX_TIME
        columns = [np.concatenate(parts) for parts in zip(*cascades, strict=True)]
        return pl.DataFrame(columns, ["user", "item", "time"])

    chunks = runtime.run_in_parallel(simulate_items, len(parameters.topic), min_chunk_size=16)
    return pl.concat(chunks).sort("time", "item", "user")
