"""The service behind the HTTP endpoints: its worker threads, its journal, and the replacement of its run.

One thread writes: it parses rows into new tables, commits them to the journal, and only then publishes the tables.
Queries read immutable snapshots, so neither writes nor a reload interrupt them.
"""

import hashlib
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from polars.exceptions import PanicException

from influence.data.tables import Tables
from influence.errors import InputError, ValidationError
from influence.forecaster import Forecaster
from influence.io.atomic import read_directory
from influence.io.sealed_directory import SEAL_FILE_NAME
from influence.runtime import use_threads
from influence.serving.batching import BatchWorker
from influence.serving.deployment import Deployment, TableState
from influence.serving.journal import Journal, JournalEntry
from influence.serving.replay import JournalReplay
from influence.serving.rows import Row, list_field_names
from influence.serving.snapshot import RecommendationQuery, Snapshot

logger = logging.getLogger("influence.serving")
POLL_SECONDS = 1.0  # between checks for a replaced run
RELOAD_RETRY_SECONDS = 60.0  # after a failed reload of the same run, whose export may have been incomplete
MAX_BATCH_SIZE = 64  # requests in one commit, or in one call of the model
# Tables inherit validation results and caches from a bounded number of earlier versions.
MAX_UNVALIDATED_APPENDS = 12


class KeyConflictError(InputError):
    """An idempotency key was used before with another body."""


class WriteRequest(NamedTuple):
    entry: JournalEntry
    rows: list[Row]


class Service:
    """A running service. The constructor returns once it is warm, and `close` stops it.

    Args:
        run_directory: The directory to watch for a replaced run.
        state_directory: The directory of the journal.
        load_forecaster: Loads the run that is in `run_directory` at the time.
        read_export: Reads the tables for a run.

    Attributes:
        writer: Takes a `WriteRequest`, and returns whether it had been stored before.
        recommender: Takes a `RecommendationQuery`.
        scorer: Takes a function of a `Snapshot`.
        audience_finder: Likewise, for the slow queries that must not delay the others.
        reload_error: Why the run in `run_directory` is not the one that is served, or None.
        reload_counts: The number of reloads by result, "success" or "failure".
        stored_row_counts: The number of rows that this process has stored, by table name.
    """

    def __init__(
        self,
        run_directory: Path,
        state_directory: Path,
        load_forecaster: Callable[[], Forecaster],
        read_export: Callable[[Forecaster], Tables],
    ) -> None:
        self._run_directory = run_directory
        self._load_forecaster = load_forecaster
        self._read_export = read_export
        self._write_lock = threading.Lock()  # held while the journal and the tables differ
        self._stop_event = threading.Event()
        self._unvalidated_count = 0
        self._retry_time = 0.0
        self.reload_error: str | None = None
        self.reload_counts = Counter({"success": 0, "failure": 0})
        self.stored_row_counts = Counter(dict.fromkeys(("actions", "follows", "users", "items"), 0))
        self.journal = Journal(state_directory)
        try:
            self._run_version = self._get_run_version()
            self.deployment, _ = self._load_deployment(self.journal.last_sequence)
        except BaseException:
            self.journal.close()
            raise
        self.writer = BatchWorker("writer", self._write_batch, MAX_BATCH_SIZE)
        self.recommender = BatchWorker("recommender", self._recommend_items, MAX_BATCH_SIZE)
        self.scorer = BatchWorker("scorer", self._run_queries, 1)
        self.audience_finder = BatchWorker("audience", self._run_queries, 1)
        self._watcher = threading.Thread(target=self._watch_changes, name="influence-watcher", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        """Finish the queued requests, and release the state directory. It may be called again."""
        self._stop_event.set()
        for worker in (self.writer, self.recommender, self.scorer, self.audience_finder):
            worker.close()
        self._watcher.join()
        self.journal.close()

    def list_problems(self) -> dict[str, str]:
        """Return a message for each reason why the results are not those of the latest run on all rows."""
        deployment = self.deployment
        problems = {"reload": self.reload_error, "forecast": deployment.forecast_error}
        if deployment.skipped_row_count:
            problems["journal"] = f"{deployment.skipped_row_count:,} stored row(s) do not fit the export: see the log"
        return {kind: message for kind, message in problems.items() if message}

    def _get_snapshot(self) -> Snapshot:
        self._unvalidated_count = 0
        return self.deployment.get_snapshot()

    def _recommend_items(self, queries: list[RecommendationQuery]) -> list[dict[str, Any]]:
        return self._get_snapshot().recommend_items(queries)

    def _run_queries(self, queries: list[Callable[[Snapshot], Any]]) -> list[Any]:
        return [query(self._get_snapshot()) for query in queries]

    def _write_batch(self, requests: list[WriteRequest]) -> list[bool | Exception]:
        """Store the valid new `requests` in one commit. Return, for each, its error or whether it is a retry."""
        results: list[bool | Exception] = []
        with self._write_lock:
            # A request whose key is in use within this batch waits for the outcome of the first one.
            start = 0
            while start < len(requests):
                distinct: dict[str, WriteRequest] = {}
                while start < len(requests) and requests[start].entry.key not in distinct:
                    distinct[requests[start].entry.key] = requests[start]
                    start += 1
                outcomes = self._commit_requests(list(distinct.values()))
                results += [outcomes[key] for key in distinct]
        return results

    def _commit_requests(self, requests: list[WriteRequest]) -> dict[str, bool | Exception]:
        outcomes: dict[str, bool | Exception] = {}
        groups = defaultdict(list)
        for request in requests:
            entry = request.entry
            stored_digest = self.journal.find_digest(entry.key)
            outcomes[entry.key] = stored_digest is not None
            if stored_digest is None and request.rows:
                groups[entry.table_name, list_field_names(request.rows)].append(request)
            elif stored_digest not in (None, entry.digest):
                outcomes[entry.key] = KeyConflictError("this Idempotency-Key was used with another body: use a new key")
        state = self.deployment.state
        for group in groups.values():
            state = self._append_group(state, group, outcomes)
        accepted = [request for group in groups.values() for request in group if outcomes[request.entry.key] is False]
        if accepted:
            self.journal.append_entries([request.entry for request in accepted])
            self.deployment.state = state
            for request in accepted:
                self.stored_row_counts[request.entry.table_name] += len(request.rows)
        return outcomes

    def _append_group(
        self, state: TableState, group: list[WriteRequest], outcomes: dict[str, bool | Exception]
    ) -> TableState:
        """Return `state` with the valid requests of `group`, which share a table. Errors are put in `outcomes`."""
        if self._unvalidated_count >= MAX_UNVALIDATED_APPENDS:
            self._get_snapshot()
        table_name = group[0].entry.table_name
        while group:
            try:
                state = self.deployment.extend_state(state, table_name, [row for entry in group for row in entry.rows])
                self._unvalidated_count += 1
                break
            except Exception as error:
                if len(group) == 1:
                    outcomes[group[0].entry.key] = error
                    break
                state = self._append_group(state, group[: len(group) // 2], outcomes)
                group = group[len(group) // 2 :]
        return state

    def _watch_changes(self) -> None:
        """Reload a replaced run, and validate new rows that no query has read, so that the health is current."""
        while not self._stop_event.wait(POLL_SECONDS):
            version = self._get_run_version()
            if version != self._run_version or (self.reload_error and time.monotonic() >= self._retry_time):
                self._run_version = version
                self._reload_run()
            try:
                previous = self.deployment.snapshot
                if (snapshot := self._get_snapshot()) is not previous:
                    snapshot.warm_up()
            except (Exception, PanicException):
                logger.exception("the latest rows cannot be scored")

    def _get_run_version(self) -> list[tuple[int, int]]:
        """Return a value that changes when the run's directory or one of its files is replaced, written or touched."""
        with suppress(OSError):
            statuses = [path.stat() for path in (self._run_directory, *sorted(self._run_directory.iterdir()))]
            return [(status.st_ino, status.st_mtime_ns) for status in statuses]
        return []

    def _reload_run(self) -> None:
        """Do what a restart does, and switch to the result unless it is worse than the current deployment."""
        try:
            sequence = self.journal.last_sequence
            deployment, replay = self._load_deployment(sequence)
            if deployment.forecast_error and not self.deployment.forecast_error:
                raise ValidationError(deployment.forecast_error)
            with self._write_lock, use_threads(deployment.forecaster.threads):
                replay.apply_entries(self.journal.read_entries(sequence, self.journal.last_sequence))
                if replay.skipped_row_count > self.deployment.skipped_row_count:
                    raise ValidationError(f"{replay.skipped_row_count:,} stored row(s) do not fit its tables")
                deployment.set_tables(replay.tables)
                deployment.skipped_row_count = replay.skipped_row_count
                self.deployment = deployment
        except (Exception, PanicException) as error:  # Whatever the cause, the current run keeps serving.
            self._retry_time = time.monotonic() + RELOAD_RETRY_SECONDS
            self.reload_counts["failure"] += 1
            self.reload_error = f"the new run is not loaded: {error or type(error).__name__}"
            logger.error("%s", self.reload_error, exc_info=not isinstance(error, InputError | OSError))
        else:
            self.reload_counts["success"] += 1
            self.reload_error = None
            logger.info("serving the run %s", deployment.run_id)

    def _load_deployment(self, sequence: int) -> tuple[Deployment, JournalReplay]:
        """Load the run, read the export, replay the journal up to `sequence`, and warm the result."""

        def load_run(directory: Path) -> tuple[Forecaster, str]:
            forecaster = self._load_forecaster()
            return forecaster, hashlib.sha256((directory / SEAL_FILE_NAME).read_bytes()).hexdigest()[:12]

        forecaster, run_id = read_directory(self._run_directory, load_run)
        replay = JournalReplay(self._read_export(forecaster))
        with use_threads(forecaster.threads):
            replay.apply_entries(self.journal.read_entries(0, sequence))
            deployment = Deployment(forecaster, run_id, replay.export, replay.tables)
        deployment.skipped_row_count = replay.skipped_row_count
        deployment.snapshot.warm_up(include_audience=True)
        return deployment, replay
