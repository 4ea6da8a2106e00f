"""Detects a change of ids in the log rows that are newer than a run's training data, which no sample can cover."""

import numpy as np
import polars as pl

from influence.data.first_times import get_row_first_times
from influence.data.tables import Entity, Tables
from influence.errors import ValidationError
from influence.validation.report import Finding

MIN_ROWS = 200  # needed on each side of a change
MIN_IDS = 10  # distinct ids needed after it


def validate_new_ids(tables: Tables, entity: Entity, trained_until: int, anomalies: list[Finding]) -> None:
    """Append an anomaly if every user, or item, that was known at the tick `trained_until` stops at once.

    Raises:
        ValidationError: If most of the later ids are known ones in another format.
    """
    log = tables.events
    row_entities = getattr(log, entity)
    layout = log.get_layout(entity)
    entity_times = getattr(log, f"{entity}_time")
    if (get_row_first_times(layout, entity_times, row_entities[-MIN_ROWS:]) <= trained_until).any():
        return
    ids = tables.get_vocabulary(entity).ids
    first_times = get_row_first_times(layout, entity_times, slice(len(ids)))
    is_known = first_times <= trained_until
    if not is_known.any():
        return
    last_known_time = entity_times[layout.get_bounds(np.flatnonzero(is_known))[1] - 1].max()
    start, stop = (int(np.searchsorted(log.time, last_known_time, side)) for side in ("left", "right"))
    row = start + int(np.flatnonzero(is_known[row_entities[start:stop]])[-1]) + 1
    known_ids = ids.filter(is_known)
    new_ids = ids.gather(np.unique(row_entities[row : row + MIN_ROWS])).sort()
    if row < MIN_ROWS or len(new_ids) < MIN_IDS:
        return
    message = (
        f"{tables.source_names['actions']} has only new {entity}s from "
        f"{tables.time_encoding.format_time(log.time[row])} on, such as {new_ids[0]!r}, and none of the run's, "
        f"such as {ids[int(row_entities[row - 1])]!r}"
    )
    if _count_reformatted_ids(new_ids, known_ids) > len(new_ids) / 2:
        raise ValidationError(f"{message}: export every row with the same id format or, if it is, train a new run")
    # Where ids fade out or never recur, as with news or sessions, few of the preceding rows have established ones.
    is_established = first_times[row_entities[row - MIN_ROWS : row]] < min(trained_until, log.time[row - MIN_ROWS])
    if is_established.mean() > 0.5:
        message += f": if they are the same {entity}s under other ids, the forecast is wrong"
        anomalies.append(Finding("new_ids", message, int(log.time[row])))


def _count_reformatted_ids(new_ids: pl.Series, known_ids: pl.Series) -> int:
    """Count the `new_ids` that equal a known id but for case, leading zeros, `.0` or an added or removed prefix.

    A replaced prefix, as from spring12 to summer12, may name a new catalog.
    """
    text = pl.col("id").str.to_lowercase().str.replace(r"^(\D*)0*(\d+)(\.0)?$", "${1}${2}")
    number = text.str.replace(r"^\D*(\d+)$", "${1}")
    new, known = (ids.to_frame("id").with_columns(text=text, number=number) for ids in (new_ids, known_ids))
    new_text = pl.col("text")
    known_text = pl.col("text_known")
    is_alias = new_text.str.ends_with(known_text) | known_text.str.ends_with(new_text)
    return new.join(known, "number", suffix="_known").filter(is_alias)["id"].n_unique()
