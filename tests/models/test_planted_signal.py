"""Models recover the effects that were planted in simulated data, and find none where none was planted.

The simulator's parameters are `influence` (followees' adoptions raise a user's rate), `homophily` (connected users have
similar preferences) and `variety` (users and items differ in their base rates). Network lift is a model's AUC gain over
the same model without the graph.
"""

from functools import cache

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from sklearn.metrics import roc_auc_score

import influence
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.options import Options
from influence.tasks.registry import build_task
from influence.training.fitting import Fitter
from tests.helpers.scenario import ALL_MODELS, DGL_MODELS, FAST_OPTIONS

TRAINING_OPTIONS = {"horizon": "1d", "max_instances": 24_000, "epochs": 4}
GRAPH_MODELS = [parameter for parameter in ALL_MODELS if parameter.values != ("no-graph",)]


@cache
def simulate_log(**simulator_parameters):
    return influence.simulate(2000, 12_000, 60, seed=2, **simulator_parameters)


@cache
def build_fitter(**simulator_parameters):
    simulation = simulate_log(**simulator_parameters)
    tables = read_tables(simulation.follows, simulation.actions)
    return Fitter(build_task(tables, Options.from_arguments(TRAINING_OPTIONS)))


@cache
def build_contagion_fitter():
    """Return a fitter for a log whose daily adoption probability grows steeply with the active followees.

    It depends on their count and their fraction, which every graph model can compute.
    """
    rng = np.random.default_rng(0)
    user_count = 1500
    follows = influence.simulate(user_count, 9000, 1).follows
    adjacency = scipy.sparse.csr_array((np.ones(len(follows)), follows.to_numpy().T), (user_count, user_count))
    has_adopted = np.zeros((user_count, 12), bool)  # [users, items]
    rows = []
    for day in range(1, 41):
        active_count = adjacency @ has_adopted
        active_fraction = active_count / adjacency.sum(1)[:, None]
        probability = 0.002 + 0.001 * active_count**3 + 0.1 * active_fraction**2
        adopts_today = ~has_adopted & (rng.random(has_adopted.shape) < probability)
        has_adopted |= adopts_today
        rows += [(user, item, day) for user, item in np.argwhere(adopts_today).tolist()]
    tables = read_tables(follows, pl.DataFrame(rows, ["user", "item", "time"], orient="row"))
    return Fitter(build_task(tables, Options.from_arguments(TRAINING_OPTIONS | {"horizon": 1})))


def train_and_evaluate(model, fitter, **overrides):
    """Return the test metrics of `model` on the task of `fitter`."""
    size_options = {"epochs": 1, "ego_size": 16} if model in DGL_MODELS else {}
    options = fitter.task.options.apply_overrides({"model": model} | size_options | overrides)
    return fitter.train_run(options, refit=False, with_lists=False).evaluation


@cache
def train_on_first_20_days():
    simulation = simulate_log()
    training_actions = simulation.actions.filter(pl.col("time") <= START + 20 * DAY)
    return influence.fit(simulation.follows, training_actions, **TRAINING_OPTIONS)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_auc_is_one_half_without_planted_effects(name):
    fitter = build_fitter(influence=0, homophily=0, variety=0)
    assert train_and_evaluate(name, fitter)["auc"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", GRAPH_MODELS)
def test_every_graph_model_detects_planted_contagion(name):
    """Without homophily an embedding carries no signal, and on a log this small a model would overfit to it."""
    assert train_and_evaluate(name, build_contagion_fitter(), embedding="none")["auc"] > 0.6


def test_history_features_distinguish_recent_from_old_exposures():
    fitter = build_fitter(influence=3, homophily=0, variety=0)
    assert train_and_evaluate("temporal", fitter)["auc"] > 0.75
    assert train_and_evaluate("count", fitter)["auc"] < 0.65


def test_network_lift_is_zero_without_influence_and_positive_with_it():
    without_influence = train_and_evaluate("temporal", build_fitter(influence=0, homophily=0))
    assert without_influence["auc"] > 0.7
    assert without_influence["network_lift"]["low"] < 0 < without_influence["network_lift"]["high"]
    with_influence = train_and_evaluate("temporal", build_fitter(influence=3, homophily=0))
    assert with_influence["network_lift"]["low"] > 0.01


def test_predictions_are_close_to_the_true_probabilities():
    simulation = simulate_log()
    time = START + 24 * DAY
    predictions = train_on_first_20_days().predict(simulation.follows, simulation.actions, at=time, among="exposed")
    true_probabilities = simulation.probability(predictions["user"], predictions["item"], time, DAY, continuations=32)
    assert predictions["probability"].sum() / true_probabilities.sum() == pytest.approx(1, abs=0.3)
    assert np.corrcoef(np.log(predictions["probability"]), np.log(true_probabilities))[0, 1] > 0.7


def test_evaluation_on_newer_data_starts_after_the_test_period_and_stays_calibrated():
    simulation = simulate_log()
    forecaster = train_on_first_20_days()
    metrics = forecaster.evaluate(simulation.follows, simulation.actions)
    assert metrics["period"][0] >= forecaster.evaluate()["period"][1]
    assert metrics["auc"] > 0.8
    assert 0.67 < metrics["calibration"] < 1.5
    assert 0.67 < metrics["slices"]["unexposed"]["calibration"] < 1.5


def test_expected_adopter_counts_track_the_observed_counts():
    simulation = simulate_log()
    predicted_counts = []
    observed_counts = []
    for time in range(START + 21 * DAY, START + 29 * DAY, 2 * DAY):
        forecast = train_on_first_20_days().adopters(simulation.follows, simulation.actions, at=time)
        adopted_items = simulation.actions.filter(pl.col("time").is_between(time + 1, time + DAY))["item"].to_list()
        predicted_counts += forecast["expected"].to_list()
        observed_counts += [adopted_items.count(item) for item in forecast["item"]]
    assert sum(predicted_counts) / sum(observed_counts) == pytest.approx(1, abs=0.25)
    assert np.corrcoef(predicted_counts, observed_counts)[0, 1] > 0.85


def test_users_absent_from_training_are_ranked_as_well_as_when_present():
    simulation = simulate_log(influence=3)
    training_actions = simulation.actions.filter(pl.col("time") <= START + 20 * DAY)
    forecast_times = range(START + 21 * DAY, START + 29 * DAY, DAY)

    def is_held_out(column):
        return pl.col(column) % 5 == 0

    def compute_held_out_auc(follows, actions):
        forecaster = influence.fit(follows, actions, **TRAINING_OPTIONS)
        tables = forecaster.read(simulation.follows, simulation.actions)
        predictions = pl.concat(forecaster.predict(tables, at=time, among="exposed") for time in forecast_times)
        outcomes = predictions.filter(is_held_out("user")).join(simulation.actions, on=["user", "item"], how="left")
        labels = (outcomes["time_right"] <= outcomes["time"] + DAY).fill_null(False)
        return roc_auc_score(labels, outcomes["probability"])

    auc_when_absent = compute_held_out_auc(
        simulation.follows.filter(~is_held_out("follower"), ~is_held_out("followee")),
        training_actions.filter(~is_held_out("user")),
    )
    auc_when_present = compute_held_out_auc(simulation.follows, training_actions)
    assert auc_when_absent > max(auc_when_present - 0.02, 0.8)


@pytest.mark.parametrize("source", ["users", "weight", "relation"])
def test_the_default_model_uses_attributes_weights_and_relations(source):
    """Each follower has one followee, and adopts that followee's item if and only if a flag in `source` is set."""
    rng = np.random.default_rng(0)
    followers = np.arange(100, 6100)
    followees = rng.integers(100, size=6000)
    is_flagged = rng.random(6000) < 0.4
    launch_times = START + np.arange(100) * DAY // 4
    launches = pl.DataFrame({"user": range(100), "item": range(100), "time": launch_times})
    adoption_times = launch_times[followees] + rng.integers(1, DAY, 6000)
    adoptions = pl.DataFrame({"user": followers, "item": followees, "time": adoption_times}).filter(is_flagged)
    actions = pl.concat([launches, adoptions])

    plain_follows = pl.DataFrame({"follower": followers, "followee": followees})
    follows = plain_follows
    users = None
    if source == "users":
        # Without `time`, an attribute that determines who adopts is indistinguishable from one derived from the log.
        users = pl.DataFrame({"user": followers, "plan": np.where(is_flagged, "paid", "free"), "time": START})
    elif source == "weight":
        follows = plain_follows.with_columns(weight=np.where(is_flagged, 2, 1))
    else:
        follows = plain_follows.with_columns(relation=np.where(is_flagged, "a", "b"))

    options = Options.from_arguments(FAST_OPTIONS | {"horizon": "1d", "epochs": 4})
    auc_with_flag, auc_without_flag = (
        train_and_evaluate("temporal", Fitter(build_task(tables, options)))["auc"]
        for tables in (read_tables(follows, actions, users), read_tables(plain_follows, actions))
    )
    assert 1 - auc_with_flag < (1 - auc_without_flag) / 2
