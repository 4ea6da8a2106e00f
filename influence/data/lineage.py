"""Reuse of results between tables and the tables that were appended from them."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar
from uuid import UUID, uuid4

from influence.cache import BoundedCache
from influence.data.constants import MAX_TIME, MIN_TIME

T = TypeVar("T")
MAX_SHARED_VERSIONS = 4  # for each key


class Ancestor(NamedTuple):
    """An earlier version of some tables and a summary of the rows appended since, to decide which results hold."""

    version: UUID
    first_action_time: int = MAX_TIME  # of the appended actions
    first_change_time: int = MAX_TIME  # the earliest time at which an appended row affects a user or item with events
    has_new_edges: bool = False
    has_new_attributes: bool = False

    def extend_with(self, later: "Ancestor") -> "Ancestor":
        """Return the summary that includes the rows of `later` too."""
        return Ancestor(
            self.version,
            min(self.first_action_time, later.first_action_time),
            min(self.first_change_time, later.first_change_time),
            self.has_new_edges or later.has_new_edges,
            self.has_new_attributes or later.has_new_attributes,
        )


NO_ANCESTOR = Ancestor(uuid4(), MIN_TIME, MIN_TIME, has_new_edges=True, has_new_attributes=True)


class SharedResults:
    """For each of `max_keys` keys, the results of the versions that stored one last."""

    def __init__(self, max_keys: int) -> None:
        self._lock = threading.Lock()
        self._results = BoundedCache(max_keys)

    def find_result(self, key: Hashable, lineage: Sequence[Ancestor]) -> tuple[Any, Ancestor]:
        """Return the result of the first of `lineage` that has one, and that ancestor; or None and `NO_ANCESTOR`."""
        results = self._results.get(key) or {}
        found = ((results[ancestor.version], ancestor) for ancestor in lineage if ancestor.version in results)
        return next(found, (None, NO_ANCESTOR))

    def store_result(self, key: Hashable, version: UUID, result: Any) -> None:
        with self._lock:
            results = (self._results.get(key) or {}) | {version: result}
            self._results.put(key, dict(list(results.items())[-MAX_SHARED_VERSIONS:]))


class InheritedResults:
    """A bounded cache of one version of the tables, whose entries can be derived from those of its ancestors.

    An ancestor's entry is looked up when it is first needed, so it may have been computed after the append.

    Args:
        max_size: The number of entries to keep.
        shared: The results of all versions, or None to inherit nothing.
        lineage: This version, with no appended rows, and then its ancestors.
    """

    def __init__(self, max_size: int, shared: SharedResults | None = None, lineage: Sequence[Ancestor] = ()) -> None:
        self._own = BoundedCache(max_size)
        self._shared = shared
        self._lineage = lineage

    def get_or_update(self, key: Hashable, update: Callable[[Any, Ancestor], T], inherit: bool = True) -> T:
        """Return the value for `key`. If it is absent, `update` gets the result of `SharedResults.find_result`."""

        def compute_value() -> T:
            if self._shared is None or not inherit:
                return update(None, NO_ANCESTOR)
            value = update(*self._shared.find_result(key, self._lineage))
            self._shared.store_result(key, self._lineage[0].version, value)
            return value

        return self._own.get_or_compute(key, compute_value)
