"""The full action log, for actions that have types (such as "view" and "buy") or values, or whose repeats count.

It holds both adoptions (a user's first action of an adoption type on an item) and all other actions, which serve only
as history. Users and items are vocabulary indices.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from influence.data.log import EventLog, IdRanks, build_log
from influence.data.row_storage import RowLayout


def argsort_distinct_actions(columns: list[np.ndarray]) -> np.ndarray:
    """Return the rows that sort the columns [user, item, time, action_type, value], without later duplicates."""
    user, item, time, action_type, value = columns
    order = np.lexsort([value, action_type, time, user.astype(np.int64) << 32 | item])
    comparable_value = np.nan_to_num(value, nan=np.inf)  # NaN would differ from itself
    sorted_columns = (column[order] for column in (user, item, time, action_type, comparable_value))
    differs_from_previous = np.any([column[1:] != column[:-1] for column in sorted_columns], axis=0)
    return order[np.append(True, differs_from_previous)]


@dataclass(frozen=True, eq=False)
class ActivityLog:
    """Distinct actions, sorted by (user, item, time, action_type, value), and then any appended ones in any order."""

    user: np.ndarray  # int32
    item: np.ndarray  # int32
    time: np.ndarray  # int64 ticks
    action_type: np.ndarray  # int32, an index into `action_types`
    value: np.ndarray  # float64, NaN where there is none
    action_types: tuple[str, ...]  # the action types, sorted; a log without them has the one type ""
    adoption_types: tuple[str, ...]  # the types that count as adoption; may be empty if there is only one type
    user_rows: tuple[RowLayout, np.ndarray] | None = None  # if rows were appended, the row numbers of each user

    @classmethod
    def from_columns(
        cls, columns: list[np.ndarray], action_types: Collection[str], adoption_types: Collection[str]
    ) -> "ActivityLog":
        """Sort and deduplicate the columns [user, item, time, action_type, value], whose rows may be in any order."""
        user, item, time, action_type, value = columns
        order = argsort_distinct_actions(columns)
        return cls(
            user=user.astype(np.int32)[order],
            item=item.astype(np.int32)[order],
            time=time[order],
            action_type=action_type.astype(np.int32)[order],
            value=value[order],
            action_types=tuple(action_types),
            adoption_types=tuple(sorted(set(adoption_types))),
        )

    @property
    def columns(self) -> list[np.ndarray]:
        return [self.user, self.item, self.time, self.action_type, self.value]

    @property
    def has_values(self) -> bool:
        return not (np.isnan(self.value[-1000:]).all() and np.isnan(self.value).all())  # The last rows usually decide.

    def replace_columns(self, columns: list[np.ndarray]) -> "ActivityLog":
        """Return a log with the same action types and these `columns`, which are taken to be sorted."""
        user, item, time, action_type, value = columns
        return ActivityLog(user, item, time, action_type, value, self.action_types, self.adoption_types)

    def take(self, mask: np.ndarray) -> "ActivityLog":
        """Return the rows of `mask`, of a sorted log."""
        return self.replace_columns([column[mask] for column in self.columns])

    @cached_property
    def _sort_order(self) -> np.ndarray:
        return argsort_distinct_actions(self.columns)

    def list_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return the indices of the rows of `mask`, sorted by (user, item, time, action_type, value)."""
        return np.flatnonzero(mask) if self.user_rows is None else self._sort_order[mask[self._sort_order]]

    def get_type_mask(self, action_types: Collection[str]) -> np.ndarray:
        """Return bool [rows]: whether each row has one of `action_types`."""
        return np.array([name in action_types for name in self.action_types])[self.action_type]

    @cached_property
    def adoption_mask(self) -> np.ndarray:
        """bool [rows]: whether each row is its (user, item) pair's first row of an adoption type."""
        rows = self.list_rows(self.get_type_mask(self.adoption_types or self.action_types))
        is_adoption = np.zeros(len(self.time), bool)
        is_adoption[_drop_duplicates(rows, self.user, self.item)] = True
        return is_adoption

    def select_rows(self, action_types: Collection[str]) -> np.ndarray:
        """Return the indices of the non-adoption rows of `action_types`, or of the adoptions if that is empty."""
        return self.list_rows(
            self.get_type_mask(action_types) & ~self.adoption_mask if action_types else self.adoption_mask
        )

    def build_adoption_log(self, user_count: int, item_count: int, id_ranks: IdRanks = None) -> EventLog:
        """Index the adoptions alone."""
        rows = self.adoption_mask
        return build_log(user_count, item_count, self.user[rows], self.item[rows], self.time[rows], id_ranks)


class RowSelection(NamedTuple):
    """Some rows of an `ActivityLog`; by default the adoptions. Whether a row is one depends only on its own pair."""

    action_types: tuple[str, ...] = ()  # selects the non-adoption rows of these types instead
    with_repeats: bool = False  # selects the distinct (user, item, time) rows of the adoption types instead
    # If given, only rows with a value are kept. The value `levels[k]` is encoded as `ranks[k] - 0.5`.
    levels: tuple[float, ...] = ()
    ranks: tuple[float, ...] = ()
    first_only: bool = False  # keeps only each pair's first row among those, without its value

    def select_rows(self, activity: ActivityLog) -> np.ndarray:
        """Return the indices of the selected rows, sorted by (user, item, time)."""
        if self.with_repeats:
            rows = activity.list_rows(activity.get_type_mask(activity.adoption_types or activity.action_types))
            return _drop_duplicates(rows, activity.user, activity.item, activity.time)
        rows = activity.select_rows(self.action_types)
        if self.levels:
            rows = rows[~np.isnan(activity.value[rows])]
        return _drop_duplicates(rows, activity.user, activity.item) if self.first_only else rows

    def encode_values(self, values: np.ndarray) -> np.ndarray | None:
        """Return `values` as float32 ranks from -0.5 to 0.5, or None if the selection has no values."""
        if not self.levels or self.first_only:
            return None
        return (np.interp(values, self.levels, self.ranks) - 0.5).astype(np.float32)


def _drop_duplicates(rows: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """Return the `rows` that differ from the previous one in any of `columns`."""
    is_distinct = np.zeros(len(rows), bool)
    is_distinct[:1] = True
    for column in columns:
        values = column[rows]
        is_distinct[1:] |= values[1:] != values[:-1]
    return rows[is_distinct]
