"""Choosing the forecast time, and checking that the log up to that time supports a forecast.

A forecast covers one horizon from the forecast time; both are in ticks, the log's integer unit. A run is a trained
model, and an adoption is a user's first target action on an item.
"""

import logging
from typing import Any

import numpy as np

from influence.data.constants import MAX_TIME, MIN_TIME
from influence.data.tables import Tables
from influence.errors import OptionError, ValidationError
from influence.validation.gap_detection import estimate_missing_rows
from influence.validation.horizons import parse_horizon
from influence.validation.reference import TrainingReference
from influence.validation.report import ValidationReport
from influence.validation.timeline import (
    find_complete_until,
    find_last_action_time,
    find_log_span,
    get_resolution,
    get_times_until,
    select_action_type,
    validate_edge_end_times,
)

logger = logging.getLogger("influence")
MIN_STOPPED_ROWS = 24  # missing rows from which an action type counts as having stopped
ABSENT_TYPE_HORIZONS = 8  # a model has learned to do without a type that stopped this long before its data ended


def resolve_forecast_time(
    reference: TrainingReference, report: ValidationReport, at: Any = None, max_staleness: Any = None
) -> int:
    """Return the validated forecast time in ticks. Rows after `at` affect no error or warning.

    Args:
        reference: The run's training data.
        report: The validated tables.
        at: The requested forecast time, or None for the end of the log.
        max_staleness: The longest allowed duration from the log's end to `at`, or to the present if `at` is None.

    Raises:
        OptionError: If `at` precedes the log, or `max_staleness` needs `at` because the times are not dates.
        ValidationError: If the log is stale, or `validate_query_times` rejects the time.
    """
    tables = report.tables
    encoding = tables.time_encoding
    source = tables.source_names["actions"]
    horizon = reference.horizon
    until = MAX_TIME if at is None else encoding.parse_time(at)
    if until < tables.events.time[0]:
        raise OptionError(
            f"`at` is {at}, before {source} starts at {encoding.format_time(tables.events.time[0])}: give a later time"
        )
    log_end = find_last_action_time(tables, horizon, until)
    time = log_end if at is None else until
    if max_staleness is not None:
        _validate_staleness(tables, log_end, None if at is None else time, max_staleness)
    validate_query_times(reference, report, np.array([time]))

    complete_until = find_complete_until(tables, horizon, np.array([time]))[0] if horizon else time
    if complete_until < time:
        logger.warning("%s looks complete only up to %s", source, encoding.format_time(complete_until))
    elif time - log_end > horizon:
        gap = encoding.format_duration(time - log_end)
        logger.warning("%s ends %s before `at`: everyone is taken to have been idle", source, gap)
    if time < reference.end:
        training_end = encoding.format_time(reference.end)
        logger.warning("the run has learned from data up to %s, so this is no test of it", training_end)
    logger.info("as of %s", encoding.format_time(time))
    return time


def validate_query_times(reference: TrainingReference, report: ValidationReport, times: np.ndarray) -> None:
    """Raise `ValidationError` if the rows up to the first or the last of `times` cannot support a forecast then.

    A time can be invalid only at the start of a retention window or at the end of the log, so no other is checked.
    """
    tables = report.tables
    times = times[times >= tables.events.time[0]]
    for time in np.unique([times.min(), times.max()]).tolist() if len(times) else []:
        if reference.horizon:
            _validate_action_types(tables, reference, time)
            _validate_retention_window(reference, report, time)
        if time > tables.events.time[-1]:
            validate_edge_end_times(tables, time)


def _validate_staleness(tables: Tables, log_end: int, at: int | None, max_staleness: Any) -> None:
    """Raise `ValidationError` if `log_end` is more than `max_staleness` before `at`, or else before the present."""
    encoding = tables.time_encoding
    source = tables.source_names["actions"]
    now = encoding.get_current_tick() if at is None else at
    if now is None:
        raise OptionError(f"the times in {source} are not dates or Unix times, so `max_staleness` needs `at`: give it")
    staleness = now - log_end
    if staleness > parse_horizon(tables, max_staleness):
        raise ValidationError(
            f"{source} is stale: it ends at {encoding.format_time(log_end)}, {encoding.format_duration(staleness)} "
            f"before {'now' if at is None else '`at`'}, and `max_staleness` is {max_staleness}. Export it again"
        )


def _validate_retention_window(reference: TrainingReference, report: ValidationReport, time: int) -> None:
    """Raise `ValidationError` if the log is truncated to a window under half as long as the training log."""
    if not report.is_truncated:
        return
    tables = report.tables
    encoding = tables.time_encoding
    start, end = find_log_span(tables, reference.horizon, warn=False, until=time)
    training_length = reference.end - int(reference.sample.time[0])
    min_length = training_length // 2
    if end - start < min_length:
        raise ValidationError(
            f"{tables.source_names['actions']} is cut to a recent window, from {encoding.format_time(start)}, too "
            f"short for the history that the run reads: export at least {encoding.format_duration(min_length)} before "
            "the forecast time, or train a new run on such a window"
        )


def _validate_action_types(tables: Tables, reference: TrainingReference, time: int) -> None:
    """Raise `ValidationError` if the adoptions, or a type that the run reads, stop while other actions continue.

    A closure stops every type. One type alone stops if it was renamed or exported earlier than the others.
    """
    if tables.activity is None:
        return
    horizon = reference.horizon
    _, last_event = find_log_span(tables, horizon, warn=False, until=time)
    last_action = find_last_action_time(tables, horizon, time, warn=False)
    _reject_early_stop(
        tables, horizon, last_event, last_action, f"the adoptions in {tables.source_names['actions']} stop"
    )
    for action_type in reference.required_inputs.action_types if reference.required_inputs else []:
        training_times = reference.sample.get_activity_times(action_type)
        if training_times.max(initial=MIN_TIME) < min(reference.end, last_event) - ABSENT_TYPE_HORIZONS * horizon:
            continue
        typed_tables = select_action_type(tables, action_type)
        if len(times := get_times_until(typed_tables, last_event)):
            _reject_early_stop(
                typed_tables, horizon, times[-1], last_event, f"{typed_tables.source_names['actions']} stops"
            )


def _reject_early_stop(tables: Tables, horizon: int, last_time: int, end: int, subject: str) -> None:
    """Raise `ValidationError` if the events of `tables` stop at `last_time`, and many more were expected by `end`."""
    missing_count = estimate_missing_rows(
        tables.events.time, np.array([last_time]), np.array([end]), get_resolution(tables, horizon)
    )[0]
    if missing_count >= MIN_STOPPED_ROWS and end - last_time >= horizon // 4:
        encoding = tables.time_encoding
        raise ValidationError(
            f"{subject} at {encoding.format_time(last_time)}, {encoding.format_duration(end - last_time)} before the "
            "other actions do: export them to the end under the same name, or forecast with `at` up to then"
        )
