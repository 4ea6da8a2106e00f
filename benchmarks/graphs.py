"""Graphs for the embedding and vertex benchmarks: public ones from DATA/graphs, or a simulated one."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy import io, sparse

from influence.data.graph import AdjacencyIndex, build_graph
from influence.data.simulate import simulate
from influence.data.vocabulary import Vocabulary

BLOGCATALOG = "blogcatalog.mat"
POS = "POS.mat"
SLASHDOT = "soc-Slashdot0902.txt.gz"


def load_graph(data_directory: Path | None, name: str) -> tuple[AdjacencyIndex, np.ndarray | None]:
    """Return a symmetric adjacency without self-loops, and boolean labels [users, labels] or None.

    If `data_directory` is None, the graph is simulated and its labels are the planted communities.
    """
    if data_directory is None:
        simulation = simulate(3000, 30_000, 1)
        community = simulation.network.community
        return build_symmetric_adjacency(3000, simulation.follows.to_numpy()), community[:, None] == np.unique(
            community
        )
    path = data_directory / "graphs" / name
    if path.suffix != ".mat":
        endpoints = np.loadtxt(path, np.int64)
        return build_symmetric_adjacency(int(endpoints.max()) + 1, endpoints), None
    content = io.loadmat(path)
    matrix = content["network"].tocoo()
    weight = matrix.data if (matrix.data != 1).any() else None
    return build_symmetric_adjacency(matrix.shape[0], np.column_stack([matrix.row, matrix.col]), weight), content[
        "group"
    ].toarray() > 0


def build_symmetric_adjacency(
    user_count: int, endpoints: np.ndarray, weight: np.ndarray | None = None
) -> AdjacencyIndex:
    """Build an undirected adjacency from `endpoints` [edges, 2]."""
    return build_graph(user_count, endpoints[:, 0], endpoints[:, 1], weight=weight, undirected=True).mutual


def compute_user_keys(edges: AdjacencyIndex) -> np.ndarray:
    """Return the per-user hash keys, with each user's index as its id."""
    return Vocabulary(pl.int_range(len(edges.start) - 1, eager=True).cast(pl.String)).keys


def to_sparse_matrix(edges: AdjacencyIndex) -> sparse.csr_matrix:
    """Return the adjacency as a float64 CSR matrix. Unweighted edges have weight 1."""
    weight = edges.weight.astype(np.float64) if len(edges.weight) else np.ones(len(edges.user))
    return sparse.csr_matrix((weight, edges.user, edges.start), shape=(len(edges.start) - 1,) * 2)
