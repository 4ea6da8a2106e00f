"""Tests of the history features, mainly against their reference implementations on random logs.

History features describe a (user, item, time) query by the events up to that time. An adoption is a user's first action
on an item. A followee that has adopted the item is active, and exposes the user to it. The horizon is the length of the
prediction window.
"""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from influence.data.exposure import find_exposed_users
from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.features import co_adoption, history, item_cache, screening, similarity
from influence.features.exposures import FOLLOWEE_COLUMNS, MAX_FOLLOWEE_ROWS
from influence.features.history import build_history_inputs
from influence.features.plan import FEATURE_GROUPS, REPEAT_GROUPS, FeaturePlan
from tests.helpers.reference_features import REFERENCE_FUNCTIONS, FullLogSnapshot, LogSnapshot, compute_followee_rows
from tests.helpers.scenario import build_scenario
from tests.helpers.tables import to_dense_times

HOUR = 3600
# Counts of users, items, edges and actions. "hubs" adds a user and an item that exceed every loop limit.
SHAPES = {"sparse": (40, 25, 90, 250), "dense": (25, 12, 300, 260), "hubs": (300, 150, 300, 300)}


def generate_rows(seed, shape):
    """Return edges and actions, including repeated actions, undated edges and equal times across items."""
    rng = np.random.default_rng(seed)
    user_count, item_count, edge_count, action_count = SHAPES[shape]
    user_pairs = {tuple(sorted(pair)) for pair in rng.integers(user_count, size=(edge_count, 2)).tolist()}
    user_item_pairs = rng.integers([user_count, item_count], size=(action_count, 2)).tolist()
    if shape == "hubs":
        user_pairs |= {(hub, user) for hub in (0, 1) for user in range(2, user_count)}
        user_item_pairs += [(0, item) for item in range(item_count)] + [(user, 0) for user in range(user_count)]
    edges = [pair if rng.random() < 0.5 else pair[::-1] for pair in sorted(user_pairs) if pair[0] != pair[1]]
    if shape == "hubs":
        for index, edge in enumerate(edges):
            if 0 in edge:
                edges[index] = (0, max(edge))  # user 0 has a high out-degree
            elif 1 in edge:
                edges[index] = (max(edge), 1)  # user 1 has a high in-degree

    follows = []
    for follower, followee in edges:
        start_time = None if rng.random() < 0.4 else START + int(rng.integers(8 * 24)) * HOUR
        weight = int(rng.integers(1, 5))
        relation = str(rng.choice(list("abcde")))
        follows.append((f"u{follower}", f"u{followee}", start_time, weight, relation))

    # Each item draws its time steps without replacement, so that its actions have distinct times.
    step_count = max(240, 2 * user_count)
    step_duration = 10 * DAY // step_count
    steps_by_item = [rng.permutation(step_count).tolist() for _ in range(item_count)]
    actions = [
        (f"u{user}", f"i{item}", START + steps_by_item[item].pop() * step_duration) for user, item in user_item_pairs
    ]
    return follows, actions


@pytest.mark.parametrize(
    ("seed", "shape", "directed"), [(0, "sparse", True), (1, "dense", True), (2, "dense", False), (3, "hubs", True)]
)
def test_features_match_reference(seed, shape, directed):
    follows, actions = generate_rows(seed, shape)
    if directed and shape == "dense":
        follows += [(followee, follower, *rest) for follower, followee, *rest in follows[::3]]
    edges = pl.DataFrame(follows, ["follower", "followee", "time", "weight", "relation"], orient="row")
    tables = read_tables(edges, pl.DataFrame(actions, ["user", "item", "time"], orient="row"), undirected=not directed)
    plan = FeaturePlan.from_tables(tables, tables.time_encoding.parse_duration("12h"))

    def build_snapshot(time):
        return LogSnapshot(follows, actions, time, 12 * HOUR, DAY, plan.settings.relations, directed)

    inputs = assert_matches_reference(tables, plan, build_snapshot, actions, seed, shape)
    if (shape, directed) == ("dense", True):
        # No feature matches its reference merely by being constant.
        assert np.ptp(inputs.x, axis=0).all()
        assert np.ptp(inputs.followee_features, axis=0).all()


@pytest.mark.parametrize("horizon_hours", [2, 20])
def test_features_of_repeats_match_reference(horizon_hours):
    rng = np.random.default_rng(horizon_hours)
    users = rng.choice(6, 500, p=[0.6, 0.2, 0.1, 0.05, 0.04, 0.01])  # the first pair exceeds the loop limits
    items = rng.choice(5, 500, p=[0.5, 0.2, 0.15, 0.1, 0.05])
    times = START + rng.integers(10 * 24 * 2, size=500) * HOUR // 2  # some are equal, or whole rows are
    actions = [(f"u{user}", f"i{item}", int(time)) for user, item, time in zip(users, items, times, strict=True)]
    tables = read_tables(None, pl.DataFrame(actions, ["user", "item", "time"], orient="row"), repeats=True)
    plan = FeaturePlan.from_tables(tables, tables.time_encoding.parse_duration(f"{horizon_hours}h"))
    plan = replace(plan, groups=[*REPEAT_GROUPS, co_adoption.GROUP])

    def build_snapshot(time):
        return LogSnapshot([], actions, time, horizon_hours * HOUR, DAY, [], directed=True, repeats=True)

    inputs = assert_matches_reference(tables, plan, build_snapshot, actions, 0, "dense")
    constant_names = np.array(plan.column_names)[np.ptp(inputs.x, axis=0) == 0]
    assert all(name.endswith("daily_phase") and horizon_hours > 12 for name in constant_names)


def generate_full_rows(seed, shape):
    """Extend `generate_rows` with edges that end and restart, action types, values and time-varying attributes."""
    base_edges, actions = generate_rows(seed, shape)
    rng = np.random.default_rng(seed)
    follows = []
    attribute_rows = {}
    end_probability = 0.1 if shape == "hubs" else 0.5
    for follower, followee, start_time, *rest in base_edges:
        end_time = None
        if rng.random() < end_probability:
            end_time = (start_time or START) + int(rng.integers(1, 99)) * HOUR
        follows.append((follower, followee, start_time, *rest, end_time))
        if end_time and rng.random() < 0.5:
            follows.append((follower, followee, end_time + int(rng.integers(48)) * HOUR, 7, "a", None))
    rows = [(*row, str(rng.choice(["buy", "gift"]))) for row in actions]
    rows += [(user, item, time + int(rng.integers(-DAY, DAY)), "view") for user, item, time in actions * 2]
    rows = [(*row, None if rng.random() < 0.2 else int(rng.integers(1, 6))) for row in rows]
    for entity_type, entity_count in zip(("user", "item"), SHAPES[shape], strict=False):
        attribute_rows[entity_type] = [
            {
                entity_type: f"{entity_type[0]}{index}",
                "time": time,
                "size": [1.5, 2, 9, None][rng.integers(4)],
                "sort": "ab"[rng.integers(2)],
            }
            for index in range(1, entity_count + 3)
            for time in (None, START + 4 * DAY, START + 9 * DAY)
            if rng.random() < 0.8
        ]
    for row in attribute_rows["user"] + attribute_rows["item"]:
        cells = {
            "about": " ".join(f"W{number}" for number in rng.zipf(1.5, 6)),
            "brand": f"b{rng.integers(20)}",
            "embedding": str(rng.normal(size=3).tolist()),
            "since": str(np.datetime64(START + int(rng.integers(-20, 12)) * DAY, "s")),
            "tags": "|".join(rng.choice(list("pqrstu"), rng.integers(1, 4))),
        }
        # The reference is slow on "hubs", where one column is enough to reach the loop limits.
        row |= {name: cells[name] if rng.random() < 0.9 else None for name in (["tags"] if shape == "hubs" else cells)}
    return follows, rows, attribute_rows


@pytest.mark.parametrize(("seed", "shape", "directed"), [(4, "dense", True), (5, "sparse", False), (6, "hubs", True)])
def test_features_match_reference_with_all_optional_columns(seed, shape, directed, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_GLOBAL_ADOPTIONS", 12)  # some horizons have more adoptions, and some fewer
    monkeypatch.setattr(screening, "MIN_PAIRS", np.inf)  # keeps the random attributes
    follows, rows, attribute_rows = generate_full_rows(seed, shape)
    adoption_types = ("buy", "gift")
    tables = read_tables(
        pl.DataFrame(follows, ["follower", "followee", "time", "weight", "relation", "end"], orient="row"),
        pl.DataFrame(rows, ["user", "item", "time", "action", "value"], orient="row"),
        *attribute_rows.values(),
        action=adoption_types,
        undirected=not directed,
    )
    plan = FeaturePlan.from_tables(tables, tables.time_encoding.parse_duration("12h"))

    def build_snapshot(time):
        return FullLogSnapshot(
            follows, rows, adoption_types, attribute_rows, plan.settings, time, 12 * HOUR, DAY, directed
        )

    inputs = assert_matches_reference(tables, plan, build_snapshot, rows, seed, shape)
    if shape == "dense":
        constant_features = {
            feature.name
            for feature, value_range in zip(inputs.features, np.ptp(inputs.x, axis=0), strict=True)
            if value_range == 0
        }
        assert all(group.get_columns(plan.settings) for group in FEATURE_GROUPS)
        assert not [name for name in constant_features if re.match(r"aff|.*simil|.*attributes|.*values|.*'view'", name)]


def assert_matches_reference(tables, plan, build_snapshot, actions, seed, shape):
    """Compare all features of random queries with the reference on `build_snapshot(time)`, and return the features."""
    rng = np.random.default_rng(seed)
    times = [START + 10 * DAY] if shape == "hubs" else [actions[0][2], START + 5 * DAY, START + 9 * DAY]
    action_indices = rng.integers(len(actions), size=4 if shape == "hubs" else 30)
    pairs = [(actions[index][0], actions[index // 2][1]) for index in action_indices]
    pairs += [("u0", "i0"), ("u0", "i1"), ("u2", "i0"), ("unknown", "i1"), ("u1", "unknown"), ("u0", "i0")]
    query_rows = [(user, item, time) for time in times for user, item in pairs]
    query_table = pl.DataFrame(query_rows, ["user", "item", "time"], orient="row")
    queries = Queries.from_arrays(
        tables.users.get_indices(query_table["user"]),
        tables.items.get_indices(query_table["item"]),
        tables.time_encoding.parse_column(query_table["time"]),
    )
    inputs = build_history_inputs(tables, queries, plan)

    snapshots = {time: build_snapshot(time) for time in times}
    feature_names = [feature.name for feature in inputs.features]
    for index, (user, item, time) in enumerate(query_rows):
        for group in plan.groups:
            columns = group.get_columns(plan.settings)
            if not columns:
                continue
            expected = apply_log_transform(REFERENCE_FUNCTIONS[group.name](snapshots[time], user, item), columns)
            if not plan.uses_graph:
                expected = {name: value for name, value in expected.items() if not columns[name].graph_component}
            names = [name for name in columns if plan.uses_graph or not columns[name].graph_component]
            actual = {name: inputs.x[index, feature_names.index(f"{group.name}.{name}")] for name in names}
            assert actual == pytest.approx(expected, abs=2e-4), (group.name, user, item)
        start, stop = inputs.followee_offsets[index : index + 2]
        reference_rows = compute_followee_rows(snapshots[time], user, item)[:MAX_FOLLOWEE_ROWS]
        for row, reference_row in zip(inputs.followee_features[start:stop], reference_rows, strict=True):
            expected = apply_log_transform(reference_row, FOLLOWEE_COLUMNS)
            assert dict(zip(FOLLOWEE_COLUMNS, row, strict=True)) == pytest.approx(expected, abs=2e-4)
    return inputs


def apply_log_transform(raw_values, columns):
    log_offsets = {name: column.log_offset for name, column in columns.items()}
    return {
        name: float(value) if log_offsets[name] is None else np.log(value + log_offsets[name])
        for name, value in raw_values.items()
    }


@pytest.fixture(scope="module")
def feature_case():
    """The tables of the simulated scenario, 3,000 random queries, a feature plan and the computed features."""
    tables = read_tables(*build_scenario().tables)
    rng = np.random.default_rng(0)
    times = rng.choice(tables.log.time[300:], 3000)
    queries = Queries.from_arrays(rng.integers(400, size=3000), rng.integers(24, size=3000), times)
    plan = FeaturePlan.from_tables(tables, tables.time_encoding.parse_duration("2d"))
    return tables, queries, plan, build_history_inputs(tables, queries, plan)


def test_masking_a_followee_removes_one_exposure(feature_case):
    tables, queries, plan, inputs = feature_case
    edge_start_times, adoption_times = to_dense_times(tables)
    is_followed = edge_start_times[queries.user] <= queries.time[:, None]  # [queries, users]
    has_adopted = queries.time[:, None] >= adoption_times[:, queries.item].T
    active = is_followed & has_adopted
    masked_followees = np.where(active.any(1), active.argmax(1), -1).astype(np.int32)
    masked_inputs = build_history_inputs(tables, queries._replace(masked_followee=masked_followees), plan)
    column = [feature.name for feature in inputs.features].index("exposures.active_followees")
    np.testing.assert_allclose(np.expm1(masked_inputs.x[:, column]), (active.sum(1) - 1).clip(0), atol=1e-4)
    np.testing.assert_array_equal(masked_inputs.drop_graph_features().x, inputs.drop_graph_features().x)


def test_use_graph_false_equals_dropping_graph_features(feature_case):
    tables, queries, plan, inputs = feature_case
    np.testing.assert_array_equal(
        build_history_inputs(tables, queries, plan, use_graph=False).x, inputs.drop_graph_features().x
    )


def test_single_user_batch_matches_mixed_batch(feature_case):
    tables, queries, plan, inputs = feature_case
    for user in range(0, 400, 10):
        rows = np.flatnonzero(queries.user == user)
        np.testing.assert_array_equal(build_history_inputs(tables, queries.take(rows), plan).x, inputs.x[rows])


def test_chunks_of_long_lists_match_with_low_cache_threshold(feature_case, monkeypatch):
    """With `user_cache`, features are unchanged, and a user is recomputed only when the time or the horizon changes."""
    tables, queries, plan, _ = feature_case
    queries = queries._replace(user=np.where(queries.user % 50, queries.user, -1).astype(np.int32))  # -1 is unknown
    short_horizon_plan = FeaturePlan.from_tables(tables, tables.time_encoding.parse_duration("6h"))
    first_time, second_time = queries.time[:2]
    cases = [  # time, plan, and whether the previous chunk's cache entries are still valid
        (first_time, plan, False),
        (first_time, plan, True),
        (second_time, plan, False),
        (second_time, short_horizon_plan, False),
        (first_time, plan, False),
    ]
    cache_misses = []  # user indices, for each user-only group
    fill_from_user_cache = history.fill_from_user_cache

    def fill_and_record_misses(entry, rows, fill_rows, out):
        def record_and_fill(missing_rows, values):
            cache_misses.append(set(missing_rows.queries.user.tolist()))
            fill_rows(missing_rows, values)

        fill_from_user_cache(entry, rows, record_and_fill, out)

    monkeypatch.setattr(history, "fill_from_user_cache", fill_and_record_misses)
    monkeypatch.setattr(history, "MIN_QUERIES_FOR_USER_CACHE", 1)
    cached_group_names = {group.name for group in plan.groups if group.is_user_only}
    assert cached_group_names

    user_cache = {}
    previous_users = set()
    for index, (time, chunk_plan, is_cache_valid) in enumerate(cases):
        chunk = queries._replace(time=np.full(3000, time)).take(slice(index * 500, index * 500 + 600))
        expected = build_history_inputs(tables, chunk, chunk_plan).x
        cache_misses.clear()
        actual = build_history_inputs(tables, chunk, chunk_plan, user_cache=user_cache).x
        np.testing.assert_array_equal(actual, expected)

        users = set(chunk.user.tolist())
        expected_misses = users - previous_users if is_cache_valid else users
        assert cache_misses == [expected_misses] * len(cached_group_names)
        assert user_cache.keys() == cached_group_names
        if is_cache_valid:
            assert 0 < len(expected_misses) < len(users)  # the chunk has both hits and misses
        previous_users = users


def test_cached_item_values_equal_computed_ones(feature_case, monkeypatch):
    """Overlapping calls at one time, another time and another horizon, with unknown items among the queries."""
    tables, queries, plan, _ = feature_case
    queries = queries._replace(item=np.where(queries.user % 50, queries.item, -1).astype(np.int32))
    short_horizon_plan = FeaturePlan.from_tables(tables, tables.time_encoding.parse_duration("6h"))
    first_time, second_time = queries.time[:2]
    cases = [(first_time, plan)] * 3 + [(second_time, plan), (second_time, short_horizon_plan)]
    for index, (time, chunk_plan) in enumerate(cases):
        chunk = queries._replace(time=np.full(3000, time)).take(slice(20 if index == 0 else 300))
        chunk = chunk.take(chunk.item >= 0) if index == 2 else chunk
        actual = build_history_inputs(tables, chunk, chunk_plan).x
        with monkeypatch.context() as patch:
            patch.setattr(item_cache, "MAX_BYTES", 0)
            np.testing.assert_array_equal(actual, build_history_inputs(tables, chunk, chunk_plan).x)


def test_exposed_users_are_non_adopters_with_an_active_followee(feature_case):
    tables, queries, *_ = feature_case
    edge_start_times, adoption_times = to_dense_times(tables)
    for item, time in zip(queries.item[:40].tolist(), queries.time[:40].tolist(), strict=True):
        has_adopted = adoption_times[:, item] <= time
        expected = np.flatnonzero(((edge_start_times <= time) @ has_adopted) & ~has_adopted)
        np.testing.assert_array_equal(find_exposed_users(tables, item, time), expected)


def test_attributes_become_ranks_categories_and_missing_flags():
    ids = [f"u{index}" for index in range(34)]
    users = pl.DataFrame({"user": ids, "age": [*range(33), None], "plan": ["a"] * 20 + ["b"] * 12 + ["rare", None]})
    tables = read_tables(*build_scenario().tables[:2], users)
    user_indices = tables.users.get_indices(pl.Series(["u0", "u24", "u32", "u33", "unknown"]))
    inputs = build_history_inputs(
        tables, Queries.from_arrays(user_indices, 0, tables.log.time[-1]), FeaturePlan.from_tables(tables, 1)
    )
    encoded = inputs.x[:, [feature.component == "attributes" for feature in inputs.features]]
    expected = [[0, 0, 1, 0, 0], [0.75, 0, 0, 1, 0], [1, 0, 0, 0, 0], [0.5, 1, 0, 0, 1], [0.5, 1, 0, 0, 1]]
    np.testing.assert_allclose(encoded, expected)
