"""`validate`: the errors, anomalies and profile of tables, without training or writing anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from influence.data.reading import read_tables
from influence.data.tables import Tables
from influence.errors import InputError, OptionError
from influence.forecaster import ColumnOption, Duration, Forecaster, StrPath, build_read_arguments
from influence.io.sources import TableSource
from influence.options import Options, normalize_option_value, validate_column_mapping
from influence.persistence.run_store import load_run
from influence.reporting.results import ValidationResult
from influence.runtime import use_threads
from influence.tasks.forecast_times import list_window_starts
from influence.validation.anomalies import find_anomalies
from influence.validation.horizons import parse_horizon
from influence.validation.profile import build_advice, build_profile, encode_time, suggest_horizon
from influence.validation.report import Finding, ValidationReport
from influence.validation.validate import validate_tables


def validate(
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    run: Forecaster | StrPath | None = None,
    horizon: Duration | None = None,
    max_staleness: Duration | None = None,
    repeats: bool | None = None,
    undirected: bool | None = None,
    action: str | Sequence[str] | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    threads: int | None = None,
) -> ValidationResult:
    """Find the errors and anomalies of tables, and profile them. A table that cannot be read is one of the errors.

    The keywords that are not listed here are those of `fit`.

    Args:
        follows: The edges, if any, with the columns `follower` and `followee`.
        actions: The action log, with the columns `user`, `item` and `time`.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        run: A trained model or its directory. The errors are then those of its `predict`.
        horizon: The horizon to check for. The default is the run's, or else one that suits the log.
        max_staleness: With `run`, report an error if the log ends longer ago than this.
        model: With a run of a user's own model, its `module:Class`.

    Returns:
        JSON values. `errors` and `anomalies` are lists whose entries have a `code`, a `message` and any `start` and
        `end`. `profile` is empty if the tables cannot be read, and `advice` is a list of sentences.

    Raises:
        InputError: If `actions` is missing, an option is invalid or `run` cannot be loaded.
    """
    if actions is None:
        raise OptionError("the action log is missing: give `actions`")
    validate_column_mapping(column)
    arguments: dict[str, Any] = {"repeats": repeats, "undirected": undirected, "action": action}
    arguments |= {"column": column, "time_unit": time_unit, "date_format": date_format, "encoding": encoding}
    with use_threads(threads):
        forecaster = None
        if run is not None:
            forecaster = run if isinstance(run, Forecaster) else Forecaster(load_run(run, model))
            forecaster = forecaster.configure(model=model, threads=threads)
            _validate_run_options(forecaster, arguments)
            read_arguments = build_read_arguments(forecaster.run, arguments)
        elif max_staleness is not None or model is not None:
            raise OptionError("`max_staleness` and `model` apply to a trained run: give `run`")
        else:
            read_arguments = Options.from_arguments(arguments).read_arguments
        try:
            tables = read_tables(follows, actions, users, items, **read_arguments)
        except InputError as error:
            errors = [{"code": "unreadable_table", "message": str(error)}]
            return ValidationResult(errors=errors, anomalies=[], profile={}, advice=[])
        if forecaster is not None:
            report, horizon_ticks = _validate_for_prediction(tables, forecaster, horizon, max_staleness)
        else:
            report, horizon_ticks = _validate_for_training(tables, horizon)
        profile = build_profile(tables, horizon_ticks)
        anomalies = report.anomalies + find_anomalies(report.tables, horizon_ticks)
    return ValidationResult(
        errors=[_serialize_finding(error, tables) for error in report.errors],
        anomalies=[_serialize_finding(anomaly, tables) for anomaly in anomalies],
        profile=profile,
        advice=[] if forecaster is not None else build_advice(tables, profile, has_horizon=horizon is not None),
    )


def _validate_run_options(forecaster: Forecaster, arguments: dict[str, Any]) -> None:
    """Raise `InputError` if the run cannot predict from tables, or `arguments` change an option that it fixes."""
    forecaster.run.validate_usable()
    options = forecaster.options.apply_overrides(arguments)
    for name in ("repeats", "undirected", "action"):
        if getattr(options, name) != getattr(forecaster.options, name):
            raise OptionError(f"`{name}` differs from the run's, which applies: drop it")


def _validate_for_training(tables: Tables, horizon: Duration | None) -> tuple[ValidationReport, int]:
    """Return the report, and the horizon in ticks: `horizon`, or a suggested one if that is None or invalid."""
    horizon_ticks = suggest_horizon(tables)
    horizon_report = ValidationReport(tables)
    if horizon is not None:
        with horizon_report.record_errors("horizon"):
            horizon_ticks = parse_horizon(tables, normalize_option_value("horizon", horizon))
    report = validate_tables(tables, horizon_ticks)
    report.errors = report.errors or horizon_report.errors
    if not report.errors:
        with report.record_errors("horizon"):
            list_window_starts(report.tables, horizon_ticks, None, np.random.default_rng(0))
    return report, horizon_ticks


def _validate_for_prediction(
    tables: Tables, forecaster: Forecaster, horizon: Duration | None, max_staleness: Duration | None
) -> tuple[ValidationReport, int]:
    """Return the report, and the run's horizon in ticks. A run of the paper's protocol gets a suggested one."""
    run = forecaster.run
    report = validate_tables(tables, run.horizon, run.get_training_reference())
    if not report.errors:
        with report.record_errors("forecast"):
            user = tables.users.ids[int(tables.log.user[0])]
            forecaster.predict(tables, user=user, top=1, reasons=False, horizon=horizon, max_staleness=max_staleness)
    return report, run.horizon or suggest_horizon(tables)


def _serialize_finding(finding: Finding, tables: Tables) -> dict[str, Any]:
    ticks = {"start": finding.start, "end": finding.end}
    times = {name: encode_time(tables.time_encoding, tick) for name, tick in ticks.items() if tick is not None}
    return {"code": finding.code, "message": finding.message} | times
