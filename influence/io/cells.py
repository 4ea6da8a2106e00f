"""Parsing of table columns as ids and numbers, and `RowBatch`, the unit that every table reader yields.

The parsers take a polars series of strings or typed values. They report an invalid cell as a `CellError` with its row
index, to which the batch adds the source's name and line number.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from influence.errors import TableError

# For numbers and times only: NA is a valid id.
MISSING_VALUE_TOKENS = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"]
INTEGER_FLOAT_PATTERN = r"^(-?\d+)\.0+$"
MAX_ID_BYTES = 1024
MAX_EXACT_FLOAT_LENGTH = 15  # A float64 keeps 15 significant digits, so longer text may have been rounded.
UUID_PATTERN = "^(.{8})(.{4})(.{4})(.{4})(.{12})$"  # splits 32 hexadecimal digits
NULL_TOKEN_PATTERN = (  # Spellings that are nobody's name. `ids.PLACEHOLDER_WORDS` has those that may be.
    r"^(\\N|NULL|#(N/A|VALUE!|REF!|NAME\?|DIV/0!|NUM!|NULL!)"
    r"|(?i:[(\[<](null|nil|na|none|not set|not provided|unknown|other|blank|empty|missing)[)\]>]))$"
)
AMBIGUOUS_NUMBER_PATTERN = r"^[-+]?[1-9]\d{0,2},\d{3}$"
AMBIGUOUS_NUMBER_MESSAGE = "may have a decimal comma or a thousands separator: write it as 1.234 or 1234"
INVALID_ID_PATTERNS = {
    NULL_TOKEN_PATTERN: "marks a missing value: fill it in or remove its rows",
    r"^\d([.,]\d+[eE]\+?|[eE]\+)\d\d$": "is a rounded number, which may stand for several ids: export ids as text",
    r"^[\[{].*,.*[\]}]$|\r|^[\[({]\d+$|^\d+:$": "is a list, or begins one: give one id a cell, in a row each",
}


class CellError(Exception):
    """An invalid cell at index `row` of a batch. `RowBatch.locate_errors` converts it to a `TableError`."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row
        self.cause = cause


@dataclass
class RowBatch:
    """Consecutive rows of a table, under this package's column names, with their location in the source."""

    frame: pl.DataFrame
    location: str  # such as "actions.csv, line"
    row_numbers: Sequence[int] | np.ndarray  # each row's line or row number
    estimated_total_rows: int = 0  # an estimate of the whole table's rows
    decimal_comma: bool = False
    has_header: bool = True  # False for text without a header
    undirected: bool = False  # whether the source says that its edges have no direction
    nodes: pl.Series | None = None  # all nodes of a graph source, including isolated ones
    items_numbered_by_line: bool = False  # whether each item is named after its line's number
    above_header: bool = False  # whether the rows stood above the header, where they may be a title
    inclusive_end: bool = False  # whether an edge is still valid at its `end`
    is_one_based: bool = False  # whether the ids are the row numbers of a matrix, from 1

    @contextmanager
    def locate_errors(self) -> Iterator[pl.DataFrame]:
        """Yield `frame`, and convert a `CellError` in the block to a `TableError` that names the source and line."""
        try:
            yield self.frame
        except CellError as error:
            raise TableError(f"{self.location} {self.row_numbers[error.row]}: {error.cause}") from None

    def filter_rows(self, mask: pl.Expr | pl.Series) -> "RowBatch":
        """Return a batch of the rows where `mask` is true."""
        row_indices = self.frame.select(pl.arg_where(mask)).to_series()
        return replace(
            self, frame=self.frame[row_indices], row_numbers=np.asarray(self.row_numbers)[row_indices.to_numpy()]
        )


def concatenate_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate the parts of a table. A column whose parts differ in type, and hold dates in some, becomes text."""
    dtypes = {(name, dtype) for frame in frames for name, dtype in frame.schema.items() if dtype != pl.Null}
    dtype_counts = Counter(name for name, _ in dtypes)
    mixed_columns = {name for name, dtype in dtypes if dtype.is_temporal() and dtype_counts[name] > 1}
    frames = [frame.cast(dict.fromkeys(mixed_columns.intersection(frame.columns), pl.String)) for frame in frames]
    return pl.concat(frames, how="diagonal_relaxed")


def reject_cells(is_invalid: pl.Series | np.ndarray, cells: pl.Series, cause: str) -> None:
    """Raise `CellError` for the first cell where `is_invalid` is true. `cause` follows its column name and value."""
    if is_invalid.any():
        row = int(pl.Series(is_invalid).arg_true()[0])
        value_text = "" if cells[row] is None else f" {str(cells[row])[:60]!r}"
        raise CellError(row, f"{cells.name}{value_text} {cause}")


def cast_ids_to_text(cells: pl.Series) -> pl.Series:
    """Return ids as strings, with null for an empty cell and `12` for 12.0. Inexact floats raise `CellError`."""
    if cells.dtype.is_float():
        cells = cells.fill_nan(None)
        is_integral = cells == cells.floor()
        significand_bits = 53 if cells.dtype == pl.Float64 else 24
        is_inexact = is_integral & (cells.abs() >= 2.0**significand_bits)
        reject_cells(is_inexact, cells, "is a float too large to be exact: export ids as text")
        return cells.cast(pl.Int64, strict=False).cast(pl.String).zip_with(is_integral, cells.cast(pl.String))
    if cells.dtype == pl.Binary:  # polars drops the UUID type of Parquet and Arrow, and leaves its 16 bytes.
        digits = cells.bin.encode("hex")
        is_uuid = (cells.bin.size() == 16) & ~digits.str.contains("^([2-7].)*$")  # not ASCII text
        cells = digits.str.replace(UUID_PATTERN, "$1-$2-$3-$4-$5").cast(pl.Binary).zip_with(is_uuid, cells)
    try:
        text = cells.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise CellError(0, f"{cells.name} holds values of type {cells.dtype}: give text or numbers") from None
    return text.replace("", None) if (text == "").any() else text


def parse_required_ids(cells: pl.Series) -> pl.Series:
    """Return an integer column unchanged and any other as strings. An empty cell raises `CellError`."""
    ids = cells if cells.dtype.is_integer() else cast_ids_to_text(cells)
    reject_cells(ids.is_null(), ids, "is empty: fill it in or remove the row")
    if cells.dtype.is_float():
        max_length = MAX_EXACT_FLOAT_LENGTH if cells.dtype == pl.Float64 else 6
        is_rounded = (cells != cells.floor()) & (ids.str.len_bytes() > max_length)
        reject_cells(is_rounded, cells, "is a float that may have lost digits: read and export ids as text")
    return ids


def validate_ids(ids: pl.Series, name: str) -> None:
    """Raise `TableError`, naming the source `name`, for an id that is too long or matches `INVALID_ID_PATTERNS`.

    Pattern matching is slow, so pass the distinct ids only.
    """
    long_ids = ids.filter(ids.str.len_bytes() > MAX_ID_BYTES)
    if len(long_ids):
        raise TableError(f"{name}: the id {long_ids[0][:60]!r} is over the limit of {MAX_ID_BYTES:,} bytes: shorten it")
    text_ids = ids.filter(ids.cast(pl.Int64, strict=False).is_null())
    invalid_ids = text_ids.filter(text_ids.str.contains("|".join(INVALID_ID_PATTERNS)))
    if len(invalid_ids):
        invalid_id = invalid_ids[0]
        cause = next(cause for pattern, cause in INVALID_ID_PATTERNS.items() if re.search(pattern, invalid_id))
        raise TableError(f"{name}: the id {invalid_id[:60]!r} {cause}")


def normalize_missing_values(text: pl.Series) -> pl.Series:
    """Strip whitespace, and replace `MISSING_VALUE_TOKENS` in any letter case by null."""
    text = text.cast(pl.String).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(MISSING_VALUE_TOKENS), None)


def normalize_number_text(text: pl.Series, decimal_comma: bool) -> pl.Series:
    """Remove thousands separators, and replace decimal commas by points. Text that is no number is only stripped.

    The ambiguous `1,234` becomes `1.234` if `decimal_comma` is set, and is otherwise unchanged.
    """
    text = normalize_missing_values(text).str.replace("\N{MINUS SIGN}", "-", literal=True)
    if not text.str.contains(r"^[-+]?[\d.]*[,' \x{a0}\x{202f}]\d|^[-+]?\d+\.\d+\.\d{3}").any():
        return text
    # 12.500 means 12500 if another cell shows that points group digits, or that commas begin decimals.
    fraction_pattern = r"\d+" if decimal_comma else r"\d\d?"
    points_group_digits = text.str.contains(rf"^[-+]?\d+(\.\d{{3}}){{2}}|^[-+]?[\d.]+,{fraction_pattern}$").any()
    for separator, min_groups in ((",", 2), (r"\.", 1 if points_group_digits else 2), (r"' \x{a0}\x{202f}", 1)):
        group = rf"([{separator}]\d{{3}})"
        decimals = rf"[.,--{separator}]\d+"  # `--` is set difference: decimals follow a different character.
        is_grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({group}{{{min_groups},}}|{group}+{decimals})$")
        text = text.str.replace_all(f"[{separator}]", "").zip_with(is_grouped, text) if is_grouped.any() else text
    ambiguous = text.str.contains(AMBIGUOUS_NUMBER_PATTERN) & (not decimal_comma)
    has_decimal_comma = text.str.contains(r"^[-+]?\d*,\d+([eE][-+]?\d+)?$") & ~ambiguous
    return text.str.replace(",", ".", literal=True).zip_with(has_decimal_comma, text)


def parse_floats(cells: pl.Series, decimal_comma: bool = False) -> tuple[pl.Series, pl.Series]:
    """Return the values as Float64, null where missing or invalid, and a mask of the invalid cells."""
    cells = cells if cells.dtype.is_numeric() or cells.dtype == pl.Boolean else cells.cast(pl.String)
    values = cells.cast(pl.Float64, strict=False)
    if values.null_count() > cells.null_count():
        cells = normalize_number_text(cells, decimal_comma)
        values = cells.cast(pl.Float64, strict=False)
    return values.fill_nan(None), values.is_null() & cells.is_not_null()


def parse_floats_strict(cells: pl.Series, decimal_comma: bool, cause: str) -> pl.Series:
    """Return the values as Float64, null where missing. A cell that is no number raises `CellError` with `cause`."""
    values, is_invalid = parse_floats(cells, decimal_comma)
    if is_invalid.any():
        is_ambiguous = is_invalid & normalize_missing_values(cells).str.contains(AMBIGUOUS_NUMBER_PATTERN)
        reject_cells(is_ambiguous, cells, AMBIGUOUS_NUMBER_MESSAGE)
    reject_cells(is_invalid, cells, cause)
    return values


def parse_weights(cells: pl.Series, decimal_comma: bool) -> np.ndarray:
    """Return edge weights as float32, 1 where missing. Raise `CellError` unless all are positive and finite."""
    values = parse_floats_strict(cells, decimal_comma, "is not a plain number: write it as 1234.5, or leave it empty")
    weight = values.fill_null(1).cast(pl.Float32).to_numpy()
    fix = "exclude such edges with `column={'follows.positive': 'NAME'}`, where NAME is this column"
    reject_cells(~((weight > 0) & np.isfinite(weight)), cells, f"is not a finite number above 0: correct it, or {fix}")
    return weight
