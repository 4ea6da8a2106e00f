"""Run named stages after their dependencies, in the calling thread or concurrently in background threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from influence.runtime import cancellation_event, get_thread_count, use_threads


@dataclass(frozen=True)
class _Stage:
    function: Callable[..., Any]
    dependencies: Sequence[str]
    thread_count: int


class Scheduler:
    """A context manager that runs each stage at most once. Call its methods from one thread only.

    A foreground stage runs in the calling thread when its result is first required. A background stage starts in its
    own thread when it is added. Foreground stages therefore run in an order that depends only on the calls made, as
    collective operations under torchrun require, and they can handle signals.

    Leaving the block cancels unfinished background stages and waits for them. Each raises `CancelledError` at its next
    `runtime.track_progress` step or `runtime.run_in_parallel` call, which lets a network save its checkpoint first.

    Args:
        split_threads: Whether stages get half of the job's threads each, because they overlap. Overlapping stages that
            grow trees need equal thread counts, as LightGBM keeps one count per process.
    """

    def __init__(self, split_threads: bool = False) -> None:
        self._total_thread_count = get_thread_count()
        self._stage_thread_count = max(self._total_thread_count // 2, 1) if split_threads else self._total_thread_count
        self._stages: dict[str, _Stage] = {}
        self._futures: dict[str, Future[Any]] = {}
        self._cancelled = threading.Event()
        self._executor = ThreadPoolExecutor(thread_name_prefix="influence-stage")

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._cancelled.set()
        self._executor.shutdown()

    def add_stage(
        self,
        name: str,
        function: Callable[..., Any],
        dependencies: Sequence[str] = (),
        *,
        background: bool = False,
        use_all_threads: bool = False,
    ) -> None:
        """Declare a stage, and start it if it is a background stage.

        Args:
            name: A unique name for the stage.
            function: Computes the stage's result from the results of `dependencies`, passed as positional arguments.
            dependencies: The names of stages that were added earlier.
            background: Whether to start the stage in another thread, after running its foreground dependencies in the
                calling thread. It is ignored if the job has one thread.
            use_all_threads: Whether the stage gets all of the job's threads in spite of `split_threads`.

        Raises:
            ValueError: If `name` is already in use, or a dependency has not been added.
        """
        if name in self._stages:
            raise ValueError(f"the stage {name!r} was already added")
        for dependency in dependencies:
            if dependency not in self._stages:
                raise ValueError(f"the stage {name!r} depends on {dependency!r}, which has not been added")
        thread_count = self._total_thread_count if use_all_threads else self._stage_thread_count
        stage = _Stage(function, dependencies, thread_count)
        self._stages[name] = stage
        if background and self._total_thread_count > 1:
            dependency_futures = [self._ensure_started(dependency) for dependency in dependencies]
            context = copy_context()
            context.run(cancellation_event.set, self._cancelled)
            self._futures[name] = self._executor.submit(context.run, _run_stage, stage, dependency_futures)

    def get_result(self, name: str) -> Any:
        """Run a foreground stage if it has not run yet, or wait for a background stage.

        Args:
            name: The stage's name.

        Returns:
            The return value of the stage's function. An exception in the stage or in a dependency propagates.
        """
        return self._ensure_started(name).result()

    def _ensure_started(self, name: str) -> Future[Any]:
        """Return a stage's future, after running the stage in the calling thread if it has not started."""
        if name not in self._futures:
            stage = self._stages[name]
            dependency_futures = [self._ensure_started(dependency) for dependency in stage.dependencies]
            future: Future[Any] = Future()
            future.set_result(_run_stage(stage, dependency_futures))
            self._futures[name] = future
        return self._futures[name]


def _run_stage(stage: _Stage, dependency_futures: list[Future[Any]]) -> Any:
    """Wait for a stage's dependencies, and call its function with its thread count."""
    arguments = [future.result() for future in dependency_futures]
    with use_threads(stage.thread_count):
        return stage.function(*arguments)
