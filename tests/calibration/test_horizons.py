"""Predictions of one run for other horizons and later windows, cascade sizes, and drift correction, on simulated data.

The horizon is the length of the window after the forecast time in which an adoption counts. An item's cascade size is
its number of new adopters in that window. Drift correction shifts the logits to match recent adoption counts.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy import stats

import influence
from influence.calibration.time_to_event import TimeToEventModel
from influence.data.queries import Queries
from influence.data.simulate import DAY, START
from influence.models.inputs import GraphInputs
from influence.models.tabular.cascade_size import CascadeSizeModel, fit_dispersion
from tests.helpers.large_scenario import read_large_tables, simulate_large_log, train_large_model
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, sample_queries, train_model
from tests.helpers.stored_runs import FORMAT_1_DIRECTORY, FORMAT_1_TABLES

HOUR = 3600
# Every half day from day 22.5 to day 28. The training data end on day 22.
FORECAST_TIMES = [START + half_days * DAY // 2 for half_days in range(45, 57)]


def get_actions_until(time):
    return simulate_large_log().actions.filter(pl.col("time") <= time)


@cache
def sample_test_queries():
    """Return unadopted pairs at every other forecast time, weighted toward high-activity users and recent items."""
    rng = np.random.default_rng(0)
    frames = []
    for time in FORECAST_TIMES[::2]:
        past_actions = get_actions_until(time)
        users = rng.choice(past_actions["user"], 1500)
        items = rng.choice(past_actions["item"][-400:], 1500)
        pairs = pl.DataFrame({"user": users, "item": items, "time": time})
        frames.append(pairs.join(past_actions, ["user", "item"], "anti"))
    return pl.concat(frames)


def predict_probabilities(tables=None, **options):
    """Return the probabilities of the test queries, by default given the whole log."""
    if tables is None:
        tables = read_large_tables()
    return train_large_model().predict(tables, queries=sample_test_queries(), **options)["probability"].to_numpy()


def compute_true_probabilities(hours):
    """Return the simulator's probability that each test query is adopted within `hours`."""
    return simulate_large_log().probability(*sample_test_queries(), hours * HOUR, continuations=8)


def forecast_cascade_sizes(actions, **options):
    return train_large_model().adopters(simulate_large_log().follows, actions, **options)


def count_new_adopters(forecast, time, hours=24):
    """Return the number of adoptions within `hours` after `time`, for each item in `forecast`."""
    window_actions = simulate_large_log().actions.filter(pl.col("time").is_between(time + 1, time + hours * HOUR))
    counts = window_actions.group_by("item").len()
    return forecast.join(counts, "item", "left", maintain_order="left")["len"].fill_null(0).to_numpy()


def create_featureless_inputs(query_count):
    return GraphInputs(None, Queries.from_arrays(np.zeros(query_count), 0, 0))


def test_probabilities_are_monotonic_in_the_horizon_which_defaults_to_the_training_horizon():
    probabilities = [predict_probabilities(horizon=horizon) for horizon in ("1m", "1h", "3h", "7h", "86399s", "1d")]
    assert (probabilities[0] > 0).all()
    assert (np.diff(probabilities, axis=0) >= 0).all()
    np.testing.assert_array_equal(probabilities[-1], predict_probabilities())
    np.testing.assert_allclose(probabilities[-2], probabilities[-1], rtol=1e-3)


@pytest.mark.parametrize("hours", [3, 24])
def test_each_horizon_is_close_to_the_true_probabilities(hours):
    expected = compute_true_probabilities(hours)
    actual = predict_probabilities(horizon=f"{hours}h")
    assert 0.75 < actual.sum() / expected.sum() < 1.33
    assert np.corrcoef(np.log(actual), np.log(expected))[0, 1] > 0.7


def test_the_time_to_event_model_predicts_which_adoptions_are_early():
    true_early_fraction = compute_true_probabilities(3) / compute_true_probabilities(24)
    predicted_early_fraction = predict_probabilities(horizon="3h") / predict_probabilities()
    assert np.corrcoef(predicted_early_fraction, true_early_fraction)[0, 1] > 0.25


def test_totals_stay_calibrated_if_the_log_ends_half_a_horizon_before_the_forecast_time():
    predicted_total = 0
    observed_total = 0
    for time in FORECAST_TIMES[::3]:
        forecast = forecast_cascade_sizes(get_actions_until(time - DAY // 2), at=time)
        predicted_total += forecast["expected"].sum()
        observed_total += count_new_adopters(forecast, time).sum()
    assert 0.8 < predicted_total / observed_total < 1.25


@pytest.mark.parametrize("hours", [3, 24])
def test_cascade_sizes_are_calibrated_and_their_intervals_have_80_percent_coverage(hours):
    forecasts = []
    for time in FORECAST_TIMES[::3]:
        forecast = train_large_model().adopters(read_large_tables(), at=time, horizon=f"{hours}h")
        forecasts.append(forecast.with_columns(observed=count_new_adopters(forecast, time, hours)))
    sizes = pl.concat(forecasts)
    assert 0.8 < sizes["expected"].sum() / sizes["observed"].sum() < 1.25
    component_sums = sizes.select(pl.sum_horizontal("^from_.*$")).to_series()
    np.testing.assert_allclose(component_sums, sizes["expected"])
    active_items = sizes.filter(pl.col("expected") > 0.5)
    coverage = active_items.select(pl.col("observed").is_between("low", "high").mean()).item()
    assert 0.7 < coverage < 0.9


def test_a_cascade_size_does_not_depend_on_the_other_requested_items():
    all_items = train_large_model().adopters(read_large_tables(), at=FORECAST_TIMES[0])
    single_item = train_large_model().adopters(read_large_tables(), at=FORECAST_TIMES[0], item=all_items["item"][3])
    assert single_item.row(0) == pytest.approx(all_items.row(3), rel=1e-5)


def test_a_cascade_size_before_the_items_first_adoption_does_not_depend_on_future_rows():
    actions = simulate_large_log().actions
    item, launch_time = actions.group_by("item").agg(pl.col("time").min()).sort("time").row(-1)
    truncated_actions = actions.filter(pl.col("time") < launch_time)
    full_size = forecast_cascade_sizes(actions, item=item, at=launch_time - 60)["expected"].item()
    truncated_size = forecast_cascade_sizes(truncated_actions, item=item, at=launch_time - 60)["expected"].item()
    assert full_size > 0
    assert full_size == pytest.approx(truncated_size, rel=1e-4)


def test_cascade_sizes_do_not_depend_on_future_rows():
    time = FORECAST_TIMES[0]
    full_forecast = forecast_cascade_sizes(simulate_large_log().actions, at=time)
    truncated_forecast = forecast_cascade_sizes(get_actions_until(time), at=time)
    assert full_forecast["item"].equals(truncated_forecast["item"])
    np.testing.assert_allclose(full_forecast["expected"], truncated_forecast["expected"], rtol=1e-4)


def test_the_sampled_sum_of_pair_probabilities_is_close_to_the_exhaustive_sum(monkeypatch):
    monkeypatch.setattr("influence.inference.adopters.PAIR_SUM_WEIGHT", 1)
    time = FORECAST_TIMES[0]
    sizes = train_large_model().adopters(read_large_tables(), at=time).head(30)
    pairs = train_large_model().predict(
        read_large_tables(), at=time, item=sizes["item"], top=10**6, exhaustive=True, reasons=False
    )
    exhaustive_sums = pairs.pivot("status", index="item", values="probability", aggregate_function="sum")
    joined = sizes.join(exhaustive_sums, "item")
    for status in ("exposed", "unexposed"):
        np.testing.assert_allclose(joined[f"from_{status}"], joined[status], rtol=0.1)


def test_intervals_have_80_percent_coverage_for_small_and_large_counts():
    rng = np.random.default_rng(0)
    means = np.exp(rng.uniform(-1, 6, 20_000))
    counts = stats.nbinom(5, 1 / (1 + 0.2 * means)).rvs(random_state=rng)  # the dispersion is 1 / 5
    dispersion = fit_dispersion(means, counts)
    assert dispersion == pytest.approx(0.2, rel=0.1)
    low, high = CascadeSizeModel(dispersion=np.array([dispersion])).predict_interval(means)
    is_covered = (low <= counts) & (counts <= high)
    for rows in np.array_split(np.argsort(means), 4):
        assert is_covered[rows].mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("grid_step", [1, 100])
def test_a_constant_hazard_is_recovered_in_windows_within_and_beyond_the_horizon(grid_step):
    """With `grid_step=100` the log has only seven distinct delays, like whole days in a week."""
    mean_delay = 2000
    horizon = 700
    delays = np.random.default_rng(0).exponential(mean_delay, 400_000)
    delays = np.ceil(delays / grid_step).astype(np.int64) * grid_step
    delays = delays[delays <= horizon]
    model = TimeToEventModel.fit(create_featureless_inputs(len(delays)), delays, horizon)

    starts = np.array([0, 0, 200, 400, 900])
    ends = np.array([100, 300, 500, 1100, 1600])
    inputs = create_featureless_inputs(len(starts))
    horizon_probability = np.full(len(starts), -np.expm1(-horizon / mean_delay))
    actual = model.compute_window_probability(horizon_probability, inputs, starts, ends)
    np.testing.assert_allclose(actual, np.exp(-starts / mean_delay) - np.exp(-ends / mean_delay), rtol=0.05)

    # Windows that are shifted by half a step contain the same grid times.
    shift = grid_step // 2
    shifted = model.compute_window_probability(horizon_probability, inputs, starts + shift, ends + shift)
    np.testing.assert_allclose(shifted, actual)


def test_a_horizon_longer_than_the_training_horizon_is_rejected():
    with pytest.raises(influence.InputError, match="answers up to 2d"):
        train_model().predict(*build_scenario().tables, top=1, horizon="3d")


def test_a_horizon_shorter_than_the_time_grid_step_is_rejected():
    follows = build_scenario().follows.drop("time")
    daily_actions = build_scenario().actions.with_columns(pl.col("time") // DAY * DAY)
    forecaster = influence.fit(follows, daily_actions, model="count", **FAST_OPTIONS)
    with pytest.raises(influence.InputError, match="1d apart"):
        forecaster.predict(follows, daily_actions, top=1, horizon="1h")


def test_a_format_1_run_rejects_other_horizons():
    forecaster = influence.load(FORMAT_1_DIRECTORY / "temporal")
    with pytest.raises(influence.InputError, match=r"no `horizon` but its own \(3d\)"):
        forecaster.predict(*FORMAT_1_TABLES, top=1, horizon="1d")


@pytest.mark.parametrize("name", ["gat", "count"])
def test_models_without_history_features_support_shorter_horizons(name):
    def sum_probabilities(horizon):
        predictions = train_model(name).predict(*build_scenario().tables, queries=sample_queries(), horizon=horizon)
        return predictions["probability"].sum()

    assert 0.4 < sum_probabilities("1d") / sum_probabilities("2d") < 0.8


@pytest.mark.parametrize("odds_factor", [0.4, 2.5])
def test_drift_correction_removes_a_calibration_bias(odds_factor):
    """Shifted intercepts stand in for drift. The bias is observable only once a whole horizon has passed."""
    run = train_large_model().run
    calibration = run.main_model.calibration
    shift = np.log(odds_factor)
    biased = replace(
        calibration,
        intercepts={stratum: value + shift for stratum, value in calibration.intercepts.items()},
        head_start=calibration.head_start + shift,
    )
    forecaster = influence.Forecaster(replace(run, main_model=replace(run.main_model, calibration=biased)))
    queries = sample_test_queries()
    biased_probabilities = forecaster.predict(read_large_tables(), queries=queries)["probability"].to_numpy()
    ratios = biased_probabilities / predict_probabilities()
    assert np.median(ratios[queries["time"] == FORECAST_TIMES[0]]) == pytest.approx(odds_factor, rel=0.05)
    assert np.median(ratios[queries["time"] == FORECAST_TIMES[-2]]) == pytest.approx(1, abs=0.12)


def test_drift_correction_does_not_depend_on_future_rows():
    time = FORECAST_TIMES[6]
    forecaster = train_large_model()
    correction = forecaster.predictors.get_predictor(read_large_tables())._create_drift_correction()
    ticks = np.array([time * 10**6])
    assert correction.compute_logit_shifts(ticks, np.array([0]), np.array([-5.0]), np.array([False])) != 0

    truncated_tables = forecaster.read(simulate_large_log().follows, get_actions_until(time))
    is_at_time = (sample_test_queries()["time"] == time).to_numpy()
    actual = predict_probabilities(truncated_tables)[is_at_time]
    np.testing.assert_allclose(actual, predict_probabilities()[is_at_time], rtol=1e-5)
