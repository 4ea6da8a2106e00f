"""Random inputs for the tests of ego networks and of the models that read them.

An ego network is a subgraph around one user (the ego), stored in a fixed number of slots with the ego in the last one.
Unused slots are padding and hold node -1. A node is active if it has adopted the item.
"""

import numpy as np

from influence.models.batch import EgoBatch
from influence.preprocessing.ego import EgoInputs, EgoNetworks, pack_bits

USER_COUNT = 200


class TorchBatch(EgoBatch):
    """A batch that uses torch operations instead of the compiled kernels, as on a GPU."""

    compiled = False


def sample_ego_inputs(count=24, size=20, dim=6, features=3, seed=0):
    """Sample networks from empty to dense, with padding in any slot and components disconnected from the ego.

    Args:
        count: The number of networks. The first holds only an unknown ego (node -1).
        size: The number of slots per network.
        dim: The number of embedding columns.
        features: The number of vertex feature columns.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    node_mask = rng.random((count, size)) < rng.uniform(0.3, 1.3, (count, 1))
    node_mask[0] = False
    node_mask[:, -1] = True

    edge_draws = rng.random((count, size, size))
    edge_probability = rng.choice([1, 2.5, 5, size], (count, 1, 1)) / size
    upper_triangle = np.triu(edge_draws < edge_probability, 1)
    adjacency = (upper_triangle | upper_triangle.transpose(0, 2, 1)) & node_mask[:, None] & node_mask[:, :, None]

    nodes = np.where(node_mask, rng.integers(0, USER_COUNT, (count, size)), -1).astype(np.int32)
    nodes[0, -1] = -1
    active = node_mask & (rng.random((count, size)) < 0.3)
    active[:, -1] = False

    embedding = rng.normal(0.5, 1, (USER_COUNT, dim)).astype(np.float32)
    vertex_features = rng.normal(0.5, 1, (USER_COUNT, features)).astype(np.float32)
    return EgoInputs(EgoNetworks(nodes, pack_bits(adjacency), active), embedding, vertex_features)


def build_full_batch(inputs, kind=EgoBatch, **options):
    """Return one batch of class `kind` that holds all networks of `inputs`."""
    return kind(inputs, np.arange(len(inputs)), **options)
