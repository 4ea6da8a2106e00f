"""Small simulated tables, and models that are trained on them once per process."""

import importlib.util
from functools import cache
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.simulate import DAY, START
from influence.models.registry import MODEL_CLASSES

DGL_MODELS = ("sage", "cheb", "mpnn")
needs_dgl = pytest.mark.skipif(not importlib.util.find_spec("dgl"), reason="DGL is not installed")
ALL_MODELS = [pytest.param(name, marks=needs_dgl if name in DGL_MODELS else ()) for name in MODEL_CLASSES]

FAST_OPTIONS = {"horizon": "2d", "max_instances": 6000, "epochs": 2}
FAST_FLAGS = ("--horizon", "2d", "--max-instances", "6000", "--epochs", "2")

USER_COUNT = 400


@cache
def build_scenario():
    """Return simulated tables with string ids, edge times, weights and relations, and user attributes.

    The log covers 30 days, during which a fifth of the edges start. `tables` is (follows, actions, users).
    """
    simulation = influence.simulate(USER_COUNT, 4000, 24, seed=1)
    rng = np.random.default_rng(0)
    edge_count = len(simulation.follows)
    starts_during_log = rng.random(edge_count) < 0.2
    start_times = np.where(starts_during_log, START + rng.integers(30 * DAY, size=edge_count), START - DAY)
    follows = simulation.follows.select(follower=pl.format("u{}", "follower"), followee=pl.format("u{}", "followee"))
    follows = follows.with_columns(
        time=start_times, weight=rng.integers(1, 5, edge_count), relation=rng.choice(["friend", "fan"], edge_count)
    )
    actions = simulation.actions.with_columns(user=pl.format("u{}", "user"), item=pl.format("i{}", "item"))
    users = pl.DataFrame(
        {
            "user": [f"u{index}" for index in range(USER_COUNT)],
            "age": rng.integers(18, 80, USER_COUNT),
            "plan": rng.choice(["free", "paid"], USER_COUNT),
        }
    )
    return SimpleNamespace(follows=follows, actions=actions, users=users, tables=(follows, actions, users))


def fit_small_model(model, tables):
    """Return a forecaster trained on `tables` with the options that keep training fast."""
    # With the default `ego_size`, the DGL models take most of the test time.
    size_options = {"ego_size": 10} if model in DGL_MODELS else {}
    return influence.fit(*tables, model=model, **FAST_OPTIONS, **size_options)


@cache
def train_model(model="temporal"):
    """Return a forecaster trained on the whole scenario."""
    return fit_small_model(model, build_scenario().tables)


def sample_queries(count=300, seed=0, day=20):
    """Return random (user, item) pairs at the start of `day`: a mix of adopted, exposed and unexposed pairs."""
    rng = np.random.default_rng(seed)
    users = [f"u{index}" for index in rng.integers(USER_COUNT, size=count)]
    items = [f"i{index}" for index in rng.integers(16, size=count)]
    return pl.DataFrame({"user": users, "item": items, "time": [START + day * DAY] * count})
