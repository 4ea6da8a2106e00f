"""Detection of posted rows that the export already holds.

Tables are sets of rows, so an exact copy of an exported row changes nothing. This module also finds the inexact copies.
"""

import numpy as np
import polars as pl

from influence.data.derived import cache_per_tables
from influence.data.tables import Tables
from influence.io.cells import cast_ids_to_text
from influence.serving.rows import read_timed_frames

RESOLUTION_SAMPLE_ROWS = 10_000


def find_exported_rows(export: Tables, table_name: str, columns: dict[str, list], row_count: int) -> np.ndarray:
    """Return whether `export` has its own version of each row, which then takes precedence."""
    is_exported = np.zeros(row_count, bool)
    if table_name == "actions" and export.activity is not None:  # Without it, only a pair's first action is kept.
        for frame, row_indices, times in read_timed_frames(export, table_name, columns):
            is_exported[row_indices] = _match_actions(export, frame, times)
    elif table_name in ("users", "items"):
        entity = table_name.removesuffix("s")
        attributes = export.get_attributes(entity)
        if attributes is not None:
            for frame, row_indices, times in read_timed_frames(export, table_name, columns):
                entities = export.get_vocabulary(entity).get_indices(cast_ids_to_text(frame[entity]))
                export_rows = attributes.find_rows_at(entities, times)
                is_exported[row_indices] = (export_rows >= 0) & (attributes.time[export_rows] == times)
    return is_exported


def may_hold_actions(export: Tables, times: np.ndarray) -> bool:
    """Return False if `find_exported_rows` can match no action at `times`. The cost does not depend on the log."""
    return export.activity is not None and times.min() < export.last_action_time + _estimate_time_resolution(export)


@cache_per_tables
def _estimate_time_resolution(export: Tables) -> int:
    """Return the number of ticks to which the export's latest times are rounded."""
    return max(int(np.gcd.reduce(export.events.time[-RESOLUTION_SAMPLE_ROWS:])), 1)


def _match_actions(export: Tables, frame: pl.DataFrame, times: np.ndarray) -> np.ndarray:
    """Return whether `export` has each action's user, item and type, at its time to the export's resolution.

    A database may truncate or round the posted time, as from milliseconds to seconds.
    """
    activity = export.activity
    assert activity is not None
    resolution = _estimate_time_resolution(export)
    is_recent = activity.time >= int(times.min()) - resolution
    exported = pl.DataFrame(
        {
            "user": activity.user[is_recent],
            "item": activity.item[is_recent],
            "action": pl.Series(activity.action_types).gather(activity.action_type[is_recent]),
            "time": activity.time[is_recent],
        }
    )
    posted = pl.DataFrame({"index": np.arange(len(frame))}).with_columns(
        user=export.users.get_indices(cast_ids_to_text(frame["user"])),
        item=export.items.get_indices(cast_ids_to_text(frame["item"])) if "item" in frame else 0,
        action=cast_ids_to_text(frame["action"]) if "action" in frame else pl.lit(""),
    )
    is_exported = np.zeros(len(frame), bool)
    for offset in (0, resolution // 2):
        rounded = posted.with_columns(time=(times + offset) // resolution * resolution).cast(exported.schema)
        is_exported[rounded.join(exported, exported.columns, "semi")["index"].to_numpy()] = True
    return is_exported
