"""NetMF node embeddings (Qiu et al., WSDM 2018): factorize the exact, dense matrix that DeepWalk approximates.

    M = log max(1, vol * mean over r = 1..window of (D^-1 A)^r D^-1) = U S V^T,    embedding = U sqrt(S)

A is a symmetric adjacency matrix with no empty row, D is its diagonal degree matrix, and vol is the sum of degrees.
"""

from functools import partial

import numpy as np

from influence import runtime
from influence.errors import ResourceError
from influence.preprocessing.matrices import CsrMatrix, compute_randomized_svd, multiply_dense

MAX_USERS = 30_000  # M then takes 3.6 GB
BLOCK_COLUMNS = 128  # columns of M computed at a time
POWER_ITERATIONS = 6


def compute_netmf(graph: CsrMatrix, seeds: np.ndarray, dim: int, window: int) -> np.ndarray:
    """Return the embedding of `graph` as float32 [users, dim]. `seeds` holds one uint64 random seed per user.

    Raises:
        ResourceError: The graph has more than `MAX_USERS` users, or memory is insufficient.
    """
    user_count = graph.row_count
    if user_count > MAX_USERS:
        raise ResourceError(
            f"netmf builds a dense matrix, so it takes at most {MAX_USERS:,} users with edges and this graph has "
            f"{user_count:,}: use netsmf, which samples the same matrix"
        )
    required_bytes = 4 * user_count * (user_count + 4 * (dim + BLOCK_COLUMNS))
    runtime.require_memory(required_bytes, "The NetMF embedding", "use netsmf")
    multiply = partial(multiply_dense, build_exact_matrix(graph, window))  # M is its own transpose
    return compute_randomized_svd(multiply, multiply, seeds, dim, POWER_ITERATIONS)


def build_exact_matrix(graph: CsrMatrix, window: int) -> np.ndarray:
    """Compute the symmetric matrix M of the module docstring as float32 [users, users]."""
    user_count = graph.row_count
    degree = graph.sum_rows()
    volume = float(degree.sum())
    row_degree = degree.astype(np.float32)[:, None]
    matrix = np.empty((user_count, user_count), np.float32)
    for start in runtime.track_progress(range(0, user_count, BLOCK_COLUMNS), "NetMF"):
        column_count = min(BLOCK_COLUMNS, user_count - start)
        term = np.eye(user_count, column_count, -start, np.float32) * volume / row_degree  # columns of vol * D^-1
        total = np.zeros_like(term)
        for _ in range(window):
            term = graph.multiply_dense(term) / row_degree
            total += term
        matrix[:, start : start + BLOCK_COLUMNS] = np.log(np.maximum(total / window, 1))
    return matrix
