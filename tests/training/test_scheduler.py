"""The scheduler's execution order, thread counts, error propagation and cancellation."""

import threading
from concurrent.futures import CancelledError

import pytest

from influence.runtime import cancellation_event, get_thread_count, track_progress, use_threads
from influence.training.scheduler import Scheduler

TIMEOUT_SECONDS = 60


def test_foreground_stages_run_once_on_demand_after_their_dependencies():
    calls = []
    with Scheduler() as scheduler:
        scheduler.add_stage("unused", lambda: calls.append("unused"))
        scheduler.add_stage("left", lambda: calls.append("left") or 7)
        scheduler.add_stage("right", lambda: calls.append("right") or 2)
        scheduler.add_stage("difference", lambda right, left: right - left, ["right", "left"])
        assert calls == []
        assert scheduler.get_result("difference") == -5
        assert scheduler.get_result("left") == 7
    assert calls == ["right", "left"]


def test_background_stage_overlaps_foreground_stage():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    with use_threads(2), Scheduler() as scheduler:
        scheduler.add_stage("background", barrier.wait, background=True)
        scheduler.add_stage("foreground", barrier.wait)
        assert {scheduler.get_result("foreground"), scheduler.get_result("background")} == {0, 1}


@pytest.mark.parametrize("thread_count", [1, 2])
def test_only_background_stages_with_several_threads_leave_the_calling_thread(thread_count):
    with use_threads(thread_count), Scheduler() as scheduler:
        scheduler.add_stage("foreground", threading.get_ident)
        scheduler.add_stage("background", lambda _: threading.get_ident(), ["foreground"], background=True)
        assert (scheduler.get_result("background") == threading.get_ident()) == (thread_count == 1)
        assert scheduler.get_result("foreground") == threading.get_ident()


@pytest.mark.parametrize(("total", "split_threads", "expected"), [(1, True, 1), (5, True, 2), (5, False, 5)])
def test_stage_thread_counts(total, split_threads, expected):
    with use_threads(total), Scheduler(split_threads) as scheduler:
        scheduler.add_stage("first", get_thread_count)
        scheduler.add_stage("second", lambda first: [first, get_thread_count()], ["first"])
        scheduler.add_stage("background", get_thread_count, background=True)
        scheduler.add_stage("all", get_thread_count, background=True, use_all_threads=True)
        assert scheduler.get_result("second") == [expected, expected]
        assert scheduler.get_result("background") == expected
        assert scheduler.get_result("all") == total
        assert get_thread_count() == total


def test_background_error_propagates_through_dependent_stages():
    with use_threads(2), Scheduler() as scheduler:
        scheduler.add_stage("failing", lambda: 1 / 0, background=True)
        scheduler.add_stage("dependent", str, ["failing"], background=True)
        with pytest.raises(ZeroDivisionError):
            scheduler.get_result("dependent")


def test_exit_cancels_background_stages_and_waits_for_them():
    events = []

    def run_until_cancelled():
        assert cancellation_event.get().wait(TIMEOUT_SECONDS)
        try:
            events.extend(track_progress(range(3), "steps"))
        except CancelledError:
            events.append("cancelled")

    with pytest.raises(KeyboardInterrupt), use_threads(2), Scheduler() as scheduler:
        scheduler.add_stage("background", run_until_cancelled, background=True)
        raise KeyboardInterrupt
    assert events == ["cancelled"]
    assert cancellation_event.get() is None


def test_duplicate_names_and_unknown_dependencies_are_rejected():
    with Scheduler() as scheduler:
        scheduler.add_stage("fit", int)
        with pytest.raises(ValueError, match="'fit' was already added"):
            scheduler.add_stage("fit", int)
        with pytest.raises(ValueError, match="depends on 'missing'"):
            scheduler.add_stage("refit", int, ["missing"])
