"""The `lr` and `svm` baselines: linear models on handcrafted features of an ego network.

An ego network is a sample of the graph around one user, the ego. A neighbor is active if they have adopted the item.
"""

import warnings

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from influence.models.base import Examples, Model, State, Trainer, fit_standardization
from influence.models.inputs import InputType
from influence.options import EgoOptions, EmbeddingOptions, LossOptions
from influence.preprocessing.ego import EgoInputs, compute_neighborhood_statistics


def fit_logistic_regression(
    examples: Examples, penalty: float = 1.0, prior: np.ndarray | None = None, lower_bounds: np.ndarray | None = None
) -> np.ndarray:
    """Minimize the weighted log loss plus penalty / 2 * |coefficients - prior|^2.

    scikit-learn's implementation has no logit offsets, which sampled negatives need.

    Args:
        examples: The design matrix (no intercept is added), labels, weights and logit offsets.
        penalty: The strength of the L2 penalty.
        prior: The center of the penalty and the starting point; zeros by default.
        lower_bounds: The minimum of each coefficient; unbounded by default.

    Returns:
        One coefficient per column of the design matrix.
    """
    x, label, weight, offset = (np.asarray(column, np.float64) for column in examples)
    center = np.zeros(x.shape[1]) if prior is None else prior

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logit = x @ coefficients + offset
        deviation = coefficients - center
        loss = weight @ (np.logaddexp(0, logit) - label * logit) + penalty / 2 * deviation @ deviation
        gradient = (weight * (expit(logit) - label)) @ x + penalty * deviation
        return loss / len(x), gradient / len(x)

    bounds = None if lower_bounds is None else [(bound, None) for bound in lower_bounds]
    return minimize(
        compute_loss_and_gradient, center, jac=True, method="L-BFGS-B", bounds=bounds, options={"gtol": 1e-7}
    ).x


def build_handcrafted_features(inputs: EgoInputs) -> np.ndarray:
    """Join the ego's features and embedding with its active neighbors' count, ratio, density and components."""
    ego = inputs.egos.nodes[:, -1]
    ego_features = np.hstack([inputs.features[ego], inputs.embedding[ego]]) * (ego >= 0)[:, None]  # zeros if unknown
    return np.hstack([ego_features, compute_neighborhood_statistics(inputs.egos)])


class LogisticModel(Model[EgoInputs]):
    """L2-regularized logistic regression on the standardized handcrafted features."""

    input_type = InputType.EGOS
    option_groups = LossOptions, EmbeddingOptions, EgoOptions

    def _fit_coefficients(self, examples: Examples) -> np.ndarray:
        return fit_logistic_regression(examples)

    def _build_design_matrix(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([(x - self.parameters["mean"]) * self.parameters["scale"], np.ones(len(x))])

    def fit(self, train: Examples[EgoInputs], valid: Examples[EgoInputs] | None, trainer: Trainer) -> None:
        x = build_handcrafted_features(train.inputs)
        mean, scale = fit_standardization(x)
        self.parameters: State = {"mean": mean, "scale": scale}
        self.parameters["coefficients"] = self._fit_coefficients(train.replace_inputs(self._build_design_matrix(x)))

    def predict_logits(self, inputs: EgoInputs) -> np.ndarray:
        return self._build_design_matrix(build_handcrafted_features(inputs)) @ self.parameters["coefficients"]

    def get_state(self) -> State:
        return self.parameters

    def load_state(self, state: State) -> None:
        self.parameters = state


class LinearSvmModel(LogisticModel):
    """A linear SVM with the squared hinge loss. It takes no offsets, so they become the negatives' weights."""

    def _fit_coefficients(self, examples: Examples) -> np.ndarray:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        x, label, weight, offset = examples
        sampling_weight = np.where(label > 0, 1, np.exp(offset) / np.exp(offset[label == 0]).mean())
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return LinearSVC(dual=False, fit_intercept=False).fit(x, label, weight * sampling_weight).coef_[0]
