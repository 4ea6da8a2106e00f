"""Evaluate lists of (user, item) pairs against the events that followed, and compare them with baselines.

A list is built at a *forecast time* from the data up to that time. A row is a *hit* if its pair has an event in the
*window* that follows, whose length is the run's horizon. A *global* list is the top K of all candidate pairs, not of a
sample. `user_lists` and `cold_start` evaluate the other kinds. Times are in ticks, the log's integer unit.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from influence.data.first_seen import compute_item_launch_times
from influence.data.log import is_in_sorted
from influence.data.tables import ENTITIES, Entity
from influence.evaluation.baselines import Baselines
from influence.evaluation.cold_start import ColdStartOutcome, compute_cold_start_metrics, evaluate_cold_start
from influence.evaluation.metrics import to_json_value
from influence.evaluation.similarity import SimilarityModel
from influence.evaluation.user_lists import UserListOutcome, compute_user_list_metrics, evaluate_user_lists
from influence.evaluation.window import EvaluationWindow, compare_hit_counts
from influence.inference.lists import retrieve_list
from influence.inference.predictor import Predictor
from influence.retrieval.candidates import USER_MASK
from influence.retrieval.constraints import ListLimits
from influence.tasks.base import Metrics

LIST_SIZES = (100, 1000, 10_000)  # the values of K in a run's evaluation
FORECAST_TIME_COUNT = 3  # the maximum number of windows in a run's evaluation
MAX_ENTITIES_FOR_SEVERAL_WINDOWS = 200_000  # users plus items, to which a list's time is proportional
# An item's age is the time from its first action to the forecast time. Each group starts at this many horizons.
ITEM_AGE_GROUPS = {"unlaunched": -np.inf, "0-1": 0, "1-4": 1, "4+": 4}


class ListOutcome(NamedTuple):
    """The rows of one list, best first."""

    user: np.ndarray
    probability: np.ndarray  # a model's predicted probability, or a baseline's score
    is_hit: np.ndarray  # bool
    item_age_group: np.ndarray  # an index into `ITEM_AGE_GROUPS`


class WindowOutcome(NamedTuple):
    """The outcomes of all lists that were built at one forecast time."""

    adoption_counts: np.ndarray  # [ITEM_AGE_GROUPS]: the distinct pairs with an event in the window, listed or not
    lists: dict[str, ListOutcome]  # the global lists, by the name of the model or baseline
    user_lists: UserListOutcome | None  # None if they were not evaluated in this window
    cold_start: dict[Entity, ColdStartOutcome]


def select_forecast_times(times: np.ndarray, horizon: int, max_count: int) -> list[int]:
    """Return up to `max_count` of the ascending `times`, evenly spaced and at least `horizon` apart."""
    disjoint_times = []
    index = 0
    while index < len(times):
        disjoint_times.append(int(times[index]))
        index = int(np.searchsorted(times, disjoint_times[-1] + horizon))
    selected_indices = np.unique(np.linspace(0, len(disjoint_times) - 1, max_count).round().astype(int))
    return [disjoint_times[index] for index in selected_indices]


def evaluate_windows(
    predictors: dict[str, Predictor], times: Sequence[int], list_size: int, per_user: int | None = None
) -> list[WindowOutcome]:
    """Build the lists of each predictor and each baseline at some forecast times, and mark the hits.

    Args:
        predictors: The predictors by name. The first supplies the tables, the horizon and the candidates for all. One
            that uses its run's `no-graph` model builds only the global list.
        times: The ascending forecast times. The `similarity` baseline is tuned on the events up to the first.
        list_size: The maximum number of rows in a global list.
        per_user: The maximum number of rows for one user in a global list, or None for no limit.

    Returns:
        The outcome of each window. Only the first and the last have per-user lists, whose search costs about as
        much for a few users as for the whole sample.
    """
    predictor = next(iter(predictors.values()))
    run = predictor.run
    similarity_model = SimilarityModel.tune(predictor.tables, run.target, times[0], run.horizon, run.options.seed)
    outcomes = []
    for time in times:
        window = EvaluationWindow.from_predictor(predictor, time)
        baselines = Baselines(window, similarity_model)
        with_user_lists = time in (times[0], times[-1])
        outcomes.append(_evaluate_window(predictors, window, baselines, list_size, per_user, with_user_lists))
    return outcomes


def summarize_windows(
    windows: Sequence[WindowOutcome], model_name: str, list_sizes: Sequence[int], seed: int
) -> Metrics:
    """Pool one model's results over all windows, and compare them with those of every other list.

    Args:
        windows: The outcomes of one or more windows.
        model_name: The model to evaluate.
        list_sizes: The values of K. Each global list is truncated to its first K rows.
        seed: Seeds the bootstrap intervals.

    Returns:
        `lists` (one entry for each K), `user_lists`, `new_user_lists` and `new_item_lists`, which docs/evaluating.md
        defines.
    """
    user_outcomes = [window.user_lists for window in windows if window.user_lists is not None]
    metrics: Metrics = {
        "lists": [_compute_list_metrics(windows, model_name, list_size) for list_size in list_sizes],
        "user_lists": compute_user_list_metrics(user_outcomes, model_name, seed),
    }
    for entity in windows[0].cold_start:
        outcomes = [window.cold_start[entity] for window in windows]
        metrics[f"new_{entity}_lists"] = compute_cold_start_metrics(outcomes, model_name, entity)
    return metrics


def evaluate_test_lists(predictor: Predictor, times: np.ndarray) -> Metrics:
    """Return `summarize_windows` for a few of a test period's ascending forecast `times`.

    The global lists are also compared with those of the run's `no-graph` model, if it has one.
    """
    run = predictor.run
    predictors = {run.options.model: predictor}
    if run.no_graph_model:
        predictors.setdefault("no-graph", replace(predictor, use_no_graph_model=True))
    is_large = len(predictor.tables.users) + len(predictor.tables.items) > MAX_ENTITIES_FOR_SEVERAL_WINDOWS
    selected_times = select_forecast_times(times, run.horizon, 1 if is_large else FORECAST_TIME_COUNT)
    windows = evaluate_windows(predictors, selected_times, max(LIST_SIZES))
    return summarize_windows(windows, run.options.model, LIST_SIZES, run.options.seed)


def _evaluate_window(
    predictors: dict[str, Predictor],
    window: EvaluationWindow,
    baselines: Baselines,
    list_size: int,
    per_user: int | None,
    with_user_lists: bool,
) -> WindowOutcome:
    candidates = window.candidates
    limits = ListLimits(list_size, per_user)
    lists = {name: retrieve_list(model, candidates, limits) for name, model in predictors.items()}
    lists |= baselines.build_global_lists(list_size, per_user)
    launch_times = np.minimum(compute_item_launch_times(candidates.tables), candidates.time + 1)
    age_groups = np.digitize((candidates.time - launch_times) / window.horizon, list(ITEM_AGE_GROUPS.values())) - 1
    outcomes = {
        name: ListOutcome(
            user=rows["pair"] & USER_MASK,
            probability=-rows["cost"],
            is_hit=is_in_sorted(window.actual_pairs, rows["pair"]),
            item_age_group=age_groups[rows["pair"] >> 32],
        )
        for name, rows in lists.items()
    }
    main_predictors = {name: model for name, model in predictors.items() if not model.use_no_graph_model}
    # A run of format 1 cannot rank an item that nobody has acted on.
    can_rank_new_items = all(model.calibrated_model.time_to_event for model in main_predictors.values())
    entities = ENTITIES if can_rank_new_items else ENTITIES[:1]
    return WindowOutcome(
        adoption_counts=np.bincount(age_groups[window.actual_pairs >> 32], minlength=len(ITEM_AGE_GROUPS)),
        lists=outcomes,
        user_lists=evaluate_user_lists(main_predictors, window, baselines) if with_user_lists else None,
        cold_start={entity: evaluate_cold_start(main_predictors, window, entity) for entity in entities},
    )


def _compute_list_metrics(windows: Sequence[WindowOutcome], model_name: str, list_size: int) -> Metrics:
    """Return the entry of `lists` for the first `list_size` rows of each window's global lists."""
    hit_users = {}
    hit_age_groups = {}
    for name in windows[0].lists:
        heads = [[column[:list_size] for column in window.lists[name]] for window in windows]
        rows = ListOutcome(*map(np.concatenate, zip(*heads, strict=True)))
        hit_users[name] = rows.user[rows.is_hit]
        hit_age_groups[name] = rows.item_age_group[rows.is_hit]
    adoption_counts = np.sum([window.adoption_counts for window in windows], axis=0)
    by_item_age = {}
    for index, group in enumerate(ITEM_AGE_GROUPS):
        group_users = {name: users[hit_age_groups[name] == index] for name, users in hit_users.items()}
        by_item_age[group] = {"adoptions": adoption_counts[index], **compare_hit_counts(group_users, model_name)}
    return to_json_value(
        {
            "top": list_size,
            **compare_hit_counts(hit_users, model_name),
            "promised": sum(window.lists[model_name].probability[:list_size].sum() for window in windows),
            "adoptions": adoption_counts.sum(),
            "moments": len(windows),
            "by_item_age": by_item_age,
        }
    )
