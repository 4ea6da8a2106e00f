"""Forecasts after spikes, gaps and changes of level, on simulated logs whose true rates are known.

Each user adopts each item at a constant rate, the product of their weights. Times are Unix seconds.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.inference import adjusted_history
from influence.inference.adjusted_history import adjust_tables
from influence.tasks.forecast_times import sample_forecast_times
from influence.validation.anomalies import detect_anomalies, find_anomalies, find_traffic_changes

HOUR = 3600
TICKS_PER_SECOND = 10**6
HORIZON = DAY * TICKS_PER_SECOND
TIME = pl.col("time")
USER_COUNT = 1500
ITEM_COUNT = 400
DAILY_ROWS = 500
EVENT_END = START + 38 * DAY
USER_WEIGHTS = np.random.default_rng(0).dirichlet(np.full(USER_COUNT, 2))
ITEM_WEIGHTS = np.random.default_rng(1).dirichlet(np.full(ITEM_COUNT, 2))


def sample_actions(row_count, start, duration):
    rng = np.random.default_rng(row_count)
    users = rng.choice(USER_COUNT, row_count, p=USER_WEIGHTS)
    items = rng.choice(ITEM_COUNT, row_count, p=ITEM_WEIGHTS)
    return pl.DataFrame({"user": users, "item": items, "time": start + rng.integers(duration, size=row_count)})


STEADY = sample_actions(45 * DAILY_ROWS, START, 45 * DAY)
SALE = sample_actions(10 * DAILY_ROWS, EVENT_END - DAY, DAY)
PROMOTION = sample_actions(200, EVENT_END - HOUR, 600).with_columns(item=pl.lit(7, pl.Int64))
IS_SAMPLED = pl.int_range(pl.len()) % 5 == 0
# By name: the log, the code of its anomaly, and its rate afterwards relative to the steady one.
LOGS = {
    "sale": (pl.concat([STEADY, SALE]), "spike", 1),
    "sign-ups": (pl.concat([STEADY, SALE.with_columns(pl.col("user") + USER_COUNT)]), "spike", 1),
    "import": (pl.concat([STEADY, SALE.with_columns(time=pl.lit(EVENT_END, pl.Int64))]), "spike", 1),
    "promotion": (pl.concat([STEADY, PROMOTION]), "promotion", 1),
    "closure": (STEADY.filter(~TIME.is_between(EVENT_END - 6 * DAY, EVENT_END)), "gap", 1),
    "partial outage": (STEADY.filter(~TIME.is_between(EVENT_END - 3 * DAY, EVENT_END) | IS_SAMPLED), "gap", 1),
    "decline": (STEADY.filter((TIME < EVENT_END - 2 * DAY) | IS_SAMPLED), None, 1 / 5),
}


@cache
def train_model():
    actions = STEADY.filter(TIME <= START + 30 * DAY)
    return influence.fit(actions=actions, horizon="1d", model="gbdt", max_instances=8000)


def sample_queries(time):
    return sample_actions(2000, time, 1)


@pytest.mark.parametrize("name", ["sign-ups", "promotion", "closure", "decline"])
def test_appends_through_an_anomaly_give_the_detections_and_scores_of_a_fresh_read(name, monkeypatch):
    actions = LOGS[name][0].filter(TIME < EVENT_END + 2 * DAY)
    rng = np.random.default_rng(0)
    arrival_times = actions["time"] + rng.integers(HOUR, size=len(actions))  # Some rows come late.
    cutoffs = EVENT_END + HOUR * np.array([-30, -9, -1, 0, 3, 30, 31, 32])
    model = train_model()
    tables = model.read(actions=actions.filter(arrival_times <= cutoffs[0]))
    for start, stop in pairwise(cutoffs):
        tables = tables.append(actions=actions.filter(arrival_times.is_between(start, stop, "right")))
        expected = model.read(actions=actions.filter(arrival_times <= stop))
        predictors = [model.predictors.get_predictor(version) for version in (tables, expected)]
        assert predictors[0].history.detections == predictors[1].history.detections
        queries = sample_queries(stop)[:200]
        expected_scores = model.predict(expected, queries=queries)
        if stop == cutoffs[-1] and name != "decline":  # The anomaly is over, so the adjusted history is only extended.
            assert predictors[0].history.get_changes(stop * TICKS_PER_SECOND)
            monkeypatch.setattr(adjusted_history, "adjust_tables", None)
        assert model.predict(tables, queries=queries).equals(expected_scores)


@pytest.mark.parametrize("name", LOGS)
def test_forecast_after_an_anomaly_matches_the_steady_log(name):
    actions, _, level = LOGS[name]
    model = train_model()
    items = list(range(7, ITEM_COUNT, 40))
    tables = [model.read(actions=log) for log in (actions, STEADY)]
    at = EVENT_END + 6 * HOUR
    totals = [model.adopters(version, item=items, at=at)["expected"].sum() for version in tables]
    assert totals[0] == pytest.approx(level * totals[1], rel=0.3)
    for time in (at, EVENT_END + 4 * DAY):
        scores = [model.predict(version, queries=sample_queries(time))["probability"] for version in tables]
        assert scores[0].sum() == pytest.approx(level * scores[1].sum(), rel=0.3)


@pytest.mark.parametrize("name", ["sale", "sign-ups", "promotion"])
def test_list_after_a_spike_has_the_true_probabilities(name):
    actions = LOGS[name][0]
    top = train_model().predict(actions=actions, at=EVENT_END + 6 * HOUR, item=list(range(20)), top=300)
    assert top["user"].max() < USER_COUNT
    true_rates = DAILY_ROWS * USER_WEIGHTS[top["user"]] * ITEM_WEIGHTS[top["item"]]
    assert top["probability"].sum() == pytest.approx(true_rates.sum(), rel=0.4)
    assert true_rates.mean() > 2 * DAILY_ROWS / USER_COUNT * ITEM_WEIGHTS[:20].mean()


@pytest.mark.parametrize("name", LOGS)
def test_score_near_an_anomaly_depends_on_no_later_row(name):
    actions = LOGS[name][0]
    model = train_model()
    times = EVENT_END + np.array([-10 * HOUR, 1000, 30 * HOUR])
    batches = [sample_queries(time).head(50) for time in times]
    actual = model.predict(actions=actions, queries=pl.concat(batches))["probability"]
    expected = [
        model.predict(actions=actions.filter(int(time) >= TIME), queries=batch)["probability"]
        for time, batch in zip(times, batches, strict=True)
    ]
    np.testing.assert_allclose(actual, pl.concat(expected), rtol=1e-5)


@pytest.mark.parametrize("step", [1, DAY])
@pytest.mark.parametrize("name", LOGS)
def test_anomaly_is_found_once_with_its_end(name, step):
    actions, code, _ = LOGS[name]
    findings = find_anomalies(read_tables(None, actions.with_columns(TIME // step * step)), HORIZON)
    assert [finding.code for finding in findings] == ([code] if code else [])
    for finding in findings:
        assert abs(finding.end // TICKS_PER_SECOND - EVENT_END) <= max(3 * HOUR, step)


@pytest.mark.parametrize("step", [1, DAY])
def test_detections_depend_on_no_later_row(step):
    rng = np.random.default_rng(0)
    is_open = pl.Series(rng.random(45) < 0.75).gather((STEADY["time"] - START) // DAY)
    actions = pl.concat([STEADY.filter(is_open), SALE, PROMOTION]).with_columns(TIME // step * step)
    tables = read_tables(None, actions)

    def get_known_changes(version, time):
        return [change for start, stop, change in detect_anomalies(version, HORIZON) if start <= time < stop]

    for time in rng.integers(START + 10 * DAY, START + 45 * DAY, 15) * TICKS_PER_SECOND:
        assert get_known_changes(tables.drop_actions_after(time), time) == get_known_changes(tables, time)
    assert len(get_known_changes(tables, time)) > 0


OPENING_HOURS = (TIME % DAY).is_between(9 * HOUR, 17 * HOUR) & ((TIME - START) // DAY % 7 < 5)
GROWING_TIME = START + (45 * DAY * ((TIME - START) / (45 * DAY)) ** (1 / 3)).cast(pl.Int64)


@pytest.mark.parametrize("hours", [1, 24, 168])
@pytest.mark.parametrize("actions", [STEADY, STEADY.filter(OPENING_HOURS), STEADY.with_columns(time=GROWING_TIME)])
def test_steady_traffic_opening_hours_and_growth_are_no_anomalies(actions, hours):
    assert find_anomalies(read_tables(None, actions), hours * HOUR * TICKS_PER_SECOND) == []


def test_removal_of_a_holiday_keeps_the_time_of_day():
    tables = read_tables(None, STEADY.filter(OPENING_HOURS & ((TIME - START) // DAY != 30)))
    adjusted = adjust_tables(tables, tuple(find_traffic_changes(tables, HORIZON)))
    is_earlier = tables.log.time < (START + 30 * DAY) * TICKS_PER_SECOND
    np.testing.assert_array_equal(adjusted.log.time, tables.log.time + HORIZON * is_earlier)


@pytest.mark.parametrize("name", ["import", "closure"])
def test_anomaly_of_another_action_type_is_adjusted_in_that_type_only(name):
    buys = sample_actions(9000, START, 45 * DAY).with_columns(action=pl.lit("buy"))
    tables = read_tables(None, pl.concat([buys, LOGS[name][0].with_columns(action=pl.lit("view"))]), action=["buy"])
    adjusted = adjust_tables(tables, tuple(find_traffic_changes(tables, HORIZON)))
    np.testing.assert_array_equal(adjusted.log.time, tables.log.time)
    ages = EVENT_END - adjusted.activity.time[adjusted.activity.get_type_mask(["view"])] // TICKS_PER_SECOND
    assert ((ages >= 0) & (ages < 2 * DAY)).sum() == pytest.approx(2 * DAILY_ROWS, rel=0.15)


@pytest.mark.parametrize("days", [1, 4])
def test_log_with_many_gaps_keeps_enough_training_windows(days):
    actions = STEADY.filter((TIME - START) // DAY % 5 < 3)
    horizon = days * HORIZON
    times = sample_forecast_times(read_tables(None, actions), horizon, None, np.random.default_rng(0))
    assert len(np.unique(times // horizon)) >= 10
