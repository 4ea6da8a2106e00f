"""The arguments of `predict` that decide which pairs a list may contain, and what each is worth."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import polars as pl

from influence.arguments import Ids, parse_ids, split_table_sources, validate_excluded_ids
from influence.data.first_seen import find_first_seen_times
from influence.data.log import MAX_TIME
from influence.data.reading import read_exclusions
from influence.data.tables import Entity, Tables
from influence.errors import InputError, OptionError, TableError
from influence.inference.predictor import Predictor
from influence.io.cells import cast_ids_to_text, parse_floats, validate_ids
from influence.io.sources import TableSource, get_source_name, read_batches
from influence.options import ListOptions
from influence.retrieval.candidates import Candidates
from influence.retrieval.exclusions import match_saved_ids
from influence.tasks.target import FIRST_ADOPTION

logger = logging.getLogger("influence")


@dataclass(frozen=True)
class ListRequest:
    """The list options, and the keywords of `Forecaster.predict` that have the other fields' names."""

    options: ListOptions
    user: Ids
    item: Ids
    eligible_users: TableSource
    eligible_items: TableSource
    exclude: TableSource
    exclude_items: TableSource

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ListRequest":
        """Raises `OptionError` if an option is invalid, or is given together with `queries`."""
        names = [field.name for field in fields(cls)[1:]]
        if keywords["queries"] is not None:
            for name in (*(option.name for option in fields(ListOptions)), "at", *names):
                if keywords[name] is not None:
                    raise OptionError(f"`queries` answers every row in order: drop `{name}`")
        return cls(ListOptions.from_keywords(keywords), *(keywords[name] for name in names))

    @property
    def sources(self) -> list[TableSource]:
        """The tables that the request reads."""
        exclusions = split_table_sources(self.exclude) + split_table_sources(self.exclude_items)
        return [self.eligible_users, self.eligible_items, *exclusions]

    @property
    def is_limited(self) -> bool:
        options = self.options
        return any(
            limit is not None for limit in (self.user, self.item, options.top, options.per_user, options.per_item)
        )

    def build_candidates(self, predictor: Predictor, time: int, is_log_end: bool) -> Candidates:
        """Return the pairs that may be listed at `time`. `is_log_end` says that the user did not choose that time."""
        tables = predictor.tables
        user_ids = parse_ids(self.user, "user", tables.users)
        item_ids = parse_ids(self.item, "item", tables.items)
        excluded = read_exclusion_sources(
            split_table_sources(self.exclude), split_table_sources(self.exclude_items), tables, time, user_ids, item_ids
        )
        candidates = predictor.build_candidates(time, user_ids, item_ids, excluded, self.options.only == "new")
        if is_log_end:
            candidates.exclude_later_adoptions()
            if user_ids:
                _warn_about_later_users(tables, user_ids, time)
        if self.eligible_users is not None:
            candidates.restrict_users(_read_eligible_indices(self.eligible_users, "user", candidates.user_ids, tables))
        if self.eligible_items is not None:
            candidates.restrict_items(_read_eligible_indices(self.eligible_items, "item", candidates.item_ids, tables))
        if self.options.weight is not None:
            candidates.apply_item_weights(_find_item_weights(candidates, self.options.weight))
        return candidates


def read_exclusion_sources(
    sources: list[TableSource],
    item_sources: list[TableSource],
    tables: Tables,
    time: int,
    user_ids: list[str] | None,
    item_ids: list[str] | None,
) -> pl.DataFrame | None:
    """Return the union of the tables of `exclude` and `exclude_items` as `read_exclusions` does, or None if none.

    Each source is matched against the tables separately, so that the valid ids of one source cannot hide another source
    that uses a different kind of id.
    """
    frames = []
    keywords = ["exclude"] * len(sources) + ["exclude_items"] * len(item_sources)
    for keyword, source in zip(keywords, sources + item_sources, strict=True):
        if keyword == "exclude":
            validate_excluded_ids(source, keyword, tables.users)
            frames.append(read_exclusions(source, tables.column_mapping, tables.text_encoding))
        else:
            validate_excluded_ids(source, keyword, tables.items)
            items = _read_ids(source, keyword, "item", tables).to_frame()
            frames.append(items.select(user=pl.lit(None, pl.String), item="item", may_be_unknown=False))
        if keywords != ["exclude"]:
            try:
                Candidates(tables, time, user_ids, item_ids, frames[-1], target=FIRST_ADOPTION)
            except InputError as error:
                message = str(error).replace("`exclude`", f"`{keyword}`")
                raise TableError(f"{get_source_name(source, keyword)}: {message}") from None
    return pl.concat(frames).unique(maintain_order=True) if frames else None


def _read_ids(source: TableSource, table: str, entity: Entity, tables: Tables) -> pl.Series:
    """Return the distinct ids in the column `entity` of a table, as text."""
    columns = [pl.Series(entity, dtype=pl.String)]
    for batch in read_batches(source, table, tables.column_mapping, tables.text_encoding):
        with batch.locate_errors() as frame:
            columns.append(cast_ids_to_text(frame[entity]))
    ids = pl.concat(columns).drop_nulls().unique(maintain_order=True)
    validate_ids(ids, get_source_name(source, table))
    return ids


def _read_eligible_indices(source: TableSource, entity: Entity, known_ids: pl.Series, tables: Tables) -> np.ndarray:
    """Return the indices in `known_ids` of the ids in `source`. Raises `TableError` if it has ids but none is known.

    Unknown ids are left out: their probabilities are conditional on an arrival, and would outrank the others'.
    """
    keyword = f"eligible_{entity}s"
    name = get_source_name(source, keyword)
    ids = _read_ids(source, keyword, entity, tables)
    indices = match_saved_ids(ids, known_ids)
    unknown_ids = ids.filter(indices < 0)
    if not len(ids):
        logger.warning("%s has no %ss, so the list is empty", name, entity)
    elif len(unknown_ids) == len(ids):
        raise TableError(
            f"none of the {entity}s in {name}, such as {ids[0]!r}, is in the tables, which have ids such as "
            f"{known_ids[0]!r}: give `{keyword}` the same kind of id, or add new ones to `{entity}s`"
        )
    elif len(unknown_ids):
        message = "%d of the %d %ss in %s, such as %r, are not in the tables, and are left out"
        logger.warning(message, len(unknown_ids), len(ids), entity, name, unknown_ids[0])
    return indices[indices >= 0]


def _find_item_weights(candidates: Candidates, column_name: str) -> np.ndarray:
    """Return float64 [item_ids]: an item attribute at the forecast time, with NaN where it is missing.

    Raises:
        InputError: If there is no such numeric attribute, or it is positive for no candidate item.
    """
    tables = candidates.tables
    table = tables.item_attributes
    if table is None:
        raise OptionError("`weight` names a column of the items table: give `items`")
    source = tables.source_names["items"]
    column = table.frame.get_column(column_name.strip().casefold(), default=None)  # Headers are read in lower case.
    if column is None:
        raise OptionError(f"`weight` is {column_name!r}: give a column of {source} ({', '.join(table.frame.columns)})")
    values, is_invalid = parse_floats(column)
    if (is_invalid := is_invalid | values.is_infinite()).any():
        raise TableError(
            f"`weight` needs numbers, and {column.name} in {source} has {column.filter(is_invalid)[0][:60]!r}: write "
            "each as 1234.5, without a unit"
        )
    item_count = len(tables.items)
    rows = table.find_rows_at(np.arange(item_count, dtype=np.int32), np.full(item_count, candidates.time, np.int64))
    weights = np.full(len(candidates.item_ids), np.nan)
    weights[:item_count][rows >= 0] = values.to_numpy()[rows[rows >= 0]]
    if not len(candidates):
        return weights
    listed_weights = weights[candidates.items]
    if not (listed_weights > 0).any():
        raise TableError(
            f"no item that may be listed has a positive {column.name} in {source} at "
            f"{tables.time_encoding.format_time(candidates.time)}: fill it in, or drop `weight`"
        )
    for is_omitted, cause in ((np.isnan(listed_weights), "missing"), (listed_weights <= 0, "0 or negative")):
        if is_omitted.any():
            example = candidates.item_ids[int(candidates.items[is_omitted][0])]
            message = "%d item(s), such as %r, are left out, because their %s is %s"
            logger.warning(message, is_omitted.sum(), example, column.name, cause)
    return weights


def _warn_about_later_users(tables: Tables, user_ids: list[str], time: int) -> None:
    """Warn if a requested user's first edge or row is after the forecast `time`, and so is not read."""
    users = tables.users.get_indices(pl.Series(user_ids))
    first_times = find_first_seen_times(tables, "user", users)
    if len(later_times := first_times[(first_times > time) & (first_times < MAX_TIME)]):
        logger.warning(
            "%d requested user(s) first appear after the last action, and are scored as unknown: give `at` of %s",
            len(later_times),
            tables.time_encoding.format_time(later_times.max()),
        )
