"""A bounded cache that threads can share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class BoundedCache:
    """A thread-safe mapping that evicts the least recently used entry beyond `max_size` entries."""

    def __init__(self, max_size: int) -> None:
        self._entries: LRUCache = LRUCache(max_size)
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Any:
        """Return the value for `key`, or None."""
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._entries[key] = value

    def get_or_compute(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key`, which `compute` provides if it is absent. Other threads wait meanwhile."""
        with self._lock:
            if key not in self._entries:
                self._entries[key] = compute()
            return self._entries[key]

    def copy_where(self, predicate: Callable[[Any], bool]) -> "BoundedCache":
        """Return a cache of the same size with the entries whose key satisfies `predicate`."""
        with self._lock:
            copy = BoundedCache(int(self._entries.maxsize))
            copy._entries.update({key: self._entries[key] for key in list(self._entries) if predicate(key)})
        return copy
