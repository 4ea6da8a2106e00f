"""numba dispatchers that compile as few signatures as possible."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from numba import types
from numba.core import typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from influence.compilation.cache import KernelCache
from influence.compilation.pipeline import CalleeCompiler, EntryCompiler

# Each kernel and signature that Python has called in this process, in order.
loaded_signatures: list[tuple["KernelDispatcher", tuple[Any, ...]]] = []


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the collector from repeatedly scanning the compiler's many live objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _widen_scalar(argument_type: Any) -> Any:
    """Map integer and boolean literals to their plain types, and signed integers to int64."""
    if isinstance(argument_type, types.IntegerLiteral | types.BooleanLiteral):
        argument_type = argument_type.literal_type
    return types.int64 if argument_type in types.signed_domain else argument_type


def _make_writable(argument_type: Any) -> Any:
    """Map read-only arrays to writable ones, also inside tuples."""
    if isinstance(argument_type, types.Array):
        return argument_type.copy(readonly=False)
    if isinstance(argument_type, types.BaseTuple):
        item_types = [_make_writable(item) for item in argument_type]
        return types.BaseTuple.from_types(item_types, getattr(argument_type, "instance_class", None))
    return argument_type


class CalleeDispatcher(CPUDispatcher):
    """A kernel as other kernels call it. It has no machine code of its own, and Python cannot call it."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        options = options | {"no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=CalleeCompiler)

    def add_overload(self, compiled: Any) -> None:
        self.overloads[tuple(compiled.signature.args)] = compiled

    def get_call_template(self, args: Any, kws: Any) -> Any:
        python_signature, args = self._compiler.fold_argument_types(args, kws)
        widened_types = tuple(map(_widen_scalar, args))
        self.compile(widened_types)
        name = self.py_func.__name__
        signatures = [self.overloads[widened_types].signature]
        return typing.make_concrete_template(f"CallTemplate({name})", name, signatures), python_signature, args, {}


class KernelDispatcher(CPUDispatcher):
    """A kernel as Python calls it. Read-only and writable arrays share one compiled function."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=EntryCompiler)
        self._aliases: set[tuple[Any, ...]] = set()

    @cached_property
    def _callee(self) -> CalleeDispatcher:
        return CalleeDispatcher(self.py_func, self.targetoptions)

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._callee)

    def compile(self, argument_types: tuple[Any, ...]) -> Any:
        shared_types = tuple(_make_writable(_widen_scalar(item)) for item in argument_types)
        with global_compiler_lock:
            if shared_types not in self.overloads:
                is_cached = isinstance(self._cache, KernelCache)
                codegen = self.targetctx.codegen()
                entry_lock = self._cache.lock_missing_entry(shared_types, codegen) if is_cached else nullcontext()
                with entry_lock, _pause_garbage_collection():
                    super().compile(shared_types)
                loaded_signatures.append((self, shared_types))
            entry_point = self.overloads[shared_types].entry_point
            if argument_types != shared_types and argument_types not in self._aliases:
                self._aliases.add(argument_types)
                self._insert([item._code for item in argument_types], entry_point, False)  # later calls skip `compile`
        return entry_point
