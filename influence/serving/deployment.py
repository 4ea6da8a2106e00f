"""One loaded run with its tables: the rows that it has accepted, and the snapshot that answers its queries."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from influence.data.tables import Tables
from influence.errors import InputError
from influence.forecaster import Forecaster
from influence.runtime import use_threads
from influence.serving.exported_rows import find_exported_rows, may_hold_actions
from influence.serving.rows import Row, TimeLimits, apply_or_locate_error, convert_to_columns, drop_rows, read_times
from influence.serving.snapshot import Snapshot

logger = logging.getLogger("influence.serving")
REVALIDATION_SECONDS = 1.0  # the minimum interval between validations of tables that keep failing
FALLBACK_COUNT = 6  # earlier forecast times that are tried at startup, before the export alone


class TableState(NamedTuple):
    tables: Tables
    time_limits: TimeLimits


class Deployment:
    """A run applied to an export and the rows after it.

    A period of missing rows, as between the export and the first posted action, can prevent a forecast until more rows
    arrive. Rows are still accepted then, and queries get the latest valid snapshot.

    Attributes:
        run_id: Identifies the run's content.
        state: The export with every accepted row. Only the writer assigns it.
        snapshot: The latest valid snapshot, which may be older than `state`.
        forecast_error: Why the latest tables that were validated support no forecast, or None.
        skipped_row_count: The journal's rows that do not fit the export.
    """

    def __init__(self, forecaster: Forecaster, run_id: str, export: Tables, tables: Tables) -> None:
        self.forecaster = forecaster
        self.run_id = run_id
        self.forecast_error: str | None = None
        self.skipped_row_count = 0
        self._export = export
        self._lock = threading.Lock()
        self._validated_tables = tables
        self._next_validation_time = 0.0
        self.set_tables(tables)
        try:
            self.snapshot = Snapshot(forecaster, tables)
        except Exception as error:  # No stored row may prevent a start.
            self.snapshot = self._find_earlier_snapshot()
            self._record_forecast_error(error)

    def set_tables(self, tables: Tables) -> None:
        self.state = TableState(tables, TimeLimits.from_tables(tables, self.forecaster.run.horizon))

    def extend_state(self, state: TableState, table_name: str, rows: Sequence[Row]) -> TableState:
        """Return `state` with `rows` added to a table, or raise `RowError`. Nothing is modified."""
        with use_threads(self.forecaster.threads):
            return apply_or_locate_error(partial(self._append_rows, state, table_name), rows)

    def get_snapshot(self) -> Snapshot:
        """Return a snapshot with every accepted row, or the latest valid one if those rows support no forecast."""
        with self._lock:
            tables = self.state.tables
            if tables is not self._validated_tables and time.monotonic() >= self._next_validation_time:
                try:
                    self.snapshot = Snapshot(self.forecaster, tables)
                    self.forecast_error = None
                except Exception as error:
                    self._record_forecast_error(error)
                self._validated_tables = tables
            return self.snapshot

    def _append_rows(self, state: TableState, table_name: str, rows: Sequence[Row]) -> TableState:
        columns = convert_to_columns(state.tables, table_name, rows)
        times = read_times(state.tables, table_name, columns)
        log_end = state.time_limits.validate_times(state.tables.time_encoding, table_name, times)
        tables = state.tables.append(**{table_name: columns})
        # As on replay, the export's version of an action replaces the posted one. The append above validates all rows.
        if table_name == "actions" and may_hold_actions(self._export, times):
            is_exported = find_exported_rows(self._export, table_name, columns, len(rows))
            if is_exported.any():
                tables = state.tables.append(actions=drop_rows(columns, is_exported))
        # Later actions repair an invalid end of the log, so it is validated by the next query. Nothing repairs the
        # other tables, so their rows are rejected if they would invalidate them.
        if table_name != "actions":
            try:
                Snapshot(self.forecaster, tables)
            except InputError as error:
                if self._find_forecast_error(state.tables) != str(error):
                    raise
        return TableState(tables, replace(state.time_limits, log_end=log_end))

    def _find_forecast_error(self, tables: Tables) -> str | None:
        try:
            Snapshot(self.forecaster, tables)
        except InputError as error:
            return str(error)
        return None

    def _find_earlier_snapshot(self) -> Snapshot:
        """Return a valid snapshot from before the end of the log. Raises `InputError` if the export is invalid too."""
        tables, limits = self.state
        interval = limits.log_end - TimeLimits.from_tables(self._export, self.forecaster.run.horizon).log_end
        for shift in reversed(range(FALLBACK_COUNT if interval > 0 else 0)):
            with suppress(Exception):
                return Snapshot(self.forecaster, tables, limits.log_end - (interval >> shift))
        return Snapshot(self.forecaster, self._export)

    def _record_forecast_error(self, error: Exception) -> None:
        if self.forecast_error is None:
            message = "new rows are stored, but forecasts stay at %s: %s"
            logger.warning(message, self.snapshot.forecast_time, error, exc_info=not isinstance(error, InputError))
        self.forecast_error = str(error) or type(error).__name__
        self._next_validation_time = time.monotonic() + REVALIDATION_SECONDS
