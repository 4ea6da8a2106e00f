"""The `ica` baseline, iterative classification: each round scores all users from their followees' previous scores.

A followee is a user whom another user follows, and is active if they have adopted the item by the query's time.
"""

import numpy as np

from influence.models.base import Examples, Model, State, Trainer
from influence.models.graph.collective import CascadeBatch, map_cascade_batches
from influence.models.graph.linear import fit_logistic_regression
from influence.models.inputs import GraphInputs, InputType

ITERATION_COUNT = 3
FEATURE_COUNT = 5
MAX_EXAMPLES = 8000  # enough for six coefficients, and each may need a pass over the whole graph


class IterativeClassifier(Model[GraphInputs]):
    """One logistic regression per round, each fitted on the probabilities that the earlier rounds predict.

    A user's features: whether any followee is active, log(1 + active followees), their fraction, log(1 + followees),
    and the mean predicted probability of the followees, counting active ones as 0 (0 in the first round).
    """

    input_type = InputType.GRAPH

    def _compute_features(self, cascades: CascadeBatch, rounds: np.ndarray) -> list[np.ndarray]:
        """Return every user's features after the `rounds`, each a row of coefficients with the intercept last."""
        active_count = cascades.sum_over_followees(cascades.active)
        inverse_degree = 1 / np.maximum(cascades.degree, 1)
        features = [
            np.minimum(active_count, 1),
            np.log1p(active_count),
            active_count * inverse_degree,
            np.log1p(cascades.degree),
            np.zeros_like(active_count),
        ]
        for coefficients in rounds.astype(np.float32):
            logit = sum(weight * feature for weight, feature in zip(coefficients, [*features, 1], strict=True))
            probability = 0.5 + 0.5 * np.tanh(logit / 2)  # the sigmoid
            features[-1] = cascades.sum_over_followees(probability * (1 - cascades.active)) * inverse_degree
        return features

    def _build_design_matrix(self, inputs: GraphInputs, rounds: np.ndarray) -> np.ndarray:
        features = map_cascade_batches(inputs, lambda cascades: self._compute_features(cascades, rounds), FEATURE_COUNT)
        return np.column_stack([features, np.ones(len(features))])

    def fit(self, train: Examples[GraphInputs], valid: Examples[GraphInputs] | None, trainer: Trainer) -> None:
        rows = np.random.default_rng(self.options.seed).permutation(len(train.label))[:MAX_EXAMPLES]
        train = Examples(train.inputs.take(rows), train.label[rows], train.weight[rows], train.offset[rows])
        self.coefficients = np.empty((0, FEATURE_COUNT + 1))
        for _ in range(ITERATION_COUNT):
            design_matrix = self._build_design_matrix(train.inputs, self.coefficients)
            round_coefficients = fit_logistic_regression(train.replace_inputs(design_matrix))
            self.coefficients = np.vstack([self.coefficients, round_coefficients])

    def predict_logits(self, inputs: GraphInputs) -> np.ndarray:
        return self._build_design_matrix(inputs, self.coefficients[:-1]) @ self.coefficients[-1]

    def get_state(self) -> State:
        return {"rounds": self.coefficients}

    def load_state(self, state: State) -> None:
        self.coefficients = state["rounds"]
