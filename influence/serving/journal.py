"""The durable record of accepted write requests: one SQLite database in the state directory.

A request is stored as the JSON text that the client sent, so the journal depends on neither the run nor the export.
"""

import hashlib
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from influence.errors import StorageError

JOURNAL_FILE_NAME = "journal.sqlite"
FORMAT_VERSION = 1  # stored as `user_version`
PAGE_SIZE = 256  # requests read while the connection is locked
SCHEMA = """
CREATE TABLE IF NOT EXISTS requests (
    sequence INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    digest TEXT NOT NULL,
    table_name TEXT NOT NULL,
    body TEXT NOT NULL
)
"""


class JournalEntry(NamedTuple):
    """One write request."""

    key: str  # identifies the request across retries: its idempotency key, or else its digest
    digest: str  # of the table name and the body
    table_name: str
    body: str  # a JSON list of rows

    @classmethod
    def from_request(cls, table_name: str, body: bytes, idempotency_key: str | None) -> "JournalEntry":
        """Build an entry from a UTF-8 `body`. The scope of `idempotency_key` is one table."""
        digest = hashlib.sha256(table_name.encode() + body).hexdigest()
        return cls(f"{table_name}:{idempotency_key}" if idempotency_key else digest, digest, table_name, body.decode())


class Journal:
    """An append-only list of requests, which threads can share. One process holds it until `close` or its own exit.

    Attributes:
        last_sequence: The sequence number of the latest entry, or 0.

    Raises:
        StorageError: If another server holds the journal, or it cannot be opened.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / JOURNAL_FILE_NAME
        self._lock = threading.Lock()
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise StorageError(
                f"{self.path} cannot be opened ({error}): give a writable directory as `state`"
            ) from None
        try:
            self.last_sequence: int = self._initialize_database()
        except sqlite3.Error as error:
            self._connection.close()
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise StorageError(
                    f"{directory} is in use by another server: stop it, or give another `state`"
                ) from None
            raise StorageError(f"{self.path} cannot be read ({error}): restore it, or give another `state`") from None
        # SQLite flushes the directory of its files, but not that directory's own entry.
        if os.access(directory.parent, os.R_OK):
            descriptor = os.open(directory.parent, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def _initialize_database(self) -> int:
        """Lock the database, create its table if it is new, and return the latest sequence number."""
        execute = self._connection.execute
        # In WAL mode, FULL flushes the log at every commit. macOS needs `fullfsync` for that to reach the disk.
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
            execute(f"PRAGMA {pragma}")
        if (version := execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"its format {version} needs a newer version of influence")
        execute(SCHEMA)
        execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        return execute("SELECT coalesce(max(sequence), 0) FROM requests").fetchone()[0]

    def find_digest(self, key: str) -> str | None:
        """Return the digest of the entry with this `key`, or None if there is none."""
        with self._lock:
            row = self._connection.execute("SELECT digest FROM requests WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def append_entries(self, entries: Sequence[JournalEntry]) -> None:
        """Store `entries` in one transaction, which is on disk on return. Raises `sqlite3.Error` if it failed."""
        with self._lock:
            numbered = [(sequence, *entry) for sequence, entry in enumerate(entries, self.last_sequence + 1)]
            with self._connection:
                self._connection.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", numbered)
            self.last_sequence += len(entries)

    def read_entries(self, after: int, until: int) -> Iterator[JournalEntry]:
        """Yield the entries whose sequence numbers are in (after, until], in order."""
        query = (
            "SELECT key, digest, table_name, body FROM requests WHERE sequence > ? AND sequence <= ? ORDER BY sequence"
        )
        for start in range(after, until, PAGE_SIZE):
            with self._lock:
                rows = self._connection.execute(query, (start, min(start + PAGE_SIZE, until))).fetchall()
            yield from map(JournalEntry._make, rows)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
