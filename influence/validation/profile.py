"""A short statistical profile of tables, and the advice that follows from it. Times are in ticks, the log's unit."""

from typing import Any

import numpy as np
import polars as pl

from influence.data.first_seen import compute_first_action_times
from influence.data.tables import ENTITIES, Entity, Tables
from influence.data.time_grid import TimeGrid
from influence.errors import OptionError
from influence.io.time_encoding import TimeEncoding
from influence.validation.timeline import find_log_span

MIN_HORIZONS_PER_LOG = 10  # enough for training, validation and the test
WINDOWS_PER_DAY = (1, 24, 24 * 60, 86_400)  # of the suggested horizons: a day, an hour, a minute and a second
NOTABLE_REPEAT_FRACTION = 0.1
NOTABLE_NEW_FRACTION = 0.2
MIN_CONNECTED_FRACTION = 0.5


def suggest_horizon(tables: Tables) -> int:
    """Return a day, or a round duration that fits ten times into a shorter log, but at least the time resolution."""
    times = tables.events.time
    margin = len(times) // 100  # placeholder dates must not count towards the span
    max_horizon = max(int(times[-1 - margin] - times[margin]) // MIN_HORIZONS_PER_LOG, 1)
    ticks_per_day = tables.time_encoding.get_ticks_per_day() or 0
    candidates = [ticks_per_day // count for count in WINDOWS_PER_DAY if 0 < ticks_per_day // count <= max_horizon]
    horizon = candidates[0] if candidates else 10 ** int(np.log10(max_horizon))
    grid = TimeGrid.from_times(times, tables.time_encoding)
    return max(horizon, grid.step if grid else 1)


def build_profile(tables: Tables, horizon: int) -> dict[str, Any]:
    """Return the profile as JSON values. docs/validation.md defines its keys."""
    encoding = tables.time_encoding
    start, end = find_log_span(tables, horizon, warn=False)
    grid = TimeGrid.from_times(tables.events.time, encoding)
    resolution = grid and (f"{grid.step_months}mo" if grid.step_months else encoding.format_duration(grid.step))
    ticks_per_day = encoding.get_ticks_per_day()
    action_count = round(len(tables.log.time) / (1 - tables.repeat_fraction))
    is_actor = np.diff(tables.log.user_offsets) > 0
    profile: dict[str, Any] = {
        "actions": action_count,
        "other_actions": _count_other_actions(tables),
        "users": int(is_actor.sum()),
        "items": int((np.diff(tables.log.item_offsets) > 0).sum()),
        "start": encode_time(encoding, start),
        "end": encode_time(encoding, end),
        "time_resolution": resolution,
        "horizon": resolution
        if grid and grid.step_months and grid.step == horizon
        else _format_horizon(encoding, horizon),
        "actions_per_day": action_count * ticks_per_day / (end - start) if ticks_per_day and end > start else None,
        "repeat_fraction": tables.repeat_fraction,
        "new_user_fraction": _compute_new_fraction(tables, "user", horizon),
        "new_item_fraction": _compute_new_fraction(tables, "item", horizon),
        "edges": len(tables.graph.followees.user) if tables.has_graph else None,
        "connected_fraction": float(tables.graph.get_connected_mask()[is_actor].mean()) if tables.has_graph else None,
    }
    for entity in ENTITIES:
        table = tables.get_attributes(entity)
        schema = table.frame.schema if table else {}
        profile[f"{entity}_attributes"] = {name: "text" if schema[name] == pl.String else "number" for name in schema}
    return profile


def build_advice(tables: Tables, profile: dict[str, Any], has_horizon: bool) -> list[str]:
    """Return the suggestions for training that follow from the `profile` of `tables`."""
    advice = []
    if not has_horizon:
        advice.append(
            f"the checks assume `horizon={profile['horizon']!r}`: train with the period that you plan for, up to about "
            "a tenth of the log's span"
        )
    if profile["repeat_fraction"] >= NOTABLE_REPEAT_FRACTION and not tables.repeats:
        advice.append(
            f"{profile['repeat_fraction']:.0%} of the actions are repeats: give `repeats=True` to forecast them too"
        )
    if profile["new_item_fraction"] >= NOTABLE_NEW_FRACTION and tables.item_attributes is None:
        advice.append(
            f"{profile['new_item_fraction']:.0%} of the recent activity is on items less than a horizon old: give "
            "`items`, so that they can be listed before their first action, or a shorter `horizon`"
        )
    if tables.has_graph and profile["connected_fraction"] < MIN_CONNECTED_FRACTION:
        advice.append(
            f"only {profile['connected_fraction']:.0%} of the users who act have edges: check that `follows` is "
            "complete and has the same ids"
        )
    return advice


def encode_time(encoding: TimeEncoding, tick: int) -> str | float:
    """Return a tick as a JSON value in the form of the log's times: ISO 8601 text for a date, and else a number."""
    times = encoding.decode_ticks(np.array([tick]))
    if not times.dtype.is_temporal():
        return times.item()
    if times.dtype == pl.Date:
        return times.dt.to_string("%F").item()
    has_zone = getattr(times.dtype, "time_zone", None) is not None
    return times.dt.to_string("%+" if has_zone else "%FT%T%.f").item()


def _format_horizon(encoding: TimeEncoding, horizon: int) -> str:
    """Return text that `horizon` accepts: a duration, or a bare number if a duration would need `time_unit`."""
    text = encoding.format_duration(horizon)
    try:
        encoding.parse_duration(text)
    except OptionError:
        return str(encode_time(encoding, horizon))
    return text


def _count_other_actions(tables: Tables) -> int:
    activity = tables.activity
    return int((~activity.get_type_mask(activity.adoption_types or activity.action_types)).sum()) if activity else 0


def _compute_new_fraction(tables: Tables, entity: Entity, horizon: int) -> float:
    """Return the fraction of the later half of the events whose user, or item, first acted under `horizon` before."""
    events = tables.events
    rows = slice(len(events.time) // 2, None)
    first_times = compute_first_action_times(tables, entity)[getattr(events, entity)[rows]]
    return float((events.time[rows] - first_times < horizon).mean())
