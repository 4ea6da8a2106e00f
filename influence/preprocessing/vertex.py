"""The seven structural vertex features of DeepInf (Qiu et al., KDD 2018), such as PageRank and coreness.

They are computed on the undirected, unweighted graph of the users with at least one edge. A is its adjacency matrix,
and D is its diagonal degree matrix.
"""

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from influence import runtime
from influence.data.graph import AdjacencyIndex
from influence.kernels import kernel, to_unit_float
from influence.preprocessing.matrices import CsrMatrix, build_adjacency_matrix

VERTEX_FEATURE_NAMES = ("1/degree", "clustering", "pagerank", "authority", "hub", "eigenvector", "coreness")
DAMPING = 0.85  # of PageRank
TOLERANCE = 1e-8  # relative residual of the iterative solvers
KRYLOV_DIMENSION = 20  # Lanczos steps between restarts
MAX_RESTARTS = 10
MAX_EXACT_LOOKUPS = 2e10  # if exact triangle counts need more adjacency lookups, clustering is estimated
SAMPLED_NEIGHBOR_COUNT = 64  # per user, for that estimate
MIN_CHUNK_ENTRIES = 2**17  # matrix entries per parallel chunk of a matrix-vector product


def vertex_features(ties: AdjacencyIndex, keys: np.ndarray) -> np.ndarray:
    """Compute the features in `VERTEX_FEATURE_NAMES` for every user.

    Args:
        ties: The symmetric edges, such as `Graph.mutual`. Weights are ignored.
        keys: `Vocabulary.keys`, the hash of each user's id. It seeds the clustering estimate on large graphs.

    Returns:
        float32 [users, 7]. PageRank, authority and hub each sum to 1, and the eigenvector has unit norm. Isolated users
        get zeros and do not affect other rows.

    Raises:
        ResourceError: Memory is insufficient.
    """
    required_bytes = 6 * len(ties.user) + (8 * KRYLOV_DIMENSION + 150) * len(keys)
    runtime.require_memory(required_bytes, "Computing vertex features", "use fewer edges or a larger machine")
    features = np.zeros((len(keys), len(VERTEX_FEATURE_NAMES)), np.float32)
    if not len(ties.user):
        return features
    users, graph = build_adjacency_matrix(ties._replace(weight=np.empty(0, np.float32)))
    degree = np.diff(graph.offsets)
    with runtime.use_single_blas_thread():
        clustering = _compute_clustering(graph, degree, keys[users])
        pagerank = _compute_pagerank(graph, degree)
        authority, hub, eigenvector = _compute_spectral_centralities(graph)
    coreness = _compute_coreness(graph, degree.astype(np.int32))
    features[users] = np.column_stack([1 / degree, clustering, pagerank, authority, hub, eigenvector, coreness])
    return features


def _sum_neighbors(graph: CsrMatrix, values: np.ndarray) -> np.ndarray:
    """Return A @ values as float64 [users]."""
    sums = np.empty(graph.row_count)
    min_chunk_size = 1 + MIN_CHUNK_ENTRIES * graph.row_count // len(graph.column)
    runtime.run_in_parallel(_fill_neighbor_sums, graph.row_count, graph, values, sums, min_chunk_size=min_chunk_size)
    return sums


def _compute_pagerank(graph: CsrMatrix, degree: np.ndarray) -> np.ndarray:
    """Solve (I - DAMPING A D^-1) p = 1 by conjugate gradients. The system is symmetric in p / sqrt(degree)."""
    sqrt_degree = np.sqrt(degree)

    def apply_system(vector: np.ndarray) -> np.ndarray:
        return vector - DAMPING * _sum_neighbors(graph, vector / sqrt_degree) / sqrt_degree

    system = LinearOperator((graph.row_count, graph.row_count), apply_system, dtype=np.float64)
    solution, _ = cg(system, 1 / sqrt_degree, rtol=TOLERANCE)
    pagerank = solution * sqrt_degree
    return pagerank / pagerank.sum()


def _compute_spectral_centralities(graph: CsrMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return HITS authority, HITS hub and eigenvector centrality, as limits of power iteration from equal scores.

    The hub vector is the limit of A^(2k) 1, and the authority vector is A times it. They differ only on a bipartite
    graph, where their sum cancels the eigenvector of -lambda. ARPACK restarts randomly if the largest eigenvalue is
    repeated, so this runs Lanczos iteration on A^2 from the all-ones vector, which converges to that limit.
    """
    basis = np.empty((KRYLOV_DIMENSION, graph.row_count))
    hub = np.ones(graph.row_count)
    for _ in range(MAX_RESTARTS):
        projection = np.zeros((KRYLOV_DIMENSION, KRYLOV_DIMENSION))  # lower triangle of A^2 in the Krylov basis
        residual = hub
        residual_norm = np.linalg.norm(hub)
        for step in range(KRYLOV_DIMENSION):
            size = step + 1
            basis[step] = residual / residual_norm
            current_basis = basis[:size]
            residual = _sum_neighbors(graph, _sum_neighbors(graph, basis[step]))
            projection[step, :size] = current_basis @ residual
            residual -= projection[step, :size] @ current_basis
            residual_norm = np.linalg.norm(residual)
            eigenvalues, eigenvectors = np.linalg.eigh(projection[:size, :size])
            has_converged = residual_norm * abs(eigenvectors[step, -1]) <= TOLERANCE * eigenvalues[-1]
            if has_converged:
                break
        hub = np.abs(eigenvectors[:, -1] @ current_basis)
        if has_converged:
            break
    authority = _sum_neighbors(graph, hub)
    eigenvector = hub + authority / np.linalg.norm(authority)
    return authority / authority.sum(), hub / hub.sum(), eigenvector / np.linalg.norm(eigenvector)


def _compute_clustering(graph: CsrMatrix, degree: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return local clustering coefficients: edges among a user's neighbors / pairs of neighbors.

    Edges are oriented from the lower-degree endpoint, so that each is counted once and hubs have short rows.
    """
    user_count = graph.row_count
    degree_rank = np.empty(user_count, np.int32)
    degree_rank[np.argsort(degree, kind="stable")] = np.arange(user_count)
    out_degrees = np.zeros(user_count + 1, np.int64)  # user u's is at index u + 1
    runtime.run_in_parallel(_orient_edges, user_count, graph, degree_rank, out_degrees, np.empty(0, np.int32))
    lookup_count = degree @ out_degrees[1:]
    max_neighbors = user_count if lookup_count <= MAX_EXACT_LOOKUPS else SAMPLED_NEIGHBOR_COUNT
    oriented = CsrMatrix(out_degrees.cumsum(), np.empty(len(graph.column) // 2, np.int32), graph.value)
    runtime.run_in_parallel(_orient_edges, user_count, graph, degree_rank, oriented.offsets, oriented.column)
    triangle_counts = np.empty(user_count)
    runtime.run_in_parallel(_count_triangles, user_count, graph, oriented, keys, max_neighbors, triangle_counts)
    return np.minimum(2 * triangle_counts / np.maximum(degree * (degree - 1), 1), 1)


@kernel
def _fill_neighbor_sums(start: int, stop: int, graph: CsrMatrix, values: np.ndarray, sums: np.ndarray) -> None:
    offsets, column, _ = graph
    for user in range(start, stop):
        total = 0.0
        for entry in range(offsets[user], offsets[user + 1]):
            total += values[np.uint32(column[np.uint64(entry)])]  # unsigned indices skip numba's wraparound check
        sums[user] = total


@kernel
def _orient_edges(
    start: int, stop: int, graph: CsrMatrix, rank: np.ndarray, out_offsets: np.ndarray, out_column: np.ndarray
) -> None:
    """Write each user's higher-ranked neighbors to `out_column`. If it is empty, count them in `out_offsets[1:]`."""
    offsets, column, _ = graph
    for user in range(start, stop):
        out_degree = 0
        for entry in range(offsets[user], offsets[user + 1]):
            is_higher = rank[column[entry]] > rank[user]
            if len(out_column) and is_higher:
                out_column[out_offsets[user] + out_degree] = column[entry]
            out_degree += is_higher  # branchless
        if not len(out_column):
            out_offsets[user + 1] = out_degree


@kernel
def _count_triangles(
    start: int,
    stop: int,
    graph: CsrMatrix,
    oriented: CsrMatrix,
    keys: np.ndarray,
    max_neighbors: int,
    triangle_counts: np.ndarray,
) -> None:
    """Count each user's triangles: exactly up to degree `max_neighbors`, and by unbiased systematic sampling above."""
    offsets, column, _ = graph
    oriented_offsets, oriented_column, _ = oriented
    is_neighbor = np.zeros(len(triangle_counts), np.uint8)
    for user in range(start, stop):
        row_start = offsets[user]
        degree = offsets[user + 1] - row_start
        for entry in range(row_start, row_start + degree):
            is_neighbor[column[entry]] = 1
        sample_size = min(degree, max_neighbors)
        jitter = int(to_unit_float(keys[user]) * degree)
        triangle_count = np.int64(0)
        for i in range(sample_size):
            neighbor = column[row_start + (i if sample_size == degree else (i * degree + jitter) // sample_size)]
            for entry in range(oriented_offsets[neighbor], oriented_offsets[neighbor + 1]):
                triangle_count += np.int64(is_neighbor[np.uint32(oriented_column[np.uint64(entry)])])
        triangle_counts[user] = triangle_count * (degree / sample_size)
        for entry in range(row_start, row_start + degree):
            is_neighbor[column[entry]] = 0


@kernel
def _compute_coreness(graph: CsrMatrix, degree: np.ndarray) -> np.ndarray:
    """Overwrite `degree` with core numbers and return it, by removing the users of degree <= level for each level.

    A user is scanned once per level up to its core number, so the time is linear in the number of edges.
    """
    offsets, column, _ = graph
    remaining = np.empty(len(degree), np.int32)
    stack = np.empty(len(degree), np.int32)
    for user in range(len(degree)):
        remaining[user] = user
    remaining_count = len(degree)
    level = 0
    while remaining_count:
        level += 1
        kept_count = 0
        stack_size = 0
        for i in range(remaining_count):
            user = remaining[i]
            if degree[user] == level:
                stack[stack_size] = user
                stack_size += 1
            elif degree[user] > level:
                remaining[kept_count] = user
                kept_count += 1
        remaining_count = kept_count
        while stack_size:
            stack_size -= 1
            user = stack[stack_size]
            for entry in range(offsets[user], offsets[user + 1]):
                neighbor = column[entry]
                if degree[neighbor] > level:
                    degree[neighbor] -= 1
                    if degree[neighbor] == level:
                        stack[stack_size] = neighbor
                        stack_size += 1
    return degree
