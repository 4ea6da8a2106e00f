"""The mapping from user or item ids, which are text, to the dense int32 indices that all arrays use."""

from bisect import bisect_left
from functools import cached_property

import numpy as np
import polars as pl

from influence.data.constants import USER_MASK
from influence.data.row_storage import append_values
from influence.io.cells import INTEGER_FLOAT_PATTERN
from influence.kernels import kernel, mix_bits
from influence.runtime import reject_forked_process

MAX_BISECT_IDS = 8  # up to this many ids, plain Python is faster than a call into polars


def merge_id_columns(*columns: pl.Series) -> pl.Series:
    """Concatenate id columns, dropping an id such as `12.0` if its integer form `12` occurs only in another column.

    `Vocabulary.get_indices` finds the dropped id under its integer form. If one column has both spellings, they are two
    different ids.
    """
    all_ids = pl.concat(columns)
    if not _has_float_forms(all_ids):
        return all_ids
    filtered_columns = []
    for ids in columns:
        integers = ids.str.extract(INTEGER_FLOAT_PATTERN)
        is_alias = integers.is_in(all_ids.implode()) & ~integers.is_in(ids.implode())
        filtered_columns.append(ids.filter(~is_alias.fill_null(False)))
    return pl.concat(filtered_columns)


class Vocabulary:
    """Distinct text ids, sorted, so that their relative order depends neither on row order nor on later rows.

    `append_ids` numbers new ids after the sorted ones, so that no index changes. `get_sort_keys` gives the order.

    Attributes:
        ids: The id of each index.
        sorted_count: How many of the first ids are sorted.
        added_sort_keys: int64: the sort key of each later id.
    """

    def __init__(self, ids: pl.Series) -> None:
        reject_forked_process()
        self.ids = ids.unique().sort().rechunk().rename("id")
        self.sorted_count = len(self.ids)
        self.added_sort_keys = np.empty(0, np.int64)
        self._base: Vocabulary | None = None  # the first `sorted_count` ids, if there are more
        self._added_order = np.empty(0, np.int32)  # the indices of the later ids, in the order of the ids
        self._sorted_added_ids = self.ids.clear()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_sorted(self) -> bool:
        return self._base is None

    @property
    def base(self) -> "Vocabulary":
        """The vocabulary of the first `sorted_count` ids, which all that were appended from it share."""
        return self if self._base is None else self._base

    def append_ids(self, *columns: pl.Series) -> "Vocabulary":
        """Return a vocabulary that also has the ids of `columns`; this one if it has them all."""
        unknown_ids = [column.filter(self.get_indices(column) < 0) for column in columns]
        if not any(map(len, unknown_ids)):
            return self
        new = Vocabulary(merge_id_columns(*unknown_ids))
        base = self.base
        added_ids = pl.concat([self.ids[self.sorted_count :], new.ids], rechunk=True)
        added_positions = self._sorted_added_ids.search_sorted(new.ids).to_numpy().astype(np.int64)
        added_order = np.insert(self._added_order, added_positions, len(self) + np.arange(len(new)))
        # A key has the insertion point among the sorted ids in its high half, and the rank among the added in its low.
        insertion_points = base.ids.search_sorted(new.ids).to_numpy().astype(np.int64)
        sort_keys = np.append(self.added_sort_keys >> 32, insertion_points) << 32
        sort_keys[added_order - self.sorted_count] |= np.arange(len(added_order))

        extended = Vocabulary(new.ids.clear())
        extended.ids = pl.concat([base.ids, added_ids], rechunk=False)
        extended.keys = append_values(self.keys, new.keys)
        extended._has_float_ids = self._has_float_ids or _has_float_forms(new.ids)
        extended.sorted_count = self.sorted_count
        extended.added_sort_keys = sort_keys
        extended._base = base
        extended._added_order = added_order
        extended._sorted_added_ids = added_ids.gather(added_order - self.sorted_count)
        return extended

    def get_sort_keys(self, indices: np.ndarray) -> np.ndarray:
        """Return int64 keys that have the order of the ids of `indices`."""
        keys = indices.astype(np.int64) << 32 | USER_MASK
        is_added = indices >= self.sorted_count
        keys[is_added] = self.added_sort_keys[indices[is_added] - self.sorted_count]
        return keys

    @cached_property
    def sort_order(self) -> np.ndarray:
        """int32 [ids]: the indices in the order of their ids."""
        insertion_points = np.sort(self.added_sort_keys) >> 32
        return np.insert(np.arange(self.sorted_count, dtype=np.int32), insertion_points, self._added_order)

    @cached_property
    def ranks(self) -> np.ndarray:
        """int32 [ids]: each id's index in `sort_ids()`."""
        ranks = np.empty(len(self), np.int32)
        ranks[self.sort_order] = np.arange(len(self))
        return ranks

    def sort_ids(self) -> "Vocabulary":
        """Return the vocabulary that `Vocabulary(self.ids)` builds, without sorting and hashing all ids again."""
        if self.is_sorted:
            return self
        vocabulary = Vocabulary(self.ids.clear())
        vocabulary.ids = self.ids.gather(self.sort_order).rechunk()
        vocabulary.keys = self.keys[self.sort_order]
        vocabulary.sorted_count = len(self)
        return vocabulary

    def get_indices(self, ids: pl.Series) -> np.ndarray:
        """Return each id's int32 index, or -1 if it is unknown, in time roughly proportional to `len(ids)`.

        An unknown id written as a whole float, such as `12.0`, is looked up again as `12`, and vice versa.
        """
        reject_forked_process()
        indices = self._find_exact_indices(ids)
        unknown_rows = np.flatnonzero(indices < 0)
        if len(unknown_rows) and (len(ids) > MAX_BISECT_IDS or any(map(_starts_like_number, ids))):
            unknown_ids = ids.gather(unknown_rows)
            if not (self._has_float_ids or _has_float_forms(unknown_ids)):
                return indices
            float_forms = unknown_ids.str.extract(r"^(-?\d+)$") + ".0"
            aliases = unknown_ids.str.extract(INTEGER_FLOAT_PATTERN).fill_null(float_forms)
            indices[unknown_rows[aliases.is_not_null().to_numpy()]] = self._find_exact_indices(aliases.drop_nulls())
        return indices

    def _find_exact_indices(self, ids: pl.Series) -> np.ndarray:
        indices = _search_sorted_ids(self.base.ids, ids)
        if not self.is_sorted and len(unknown_rows := np.flatnonzero(indices < 0)):
            ranks = _search_sorted_ids(self._sorted_added_ids, ids.gather(unknown_rows))
            indices[unknown_rows] = np.where(ranks >= 0, self._added_order[ranks], -1)
        return indices

    def find_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of the id with each of `keys`, or -1 if there is none. The shape is that of `keys`."""
        distinct_keys, inverse = np.unique(keys.astype(np.uint64), return_inverse=True)
        indices = np.full(len(distinct_keys), -1)
        if self.sorted_count:
            key_order, sorted_keys = self.base._key_index
            ranks = np.searchsorted(sorted_keys, distinct_keys).clip(max=self.sorted_count - 1)
            indices = np.where(sorted_keys[ranks] == distinct_keys, key_order[ranks], -1)
        if not self.is_sorted and len(unknown_rows := np.flatnonzero(indices < 0)):
            added_keys = self.keys[self.sorted_count :]
            ranks = np.searchsorted(distinct_keys[unknown_rows], added_keys).clip(max=len(unknown_rows) - 1)
            is_found = distinct_keys[unknown_rows[ranks]] == added_keys
            indices[unknown_rows[ranks[is_found]]] = self.sorted_count + np.flatnonzero(is_found)
        return indices[inverse].reshape(keys.shape)

    @cached_property
    def _key_index(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.keys)
        return order, self.keys[order]

    @cached_property
    def keys(self) -> np.ndarray:
        """uint64 [ids]: a hash of each id that seeds its random streams. It is stable across processes and releases."""
        text = np.frombuffer(self.ids.str.join("").item().encode(), np.uint8)
        return _hash_strings(text, self.ids.str.len_bytes().to_numpy().astype(np.int64))

    @cached_property
    def _has_float_ids(self) -> bool:
        return _has_float_forms(self.ids)


def _has_float_forms(ids: pl.Series) -> bool:
    """Return False if no id is written as a whole float, such as `12.0`."""
    return bool(ids.str.contains(".0", literal=True).any())


def _search_sorted_ids(sorted_ids: pl.Series, ids: pl.Series) -> np.ndarray:
    """Return the int32 index of each of `ids` in `sorted_ids`, or -1."""
    count = len(sorted_ids)
    if not count:
        return np.full(len(ids), -1, np.int32)
    if len(ids) <= MAX_BISECT_IDS:
        candidates = [(bisect_left(sorted_ids, target or "", hi=count - 1), target) for target in ids.to_list()]
        return np.array([index if sorted_ids[index] == target else -1 for index, target in candidates], np.int32)
    if len(ids) > count // 8:  # hashing the vocabulary then costs less than searching it
        joined = ids.to_frame("id").join(sorted_ids.to_frame().with_row_index(), "id", "left", maintain_order="left")
        return joined["index"].cast(pl.Int32).fill_null(-1).to_numpy(writable=True)
    indices = sorted_ids.search_sorted(ids).clip(upper_bound=count - 1)
    is_known = sorted_ids.gather(indices).eq_missing(ids).to_numpy()
    return np.where(is_known, indices.cast(pl.Int32).to_numpy(), np.int32(-1))


def _starts_like_number(text: str | None) -> bool:
    return (text or "").lstrip("-")[:1].isdigit()


@kernel
def _hash_strings(utf8_bytes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash each of the strings that are concatenated in `utf8_bytes`, given their byte `lengths`."""
    keys = np.empty(len(lengths), np.uint64)
    offset = 0
    for index in range(len(lengths)):
        key = np.uint64(lengths[index])
        for _ in range(lengths[index]):
            key = mix_bits(key, np.int64(utf8_bytes[offset]))
            offset += 1
        keys[index] = key
    return keys
