"""A user's scikit-learn classifier is trained fairly on the stratified sample, and is never stored."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import influence
from influence.errors import OptionError
from influence.features.history import HistoryInputs
from influence.features.plan import Feature
from influence.models.base import Examples
from influence.models.registry import create_model, resolve_model_name, resolve_model_names
from influence.options import Options
from tests.helpers.scenario import FAST_FLAGS, FAST_OPTIONS, build_scenario, train_model

EXAMPLE_CLASSIFIER = "examples.my_classifier:create_classifier"
COEFFICIENTS = np.array([1.0, 0.5])


class LabelsOnlyClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, x, y):
        return self


def sample_examples(seed, row_count=8000):
    """Return examples with the logit x @ COEFFICIENTS, and offsets that reverse the first column's effect."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2)).astype(np.float32)
    offset = -2 * np.tanh(x[:, 0]) - 0.5
    label = rng.random(row_count) < expit(x @ COEFFICIENTS + offset)
    features = [Feature(f"group.{name}", "group", False) for name in "ab"]
    inputs = HistoryInputs(x, features, np.zeros(row_count + 1, np.int64), np.empty((0, 0), np.float32))
    return Examples(inputs, label.astype(np.float32), np.ones(row_count, np.float32), offset)


def fit_classifier(classifier, seed=0):
    model = create_model(Options(model=resolve_model_name(classifier), seed=seed))
    model.fit(sample_examples(0), sample_examples(1), None)
    return model


@cache
def train_boosted_classifier():
    classifier = LGBMClassifier(n_estimators=60, learning_rate=0.08, num_leaves=12, colsample_bytree=0.3, reg_lambda=50)
    return influence.fit(*build_scenario().tables, model=classifier.set_params(verbose=-1, n_jobs=1), **FAST_OPTIONS)


@pytest.mark.parametrize(
    "classifier",
    [
        LogisticRegression,
        lambda: make_pipeline(StandardScaler(copy=False), LogisticRegression()),
        make_pipeline(make_column_transformer((StandardScaler(), ["group.a", "group.b"])), LogisticRegression()),
        GridSearchCV(make_pipeline(LogisticRegression()), {"logisticregression__C": [1, 10]}, cv=2, scoring="roc_auc"),
        LinearDiscriminantAnalysis(),
        VotingClassifier([("a", LogisticRegression()), ("b", LinearDiscriminantAnalysis())], voting="soft"),
        RidgeClassifier(alpha=1e7),
    ],
    ids=["class", "factory", "named columns", "search", "no weights", "inner without weights", "tiny margins"],
)
@pytest.mark.filterwarnings("ignore:The scoring .* does not support sample_weight")
def test_classifier_learns_the_logit_without_the_offset(classifier):
    inputs = sample_examples(2, 2000).inputs
    expected = inputs.x @ COEFFICIENTS
    logits = fit_classifier(classifier).predict_logits(inputs)
    assert np.abs(logits - expected).mean() < 0.2
    np.testing.assert_array_equal(inputs.x @ COEFFICIENTS, expected)


@pytest.mark.parametrize("classifier", [DecisionTreeClassifier(), RandomForestClassifier(5), GaussianNB()], ids=repr)
def test_extreme_probabilities_give_finite_calibrated_logits(classifier):
    model = fit_classifier(classifier)
    test = sample_examples(2)
    logits = model.predict_logits(test.inputs)
    assert test.compute_loss(logits) < test.compute_loss(np.zeros(len(logits)))
    assert expit(logits + test.offset).mean() == pytest.approx(test.label.mean(), abs=0.02)
    test.inputs.x[:] *= 1e4
    assert np.isfinite(model.predict_logits(test.inputs)).all()
    assert len(model.predict_logits(test.inputs.take(np.arange(0)))) == 0


def test_refit_keeps_the_logits_when_the_margin_changes_its_scale():
    model = fit_classifier(RidgeClassifier(alpha=1e7))  # Its margin is proportional to the number of rows.
    model.fit(sample_examples(3, 24_000), None, None)
    inputs = sample_examples(2, 2000).inputs
    assert np.abs(model.predict_logits(inputs) - inputs.x @ COEFFICIENTS).mean() < 0.2


def test_seed_reaches_nested_estimators_and_the_given_object_is_unchanged():
    pipeline = make_pipeline(RandomForestClassifier(2, max_depth=3))
    inputs = sample_examples(2, 100).inputs
    first, repeated, other = (fit_classifier(pipeline, seed).predict_logits(inputs) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert pipeline[-1].random_state is None
    assert not hasattr(pipeline[-1], "estimators_")
    assert fit_classifier(DecisionTreeClassifier(max_depth=1, random_state=5)).classifier.random_state == 5


def test_boosted_classifier_matches_gbdt_in_ranking_and_calibration():
    metrics = train_boosted_classifier().evaluate()
    expected = train_model("gbdt").evaluate()
    assert metrics["auc"] == pytest.approx(expected["auc"], abs=0.02)
    assert metrics["slices"]["unexposed"]["auc"] == pytest.approx(expected["slices"]["unexposed"]["auc"], abs=0.03)
    assert metrics["calibration"] == pytest.approx(expected["calibration"], rel=0.2)
    assert metrics["lists"][1]["caught"] == pytest.approx(expected["lists"][1]["caught"], rel=0.15)
    assert len(train_boosted_classifier().predict(*build_scenario().tables, top=5)) == 5


def test_saving_is_rejected_and_train_reads_no_table(cli, tmp_path):
    with pytest.raises(OptionError, match="cannot be saved without pickle"):
        train_boosted_classifier().save(tmp_path / "run")
    flags = "--actions", tmp_path / "missing.csv", "--model", EXAMPLE_CLASSIFIER, "--out", tmp_path / "run"
    result = cli("train", *flags, *FAST_FLAGS)
    assert result.code == 2
    assert "cannot be saved without pickle" in result.err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("sklearn.linear_model:Ridge", "is a regressor"),
        ("sklearn.linear_model:LogisticRegresion", "try LogisticRegression"),
        ("sklearn.linear:LogisticRegression", "cannot be imported"),
        ("sklearn.ensemble:IsolationForest", "or a scikit-learn classifier"),
        ("sklearn.pipeline:Pipeline", "cannot be called without arguments"),
        (LabelsOnlyClassifier, "no predict_proba or decision_function"),
        (MultinomialNB(), "MultinomialNB raised ValueError: Negative values"),
        (3, "`model` is 3"),
    ],
)
def test_invalid_model_is_rejected(model, message):
    with pytest.raises(OptionError, match=message):
        fit_classifier(model)


def test_objects_of_one_class_get_distinct_names():
    pipeline = make_pipeline(StandardScaler(), GaussianNB())
    names = resolve_model_names([GaussianNB(), "gbdt", GaussianNB(), "gbdt", pipeline])
    assert names == ["GaussianNB", "gbdt", "GaussianNB (3)", "StandardScaler+GaussianNB"]
    assert resolve_model_names(pipeline) == names[-1:]


def test_backtest_compares_a_name_and_an_object_without_a_graph():
    models = [EXAMPLE_CLASSIFIER, GaussianNB()]
    result = influence.backtest(actions=build_scenario().actions, model=models, periods=1, top=200, **FAST_OPTIONS)
    assert list(json.loads(json.dumps(result))["models"]) == [EXAMPLE_CLASSIFIER, "GaussianNB"]
    assert result["lists"][0]["rivals"]["GaussianNB"]["caught"] > 0
    aucs = result.to_frame().filter(metric="auc")
    assert aucs.select("model", "value").rows() == [(name, entry["auc"]) for name, entry in result["models"].items()]
    assert aucs["value"].min() > 0.7
    by_period = result.to_frame(by_period=True).filter(metric="auc")
    assert by_period.select("period", "value").equals(aucs.select(period=pl.lit(1), value="value"))
