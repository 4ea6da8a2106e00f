"""Weighted random walks on an adjacency matrix with no empty row, for the NetSMF and DeepWalk embeddings.

Random numbers are counter-based: `mix_bits(seed, k)` is draw k of a seed, so results do not depend on thread count.
"""

import math

import numpy as np

from influence import runtime
from influence.kernels import find_upper_bound, kernel, mix_bits, to_unit_float
from influence.preprocessing.matrices import CsrMatrix


def compute_transitions(graph: CsrMatrix) -> CsrMatrix:
    """Replace each row's weights by cumulative transition probabilities. An unweighted graph is returned unchanged."""
    if not len(graph.value):
        return graph
    cdf = np.empty_like(graph.value)
    runtime.run_in_parallel(_fill_row_cdfs, graph.row_count, graph, cdf)
    return graph._replace(value=cdf)


@kernel
def _fill_row_cdfs(start: int, stop: int, graph: CsrMatrix, cdf: np.ndarray) -> None:
    for row in range(start, stop):
        total_weight = 0.0
        for entry in range(graph.offsets[row], graph.offsets[row + 1]):
            total_weight += graph.value[entry]
        cumulative_weight = 0.0
        for entry in range(graph.offsets[row], graph.offsets[row + 1]):
            cumulative_weight += graph.value[entry]
            cdf[entry] = cumulative_weight / total_weight


@kernel(inline="always")
def _select_neighbor(offsets: np.ndarray, column: np.ndarray, cdf: np.ndarray, user: int, quantile: float) -> int:
    """Return the neighbor at `quantile` of the user's transition distribution, which is uniform if `cdf` is empty."""
    first = offsets[user]
    last = offsets[user + 1] - 1
    if len(cdf):
        entry = find_upper_bound(cdf, first, last, quantile)
    else:
        entry = min(first + int(quantile * (last + 1 - first)), last)
    return column[entry]


@kernel
def derive_seeds(seeds: np.ndarray, salt: int) -> np.ndarray:
    """Hash each uint64 seed with `salt` into a new seed."""
    derived = np.empty(len(seeds), np.uint64)
    for i in range(len(seeds)):
        derived[i] = mix_bits(seeds[i], salt)
    return derived


@kernel
def sample_walks(transitions: CsrMatrix, origins: np.ndarray, seeds: np.ndarray, length: int) -> np.ndarray:
    """Return int32 [origins, length]: walk i starts at `origins[i]` and is sampled with `seeds[i]`."""
    offsets, column, cdf = transitions
    walks = np.empty((len(origins), length), np.int32)
    for walk in range(len(origins)):
        walks[walk, 0] = origins[walk]
        for step in range(1, length):
            quantile = to_unit_float(mix_bits(seeds[walk], step))
            walks[walk, step] = _select_neighbor(offsets, column, cdf, walks[walk, step - 1], quantile)
    return walks


@kernel
def compute_log_visit_ratios(
    start: int,
    stop: int,
    transitions: CsrMatrix,
    seeds: np.ndarray,
    walk_counts: np.ndarray,
    window: int,
    inverse_stationary: np.ndarray,
    row_lengths: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> int:
    """Sample sparse rows of M[u, v] = log max(1, inverse_stationary[v] * fraction of steps from u that visit v).

    A user's first steps are evenly spaced quantiles (systematic sampling), which removes most of their variance. Its
    walks advance in lockstep, so that their cache misses overlap.

    Args:
        start: The first row.
        stop: One past the last row.
        transitions: From `compute_transitions`.
        seeds: uint64 [users], one random seed per user.
        walk_counts: The number of walks from each user.
        window: The number of steps per walk.
        inverse_stationary: Total degree / degree, the reciprocal of each user's stationary probability.
        row_lengths: Output [users], the number of nonzero entries in each row.
        columns: Output for the column indices of the nonzero entries, row by row from index 0.
        values: Output for their values.

    Returns:
        The number of entries written.
    """
    offsets, column, cdf = transitions
    visit_counts = np.zeros(len(walk_counts), np.int32)
    entry_count = 0
    for user in range(start, stop):
        walk_count = walk_counts[user]
        seed = seeds[user]
        visits = np.empty(walk_count * window, np.int32)  # [window, walk_count], flattened
        jitter = to_unit_float(seed)
        for i in range(walk_count):
            visits[i] = _select_neighbor(offsets, column, cdf, user, (i + jitter) / walk_count)
        for i in range(walk_count, len(visits)):
            quantile = to_unit_float(mix_bits(seed, i))
            visits[i] = _select_neighbor(offsets, column, cdf, visits[i - walk_count], quantile)
        for visited in visits:
            visit_counts[visited] += 1
        row_start = entry_count
        for visited in visits:
            ratio = visit_counts[visited] * inverse_stationary[visited] / len(visits)
            visit_counts[visited] = 0  # skips repeated visits, and resets the count for the next row
            if ratio > 1:
                columns[entry_count] = visited
                values[entry_count] = math.log(ratio)
                entry_count += 1
        row_lengths[user] = entry_count - row_start
    return entry_count
