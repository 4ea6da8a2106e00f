"""The periods that `validate` reports for anomalies of simulated logs."""

import numpy as np
import polars as pl

import influence
from influence.data.simulate import DAY, START


def sample_actions(row_count, start, duration):
    rng = np.random.default_rng(row_count)
    users, items = rng.integers(1000, size=(2, row_count))
    return pl.DataFrame({"user": users, "item": items, "time": start + rng.integers(duration, size=row_count)})


def test_spike_of_views_after_the_last_adoption_is_reported():
    purchases = sample_actions(60, START, 29 * DAY).with_columns(action=pl.lit("buy"))
    views = pl.concat([sample_actions(6000, START, 30 * DAY), sample_actions(2000, START + 30 * DAY - 7200, 3600)])
    actions = pl.concat([purchases, views.with_columns(action=pl.lit("view"))])
    (anomaly,) = influence.validate(actions=actions, action="buy", horizon="1d")["anomalies"]
    assert anomaly["code"] == "spike" and "'view' rows" in anomaly["message"]
    assert anomaly["start"] > purchases["time"].max()


def test_messages_on_a_daily_log_name_the_affected_dates(caplog):
    caplog.set_level("INFO", "influence")
    actions = pl.concat([sample_actions(9000, 0, 60), sample_actions(1500, 19, 1)])
    actions = actions.filter(~pl.col("time").is_in([39, 40]))
    actions = actions.with_columns(time=pl.date(2024, 1, 1) + pl.duration(days="time"))
    spike, gap = (anomaly["message"] for anomaly in influence.validate(actions=actions, horizon="1d")["anomalies"])
    assert "spike at 2024-01-20 00:00:00 UTC:" in spike
    assert "gap from 2024-02-09 00:00:00 UTC to 2024-02-10 00:00:00 UTC:" in gap
    assert caplog.messages == []
