"""Decorators that compile and cache numba functions ("kernels"), and kernels for random numbers and binary search.

Kernels release the GIL and run on plain threads (`runtime.run_in_parallel`). Compared with `parallel=True`, that
compiles several times faster, is fork-safe and does not change torch's thread count.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from influence.compilation.cache import KernelCache, hash_source
from influence.compilation.dispatcher import KernelDispatcher

# numba freezes a cached kernel's helpers and constants, and does not detect a change to them in another file. A kernel
# may take either only from its own module and from these files, since those are what its cache key covers.
SHARED_SOURCES = (
    "kernels.py",
    "compilation/dispatcher.py",
    "compilation/pipeline.py",
    "data/constants.py",
    "data/point_in_time.py",
    "features/base.py",
    "models/kernels/ego_graph.py",
    "models/kernels/simd.py",
)
CACHE_LINE_BYTES = 64
FLOAT32_BYTES = 4


def kernel(function: Callable[..., Any] | None = None, **flags: Any) -> Any:
    """Compile a function with `numba.njit`, releasing the GIL, and cache it on disk if possible.

    Signed integer arguments arrive as int64, and constant arguments as variables. Read-only arrays are compiled as
    writable, so that signatures do not depend on where data came from: pass only writable arrays as outputs.

    Args:
        function: The function to compile, or None in the form `@kernel(fastmath=True)`.
        **flags: Further options for `numba.njit`.

    Returns:
        The numba dispatcher, or a decorator if `function` is None.
    """
    if function is None:
        return partial(kernel, **flags)
    # Without an explicit `fastmath`, a callee would inherit it from whichever caller is compiled first.
    options = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": False}
    dispatcher = KernelDispatcher(function, options | flags)
    sources = [Path(function.__code__.co_filename), *(Path(__file__).parent / name for name in SHARED_SOURCES)]
    source_hashes = [hash_source(path) for path in sources]
    if all(source_hashes):  # A function from a notebook has no source file.
        dispatcher._cache = KernelCache(function, source_hashes)
    return dispatcher


def bare_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel without reference counting. It must not allocate arrays.

    Otherwise each call atomically updates the reference count of every array in an `EventLog` or `AdjacencyIndex`, in
    contention with other threads, which costs several times as much as the computation.
    """
    return kernel(function, _nrt=False)


def inner_kernel(function: Callable[..., Any]) -> Any:
    """Compile a bare kernel that is meant for other kernels to call."""
    return bare_kernel(function)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate float32 zeros aligned to a cache line, so that no SIMD vector spans two lines."""
    count = math.prod(shape)
    buffer = np.zeros(count + CACHE_LINE_BYTES // FLOAT32_BYTES, np.float32)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES // FLOAT32_BYTES
    return buffer[offset : offset + count].reshape(shape)


@intrinsic
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache, without blocking. An out-of-bounds index is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        int32 = ir.IntType(32)
        address = builder.gep(data, [context.cast(builder, args[1], index, numba.intp)])
        address = builder.bitcast(address, ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(prefetch, [address, int32(0), int32(3), int32(1)])  # read access, all cache levels, data cache

    return numba.none(array, index), generate_code


@bare_kernel
def mix_bits(state: np.uint64, word: Any) -> np.uint64:
    """Hash an integer into a random state with the SplitMix64 finalizer.

    `mix_bits(state, k)` is draw k of the random stream that `state` identifies.
    """
    bits = (np.uint64(state) ^ (np.uint64(word) * np.uint64(0xD6E8FEB86659FD93))) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@bare_kernel
def to_unit_float(bits: np.uint64) -> float:
    """Convert 64 random bits to a uniform float in [0, 1)."""
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@bare_kernel
def to_bounded_int(bits: np.uint64, count: int) -> np.int64:
    """Convert 64 random bits to an integer in [0, count). Requires `count < 2**32`."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32))


@bare_kernel
def find_upper_bound(values: np.ndarray, start: int, stop: int, limit: Any) -> int:
    """Return the first index in the sorted `values[start:stop]` whose value exceeds `limit`, or `stop` if none does."""
    count = stop - start
    if count <= 0:
        return start
    while count > 1:  # branchless: the comparison scales the step, so there is no branch to mispredict
        half = count >> 1
        start = start + half * (values[np.uint64(start + half - 1)] <= limit)
        count = count - half
    return start + (values[np.uint64(start)] <= limit)


@bare_kernel
def find_sorted_index(values: np.ndarray, start: int, stop: int, target: Any) -> int:
    """Return the last index of `target` in the sorted `values[start:stop]`, or -1 if it is absent."""
    index = find_upper_bound(values, start, stop, target) - 1
    return index if index >= start and values[index] == target else -1
