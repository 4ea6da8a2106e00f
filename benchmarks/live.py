"""Time appending 1,000 rows and then predicting one user's top 10: `python -m benchmarks.live DIRECTORY RUN`.

DIRECTORY holds tables from `influence simulate`. The events are adoptions of recent items by random users, at the
log's event rate. Each case has 30 rounds, and the top 10 is timed twice: right after the append, and for another user.
"""

import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

import influence
from benchmarks.processes import describe_hardware

BATCH_ROWS = 1000
ROUND_COUNT = 30
NEW_USER_COUNT = 20  # in each batch
LATE_ROW_COUNT = 200  # likewise
MAX_DELAY_SECONDS = 600


def main(directory: Path, run: str) -> None:
    """Print the latencies, and whether the appended tables give the same list as reading all rows again."""
    model = influence.load(run)
    follows = pl.read_parquet(directory / "follows.parquet")
    actions = pl.read_parquet(directory / "actions.parquet")
    rng = np.random.default_rng(0)
    tables = model.read(follows, actions)
    batches = {"actions": [actions], "follows": [follows]}
    user_count = len(tables.users)
    mean_interval = (actions["time"][-1] - actions["time"][-100_000]) / 100_000

    def generate_events(count: int, new_user_count: int = 0, late_count: int = 0) -> dict[str, pl.DataFrame]:
        """Generate `count` events after the last batch, of which `late_count` are dated before it."""
        seed = len(batches["actions"])
        times = batches["actions"][-1]["time"][-1] + 1 + np.sort(rng.random(count) * count * mean_interval)
        times[:late_count] -= rng.random(late_count) * MAX_DELAY_SECONDS
        users = rng.integers(user_count, size=count)
        users[:new_user_count] = user_count + seed * NEW_USER_COUNT + np.arange(new_user_count)
        items = actions["item"][-len(actions) // 4 :].sample(count, with_replacement=True, seed=seed)
        batches["actions"].append(
            pl.DataFrame({"user": users, "item": items, "time": times.astype(np.int64)}, actions.schema)
        )
        return {"actions": batches["actions"][-1]}

    def generate_edges() -> dict[str, pl.DataFrame]:
        """Generate edges that start now, from random users to followees in proportion to their followers."""
        edges = follows.sample(BATCH_ROWS, seed=len(batches["follows"])).with_columns(
            follower=rng.integers(user_count, size=BATCH_ROWS), time=batches["actions"][-1]["time"][-1]
        )
        batches["follows"].append(edges)
        return {"follows": edges}

    def time_rounds(name: str, generate_rows: Callable[[], dict[str, pl.DataFrame]]) -> None:
        nonlocal tables
        clock_times = []
        for users in rng.integers(user_count, size=(ROUND_COUNT, 2)):
            rows = generate_rows()
            clock_times.append([time.perf_counter()])
            tables = tables.append(**rows)
            for user in users:
                clock_times[-1].append(time.perf_counter())
                model.predict(tables, user=user, top=10)
            clock_times[-1].append(time.perf_counter())
        milliseconds = np.diff(clock_times) * 1000
        medians = "append {:5.1f} ms, top 10 {:5.1f} ms, again {:5.1f} ms".format(*np.median(milliseconds, 0))
        print(f"{name:<18}{medians}; slowest append {milliseconds[:, 0].max():4.0f} ms", flush=True)

    time_rounds("known users", lambda: generate_events(BATCH_ROWS))
    time_rounds("new users", lambda: generate_events(BATCH_ROWS, NEW_USER_COUNT))
    time_rounds("and late rows", lambda: generate_events(BATCH_ROWS, NEW_USER_COUNT, LATE_ROW_COUNT))
    for _ in range(100):
        tables = tables.append(**generate_events(10 * BATCH_ROWS, NEW_USER_COUNT))
    time_rounds("after a million", lambda: generate_events(BATCH_ROWS, NEW_USER_COUNT))
    time_rounds("dated edges", generate_edges)
    start = time.perf_counter()
    tables.compact()
    print(f"compaction {(time.perf_counter() - start) * 1000:.0f} ms")

    all_rows = {name: pl.concat(frames, how="diagonal_relaxed") for name, frames in batches.items()}
    users = [batches["actions"][-1]["user"][0], batches["follows"][-1]["follower"][0]]
    expected = model.predict(**all_rows, user=users, per_user=10)
    print("the same as a fresh read:", model.predict(tables, user=users, per_user=10).equals(expected))


if __name__ == "__main__":
    logging.getLogger("influence").setLevel(logging.ERROR)
    print(describe_hardware())
    main(Path(sys.argv[1]), sys.argv[2])
