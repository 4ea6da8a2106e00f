"""Tests of the shuffle test on simulated data: its level (false positive rate), power, statistic and command."""

import json

import numpy as np
import polars as pl
import pytest

import influence
from benchmarks.null_worlds import simulate_null_world
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.diffusion.adoption_ranks import build_placebo_times, compute_ranks
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.diffusion.matched_edges import compute_contrasts
from influence.diffusion.shuffle_test import ShuffleTestResult


def read_pairs(follows, actions):
    tables = read_tables(follows, actions)
    return CoadoptionPairs.from_tables(tables, int(tables.log.time[-1]))


@pytest.mark.parametrize(
    ("trait", "options", "undirected"),
    [
        ("followers", {}, False),
        ("followees", {"dated": True, "day_stamps": True}, False),
        ("activity", {}, True),
        ("tenure", {"homophily": True}, False),
        ("mixed", {"homophily": True}, True),
    ],
)
def test_level_holds_when_delay_depends_on_a_trait(trait, options, undirected):
    datasets = (simulate_null_world(seed, trait, **options) for seed in range(20))
    results = [influence.shuffle_test(*tables, horizon="1d", undirected=undirected) for tables in datasets]
    assert sum(result["found"] for result in results) <= 3
    assert 0.3 < np.mean([result["p_value"] for result in results]) < 0.7


def test_effect_is_unbiased_in_a_large_log_whose_early_users_follow_each_other():
    datasets = (simulate_null_world(seed, "tenure", 20_000, 200, homophily=True) for seed in range(3))
    results = [influence.shuffle_test(*tables, horizon="1d") for tables in datasets]
    z_scores = [result["effect"] / (result["interval"][1] - result["effect"]) * 1.96 for result in results]
    assert abs(np.mean(z_scores)) < 1.5


@pytest.mark.parametrize(
    ("size", "time_step"), [((500, 4000, 30), 1), ((1500, 15_000, 60), DAY), ((20_000, 200_000, 1), 1)]
)
def test_power_is_at_least_90_percent_at_the_default_influence(size, time_step):
    results = []
    for seed in range(10):
        simulation = influence.simulate(*size, seed=seed)
        actions = simulation.actions.with_columns(pl.col("time") // time_step * time_step)
        results.append(influence.shuffle_test(simulation.follows, actions, horizon="1d"))
    assert sum(result["found"] for result in results) >= 9


@pytest.mark.parametrize(
    ("edges", "followed_count", "excess"),
    [
        ([(1, 0), (3, 2)], 2, 2),  # after the swap, 1 precedes 2 and 3 is long after 0
        ([(1, 2), (3, 0)], 0, -2),
        ([(1, 0), (3, 0)], 1, 0),  # the swap would repeat both edges
        ([(1, 0), (2, 1)], 1, 0),  # the swap would make a self-loop
    ],
)
def test_contrast_of_two_edges(edges, followed_count, excess):
    follows = pl.DataFrame(edges, ["follower", "followee"], orient="row")
    actions = pl.DataFrame({"user": range(4), "item": 0, "time": START + np.array([0, 60, 3 * DAY, 3 * DAY + 60])})
    pairs = read_pairs(follows, actions)
    contrasts = compute_contrasts(pairs, pairs.time, np.zeros(4), DAY * 10**6, np.random.default_rng(0))
    assert contrasts.followed_count == followed_count
    assert contrasts.excess.tolist() == [excess]


def test_placebo_log_keeps_each_items_timestamps_and_users_earliness():
    pairs = read_pairs(*simulate_null_world(0, "tenure"))
    time = build_placebo_times(pairs, np.random.default_rng(0))
    np.testing.assert_array_equal(time[np.lexsort([time, pairs.item])], pairs.time)
    real_rank_sums = np.bincount(pairs.user, compute_ranks(pairs.item, pairs.time))
    placebo_rank_sums = np.bincount(pairs.user, compute_ranks(pairs.item, time))
    assert np.corrcoef(real_rank_sums, placebo_rank_sums)[0, 1] > 0.95
    assert (time != pairs.time).mean() > 0.9


def test_log_without_edges_between_adopters_gives_no_evidence():
    follows = pl.DataFrame({"follower": range(50), "followee": 50})
    actions = pl.DataFrame({"user": range(50), "item": 0, "time": START + np.arange(50) * DAY // 4})
    result = influence.shuffle_test(follows, actions, horizon="1d")
    assert result["p_value"] == 1
    assert result["effect"] == 0
    assert result["sentence"].startswith("Too few")


@pytest.mark.parametrize("undirected", [False, True])
def test_influence_is_significant_and_homophily_is_not(undirected):
    def compute_p_values(simulation_count, **simulation_options):
        p_values = []
        for seed in range(simulation_count):
            simulation = influence.simulate(500, 4000, 30, seed=seed, **simulation_options)
            result = influence.shuffle_test(simulation.follows, simulation.actions, horizon="1d", undirected=undirected)
            p_values.append(result["p_value"])
        return np.array(p_values)

    null_p_values = compute_p_values(20, influence=0, homophily=2)
    assert (null_p_values <= 0.05).sum() <= 3
    assert 0.3 < null_p_values.mean() < 0.7
    assert (compute_p_values(3) <= 0.05).all()


def test_early_adoption_by_high_degree_users_is_not_influence():
    rng = np.random.default_rng(0)
    follows = influence.simulate(900, 9000, 1).follows
    degree = np.bincount(np.ravel(follows), minlength=900)
    user = rng.choice(900, 9000, p=degree / degree.sum())
    item = rng.integers(60, size=9000)
    delay = rng.exponential(3 * DAY, 9000) * np.where(degree[user] > np.median(degree[user]), 0.3, 1)
    actions = pl.DataFrame({"user": user, "item": item, "time": START + item * DAY // 2 + delay.astype(int)})
    assert abs(influence.shuffle_test(follows, actions, horizon="1d")["effect"]) < 0.02


def test_edges_created_after_adoptions_are_not_influence():
    simulation = influence.simulate(500, 3000, 30, influence=0)
    # One second after adopting, each user follows the item's previous adopter.
    new_edges = simulation.actions.select(
        follower="user", followee=pl.col("user").shift().over("item"), time=pl.col("time") + 1
    )
    follows = pl.concat([simulation.follows.with_columns(time=0), new_edges.drop_nulls()], how="vertical_relaxed")
    assert not influence.shuffle_test(follows, simulation.actions, horizon="1d")["found"]
    assert influence.shuffle_test(follows.drop("time"), simulation.actions, horizon="1d")["found"]


def test_shrinkage_factor_increases_as_the_standard_error_decreases():
    noisy_result = ShuffleTestResult(1000, 300, 200, p_value=0.01, standard_error=0.06)
    precise_result = ShuffleTestResult(1000, 300, 200, p_value=0.01, standard_error=0.005)
    assert 0.1 < noisy_result.shrinkage_factor < 0.5
    assert 0.99 < precise_result.shrinkage_factor < 1


def test_command_prints_a_summary_or_json_and_requires_a_horizon(cli, files):
    command = ("shuffle-test", *files.flags)
    result = json.loads(cli(*command, "--horizon", "1d", "--json").out)
    assert result["interval"][0] < result["effect"] < result["interval"][1]
    assert result["p_value"] == 0.001
    assert "no log can prove" in result["sentence"]
    assert cli(*command, "--horizon", "1d", "--threads", 1).out == result["sentence"] + "\n"
    assert "--horizon" in cli(*command).err


def test_significant_result_on_a_log_of_single_adoptions_does_not_claim_influence():
    user_count = 400
    follows = pl.DataFrame({"follower": np.arange(1, user_count), "followee": np.arange(user_count - 1)})
    times = START + 3 * 3600 * np.arange(user_count) + np.random.default_rng(0).integers(0, 600, user_count)
    actions = pl.DataFrame({"user": np.arange(user_count), "item": "a", "time": times})
    result = influence.shuffle_test(follows, actions, horizon="4h")
    assert result["found"]
    assert "100% are their user's only adoption" in result["sentence"]
    assert "points to influence" not in result["sentence"]
