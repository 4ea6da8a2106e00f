"""Attribute columns that a result shows beside its ids, such as an item's title."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from influence.data.tables import Entity, Tables
from influence.errors import OptionError

TITLE_PATTERN = r"^((item|product)[-_ ]?)?(title|name)$"


class ShownAttribute(NamedTuple):
    """A column of the users table (`entity="user"`) or the items table."""

    entity: Entity
    name: str


def resolve_shown_attributes(
    tables: Tables, show: str | Sequence[str] | None, entities: Collection[Entity] = ("item", "user")
) -> list[ShownAttribute]:
    """Return the attributes that `show` names.

    Args:
        tables: The tables that hold them.
        show: Column names. The first of `entities` with such a column wins, unless the name is `users.NAME` or
            `items.NAME`.
        entities: The id columns that the result has.

    Raises:
        OptionError: If no table of `entities` has a column with one of the names.
    """
    available: dict[str, ShownAttribute] = {}
    for entity in entities:
        table = tables.get_attributes(entity)
        for name in table.frame.columns if table else ():
            available.setdefault(name, ShownAttribute(entity, name))
            available[f"{entity}s.{name}"] = ShownAttribute(entity, name)
    # Headers are read in lower case.
    names = [str(name).strip().casefold() for name in ([show] if isinstance(show, str) else show or ())]
    for name in names:
        if name not in available:
            sources = " or ".join(f"`{entity}s`" for entity in entities)
            choices = ", ".join(dict.fromkeys(repr(attribute.name) for attribute in available.values()))
            fix = f"give one of {choices}" if choices else "give that table"
            raise OptionError(f"`show` names {name!r}, which is not an attribute in {sources}: {fix}")
    return list(dict.fromkeys(available[name] for name in names))


def add_attribute_columns(
    frame: pl.DataFrame, tables: Tables, attributes: Sequence[ShownAttribute], time: np.ndarray | int
) -> pl.DataFrame:
    """Append a column for each attribute, with null for an id that has no row at the time.

    Args:
        frame: A result with the id column `user` or `item` of each attribute.
        tables: The tables that hold the attributes.
        attributes: The columns to add. A name that is taken gets the prefix `item_` or `user_`.
        time: The forecast time in ticks, for all rows or for each row.
    """
    for entity, name in attributes:
        column_name = name
        while column_name in frame:
            column_name = f"{entity}_{column_name}"
        frame = frame.with_columns(_gather_values(tables, entity, name, frame[entity], time).alias(column_name))
    return frame


def find_item_titles(tables: Tables, item_ids: Sequence[str], time: int) -> dict[str, str]:
    """Return the title of each item that has one at `time`, from the first column such as `title` or `name`."""
    table = tables.item_attributes
    titles = table.frame.select(pl.selectors.matches(TITLE_PATTERN) & pl.selectors.string()) if table else None
    if titles is None or not titles.width:
        return {}
    values = _gather_values(tables, "item", titles.columns[0], pl.Series(item_ids, dtype=pl.String), time)
    return {item_id: title for item_id, title in zip(item_ids, values, strict=True) if title is not None}


def _gather_values(tables: Tables, entity: Entity, name: str, ids: pl.Series, time: np.ndarray | int) -> pl.Series:
    """Return each id's value at its time. A column of whole numbers becomes Int64, so that 1995 is not 1995.0."""
    table = tables.get_attributes(entity)
    assert table is not None
    indices = tables.get_vocabulary(entity).get_indices(ids.cast(pl.String))
    rows = table.find_rows_at(indices, np.full(len(ids), time, np.int64))
    column = table.frame[name]
    values = column.gather(pl.Series(rows).replace(-1, None))
    is_integral = column.dtype.is_float() and ((column == column.floor()) & (column.abs() < 2**53)).all()
    return values.cast(pl.Int64) if is_integral else values
