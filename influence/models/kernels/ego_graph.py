"""Kernels that prepare one ego network for a CPU network: its input matrix and its breadth-first edge list.

An ego network is a sample of the graph around one user, the ego. It is stored in S slots with the ego in the last one;
a slot that holds user -1 is padding, unless it is the ego's. A user is active if they have already adopted the item.
Shapes: N stored ego networks, B of them in a batch, and C context, D embedding and F feature columns.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from influence.kernels import inner_kernel

EPSILON = 1e-5  # added to the variance in instance normalization
_MAX_HOPS = 3  # the receptive field of three graph layers
_FLAG_COUNT = 2  # the input columns before the embedding: is active, is the ego


class EgoBatchArrays(NamedTuple):
    """An `EgoBatch` as arrays that kernels can read."""

    rows: np.ndarray  # [B]: each instance's row in the next four arrays
    nodes: np.ndarray  # [N, S]: the user in each slot, or -1
    adjacency: np.ndarray  # uint64 [N, S, ceil(S / 64)]: each slot's neighbors as a bit mask
    active: np.ndarray  # [N, S]
    context: np.ndarray  # [N, S, C]: the features of a slot that depend on the instance
    context_scales: np.ndarray  # float32 [2, C]: the mean to subtract and the factor to multiply by
    embedding: np.ndarray  # [users, D]
    features: np.ndarray  # [users, F]
    instance_norm: bool  # whether to standardize each embedding column within each ego network
    embedding_gain: np.ndarray  # float32 [B]: the factor of each instance's embedding


class BfsGraph(NamedTuple):
    """An ego network in CSR form, with self-loops. All arrays are uint32.

    Nodes are numbered breadth-first from the ego (node 0), so the nodes within k hops of it are a prefix.
    """

    node_to_slot: np.ndarray
    slot_to_node: np.ndarray  # S for a slot that the search has not reached
    nodes_within_hops: np.ndarray  # [4]: the number of nodes within 0, 1, 2 and 3 hops
    degree: np.ndarray  # of each node, including its self-loop
    offsets: np.ndarray  # the edges into node i are offsets[i]:offsets[i + 1]; the first is its self-loop
    sender: np.ndarray  # the source node of each edge

    @classmethod
    def allocate_buffers(cls, slot_count: int) -> "BfsGraph":
        return cls(
            node_to_slot=np.empty(slot_count + 1, np.uint32),  # the search writes one entry past the last node
            slot_to_node=np.empty(slot_count, np.uint32),
            nodes_within_hops=np.empty(_MAX_HOPS + 1, np.uint32),
            degree=np.empty(slot_count, np.uint32),
            offsets=np.empty(slot_count + 1, np.uint32),
            sender=np.empty(slot_count * slot_count, np.uint32),
        )


@inner_kernel
def fill_node_inputs(batch: EgoBatchArrays, instance: int, moments: np.ndarray, x: np.ndarray) -> None:
    """Write one instance's input matrix, `EgoBatch.x[instance]`, to the leading rows and columns of `x`.

    A slot's row is [is active, is the ego, embedding, standardized context, features], or zeros for padding.
    `moments` is a float32 [2, D] workspace.
    """
    row = batch.rows[instance]
    users = batch.nodes[row]
    slot_count = batch.nodes.shape[1]
    ego_slot = slot_count - 1
    embedding_dim = batch.embedding.shape[1]
    context_width = batch.context.shape[2]
    feature_count = batch.features.shape[1]
    context_start = _FLAG_COUNT + embedding_dim
    feature_start = context_start + context_width
    mean = moments[0]
    scale = moments[1]  # holds the sum of squared deviations until the scale is known
    node_count = np.float32(0)
    for column in range(embedding_dim):
        mean[column] = 0
        scale[column] = 0

    # Gather the inputs and sum the embeddings.
    for slot in range(slot_count):
        slot_inputs = x[slot]
        user = users[slot]
        for column in range(feature_start + feature_count):
            slot_inputs[column] = 0
        if user >= 0 or slot == ego_slot:
            slot_inputs[0] = batch.active[row, slot]
            slot_inputs[1] = slot == ego_slot
            node_count += np.float32(1)
            raw_context = batch.context[row, slot]
            context = slot_inputs[context_start:]
            for i in range(context_width):
                context[i] = (raw_context[i] - batch.context_scales[0, i]) * batch.context_scales[1, i]
        if user >= 0:
            user_embedding = batch.embedding[user]
            embedding = slot_inputs[_FLAG_COUNT:]
            for column in range(embedding_dim):
                embedding[column] = user_embedding[column]
                mean[column] += user_embedding[column]
            user_features = batch.features[user]
            features = slot_inputs[feature_start:]
            for column in range(feature_count):
                features[column] = user_features[column]

    # The embedding becomes gain * (embedding - mean) / std with instance normalization, else gain * embedding.
    for column in range(embedding_dim):
        mean[column] /= node_count
    if batch.instance_norm:
        for slot in range(slot_count):
            if users[slot] >= 0 or slot == ego_slot:
                embedding = x[slot, _FLAG_COUNT:]
                for column in range(embedding_dim):
                    embedding[column] -= mean[column]
                    scale[column] += embedding[column] * embedding[column]
    for column in range(embedding_dim):
        std = np.sqrt(scale[column] / node_count + np.float32(EPSILON)) if batch.instance_norm else np.float32(1)
        scale[column] = batch.embedding_gain[instance] / std
    for slot in range(slot_count):
        embedding = x[slot, _FLAG_COUNT:]
        for column in range(embedding_dim):
            embedding[column] *= scale[column]


@inner_kernel
def traverse_breadth_first(adjacency: np.ndarray, graph: BfsGraph) -> None:
    """Fill `graph` with the edges into all nodes within 3 hops of the ego, from one ego network's bit masks."""
    slot_count, word_count = adjacency.shape
    node_to_slot, slot_to_node, nodes_within_hops, degree, offsets, sender = graph
    for i in range(slot_count):
        slot_to_node[i] = slot_count
    node_to_slot[0] = slot_count - 1
    slot_to_node[slot_count - 1] = 0
    offsets[0] = 0
    one = np.uint64(1)  # numba does not keep uint64 arithmetic unsigned if an operand is signed
    node_count = np.uint64(1)
    edge_start = np.uint64(0)
    level_start = np.uint64(0)
    for hops in range(_MAX_HOPS + 1):
        level_stop = node_count
        nodes_within_hops[hops] = level_stop
        for node in range(level_start, level_stop):
            sender[edge_start] = node  # the self-loop
            neighbor_mask = adjacency[node_to_slot[node]]
            edge_stop = edge_start + one
            for word in range(word_count):
                bits = neighbor_mask[word]
                while bits:
                    # Branch-free: the slot is always appended, but `node_count` advances only if it was unvisited.
                    slot = np.uint64(64 * word) + np.uint64(trailing_zeros(bits))
                    neighbor = min(np.uint64(slot_to_node[slot]), node_count)
                    node_to_slot[node_count] = slot
                    slot_to_node[slot] = neighbor
                    sender[edge_stop] = neighbor
                    bits &= bits - one  # clears the lowest set bit
                    edge_stop += one
                    node_count += np.uint64(neighbor == node_count)
            degree[node] = edge_stop - edge_start
            offsets[node + one] = edge_stop
            edge_start = edge_stop
        level_start = level_stop
