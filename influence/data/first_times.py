"""The time of the first action or edge of given users or items, in time proportional to their number.

Results are int64 ticks. `MIN_TIME` means undated, and `MAX_TIME` means never. `tables` is a `Tables` object, compact or
not, and `indices` is an array or a slice of valid indices.
"""

from typing import Any

import numpy as np

from influence.data.constants import MAX_TIME, MIN_TIME
from influence.data.derived import TableChange, maintain_across_appends
from influence.data.graph import Graph
from influence.data.row_storage import RowLayout


def get_row_first_times(layout: RowLayout, times: np.ndarray, indices: np.ndarray | slice) -> np.ndarray:
    """Return the first of `times` in each row, or `MAX_TIME` if it is empty. Without `times`, rows are undated."""
    starts, stops = layout.get_bounds(indices)
    return np.where(stops > starts, times[np.minimum(starts, len(times) - 1)] if len(times) else MIN_TIME, MAX_TIME)


def find_first_action_times(tables: Any, entity: str, indices: np.ndarray | slice, any_type: bool = True) -> np.ndarray:
    """Return the time of each user's or item's first action. Without `any_type`, only adoptions count."""
    if any_type and tables.activity is not None:
        return _get_first_activity_times(tables, entity)[indices].copy()
    return get_row_first_times(tables.log.get_layout(entity), getattr(tables.log, f"{entity}_time"), indices)


def find_first_edge_times(graph: Graph, users: np.ndarray | slice) -> np.ndarray:
    """Return the start time of each user's first edge in either direction."""
    first_times = []
    for adjacency in (graph.followees, graph.followers):
        times = adjacency.sorted_time if len(adjacency.time) else adjacency.validity_interval["sorted_opens"]
        first_times.append(get_row_first_times(adjacency.layout, times, users))
    return np.minimum(*first_times)


def _update_first_activity_times(first_times: np.ndarray, change: TableChange, entity: str) -> np.ndarray:
    added_count = len(change.after.get_vocabulary(entity)) - len(first_times)
    first_times = np.append(first_times, np.full(added_count, MAX_TIME))
    if change.activity is not None:
        np.minimum.at(first_times, getattr(change.activity.rows, entity), change.activity.rows.time)
    return first_times


@maintain_across_appends(_update_first_activity_times)
def _get_first_activity_times(tables: Any, entity: str) -> np.ndarray:
    first_times = np.full(len(tables.get_vocabulary(entity)), MAX_TIME)
    np.minimum.at(first_times, getattr(tables.activity, entity), tables.activity.time)
    return first_times
