"""Conversion of posted JSON rows to table rows, and the checks that decide whether a request is stored."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any, TypeVar

import numpy as np
import polars as pl
from polars.exceptions import PanicException, PolarsError
from pydantic_core import from_json

from influence.data.constants import MIN_TIME
from influence.data.tables import Tables
from influence.errors import InputError
from influence.io.cells import CellError, parse_required_ids
from influence.io.columns import ColumnResolver
from influence.io.frames import convert_to_series
from influence.io.sources import read_batches
from influence.io.time_encoding import TimeEncoding
from influence.validation.timeline import find_log_span

T = TypeVar("T")
Row = dict[str, Any]
MAX_CELLS = 4_000_000  # rows times distinct field names, in one request
MAX_GAP_DAYS = 30  # between an action and the log, or `MAX_GAP_HORIZONS` if that is longer
MAX_GAP_HORIZONS = 8
MAX_SCHEDULING_GAPS = 12  # how many such gaps an edge or an attribute row may be dated ahead
ROW_LOCATION_PATTERN = re.compile(r"the \w+ frame(?:, row (\d+))?: ")  # how the readers' messages start
# What the readers raise for rows that they cannot parse: `InputError`, or a library's error for an unusual value.
READ_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, PolarsError, PanicException)


class RowError(InputError):
    """A request has an invalid row. `row_number` counts from 1."""

    def __init__(self, row_number: int, cause: str) -> None:
        super().__init__(f"row {row_number}: {cause}")
        self.row_number = row_number


class MalformedBodyError(InputError):
    """A request's body is not a JSON list."""


def parse_rows(body: bytes | str) -> list[Row]:
    """Parse a JSON list of objects.

    Raises:
        MalformedBodyError: If `body` is not a JSON list.
        RowError: If an element is not an object with fields.
    """
    try:
        rows = from_json(body)
    except ValueError as error:
        raise MalformedBodyError(f"the body is not valid JSON: {error}") from None
    if not isinstance(rows, list):
        raise MalformedBodyError("the body must be a JSON list of rows, each an object")
    for row_number, row in enumerate(rows, 1):
        if not (isinstance(row, dict) and row):
            raise RowError(row_number, "it is not an object with fields: give one field for each column")
    return rows


def parse_pair_ids(rows: Sequence[Row]) -> pl.DataFrame:
    """Return the `user` and the `item` of each row as text, or raise `RowError`."""
    for row_number, row in enumerate(rows, 1):
        for name in ("user", "item"):
            if isinstance(row.get(name), list | dict | bool):
                raise RowError(row_number, f"{name} {str(row[name])[:60]!r} is not an id: give text or a number")
    try:
        columns = [convert_to_series(name, [row.get(name) for row in rows]) for name in ("user", "item")]
        return pl.DataFrame([parse_required_ids(column).cast(pl.String) for column in columns])
    except CellError as error:
        raise RowError(error.row + 1, error.cause) from None


def list_field_names(rows: Sequence[Row]) -> tuple[str, ...]:
    """Return the sorted distinct field names of `rows`."""
    return tuple(sorted(set(chain.from_iterable(rows))))


def convert_to_columns(tables: Tables, table_name: str, rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Return `rows` as columns under the export's headers. A field may have that header or its standard name."""
    names = list_field_names(rows)
    if len(names) * len(rows) > MAX_CELLS and len(names) > 2 * max(map(len, rows)):
        raise InputError(f"the {len(rows):,} rows have {len(names):,} different fields: give all rows the same fields")
    columns = {name: [row.get(name) for row in rows] for name in names}
    resolver = ColumnResolver(table_name, tables.column_mapping)
    fields = resolver.match_header(names)
    used_names = {names[index] for indices in fields.values() for index in indices}
    for name in resolver.required:
        _validate_required_cells(name, columns[names[fields[name][0]]] if name in fields else columns.get(name, []))
    for name, aliases in resolver.aliases.items():
        is_unused = name not in fields and name not in used_names
        if aliases and name in columns and (is_unused or fields.get(name) == [names.index(name)]):
            columns[aliases[0]] = columns.pop(name)
    return columns


def _validate_required_cells(name: str, cells: list[Any]) -> None:
    """Raise `RowError` for a null or a boolean.

    The readers would skip a row that has none of the table's columns, and their text for a boolean depends on the
    other rows of the batch, so it could change on replay.
    """
    if {type(None), bool}.isdisjoint(map(type, cells)):
        return
    for row_number, cell in enumerate(cells, 1):
        if cell is None:
            raise RowError(row_number, f"{name} is empty: fill it in or remove the row")
        if isinstance(cell, bool):
            raise RowError(row_number, f"{name} is {str(cell).lower()}: give text or a number")


def drop_rows(columns: dict[str, list[Any]], is_dropped: np.ndarray) -> dict[str, list[Any]] | None:
    """Return `columns` without the rows that `is_dropped` selects, or None if no row is left."""
    is_kept = (~is_dropped).tolist()
    return {name: list(compress(cells, is_kept)) for name, cells in columns.items()} if any(is_kept) else None


def read_timed_frames(
    tables: Tables, table_name: str, columns: dict[str, list[Any]]
) -> Iterator[tuple[pl.DataFrame, np.ndarray, np.ndarray]]:
    """Yield batches under the standard column names, each with its row indices and its ticks (`MIN_TIME` for none)."""
    is_time_ignored = tables.column_mapping.get(f"{table_name}.time") == ""
    for batch in read_batches(columns, table_name, tables.column_mapping):
        with batch.locate_errors() as frame:
            times = np.full(len(frame), MIN_TIME)
            if "time" in frame and not is_time_ignored:
                times = tables.time_encoding.parse_column(frame["time"], null_value=MIN_TIME)
        yield frame, np.asarray(batch.row_numbers) - 1, times


def read_times(tables: Tables, table_name: str, columns: dict[str, list[Any]]) -> np.ndarray:
    """Return each row's tick, or `MIN_TIME`. Unless times are nested or split over fields, no other field is read."""
    headers = ColumnResolver(table_name, tables.column_mapping).aliases["time"]
    if headers and headers[0] in columns:
        cells = convert_to_series("time", columns[headers[0]])
        if not (cells.dtype.is_nested() or cells.dtype.is_object()):
            with suppress(CellError):  # The readers below name the row.
                return tables.time_encoding.parse_column(cells, null_value=MIN_TIME)
    all_times = np.full(max(map(len, columns.values())), MIN_TIME)
    for _, row_indices, times in read_timed_frames(tables, table_name, columns):
        all_times[row_indices] = times
    return all_times


@dataclass(frozen=True)
class TimeLimits:
    """The plausible times of new rows, in ticks. An action outside them could move the forecast time for good.

    Attributes:
        log_start: The time of the log's first action.
        log_end: The time of its latest action.
        max_gap: The longest allowed period without actions before `log_start` or after `log_end`.
    """

    log_start: int
    log_end: int
    max_gap: int

    @classmethod
    def from_tables(cls, tables: Tables, horizon: int) -> "TimeLimits":
        start, end = find_log_span(tables, horizon, warn=False)
        day = tables.time_encoding.get_ticks_per_day()
        return cls(start, end, max(MAX_GAP_HORIZONS * horizon, MAX_GAP_DAYS * day if day else end - start))

    def validate_times(self, encoding: TimeEncoding, table_name: str, times: np.ndarray) -> int:
        """Return `log_end` after adding rows at `times`, or raise `RowError` for the first implausible one."""
        now = encoding.get_current_tick()
        if table_name == "actions":
            is_invalid = self._find_implausible_actions(times, now, encoding.get_ticks_per_day() or 0)
        else:
            is_invalid = times > max(self.log_end, now or self.log_end) + MAX_SCHEDULING_GAPS * self.max_gap
        if is_invalid.any():
            index = int(is_invalid.argmax())
            cause = "is in the future" if now is not None and times[index] > now else "is too far from the log"
            time, start, end = map(encoding.format_time, (times[index], self.log_start, self.log_end))
            raise RowError(index + 1, f"time {time} {cause}, or in another unit: the log runs from {start} to {end}")
        return max(self.log_end, int(times.max())) if table_name == "actions" else self.log_end

    def _find_implausible_actions(self, times: np.ndarray, now: int | None, day: int) -> np.ndarray:
        later_times = np.append(self.log_end, np.sort(times[times > self.log_end]))
        gap_starts = later_times[:-1][np.diff(later_times) > self.max_gap]
        is_invalid = times > (gap_starts[0] if len(gap_starts) else later_times[-1])
        if now is not None:
            # The present is plausible after any gap. The margin of a day covers local times without a zone.
            is_invalid = (is_invalid & (times < now - day)) | (times > max(now + day, self.log_end))
        return is_invalid | ((times < self.log_start - self.max_gap) & (times != MIN_TIME))


def apply_or_locate_error(apply_rows: Callable[[Sequence[Row]], T], rows: Sequence[Row]) -> T:
    """Return `apply_rows(rows)`, which must have no side effect, or raise a `RowError` for the row that makes it fail.

    If the error names no row, bisection finds a row such that the rows before it pass and the rows up to it fail.
    """
    errors: dict[int, BaseException] = {}

    def is_prefix_invalid(row_count: int) -> bool:
        try:
            apply_rows(rows[:row_count])
        except READ_ERRORS as error:
            errors[row_count] = error
        return row_count in errors

    try:
        return apply_rows(rows)
    except RowError:
        raise
    except READ_ERRORS as error:
        errors[len(rows)] = error
    row_number = len(rows)
    location = ROW_LOCATION_PATTERN.match(str(errors[row_number]))
    if not (location and location[1]):
        row_number = bisect_left(range(len(rows)), True, lo=1, key=is_prefix_invalid)
    if isinstance(errors[row_number], RowError):
        raise errors[row_number]
    cause = str(errors[row_number])
    if location := ROW_LOCATION_PATTERN.match(cause):
        raise RowError(int(location[1] or row_number), cause[location.end() :])
    raise RowError(row_number, cause)
