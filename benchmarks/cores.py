"""Time commands on one thread and on all: `python -m benchmarks.cores DIRECTORY OPTION ...`.

DIRECTORY holds `follows.*` and `actions.*`, and the options are passed to `train`. The serial fraction is obtained
by solving Amdahl's law for the two times, so it includes losses from memory contention.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.processes import describe_hardware, run_cli
from influence.runtime import get_thread_count


def main(directory: Path, options: list[str], temporary_directory: Path) -> None:
    """Print the times and the serial fraction of `train`, `predict` and `adopters`."""
    table_flags = [f"--{name}={next(directory.glob(f'{name}.*'))}" for name in ("follows", "actions")]
    run = temporary_directory / "run"
    output_flag = f"--out={temporary_directory / 'out.csv'}"
    thread_count = get_thread_count()
    commands = (
        ["train", *options, f"--out={run}"],
        ["predict", run, "--top=1000", output_flag],
        ["adopters", run, output_flag],
    )
    for command_line in commands:
        serial_seconds, parallel_seconds = (
            run_cli(*command_line, *table_flags, f"--threads={count}").seconds for count in (1, thread_count)
        )
        serial_fraction = (parallel_seconds / serial_seconds - 1 / thread_count) / (1 - 1 / thread_count)
        print(
            f"{command_line[0]:<10}{serial_seconds:7.1f} s alone"
            f"{parallel_seconds:7.1f} s on {thread_count}, serial share {serial_fraction:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), sys.argv[2:], Path(temporary_directory))
