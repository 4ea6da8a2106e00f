"""Shorter horizons follow the log's daily and weekly cycle, and a closed population still calibrates new users."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import influence
from influence.calibration.seasonality import convert_to_activity_time, fit_weekly_profile
from influence.data.simulate import DAY, START

HOUR = 3600
CUTOFF = START + 30 * DAY


def simulate_shop():
    """Return 32 days of orders by a fixed set of customers, from 08:00 to 20:00."""
    rng = np.random.default_rng(0)
    times = START + rng.integers(32, size=16_000) * DAY + rng.integers(8 * HOUR, 20 * HOUR, 16_000)
    return pl.DataFrame({"user": rng.integers(150, size=16_000), "item": rng.zipf(1.3, 16_000) % 40, "time": times})


@cache
def train_model():
    history = simulate_shop().filter(pl.col("time") <= CUTOFF)
    return influence.fit(actions=history, horizon="1d", repeats=True, model="gbdt", max_instances=8000)


def test_short_window_follows_the_opening_hours():
    actions = simulate_shop()
    tables = train_model().read(actions=actions)
    morning = CUTOFF + 9 * HOUR
    open_total, closed_total = (
        train_model().predict(tables, at=time, horizon="3h")["probability"].sum()
        for time in (morning, morning + 12 * HOUR)
    )
    actual = actions.filter(pl.col("time").is_between(morning, morning + 3 * HOUR, "right")).n_unique(["user", "item"])
    assert open_total / actual == pytest.approx(1, abs=0.25)
    assert closed_total < 0.05 * actual


def test_unknown_user_acts_on_at_least_one_item_although_nobody_has_arrived_lately():
    rows = train_model().predict(actions=simulate_shop(), at=CUTOFF - 5 * HOUR, user="newcomer")
    assert 0.95 < rows["probability"].sum() < 4


def test_profile_is_empty_without_a_cycle_and_finds_a_closed_weekday():
    times = np.sort(np.random.default_rng(0).integers(70 * DAY, size=30_000))
    assert not len(fit_weekly_profile(times, DAY))
    profile = fit_weekly_profile(times[times // DAY % 7 != 2], DAY)
    days = np.arange(7)
    shares = convert_to_activity_time(profile, DAY, days * DAY, np.full(7, DAY), 7 * DAY) / (7 * DAY)
    np.testing.assert_allclose(shares, (days != 2) / 6, atol=0.01)
