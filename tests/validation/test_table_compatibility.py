"""Tables that do not continue a run's training data are rejected, and the normal changes of a service are accepted.

A run is a trained model, which stores a `TrainingSample`. Most tests apply a `change` function to simulated training
tables and expect an error that matches `cause`. A retention window is a log from which the oldest rows were deleted.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import networkx as nx
import numpy as np
import polars as pl
import pytest

import influence
from influence import InputError
from influence.data.reading import read_graph, read_tables
from influence.data.simulate import DAY, START, simulate
from influence.persistence.serializers import deserialize_training_sample, serialize_training_sample
from influence.validation.reference import TrainingReference
from influence.validation.table_compatibility import build_training_sample
from influence.validation.validate import validate_tables
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, train_model

HORIZON = DAY * 10**6
END = START + 30 * DAY
TIME = pl.col("time")
USER = pl.col("user")
ITEM = pl.col("item")
SWAPPED_COLUMNS = {"follower": "followee", "followee": "follower"}


@cache
def build_simulation():
    return simulate(1000, 10_000, 60, seed=2)


def validate_against_sample(sample, tables):
    """Validate tables against a training sample, and return the report unless it has errors."""
    reference = TrainingReference(sample, HORIZON, int(sample.time[-1]), False, False, None)
    report = validate_tables(tables, HORIZON, reference)
    report.require_valid()
    return report


def validate_changed_tables(follows=lambda edges: edges, actions=lambda log: log, sample=None):
    """Apply the functions `follows` and `actions` to the simulated tables, and validate the result."""
    sample = sample or build_training_sample(read_tables(build_simulation().follows, build_simulation().actions))
    return validate_against_sample(
        sample, read_tables(follows(build_simulation().follows), actions(build_simulation().actions))
    )


def add_reverse_edges(follows):
    return pl.concat([follows, follows.rename(SWAPPED_COLUMNS)], how="diagonal")


def renumber_users(frame, *columns):
    new = np.random.default_rng(0).permutation(1000)
    return frame.with_columns(**{column: new[frame[column].to_numpy()] for column in columns})


def make_day_filter(first, last):
    """Return a function that removes the actions from day `first` to day `last`."""
    return lambda actions: actions.filter(~TIME.is_between(START + first * DAY, START + last * DAY))


def make_user_filter(remainder, modulus):
    """Return a function that removes the rows of users whose id modulo `modulus` is `remainder`."""
    return lambda frame: frame.filter(pl.all_horizontal(pl.col("^(user|followe.)$") % modulus != remainder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda edges: edges.rename(SWAPPED_COLUMNS), "the other way"),
        (lambda edges: edges.head(len(edges) // 20), "rows were cut"),
        (lambda edges: edges.sample(fraction=0.05, seed=0), "rows were cut"),
        (lambda edges: edges.sample(fraction=0.5, seed=0), "rows were cut"),
        (lambda edges: edges.sort("follower").head(len(edges) * 9 // 10), "rows were cut"),
        (lambda edges: edges.sort("followee").head(len(edges) * 9 // 10), "rows were cut"),
        (lambda edges: renumber_users(edges, "follower", "followee"), "renumbered"),
        (lambda edges: edges + 1, "renumbered"),
        (add_reverse_edges, "are mutual"),
        (lambda edges: nx.Graph(edges.rows()), "are mutual"),
    ],
)
def test_incompatible_edges_are_rejected(change, cause):
    with pytest.raises(InputError, match=cause):
        validate_changed_tables(follows=change)


def add_end_times(follows, end):
    """Give one edge in 20 a real end time, and the others `end`."""
    return follows.with_columns(end=pl.when(pl.int_range(pl.len()) % 20 == 0).then(START + 20 * DAY).otherwise(end))


def test_edges_that_end_in_9999_are_active():
    tables = [
        add_end_times(build_simulation().follows, end).with_columns(pl.from_epoch("end"))
        for end in (253402214400, None)
    ]
    far_future = build_training_sample(read_tables(tables[0], build_simulation().actions))
    null_end = build_training_sample(read_tables(tables[1], build_simulation().actions))
    assert far_future.edge_endpoints.size
    assert np.array_equal(far_future.edge_endpoints, null_end.edge_endpoints)
    exported = add_end_times(build_simulation().follows, END)
    expected = read_graph(tables[1])[1].followees.user
    assert len(expected)
    for follows in (tables[0], exported):
        assert np.array_equal(read_graph(follows)[1].followees.user, expected)
    with pytest.raises(InputError, match="have ended"):
        read_graph(add_end_times(build_simulation().follows, START))


@pytest.mark.parametrize("end", [-2208988800, START + 25 * DAY])
def test_placeholder_edge_end_time_is_rejected(end):
    with pytest.raises(InputError, match="leave `end` empty"):
        validate_changed_tables(follows=lambda edges: add_end_times(edges, end))
    with pytest.raises(InputError, match="leave `end` empty"):
        build_training_sample(read_tables(add_end_times(build_simulation().follows, end), build_simulation().actions))


def test_many_edges_with_real_end_times_are_accepted():
    row = pl.int_range(pl.len())
    report = validate_changed_tables(
        follows=lambda edges: edges.with_columns(end=pl.when(row % 2 == 0).then(START + row))
    )
    assert len(report.tables.graph.snapshot_at(END * 10**6).followees.user) == 5000


def validate_changed_new_rows(change):
    """Apply `change` to the rows from day 20 on, and validate the log against a sample that ends on day 18."""
    sample = build_training_sample(
        read_tables(build_simulation().follows, build_simulation().actions.filter(TIME < START + 18 * DAY))
    )
    old = build_simulation().actions.filter(TIME < START + 20 * DAY)
    new = build_simulation().actions.filter(TIME >= START + 20 * DAY)
    return validate_changed_tables(
        actions=lambda _: pl.concat([old, change(new)], how="vertical_relaxed"), sample=sample
    )


@pytest.mark.parametrize("entity", ["user", "item"])
@pytest.mark.parametrize("template", ["x{}", "00{}"])
def test_ids_reformatted_in_new_rows_are_rejected(entity, template):
    with pytest.raises(InputError, match=f"only new {entity}s from"):
        validate_changed_new_rows(lambda new: new.with_columns(pl.format(template, entity).alias(entity)))


def test_plausible_new_rows_cause_at_most_a_warning(caplog):
    validate_changed_new_rows(lambda new: pl.concat([new, new.with_columns(USER + 1000, ITEM + 1000)]))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    validate_changed_new_rows(lambda new: new.with_columns(ITEM + 1000))
    assert "only new items" in caplog.text
    validate_changed_new_rows(lambda new: new.with_columns(USER + 1000))
    assert "only new users" in caplog.text
    assert not validate_changed_new_rows(lambda new: new.sample(fraction=0.2, seed=0)).errors


def test_new_catalog_with_the_same_numbers_under_another_prefix_is_accepted():
    season = pl.when(TIME < START + 20 * DAY).then(pl.lit("spring")).otherwise(pl.lit("summer"))
    actions = build_simulation().actions.with_columns(item=pl.format("{}{}", season, "item"))
    sample = build_training_sample(read_tables(None, actions.filter(TIME < START + 18 * DAY)))
    assert "new_ids" in [
        anomaly.code for anomaly in validate_against_sample(sample, read_tables(None, actions)).anomalies
    ]


def test_ids_that_never_recur_cause_no_anomaly():
    actions = build_simulation().actions.with_columns(user=pl.int_range(pl.len()) // 2)
    sample = build_training_sample(read_tables(None, actions.filter(TIME < START + 18 * DAY)))
    assert validate_against_sample(sample, read_tables(None, actions)).anomalies == []


@cache
def build_repeated_actions(fraction):
    return simulate(300, 2000, 30, repeats=fraction).actions


def validate_changed_log(change, fraction=0.85, repeats=True):
    """Validate a changed log with repeats and without a graph against a sample of the original log."""
    actions = build_repeated_actions(fraction)
    arrays = serialize_training_sample(build_training_sample(read_tables(None, actions, repeats=repeats)))
    tables = read_tables(None, change(actions), repeats=repeats)
    return validate_against_sample(deserialize_training_sample(arrays), tables)


@pytest.mark.parametrize("fraction", [0.03, 0.85])
@pytest.mark.parametrize("keep", ["first", "last"])
def test_log_with_one_row_per_pair_is_rejected_for_a_run_with_repeats(fraction, keep):
    with pytest.raises(InputError, match="the run forecasts repeats"):
        validate_changed_log(lambda log: log.unique(["user", "item"], keep=keep), fraction)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda log: log.with_columns(TIME + 9 * DAY), "another time unit, zone or origin"),
        (lambda log: log.with_columns(USER + 1000), "hardly overlap"),
        (lambda log: log.sort("user").head(len(log) // 2), "rows were cut"),
        (make_day_filter(20, 21), "a hole"),
    ],
)
def test_incompatible_logs_are_rejected_with_repeats_and_without_a_graph(change, cause):
    with pytest.raises(InputError, match=cause):
        validate_changed_log(change)


@pytest.mark.parametrize("change", [lambda log: log, make_user_filter(0, 8), make_day_filter(15, 99)])
def test_deleted_users_and_earlier_exports_are_accepted_with_repeats_and_without_a_graph(change):
    assert not validate_changed_log(change).is_truncated


@pytest.mark.parametrize("repeats", [False, True])
def test_retention_window_of_a_log_with_repeats_excludes_items_only_for_first_adoptions(repeats):
    report = validate_changed_log(make_day_filter(0, 20), repeats=repeats)
    assert report.is_truncated
    assert bool(report.truncated_items) != repeats


def test_tables_must_have_a_graph_exactly_if_the_run_had_one():
    with_graph = read_tables(build_simulation().follows, build_simulation().actions)
    without_graph = read_tables(None, build_simulation().actions)
    with pytest.raises(InputError, match="give `follows`"):
        validate_against_sample(build_training_sample(with_graph), without_graph)
    with pytest.raises(InputError, match="drop `follows`"):
        validate_against_sample(build_training_sample(without_graph), with_graph)


@cache
def train_shop_model():
    """Return a model trained on purchases, views and user attributes, with its actions and users tables."""
    buys = build_simulation().actions
    rng = np.random.default_rng(0)
    views = buys.with_columns(user=pl.Series(rng.integers(0, 1000, len(buys))).cast(buys["user"].dtype))
    actions = pl.concat([buys.with_columns(action=pl.lit("buy")), views.with_columns(action=pl.lit("view"))])
    users = pl.DataFrame({"user": range(1000), "age": rng.integers(18, 80, 1000), "plan": ["free", "pro"] * 500})
    return (
        influence.fit(build_simulation().follows, actions, users, action="buy", model="gbdt", **FAST_OPTIONS),
        actions,
        users,
    )


VIEW = pl.col("action") == "view"
SOME_VIEWS = VIEW & (pl.int_range(pl.len()) % 3 == 0)
LATE_VIEWS = VIEW & (TIME > END - 5 * DAY)


def make_value_setter(rows, column, value):
    """Return a function that sets `column` to `value` in the selected `rows`."""
    return lambda log: log.with_columns(pl.when(rows).then(pl.lit(value)).otherwise(column).alias(column))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (make_value_setter(SOME_VIEWS, "time", 2**31 - 1), "placeholders"),
        (make_value_setter(LATE_VIEWS, "action", "page_view"), "stops at"),
        (lambda log: log.filter(~VIEW | (TIME < START + 12 * DAY)), "stops at"),
        (lambda log: log.filter(~SOME_VIEWS), "seen in training"),
        (lambda log: log.filter(~(VIEW & (TIME > END - DAY))), "stops at"),
    ],
)
def test_faulty_rows_of_another_action_type_are_rejected(change, cause):
    model, actions, users = train_shop_model()
    with pytest.raises(InputError, match=f"'view' rows.*({cause})"):
        model.predict(build_simulation().follows, change(actions), users, top=1)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (make_value_setter(SOME_VIEWS, "time", END - 3600), "spike"),
        (lambda log: log.filter(~(VIEW & TIME.is_between(END - 2 * DAY, END - DAY / 2))), "gap"),
    ],
)
def test_spike_or_gap_in_another_action_type_is_an_anomaly(change, code):
    model, actions, users = train_shop_model()
    result = influence.validate(build_simulation().follows, change(actions), users, run=model)
    assert result["errors"] == []
    assert code in [anomaly["code"] for anomaly in result["anomalies"] if "'view' rows" in anomaly["message"]]


def test_shorter_view_retention_and_attribute_drift_are_accepted():
    model, actions, users = train_shop_model()
    actions = actions.filter(~VIEW | (TIME > START + 10 * DAY))
    users = users[100:].with_columns(pl.col("age") + 5)
    assert len(model.predict(build_simulation().follows, actions, users, top=1)) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda users: users.with_columns(pl.col("age") * 100), "another unit"),
        (lambda users: users.with_columns(pl.col("plan").str.to_uppercase()), "none of the run's"),
        (lambda users: users.with_columns(age=pl.lit(None, pl.Float64)), "is empty"),
        (lambda users: users.head(50), "Export the whole table"),
    ],
)
def test_corrupted_attributes_are_rejected(change, cause):
    model, actions, users = train_shop_model()
    with pytest.raises(InputError, match=cause):
        model.read(build_simulation().follows, actions, change(users))


def test_swapped_columns_are_detected_when_most_edges_are_mutual():
    follows = pl.concat([add_reverse_edges(build_simulation().follows[500:]), build_simulation().follows[:500]])
    with pytest.raises(InputError, match="the other way"):
        validate_changed_tables(
            lambda _: follows.rename(SWAPPED_COLUMNS),
            sample=build_training_sample(read_tables(follows, build_simulation().actions)),
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda log: log.with_columns(TIME + 9 * DAY), "another time unit, zone or origin"),
        (lambda log: log.with_columns(TIME // DAY * DAY), "another time unit, zone or origin"),
        (lambda log: log.with_columns(ITEM + 1000), "hardly overlap"),
        (lambda log: renumber_users(log, "user"), "does not continue"),
        (lambda log: log.sample(fraction=0.5, seed=0), "does not continue"),
        (lambda log: log.sort("user").head(len(log) // 2), "does not continue"),
        (make_day_filter(27, 29.5), "a hole|rows were cut"),
        (make_day_filter(12, 12.5), "a hole"),
        (lambda log: log.filter(~TIME.is_between(START + 12 * DAY, START + 13 * DAY) | (USER % 20 == 0)), "a hole"),
        (lambda log: log.with_columns(ITEM + 1000, TIME + 40 * DAY), "outside the run's log"),
    ],
)
def test_incompatible_logs_are_rejected(change, cause):
    with pytest.raises(InputError, match=cause):
        validate_changed_tables(actions=change)


def test_gap_is_detected_from_a_single_sampled_adoption():
    full_sample = build_training_sample(read_tables(build_simulation().follows, build_simulation().actions))
    sparse_sample = replace(
        full_sample, user=full_sample.user[::100], item=full_sample.item[::100], time=full_sample.time[::100]
    )
    day = (sparse_sample.time[10] / 10**6 - START) / DAY
    with pytest.raises(InputError, match="a hole"):
        validate_changed_tables(actions=make_day_filter(day - 0.4, day + 0.4), sample=sparse_sample)


def get_oldest_items(count):
    return build_simulation().actions["item"].unique(maintain_order=True)[:count].implode()


@pytest.mark.parametrize(
    "change",
    [
        {"actions": lambda log: log.filter(~ITEM.is_in(get_oldest_items(2)))},
        {"actions": lambda log: log.filter(~ITEM.is_in(get_oldest_items(45)))},
        {"actions": lambda log: log.filter(ITEM % 2 == 0)},
        {"actions": make_user_filter(0, 8)},
        {"actions": make_user_filter(0, 8), "follows": make_user_filter(0, 8)},
        {"actions": make_user_filter(1, 3), "follows": make_user_filter(1, 3)},
        {"actions": lambda log: log.filter(log["user"][0] != USER)},
        {"follows": lambda edges: edges.sample(fraction=0.8, seed=0)},
        {
            "follows": lambda edges: pl.concat(
                [edges, renumber_users(edges, "followee"), edges + 1000], how="vertical_relaxed"
            )
        },
        {"actions": make_day_filter(15, 99)},
    ],
)
def test_retired_items_deleted_users_unfollows_and_growth_are_accepted(change):
    assert validate_changed_tables(**change).truncated_items == frozenset()


def test_clean_tables_are_returned_unchanged_and_the_sample_has_no_strings():
    tables = read_tables(*build_scenario().tables)
    arrays = serialize_training_sample(build_training_sample(tables))
    assert validate_against_sample(deserialize_training_sample(arrays), tables).tables is tables
    assert {array.dtype.kind for array in arrays.values()} == set("uib")


@pytest.mark.parametrize("days", [3, 10, 20])
def test_retention_window_truncates_exactly_the_items_that_lost_adopters(days):
    report = validate_changed_tables(actions=make_day_filter(0, days))
    tables = report.tables
    lost = set(build_simulation().actions.filter(START + days * DAY >= TIME)["item"].cast(pl.String))
    assert frozenset() != report.truncated_items == lost & set(tables.items.ids) != set(tables.items.ids)
    sample = build_training_sample(read_tables(build_simulation().follows, build_simulation().actions))
    assert validate_against_sample(sample, tables).tables is tables

    # An item that was absent from the window becomes a truncated item when an action on it is appended.
    first = build_simulation().actions.filter(build_simulation().actions["item"][0] != ITEM)["item"][0]
    window = validate_changed_tables(actions=lambda log: make_day_filter(0, days)(log).filter(first != ITEM))
    appended = validate_against_sample(sample, window.tables.append(actions=[(1, first, END)]))
    assert appended.truncated_items - window.truncated_items == {str(first)}


def test_format_1_run_rejects_a_retention_window_and_accepts_retired_items():
    directory = Path(__file__).parents[1] / "fixtures/format1"
    follows = pl.read_parquet(directory / "follows.parquet")
    actions = pl.read_parquet(directory / "actions.parquet")
    users = pl.read_parquet(directory / "users.parquet")
    model = influence.load(directory / "count")
    with pytest.raises(InputError, match=r"cut to a recent window.*too old"):
        model.read(follows, actions.filter(TIME.median() < TIME), users)
    retired = actions.sort("time")["item"].unique(maintain_order=True)[:4]
    assert len(model.predict(follows, actions.filter(~ITEM.is_in(retired.implode())), users, top=5)) == 5


def test_run_trained_on_an_undirected_graph_makes_edges_mutual():
    follows = build_simulation().follows
    actions = build_simulation().actions
    model = influence.fit(nx.Graph(follows.rows()), actions, model="count", **FAST_OPTIONS)
    expected = model.predict(nx.Graph(follows.rows()), actions)
    assert model.predict(follows, actions).equals(expected)
    assert model.predict(read_tables(follows, actions)).equals(expected)


@pytest.mark.parametrize("column", ["weight", "relation"])
def test_edge_column_absent_from_training_is_ignored(column):
    follows, actions, _ = build_scenario().tables
    training_tables = read_tables(follows.drop(column), actions)
    graph = validate_against_sample(build_training_sample(training_tables), read_tables(follows, actions)).tables.graph
    assert all(
        map(
            np.array_equal,
            graph.followees + graph.followers,
            training_tables.graph.followees + training_tables.graph.followers,
        )
    )
    assert graph.relations == training_tables.graph.relations


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (lambda: {"actions": build_scenario().actions.with_columns(TIME * 1000)}, "another time unit"),
        (lambda: {"actions": build_scenario().actions.with_columns(TIME // DAY)}, "another time unit"),
        (lambda: {"follows": build_scenario().follows.drop("weight")}, "no weight column"),
        (lambda: {"users": None}, "give `users`"),
        (lambda: {"users": build_scenario().users.drop("age")}, "no age column"),
        (lambda: {"users": build_scenario().users.with_columns(age=pl.lit("adult"))}, "held numbers"),
    ],
)
def test_changed_units_and_missing_columns_are_rejected(table, cause):
    tables = dict(zip(("follows", "actions", "users"), build_scenario().tables, strict=True)) | table()
    with pytest.raises(InputError, match=cause):
        train_model("gbdt").predict(**tables, top=5)


def test_entirely_different_ids_are_rejected():
    renamed = [
        frame.with_columns(pl.col("^(user|follower|followee)$").str.replace("u", "x"))
        for frame in build_scenario().tables
    ]
    with pytest.raises(InputError, match="hardly overlap with the run's"):
        train_model("gbdt").predict(*renamed)


def test_cli_ignores_an_outlier_time_and_writes_nothing_for_a_stale_log(cli, tmp_path):
    follows, actions, _ = build_scenario().tables
    pl.concat([actions, actions[:1].with_columns(TIME * 2, item=pl.lit("odd"))]).write_csv(tmp_path / "a.csv")
    follows.write_csv(tmp_path / "f.csv")
    train_model("count").save(tmp_path / "run")
    arguments = (
        "predict",
        tmp_path / "run",
        "--follows",
        tmp_path / "f.csv",
        "--actions",
        tmp_path / "a.csv",
        "--top",
        3,
    )
    result = cli(*arguments, "--out", tmp_path / "s.csv", "--max-staleness", "2d")
    assert result.code == 2
    assert "stale" in result.err
    assert not (tmp_path / "s.csv").exists()
    result = cli(*arguments, "--out", tmp_path / "s.csv")
    assert result.code == 0
    assert "stray" in result.err
    assert "as of 2024-01-30 22:53:54 UTC" in result.err
    assert set(pl.read_csv(tmp_path / "s.csv")["time"]) == {actions["time"].max()}
