"""Tests of the simulator: graph structure, cascade statistics, true probabilities and argument validation."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from influence import runtime
from influence.data.simulate import DAY, DURATION, START, cascades, simulate
from influence.errors import InputError


def build_adoption_matrix(simulation):
    """Return the adoption times as [users, items], with infinity for no adoption."""
    times = np.full((len(simulation.network.community), len(simulation.planted.topic)), np.inf)
    times[simulation.actions["user"], simulation.actions["item"]] = simulation.actions["time"]
    return times


@pytest.mark.parametrize(("users", "edge_count"), [(2, 1), (2, 2), (30, 870), (30, 800), (500, 20), (3000, 30_000)])
def test_edges_are_distinct_and_match_requested_count(users, edge_count):
    follows = simulate(users, edge_count, 1).follows
    assert follows.n_unique() == len(follows) == edge_count
    assert (follows["follower"] != follows["followee"]).all()
    assert 0 <= follows.to_numpy().min() <= follows.to_numpy().max() < users


def test_the_graph_has_hubs_and_communities():
    simulation = simulate(3000, 30_000, 1)
    follower, followee = simulation.follows.to_numpy().T
    assert np.bincount(followee).max() > 25 * np.median(np.bincount(followee))
    community = simulation.network.community
    assert len(set(community)) > 10 and np.mean(community[follower] == community[followee]) > 0.6


@pytest.mark.parametrize("size", [(100, 600, 1), (1000, 150_000, 10), (3000, 30_000, 100), (40_000, 400_000, 20)])
@pytest.mark.parametrize("seed", range(3))
def test_cascades_neither_die_nor_saturate(size, seed):
    actions = simulate(*size, seed=seed).actions
    adopters = actions["item"].value_counts()["count"]
    assert len(adopters) == size[2] and adopters.mean() >= 10 and adopters.max() < 0.7 * size[0]
    assert actions.n_unique(["user", "item"]) == len(actions)
    assert actions["time"].is_sorted() and START < actions["time"].min() <= actions["time"].max() <= START + DURATION


def test_launches_and_adoptions_span_the_duration():
    actions = simulate(3000, 30_000, 100).actions.with_columns(day=(pl.col("time") - START - 1) // DAY)
    assert 15_000 < len(actions) < 25_000
    assert np.bincount(actions["day"], minlength=30)[3:].min() > 200
    assert np.bincount(actions.group_by("item").agg(pl.min("day"))["day"] // 10, minlength=3).min() > 25


def test_output_depends_on_seed_but_not_thread_count(tmp_path):
    with runtime.use_threads(1):
        expected = simulate(1000, 8000, 50)
    with runtime.use_threads(3):
        simulate(1000, 8000, 50).write(tmp_path)
    assert pl.read_parquet(tmp_path / "follows.parquet").equals(expected.follows)
    assert pl.read_parquet(tmp_path / "actions.parquet").equals(expected.actions)
    assert simulate(1000, 8000, 5, influence=0).follows.equals(expected.follows)
    assert not simulate(1000, 8000, 50, seed=1).follows.equals(expected.follows)


def test_hazard_is_constant_without_effects():
    simulation = simulate(1000, 8000, 200, influence=0, homophily=0, variety=0)
    times = build_adoption_matrix(simulation)
    user, item = np.nonzero(times > START + 9 * DAY)
    probabilities = simulation.probability(user, item, START + 9 * DAY, DAY, continuations=1)
    np.testing.assert_allclose(probabilities, probabilities[0])
    rate = -np.log1p(-probabilities[0]) / DAY
    delays = times[np.isfinite(times)] - START
    assert stats.kstest(delays, stats.truncexpon(rate * DURATION, scale=1 / rate).cdf).pvalue > 0.001
    for axis in (0, 1):
        counts = stats.binom(times.shape[axis], -np.expm1(-rate * DURATION))
        assert np.isfinite(times).sum(axis).mean() == pytest.approx(counts.mean(), rel=0.02)
        assert np.isfinite(times).sum(axis).std() == pytest.approx(counts.std(), rel=0.15)


@pytest.mark.parametrize(
    ("influence", "homophily", "min_gain", "max_gain"), [(0, 0, -0.002, 0.002), (0, 1, 0.004, 1), (1, 0, 0.02, 1)]
)
def test_auc_gain_from_graph_features(influence, homophily, min_gain, max_gain):
    simulation = simulate(2000, 20_000, 60, influence=influence, homophily=homophily)
    times = build_adoption_matrix(simulation)
    follows = sparse.csr_array((np.ones(20_000), simulation.follows.to_numpy().T), shape=(2000, 2000))
    rng = np.random.default_rng(0)
    inputs = []
    labels = []
    for forecast_time in START + DAY * np.arange(10, 30):
        has_adopted = times <= forecast_time
        adopts = times <= forecast_time + DAY
        recent = has_adopted * np.exp(np.minimum(times - forecast_time, 0) / DAY)
        user, item = np.nonzero(~has_adopted & has_adopted.any(axis=0) & (adopts | (rng.random(times.shape) < 0.02)))
        history = [has_adopted.sum(axis=1)[user], has_adopted.sum(axis=0)[item], recent.sum(axis=0)[item]]
        exposure = [(follows @ has_adopted)[user, item], 20 * (follows @ recent)[user, item]]
        inputs.append(np.log1p(np.column_stack([*history, *exposure, *(follows.sum(a)[user] for a in (0, 1))])))
        labels.append(adopts[user, item])
    inputs = np.concatenate(inputs)
    labels = np.concatenate(labels)
    history_auc, graph_auc = (
        roc_auc_score(labels, LogisticRegression().fit(x, labels).decision_function(x)) for x in (inputs[:, :3], inputs)
    )
    assert min_gain < graph_auc - history_auc < max_gain


@pytest.mark.parametrize("days", [1, 6])
def test_probabilities_are_calibrated(days):
    simulation = simulate(300, 2400, 300)
    user, item, forecast_time = (
        a.ravel() for a in np.meshgrid(range(300), range(300), START + days * DAY * np.arange(30 // days)[-5:])
    )
    probabilities = simulation.probability(user, item, forecast_time, days * DAY, 8)
    time = build_adoption_matrix(simulation)[user, item]
    assert not probabilities[time <= forecast_time].any()
    # Bin on an independent estimate: binning on the same noisy one would itself look like overconfidence.
    bins = np.digitize(
        replace(simulation, seed=1).probability(user, item, forecast_time, days * DAY, 8), [0.003, 0.01, 0.03, 0.1, 0.3]
    )
    expected = np.bincount(bins, probabilities)
    observed = np.bincount(bins, (forecast_time < time) & (time <= forecast_time + days * DAY))
    assert expected.min() > 30 and (abs(observed - expected) < 5 * np.sqrt(expected)).all()


def test_optional_columns_without_effects_preserve_cascades(tmp_path):
    basic = simulate(300, 2000, 10, seed=4)
    extended = simulate(300, 2000, 10, seed=4, browsing=1, ratings=0, unfollowing=0, pausing=0, attributes=True)
    assert extended.actions.filter(action="adopt")[:, :3].equals(basic.actions)
    assert extended.follows[:, :2].equals(basic.follows) and basic.users is basic.items is None
    extended.write(tmp_path)
    assert {path.stem for path in tmp_path.iterdir()} == {"follows", "actions", "users", "items"}


@pytest.mark.parametrize("fraction", [0.05, 0.5, 0.95])
def test_repeats_reach_the_requested_fraction(fraction):
    actions = simulate(300, 2000, 20, repeats=fraction).actions
    assert 1 - actions.n_unique(["user", "item"]) / len(actions) == pytest.approx(fraction, abs=0.02)
    assert actions["time"].is_sorted() and actions["time"].max() <= START + DURATION
    assert actions.n_unique() == len(actions)


def test_repeats_only_add_rows_after_adoptions():
    options = {"seed": 4, "browsing": 0.5, "ratings": 1, "hindsight": True}
    basic = simulate(300, 2000, 10, **options)
    extended = simulate(300, 2000, 10, repeats=0.6, **options)
    is_repeat = (pl.col("action") == "adopt") & ~pl.struct("user", "item", "action").is_first_distinct()
    assert len(extended.actions) > len(basic.actions) and extended.actions.filter(~is_repeat).equals(basic.actions)
    assert all(getattr(extended, name).equals(getattr(basic, name)) for name in ("follows", "users", "items"))
    query = (range(300), 3, START + 20 * DAY, DAY, 4)
    np.testing.assert_array_equal(extended.probability(*query), basic.probability(*query))


def test_repeats_follow_the_documented_hazard():
    simulation = simulate(2000, 16_000, 60, repeats=0.6)
    parameters = simulation.repeat_parameters
    delay = pl.col("time").shift(-1).over("user", "item") - pl.col("time")
    rows = simulation.actions.with_columns(delay=delay).join(parameters, ["user", "item"])
    rows = rows.filter(pl.col("time") < START + DURATION - 8 * DAY)

    irregular = rows.filter(pl.col("interval").is_null())
    bins = np.digitize(irregular["affinity"], [0.5, 2])
    for days in (1, 8):
        expected = np.bincount(bins, 1 - np.exp(-irregular["affinity"].to_numpy() * (1 - np.exp(-days / 4))))
        observed = np.bincount(bins, (irregular["delay"] <= days * DAY).fill_null(False))
        assert expected.min() > 50 and (abs(observed - expected) < 4 * np.sqrt(expected)).all()

    habitual = rows.drop_nulls("interval")
    assert habitual["delay"].count() == pytest.approx((1 - np.exp(-habitual["affinity"])).sum(), rel=0.05)
    assert (habitual["delay"] - habitual["interval"]).std() == pytest.approx(3600, rel=0.1)
    assert parameters["interval"].count() / len(parameters) == pytest.approx(0.25, abs=0.02)
    for entity in ("user", "item"):
        groups = parameters.group_by(entity).agg(pl.col("affinity").log())["affinity"].to_list()
        assert stats.f_oneway(*groups).pvalue < 1e-6


@pytest.mark.parametrize("option", ["ratings", "unfollowing", "pausing"])
def test_probabilities_include_optional_effects(option):
    """A simulation with the option set to 0 predicts the same log less accurately."""
    simulation = simulate(1500, 9000, 40, influence=3, **{option: 1})
    ablated = replace(simulation, planted=simulation.planted._replace(**{option: 0.0}))
    user, item, day = (grid.ravel() for grid in np.meshgrid(range(1500), range(40), range(6, 28, 7)))
    queries = pl.DataFrame({"user": user, "item": item, "at": START + day * DAY}).cast(
        {"user": pl.Int32, "item": pl.Int32}
    )
    rows = queries.join(simulation.actions, ["user", "item"], "left", maintain_order="left")
    label = (rows["time"] - rows["at"]).is_between(1, DAY).fill_null(False).to_numpy()
    true, other = (model.probability(user, item, rows["at"], DAY, continuations=8) for model in (simulation, ablated))
    assert true.sum() == pytest.approx(label.sum(), abs=4 * np.sqrt(2 * label.sum())) and true[label].min() > 0
    assert np.square(true - label).sum() < np.square(other - label).sum()


def test_probabilities_match_a_stepwise_simulation_on_a_graph_full_of_cycles():
    simulation = simulate(4, 12, 1, influence=5, variety=0, homophily=0)
    planted = simulation.planted._replace(steady_rate=np.array([1e-6]))
    adopted = pl.DataFrame({"user": [0], "item": [0], "time": [START + DAY]}, simulation.actions.schema)
    simulation = replace(simulation, actions=adopted, planted=planted)
    peer_effects = np.array(
        [[cascades._compute_peer_effect(planted, v, u, 0) * (u != v) for u in range(4)] for v in range(4)]
    )
    rng = np.random.default_rng(0)
    step = DAY / 50
    runs = 20_000
    has_adopted = np.tile([True, False, False, False], (runs, 1))
    excitement = np.tile([np.exp(-1), 0, 0, 0], (runs, 1))
    for _ in range(200):
        hazard = 1e-6 / 4 * step - excitement @ peer_effects * np.expm1(-step / cascades.DECAY_TIME)
        new = ~has_adopted & (rng.exponential(size=has_adopted.shape) < hazard)
        has_adopted = has_adopted | new
        excitement = excitement * np.exp(-step / cascades.DECAY_TIME) + new
    probabilities = simulation.probability([1, 2, 3], 0, START + 2 * DAY, 4 * DAY, continuations=20_000)
    np.testing.assert_allclose(probabilities, has_adopted.mean(axis=0)[1:], atol=0.012)


def test_a_probability_depends_on_neither_the_batch_nor_the_future():
    simulation = simulate(300, 2400, 5)
    forecast_time = START + 20 * DAY
    batched = simulation.probability(*np.mgrid[:300, :5], forecast_time, 3 * DAY).reshape(300, 5)
    past = simulation.actions.filter(pl.col("time") <= forecast_time)
    truncated = replace(simulation, actions=past)
    individual = [truncated.probability(user, user % 5, forecast_time, 3 * DAY)[0] for user in range(30)]
    np.testing.assert_array_equal(individual, batched[range(30), np.arange(30) % 5])


@pytest.mark.parametrize(
    "invalid_options",
    [
        {"users": 1},
        {"ties": 0},
        {"ties": 91},
        {"items": 0},
        {"seed": -1},
        {"influence": -1},
        {"variety": np.nan},
        {"repeats": 1},
    ],
    ids=str,
)
def test_rejects_out_of_range_options(invalid_options):
    with pytest.raises(InputError, match=f"`{next(iter(invalid_options))}` is"):
        simulate(**{"users": 10, "ties": 20, "items": 1, **invalid_options})


def test_rejects_simulation_exceeding_memory_limit(monkeypatch):
    monkeypatch.setattr(runtime, "get_memory_limit", lambda: 1e6)
    with pytest.raises(InputError, match="GB of memory"):
        simulate(10_000, 100_000, 10)


@pytest.mark.parametrize("query", [(10, 0, START, 1), (0, -1, START, 1), (0, 0, 5, 1), (0, 0, START, 0)])
def test_rejects_queries_outside_the_simulation(query):
    with pytest.raises(InputError, match="outside"):
        simulate(10, 20, 1).probability(*query)
