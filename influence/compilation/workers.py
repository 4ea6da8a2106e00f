"""Worker processes that fill an empty kernel cache on spare cores, because numba compiles on one thread.

While the main process compiles kernels in the order in which `predict` calls them, the workers compile the same list
from its end. They share nothing but the cache directory. They are plain subprocesses, since `multiprocessing` would
run the user's script again.
"""

import gc
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pkgutil import resolve_name

from influence.compilation.signatures import deserialize_type, read_signatures
from influence.runtime import get_memory_limit, get_thread_count

MAX_WORKERS = 4  # with more, the slowest kernel sets the time
MEMORY_BYTES_PER_WORKER = 2e9  # about a tenth of this is used
# The arguments are the worker's index, the worker count and the main process's `sys.path`.
_WORKER_SCRIPT = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as w; w.run_worker(*sys.argv[1:3])"

_can_start_workers = True


def start_workers(kernel_name: str) -> None:
    """Start the workers, once per process, if `predict` needs the uncached kernel `kernel_name`."""
    global _can_start_workers
    worker_count = int(min(get_thread_count() - 1, get_memory_limit() / MEMORY_BYTES_PER_WORKER, MAX_WORKERS))
    if not _can_start_workers or not worker_count or not sys.executable:
        return
    with suppress(OSError):  # The main process compiles whatever the workers do not.
        if kernel_name not in dict(read_signatures()):
            return
        _can_start_workers = False
        for index in range(worker_count):
            process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_SCRIPT, str(index), str(worker_count), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
            threading.Thread(target=_wait_for_worker, args=(process,), daemon=True).start()


def _wait_for_worker(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.wait()


def _exit_with_main_process() -> None:
    """Block until the main process ends, which closes this worker's stdin, and then exit."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def run_worker(index: str, worker_count: str) -> None:
    """Compile every `worker_count`-th signature from the end of the list, skipping the last `index`."""
    global _can_start_workers
    _can_start_workers = False
    gc.set_threshold(100_000)
    threading.Thread(target=_exit_with_main_process, daemon=True).start()
    for name, descriptions in read_signatures()[::-1][int(index) :: int(worker_count)]:
        with suppress(Exception):  # an outdated entry
            resolve_name(name).compile(tuple(map(deserialize_type, descriptions)))
