"""Evaluate the shuffle test, intervention forecasts and seed selection: `python -m benchmarks.influencers STUDY ...`.

The shuffle test detects social influence by permuting adoption times. A seed set is a group of users who are made to
adopt an item, and its extra adopters are the further adoptions that this causes.

`test` and `seeds` use simulated data, with the simulator as ground truth. `level` measures false positives on
simulated logs without influence. `speed DIRECTORY RUN` takes tables from `influence simulate` and a run trained on
them. `real DIRECTORY RUN` takes tables that extend beyond the run's training data.
"""

import logging
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import influence
from benchmarks.ego_work import measure_min_seconds
from benchmarks.null_worlds import TRAITS, simulate_null_world
from influence.data.simulate import DAY, START
from influence.data.tables import Tables
from influence.diffusion.cascade_simulation import HORIZON_STEPS, simulate_seed_set
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.diffusion.seed_selection import SeedSelector
from influence.inference.predictor import Predictor

SIMULATION_SIZE = (3000, 30_000, 100)
SEED_SET_SIZE = 50
FORECAST_TIME = START + 25 * DAY
CASCADE_COUNT = 256  # per timed call


def measure_power() -> None:
    """Print how often the shuffle test detects influence in 100 simulations, for each influence strength."""
    for strength in (0, 0.1, 1):
        simulations = (
            influence.simulate(*SIMULATION_SIZE, seed=seed, influence=strength, persuasion=1) for seed in range(100)
        )
        results = [
            influence.shuffle_test(simulation.follows, simulation.actions, horizon="1d") for simulation in simulations
        ]
        detection_count = sum(result["found"] for result in results)
        effect = np.mean([result["effect"] for result in results])
        print(
            f"influence {strength}: found in {detection_count} of 100, with a mean effect of {effect:.1%}", flush=True
        )


def measure_level() -> None:
    """Print how often the test finds influence in logs that have none, for each trait that sets the delay."""
    variants: dict[str, dict[str, Any]] = {
        "directed": {},
        "undirected": {},
        "homophily": {"homophily": True},
        "homophily, undirected": {"homophily": True},
        "dated edges, day stamps": {"dated": True, "day_stamps": True},
        "30,000 users, homophily": {"user_count": 30_000, "item_count": 200, "homophily": True},
    }
    for name, options in variants.items():
        seed_count = 10 if "user_count" in options else 50
        counts = dict.fromkeys(TRAITS, 0)
        for index, trait in enumerate(TRAITS):
            for seed in range(index * seed_count, (index + 1) * seed_count):
                tables = simulate_null_world(seed, trait, **options)
                counts[trait] += influence.shuffle_test(*tables, horizon="1d", undirected="undirected" in name)["found"]
        print(f"{name}: found in {sum(counts.values())} of {seed_count * len(TRAITS)}: {counts}", flush=True)


def select_imm_seeds(follows: pl.DataFrame) -> list[int]:
    """Select seeds with the IMM algorithm, under weighted-cascade probabilities: 1 / the follower's followee count."""
    from pynetim import IMGraph, IMMAlgorithm

    edges = follows.select("followee", "follower", probability=1 / pl.len().over("follower"))
    graph = IMGraph(edges[:, :2].rows(), weights=edges["probability"].to_list(), directed=True, renumber=False)
    return list(IMMAlgorithm(graph, model="IC", epsilon=0.1, random_seed=0).run(k=SEED_SET_SIZE))


def compare_seed_sets() -> None:
    """Print each seed set's true and forecast extra adopters within one day, for the most recently launched item."""
    for parameters in ({"persuasion": 1}, {"persuasion": 1.5}, {"persuasion": 1, "influence": 0}):
        for seed in (11, 12, 13)[: 1 if "influence" in parameters else 3]:
            simulation = influence.simulate(*SIMULATION_SIZE, seed=seed, **parameters)
            past_actions = simulation.actions.filter(pl.col("time") <= FORECAST_TIME)
            model = influence.fit(simulation.follows, past_actions, horizon="1d", max_instances=30_000)
            tables = model.read(simulation.follows, past_actions)
            item = past_actions["item"].unique(maintain_order=True)[-1]
            follower_counts = np.diff(simulation.network.follower_offsets)
            selected = model.influencers(tables, item=item, top=SEED_SET_SIZE, together=True, at=FORECAST_TIME)
            seed_sets = {
                "ours": selected["user"],
                "most followed": np.argsort(-follower_counts)[:SEED_SET_SIZE],
                "IMM": select_imm_seeds(simulation.follows),
                "knowing the truth": np.argsort(-follower_counts * simulation.planted.persuasion)[:SEED_SET_SIZE],
                "random": np.arange(SEED_SET_SIZE),
            }
            print(parameters, f"seed {seed}")
            for name, users in seed_sets.items():
                forecast = model.adopters(tables, item=item, if_adopted=pl.DataFrame({"user": users}), at=FORECAST_TIME)
                extra, low, high = forecast.select("extra_adopters", "extra_low", "extra_high").row(0)
                true_extra = simulation.extra_adopters(users, item, FORECAST_TIME, DAY, 400)
                print(f"  {name:<18} true {true_extra:6.1f}, what-if {extra:6.1f} ({low} to {high})", flush=True)


def _load_model_and_tables(directory: str, run: str) -> tuple[influence.Forecaster, Tables]:
    """Load the run, and read `follows.*` and `actions.*` from `directory`."""
    model = influence.load(run)
    return model, model.read(*(next(Path(directory).glob(f"{name}.*")) for name in ("follows", "actions")))


def measure_speed(directory: str, run: str) -> None:
    """Time seed selection, then cascade simulation against cynetdiff with equal probabilities and no time limit."""
    from cynetdiff.models import IndependentCascadeModel

    start = time.perf_counter()
    model, tables = _load_model_and_tables(directory, run)
    seed_ids = model.influencers(tables, top=SEED_SET_SIZE, together=True)["user"].cast(pl.String)
    print(f"reading the tables and choosing {SEED_SET_SIZE} seeds: {time.perf_counter() - start:.1f} s")
    parameters = SeedSelector(Predictor(model.run, tables), int(tables.log.time[-1])).base_parameters
    users = tables.users.get_indices(seed_ids)
    # With negligible delays the horizon truncates no cascade, as in cynetdiff.
    parameters = parameters._replace(delay_quantiles=np.full_like(parameters.delay_quantiles, HORIZON_STEPS // 1000))
    edges = parameters.followers
    susceptibility = np.diff(parameters.cumulative_susceptibility, prepend=0)
    row_starts = edges.start[:-1][np.diff(edges.start) > 0]
    susceptibility[row_starts] = parameters.cumulative_susceptibility[row_starts]
    probabilities = -np.expm1(-parameters.rate[edges.rows()] * susceptibility).astype(np.float32)
    baseline = IndependentCascadeModel(
        edges.start[:-1].astype(np.uint32), edges.user.astype(np.uint32), activation_probs=probabilities, rng=0
    )
    implementations = {
        "influence": lambda: simulate_seed_set(parameters, users, CASCADE_COUNT).mean(),
        "cynetdiff": lambda: baseline.compute_marginal_gains(users.tolist(), [], CASCADE_COUNT)[0] - SEED_SET_SIZE,
    }
    for name, simulate_cascades in implementations.items():
        print(
            f"{name}: {CASCADE_COUNT / measure_min_seconds(simulate_cascades, 1):,.0f} cascades a second, "
            f"of {simulate_cascades():,.0f} adopters"
        )


def evaluate_on_real_data(directory: str, run: str) -> None:
    """Rank users at the end of training. Compare with follower adoptions within a horizon of their later adoptions."""
    model, tables = _load_model_and_tables(directory, run)
    training_end = model.run.end_time or 0
    horizon = model.run.horizon
    log_end = int(tables.log.time[-1])
    selector = SeedSelector(Predictor(model.run, tables), training_end)
    follower_counts = np.diff(tables.graph.snapshot_at(training_end).followers.start)
    ranked = selector.rank_influencers(-1, np.flatnonzero(follower_counts), len(follower_counts), together=False)
    pairs = CoadoptionPairs.from_tables(tables, log_end)
    lag = pairs.time[pairs.follower_row] - pairs.time[pairs.followee_row]
    follower_adoption_counts = np.bincount(pairs.followee_row[(lag > 0) & (lag <= horizon)], minlength=len(pairs.time))
    later_adoptions = pl.DataFrame(
        {"user": tables.users.ids.gather(pairs.user), "followers": follower_counts[pairs.user]}
    )
    later_adoptions = later_adoptions.with_columns(followed=follower_adoption_counts).filter(
        (pairs.time > training_end) & (pairs.time <= log_end - horizon)
    )
    users = (
        later_adoptions.group_by("user")
        .mean()
        .join(ranked.with_columns(ours=-pl.int_range(pl.len())), "user")
        .sort("user")
    )
    print(f"{directory}: {selector.shuffle_result.summary_text}\n  {len(users):,} users with followers adopted later")
    for name in ("ours", "followers"):
        correlation = users.select(pl.corr(name, "followed", method="spearman")).item()
        top_mean = users.top_k(100, by=name)["followed"].mean()
        print(f"  {name:<10} Spearman {correlation:.3f}; {top_mean:.2f} followers follow an adoption by its top 100")


if __name__ == "__main__":
    logging.getLogger("influence").setLevel(logging.ERROR)
    studies = {
        "test": measure_power,
        "level": measure_level,
        "seeds": compare_seed_sets,
        "speed": measure_speed,
        "real": evaluate_on_real_data,
    }
    studies[sys.argv[1]](*sys.argv[2:])
