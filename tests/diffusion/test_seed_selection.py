"""Tests of cascade simulation, `if_adopted` scenarios and influencer ranking, on simulated data.

The simulator's own dynamics give the true number of extra adopters: those who adopt only because the seed users do.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np
import polars as pl
import pytest

import influence
from influence.data.graph import build_graph
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.diffusion.cascade_simulation import (
    DELAY_QUANTILE_COUNT,
    HORIZON_STEPS,
    DiffusionParameters,
    compute_cumulative_susceptibility,
    estimate_individual_spread,
    estimate_uncovered_fraction,
    simulate_seed_set,
)
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.diffusion.persuasion import fit_persuasion
from influence.diffusion.shuffle_test import run_shuffle_test

FORECAST_TIME = START + 26 * DAY
TICKS_PER_SECOND = 10**6
USER_COUNT = 1500
UNFOLLOWED_USER = 9000  # has one followee and no followers
TRUTH_SIMULATION_COUNT = 200


class Scenario(NamedTuple):
    simulation: object
    model: influence.Forecaster  # trained on the actions up to FORECAST_TIME
    tables: object  # includes the later actions
    item: int  # the last item launched by FORECAST_TIME


def add_unfollowed_user(follows):
    return follows.vstack(pl.DataFrame({"follower": [UNFOLLOWED_USER], "followee": [0]}, follows.schema))


def select_past_actions(simulation, **column_values):
    return simulation.actions.filter(pl.col("time") <= FORECAST_TIME, **column_values)


@cache
def build_scenario(influence_strength):
    simulation = influence.simulate(USER_COUNT, 15_000, 80, seed=2, influence=influence_strength, persuasion=1.5)
    follows = add_unfollowed_user(simulation.follows)
    past_actions = select_past_actions(simulation)
    model = influence.fit(follows, past_actions, horizon="1d", model="gbdt", max_instances=8000, epochs=1)
    latest_item = past_actions["item"].unique(maintain_order=True)[-1]
    return Scenario(simulation, model, model.read(follows, simulation.actions), latest_item)


def forecast_adopters(scenario, seed_users=None, **options):
    """Return the `adopters` row of the scenario's item, assuming that any `seed_users` adopt it."""
    seeds = None if seed_users is None else pl.DataFrame({"user": seed_users})
    frame = scenario.model.adopters(scenario.tables, item=scenario.item, if_adopted=seeds, at=FORECAST_TIME, **options)
    return frame.row(0, named=True)


def compute_true_extra_adopters(scenario, seed_users, horizon_seconds=DAY):
    return scenario.simulation.extra_adopters(
        seed_users, scenario.item, FORECAST_TIME, horizon_seconds, TRUTH_SIMULATION_COUNT
    )


def find_most_followed_users(simulation, user_count=30):
    return np.argsort(-np.diff(simulation.network.follower_offsets))[:user_count]


def test_coadoption_pairs_match_a_join_of_edges_and_past_adoptions():
    simulation = influence.simulate(200, 2000, 8)
    tables = read_tables(simulation.follows, simulation.actions)
    pairs = CoadoptionPairs.from_tables(tables, FORECAST_TIME * TICKS_PER_SECOND)
    adopter_ids = tables.users.ids.cast(pl.Int32).to_numpy()[pairs.user]
    actual = zip(adopter_ids[pairs.follower_row], adopter_ids[pairs.followee_row], strict=True)

    past_actions = select_past_actions(simulation)
    expected = simulation.follows.join(past_actions, left_on="follower", right_on="user")
    expected = expected.join(past_actions, left_on=["followee", "item"], right_on=["user", "item"])
    assert len(expected) > 100
    assert sorted(actual) == sorted(expected.select("follower", "followee").rows())


def test_cascades_match_shortest_paths_over_activations_sampled_per_edge():
    rng = np.random.default_rng(0)
    user_count = 30
    existing_adopter = 5
    followers = build_graph(user_count, *rng.integers(user_count, size=(2, 150))).followers
    susceptibility = rng.random(user_count)
    rate = rng.random(user_count)
    adoption_value = rng.random(user_count)
    adoption_value[existing_adopter] = -1
    parameters = DiffusionParameters(
        followers=followers,
        cumulative_susceptibility=compute_cumulative_susceptibility(followers, susceptibility),
        rate=rate,
        log_rate_std=np.zeros(user_count),
        delay_quantiles=np.arange(1, DELAY_QUANTILE_COUNT + 1) * (HORIZON_STEPS // DELAY_QUANTILE_COUNT),  # uniform
        user_keys=rng.integers(2**63, size=user_count, dtype=np.uint64),
        adoption_value=adoption_value,
    )

    def simulate_reference_spread(seeds):
        """Return the value of the users within distance 1, in a graph with one weighted edge per activation."""
        activation_counts = rng.poisson(rate[followers.rows()] * susceptibility[followers.user])
        activation_counts[followers.user == existing_adopter] = 0
        senders = followers.rows().repeat(activation_counts)
        receivers = followers.user.repeat(activation_counts)
        delays = rng.random(activation_counts.sum())
        graph = nx.MultiDiGraph()
        graph.add_nodes_from(seeds)
        graph.add_weighted_edges_from(zip(senders, receivers, delays, strict=True))
        reached_users = nx.multi_source_dijkstra_path_length(graph, seeds, cutoff=1).keys() - seeds
        return adoption_value[list(reached_users)].sum()

    first_seed, second_seed = np.argsort(-rate * np.diff(followers.start) * (adoption_value > 0))[:2]
    joint_spread = simulate_seed_set(parameters, [first_seed, second_seed], 20_000).mean()
    reference_spread = np.mean([simulate_reference_spread({first_seed, second_seed}) for _ in range(1500)])
    assert joint_spread == pytest.approx(reference_spread, rel=0.04)

    individual_spreads = estimate_individual_spread(parameters, [first_seed, second_seed, existing_adopter], 20_000)
    assert individual_spreads[0] == pytest.approx(simulate_seed_set(parameters, [first_seed], 20_000).mean(), rel=0.02)
    assert individual_spreads[2] == 0

    covered = np.zeros((2000, user_count), bool)
    assert estimate_uncovered_fraction(parameters, second_seed, covered) == 1
    simulate_seed_set(parameters, [second_seed], 2000, covered)
    assert estimate_uncovered_fraction(parameters, second_seed, covered) == 0
    assert 0 < estimate_uncovered_fraction(parameters, first_seed, covered) < 1


def test_extra_adopters_are_close_to_the_simulated_truth():
    scenario = build_scenario(1)
    most_followed = find_most_followed_users(scenario.simulation)
    for seed_users, horizon_hours in ((most_followed, 24), (np.arange(100), 24), (most_followed, 6)):
        result = forecast_adopters(scenario, seed_users, horizon=f"{horizon_hours}h")
        true_count = compute_true_extra_adopters(scenario, seed_users, horizon_hours * 3600)
        assert 1 / 1.5 < result["extra_adopters"] / true_count < 1.5
        assert result["extra_low"] < result["extra_adopters"] < result["extra_high"]

    unseeded = forecast_adopters(scenario)
    result = forecast_adopters(scenario, most_followed)
    assert unseeded["expected"] / 2 < result["expected"] - result["extra_adopters"] < unseeded["expected"]
    assert result["low"] < result["expected"] < result["high"]


def test_unfollowed_users_and_existing_adopters_cause_no_extra_adopters():
    scenario = build_scenario(1)
    unseeded = forecast_adopters(scenario)
    no_effect = {"extra_adopters": 0, "extra_low": 0, "extra_high": 0}

    result = forecast_adopters(scenario, [str(UNFOLLOWED_USER), "a newcomer"])
    assert result.items() >= no_effect.items()
    assert result["adopters"] == unseeded["adopters"] + 2
    assert 0 < unseeded["expected"] - result["expected"] < 0.5

    existing_adopters = select_past_actions(scenario.simulation, item=scenario.item)["user"]
    assert forecast_adopters(scenario, existing_adopters) == unseeded | no_effect


def test_seeds_are_removed_from_the_expected_adopters():
    scenario = build_scenario(1)
    all_users = [*range(USER_COUNT), UNFOLLOWED_USER]
    unseeded = forecast_adopters(scenario)
    all_seeded = forecast_adopters(scenario, all_users)
    assert all_seeded["candidates"] == all_seeded["from_exposed"] == all_seeded["from_unexposed"] == 0
    assert all_seeded["expected"] == pytest.approx(unseeded["from_newcomers"], abs=1e-9)
    assert all_seeded["high"] <= 1

    queries = pl.DataFrame({"user": all_users, "item": scenario.item, "time": FORECAST_TIME})
    scores = scenario.model.predict(scenario.tables, queries=queries)
    seeds = scores.sort("probability", descending=True)[:200]
    result = forecast_adopters(scenario, seeds["user"])
    result["from_exposed"] -= result["extra_adopters"]
    for status in ("exposed", "unexposed"):
        seed_probability = seeds.filter(status=status)["probability"].sum()
        seed_fraction = seed_probability / scores.filter(status=status)["probability"].sum()
        assert result[f"from_{status}"] == pytest.approx(unseeded[f"from_{status}"] * (1 - seed_fraction))
    organic_count = result["from_exposed"] + result["from_unexposed"] + result["from_newcomers"]
    assert result["expected"] == pytest.approx(organic_count + result["extra_adopters"])
    assert result["candidates"] == unseeded["candidates"] - len(seeds.filter(status="exposed"))


def test_greedy_seeds_outperform_the_most_followed_and_gains_sum_to_the_joint_effect():
    scenario = build_scenario(1)
    simulation, model, tables, item = scenario
    seeds = model.influencers(tables, item=item, top=30, together=True, at=FORECAST_TIME)
    oracle_users = np.argsort(-np.diff(simulation.network.follower_offsets) * simulation.planted.persuasion)[:30]
    true_count = compute_true_extra_adopters(scenario, seeds["user"])
    assert true_count > 1.15 * compute_true_extra_adopters(scenario, find_most_followed_users(simulation))
    assert true_count > 0.88 * compute_true_extra_adopters(scenario, oracle_users)

    gains = seeds["extra_adopters"]
    assert gains.is_sorted(descending=True)
    assert gains.sum() == pytest.approx(forecast_adopters(scenario, seeds["user"])["extra_adopters"], rel=0.07)

    individual = model.influencers(tables, item=item, at=FORECAST_TIME)
    assert individual["extra_adopters"][:30].sum() > gains.sum()
    assert not individual["user"].is_in(select_past_actions(simulation, item=item)["user"].implode()).any()
    assert individual.filter(user=UNFOLLOWED_USER)["extra_adopters"].item() == 0


def test_influencers_ignore_future_rows_and_thread_count_and_omit_excluded_users():
    simulation, model, tables, _ = build_scenario(1)
    options = {"at": FORECAST_TIME, "top": 20, "together": True}
    expected = model.influencers(tables, **options)

    single_threaded = influence.Forecaster(model.run, threads=1)
    follows = add_unfollowed_user(simulation.follows)
    actual = single_threaded.influencers(follows, select_past_actions(simulation), item="new", **options)
    assert actual["user"].equals(expected["user"])
    np.testing.assert_allclose(actual["extra_adopters"], expected["extra_adopters"], rtol=1e-4)

    excluded = expected.select("user").head(5)
    remaining = model.influencers(tables, exclude=excluded, **options)
    assert len(remaining) == 20
    assert not remaining["user"].is_in(excluded["user"].implode()).any()


def test_estimates_are_zero_with_a_warning_if_influence_is_not_significant(caplog):
    scenario = build_scenario(0)
    assert forecast_adopters(scenario, find_most_followed_users(scenario.simulation))["extra_adopters"] == 0
    influencers = scenario.model.influencers(scenario.tables, top=5, at=FORECAST_TIME)
    assert influencers["extra_adopters"].to_list() == [0] * 5
    assert caplog.text.count("No influence was found") == 2


def test_commands_write_tables_and_reject_invalid_seeds(cli, files, tmp_path):
    seeds_path = tmp_path / "seeds.csv"
    output_path = tmp_path / "out.csv"
    influencers_command = ("influencers", files.run, *files.flags)
    adopters_command = ("adopters", files.run, *files.flags, "--if-adopted", seeds_path)

    assert cli(*influencers_command, "--top", 7, "--together", "--out", seeds_path).code == 0
    seeds = pl.read_csv(seeds_path)
    assert seeds.columns == ["user", "extra_adopters"]
    assert len(seeds) == 7
    assert "no column 'item'" in cli(*adopters_command).err
    assert cli(*adopters_command, "--item", "sequel", "--out", output_path).code == 0
    assert pl.read_csv(output_path)["extra_adopters"].item() > 1
    assert cli(*adopters_command, "--item", "sequel", "--out", seeds_path).code == 2  # would overwrite an input

    seeds_path.write_text("user,item\nu1,sequel\nu2,i3\n")
    assert cli(*adopters_command, "--out", output_path).code == 0
    assert len(pl.read_csv(output_path)) == 25
    assert "no row of --if-adopted is for --item" in cli(*adopters_command, "--item", "i4").err

    seeds_path.write_text("user,item\ni3,u2\n")  # the columns are swapped
    assert "no user in --if-adopted is known" in cli(*adopters_command).err

    seeds_path.write_text("u1\nu2\nu3\n")  # no header
    assert cli(*adopters_command, "--item", "sequel", "--out", output_path).code == 0
    assert pl.read_csv(output_path)["adopters"].item() == 3
    assert "one --item at a time" in cli(*influencers_command, "--item", "i1", "--item", "i2").err


def test_format_1_run_supports_items_with_adopters_and_rejects_new_items():
    fixture_directory = Path(__file__).parents[1] / "fixtures/format1"
    model = influence.load(fixture_directory / "default")
    table_paths = [fixture_directory / f"{name}.parquet" for name in ("follows", "actions", "users")]
    tables = model.read(*table_paths)
    item = model.adopters(tables)["item"][0]
    seeds = model.influencers(tables, item=item, top=5, together=True)
    assert model.adopters(tables, item=item, if_adopted=seeds)["extra_high"].item() > 0
    with pytest.raises(influence.InputError, match="train a new run"):
        model.adopters(tables, item="sequel", if_adopted=seeds)


def test_edges_count_only_during_their_validity_intervals():
    simulation = build_scenario(1).simulation
    follows = simulation.follows.with_columns(time=START - DAY, end=pl.lit(None, pl.Int32))
    popular_user = int(find_most_followed_users(simulation)[5])
    horizon = DAY * TICKS_PER_SECOND

    def estimate_influence(*edge_frames):
        """Return the shuffle test's effect and the persuasion of `popular_user`."""
        tables = read_tables(pl.concat(edge_frames, how="vertical_relaxed"), simulation.actions)
        pairs = CoadoptionPairs.from_tables(tables, FORECAST_TIME * TICKS_PER_SECOND)
        persuasion = fit_persuasion(pairs, len(tables.items), horizon).persuasion
        user_index = tables.users.get_indices(pl.Series([str(popular_user)]))[0]
        return run_shuffle_test(pairs, horizon).effect, persuasion[user_index]

    expected = estimate_influence(follows)
    new_followers = follows[:600].with_columns(follower=pl.int_range(600), followee=popular_user)

    starting_later = new_followers.with_columns(time=FORECAST_TIME + 1)
    ending_later = follows[:900].with_columns(end=FORECAST_TIME + 1)
    assert estimate_influence(follows, starting_later, ending_later) == expected

    started_recently = new_followers.with_columns(time=FORECAST_TIME - 60)
    assert estimate_influence(follows, started_recently) == pytest.approx(expected, rel=0.2)

    ended = follows.with_columns(end=FORECAST_TIME - 120)
    restarted = follows.with_columns(time=FORECAST_TIME - 60)
    assert estimate_influence(ended, restarted) == pytest.approx(expected, rel=0.35)
