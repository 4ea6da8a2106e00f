"""Lists for users who have just arrived, in a simulated world in which every actor has edges."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.simulate import DAY, START

USER_COUNT = 3000
ITEM_COUNT = 120
CUTOFF = START + 48 * DAY
HORIZON = 2 * DAY
TIME = pl.col("time")
FORECAST_TIMES = range(CUTOFF, START + 59 * DAY, HORIZON)
UNKNOWN_USER = 10**9


def simulate_arrivals(seed=0):
    """Return follows, actions and users. Users arrive steadily, and items fade.

    A user's `segment` prefers even or odd items, and every fifth item attracts users in their first two days.
    """
    rng = np.random.default_rng(seed)
    arrival_days = rng.uniform(0, 60, USER_COUNT)
    segments = rng.integers(2, size=USER_COUNT)
    users = np.repeat(np.arange(USER_COUNT), 6)
    days = arrival_days[users] + np.where(np.arange(len(users)) % 6 == 0, 0, rng.exponential(8, len(users)))
    item_ages = days[:, None] - np.linspace(-10, 58, ITEM_COUNT)  # [actions, items]
    log_weights = np.where(item_ages > 0, rng.normal(0, 1, ITEM_COUNT) - item_ages / 8, -np.inf)
    log_weights += 2 * (np.arange(ITEM_COUNT) % 2 == segments[users, None])
    log_weights += 1.5 * ((np.arange(ITEM_COUNT) % 5 == 0) & (days - arrival_days[users] < 2)[:, None])
    items = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(1)
    actions = pl.DataFrame({"user": users, "item": items, "time": START + (days * DAY).astype(int)})
    follows = pl.DataFrame({"follower": users, "followee": rng.integers(USER_COUNT, size=len(users))})
    actions = actions.filter(TIME < START + 60 * DAY).sort("time").unique(["user", "item"], keep="first")
    return follows, actions, pl.DataFrame({"user": range(USER_COUNT), "segment": np.take(["even", "odd"], segments)})


FOLLOWS, ACTIONS, USERS = simulate_arrivals()


@cache
def train_model(model):
    return influence.fit(
        FOLLOWS, ACTIONS.filter(TIME <= CUTOFF), horizon=HORIZON, model=model, max_instances=20_000, epochs=4
    )


def select_arrival_actions(time):
    return ACTIONS.filter(TIME.is_between(time, time + HORIZON, "right") & (TIME.min().over("user") > time))


@pytest.mark.parametrize("model", ["temporal", "gcn"])
def test_anonymous_user_gets_the_hits_of_trending_items_with_calibrated_probabilities(model):
    tables = train_model(model).read(FOLLOWS, ACTIONS)
    hits = trending_hits = expected_hits = 0
    for time in FORECAST_TIMES:
        actual = select_arrival_actions(time)
        rows = train_model(model).predict(tables, at=time, user=UNKNOWN_USER, top=10, reasons=False)
        counts = ACTIONS.filter(TIME.le(time)).group_by("item").agg(score=((TIME - time) / HORIZON).exp().sum())
        hits += len(actual.join(rows, "item"))
        trending_hits += len(actual.join(counts.top_k(10, by="score"), "item"))
        expected_hits += rows["probability"].sum() * actual["user"].n_unique()
    assert hits >= trending_hits
    assert 0.8 < expected_hits / hits < 1.25


def test_sign_up_attributes_personalize_the_list_of_a_user_without_actions():
    history = ACTIONS.filter(TIME <= CUTOFF)
    users = pl.concat([USERS, USERS.with_columns(pl.col("user") + USER_COUNT)])  # half of them never act
    model = influence.fit(actions=history, users=users, horizon=HORIZON, max_instances=20_000, epochs=4)
    tables = model.read(actions=history, users=users)
    waiting = users.join(history, "user", "anti")["user"][::10]
    rows = model.predict(tables, user=waiting, per_user=5).join(users, "user")
    assert rows.select(((pl.col("item") % 2 == 0) == (pl.col("segment") == "even")).mean()).item() > 0.7

    # A listed user may not arrive at all, so the probabilities add up to the arrivals' actions.
    total = 10 * model.predict(tables, user=waiting)["probability"].sum()
    assert 0.7 < total / len(select_arrival_actions(CUTOFF).join(history, "item", "semi")) < 1.4


def test_sign_up_after_the_last_action_is_reported_and_read_with_at(caplog):
    model = train_model("temporal")
    tables = model.read(FOLLOWS, ACTIONS.filter(TIME <= CUTOFF))
    anonymous = model.predict(tables, user=UNKNOWN_USER, top=1)["probability"].item()
    tables = tables.append(users={"user": UNKNOWN_USER, "time": CUTOFF + 60, "tags": ["a", "b"]})
    assert model.predict(tables, user=UNKNOWN_USER, top=1)["probability"].item() == anonymous
    assert "first appear after the last action" in caplog.text
    assert model.predict(tables, user=UNKNOWN_USER, top=1, at=CUTOFF + 60)["probability"].item() < anonymous / 2
