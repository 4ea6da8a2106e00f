"""Matrix products and a randomized SVD whose results are bit-identical on any number of threads.

Dense operations are split into row blocks of a fixed size, and each block runs on one BLAS thread. Callers must enter
`runtime.use_single_blas_thread` for that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from influence import runtime
from influence.data.graph import AdjacencyIndex
from influence.kernels import allocate_aligned, kernel, mix_bits, to_unit_float

BLOCK_ROWS = 1024
CACHE_LINE_BYTES = 64
PREFETCH_DISTANCE = 12  # in sparse entries
OVERSAMPLING = 16  # extra basis vectors in the randomized SVD
SINGULAR_VALUE_TOLERANCE = 1e-3  # relative to the largest; a float32 Gram matrix cannot resolve smaller values

MatrixProduct = Callable[[np.ndarray], np.ndarray]  # X -> M @ X for a fixed matrix M


class CsrMatrix(NamedTuple):
    """A square matrix in compressed sparse row format."""

    offsets: np.ndarray  # int64 [rows + 1]
    column: np.ndarray  # int32 [entries]
    value: np.ndarray  # float32 [entries], or empty when every entry is 1

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    def multiply_dense(self, dense: np.ndarray) -> np.ndarray:
        """Return `self @ dense` for float32 [rows, k]."""
        result = allocate_aligned(*dense.shape)
        runtime.run_in_parallel(_multiply_rows, self.row_count, self, np.ascontiguousarray(dense), result)
        return result

    def sum_rows(self) -> np.ndarray:
        """Return the row sums as float64 [rows]. The matrix must have no empty row."""
        if not len(self.value):
            return np.diff(self.offsets).astype(np.float64)
        return np.add.reduceat(self.value, self.offsets[:-1]).astype(np.float64)


def build_adjacency_matrix(edges: AdjacencyIndex) -> tuple[np.ndarray, CsrMatrix]:
    """Return the indices of the users with at least one edge, and the adjacency matrix among them.

    Weights are scaled to a maximum of 1. If no user is isolated, the matrix shares its column array with `edges`.
    """
    has_edge = np.diff(edges.start) > 0
    users = np.flatnonzero(has_edge)
    column = np.asarray(edges.user)
    if not has_edge.all():
        column = (has_edge.cumsum(dtype=np.int32) - 1)[column]
    weight = np.asarray(edges.weight)
    if len(weight):
        weight = (weight / weight.max()).clip(1e-12)  # only ratios matter; this range avoids overflow and underflow
    offsets = np.append(edges.start[users], edges.start[-1])
    return users, CsrMatrix(offsets, column, weight)


def map_row_blocks(function: Callable[[slice], np.ndarray], row_count: int) -> list[np.ndarray]:
    """Call `function` on each slice of `BLOCK_ROWS` rows in parallel, and return the results in row order."""
    blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, row_count, BLOCK_ROWS)]

    def process_blocks(start: int, stop: int) -> list[np.ndarray]:
        return [function(block) for block in blocks[start:stop]]

    chunks = runtime.run_in_parallel(process_blocks, len(blocks), min_chunk_size=1)
    return [result for chunk in chunks for result in chunk]


def multiply_dense(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` in float32."""
    result = allocate_aligned(len(left), right.shape[1])
    map_row_blocks(lambda rows: np.matmul(left[rows], right, out=result[rows]), len(left))
    return result


def compute_principal_components(matrix: np.ndarray, power: float, component_count: int | None = None) -> np.ndarray:
    """Return the first `component_count` columns (default: all) of U S^power, for a tall `matrix` = U S V^T.

    This is `matrix` V S^(power - 1), with V and S from the Gram matrix. Columns beyond the numerical rank are zero.
    """
    column_count = matrix.shape[1]
    block_grams = map_row_blocks(lambda rows: matrix[rows].T @ matrix[rows], len(matrix))
    gram = sum(block_grams, np.zeros((column_count, column_count)))
    eigenvalues, eigenvectors = np.linalg.eigh(gram)  # in ascending order
    singular_values = np.sqrt(eigenvalues[::-1][:component_count].clip(0))
    right_vectors = eigenvectors[:, ::-1][:, :component_count]
    is_significant = singular_values > SINGULAR_VALUE_TOLERANCE * singular_values[0]
    scale = np.power(singular_values, power - 1, out=np.zeros_like(singular_values), where=is_significant)
    return multiply_dense(matrix, (right_vectors * scale).astype(np.float32))


def compute_randomized_svd(
    multiply: MatrixProduct, multiply_transposed: MatrixProduct, seeds: np.ndarray, dim: int, iteration_count: int
) -> np.ndarray:
    """Approximate U sqrt(S) of a square matrix M = U S V^T by subspace iteration (Halko, Martinsson and Tropp, 2011).

    Args:
        multiply: Computes M @ X.
        multiply_transposed: Computes M^T @ X.
        seeds: uint64 [rows], the seed for each row of the random initial basis.
        dim: The number of components.
        iteration_count: The number of power iterations.

    Returns:
        float32 [rows, dim].
    """
    basis = allocate_aligned(len(seeds), dim + OVERSAMPLING)
    runtime.run_in_parallel(_fill_uniform_noise, len(seeds), seeds, basis)
    products = [multiply_transposed] + [multiply, multiply_transposed] * iteration_count
    for apply_product in runtime.track_progress(products, "Factorizing"):
        basis = apply_product(basis)
        basis = compute_principal_components(basis, 0)  # orthonormalize
    return compute_principal_components(multiply(basis), 0.5, dim)


@intrinsic
def _prefetch_address(typing_context: Any, address: Any) -> Any:
    """Prefetch the cache line at an integer address."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer_type = cgutils.voidptr_t
        int32 = cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], pointer_type)
        builder.call(prefetch, [pointer, int32(0), int32(3), int32(1)])  # read, highest locality, data cache

    return types.void(types.int64), generate_code


@kernel(fastmath={"contract"})
def _multiply_rows(start: int, stop: int, matrix: CsrMatrix, dense: np.ndarray, result: np.ndarray) -> None:
    """Add rows [start, stop) of `matrix @ dense` to `result`.

    On large graphs, memory latency for rows of `dense` dominates, so the loop prefetches and is unrolled by four.
    """
    offsets, column, value = matrix
    base_address = np.int64(dense.ctypes.data)
    row_bytes = dense.strides[0]
    w0 = w1 = w2 = w3 = np.float32(1)  # the entries' weights, which stay 1 in an unweighted matrix
    for row in range(start, stop):
        total = result[row]
        entry = offsets[row]
        row_stop = offsets[row + 1]
        while entry < row_stop:
            step = 4 if entry + 4 <= row_stop else 1
            for upcoming in range(entry + PREFETCH_DISTANCE, min(entry + PREFETCH_DISTANCE + step, len(column))):
                for byte_offset in range(0, row_bytes, CACHE_LINE_BYTES):
                    _prefetch_address(base_address + column[upcoming] * row_bytes + byte_offset)
            if step == 4:
                if len(value):
                    w0 = value[entry]
                    w1 = value[entry + 1]
                    w2 = value[entry + 2]
                    w3 = value[entry + 3]
                row0 = np.uint32(column[entry])
                row1 = np.uint32(column[entry + 1])
                row2 = np.uint32(column[entry + 2])
                row3 = np.uint32(column[entry + 3])
                for j in range(len(total)):
                    total[j] += w0 * dense[row0, j] + w1 * dense[row1, j] + w2 * dense[row2, j] + w3 * dense[row3, j]
            else:
                row0 = np.uint32(column[entry])
                if len(value):
                    w0 = value[entry]
                for j in range(len(total)):
                    total[j] += w0 * dense[row0, j]
            entry += step


@kernel
def _fill_uniform_noise(start: int, stop: int, seeds: np.ndarray, noise: np.ndarray) -> None:
    """Fill `noise[start:stop]` with uniform values in [-0.5, 0.5), each row from its own seed."""
    for row in range(start, stop):
        for column in range(noise.shape[1]):
            noise[row, column] = to_unit_float(mix_bits(seeds[row], -1 - column)) - 0.5
