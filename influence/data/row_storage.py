"""Arrays that several immutable versions of the tables share, so that an append copies only what it changes.

A buffer has spare capacity, and each of its slots is written once, by the append that claimed it. A version reads only
the slots that it or its ancestors wrote, so it is unaffected by later appends, by its siblings and by other threads.

Rows are in compressed sparse row (CSR) form, with one generalization: row k is `offsets[k]:offsets[k + stop_shift]`.
In the compact layout `stop_shift` is 1. After an append, `offsets` holds `stop_shift` starts and then as many stops,
including spare empty rows, and the columns have unused slots. A row grows in place if the slots after it are free, and
otherwise moves to the end of the buffer. A full buffer is replaced by one without the abandoned slots.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from influence.kernels import bare_kernel

SLACK_DIVISOR = 4  # a growing row or array gets spare capacity of its size over this
SPARE_ROW_DIVISOR = 32  # likewise for the number of rows
MIN_SPARE_SLOTS = 64


class _Allocator:
    """The slots in use in some buffers of equal length."""

    def __init__(self, capacity: int, used_count: int) -> None:
        self.lock = threading.Lock()
        self.capacity = capacity
        self.used_count = used_count
        self.is_slack = np.zeros(capacity, bool)  # the free slots below `used_count`

    def claim_end(self, count: int, expected_start: int | None = None) -> int | None:
        """Claim `count` slots after the used ones. Return the first, or None if they do not fit or start elsewhere."""
        with self.lock:
            start = self.used_count
            if start + count > self.capacity or expected_start not in (None, start):
                return None
            self.used_count += count
            return start

    def claim_slack(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Claim each range of `counts[k]` slots from `starts[k]` that is wholly free, and return which were."""
        slots = expand_ranges(starts, counts).clip(max=self.capacity - 1)
        ranges = np.repeat(np.arange(len(starts)), counts)
        with self.lock:
            is_free = np.bincount(ranges, self.is_slack[slots], len(starts)) == counts
            self.is_slack[slots[is_free[ranges]]] = False
        return is_free


class _Buffer(np.ndarray):
    """The owner of shared memory. It is the `base` of the plain arrays that the tables hold."""

    allocator: _Allocator


def _allocate_array(allocator: _Allocator, dtype: np.dtype, length: int) -> np.ndarray:
    """Return the first `length` slots of a new, uninitialized buffer."""
    buffer = _Buffer(allocator.capacity, dtype)
    buffer.allocator = allocator
    return np.ndarray(length, dtype, buffer)


def _get_allocator(arrays: Sequence[np.ndarray]) -> _Allocator | None:
    """Return the allocator that all `arrays` share, if there is one."""
    allocators = {getattr(array.base, "allocator", None) for array in arrays}
    return allocators.pop() if len(allocators) == 1 else None


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(starts[k], starts[k] + counts[k])`."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def append_values(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the concatenation of two one-dimensional arrays, which shares the memory of `array` if it can."""
    return _replace_suffix(array, len(array), values)


def _replace_suffix(array: np.ndarray, start: int, suffix: np.ndarray) -> np.ndarray:
    """Return `array[:start]` followed by `suffix`. It is a copy unless `array` is a prefix of the result."""
    length = start + len(suffix)
    is_extension = np.array_equal(array[start:], suffix[: len(array) - start])
    if is_extension and length == len(array):
        return array
    allocator = _get_allocator([array])
    if is_extension and allocator and allocator.claim_end(length - len(array), len(array)) is not None:
        result = np.ndarray(length, array.dtype, array.base)
        result[len(array) :] = suffix[len(array) - start :]
        return result
    allocator = _Allocator(length + length // SLACK_DIVISOR + MIN_SPARE_SLOTS, length)
    result = _allocate_array(allocator, array.dtype, length)
    result[:start] = array[:start]
    result[start:] = suffix
    return result


class RowLayout(NamedTuple):
    """Where each row of some columns starts and stops."""

    offsets: np.ndarray  # int64
    stop_shift: int = 1

    @property
    def row_capacity(self) -> int:
        """The number of rows, including the spare ones."""
        return len(self.offsets) - self.stop_shift

    def get_bounds(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and the stops of `rows`."""
        return self.offsets[: self.row_capacity][rows], self.offsets[self.stop_shift :][rows]

    def get_sizes(self, rows: np.ndarray) -> np.ndarray:
        """Return the size of each of `rows`, which is 0 for the index -1."""
        starts, stops = self.get_bounds(rows)
        return np.where(rows >= 0, stops - starts, 0)

    def list_slots(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the column indices of all entries of `rows`."""
        starts, stops = self.get_bounds(rows)
        return expand_ranges(starts, stops - starts)

    def reserve_rows(self, row_count: int) -> "RowLayout":
        """Return a layout of at least `row_count` rows, whose added rows are empty."""
        if row_count <= self.row_capacity:
            return self
        capacity = row_count + row_count // SPARE_ROW_DIVISOR + 1
        offsets = np.zeros((2, capacity), np.int64)
        offsets[:, : self.row_capacity] = self.get_bounds(slice(None))
        return RowLayout(offsets.ravel(), capacity)


class Splice(NamedTuple):
    """Edits of some columns, in ascending order. Edit k replaces `starts[k]:stops[k]` by the next `counts[k]` values.

    Within rows, `starts` and `stops` count from the start of the edit's row.
    """

    starts: np.ndarray  # int64 [edits]
    stops: np.ndarray
    counts: np.ndarray
    columns: Sequence[np.ndarray]
    values: Sequence[np.ndarray]  # for each column, [counts.sum()]

    @property
    def size_changes(self) -> np.ndarray:
        return self.counts - (self.stops - self.starts)


def splice_arrays(splice: Splice) -> list[np.ndarray]:
    """Return the edited columns, which have no rows. Each is copied unless the edits only extend it."""
    first = int(splice.starts[0])
    size = len(splice.columns[0])
    suffixes = [np.empty(size - first + splice.size_changes.sum(), column.dtype) for column in splice.columns]
    _write_edits(splice, np.array([0]), np.array([0]), np.array([size]), suffixes, np.array([-first]))
    return [_replace_suffix(column, first, suffix) for column, suffix in zip(splice.columns, suffixes, strict=True)]


def splice_rows(
    layout: RowLayout, edit_rows: np.ndarray, splices: Sequence[Splice], with_slack: bool = False
) -> tuple[RowLayout, list[np.ndarray]]:
    """Edit some rows. The earlier layout stays valid for the earlier columns.

    Args:
        layout: The rows of all columns.
        edit_rows: The row of each edit, ascending. There must be at least one.
        splices: For each sort order of the rows, its columns and edits. All change a row's size equally.
        with_slack: Whether rows usually grow at their end, so that they should get free slots there. Otherwise every
            edited row moves.

    Returns:
        The new layout, and the columns of all `splices`. The slot after a row is never part of another row.
    """
    columns = [column for splice in splices for column in splice.columns]
    first_edits = np.flatnonzero(np.diff(edit_rows, prepend=-1))
    rows = edit_rows[first_edits]
    starts, stops = layout.get_bounds(rows)
    sizes = stops - starts
    growth = np.add.reduceat(splices[0].size_changes, first_edits)
    new_sizes = sizes + growth

    allocator = _get_allocator(columns)
    if allocator is None:
        layout, columns, allocator = _repack_rows(layout, columns, with_slack, 0)
        starts, stops = layout.get_bounds(rows)
    is_in_place = np.all([splice.starts[first_edits] == sizes for splice in splices], axis=0) & with_slack
    is_in_place[is_in_place] = allocator.claim_slack(stops[is_in_place], growth[is_in_place])
    spans = _compute_spans(new_sizes, with_slack)
    free_start = allocator.claim_end(int(spans[~is_in_place].sum()))
    if free_start is None:
        layout, columns, allocator = _repack_rows(layout, columns, with_slack, int(spans.sum()))
        starts, stops = layout.get_bounds(rows)
        is_in_place[:] = False
        free_start = allocator.claim_end(int(spans.sum()))
        assert free_start is not None
    moved = np.flatnonzero(~is_in_place)
    new_starts = starts.copy()
    new_starts[moved] = _assign_row_starts(allocator, free_start, new_sizes[moved], spans[moved])

    remaining_columns = iter(columns)
    for splice in splices:
        targets = [next(remaining_columns) for _ in splice.columns]
        for column in targets:
            _copy_ranges(column, starts[moved], splice.starts[first_edits[moved]], column, new_starts[moved])
        _write_edits(splice._replace(columns=targets), first_edits, starts, sizes, targets, new_starts)
    offsets = np.stack(layout.get_bounds(slice(None)))  # [2, rows]
    offsets[:, rows] = new_starts, new_starts + new_sizes
    return RowLayout(offsets.ravel(), layout.row_capacity), columns


def pack_rows(
    layout: RowLayout, columns: Sequence[np.ndarray], rows: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the compact offsets and columns of `rows`, in that order. An empty column stays empty."""
    starts, stops = layout.get_bounds(rows)
    sizes = stops - starts
    offsets = np.append(0, sizes.cumsum())
    packed = [np.empty(offsets[-1] if len(column) else 0, column.dtype) for column in columns]
    for column, target in zip(columns, packed, strict=True):
        if len(target):
            _copy_ranges(column, starts, sizes, target, offsets[:-1])
    return offsets, packed


def _compute_spans(sizes: np.ndarray, with_slack: bool) -> np.ndarray:
    """Return the slots to reserve for rows of these `sizes`: the row, any slack, and a separator that stays unused."""
    return sizes + with_slack * (sizes // SLACK_DIVISOR) + (sizes > 0)


def _assign_row_starts(allocator: _Allocator, start: int, sizes: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return the starts of consecutive `spans` of claimed slots, and free their slack. An empty row starts at 0."""
    starts = start + spans.cumsum() - spans
    allocator.is_slack[expand_ranges(starts + sizes, np.maximum(spans - sizes - 1, 0))] = True
    return np.where(sizes > 0, starts, 0)


def _repack_rows(
    layout: RowLayout, columns: Sequence[np.ndarray], with_slack: bool, extra_count: int
) -> tuple[RowLayout, list[np.ndarray], _Allocator]:
    """Copy all rows to new buffers, which have room for as many slots again and `extra_count` more."""
    starts, stops = layout.get_bounds(slice(None))
    sizes = stops - starts
    spans = _compute_spans(sizes, with_slack)
    used_count = 1 + int(spans.sum())  # slot 0 is the separator of the empty rows
    allocator = _Allocator(2 * used_count + extra_count + MIN_SPARE_SLOTS, used_count)
    new_starts = _assign_row_starts(allocator, 1, sizes, spans)
    targets = [_allocate_array(allocator, column.dtype, allocator.capacity) for column in columns]
    for column, target in zip(columns, targets, strict=True):
        _copy_ranges(column, starts, sizes, target, new_starts)
    return RowLayout(np.append(new_starts, new_starts + sizes), len(sizes)), targets, allocator


def _write_edits(
    splice: Splice,
    first_edits: np.ndarray,
    row_starts: np.ndarray,
    row_sizes: np.ndarray,
    targets: Sequence[np.ndarray],
    target_starts: np.ndarray,
) -> None:
    """Write each edited row from its first edit on. `first_edits` holds the index of that edit, for each row."""
    edit_counts = np.diff(first_edits, append=len(splice.starts))
    size_changes = splice.size_changes
    shifts = size_changes.cumsum() - size_changes
    value_targets = splice.starts + shifts + np.repeat(target_starts - shifts[first_edits], edit_counts)
    next_starts = np.append(splice.starts[1:], 0)
    next_starts[first_edits + edit_counts - 1] = row_sizes
    kept_sources = splice.stops + np.repeat(row_starts, edit_counts)
    value_slots = expand_ranges(value_targets, splice.counts)
    for column, values, target in zip(splice.columns, splice.values, targets, strict=True):
        target[value_slots] = values
        _copy_ranges(column, kept_sources, next_starts - splice.stops, target, value_targets + splice.counts)


def _copy_ranges(
    source: np.ndarray, starts: np.ndarray, counts: np.ndarray, target: np.ndarray, target_starts: np.ndarray
) -> None:
    """Copy `counts[k]` elements from `source[starts[k]]` to `target[target_starts[k]]`."""
    # Copying 16-bit words lets one compiled kernel serve every dtype.
    _copy_words(source.view(np.uint16), starts, counts, target.view(np.uint16), target_starts, source.itemsize // 2)


@bare_kernel
def _copy_words(
    source: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    target: np.ndarray,
    target_starts: np.ndarray,
    width: int,
) -> None:
    for index in range(len(starts)):
        source_words = source[starts[index] * width :]
        target_words = target[target_starts[index] * width :]
        for word in range(counts[index] * width):
            target_words[word] = source_words[word]
