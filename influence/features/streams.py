"""Splits the action log into streams, for the feature groups that repeat their columns for each action type.

A stream is the rows of one action type, of several rare types together, or of the adoptions (each user's first action
of the predicted type on an item). This module selects the streams at training time, fits a rank encoding of their
values (such as ratings), and indexes each stream like the adoption log so that kernels can query it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from influence.data.action_appending import index_activity
from influence.data.activity import RowSelection
from influence.data.attributes import QUANTILE_LEVELS
from influence.data.log import EventLog
from influence.data.tables import Tables
from influence.features.base import MIN_CATEGORY_ROWS, FeatureColumn, allocate_records

MAX_STREAMS = 8  # non-adoption streams; with more action types than this, the rarest share the last stream
ADOPTION_STREAM = "adoptions"
# By stream name: its action "types" (empty for the adoptions), and either "since" or "levels" and "ranks".
StreamSpecs = dict[str, dict[str, Any]]


class ActionStream(NamedTuple):
    """One indexed stream. The value arrays hold float32 ranks from -0.5 to 0.5, or are empty if it has no values."""

    log: EventLog  # all rows
    first_event_log: EventLog  # only the first row of each (user, item) pair
    user_value: np.ndarray  # aligned with `log.user_time`
    item_value: np.ndarray  # aligned with `log.item_time`
    lookup_value: np.ndarray  # aligned with `log.lookup_time`


def select_activity_streams(tables: Tables) -> StreamSpecs:
    """Group the non-adoption actions into streams of at least `MIN_CATEGORY_ROWS` rows.

    Returns:
        For each stream, its action "types", and "since", the time at which it reached the minimum row count.
    """
    activity = tables.activity
    if activity is None:
        return {}
    counts = np.bincount(activity.action_type[~activity.adoption_mask], minlength=len(activity.action_types))
    ranked_types = [activity.action_types[code] for code in np.argsort(-counts, kind="stable") if counts[code]]
    separate_types = ranked_types if len(ranked_types) <= MAX_STREAMS else ranked_types[: MAX_STREAMS - 1]
    rare_types = ranked_types[len(separate_types) :]
    # A log without an `action` column has one unnamed type, whose non-adoption rows are repeats.
    stream_types = {repr(action_type) if action_type else "repeats": [action_type] for action_type in separate_types}
    if rare_types:
        stream_types["others"] = rare_types
    specs = {}
    for name, types in stream_types.items():
        times = activity.time[activity.select_rows(types)]
        if len(times) >= MIN_CATEGORY_ROWS:
            threshold_time = np.partition(times, MIN_CATEGORY_ROWS - 1)[MIN_CATEGORY_ROWS - 1]
            specs[name] = {"types": types, "since": int(threshold_time)}
    return specs


def fit_value_encodings(tables: Tables, streams: StreamSpecs) -> StreamSpecs:
    """Fit a piecewise linear map from value to rank, for the adoptions and each of `streams`.

    Returns:
        For each stream with enough values that are not all equal: its "types", some quantiles ("levels"), and their
        "ranks". A level's rank is the fraction of values below it plus half the fraction equal to it.
    """
    activity = tables.activity
    if activity is None:
        return {}
    stream_types: dict[str, list[str]] = {ADOPTION_STREAM: []}
    stream_types |= {name: spec["types"] for name, spec in streams.items()}
    specs: StreamSpecs = {}
    for name, types in stream_types.items():
        values = activity.value[activity.select_rows(types)]
        values = np.sort(values[~np.isnan(values)])
        if len(values) >= MIN_CATEGORY_ROWS and values[0] < values[-1]:
            levels = np.unique(np.quantile(values, QUANTILE_LEVELS, method="nearest"))
            ranks = (np.searchsorted(values, levels) + np.searchsorted(values, levels, "right")) / (2 * len(values))
            specs[name] = {"types": types, "levels": levels.tolist(), "ranks": ranks.tolist()}
    return specs


def _index_stream(
    tables: Tables, types: tuple[str, ...], levels: tuple[float, ...], ranks: tuple[float, ...]
) -> ActionStream:
    """Index the rows of the action `types`. With `levels`, use only the rows that have a value, and encode it."""
    selection = RowSelection(types, levels=levels, ranks=ranks)
    log, values = index_activity(tables, selection)
    # Adoptions are already unique per pair.
    first_event_log = index_activity(tables, selection._replace(first_only=True)).log if types else log
    user_value, lookup_value, item_value = values or [np.empty(0, np.float32)] * 3
    return ActionStream(log, first_event_log, user_value, item_value, lookup_value)


def build_prefixed_columns(prefixes: Iterable[str], columns: dict[str, FeatureColumn]) -> dict[str, FeatureColumn]:
    """Return a copy of `columns` for each prefix, named "<prefix> <column>"."""
    return {f"{prefix} {name}": column for prefix in prefixes for name, column in columns.items()}


def fill_stream_features(
    tables: Tables,
    specs: StreamSpecs,
    columns: dict[str, FeatureColumn],
    fill_stream: Callable[[ActionStream, np.ndarray], None],
    out: np.ndarray,
) -> None:
    """Call `fill_stream(stream, records)` for each stream in `specs`, and copy the records to its fields of `out`."""
    for stream_name, spec in specs.items():
        stream = _index_stream(
            tables, tuple(spec.get("types", ())), tuple(spec.get("levels", ())), tuple(spec.get("ranks", ()))
        )
        records = allocate_records(len(out), columns)
        fill_stream(stream, records)
        for name in columns:
            out[f"{stream_name} {name}"] = records[name]
