"""Seeded property tests: any sequence of appends gives the indexes, features and scores of a fresh read."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import polars as pl
import pytest

import influence
from influence.data import tables as tables_module
from influence.data.activity import ActivityLog
from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import DAY
from influence.data.tables import Tables
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from tests.helpers.stored_runs import FORMAT_3_DIRECTORY
from tests.helpers.tables import assert_tables_equal

TABLE_NAMES = ("follows", "actions", "users", "items")
STEP_COUNT = 10
STEP_SECONDS = 4  # few distinct times, so that many are equal
COLORS = ["red", "green", "blue"]
# The optional columns of the follows and of the actions, and the keywords of `read_tables`.
SCHEMAS = {
    "plain": ((), (), {}),
    "undirected": (("time",), (), {"undirected": True}),
    "ended edges": (("time", "end", "weight", "relation"), ("value",), {}),
    "repeats": ((), (), {"repeats": True}),
    "typed": (("time", "relation"), ("action", "value"), {"action": ["buy"]}),
    "typed repeats": (("end",), ("action",), {"action": ["buy"], "repeats": True}),
}


def generate_batch(rng, step, edge_columns, action_columns):
    """Return rows of each table, with new ids that sort among the old ones, duplicates and late rows."""
    users = [f"u{index * 37 % 101}" for index in range(15 + 3 * step)]
    items = [f"i{index * 13 % 47}" for index in range(12 + 2 * step)]
    count = 150 if step == 0 else 30
    now = 100 + STEP_SECONDS * step
    max_delay = rng.choice([1, 3 * STEP_SECONDS, 60]) if step else 60
    follows = {"follower": rng.choice(users, count), "followee": rng.choice(users, count)}
    follows["time"] = now - rng.integers(40, size=count)
    follows["end"] = pl.Series(follows["time"] + rng.integers(1, 50, count)).set(
        pl.Series(rng.random(count) < 0.6), None
    )
    follows["weight"] = rng.integers(1, 4, count)
    follows["relation"] = rng.choice(list("dbca")[: 2 + step // 4], count)
    actions = {"user": rng.choice(users, count), "item": rng.choice(items, count)}
    actions["time"] = now + rng.integers(-max_delay, STEP_SECONDS, count)
    actions["action"] = rng.choice(["view", "buy", "cart"][: 2 + step // 5], count)
    actions["value"] = pl.Series(rng.integers(1, 6, count)).set(pl.Series(rng.random(count) < 0.2), None)
    # Every step has its own attribute time, so that no two rows conflict.
    listed_users = rng.choice(users, 12, replace=False)
    listed_items = rng.choice(items, 12, replace=False)
    attribute_time = 10 + step * 53 % 120
    return {
        "follows": pl.DataFrame(follows).select("follower", "followee", *edge_columns),
        "actions": pl.DataFrame(actions).select("user", "item", "time", *action_columns),
        "users": pl.DataFrame({"user": listed_users, "time": attribute_time, "age": rng.integers(18, 80, 12)}),
        "items": pl.DataFrame({"item": listed_items, "time": attribute_time, "color": rng.choice(COLORS, 12)}),
    }


def concatenate_batches(batches):
    return {name: pl.concat([batch[name] for batch in batches if name in batch]) for name in TABLE_NAMES}


def compute_features(tables, plan, pairs):
    queries = Queries.from_arrays(
        tables.users.get_indices(pairs["user"]), tables.items.get_indices(pairs["item"]), pairs["time"].to_numpy()
    )
    inputs = build_history_inputs(tables, queries, plan)
    return inputs.x, inputs.followee_features


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_version_has_the_indexes_and_features_of_a_fresh_read(schema, seed):
    """Half of the appends branch from an earlier version, and every version is checked after all of them."""
    rng = np.random.default_rng(seed)
    edge_columns, action_columns, keywords = SCHEMAS[schema]
    batches = [generate_batch(rng, step, edge_columns, action_columns) for step in range(STEP_COUNT)]
    root = read_tables(**batches[0], **keywords)
    plan = FeaturePlan.from_tables(read_tables(**concatenate_batches(batches), **keywords), 6 * 10**6)
    pairs = pl.concat([batch["actions"][:20] for batch in batches]).with_columns(
        pl.col("item").shuffle(seed), time=pl.Series(rng.choice([80, 115, 150], 20 * STEP_COUNT) * 10**6)
    )
    if seed:  # Otherwise the derived indexes are first built from appended tables.
        compute_features(root, plan, pairs)
    versions = [(root, batches[:1])]
    for step, batch in enumerate(batches[1:]):
        parent, history = versions[-1 if step % 2 else rng.integers(max(len(versions) - 2, 0), len(versions))]
        rows = {name: frame for name, frame in batch.items() if rng.random() < 0.75}
        versions.append((parent.append(**rows), [*history, rows]))
        if step == 2:
            compute_features(versions[-1][0], plan, pairs)
    for tables, history in versions:
        expected = read_tables(**concatenate_batches(history), **keywords)
        np.testing.assert_equal(compute_features(tables, plan, pairs), compute_features(expected, plan, pairs))
        assert_tables_equal(tables, expected)


def test_threads_append_to_one_parent_independently():
    rng = np.random.default_rng(0)
    batches = [generate_batch(rng, step, ("time",), ()) for step in range(STEP_COUNT)]
    parent = read_tables(**batches[0], repeats=True).append(**batches[1])
    with ThreadPoolExecutor(4) as pool:
        children = list(pool.map(lambda batch: parent.append(**batch), batches[2:]))
    for child, batch in [*zip(children, batches[2:], strict=True), (parent, {})]:
        assert_tables_equal(child, read_tables(**concatenate_batches([*batches[:2], batch]), repeats=True))


def test_column_that_only_a_sibling_has_does_not_affect_an_append():
    batch = generate_batch(np.random.default_rng(0), 0, (), ())
    parent = read_tables(**batch)
    child = parent.append(items={"item": "new", "time": 1, "price": 2.0})
    child.item_attributes.map_rows("price", lambda rows: rows.frame["price"].to_numpy())
    assert "price" not in parent.append(items={"item": "other", "time": 1, "color": "red"}).item_attributes.frame


def test_many_new_ids_are_merged_into_the_sorted_ones(monkeypatch):
    monkeypatch.setattr(tables_module, "MAX_ADDED_IDS", 4)
    rng = np.random.default_rng(0)
    batches = [generate_batch(rng, step, (), ()) for step in range(STEP_COUNT)]
    tables = read_tables(**batches[0])
    for batch in batches[1:]:
        tables = tables.append(**batch)
        assert len(tables.users) - tables.users.sorted_count <= max(4, len(tables.users) / 8)
    assert_tables_equal(tables, read_tables(**concatenate_batches(batches)))


@cache
def load_stored_tables():
    return {name: pl.read_parquet(FORMAT_3_DIRECTORY / f"{name}.parquet") for name in TABLE_NAMES}


@pytest.mark.parametrize(
    ("run_name", "table_names"), [("graph", ("follows", "actions")), ("repeats", ("actions", "users", "items"))]
)
def test_lists_and_scores_after_each_append_are_those_of_a_fresh_read(run_name, table_names, monkeypatch):
    """With new users and items, text attributes, late rows, and dated edges for a run that has seen none."""
    model = influence.load(FORMAT_3_DIRECTORY / "runs" / run_name)
    rng = np.random.default_rng(0)
    stored = load_stored_tables()
    training_end = model.run.end_time // 10**6
    rows = {name: stored[name] for name in table_names}
    rows["actions"] = stored["actions"].filter(pl.col("time") <= training_end)
    later_actions = stored["actions"].filter(pl.col("time") > training_end).sort("time")
    later_actions = later_actions.sort(pl.col("time") + rng.integers(DAY // 8, size=len(later_actions)))
    tables = model.read(**rows)
    for step, actions in enumerate(later_actions.iter_slices(len(later_actions) // 5 + 1)):
        new_user = 1000 + step
        new_items = pl.Series([100 + step, 1000 + step])  # with equal probabilities, until someone acts on them
        actions = actions.with_columns(actions["user"].clone().scatter(range(0, len(actions), 9), new_user))
        batch = {
            "actions": actions,
            "follows": stored["follows"][:9].with_columns(follower=pl.lit(new_user), time=actions["time"].min()),
            "users": stored["users"][:1].with_columns(user=pl.lit(new_user)),
            "items": stored["items"][[step, step]].with_columns(item=new_items, title=pl.lit(f"new odd thing {step}")),
        }
        batch = {name: batch[name] for name in table_names}
        tables = tables.append(**batch)
        rows = {name: pl.concat([rows[name], batch[name]], how="diagonal_relaxed") for name in table_names}
        expected = model.read(**rows)
        requests = [{"user": [new_user, 3, 999], "per_user": 500}, {"queries": actions[:50]}]
        requests += [{"item": 5, "among": "exposed"}] if "follows" in rows else [{"only": "repeats", "top": 50}]
        for request in requests:
            assert model.predict(tables, **request).equals(model.predict(expected, **request))
    excluded = model.predict(expected, user=1004, top=2)
    request = {"user": [3, 1003, 1004, 9999], "per_user": 3, "per_item": 1, "exclude": excluded}
    assert model.predict(tables, **request).equals(model.predict(expected, **request))
    assert model.adopters(tables, item=5).equals(model.adopters(expected, item=5))

    # The next append and list neither compact the tables nor sort the log.
    for owner, name in ((Tables, "compact"), (ActivityLog, "from_columns")):
        monkeypatch.setattr(owner, name, None)
    actions = actions[-5:].with_columns(user=pl.lit(2000), time=pl.lit(rows["actions"]["time"].max() + 1))
    assert len(model.predict(tables.append(actions=actions), user=2000, top=3)) == 3
