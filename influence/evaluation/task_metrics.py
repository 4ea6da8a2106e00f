"""Compute the metrics of a task's test instances from a model's logits, as a JSON-compatible dictionary.

An *instance* is a labeled (user, item, time) query. Under the *forecast* protocol, the label says whether the user
adopts the item within the horizon, a fixed duration after that time, and instances are a weighted sample. A user is
*exposed* to an item if a followee has adopted it. The *paper* protocol is unweighted binary classification with a
decision threshold. Times are in ticks, the log's integer unit.
"""

import numpy as np

from influence.data.first_seen import get_first_times
from influence.data.row_counts import count_rows_between
from influence.evaluation.metrics import (
    Ranking,
    compute_curves,
    compute_summary_metrics,
    compute_threshold_metrics,
    compute_within_group_auc,
    to_json_value,
)
from influence.runtime import map_in_parallel
from influence.tasks.base import Metrics, Task
from influence.tasks.forecast import ForecastTask
from influence.tasks.instances import ARRIVAL_STRATA, Instances, Split, Stratum
from influence.tasks.sampling import get_headline_strata

# Recall and precision are reported for these top fractions of the ranking. The key is the metric name's suffix.
TOP_FRACTIONS = {"0.1pct": 0.001, "1pct": 0.01, "10pct": 0.1}


def compute_task_metrics(
    task: Task, logit: np.ndarray, threshold: float, no_graph_logit: np.ndarray | None, last_training_time: int
) -> Metrics:
    """Return the metrics of the task's protocol.

    Args:
        task: The task that holds the test instances.
        logit: The model's calibrated logits for `task.test_rows`.
        threshold: The logit from which an instance counts as predicted positive, under the paper protocol.
        no_graph_logit: The logits for the same rows of the baseline that does not read the follower graph, if the
            run has one.
        last_training_time: The time of the model's last training instance.
    """
    if isinstance(task, ForecastTask):
        return compute_forecast_metrics(task, logit, no_graph_logit, last_training_time)
    return compute_paper_metrics(task, logit, threshold)


def compute_forecast_metrics(
    task: ForecastTask, logit: np.ndarray, no_graph_logit: np.ndarray | None, last_training_time: int
) -> Metrics:
    """Compute the weighted metrics of the test instances in the strata of `get_headline_strata`.

    The arguments are those of `compute_task_metrics`.

    Returns:
        The summary metrics, the curves, recall and precision at `TOP_FRACTIONS`, and:

        - `same_item_auc`: the AUC of each positive against only the negatives with the same item and time.
        - `no_graph_auc` and `network_lift`: with a graph, the baseline's AUC, and the model's AUC minus that.
        - `coverage`: with a graph, the fraction of all adoptions that are by exposed users.
        - `candidates`: the mean number of (user, item) pairs in those strata at a forecast time.
        - `slices`: the summary metrics of subgroups, one of which is the unexposed instances.
        - `period`: the start and end of the test period.
    """
    instances = task.instances.take(task.test_rows)
    is_headline_test = (instances.split == Split.TEST) & instances.is_in_strata(*get_headline_strata(task.tables))
    headline = instances.take(is_headline_test)
    headline_logit = logit[is_headline_test]
    no_graph_ranking = None if no_graph_logit is None else Ranking(no_graph_logit[is_headline_test], headline)
    same_item_aucs = _compute_same_item_aucs(logit, instances, is_headline_test)
    has_negatives = ~np.isnan(same_item_aucs)
    compared_rows = np.flatnonzero(headline.label)[has_negatives]
    same_item_aucs = same_item_aucs[has_negatives]

    def compute_extra_metrics(ranking: Ranking, multiplicity: np.ndarray) -> dict[str, float]:
        compared_multiplicity = multiplicity[compared_rows]
        metrics = {"same_item_auc": same_item_aucs @ compared_multiplicity / compared_multiplicity.sum()}
        recalls, precisions = ranking.compute_top_recall_precision(list(TOP_FRACTIONS.values()), multiplicity)
        for suffix, recall, precision in zip(TOP_FRACTIONS, recalls, precisions, strict=True):
            metrics[f"recall_at_{suffix}"] = recall
            metrics[f"precision_at_{suffix}"] = precision
        if no_graph_ranking is not None:
            metrics["no_graph_auc"] = no_graph_ranking.compute_auc(multiplicity)
            metrics["network_lift"] = ranking.compute_auc(multiplicity) - metrics["no_graph_auc"]
        return metrics

    metrics = compute_summary_metrics(headline_logit, headline, task.options.seed, compute_extra_metrics)
    metrics |= compute_curves(headline_logit, headline)
    forecast_times = task.test_forecast_times
    if no_graph_ranking is not None:
        lift_low, lift_high = metrics["intervals"]["network_lift"]
        metrics["network_lift"] = {"auc": metrics["network_lift"], "low": lift_low, "high": lift_high}
        adoption_count = count_rows_between(task.tables.log.time, forecast_times, forecast_times + task.horizon).sum()
        exposed_adoption_count = headline.weight @ (headline.label & headline.exposed_mask)
        metrics["coverage"] = min(exposed_adoption_count / max(adoption_count, 1), 1)
    format_time = task.tables.time_encoding.format_time
    metrics |= {
        "candidates": headline.weight.sum() / len(forecast_times),
        "slices": _compute_slice_metrics(task, logit, instances, is_headline_test, last_training_time),
        "period": [format_time(forecast_times[0]), format_time(forecast_times[-1] + task.horizon)],
    }
    return to_json_value(metrics)


def compute_paper_metrics(task: Task, logit: np.ndarray, threshold: float) -> Metrics:
    """Return the summary metrics and curves of the test instances, and precision, recall and F1 at `threshold`."""
    instances = task.instances.take(task.test_rows)
    return to_json_value(
        compute_summary_metrics(logit, instances, task.options.seed)
        | compute_threshold_metrics(logit, instances, threshold)
        | compute_curves(logit, instances)
    )


def _compute_same_item_aucs(logit: np.ndarray, instances: Instances, is_headline_test: np.ndarray) -> np.ndarray:
    """Return each headline positive's AUC against the `SAME_ITEM` negatives of its item and time, or NaN if none."""
    is_compared = (is_headline_test & instances.label) | (instances.split == Split.SAME_ITEM)
    item_and_time = np.column_stack([instances.item, instances.time])[is_compared]
    group = np.unique(item_and_time, axis=0, return_inverse=True)[1]
    return compute_within_group_auc(logit[is_compared], instances.label[is_compared], group)


def _compute_slice_metrics(
    task: ForecastTask, logit: np.ndarray, instances: Instances, is_headline_test: np.ndarray, last_training_time: int
) -> dict[str, Metrics]:
    """Return the summary metrics of each subgroup of the test instances."""
    log = task.tables.log
    first_action_time = get_first_times(log.user_offsets, log.user_time)[instances.user]
    is_test = instances.split == Split.TEST
    masks = {
        # These users' first actions are after the last training label's window.
        "new_users": is_headline_test & (first_action_time > last_training_time + task.horizon),
        "no_history": is_headline_test & (first_action_time > instances.time),
        "with_history": is_headline_test & (first_action_time <= instances.time),
        "arrivals": is_test & instances.is_in_strata(*ARRIVAL_STRATA),
        "new_items": is_test & instances.is_in_strata(Stratum.LAUNCH),
    }
    if task.tables.has_graph:
        masks["unexposed"] = is_test & instances.is_in_strata(Stratum.UNEXPOSED)
    if task.tables.repeats:
        masks["repeats"] = is_test & instances.is_in_strata(Stratum.REPEAT)
        masks["new_pairs"] = is_test & instances.is_in_strata(Stratum.UNEXPOSED, Stratum.EXPOSED)
    summaries = map_in_parallel(
        lambda mask: compute_summary_metrics(logit[mask], instances.take(mask), task.options.seed), [*masks.values()]
    )
    return dict(zip(masks, summaries, strict=True))
