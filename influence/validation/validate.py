"""The one entry point through which training, evaluation and prediction validate tables.

It checks the action timestamps. Given a run (a trained model with its metadata), it also checks that the tables are a
later export of the run's training data: the same ids, time unit and columns, and no lost rows. That comparison uses a
stored sample of the training rows. Ticks are the log's integer time unit.
"""

from dataclasses import replace

from influence.data.tables import ENTITIES, Tables
from influence.validation.action_compatibility import (
    find_truncated_items,
    validate_sampled_events,
    validate_sampled_inputs,
)
from influence.validation.edge_compatibility import (
    conform_graph,
    requires_compact_graph,
    validate_sampled_edges,
    validate_user_overlap,
)
from influence.validation.new_rows import validate_new_ids
from influence.validation.normalization import normalize_timestamps, validate_timestamps
from influence.validation.reference import TrainingReference
from influence.validation.report import ValidationReport
from influence.validation.required_inputs import validate_required_inputs
from influence.validation.timeline import find_log_span


def validate_tables(
    tables: Tables,
    horizon: int,
    reference: TrainingReference | None = None,
    *,
    skip_actions: bool = False,
    skip_edges: bool = False,
) -> ValidationReport:
    """Check tables and build a repaired copy. The input is not modified, and nothing is logged or raised.

    Args:
        tables: The tables as they were read.
        horizon: The forecast horizon in ticks. 0 skips the timestamp checks, for the DeepInf paper's protocol,
            which reads only the order of the actions. With a `reference`, it is that run's horizon.
        reference: The training data of a run that the tables must extend. None when they are the training data.
        skip_actions: Whether the actions and attributes were already compared with `reference`.
        skip_edges: Whether the edges were already compared with `reference`.

    Returns:
        A report with the errors (which make the tables unusable), the anomalies (which were repaired or only deserve a
        warning), and the repaired `tables`, which callers must use instead of the input.
    """
    needs_new_graph = reference is not None and requires_compact_graph(reference, tables.graph)
    if needs_new_graph and not tables.is_compact:
        raise ValueError("`tables` must be compact, because their graph has to be rebuilt for this run")
    report = ValidationReport(tables)
    if reference is not None:
        with report.record_errors("edge_columns"):
            graph = conform_graph(reference.sample, tables, reference.undirected, reference.ignores_edge_times)
            if graph is not tables.graph:
                report.tables = replace(tables, graph=graph) if needs_new_graph else tables.copy_with_graph(graph)
        if not skip_edges:
            with report.record_errors("mismatched_ids"):
                validate_user_overlap(reference.sample, report.tables)
    if horizon:
        with report.record_errors("timestamps"):
            report.tables = normalize_timestamps(report.tables, horizon, report.anomalies)
            validate_timestamps(report.tables, horizon)
    if reference is not None and not report.errors:
        _compare_with_reference(report, reference, skip_actions, skip_edges)
    return report


def _compare_with_reference(
    report: ValidationReport, reference: TrainingReference, skip_actions: bool, skip_edges: bool
) -> None:
    """Add to `report` the ways in which its tables do not extend the run's training data."""
    tables = report.tables
    sample = reference.sample
    start, end = find_log_span(tables, reference.horizon, warn=False)
    if skip_actions:
        report.has_all_training_rows = True  # Callers skip the comparison only for tables that passed it in full.
    else:
        with report.record_errors("lost_actions"):
            has_all_events = validate_sampled_events(sample, tables, reference.horizon, start, end)
            truncated_items = find_truncated_items(sample, tables, reference.horizon, start)
            report.is_truncated = truncated_items is not None
            report.truncated_items = truncated_items or frozenset()
            report.has_all_training_rows = has_all_events and tables.activity is None
    if not skip_edges:
        with report.record_errors("lost_edges"):
            validate_sampled_edges(sample, tables, end)
    if reference.horizon:
        with report.record_errors("mismatched_ids"):
            for entity in ENTITIES:
                validate_new_ids(tables, entity, reference.end, report.anomalies)
    if reference.required_inputs is not None and not skip_actions:
        with report.record_errors("missing_inputs"):
            validate_required_inputs(tables, reference.required_inputs)
            validate_sampled_inputs(sample, tables, reference.required_inputs, reference.horizon)
