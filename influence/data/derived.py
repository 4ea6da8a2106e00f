"""Memoization of indexes that are derived from immutable tables, and their update by appends."""

import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

from influence.cache import BoundedCache

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")
MAX_RESULTS = 256  # per function and per `Tables` object


def cache_per_tables(function: Function) -> Function:
    """Memoize `function(tables, *arguments)` until `tables` is garbage collected.

    The arguments must be hashable. The result must depend on nothing else, and must not refer to `tables`, which
    would then never be collected. Anything that depends on a forecast time belongs in the predictor's caches.
    """
    caches: WeakKeyDictionary[Any, BoundedCache] = WeakKeyDictionary()
    lock = threading.Lock()

    @wraps(function)
    def get_result(tables: Any, *arguments: Any) -> Any:
        with lock:
            if tables not in caches:
                caches[tables] = BoundedCache(MAX_RESULTS)
            cache = caches[tables]
        return cache.get_or_compute(arguments, lambda: function(tables, *arguments))

    return cast(Function, get_result)


class MaintainedValues:
    """Values that are derived from one version of a table, and that each append updates instead of recomputing.

    The versions share the record of which values are in use. So a value that a reader requests from an old version is
    also maintained from the next append on, however far the appends are ahead.
    """

    def __init__(self) -> None:
        # `compute` and `update` by key. A value comes after those from which it is computed.
        self._recipes: dict[Hashable, tuple[Callable[..., Any], Callable[..., Any]]] = {}
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Send no values to another process."""
        return MaintainedValues, ()

    def get_value(self, key: Hashable, table: Any, compute: Callable[[Any], T], update: Callable[[T, Any], T]) -> T:
        """Return the memoized `compute(table)`. An append replaces it by `update(value, change)`.

        Neither function may refer to a table, which would then never be collected.
        """
        if key not in self._values:
            with self._lock:
                if key not in self._values:
                    self._values[key] = compute(table)
                    self._recipes[key] = (compute, update)
        return self._values[key]

    def inherit_values(self, parent: "MaintainedValues", parent_table: Any, change: Any, has_new_columns: bool) -> None:
        """Fill this new instance from that of `parent_table`, by applying `change` to every value in use.

        With `has_new_columns`, values that come into use later are not shared, as the parent may lack their inputs.
        """
        self._recipes = parent._recipes.copy() if has_new_columns else parent._recipes
        for key, (compute, update) in self._recipes.copy().items():
            self._values[key] = update(parent.get_value(key, parent_table, compute, update), change)


class TableChange(NamedTuple):
    """One append to `Tables`. The types are those of the modules that import this one."""

    before: Any  # `Tables`
    after: Any
    activity: Any  # the `ActivityChange`, or None
    edges: Any  # the `EdgeChange`, or None


def maintain_across_appends(update: Callable[..., Any]) -> Callable[[Function], Function]:
    """Like `cache_per_tables`, but an append derives the next result as `update(result, change, *arguments)`.

    `change` is a `TableChange`. `update` must leave `result` valid. Both functions may call other maintained ones, and
    none that uses `cache_per_tables`, whose locks are taken first.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def get_result(tables: Any, *arguments: Any) -> Any:
            return tables.maintained.get_value(
                (function, arguments),
                tables,
                lambda version: function(version, *arguments),
                lambda result, change: update(result, change, *arguments),
            )

        return cast(Function, get_result)

    return decorate
