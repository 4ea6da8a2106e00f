"""A small simulated log with repeated actions, and a model that is trained once on it without a graph."""

from functools import cache

import influence
from influence.data.simulate import simulate
from tests.helpers.scenario import FAST_OPTIONS


@cache
def simulate_repeats():
    return simulate(600, 4000, 60, seed=2, repeats=0.6)


@cache
def train_repeat_model():
    return influence.fit(actions=simulate_repeats().actions, model="gbdt", repeats=True, **FAST_OPTIONS)
