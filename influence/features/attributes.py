"""Numeric encodings of the columns of the users table or the items table, from the row that applies at the query time.

A number becomes a quantile rank, a category is one-hot encoded, and a date becomes an age. Text, tags and vectors give
their leading components. An undated column that [summarizes the action log](attributes.md#leakage) would leak the
future, and is excluded.
"""

from functools import partial

import numpy as np
import polars as pl

from influence.data.attribute_types import get_attribute_type
from influence.data.tables import Entity
from influence.features.base import FeatureColumn, FeatureGroup, FeatureRequest, FeatureSettings
from influence.features.encodings import (
    MAX_CATEGORIES,
    compute_quantile_ranks,
    get_date_seconds,
    get_row_vectors,
    get_visibility_times,
)
from influence.features.vectorizers import MAX_COMPONENTS, count_components


def build_columns(side: Entity, settings: FeatureSettings) -> dict[str, FeatureColumn]:
    """Return the rank, age, one-hot, component and missing-value columns of the users table or the items table."""
    rank_column = FeatureColumn(None, f"quantile rank of the value among the {side}s, from 0 to 1; 0.5 if missing")
    age_column = FeatureColumn(None, "asinh of the date's age in horizons; that of the median age if missing")
    category_column = FeatureColumn(
        None, f"1 if the {side} has this category; the {MAX_CATEGORIES} most frequent categories get a column"
    )
    component_column = FeatureColumn(
        None, f"one of the {MAX_COMPONENTS} leading components of the text, the tags or the vector; 0 if missing"
    )
    missing_column = FeatureColumn(None, f"1 if the value is missing or the {side} is not in the table")
    columns = {}
    for name, encoding in settings.get_attribute_encodings(side).items():
        if "ticks_per_second" in encoding:
            columns[f"{name!r} age"] = age_column
        elif get_attribute_type(encoding) in ("number", "date"):
            columns[f"{name!r} rank"] = rank_column
        for category in encoding.get("categories", ()):
            columns[f"{name!r} is {category!r}"] = category_column
        for index in range(count_components(encoding)):
            columns[f"{name!r} component {index}"] = component_column
        columns[f"{name!r} missing"] = missing_column
    return columns


def fill_features(side: Entity, request: FeatureRequest, out: np.ndarray) -> None:
    """Write the encoded attributes of each query's user or item into `out`, one record per query."""
    tables = request.tables
    queries = request.context.queries
    table = tables.get_attributes(side)
    assert table is not None
    rows = table.find_rows_at(getattr(queries, side), queries.time)
    for name, encoding in request.settings.get_attribute_encodings(side).items():
        attribute_type = get_attribute_type(encoding)
        is_visible = rows >= 0
        visible_from = get_visibility_times(tables, side, name, encoding)
        is_visible[is_visible] = visible_from[rows[is_visible]] <= queries.time[is_visible]
        visible_rows = rows[is_visible]
        if attribute_type == "date":
            seconds = np.full(len(rows), np.nan)
            seconds[is_visible] = get_date_seconds(table, name, encoding)[visible_rows]
            values = pl.Series(seconds, nan_to_null=True)
        else:
            values = table.frame[name].gather(pl.Series(rows).set(pl.Series(~is_visible), None))
        out[f"{name!r} missing"] = values.is_null().to_numpy()

        if "ticks_per_second" in encoding:
            ages = np.nan_to_num(queries.time - seconds * encoding["ticks_per_second"], nan=encoding["median_age"])
            out[f"{name!r} age"] = np.arcsinh(ages / request.settings.horizon)
        elif attribute_type in ("number", "date"):
            quantiles = encoding["date_quantiles" if attribute_type == "date" else "quantiles"]
            out[f"{name!r} rank"] = np.nan_to_num(compute_quantile_ranks(values, quantiles), nan=0.5)
        for category in encoding.get("categories", ()):
            out[f"{name!r} is {category!r}"] = values.cast(pl.String).eq_missing(category).to_numpy()
        if count_components(encoding):
            vectors = get_row_vectors(table, name, encoding)
            for index, component in enumerate(vectors.components[visible_rows].T):
                out[f"{name!r} component {index}"][is_visible] = component
            out[f"{name!r} missing"][is_visible] = vectors.offsets[visible_rows] == vectors.offsets[visible_rows + 1]


# The documentation finds this module through `fill_features.__module__`, which a `partial` would not give.
GROUP = FeatureGroup(
    "attributes", 1, partial(build_columns, "user"), lambda request, out: fill_features("user", request, out)
)
ITEM_GROUP = FeatureGroup(
    "item-attributes", 1, partial(build_columns, "item"), lambda request, out: fill_features("item", request, out)
)
