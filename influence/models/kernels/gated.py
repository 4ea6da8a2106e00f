"""The default model's gated network on the CPU, forward and backward, in blocks of rows that stay in cache.

For each row x of a feature matrix:

    inputs = [clip((x - mean) * scale, -6, 6), 1]
    [value, gate] = inputs @ gates
    hidden = dropout(value * sigmoid(gate))
    logit = SiLU(hidden @ top + top_bias) . out + inputs . direct

Memory layout: a row of 128 units is `CHUNK_COUNT` vectors of `CHUNK_WIDTH` floats. A row of `inputs @ gates` holds 128
values and then their 128 gates. The backward pass overwrites activations with their gradients. A name `d_value` is the
gradient of the loss with respect to `value`.
"""

import math
from typing import NamedTuple

import numpy as np

from influence.errors import StorageError
from influence.kernels import allocate_aligned, kernel, mix_bits
from influence.models.kernels.simd import (
    CHUNK_WIDTH,
    PADDING_ROWS,
    compute_exp,
    compute_loss_gradient,
    draw_uniform,
    get_first_lane,
    load_vector,
    make_matmul_kernel,
    store_vector,
    sum_blocks,
    sum_lane_groups,
    where_greater,
)
from influence.runtime import run_in_parallel

GATED_UNITS = 128
TOP_UNITS = 64
BLOCK_ROWS = 64
CHUNK_COUNT = GATED_UNITS // CHUNK_WIDTH
MAX_Z_SCORE = 6  # standardized features are clipped to this magnitude

# Each kernel is named after the array whose width its product has.
_multiply_gates = make_matmul_kernel(2 * GATED_UNITS)
_multiply_hidden = make_matmul_kernel(GATED_UNITS)
_multiply_top = make_matmul_kernel(TOP_UNITS)


class GatedWeights(NamedTuple):
    """The parameters, or their gradients. The inputs end with a constant 1, whose weights are the biases."""

    gates: np.ndarray  # [features + 1, 2 * GATED_UNITS], plus padding rows: the values, then their gates
    direct: np.ndarray  # [features + 1]
    top: np.ndarray  # [GATED_UNITS, TOP_UNITS], plus padding rows
    top_bias: np.ndarray  # [TOP_UNITS]
    out: np.ndarray  # [TOP_UNITS]

    @classmethod
    def allocate_zeros(cls, feature_count: int) -> "GatedWeights":
        return cls(
            gates=allocate_aligned(feature_count + 1 + PADDING_ROWS, 2 * GATED_UNITS),
            direct=allocate_aligned(feature_count + 1),
            top=allocate_aligned(GATED_UNITS + PADDING_ROWS, TOP_UNITS),
            top_bias=allocate_aligned(TOP_UNITS),
            out=allocate_aligned(TOP_UNITS),
        )

    def get_parameter_views(self) -> dict[str, np.ndarray]:
        """Return a writable view for each parameter of the torch module, by its `state_dict` key."""
        feature_count = len(self.direct) - 1
        return {
            "gates.weight": self.gates[:feature_count].T,
            "gates.bias": self.gates[feature_count],
            "direct.weight": self.direct[None, :feature_count],
            "direct.bias": self.direct[feature_count:],
            "top.weight": self.top[:GATED_UNITS].T,
            "top.bias": self.top_bias,
            "out.weight": self.out[None],
        }

    def drop_padding(self) -> "GatedWeights":
        """Return writable views without the padding rows, which hold unspecified values in a gradient."""
        return self._replace(gates=self.gates[:-PADDING_ROWS], top=self.top[:-PADDING_ROWS])

    def to_state(self) -> dict[str, np.ndarray]:
        """Return a copy of each parameter, by its `state_dict` key."""
        return {name: view.copy() for name, view in self.get_parameter_views().items()}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Copy the parameters from a `state_dict` of arrays. If it has fewer units, the others keep their values."""
        for name, view in self.get_parameter_views().items():
            array = state[name]
            is_gated = name.startswith("gates")  # Its rows are the values and then the gates.
            for target, source in zip(np.split(view, 1 + is_gated), np.split(array, 1 + is_gated), strict=True):
                target[tuple(map(slice, source.shape))] = source

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> "GatedWeights":
        """Return the parameters of a `state_dict` of arrays. A narrower network is padded with units of weight 0."""
        weights = cls.allocate_zeros(len(state["mean"]))
        weights.load_state(state)
        return weights


def validate_feature_count(state: dict[str, np.ndarray], x: np.ndarray) -> None:
    """Raise `StorageError` unless `x` has as many features as the network with the weights `state` was trained on."""
    trained_count = len(state["mean"])
    if trained_count != x.shape[1]:
        raise StorageError(f"the network was trained on {trained_count} features, not {x.shape[1]}: train again")


def compute_gated_logits(state: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
    """Return the logit of each row of `x`, given the torch module's `state_dict` as arrays."""
    validate_feature_count(state, x)  # The kernel checks no bounds.
    weights = GatedWeights.from_state(state)
    rows = np.arange(len(x))
    no_targets = np.empty((0, 3), np.float32)
    x = np.ascontiguousarray(x)
    logits, _ = run_gated(weights, x, rows, state["mean"], state["scale"], no_targets, dropout=0, seed=0)
    return logits


def run_gated(
    weights: GatedWeights, x: np.ndarray, rows: np.ndarray, mean: np.ndarray, scale: np.ndarray,
    targets: np.ndarray, dropout: float, seed: int, is_poisson: bool = False,
) -> tuple[np.ndarray, list[GatedWeights]]:  # fmt: skip
    """Run the network on `x[rows]` in parallel.

    Args:
        weights: The parameters.
        x: The C-contiguous feature matrix.
        rows: The indices of the rows to process.
        mean: The value to subtract from each feature.
        scale: The factor of each centered feature.
        targets: The label, weight and logit offset, [len(rows), 3]. If it is empty, there is no backward pass.
        dropout: The probability of dropping a hidden unit.
        seed: The dropout seed.
        is_poisson: Whether labels are Poisson counts with the log mean logit + offset. Otherwise they are binary.

    Returns:
        The logits, and each thread's partial gradient of the weighted log loss.
    """
    logits = np.empty(len(rows), np.float32)
    transposed_top = allocate_aligned(TOP_UNITS, GATED_UNITS)
    transposed_top[:] = weights.top[:GATED_UNITS].T
    buffer_widths = (len(mean) + 1, 2 * GATED_UNITS, GATED_UNITS, TOP_UNITS)

    def process_range(start: int, stop: int) -> GatedWeights:
        gradient = GatedWeights.allocate_zeros(len(mean))
        workspace = tuple(allocate_aligned(BLOCK_ROWS + PADDING_ROWS, width) for width in buffer_widths)
        range_seed = np.uint64(seed + start * CHUNK_COUNT)
        batch = (x, rows[start:stop], mean, scale, targets[start:stop], float(dropout), range_seed, is_poisson)
        _run_gated_kernel(weights, transposed_top, gradient, workspace, batch, logits[start:stop])
        return gradient

    gradients = run_in_parallel(process_range, len(rows), min_chunk_size=2 * BLOCK_ROWS, chunks_per_thread=1)
    return logits, gradients


@kernel(fastmath={"reassoc", "contract"}, _nrt=False)  # no reference counting, as in `bare_kernel`
def _run_gated_kernel(
    weights: GatedWeights, transposed_top: np.ndarray, gradient: GatedWeights, workspace: tuple, batch: tuple,
    logits: np.ndarray,
) -> None:  # fmt: skip
    """Write one thread's `logits` and, unless the batch's `targets` is empty, add to its `gradient`."""
    inputs, gates, hidden, top = workspace
    x, rows, mean, scale, targets, dropout, seed, is_poisson = batch
    feature_count = len(mean)
    no_transpose = np.bool_(False)  # each literal would compile its own specialization of the callee
    transpose = np.bool_(True)
    for start in range(0, len(rows), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(rows) - start)
        for row in range(row_count):
            features = x[rows[start + row]]
            row_inputs = inputs[row]
            for column in range(feature_count):
                z_score = (features[column] - mean[column]) * scale[column]
                row_inputs[column] = min(max(z_score, np.float32(-MAX_Z_SCORE)), np.float32(MAX_Z_SCORE))
            row_inputs[feature_count] = 1

        # The gated layer. Each value and gate is overwritten by the derivative of `hidden` with respect to it.
        _multiply_gates(inputs, no_transpose, weights.gates, gates, row_count, feature_count + 1)
        for row in range(row_count):
            for chunk in range(CHUNK_COUNT):
                hidden_index = row * CHUNK_COUNT + chunk
                value_index = 2 * row * CHUNK_COUNT + chunk
                gate_index = (2 * row + 1) * CHUNK_COUNT + chunk
                value = load_vector(gates, value_index, CHUNK_WIDTH)
                gate_sigmoid = 1 / (1 + compute_exp(0 - load_vector(gates, gate_index, CHUNK_WIDTH)))
                multiplier = gate_sigmoid
                if dropout:
                    uniform = draw_uniform(mix_bits(seed, start * CHUNK_COUNT + hidden_index), value)
                    multiplier *= where_greater(uniform, dropout, 1 / (1 - dropout), 0)
                store_vector(hidden, hidden_index, value * multiplier)
                store_vector(gates, value_index, multiplier)
                store_vector(gates, gate_index, value * multiplier * (1 - gate_sigmoid))

        # The top layer and the logit. In training, each row of `top` is overwritten by its gradient.
        _multiply_top(hidden, no_transpose, weights.top, top, row_count, hidden.shape[1])
        for row in range(row_count):
            preactivation = load_vector(top, row, TOP_UNITS) + load_vector(weights.top_bias, 0, TOP_UNITS)
            row_inputs = inputs[row]
            sigmoid = 1 / (1 + compute_exp(0 - preactivation))
            output_weights = load_vector(weights.out, 0, TOP_UNITS)
            silu = preactivation * sigmoid
            logit = get_first_lane(sum_lane_groups(sum_blocks(silu * output_weights), 1))
            for column in range(feature_count + 1):
                logit += row_inputs[column] * weights.direct[column]
            logits[start + row] = logit
            if len(targets):
                target = targets[start + row]
                if is_poisson:
                    d_logit = np.float32(target[1] * (math.exp(logit + target[2]) - target[0]))
                else:
                    d_logit = compute_loss_gradient(logit, target)
                d_preactivation = d_logit * output_weights * (sigmoid + silu * (1 - sigmoid))
                store_vector(top, row, d_preactivation)
                store_vector(gradient.top_bias, 0, load_vector(gradient.top_bias, 0, TOP_UNITS) + d_preactivation)
                store_vector(gradient.out, 0, load_vector(gradient.out, 0, TOP_UNITS) + d_logit * silu)
                for column in range(feature_count + 1):
                    gradient.direct[column] += d_logit * row_inputs[column]

        if len(targets):
            # gradient.top += hidden.T @ d_top, then `hidden` is overwritten by d_hidden = d_top @ weights.top.T.
            _multiply_top(hidden, transpose, top, gradient.top, row_count, hidden.shape[1])
            _multiply_hidden(top, no_transpose, transposed_top, hidden, row_count, top.shape[1])
            # d_gates = derivatives * d_hidden, in both halves of a row, and gradient.gates += inputs.T @ d_gates.
            for half_row in range(2 * row_count):
                derivatives = load_vector(gates, half_row, GATED_UNITS)
                store_vector(gates, half_row, derivatives * load_vector(hidden, half_row // 2, GATED_UNITS))
            _multiply_gates(inputs, transpose, gates, gradient.gates, row_count, feature_count + 1)
