"""Rolling-origin backtest: for each of several periods, train on the log before it and evaluate on the period.

A list is the top K (user, item) pairs at one forecast time, judged by the adoptions within the horizon after it.
The network lift is a model's AUC minus that of the `no-graph` model, which reads no graph features.
Tables without a graph have neither.
"""

import logging
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from influence.data.tables import Tables
from influence.errors import OptionError, ValidationError
from influence.evaluation.activity import summarize_activity
from influence.evaluation.holdout import evaluate_run
from influence.evaluation.list_evaluation import (
    WindowOutcome,
    evaluate_windows,
    select_forecast_times,
    summarize_windows,
)
from influence.evaluation.metrics import combine_intervals, to_json_value
from influence.inference.predictor import Predictor
from influence.options import Options
from influence.tasks.base import Metrics
from influence.tasks.forecast import ForecastTask
from influence.training.fitting import Fitter
from influence.validation.horizons import parse_horizon
from influence.validation.timeline import find_log_span
from influence.validation.validate import validate_tables

logger = logging.getLogger("influence")
EVALUATED_FRACTION = 0.4  # The periods cover this fraction of the events, the latest ones.
FORECAST_TIME_COUNT = 8  # divided among the periods, subject to the minimum below
MIN_FORECAST_TIMES_PER_PERIOD = 3
AVERAGED_METRICS = ("auc", "same_item_auc", "calibration")


def run_backtest(
    tables: Tables,
    models: Sequence[Options],
    period_count: int,
    list_sizes: Sequence[int],
    per_user: int | None,
    device: str,
) -> Metrics:
    """Backtest each of `models`.

    Args:
        tables: The whole log.
        models: The options of one or more distinct models. The first sets the horizon and the sampling.
        period_count: The number of periods.
        list_sizes: The values of K.
        per_user: The maximum number of rows per user in a list.
        device: Where networks are trained.

    Returns:
        The first model's metrics, with every model's under `models`. docs/evaluating.md defines the keys.

    Raises:
        OptionError: If there is no horizon.
        ValidationError: If the tables are invalid, or too short for the periods.
    """
    options = models[0]
    if options.horizon is None:
        raise OptionError("a backtest needs to know how far ahead to look: give `horizon`, such as 1h or 30d")
    horizon = parse_horizon(tables, options.horizon)
    tables = validate_tables(tables, horizon).require_valid()
    format_time = tables.time_encoding.format_time
    periods = list(pairwise(_find_period_boundaries(tables, horizon, period_count)))
    # A test needs fewer instances than training. 1000 is the minimum that the option allows.
    test_options = options.apply_overrides({"max_instances": max(options.max_instances // 4, 1000)})
    times_per_period = max(MIN_FORECAST_TIMES_PER_PERIOD, FORECAST_TIME_COUNT // period_count)

    list_outcomes: list[list[WindowOutcome]] = []  # per period and forecast time
    evaluations: dict[str, list[Metrics]] = {model.model: [] for model in models}  # per model and period
    for number, (start, end) in enumerate(periods, 1):
        logger.info("period %d of %d: training on the log up to %s", number, period_count, format_time(start))
        fitter = Fitter(ForecastTask.from_tables(tables, options, until=start), device)
        runs = {model.model: fitter.train_run(model, evaluate=False) for model in models}
        test_task = ForecastTask.from_tables(tables, test_options, after=start, horizon=horizon, until=end)
        last_training_time = start - horizon  # The label of a later instance would depend on the test period.
        for name, run in runs.items():
            predictor = Predictor(run, test_task.tables)
            evaluations[name].append(evaluate_run(predictor, test_task, last_training_time, with_lists=False))
        predictors = {name: Predictor(run, tables) for name, run in runs.items()}
        if "no-graph" not in predictors and runs[options.model].no_graph_model:
            predictors["no-graph"] = Predictor(runs[options.model], tables, use_no_graph_model=True)
        times = select_forecast_times(test_task.test_forecast_times, horizon, times_per_period)
        list_outcomes.append(evaluate_windows(predictors, times, max(list_sizes), per_user))

    spans = [[format_time(start), format_time(end)] for start, end in periods]
    settings = {"model": options.model, "horizon": options.horizon, "per_user": per_user, "spans": spans}
    results = {
        name: _summarize_model(name, evaluations[name], list_outcomes, list_sizes, options.seed) for name in evaluations
    }
    return settings | results[options.model] | {"models": results, "activity": summarize_activity(tables, horizon)}


def _find_period_boundaries(tables: Tables, horizon: int, period_count: int) -> list[int]:
    """Return `period_count` + 1 times that divide the end of the log into periods with equal numbers of events."""
    start, end = find_log_span(tables, horizon)
    times = tables.events.time[: np.searchsorted(tables.events.time, end, "right")]
    if period_count * horizon <= end - start:
        rows = np.linspace((1 - EVALUATED_FRACTION) * len(times), len(times) - 1, period_count + 1)
        boundaries = times[rows.astype(np.int64)]
        if (np.diff(boundaries) >= horizon).all():
            return boundaries.tolist()
    raise ValidationError(
        f"the latest {EVALUATED_FRACTION:.0%} of the log's adoptions do not hold {period_count} periods of a "
        "whole horizon each: give fewer `periods`, a shorter `horizon` or a longer log"
    )


def _summarize_model(
    name: str,
    evaluations: list[Metrics],
    list_outcomes: list[list[WindowOutcome]],
    list_sizes: Sequence[int],
    seed: int,
) -> Metrics:
    """Return one model's list metrics over all periods, the means of its other metrics, and each period's metrics.

    `intervals` cover the sampling error within these periods, and `ranges` hold the lowest and the highest period.
    """
    has_graph = "network_lift" in evaluations[0]
    periods = []
    for evaluation, outcomes in zip(evaluations, list_outcomes, strict=True):
        period = {key: evaluation[key] for key in (*AVERAGED_METRICS, "period")}
        if has_graph:
            period["network_lift"] = evaluation["network_lift"]["auc"]
        periods.append(period | summarize_windows(outcomes, name, list_sizes, seed))

    summary = summarize_windows(list(chain.from_iterable(list_outcomes)), name, list_sizes, seed)
    if evaluations[0].get("repeats"):
        summary["repeats"] = True
    intervals = {}
    ranges = {}
    for key in (*AVERAGED_METRICS, "network_lift") if has_graph else AVERAGED_METRICS:
        estimates = np.array([period[key] for period in periods], float)
        period_intervals = np.array([evaluation["intervals"][key] for evaluation in evaluations], float)
        summary[key] = estimates.mean()
        intervals[key] = combine_intervals(estimates, period_intervals)
        ranges[key] = [estimates.min(), estimates.max()]
    if has_graph:
        low, high = intervals["network_lift"]
        summary["network_lift"] = {"auc": summary["network_lift"], "low": low, "high": high}
    return to_json_value(summary | {"intervals": intervals, "ranges": ranges, "periods": periods})
