"""Sampling 8,192 ego networks of 50 users, with their edges and active flags.

Both implementations follow the paper's recipe, which has no hop limit. The mean sizes show that they sample similar
networks.

An ego network is a sampled subgraph around the ego, the user whose adoption of an item is predicted. A user is
active if they have already adopted the item.

This is a stage of `python -m benchmarks`. Each function in `IMPLEMENTATIONS` takes the directory of the public data
(None for simulated data) and returns its metrics by name.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.ego_work import INSTANCE_COUNT, measure_min_seconds, sample_exposed_queries
from influence.preprocessing.ego import sample_ego_networks


def _measure_sampler(
    sample: Callable[[], object], nodes: np.ndarray, edges: np.ndarray, active: np.ndarray
) -> dict[str, float]:
    """Time `sample`, and average the sizes of its output: users [N, S], edges [N, S, S] and active flags [N, S]."""
    seconds = measure_min_seconds(sample, 1.5)
    totals = {"mean_users": (nodes >= 0).sum(), "mean_ties": edges.sum() / 2, "mean_active": active.sum()}
    means = {name: total / INSTANCE_COUNT for name, total in totals.items()}
    return {"seconds": seconds, "instances_per_second": INSTANCE_COUNT / seconds} | means


def measure_influence(data_directory: Path | None) -> dict[str, float]:
    tables, queries = sample_exposed_queries(data_directory, INSTANCE_COUNT)
    sample = partial(
        sample_ego_networks, tables.graph, tables.log, tables.users.keys, tables.items.keys, queries, hops=None
    )
    egos = sample()
    return _measure_sampler(sample, egos.nodes, egos.to_dense_adjacency(), egos.active)


def measure_dgl(data_directory: Path | None) -> dict[str, float]:
    from benchmarks.walks import DGLEgoSampler

    tables, queries = sample_exposed_queries(data_directory, INSTANCE_COUNT)
    sample = partial(DGLEgoSampler(tables).sample, queries)
    return _measure_sampler(sample, *sample())


IMPLEMENTATIONS = {"influence": measure_influence, "DGL and scipy": measure_dgl}
