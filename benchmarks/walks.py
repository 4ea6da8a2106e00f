"""Ego networks from DGL's C++ walks and scipy's sparse indexing, for all queries at once.

No step loops over the queries in Python, as a call of DGL's or igraph's own induced subgraph for each one would. It
serves undirected edges that have no times or weights.

An ego network is a sampled subgraph around the ego, the user whose adoption of an item is predicted. A user is
active if they have already adopted the item.
"""

import numpy as np
import torch
from scipy import sparse

from benchmarks.graphs import to_sparse_matrix
from influence import runtime
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.models.batch import import_dgl
from influence.preprocessing.ego_kernel import MAX_STEPS

EGO_SIZE = 50
RESTART_PROBABILITY = 0.2
WALKS_PER_ROUND = 16  # per ego network
MAX_WALK_LENGTH = 16  # steps; DGL's walks end where ours restart
MAX_ROUNDS = round(MAX_STEPS * RESTART_PROBABILITY / WALKS_PER_ROUND)


class DGLEgoSampler:
    """Sample ego networks by random walks with restart, starting from the ego and its active neighbors."""

    def __init__(self, tables: Tables) -> None:
        self.dgl = import_dgl()
        self.rng = np.random.default_rng(0)
        self.times = tables.log.time
        self.dgl.utils.set_num_threads(runtime.get_thread_count())
        edges = tables.graph.mutual
        log = tables.log
        self.adjacency = to_sparse_matrix(edges).astype(bool)
        self.graph = self.dgl.graph(
            (torch.tensor(edges.rows()).int(), torch.tensor(edges.user)), num_nodes=len(tables.users)
        )
        self.graph.create_formats_()
        log_rows = np.arange(1, len(log.time) + 1, dtype=np.int32)  # 1-based; the log is sorted by time
        self.adoptions = sparse.csr_matrix((log_rows, (log.item, log.user)), (len(tables.items), len(tables.users)))

    def sample(self, queries: Queries) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Users [N, S] with the ego first and -1 as padding, their edges [N, S, S] and their active flags [N, S]."""
        known_row_count = np.searchsorted(self.times, queries.time, "right")
        nodes = self._expand_by_walks(self._select_start_users(queries, known_row_count))
        chunks = runtime.run_in_parallel(
            self._compute_induced_adjacency, len(nodes), nodes, min_chunk_size=64, chunks_per_thread=32
        )
        log_row = _gather_entries(self.adoptions, queries.item[:, None], nodes)
        active = (log_row > 0) & (log_row <= known_row_count[:, None]) & (nodes >= 0)
        active[:, 0] = False
        return nodes, np.concatenate(chunks), active

    def _select_start_users(self, queries: Queries, known_row_count: np.ndarray) -> np.ndarray:
        """Return [N, S] start users padded with -1: the ego, then its active neighbors, subsampled to fit."""
        adopters = self.adjacency[queries.user].multiply(self.adoptions[queries.item]).tocoo()
        is_known = adopters.data <= known_row_count[adopters.row]
        row = adopters.row[is_known]
        user = adopters.col[is_known]
        user = user[np.argsort(row + self.rng.random(len(row)))]
        slot = 1 + np.arange(len(row)) - np.searchsorted(row, row)
        starts = np.full((len(known_row_count), EGO_SIZE), -1, np.int32)
        starts[:, 0] = queries.user
        starts[row[slot < EGO_SIZE], slot[slot < EGO_SIZE]] = user[slot < EGO_SIZE]
        return starts

    def _expand_by_walks(self, starts: np.ndarray) -> np.ndarray:
        """Fill the padding of `starts` with the users that random walks visit, in order of first visit."""
        nodes = starts.copy()
        counts = (starts >= 0).sum(axis=1)
        for _ in range(MAX_ROUNDS):
            incomplete = np.flatnonzero(nodes[:, -1] < 0)
            if not len(incomplete):
                break
            origins = starts[
                incomplete[:, None],
                self.rng.integers(counts[incomplete, None], size=(len(incomplete), WALKS_PER_ROUND)),
            ]
            traces, _ = self.dgl.sampling.random_walk(
                self.graph, torch.from_numpy(origins.ravel()), length=MAX_WALK_LENGTH, restart_prob=RESTART_PROBABILITY
            )
            visited = np.hstack([nodes[incomplete], traces.numpy()[:, 1:].reshape(len(incomplete), -1)])
            nodes[incomplete] = np.concatenate(runtime.run_in_parallel(_select_first_distinct, len(visited), visited))
        return nodes

    def _compute_induced_adjacency(self, start: int, stop: int, nodes: np.ndarray) -> np.ndarray:
        """Return the boolean adjacency [stop - start, S, S] of the networks `nodes[start:stop]`."""
        first, second = np.triu_indices(EGO_SIZE, 1)
        source = nodes[start:stop, first]
        target = nodes[start:stop, second]
        edges = np.zeros((stop - start, EGO_SIZE, EGO_SIZE), bool)
        edges[:, first, second] = _gather_entries(self.adjacency, target, source) & (target >= 0)
        return edges | edges.transpose(0, 2, 1)


def _gather_entries(matrix: sparse.csr_matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the dense `matrix[rows, columns]`, broadcasting the indices."""
    rows, columns = np.broadcast_arrays(rows, columns)
    return np.asarray(matrix[rows.ravel(), columns.ravel()]).reshape(rows.shape)


def _select_first_distinct(start: int, stop: int, visited: np.ndarray) -> np.ndarray:
    """Return the first `EGO_SIZE` distinct users in each row of `visited[start:stop]`, padded with -1."""
    visited = visited[start:stop]
    width = visited.shape[1]
    packed = np.sort(visited.astype(np.int64) << 16 | np.arange(width), axis=1)  # by user, then by visit index
    is_first = np.diff(packed >> 16, axis=1, prepend=-1) > 0
    visit_index = np.sort(np.where(is_first, packed & 0xFFFF, width).astype(np.int32), axis=1)[:, :EGO_SIZE]
    return np.where(visit_index < width, np.take_along_axis(visited, visit_index % width, axis=1), -1)
