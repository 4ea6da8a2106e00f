"""Adopter counts on a simulated log with few items, in which first adoptions become rare while repeats go on."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.simulate import DAY, START
from influence.inference.adopters import forecast_adopter_counts, remove_adopters

USER_COUNT = 150
ITEM_COUNT = 12
CUTOFF = START + 60 * DAY


def simulate_actions(row_count=12_000):
    rng = np.random.default_rng(0)
    users = rng.choice(USER_COUNT, row_count, p=rng.dirichlet(np.ones(USER_COUNT)))
    items = rng.choice(ITEM_COUNT, row_count, p=rng.dirichlet(np.full(ITEM_COUNT, 3)))
    return pl.DataFrame({"user": users, "item": items, "time": START + rng.integers(75 * DAY, size=row_count)})


ACTIONS = simulate_actions()


@cache
def train_model():
    history = ACTIONS.filter(pl.col("time") <= CUTOFF)
    model = influence.fit(actions=history, horizon="1d", repeats=True, model="gbdt", max_instances=2000)
    return model, model.read(actions=ACTIONS)


def test_sampled_new_adopters_match_the_sum_over_all_users_when_most_have_adopted(monkeypatch):
    monkeypatch.setattr("influence.inference.adopters.PAIR_SUM_WEIGHT", 1)
    monkeypatch.setattr("influence.inference.adopters.SAMPLES_PER_ADOPTER", 0)
    model, tables = train_model()
    exact = model.predict(tables, only="new").group_by("item").agg(pl.col("probability").sum())
    counts = model.adopters(tables).join(exact, "item")
    assert counts["from_unexposed"].min() > 0
    assert counts["from_unexposed"].sum() == pytest.approx(counts["probability"].sum(), rel=0.25)


def test_removing_every_non_adopter_leaves_only_repeats():
    model, tables = train_model()
    predictor = model.predictors.get_predictor(tables)
    time = predictor.resolve_forecast_time()
    counts = forecast_adopter_counts(predictor, predictor.build_candidates(time, items=["0"]))
    adopters = tables.log.user[tables.log.item == tables.items.get_indices(pl.Series(["0"]))[0]]
    remaining = remove_adopters(counts, predictor, time, {"0": np.setdiff1d(np.arange(len(tables.users)), adopters)})
    assert counts["from_unexposed"][0] > 0
    assert remaining["from_unexposed"][0] == 0
    assert remaining["expected"][0] == pytest.approx(counts["from_repeats"][0] + counts["from_newcomers"][0])


def test_interval_of_steady_repeats_does_not_take_the_dispersion_of_first_adoptions(monkeypatch):
    model, tables = train_model()
    monkeypatch.setitem(model.run.cascade_size_model.state, "dispersion", np.array([2.0]))
    is_covered = []
    for time in range(CUTOFF, CUTOFF + 14 * DAY, DAY):
        window = ACTIONS.filter(pl.col("time").is_between(time, time + DAY, "right"))
        actual = window.group_by("item").agg(pl.col("user").n_unique())
        counts = model.adopters(tables, at=time).join(actual, "item")
        is_covered += counts["user"].is_between(counts["low"], counts["high"]).to_list()
    assert 0.7 < np.mean(is_covered) < 0.92
