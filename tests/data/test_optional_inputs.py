"""Tests of the optional inputs: action types, values, edge end times, and the users and items tables."""

from functools import cache

import numpy as np
import polars as pl
import pytest

from influence import Forecaster, InputError
from influence.data.first_seen import compute_item_launch_times, compute_listing_times, compute_user_first_seen_times
from influence.data.graph import MIN_TIME
from influence.data.log import MAX_TIME
from influence.data.queries import Queries
from influence.data.reading import read_queries, read_tables
from influence.data.simulate import DAY, START, simulate
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from influence.options import Options
from influence.persistence.table_store import load_tables, save_tables
from influence.tasks.paper import sample_paper_instances
from influence.tasks.registry import build_task
from influence.training.fitting import Fitter
from influence.validation.required_inputs import validate_required_inputs
from tests.helpers.tables import assert_tables_equal

FOLLOWS = pl.DataFrame({"follower": ["a", "b"], "followee": ["b", "c"]})
ROWS = [("a", "x", 1, "view"), ("a", "x", 2, "buy"), ("a", "x", 3, "buy"), ("b", "y", 4, "view"), ("c", "x", 5, "gift")]
ACTIONS = pl.DataFrame(ROWS, ["user", "item", "time", "action"], orient="row")
TICK = 10**6


def test_only_the_first_row_of_a_named_type_is_an_adoption():
    tables = read_tables(FOLLOWS, pl.concat([ACTIONS, ACTIONS[:1]]), action=("buy", "gift"))
    assert (tables.log.time // TICK).tolist() == [2, 5]
    assert (tables.activity.time[~tables.activity.adoption_mask] // TICK).tolist() == [1, 3, 4]
    assert (compute_item_launch_times(tables) // TICK).tolist() == [1, 4]
    assert len(read_tables(FOLLOWS, ACTIONS.filter(action="buy")).log.time) == 1


def test_ignored_columns_stay_ignored_in_appended_rows():
    actions = ACTIONS.with_columns(value=pl.lit("good"))
    columns = {"action": "", "value": ""}
    tables = read_tables(FOLLOWS, actions[:3], columns=columns).append(actions[3:])
    assert tables.activity is None and tables.column_mapping == columns
    assert_tables_equal(tables, read_tables(FOLLOWS, ACTIONS.drop("action")))


ONE_ITEM = ACTIONS.select("user", "time")
ITEMS = pl.DataFrame({"item": ["x", "y", "z"], "price": [1, 2, 3]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"action": ()}, "3 types of action .'buy', 'gift', 'view'.*`action`"),
        ({"action": ("buy", "Sell")}, "no action of type 'Sell'.*'buy', 'gift', 'view'"),
        ({"actions": ACTIONS.drop("action")}, "no action column"),
        ({"actions": ACTIONS.with_columns(action=pl.Series(["buy", None, "a", "a", "a"]))}, "row 2: action is empty"),
        ({"actions": ACTIONS.with_columns(value=pl.lit("good"))}, "row 1: value 'good' is not a finite number"),
        ({"actions": ACTIONS.rename({"item": "story"})}, "no column 'item'.*story"),
        ({"actions": ACTIONS.drop("item"), "items": ITEMS}, "no column 'item'.*3 items"),
        ({"actions": ACTIONS.drop("item"), "columns": {"item": "story"}}, "no column 'story'"),
        ({"follows": FOLLOWS.with_columns(time=3, end=pl.Series([None, 2]))}, "row 2: end '2' is before the edge's"),
        ({"follows": FOLLOWS.with_columns(end=pl.Series([0, 2]))}, "row 1: end '0' .* empty"),
        (
            {"items": pl.concat([ITEMS, ITEMS[:1].with_columns(price=pl.Series([9]))])},
            "row 4: item 'x' is listed again",
        ),
        ({"items": ITEMS.with_columns(item=pl.Series(["p", "q", "r"]))}, "3 items.*hardly overlap"),
    ],
)
def test_invalid_optional_inputs_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        read_tables(**{"follows": FOLLOWS, "actions": ACTIONS, "action": ("buy",)} | arguments)


def test_a_log_of_one_item_needs_no_item_column(tmp_path):
    ONE_ITEM.write_csv(tmp_path / "actions.csv")
    (tmp_path / "bare.txt").write_text("a 1 red\nb 2 blue\n")
    numbered = {"actions.user": "1", "actions.time": "2", "actions.item": ""}
    assert read_tables(FOLLOWS, tmp_path / "bare.txt", columns=numbered).items.ids.to_list() == ["item"]
    assert read_tables(FOLLOWS, tmp_path / "actions.csv").items.ids.to_list() == ["item"]
    assert len(read_tables(FOLLOWS, ONE_ITEM.with_columns(note=1), columns={"actions.item": ""}).items) == 1
    tables = read_tables(FOLLOWS, ONE_ITEM[:4], items=ITEMS[:1]).append(ONE_ITEM[4:])
    assert tables.items.ids.to_list() == ["x"] and len(tables.log.time) == 3
    queries_frame = ONE_ITEM.with_columns(label=1)
    assert read_queries(queries_frame, tables.time_encoding, items=tables.items)["item"].to_list() == ["x"] * 5
    multi_item_tables = read_tables(FOLLOWS, ACTIONS, action="buy")
    for read_rows in (
        lambda: read_queries(queries_frame, multi_item_tables.time_encoding, items=multi_item_tables.items),
        lambda: multi_item_tables.append(ONE_ITEM),
    ):
        with pytest.raises(InputError, match=r"no column 'item'.*2 items"):
            read_rows()


def test_first_seen_and_listing_times():
    users = pl.DataFrame({"user": ["a", "d", "d", "e", "f"], "time": [None, 7, 6, None, 9]})
    actions = pl.concat([ACTIONS, ACTIONS[:1].with_columns(user=pl.lit("f"))])
    tables = read_tables(FOLLOWS, actions, users, ITEMS[1:], action="buy")
    assert tables.items.ids.to_list() == ["x", "y", "z"] and compute_item_launch_times(tables)[2] == MAX_TIME
    assert compute_user_first_seen_times(tables).tolist() == [MIN_TIME, MIN_TIME, MIN_TIME, 6 * TICK, MAX_TIME, TICK]
    assert compute_listing_times(tables, "user").tolist() == [
        MIN_TIME,
        MAX_TIME,
        MAX_TIME,
        6 * TICK,
        MIN_TIME,
        9 * TICK,
    ]
    assert compute_listing_times(tables, "item").tolist() == [MAX_TIME, MIN_TIME, MIN_TIME]


@cache
def simulate_full_tables():
    """Simulated tables with every optional column, where some edges start late and some restart."""
    simulated = simulate(400, 4000, 24, seed=1, browsing=1, ratings=1, unfollowing=0.5, pausing=1, attributes=True)
    follows = simulated.follows.with_columns(time=pl.when(pl.col("follower") % 3 == 0).then(pl.col("end") - 5 * DAY))
    restarted = follows.drop_nulls("end")[::2].with_columns(time=pl.col("end") + 3 * DAY, end=None)
    items = simulated.items.with_columns(time=pl.lit(None, pl.Int64))
    moved = items[::3].with_columns(topic=pl.lit("t0"), time=pl.lit(START + 22 * DAY, pl.Int64))
    return pl.concat([follows, restarted]), simulated.actions, simulated.users, pl.concat([items, moved])


def read_simulated(*tables, **arguments):
    return read_tables(*tables, action="adopt", **arguments)


@cache
def get_fitter():
    return Fitter(
        build_task(
            read_simulated(*simulate_full_tables()),
            Options.from_arguments({"horizon": "2d", "max_instances": 4000, "epochs": 1}),
        )
    )


@pytest.mark.parametrize("model", ["gbdt", "lr", "count", "ica", "propagation"])
def test_scores_are_those_of_tables_without_the_ended_edges_or_any_later_row(model):
    forecaster = Forecaster(
        get_fitter().train_run(get_fitter().task.options.apply_overrides({"model": model}), refit=False)
    )
    rng = np.random.default_rng(0)
    follows, actions, users, items = simulate_full_tables()
    # New users, whose node features come from the edges valid at the forecast time.
    follows = pl.concat([follows, follows.filter(pl.col("follower") < 30).with_columns(pl.col("follower") + 400)])
    times = [START + day * DAY for day in (15, 21, 27)]
    ids = {"user": rng.integers(430, size=1500), "item": rng.integers(24, size=1500)}
    queries = pl.DataFrame(ids | {"time": np.repeat(times, 500)})
    full_result = forecaster.predict(read_simulated(follows, actions, users, items), queries=queries, reasons=True)
    assert full_result["probability"].n_unique() > 3 and full_result["followee"].count() > 100
    for time in times:
        valid_edges = follows.filter(pl.col("end").fill_null(MAX_TIME) > time).drop("end")
        past = [table.filter(pl.col("time").fill_null(0) <= time) for table in (users, items)]
        history = actions.filter((pl.col("time") <= time) | (pl.col("action") == "adopt"))
        predictions = forecaster.predict(
            read_simulated(valid_edges, history, *past), queries=queries.filter(time=time), reasons=True
        )
        expected = full_result.filter(queries["time"] == time)
        # A user who is known only from ended edges is an arrival in the tables without them.
        actors = history.filter(pl.col("time") <= time)["user"]
        started_edges = valid_edges.filter(pl.col("time").fill_null(0) <= time)
        is_known = expected["user"].is_in([*actors, *started_edges["follower"], *started_edges["followee"]])
        predictions = predictions.filter(is_known)
        expected = expected.filter(is_known)
        np.testing.assert_allclose(predictions["probability"], expected["probability"], rtol=1e-5)
        assert predictions.select("status", "followee").equals(expected.select("status", "followee"))


def test_paper_protocol_negatives_use_only_edges_valid_at_the_time():
    follows, actions, *_ = simulate_full_tables()
    options = Options.from_arguments({"protocol": "paper", "min_active": 1, "min_degree": 3})
    time = START + 10 * DAY
    follows = follows.filter(pl.col("end").fill_null(0) <= time)  # each edge ends by then, or never
    samples = [
        sample_paper_instances(read_simulated(edges, actions), options, time * TICK)
        for edges in (follows, follows.filter(pl.col("end").is_null()))
    ]
    assert not samples[0].label.all()
    for actual, expected_values in zip(*samples, strict=True):
        np.testing.assert_array_equal(actual, expected_values)


def test_masking_a_followee_also_masks_their_values_and_other_actions():
    follows, actions, *_ = simulate_full_tables()
    tables = read_simulated(follows, actions)
    plan = FeaturePlan.from_tables(tables, DAY * TICK)
    time = START + 29 * DAY
    item = 3
    followee = actions.filter(item=item, action="adopt").join(actions.filter(item=item, action="view"), on="user")
    followee = follows.filter(pl.col("followee").is_in(followee["user"].implode()))["followee"].mode().min()
    without_followee = read_simulated(follows.filter(pl.col("followee") != followee), actions)
    queries = Queries.from_arrays(np.arange(400), tables.items.get_indices(pl.Series([str(item)]))[0], time * TICK)
    masked_queries = queries._replace(
        masked_followee=np.repeat(tables.users.get_indices(pl.Series([str(followee)])), 400)
    )
    columns = [feature.name.startswith("followee-") and not feature.name.endswith("share") for feature in plan.features]
    unmasked, actual, expected_values = (
        build_history_inputs(*inputs, plan).x[:, columns]
        for inputs in ((tables, queries), (tables, masked_queries), (without_followee, queries))
    )
    np.testing.assert_allclose(actual, expected_values, atol=1e-6)
    assert (actual != unmasked).any(0).all()


@pytest.mark.parametrize("undirected", [False, True])
def test_appending_and_saving_keep_every_column(undirected, tmp_path):
    follows, *others = simulate_full_tables()
    late = pl.col("time").fill_null(0) > START + 12 * DAY
    newer = [pl.col(key) % 5 == 0 for key in ("user", "user", "item")]
    first = [table.filter(~late, ~new) for table, new in zip(others, newer, strict=True)]
    actions, users, items = (table.filter(late | new) for table, new in zip(others, newer, strict=True))
    initial_edges = follows.unique(["follower", "followee"], keep="first").filter(
        pl.col("follower") < pl.col("followee")
    )
    tables = read_simulated(
        initial_edges.drop("end"), *first, undirected=undirected
    )  # its edges are ended by repeating their rows
    tables = tables.append(actions[::2], follows, users=users).append(items=items, actions=actions)
    reread = read_simulated(*simulate_full_tables(), undirected=undirected)
    save_tables(reread, tmp_path)
    loaded = load_tables(tmp_path)
    vars(loaded).pop("fingerprint", None)  # discard the stored hashes, so that they are recomputed
    for other in (tables, loaded):
        assert_tables_equal(other, reread)
    assert reread.fingerprint.keys() == {"follows", "actions", "users", "items"}


def test_appended_rows_are_rejected_like_a_full_read():
    tables = read_tables(FOLLOWS, ACTIONS.filter(action="buy"), items=ITEMS)
    for arguments, message in (
        ({"actions": ACTIONS}, "3 types of action"),
        ({"actions": ACTIONS.drop("action")}, "only some .* action column"),
        ({"items": ITEMS.with_columns(price=5)}, "row 1: item 'x' is listed again"),
        ({"items": [{"item": f"w{index}", "price": "dear"} for index in range(20)]}, "price .* numbers"),
    ):
        with pytest.raises(InputError, match=message):
            tables.append(**arguments)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        (1, lambda rows: rows.drop("value"), "no value column"),
        (1, lambda rows: rows.filter(action="adopt"), "no 'view' rows"),
        (2, lambda rows: rows.drop("status"), "no status column"),
        (3, lambda rows: rows.drop("topic"), "no topic column"),
        (3, lambda rows: None, "give `items` too"),
    ],
)
def test_later_tables_must_hold_what_the_run_reads(table, change, message):
    tables = list(simulate_full_tables())
    required_inputs = get_fitter().task.feature_plan.required_inputs
    validate_required_inputs(read_simulated(*tables), required_inputs)
    tables[table] = change(tables[table])
    with pytest.raises(InputError, match=message):
        validate_required_inputs(read_simulated(*tables), required_inputs)


def test_each_new_column_changes_its_own_fingerprint():
    full_result = read_simulated(*simulate_full_tables()).fingerprint
    for k, (name, column) in enumerate(
        {"follows": "end", "actions": "value", "users": "time", "items": "time"}.items()
    ):
        tables = list(simulate_full_tables())
        tables[k] = tables[k].with_columns(pl.col(column) + 1)
        assert [key for key, value in read_simulated(*tables).fingerprint.items() if value != full_result[key]] == [
            name
        ]


def test_replacing_action_times_preserves_values():
    tables = read_tables(FOLLOWS, ACTIONS.with_columns(value=pl.int_range(5)), action=("buy", "gift"))
    times = tables.activity.time.copy()
    times[tables.activity.adoption_mask] = np.array([MAX_TIME, 0])[np.lexsort([tables.log.item, tables.log.user])]
    moved = tables.replace_action_times(times)
    assert (moved.log.time // TICK).tolist() == [0, 3]
    assert moved.activity.value[moved.activity.adoption_mask].tolist() == [2, 4]


def test_rare_types_share_their_columns():
    action_types = [f"t{k}" for k in range(12) for _ in range(30 - k)]
    rows = pl.DataFrame({"user": "a", "item": "x", "time": range(len(action_types)), "action": action_types})
    streams = FeaturePlan.from_tables(read_tables(FOLLOWS, rows, action="t0"), TICK).settings.activity_streams
    assert len(streams) == 8 and streams["others"]["types"] == ["t7", "t8", "t9", "t10", "t11"]
