"""Tests that `Tables.append` gives the same tables, scores and errors as reading all rows again."""

import numpy as np
import polars as pl
import pytest

import influence
from influence.calibration.drift_correction import DriftCorrection
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, sample_queries, train_model
from tests.helpers.tables import assert_tables_equal


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_any_split_into_appends_gives_the_same_tables(seed, undirected):
    """With new ids, repeats, earlier times, new relations, and columns that only some of the rows have."""
    rng = np.random.default_rng(seed)
    columns = ["time", "weight", "relation"]

    def generate_rows(step):
        users = [f"u{k}" for k in range(10 + 7 * step * (seed % 2))]
        edges = pl.DataFrame({"follower": rng.choice(users, 40), "followee": rng.choice(users, 40)})
        edges = edges.with_columns(time=rng.integers(9, size=40), weight=rng.integers(1, 4, 40))
        edges = edges.with_columns(relation=rng.choice(list("dcba"[: step + 1]), 40))
        log = {"user": rng.choice(users, 30), "item": rng.choice(list("zyxwv"[: step + 2]), 30)}
        return edges.drop(rng.choice(columns, rng.integers(3)).tolist()), pl.DataFrame(
            log | {"time": rng.integers(1, 9, 30)}
        )

    follows, actions = map(list, zip(*map(generate_rows, range(4)), strict=True))
    attributes = pl.DataFrame({"user": ["u1", "u3", "u9"], "age": [3, 1, 2]})
    original = tables = read_tables(follows[0], actions[0], attributes, undirected=undirected)
    tables = tables.append(actions[1], follows[1]).append(actions=actions[2]).append(follows=follows[2])
    tables = tables.append(follows=follows[3], actions=actions[3])
    assert_tables_equal(
        tables, read_tables(pl.concat(follows, how="diagonal"), pl.concat(actions), attributes, undirected=undirected)
    )
    assert_tables_equal(original, read_tables(follows[0], actions[0], attributes, undirected=undirected))


@pytest.mark.parametrize("name", ["temporal", "gat"])
def test_appended_tables_give_the_scores_of_a_full_read(name):
    (follows, actions, users) = build_scenario().tables
    model = train_model(name)
    cutoff = START + 18 * DAY
    edges = follows[:3].with_columns(follower=pl.lit("a new user"), time=pl.lit(cutoff + 1, pl.Int64))
    follows = pl.concat([follows, edges])
    queries = sample_queries().extend(sample_queries(1).with_columns(user=pl.lit("a new user")))
    early, late = (
        [table.filter(keep) for table in (follows, actions)]
        for keep in (pl.col("time") <= cutoff, pl.col("time") > cutoff)
    )
    tables = model.read(*early, users).append(follows=late[0], actions=late[1])
    assert model.predict(tables, queries=queries).equals(model.predict(follows, actions, users, queries=queries))


def test_appended_rows_use_the_runs_column_names_and_may_be_empty():
    follows, actions, users = build_scenario().tables
    renamed_actions = actions.rename({"user": "account"})
    tables = train_model().read(follows, renamed_actions[:-5], users, column={"user": "account"})
    assert_tables_equal(tables.append(actions=renamed_actions[-5:]), train_model().read(*build_scenario().tables))
    assert_tables_equal(tables.append(actions=renamed_actions.clear(), follows=[]), tables)
    with pytest.raises(influence.InputError, match="row 1"):
        tables.append(actions=[{"account": "u1", "item": "i1", "time": "soon"}])


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("columns", [(), ("time", "weight"), ("time", "end")])
def test_later_rows_are_spliced_in_as_a_full_read_would_index_them(undirected, columns):
    """Rows in time order and with the same columns, which is when no index is rebuilt."""
    rng = np.random.default_rng(0)
    follows = []
    actions = []
    tables = None
    for step in range(6):
        users = 12 + 3 * (step // 2)
        start_times = rng.integers(1, 9, 25)
        edges = {
            "follower": rng.integers(users, size=25),
            "followee": rng.integers(users, size=25),
            "time": start_times,
        }
        edges |= {"weight": rng.integers(1, 4, 25), "end": start_times + rng.integers(1, 9, 25)}
        follows.append(pl.DataFrame(edges).select("follower", "followee", *columns))
        log = {"user": rng.integers(users, size=20), "item": rng.integers(8 + step, size=20)}
        actions.append(pl.DataFrame(log | {"time": 2 * step + rng.integers(1, 4, 20)}))
        reread = read_tables(pl.concat(follows), pl.concat(actions), undirected=undirected)
        tables = tables.append(actions[-1], follows[-1]) if step else reread
        assert_tables_equal(tables, reread)


def test_drift_correction_is_reused_after_later_rows_and_recomputed_after_earlier_rows(monkeypatch):
    (follows, actions, users) = build_scenario().tables
    cutoff = START + 20 * DAY
    model = influence.fit(follows, actions.filter(pl.col("time") <= cutoff), users, model="gbdt", **FAST_OPTIONS)
    measured_windows = []
    measure_window = DriftCorrection._measure_window
    monkeypatch.setattr(
        DriftCorrection,
        "_measure_window",
        lambda self, window: measured_windows.append(window) or measure_window(self, window),
    )
    delayed_rows = actions.filter(pl.col("time").is_between(cutoff + 5 * DAY, cutoff + 6 * DAY))[::3]
    early = actions.filter(pl.col("time") <= cutoff + 7 * DAY).join(delayed_rows, ["user", "item"], "anti")
    tables = model.read(follows, early, users)
    rows = [early]
    model.predict(tables, user="u1", top=5)
    for new_rows, expected_windows in (
        (actions.filter(pl.col("time") > cutoff + 7 * DAY)[:5], []),
        (delayed_rows, [2]),
    ):
        measured_windows.clear()
        tables = tables.append(actions=new_rows)
        rows = [*rows, new_rows]
        top = model.predict(tables, user="u1", top=5)
        assert measured_windows == expected_windows
        assert top.equals(model.predict(follows, pl.concat(rows), users, user="u1", top=5))


def test_appended_rows_are_rejected_like_a_full_read():
    tables = train_model().read(*build_scenario().tables)
    latest = build_scenario().actions[-400:]
    later = latest.with_columns(pl.col("time") + latest["time"][-1] - latest["time"][0] + 1)
    for rows, message in (
        (later.with_columns(user=pl.format("id-{}", "user")), "only new users"),
        (later.with_columns(item=pl.lit("new"), time=pl.lit(4_102_444_800)), "placeholders"),
        (build_scenario().actions.with_columns(pl.col("time") - DAY), "time unit, zone or origin"),
    ):
        with pytest.raises(influence.InputError, match=message):
            train_model().predict(tables.append(actions=rows), top=1)


def test_item_that_reappears_in_a_truncated_log_stays_truncated():
    follows, actions, users = build_scenario().tables
    window = actions.filter(pl.col("time") > START + 8 * DAY, pl.col("item") != actions["item"][0])
    rows = actions[-10:].with_columns(pl.col("time") + 3600, item=pl.lit(actions["item"][0]))
    tables = train_model().read(train_model().read(follows, window, users).append(actions=rows))
    reread = train_model().read(follows, window.vstack(rows), users)
    actual, expected = (train_model().predictors.get_predictor(version).truncated_items for version in (tables, reread))
    assert actions["item"][0] in actual == expected


def test_appended_rows_that_leave_a_gap_in_the_runs_data_are_rejected():
    follows, actions, users = build_scenario().tables
    tables = train_model().read(follows, actions.filter(pl.col("time") < START + 28 * DAY), users)
    with pytest.raises(influence.InputError, match="hole"):
        train_model().predict(
            tables.append(actions=actions[-30:].with_columns(pl.col("time") + DAY, item=pl.lit("new")))
        )
