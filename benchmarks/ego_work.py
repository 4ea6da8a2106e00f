"""Input instances and timing loops shared by the benchmarks.

An ego network is a sampled subgraph around the ego, the user whose adoption of an item is predicted.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import simulate
from influence.data.tables import Tables
from influence.preprocessing.ego import EgoInputs, sample_ego_networks

INSTANCE_COUNT = 8192
BATCH_SIZES = (32, 64, 128, 256, 1024)  # each baseline uses its fastest batch size
DEFAULT_BATCH_SIZES = (256,)
TRIAL_INSTANCE_COUNT = 512  # instances on which a batch size is tried
MAX_SLOWDOWN = 1.25


def sample_exposed_queries(data_directory: Path | None, count: int) -> tuple[Tables, Queries]:
    """Return the android tables (or simulated ones) and `count` queries.

    Each query is a random follower of a random adopter, with the item and the time of that adoption.
    """
    if data_directory is None:
        simulated = simulate(5000, 40_000, 100)
        tables = read_tables(simulated.follows, simulated.actions, undirected=True)
    else:
        tables = read_tables(
            data_directory / "android/follows.csv.gz", data_directory / "android/actions.csv.gz", undirected=True
        )
    log = tables.log
    followers = tables.graph.followers
    rng = np.random.default_rng(0)
    degree = np.diff(followers.start)[log.user]
    adoption = rng.choice(len(degree), count, p=degree / degree.sum())
    user = followers.user[followers.start[log.user[adoption]] + rng.integers(degree[adoption])]
    return tables, Queries.from_arrays(user, log.item[adoption], log.time[adoption])


def create_ego_inputs(data_directory: Path | None) -> EgoInputs:
    """Sample ego networks of 50 users with the paper's 73 input columns. Feature values are random."""
    tables, queries = sample_exposed_queries(data_directory, INSTANCE_COUNT)
    egos = sample_ego_networks(tables.graph, tables.log, tables.users.keys, tables.items.keys, queries)
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((len(tables.users), 64), np.float32)
    vertex_features = rng.standard_normal((len(tables.users), 7), np.float32)
    return EgoInputs(egos, embedding, vertex_features)


def measure_min_seconds(function: Callable[[], Any], budget_seconds: float, min_repeats: int = 2) -> float:
    """Return the minimum duration of `function` over at least `min_repeats` calls and `budget_seconds` in total."""
    durations: list[float] = []
    while len(durations) < min_repeats or sum(durations) < budget_seconds:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def find_fastest_batch_size(measure_seconds: Callable[[int], float], batch_sizes: tuple[int, ...]) -> int:
    """Return the fastest of the ascending `batch_sizes`.

    The search stops at the first size that is `MAX_SLOWDOWN` times slower than the best, as it exceeds the CPU
    cache.
    """
    durations: dict[int, float] = {}
    for batch_size in batch_sizes:
        durations[batch_size] = measure_seconds(batch_size)
        if durations[batch_size] > MAX_SLOWDOWN * min(durations.values()):
            break
    return min(durations, key=durations.__getitem__)


def time_epoch(module: Any, inputs: EgoInputs, batch_sizes: tuple[int, ...] = BATCH_SIZES) -> dict[str, float]:
    """Time one shuffled epoch at the fastest batch size: batch building, forward, backward and a fused Adam step."""
    import torch

    from influence.models.batch import EgoBatch
    from influence.models.network import Network, backpropagate_loss, use_torch_threads

    optimizer = torch.optim.Adam(module.train().parameters(), 1e-3, fused=True)
    backpropagate = type(module).backpropagate if isinstance(module, Network) else backpropagate_loss
    label = (np.random.default_rng(0).random(len(inputs)) < 0.25).astype(np.float32)
    order = np.random.default_rng(0).permutation(len(inputs))

    def train_instances(batch_size: int, count: int) -> None:
        for start in range(0, count, batch_size):
            batch = EgoBatch(inputs, order[start : start + batch_size])
            optimizer.zero_grad()
            weight = np.full(len(batch), 1 / len(batch), np.float32)
            backpropagate(module, batch, label[batch.rows], weight, np.zeros_like(weight))
            optimizer.step()

    def measure_seconds_per_instance(batch_size: int) -> float:
        count = max(batch_size, TRIAL_INSTANCE_COUNT)
        return measure_min_seconds(lambda: train_instances(batch_size, count), 0.2) / count

    with use_torch_threads(module):
        train_instances(batch_sizes[0], batch_sizes[0])  # loads the kernels
        batch_size = find_fastest_batch_size(measure_seconds_per_instance, batch_sizes)
        seconds = measure_min_seconds(
            lambda: train_instances(batch_size, len(inputs)), 3, min_repeats=1
        )  # a long epoch has low variance
    return {"seconds": seconds, "instances_per_second": len(inputs) / seconds, "batch": batch_size}
