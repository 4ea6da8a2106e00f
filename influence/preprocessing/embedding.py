"""Node embeddings: one vector per user, computed from the undirected follower graph alone.

`embed` computes all vectors with NetSMF, NetMF or DeepWalk. `add_new_users` instead extends saved vectors to users who
lack one, by averaging their neighbors' vectors (fold-in).
"""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from influence import runtime
from influence.data.graph import AdjacencyIndex
from influence.data.log import MAX_TIME
from influence.data.point_in_time import count_started_edges, get_nth_edge, is_edge_valid
from influence.data.reading import MIN_ID_OVERLAP, read_graph
from influence.data.vocabulary import Vocabulary
from influence.errors import OptionError, ValidationError
from influence.io.cells import validate_ids
from influence.io.paths import resolve_output_path
from influence.io.sources import TableSource
from influence.kernels import kernel
from influence.options import EMBEDDING_METHODS, Options, normalize_option_value
from influence.preprocessing.deepwalk import compute_deepwalk
from influence.preprocessing.matrices import build_adjacency_matrix
from influence.preprocessing.netmf import compute_netmf
from influence.preprocessing.netsmf import compute_netsmf
from influence.preprocessing.random_walks import derive_seeds
from influence.preprocessing.vectors import read_vectors, validate_vector_output, validate_vectors, write_vectors

logger = logging.getLogger("influence")

DEFAULT_WINDOW = 10
MAX_WINDOW = 1000
UNIT_NORM_TOLERANCE = 0.01  # accepts unit vectors that a spreadsheet has rounded
EmbeddingSource = str | Path | tuple[Any, Any]  # a vector file, or a pair of ids and vectors


def embed_follows(
    follows: TableSource,
    embedding: EmbeddingSource | None,
    out: str | Path | None,
    method_options: dict[str, Any],
    format_options: dict[str, Any],
) -> tuple[np.ndarray, np.ndarray]:
    """Implement `influence.embed`: read a graph, embed its users and optionally write the vectors.

    Args:
        follows: The edge table.
        embedding: Saved vectors to extend to new users, or None to compute all vectors.
        out: The output file, or None.
        method_options: `method`, `window`, `dim` and `seed`, each None unless the caller passed it.
        format_options: The options for reading `follows`.

    Returns:
        The ids as strings, and float32 [ids, dim].

    Raises:
        OptionError: An option is invalid, or a method option is combined with `embedding`.
    """
    arguments = {name: value for name, value in method_options.items() if value is not None}
    if embedding is not None and arguments:
        ignored_name = next(iter(arguments))
        raise OptionError(f"new users are folded into `embedding`, so `{ignored_name}` would be ignored: remove one")
    method = arguments.pop("method", "netsmf")
    window = normalize_option_value("window", arguments.pop("window", None))
    if window is not None and not (isinstance(window, int) and 1 <= window <= MAX_WINDOW):
        raise OptionError(f"`window` is {window!r}: give an integer from 1 to {MAX_WINDOW}")
    options = Options.from_arguments(format_options | arguments | {"undirected": True})
    if out is not None:
        validate_vector_output(out)
        out = resolve_output_path(out, follows, embedding)

    saved = None if embedding is None else _load_saved_vectors(embedding)
    log_options = ("action", "repeats")
    read_arguments = {name: value for name, value in options.read_arguments.items() if name not in log_options}
    users, graph = read_graph(follows, **read_arguments)
    if out is not None:
        validate_vector_output(out, users.ids)
    if saved is None:
        ids = users.ids
        vectors = embed(graph.mutual, users.keys, method, options.dim, options.seed, window)
    else:
        ids, vectors = add_new_users(graph.mutual, users, *saved)
    if out is not None:
        write_vectors(out, ids, vectors)
    return ids.to_numpy().astype(str), vectors


def _load_saved_vectors(embedding: EmbeddingSource) -> tuple[pl.Series, np.ndarray]:
    """Return validated ids and vectors from a file or an in-memory pair."""
    if isinstance(embedding, tuple | list) and len(embedding) == 2:
        return validate_vectors(embedding[0], embedding[1], "`embedding`")
    if not isinstance(embedding, str | os.PathLike):
        raise OptionError(f"`embedding` is a {type(embedding).__name__}: give a path, or a pair of ids and vectors")
    if str(embedding) in EMBEDDING_METHODS and not Path(embedding).is_file():
        raise OptionError(f"`embedding` names saved vectors here: give `method={str(embedding)!r}` instead")
    ids, vectors = read_vectors(embedding)
    validate_ids(ids, str(embedding))  # the word2vec format allows ids that are invalid in a table
    return ids, vectors


def embed(
    ties: AdjacencyIndex,
    keys: np.ndarray,
    method: str = "netsmf",
    dim: int = 64,
    seed: int = 0,
    window: int | None = None,
) -> np.ndarray:
    """Compute an embedding of an undirected graph.

    Args:
        ties: The symmetric edges, such as `Graph.mutual`.
        keys: `Vocabulary.keys`, the hash of each user's id. It seeds that user's random stream.
        method: "netsmf", "netmf" or "deepwalk".
        dim: The embedding dimension.
        seed: The random seed.
        window: The number of walk steps within which users count as co-occurring. None means 10, except that "netsmf"
            then uses a short window followed by spectral propagation.

    Returns:
        float32 [users, dim]. Isolated users get zeros and do not affect other vectors.

    Raises:
        OptionError: `method`, `dim` or `window` is invalid.
        ResourceError: The graph is too large for the method or the memory, or gensim is missing.
    """
    if method not in EMBEDDING_METHODS:
        raise OptionError(f"there is no embedding method {method!r}: choose from {', '.join(EMBEDDING_METHODS)}")
    for name, value in (("dim", dim), ("window", window)):
        if value is not None and value < 1:
            raise OptionError(f"`{name}` is {value}: give 1 or more")
    runtime.require_memory(4 * len(keys) * dim, "The embedding", "lower `dim`")
    all_vectors = np.zeros((len(keys), dim), np.float32)
    if not len(ties.user):
        return all_vectors
    connected_users, graph = build_adjacency_matrix(ties)
    seeds = derive_seeds(keys[connected_users], seed % 2**63)
    with runtime.use_single_blas_thread():
        if method == "netsmf":
            vectors = compute_netsmf(graph, seeds, dim, window)
        elif method == "netmf":
            vectors = compute_netmf(graph, seeds, dim, window or DEFAULT_WINDOW)
        else:
            vectors = compute_deepwalk(graph, seeds, dim, window or DEFAULT_WINDOW)
    # A column's sign is arbitrary, so make its entry of largest magnitude positive.
    is_flipped = vectors.max(axis=0) < -vectors.min(axis=0)
    vectors *= np.where(is_flipped, np.float32(-1), np.float32(1))
    all_vectors[connected_users] = vectors
    return all_vectors


def add_new_users(
    edges: AdjacencyIndex, users: Vocabulary, saved_ids: pl.Series, saved_vectors: np.ndarray
) -> tuple[pl.Series, np.ndarray]:
    """Extend saved vectors to the `users` that are not in `saved_ids`.

    In breadth-first rounds from the saved users, each new user gets the mean vector of its neighbors that have one.
    A saved zero vector counts as missing, and unreachable new users get zeros. If the saved vectors have unit norm, the
    new ones are normalized too.

    Returns:
        The ids and float32 [ids, dim]: the saved ones unchanged, followed by the new users.

    Raises:
        ValidationError: Too few of `saved_ids` are in `users`.
    """
    user_of_row = users.get_indices(saved_ids)
    matched_rows = np.flatnonzero(user_of_row >= 0)
    if len(matched_rows) < MIN_ID_OVERLAP * min(len(saved_ids), len(users)):
        raise ValidationError(
            f"only {len(matched_rows):,} ids in `embedding` (such as {saved_ids[0]!r}) are users in `follows` (such as "
            f"{users.ids[0]!r}): give vectors of the same ids"
        )
    is_new = np.ones(len(users), bool)
    is_new[user_of_row[matched_rows]] = False
    new_users = np.flatnonzero(is_new)
    vectors = np.concatenate([saved_vectors, np.zeros((len(new_users), saved_vectors.shape[1]), np.float32)])
    norms = _compute_row_norms(saved_vectors)
    has_unit_norm = np.allclose(norms[norms > 0], 1, rtol=0, atol=UNIT_NORM_TOLERANCE)

    source_rows = matched_rows[norms[matched_rows] > 0]
    frontier = user_of_row[source_rows]
    row_of_user = np.full(len(users), -1, np.int32)
    row_of_user[frontier] = source_rows
    adjacency = sparse.csr_array((np.ones(len(edges.user), bool), edges.user, edges.start), (len(users), len(users)))
    while len(frontier):
        neighbors = adjacency[frontier].indices
        frontier = np.unique(neighbors[is_new[neighbors] & (row_of_user[neighbors] < 0)]).astype(np.int32)
        means = average_neighbor_rows(edges, frontier, np.full(len(frontier), MAX_TIME - 1), row_of_user, vectors)
        if has_unit_norm:
            means = means / _compute_row_norms(means).clip(1e-30)[:, None]
        row_of_user[frontier] = len(saved_vectors) + np.searchsorted(new_users, frontier.astype(new_users.dtype))
        vectors[row_of_user[frontier]] = means

    logger.info("kept %s saved vectors, and added %s new users", f"{len(saved_vectors):,}", f"{len(new_users):,}")
    missing_count = int(((row_of_user < 0) & (np.diff(edges.start) > 0)).sum())
    if missing_count:
        logger.warning(
            "%s users with edges have zero vectors, because they were saved as zeros or have no path to a saved "
            "vector: compute a new embedding",
            f"{missing_count:,}",
        )
    return pl.concat([saved_ids, users.ids.gather(new_users)]), vectors


def _compute_row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("uk,uk->u", vectors, vectors, dtype=np.float64))


def average_neighbor_rows(
    edges: AdjacencyIndex, users: np.ndarray, times: np.ndarray, row_of_user: np.ndarray, table: np.ndarray
) -> np.ndarray:
    """Average the rows of `table` over each user's neighbors, in time linear in the edges of `users`.

    Args:
        edges: The graph.
        users: User indices, or -1 for an unknown user.
        times: For each of `users`, the time at which edges must be valid.
        row_of_user: Each user's row in `table`, or -1 if it has none.
        table: float32 [rows, columns].

    Returns:
        float32 [len(users), columns], with zeros for unknown users and where no neighbor has a row.
    """
    means = np.zeros((len(users), table.shape[1]), np.float32)
    runtime.run_in_parallel(_fill_neighbor_means, len(users), edges, users, times, row_of_user, table, means)
    return means


@kernel
def _fill_neighbor_means(
    start: int,
    stop: int,
    edges: AdjacencyIndex,
    users: np.ndarray,
    times: np.ndarray,
    row_of_user: np.ndarray,
    table: np.ndarray,
    means: np.ndarray,
) -> None:
    for index in range(start, stop):
        total = np.zeros(table.shape[1])
        neighbor_count = 0
        for rank in range(count_started_edges(edges, users[index], times[index])):
            edge = get_nth_edge(edges, users[index], rank)
            row = row_of_user[edges.user[edge]]
            if row >= 0 and is_edge_valid(edges, edge, times[index]):
                neighbor_count += 1
                for column in range(len(total)):
                    total[column] += table[row, column]
        for column in range(len(total)):
            means[index, column] = total[column] / max(neighbor_count, 1)
