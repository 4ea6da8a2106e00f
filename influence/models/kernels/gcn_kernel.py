"""The graph convolutional network (GCN) on the CPU, forward and backward, one ego network at a time to stay in cache.

An ego network is a sample of the graph around one user, the ego. With P = D^-1/2 (A + I) D^-1/2, its normalized
adjacency matrix with self-loops, the network computes

    hidden0 = dropout(ELU(P x W0 + b0))
    hidden1 = dropout(ELU(P hidden0 W1 + b1))
    logit = class 1 minus class 0 of (P hidden1 W2 + b2) at the ego.

The layers' outputs are therefore needed only within 2, 1 and 0 hops of the ego. Nodes are numbered breadth-first, so
these sets are prefixes. Each layer pools (multiplies by P) before it projects, which leaves only those rows to project.

Memory layout: arrays have one row per node, and rows are processed in vectors of `CHUNK_WIDTH` floats. A name `d_value`
is the gradient of the loss with respect to `value`.
"""

import math
from typing import NamedTuple

import numpy as np

from influence.kernels import allocate_aligned, bare_kernel, inner_kernel, mix_bits
from influence.models.kernels.ego_graph import BfsGraph, EgoBatchArrays, fill_node_inputs, traverse_breadth_first
from influence.models.kernels.simd import (
    BIAS_ROW,
    CHUNK_WIDTH,
    HIDDEN_UNITS,
    PADDING_ROWS,
    WEIGHT_ROW,
    activate_rows,
    backpropagate_activation,
    broadcast_scalar,
    compute_loss_gradient,
    get_first_lane,
    load_vector,
    make_matmul_kernel,
    store_vector,
    sum_blocks,
    sum_lane_groups,
)

CHUNK_COUNT = HIDDEN_UNITS // CHUNK_WIDTH
TRANSPOSED_LAYER = 3  # the entry of the packed parameters that holds W1 transposed

_multiply_matrices = make_matmul_kernel(HIDDEN_UNITS)


class GcnWorkspace(NamedTuple):
    """One thread's buffers, reused for every instance."""

    bfs_graph: BfsGraph
    moments: np.ndarray  # for `fill_node_inputs`
    degree_scale: np.ndarray  # [nodes]: 1 / sqrt(degree)
    x: np.ndarray  # [slots, features], with the width rounded up to whole chunks
    pooled_x: np.ndarray  # P x, by node
    unit_values: np.ndarray  # [7, nodes, 128]: the arrays that `run_gcn` names

    @classmethod
    def allocate_buffers(cls, slot_count: int, feature_count: int, embedding_dim: int) -> "GcnWorkspace":
        row_count = slot_count + PADDING_ROWS
        padded_width = math.ceil(feature_count / CHUNK_WIDTH) * CHUNK_WIDTH
        return cls(
            bfs_graph=BfsGraph.allocate_buffers(slot_count),
            moments=allocate_aligned(2, embedding_dim),
            degree_scale=allocate_aligned(slot_count),
            x=allocate_aligned(row_count, padded_width),
            pooled_x=allocate_aligned(row_count, padded_width),
            unit_values=allocate_aligned(7, row_count, HIDDEN_UNITS),
        )


@bare_kernel
def run_gcn(
    parameters: np.ndarray, gradient: np.ndarray, feature_count: int, workspace: GcnWorkspace, batch: EgoBatchArrays,
    start: int, stop: int, dropout: float, seeds: np.ndarray, targets: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Write `logits[start:stop]` and, unless `targets` is empty, add the gradient of the loss to `gradient`.

    `parameters` and `gradient` are [4, rows, 128], packed by `GraphLayerStack`. `seeds` holds each instance's dropout
    seed, and `targets` its label, weight and logit offset.
    """
    graph, moments, degree_scale, x, pooled_x, unit_values = workspace
    hidden0 = unit_values[0]
    derivatives0 = unit_values[1]
    pooled0 = unit_values[2]
    hidden1 = unit_values[3]
    derivatives1 = unit_values[4]
    d_hidden = unit_values[5]
    d_pooled = unit_values[6]
    pooled1 = d_pooled  # shares the buffer: it is loaded before the backward pass starts
    output_layer = parameters[2]
    d_output_layer = gradient[2]
    # These are not literals, each of which would compile its own specialization of the callee.
    unit_count = hidden0.shape[1]
    no_transpose = np.bool_(False)
    transpose = np.bool_(True)
    by_node = np.bool_(False)
    by_slot = np.bool_(True)
    for instance in range(start, stop):
        fill_node_inputs(batch, instance, moments, x)
        traverse_breadth_first(batch.adjacency[batch.rows[instance]], graph)
        ego_count = np.int64(graph.nodes_within_hops[0])  # always 1
        one_hop_count = np.int64(graph.nodes_within_hops[1])
        two_hop_count = np.int64(graph.nodes_within_hops[2])
        for node in range(graph.nodes_within_hops[3]):
            degree_scale[node] = 1 / math.sqrt(graph.degree[node])

        # Forward pass.
        _pool_neighbors(x, by_slot, graph, degree_scale, two_hop_count, pooled_x)
        _multiply_matrices(pooled_x, no_transpose, parameters[0, WEIGHT_ROW:], hidden0, two_hop_count, feature_count)
        seed = mix_bits(seeds[instance], 0)
        activate_rows(hidden0, two_hop_count, parameters[0, BIAS_ROW], dropout, seed, derivatives0)
        _pool_neighbors(hidden0, by_node, graph, degree_scale, one_hop_count, pooled0)
        _multiply_matrices(pooled0, no_transpose, parameters[1, WEIGHT_ROW:], hidden1, one_hop_count, unit_count)
        seed = mix_bits(seeds[instance], 1)
        activate_rows(hidden1, one_hop_count, parameters[1, BIAS_ROW], dropout, seed, derivatives1)
        _pool_neighbors(hidden1, by_node, graph, degree_scale, ego_count, pooled1)
        ego_row = load_vector(pooled1, 0, HIDDEN_UNITS)
        class1_weights = load_vector(output_layer, WEIGHT_ROW + 1, HIDDEN_UNITS)
        logit_weights = class1_weights - load_vector(output_layer, WEIGHT_ROW, HIDDEN_UNITS)
        dot_product = get_first_lane(sum_lane_groups(sum_blocks(ego_row * logit_weights), 1))
        logits[instance] = dot_product + (output_layer[BIAS_ROW, 1] - output_layer[BIAS_ROW, 0])
        if not len(targets):
            continue

        # Backward pass of the output layer: the gradient is -d_logit for class 0 and d_logit for class 1.
        d_logit = compute_loss_gradient(logits[instance], targets[instance])
        d_output_layer[BIAS_ROW, 0] -= d_logit
        d_output_layer[BIAS_ROW, 1] += d_logit
        d_class0_weights = load_vector(d_output_layer, WEIGHT_ROW, HIDDEN_UNITS)
        store_vector(d_output_layer, WEIGHT_ROW, d_class0_weights - d_logit * ego_row)
        d_class1_weights = load_vector(d_output_layer, WEIGHT_ROW + 1, HIDDEN_UNITS)
        store_vector(d_output_layer, WEIGHT_ROW + 1, d_class1_weights + d_logit * ego_row)
        store_vector(d_pooled, 0, d_logit * logit_weights)

        # Layers 1 and 0: d_hidden = (P.T d_pooled) * derivatives, d_W += pooled.T d_hidden, d_pooled = d_hidden W.T.
        _backpropagate_pooling(d_pooled, graph, degree_scale, ego_count, one_hop_count, d_hidden)
        backpropagate_activation(d_hidden, one_hop_count, derivatives1, gradient[1, BIAS_ROW])
        _multiply_matrices(pooled0, transpose, d_hidden, gradient[1, WEIGHT_ROW:], one_hop_count, unit_count)
        transposed_weight = parameters[TRANSPOSED_LAYER, WEIGHT_ROW:]
        _multiply_matrices(d_hidden, no_transpose, transposed_weight, d_pooled, one_hop_count, unit_count)
        _backpropagate_pooling(d_pooled, graph, degree_scale, one_hop_count, two_hop_count, d_hidden)
        backpropagate_activation(d_hidden, two_hop_count, derivatives0, gradient[0, BIAS_ROW])
        _multiply_matrices(pooled_x, transpose, d_hidden, gradient[0, WEIGHT_ROW:], two_hop_count, feature_count)


@inner_kernel
def _pool_neighbors(
    rows: np.ndarray, by_slot: bool, graph: BfsGraph, scale: np.ndarray, receiver_count: int, pooled: np.ndarray
) -> None:
    """Set pooled_i = scale_i * sum_j scale_j * rows_j for i < `receiver_count`, over the edges from j to i.

    `rows` is indexed by slot (the storage order of the ego network) if `by_slot`, and otherwise by node.
    """
    chunk_count = rows.shape[1] // CHUNK_WIDTH
    for node in range(receiver_count):
        for chunk in range(chunk_count):
            total = broadcast_scalar(0, CHUNK_WIDTH)
            for sender in graph.sender[graph.offsets[node] : graph.offsets[node + 1]]:
                row = graph.node_to_slot[sender] if by_slot else sender
                total += scale[sender] * load_vector(rows, row * chunk_count + chunk, CHUNK_WIDTH)
            store_vector(pooled, node * chunk_count + chunk, total * scale[node])


@inner_kernel
def _backpropagate_pooling(
    d_pooled: np.ndarray, graph: BfsGraph, scale: np.ndarray, receiver_count: int, sender_count: int, d_rows: np.ndarray
) -> None:
    """Set d_rows_j = sum_i scale_i * scale_j * d_pooled_i for j < `sender_count`, over the edges from j to i."""
    for node in range(sender_count):
        store_vector(d_rows, node, broadcast_scalar(0, HIDDEN_UNITS))
    for node in range(receiver_count):
        for sender in graph.sender[graph.offsets[node] : graph.offsets[node + 1]]:
            edge_weight = scale[node] * scale[sender]
            for chunk in range(CHUNK_COUNT):
                sender_index = sender * CHUNK_COUNT + chunk
                d_sender = load_vector(d_rows, sender_index, CHUNK_WIDTH)
                d_receiver = load_vector(d_pooled, node * CHUNK_COUNT + chunk, CHUNK_WIDTH)
                store_vector(d_rows, sender_index, d_sender + edge_weight * d_receiver)
