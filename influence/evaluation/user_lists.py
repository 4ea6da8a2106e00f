"""Recall and NDCG of per-user lists, on a sample of the users who have an event in the window.

A user's recall is the fraction of their distinct items in the window that their list holds. NDCG is the sum of
1 / log2(1 + rank) over the hits, divided by that of a perfect list. The history length is the number of the user's
events up to the forecast time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from influence.data.log import is_in_sorted
from influence.evaluation.baselines import Baselines
from influence.evaluation.metrics import compute_bootstrap_intervals, to_json_value
from influence.evaluation.window import EvaluationWindow
from influence.inference.lists import retrieve_list
from influence.inference.predictor import Predictor
from influence.retrieval.candidates import USER_MASK
from influence.retrieval.constraints import ListLimits
from influence.tasks.base import Metrics

USER_LIST_SIZE = 10
SAMPLED_USER_COUNT = 300  # in each window, of the users with a history
SAMPLED_NEW_USER_COUNT = 60  # in each window, of those without
MIN_INTERVAL_USER_COUNT = 10  # a bootstrap of fewer users gives intervals that are far too short
HISTORY_GROUPS = {"0": (0, 0), "1-3": (1, 3), "4+": (4, np.inf)}  # the inclusive range of history lengths
USER_METRICS = ("recall", "ndcg")


class UserListOutcome(NamedTuple):
    """The results of the sampled users of one window."""

    user: np.ndarray
    history_length: np.ndarray
    metrics: dict[str, np.ndarray]  # [users, USER_METRICS], by the name of the model or baseline


def evaluate_user_lists(
    predictors: dict[str, Predictor], window: EvaluationWindow, baselines: Baselines
) -> UserListOutcome:
    """Sample users, and measure the lists that `predict` gives for their ids, and those of the baselines.

    Args:
        predictors: The models by name.
        window: The evaluated window.
        baselines: The baselines at the window's forecast time.
    """
    tables = window.candidates.tables
    time = window.candidates.time
    events = window.candidates.target.get_events(tables)
    history_lengths = np.bincount(events.user[: np.searchsorted(events.time, time, "right")], None, len(tables.users))
    active_users = np.unique(window.actual_pairs & USER_MASK)
    has_history = history_lengths[active_users] > 0
    rng = np.random.default_rng([window.seed, 9, time % 2**64])
    known_users = rng.permutation(active_users[has_history])[:SAMPLED_USER_COUNT]
    new_users = rng.permutation(active_users[~has_history])[:SAMPLED_NEW_USER_COUNT]
    users = np.union1d(known_users, new_users)

    candidates = next(iter(predictors.values())).build_candidates(time, tables.users.ids.gather(users).to_list())
    limits = ListLimits(per_user=USER_LIST_SIZE)
    lists = {name: retrieve_list(model, candidates, limits) for name, model in predictors.items()}
    lists |= baselines.build_user_lists(candidates, USER_LIST_SIZE)
    metrics = {name: compute_recall_and_ndcg(rows["pair"], window.actual_pairs, users) for name, rows in lists.items()}
    return UserListOutcome(users, history_lengths[users], metrics)


def compute_recall_and_ndcg(listed_pairs: np.ndarray, actual_pairs: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Return [users, USER_METRICS].

    Args:
        listed_pairs: Packed pairs of `users`, best first, with at most `USER_LIST_SIZE` for each.
        actual_pairs: The distinct packed pairs that had an event, ascending. Each of `users` has at least one.
        users: Ascending user indices.
    """
    discounts = 1 / np.log2(np.arange(USER_LIST_SIZE) + 2)
    user_rows = np.searchsorted(users, listed_pairs & USER_MASK)
    ranks = pl.DataFrame({"user": user_rows}).select(pl.int_range(pl.len()).over("user")).to_series().to_numpy()
    is_hit = is_in_sorted(actual_pairs, listed_pairs)
    actual_counts = np.bincount(actual_pairs & USER_MASK)[users]
    recall = np.bincount(user_rows, is_hit, len(users)) / actual_counts
    ideal_gains = discounts.cumsum()[np.minimum(actual_counts, USER_LIST_SIZE) - 1]
    return np.column_stack([recall, np.bincount(user_rows, is_hit * discounts[ranks], len(users)) / ideal_gains])


def compute_user_list_metrics(outcomes: Sequence[UserListOutcome], model_name: str, seed: int) -> Metrics:
    """Average one model's results over the users of all windows, and compare them with those of every other list.

    Returns:
        `top` (the list size), the result of `_summarize_users` for the users with a history, and `by_history`, which
        has that result for each of `HISTORY_GROUPS`.
    """
    user = np.concatenate([outcome.user for outcome in outcomes])
    history_length = np.concatenate([outcome.history_length for outcome in outcomes])
    values = {name: np.concatenate([outcome.metrics[name] for outcome in outcomes]) for name in outcomes[0].metrics}

    def summarize_range(min_length: float, max_length: float) -> Metrics:
        mask = (min_length <= history_length) & (history_length <= max_length)
        return _summarize_users(user[mask], {name: rows[mask] for name, rows in values.items()}, model_name, seed)

    by_history = {group: summarize_range(*lengths) for group, lengths in HISTORY_GROUPS.items()}
    return to_json_value({"top": USER_LIST_SIZE, **summarize_range(1, np.inf), "by_history": by_history})


def _summarize_users(user: np.ndarray, values: dict[str, np.ndarray], model_name: str, seed: int) -> Metrics:
    """Return `users` (their count), the mean `recall` and `ndcg`, their `intervals`, and `rivals`.

    `rivals` has each other list's means and `lead`, the 95% interval of the model's recall minus that list's. A mean
    of no users is None, and so is an interval of too few.
    """
    means = {
        name: dict(zip(USER_METRICS, rows.mean(0) if len(user) else (None, None), strict=True))
        for name, rows in values.items()
    }
    rival_names = [name for name in values if name != model_name]
    columns = dict(zip(USER_METRICS, values[model_name].T, strict=True))
    columns |= {name: columns["recall"] - values[name][:, 0] for name in rival_names}

    def compute_means(multiplicity: np.ndarray) -> dict[str, float]:
        return {name: (column * multiplicity).sum() / multiplicity.sum() for name, column in columns.items()}

    has_intervals = len(np.unique(user)) >= MIN_INTERVAL_USER_COUNT
    intervals = compute_bootstrap_intervals(compute_means, user, seed) if has_intervals else {}
    return {
        "users": len(user),
        **means[model_name],
        "intervals": {metric: intervals.get(metric) for metric in USER_METRICS},
        "rivals": {name: means[name] | {"lead": intervals.get(name)} for name in rival_names},
    }
