"""Fixed-width float32 SIMD vectors for numba kernels, and the network operations built from them.

numba vectorizes a loop only where it can prove that arrays do not overlap, and never keeps a row in registers from one
loop to the next. A `FloatVector` is an LLVM vector, which LLVM splits over the registers that the processor has. A lane
is one element of a vector. In arithmetic, a scalar or a narrower vector is tiled to fill the wider operand.

Memory layout: `load_vector` and `store_vector` treat a C-contiguous array as a flat sequence of vectors, whatever its
shape. If a row holds `chunk_count` vectors, chunk c of row r has the index `r * chunk_count + c`. Nothing here checks
bounds. A name `d_value` is the gradient of the loss with respect to `value`.

An `@intrinsic` function runs at compile time: it receives numba types, and returns a signature and a function that
emits LLVM instructions. Kernels call it with values, and without the `typing_context` argument.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from influence.kernels import inner_kernel, mix_bits

LANES = 16  # the width of the narrowest vector, and of the result of `sum_blocks`
_, _CPU_NAME, _CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()  # the target, which may not be the host
# The registers of AVX-512 hold 512 floats in total, and those of AVX2 and of Arm's NEON hold 128.
HAS_AVX512 = "+avx512f" in _CPU_FEATURES or (_CPU_NAME == "x86-64-v4" and not _CPU_FEATURES)
TILE_WIDTH = 64 if HAS_AVX512 else 16
TILE_ROWS = 4 if HAS_AVX512 else 6  # this many accumulator rows of `TILE_WIDTH` fit in the registers
CHUNK_WIDTH = 128 if HAS_AVX512 else 32  # wider rows are processed in chunks of this width
PADDING_ROWS = 4  # matmul kernels process four rows at a time, so their matrices need this many extra rows
HIDDEN_UNITS = 128  # the width of the hidden layers of GAT and GCN

# Row indices in the packed parameters of one GAT or GCN layer.
BIAS_ROW = 0
SENDER_ROW = 1  # GAT's attention vector for the source of an edge
RECEIVER_ROW = 2  # GAT's attention vector for the target of an edge
WEIGHT_ROW = 3  # the first row of the weight matrix

FLOAT_TYPE = ir.FloatType()
INT_TYPE = ir.IntType(32)
FMA_FLAGS = ("contract",)  # lets LLVM fuse a multiplication and an addition into one instruction

_MANTISSA_BITS = 23  # of float32
_EXPONENT_BIAS = 127  # of float32
_MAX_EXP_ARGUMENT = 40.0
_LN2_HIGH = 355 / 512  # the leading bits of ln(2), whose product with a small integer is exact
_GOLDEN_RATIO_INCREMENT = 0x9E3779B9  # 2^32 / golden ratio
_MURMUR3_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))  # (shift, multiplier)


class FloatVector(types.Type):
    """The numba type of a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"FloatVector({lanes})")


@register_model(FloatVector)
class _FloatVectorModel(models.PrimitiveModel):
    """Represents a `FloatVector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: FloatVector) -> None:
        super().__init__(manager, vector_type, ir.VectorType(FLOAT_TYPE, vector_type.lanes))


def _make_int_vector(values: Iterable[int]) -> Any:
    elements = list(values)
    return ir.Constant(ir.VectorType(INT_TYPE, len(elements)), elements)


def _select_lanes(builder: Any, vector: Any, lane_indices: Iterable[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _make_int_vector(lane_indices))


def _tile_value(builder: Any, value: Any, lanes: int) -> Any:
    """Repeat an LLVM scalar or vector until it fills `lanes` lanes."""
    if not isinstance(value.type, ir.VectorType):
        undefined = ir.Constant(ir.VectorType(value.type, 1), None)
        value = builder.insert_element(undefined, value, INT_TYPE(0))
    width = value.type.count
    if width == lanes:
        return value
    return _select_lanes(builder, value, (lane % width for lane in range(lanes)))


def _find_widest_type(*operand_types: Any) -> FloatVector | None:
    vector_types = [operand_type for operand_type in operand_types if isinstance(operand_type, FloatVector)]
    return max(vector_types, key=lambda vector_type: vector_type.lanes, default=None)


def _broadcast_operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Convert every argument to a float32 vector of the result's width."""
    operands = []
    for value, value_type in zip(args, signature.args, strict=True):
        if not isinstance(value_type, FloatVector):
            value = context.cast(builder, value, value_type, types.float32)
        operands.append(_tile_value(builder, value, signature.return_type.lanes))
    return operands


def _register_operators(operators: tuple[Any, Any], instruction: str) -> None:
    """Compile a binary operator and its in-place form to an LLVM `instruction` if either operand is a vector."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _broadcast_operands(context, builder, signature, args)
        return getattr(builder, instruction)(*operands, flags=FMA_FLAGS)

    for function in operators:
        type_callable(function)(lambda context: lambda left, right: _find_widest_type(left, right))
        for operand_types in ((FloatVector, FloatVector), (FloatVector, types.Number), (types.Number, FloatVector)):
            lower_builtin(function, *operand_types)(emit_code)


_register_operators((operator.add, operator.iadd), "fadd")
_register_operators((operator.sub, operator.isub), "fsub")
_register_operators((operator.mul, operator.imul), "fmul")
_register_operators((operator.truediv, operator.itruediv), "fdiv")


def _get_vector_pointer(context: Any, builder: Any, signature: Any, args: Any, lanes: int) -> Any:
    """Return the address of vector number `args[1]` in the array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    first_vector = builder.bitcast(data, ir.VectorType(FLOAT_TYPE, lanes).as_pointer())
    return builder.gep(first_vector, [index])


def _is_contiguous_float32(array_type: Any) -> bool:
    return isinstance(array_type, types.Array) and array_type.dtype == types.float32 and array_type.layout == "C"


@intrinsic(prefer_literal=True)
def load_vector(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load `array.flat[index * lanes : (index + 1) * lanes]`. `lanes` must be a compile-time constant."""
    if not _is_contiguous_float32(array):
        return None

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, args, lanes.literal_value), align=4)

    return FloatVector(lanes.literal_value)(array, index, lanes), emit_code


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in `array.flat[index * lanes : (index + 1) * lanes]`, where `lanes` is its width."""
    if not _is_contiguous_float32(array):
        return None

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(context, builder, signature, args, vector.lanes), align=4)

    return types.none(array, index, vector), emit_code


@intrinsic(prefer_literal=True)
def broadcast_scalar(typing_context: Any, value: Any, lanes: Any) -> Any:
    """Return a vector with `value` in each of `lanes` lanes."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast_operands(context, builder, signature, args)[0]

    return FloatVector(lanes.literal_value)(value, lanes), emit_code


@intrinsic
def where_greater(typing_context: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Compute `np.where(left > right, if_true, if_false)`. `left` must be a vector, and sets the result's width."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, if_true, if_false = _broadcast_operands(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered(">", left, right), if_true, if_false)

    return left(left, right, if_true, if_false), emit_code


@intrinsic
def sum_blocks(typing_context: Any, vector: Any) -> Any:
    """Compute `vector.reshape(-1, 16).sum(0)` by repeatedly adding the upper half to the lower half."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while value.type.count >= 2 * LANES:
            half_width = value.type.count // 2
            lower_half = _select_lanes(builder, value, range(half_width))
            upper_half = _select_lanes(builder, value, range(half_width, 2 * half_width))
            value = builder.fadd(lower_half, upper_half, flags=FMA_FLAGS)
        return value

    return FloatVector(LANES)(vector), emit_code


@intrinsic
def sum_lane_groups(typing_context: Any, vector: Any, group_count: Any) -> Any:
    """Set each of 16 lanes to the sum of the lanes with the same index modulo `group_count`, a power of two."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, group_count = args
        for distance in (8, 4, 2, 1):  # a butterfly reduction, which skips the distances below `group_count`
            partners = _select_lanes(builder, value, (lane ^ distance for lane in range(LANES)))
            pair_sums = builder.fadd(value, partners)
            is_same_group = builder.icmp_signed("<=", group_count, group_count.type(distance))
            value = builder.select(is_same_group, pair_sums, value)
        return value

    return vector(vector, group_count), emit_code


@intrinsic
def get_first_lane(typing_context: Any, vector: Any) -> Any:
    """Return lane 0 as a float32 scalar."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(args[0], INT_TYPE(0))

    return types.float32(vector), emit_code


@intrinsic
def compute_exp(typing_context: Any, vector: Any) -> Any:
    """Compute e^x in each lane, to float32 precision. x is clipped to [-40, 40], which avoids denormals.

    e^x = 2^n e^r, where n = round(x / ln 2) and r = x - n ln 2. e^r is its Taylor polynomial of degree 6.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def make_constant(value: float, element_type: Any = FLOAT_TYPE) -> Any:
            return _tile_value(builder, element_type(value), vector.lanes)

        def multiply_add(left: Any, right: Any, addend: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=FMA_FLAGS), addend, flags=FMA_FLAGS)

        x = args[0]
        for comparison, limit in ((">", make_constant(_MAX_EXP_ARGUMENT)), ("<", make_constant(-_MAX_EXP_ARGUMENT))):
            x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
        # Adding this constant rounds to an integer, and leaves the biased exponent of 2^n in the lowest bits.
        rounding_offset = make_constant(1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS)
        rounded = multiply_add(x, make_constant(1 / math.log(2)), rounding_offset)
        exponent = builder.fsub(rounded, rounding_offset)
        remainder = multiply_add(exponent, make_constant(-_LN2_HIGH), x)
        remainder = multiply_add(exponent, make_constant(_LN2_HIGH - math.log(2)), remainder)
        series = make_constant(1 / math.factorial(6))
        for power in range(5, -1, -1):
            series = multiply_add(series, remainder, make_constant(1 / math.factorial(power)))
        rounded_bits = builder.bitcast(rounded, ir.VectorType(INT_TYPE, vector.lanes))
        power_of_two_bits = builder.shl(rounded_bits, make_constant(_MANTISSA_BITS, INT_TYPE))
        return builder.fmul(series, builder.bitcast(power_of_two_bits, x.type), flags=FMA_FLAGS)

    return vector(vector), emit_code


@intrinsic
def draw_uniform(typing_context: Any, seed: Any, template: Any) -> Any:
    """Return pseudorandom numbers in [0, 1), as many as `template` has lanes.

    Each lane hashes the low 32 bits of `seed`, plus an offset of its own, with MurmurHash3's finalizer, and keeps the
    top 24 bits.
    """
    lanes = template.lanes

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def make_constant(value: int) -> Any:
            return _tile_value(builder, INT_TYPE(value), lanes)

        lane_offsets = _make_int_vector(lane * _GOLDEN_RATIO_INCREMENT % 2**32 for lane in range(lanes))
        bits = builder.add(_tile_value(builder, builder.trunc(args[0], INT_TYPE), lanes), lane_offsets)
        for shift, multiplier in _MURMUR3_ROUNDS:
            bits = builder.xor(bits, builder.lshr(bits, make_constant(shift)))
            bits = builder.mul(bits, make_constant(multiplier))
        top_bits = builder.sitofp(builder.lshr(bits, make_constant(8)), ir.VectorType(FLOAT_TYPE, lanes))
        return builder.fmul(top_bits, _tile_value(builder, FLOAT_TYPE(2.0**-24), lanes))

    return template(seed, template), emit_code


@inner_kernel
def apply_activation(value: Any, dropout: float, seed: np.uint64) -> tuple[Any, Any]:
    """Return dropout(ELU(value)) and its derivative with respect to the vector `value`."""
    derivative = compute_exp(where_greater(value, 0, 0, value))
    output = where_greater(value, 0, value, derivative - 1)
    if dropout:
        dropout_scale = where_greater(draw_uniform(seed, output), dropout, 1 / (1 - dropout), 0)
        output = output * dropout_scale
        derivative = derivative * dropout_scale
    return output, derivative


@inner_kernel
def activate_rows(
    rows: np.ndarray, row_count: int, bias: np.ndarray, dropout: float, seed: Any, derivatives: np.ndarray
) -> None:
    """Replace `rows[:row_count]` by dropout(ELU(rows + bias)), and write the derivatives to `derivatives`."""
    chunk_count = rows.shape[1] // CHUNK_WIDTH
    for row in range(row_count):
        for chunk in range(chunk_count):
            index = row * chunk_count + chunk
            preactivation = load_vector(rows, index, CHUNK_WIDTH) + load_vector(bias, chunk, CHUNK_WIDTH)
            output, derivative = apply_activation(preactivation, dropout, mix_bits(seed, index))
            store_vector(rows, index, output)
            store_vector(derivatives, index, derivative)


@inner_kernel
def backpropagate_activation(d_rows: np.ndarray, row_count: int, derivatives: np.ndarray, d_bias: np.ndarray) -> None:
    """Backpropagate through `activate_rows`: `d_rows *= derivatives`, then `d_bias += d_rows.sum(0)`."""
    chunk_count = d_rows.shape[1] // CHUNK_WIDTH
    for chunk in range(chunk_count):
        total = load_vector(d_bias, chunk, CHUNK_WIDTH)
        for index in range(chunk, row_count * chunk_count, chunk_count):
            d_preactivation = load_vector(d_rows, index, CHUNK_WIDTH) * load_vector(derivatives, index, CHUNK_WIDTH)
            store_vector(d_rows, index, d_preactivation)
            total += d_preactivation
        store_vector(d_bias, chunk, total)


@inner_kernel
def compute_loss_gradient(logit: float, target: np.ndarray) -> np.float32:
    """Return weight * (sigmoid(logit + offset) - label), the derivative of one instance's weighted log loss."""
    label = target[0]
    weight = target[1]
    offset = target[2]
    return np.float32(weight * (1 / (1 + math.exp(-logit - offset)) - label))


@intrinsic(prefer_literal=True)
def _multiply_block(
    typing_context: Any, left: Any, right: Any, out: Any, accumulate: Any, position: Any,
    row_count: Any, lanes: Any, width: Any,
) -> Any:  # fmt: skip
    """Compute `row_count` rows and `lanes` columns of A @ right in registers, and store or add them to `out`.

    `position` is (first row, first column, inner count, row stride, inner stride), where A[i, k] is
    `left.flat[i * row stride + k * inner stride]`. `right` and `out` have `width` columns. The last three arguments
    must be compile-time constants.
    """
    if not all(map(_is_contiguous_float32, (left, right, out))):
        return None
    vector_type = ir.VectorType(FLOAT_TYPE, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left_data, right_data, out_data = (
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip((left, right, out), args[:3], strict=True)
        )
        first_row, first_column, inner_count, row_stride, inner_stride = cgutils.unpack_tuple(builder, args[4])

        def get_row_pointer(data: Any, row: Any) -> Any:
            offset = builder.add(builder.mul(row, row.type(width.literal_value)), first_column)
            return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())

        rows = [builder.add(first_row, first_row.type(index)) for index in range(row_count.literal_value)]
        left_rows = [builder.gep(left_data, [builder.mul(row, row_stride)]) for row in rows]
        sums = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in rows]
        with builder.if_then(args[3]):
            for row, total in zip(rows, sums, strict=True):
                builder.store(builder.load(get_row_pointer(out_data, row), align=4), total)
        with cgutils.for_range(builder, inner_count) as loop:
            right_row = builder.load(get_row_pointer(right_data, loop.index), align=4)
            for left_row, total in zip(left_rows, sums, strict=True):
                factor = builder.load(builder.gep(left_row, [builder.mul(loop.index, inner_stride)]))
                product = builder.fmul(_tile_value(builder, factor, vector_type.count), right_row, flags=FMA_FLAGS)
                builder.store(builder.fadd(builder.load(total), product, flags=FMA_FLAGS), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), get_row_pointer(out_data, row), align=4)

    return types.none(left, right, out, types.boolean, position, row_count, lanes, width), emit_code


def make_matmul_kernel(width: int) -> Any:
    """Create a single-threaded kernel for small matrix products with `width` columns, a multiple of 16."""
    lanes = math.gcd(width, TILE_WIDTH)

    def multiply_matrices(
        left: np.ndarray, transpose: bool, right: np.ndarray, out: np.ndarray, row_count: int, column_count: int
    ) -> None:
        """With A = left[:row_count, :column_count], set out = A @ right or, if `transpose`, add A.T @ right to out.

        The output is computed in blocks of `TILE_ROWS` or four rows. Its row count is therefore rounded up, at most to
        a multiple of four, and the extra rows hold unspecified values.
        """
        if transpose:
            output_row_count = column_count
            inner_count = row_count
            row_stride = 1
            inner_stride = left.shape[1]
        else:
            output_row_count = row_count
            inner_count = column_count
            row_stride = left.shape[1]
            inner_stride = 1
        for column in range(0, width, lanes):
            row = 0
            while row < output_row_count:
                position = (row, column, inner_count, row_stride, inner_stride)
                remaining_count = output_row_count - row
                # Seven or eight rows make two blocks of four.
                if TILE_ROWS > PADDING_ROWS and (remaining_count > 8 or 4 < remaining_count <= TILE_ROWS):
                    _multiply_block(left, right, out, transpose, position, TILE_ROWS, lanes, width)
                    row += TILE_ROWS
                else:
                    _multiply_block(left, right, out, transpose, position, PADDING_ROWS, lanes, width)
                    row += PADDING_ROWS

    multiply_matrices.__qualname__ = f"multiply_{width}"
    return inner_kernel(multiply_matrices)
