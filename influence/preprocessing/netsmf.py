"""NetSMF node embeddings (Qiu et al., WWW 2019): factorize a sparse, sampled estimate of DeepWalk's implicit matrix.

    M = log max(1, vol * mean over r = 1..window of (D^-1 A)^r D^-1) = U S V^T,    embedding = U sqrt(S)

A is a symmetric adjacency matrix with no empty row, D is its diagonal degree matrix, and vol is the sum of degrees.
Every step of a random walk from user u is a sample for row u, so rows are counted and truncated independently, without
a global sort.
"""

import math

import numpy as np
from scipy import sparse

from influence import runtime
from influence.preprocessing.matrices import (
    OVERSAMPLING,
    CsrMatrix,
    compute_principal_components,
    compute_randomized_svd,
)
from influence.preprocessing.random_walks import compute_log_visit_ratios, compute_transitions

SHORT_WINDOW = 2
POWER_ITERATIONS = 4


def count_short_window_walks(graph: CsrMatrix) -> np.ndarray:
    """Return the number of walks from each user for `SHORT_WINDOW`, as int64 [users].

    The count is up to 4 * (capped degree + 16), and is scaled down to fit a budget of total steps.
    """
    allocation = np.minimum(np.diff(graph.offsets), 4096) + 16
    step_budget = max(2**23, 128 * graph.row_count)
    max_multiplier = step_budget / SHORT_WINDOW / allocation.sum()
    return np.ceil(allocation * min(4, max_multiplier)).astype(np.int64)


def count_uniform_walks(graph: CsrMatrix, window: int) -> np.ndarray:
    """Return equal walk counts [users] for standard NetSMF: as many as a budget of matrix entries allows, up to 4096.

    Among n users, s steps visit at most n (1 - exp(-s / n)) distinct users in expectation. This is solved for s.
    """
    entries_per_row = max(2**27 / graph.row_count, 192)
    density = entries_per_row / graph.row_count
    steps_per_row = -graph.row_count * math.log1p(-density) if density < 1 else math.inf
    return np.full(graph.row_count, math.ceil(min(4096, steps_per_row / window)))


def compute_netsmf(graph: CsrMatrix, seeds: np.ndarray, dim: int, window: int | None) -> np.ndarray:
    """Return the embedding of `graph` as float32 [users, dim].

    Args:
        graph: The adjacency matrix A.
        seeds: uint64 [users], one random seed per user.
        dim: The embedding dimension.
        window: The walk length for standard NetSMF. None uses `SHORT_WINDOW`, followed by `propagate_spectrally`.

    Raises:
        ResourceError: Memory is insufficient.
    """
    walk_counts = count_uniform_walks(graph, window) if window else count_short_window_walks(graph)
    walk_length = window or SHORT_WINDOW
    max_entries = np.minimum(walk_counts * walk_length, graph.row_count).sum()
    required_bytes = (
        16 * max_entries + 12 * graph.row_count * (dim + OVERSAMPLING) + graph.column.nbytes + 3 * graph.value.nbytes
    )
    runtime.require_memory(required_bytes, "The NetSMF embedding", "lower `dim`, or use fewer users")
    vectors = _factorize_matrix(build_sampled_matrix(graph, seeds, walk_counts, walk_length), seeds, dim)
    return vectors if window else propagate_spectrally(graph, vectors)


def build_sampled_matrix(graph: CsrMatrix, seeds: np.ndarray, walk_counts: np.ndarray, window: int) -> sparse.csr_array:
    """Estimate M from `walk_counts[u]` random walks of `window` steps from each user u."""
    transitions = compute_transitions(graph)
    degree = graph.sum_rows()
    inverse_stationary = degree.sum() / degree
    row_lengths = np.empty(graph.row_count, np.int64)

    def sample_rows(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        capacity = np.minimum(walk_counts[start:stop] * window, graph.row_count).sum()
        columns = np.empty(capacity, np.int32)
        values = np.empty(capacity, np.float32)
        entry_count = compute_log_visit_ratios(
            start, stop, transitions, seeds, walk_counts, window, inverse_stationary, row_lengths, columns, values
        )
        return columns[:entry_count], values[:entry_count]

    chunks = runtime.run_in_parallel(sample_rows, graph.row_count)
    columns = np.concatenate([chunk_columns for chunk_columns, _ in chunks])
    values = np.concatenate([chunk_values for _, chunk_values in chunks])
    del chunks  # free the buffers before scipy allocates
    offsets = np.append(0, row_lengths.cumsum())
    offsets = offsets.astype(sparse.get_index_dtype(maxval=offsets[-1]))
    return sparse.csr_array((values, columns, offsets), shape=(graph.row_count, graph.row_count))


def _to_csr_matrix(matrix: sparse.csr_array | sparse.csc_array) -> CsrMatrix:
    """Wrap scipy's index arrays. A CSC matrix gives its transpose."""
    return CsrMatrix(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data)


def _factorize_matrix(matrix: sparse.csr_array, seeds: np.ndarray, dim: int) -> np.ndarray:
    """Return U sqrt(S) of `matrix`, as float32 [rows, dim]."""
    original = _to_csr_matrix(matrix)
    transposed = _to_csr_matrix(matrix.tocsc())
    return compute_randomized_svd(original.multiply_dense, transposed.multiply_dense, seeds, dim, POWER_ITERATIONS)


def propagate_spectrally(graph: CsrMatrix, vectors: np.ndarray) -> np.ndarray:
    """Smooth X = `vectors` over the graph: return U sqrt(S) of D^1/2 (P + P^2) X, with rows scaled to unit norm.

    P = D^-1 A, after a self-loop of the mean edge weight is added to each node. This is spectral propagation as in
    ProNE (Zhang et al., IJCAI 2019), with a low-pass filter that takes two passes over the edges. `vectors` is
    overwritten.
    """
    row_sums = graph.sum_rows()
    self_loop_weight = np.float32(row_sums.sum() / len(graph.column))
    degree = row_sums.astype(np.float32)[:, None] + self_loop_weight

    def aggregate_neighbors(rows: np.ndarray, divisor: np.ndarray) -> np.ndarray:
        """Return (A @ rows) / divisor, including the self-loops."""
        result = graph.multiply_dense(rows)
        result += self_loop_weight * rows
        result /= divisor
        return result

    vectors += aggregate_neighbors(vectors, degree)
    vectors = compute_principal_components(aggregate_neighbors(vectors, np.sqrt(degree)), 0.5)
    vectors /= np.sqrt(np.einsum("uk,uk->u", vectors, vectors)).clip(1e-15)[:, None]
    return vectors
