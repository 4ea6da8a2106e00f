"""Fits an encoding to each column of the users table or the items table, and applies it to later tables.

An encoding is a dictionary. Besides the keys of `data.attribute_types`, it may have:

- "quantiles" of a numeric column, or else "categories": those that get a one-hot column, which may be none.
- "date_quantiles" in Unix seconds and, if the log has calendar times, "ticks_per_second" and "median_age" in ticks.
- "arrays": the `LearnedArrays` of a column whose rows are compared as vectors.
- "after": "action" or "adoption", if an undated value would reveal that its user or item has that event later. The
  value is hidden until the first one.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from influence.data.attribute_types import (
    Encoding,
    get_attribute_type,
    infer_attribute_type,
    parse_date_seconds,
    parse_vectors,
    split_tokens,
)
from influence.data.attributes import QUANTILE_LEVELS, AttributeTable
from influence.data.derived import cache_per_tables
from influence.data.first_seen import (
    compute_first_action_times,
    compute_item_launch_times,
    compute_user_first_seen_times,
)
from influence.data.graph import MIN_TIME
from influence.data.tables import Entity, Tables
from influence.features.base import MIN_CATEGORY_ROWS
from influence.features.screening import is_related_to_log
from influence.features.streams import select_activity_streams
from influence.features.vectorizers import (
    BATCH_ROWS,
    RowVectors,
    compute_row_vectors,
    fit_vectorizer,
    merge_row_vectors,
)
from influence.io.time_encoding import MAX_TICKS
from influence.validation.attribute_leakage import LeakageDetector

logger = logging.getLogger("influence")
MAX_CATEGORIES = 16  # only this many of an attribute's most frequent categories get a column
MIN_ONE_HOT_SHARE = 0.9  # an item category is vectorized if its one-hot columns cover a smaller share of the rows
SECONDS_PER_DAY = 86_400


def fit_attribute_encodings(
    tables: Tables, side: Entity, whole_tables: Tables | None = None
) -> dict[str, dict[str, Any]]:
    """Choose an encoding for each attribute. Log the types, and a warning for each attribute that leaks the future.

    Args:
        tables: The training data.
        side: "user" for the users table, or "item" for the items table.
        whole_tables: If `tables` were cut at some time, the uncut ones. An undated column can leak their later actions.

    Returns:
        An encoding for each usable column, by name.

    Raises:
        ValidationError: A column of vectors has a cell of another length.
    """
    table = tables.get_attributes(side)
    if table is None or not table.frame.width:
        return {}
    stream_types = {name: stream["types"] for name, stream in select_activity_streams(tables).items()}
    checked_tables = tables
    if whole_tables is not None:
        checked_tables = replace(tables, log=whole_tables.log, activity=whole_tables.activity)
    leakage_detector = LeakageDetector(checked_tables, side, stream_types)
    source_name = tables.source_names.get(f"{side}s")
    encodings: dict[str, dict[str, Any]] = {}
    for column in table.frame[sorted(table.frame.columns)]:
        if not column.count() and column.dtype != pl.String:
            continue
        encoding = _fit_encoding(tables, side, column)
        summaries = list(_summarize_column(table, column, encoding))
        leaked_statistic = next(filter(None, map(leakage_detector.find_leaked_statistic, summaries)), None)
        if leaked_statistic:
            logger.warning(
                "%r in %s is left out: it leaks %s, which is unknown at the forecast time. If the values were known "
                "in advance, give each row the `time` from which it applied",
                column.name,
                source_name,
                leaked_statistic,
            )
            continue
        leaked_event = next(filter(None, map(leakage_detector.find_leaked_event, summaries)), None)
        if leaked_event:
            logger.warning(
                "%r in %s is read only from each %s's first %s on, because reading it earlier would leak that event",
                column.name,
                source_name,
                side,
                leaked_event,
            )
            encoding["after"] = leaked_event
        if "arrays" in encoding:
            vectors = get_row_vectors(table, column.name, encoding)
            if not is_related_to_log(tables, side, vectors, _get_training_mask(tables, side)):
                del encoding["arrays"]
        encodings[column.name] = encoding
    if encodings:
        logger.info("%s attributes: %s", side, ", ".join(_describe_encoding(*entry) for entry in encodings.items()))
    return encodings


def _describe_encoding(name: str, encoding: Encoding) -> str:
    is_unused = encoding["type"] in ("text", "tags", "vector") and "arrays" not in encoding
    return f"{name!r} ({encoding['type']}{', unrelated to the actions' if is_unused else ''})"


def _fit_encoding(tables: Tables, side: Entity, column: pl.Series) -> dict[str, Any]:
    """Infer the type of one column, and fit that type's parameters."""
    table = tables.get_attributes(side)
    assert table is not None
    is_distinct = pl.DataFrame({"entity": table.get_row_entities(), "value": column}).to_struct().is_first_distinct()
    encoding = infer_attribute_type(column.filter(is_distinct).drop_nulls(), tables.time_encoding)
    attribute_type = encoding["type"]
    values = column.drop_nulls()
    if column.dtype != pl.String:
        encoding["quantiles"] = _compute_quantiles(values)
    else:
        encoding["categories"] = _select_frequent_values(values) if attribute_type == "category" else []

    if attribute_type == "date":
        seconds = parse_date_seconds(values, encoding).drop_nulls()
        encoding["date_quantiles"] = _compute_quantiles(seconds)
        if ticks_per_day := tables.time_encoding.get_ticks_per_day():
            encoding["ticks_per_second"] = ticks_per_day // SECONDS_PER_DAY
            median_time = float(np.median(seconds.to_numpy())) * encoding["ticks_per_second"]
            encoding["median_age"] = tables.last_action_time - median_time
    elif attribute_type != "number":
        # The affinity features already compare item categories.
        is_one_hot = side == "item" and values.is_in(encoding["categories"]).sum() >= MIN_ONE_HOT_SHARE * len(values)
        training_values = column.filter(is_distinct & pl.Series(_get_training_mask(tables, side))).drop_nulls()
        if not is_one_hot and (arrays := fit_vectorizer(training_values, encoding)):
            encoding["arrays"] = arrays
    return encoding


@cache_per_tables
def _get_training_mask(tables: Tables, side: Entity) -> np.ndarray:
    """Return bool [rows]: whether a row's time, or else its user's or item's first appearance, is within the log."""
    table = tables.get_attributes(side)
    assert table is not None
    first_seen = compute_user_first_seen_times(tables) if side == "user" else compute_item_launch_times(tables)
    return np.where(table.time > MIN_TIME, table.time, first_seen[table.get_row_entities()]) <= tables.last_action_time


def _compute_quantiles(values: pl.Series) -> list[float]:
    return np.unique(np.quantile(values.to_numpy(), QUANTILE_LEVELS)).tolist()


def _select_frequent_values(values: pl.Series) -> list[str]:
    """Return up to `MAX_CATEGORIES` values that occur at least `MIN_CATEGORY_ROWS` times, most frequent first."""
    counts = values.rename("value").value_counts().filter(pl.col("count") >= MIN_CATEGORY_ROWS)
    return counts.sort("count", "value", descending=True)[:MAX_CATEGORIES, 0].to_list()


def _summarize_column(table: AttributeTable, column: pl.Series, encoding: Encoding) -> Iterator[pl.Series]:
    """Yield the scalar columns, one value per row, that the leakage check tests in place of `column`."""
    attribute_type = get_attribute_type(encoding)
    if attribute_type == "date":
        yield parse_date_seconds(column, encoding)
    elif attribute_type == "vector":
        batches = (column[start : start + BATCH_ROWS] for start in range(0, len(column), BATCH_ROWS))
        norms = np.concatenate([np.linalg.norm(parse_vectors(batch, encoding), axis=1) for batch in batches])
        yield pl.Series(norms.round(5), nan_to_null=True)
        if "arrays" in encoding:
            for component in get_row_vectors(table, column.name, encoding).components.T:
                yield pl.Series(np.where(np.isnan(norms), np.nan, component.astype(np.float64)), nan_to_null=True)
    else:
        yield column
    if attribute_type in ("tags", "text"):
        pairs = split_tokens(column, encoding)
        yield pl.Series(np.bincount(pairs["row"], minlength=len(column)), dtype=pl.Float64).set(column.is_null(), None)
        for token in _select_frequent_values(pairs["token"]):
            has_token = np.bincount(pairs["row"].filter(pairs["token"] == token), minlength=len(column))
            yield pl.Series(has_token).cast(pl.String)


def get_row_vectors(table: AttributeTable, name: str, encoding: Encoding) -> RowVectors:
    """Return the unit vectors of a column whose encoding has "arrays"."""
    key = ("vectors", name, encoding["type"], encoding.get("delimiter"), encoding["arrays"])
    return table.map_rows(key, lambda rows: compute_row_vectors(rows.frame[name], encoding), merge_row_vectors)


def get_date_seconds(table: AttributeTable, name: str, encoding: Encoding) -> np.ndarray:
    """Return a date column as Unix seconds, float64 [rows], with NaN for a missing value."""
    key = ("dates", name, repr(encoding))
    return table.map_rows(key, lambda rows: parse_date_seconds(rows.frame[name], encoding).to_numpy(writable=True))


def get_visibility_times(tables: Tables, side: Entity, name: str, encoding: Encoding) -> np.ndarray:
    """Return the time from which each row of a column may be read, as int64 [rows].

    That is a dated row's own time. An undated row is hidden until the event that the encoding names under "after".
    If it holds a date, it is also hidden until that date, before which the date may not have been known.
    """
    table = tables.get_attributes(side)
    assert table is not None
    visible_from = _compute_visibility_times(tables, side, encoding.get("after"))
    if "ticks_per_second" not in encoding:
        return visible_from

    def compute_date_times(rows: AttributeTable) -> np.ndarray:
        ticks = np.nan_to_num(get_date_seconds(rows, name, encoding) * encoding["ticks_per_second"])
        return np.where(rows.time > MIN_TIME, rows.time, ticks.clip(-MAX_TICKS, MAX_TICKS).astype(np.int64))

    date_times = table.map_rows(("visibility", name, repr(encoding)), compute_date_times)
    return np.maximum(visible_from, date_times) if "after" in encoding else date_times


@cache_per_tables
def _compute_visibility_times(tables: Tables, side: Entity, after: str | None) -> np.ndarray:
    """Return each row's own time or, with `after` ("action" or "adoption"), an undated row's first such event."""
    table = tables.get_attributes(side)
    assert table is not None
    if after is None:
        return table.time
    first_event_times = compute_first_action_times(tables, side, after == "action")
    return np.where(table.time > MIN_TIME, table.time, first_event_times[table.get_row_entities()])


def compute_quantile_ranks(values: pl.Series, quantiles: list[float]) -> np.ndarray:
    """Return each value's interpolated rank among the sorted `quantiles`, from 0 to 1, or NaN for a null."""
    numbers = values.cast(pl.Float64).to_numpy()
    ranks = np.interp(numbers, quantiles, np.linspace(0, 1, len(quantiles)))
    return np.where(np.isnan(numbers), np.nan, ranks)
