"""The time at which each user or item first appears in the tables.

Results are int64 ticks, indexed by vocabulary index. `MIN_TIME` means undated (present from the start), and `MAX_TIME`
means never.
"""

import numpy as np

from influence.data.derived import cache_per_tables
from influence.data.first_times import find_first_action_times, find_first_edge_times, get_row_first_times
from influence.data.graph import MIN_TIME
from influence.data.log import MAX_TIME
from influence.data.row_storage import RowLayout
from influence.data.tables import Entity, Tables

MIN_CACHED_FRACTION = 1 / 16  # of all users; a lookup of more computes the times of all, once


def get_first_times(offsets: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the first time in each CSR row `times[offsets[k] : offsets[k + 1]]`, or `MAX_TIME` if it is empty."""
    return get_row_first_times(RowLayout(offsets), times, slice(None))


def compute_first_action_times(tables: Tables, entity: Entity, any_type: bool = True) -> np.ndarray:
    """Return the time of each user's or item's first action. Without `any_type`, only adoptions count."""
    return find_first_action_times(tables, entity, slice(len(tables.get_vocabulary(entity))), any_type)


@cache_per_tables
def compute_item_launch_times(tables: Tables) -> np.ndarray:
    """Return the time of each item's first action of any type."""
    return compute_first_action_times(tables, "item")


def compute_listing_times(tables: Tables, entity: str) -> np.ndarray:
    """Return the time of each entity's first row in the users table (`entity="user"`) or the items table."""
    table = tables.get_attributes(entity)
    return (
        np.full(len(tables.get_vocabulary(entity)), MAX_TIME)
        if table is None
        else get_first_times(table.offsets, table.time)
    )


@cache_per_tables
def compute_user_first_seen_times(tables: Tables) -> np.ndarray:
    """Return the time of each user's first edge, action or dated row in the users table.

    An undated row does not count: the table may list only users who act later, which would leak the future.
    """
    return _compute_first_seen_times(tables, slice(len(tables.users)))


def find_first_seen_times(tables: Tables, entity: Entity, indices: np.ndarray) -> np.ndarray:
    """Return `compute_user_first_seen_times` or `compute_item_launch_times` at `indices`, and `MAX_TIME` for -1."""
    if len(indices) > MIN_CACHED_FRACTION * len(tables.get_vocabulary(entity)):
        times = (compute_user_first_seen_times if entity == "user" else compute_item_launch_times)(tables)[indices]
    elif entity == "user":
        times = _compute_first_seen_times(tables, np.maximum(indices, 0))
    else:
        times = find_first_action_times(tables, entity, np.maximum(indices, 0))
    return np.where(indices >= 0, times, MAX_TIME)


def find_listing_times(tables: Tables, entity: str, indices: np.ndarray) -> np.ndarray:
    """Return `compute_listing_times` at `indices`, and `MAX_TIME` for -1."""
    table = tables.get_attributes(entity)
    if table is None:
        return np.full(len(indices), MAX_TIME)
    return np.where(indices >= 0, get_row_first_times(RowLayout(table.offsets), table.time, indices), MAX_TIME)


def _compute_first_seen_times(tables: Tables, users: np.ndarray | slice) -> np.ndarray:
    first_times = np.minimum(find_first_action_times(tables, "user", users), find_first_edge_times(tables.graph, users))
    table = tables.user_attributes
    if table is None or not table.has_timestamps:
        return first_times
    starts, stops = RowLayout(table.offsets).get_bounds(users)
    starts = starts + (table.time.take(starts, mode="clip") == MIN_TIME)  # a user has at most one undated row
    return np.where(starts < stops, np.minimum(first_times, table.time.take(starts, mode="clip")), first_times)
