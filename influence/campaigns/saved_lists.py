"""Reading of lists that `predict` wrote, or that another system made, for measurement."""

import logging
from typing import Any

import numpy as np
import polars as pl

from influence.arguments import split_table_sources
from influence.campaigns.groups import CONTROL, TREATMENT
from influence.data.tables import Tables
from influence.errors import OptionError, TableError
from influence.io.cells import (
    RowBatch,
    cast_ids_to_text,
    normalize_missing_values,
    parse_floats_strict,
    parse_required_ids,
    reject_cells,
    validate_ids,
)
from influence.io.sources import TableSource, get_source_name, read_batches

logger = logging.getLogger("influence")
ROUNDED_TIME_PATTERN = r"^\d([.,]\d{1,5})?[eE]\+?\d\d$"  # how a spreadsheet saves a number of 12 or more digits


def split_list_sources(lists: TableSource) -> list[TableSource]:
    """Return the tables that the argument `lists` stands for. In a collection, a string is a path."""
    is_collection = isinstance(lists, list | tuple)
    sources = list(lists) if is_collection and all(isinstance(entry, str) for entry in lists) else None
    sources = split_table_sources(lists) if sources is None else sources
    if not sources:
        raise OptionError("there is nothing to measure: give at least one list")
    return sources


def read_lists(sources: list[TableSource], tables: Tables, at: Any = None) -> pl.DataFrame:
    """Return the distinct rows of some lists, without pairs whose `status` is `adopted`, which cannot be hits.

    Args:
        sources: The lists.
        tables: The action log, whose column mapping and time encoding apply.
        at: The time of every row, instead of the column `time`.

    Returns:
        `source` (an index), `user` and `item` as text, `time` in ticks, and the nullable columns `probability`,
        `group` and `horizon`.

    Raises:
        InputError: If a cell is invalid, there is no row, or a user is in both groups at one time.
    """
    time = None if at is None else tables.time_encoding.parse_time(at)
    frames = []
    for index, source in enumerate(sources):
        name = get_source_name(source, "list")
        batches = read_batches(source, "list", tables.column_mapping, tables.text_encoding)
        frames += [_parse_batch(batch, name, tables, time).with_columns(source=index) for batch in batches]
    if not sum(map(len, frames)):
        raise TableError(f"{get_source_name(sources[0], 'list')} has no rows to measure: give a list that was sent")
    rows = pl.concat(frames)
    conflicts = rows.filter(pl.col("group").drop_nulls().n_unique().over("user", "time") > 1)
    if len(conflicts):
        conflict_time = tables.time_encoding.format_time(conflicts["time"][0])
        raise TableError(
            f"the user {conflicts['user'][0]!r} is in both groups at {conflict_time}: "
            "measure each experiment separately, with one group for each user"
        )
    # The longest list keeps its rows, so that a copy of its treatment rows does not separate them from the control's.
    longest_first = rows.sort(pl.len().over("source"), descending=True, maintain_order=True)
    distinct_rows = longest_first.unique(["user", "item", "time"], keep="first", maintain_order=True)
    if len(distinct_rows) < len(rows):
        logger.warning("%d row(s) repeat a user, item and time, and count once", len(rows) - len(distinct_rows))
    return distinct_rows


def _parse_batch(batch: RowBatch, name: str, tables: Tables, time: int | None) -> pl.DataFrame:
    with batch.locate_errors() as frame:
        user, item = (parse_required_ids(frame[column]).cast(pl.String) for column in ("user", "item"))
        validate_ids(pl.concat([user, item]).unique(), name)
        probability, status, horizon, group = (
            frame.get_column(column, default=pl.Series(column, dtype=pl.String).clear(len(frame)))
            for column in ("probability", "status", "horizon", "group")
        )
        cause = "is not a probability: give a number from 0 to 1"
        probabilities = parse_floats_strict(probability, batch.decimal_comma, cause)
        reject_cells(~probabilities.is_between(0, 1), probability, cause)
        groups = normalize_missing_values(group).str.to_lowercase()
        reject_cells(~groups.is_in([TREATMENT, CONTROL]), group, f"is neither {TREATMENT} nor {CONTROL}: correct it")
        times = _parse_times(batch, name, tables) if time is None else np.full(len(frame), time)
    rows = pl.DataFrame({"user": user, "item": item, "time": times, "probability": probabilities, "group": groups})
    rows = rows.with_columns(horizon=normalize_missing_values(horizon.cast(pl.String)))
    return rows.filter(status.cast(pl.String).ne_missing("adopted"))


def _parse_times(batch: RowBatch, name: str, tables: Tables) -> np.ndarray:
    if "time" not in batch.frame:
        raise TableError(f"{name} has no column 'time': add it, or give the time at which it was sent as `at`")
    cells = batch.frame["time"]
    if cells.dtype == pl.String:
        is_rounded = cast_ids_to_text(cells).str.contains(ROUNDED_TIME_PATTERN)
        reject_cells(is_rounded, cells, "is a rounded number: use the original file, or give the time as `at`")
    tables.time_encoding.validate_unit(cells, name, "the action log")
    return tables.time_encoding.parse_column(cells, batch.decimal_comma)
