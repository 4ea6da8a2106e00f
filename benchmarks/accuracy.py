"""Print the accuracy table in Markdown: `python -m benchmarks.accuracy DIRECTORY:HORIZON[:undirected] ...`.

Each directory holds follows.csv.gz and actions.csv.gz. Metrics are computed on each run's test split, the latest 15%
of the positives, and averaged over seeds. Each seed samples its own instances. A horizon is the length of the
forecast window.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from influence.data.reading import read_tables
from influence.options import Options
from influence.tasks.registry import build_task
from influence.training.fitting import Fitter

OPTIONS_BY_ROW: dict[str, dict[str, Any]] = {
    **{f"`{name}`": {"model": name} for name in ("temporal", "gbdt", "no-graph", "count")},
    **{f"`temporal --omit {component}`": {"omit": component} for component in ("trees", "two-hop", "co-adoption")},
}
METRIC_NAMES = ("auc", "same_item_auc", "recall_at_1pct")


def compute_column(task: str, seed_count: int, rows: list[str]) -> dict[str, str]:
    """Train each row's model with `seed_count` seeds on one task, and return the formatted cells by row label."""
    directory, horizon, *undirected = task.split(":")
    tables = read_tables(
        Path(directory, "follows.csv.gz"), Path(directory, "actions.csv.gz"), undirected=bool(undirected)
    )
    results: dict[str, list[dict[str, Any]]] = {row: [] for row in rows}
    for seed in range(seed_count):
        options = Options.from_arguments({"horizon": horizon, "seed": seed})
        fitter = Fitter(build_task(tables, options))
        for row in rows:
            trained = fitter.train_run(options.apply_overrides(OPTIONS_BY_ROW[row]), refit=False, with_lists=False)
            results[row].append(trained.evaluation)
    cells = {}
    for row, runs in results.items():
        metrics = np.array([[run[name] for name in METRIC_NAMES] for run in runs])
        means = " / ".join(f"{mean:.3f}" for mean in metrics.mean(0))
        auc_std = metrics[:, 0].std(ddof=1 if seed_count > 1 else 0)
        cells[row] = f"{means} (±{auc_std:.3f})"
    first_row_runs = results[rows[0]]
    lift = np.mean([list(run["network_lift"].values()) for run in first_row_runs], 0)
    cells[f"network lift of {rows[0]}"] = "{:+.3f} ({:+.3f} to {:+.3f})".format(*lift)
    return cells | {
        name: f"{np.mean([run[name] for run in first_row_runs]):.2f}" for name in ("calibration", "coverage")
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--rows", nargs="+", type=int, default=range(len(OPTIONS_BY_ROW)), help="only these rows, from 0"
    )
    arguments = parser.parse_args()
    columns = [
        compute_column(task, arguments.seeds, [list(OPTIONS_BY_ROW)[index] for index in arguments.rows])
        for task in arguments.tasks
    ]
    dataset_names = [Path(task.split(":")[0]).name for task in arguments.tasks]
    print("| | " + " | ".join(dataset_names) + " |")
    print("|---" * (len(columns) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} | " + " | ".join(cells[row] for cells in columns) + " |")
