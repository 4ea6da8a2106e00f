"""Time each command and its Python equivalent on simulated data: `python -m benchmarks.commands [SIZES] [--only NAME]`.

A cold command starts with no compiled kernels. A warm one has the cache of its own earlier run, and a compiled one that
of `influence compile`. The Python call is a second one in a process that has imported everything.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import influence
from benchmarks.processes import describe_hardware, run_cli


def main(directory: Path, user_count: int, edge_count: int, item_count: int, selected_commands: list[str]) -> None:
    compiled_cache = directory / "kernels"

    def compare_latency(call: Callable[[], Any], *command_line: Any) -> None:
        """Print the seconds of the cold, warm and compiled command, and of the equivalent Python `call`."""
        name = command_line[0]
        if selected_commands and name not in selected_commands:
            if name in ("simulate", "train"):  # later commands read their outputs
                call()
            return
        with tempfile.TemporaryDirectory() as cache_directory:
            cold, warm = (run_cli(*command_line, NUMBA_CACHE_DIR=cache_directory).seconds for _ in range(2))
        previous_entries = set(compiled_cache.rglob("*.nbc"))
        compiled = run_cli(*command_line, NUMBA_CACHE_DIR=str(compiled_cache)).seconds
        new_count = len(set(compiled_cache.rglob("*.nbc")) - previous_entries)
        call()
        start = time.perf_counter()
        call()
        python = time.perf_counter() - start
        print(f"{name:<14}{cold:8.2f}{warm:8.2f}{compiled:10.2f}{python:8.2f}{new_count:13}", flush=True)

    tables = directory / "tables/follows.parquet", directory / "tables/actions.parquet"
    table_flags = ("--follows", tables[0], "--actions", tables[1])
    run = directory / "run"
    print(
        f"{describe_hardware()}\n{'seconds':<14}{'cold':>8}{'warm':>8}{'compiled':>10}{'Python':>8}{'new kernels':>13}"
    )
    print(f"{'compile':<14}{run_cli('compile', NUMBA_CACHE_DIR=str(compiled_cache)).seconds:8.2f}", flush=True)
    compare_latency(lambda: None, "--help")
    size_flags = "--users", user_count, "--ties", edge_count, "--items", item_count
    compare_latency(
        lambda: influence.simulate(user_count, edge_count, item_count, out=tables[0].parent),
        "simulate",
        *size_flags,
        "--out",
        tables[0].parent,
    )
    compare_latency(
        lambda: influence.embed(tables[0], out=directory / "e.npz"),
        "embed",
        *table_flags[:2],
        "--out",
        directory / "e.npz",
    )
    compare_latency(lambda: influence.validate(*tables), "validate", *table_flags)
    task_flags = "--horizon", "1d", "--out"
    compare_latency(
        lambda: influence.prepare(*tables, horizon="1d", out=directory / "d"),
        "prepare",
        *table_flags,
        *task_flags,
        directory / "d",
    )
    compare_latency(lambda: influence.fit(*tables, horizon="1d", out=run), "train", *table_flags, *task_flags, run)
    compare_latency(
        lambda: influence.backtest(*tables, horizon="1d", model="count"),
        "backtest",
        *table_flags,
        *task_flags[:2],
        "--model",
        "count",
    )
    compare_latency(lambda: influence.load(run).evaluate(), "evaluate", run)
    list_flags = "--top", 100, "--out", directory / "top.csv"
    compare_latency(
        lambda: influence.load(run).predict(*tables, top=100, out=list_flags[-1]),
        "predict",
        run,
        *table_flags,
        *list_flags,
    )
    user, item, *_ = influence.load(run).predict(*tables, top=1).row(0)
    pair_flags = "--user", user, "--item", item
    compare_latency(
        lambda: influence.load(run).explain(*tables, user=user, item=item), "explain", run, *table_flags, *pair_flags
    )
    compare_latency(lambda: influence.load(run).adopters(*tables), "adopters", run, *table_flags)
    compare_latency(
        lambda: influence.load(run).influencers(*tables, together=True), "influencers", run, *table_flags, "--together"
    )
    compare_latency(
        lambda: influence.shuffle_test(*tables, horizon="1d"), "shuffle-test", *table_flags, *task_flags[:2]
    )
    compare_latency(
        lambda: influence.report([run], *tables, out=directory / "r.html"),
        "report",
        run,
        *table_flags,
        "--out",
        directory / "r.html",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for size_name, default in (("users", 1000), ("edges", 10_000), ("items", 40)):
        parser.add_argument(size_name, type=int, nargs="?", default=default)
    parser.add_argument("--only", action="append", default=[], metavar="NAME")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), arguments.users, arguments.edges, arguments.items, arguments.only)
