"""The graph attention network (GAT) on the CPU, forward and backward, one ego network at a time to stay in cache.

An ego network is a sample of the graph around one user, the ego. For each head, a layer computes

    z_i = input_i W,  key_i = tanh(z_i)
    score_ij = LeakyReLU(receiver_vector . key_i + sender_vector . key_j)
    output_i = bias + sum_j softmax_j(score_ij) z_j,  where j runs over i and its neighbors.

Layers 0 and 1 have 128 units, ELU and dropout. Layer 2 has one head and 2 classes, whose difference at the ego is the
logit. The layers therefore read only the nodes within 3, 2 and 1 hops of the ego (senders), and compute outputs within
2, 1 and 0 hops (receivers). Nodes are numbered breadth-first, so both sets are prefixes.

Memory layout: a node's 128 units are `CHUNK_COUNT` vectors, and unit u belongs to head `u % head_count`. A value per
head is a 16-lane vector in which lane l belongs to head `l % head_count`. It is tiled along the units, so an edge costs
one multiply-add for all heads. A name `d_value` is the gradient of the loss with respect to `value`.
"""

from typing import NamedTuple

import numpy as np

from influence.kernels import allocate_aligned, bare_kernel, inner_kernel, mix_bits
from influence.models.kernels.ego_graph import BfsGraph, EgoBatchArrays, fill_node_inputs, traverse_breadth_first
from influence.models.kernels.simd import (
    BIAS_ROW,
    CHUNK_WIDTH,
    HIDDEN_UNITS,
    LANES,
    PADDING_ROWS,
    RECEIVER_ROW,
    SENDER_ROW,
    WEIGHT_ROW,
    activate_rows,
    backpropagate_activation,
    broadcast_scalar,
    compute_exp,
    compute_loss_gradient,
    get_first_lane,
    load_vector,
    make_matmul_kernel,
    store_vector,
    sum_blocks,
    sum_lane_groups,
    where_greater,
)

LEAKY_RELU_SLOPE = 0.2
CHUNK_COUNT = HIDDEN_UNITS // CHUNK_WIDTH
LAYER_COUNT = 3
OUTPUT_LAYER = 2
TRANSPOSED_LAYER = 3  # the entry of the packed parameters that holds layer 1's transposed weight

# Indices into one layer's `unit_values`.
PROJECTION = 0  # z
ATTENTION_KEY = 1  # tanh(z)
OUTPUT = 2
ACTIVATION_DERIVATIVE = 3

# Indices into one layer's `head_values`.
SENDER_SCORE = 0  # sender_vector . key
RECEIVER_SCORE = 1  # receiver_vector . key
SOFTMAX_SCALE = 2  # the reciprocal of the softmax denominator
D_SENDER_SCORE = 3
D_RECEIVER_SCORE = 4

_multiply_matrices = make_matmul_kernel(HIDDEN_UNITS)


class GatWorkspace(NamedTuple):
    """One thread's buffers, reused for every instance."""

    bfs_graph: BfsGraph
    moments: np.ndarray  # for `fill_node_inputs`
    x: np.ndarray  # [slots, features]
    ordered_x: np.ndarray  # [nodes, features]: the same rows in breadth-first order
    unit_values: np.ndarray  # [layers, 4, nodes, 128]
    head_values: np.ndarray  # [layers, 5, nodes, 16]
    attention: np.ndarray  # [layers, edges, 16]: the softmax numerators
    d_attention: np.ndarray  # [edges, 16], for the current layer, as are the next two
    d_z: np.ndarray  # [nodes, 128]
    d_output: np.ndarray  # [nodes, 128]

    @classmethod
    def allocate_buffers(cls, slot_count: int, feature_count: int, embedding_dim: int) -> "GatWorkspace":
        row_count = slot_count + PADDING_ROWS
        return cls(
            bfs_graph=BfsGraph.allocate_buffers(slot_count),
            moments=allocate_aligned(2, embedding_dim),
            x=allocate_aligned(slot_count, feature_count),
            ordered_x=allocate_aligned(row_count, feature_count),
            unit_values=allocate_aligned(LAYER_COUNT, 4, row_count, HIDDEN_UNITS),
            head_values=allocate_aligned(LAYER_COUNT, 5, slot_count, LANES),
            attention=allocate_aligned(LAYER_COUNT, slot_count * slot_count, LANES),
            d_attention=allocate_aligned(slot_count * slot_count, LANES),
            d_z=allocate_aligned(row_count, HIDDEN_UNITS),
            d_output=allocate_aligned(row_count, HIDDEN_UNITS),
        )


@bare_kernel
def run_gat(
    parameters: np.ndarray, gradient: np.ndarray, head_count: int, workspace: GatWorkspace, batch: EgoBatchArrays,
    start: int, stop: int, dropout: float, seeds: np.ndarray, targets: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Write `logits[start:stop]` and, unless `targets` is empty, add the gradient of the loss to `gradient`.

    `parameters` and `gradient` are [4, rows, 128], packed by `GraphLayerStack`. `seeds` holds each instance's dropout
    seed, and `targets` its label, weight and logit offset.
    """
    graph, moments, x, ordered_x, unit_values, head_values, attention, d_attention, d_z, d_output = workspace
    no_transpose = np.bool_(False)  # each literal would compile its own specialization of the callee
    transpose = np.bool_(True)
    for instance in range(start, stop):
        fill_node_inputs(batch, instance, moments, x)
        traverse_breadth_first(batch.adjacency[batch.rows[instance]], graph)
        for node in range(graph.nodes_within_hops[LAYER_COUNT]):
            slot_row = x[graph.node_to_slot[node]]
            node_row = ordered_x[node]
            for column in range(len(node_row)):
                node_row[column] = slot_row[column]

        # Forward pass.
        for layer in range(LAYER_COUNT):
            sender_count = np.int64(graph.nodes_within_hops[LAYER_COUNT - layer])
            receiver_count = np.int64(graph.nodes_within_hops[OUTPUT_LAYER - layer])
            weights = parameters[layer]
            values = unit_values[layer]
            z = values[PROJECTION]
            inputs = unit_values[layer - 1, OUTPUT] if layer else ordered_x
            if layer < OUTPUT_LAYER:
                _multiply_matrices(inputs, no_transpose, weights[WEIGHT_ROW:], z, sender_count, inputs.shape[1])
                sizes = (sender_count, receiver_count, head_count, CHUNK_COUNT)
            else:
                _project_to_classes(inputs, weights, z, sender_count)
                sizes = (sender_count, receiver_count, 1, 1)
            _apply_attention(weights, values, head_values[layer], attention[layer], graph, sizes)
            if layer < OUTPUT_LAYER:
                seed = mix_bits(seeds[instance], layer)
                derivatives = values[ACTIVATION_DERIVATIVE]
                activate_rows(values[OUTPUT], receiver_count, weights[BIAS_ROW], dropout, seed, derivatives)
        class_scores = unit_values[OUTPUT_LAYER, OUTPUT, 0]
        class_biases = parameters[OUTPUT_LAYER, BIAS_ROW]
        logits[instance] = (class_scores[1] - class_scores[0]) + (class_biases[1] - class_biases[0])
        if not len(targets):
            continue

        # Backward pass: d_W += input.T @ d_z, and d_z @ W.T is the previous layer's d_output.
        d_logit = compute_loss_gradient(logits[instance], targets[instance])
        store_vector(d_output, 0, broadcast_scalar(0, HIDDEN_UNITS))
        d_output[0, 0] = -d_logit
        d_output[0, 1] = d_logit
        d_class_biases = load_vector(gradient[OUTPUT_LAYER], BIAS_ROW, HIDDEN_UNITS)
        store_vector(gradient[OUTPUT_LAYER], BIAS_ROW, d_class_biases + load_vector(d_output, 0, HIDDEN_UNITS))
        for layer in range(OUTPUT_LAYER, -1, -1):
            sender_count = np.int64(graph.nodes_within_hops[LAYER_COUNT - layer])
            receiver_count = np.int64(graph.nodes_within_hops[OUTPUT_LAYER - layer])
            weights = parameters[layer]
            d_weights = gradient[layer]
            values = unit_values[layer]
            inputs = unit_values[layer - 1, OUTPUT] if layer else ordered_x
            if layer < OUTPUT_LAYER:
                backpropagate_activation(d_output, receiver_count, values[ACTIVATION_DERIVATIVE], d_weights[BIAS_ROW])
                sizes = (sender_count, receiver_count, head_count, CHUNK_COUNT)
            else:
                sizes = (sender_count, receiver_count, 1, 1)
            _backpropagate_attention(
                weights, values, head_values[layer], attention[layer], graph, sizes,
                d_output, d_attention, d_z, d_weights,
            )  # fmt: skip
            if layer == OUTPUT_LAYER:
                _backpropagate_class_projection(inputs, weights, sender_count, d_z, d_output, d_weights)
            else:
                _multiply_matrices(inputs, transpose, d_z, d_weights[WEIGHT_ROW:], sender_count, inputs.shape[1])
            if layer == 1:  # the input of layer 0 needs no gradient
                transposed_weight = parameters[TRANSPOSED_LAYER, WEIGHT_ROW:]
                _multiply_matrices(d_z, no_transpose, transposed_weight, d_output, sender_count, d_z.shape[1])


@inner_kernel
def _project_to_classes(inputs: np.ndarray, weights: np.ndarray, z: np.ndarray, node_count: int) -> None:
    """Set z[i, c] = inputs[i] . weights[WEIGHT_ROW + c] for the classes c = 0 and 1. The other units stay zero."""
    for node in range(node_count):
        for class_index in range(2):
            class_weights = load_vector(weights, WEIGHT_ROW + class_index, HIDDEN_UNITS)
            products = load_vector(inputs, node, HIDDEN_UNITS) * class_weights
            z[node, class_index] = get_first_lane(sum_lane_groups(sum_blocks(products), 1))


@inner_kernel
def _backpropagate_class_projection(
    inputs: np.ndarray, weights: np.ndarray, node_count: int,
    d_z: np.ndarray, d_inputs: np.ndarray, d_weights: np.ndarray,
) -> None:  # fmt: skip
    """With w_c the weights of class c: d_w_c += sum_i d_z[i, c] inputs[i], and d_inputs[i] = sum_c d_z[i, c] w_c."""
    for chunk in range(CHUNK_COUNT):
        class0_index = WEIGHT_ROW * CHUNK_COUNT + chunk
        class1_index = (WEIGHT_ROW + 1) * CHUNK_COUNT + chunk
        d_class0 = load_vector(d_weights, class0_index, CHUNK_WIDTH)
        d_class1 = load_vector(d_weights, class1_index, CHUNK_WIDTH)
        for node in range(node_count):
            index = node * CHUNK_COUNT + chunk
            d_class0 += d_z[node, 0] * load_vector(inputs, index, CHUNK_WIDTH)
            d_class1 += d_z[node, 1] * load_vector(inputs, index, CHUNK_WIDTH)
            class0_term = d_z[node, 0] * load_vector(weights, class0_index, CHUNK_WIDTH)
            class1_term = d_z[node, 1] * load_vector(weights, class1_index, CHUNK_WIDTH)
            store_vector(d_inputs, index, class0_term + class1_term)
        store_vector(d_weights, class0_index, d_class0)
        store_vector(d_weights, class1_index, d_class1)


@inner_kernel
def _apply_attention(
    weights: np.ndarray, unit_values: np.ndarray, head_values: np.ndarray, attention: np.ndarray,
    graph: BfsGraph, sizes: tuple,
) -> None:  # fmt: skip
    """Compute one layer's output, without the bias, from z. Intermediate values are kept for the backward pass."""
    sender_count, receiver_count, head_count, chunk_count = sizes
    z = unit_values[PROJECTION]
    keys = unit_values[ATTENTION_KEY]
    output = unit_values[OUTPUT]
    sender_scores = head_values[SENDER_SCORE]
    receiver_scores = head_values[RECEIVER_SCORE]
    softmax_scales = head_values[SOFTMAX_SCALE]

    # key = tanh(z) = 1 - 2 / (e^2z + 1), then each head's dot products with the two attention vectors.
    for node in range(sender_count):
        for index in range(node * CHUNK_COUNT, node * CHUNK_COUNT + chunk_count):
            projection = load_vector(z, index, CHUNK_WIDTH)
            store_vector(keys, index, 1 - 2 / (compute_exp(projection + projection) + 1))
    for node in range(sender_count):
        sender_products = broadcast_scalar(0, CHUNK_WIDTH)
        receiver_products = broadcast_scalar(0, CHUNK_WIDTH)
        for chunk in range(chunk_count):
            key = load_vector(keys, node * CHUNK_COUNT + chunk, CHUNK_WIDTH)
            sender_products += key * load_vector(weights, SENDER_ROW * CHUNK_COUNT + chunk, CHUNK_WIDTH)
            receiver_products += key * load_vector(weights, RECEIVER_ROW * CHUNK_COUNT + chunk, CHUNK_WIDTH)
        store_vector(sender_scores, node, sum_lane_groups(sum_blocks(sender_products), head_count))
        store_vector(receiver_scores, node, sum_lane_groups(sum_blocks(receiver_products), head_count))

    # attention_ij = exp(score_ij - max_j score_ij). LeakyReLU is increasing, so the largest sender score gives the max.
    for node in range(receiver_count):
        receiver_score = load_vector(receiver_scores, node, LANES)
        max_score = load_vector(sender_scores, node, LANES)
        for edge in range(graph.offsets[node], graph.offsets[node + 1]):
            score = load_vector(sender_scores, graph.sender[edge], LANES)
            max_score = where_greater(score, max_score, score, max_score)
        max_score += receiver_score
        max_score = where_greater(max_score, 0, max_score, LEAKY_RELU_SLOPE * max_score)
        for edge in range(graph.offsets[node], graph.offsets[node + 1]):
            score = receiver_score + load_vector(sender_scores, graph.sender[edge], LANES)
            store_vector(attention, edge, where_greater(score, 0, score, LEAKY_RELU_SLOPE * score) - max_score)
    for edge in range(graph.offsets[receiver_count]):
        store_vector(attention, edge, compute_exp(load_vector(attention, edge, LANES)))

    # output_i = sum_j attention_ij z_j / sum_j attention_ij.
    for node in range(receiver_count):
        denominator = broadcast_scalar(0, LANES)
        for edge in range(graph.offsets[node], graph.offsets[node + 1]):
            denominator += load_vector(attention, edge, LANES)
        store_vector(softmax_scales, node, 1 / denominator)
        for chunk in range(chunk_count):
            weighted_sum = broadcast_scalar(0, CHUNK_WIDTH)
            for edge in range(graph.offsets[node], graph.offsets[node + 1]):
                sender_index = graph.sender[edge] * CHUNK_COUNT + chunk
                weighted_sum += load_vector(attention, edge, LANES) * load_vector(z, sender_index, CHUNK_WIDTH)
            store_vector(output, node * CHUNK_COUNT + chunk, weighted_sum * load_vector(softmax_scales, node, LANES))


@inner_kernel
def _backpropagate_attention(
    weights: np.ndarray, unit_values: np.ndarray, head_values: np.ndarray, attention: np.ndarray,
    graph: BfsGraph, sizes: tuple,
    d_output: np.ndarray, d_attention: np.ndarray, d_z: np.ndarray, d_weights: np.ndarray,
) -> None:  # fmt: skip
    """Write `d_z` from `d_output`, and add the gradients of the attention vectors to `d_weights`.

    With alpha_ij = softmax_j(score_ij), for each head:

        d_attention_ij = d_output_i . z_j
        d_score_ij = alpha_ij (d_attention_ij - sum_k alpha_ik d_attention_ik) * the derivative of LeakyReLU
        d_receiver_score_i = sum_j d_score_ij,  d_sender_score_j = sum_i d_score_ij
        d_key_j = d_sender_score_j sender_vector + d_receiver_score_j receiver_vector
        d_z_j = sum_i alpha_ij d_output_i + d_key_j (1 - key_j^2)

    The lanes of a head hold partial sums of the dot product. The later steps are linear in it, so the lanes are summed
    once per node instead of once per edge.
    """
    sender_count, receiver_count, head_count, chunk_count = sizes
    z = unit_values[PROJECTION]
    keys = unit_values[ATTENTION_KEY]
    sender_scores = head_values[SENDER_SCORE]
    receiver_scores = head_values[RECEIVER_SCORE]
    softmax_scales = head_values[SOFTMAX_SCALE]
    d_sender_scores = head_values[D_SENDER_SCORE]
    d_receiver_scores = head_values[D_RECEIVER_SCORE]
    for node in range(sender_count):
        store_vector(d_z, node, broadcast_scalar(0, HIDDEN_UNITS))
        store_vector(d_sender_scores, node, broadcast_scalar(0, LANES))
        store_vector(d_receiver_scores, node, broadcast_scalar(0, LANES))

    # Through the weighted sum, the softmax and LeakyReLU.
    for node in range(receiver_count):
        edges = range(graph.offsets[node], graph.offsets[node + 1])
        mean_d_attention = broadcast_scalar(0, LANES)
        d_score_sum = broadcast_scalar(0, LANES)
        for edge in edges:
            alpha = load_vector(attention, edge, LANES) * load_vector(softmax_scales, node, LANES)
            products = broadcast_scalar(0, CHUNK_WIDTH)
            for chunk in range(chunk_count):
                index = graph.sender[edge] * CHUNK_COUNT + chunk
                d_output_chunk = load_vector(d_output, node * CHUNK_COUNT + chunk, CHUNK_WIDTH)
                store_vector(d_z, index, load_vector(d_z, index, CHUNK_WIDTH) + alpha * d_output_chunk)
                products += d_output_chunk * load_vector(z, index, CHUNK_WIDTH)
            store_vector(d_attention, edge, sum_blocks(products))
            mean_d_attention += alpha * sum_blocks(products)
        for edge in edges:
            sender = graph.sender[edge]
            alpha = load_vector(attention, edge, LANES) * load_vector(softmax_scales, node, LANES)
            d_score = alpha * (load_vector(d_attention, edge, LANES) - mean_d_attention)
            score = load_vector(receiver_scores, node, LANES) + load_vector(sender_scores, sender, LANES)
            d_score = where_greater(score, 0, d_score, LEAKY_RELU_SLOPE * d_score)
            store_vector(d_sender_scores, sender, load_vector(d_sender_scores, sender, LANES) + d_score)
            d_score_sum += d_score
        store_vector(d_receiver_scores, node, sum_lane_groups(d_score_sum, head_count))
    for node in range(sender_count):
        store_vector(d_sender_scores, node, sum_lane_groups(load_vector(d_sender_scores, node, LANES), head_count))

    # Through the dot products with the attention vectors, and tanh.
    for chunk in range(chunk_count):
        sender_index = SENDER_ROW * CHUNK_COUNT + chunk
        receiver_index = RECEIVER_ROW * CHUNK_COUNT + chunk
        d_sender_vector = load_vector(d_weights, sender_index, CHUNK_WIDTH)
        d_receiver_vector = load_vector(d_weights, receiver_index, CHUNK_WIDTH)
        for node in range(sender_count):
            index = node * CHUNK_COUNT + chunk
            key = load_vector(keys, index, CHUNK_WIDTH)
            d_sender_score = load_vector(d_sender_scores, node, LANES)
            d_receiver_score = load_vector(d_receiver_scores, node, LANES)
            d_sender_vector += d_sender_score * key
            d_receiver_vector += d_receiver_score * key
            sender_term = d_sender_score * load_vector(weights, sender_index, CHUNK_WIDTH)
            receiver_term = d_receiver_score * load_vector(weights, receiver_index, CHUNK_WIDTH)
            d_key = sender_term + receiver_term
            store_vector(d_z, index, load_vector(d_z, index, CHUNK_WIDTH) + d_key * (1 - key * key))
        store_vector(d_weights, sender_index, d_sender_vector)
        store_vector(d_weights, receiver_index, d_receiver_vector)
