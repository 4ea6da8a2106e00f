"""GAT on a CUDA GPU: Triton kernels that build the node inputs and run each attention layer, forward and backward.

One program handles one head of one ego network, so the [S, S] attention weights stay in registers and the backward
pass recomputes them. Between layers the units are head-major (column = head * width + unit), which makes each
program's loads contiguous. Parameters keep the layout of `graph.gat.GraphAttention` (column = unit * heads + head).

Importing this module requires Triton; see `influence.models.cuda.supports_triton`.
"""

# Triton reads a kernel's annotations as types of its own language.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl

from influence.models.batch import EgoBatch
from influence.models.kernels.ego_graph import EPSILON
from influence.models.kernels.gat_kernel import LEAKY_RELU_SLOPE

SLOT_BLOCK = tl.constexpr(64)  # the maximum ego size: one adjacency word per slot
COLUMN_BLOCK = tl.constexpr(32)
NEGATIVE_SLOPE = tl.constexpr(LEAKY_RELU_SLOPE)
VARIANCE_EPSILON = tl.constexpr(EPSILON)
DOT_PRECISION = tl.constexpr("tf32x3")  # three tensor-core products, with about the error of float32
MIN_DOT_WIDTH = 16  # required by `tl.dot`
WARP_COUNT = 4


def compute_logits(layers: Any, batch: EgoBatch, dropout: float) -> torch.Tensor:
    """Compute the logits of `GAT.forward_torch`, differentiable in the layers' parameters.

    Args:
        layers: The network's `GraphAttention` layers.
        batch: Ego networks of at most 64 slots, on the layers' device.
        dropout: The probability of dropping each hidden unit; 0 in evaluation.

    Returns:
        float32 [B].
    """
    x = build_node_inputs(batch)  # [B, S, features]
    adjacency = batch.resident["adjacency"].view(torch.int32)  # [N, S, 2]
    seed_shape = (len(layers), len(batch))
    if dropout:
        seeds = torch.randint(2**31, seed_shape, dtype=torch.int32, device=batch.device)
    else:
        seeds = torch.zeros(seed_shape, dtype=torch.int32, device=batch.device)
    input_heads = 1
    for layer, layer_seeds in zip(layers, seeds, strict=True):
        input_count = len(layer.weight)
        weight = layer.weight.view(input_count // input_heads, input_heads, -1, layer.heads)
        head_major_weight = weight.permute(1, 0, 3, 2).reshape(input_count, -1)
        vectors = (layer.sender, layer.receiver, layer.get_unit_biases())
        context = (adjacency, batch.device_rows, layer_seeds, float(dropout))
        x = _Attend.apply(x @ head_major_weight, *vectors, context, layer.heads, layer is not layers[-1])
        input_heads = layer.heads
    return x[:, -1].diff()[:, 0]  # [B, S, 2] to [B]


def build_node_inputs(batch: EgoBatch) -> torch.Tensor:
    """Compute `batch.x`, float32 [B, S, features], in one kernel."""
    inputs = batch.inputs
    slot_count = inputs.egos.nodes.shape[1]
    x = torch.empty(len(batch), slot_count, inputs.input_width, dtype=torch.float32, device=batch.device)
    table_names = ("nodes", "active", "embedding", "context", "context_scales", "features")
    tables = [batch.resident[name] for name in table_names]
    widths = (inputs.embedding.shape[1], inputs.context.shape[2], inputs.features.shape[1])
    with torch.cuda.device_of(x):
        _fill_node_inputs[(len(batch),)](
            x, batch.device_rows, batch.device_gain, *tables, slot_count, *widths, batch.instance_norm
        )
    return x


class _Attend(torch.autograd.Function):
    """Map projections z [B, S, heads * width] to a layer's output, after ELU and dropout if it is hidden."""

    @staticmethod
    def forward(
        ctx: Any,
        z: torch.Tensor,
        sender: torch.Tensor,
        receiver: torch.Tensor,
        bias: torch.Tensor,
        context: tuple[Any, ...],
        heads: int,
        is_hidden: bool,
    ) -> torch.Tensor:
        instance_count, slot_count, unit_count = z.shape
        width = unit_count // heads
        width_block = max(triton.next_power_of_2(width), MIN_DOT_WIDTH)
        ctx.grid = (instance_count * heads,)
        ctx.arguments = (*context, slot_count, heads, width, width_block, is_hidden)
        output = torch.empty_like(z)
        with torch.cuda.device_of(z):
            _attend_forward[ctx.grid](z, sender, receiver, bias, output, *ctx.arguments, num_warps=WARP_COUNT)
        ctx.save_for_backward(z, sender, receiver, output)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        z, sender, receiver, output = ctx.saved_tensors
        d_z = torch.empty_like(z)
        d_vectors = z.new_empty(len(z), 3, z.shape[2])  # per instance, since atomic additions are nondeterministic
        tensors = (z, sender, receiver, output, d_output.contiguous(), d_z, d_vectors)
        with torch.cuda.device_of(z):
            _attend_backward[ctx.grid](*tensors, *ctx.arguments, num_warps=WARP_COUNT)
        return d_z, *d_vectors.sum(0), None, None, None


@triton.jit
def _fill_node_inputs(
    x, rows, gains, nodes, active, embedding, context, context_scales, features, slot_count,
    EMBEDDING_WIDTH: tl.constexpr, CONTEXT_WIDTH: tl.constexpr, FEATURE_WIDTH: tl.constexpr,
    INSTANCE_NORM: tl.constexpr,
):  # fmt: skip
    instance = tl.program_id(0).to(tl.int64)
    slot = tl.arange(0, SLOT_BLOCK)[:, None]
    in_bounds = slot < slot_count
    stored_slot = tl.load(rows + instance) * slot_count + slot
    node = tl.load(nodes + stored_slot, in_bounds, -1).to(tl.int64)
    is_ego = slot == slot_count - 1
    is_real = (node >= 0) | is_ego
    real_count = tl.sum(is_real.to(tl.float32))
    output = x + (instance * slot_count + slot) * (2 + EMBEDDING_WIDTH + CONTEXT_WIDTH + FEATURE_WIDTH)
    tl.store(output, tl.load(active + stored_slot, is_real, 0).to(tl.float32), in_bounds)
    tl.store(output + 1, is_ego.to(tl.float32), in_bounds)

    for start in tl.static_range(0, EMBEDDING_WIDTH, COLUMN_BLOCK):
        column = start + tl.arange(0, COLUMN_BLOCK)[None, :]
        is_column = column < EMBEDDING_WIDTH
        values = tl.load(embedding + node * EMBEDDING_WIDTH + column, (node >= 0) & is_column, 0.0)
        if INSTANCE_NORM:
            values = tl.where(is_real, values - tl.sum(values, 0)[None, :] / real_count, 0.0)
            values *= tl.rsqrt(tl.sum(values * values, 0)[None, :] / real_count + VARIANCE_EPSILON)
        tl.store(output + 2 + column, values * tl.load(gains + instance), in_bounds & is_column)

    for start in tl.static_range(0, CONTEXT_WIDTH, COLUMN_BLOCK):
        column = start + tl.arange(0, COLUMN_BLOCK)[None, :]
        is_column = column < CONTEXT_WIDTH
        stored = tl.load(context + stored_slot * CONTEXT_WIDTH + column, is_real & is_column, 0).to(tl.float32)
        mean = tl.load(context_scales + column, is_column, 0.0)
        scale = tl.load(context_scales + CONTEXT_WIDTH + column, is_column, 0.0)
        values = tl.where(is_real, (stored - mean) * scale, 0.0)
        tl.store(output + 2 + EMBEDDING_WIDTH + column, values, in_bounds & is_column)

    for start in tl.static_range(0, FEATURE_WIDTH, COLUMN_BLOCK):
        column = start + tl.arange(0, COLUMN_BLOCK)[None, :]
        is_column = column < FEATURE_WIDTH
        values = tl.load(features + node * FEATURE_WIDTH + column, (node >= 0) & is_column, 0.0)
        tl.store(output + 2 + EMBEDDING_WIDTH + CONTEXT_WIDTH + column, values, in_bounds & is_column)


@triton.jit
def _compute_attention(z, sender, receiver, adjacency, row, slot_count):
    """Return tanh(z) [S, width], and the scores before LeakyReLU and the attention weights, both [receiver, sender]."""
    slot = tl.arange(0, SLOT_BLOCK)
    key = 1 - 2 / (tl.exp(2 * z) + 1)
    score = tl.sum(key * receiver[None, :], 1)[:, None] + tl.sum(key * sender[None, :], 1)[None, :]
    words = adjacency + 2 * (row * slot_count + slot)
    low_word = tl.load(words, slot < slot_count, 0)
    high_word = tl.load(words + 1, slot < slot_count, 0)
    word = tl.where(slot[None, :] < 32, low_word[:, None], high_word[:, None])
    is_edge = (word & (1 << (slot[None, :] & 31)) != 0) | (slot[:, None] == slot[None, :])
    masked_score = tl.where(is_edge, tl.maximum(score, NEGATIVE_SLOPE * score), float("-inf"))
    exponential = tl.exp(masked_score - tl.max(masked_score, 1)[:, None])
    return key, score, exponential * (1 / tl.sum(exponential, 1))[:, None]


@triton.jit
def _compute_dropout_scale(seed, index, dropout):
    """Return 0 with probability `dropout` and otherwise 1 / (1 - dropout), by MurmurHash3's finalizer."""
    bits = index.to(tl.uint32) * 0x9E3779B9 + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    uniform = (bits >> 8).to(tl.float32) * (1 / 16777216)
    return tl.where(uniform >= dropout, 1 / (1 - dropout), 0.0)


@triton.jit(do_not_specialize_on_alignment=["seeds"])
def _attend_forward(
    projections, senders, receivers, biases, outputs, adjacency, rows, seeds, dropout, slot_count,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_BLOCK: tl.constexpr, IS_HIDDEN: tl.constexpr,
):  # fmt: skip
    instance = (tl.program_id(0) // HEADS).to(tl.int64)
    head = tl.program_id(0) % HEADS
    slot = tl.arange(0, SLOT_BLOCK)
    unit = tl.arange(0, WIDTH_BLOCK)
    in_bounds = (slot < slot_count)[:, None] & (unit < WIDTH)[None, :]
    start = instance * slot_count * (HEADS * WIDTH)
    index = slot[:, None] * (HEADS * WIDTH) + head * WIDTH + unit[None, :]
    z = tl.load(projections + start + index, in_bounds, 0.0)
    sender = tl.load(senders + unit * HEADS + head, unit < WIDTH, 0.0)
    receiver = tl.load(receivers + unit * HEADS + head, unit < WIDTH, 0.0)
    bias = tl.load(biases + unit * HEADS + head, unit < WIDTH, 0.0)

    _, _, attention = _compute_attention(z, sender, receiver, adjacency, tl.load(rows + instance), slot_count)
    output = tl.dot(attention, z, input_precision=DOT_PRECISION) + bias[None, :]
    if IS_HIDDEN:
        output = tl.where(output > 0, output, tl.exp(tl.minimum(output, 0.0)) - 1)
        output *= _compute_dropout_scale(tl.load(seeds + instance), index, dropout)
    tl.store(outputs + start + index, output, in_bounds)


@triton.jit(do_not_specialize_on_alignment=["seeds"])
def _attend_backward(
    projections, senders, receivers, outputs, d_outputs, d_projections, d_vectors,
    adjacency, rows, seeds, dropout, slot_count,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_BLOCK: tl.constexpr, IS_HIDDEN: tl.constexpr,
):  # fmt: skip
    instance = (tl.program_id(0) // HEADS).to(tl.int64)
    head = tl.program_id(0) % HEADS
    slot = tl.arange(0, SLOT_BLOCK)
    unit = tl.arange(0, WIDTH_BLOCK)
    in_bounds = (slot < slot_count)[:, None] & (unit < WIDTH)[None, :]
    start = instance * slot_count * (HEADS * WIDTH)
    index = slot[:, None] * (HEADS * WIDTH) + head * WIDTH + unit[None, :]
    z = tl.load(projections + start + index, in_bounds, 0.0)
    sender = tl.load(senders + unit * HEADS + head, unit < WIDTH, 0.0)
    receiver = tl.load(receivers + unit * HEADS + head, unit < WIDTH, 0.0)
    d_output = tl.load(d_outputs + start + index, in_bounds, 0.0)
    if IS_HIDDEN:
        # The output is scale * ELU(v), whose derivative is scale for v > 0 and output + scale otherwise.
        output = tl.load(outputs + start + index, in_bounds, 0.0)
        d_output *= tl.minimum(output, 0.0) + _compute_dropout_scale(tl.load(seeds + instance), index, dropout)

    key, score, attention = _compute_attention(z, sender, receiver, adjacency, tl.load(rows + instance), slot_count)
    d_attention = tl.dot(d_output, tl.trans(z), input_precision=DOT_PRECISION)
    d_score = attention * (d_attention - tl.sum(attention * d_attention, 1)[:, None])
    d_score = tl.where(score > 0, d_score, NEGATIVE_SLOPE * d_score)
    d_sent = tl.sum(d_score, 0)[:, None]
    d_received = tl.sum(d_score, 1)[:, None]
    d_key = d_sent * sender[None, :] + d_received * receiver[None, :]
    d_z = tl.dot(tl.trans(attention), d_output, input_precision=DOT_PRECISION) + d_key * (1 - key * key)
    tl.store(d_projections + start + index, d_z, in_bounds)

    d_vector = d_vectors + instance * (3 * HEADS * WIDTH) + unit * HEADS + head
    tl.store(d_vector, tl.sum(d_sent * key, 0), unit < WIDTH)
    tl.store(d_vector + HEADS * WIDTH, tl.sum(d_received * key, 0), unit < WIDTH)
    tl.store(d_vector + 2 * HEADS * WIDTH, tl.sum(d_output, 0), unit < WIDTH)
