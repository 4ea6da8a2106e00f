"""Tests of weighted metrics, confidence intervals, decision thresholds and calibration, on simulated scores."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, ndtr
from sklearn.metrics import f1_score, precision_recall_curve, roc_auc_score

import influence
from influence.calibration.scaling import Calibration
from influence.data.queries import Queries
from influence.evaluation.holdout import evaluate_run
from influence.evaluation.metrics import (
    Ranking,
    combine_intervals,
    compute_count_interval,
    compute_curves,
    compute_difference_interval,
    compute_reliability_curve,
    compute_summary_metrics,
    compute_threshold_metrics,
    compute_within_group_auc,
    find_best_threshold,
)
from influence.inference.predictor import Predictor
from influence.tasks.instances import Instances, Split, Stratum
from influence.tasks.paper import PaperTask


def generate_sample(seed, instance_count=2000):
    """Return random scores, labels that correlate with them, and weights."""
    rng = np.random.default_rng(seed)
    score = rng.normal(size=instance_count).round(1)  # rounding makes many scores equal
    label = rng.random(instance_count) < expit(2 * score - 1)
    weight = rng.random(instance_count) * 5
    return score, label, weight


def build_instances(label, weight, split=Split.TEST):
    """Return instances that each have a different user."""
    queries = Queries.from_arrays(np.arange(len(label)), 0, 0)
    return Instances.from_queries(queries, label, split)._replace(weight=weight)


def build_event_users(event_counts):
    """Return the user of each event, given each user's event count."""
    return np.repeat(np.arange(len(event_counts)), event_counts)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    score, label, weight = generate_sample(seed)
    instances = build_instances(label, weight)
    assert Ranking(score, instances).compute_auc() == pytest.approx(roc_auc_score(label, score, sample_weight=weight))

    unweighted = build_instances(label, np.ones(len(label)))
    best_f1 = max(f1_score(label, score >= threshold) for threshold in set(score))
    best_threshold = find_best_threshold(score, unweighted)
    assert compute_threshold_metrics(score, unweighted, best_threshold)["f1"] == pytest.approx(best_f1)

    precision, recall, _ = precision_recall_curve(label, score, sample_weight=weight)
    expected_points = np.column_stack([precision, recall])
    curve = compute_curves(score, instances)["curves"]["ranking"]
    for point in zip(curve["precision"], curve["recall"], strict=True):
        assert np.isclose(expected_points, point).all(1).any()


def test_top_fraction_uses_weights_and_interpolates_equal_scores():
    instances = build_instances(np.array([True, True, False, False]), np.array([1.0, 1, 3, 5]))
    recall, precision = Ranking(np.array([3.0, 2, 2, 1]), instances).compute_top_recall_precision([0.1, 0.3])
    np.testing.assert_allclose(recall, [0.5, 0.75])
    np.testing.assert_allclose(precision, [1, 0.5])


def test_within_group_auc_ignores_differences_between_groups():
    score, label, _ = generate_sample(0, 300)
    group = np.arange(300) % 60
    expected_aucs = []
    for row in np.flatnonzero(label):
        negative_scores = score[~label & (group == group[row])]
        if len(negative_scores):
            expected_aucs.append(np.mean(np.sign(score[row] - negative_scores) / 2 + 0.5))
    actual_aucs = compute_within_group_auc(score + 100 * group, label, group)
    assert np.nanmean(actual_aucs) == pytest.approx(np.mean(expected_aucs))


def test_bootstrap_resamples_users_instead_of_instances():
    score, label, weight = generate_sample(0, 500)

    def compute_auc_interval(copy_count, user):
        instances = build_instances(np.tile(label, copy_count), np.tile(weight, copy_count))._replace(user=user)
        return compute_summary_metrics(np.tile(score, copy_count), instances, seed=0)["intervals"]["auc"]

    interval = compute_auc_interval(1, np.arange(500))
    assert interval[0] < roc_auc_score(label, score, sample_weight=weight) < interval[1]
    # Copies narrow the interval only if they belong to different users.
    assert compute_auc_interval(9, np.tile(np.arange(500), 9)) == pytest.approx(interval)
    assert np.ptp(compute_auc_interval(9, np.arange(4500))) < np.ptp(interval) / 2


def test_count_and_difference_intervals_have_95_percent_coverage():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        # Events come in bursts of three, and the expected counts are 90 and 60.
        model_users = build_event_users(3 * rng.poisson(0.06, 500))
        baseline_users = build_event_users(3 * rng.poisson(0.04, 500))
        count_low, count_high = compute_count_interval(model_users)
        difference_low, difference_high = compute_difference_interval([model_users], [baseline_users])
        is_covered.append([count_low <= 90 <= count_high, difference_low <= 30 <= difference_high])
    np.testing.assert_allclose(np.mean(is_covered, 0), 0.95, atol=0.03)
    assert compute_count_interval(np.empty(0, int)) == pytest.approx([0, 3.69], abs=0.01)


@pytest.mark.parametrize("period_count", [1, 2, 4])
def test_difference_interval_covers_the_expected_difference_when_periods_differ(period_count):
    rng = np.random.default_rng(0)
    user_count = 700
    model_rates = np.array([0.02, 0.12, 0.05, 0.01])[:period_count]
    baseline_rates = np.array([0.004, 0.005, 0.02, 0.01])[:period_count]
    expected_difference = user_count * (model_rates - baseline_rates).sum()
    is_covered = []
    for _ in range(500):
        activity = rng.gamma(0.5, 2, user_count)  # the same users are active in every period
        model_users = [build_event_users(rng.poisson(rate * activity)) for rate in model_rates]
        baseline_users = [build_event_users(rng.poisson(rate * activity)) for rate in baseline_rates]
        low, high = compute_difference_interval(model_users, baseline_users)
        is_covered.append(low <= expected_difference <= high)
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_difference_interval_excludes_zero_for_a_large_difference_in_two_unequal_periods():
    model_users = [np.arange(35), np.arange(35, 100)]
    baseline_users = [np.arange(100, 104), np.arange(104, 109)]
    low, high = compute_difference_interval(model_users, baseline_users)
    assert 65 < low < 91 < high < 117
    no_events = [np.empty(0, int)]
    assert compute_difference_interval(no_events, no_events) == [-1.96, 1.96]


@pytest.mark.parametrize("period_count", [1, 2, 4])
def test_combined_auc_interval_covers_the_mean_of_the_periods(period_count):
    rng = np.random.default_rng(0)
    separations = np.array([1.5, 0.7, 1.0, 2.0])[:period_count]  # between the classes' mean scores
    expected_auc = ndtr(separations / np.sqrt(2)).mean()
    label = np.arange(300) < 60
    instances = build_instances(label, np.ones(300))
    is_covered = []
    for _ in range(150):
        periods = [
            compute_summary_metrics(rng.normal(separation * label), instances, seed=0) for separation in separations
        ]
        estimates = np.array([period["auc"] for period in periods])
        low, high = combine_intervals(estimates, np.array([period["intervals"]["auc"] for period in periods]))
        is_covered.append(low <= expected_auc <= high)
        assert 0 < high - low < 0.2 / np.sqrt(period_count)
    assert np.mean(is_covered) >= 0.88


def test_score_equal_to_the_threshold_predicts_adoption_after_rounding():
    instances = build_instances(np.array([True, True, False]), np.ones(3))
    for threshold in np.linspace(-8, 8, 41):
        score = logit(expit(threshold + np.array([0, 1, -1e-6])))
        assert compute_threshold_metrics(score, instances, threshold)["f1"] == 1


def test_threshold_is_below_every_score_when_all_positive_is_best():
    instances = build_instances(np.array([True, True, False]), np.ones(3))
    assert find_best_threshold(np.array([0.3, 0.3, 0.5]), instances) < 0.3 - 1e-3


@pytest.mark.parametrize("intercept", [-0.7, 0.1, 25.0, 40.0])
def test_stored_threshold_equal_to_the_lowest_score_gives_full_recall(intercept):
    simulation = influence.simulate(500, 5000, 30, influence=0)
    model = influence.fit(simulation.follows, simulation.actions, protocol="paper", model="count")
    assert model.evaluate()["recall"] == 1
    calibration = Calibration(1e-3, dict.fromkeys(Stratum, intercept))
    lowest_logit = float(calibration.compute_logits(np.log1p(np.float32([3])), np.array([1]))[0])
    run = replace(model.run, main_model=replace(model.run.main_model, calibration=calibration), threshold=lowest_logit)
    task = PaperTask.from_tables(model.read(simulation.follows, simulation.actions), run.options, after=0)
    assert evaluate_run(Predictor(run, task.tables), task, 0)["recall"] == 1


def test_calibration_recovers_true_probabilities_from_sampled_negatives():
    rng = np.random.default_rng(0)
    population_size = 400_000
    score = rng.normal(size=population_size)
    is_exposed = rng.random(population_size) < 0.5
    true_probability = expit(1.5 * score + np.where(is_exposed, -5, -6))
    label = rng.random(population_size) < true_probability
    is_sampled = label | (rng.random(population_size) < 0.02)  # all positives and 1 in 50 negatives
    ones = np.ones(is_sampled.sum())
    sample = Instances(
        user=ones,
        item=ones,
        time=ones,
        label=label[is_sampled],
        stratum=is_exposed[is_sampled].astype(np.int8),
        weight=np.where(label[is_sampled], 1, 50),
        offset=ones * np.log(50),
        split=ones,
    )
    calibration = Calibration.fit(score[is_sampled], sample)
    intercepts = [calibration.intercepts[stratum] for stratum in (Stratum.EXPOSED, Stratum.UNEXPOSED)]
    assert (calibration.slope, *intercepts) == pytest.approx((1.5, -5, -6), abs=0.08)
    assert Calibration.fit(-score[is_sampled], sample).slope > 0
    curve = compute_reliability_curve(true_probability[is_sampled], sample.label, sample.weight)
    np.testing.assert_allclose(curve["forecast"], curve["observed"], rtol=0.35)


def test_calibration_preserves_the_slope_when_high_scoring_negatives_are_oversampled():
    rng = np.random.default_rng(0)
    score = rng.normal(-4, 1.5, 300_000)
    label = rng.random(len(score)) < expit(score)
    sampling_rate = expit(score + 1)
    is_sampled = label | (rng.random(len(score)) < sampling_rate)
    weight = np.where(label, 1, 1 / sampling_rate)
    offset = -np.log(sampling_rate).astype(np.float32)
    instances = build_instances(label[is_sampled], weight[is_sampled], Split.VALID)._replace(offset=offset[is_sampled])
    assert Calibration.fit(score[is_sampled], instances).slope == pytest.approx(1, abs=0.05)
