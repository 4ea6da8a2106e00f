"""The contract of every model (fit, predict, save, load, no leakage), and comparisons with reference implementations.

A query is a (user, item, time) triple. Its status is "adopted" if the user has acted on the item, "exposed" if only a
followee has, and "unexposed" otherwise. Leakage is any dependence of a score on data after the query time.
"""

import sys
from functools import cache

import lightgbm
import numpy as np
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import influence
from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.models.base import Examples
from influence.models.graph.linear import fit_logistic_regression
from influence.models.graph.propagation import DAMPING, ITERATION_COUNT, PropagationModel
from influence.models.inputs import GraphInputs, InputType
from influence.models.tabular.trees import LIGHTGBM_PARAMETERS, compute_tree_logits, convert_booster_to_arrays
from influence.options import Options
from tests.helpers.scenario import (
    ALL_MODELS,
    DGL_MODELS,
    FAST_OPTIONS,
    USER_COUNT,
    build_scenario,
    fit_small_model,
    sample_queries,
    train_model,
)

HISTORY_MODELS = ("temporal", "gbdt", "no-graph")
PREFIX_END = START + 11 * DAY  # before every query time of the leakage test


def predict_probabilities(forecaster, follows, actions, queries):
    return forecaster.predict(follows, actions, build_scenario().users, queries=queries)["probability"].to_numpy()


def truncate_tables(time):
    """Return the scenario's follows and actions without the rows after `time`."""
    follows, actions, _ = build_scenario().tables
    return follows.filter(pl.col("time") <= time), actions.filter(pl.col("time") <= time)


@cache
def train_on_prefix(name):
    """Return a forecaster trained up to `PREFIX_END`, so that validation accepts tables that differ after it."""
    return fit_small_model(name, (*truncate_tables(PREFIX_END), build_scenario().users))


def replace_future_rows(time, rng):
    """Return follows and actions whose rows after `time` are random, with new users, a new item and a new relation."""
    past_follows, past_actions = truncate_tables(time)
    row_count = 500
    # The new ids sort before, among and after the existing ones.
    user_ids = [f"u{index}" for index in range(USER_COUNT)] + ["a-new", "u-new", "z-new"]
    future_follows = past_follows.head(row_count).with_columns(
        follower=rng.choice(user_ids, row_count),
        followee=rng.choice(user_ids, row_count),
        time=time + 1,
        relation=pl.lit("colleague"),
    )
    # Only 10 actions follow `time` immediately, so that they make no spike.
    delays = np.append([1] * 10, rng.integers(1, 4 * DAY, row_count - 10))
    future_actions = pl.DataFrame(
        {
            "user": rng.choice(user_ids, row_count),
            "item": rng.choice(["i1", "i2", "a-new"], row_count),
            "time": time + delays,
        }
    )
    follows = pl.concat([past_follows, future_follows], how="vertical_relaxed")
    actions = pl.concat([past_actions, future_actions], how="vertical_relaxed")
    return follows, actions


def shuffle_rows(table, seed):
    return table.sample(fraction=1, shuffle=True, seed=seed)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_a_loaded_run_predicts_the_same_as_the_saved_run(name, tmp_path):
    known_queries = sample_queries()
    unknown_queries = pl.DataFrame(
        {"user": ["nobody", "u1", "nobody"], "item": ["i1", "nothing", "nothing"], "time": known_queries["time"][:3]}
    )
    queries = pl.concat([known_queries, unknown_queries])
    forecaster = train_model(name)
    predictions = forecaster.predict(*build_scenario().tables, queries=queries)
    assert predictions.select("user", "item", "time").equals(queries)
    assert set(predictions["status"]) == {"exposed", "unexposed", "adopted"}
    candidate_probabilities = predictions.filter(pl.col("status") != "adopted")["probability"]
    assert 0 < candidate_probabilities.min() < candidate_probabilities.max() < 1
    exposed_probabilities = predictions.filter(pl.col("status") == "exposed")["probability"]
    # The calibration intercepts alone would give all exposed pairs the same probability.
    assert exposed_probabilities.round_sig_figs(4).n_unique() > 2

    run_directory = tmp_path / "run"
    forecaster.save(run_directory)
    assert {path.suffix for path in run_directory.iterdir()} <= {".json", ".npz", ".safetensors"}
    loaded = influence.load(run_directory)
    assert loaded.predict(*build_scenario().tables, queries=queries).equals(predictions)
    assert loaded.evaluate() == forecaster.evaluate()


@pytest.mark.parametrize("name", ALL_MODELS)
@pytest.mark.parametrize("day", [12, 23])
def test_scores_do_not_depend_on_future_rows_row_order_other_queries_or_thread_count(name, day):
    follows, actions, _ = build_scenario().tables
    forecaster = train_on_prefix(name)
    queries = sample_queries(seed=day, day=day)
    expected = predict_probabilities(forecaster, follows, actions, queries)
    assert len(np.unique(expected)) > 3  # more than one value per status

    rng = np.random.default_rng(day)
    altered_tables = [shuffle_rows(table, day) for table in replace_future_rows(queries["time"][0], rng)]
    query_rows = rng.permutation(len(queries))[:100]
    single_threaded = influence.Forecaster(forecaster.run, threads=1)
    actual = predict_probabilities(single_threaded, *altered_tables, queries[query_rows])
    np.testing.assert_allclose(actual, expected[query_rows], rtol=1e-4)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_scores_within_the_training_period_do_not_depend_on_future_rows(name):
    """Validation rejects altered training rows but accepts tables that end early, so the future rows are removed."""
    follows, actions, _ = build_scenario().tables
    queries = sample_queries(seed=12, day=12)
    expected = predict_probabilities(train_model(name), follows, actions, queries)
    actual = predict_probabilities(train_model(name), *truncate_tables(queries["time"][0]), queries)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_training_does_not_depend_on_row_order():
    follows, actions, _ = build_scenario().tables
    shuffled_tables = [shuffle_rows(table, 3) for table in build_scenario().tables]
    retrained = influence.fit(*shuffled_tables, **FAST_OPTIONS)
    actual = predict_probabilities(retrained, follows, actions, sample_queries())
    expected = predict_probabilities(train_model(), follows, actions, sample_queries())
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_the_paper_protocol_accepts_only_models_without_history_features(name):
    follows, actions, _ = build_scenario().tables
    options = {"protocol": "paper", "model": name, "min_active": 1}
    if name in ("gat", "gcn", "pscn", *DGL_MODELS):
        options["epochs"] = 1
    if name in HISTORY_MODELS:
        with pytest.raises(influence.InputError, match="time depends on its label"):
            influence.fit(follows, actions, **options)
    else:
        metrics = influence.fit(follows, actions, **options).evaluate()
        assert all(0 < metrics[metric] <= 1 for metric in ("auc", "precision", "recall", "f1"))


@pytest.mark.parametrize("name", DGL_MODELS)
def test_dgl_models_report_the_install_command_if_dgl_is_missing(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(influence.InputError, match=r"pip install .*\[dgl\]"):
        influence.fit(*build_scenario().tables, model=name, **FAST_OPTIONS)


def test_the_no_graph_model_ignores_edges():
    follows, actions, users = build_scenario().tables
    # Validation requires most training edges to remain, so a quarter are removed and a rewired copy of all is added.
    random_edges = follows.with_columns(pl.col("followee").shuffle(0))
    rewired_follows = pl.concat([follows.sample(fraction=0.75, seed=0), random_edges])
    forecaster = train_model("no-graph")
    original = forecaster.predict(follows, actions, users, queries=sample_queries())
    rewired = forecaster.predict(rewired_follows, actions, users, queries=sample_queries())
    has_same_status = original["status"] == rewired["status"]  # the calibration intercept depends on the status
    assert 0 < has_same_status.sum() < len(has_same_status)
    assert original.filter(has_same_status).equals(rewired.filter(has_same_status))


def test_tree_arrays_match_lightgbm_predictions():
    rng = np.random.default_rng(0)
    features = np.hstack([rng.normal(size=(3000, 4)), rng.integers(3, size=(3000, 2))]).astype(np.float32)
    labels = features[:, 0] * features[:, 4] + rng.normal(size=3000) > 0
    parameters = LIGHTGBM_PARAMETERS | {"lambda_l2": 1, "num_threads": 1, "num_iterations": 40}
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, labels))
    actual = compute_tree_logits(convert_booster_to_arrays(booster), features)
    np.testing.assert_allclose(actual, booster.predict(features, raw_score=True), atol=1e-5)


def test_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 4))
    weights = rng.random(500)
    labels = features @ [1, -2, 0, 0.5] + rng.logistic(size=500) > 0
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(features, labels, weights).coef_[0]
    actual = fit_logistic_regression(Examples(features, labels, weights, np.zeros(500)))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("adsorption", [False, True])
def test_propagation_matches_a_dense_implementation(adsorption):
    tables = read_tables(*build_scenario().tables[:2])
    edges = tables.graph.followees
    log = tables.log
    time = int(np.median(log.time))
    item = int(log.item[300])
    users = np.arange(USER_COUNT)
    adjacency = np.zeros((USER_COUNT, USER_COUNT))
    adjacency[edges.rows(), edges.user] = edges.time <= time
    degree = adjacency.sum(1)
    is_active = np.isin(users, log.user[(log.item == item) & (log.time <= time)])
    assert is_active.any()

    if adsorption:
        entropy = np.log1p(degree)
        continuation = np.log(2) / np.log(2 + np.exp(entropy))
        injection = is_active * (1 - continuation) * np.sqrt(np.maximum(entropy, np.log(2)))
        normalizer = np.maximum(continuation + injection, 1)
        continuation /= normalizer
        injection /= normalizer
    else:
        continuation = np.where(is_active, 0, DAMPING)
        injection = is_active.astype(float)
    expected = injection
    for _ in range(ITERATION_COUNT):
        expected = injection + continuation * (adjacency @ expected) / np.maximum(degree, 1)

    model = PropagationModel(Options(adsorption=adsorption))
    logits = model.predict_logits(GraphInputs(tables, Queries.from_arrays(users, item, time)))
    np.testing.assert_allclose(np.exp(logits), expected + 1e-6, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["temporal", "gat"])
def test_a_run_trained_on_a_gpu_scores_the_same_on_the_cpu(name, tmp_path):
    follows, actions, users = build_scenario().tables
    run_directory = tmp_path / "run"
    on_gpu = influence.fit(follows, actions, users, model=name, device="cuda", out=run_directory, **FAST_OPTIONS)
    on_cpu = influence.load(run_directory, device="cpu")
    gpu_probabilities = predict_probabilities(on_gpu, follows, actions, sample_queries())
    cpu_probabilities = predict_probabilities(on_cpu, follows, actions, sample_queries())
    np.testing.assert_allclose(gpu_probabilities, cpu_probabilities, rtol=1e-3)


def test_a_new_user_is_flagged_and_gets_the_mean_embedding_of_its_neighbors_at_the_query_time():
    follows, actions, users = build_scenario().tables
    forecaster = train_model("gat")
    query_time = sample_queries()["time"][0]
    new_edges = follows[:3].with_columns(
        follower=pl.lit("new"),
        followee=pl.Series(["u1", "u2", "u3"]),
        time=pl.Series([0, query_time, query_time + 1]),
    )
    tables = forecaster.read(pl.concat([follows, new_edges]), actions, users)
    user_indices = tables.users.get_indices(pl.Series(["new", "u1", "u2"]))
    queries = Queries.from_arrays(user_indices, 0, tables.time_encoding.parse_time(query_time))
    inputs = forecaster.run.input_builder.build_inputs(InputType.EGOS, tables, queries)
    ego_nodes = inputs.egos.nodes[:, -1]
    new_node = ego_nodes[0]
    neighbor_nodes = ego_nodes[1:]
    np.testing.assert_allclose(inputs.embedding[new_node], inputs.embedding[neighbor_nodes].mean(0), atol=1e-6)
    assert inputs.embedding[new_node].any()
    assert inputs.features[ego_nodes, -1].tolist() == [1, 0, 0]  # the last feature flags new users
