"""Runs that forecast repeats, and runs without a graph, on simulated logs."""

import logging
from functools import cache

import numpy as np
import polars as pl
import pytest

import influence
from influence import OptionError
from influence.data.simulate import DAY, START
from influence.retrieval import search
from tests.helpers.scenario import FAST_FLAGS, FAST_OPTIONS

PAIR = ["user", "item"]
CUTOFF = START + 22 * DAY
TIME = pl.col("time")
SIMULATION = influence.simulate(400, 4000, 24, seed=3, repeats=0.7)
ACTIONS = SIMULATION.actions
HISTORY = ACTIONS.filter(TIME <= CUTOFF)


@cache
def train_model(model="temporal", with_graph=False):
    options = FAST_OPTIONS | {"max_instances": 6000 if with_graph else 20_000}
    return influence.fit(SIMULATION.follows if with_graph else None, HISTORY, repeats=True, model=model, **options)


def select_window_pairs(time):
    return ACTIONS.filter(TIME.is_between(time, time + 2 * DAY, "right")).select(PAIR).unique()


def test_list_is_calibrated_and_ahead_of_the_decayed_frequency():
    hits = expected_hits = baseline_hits = 0
    for time in CUTOFF + DAY * np.array([0, 2, 4]):
        actual = select_window_pairs(time)
        rows = train_model().predict(actions=ACTIONS, at=time, top=200)
        frequency = ACTIONS.filter(TIME.le(time)).group_by(PAIR).agg(score=((TIME - time) / 8 / DAY).exp().sum())
        hits += len(rows.join(actual, PAIR))
        expected_hits += rows["probability"].sum()
        baseline_hits += len(frequency.top_k(200, by="score").join(actual, PAIR))
    assert hits > baseline_hits
    assert 0.8 < expected_hits / hits < 1.25


def test_one_list_ranks_repeated_and_new_pairs_and_can_be_limited_to_either():
    whole = train_model().predict(actions=HISTORY)
    is_repeat = whole.join(HISTORY.unique(PAIR), PAIR, "left", maintain_order="left")["time_right"].is_not_null()
    assert whole.columns == ["user", "item", "time", "probability", "status"]
    assert len(whole) == HISTORY["user"].n_unique() * HISTORY["item"].n_unique()
    assert (is_repeat == (whole["status"] == "repeat")).all() and whole["probability"].min() > 0
    for only, expected in (("repeats", whole.filter(is_repeat)), ("new", whole.filter(~is_repeat))):
        assert train_model().predict(actions=HISTORY, only=only, top=50).equals(expected.head(50))
    scored = train_model().predict(actions=HISTORY, queries=whole.select(*PAIR, "time").head(50))
    assert scored.equals(whole.head(50))


@pytest.mark.parametrize("limits", [{"top": 300}, {"per_user": 3}, {"top": 100, "only": "new"}])
def test_search_finds_the_exhaustive_list(monkeypatch, limits):
    monkeypatch.setattr(search, "MAX_EXHAUSTIVE_PAIRS", 0)
    monkeypatch.setattr(search, "MIN_ROUND_PAIRS", 1000)
    found = train_model().predict(actions=HISTORY, **limits)
    best = train_model().predict(actions=HISTORY, exhaustive=True, **limits)
    assert len(found) == len(best) == len(found.unique(PAIR))
    assert found["probability"].sum() > 0.99 * best["probability"].sum()


def test_scores_ignore_later_rows_and_survive_appending_and_saving(tmp_path):
    model = train_model()
    time = CUTOFF + 3 * DAY
    expected = model.predict(actions=ACTIONS.filter(TIME.le(time)), at=time, top=100)
    assert model.predict(actions=ACTIONS, at=time, top=100).equals(expected)
    appended = model.read(actions=HISTORY).append(actions=ACTIONS.filter(TIME > CUTOFF))
    assert model.predict(appended, at=time, top=100).equals(expected)
    model.save(tmp_path / "run")
    assert influence.load(tmp_path / "run").predict(actions=ACTIONS, at=time, top=100).equals(expected)


def test_adopters_counts_every_user_who_acts_once():
    forecast = train_model().adopters(actions=HISTORY)
    actual = select_window_pairs(CUTOFF).join(HISTORY, "item", "semi")
    parts = forecast.select(pl.sum_horizontal(pl.selectors.starts_with("from_"))).to_series()
    np.testing.assert_allclose(parts, forecast["expected"])
    assert 0.8 < forecast["from_repeats"].sum() / len(actual.join(HISTORY, PAIR, "semi")) < 1.25
    assert 0.75 < forecast["expected"].sum() / len(actual) < 1.33


@pytest.mark.parametrize("model", ["gcn", "count"])
def test_graph_models_forecast_repeats(model):
    forecaster = train_model(model, with_graph=True)
    tables = forecaster.read(SIMULATION.follows, HISTORY)
    rows = forecaster.predict(tables, top=50)
    user, item = rows.row(0)[:2]
    assert rows["status"][0] == "repeat"
    assert forecaster.explain(tables, user=user, item=item).probability == pytest.approx(rows["probability"][0])
    exposed = forecaster.predict(tables, among="exposed")
    adoptions = HISTORY.select(followee="user", item="item")
    expected = SIMULATION.follows.join(adoptions, "followee").select(user="follower", item="item").unique()
    assert exposed.select(PAIR).sort(PAIR).equals(expected.sort(PAIR))
    seeds = forecaster.influencers(tables, item=item, top=20)
    assert not set(seeds["user"]) & set(HISTORY.filter(item=item)["user"])


def test_run_without_a_graph_has_no_graph_features_or_second_model():
    run = train_model().run
    assert run.no_graph_model is None
    assert not any(feature.uses_graph for feature in run.input_builder.feature_plan.features)
    assert not {"network_lift", "coverage"} & run.evaluation.keys()
    assert run.evaluation["slices"]["repeats"]["auc"] > 0.6


@pytest.mark.parametrize(
    "call",
    [
        lambda model: influence.fit(actions=HISTORY, model="gat", **FAST_OPTIONS),
        lambda model: influence.fit(actions=HISTORY, model="count", **FAST_OPTIONS),
        lambda model: influence.fit(actions=HISTORY, protocol="paper"),
        lambda model: influence.shuffle_test(actions=HISTORY, horizon="1d"),
        lambda model: model.predict(actions=HISTORY, among="exposed"),
        lambda model: model.predict(actions=HISTORY, top=5, reasons=True),
        lambda model: model.explain(actions=HISTORY, user=HISTORY["user"][0], item=HISTORY["item"][0]),
        lambda model: model.influencers(actions=HISTORY),
        lambda model: model.adopters(actions=HISTORY, if_adopted=HISTORY.select(PAIR).head(1)),
    ],
)
def test_what_needs_a_graph_says_so(call):
    with pytest.raises(OptionError, match="needs a graph"):
        call(train_model())


def test_tables_must_have_a_graph_exactly_if_training_had_one():
    with pytest.raises(OptionError, match="trained without a graph"):
        train_model().predict(SIMULATION.follows, HISTORY)
    with pytest.raises(OptionError, match="trained with a graph"):
        train_model("count", with_graph=True).predict(actions=HISTORY)


def test_first_adoptions_without_a_graph_log_the_share_of_repeats(caplog):
    with caplog.at_level(logging.INFO, "influence"):
        model = influence.fit(actions=HISTORY, model="gbdt", **FAST_OPTIONS)
    assert f"{1 - len(HISTORY.unique(PAIR)) / len(HISTORY):.1%} of the rows are repeats" in caplog.text
    assert model.predict(actions=HISTORY, top=100).join(HISTORY, PAIR).is_empty()
    with pytest.raises(OptionError, match="only first adoptions"):
        model.predict(actions=HISTORY, only="repeats")


def test_commands_work_on_a_prepared_dataset_of_repeats(cli, tmp_path):
    ACTIONS.write_csv(tmp_path / "actions.csv")
    tables = ("--actions", tmp_path / "actions.csv")
    for command in (
        ("prepare", *tables, "--repeats", *FAST_FLAGS[:4], "--out", tmp_path / "dataset"),
        ("train", "--dataset", tmp_path / "dataset", "--model", "gbdt", "--out", tmp_path / "run"),
        ("predict", tmp_path / "run", *tables, "--top", 5, "--only", "repeats", "--out", tmp_path / "list.csv"),
        ("report", tmp_path / "run", *tables, "--out", tmp_path / "report.html"),
    ):
        result = cli(*command)
        assert result.code == 0, result.err
    assert pl.read_csv(tmp_path / "list.csv")["status"].to_list() == ["repeat"] * 5
