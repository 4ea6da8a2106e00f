"""The type of an attribute column, and a parser for each type.

An `AttributeTable` stores numbers as Float64 and everything else as text, with lists as JSON arrays, so that every file
format gives the same table. Training infers each column's type from those cells, and stores it in the column's
encoding: a dictionary with the key "type" and that type's parsing parameters.

| type | parameters |
|---|---|
| number, category, text | |
| tags | "delimiter", which separates the tags of a cell that is not in brackets |
| vector | "length" |
| date | "unit" of a Unix time, or else "day_first" and "date_format" |
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from influence.errors import ValidationError
from influence.io.cells import CellError, normalize_missing_values
from influence.io.dates import infer_day_first, parse_dates, parse_dates_with_format
from influence.io.time_encoding import UNIT_EXPONENTS, TimeEncoding, infer_epoch_unit

logger = logging.getLogger("influence")
Encoding = Mapping[str, Any]

SAMPLE_SIZE = 2000  # distinct values from which a type is inferred
MIN_TYPE_SHARE = 0.9  # of the cells, which must have the form of the type
MIN_TEXT_VALUES = 17  # a column with fewer distinct values is a category, however long they are
MAX_TAG_WORDS = 3  # mean number of words in a tag
MAX_TEXT_CHARACTERS = 5000  # the rest of a text is not read
MAX_INVALID_DATES = 8  # distinct cells that resemble dates and are read as missing, such as 0000-00-00
# JSON arrays, and lists as Python, numpy and PostgreSQL print them. A JSON object has a colon after its first key.
LIST_PATTERN = r"(?s)^(\[.*\]|\{[^:]*\})$"
# Numbers without brackets, or a tuple of them. Two or more have a fraction, unlike in 1,500.25 or a phone number.
DECIMAL_SEQUENCE_PATTERN = r"^\(?([-+0-9eE, ]*[0-9]\.[0-9]+([eE][-+]?[0-9]+)?[, ])+[-+0-9eE, ]*\.[-+0-9eE, ]*\)?$"
NUMPY_SCALAR_PATTERN = r"np\.\w+\(([^()]*)\)"  # numpy 2 prints list(array) as [np.float64(0.5), ...]
LIST_ELEMENT_PATTERN = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*"""
PARTIAL_DATE_PATTERN = r"^(1[5-9]|20)\d\d(-(0[1-9]|1[0-2]))?$"  # a year, or a year and a month
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # each character is a token
WORD_PATTERN = rf"[{UNSPACED_SCRIPTS}]|[\w--{UNSPACED_SCRIPTS}]+"


def convert_lists_to_json(cells: pl.Series) -> pl.Series:
    """Return a List or Array column as JSON arrays, with null for an empty list, and any other column unchanged."""
    if not isinstance(cells.dtype, pl.List | pl.Array):
        return cells
    lists = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
    objects = lists.to_frame("x").to_struct().struct.json_encode()
    text = objects.str.strip_prefix('{"x":').str.strip_suffix("}")
    return text.set(lists.list.len().fill_null(0) == 0, None).alias(cells.name)


def get_attribute_type(encoding: Encoding) -> str:
    """Return an encoding's type. That of a number or a category need not have the key "type"."""
    return encoding.get("type", "number" if "quantiles" in encoding else "category")


def infer_attribute_type(values: pl.Series, time_encoding: TimeEncoding) -> dict[str, Any]:
    """Return the "type" of a column and its parsing parameters.

    Args:
        values: The non-null cells, Float64 or String, without repetitions within one user or item.
        time_encoding: That of the action log, whose date conventions apply where the column's are ambiguous.
    """
    if values.dtype != pl.String:
        units = {infer_epoch_unit(value) for value in np.quantile(values.to_numpy(), [0.1, 0.5, 0.9])}
        unit = units.pop()
        is_date = unit and not units and time_encoding.get_ticks_per_day()
        return {"type": "date", "unit": unit} if is_date else {"type": "number"}
    distinct = normalize_missing_values(values.unique()).drop_nulls().sort()
    sample = distinct.gather_every(len(distinct) // SAMPLE_SIZE + 1)
    if not len(sample):
        return {"type": "category"}
    encoding = _infer_list_type(sample) or _infer_date_type(distinct, sample, time_encoding) or _infer_delimiter(sample)
    if encoding:
        return encoding
    word_count = _compute_mean_word_count(sample)
    is_text = word_count >= 4 or (word_count >= 1.5 and len(distinct) > len(values) / 2)
    return {"type": "text" if is_text and len(distinct) >= MIN_TEXT_VALUES else "category"}


def _compute_mean_word_count(text: pl.Series) -> float:
    """Return the mean number of words between spaces, counting two characters of an unspaced script as one word."""
    unspaced_counts = text.str.count_matches(f"[{UNSPACED_SCRIPTS}]").to_numpy()
    return float(np.maximum(text.str.count_matches(r"\S+").to_numpy(), unspaced_counts / 2).mean())


def _infer_list_type(sample: pl.Series) -> dict[str, Any] | None:
    """Return the encoding of cells that are lists: a vector if they are numbers of one length, and otherwise tags."""
    is_list = sample.str.contains(LIST_PATTERN) | sample.str.contains(DECIMAL_SEQUENCE_PATTERN)
    if is_list.sum() < MIN_TYPE_SHARE * len(sample):
        return None
    numbers = _split_numbers(sample.filter(is_list))
    lengths = numbers.list.len()
    nonzero_lengths = lengths.filter(lengths > 0)
    length = nonzero_lengths.mode().max()
    elements = numbers.explode()
    is_rectangular = nonzero_lengths.eq_missing(length).sum() >= MIN_TYPE_SHARE * len(nonzero_lengths)
    # Ids are non-negative integers, and do not repeat within a list.
    is_id = (elements >= 0) & (elements == elements.floor())
    is_numeric = length and elements.count() >= MIN_TYPE_SHARE * len(elements)
    has_repeats = (numbers.list.n_unique() < lengths).sum() > len(lengths) / 2
    if is_numeric and is_rectangular and (has_repeats or not is_id.all()):
        return {"type": "vector", "length": length}
    if (~is_id).sum() > len(elements) / 2:
        cause = "have elements that are not numbers" if is_rectangular else "differ in length"
        logger.warning("the attribute %r is read as tags, not as vectors, as its lists %s", sample.name, cause)
    return {"type": "tags", "delimiter": "|"}


def _infer_date_type(distinct: pl.Series, sample: pl.Series, time_encoding: TimeEncoding) -> dict[str, Any] | None:
    """Return the encoding of dates in the log's `date_format` or a built-in format, if the cells are such dates."""
    day_first = infer_day_first(distinct)
    for date_format in dict.fromkeys([time_encoding.date_format, None]):
        encoding = {
            "type": "date",
            "day_first": time_encoding.day_first if day_first is None else day_first,
            "date_format": date_format,
        }
        with suppress(ValidationError):
            if parse_date_seconds(sample, encoding).count() >= MIN_TYPE_SHARE * len(sample):
                parse_date_seconds(distinct, encoding)
                return encoding
    if sample.str.contains(r"^\d\d?[-/.]\d\d?[-/.]\d{4}\b").all():
        message = "the attribute %r is not read as dates, as %r is ambiguous: write dates as 2024-03-31"
        logger.warning(message, sample.name, sample[0][:60])
    return None


def _infer_delimiter(sample: pl.Series) -> dict[str, Any] | None:
    """Return the encoding of delimited tags. Commas and semicolons occur in names too, so their parts must repeat."""
    for delimiter in "|;,":
        if sample.str.contains(delimiter, literal=True).sum() <= len(sample) / 5:
            continue
        encoding = {"type": "tags", "delimiter": delimiter}
        tags = split_tokens(sample, encoding)["token"]
        has_repeats = delimiter == "|" or tags.n_unique() <= len(tags) / 2
        if len(tags) and has_repeats and _compute_mean_word_count(tags) <= MAX_TAG_WORDS:
            return encoding
    return None


def split_tokens(cells: pl.Series, encoding: Encoding) -> pl.DataFrame:
    """Return the distinct (`row`, `token`) pairs of a column: its words, its tags or its categories.

    Words and tags are in lower case and in Unicode normal form NFKC.
    """
    attribute_type = get_attribute_type(encoding)
    text = cells.cast(pl.String)
    if attribute_type == "category":
        return text.to_frame("token").with_row_index("row").drop_nulls()
    text = normalize_missing_values(text)
    if attribute_type == "text":
        text = text.str.head(MAX_TEXT_CHARACTERS).str.normalize("NFKC")
        pairs = _explode_tokens(text.str.extract_all(WORD_PATTERN))
    else:
        is_list = text.str.contains(LIST_PATTERN).fill_null(False)
        elements = _explode_tokens(_strip_brackets(text.set(~is_list, None)).str.extract_all(LIST_ELEMENT_PATTERN))
        distinct = elements["token"].unique()
        unquoted = pl.Series([_unquote_element(element) for element in distinct], dtype=pl.String)
        elements = elements.with_columns(pl.col("token").replace(distinct, unquoted))
        pairs = pl.concat([elements, _explode_tokens(text.set(is_list, None).str.split(encoding["delimiter"]))])
    token = pl.col("token").str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    return pairs.with_columns(token).filter(pl.col("token") != "").unique()


def _explode_tokens(lists: pl.Series) -> pl.DataFrame:
    return lists.to_frame("token").with_row_index("row").explode("token").drop_nulls()


def _strip_brackets(text: pl.Series) -> pl.Series:
    """Return the elements of each list, without its brackets or the names of numpy's scalar types."""
    return text.str.replace_all(NUMPY_SCALAR_PATTERN, "$1").str.replace_all(r"^[\[{(]|[\]})]$", "")


def _unquote_element(element: str) -> str:
    """Return the text of a list element, or "" for a null."""
    if element.startswith('"'):
        with suppress(ValueError):
            return json.loads(element).encode(errors="replace").decode()  # JSON can hold an unpaired surrogate
    return "" if element in ("null", "None", "NULL") else element.strip("'\"")


def _split_numbers(text: pl.Series) -> pl.Series:
    """Return each cell as a list of Float64, with NaN for a null element and null for one that is no number."""
    elements = _strip_brackets(text).str.replace_all("null|None|NULL", "nan").str.extract_all(r"[^,\s]+")
    return elements.cast(pl.List(pl.Float64), strict=False)


def parse_vectors(cells: pl.Series, encoding: Encoding) -> np.ndarray:
    """Return float64 [rows, length]. A row is all NaN if its cell is empty or has a null or non-finite element.

    Raises:
        ValidationError: A cell is not a list of `encoding["length"]` numbers.
    """
    length = encoding["length"]
    text = normalize_missing_values(cells)
    numbers = _split_numbers(text)
    lengths = numbers.list.len().fill_null(0)
    is_invalid = (lengths > 0) & ((lengths != length) | (numbers.list.drop_nulls().list.len() < lengths))
    if is_invalid.any():
        raise ValidationError(
            f"the attribute {cells.name!r} holds vectors of {length} numbers, and {text.filter(is_invalid)[0][:60]!r} "
            "is not one: correct it or leave it empty"
        )
    vectors = np.full((len(cells), length), np.nan)
    vectors[(lengths > 0).to_numpy()] = numbers.filter(lengths > 0).list.to_array(length).to_numpy().reshape(-1, length)
    vectors[~np.isfinite(vectors).all(1)] = np.nan
    return vectors


def parse_date_seconds(cells: pl.Series, encoding: Encoding) -> pl.Series:
    """Return Unix seconds as Float64, with null for a cell that is no date. A year or a month means its first day.

    Raises:
        ValidationError: Over `MAX_INVALID_DATES` distinct cells resemble dates and cannot be parsed.
    """
    if "unit" in encoding:
        numbers = cells.cast(pl.Float64)
        return numbers.set(numbers == 0, None) / 10 ** UNIT_EXPONENTS[encoding["unit"]]
    text = normalize_missing_values(cells)
    if encoding["date_format"]:
        return parse_dates_with_format(text, encoding["date_format"]) / 1e6
    is_partial = text.str.contains(PARTIAL_DATE_PATTERN).fill_null(False)
    text = (text + "-01-01").str.head(10).zip_with(is_partial, text)
    distinct = text.filter(text.str.contains(r"\d{4}")).unique().sort()
    for _ in range(MAX_INVALID_DATES + 1):
        try:
            seconds = parse_dates(distinct, encoding["day_first"]) / 1e6
            return text.replace_strict(distinct, seconds, default=None, return_dtype=pl.Float64)
        except CellError as error:
            invalid_cell = distinct[error.row]
            distinct = distinct.filter(distinct != invalid_cell)
    raise ValidationError(
        f"the attribute {cells.name!r} holds dates, and {invalid_cell[:60]!r} is not one: write them as 2024-03-31"
    )


def describe_type_mismatch(values: pl.Series, encoding: Encoding) -> str | None:
    """Describe how the non-null `values` of a later table fail to have the type of `encoding`, or return None."""
    attribute_type = get_attribute_type(encoding)
    sample = values.gather_every(len(values) // SAMPLE_SIZE + 1)
    try:
        if attribute_type == "vector":
            parse_vectors(sample, encoding)
        if attribute_type == "date" and not parse_date_seconds(sample, encoding).count():
            return f"has values such as {str(sample[0])[:40]!r}, and held dates in training"
    except ValidationError as error:
        return f"has another type than in training ({str(error).rpartition(':')[0]})"
    return None
