"""The comparison of lists with the actions that followed them. docs/campaigns.md defines the keys of the result."""

import logging
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from influence.campaigns.groups import CONTROL, TREATMENT
from influence.campaigns.lift import estimate_lift, estimate_rate
from influence.data.queries import Queries
from influence.data.tables import ENTITIES, Entity, Tables
from influence.errors import InputError, ValidationError
from influence.retrieval.exclusions import match_saved_ids
from influence.tasks.target import ANY_ACTION
from influence.validation.horizons import compute_window_lengths, parse_horizon
from influence.validation.timeline import (
    find_coarse_grid,
    find_complete_until,
    find_last_action_time,
    find_log_span,
    floor_to_grid,
)

logger = logging.getLogger("influence")
MAX_IDLE_FRACTION = 0.05  # of a window, at the start or end of the log, which does not say when it was exported
WARNING_ID_OVERLAP = 0.1  # a smaller fraction of listed ids in the log suggests another kind of id
SHOWN_ITEM_COUNT = 20


def measure_lists(rows: pl.DataFrame, tables: Tables, horizon: str) -> dict[str, Any]:
    """Return the hits and the lift of lists. Rows whose window the log does not cover yet are `pending`.

    Args:
        rows: The result of `read_lists`.
        tables: The action log, read with `repeats`.
        horizon: The length of the window after each row's time, such as `7d`.

    Raises:
        InputError: If the ids do not match, or the log starts too late or covers no window.
    """
    format_time = tables.time_encoding.format_time
    rows = rows.with_columns(_match_ids(rows, tables, entity) for entity in ENTITIES)
    rows = _drop_probabilities_of_other_horizons(rows, tables, horizon)
    windows = _find_windows(tables, rows["time"].unique().sort().to_numpy(), horizon)
    rows = rows.join(windows.filter("is_complete"), on="time", maintain_order="left")
    queries = Queries.from_arrays(*(rows[name].to_numpy() for name in ("user_index", "item_index", "time")))
    is_hit = ANY_ACTION.compute_delays(tables, queries) <= (rows["end"] - rows["time"]).to_numpy()
    rows = rows.with_columns(is_hit=is_hit, is_repeat=ANY_ACTION.find_repeats(tables, queries))
    _warn_about_overlaps(rows)
    lift = estimate_lift(rows)
    if lift and (omitted_count := len(rows.filter(group=TREATMENT)) - lift["rows"]):
        logger.warning("the lift leaves out %d treatment row(s) of lists without a control group", omitted_count)
    periods = [
        {"time": format_time(time), "end": format_time(period["end"][0])} | _summarize_groups(period)
        for (time,), period in rows.sort("time", maintain_order=True).group_by("time", maintain_order=True)
    ]
    items = rows.group_by("item").agg(rows=pl.len(), hits=pl.sum("is_hit"), expected_hits=_sum_probabilities())
    return _summarize_groups(rows) | {
        "horizon": horizon,
        "lift": lift,
        "periods": periods,
        "pending": [format_time(time) for time in windows.filter(is_complete=False)["time"]],
        "items": items.sort("rows", "item", descending=[True, False]).head(SHOWN_ITEM_COUNT).to_dicts(),
    }


def _match_ids(rows: pl.DataFrame, tables: Tables, entity: Entity) -> pl.Series:
    """Return the column `{entity}_index`, with -1 for an id that has no action."""
    known_ids = tables.get_vocabulary(entity).ids
    source = tables.source_names["actions"]
    indices = match_saved_ids(rows[entity], known_ids)
    overlap = len(np.unique(indices[indices >= 0])) / min(rows[entity].n_unique(), len(known_ids))
    examples = f"the list has ids such as {rows[entity][0]!r}, and {source} such as {known_ids[0]!r}"
    if not overlap:
        raise ValidationError(
            f"none of the listed {entity}s is in the action log: {examples}. Use one kind of id, and export the log "
            "with its earlier history"
        )
    if overlap < WARNING_ID_OVERLAP:
        logger.warning("few of the listed %ss are in the action log: %s", entity, examples)
    return pl.Series(f"{entity}_index", indices)


def _drop_probabilities_of_other_horizons(rows: pl.DataFrame, tables: Tables, horizon: str) -> pl.DataFrame:
    """Set `probability` to null where a row's own horizon has another length. Its hit and the lift remain valid."""
    length = parse_horizon(tables, horizon)
    for list_horizon in rows["horizon"].drop_nulls().unique(maintain_order=True):
        with suppress(InputError):  # Another system's list may have any text in that column.
            if parse_horizon(tables, list_horizon) == length:
                continue
        message = "a list was made for the horizon %r, and `horizon` is %r: its expected hits are left out"
        logger.warning(message, list_horizon, horizon)
        rows = rows.with_columns(probability=pl.when(pl.col("horizon").ne_missing(list_horizon)).then("probability"))
    return rows


def _find_windows(tables: Tables, times: np.ndarray, horizon: str) -> pl.DataFrame:
    """Return each of the ascending `times` with its window's `end`, and whether the log `is_complete` up to that."""
    format_time = tables.time_encoding.format_time
    source = tables.source_names["actions"]
    length = parse_horizon(tables, horizon)
    ends = times + compute_window_lengths(tables, horizon, times)
    _, last_event = find_log_span(tables, length)
    grid = find_coarse_grid(tables, length)
    event_times = tables.events.time
    gaps = np.diff(event_times[slice(*np.searchsorted(event_times, [times[0], ends[-1]], "right"))])
    max_idle_time = min(MAX_IDLE_FRACTION * length, 2 * gaps.max() if len(gaps) else length)
    log_start = (tables.activity or tables.log).time.min()
    if log_start > times[0] + max(max_idle_time, grid.step if grid else 0):
        raise ValidationError(
            f"{source} starts at {format_time(log_start)}, after the list of {format_time(times[0])}: export the log "
            "from before that time, with the same time unit"
        )
    required_ends = floor_to_grid(tables, length, ends)
    log_end = find_last_action_time(tables, length, warn=False)
    is_complete = (required_ends < last_event) | (
        (required_ends - log_end <= max_idle_time)
        & (find_complete_until(tables, length, required_ends) >= required_ends)
    )
    if not is_complete.all():
        index = is_complete.argmin()
        complete_until = find_complete_until(tables, length, np.array([min(log_end, required_ends[index])]))[0]
        message = (
            f"{source} is complete up to {format_time(complete_until)}, and the window of the list of "
            f"{format_time(times[index])} ends at {format_time(ends[index])}"
        )
        if not is_complete.any():
            raise ValidationError(f"{message}: export the log after that time, or give a shorter `horizon`")
        logger.warning("%s: %d list(s) are left out", message, (~is_complete).sum())
    return pl.DataFrame({"time": times, "end": ends, "is_complete": is_complete})


def _warn_about_overlaps(rows: pl.DataFrame) -> None:
    """Warn if a pair is listed again before its window ends, so that one action can be two hits."""
    if rows["time"].n_unique() > 1:
        overlaps = rows.sort("time").filter(pl.col("time") < pl.col("end").shift().over("user", "item"))
        if len(overlaps):
            logger.warning("%d row(s) repeat a pair within its horizon, so one action may be two hits", len(overlaps))


def _sum_probabilities() -> pl.Expr:
    """The expected hits, which are null unless every row has a probability."""
    return pl.when(~pl.col("probability").has_nulls()).then(pl.sum("probability"))


def _summarize_groups(rows: pl.DataFrame) -> dict[str, Any]:
    groups = {name: rows.filter(group=name) for name in (TREATMENT, CONTROL)}
    return _summarize_rows(rows) | {
        "groups": {name: _summarize_rows(part) for name, part in groups.items() if len(part)}
    }


def _summarize_rows(rows: pl.DataFrame) -> dict[str, Any]:
    rate = estimate_rate(rows.with_columns(weight=1.0))
    counts = rows.select(
        rows=pl.len(),
        users=pl.n_unique("user"),
        hits=pl.sum("is_hit"),
        repeat_hits=(pl.col("is_hit") & pl.col("is_repeat")).sum(),
        expected_hits=_sum_probabilities(),
    )
    return counts.row(0, named=True) | {"conversion_rate": rate.value, "conversion_interval": [rate.low, rate.high]}
