"""A simulated log with enough (user, item) pairs for retrieval, and the default model trained on its first 22 days."""

from functools import cache

import polars as pl

import influence
from influence.data.simulate import DAY, START


@cache
def simulate_large_log():
    """Return a 30-day simulation with 2,500 users, 15,000 edges and 160 items."""
    return influence.simulate(2500, 15_000, 160, seed=4)


@cache
def train_large_model():
    """Return the default model with a one-day horizon, trained on the first 22 days."""
    simulation = simulate_large_log()
    training_actions = simulation.actions.filter(pl.col("time") <= START + 22 * DAY)
    return influence.fit(simulation.follows, training_actions, horizon="1d", max_instances=30_000, epochs=3)


@cache
def read_large_tables():
    """Return the whole simulation as indexed tables for `train_large_model()`."""
    simulation = simulate_large_log()
    return train_large_model().read(simulation.follows, simulation.actions)
