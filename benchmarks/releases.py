"""Time jobs against another version: `python -m benchmarks.releases SOURCE OUT DIRECTORY:HORIZON[:undirected] ...`.

SOURCE holds the other version's `influence` package, as `git archive COMMIT influence | tar x -C SOURCE` writes it.
Each DIRECTORY holds `follows.*` and `actions.*`. The versions alternate, and each uses the run that it has trained,
which is kept in OUT. Fill both kernel caches first, by running this on a simulated log.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.processes import Measurement, describe_hardware, measure_command

JOBS = ("train", "top", "adopters", "per-user", "per-user-python")
# Ten items for each user on loaded tables, after a smaller list has loaded the kernels.
PYTHON_JOB = """
import sys, time, influence
model = influence.load(sys.argv[1])
tables = model.read(*sys.argv[2:])
model.predict(tables, top=10, reasons=False)
start = time.perf_counter()
model.predict(tables, per_user=10, reasons=False)
print(time.perf_counter() - start)
"""


def measure_job(job: str, source: Path, dataset: str, run: Path) -> Measurement:
    """Run one of `JOBS` with the package in `source`."""
    directory, horizon, *flags = dataset.split(":")
    follows, actions = (next(Path(directory).glob(f"{name}.*")) for name in ("follows", "actions"))
    python = [sys.executable, "-P"]  # so that the working directory's package is not imported
    if job == "per-user-python":
        result = measure_command([*python, "-c", PYTHON_JOB, run, follows, actions], PYTHONPATH=str(source))
        return result._replace(seconds=float(result.output))
    output_flag = f"--out={run}.parquet"
    arguments = {
        "train": ["train", f"--horizon={horizon}", *(f"--{flag}" for flag in flags), f"--out={run}"],
        "top": ["predict", run, "--top=1000", output_flag],
        "adopters": ["adopters", run, output_flag],
        "per-user": ["predict", run, "--per-user=10", output_flag],
    }[job]
    command_line = [*python, "-m", "influence", "-q", *arguments, f"--follows={follows}", f"--actions={actions}"]
    return measure_command(command_line, PYTHONPATH=str(source))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument(
        "--job", action="append", choices=JOBS, help="The default is all. The others need `train` once."
    )
    arguments = parser.parse_args()
    sources = {"other": arguments.source.resolve(), "this": Path(__file__).resolve().parent.parent}
    print(describe_hardware())
    for dataset in arguments.datasets:
        name = Path(dataset.split(":")[0]).name
        for job in arguments.job or JOBS:
            other, this = (
                measure_job(job, source, dataset, arguments.output_directory / f"{name}-{version}")
                for version, source in sources.items()
            )
            columns = "".join(f"{result.seconds:8.2f} s {result.gigabytes:5.2f} GB" for result in (other, this))
            print(f"{name:<10}{job:<16}{columns}{other.seconds / this.seconds:6.1f}x", flush=True)


if __name__ == "__main__":
    main()
