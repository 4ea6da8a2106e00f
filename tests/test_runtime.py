"""Process-wide thread limits, parallel chunks and scratch arrays."""

import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from influence.runtime import get_scratch_array, run_in_parallel, use_single_blas_thread, use_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_blas_stays_single_threaded_until_the_last_overlapping_job_ends():
    first_job = use_single_blas_thread()
    with threadpool_limits(2, user_api="blas"):
        initial_counts = get_blas_thread_counts()
        first_job.__enter__()
        with use_single_blas_thread():
            first_job.__exit__(None, None, None)
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == initial_counts


def test_a_failed_chunk_cancels_the_chunks_that_have_not_started():
    released = threading.Event()
    started_rows = []

    def fail_first_chunk(start, stop):
        started_rows.append(start)
        if start == 0:
            raise ValueError("first chunk")
        released.wait(60)

    with use_threads(2):
        with pytest.raises(ValueError, match="first chunk"):
            run_in_parallel(fail_first_chunk, 16, min_chunk_size=1)
        released.set()
        run_in_parallel(lambda start, stop: None, 16, min_chunk_size=1)  # Drains the pool's queue.
    assert len(started_rows) <= 3


def test_a_scratch_array_is_reused_only_with_a_similar_size_and_the_same_dtype():
    array = get_scratch_array("test", 32, np.int32)
    assert np.shares_memory(get_scratch_array("test", 33, np.int32), array)
    assert get_scratch_array("test", 3, np.float32).dtype == np.float32
    assert get_scratch_array("test", 4, np.float32).shape == (4,)
