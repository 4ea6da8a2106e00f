"""Reading and writing of tables in SQLite, DuckDB and PostgreSQL. Each driver is imported when it is first used."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from itertools import chain
from typing import Any

import polars as pl
import polars.selectors as cs

from influence.errors import InputError, OptionError, ResourceError, StorageError, TableError
from influence.io.cells import RowBatch
from influence.io.columns import ColumnResolver
from influence.io.database_url import DatabaseTable
from influence.io.frames import read_frame_batches

DRIVERS = {"sqlite": "sqlite3", "duckdb": "duckdb", "postgresql": "psycopg"}
DUCKDB_PATH_QUERY = "SELECT path FROM duckdb_databases() WHERE database_name = current_database()"
NUMBER_PATTERN = r"(?i)^\s*[-+]?(0[xbo][\da-f_]+|[\d_.]+(e[-+]?\d+)?)\s*$"  # what some engine converts to a number
FETCH_ROWS = 1 << 17
LOCK_TIMEOUT_SECONDS = 60
ISO_DATETIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.fZ"


def read_database_batches(database: DatabaseTable, resolver: ColumnResolver) -> Iterator[RowBatch]:
    """Yield the columns that `resolver` selects from a table or query, through a read-only connection.

    Raises:
        TableError: If the connection or the query fails, or a column is missing.
    """
    name = str(database)
    with _connect(database, read_only=True) as connection:
        query = database.query
        if query is None:
            table = _quote_table(database)
            header = _get_header(connection.execute(f"SELECT * FROM {table} LIMIT 0"))
            used_indices = set(range(len(header)))
            if not any(map(resolver.selects_children, header)):
                used_indices &= {
                    index for indices in resolver.resolve_fields(header, name).values() for index in indices
                }
            query = (
                f"SELECT {', '.join(_quote_identifier(header[index]) for index in sorted(used_indices))} FROM {table}"
            )
        if database.engine == "duckdb":
            relation = connection.sql(query)
            if relation is None:
                raise TableError(f"{name} returns no rows: give a SELECT statement")
            yield from read_frame_batches(relation, name, resolver)
            return
        # A named cursor keeps the result on the server.
        with closing(connection.cursor("rows") if database.engine == "postgresql" else connection.cursor()) as cursor:
            header = _get_header(cursor.execute(query))
            row_number = 1
            while rows := cursor.fetchmany(FETCH_ROWS):
                if row_number == 1 and len(set(header)) < len(header):
                    resolver.resolve_fields(header, name)  # It rejects a repeated name that is read.
                columns = dict(zip(header, zip(*rows, strict=True), strict=True))
                yield from read_frame_batches(columns, name, resolver, row_number)
                row_number += len(rows)


def validate_database_output(database: DatabaseTable) -> None:
    """Raise `InputError` if `database` names a query, or its driver is not installed."""
    if database.table is None:
        raise OptionError(f"`out` is {database}: give a table, as in ?table=NAME")
    _import_driver(database)


def write_database_table(frames: Iterable[pl.DataFrame], database: DatabaseTable) -> int:
    """Replace the rows of a table by `frames` in one transaction, and return their number.

    An existing table keeps its types, indexes and grants. It must have the frames' columns, which protects other data.

    Raises:
        StorageError: If the table has other columns or would change a text such as `007`, or a statement fails.
    """
    table = _quote_table(database)
    frames = iter(frames)
    first_frame = next(frames)
    names = ", ".join(map(_quote_identifier, first_frame.columns))
    definitions = [
        f"{_quote_identifier(name)} {_get_sql_type(dtype, database.engine)}"
        for name, dtype in first_frame.schema.items()
    ]
    row_count = 0
    with _connect(database, read_only=False) as connection:  # Closing without a commit rolls back.
        if database.engine != "postgresql":  # psycopg begins a transaction by itself.
            connection.execute("BEGIN IMMEDIATE" if database.engine == "sqlite" else "BEGIN")
        # DuckDB opens a CSV, JSON or Parquet file as a database in memory, where the rows would be lost.
        if database.engine == "duckdb" and connection.execute(DUCKDB_PATH_QUERY).fetchone()[0] is None:
            raise StorageError(f"{database.path} is not a DuckDB database: choose another `out`")
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(definitions)})")
        if database.engine == "postgresql":  # Two writers would otherwise both add their rows. Readers do not wait.
            connection.execute(f"LOCK TABLE {table} IN EXCLUSIVE MODE")
        header = _get_header(connection.execute(f"SELECT * FROM {table} LIMIT 0"))
        if set(header) != set(first_frame.columns):
            raise StorageError(
                f"{database} has the columns {', '.join(header)}, not {', '.join(first_frame.columns)}: drop the "
                "table, or choose another `out`"
            )
        connection.execute(f"DELETE FROM {table}")
        numerals: dict[str, set[str]] = {name: set() for name in first_frame.select(cs.string()).columns}
        for frame in chain([first_frame], frames):
            _insert_rows(connection, database.engine, f"{table} ({names})", frame)
            row_count += len(frame)
            for name, texts in numerals.items():
                texts.update(_select_nonstandard_numerals(frame[name]))
        for name, texts in numerals.items():
            _validate_stored_texts(connection, database, name, texts)
        connection.commit()
    return row_count


def _select_nonstandard_numerals(cells: pl.Series) -> pl.Series:
    """Return the distinct texts that look like numbers, other than plain 64-bit integers: `007`, `1e3` or `2.50`."""
    texts = cells.filter(cells.ne_missing(cells.cast(pl.Int64, strict=False).cast(pl.String))).unique()
    return texts.filter(texts.str.contains(NUMBER_PATTERN))


def _validate_stored_texts(connection: Any, database: DatabaseTable, name: str, texts: set[str]) -> None:
    """Raise `StorageError` if the column `name` lacks any of the `texts` that were written, as a numeric one does."""
    if not texts:
        return
    query = f"SELECT DISTINCT CAST({_quote_identifier(name)} AS TEXT) FROM {_quote_table(database)}"
    if changed := texts.difference(row[0] for row in connection.execute(query).fetchall()):
        raise StorageError(
            f"the column {name} of {database} would store {min(changed)[:60]!r} as a number, which changes it: make "
            "that column TEXT, or choose another `out`"
        )


def _insert_rows(connection: Any, engine: str, target: str, frame: pl.DataFrame) -> None:
    if engine == "duckdb":
        connection.register("influence new rows", frame)
        connection.execute(f'INSERT INTO {target} SELECT * FROM "influence new rows"')
        return
    frame = frame.with_columns(cs.datetime(time_zone="*").dt.convert_time_zone("UTC"))
    if engine == "postgresql":
        with connection.cursor().copy(f"COPY {target} FROM STDIN (FORMAT csv, ENCODING 'UTF8')") as copy:
            copy.write(frame.write_csv(include_header=False, quote_style="non_numeric").encode())
    else:  # SQLite has no type for dates.
        frame = frame.with_columns(cs.datetime().dt.to_string(ISO_DATETIME_FORMAT), cs.date().dt.to_string())
        connection.executemany(f"INSERT INTO {target} VALUES ({', '.join('?' * frame.width)})", frame.iter_rows())


def _get_sql_type(dtype: pl.DataType, engine: str) -> str:
    if dtype == pl.UInt64 or dtype == pl.Int128:
        return "BIGINT" if engine == "sqlite" else "NUMERIC(38)"
    if dtype.is_numeric():
        return "BIGINT" if dtype.is_integer() else "DOUBLE PRECISION"
    if isinstance(dtype, pl.Datetime) and engine != "sqlite":
        return "TIMESTAMPTZ" if dtype.time_zone else "TIMESTAMP"
    if dtype == pl.Date and engine != "sqlite":
        return "DATE"
    return "BOOLEAN" if dtype == pl.Boolean else "TEXT"


@contextmanager
def _connect(database: DatabaseTable, read_only: bool) -> Iterator[Any]:
    """Yield a connection, and convert the driver's errors to an `InputError` without a password."""
    driver = _import_driver(database)
    try:
        if database.path is None:
            connection = driver.connect(f"postgresql://{database.location}", **database.parameters)
            connection.read_only = read_only
        elif database.engine == "sqlite":
            uri = f"{database.path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
            connection = driver.connect(uri, LOCK_TIMEOUT_SECONDS, uri=True, isolation_level=None)
        else:
            connection = driver.connect(database.path.absolute(), read_only=read_only)
            connection.execute("SET python_enable_replacements = false")  # A table's name is no Python variable.
        with closing(connection):
            yield connection
    except (driver.Error, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0]
        if cause.startswith("invalid connection option"):  # It may be a fragment of an unescaped password.
            cause = "invalid connection option"
        for key, value in database.parameters.items():
            cause = cause.replace(value, "***") if "password" in key and value else cause
        error_type: type[InputError] = TableError if read_only else StorageError
        action = "read" if read_only else "written"
        raise error_type(f"{database} cannot be {action} ({cause[:300]}): check the URL and the database") from None


def _import_driver(database: DatabaseTable) -> Any:
    try:
        return import_module(DRIVERS[database.engine])
    except ImportError:
        fix = f"install the `{database.engine}` extra, as in pip install -e '.[{database.engine}]'"
        raise ResourceError(f"{database} needs the package {DRIVERS[database.engine]}: {fix}") from None


def _get_header(cursor: Any) -> list[str]:
    return [column[0] for column in cursor.description or ()]


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _quote_table(database: DatabaseTable) -> str:
    return ".".join(map(_quote_identifier, str(database.table).split(".", 1)))
