"""Binary classification metrics, curves and confidence intervals.

An *instance* is a (user, item, time) query whose label says whether the user adopted the item. Its weight is the number
of instances in the population that it represents, so weighted metrics undo the sampling of negatives. Scores are
calibrated logits unless a function says otherwise. Intervals treat users, not instances, as independent.

scikit-learn is imported inside the functions that use it, because the import is slow.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, gammaincinv

from influence.tasks.instances import Instances

CURVE_POINT_COUNT = 200  # the maximum number of points in a ROC or precision-recall curve
RELIABILITY_BIN_COUNT = 10
BOOTSTRAP_RESAMPLE_COUNT = 200
INTERVAL_QUANTILES = (0.025, 0.975)  # the bounds of a 95% confidence interval
INTERVAL_Z = 1.96  # the standard normal quantile of the upper bound
THRESHOLD_TOLERANCE = 1e-9  # a score this far below a threshold differs from it only by rounding


class Ranking:
    """Weighted instances grouped by distinct score, in descending order.

    It sorts once, so that a bootstrap can reweight it hundreds of times, where scikit-learn would sort each time. In
    each method, `multiplicity` multiplies the instance weights: it is how often a resample contains each instance.
    """

    def __init__(self, score: np.ndarray, instances: Instances) -> None:
        distinct_scores, score_rank = np.unique(-score, return_inverse=True)
        # Each distinct score has two bins: an even one for its negatives and an odd one for its positives.
        self.bin_index = 2 * score_rank + instances.label
        self.bin_count = 2 * len(distinct_scores)
        self.weight = instances.weight

    def _sum_weights(self, multiplicity: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the total weight of the positives and of the negatives at each distinct score."""
        bin_weights = np.bincount(self.bin_index, self.weight * multiplicity, self.bin_count)
        return bin_weights[1::2], bin_weights[::2]

    def compute_auc(self, multiplicity: np.ndarray | float = 1.0) -> float:
        """Return the weighted ROC AUC, in which equal scores count one half, or NaN if a class is absent."""
        positives, negatives = self._sum_weights(multiplicity)
        pair_weight = positives.sum() * negatives.sum()
        if not pair_weight:
            return np.nan
        positives_above = positives.cumsum() - positives / 2
        return float((negatives * positives_above).sum() / pair_weight)

    def compute_top_recall_precision(
        self, fractions: Sequence[float], multiplicity: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and the precision of the highest-scoring instances, for each of `fractions` of all weight.

        Instances whose score is at the cutoff are included proportionally.
        """
        positives, negatives = self._sum_weights(multiplicity)
        cumulative_positives = np.append(0, positives.cumsum())
        cumulative_weight = cumulative_positives + np.append(0, negatives.cumsum())
        selected_weight = np.multiply(fractions, cumulative_weight[-1])
        true_positives = np.interp(selected_weight, cumulative_weight, cumulative_positives)
        return true_positives / cumulative_positives[-1], true_positives / selected_weight


# Computes further metrics, by name, from a ranking and each instance's multiplicity.
ExtraMetrics = Callable[[Ranking, np.ndarray], dict[str, float]]


def compute_summary_metrics(
    logit: np.ndarray, instances: Instances, seed: int, compute_extra_metrics: ExtraMetrics = lambda *_: {}
) -> dict[str, Any]:
    """Compute the AUC and the calibration ratio, with bootstrap intervals.

    Args:
        logit: The calibrated logit of each instance.
        instances: The labels, weights and users.
        seed: Seeds the bootstrap.
        compute_extra_metrics: Computes further metrics, which also get intervals.

    Returns:
        `auc`, `calibration` (predicted positives / observed positives), the extra metrics, their 95% `intervals` by
        name, and the unweighted counts `instances` and `positives`. Without a positive, `auc` and `calibration` are
        None, and there are no extra metrics or intervals. If many resamples have no positive, the upper bound of
        `calibration` is not finite.
    """
    counts = {"instances": len(logit), "positives": int(instances.label.sum())}
    if not counts["positives"]:
        return {"auc": None, "calibration": None, "intervals": {}} | counts
    ranking = Ranking(logit, instances)
    predicted_positives = instances.weight * expit(logit)
    observed_positives = instances.weight * instances.label

    def compute_metrics(multiplicity: np.ndarray) -> dict[str, float]:
        calibration = (predicted_positives * multiplicity).sum() / (observed_positives * multiplicity).sum()
        metrics = {"auc": ranking.compute_auc(multiplicity), "calibration": calibration}
        return metrics | compute_extra_metrics(ranking, multiplicity)

    estimates = compute_metrics(np.ones(len(logit)))
    intervals = compute_bootstrap_intervals(compute_metrics, instances.user, seed)
    return estimates | {"intervals": intervals} | counts


def find_best_threshold(score: np.ndarray, instances: Instances) -> float:
    """Return the decision threshold with the highest weighted F1, for scores on any scale.

    The threshold is halfway between the lowest score that is predicted positive and the next lower score. If it is
    best to predict every instance positive, the threshold is 1 below the lowest score.
    """
    from sklearn.metrics import precision_recall_curve

    precision, recall, thresholds = precision_recall_curve(instances.label, score, sample_weight=instances.weight)
    half_f1 = precision * recall / np.maximum(precision + recall, 1e-300)
    best_index = int(np.argmax(half_f1[:-1]))  # the curve's last point has no threshold
    if best_index == 0:
        return float(thresholds[0] - 1)
    return float(thresholds[best_index - 1 : best_index + 1].mean(dtype=np.float64))


def compute_threshold_metrics(logit: np.ndarray, instances: Instances, threshold: float) -> dict[str, float]:
    """Return precision, recall and F1 at a logit `threshold`, average precision, and `threshold` as a probability.

    An instance is predicted positive if its logit is at least `threshold` - `THRESHOLD_TOLERANCE`. Weights are ignored:
    only the paper protocol, whose weights are all 1, has these metrics.
    """
    from sklearn.metrics import average_precision_score, precision_recall_fscore_support

    is_predicted_positive = logit >= threshold - THRESHOLD_TOLERANCE
    precision, recall, f1, _ = precision_recall_fscore_support(
        instances.label, is_predicted_positive, average="binary", zero_division=0
    )
    return {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "average_precision": average_precision_score(instances.label, logit),
        "threshold": expit(threshold),
    }


def compute_curves(logit: np.ndarray, instances: Instances) -> dict[str, Any]:
    """Return `prevalence` (the weighted positive rate) and `curves`.

    `curves["ranking"]` has the points of the ROC and precision-recall curves, and `curves["reliability"]` is the
    result of `compute_reliability_curve`.
    """
    from sklearn.metrics import roc_curve

    false_positive_rate, recall, _ = roc_curve(instances.label, logit, sample_weight=instances.weight)
    # Keep points that are evenly spaced along the ROC curve, whose L1 length is 2. Precision is undefined at 0.
    distances = np.linspace(1e-12, 2, CURVE_POINT_COUNT)
    point_indices = np.unique(np.searchsorted(recall + false_positive_rate, distances).clip(max=len(recall) - 1))
    false_positive_rate = false_positive_rate[point_indices]
    recall = recall[point_indices]
    prevalence = np.average(instances.label, weights=instances.weight)
    precision = recall * prevalence / (recall * prevalence + false_positive_rate * (1 - prevalence))
    curves = {
        "ranking": {"recall": recall, "false_positive_rate": false_positive_rate, "precision": precision},
        "reliability": compute_reliability_curve(expit(logit), instances.label, instances.weight),
    }
    return {"prevalence": prevalence, "curves": curves}


def compute_within_group_auc(score: np.ndarray, label: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each positive, compute the fraction of the negatives in its group that have a lower score.

    Args:
        score: [instances], on any scale. An equal score counts one half.
        label: bool [instances].
        group: The integer index of each instance's group.

    Returns:
        [positives], with NaN where the group has no negative.
    """
    # Keys sort by group and then by score, so binary searches count the negatives in any range of a group's scores.
    score_rank = np.unique(score, return_inverse=True)[1]
    keys = group.astype(np.int64) * len(score) + score_rank
    negative_keys = np.sort(keys[~label])
    positive_keys = keys[label]
    group_min_keys = positive_keys - score_rank[label]
    group_start = np.searchsorted(negative_keys, group_min_keys)
    group_stop = np.searchsorted(negative_keys, group_min_keys + len(score))
    equal_start = np.searchsorted(negative_keys, positive_keys)
    equal_stop = np.searchsorted(negative_keys, positive_keys + 1)
    negative_count = np.where(group_stop > group_start, group_stop - group_start, np.nan)
    return ((equal_start + equal_stop) / 2 - group_start) / negative_count


def compute_bootstrap_intervals(
    compute_metrics: Callable[[np.ndarray], dict[str, float]], user: np.ndarray, seed: int
) -> dict[str, list[float]]:
    """Compute 95% percentile intervals by resampling users with replacement (a cluster bootstrap).

    Args:
        compute_metrics: Returns metrics by name, given how often a resample contains each instance.
        user: The user of each instance.
        seed: Seeds the resampling.

    Returns:
        [low, high] for each metric, over the resamples in which that metric is not NaN.
    """
    distinct_users, user_index = np.unique(user, return_inverse=True)
    user_count = len(distinct_users)
    rng = np.random.default_rng([seed, 3])  # 3 separates this stream from the others that derive from `seed`
    resamples = []
    with np.errstate(invalid="ignore", divide="ignore"):  # a resample may hold no positive
        for _ in range(BOOTSTRAP_RESAMPLE_COUNT):
            draw_counts = np.bincount(rng.integers(user_count, size=user_count), minlength=user_count)
            resamples.append(compute_metrics(draw_counts[user_index]))
        intervals = {}
        for name in resamples[0]:
            values = [metrics[name] for metrics in resamples if not np.isnan(metrics[name])]
            intervals[name] = np.quantile(values or [np.nan], INTERVAL_QUANTILES).tolist()
        return intervals


def compute_count_interval(user: np.ndarray) -> list[float]:
    """Return a 95% confidence interval for an expected event count, given the `user` of each observed event.

    It is the exact Poisson interval, scaled for the overdispersion that users with several events cause.
    """
    events_per_user = np.unique(user, return_counts=True)[1]
    dispersion = np.square(events_per_user).sum() / len(user) if len(user) else 1
    # The bounds are gamma quantiles with shapes n and n + 1. The 1e-9 keeps the first defined at n = 0.
    gamma_shapes = len(user) / dispersion + np.array([1e-9, 1])
    low, high = gammaincinv(gamma_shapes, INTERVAL_QUANTILES) * dispersion
    return [low, high]


def combine_intervals(estimates: np.ndarray, bounds: np.ndarray) -> list[float]:
    """Return the interval of the mean of independent estimates [n], given each one's interval in `bounds` [n, 2].

    The distances to the lower bounds add in quadrature, and so do those to the upper bounds. The result is therefore
    within any range that holds all `bounds` and estimates, and for one estimate it is that estimate's interval.
    """
    lower_margin, upper_margin = np.linalg.norm(bounds - estimates[:, None], axis=0) / len(estimates)
    return [estimates.mean() - lower_margin, estimates.mean() + upper_margin]


def compute_difference_interval(model_users: list[np.ndarray], baseline_users: list[np.ndarray]) -> list[float]:
    """Return a 95% confidence interval for a model's hit count minus a baseline's. A hit is a listed pair that adopts.

    Users are the independent units, with their hits in all test periods together. The variance has a pseudo-count of 1,
    so that a few hits, or none, do not give an interval that is too short.

    Args:
        model_users: For each period, the user of each of the model's hits (so users may repeat).
        baseline_users: The same for the baseline.
    """
    users = np.concatenate([*model_users, *baseline_users])
    is_model_hit = np.arange(len(users)) < sum(map(len, model_users))
    user_differences = np.bincount(users, np.where(is_model_hit, 1, -1))
    half_width = INTERVAL_Z * np.sqrt(user_differences @ user_differences + 1)
    difference = user_differences.sum()
    return [difference - half_width, difference + half_width]


def compute_reliability_curve(probability: np.ndarray, label: np.ndarray, weight: np.ndarray) -> dict[str, np.ndarray]:
    """Return the weighted mean probability (`forecast`) and positive rate (`observed`) in each non-empty bin.

    The bins divide the range of `probability` so that each has about the same expected number of positives.
    """
    levels = np.arange(1, RELIABILITY_BIN_COUNT) / RELIABILITY_BIN_COUNT
    bin_edges = np.quantile(probability, levels, weights=weight * probability, method="inverted_cdf")
    bin_index = np.searchsorted(np.unique(bin_edges), probability)
    bin_weight = np.bincount(bin_index, weight)
    is_occupied = bin_weight > 0
    return {
        "forecast": np.bincount(bin_index, weight * probability)[is_occupied] / bin_weight[is_occupied],
        "observed": np.bincount(bin_index, weight * label)[is_occupied] / bin_weight[is_occupied],
    }


def to_json_value(value: Any) -> Any:
    """Recursively convert sequences to lists, NumPy scalars to Python ones, and NaN and infinities to None."""
    if isinstance(value, dict):
        return {name: to_json_value(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [to_json_value(entry) for entry in value]
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else None
    return value.item() if isinstance(value, np.generic) else value
