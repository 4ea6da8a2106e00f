"""Calibration at the head of a list, on instances whose true probabilities are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from influence.calibration import drift_correction
from influence.calibration.scaling import Calibration
from influence.data.queries import Queries
from influence.tasks.instances import Instances, Split, Stratum

INSTANCE_COUNT = 400_000
HEAD_START = -2.0


def sample_instances(head_slope, seed=0):
    """Return scores, instances and true probabilities. The scores are the true logits, except above `HEAD_START`."""
    rng = np.random.default_rng(seed)
    score = rng.normal(-6.5, 1.7, INSTANCE_COUNT)
    probability = expit(score + head_slope * np.maximum(score - HEAD_START, 0))
    queries = Queries.from_arrays(np.arange(INSTANCE_COUNT), 0, 0)
    return score, Instances.from_queries(queries, rng.random(INSTANCE_COUNT) < probability, Split.VALID), probability


@pytest.mark.parametrize("head_slope", [-0.7, 0])
def test_calibration_fits_the_head_of_the_list(head_slope):
    score, instances, probability = sample_instances(head_slope)
    calibration = Calibration.fit(score, instances)
    linear = replace(calibration, head_slope=0).refit_intercepts(score, instances)
    predicted, uncorrected = (expit(fit.compute_logits(score, instances.stratum)) for fit in (calibration, linear))
    order = np.argsort(-score)
    error, uncorrected_error = (
        abs(np.log(values[order[:200]].sum() / probability[order[:200]].sum())) for values in (predicted, uncorrected)
    )
    assert error < max(0.7 * uncorrected_error, 0.1)
    assert predicted.sum() == pytest.approx(instances.label.sum())
    assert (np.diff(predicted[order]) <= 0).all()


def test_calibration_makes_the_head_no_steeper_than_the_scores():
    score, instances, _ = sample_instances(head_slope=0.7)
    calibration = Calibration.fit(score, instances)
    assert calibration.slope * (1 + calibration.head_slope) == pytest.approx(max(calibration.slope, 1))


def test_drift_correction_follows_the_head_and_keeps_the_ranking():
    score, instances, probability = sample_instances(head_slope=-0.7)
    totals = drift_correction._sum_by_knot(instances, expit(score), positive_weight=1)
    new_pair_shifts, _ = drift_correction._estimate_shifts([totals] * 3)
    corrected = expit(score + np.interp(score, drift_correction.LOGIT_KNOTS, new_pair_shifts))
    head = np.argsort(-score)[:200]
    assert expit(score[head]).sum() / probability[head].sum() > 1.8
    assert corrected[head].sum() / probability[head].sum() < 1.6
    assert corrected.sum() / probability.sum() == pytest.approx(1, abs=0.05)
    assert (np.diff(corrected[np.argsort(score)]) >= 0).all()


def test_repeats_drift_apart_from_new_pairs():
    score, instances, _ = sample_instances(head_slope=0)
    is_repeat = np.arange(INSTANCE_COUNT) % 2 == 0
    instances = instances._replace(stratum=np.where(is_repeat, Stratum.REPEAT, Stratum.UNEXPOSED))
    totals = drift_correction._sum_by_knot(instances, expit(score - 0.7 * is_repeat), positive_weight=1)
    shifts = drift_correction._estimate_shifts([totals] * 3)
    np.testing.assert_allclose(shifts[:, np.searchsorted(drift_correction.LOGIT_KNOTS, -4)], [0, 0.7], atol=0.1)
