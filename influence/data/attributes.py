"""The indexed users table or items table, with point-in-time lookup of attributes.

An entity is a user or an item, identified by its vocabulary index. Each row is in effect from its time (in int64 ticks)
until the entity's next row.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import polars as pl

from influence.cache import BoundedCache
from influence.data.derived import MaintainedValues
from influence.data.graph import MIN_TIME
from influence.data.log import compute_row_offsets
from influence.data.point_in_time import find_attribute_row
from influence.data.row_storage import RowLayout, append_values
from influence.errors import TableError
from influence.io.cells import reject_cells
from influence.kernels import bare_kernel

QUANTILE_LEVELS = np.linspace(0, 1, 33)  # the quantiles against which numeric attributes are ranked
MAX_DERIVED_VALUES = 256
T = TypeVar("T")


class _DerivedCache(BoundedCache):
    """A cache that arrives empty in another process, since its lock cannot be sent."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _DerivedCache, (MAX_DERIVED_VALUES,)


def merge_row_arrays(arrays: list[np.ndarray], order: np.ndarray) -> np.ndarray:
    """Return the rows `order` of the concatenated `arrays`."""
    return np.concatenate(arrays).take(order, axis=0)


@dataclass(frozen=True, eq=False)
class AttributeTable:
    """Attribute rows, sorted by (entity, time)."""

    offsets: np.ndarray  # int64 [entities + 1], the first row of each entity
    time: np.ndarray  # int64 [rows], ascending for each entity; MIN_TIME where undated
    frame: pl.DataFrame  # the rows' attributes, if any: Float64 or String columns, with nulls
    # Values computed from the rows. A copy with other `offsets`, as after appending actions, shares them.
    derived: BoundedCache = field(default_factory=lambda: _DerivedCache(MAX_DERIVED_VALUES), repr=False)
    maintained: MaintainedValues = field(default_factory=MaintainedValues, repr=False)

    @classmethod
    def from_rows(cls, ids: pl.Series, entity: np.ndarray, time: np.ndarray, frame: pl.DataFrame) -> "AttributeTable":
        """Sort, deduplicate and index attribute rows.

        Args:
            ids: All ids of the vocabulary, in a series named "user" or "item".
            entity: Each row's index into `ids`.
            time: Each row's time, or `MIN_TIME`.
            frame: Each row's attributes.

        Raises:
            TableError: Two rows with the same entity and time differ.
        """
        order = _argsort_distinct_rows(ids, entity, time, frame, 0)
        return cls(compute_row_offsets(entity[order], len(ids)), time[order], _take_rows(frame, order))

    def reserve_entities(self, entity_count: int) -> "AttributeTable":
        """Return the same rows for a vocabulary that has grown to `entity_count` ids."""
        added_offsets = np.full(entity_count + 1 - len(self.offsets), len(self.time))
        return replace(self, offsets=append_values(self.offsets, added_offsets)) if len(added_offsets) else self

    def append_rows(
        self, ids: pl.Series, entity: np.ndarray, time: np.ndarray, frame: pl.DataFrame
    ) -> "AttributeTable":
        """Return this table, which has offsets for all `ids`, with more rows. The arguments are those of `from_rows`.

        Raises:
            TableError: Two rows with the same entity and time differ, or an attribute's type has changed.
        """
        old_frame, frame = _align_columns([self.frame, frame], [len(self.time), len(time)])
        layout = RowLayout(self.offsets)
        entities = np.unique(entity)
        old_rows = layout.list_slots(entities)
        entity = np.append(np.repeat(entities, layout.get_sizes(entities)), entity)
        time = np.append(self.time[old_rows], time)
        frame = pl.concat([_take_rows(old_frame, old_rows), frame])
        order = _argsort_distinct_rows(ids, entity, time, frame, len(old_rows))
        is_new = order >= len(old_rows)
        # A new row follows the old rows of its entity that precede it.
        old_counts: np.ndarray = np.cumsum(~is_new) - ~is_new
        positions = self.offsets[entity[order]] + old_counts - old_counts[np.searchsorted(entity[order], entity[order])]
        new_rows = order[is_new]
        added = AttributeTable(np.array([0, len(new_rows)]), time[new_rows], _take_rows(frame, new_rows))
        row_order = np.insert(np.arange(len(self.time)), positions[is_new], len(self.time) + np.arange(len(new_rows)))
        offsets = self.offsets + compute_row_offsets(entity[new_rows], len(ids))
        return self._reorder_rows(offsets, row_order, added, old_frame)

    def reorder_entities(self, order: np.ndarray) -> "AttributeTable":
        """Return the table in which entity k is the entity `order[k]` of this one."""
        layout = RowLayout(self.offsets)
        offsets = np.append(0, layout.get_sizes(order).cumsum())
        rows = layout.list_slots(order)
        return (
            replace(self, offsets=offsets)
            if (np.diff(rows) > 0).all()
            else self._reorder_rows(offsets, rows, None, self.frame)
        )

    def _reorder_rows(
        self, offsets: np.ndarray, order: np.ndarray, added: "AttributeTable | None", frame: pl.DataFrame
    ) -> "AttributeTable":
        """Return the table of the rows `order`, among these rows followed by the `added` ones.

        `frame` is `self.frame` with the columns of `added`.
        """
        parts = [self, added] if added and len(added.time) else [self]
        time = merge_row_arrays([part.time for part in parts], order)
        table = AttributeTable(
            offsets, time, _take_rows(pl.concat([frame, *(part.frame for part in parts[1:])]), order)
        )
        table.maintained.inherit_values(self.maintained, self, (parts[1:], order), frame.schema != self.frame.schema)
        return table

    @cached_property
    def has_timestamps(self) -> bool:
        return bool(self.time.max(initial=MIN_TIME) > MIN_TIME)

    def map_rows(
        self,
        key: Hashable,
        compute: Callable[["AttributeTable"], Any],
        merge: Callable[[list[Any], np.ndarray], Any] = merge_row_arrays,
    ) -> Any:
        """Return the cached `compute(self)`, which has a value for each row that depends only on that row and `key`.

        An append calls `compute` for the new rows alone, and then `merge`, which works like `merge_row_arrays`.
        """

        def update_values(values: Any, change: tuple[list[AttributeTable], np.ndarray]) -> Any:
            added_tables, order = change
            return merge([values, *map(compute, added_tables)], order)

        return self.maintained.get_value(key, self, compute, update_values)

    def get_derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the cached result of `compute`, which may depend only on `key`, `time` and `frame`."""
        return self.derived.get_or_compute(key, compute)

    def get_row_entities(self) -> np.ndarray:
        """Return int32 [rows]: the entity of each row."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), np.diff(self.offsets))

    def truncate_at(self, time: int) -> "AttributeTable":
        """Return the table without the rows after `time`."""
        is_known = self.time <= time
        frame = self.frame.filter(is_known) if self.frame.width else self.frame
        return AttributeTable(
            compute_row_offsets(self.get_row_entities()[is_known], len(self.offsets) - 1), self.time[is_known], frame
        )

    def find_rows_at(self, entities: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the index of the row in effect for each entity at its time, or -1."""
        rows = np.empty(len(entities), np.int64)
        _fill_rows_at(self.offsets, self.time, entities, times, rows)
        return rows


def _argsort_distinct_rows(
    ids: pl.Series, entity: np.ndarray, time: np.ndarray, frame: pl.DataFrame, old_count: int
) -> np.ndarray:
    """Return the first row of each (entity, time), sorted. Reject a conflict after the first `old_count` rows."""
    keys = pl.DataFrame({"entity": entity, "time": time})
    is_first = keys.to_struct().is_first_distinct()
    if frame.width and not is_first.all():
        conflicts = keys.with_columns(row=frame.to_struct()).to_struct().is_first_distinct() & ~is_first
        fix = f"keep one row for each {ids.name}, or give each row the `time` from which it holds"
        cause = f"is listed again with other attributes: {fix}"
        reject_cells(conflicts[old_count:], ids.gather(entity[old_count:]), cause)
    order = np.lexsort([time, entity])
    return order[is_first.to_numpy()[order]]


def _take_rows(frame: pl.DataFrame, rows: np.ndarray) -> pl.DataFrame:
    return frame[rows] if frame.width else frame


def _align_columns(frames: list[pl.DataFrame], lengths: list[int]) -> list[pl.DataFrame]:
    """Give frames with `lengths` rows the same columns and types, with nulls for a column that a frame lacks."""
    columns = []
    for name in dict.fromkeys(name for frame in frames for name in frame.columns):
        parts = [
            frame.get_column(name, default=pl.Series(name).clear(length))
            for frame, length in zip(frames, lengths, strict=True)
        ]
        dtypes = {part.dtype for part in parts if part.count()} or {pl.Float64()}
        if len(dtypes) > 1:
            raise TableError(f"the attribute {name} held numbers, and in the new rows does not: read the whole table")
        dtype = dtypes.pop()
        columns.append([part.cast(dtype) for part in parts])
    return [pl.DataFrame([parts[index] for parts in columns]) for index in range(len(frames))]


@bare_kernel
def _fill_rows_at(
    offsets: np.ndarray, time: np.ndarray, entities: np.ndarray, times: np.ndarray, rows: np.ndarray
) -> None:
    for index in range(len(rows)):
        rows[index] = find_attribute_row(offsets, time, entities[index], times[index])
