"""PATCHY-SAN (PSCN) on the CPU: selection of receptive fields, and the forward and backward passes.

An ego network is a sample of the graph around one user, the ego. It is stored in slots, with the ego in the last one
and each slot's neighbors as a bit mask. A user is active if they have already adopted the item. The sequence is the 16
slots nearest to the ego, and the receptive field of each is the 5 slots nearest to it. For each field k:

    first_k = activation(concatenated inputs of the field @ W1 + b1)   (16 channels)
    second_k = dropout(activation(first_k @ W2 + b2))                  (8 channels)

The logit is class 1 minus class 0 of a linear layer on all `second_k`.

Memory layout: a field's channels are one 16-lane vector; the second layer uses 8 lanes, and the others have zero
weights. The parameters and their gradient are [rows, 16] arrays, divided by the `*_ROW` constants. A name `d_value` is
the gradient of the loss with respect to `value`.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from influence.kernels import allocate_aligned, bare_kernel, inner_kernel, mix_bits
from influence.models.kernels.ego_graph import EgoBatchArrays, fill_node_inputs
from influence.models.kernels.simd import (
    LANES,
    PADDING_ROWS,
    apply_activation,
    compute_loss_gradient,
    load_vector,
    make_matmul_kernel,
    store_vector,
    where_greater,
)

SEQUENCE_LENGTH = 16
FIELD_SIZE = 5
FIRST_CHANNELS = LANES
SECOND_CHANNELS = 8
CLASS_STRIDE = SEQUENCE_LENGTH * SECOND_CHANNELS  # the number of output weights per class

# The first row of each part of the packed parameters.
BIAS_ROW = 0  # one row for each of the three layers
SECOND_LAYER_ROW = 3  # W2, [16, 16]
TRANSPOSED_LAYER_ROW = 19  # W2 transposed, for the backward pass
OUTPUT_LAYER_ROW = 35  # [2 classes, 16 fields, 8 channels], flattened
FIRST_LAYER_ROW = 51  # W1, [5 * features, 16]
SECOND_BIAS_ROW = BIAS_ROW + 1
OUTPUT_BIAS_ROW = BIAS_ROW + 2

_multiply_matrices = make_matmul_kernel(LANES)


class BfsWorkspace(NamedTuple):
    """Buffers for the breadth-first searches in one ego network. In a mask, slot s is bit `s & 63` of word `s >> 6`."""

    priority_mask: np.ndarray  # the slots that come first within their level
    visited_mask: np.ndarray
    sequence: np.ndarray
    queue: np.ndarray

    @classmethod
    def allocate_buffers(cls, slot_count: int) -> "BfsWorkspace":
        word_count = (slot_count + 63) // 64
        return cls(
            priority_mask=np.empty(word_count, np.uint64),
            visited_mask=np.empty(word_count, np.uint64),
            sequence=np.empty(SEQUENCE_LENGTH, np.int64),
            queue=np.empty(slot_count, np.int64),
        )


class PscnWorkspace(NamedTuple):
    """One thread's buffers, reused for every instance."""

    bfs_workspace: BfsWorkspace
    fields: np.ndarray  # [16, 5]: slots, or -1
    moments: np.ndarray  # for `fill_node_inputs`
    x: np.ndarray  # [slots, features]
    field_inputs: np.ndarray  # [fields, 5 * features]
    activations: np.ndarray  # [4, fields, 16]: the arrays that `run_pscn` names

    @classmethod
    def allocate_buffers(cls, slot_count: int, feature_count: int, embedding_dim: int) -> "PscnWorkspace":
        return cls(
            bfs_workspace=BfsWorkspace.allocate_buffers(slot_count),
            fields=np.empty((SEQUENCE_LENGTH, FIELD_SIZE), np.int64),
            moments=allocate_aligned(2, embedding_dim),
            x=allocate_aligned(slot_count, feature_count),
            field_inputs=allocate_aligned(SEQUENCE_LENGTH + PADDING_ROWS, FIELD_SIZE * feature_count),
            activations=allocate_aligned(4, SEQUENCE_LENGTH, LANES),
        )


@bare_kernel
def select_receptive_fields(
    adjacency: np.ndarray, active: np.ndarray, paper_variant: bool, workspace: BfsWorkspace, fields: np.ndarray
) -> None:
    """Fill `fields`, [N, 16, 5], with the receptive fields of N ego networks. See `compute_receptive_fields`."""
    for instance in range(len(fields)):
        _select_instance_fields(adjacency[instance], active[instance], paper_variant, workspace, fields[instance])


@inner_kernel
def _select_instance_fields(
    adjacency: np.ndarray, active: np.ndarray, paper_variant: bool, workspace: BfsWorkspace, fields: np.ndarray
) -> None:
    """Fill one ego network's `fields`. Active users have priority; with `paper_variant`, only in the sequence."""
    priority_mask = workspace.priority_mask
    for word in range(len(priority_mask)):
        priority_mask[word] = 0
    for slot in range(len(active)):
        priority_mask[slot >> 6] |= np.uint64(active[slot]) << np.uint64(slot & 63)
    ego_slot = len(active) - 1
    _find_nearest_slots(adjacency, ego_slot, paper_variant, workspace, workspace.sequence)
    if paper_variant:
        for word in range(len(priority_mask)):
            priority_mask[word] = 0
    for field in range(SEQUENCE_LENGTH):
        _find_nearest_slots(adjacency, workspace.sequence[field], paper_variant, workspace, fields[field])


@inner_kernel
def _find_nearest_slots(
    adjacency: np.ndarray, root: int, discovery_order: bool, workspace: BfsWorkspace, nearest: np.ndarray
) -> None:
    """Fill `nearest` breadth-first from `root`, and pad it with -1. If `root` is -1, every entry is -1.

    Within a level, priority slots come first. Otherwise the order is by slot or, with `discovery_order`, by parent
    and then by slot.
    """
    priority_mask, visited_mask, _, queue = workspace
    for word in range(len(visited_mask)):
        visited_mask[word] = np.uint64(word == root >> 6) << np.uint64(root & 63)
    nearest[0] = root
    queue[0] = root
    level_start = 0
    result_count = 1 if root >= 0 else 0
    while level_start < result_count < len(nearest):
        # Enqueue the next level, from one parent at a time or from the union of all parents' neighbors.
        queue_length = result_count
        group_size = 1 if discovery_order else result_count - level_start
        for group_start in range(level_start, result_count, group_size):
            for word in range(len(visited_mask)):
                bits = np.uint64(0)
                for parent in range(group_start, group_start + group_size):
                    bits |= adjacency[queue[parent], word]
                bits &= ~visited_mask[word]
                visited_mask[word] |= bits
                while bits:
                    queue[queue_length] = 64 * word + np.int64(trailing_zeros(bits))
                    bits &= bits - np.uint64(1)  # clears the lowest set bit
                    queue_length += 1
        level_start = result_count
        for priority in (np.uint64(1), np.uint64(0)):
            for slot in queue[level_start:queue_length]:
                slot_priority = (priority_mask[slot >> 6] >> np.uint64(slot & 63)) & np.uint64(1)
                if result_count < len(nearest) and slot_priority == priority:
                    nearest[result_count] = slot
                    result_count += 1
    for index in range(result_count, len(nearest)):
        nearest[index] = -1


@inner_kernel
def _activate_channels(value: Any, use_relu: bool, dropout: float, seed: np.uint64) -> tuple[Any, Any]:
    """Return dropout(ELU(value)), or dropout(ReLU(value)) if `use_relu`, and its derivative."""
    output, derivative = apply_activation(value, dropout, seed)
    if use_relu:
        return where_greater(value, 0, output, 0), where_greater(value, 0, derivative, 0)
    return output, derivative


@bare_kernel
def run_pscn(
    parameters: np.ndarray, gradient: np.ndarray, paper_variant: bool, workspace: PscnWorkspace, batch: EgoBatchArrays,
    start: int, stop: int, dropout: float, seeds: np.ndarray, targets: np.ndarray, logits: np.ndarray,
) -> None:  # fmt: skip
    """Write `logits[start:stop]` and, unless `targets` is empty, add the gradient of the loss to `gradient`.

    `seeds` holds each instance's dropout seed, and `targets` its label, weight and logit offset. `paper_variant`
    selects the fields of the DeepInf authors' code, and ReLU instead of ELU.
    """
    bfs_workspace, fields, moments, x, field_inputs, activations = workspace
    first = activations[0]
    second = activations[1]
    # These two hold the activations' derivatives until the backward pass multiplies them by the incoming gradient.
    d_first = activations[2]
    d_second = activations[3]
    feature_count = x.shape[1]
    field_width = FIELD_SIZE * feature_count
    output_weights = parameters[OUTPUT_LAYER_ROW:FIRST_LAYER_ROW].flat
    d_output_weights = gradient[OUTPUT_LAYER_ROW:FIRST_LAYER_ROW].flat
    # These are not literals, each of which would compile its own specialization of the callee.
    field_count, channel_count = first.shape
    no_transpose = np.bool_(False)
    transpose = np.bool_(True)
    for instance in range(start, stop):
        row = batch.rows[instance]
        fill_node_inputs(batch, instance, moments, x)
        _select_instance_fields(batch.adjacency[row], batch.active[row], paper_variant, bfs_workspace, fields)
        for field in range(SEQUENCE_LENGTH):
            for member in range(FIELD_SIZE):
                slot = fields[field, member]
                slot_inputs = x[slot]
                member_inputs = field_inputs[field, member * feature_count :]
                mask = np.float32(slot >= 0)  # zeroes a missing member without a branch
                for column in range(feature_count):
                    member_inputs[column] = slot_inputs[column] * mask

        # Forward pass.
        _multiply_matrices(field_inputs, no_transpose, parameters[FIRST_LAYER_ROW:], first, field_count, field_width)
        for field in range(SEQUENCE_LENGTH):
            preactivation = load_vector(first, field, LANES) + load_vector(parameters, BIAS_ROW, LANES)
            output, derivative = _activate_channels(preactivation, paper_variant, 0.0, seeds[instance])
            store_vector(first, field, output)
            store_vector(d_first, field, derivative)
        _multiply_matrices(first, no_transpose, parameters[SECOND_LAYER_ROW:], second, field_count, channel_count)
        logit = parameters[OUTPUT_BIAS_ROW, 1] - parameters[OUTPUT_BIAS_ROW, 0]
        for field in range(SEQUENCE_LENGTH):
            preactivation = load_vector(second, field, LANES) + load_vector(parameters, SECOND_BIAS_ROW, LANES)
            seed = mix_bits(seeds[instance], field)
            output, derivative = _activate_channels(preactivation, paper_variant, dropout, seed)
            store_vector(second, field, output)
            store_vector(d_second, field, derivative)
            for channel in range(SECOND_CHANNELS):
                index = SECOND_CHANNELS * field + channel
                logit += second[field, channel] * (output_weights[CLASS_STRIDE + index] - output_weights[index])
        logits[instance] = logit
        if not len(targets):
            continue

        # Backward pass of the output layer: the gradient is -d_logit for class 0 and d_logit for class 1.
        d_logit = compute_loss_gradient(logit, targets[instance])
        gradient[OUTPUT_BIAS_ROW, 0] -= d_logit
        gradient[OUTPUT_BIAS_ROW, 1] += d_logit
        for field in range(SEQUENCE_LENGTH):
            for channel in range(SECOND_CHANNELS):
                index = SECOND_CHANNELS * field + channel
                d_output_weights[index] -= d_logit * second[field, channel]
                d_output_weights[CLASS_STRIDE + index] += d_logit * second[field, channel]
                d_second[field, channel] *= d_logit * (output_weights[CLASS_STRIDE + index] - output_weights[index])

        # d_W2 += first.T @ d_second, d_first *= d_second @ W2.T, d_W1 += field_inputs.T @ d_first.
        _multiply_matrices(first, transpose, d_second, gradient[SECOND_LAYER_ROW:], field_count, channel_count)
        d_first_output = second  # reuses the buffer
        transposed_weight = parameters[TRANSPOSED_LAYER_ROW:]  # zero for the 8 unused lanes of `d_second`
        _multiply_matrices(d_second, no_transpose, transposed_weight, d_first_output, field_count, channel_count)
        for field in range(SEQUENCE_LENGTH):
            store_vector(d_first, field, load_vector(d_first, field, LANES) * load_vector(d_first_output, field, LANES))
            d_first_bias = load_vector(gradient, BIAS_ROW, LANES) + load_vector(d_first, field, LANES)
            store_vector(gradient, BIAS_ROW, d_first_bias)
            d_second_bias = load_vector(gradient, SECOND_BIAS_ROW, LANES) + load_vector(d_second, field, LANES)
            store_vector(gradient, SECOND_BIAS_ROW, d_second_bias)
        _multiply_matrices(field_inputs, transpose, d_first, gradient[FIRST_LAYER_ROW:], field_count, field_width)
