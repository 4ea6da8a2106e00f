"""Conversion of in-memory tables to polars frames, and the selection of their columns as `RowBatch` objects."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from influence.errors import TableError
from influence.io.cells import RowBatch
from influence.io.columns import TABLE_SCHEMAS, UNMAPPED, ColumnResolver
from influence.runtime import reject_forked_process

BATCH_ROWS = 1 << 21
NULL_STRINGS = ("None", "nan", "NaT", "<NA>")  # how the missing values of Python, numpy and pandas print


def is_from_package(source: Any, *packages: str) -> bool:
    """Return whether the class of `source` or a base class is from one of `packages`, without importing them."""
    return any(base.__module__.partition(".")[0] in packages for base in type(source).__mro__)


def read_frame_batches(
    source: Any, source_name: str, resolver: ColumnResolver, first_row_number: int = 1
) -> Iterator[RowBatch]:
    """Yield the selected columns of a frame, an Arrow table, a dict of columns or a list of rows. Skip null rows.

    Raises:
        TableError: If a mandatory column is missing, or a selected one has a type that it cannot have.
    """
    reject_forked_process()
    if not isinstance(source, pl.DataFrame | pl.LazyFrame):
        source = _convert_to_frame(source, source_name, resolver)
    while structs := [
        name
        for name, dtype in source.collect_schema().items()
        if dtype == pl.Struct and resolver.selects_children(name)
    ]:
        source = source.unnest(structs, separator=".")
    scan = source.lazy().select(resolver.build_selection(source.collect_schema().names(), source_name))
    for column, dtype in scan.collect_schema().items():
        is_extension = isinstance(dtype, pl.BaseExtension)
        is_attribute = resolver.table in ("users", "items") and column not in resolver.aliases
        if column.startswith(UNMAPPED) and (is_extension or dtype.is_nested() or dtype.is_object()):
            scan = scan.drop(column)
        elif is_extension:
            fix = "export text, numbers or timestamps; for pandas periods, convert with .dt.start_time"
            raise TableError(f"{source_name}: {column} has the extension type {dtype}: {fix}")
        elif dtype.is_object() or (dtype.is_nested() and not is_attribute):
            raise build_nested_column_error(source_name, resolver.table, column, dtype)
    row_count = len(source) if isinstance(source, pl.DataFrame) else source.select(pl.len()).collect().item()
    for start in range(0, row_count, BATCH_ROWS):
        frame = scan.slice(start, BATCH_ROWS).collect()
        row_numbers = range(first_row_number + start, first_row_number + start + len(frame))
        batch = RowBatch(frame, f"{source_name}, row", row_numbers, first_row_number - 1 + row_count)
        # A row is dropped only if its unselected columns are null too.
        has_value = source.lazy().slice(start, BATCH_ROWS).select(pl.any_horizontal(pl.all().is_not_null()))
        yield batch.filter_rows(has_value.collect().to_series()) if frame.to_series().has_nulls() else batch


def build_nested_column_error(source_name: str, table: str, column: str, dtype: pl.DataType) -> TableError:
    """Return the error for a column of lists, records or objects where plain values are needed."""
    fix = "give one plain value a row, or name a field inside it by its dotted path"
    if column not in TABLE_SCHEMAS[table][0]:
        fix = f"give one plain value a row, or drop it with `column={ {f'{table}.{column}': ''} }`"
    return TableError(f"{source_name}: {column} holds lists or objects ({dtype}): {fix}")


def _convert_to_frame(source: Any, source_name: str, resolver: ColumnResolver) -> pl.DataFrame:
    """Convert an Arrow stream, or the columns that `resolver` selects from any other in-memory table."""
    if hasattr(source, "__arrow_c_stream__") and not is_from_package(source, "pandas", "polars"):
        try:
            return pl.DataFrame(source)
        except Exception as error:  # A DuckDB relation runs its query here, and raises its own exception types.
            cause = str(error).partition("\n")[0][:200]
            raise TableError(f"{source_name} cannot be converted ({cause}): select only the needed columns") from None
    named_columns = _flatten_records(*_extract_columns(source, source_name, resolver), resolver)
    header = [name for name, _ in named_columns]
    used_indices = {index for indices in resolver.resolve_fields(header, source_name).values() for index in indices}
    series = [convert_to_series(*column) for index, column in enumerate(named_columns) if index in used_indices]
    if len({len(column) for column in series}) > 1:
        raise TableError(f"{source_name} has columns of different lengths: give one value a row in each")
    return pl.DataFrame(series)


def _flatten_records(header: list[Any], columns: list[Any], resolver: ColumnResolver) -> list[tuple[str, Any]]:
    """Return each column with its name, and replace a selected column of dicts by one column for each key."""
    named_columns = []
    for name, values in zip(header, columns, strict=True):
        is_object_column = isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object"
        if is_object_column and resolver.selects_children(name) and any(isinstance(cell, dict) for cell in values):
            records = [cell if isinstance(cell, dict) else {} for cell in values]
            keys = dict.fromkeys(key for record in records for key in record)
            children = [[record.get(key) for record in records] for key in keys]
            named_columns += _flatten_records([f"{name}.{key}" for key in keys], children, resolver)
        else:
            named_columns.append((str(name), values))
    return named_columns


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__")


def _extract_columns(source: Any, source_name: str, resolver: ColumnResolver) -> tuple[list[Any], list[Any]]:
    """Return the header and columns of a pandas frame, a dict of columns, or a list of dicts, tuples or ids."""
    if is_from_package(source, "pandas") and hasattr(source, "columns"):
        if any(level is not None and level not in source.columns for level in source.index.names):
            source = source.reset_index(allow_duplicates=True)
        return list(source.columns), [column for _, column in source.items()]
    if isinstance(source, Mapping):
        columns = [[value] if _is_scalar(value) else value for value in source.values()]
        if resolver.table in ("users", "items") and any(map(_is_scalar, source.values())):
            columns = [[value] for value in source.values()]  # It is one row, in which a list is one attribute's value.
        return list(source), columns
    if not isinstance(source, list | tuple | set | pl.Series | np.ndarray) and not is_from_package(source, "pandas"):
        raise TableError(
            f"{source_name} is a {type(source).__name__}: give a path, a database URL, a frame or an Arrow table"
        )
    schema_columns = ("user", "item") if resolver.table == "exclude" else resolver.required
    keys = [(resolver.aliases.get(column) or [column])[0] for column in schema_columns]
    rows = [row if isinstance(row, Mapping | tuple | list | np.ndarray) else (row,) for row in source]
    if any(len(row) > len(keys) and not isinstance(row, Mapping) for row in rows):
        raise TableError(
            f"{source_name} has rows of more than {len(keys)} values with no header: give a frame, or dicts"
        )
    records = [row if isinstance(row, Mapping) else dict(zip(keys, row, strict=False)) for row in rows]
    distinct_keys = dict.fromkeys(map(tuple, records))
    for row_keys in distinct_keys:
        if row_keys and not resolver.match_header(row_keys):
            raise resolver.build_missing_column_error(row_keys, f"a row of {source_name}")
    header = list(dict.fromkeys(key for row_keys in distinct_keys for key in row_keys)) or keys
    return header, [[record.get(key) for record in records] for key in header]


def convert_to_series(column_name: str, values: Any) -> pl.Series:
    """Return a series of the values' type if they share a primitive one, and otherwise of strings."""
    if is_from_package(values, "pandas") and hasattr(values, "iloc"):
        time_zone = getattr(values.dtype, "tz", None)
        if time_zone and not isinstance(time_zone, ZoneInfo):  # polars knows named zones only, not fixed offsets
            values = values.dt.tz_convert("UTC")
        if str(values.dtype).startswith("period"):
            values = values.dt.start_time
        if values.dtype != object:
            with suppress(ImportError):  # pandas' own types convert through pyarrow, which may be absent
                return pl.Series(pl.from_pandas(values)).alias(column_name)
        values = values.astype(object).where(values.notna(), None)
    elif isinstance(values, np.ndarray) and values.dtype.kind == "M" and values.dtype != "datetime64[ns]":
        return pl.Series(column_name, values.astype("datetime64[us]"))  # polars rejects most other resolutions
    elif isinstance(values, pl.Series) or (isinstance(values, np.ndarray) and values.dtype != object):
        return pl.Series(column_name, values)
    values = list(values)
    value_types = set(map(type, values)) - {type(None)}
    if value_types and value_types <= {list, tuple, np.ndarray} and value_types != {tuple}:
        with suppress(TypeError, ValueError, pl.exceptions.PolarsError):
            lists = [None if value is None else np.asarray(value, object).tolist() for value in values]
            return pl.Series(column_name, lists, strict=False)
    if value_types & {list, set, dict, np.ndarray}:
        return pl.Series(column_name, values, pl.Object)
    if any(issubclass(value_type, np.integer) for value_type in value_types):
        return convert_to_series(column_name, [int(cell) if isinstance(cell, np.integer) else cell for cell in values])
    if len(value_types) <= 1 and value_types <= {int, float, str, bool, bytes, date, datetime}:
        with suppress(OverflowError, TypeError, pl.exceptions.PolarsError):
            return pl.Series(column_name, values)
    values = [
        int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
        for value in values
    ]
    return pl.Series(
        column_name,
        [str(value) if isinstance(value, str) or str(value) not in NULL_STRINGS else None for value in values],
        pl.String,
    )
