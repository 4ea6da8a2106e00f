"""Time one job, then two concurrent jobs on the same cores: `python -m benchmarks.busy [MODE ...]`.

The job is the demo, on simulated data. It runs as a command (`cli`), and from a program that has used numpy, torch and
LightGBM before it imports influence (`python`). Two jobs should take at most 2.3 times as long as one.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.processes import describe_hardware, measure_command

PROGRAM = """
import numpy, torch, lightgbm
torch.ones(500, 500) @ torch.ones(500, 500)
from influence.demo import run_demo
run_demo(None, "cpu", None)
"""
LAUNCH_ARGUMENTS = {"cli": ("-m", "influence", "-q", "demo", "--device", "cpu"), "python": ("-c", PROGRAM)}
MAX_SLOWDOWN = 2.3


def time_concurrent_jobs(mode: str, job_count: int) -> float:
    """Start `job_count` demo processes at once, and return the seconds until all have exited."""
    start = time.perf_counter()
    with ThreadPoolExecutor(job_count) as pool:
        list(pool.map(measure_command, [(sys.executable, *LAUNCH_ARGUMENTS[mode])] * job_count))
    return time.perf_counter() - start


def main(modes: list[str]) -> None:
    """Print the times for each launch mode, and exit with an error if a ratio exceeds `MAX_SLOWDOWN`."""
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):  # either would mask the cost of OpenMP spin-waiting
        os.environ.pop(name, None)
    time_concurrent_jobs(modes[0], 1)  # compiles the kernels
    print(f"{describe_hardware()}\n{'seconds':<10}{'one':>8}{'two':>8}{'ratio':>8}")
    ratios = []
    for mode in modes:
        one_job_seconds = time_concurrent_jobs(mode, 1)
        two_job_seconds = time_concurrent_jobs(mode, 2)
        ratios.append(two_job_seconds / one_job_seconds)
        print(
            f"{mode:<10}{one_job_seconds:8.1f}{two_job_seconds:8.1f}{two_job_seconds / one_job_seconds:8.2f}",
            flush=True,
        )
    if max(ratios) > MAX_SLOWDOWN:
        sys.exit(f"two jobs took more than {MAX_SLOWDOWN} times as long as one")


if __name__ == "__main__":
    main(sys.argv[1:] or list(LAUNCH_ARGUMENTS))
