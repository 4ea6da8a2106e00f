"""The stages of training, each a function of explicit inputs. `fitting` declares which of them a run needs."""

import logging
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from scipy.special import log_expit, logsumexp

from influence.calibration.scaling import Calibration
from influence.calibration.seasonality import HOURS_PER_DAY, convert_to_activity_time, fit_weekly_profile
from influence.calibration.time_to_event import TimeToEventModel
from influence.data.queries import Queries
from influence.data.time_grid import get_ticks_per_day
from influence.evaluation.holdout import evaluate_run
from influence.evaluation.metrics import find_best_threshold, to_json_value
from influence.evaluation.permutation_importance import compute_permutation_importance
from influence.evaluation.task_metrics import compute_task_metrics
from influence.features.history import HistoryInputs
from influence.inference.predictor import Predictor
from influence.models.base import Model, Trainer
from influence.models.inputs import GraphInputs, ModelInputs
from influence.models.registry import create_model
from influence.models.tabular.cascade_size import CascadeSizeModel
from influence.options import Options
from influence.persistence.run import CalibratedModel, Run
from influence.preprocessing.node_features import NodeFeatures
from influence.tasks.base import Metrics, Task
from influence.tasks.instances import ARRIVAL_STRATA, UNCONDITIONAL_STRATA, Instances, Split, Stratum
from influence.tasks.sampling import get_headline_strata
from influence.tasks.target import get_target
from influence.training.cascade_size import fit_cascade_size_model
from influence.training.examples import ExampleBuilder
from influence.training.trainer import TrainingLoop
from influence.validation.timeline import get_times_until

logger = logging.getLogger("influence")
MAX_TIME_TO_EVENT_ROWS = 60_000  # positive instances that the time-to-event model is fitted to
MAX_PRELIMINARY_TIME_TO_EVENT_ROWS = 15_000  # before the refit, since the test forecasts whole horizons
MIN_ARRIVAL_POSITIVES = 30  # with fewer in a split, the training split's arrivals help to calibrate
MAX_ANONYMOUS_EVENTS = 200_000  # latest events, whose items are scored for an anonymous user
MAX_IMPORTANCE_ROWS = 15_000  # test instances that permutation importance is computed on


@dataclass(frozen=True)
class FitResult:
    """The result of fitting or refitting a model."""

    calibrated_model: CalibratedModel
    learning_curve: list[list[float]]  # the training and validation loss of each epoch
    threshold: float  # the calibrated logit with the best F1 on the validation split


def build_node_features(task: Task) -> NodeFeatures:
    """Compute the embedding and vertex features of the graph at the task's snapshot time.

    Args:
        task: A task with tables.

    Returns:
        The node features that ego networks are annotated with.
    """
    assert task.tables is not None
    logger.info("embedding the graph")
    return NodeFeatures.from_tables(task.tables, task.snapshot_time, task.options)


def fit_size_model(task: Task, trainer: Trainer) -> CascadeSizeModel:
    """Fit the model of how many users adopt an item within the horizon.

    Args:
        task: A task with a horizon.
        trainer: Trains the model's network.

    Returns:
        The fitted model.
    """
    return CascadeSizeModel(**fit_cascade_size_model(task, trainer))


def fit_model(
    examples: ExampleBuilder, options: Options, device: str, trainer: TrainingLoop, reference: FitResult | None = None
) -> FitResult:
    """Train on the training split. Stop early, calibrate and choose the threshold on the validation split.

    Args:
        examples: Builds the examples of the task.
        options: The model's name and hyperparameters.
        device: The torch device to train on.
        trainer: Trains the model's network, and records its learning curve.
        reference: The fitted `no-graph` model, if the model builds on it.

    Returns:
        The calibrated model, its learning curve and its decision threshold.
    """
    instances = examples.task.instances
    model = create_model(options, device)
    if reference is not None:
        model.set_no_graph_state(reference.calibrated_model.state)

    rows = examples.task.select_training_rows(model.sampling_fractions, model.input_type.uses_ego_networks)
    training_rows = rows[instances.split[rows] == Split.TRAIN]
    stopping_rows = rows[instances.split[rows] == Split.VALID]
    logger.info("%s: training on %s instances", options.model, f"{len(training_rows):,}")
    # A model without history features cannot observe drift in the base rate. It gets the validation split's own rate,
    # so that drift does not trigger early stopping.
    base_rate_rows = training_rows if model.input_type.uses_history else stopping_rows
    stopping_examples = examples.build_examples(model, stopping_rows, base_rate_rows, training=False)
    # The training examples have no variable, so that their memory is freed before calibration.
    model.fit(examples.build_examples(model, training_rows, training_rows, training=True), stopping_examples, trainer)

    validation_rows = _add_rare_arrivals(instances, instances.get_split_rows(Split.VALID))
    validation_instances = instances.take(validation_rows)
    scores = model.predict_logits(examples.build_inputs(model, validation_rows))
    calibration = Calibration.fit(scores, validation_instances)
    logits = calibration.compute_logits(scores, validation_instances.stratum)
    is_headline = validation_instances.is_in_strata(*get_headline_strata(examples.task.tables))
    threshold = find_best_threshold(logits[is_headline], validation_instances.take(is_headline))

    time_to_event = _fit_time_to_event(examples, model, training_rows, MAX_PRELIMINARY_TIME_TO_EVENT_ROWS)
    return FitResult(
        CalibratedModel(options, model.get_state(), calibration, device, time_to_event),
        trainer.learning_curve,
        threshold,
    )


def refit_model(
    examples: ExampleBuilder,
    fitted: FitResult,
    device: str,
    trainer: TrainingLoop,
    reference: FitResult | None = None,
) -> FitResult:
    """Train anew on all splits, for the length that early stopping chose.

    The calibration keeps the slope that was fitted on held-out data. Its level is fitted to the latest instances.

    Args:
        examples: Builds the examples of a task that has `refit_calibration_rows`.
        fitted: The result of `fit_model`.
        device: The torch device to train on.
        trainer: Trains the model's network, and records its learning curve.
        reference: The refitted `no-graph` model, if the model builds on it.

    Returns:
        The refitted model and its learning curve, with the threshold of `fitted`.
    """
    task = examples.task
    latest_rows = task.refit_calibration_rows
    assert latest_rows is not None
    options = fitted.calibrated_model.options
    model = create_model(options, device)
    model.load_state(fitted.calibrated_model.state)
    if reference is not None:
        model.set_no_graph_state(reference.calibrated_model.state)

    logger.info("%s: refitting through the end of the log", options.model)
    rows = task.select_training_rows(model.sampling_fractions, model.input_type.uses_ego_networks)
    base_rate_rows = rows[task.instances.split[rows] == Split.TRAIN] if model.input_type.uses_history else rows
    model.fit(examples.build_examples(model, rows, base_rate_rows, training=True), None, trainer)

    calibration_rows = _add_rare_arrivals(task.instances, latest_rows)
    scores = model.predict_logits(examples.build_inputs(model, calibration_rows))
    calibration = fitted.calibrated_model.calibration.refit_intercepts(scores, task.instances.take(calibration_rows))
    if _has_rare_arrivals(task.instances, latest_rows, Stratum.ANONYMOUS_ARRIVAL):
        calibration = _raise_anonymous_intercept(examples, model, calibration)
    time_to_event = _fit_time_to_event(examples, model, rows, MAX_TIME_TO_EVENT_ROWS)
    scorer = CalibratedModel(options, model.get_state(), calibration, device, time_to_event)
    return FitResult(scorer, trainer.learning_curve, fitted.threshold)


def evaluate_fitted_run(examples: ExampleBuilder, run: Run, with_lists: bool) -> Metrics:
    """Evaluate a run on the test split, as if its log had ended where that split starts.

    Args:
        examples: Builds the inputs of the task.
        run: A run whose models have not been refitted.
        with_lists: Whether to evaluate top-k lists too.

    Returns:
        The test metrics. For a model of history features, `drivers` holds their permutation importance.
    """
    task = examples.task
    instances = task.instances
    model = run.main_model.model
    last_training_time = int(instances.time[instances.split == Split.TRAIN].max())
    if task.tables is None:
        scores = model.predict_logits(examples.build_inputs(model, task.test_rows))
        logits = run.main_model.calibration.compute_logits(scores, instances.stratum[task.test_rows])
        metrics = compute_task_metrics(task, logits, run.threshold, None, last_training_time)
        return metrics | {"tested_on": task.test_identity}

    logger.info("%s: testing", run.options.model)
    end_time = int(task.test_forecast_times[0]) if len(task.test_forecast_times) else run.end_time
    predictor = Predictor(replace(run, end_time=end_time), task.tables)
    metrics = evaluate_run(predictor, task, last_training_time, with_lists)
    if model.input_type.uses_history and not model.input_type.uses_ego_networks:
        test_rows = np.flatnonzero((instances.split == Split.TEST) & instances.is_in_strata(*UNCONDITIONAL_STRATA))
        test_rows = _subsample_rows(test_rows, MAX_IMPORTANCE_ROWS)
        inputs = cast(HistoryInputs, examples.build_inputs(model, test_rows))
        metrics["drivers"] = to_json_value(compute_permutation_importance(model, inputs, instances.take(test_rows)))
    return metrics


def _add_rare_arrivals(instances: Instances, rows: np.ndarray) -> np.ndarray:
    """Return `rows` and the training instances of each stratum of arrivals that has too few positives in `rows`."""
    for stratum in ARRIVAL_STRATA:
        if _has_rare_arrivals(instances, rows, stratum):
            rows = np.union1d(rows, np.flatnonzero((instances.stratum == stratum) & (instances.split == Split.TRAIN)))
    return rows


def _has_rare_arrivals(instances: Instances, rows: np.ndarray, stratum: Stratum) -> bool:
    return bool(((instances.stratum == stratum) & instances.label)[rows].sum() < MIN_ARRIVAL_POSITIVES)


def _raise_anonymous_intercept(examples: ExampleBuilder, model: Model, calibration: Calibration) -> Calibration:
    """Return a calibration under which an anonymous arrival is expected to act on at least one item.

    If users stopped arriving long ago, the intercept was fitted to other features than those at the end of the log.
    The launched items must hold their share of that one action, which is their share of the known users' actions.
    """
    task = examples.task
    intercept = calibration.intercepts.get(Stratum.ANONYMOUS_ARRIVAL)
    if intercept is None or task.tables is None:
        return calibration
    time = int(task.test_forecast_times[-1])
    positives = task.instances.take((task.instances.split == Split.TEST) & task.instances.label)
    launched_count = positives.weight @ positives.is_in_strata(*UNCONDITIONAL_STRATA)
    min_sum = launched_count / (launched_count + positives.weight @ positives.is_in_strata(Stratum.LAUNCH))
    past_items = task.tables.events.item[: len(get_times_until(task.tables, time))]
    items = np.unique(past_items[-MAX_ANONYMOUS_EVENTS:])
    queries = Queries.from_arrays(np.full(len(items), -1), items, time)
    scores = model.predict_logits(examples.input_builder.build_inputs(model.input_type, task.tables, queries))
    logits = calibration.compute_logits(scores, np.full(len(items), Stratum.ANONYMOUS_ARRIVAL))
    intercept += max(float(np.log(min_sum) - logsumexp(log_expit(logits))), 0)
    return replace(calibration, intercepts=calibration.intercepts | {Stratum.ANONYMOUS_ARRIVAL: intercept})


def _fit_time_to_event(
    examples: ExampleBuilder, model: Model, rows: np.ndarray, max_count: int
) -> TimeToEventModel | None:
    """Fit the delay from forecast time to adoption on the positives among `rows`. Return None without a horizon."""
    task = examples.task
    if not task.horizon or task.tables is None:
        return None
    is_known_positive = task.instances.label & ~task.instances.is_in_strata(*ARRIVAL_STRATA)
    positive_rows = _subsample_rows(rows[is_known_positive[rows]], max_count)
    queries = task.instances.queries.take(positive_rows)
    delays = get_target(task.options).compute_delays(task.tables, queries)
    inputs: ModelInputs = GraphInputs(task.tables, queries)
    if model.input_type.uses_history:
        inputs = examples.build_inputs(model, positive_rows)
    ticks_per_day = get_ticks_per_day(task.tables.time_encoding)
    time_step = np.gcd.reduce(delays, keepdims=True)
    profile = np.empty(0)
    if time_step < ticks_per_day // HOURS_PER_DAY:  # Coarser times cannot show the hours of activity.
        profile = fit_weekly_profile(get_times_until(task.tables, int(queries.time.max())), ticks_per_day)
    delays = convert_to_activity_time(profile, ticks_per_day, queries.time, delays, task.horizon).clip(1)
    return replace(TimeToEventModel.fit(inputs, delays, task.horizon), time_step=time_step, weekly_profile=profile)


def _subsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    stride = len(rows) // max_count + 1
    return rows[::stride]
