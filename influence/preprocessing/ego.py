"""Ego networks: their storage, their sampling by random walk with restart, and the model inputs built on them.

A query asks whether a user (the ego) adopts an item after a forecast time. Its ego network is the subgraph induced by
a sample of nearby users, stored in a fixed number of slots. A node is active if it has already adopted the item.
In shapes, N is the number of networks and S is the number of slots.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from influence.data.graph import Graph
from influence.data.log import EventLog
from influence.data.queries import Queries
from influence.features.history import HistoryInputs
from influence.kernels import kernel
from influence.preprocessing.ego_kernel import MAX_STEPS, fill_ego_networks, get_walk_index
from influence.runtime import run_in_parallel


class EgoNetworks(NamedTuple):
    """N ego networks of S slots each. The last slot holds the ego, even if that is an unknown user with index -1."""

    nodes: np.ndarray  # int32 [N, S] user indices; -1 is padding
    adjacency: np.ndarray  # uint64 [N, S, ceil(S / 64)]; bit j of row i is the edge (i, j); symmetric, no self-loops
    active: np.ndarray  # bool [N, S]; false for the ego and for padding

    @classmethod
    def allocate_empty(cls, network_count: int, slot_count: int) -> "EgoNetworks":
        """Allocate networks that contain only an unknown ego."""
        shape = (network_count, slot_count)
        word_count = math.ceil(slot_count / 64)
        return cls(np.full(shape, -1, np.int32), np.zeros((*shape, word_count), np.uint64), np.zeros(shape, bool))

    def take(self, rows: np.ndarray | slice) -> "EgoNetworks":
        """Select networks by index, like `numpy.take`."""
        return EgoNetworks(self.nodes[rows], self.adjacency[rows], self.active[rows])

    def get_node_mask(self) -> np.ndarray:
        """Return bool [N, S], which is false for padding."""
        mask = self.nodes >= 0
        mask[:, -1] = True
        return mask

    def to_dense_adjacency(self) -> np.ndarray:
        """Unpack the adjacency bit masks to bool [N, S, S]."""
        packed_bytes = np.ascontiguousarray(self.adjacency, "<u8").view(np.uint8)
        return np.unpackbits(packed_bytes, axis=-1, count=self.nodes.shape[1], bitorder="little").view(bool)


def pack_bits(flags: np.ndarray) -> np.ndarray:
    """Pack bool [..., S] into little-endian bit masks, uint64 [..., ceil(S / 64)]."""
    bit_count = flags.shape[-1]
    packed_bytes = np.zeros((*flags.shape[:-1], 8 * math.ceil(bit_count / 64)), np.uint8)
    packed_bytes[..., : math.ceil(bit_count / 8)] = np.packbits(flags, axis=-1, bitorder="little")
    return packed_bytes.view("<u8")


class InputTransform(NamedTuple):
    """The normalization and dropout that are applied when a batch is built from `EgoInputs`."""

    context_mean: np.ndarray | float = 0.0  # subtracted from each context column
    context_scale: np.ndarray | float = 1.0  # then multiplied: 1 / the column's standard deviation
    embedding_scale: float = 1.0  # applied after instance normalization
    embedding_dropout: float = 0.0  # probability that an instance's embedding is zeroed, sampled for each batch


@dataclass(eq=False)
class EgoInputs:
    """The inputs of ego-network models. `egos.nodes` indexes the rows of `embedding` and `features`; -1 gives zeros.

    Only the `forecast` protocol provides `context` and `history`.

    Raises:
        IndexError: A node has no row in `embedding` or `features`.
    """

    egos: EgoNetworks
    embedding: np.ndarray  # float32 [users, dim]; dim may be 0
    features: np.ndarray  # float32 [users, columns], standardized; there may be no columns
    # int8 [N, S, columns], from `compute_ego_context`
    context: np.ndarray = field(default_factory=lambda: np.empty(0, np.int8))
    history: HistoryInputs | None = None  # features of the ego and the item
    input_transform: InputTransform = field(default_factory=InputTransform)
    device_cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # `EgoBatch`'s copies, by device

    def __post_init__(self) -> None:
        self.embedding = np.ascontiguousarray(self.embedding, np.float32)
        self.features = np.ascontiguousarray(self.features, np.float32)
        if self.context.ndim != 3:
            self.context = np.empty((*self.egos.nodes.shape, 0), np.int8)
        max_node = self.egos.nodes.max(initial=-1)
        if max_node >= min(len(self.embedding), len(self.features)):  # kernels do not check bounds
            raise IndexError(f"node {max_node} has no row in the embedding or the features")

    def __len__(self) -> int:
        return len(self.egos.nodes)

    @property
    def input_width(self) -> int:
        """Number of columns per node: the active flag, the ego flag, the embedding, the context and the features."""
        return 2 + self.embedding.shape[1] + self.context.shape[2] + self.features.shape[1]

    def take(self, rows: np.ndarray | slice) -> "EgoInputs":
        """Select instances by index. The result shares `embedding` and `features`."""
        history = None if self.history is None else self.history.take(np.arange(len(self))[rows])
        return replace(self, egos=self.egos.take(rows), context=self.context[rows], history=history)


def sample_ego_networks(
    graph: Graph,
    log: EventLog,
    user_keys: np.ndarray,
    item_keys: np.ndarray,
    queries: Queries,
    *,
    size: int = 50,
    restart: float = 0.2,
    hops: int | None = 2,
    seed: int = 0,
) -> EgoNetworks:
    """Sample each query's ego network from the edges and adoptions known at its time (Qiu et al., KDD 2018).

    The ego's active followees are added first, or a random `size - 1` of them if there are more. A weighted random walk
    of at most `MAX_STEPS` steps on the undirected `graph.mutual` then fills the remaining slots.

    Args:
        graph: The follower graph.
        log: The adoptions.
        user_keys: uint64 hash of each user id.
        item_keys: uint64 hash of each item id.
        queries: The egos, items and times. `masked_followee` only clears that user's active flag.
        size: Slots per network, including the ego's.
        restart: Probability per step of restarting at the ego or one of its active followees.
        hops: The walk always restarts once it is this many edges from the ego. None or 0 sets no limit.
        seed: A query's random stream depends only on this seed, its user, its item and its time.

    Returns:
        One network per query.
    """
    egos = EgoNetworks.allocate_empty(len(queries.user), size)
    contiguous_queries = Queries._make(np.ascontiguousarray(column) for column in queries)
    max_hops = hops or MAX_STEPS + 1
    run_in_parallel(
        fill_ego_networks,
        len(queries.user),
        graph.followees,
        graph.mutual,
        get_walk_index(graph),
        log,
        user_keys,
        item_keys,
        contiguous_queries,
        float(restart),
        max_hops,
        np.uint64(seed % 2**64),
        egos.nodes,
        egos.adjacency,
        egos.active,
        min_chunk_size=256,
        chunks_per_thread=4,
    )
    return egos


def compute_neighborhood_statistics(egos: EgoNetworks) -> np.ndarray:
    """Describe the ego's active neighbors within each network.

    Returns:
        float32 [N, 4]: their count, their fraction of the ego's neighbors, and the edge density and the number of
        connected components of the subgraph that they induce.
    """
    statistics = np.zeros((len(egos.nodes), 4), np.float32)
    run_in_parallel(_fill_statistics, len(statistics), egos.adjacency, egos.active, statistics)
    return statistics


@kernel
def _fill_statistics(start: int, stop: int, adjacency: np.ndarray, active: np.ndarray, statistics: np.ndarray) -> None:
    """Fill `statistics[start:stop]`, counting connected components by union-find."""
    slot_count = active.shape[1]
    ego_slot = slot_count - 1
    active_slots = np.empty(slot_count, np.int64)
    parent = np.empty(slot_count, np.int64)
    for network in range(start, stop):
        neighbor_count = 0
        active_count = 0
        for slot in range(ego_slot):
            if adjacency[network, ego_slot, slot >> 6] >> np.uint64(slot & 63) & np.uint64(1):
                neighbor_count += 1
                active_slots[active_count] = slot  # branchless append: overwritten unless the node is active
                parent[active_count] = active_count
                active_count += active[network, slot]
        edge_count = 0
        component_count = active_count
        for i in range(active_count):
            for j in range(i):
                word = adjacency[network, active_slots[i], active_slots[j] >> 6]
                if word >> np.uint64(active_slots[j] & 63) & np.uint64(1):
                    edge_count += 1
                    root = j
                    while parent[root] != root:
                        root = parent[root]
                    if root != i:
                        component_count -= 1
                    parent[root] = i
        statistics[network, 0] = active_count
        statistics[network, 1] = active_count / max(neighbor_count, 1)
        statistics[network, 2] = 2 * edge_count / max(active_count * (active_count - 1), 1)
        statistics[network, 3] = component_count
