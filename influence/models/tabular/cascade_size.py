"""The cascade size model: how many users will adopt an item within the horizon (the forecast period).

It predicts the count directly from the item's features, which is cheaper than summing every user's probability.
`influence.training.cascade_size` fits it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

from influence.data.queries import Queries
from influence.data.row_counts import count_rows_between
from influence.data.tables import Tables
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from influence.models.base import extract_state
from influence.models.kernels.gated import compute_gated_logits
from influence.models.tabular.trees import compute_tree_logits

# The feature groups that describe an item. Their columns about the user are constant here.
FEATURE_GROUP_NAMES = ("item", "item-attributes", "activity", "values")
ACTIVITY_WINDOWS = (1 / 16, 1 / 4, 1, 2, 4, 16)  # trailing windows over all adoptions, in horizons
REFERENCE_WINDOW_INDEX = ACTIVITY_WINDOWS.index(4)
# The baseline forecast is a weighted sum of the item's adoptions in the last 1/4, 1 and 4 horizons.
BASELINE_WEIGHTS = {"item.within_quarter": 0.8, "item.within_1": 0.3, "item.within_4": 0.1}
BASELINE_INTERCEPT = 0.05
INTERVAL_COVERAGE = 0.8


def build_cascade_size_inputs(
    tables: Tables, items: np.ndarray, time: np.ndarray | int, plan: FeaturePlan
) -> np.ndarray:
    """Return float32 [items, columns] at `time`: item features, recent overall activity, and log(baseline forecast)."""
    queries = Queries.from_arrays(np.full(len(items), -1), items, time)
    item_plan = replace(plan, groups=[group for group in plan.groups if group.name in FEATURE_GROUP_NAMES])
    inputs = build_history_inputs(tables, queries, item_plan, use_graph=False)

    window_starts = [queries.time - int(window * plan.settings.horizon) for window in ACTIVITY_WINDOWS]
    log_counts = np.log([count_rows_between(tables.log.time, start, queries.time) + 1 for start in window_starts])
    relative_activity = log_counts - log_counts[REFERENCE_WINDOW_INDEX]

    names = [feature.name for feature in inputs.features]
    weighted_counts = [weight * np.expm1(inputs.x[:, names.index(name)]) for name, weight in BASELINE_WEIGHTS.items()]
    baseline = BASELINE_INTERCEPT + sum(weighted_counts)
    return np.column_stack([inputs.x, *relative_activity, np.log(baseline)]).astype(np.float32, order="C")


class CascadeSizeModel:
    """A negative binomial forecast whose mean is the geometric mean of Poisson trees and a Poisson network.

    Its state holds `trees`, `network` and `dispersion`: a count with mean m has the variance m + dispersion * m ** 2.
    """

    def __init__(self, **state: np.ndarray) -> None:
        self.state = state

    def predict_mean(self, x: np.ndarray) -> np.ndarray:
        """Return the expected adopters for rows of `build_cascade_size_inputs`. Both parts correct its baseline."""
        network_correction = compute_gated_logits(extract_state(self.state, "network"), x)
        tree_correction = compute_tree_logits(extract_state(self.state, "trees"), x)
        log_baseline = x[:, -1]
        return np.exp(log_baseline + (tree_correction + network_correction) / 2, dtype=np.float64)

    def predict_interval(self, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inclusive integer bounds of an interval whose coverage is closest to `INTERVAL_COVERAGE`.

        The quantiles of a discrete distribution cover too much, so raising the lower bound by 1 and lowering the upper
        bound by 1 are also tried.
        """
        distribution = _create_negative_binomial(np.maximum(mean, 1e-9), self.state["dispersion"][0])
        lower = distribution.ppf((1 - INTERVAL_COVERAGE) / 2)
        upper = distribution.ppf((1 + INTERVAL_COVERAGE) / 2)
        lower_candidates = np.array([lower, lower + 1, lower])  # [3, items]
        upper_candidates = np.array([upper, upper, upper - 1])
        coverage = distribution.cdf(upper_candidates) - distribution.cdf(lower_candidates - 1)
        coverage_error = np.where(lower_candidates <= upper_candidates, np.abs(coverage - INTERVAL_COVERAGE), 1)
        best = (coverage_error.argmin(0), np.arange(len(mean)))
        return lower_candidates[best].astype(np.int64), upper_candidates[best].astype(np.int64)


def fit_dispersion(mean: np.ndarray, observed_counts: np.ndarray) -> float:
    """Return the maximum-likelihood dispersion of `observed_counts` around their forecast `mean`."""

    def compute_negative_log_likelihood(log_dispersion: float) -> float:
        return -_create_negative_binomial(mean, np.exp(log_dispersion)).logpmf(observed_counts).sum()

    return float(np.exp(minimize_scalar(compute_negative_log_likelihood, bounds=(-6, 2)).x))


def _create_negative_binomial(mean: np.ndarray, dispersion: float) -> Any:
    from scipy import stats  # slow to import

    return stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
