"""The features that depend only on the user and the time, kept between the chunks of a long list."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from influence.features.layout import GroupLayout, RowSet


class UserCacheEntry(NamedTuple):
    key: Any  # the forecast time and the settings
    is_cached: np.ndarray  # bool [users + 1]
    values: np.ndarray  # float32 [users + 1, columns]


UserFeatureCache = dict[str, UserCacheEntry]  # by feature group name


def get_user_cache_entry(user_cache: UserFeatureCache, group: GroupLayout, key: Any, user_count: int) -> UserCacheEntry:
    """Return the group's entry, which is replaced by an empty one if it was made for another `key`."""
    entry = user_cache.get(group.group.name)
    if entry is None or entry.key != key:
        row_count = user_count + 1  # the last row is for unknown users, whose index is -1
        values = np.zeros((row_count, len(group.log_offsets)), np.float32)
        entry = user_cache[group.group.name] = UserCacheEntry(key, np.zeros(row_count, bool), values)
    return entry


def fill_from_user_cache(
    entry: UserCacheEntry, rows: RowSet, fill_rows: Callable[[RowSet, np.ndarray], Any], out: np.ndarray
) -> None:
    """Fill `out` for a user-only group, calling `fill_rows` only for the users that `entry` lacks."""
    missing_rows = rows.take(np.flatnonzero(~entry.is_cached[rows.queries.user]))
    values = np.zeros((len(missing_rows.query_indices), out.shape[1]), np.float32)
    fill_rows(missing_rows, values)
    entry.values[missing_rows.queries.user] = values
    entry.is_cached[missing_rows.queries.user] = True
    entry.values.take(rows.queries.user, 0, out, "wrap")
