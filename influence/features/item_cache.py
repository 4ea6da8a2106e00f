"""Values that depend only on the item and the time, kept between calls that share the tables and one forecast time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from influence.cache import BoundedCache
from influence.data.derived import cache_per_tables
from influence.data.tables import Tables
from influence.features.base import FeatureRequest

MAX_BYTES = 256_000_000  # of one cache
MIN_QUERIES = 8


class ItemCache(NamedTuple):
    """A row for each item, or no rows if nothing is cached. Threads that fill the same row write the same values."""

    values: np.ndarray  # [items, width]
    is_filled: np.ndarray  # bool [items]


@contextmanager
def use_item_cache(request: FeatureRequest, name: str, dtype: DTypeLike, width: int) -> Iterator[ItemCache]:
    """Yield the cache called `name`. If it has rows, the block must fill those of all known items in the queries."""

    def allocate_cache(item_count: int) -> ItemCache:
        return ItemCache(np.empty((item_count, width), dtype), np.zeros(item_count, bool))

    items = request.context.queries.item
    times = request.context.queries.time
    item_count = len(request.tables.items)
    is_too_large = item_count * width * np.dtype(dtype).itemsize > MAX_BYTES
    if is_too_large or len(times) < MIN_QUERIES or times.min() < times.max():
        yield allocate_cache(0)
        return
    key = (int(times[0]), request.context.horizon)
    cache = _get_latest_cache(request.tables, name).get_or_compute(key, lambda: allocate_cache(item_count))
    # The flags are read and set while holding the GIL, which orders them with other threads' writes of rows.
    yield cache._replace(is_filled=cache.is_filled.copy())
    cache.is_filled[items[items >= 0]] = True


@cache_per_tables
def _get_latest_cache(tables: Tables, name: str) -> BoundedCache:
    return BoundedCache(1)
