"""Tests of the ego context, mainly against a pure-Python reference implementation.

The ego context is the quantized history features that the `forecast` protocol adds to each node of an ego network (a
sampled subgraph around one user, the ego). The horizon is the length of the prediction window.
"""

import math

import numpy as np
import polars as pl
import pytest
import torch

import influence
from influence.data.queries import Queries
from influence.data.simulate import DAY, START
from influence.features.base import MAX_AGE, MIN_AGE
from influence.models.batch import EgoBatch
from influence.models.inputs import InputType
from influence.preprocessing.context import COLUMNS, MAX_EGO_ITEMS, QUANTIZATION_STEP, compute_ego_context
from influence.preprocessing.ego import InputTransform, sample_ego_networks
from tests.helpers.ego_inputs import TorchBatch, build_full_batch, sample_ego_inputs
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, train_model

FORECAST_TIME = START + 18 * DAY  # seconds
FORECAST_MICROSECONDS = FORECAST_TIME * 10**6
HORIZON = 2 * DAY


def encode_count(count):
    return math.log1p(count) / 3


def encode_recency(time):
    age = min((FORECAST_TIME - time) / HORIZON, MAX_AGE)
    return math.log(MAX_AGE / (age + MIN_AGE)) / 4


def compute_reference_context(users, item, edges, histories, relations):
    """Yield each user's unquantized values of `COLUMNS`.

    Args:
        users: The user ids of one network, with the ego last.
        item: The item id.
        edges: The edge rows by (follower, followee).
        histories: For each user, the adoption time by item, in chronological order.
        relations: The relation names, by rank.
    """
    ego = users[-1]
    ego_history = histories.get(ego, {})
    item_times = [history[item] for history in histories.values() if item in history]
    active_followees = [user for user in users if (ego, user) in edges and item in histories.get(user, {})]
    for user in users:
        history = histories.get(user, {})
        values = dict.fromkeys(COLUMNS, 0) | {
            "adopted": encode_recency(history[item]) if item in history and user != ego else 0,
            "adoptions": encode_count(len(history)),
            "recent": encode_count(sum(time > FORECAST_TIME - 4 * HORIZON for time in history.values())),
            "acted": encode_recency(max(history.values())) if history else 0,
            "followers": encode_count(sum(followee == user for _, followee in edges)),
            "follows": (user, ego) in edges,
            "item_adopters": encode_count(len(item_times)),
            "item_recent": encode_count(sum(time > FORECAST_TIME - HORIZON for time in item_times)),
            "ego_adoptions": encode_count(len(ego_history)),
            "ego_exposures": 2 * encode_count(len(active_followees)),
        }
        edge = edges.get((ego, user))
        if edge:
            values["followed"] = 1
            values["weight"] = math.log(edge["weight"]) / 3
            values["tied"] = encode_recency(edge["time"])
            values[f"relation_{relations.index(edge['relation'])}"] = 1
        if user in active_followees:
            shared_items = [ego_item for ego_item in list(ego_history)[-MAX_EGO_ITEMS:] if ego_item in history]
            earlier_count = sum(history[shared_item] < ego_history[shared_item] for shared_item in shared_items)
            values["shared"] = 3 * encode_count(len(shared_items))
            values["led"] = 3 * encode_count(earlier_count)
        yield list(values.values())


def test_context_matches_reference():
    model = train_model("gat")
    tables = model.read(*build_scenario().tables)
    settings = model.run.input_builder.feature_plan.settings
    rng = np.random.default_rng(0)
    queries = Queries.from_arrays(rng.integers(400, size=40), rng.integers(24, size=40), FORECAST_MICROSECONDS)
    egos = sample_ego_networks(tables.graph, tables.log, tables.users.keys, tables.items.keys, queries, size=20)
    context = compute_ego_context(tables, queries, egos, settings) * QUANTIZATION_STEP

    follows, actions = build_scenario().tables[:2]
    is_past = pl.col("time") <= FORECAST_TIME
    edges = {(row["follower"], row["followee"]): row for row in follows.filter(is_past).to_dicts()}
    histories = {
        user: dict(rows.select("item", "time").rows()) for (user,), rows in actions.filter(is_past).group_by("user")
    }
    for nodes, item, network_context in zip(egos.nodes, tables.items.ids.gather(queries.item), context, strict=True):
        users = tables.users.ids.gather(nodes[nodes >= 0]).to_list()
        expected_rows = compute_reference_context(users, item, edges, histories, settings.relations)
        for actual, expected in zip(network_context[nodes >= 0], expected_rows, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1.6 * QUANTIZATION_STEP)
    assert context[..., list(COLUMNS).index("led")].any()


def test_masking_an_adoption_equals_removing_it_from_the_log():
    follows, actions, users = build_scenario().tables
    model = train_model("gat")
    tables = model.read(follows, actions, users)
    settings = model.run.input_builder.feature_plan.settings
    is_past = pl.col("time") <= FORECAST_TIME
    past_actions = actions.filter(is_past).sort("time")
    exposures = past_actions.join(follows.filter(is_past), left_on="user", right_on="followee").sort("time")
    single_item_exposures = exposures.filter(pl.col("item").n_unique().over("user") == 1)
    cases = pl.concat([exposures[:: len(exposures) // 5], exposures[-1], single_item_exposures[:1]])
    for row in cases.to_dicts():
        ego, followee = tables.users.get_indices(pl.Series([row["follower"], row["user"]]))
        query = Queries.from_arrays([ego], tables.items.get_indices(pl.Series([row["item"]])), FORECAST_MICROSECONDS)
        masked_query = query._replace(masked_followee=np.array([followee], np.int32))
        egos = sample_ego_networks(
            tables.graph, tables.log, tables.users.keys, tables.items.keys, masked_query, size=50
        )
        reduced_tables = model.read(follows, actions.remove(user=row["user"], item=row["item"]), users)
        assert followee in egos.nodes
        assert reduced_tables.users.ids.equals(tables.users.ids)
        expected = compute_ego_context(reduced_tables, query, egos, settings)
        np.testing.assert_array_equal(compute_ego_context(tables, masked_query, egos, settings), expected)


def test_kernels_and_torch_build_equal_batches_with_context():
    inputs = sample_ego_inputs(200)
    rng = np.random.default_rng(0)
    x_without_context = build_full_batch(inputs).x
    inputs.context = rng.integers(-127, 128, (*inputs.egos.nodes.shape, 4), np.int8)
    inputs.input_transform = InputTransform(
        rng.normal(size=4), rng.random(4), embedding_scale=0.5, embedding_dropout=0.3
    )
    torch.manual_seed(0)
    x = build_full_batch(inputs, EgoBatch).x
    torch.manual_seed(0)
    torch_x = build_full_batch(inputs, TorchBatch).x
    torch.testing.assert_close(x, torch_x, atol=1e-4, rtol=1e-4)

    embedding_columns = slice(2, 8)
    is_dropped = ~x[..., embedding_columns].any(-1).any(-1)  # [networks]
    assert 0.2 < is_dropped.float().mean() < 0.4
    torch.testing.assert_close(
        x[~is_dropped, :, embedding_columns], 0.5 * x_without_context[~is_dropped, :, embedding_columns]
    )
    vertex_feature_columns = slice(-3, None)
    assert x[..., vertex_feature_columns].equal(x_without_context[..., vertex_feature_columns])
    assert not x[~build_full_batch(inputs).mask].any()


@pytest.mark.parametrize(
    "options",
    [{"protocol": "paper", "paper_inputs": False}, {"horizon": "2d", "embedding": "none", "embedding_dropout": 0.5}],
)
def test_option_without_effect_is_rejected(options):
    with pytest.raises(influence.InputError, match="does not read"):
        influence.fit(*build_scenario().tables[:2], model="gat", **options)


def test_paper_inputs_option_omits_the_context(tmp_path):
    paper_model = influence.fit(
        *build_scenario().tables, model="pscn", paper_inputs=True, out=tmp_path / "run", **FAST_OPTIONS
    )
    loaded = influence.load(tmp_path / "run")
    context_model = train_model("pscn")
    paper_input_width = 2 + 64 + 7 + 1
    assert loaded.run.main_model.model.input_type is InputType.EGOS
    assert loaded.run.main_model.model.input_width == paper_input_width
    assert context_model.run.main_model.model.input_width == paper_input_width + len(COLUMNS)
    assert len(loaded.predict(*build_scenario().tables[:2], top=5)) == 5
    assert paper_model.evaluate()["auc"] < context_model.evaluate()["auc"] - 0.05
