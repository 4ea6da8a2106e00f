"""A user's scikit-learn classifier as a model. It exists only in memory, because storing it would need pickle."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn import config_context
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from influence.errors import OptionError
from influence.features.history import HistoryInputs
from influence.models.base import Examples, Model, State, Trainer
from influence.models.graph.linear import LogisticModel, build_handcrafted_features, fit_logistic_regression
from influence.models.inputs import InputType
from influence.options import Options
from influence.preprocessing.ego import EgoInputs

ClassifierInputs = HistoryInputs | EgoInputs
MAX_LOG_WEIGHT = 4.0  # of a negative, relative to a typical positive
RESCALING_ROW_COUNT = 5000
KNOT_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # of the validation scores
MIN_SEGMENT_SLOPE = 0.01  # in logits per standard deviation of the scores; it is positive, which keeps the ranking


@dataclass(frozen=True)
class ScoreLink:
    """An increasing, piecewise linear function from a classifier's scores to logits.

    The calibration that follows is nearly linear. That does not suffice for a margin of arbitrary scale, for the vote
    of a forest, or for the overconfident probabilities of naive Bayes.

    Attributes:
        limits: The scores that replace -inf and inf, which are the log odds of a probability of exactly 0 or 1.
        knots: The ascending scores at which the slope changes.
        coefficients: The slope of each segment, and then the intercept.
    """

    limits: tuple[float, float]
    knots: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def fit(cls, scores: np.ndarray, examples: Examples) -> "ScoreLink":
        """Minimize the loss of `examples`, which the classifier was not trained on."""
        finite_scores = scores[np.isfinite(scores)]
        limits = (finite_scores.min(initial=0) - 1, finite_scores.max(initial=0) + 1)
        scores = np.nan_to_num(scores, neginf=limits[0], posinf=limits[1])
        knots = np.unique(np.quantile(scores, KNOT_QUANTILES))
        link = cls(limits, knots, np.empty(0))
        scales = np.append(np.full(len(knots) + 1, scores.std() or 1), 1)
        # The penalty's center is the identity, so that a segment with few examples has a reasonable slope.
        prior = np.append(np.ones(len(knots) + 1), 0)
        lower_bounds = np.append(np.full(len(knots) + 1, MIN_SEGMENT_SLOPE), -np.inf)
        design = link._build_design_matrix(scores) / scales
        coefficients = fit_logistic_regression(examples.replace_inputs(design), 1.0, prior, lower_bounds)
        return replace(link, coefficients=coefficients / scales)

    def rescale(self, old_scores: np.ndarray, new_scores: np.ndarray) -> "ScoreLink":
        """Return the link for scores of another mean and scale, given both kinds of finite score for the same rows."""
        factor = (new_scores.std() or 1) / (old_scores.std() or 1)
        knots = (self.knots - old_scores.mean()) * factor + new_scores.mean()
        return replace(
            self, knots=knots, coefficients=np.append(self.coefficients[:-1] / factor, self.coefficients[-1])
        )

    def compute_logits(self, scores: np.ndarray) -> np.ndarray:
        return self._build_design_matrix(scores) @ self.coefficients

    def _build_design_matrix(self, scores: np.ndarray) -> np.ndarray:
        """Return the signed length of each segment between the first knot and each score, and a column of ones."""
        scores = np.nan_to_num(scores, neginf=self.limits[0], posinf=self.limits[1])
        segments = scores[:, None].clip([-np.inf, *self.knots], [*self.knots, np.inf])
        return np.column_stack([segments - [self.knots[0], *self.knots], np.ones(len(scores))])


class SklearnModel(Model[ClassifierInputs]):
    """Reads the history features or, if the protocol allows none, the features of `lr` and `svm`.

    Its state is one object array, which the writers of runs and checkpoints reject.
    """

    def __init__(self, options: Options, source: Any, allows_history: bool) -> None:
        super().__init__(options)
        self.input_type = InputType.HISTORY if allows_history else InputType.EGOS
        self.classifier = create_classifier(source, options.model)
        unseeded_names = [
            name
            for name, value in self.classifier.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        ]
        self.classifier.set_params(**dict.fromkeys(unseeded_names, options.seed))

    def get_option_names(self) -> set[str]:
        if self.input_type is InputType.EGOS:
            return LogisticModel(self.options).get_option_names()
        return super().get_option_names()

    def fit(
        self, train: Examples[ClassifierInputs], valid: Examples[ClassifierInputs] | None, trainer: Trainer
    ) -> None:
        """Fit a clone of the classifier. A refit keeps the link, as the calibration keeps its slope."""
        # Unlike a probability, a margin can change its scale with the number of rows.
        needs_rescaling = valid is None and not hasattr(self.classifier, "predict_proba")
        sample = train.inputs.take(np.arange(0, len(train.label), len(train.label) // RESCALING_ROW_COUNT + 1))
        old_scores = self._compute_scores(sample) if needs_rescaling else None
        self.classifier = clone(self.classifier)
        weights = convert_offsets_to_weights(train)
        keyword = find_weight_keyword(self.classifier)
        rows = np.arange(len(weights)) if keyword else resample_rows(weights, self.options.seed)
        x = self._build_matrix(train.inputs.take(rows))
        with self._report_errors(), config_context(enable_metadata_routing=False):
            self.classifier.fit(x, train.label[rows].astype(np.int64), **({keyword: weights} if keyword else {}))
        if valid is not None:
            self.link = ScoreLink.fit(self._compute_scores(valid.inputs), valid)
        elif old_scores is not None:
            self.link = self.link.rescale(old_scores, self._compute_scores(sample))

    def predict_logits(self, inputs: ClassifierInputs) -> np.ndarray:
        return self.link.compute_logits(self._compute_scores(inputs)) if len(inputs) else np.empty(0)

    def get_state(self) -> State:
        return {"objects": np.array({"classifier": self.classifier, "link": self.link})}

    def load_state(self, state: State) -> None:
        objects = state["objects"].item()
        self.classifier = objects["classifier"]
        self.link = objects["link"]

    def _build_matrix(self, inputs: ClassifierInputs) -> Any:
        """Return a new matrix, which the classifier may modify. A `ColumnTransformer` gets a frame with the names."""
        if isinstance(inputs, EgoInputs):
            return build_handcrafted_features(inputs)
        if any(isinstance(value, ColumnTransformer) for value in self.classifier.get_params().values()):
            return pl.from_numpy(inputs.x, [feature.name for feature in inputs.features], orient="row")
        return inputs.x.copy()

    def _compute_scores(self, inputs: ClassifierInputs) -> np.ndarray:
        """Return the decision function, which does not saturate, or else the log odds. These may be infinite."""
        x = self._build_matrix(inputs)
        with self._report_errors(), np.errstate(divide="ignore"):
            if hasattr(self.classifier, "decision_function"):
                scores = np.asarray(self.classifier.decision_function(x), np.float64)
            else:
                scores = np.diff(np.log(np.asarray(self.classifier.predict_proba(x), np.float64))).ravel()
        if scores.shape != (len(inputs),) or np.isnan(scores).any():
            raise OptionError(f"the model {self.options.model} returned NaN, or not one score per row: correct it")
        return scores

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Convert the errors with which scikit-learn rejects a parameter or an input to `OptionError`."""
        try:
            yield
        except (ValueError, TypeError) as error:
            raise OptionError(f"the model {self.options.model} raised {type(error).__name__}: {error}") from error


def create_classifier(source: Any, name: str) -> Any:
    """Return a new, unfitted classifier.

    Args:
        source: A classifier, or a class or function that returns one when called without arguments.
        name: The model's name, for error messages.

    Raises:
        OptionError: If `source` is none of these, or the classifier has no score to rank by.
    """
    classifier = source
    if hasattr(source, "forward") and not hasattr(source, "fit"):
        raise OptionError(f"the model {name} is a torch module given as an object: name its class as module:Class")
    if isinstance(source, type) or (callable(source) and not hasattr(source, "fit")):
        try:
            classifier = source()
        except TypeError as error:
            raise OptionError(
                f"the model {name} is not a torch.nn.Module, and cannot be called without arguments ({error}): give a "
                "function that returns the configured scikit-learn classifier"
            ) from None
    is_estimator = hasattr(classifier, "__sklearn_tags__") and not isinstance(classifier, type)
    if is_estimator and is_regressor(classifier):
        raise OptionError(f"the model {name} is a regressor, and the label is binary: give a classifier")
    if not is_estimator or not is_classifier(classifier):
        raise OptionError(
            f"the model {name} is not a torch.nn.Module or a scikit-learn classifier: give a subclass of the former, "
            "or of ClassifierMixin and BaseEstimator"
        )
    if not hasattr(classifier, "predict_proba") and not hasattr(classifier, "decision_function"):
        raise OptionError(f"the model {name} has no predict_proba or decision_function to rank by: give one that has")
    return clone(classifier)


def convert_offsets_to_weights(examples: Examples) -> np.ndarray:
    """Return sample weights under which the log odds are the logit without its offset, as other models learn it.

    The sample's log odds are logit + offset, so a negative must weigh exp(offset) times as much as a positive with the
    same offset. Any factor common to both keeps that ratio. This one is near 1 up to `MAX_LOG_WEIGHT` and then falls,
    so that a few rarely sampled negatives cannot dominate the loss. The weights have a mean of 1.
    """
    offset = examples.offset.astype(np.float64)
    weights = examples.weight * np.where(examples.label > 0, 1, np.exp(offset)) * expit(MAX_LOG_WEIGHT - offset)
    return weights / weights.mean()


def resample_rows(weights: np.ndarray, seed: int) -> np.ndarray:
    """Return row indices in which each row occurs as often as its weight, rounded up or down at random."""
    noise = np.random.default_rng([seed, 7]).random(len(weights))
    return np.repeat(np.arange(len(weights)), (weights + noise).astype(np.int64))


def find_weight_keyword(classifier: Any) -> str | None:
    """Return the keyword of `fit` for sample weights, or None if the classifier or one inside it takes none."""
    if isinstance(classifier, Pipeline):
        step_name, final_step = classifier.steps[-1]
        keyword = find_weight_keyword(final_step)
        return keyword and f"{step_name}__{keyword}"
    if isinstance(classifier, GridSearchCV | RandomizedSearchCV):  # Resampled rows would leak across its folds.
        return find_weight_keyword(classifier.estimator)
    inner_estimators = [value for value in classifier.get_params().values() if hasattr(value, "predict")]
    takes_weights = all(has_fit_parameter(estimator, "sample_weight") for estimator in (classifier, *inner_estimators))
    return "sample_weight" if takes_weights else None
