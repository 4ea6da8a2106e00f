"""Each user's top 10 and the overall top 1,000 and 10,000, with the next horizon's adoptions that each contains.

Both implementations know the log up to where the run's training ended, and list no pair that is adopted already. The
time is that of the three lists together, on loaded tables. ALS gets the best of some settings for each kind of list,
evaluated on the last horizon before the cutoff; its time to train is that of one fit, without the search.

A horizon is the length of the forecast window. A hit, printed as `caught`, is a listed pair that is adopted within
it.

This is a stage of `python -m benchmarks`. Each function in `IMPLEMENTATIONS` takes the directory of the public data
(None for simulated data) and returns its metrics by name. Its second argument is the directory of a trained run.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

import influence
from benchmarks.als import ALS, ALSSettings
from benchmarks.trained import BenchmarkData, get_training_end, read_training_time
from influence import runtime
from influence.forecaster import Forecaster

PER_USER_COUNT = 10
OVERALL_COUNTS = (1000, 10_000)
SETTINGS_GRID = [
    ALSSettings(half_life, alpha=30, regularization=regularization, factors=factors)
    for half_life, regularization, factors in product((1, 4), (30, 100, 200), (4, 16))
]
PAIR_COLUMNS = ["user", "item"]


def _load_data_and_model(data_directory: Path | None, run: Path) -> tuple[BenchmarkData, Forecaster, int]:
    """Return the full tables, the trained model, and the cutoff: the end of training, when the lists are made."""
    source = BenchmarkData.load(data_directory)
    model = influence.load(run, device="cpu")
    assert model.run.time_encoding is not None
    if model.run.horizon != model.run.time_encoding.parse_duration(source.horizon):
        raise SystemExit(f"{run} has another horizon than {source.horizon} seconds: give --run a new directory")
    cutoff = get_training_end(model)
    if cutoff + source.horizon > source.end:
        raise SystemExit(f"{run} has learned from the log's last horizon: give --run a new directory")
    return source, model, cutoff


def _get_future_adoptions(source: BenchmarkData, cutoff: int) -> pl.DataFrame:
    """Return the (user, item) pairs first adopted in (cutoff, cutoff + horizon]."""
    return (
        source.get_actions_until(cutoff + source.horizon)
        .join(source.get_actions_until(cutoff), on=PAIR_COLUMNS, how="anti")
        .select(PAIR_COLUMNS)
        .unique()
    )


def _count_hits(recommendations: pl.DataFrame, future_adoptions: pl.DataFrame) -> int:
    return len(future_adoptions.join(recommendations, on=PAIR_COLUMNS, how="semi"))


def _evaluate_lists(
    source: BenchmarkData,
    cutoff: int,
    recommend_per_user: Callable[[int], pl.DataFrame],
    recommend_overall: Callable[[int], pl.DataFrame],
) -> dict[str, float]:
    """Time the three lists and count their hits. Exit if a list contains an already adopted pair."""
    lists = {f"each_{PER_USER_COUNT}": partial(recommend_per_user, PER_USER_COUNT)} | {
        f"top_{size}": partial(recommend_overall, size) for size in OVERALL_COUNTS
    }
    future_adoptions = _get_future_adoptions(source, cutoff)
    durations = {}
    hit_counts = {}
    for name, recommend in lists.items():
        start_time = time.perf_counter()
        recommendations = recommend()
        durations[f"{name}_seconds"] = time.perf_counter() - start_time
        repeats = _count_hits(recommendations, source.get_actions_until(cutoff))
        if repeats:
            raise SystemExit(f"the list {name} holds {repeats} pairs that are adopted already")
        hit_counts[f"{name}_caught"] = _count_hits(recommendations, future_adoptions)
    return {"seconds": sum(durations.values()), **durations, **hit_counts, "adoptions": len(future_adoptions)}


def measure_influence(data_directory: Path | None, run: Path) -> dict[str, float]:
    source, model, cutoff = _load_data_and_model(data_directory, run)
    predict = partial(model.predict, source.read_training_tables(model), reasons=False)  # ALS gives no reasons either
    predict(top=1)  # loads the kernels
    metrics = _evaluate_lists(source, cutoff, lambda count: predict(per_user=count), lambda count: predict(top=count))
    return read_training_time(run) | metrics


def _tune_als(source: BenchmarkData, cutoff: int, users: np.ndarray) -> tuple[ALSSettings, ALSSettings]:
    """Return the settings with the most hits after `cutoff`, for the per-user lists and the longest overall list."""
    past_actions = source.get_actions_until(cutoff)
    future_adoptions = _get_future_adoptions(source, cutoff)
    per_user_hits = {}
    overall = {}
    for settings in SETTINGS_GRID:
        model = ALS(past_actions, source.horizon, settings)
        per_user_hits[settings] = _count_hits(model.recommend_per_user(PER_USER_COUNT, users), future_adoptions)
        overall[settings] = _count_hits(model.recommend_overall(max(OVERALL_COUNTS)), future_adoptions)
    return max(SETTINGS_GRID, key=per_user_hits.__getitem__), max(SETTINGS_GRID, key=overall.__getitem__)


def measure_als(data_directory: Path | None, run: Path) -> dict[str, float]:
    source, _, cutoff = _load_data_and_model(data_directory, run)
    users = np.unique(source.follows.to_numpy())
    past_actions = source.get_actions_until(cutoff)
    with runtime.use_single_blas_thread():
        best_settings = _tune_als(source, cutoff - source.horizon, users)
        print("  ALS for each user: {}; overall: {}".format(*best_settings), file=sys.stderr)
        start_time = time.perf_counter()
        per_user_model, overall = (ALS(past_actions, source.horizon, settings) for settings in best_settings)
        seconds = (time.perf_counter() - start_time) / len(best_settings)
        return {"train_seconds": seconds} | _evaluate_lists(
            source, cutoff, partial(per_user_model.recommend_per_user, users=users), overall.recommend_overall
        )


IMPLEMENTATIONS = {"influence": measure_influence, "implicit ALS": measure_als}
