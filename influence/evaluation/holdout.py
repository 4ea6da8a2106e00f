"""Evaluate a run (a trained model with its options and calibration) on held-out data.

The input is a predictor and a task, which holds the labeled test instances. The output is the dictionary of metrics
that a run stores and that `evaluate` returns.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from influence.evaluation.activity import summarize_activity
from influence.evaluation.list_evaluation import evaluate_test_lists
from influence.evaluation.task_metrics import compute_task_metrics
from influence.inference.predictor import Predictor
from influence.tasks.base import Metrics, Task


def evaluate_run(predictor: Predictor, task: Task, last_training_time: int, with_lists: bool = True) -> Metrics:
    """Score the task's test instances through the same code path as `predict`, and compute their metrics.

    Args:
        predictor: The run and the tables that it reads.
        task: A task whose test instances the run was not trained on.
        last_training_time: The time of the last training instance, in ticks (the log's integer time unit).
        with_lists: Whether to also evaluate top-K lists of (user, item) pairs, if the task has forecast times.

    Returns:
        The metrics of the task's protocol, the identity of the test data in `tested_on`, and with lists
        their metrics and the log's `activity`.
    """
    run = predictor.run
    queries = task.instances.queries.take(task.test_rows)
    logits = np.zeros(len(queries.user))
    no_graph_logits = logits.copy() if run.no_graph_model else None
    no_graph_predictor = replace(predictor, use_no_graph_model=True)
    for _, rows in predictor.split_by_history(queries.time):  # so that both models share each adjusted history
        logits[rows] = _compute_logit(predictor.predict_queries(queries.take(rows)).probability)
        if no_graph_logits is not None:
            no_graph_logits[rows] = _compute_logit(no_graph_predictor.predict_queries(queries.take(rows)).probability)
    # The threshold is rounded and clipped as the scores are, so that a score equal to it stays equal.
    threshold = float(_compute_logit(expit(run.threshold)))
    metrics = compute_task_metrics(task, logits, threshold, no_graph_logits, last_training_time)
    metrics["tested_on"] = task.test_identity
    if predictor.tables.repeats:
        metrics["repeats"] = True
    if with_lists and len(task.test_forecast_times):
        metrics |= evaluate_test_lists(predictor, task.test_forecast_times)
        metrics["activity"] = summarize_activity(predictor.tables, run.horizon)
    return metrics


def _compute_logit(probability: np.ndarray) -> np.ndarray:
    """Return finite logits, also for probabilities of 0 and 1."""
    return logit(np.clip(probability, 1e-300, 1 - 1e-15))
