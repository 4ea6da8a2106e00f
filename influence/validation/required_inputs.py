"""Checks that tables given for prediction hold the optional inputs that a run (a trained model) reads.

These are the user and item attributes, the `value` column, and actions other than adoptions (an adoption is a user's
first target action on an item).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from influence.data.attribute_types import describe_type_mismatch
from influence.data.attributes import QUANTILE_LEVELS
from influence.data.tables import ENTITIES, Entity, Tables
from influence.errors import ValidationError
from influence.validation.timeline import count_history_rows

MIN_COMPARED_ROWS = 50  # attribute values needed to compare a column with its training distribution
MAX_SCALE_RATIO = 20  # a larger change in magnitude suggests a change of unit


@dataclass(frozen=True)
class RequiredInputs:
    """The optional inputs that a model's features read.

    Attributes:
        attributes: For "user" and for "item", each column's encoding: its "quantiles" or its "categories".
        action_streams: For each stream of actions other than adoptions, its "types" and the tick "since" which it
            was read.
        has_values: Whether the `value` column is read.
    """

    attributes: dict[Entity, dict[str, dict[str, Any]]]
    action_streams: dict[str, dict[str, Any]]
    has_values: bool

    @property
    def action_types(self) -> list[str]:
        """The action types that are read as history."""
        return [action_type for stream in self.action_streams.values() for action_type in stream["types"]]


def validate_required_inputs(tables: Tables, required: RequiredInputs) -> None:
    """Raise `ValidationError` if `tables` lack an attribute, an action type or the values that `required` lists."""
    for entity in ENTITIES:
        _validate_attributes(tables, entity, required)
    activity = tables.activity
    source = tables.source_names.get("actions")
    if required.has_values and (activity is None or not activity.has_values):
        raise ValidationError(f"{source} has no value column, which the run was trained with: export it too")
    for name, stream in required.action_streams.items():
        # The action type "" is that of a log without an action column.
        if activity is None or (stream["types"] != [""] and activity.action_types == ("",)):
            raise ValidationError(f"{source} has no action column, which the run was trained with: export it too")
        if stream["since"] <= tables.log.time[-1] and not any(map(count_history_rows(tables).get, stream["types"])):
            raise ValidationError(
                f"{source} holds no {name} rows beside the adoptions, and the run was trained with them as history: "
                "export every action, repeats included"
            )


def _validate_attributes(tables: Tables, entity: Entity, required: RequiredInputs) -> None:
    """Raise `ValidationError` if an attribute column of `entity` is missing, or differs in type or distribution."""
    encodings = required.attributes[entity]
    if not encodings:
        return
    table = tables.get_attributes(entity)
    if table is None:
        raise ValidationError(
            f"the run was trained with {entity} attributes ({', '.join(encodings)}): give `{entity}s` too"
        )
    source = tables.source_names[f"{entity}s"]
    for name, encoding in encodings.items():
        column = table.frame.get_column(name, default=None)
        if column is None:
            raise ValidationError(f"{source} has no {name} column, which the run was trained with: export it too")
        was_numeric = "quantiles" in encoding
        is_numeric = column.dtype != pl.String
        if column.count() and is_numeric != was_numeric:
            expected = "numbers" if was_numeric else "categories"
            raise ValidationError(
                f"{name} in {source} held {expected} in training, and now does not: export it with the same type"
            )
        if len(column) < MIN_COMPARED_ROWS:
            continue
        describe = partial(_describe_mismatch, column, encoding, table.has_timestamps)
        mismatch = table.get_derived(("mismatch", name, repr(encoding | {"arrays": None})), describe)
        if mismatch:
            raise ValidationError(f"{name} in {source} {mismatch}: export it as for training, or train a new run")


def _describe_mismatch(column: pl.Series, encoding: dict[str, Any], has_timestamps: bool) -> str | None:
    """Describe how a column differs from its training `encoding` by more than drift, or return None."""
    values = column.drop_nulls()
    if not len(values):
        return None if has_timestamps else "is empty"  # a timestamped table may end before the column's first value
    if len(values) < MIN_COMPARED_ROWS:
        return None
    if "quantiles" in encoding:
        training_scale = _estimate_scale(np.array(encoding["quantiles"]))
        scale = _estimate_scale(np.unique(np.quantile(values.to_numpy(), QUANTILE_LEVELS)))
        if training_scale and scale and max(training_scale / scale, scale / training_scale) > MAX_SCALE_RATIO:
            return f"has values around {scale:.3g}, against {training_scale:.3g} in training, as if in another unit"
        return None
    categories = encoding["categories"]
    if categories and not values.is_in(categories).any():
        return f"has values such as {values[0][:40]!r}, and none of the run's, such as {categories[0][:40]!r}"
    return describe_type_mismatch(values, encoding)


def _estimate_scale(quantiles: np.ndarray) -> float:
    """Return the median magnitude of the distinct nonzero `quantiles`, or 0 if there are fewer than three."""
    magnitudes = np.abs(quantiles[quantiles != 0])
    return float(np.median(magnitudes)) if len(magnitudes) >= 3 else 0.0
