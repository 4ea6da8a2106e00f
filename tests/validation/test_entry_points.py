"""Every entry point validates simulated tables alike, and from what was known at the forecast time."""

import dataclasses
import gc
import weakref
from datetime import UTC, datetime
from functools import cache

import numpy as np
import polars as pl
import pytest

import influence
from influence import InputError
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.validation.validate import validate_tables

HOUR = 3600
TIME = pl.col("time")
PAIR = ["user", "item"]
OPTIONS = {"horizon": "1d", "model": "gbdt", "max_instances": 6000}


@cache
def build_scenario(browsing=None):
    """Return undated edges, 30 days of actions, and a model trained on the first 20."""
    simulation = influence.simulate(1200, 12_000, 100, seed=7, browsing=browsing)
    training_actions = simulation.actions.filter(TIME <= START + 20 * DAY)
    model = influence.fit(simulation.follows, training_actions, action=browsing and "adopt", **OPTIONS)
    return simulation.follows, simulation.actions, model


def test_forecast_between_monthly_timestamps_equals_forecast_at_the_previous_one():
    follows, actions, _ = build_scenario()
    months = pl.format("{}mo", (TIME - START) // DAY)
    monthly = actions.with_columns(time=pl.date(2020, 1, 1).dt.offset_by(months))
    first_day = datetime(2022, 2, 1, tzinfo=UTC)
    model = influence.fit(follows, monthly.filter(first_day.date() >= TIME), **OPTIONS | {"horizon": "1mo"})
    expected = model.predict(follows, monthly, at=first_day, top=50).drop("time")
    for time in (first_day.replace(day=15), first_day.replace(day=28, hour=23)):
        assert model.predict(follows, monthly, at=time, top=50).drop("time").equals(expected)


def test_retention_window_must_cover_half_of_the_training_period():
    follows, actions, model = build_scenario()
    with pytest.raises(InputError, match=r"too short.*at least 10"):
        model.predict(follows, actions.filter(TIME.is_between(START + 18 * DAY, START + 22 * DAY)), top=5)
    tables = model.read(follows, actions.filter(TIME > START + 15 * DAY))
    assert len(model.predict(tables, top=5)) == 5
    with pytest.raises(InputError, match="too short"):
        model.predict(tables, at=START + 21 * DAY, top=5)


def test_item_whose_adopters_precede_the_retention_window_is_rejected_everywhere():
    follows, actions, model = build_scenario()
    retained = actions.filter(TIME > START + 15 * DAY)
    user, item, _ = actions.filter(TIME <= START + 15 * DAY).join(retained, "item", "semi").row(-1)
    tables = model.read(follows, retained)
    for call in (
        lambda: model.predict(tables, item=item),
        lambda: model.predict(tables, queries=[(user, item, actions["time"].max())]),
        lambda: model.explain(tables, user=user, item=item),
        lambda: model.adopters(tables, item=item),
        lambda: model.influencers(tables, item=item),
    ):
        with pytest.raises(InputError, match="lacks the earlier adopters"):
            call()


@pytest.mark.parametrize("at", [START + 10 * DAY, START + 25 * DAY])
def test_edge_counts_only_from_its_start_for_a_run_trained_on_undated_edges(at):
    follows, actions, model = build_scenario()
    new_edges = follows.head(1000).select(follower="followee", followee="follower")
    tables = model.read(follows, actions)
    future = tables.append(follows=new_edges.with_columns(time=at + 1))
    past = tables.append(follows=new_edges.with_columns(time=at))
    assert model.predict(future, at=at, among="exposed").equals(model.predict(tables, at=at, among="exposed"))
    if at < START + 20 * DAY:  # later, the drift correction also sees when the edges began
        undated = tables.append(follows=new_edges)
        assert model.predict(past, at=at, among="exposed").equals(model.predict(undated, at=at, among="exposed"))


def test_restarted_edge_counts_for_a_run_trained_on_undated_edges():
    follows, actions, model = build_scenario()
    at = START + 19 * DAY
    tables = model.read(follows, actions)
    ended = tables.append(follows=follows.head(1000).with_columns(end=at - 3 * DAY))
    restarted = ended.append(follows=follows.head(1000).with_columns(time=at - 2 * DAY))
    counts = [len(model.predict(version, at=at, among="exposed")) for version in (tables, ended, restarted)]
    assert counts[0] == counts[2] > counts[1]


@pytest.mark.parametrize("wrong_time", [TIME * 1000, TIME + 5 * HOUR, TIME + 400 * DAY])
def test_rows_dated_after_the_log_neither_move_the_forecast_nor_are_listed(wrong_time):
    follows, actions, model = build_scenario()
    expected = model.predict(follows, actions, top=8)
    misdated = expected.head(3).select(*PAIR, time=wrong_time).cast(actions.schema)
    assert model.predict(follows, pl.concat([actions, misdated]), top=5).equals(expected[3:])


def test_query_is_rejected_whatever_else_is_in_its_batch():
    follows, actions, model = build_scenario()
    tables = model.read(follows, actions.filter(TIME > START + 15 * DAY))
    item = actions["item"].unique(maintain_order=True)[-30]
    early, late, latest = [(7, item, START + day * DAY) for day in (22, 27, 29)]
    assert len(model.predict(tables, queries=[late, latest])) == 2
    for queries in ([early], [early, late], [latest, early, late]):
        with pytest.raises(InputError, match="too short"):
            model.predict(tables, queries=queries)


def test_appended_edges_are_validated_like_edges_that_are_read():
    follows, actions, model = build_scenario()
    tables = model.read(follows, actions).append(actions=[(1, 1, actions["time"].max() + 1)])
    with pytest.raises(InputError, match="are mutual"):
        model.predict(tables.append(follows=follows.select(follower="followee", followee="follower")), top=1)


@pytest.mark.parametrize("max_staleness", [None, "6h"])
def test_log_whose_adoptions_stop_before_its_views_is_rejected(max_staleness):
    follows, actions, model = build_scenario(browsing=0.5)
    end = actions["time"].max()
    incomplete = actions.filter((pl.col("action") == "view") | (end - 4 * DAY >= TIME))
    assert len(model.predict(follows, actions, top=1, at=end, max_staleness=max_staleness)) == 1
    with pytest.raises(InputError, match=r"the adoptions in .* stop at"):
        model.predict(follows, incomplete, top=1, at=end, max_staleness=max_staleness)


def test_report_rejects_the_log_that_adopters_rejects(tmp_path):
    follows, actions, model = build_scenario()
    tables = model.read(follows, actions.filter(TIME.is_between(START + 18 * DAY, START + 22 * DAY)))
    for call in (lambda: model.adopters(tables), lambda: influence.report(model, tables, out=tmp_path / "r.html")):
        with pytest.raises(InputError, match="too short"):
            call()


@pytest.mark.parametrize(("later_time", "is_placeholder"), [(START + 28 * DAY, False), (4_102_444_800, True)])
def test_spike_or_placeholders_after_the_forecast_time_are_ignored(later_time, is_placeholder):
    follows, actions, model = build_scenario()
    rng = np.random.default_rng(0)
    rows = {"user": rng.integers(1200, size=3000), "item": rng.integers(100, size=3000), "time": later_time}
    tables = model.read(follows, pl.concat([actions, pl.DataFrame(rows).cast(actions.schema)]))
    at = START + 24 * DAY
    expected = model.predict(follows, actions, at=at, top=10)
    assert model.predict(tables, at=at, top=10).equals(expected)
    np.testing.assert_allclose(model.predict(tables, queries=expected[:, :3])["probability"], expected["probability"])
    if is_placeholder:
        with pytest.raises(influence.ValidationError, match="placeholders"):
            model.predict(tables, top=10)


def test_validation_reports_every_error_without_raising_or_logging(caplog):
    follows, actions, model = build_scenario()
    swapped = follows.select(follower="followee", followee="follower")
    tables = read_tables(swapped, actions.sample(fraction=0.5, seed=0))
    caplog.clear()
    report = validate_tables(tables, model.run.horizon, model.run.get_training_reference())
    assert [error.code for error in report.errors] == ["lost_actions", "lost_edges"]
    assert not caplog.records


def test_scoring_leaves_tables_unchanged_and_does_not_keep_them_alive():
    follows, actions, model = build_scenario()
    tables = model.read(follows, actions)
    attributes = dict(vars(tables))
    model.predict(tables, top=5)
    model.influencers(tables, top=1)
    assert vars(tables).keys() == attributes.keys()
    with pytest.raises(dataclasses.FrozenInstanceError):
        tables.log = None
    references = [weakref.ref(tables), weakref.ref(tables.log.time)]
    del tables, attributes
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]
