"""Process resources: core and memory limits, thread pools, per-thread scratch arrays and progress bars.

A job (one API call or command) runs inside `use_threads`, which sets the thread count for the calling context. Compiled
kernels release the GIL, and `run_in_parallel` distributes their row ranges over that many threads.
"""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, get_cached_controller

from influence.errors import OptionError, ResourceError

T = TypeVar("T")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")

_thread_count: ContextVar[int | None] = ContextVar("thread_count", default=None)
# The event that cancels the calling thread's work, if it runs a training stage concurrently with the main one.
cancellation_event: ContextVar[threading.Event | None] = ContextVar("cancellation_event", default=None)
_scratch_arrays = threading.local()
_blas_lock = threading.Lock()
_blas_limits = ExitStack()  # restores the BLAS thread counts when closed
_blas_block_count = 0  # open `use_single_blas_thread` blocks, in all threads
_original_pid: int | None = None  # The first process that ran a job. A forked child inherits this value.


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return the directories of this process's control group and its ancestors. In cgroup v2, `controller` is ""."""
    group = Path()
    lines = CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
    return [CGROUP_ROOT / controller / directory for directory in (group, *group.parents)]


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in `file_names` for each enclosing control group that sets a limit in them."""
    for directory in _list_cgroup_directories(controller):
        try:
            numbers = [int(word) for name in file_names for word in (directory / name).read_text().split()]
        except (OSError, ValueError):  # A container hides its ancestors, and "max" means no limit.
            continue
        if numbers and min(numbers) > 0:
            yield numbers


def is_leader_process() -> bool:
    """Return whether this process prints: under torchrun, only the worker of rank 0 does."""
    return os.environ.get("RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ


def count_local_workers() -> int:
    """Return the number of torchrun workers on this machine, or 1."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def count_usable_cores() -> int:
    """Return the cores available to this process, given its affinity, its CPU quotas and other torchrun workers."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    v2_limits = _read_cgroup_limits("", "cpu.max")
    v1_limits = _read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in (*v2_limits, *v1_limits):
        core_count = min(core_count, math.ceil(quota / period))
    return max(1, core_count // count_local_workers())


def get_memory_limit() -> float:
    """Return the bytes available to this process: physical memory or a cgroup limit, divided among local workers."""
    total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    for (limit,) in (*_read_cgroup_limits("", "memory.max"), *_read_cgroup_limits("memory", "memory.limit_in_bytes")):
        total_bytes = min(total_bytes, limit)
    return total_bytes / count_local_workers()


def require_memory(required_bytes: float, operation: str, remedy: str) -> None:
    """Raise `ResourceError`, naming `operation` and `remedy`, if its estimated peak memory exceeds the limit."""
    limit = get_memory_limit()
    if required_bytes > limit:
        raise ResourceError(
            f"{operation} needs about {required_bytes / 1e9:.1f} GB of memory and there are {limit / 1e9:.1f} GB: "
            f"{remedy}"
        )


def get_thread_count() -> int:
    """Return the number of threads that kernels, trees and networks use in the calling context."""
    return _thread_count.get() or _get_default_thread_count()


@cache
def _get_default_thread_count() -> int:
    return count_usable_cores()


def limit_library_threads(count: int | None) -> None:
    """Set the size of the thread pools that polars and BLAS create on import. None respects existing variables."""
    for name in ("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        if isinstance(count, Integral) and count > 0:
            os.environ[name] = str(count)
        os.environ.setdefault(name, str(count_usable_cores()))


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Run the block with `count` threads, or with the current count if None. BLAS gets one thread.

    Raises:
        OptionError: If `count` is not a positive integer.
        ResourceError: If this process was forked from one that had run a job.
    """
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise OptionError(f"`threads` is {count!r}: give a whole number of 1 or more")
    reject_forked_process()
    shorten_openmp_waits()
    token = _thread_count.set(_thread_count.get() if count is None else int(count))
    try:
        with use_single_blas_thread():
            yield
    finally:
        _thread_count.reset(token)


def reject_forked_process() -> None:
    """Raise `ResourceError` in a forked child, where the pools of polars and OpenMP have no threads and deadlock."""
    global _original_pid
    _original_pid = _original_pid or os.getpid()
    if _original_pid != os.getpid():
        raise ResourceError(
            "this process was forked from one that had used influence, and would hang: "
            'start workers with multiprocessing.get_context("spawn"), or use joblib or threads'
        )


@contextmanager
def use_single_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, so that sums do not depend on the thread count and idle BLAS threads do not spin.

    The limit is global to the process, so it is restored only when the last of any overlapping blocks exits. That may
    be in another thread, and threadpoolctl ignores all threads but the one that controls OpenBLAS, so control is
    released after each change.
    """
    global _blas_block_count
    with _blas_lock:
        blas = get_cached_controller().select(user_api="blas")
        multithreaded_paths = [library.filepath for library in blas.lib_controllers if library.num_threads != 1]
        if multithreaded_paths:
            limiter = blas.select(filepath=multithreaded_paths).limit(limits=1)
            _blas_limits.callback(limiter.restore_original_limits)
            OpenBLASController.clear_controlling_thread()
        _blas_block_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_block_count -= 1
            if not _blas_block_count:
                _blas_limits.close()
                OpenBLASController.clear_controlling_thread()


def shorten_openmp_waits() -> None:
    """Make the OpenMP threads of torch, LightGBM and scikit-learn sleep instead of spin. Call it after importing them.

    A waiting GNU OpenMP thread spins 300,000 times, which on a loaded machine takes the core from the thread that it
    waits for. The environment variables that control this are read once, possibly before this package is imported.
    However, the library spins only 100 times while it has more threads than cores (see GOMP_SPINCOUNT in its manual),
    and sleeping threads count. So this function starts that many idle threads.
    """
    if "GOMP_SPINCOUNT" not in os.environ:
        for library in get_cached_controller().select(prefix="libgomp").lib_controllers:
            _start_idle_openmp_threads(library.filepath)


@cache
def _start_idle_openmp_threads(library_path: str) -> ThreadPoolExecutor:
    """Start an idle OpenMP team that exceeds the core count. It lives as long as the returned executor's thread."""
    openmp = ctypes.CDLL(library_path)
    executor = ThreadPoolExecutor(1, thread_name_prefix="influence-openmp")
    no_op = openmp.omp_get_thread_num
    team_size = openmp.omp_get_num_procs() + 1
    executor.submit(openmp.GOMP_parallel, no_op, None, team_size, 0).result()  # function, argument, threads, flags
    return executor


@cache
def _get_thread_pool(thread_count: int, pid: int) -> ThreadPoolExecutor:
    """Return the shared pool of this size. `pid` serves kernels called outside a job: a fork copies no threads."""
    return ThreadPoolExecutor(thread_count, "influence", initializer=_thread_count.set, initargs=(thread_count,))


def run_in_parallel(
    function: Callable[..., T], row_count: int, *args: Any, min_chunk_size: int = 256, chunks_per_thread: int = 8
) -> list[T]:
    """Call `function(start, stop, *args)` on consecutive chunks of range(row_count).

    Args:
        function: It should release the GIL, as every `@kernel` does, and must not call `run_in_parallel`.
        row_count: The total number of rows.
        *args: Passed to every call.
        min_chunk_size: The minimum number of rows per chunk. A single chunk runs in the calling thread.
        chunks_per_thread: The maximum number of chunks per thread. More chunks balance uneven rows better.

    Returns:
        The result of each chunk, in row order.
    """
    _raise_if_cancelled()
    thread_count = get_thread_count()
    chunk_count = min(thread_count * chunks_per_thread, row_count // min_chunk_size)
    if thread_count == 1 or chunk_count <= 1:
        return [function(0, row_count, *args)]
    pool = _get_thread_pool(thread_count, os.getpid())
    boundaries = [row_count * index // chunk_count for index in range(chunk_count + 1)]
    # If a chunk raises, `map` cancels those that have not started.
    return list(pool.map(lambda chunk: function(*chunk, *args), pairwise(boundaries)))


def map_in_parallel(function: Callable[[Any], T], arguments: Sequence[Any]) -> list[T]:
    """Return `function` of each argument, in order. The calls share the job's threads, and each has a count of 1."""

    def call_range(start: int, stop: int) -> list[T]:
        token = _thread_count.set(1)
        try:
            return [function(argument) for argument in arguments[start:stop]]
        finally:
            _thread_count.reset(token)

    return [result for chunk in run_in_parallel(call_range, len(arguments), min_chunk_size=1) for result in chunk]


def _raise_if_cancelled() -> None:
    """Raise `CancelledError` if the calling thread runs a background stage that has been cancelled."""
    event = cancellation_event.get()
    if event is not None and event.is_set():
        raise CancelledError


def get_scratch_array(name: str, shape: int | tuple[int, ...], dtype: Any) -> Any:
    """Return the calling thread's reusable array called `name`, so that a small query allocates no graph-sized array.

    A new array is zero. Calls share its memory, which has room to grow, since appended ids enlarge `shape`. A kernel
    that needs zeros must restore them.
    """
    import numpy as np

    arrays = vars(_scratch_arrays)
    size = math.prod(shape) if isinstance(shape, tuple) else shape
    if name not in arrays or arrays[name].dtype != dtype or not size <= len(arrays[name]) <= 2 * size:
        arrays[name] = np.zeros(size + size // 16, dtype)
    return arrays[name][:size].reshape(shape)


def track_progress(steps: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `steps`, checking for cancellation before each. After one second, a terminal shows a progress bar."""
    if sys.stderr.isatty() and is_leader_process():
        from tqdm import tqdm

        steps = tqdm(steps, desc=label, total=total, leave=False, delay=1)
    for step in steps:
        _raise_if_cancelled()
        yield step
