"""The interface of a feature group, and the kernels that several groups share.

A query is a (user, item, time) triple, and its features read only events up to that time. An adoption is a user's
first action on an item. Times are integer ticks. The horizon is the length of the prediction window, and an age is an
elapsed time divided by the horizon. Every loop over history is capped, so that the cost of a query is bounded even
for high-degree users and popular items.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from influence.data.graph import MIN_TIME, AdjacencyIndex
from influence.data.log import EventLog
from influence.data.point_in_time import get_edge_start_time
from influence.data.queries import Queries
from influence.data.tables import Entity, Tables
from influence.kernels import find_upper_bound, inner_kernel

MAX_AGE = 500.0  # upper bound of an age, and the age of an event that has not occurred
UNDATED_EDGE_AGE = 1e5  # age of an edge without a start time
MIN_AGE = 1 / 128  # added to an age before its logarithm is taken
# Lengths of the windows of trailing counts, in horizons, by column name suffix.
TRAILING_WINDOWS = {"sixteenth": 1 / 16, "quarter": 1 / 4, "1": 1, "4": 4, "16": 16}
MIN_CATEGORY_ROWS = 10  # minimum row count for a category or an action type to get columns


class FeatureColumn(NamedTuple):
    """The definition of one feature.

    Attributes:
        log_offset: The feature is log(raw value + log_offset), or the raw value if this is None.
        description: The raw value's definition, for the feature reference in the documentation.
        graph_component: Set only for a column that reads the graph in a group that otherwise does not. It is the
            name under which the `omit` option removes the column.
    """

    log_offset: float | None
    description: str
    graph_component: str = ""


@dataclass(frozen=True)
class FeatureSettings:
    """The feature parameters that are fitted at training time.

    Attributes:
        horizon: The length of the prediction window, in ticks.
        ticks_per_day: The length of a day, or 0 to disable the time-of-day features.
        relations: The edge types that get a column, most frequent first.
        user_attributes: The encoding of each column of the users table.
        item_attributes: The encoding of each column of the items table.
        activity_streams: The streams of non-adoption actions that get columns (see `streams.py`).
        value_streams: The streams whose values, such as ratings, get columns.
    """

    horizon: int
    ticks_per_day: int
    relations: list[str]
    user_attributes: dict[str, dict[str, Any]]
    item_attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    activity_streams: dict[str, dict[str, Any]] = field(default_factory=dict)
    value_streams: dict[str, dict[str, Any]] = field(default_factory=dict)

    def get_attribute_encodings(self, side: Entity) -> dict[str, dict[str, Any]]:
        """Return the column encodings of the users table or of the items table."""
        return self.user_attributes if side == "user" else self.item_attributes


class FeatureContext(NamedTuple):
    """A batch of queries with the adoption log and the graph, as a tuple that numba kernels accept."""

    queries: Queries
    log: EventLog
    followees: AdjacencyIndex
    followers: AdjacencyIndex
    directed: bool
    horizon: int


@dataclass(frozen=True)
class FeatureRequest:
    """The input of `FeatureGroup.fill_features`, which runs on several threads with one request each."""

    context: FeatureContext
    tables: Tables
    settings: FeatureSettings
    use_graph: bool  # False if the graph must not be read
    get_feature: Callable[[str], np.ndarray]  # maps "group.column" of an earlier group to these queries' values


class FolloweeRows(NamedTuple):
    """For each query, one row for each of the followees who adopted the item most recently."""

    counts: np.ndarray  # int64 [queries]: the number of rows of each query
    rows: np.ndarray  # records of `FeatureGroup.followee_columns`, in query order


@dataclass(frozen=True)
class FeatureGroup:
    """A set of features that one function computes.

    Attributes:
        name: The prefix of the features' names.
        version: Saved runs store it with `name`, so any change in the computed values requires a new version.
        columns: The columns by name, or a function that builds them from the settings.
        fill_features: Called as `fill_features(request, out)`. It writes raw values into the zero-initialized record
            array `out`, which has one record per query: `out[index].name` in a kernel, or `out["name"]` with numpy.
        uses_graph: Whether all of the group's columns read the graph.
        sort_key: Queries arrive sorted by this key and then by time, so that consecutive queries can share work.
        is_user_only: Whether the values depend only on the user, the time, `horizon` and `ticks_per_day`, so that
            they can be cached per user.
        followee_columns: The columns of the `FolloweeRows` that `fill_features` returns, if any.
    """

    name: str
    version: int
    columns: dict[str, FeatureColumn] | Callable[[FeatureSettings], dict[str, FeatureColumn]]
    fill_features: Callable[[FeatureRequest, np.ndarray], FolloweeRows | None]
    uses_graph: bool = False
    sort_key: Literal["user", "item"] = "user"
    is_user_only: bool = False
    followee_columns: dict[str, FeatureColumn] = field(default_factory=dict)

    def get_columns(self, settings: FeatureSettings) -> dict[str, FeatureColumn]:
        """Return the group's columns under `settings`, by name."""
        return self.columns(settings) if callable(self.columns) else self.columns


def allocate_records(count: int, columns: dict[str, FeatureColumn]) -> np.ndarray:
    """Return `count` zero-initialized records with a float32 field for each column."""
    return np.zeros(count, [(name, np.float32) for name in columns])


@inner_kernel
def is_same_as_previous(keys: np.ndarray, times: np.ndarray, index: int) -> bool:
    """Return whether query `index` has the same key (user or item) and time as the query before it."""
    return index > 0 and keys[index] == keys[index - 1] and times[index] == times[index - 1]


@inner_kernel
def compute_age(event_time: int, time: int, horizon: int) -> float:
    """Return (time - event_time) / horizon, capped at `MAX_AGE`."""
    return min((time - event_time) / horizon, MAX_AGE)


@inner_kernel
def count_in_window(times: np.ndarray, start: int, stop: int, time: int, window_ticks: float) -> int:
    """Count the entries of the sorted `times[start:stop]` that are later than `time - window_ticks`."""
    window_start = time - int(min(window_ticks, 2.0**61))  # the cap prevents int64 overflow
    return stop - find_upper_bound(times, start, stop, window_start)


@inner_kernel
def compute_recent_mean(values: np.ndarray, index_range: tuple[int, int], max_count: int) -> float:
    """Return sum / (count + 1) of the last `max_count` values in the (start, stop) `index_range`.

    The extra 1 in the denominator shrinks the mean of a few values toward 0.
    """
    stop = index_range[1]
    start = max(index_range[0], stop - max_count)
    total = 0.0
    for index in range(start, stop):
        total += values[index]
    return total / (stop - start + 1)


@inner_kernel
def compute_edge_age(adjacency: AdjacencyIndex, edge: int, time: int, horizon: int) -> float:
    """Return an edge's age in horizons, capped at `UNDATED_EDGE_AGE`, which is also the age of an undated edge."""
    start_time = get_edge_start_time(adjacency, edge)
    return UNDATED_EDGE_AGE if start_time == MIN_TIME else min((time - start_time) / horizon, UNDATED_EDGE_AGE)
