"""Measure the wall time and peak memory of a subprocess, and describe the hardware."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from influence.runtime import get_memory_limit, get_thread_count

X86_VECTORS = {  # by the CPU's flag, widest first
    "avx512f": "AVX-512 (512-bit vectors)",
    "avx2": "AVX2 (256-bit vectors)",
    "avx": "AVX (256-bit vectors)",
    "sse2": "SSE2 (128-bit vectors)",
}


class Measurement(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory
    output: str


def measure_command(command_line: Sequence[Any], **environment: str) -> Measurement:
    """Run a command with extra `environment` variables. Return its time, peak memory and stdout. Exit on failure."""
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command_line)), stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command_line))} failed")
    seconds = time.perf_counter() - start
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    return Measurement(seconds, usage.ru_maxrss * rss_unit_bytes / 1e9, output)


def run_cli(*command_line: Any, **environment: str) -> Measurement:
    """Measure the `influence` command with the given arguments."""
    return measure_command([sys.executable, "-m", "influence", "-q", *command_line], **environment)


def _read_cpuinfo_field(key: str) -> str:
    """Return a field of the first core in /proc/cpuinfo, or an empty string if it is unavailable."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def describe_vector_width() -> str:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON (128-bit vectors)"
    flags = _read_cpuinfo_field("flags").split()
    return next((name for flag, name in X86_VECTORS.items() if flag in flags), "vectors of unknown width")


def describe_hardware() -> str:
    """Return one line with the CPU model, vector width, thread count and memory limit."""
    name = _read_cpuinfo_field("model name") or platform.machine()
    return f"{name} with {describe_vector_width()}, {get_thread_count()} threads, {get_memory_limit() / 1e9:.0f} GB"
