"""Platt scaling: convert a model's scores to log odds at the population's true adoption rate.

Each `Stratum` has its own intercept. Instances are a biased sample, which their offsets and weights correct.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from influence.models.base import Examples
from influence.models.graph.linear import fit_logistic_regression
from influence.tasks.instances import ARRIVAL_STRATA, UNCONDITIONAL_STRATA, Instances, Stratum

MIN_SLOPE = 1e-3  # Calibration never reverses a ranking, so a model that is worse than random is reported as such.
L2_PENALTY = 0.1
HEAD_FRACTION = 0.15  # of the positives, those with the highest logits
MIN_HEAD_POSITIVES = 30
HEAD_L2_PENALTY = 10.0
MIN_HEAD_SLOPE = -0.8  # keeps the calibration increasing


@dataclass(frozen=True)
class Calibration:
    """logit = z + head_slope * max(z - head_start, 0), where z = slope * score + the intercept of the `Stratum`.

    The second term corrects the head of a list, which holds too few of the instances to affect `slope`. It applies to
    the unconditional strata. It extrapolates, so it makes the head no steeper than the scores or the other logits.

    A stratum of arrivals has an intercept only if it was fitted to some. Any that lacks one counts as unexposed.
    """

    slope: float
    intercepts: dict[Stratum, float]
    head_start: float = 0.0
    head_slope: float = 0.0

    def compute_logits(self, score: np.ndarray, stratum: np.ndarray) -> np.ndarray:
        """Return the calibrated log odds, float64 [queries]."""
        intercepts = [self.intercepts.get(key, self.intercepts[Stratum.UNEXPOSED]) for key in Stratum]
        return self._bend_head(self.slope * score.astype(np.float64) + np.take(intercepts, stratum), stratum)

    def _bend_head(self, logits: np.ndarray, stratum: np.ndarray) -> np.ndarray:
        head_slopes = [self.head_slope * (key in UNCONDITIONAL_STRATA) for key in Stratum]
        return logits + np.take(head_slopes, stratum) * np.maximum(logits - self.head_start, 0)

    @classmethod
    def fit(cls, score: np.ndarray, instances: Instances) -> "Calibration":
        """Fit the slope by unweighted logistic regression with the sampling offsets, then the other terms."""
        design = np.column_stack([score, *(instances.stratum == stratum for stratum in Stratum)])
        examples = Examples(design, instances.label, np.ones(len(score)), instances.offset)
        initial_values = np.array([1, *instances.estimate_intercepts(score)])
        lower_bounds = np.array([MIN_SLOPE, *[-np.inf] * len(Stratum)])
        coefficients = fit_logistic_regression(examples, L2_PENALTY, initial_values, lower_bounds)
        linear = cls(float(coefficients[0]), {}).refit_intercepts(score, instances)
        return linear._fit_head(score, instances).refit_intercepts(score, instances)

    def _fit_head(self, score: np.ndarray, instances: Instances) -> "Calibration":
        """Return a copy with the change of slope that fits the instances above the highest-scoring positives."""
        logits = self.compute_logits(score, instances.stratum)
        is_unconditional = instances.is_in_strata(*UNCONDITIONAL_STRATA)
        positive_logits = logits[is_unconditional & instances.label]
        if len(positive_logits) * HEAD_FRACTION < MIN_HEAD_POSITIVES:
            return self
        head_start = float(np.quantile(positive_logits, 1 - HEAD_FRACTION))
        is_head = is_unconditional & (logits > head_start)
        if not is_head.any():  # The highest scores are tied, as those of a single tree can be.
            return self
        head = instances.take(is_head)
        excess = logits[is_head, None] - head_start
        examples = Examples(excess, head.label, np.ones(len(excess)), head.offset + logits[is_head])
        (head_slope,) = fit_logistic_regression(examples, HEAD_L2_PENALTY, None, np.array([MIN_HEAD_SLOPE]))
        return replace(self, head_start=head_start, head_slope=min(float(head_slope), max(1 / self.slope - 1, 0.0)))

    def refit_intercepts(self, score: np.ndarray, instances: Instances) -> "Calibration":
        """Return a copy in which each stratum's weighted sum of probabilities equals its weighted adoption count."""

        def solve_intercept(mask: np.ndarray) -> float:
            weight = instances.weight[mask]
            scaled_score = self.slope * score[mask].astype(np.float64)
            stratum = instances.stratum[mask]
            # Clipping keeps the root finite if the stratum has only one class.
            adoption_count = np.clip(weight @ instances.label[mask], 0.5, weight.sum() - 0.5)
            bracket = (-scaled_score.max() - 50, -scaled_score.min() + 50)
            return brentq(
                lambda intercept: weight @ expit(self._bend_head(scaled_score + intercept, stratum)) - adoption_count,
                *bracket,
            )

        intercepts = {
            stratum: solve_intercept(mask)
            for stratum, mask in zip(Stratum, instances.get_stratum_masks(), strict=True)
            if stratum not in ARRIVAL_STRATA or instances.has_both_labels(stratum)
        }
        return replace(self, intercepts=intercepts)
