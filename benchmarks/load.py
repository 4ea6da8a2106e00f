"""Measure `influence serve` over loopback: `python -m benchmarks.load DIRECTORY RUN`.

DIRECTORY holds tables from `influence simulate`. The clients run on the server's cores. Events are adoptions of recent
items at the log's rate, and 1% of them are by new users. RUN is copied, since the benchmark replaces it.
The exit status is 1 if a result differs from that of `predict`, an event is lost or doubled, or a request fails.
"""

import json
import logging
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import influence
from benchmarks.processes import describe_hardware
from influence.serving.journal import JOURNAL_FILE_NAME
from influence.serving.security import TOKEN_VARIABLE

CLIENT_COUNT = 32
TIMEOUT_SECONDS = 600
NEW_USER_INTERVAL = 100  # events
MAX_BATCH_SIZE = 1000  # events in a timed append. A small log gets 1% of its rows, so that times stay in the past.


def send_request(connection: HTTPConnection, path: str, body: str | None = None) -> tuple[int, Any]:
    """Send a GET, or a POST of the JSON text `body`. Return the status and, if it is 200, the parsed response."""
    connection.request("GET" if body is None else "POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    content = response.read()
    return response.status, json.loads(content) if response.status == 200 else content


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"a condition was not met within {TIMEOUT_SECONDS} seconds")
        time.sleep(0.05)


class ServerProcess:
    """`influence serve` in a subprocess, on a copy of `run`. It keeps its port and its state across restarts."""

    def __init__(self, run: Path, table_flags: Sequence[Any], work_directory: Path) -> None:
        self.run = Path(shutil.copytree(run, work_directory / "run"))
        self.state = work_directory / "state"
        # The bound socket reserves the port while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        arguments = ["-q", "serve", self.run, *table_flags, "--state", self.state, "--port", self.port]
        self._command_line = [sys.executable, "-m", "influence", *map(str, arguments)]

    def start(self) -> float:
        """Start the server, and return the seconds until it answers."""
        start = time.perf_counter()
        self._process = subprocess.Popen(self._command_line, env=os.environ | {TOKEN_VARIABLE: ""})

        def is_ready() -> bool:
            if self._process.poll() is not None:
                raise RuntimeError(f"the server exited with status {self._process.returncode}")
            with suppress(ConnectionRefusedError):
                return bool(self.fetch_json("/health"))
            return False

        wait_until(is_ready)
        return time.perf_counter() - start

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._reservation.close()

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)

    def fetch_json(self, path: str, body: str | None = None) -> Any:
        with closing(self.connect()) as connection:
            status, content = send_request(connection, path, body)
        if status != 200:
            raise RuntimeError(f"{path} returned {status}: {content}")
        return content

    def replace_run(self) -> None:
        """Save the run again with another manifest, and wait until the server has switched to it."""
        run_id = self.fetch_json("/health")["run"]
        model = influence.load(self.run)
        model.run.manifest["replaces"] = run_id
        model.save(self.run)

        def has_switched() -> bool:
            health = self.fetch_json("/health")
            if "reload" in health["problems"]:
                raise RuntimeError(health["problems"]["reload"])
            return health["run"] != run_id

        wait_until(has_switched)


class EventGenerator:
    """Continues an action log with distinct events. Threads can share it."""

    def __init__(self, actions: pl.DataFrame) -> None:
        recent = actions.sort("time").tail(len(actions) // 4)
        self.users = actions["user"].unique().sort().cast(pl.String)
        self._items = recent["item"].cast(pl.String)
        self._end_time = recent["time"][-1]
        self._interval = (recent["time"][-1] - recent["time"][0]) / len(recent)
        self._rng = np.random.default_rng(0)
        self._lock = threading.Lock()
        self._event_count = 0
        self.batches: list[pl.DataFrame] = []

    def generate_events(self, count: int, new_user_interval: int = NEW_USER_INTERVAL) -> pl.DataFrame:
        with self._lock:
            numbers = pl.Series(self._event_count + np.arange(count))
            self._event_count += count
            users = self.users.gather(self._rng.integers(len(self.users), size=count))
            events = pl.DataFrame(
                {
                    "user": ("new-" + numbers.cast(pl.String)).zip_with(numbers % new_user_interval == 0, users),
                    "item": self._items.gather(self._rng.integers(len(self._items), size=count)),
                    "time": (self._end_time + 1 + numbers * self._interval).cast(pl.Int64),
                }
            )
            self.batches.append(events)
            return events


def time_request(connection: HTTPConnection, path: str, body: str | None = None) -> float:
    start = time.perf_counter()
    status, content = send_request(connection, path, body)
    if status != 200:
        raise RuntimeError(f"{path} returned {status}: {content}")
    return time.perf_counter() - start


def print_latency(name: str, seconds: Sequence[float]) -> None:
    median, tail = np.percentile(seconds, [50, 95]) * 1000
    print(f"{name:<52}p50 {median:7.1f} ms   p95 {tail:7.1f} ms", flush=True)


def measure_queries(server: ServerProcess, users: pl.Series, client_count: int, seconds: float) -> None:
    """Print the latency and the throughput of `client_count` clients that each wait for their previous response."""
    start = time.perf_counter()

    def run_client(seed: int) -> list[float]:
        rng = np.random.default_rng(seed)
        latencies = []
        with closing(server.connect()) as connection:
            while time.perf_counter() < start + seconds:
                user = users[int(rng.integers(len(users)))]
                latencies.append(time_request(connection, f"/users/{user}/recommendations?top=10"))
        return latencies

    with ThreadPoolExecutor(client_count) as pool:
        latencies = np.concatenate(list(pool.map(run_client, range(client_count))))
    rate = len(latencies) / (time.perf_counter() - start)
    print_latency(f"top 10, {client_count} client(s), {rate:.0f} requests a second", latencies)


def measure_appends(server: ServerProcess, generator: EventGenerator, batch_size: int, label: str) -> None:
    latencies = []
    with closing(server.connect()) as connection:
        for _ in range(30):
            events = generator.generate_events(batch_size)
            append_seconds = time_request(connection, "/actions", events.write_json())
            latencies.append((append_seconds, time_request(connection, f"/users/{events['user'][-1]}/recommendations")))
    print_latency(f"append {batch_size:,} events, {label}", [pair[0] for pair in latencies])
    print_latency("  the first top 10 after it", [pair[1] for pair in latencies])


def measure_durability(server: ServerProcess, generator: EventGenerator, min_requests: int) -> dict[str, int]:
    """Post and query from 32 clients, while the run is replaced and the server is killed. It is stopped on return.

    Each of the three phases lasts for at least `min_requests` writes. Half the events are by new users. A client
    retries until it gets a response, and repeats every fifth acknowledged request.

    Returns:
        The numbers of acknowledged, lost and doubled events, of responses other than 200, and of the requests that got
        no response before the kill.
    """
    acknowledged: list[pl.DataFrame] = []
    failures: list[str] = []
    is_killed = threading.Event()
    is_finished = threading.Event()

    def send_until_answered(connection: HTTPConnection, path: str, body: str | None = None) -> bool:
        while not is_finished.is_set():
            try:
                status, _ = send_request(connection, path, body)
            except (OSError, HTTPException):
                failures.extend([] if is_killed.is_set() else ["dropped"])
                connection.close()
                time.sleep(0.2)
            else:
                failures.extend([] if status == 200 else [f"{status // 100}xx"])
                return status == 200
        return False

    def run_client() -> None:
        with closing(server.connect()) as connection:
            while not is_finished.is_set():
                events = generator.generate_events(2, new_user_interval=2)
                if send_until_answered(connection, "/actions", events.write_json()):
                    acknowledged.append(events)
                    if len(acknowledged) % 5 == 0:
                        send_until_answered(connection, "/actions", events.write_json())
                    send_until_answered(connection, f"/users/{events['user'][0]}/recommendations")

    def wait_for_writes() -> None:
        target = len(acknowledged) + min_requests
        wait_until(lambda: len(acknowledged) + len(failures) >= target)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        clients = [pool.submit(run_client) for _ in range(CLIENT_COUNT)]
        try:
            wait_for_writes()
            server.replace_run()
            wait_for_writes()
            is_killed.set()
            server.kill()
            server.start()
            wait_for_writes()
        finally:
            is_finished.set()
    for client in clients:
        client.result()

    # An event is lost if the restarted server does not know of it, and doubled if the journal has it twice.
    events = pl.concat(acknowledged)
    responses = [server.fetch_json("/scores", part.write_json()) for part in events.iter_slices(10_000)]
    statuses = Counter(row["status"] for response in responses for row in response["scores"])
    server.kill()
    with closing(sqlite3.connect(server.state / JOURNAL_FILE_NAME)) as connection:
        query = "SELECT row.value FROM requests, json_each(body) AS row WHERE json_array_length(body) = 2"
        copy_counts = Counter(connection.execute(query))
    return {
        "acknowledged": len(events),
        "lost": len(events) - statuses["adopted"],
        "doubled": sum(count > 1 for count in copy_counts.values()),
        **{kind: failures.count(kind) for kind in ("4xx", "5xx", "dropped")},
    }


def compare_with_predict(server: ServerProcess, run: Path, follows: Path, actions: pl.DataFrame) -> bool:
    """Return whether a new user and the latest ones get the lists and the forecast time of a fresh read."""
    model = influence.load(run)
    tables = model.read(follows, actions)
    for user in ["new-0", *actions["user"].tail(4)]:
        response = server.fetch_json(f"/users/{user}/recommendations")
        served = [(str(row["item"]), response["time"], row["probability"]) for row in response["items"]]
        expected = model.predict(tables, user=user, top=10, reasons=False)
        if served != expected[["item", "time", "probability"]].rows():
            return False
    return True


def main(directory: Path, run: Path) -> bool:
    """Print the measurements, and return whether all checks passed."""
    follows = directory / "follows.parquet"
    actions = pl.read_parquet(directory / "actions.parquet")
    generator = EventGenerator(actions)
    flags = ["--follows", follows, "--actions", directory / "actions.parquet"]
    with tempfile.TemporaryDirectory() as work, closing(ServerProcess(run, flags, Path(work))) as server:
        print(f"ready after {server.start():.1f} s", flush=True)
        measure_queries(server, generator.users, 1, 5)
        measure_queries(server, generator.users, CLIENT_COUNT, 5)
        with closing(server.connect()) as connection:
            seconds = time_request(connection, f"/items/{actions['item'][-1]}/audience")
            print(f"an item's top 100 users: {seconds:.2f} s", flush=True)
        batch_size = min(MAX_BATCH_SIZE, len(actions) // 100 + 1)
        measure_appends(server, generator, batch_size, "at first")
        for _ in range(20):
            server.fetch_json("/actions", generator.generate_events(50 * batch_size).write_json())
        measure_appends(server, generator, batch_size, f"after {1000 * batch_size:,} more")

        all_actions = pl.concat([actions[["user", "item", "time"]], *generator.batches], how="vertical_relaxed")
        is_equal = compare_with_predict(server, run, follows, all_actions)
        print("the same as predict on a fresh read:", is_equal, flush=True)

        counts = measure_durability(server, generator, min_requests=200)
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        print(f"{CLIENT_COUNT} clients, a replaced run and kill -9: {summary}")
    return is_equal and not any(count for name, count in counts.items() if name != "acknowledged")


if __name__ == "__main__":
    logging.getLogger("influence").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # Unwinding stops the server.
    print(describe_hardware())
    sys.exit(0 if main(Path(sys.argv[1]), Path(sys.argv[2])) else 1)
