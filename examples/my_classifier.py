"""A scikit-learn classifier for `influence backtest --model examples.my_classifier:create_classifier`."""

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler


def create_classifier() -> Pipeline:
    """Return a logistic regression on standardized features."""
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.05, max_iter=500))
