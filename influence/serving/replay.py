"""Replay of the journal onto an export, which may be newer than the journal and hold some of its rows."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from influence.data.tables import Tables
from influence.io.columns import ColumnResolver
from influence.serving.exported_rows import find_exported_rows
from influence.serving.journal import JournalEntry
from influence.serving.rows import READ_ERRORS, Row, convert_to_columns, drop_rows, list_field_names, parse_rows

logger = logging.getLogger("influence.serving")
CHUNK_ROWS = 200_000  # rows that are held as Python objects at once
MAX_FAILURES = 256  # within single requests, after which a failing request is skipped whole, instead of bisected


class JournalReplay:
    """An export and the journal entries that have been added to it so far.

    Attributes:
        tables: The export with those entries' rows.
        skipped_row_count: The rows that cannot be added to this export, such as those that lack a new column.
    """

    def __init__(self, export: Tables) -> None:
        self.export = export
        self.tables = export
        self.skipped_row_count = 0
        self._failure_count = 0

    def apply_entries(self, entries: Iterable[JournalEntry]) -> None:
        """Append the rows of `entries`, in one call for many entries with the same table and fields."""
        pending: dict[tuple[str, tuple[str, ...]], list[list[Row]]] = defaultdict(list)
        pending_row_count = 0
        for entry in entries:
            rows = parse_rows(entry.body)
            pending[entry.table_name, list_field_names(rows)].append(rows)
            pending_row_count += len(rows)
            if pending_row_count >= CHUNK_ROWS:
                self._flush_requests(pending)
                pending_row_count = 0
        self._flush_requests(pending)

    def _flush_requests(self, pending: dict[tuple[str, tuple[str, ...]], list[list[Row]]]) -> None:
        # Until the graph has end times, it keeps one edge for each pair of users and would drop a restarted one.
        resolver = ColumnResolver("follows", self.export.column_mapping)
        for key in sorted(pending, key=lambda key: "end" not in {*key[1], *resolver.match_header(key[1])}):
            self._append_requests(key[0], pending[key])
        pending.clear()

    def _append_requests(self, table_name: str, requests: list[list[Row]]) -> None:
        """Append the rows of `requests`. On failure, bisect the requests, and then the rows of a single one.

        Some checks of the readers judge a whole batch, so requests that were accepted one by one can fail together.
        """
        rows = list(chain.from_iterable(requests))
        try:
            self._append_rows(table_name, rows)
        except READ_ERRORS as error:
            self._failure_count += len(requests) == 1
            if len(requests) > 1:
                halves = [requests[: len(requests) // 2], requests[len(requests) // 2 :]]
            elif len(rows) > 1 and self._failure_count <= MAX_FAILURES:
                halves = [[rows[: len(rows) // 2]], [rows[len(rows) // 2 :]]]
            else:
                if not self.skipped_row_count:
                    logger.warning("stored rows of %s do not fit the export, and are skipped: %s", table_name, error)
                self.skipped_row_count += len(rows)
                return
            for half in halves:
                self._append_requests(table_name, half)

    def _append_rows(self, table_name: str, rows: list[Row]) -> None:
        columns = convert_to_columns(self.export, table_name, rows)
        if new_columns := drop_rows(columns, find_exported_rows(self.export, table_name, columns, len(rows))):
            self.tables = self.tables.append(**{table_name: new_columns})
