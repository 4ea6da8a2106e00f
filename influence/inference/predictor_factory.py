"""Validation of tables for a run, and reuse of predictors between calls."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

from influence.cache import BoundedCache
from influence.data.lineage import Ancestor, InheritedResults, SharedResults
from influence.data.log import MAX_TIME
from influence.data.tables import Tables
from influence.inference.predictor import MAX_DRIFT_WINDOWS, MAX_HISTORY_RESULTS, Predictor, PredictorCaches
from influence.models.inputs import InputType
from influence.persistence.run import Run
from influence.validation.edge_compatibility import requires_compact_graph
from influence.validation.report import ValidationReport
from influence.validation.validate import validate_tables

MAX_CUTOFFS = 2  # per `Tables` object. Each holds a copy of the log.


class PredictorFactory:
    """Builds the predictor of one run for any tables. The same tables are validated only once."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._lock = threading.Lock()
        # For each `Tables` object, the predictor or the failed report by the time at which the log was cut.
        self._results: WeakKeyDictionary[Tables, BoundedCache] = WeakKeyDictionary()
        # What appended tables inherit.
        self._has_all_training_rows = SharedResults(1)
        self._drift_totals = SharedResults(MAX_DRIFT_WINDOWS)
        self._histories = SharedResults(MAX_HISTORY_RESULTS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Send no caches to another process."""
        return PredictorFactory, (self.run,)

    def supports_appended(self, tables: Tables) -> bool:
        """Return whether the run can score queries from `tables` without `Tables.compact`."""
        input_type = self.run.main_model.model.input_type
        reads_only_history = input_type is not InputType.GRAPH and not input_type.uses_ego_networks
        return reads_only_history and not requires_compact_graph(self.run.get_training_reference(), tables.graph)

    def get_predictor(self, tables: Tables, until: int = MAX_TIME) -> Predictor:
        """Return a predictor for forecast times up to `until`.

        Rows after `until` cannot make the call fail: if the whole log is invalid, it is cut there and validated again.
        The predictor has the indices of `tables`, unless those are not compact and `supports_appended` is false.

        Raises:
            ValidationError: If the tables are invalid or do not extend the run's training data.
        """
        if not tables.is_compact and not self.supports_appended(tables):
            tables = tables.compact()
        with self._lock:
            results = self._results.setdefault(tables, BoundedCache(1 + MAX_CUTOFFS))
        result = results.get_or_compute(MAX_TIME, lambda: self._validate_whole_log(tables))
        if isinstance(result, ValidationReport) and tables.log.time[0] <= until < tables.last_action_time:
            cut_result = results.get_or_compute(until, lambda: self._validate_cut_log(tables, until))
            if isinstance(cut_result, Predictor):
                return cut_result
        if isinstance(result, ValidationReport):
            result.require_valid()
        assert isinstance(result, Predictor)
        return result

    def _validate_whole_log(self, tables: Tables) -> Predictor | ValidationReport:
        reference = self.run.get_training_reference()
        lineage = (Ancestor(tables.version), *tables.ancestors)
        had_all_rows, ancestor = self._has_all_training_rows.find_result(None, lineage)
        only_later_actions = tables.activity is None and ancestor.first_action_time >= reference.end
        skip_actions = bool(had_all_rows) and only_later_actions and not ancestor.has_new_attributes
        # The result refers to a shallow copy, so that it does not keep its own weak key alive.
        report = validate_tables(
            tables.copy_with_graph(tables.graph),
            reference.horizon,
            reference,
            skip_actions=skip_actions,
            skip_edges=skip_actions and not ancestor.has_new_edges,
        )
        if not report.errors:
            self._has_all_training_rows.store_result(None, tables.version, report.has_all_training_rows)
        # A repair of timestamps may move rows before `Ancestor.first_action_time`.
        shared_histories = self._histories if report.tables.log is tables.log else None
        caches = PredictorCaches(
            drift_totals=InheritedResults(MAX_DRIFT_WINDOWS, self._drift_totals, lineage),
            histories=InheritedResults(MAX_HISTORY_RESULTS, shared_histories, lineage),
        )
        return self._create_predictor(report, caches)

    def _validate_cut_log(self, tables: Tables, until: int) -> Predictor | ValidationReport:
        reference = self.run.get_training_reference()
        report = validate_tables(tables.drop_actions_after(until), reference.horizon, reference)
        return self._create_predictor(report, PredictorCaches())

    def _create_predictor(self, report: ValidationReport, caches: PredictorCaches) -> Predictor | ValidationReport:
        if report.errors:
            return report
        return Predictor(self.run, report.require_valid(), report=report, caches=caches)
