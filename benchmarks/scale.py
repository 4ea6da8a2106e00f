"""Whole commands on simulated data, with time and peak memory: `python -m benchmarks.scale SIZE [SIZE ...]`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.processes import describe_hardware, run_cli

SIZES = {  # users, edges, items
    "small": (3000, 30_000, 100),
    "tenth": (45_663, 1_250_000, 500),
    "twitter": (456_626, 12_500_000, 500),
    "hubs": (1_200_000, 6_000_000, 20),
    "weibo": (1_780_000, 308_000_000, 500),
}


def add_hubs(tables: Path) -> None:
    """Add extreme skew to the tables: a million users follow user 0, who adopts item 2, and all adopt item 1."""
    hub_followers = np.arange(1, 1_000_001)
    rng = np.random.default_rng(0)
    follows, actions = (pl.read_parquet(tables / f"{name}.parquet") for name in ("follows", "actions"))
    start, end = actions["time"].to_numpy()[[0, -1]]
    hub_edges = pl.DataFrame({"follower": hub_followers, "followee": 0})
    mass_adoptions = pl.DataFrame(
        {"user": hub_followers, "item": 1, "time": rng.integers(start, end, len(hub_followers))}
    )
    hub_adoption = pl.DataFrame({"user": [0], "item": 2, "time": start})
    pl.concat([follows, hub_edges], how="vertical_relaxed").write_parquet(tables / "follows.parquet")
    pl.concat([actions, mass_adoptions, hub_adoption], how="vertical_relaxed").write_parquet(tables / "actions.parquet")


def run_stages(size: str, directory: Path, skipped_stages: list[str]) -> None:
    """Simulate tables of the named size in `directory`, and print each command's time and peak memory."""

    def run_stage(name: str, *command_line: Any) -> None:
        if name not in skipped_stages:
            result = run_cli(*command_line)
            print(f"{size:<9}{name:<22}{result.seconds:8.1f} s {result.gigabytes:6.2f} GB", flush=True)

    user_count, edge_count, item_count = SIZES[size]
    run_stage(
        "simulate",
        "simulate",
        "--users",
        user_count,
        "--ties",
        edge_count,
        "--items",
        item_count,
        "--out",
        directory / "tables",
    )
    if size == "hubs":
        add_hubs(directory / "tables")
    tables = "--follows", directory / "tables/follows.parquet", "--actions", directory / "tables/actions.parquet"
    task = "--horizon", "1d", *(["--undirected"] if size == "hubs" else [])
    run_stage("train", "train", *tables, *task, "--out", directory / "run")
    run_stage("predict", "predict", directory / "run", *tables, "--top", 1000, "--out", directory / "top.csv")
    run_stage("adopters", "adopters", directory / "run", *tables, "--out", directory / "adopters.csv")
    run_stage("influencers", "influencers", directory / "run", *tables, "--together", "--out", directory / "seeds.csv")
    run_stage("prepare", "prepare", *tables, *task, "--out", directory / "dataset")
    run_stage("train-gat", "train", "--dataset", directory / "dataset", "--model", "gat", "--out", directory / "gat")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    parser.add_argument("--skip", action="append", default=[], help="a stage to leave out")
    arguments = parser.parse_args()
    print(describe_hardware())
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_stages(size, Path(temporary_directory), arguments.skip)
