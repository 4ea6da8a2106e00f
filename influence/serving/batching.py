"""A worker thread that processes concurrent requests in batches."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

MAX_PENDING_REQUESTS = 1024  # for each worker


class OverloadError(Exception):
    """A worker has `MAX_PENDING_REQUESTS` waiting requests."""


class BatchWorker:
    """Calls `process_batch` on the requests that arrived during its previous call, so a lone request never waits.

    Args:
        name: The thread's name.
        process_batch: Returns a result or an exception for each request. If it raises, all of them fail.
        max_batch_size: The maximum number of requests in one call.
    """

    def __init__(self, name: str, process_batch: Callable[[list[Any]], Sequence[Any]], max_batch_size: int) -> None:
        self._process_batch = process_batch
        self._max_batch_size = max_batch_size
        self._queue: queue.SimpleQueue[tuple[Any, Future] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, name=f"influence-{name}", daemon=True)
        self._thread.start()

    def submit(self, request: Any) -> Future:
        """Queue `request`, and return the future of its result. Raises `OverloadError` if the queue is full."""
        if self._queue.qsize() >= MAX_PENDING_REQUESTS:
            raise OverloadError(f"{MAX_PENDING_REQUESTS:,} requests are waiting: retry later")
        future: Future = Future()
        self._queue.put((request, future))
        return future

    def close(self) -> None:
        """Finish the queued requests, and stop the thread."""
        self._queue.put(None)
        self._thread.join()

    def _process_queue(self) -> None:
        while True:
            entries = [self._queue.get()]
            while len(entries) < self._max_batch_size and not self._queue.empty():
                entries.append(self._queue.get())
            if active := [entry for entry in entries if entry and entry[1].set_running_or_notify_cancel()]:
                self._complete_futures(active)
            if None in entries:
                return

    def _complete_futures(self, entries: list[tuple[Any, Future]]) -> None:
        try:
            results = self._process_batch([request for request, _ in entries])
        except Exception as error:
            results = [error] * len(entries)
        except BaseException as error:  # A panic in polars is no `Exception`, and must not end the thread.
            results = [RuntimeError(repr(error))] * len(entries)
        for (_, future), result in zip(entries, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
