"""Time each stage beside its baselines: `python -m benchmarks [--data DIR] [--run RUN] [STAGE ...]`.

Every implementation runs alone in a process of its own, so that its peak memory is its own. DIR holds the public
data (see docs/benchmarks.md); without it the data are simulated. `scoring` and `lists` share one default run: RUN
if it exists, or else one that is trained first, and kept as RUN if that is given.
"""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import describe_hardware, measure_command

STAGES = ("gat", "gcn", "pscn", "ego", "embedding", "vertex", "scoring", "lists")
STAGES_REQUIRING_RUN = ("scoring", "lists")


def compare_implementations(stage: str, flags: list[str]) -> None:
    """Run each implementation of `stage` in a subprocess, and print its time, peak memory and other metrics.

    This process imports no stage module, because a child's peak memory starts from its parent's.
    """
    command_line = sys.executable, "-m", "benchmarks", stage, *flags
    description, names = json.loads(measure_command([*command_line, "--list"]).output.splitlines()[-1])
    print(f"\n{stage}: {description}")
    reference_seconds = 0.0
    for name in names:
        result = measure_command([*command_line, "--only", name])
        metrics = json.loads(result.output.splitlines()[-1])
        seconds = metrics.pop("seconds")
        reference_seconds = reference_seconds or seconds
        other_metrics = ", ".join(
            f"{key} {value:,.0f}" if value >= 100 else f"{key} {value:.3g}" for key, value in metrics.items()
        )
        print(
            f"  {name:<24}{seconds:9.3f} s {seconds / reference_seconds:7.1f}x "
            f"{result.gigabytes:6.2f} GB  {other_metrics}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=STAGES, metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--run", type=Path, help="a default run to use, or where to keep the one that is trained")
    parser.add_argument("--only", help="run this implementation in this process, and print its metrics as JSON")
    parser.add_argument("--list", action="store_true", help="print a stage's description and implementations as JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}: give some of {', '.join(STAGES)}")
    if arguments.only or arguments.list:
        stage = arguments.stages[0]
        module = importlib.import_module(f"benchmarks.{stage}")
        if arguments.list:
            print(json.dumps([str(module.__doc__).splitlines()[0], list(module.IMPLEMENTATIONS)]))
            return
        if stage in STAGES_REQUIRING_RUN and arguments.run is None:
            parser.error(f"the stage {stage} needs a trained run: pass --run")
        measure = module.IMPLEMENTATIONS[arguments.only]
        metrics = measure(arguments.data, arguments.run) if stage in STAGES_REQUIRING_RUN else measure(arguments.data)
        print(json.dumps({name: float(value) for name, value in metrics.items()}))
        return
    print(
        f"{describe_hardware()}; {'public' if arguments.data else 'simulated'} data; x is the time over the first row's"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = arguments.run or Path(temporary_directory, "run")
        flags = [f"--run={run_directory}", *([f"--data={arguments.data}"] if arguments.data else [])]
        for stage in arguments.stages:
            if stage in STAGES_REQUIRING_RUN and not run_directory.exists():
                print("\ntraining the default model", flush=True)
                measure_command([sys.executable, "-m", "benchmarks.trained", *flags])
            compare_implementations(stage, flags)


if __name__ == "__main__":
    main()
