"""`influence validate` and `influence.validate` on simulated tables."""

import json
from datetime import datetime
from functools import cache

import polars as pl
import pytest

import influence
from influence.data.simulate import DAY, START, simulate
from tests.helpers.scenario import build_scenario, train_model

TIME = pl.col("time")


@cache
def build_actions():
    return simulate(500, 4000, 40, repeats=0.5).actions


def get_error_codes(result):
    return [error["code"] for error in result["errors"]]


@pytest.mark.parametrize("repeats", [False, True])
def test_profile_matches_the_rows(repeats):
    actions = build_actions()
    users = pl.DataFrame({"user": range(500), "age": range(500), "plan": ["free", "paid"] * 250})
    follows = pl.DataFrame({"follower": range(100), "followee": range(1, 101)})
    result = influence.validate(follows, actions, users, repeats=repeats)
    adoptions = actions.unique(["user", "item"], keep="first", maintain_order=True)
    events = actions if repeats else adoptions
    ages = events.select(TIME - TIME.min().over("user"), item=TIME - TIME.min().over("item"))[len(events) // 2 :]
    assert result["errors"] == []
    assert result["profile"] == {
        "actions": len(actions),
        "other_actions": 0,
        "users": actions["user"].n_unique(),
        "items": 40,
        "start": events["time"].min(),
        "end": events["time"].max(),
        "time_resolution": "1s",
        "horizon": "1d",
        "actions_per_day": pytest.approx(len(actions) / 30, rel=0.03),
        "repeat_fraction": pytest.approx(1 - len(adoptions) / len(actions)),
        "new_user_fraction": pytest.approx((ages["time"] < DAY).mean()),
        "new_item_fraction": pytest.approx((ages["item"] < DAY).mean()),
        "edges": 100,
        "connected_fraction": pytest.approx((actions["user"].unique() <= 100).mean()),
        "user_attributes": {"age": "number", "plan": "text"},
        "item_attributes": {},
    }
    advice = " ".join(result["advice"])
    assert ("`repeats=True`" in advice) != repeats
    assert "have edges" in advice


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        (START + (TIME - START) // 10, "1h"),
        (TIME // (3 * DAY) * 3 * DAY, "3d"),
        (pl.date(2020, 1, 1).dt.offset_by(pl.format("{}mo", (TIME - START) // DAY)), "1mo"),
        ((TIME - START) // 1000, "100"),
        (TIME * 1000, "86400000"),
    ],
)
def test_suggested_horizon_suits_the_log_and_is_accepted(time, expected):
    actions = build_actions().with_columns(time=time)
    result = influence.validate(actions=actions)
    assert result["profile"]["horizon"] == expected
    assert result["errors"] == influence.validate(actions=actions, horizon=expected)["errors"] == []


@pytest.mark.parametrize("horizon", ["20d", "soon"])
def test_unusable_horizon_is_an_error(horizon):
    assert get_error_codes(influence.validate(actions=build_actions(), horizon=horizon)) == ["horizon"]


@pytest.mark.parametrize("rows", [[(1, 1, START)], [(1, 1, 5), (2, 1, 5)], [(1, 1, 0), (1, 2, 253402300799)]])
def test_tiny_log_is_an_error_with_a_profile(rows):
    result = influence.validate(actions=rows)
    assert result["errors"] and result["profile"]["actions"] == len(rows)


def test_placeholder_dates_are_an_error_in_bulk_and_otherwise_an_anomaly():
    def validate_with_placeholders(interval):
        is_undated = pl.int_range(pl.len()) % interval == 0
        return influence.validate(
            actions=build_actions().with_columns(time=pl.when(is_undated).then(0).otherwise(TIME))
        )

    assert get_error_codes(validate_with_placeholders(10)) == ["timestamps"]
    result = validate_with_placeholders(1000)
    assert result["errors"] == [] and result["profile"]["start"] > START
    assert "placeholder_dates" in [anomaly["code"] for anomaly in result["anomalies"]]


@pytest.mark.parametrize("as_dates", [False, True])
def test_closure_is_an_anomaly_in_the_times_of_the_log(cli, tmp_path, as_dates):
    actions = build_actions().filter(~TIME.is_between(START + 20 * DAY, START + 23 * DAY))
    actions.with_columns(pl.from_epoch("time") if as_dates else TIME).write_csv(tmp_path / "actions.csv")
    result = cli("validate", "--actions", tmp_path / "actions.csv", "--json")
    assert result.code == 0
    document = json.loads(result.out)
    (anomaly,) = document["anomalies"]
    times = [anomaly["start"], anomaly["end"]]
    if as_dates:
        times = [datetime.fromisoformat(time).timestamp() for time in times]
    assert times == pytest.approx([START + 20 * DAY, START + 23 * DAY], abs=DAY / 2)
    assert "give --repeats" in " ".join(document["advice"])


@pytest.mark.parametrize("content", [None, b"", b"user,thing,time\na,x,1\n", b"user,item,time\na,x,never\n"])
def test_unreadable_table_is_an_error_entry(cli, tmp_path, content):
    if content is not None:
        (tmp_path / "actions.csv").write_bytes(content)
    result = cli("validate", "--actions", tmp_path / "actions.csv", "--json")
    assert result.code == 2
    (error,) = json.loads(result.out)["errors"]
    assert error["code"] == "unreadable_table" and "actions.csv" in error["message"]


def test_text_output_for_a_saved_run(cli, files):
    result = cli("validate", *files.flags, "--run", files.run)
    assert result.code == 0
    assert "age (number), plan (text)" in result.out and "errors: 0" in result.out
    result = cli("validate", *files.flags, "--run", files.run, "--max-staleness", "2d")
    assert result.code == 2
    assert "stale" in result.out and "--max-staleness" in result.out


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (lambda tables: {"follows": None}, ["mismatched_ids"]),
        (lambda tables: {"users": None}, ["missing_inputs"]),
        (lambda tables: {"horizon": "3d"}, ["forecast"]),
        (lambda tables: {"actions": tables.actions.with_columns(TIME * 1000)}, ["unreadable_table"]),
        (lambda tables: {"actions": tables.actions[::2], "users": None}, ["lost_actions", "missing_inputs"]),
    ],
)
def test_errors_with_a_run_begin_with_that_of_predict(change, codes):
    scenario = build_scenario()
    arguments = dict(zip(("follows", "actions", "users"), scenario.tables, strict=True)) | change(scenario)
    result = influence.validate(**arguments, run=train_model("gbdt"))
    assert get_error_codes(result) == codes
    with pytest.raises(influence.InputError) as error:
        train_model("gbdt").predict(**arguments, top=1)
    assert result["errors"][0]["message"] == str(error.value)


def test_options_that_would_be_ignored_are_rejected():
    with pytest.raises(influence.OptionError, match="`repeats` differs"):
        influence.validate(*build_scenario().tables, run=train_model("gbdt"), repeats=True)
    with pytest.raises(influence.OptionError, match="give `run`"):
        influence.validate(actions=build_actions(), max_staleness="1d")


def test_run_with_repeats_and_without_a_graph():
    actions = build_actions()
    training_actions = actions.filter(TIME < START + 24 * DAY)
    model = influence.fit(actions=training_actions, horizon="2d", repeats=True, model="gbdt", max_instances=6000)
    assert influence.validate(actions=actions, run=model)["errors"] == []
    assert influence.validate(actions=actions.filter(TIME > START + 10 * DAY), run=model)["errors"] == []
    adoptions = actions.unique(["user", "item"], keep="first")
    assert get_error_codes(influence.validate(actions=adoptions, run=model))[0] == "lost_actions"
    with pytest.raises(influence.ValidationError, match="forecasts repeats"):
        model.predict(actions=adoptions, top=1)
