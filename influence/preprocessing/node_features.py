"""The per-user inputs of ego network models: an embedding and seven vertex features, computed once at training.

A user who had no edge at that time is a new user, and gets the mean of their neighbors' rows instead.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from influence.data.derived import cache_per_tables
from influence.data.graph import AdjacencyIndex
from influence.data.point_in_time import count_ended_edges, get_degree_at
from influence.data.tables import Tables
from influence.errors import OptionError
from influence.kernels import kernel
from influence.options import EMBEDDING_METHODS, Options
from influence.preprocessing.ego import EgoInputs, EgoNetworks
from influence.preprocessing.embedding import average_neighbor_rows, embed
from influence.preprocessing.vectors import read_vectors
from influence.preprocessing.vertex import vertex_features

SIMULATED_NEW_USER_MODULUS = 10  # One user in this many is treated as new in training.
LOG_OFFSET_FRACTIONS = np.array([0.01, 0.3, 0.1, 0.01, 0.01, 0.01, 0.1])  # of each vertex feature's mean
MIN_MATCHED_ID_FRACTION = 0.1  # of the ids in an embedding file, or of the users if there are fewer


@dataclass(eq=False)
class NodeFeatures:
    """One row for each of the P users who had an edge at training time."""

    user_keys: np.ndarray  # uint64 [P], hashes of the users' ids (`Vocabulary.keys`), ascending
    embedding: np.ndarray  # float32 [P, D]
    features: np.ndarray  # float32 [P, 7], standardized vertex features; the first is 1 / degree
    log_offset: np.ndarray  # float32 [7]: a feature is log(raw + offset), or raw where the offset is 0
    mean: np.ndarray  # float32 [7], after the logarithm and before standardization
    std: np.ndarray  # float32 [7]

    @classmethod
    def from_tables(cls, tables: Tables, time: int, options: Options) -> "NodeFeatures":
        """Compute the rows from the undirected graph as it was at `time`."""
        adjacency = tables.graph.snapshot_at(time).mutual
        keys = tables.users.keys
        users = np.flatnonzero(np.diff(adjacency.start))
        users = users[np.argsort(keys[users])]
        divisor = max(len(users), 1)
        raw = vertex_features(adjacency, keys)[users]
        # Centralities are so heavy-tailed that, without a logarithm, nearly all users would have the same values.
        log_offset = raw.sum(0, np.float64) / divisor * LOG_OFFSET_FRACTIONS
        if options.recipe == "paper":
            log_offset[:] = 0
        transformed = _apply_log_transform(raw, log_offset)
        mean = transformed.sum(0) / divisor
        std = np.sqrt(np.square(transformed - mean).sum(0) / divisor)
        std[std <= 1e-6 * np.abs(mean)] = 1
        return cls(
            user_keys=keys[users],
            embedding=_compute_or_read_embedding(tables, adjacency, options)[users],
            features=((transformed - mean) / std).astype(np.float32),
            log_offset=log_offset.astype(np.float32),
            mean=mean.astype(np.float32),
            std=std.astype(np.float32),
        )

    def get_user_rows(self, tables: Tables) -> np.ndarray:
        """Return int32 [users]: each user's row, or -1 for a new user. The result is cached per `tables`."""
        return _find_user_rows(tables, self)

    def build_ego_inputs(
        self, tables: Tables, egos: EgoNetworks, time: np.ndarray, flag_new_users: bool, simulate_new_users: bool
    ) -> EgoInputs:
        """Attach the embedding and the vertex features to ego networks.

        Args:
            tables: The tables from which `egos` were sampled.
            egos: The ego networks, whose nodes are user indices.
            time: int64 [instances], the time of each ego network.
            flag_new_users: Append a feature that is 1 for new users.
            simulate_new_users: Treat a fixed tenth of the known users as new.

        Returns:
            The inputs, whose nodes are row indices into their own `embedding` and `features` tables.
        """
        adjacency = tables.graph.mutual
        user_rows = self.get_user_rows(tables)
        if simulate_new_users:
            is_hidden = tables.users.keys % np.uint64(SIMULATED_NEW_USER_MODULUS) == 0
            user_rows = np.where(is_hidden, np.int32(-1), user_rows)
        node_rows = np.where(egos.nodes >= 0, user_rows[egos.nodes], np.int32(-1))
        is_new = egos.get_node_mask() & (node_rows < 0)

        # A new user gets one row for each distinct set of edges that they had at the instances' times.
        users = egos.nodes[is_new]
        times = time[np.nonzero(is_new)[0]]
        degrees, change_counts = _count_edges_and_changes(adjacency, users, times)
        version_keys = users.astype(np.int64) << 32 | change_counts
        _, distinct, version_index = np.unique(version_keys, return_index=True, return_inverse=True)
        new_embedding = average_neighbor_rows(adjacency, users[distinct], times[distinct], user_rows, self.embedding)
        new_features = average_neighbor_rows(adjacency, users[distinct], times[distinct], user_rows, self.features)
        inverse_degree = _apply_log_transform(1 / np.maximum(degrees[distinct], 1), self.log_offset[0])
        new_features[:, 0] = (inverse_degree - self.mean[0]) / self.std[0]

        used_rows: np.ndarray | slice = slice(None)
        if node_rows.size < len(self.user_keys):  # For few queries, copy only the rows that they use.
            is_known = node_rows >= 0
            used_rows, node_rows[is_known] = np.unique(node_rows[is_known], return_inverse=True)
        embedding = np.concatenate([self.embedding[used_rows], new_embedding])
        features = np.concatenate([self.features[used_rows], new_features])
        known_count = len(features) - len(distinct)
        node_rows[is_new] = known_count + version_index
        if flag_new_users:
            features = np.column_stack([features, np.arange(len(features)) >= known_count])
        return EgoInputs(egos._replace(nodes=node_rows), embedding, features)


@cache_per_tables
def _find_user_rows(tables: Tables, node_features: NodeFeatures) -> np.ndarray:
    rows = np.searchsorted(node_features.user_keys, tables.users.keys)
    is_known = np.append(node_features.user_keys, np.uint64(0))[rows] == tables.users.keys
    return np.where(is_known, rows, -1).astype(np.int32)


def _apply_log_transform(raw: np.ndarray, log_offset: np.ndarray) -> np.ndarray:
    """Return log(raw + log_offset) as float64, or `raw` in the columns whose offset is 0."""
    return np.log(np.maximum(raw, 0) + log_offset, out=raw.astype(np.float64), where=log_offset > 0)


def _compute_or_read_embedding(tables: Tables, adjacency: AdjacencyIndex, options: Options) -> np.ndarray:
    """Return float32 [users, D] as `options.embedding` specifies. Users missing from a file get zeros."""
    if options.embedding in EMBEDDING_METHODS:
        return embed(adjacency, tables.users.keys, options.embedding, options.dim, options.seed)
    if options.embedding == "none":
        return np.empty((len(tables.users), 0), np.float32)
    if not Path(options.embedding).is_file():
        raise OptionError(f"`embedding` is {options.embedding!r}: give {', '.join(EMBEDDING_METHODS)}, none or a file")
    ids, vectors = read_vectors(options.embedding)
    users = tables.users.get_indices(ids)
    is_user = users >= 0
    match_count = int(is_user.sum())
    if match_count < MIN_MATCHED_ID_FRACTION * min(len(ids), len(tables.users)):
        raise OptionError(f"only {match_count} ids in {options.embedding} are users of the tables: embed the same ids")
    embedding = np.zeros((len(tables.users), vectors.shape[1]), np.float32)
    embedding[users[is_user]] = vectors[is_user]
    return embedding


@kernel
def _count_edges_and_changes(
    adjacency: AdjacencyIndex, users: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's degree at the matching time, and the number of edge starts and ends up to then."""
    degrees = np.zeros(len(users), np.int64)
    change_counts = np.zeros(len(users), np.int64)
    for index in range(len(users)):
        degrees[index] = get_degree_at(adjacency, users[index], times[index])
        change_counts[index] = degrees[index] + 2 * count_ended_edges(adjacency, users[index], times[index])
    return degrees, change_counts
