"""The `propagation` baseline: for each item and time, the adopters' label spreads from followees to followers.

A followee is a user whom another user follows, and is active if they have adopted the item by the query's time. A
cascade is the state of all users for one item at one time.
"""

import math

import numpy as np

from influence.models.graph.collective import CascadeBatch, map_cascade_batches
from influence.models.graph.count import RuleModel
from influence.models.inputs import GraphInputs
from influence.options import PropagationOptions

ITERATION_COUNT = 5
DAMPING = 0.85
LABEL_EPSILON = 1e-6  # keeps the logarithm finite


class PropagationModel(RuleModel):
    """Each iteration sets label = injection + decay * (mean label of the user's followees). The score is log(label).

    Label propagation holds active users at 1, and gives the others a decay of 0.85.

    Adsorption (Baluja et al., 2008) derives both from the user's number of followees k, so that a user with many
    followees receives less: c = log 2 / log(3 + k); d = (1 - c) sqrt(log(1 + max(k, 1))) for active users and 0 for
    others; and (decay, injection) = (c, d) / max(c + d, 1). The max lets an active user with no followee inject too.
    """

    option_groups = (PropagationOptions,)

    def predict_logits(self, inputs: GraphInputs) -> np.ndarray:
        """Return log(label), which calibration converts to a logit."""
        output_count = 1
        labels = map_cascade_batches(inputs, self._propagate_labels, output_count)[:, 0]
        return np.log(labels + LABEL_EPSILON)

    def _propagate_labels(self, cascades: CascadeBatch) -> list[np.ndarray]:
        compute_coefficients = (
            _compute_adsorption_coefficients if self.options.adsorption else _compute_clamping_coefficients
        )
        injection, decay = compute_coefficients(cascades)
        weight_per_followee = decay / np.maximum(cascades.degree, 1)
        label = injection
        for _ in range(ITERATION_COUNT):
            label = injection + weight_per_followee * cascades.sum_over_followees(label)
        return [label]


def _compute_clamping_coefficients(cascades: CascadeBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return (injection, decay) for label propagation."""
    return cascades.active, DAMPING * (1 - cascades.active)


def _compute_adsorption_coefficients(cascades: CascadeBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return (injection, decay) for adsorption."""
    decay = math.log(2) / np.log(3 + cascades.degree)
    injection = cascades.active * (1 - decay) * np.sqrt(np.log1p(np.maximum(cascades.degree, 1)))
    normalizer = np.maximum(decay + injection, 1)
    return injection / normalizer, decay / normalizer
