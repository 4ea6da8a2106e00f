"""The default run that `scoring` and `lists` share: `python -m benchmarks.trained --run RUN [--data DIR]` trains it.

It learns from douban or from simulated data, with the log cut a few horizons before its end.

A horizon is the length of the forecast window.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import influence
from influence.data.simulate.cascades import DAY
from influence.data.tables import Tables
from influence.forecaster import Forecaster

HELD_OUT_HORIZONS = 3
SIMULATION_SIZE = 20_000, 300_000, 200  # users, edges, items


class BenchmarkData(NamedTuple):
    """Whole tables with integer ids, and times in seconds."""

    follows: pl.DataFrame
    actions: pl.DataFrame
    horizon: int
    undirected: bool

    @classmethod
    def load(cls, data_directory: Path | None) -> "BenchmarkData":
        """Load the douban tables from `data_directory`, or simulate tables if it is None."""
        if data_directory is None:
            simulated = influence.simulate(*SIMULATION_SIZE)
            return cls(simulated.follows, simulated.actions, DAY, undirected=False)
        follows, actions = (
            pl.read_csv(data_directory / "douban" / f"{name}.csv.gz") for name in ("follows", "actions")
        )
        return cls(follows, actions, 30 * DAY, undirected=True)

    @property
    def end(self) -> int:
        return int(self.actions["time"].to_numpy().max())

    def get_actions_until(self, cutoff: int) -> pl.DataFrame:
        return self.actions.filter(pl.col("time") <= cutoff)

    def read_training_tables(self, model: Forecaster) -> Tables:
        """Return the tables truncated at the end of the model's training log."""
        return model.read(self.follows, self.get_actions_until(get_training_end(model)))


def get_training_end(model: Forecaster) -> int:
    """Return the end of the model's training log, in seconds."""
    assert model.run.time_encoding is not None
    return int(model.run.time_encoding.decode_ticks(np.array([model.run.end_time])).item())


def read_training_time(run: Path) -> dict[str, float]:
    """Return the recorded `train_seconds`, or an empty dict for a run that was trained elsewhere."""
    return {"train_seconds": float(_get_timing_path(run).read_text())} if _get_timing_path(run).exists() else {}


def _get_timing_path(run: Path) -> Path:
    return run.with_name(f"{run.name}.seconds")


def train_default_run(data_directory: Path | None, run: Path) -> None:
    """Train and save the default model, and record the training time in a file next to the run directory."""
    source = BenchmarkData.load(data_directory)
    warmup_data = influence.simulate(300, 3000, 20)
    influence.fit(
        warmup_data.follows, warmup_data.actions, horizon="1d", max_instances=5000, device="cpu"
    )  # compiles the kernels
    past_actions = source.get_actions_until(source.end - HELD_OUT_HORIZONS * source.horizon)
    start_time = time.perf_counter()
    model = influence.fit(
        source.follows, past_actions, horizon=source.horizon, undirected=source.undirected, device="cpu"
    )
    seconds = time.perf_counter() - start_time
    model.save(run)
    _get_timing_path(run).write_text(f"{seconds:.3f}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    train_default_run(arguments.data, arguments.run)
