"""Conversion of text, tags, categories and numeric vectors to unit vectors, whose dot product is their similarity.

Words, tags and categories are tokens. Each has a dimension of its own, weighted by its inverse document frequency
(IDF) in training. A token that training did not see gets the weight of a rare one, so it still matches itself. Numeric
vectors are centered and reduced to their principal components. Only fitting uses scikit-learn.
"""

import hashlib
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from influence.data.attribute_types import Encoding, get_attribute_type, parse_vectors, split_tokens
from influence.data.attributes import merge_row_arrays
from influence.data.log import compute_row_offsets
from influence.data.row_storage import RowLayout, pack_rows
from influence.data.vocabulary import Vocabulary

MAX_FITTED_ROWS = 100_000
MAX_FITTED_VECTORS = 20_000
MAX_VOCABULARY_SIZE = 50_000  # the most frequent tokens get a stored weight
MAX_ROW_TOKENS = 64  # nonzero entries in the vector of a text or a list of tags
MAX_DIMENSIONS = 32  # principal components that a numeric vector keeps
MAX_COMPONENTS = 8  # leading components that are features themselves
BATCH_ROWS = 10_000  # numeric vectors that are parsed at once


class LearnedArrays:
    """Named arrays that an encoding holds under the key "arrays". Instances compare and hash by content."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self.by_name = arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self.by_name[name]

    @cached_property
    def digest(self) -> bytes:
        parts = (f"{name}{array.shape}".encode() + array.tobytes() for name, array in sorted(self.by_name.items()))
        return hashlib.sha256(b"".join(parts)).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnedArrays) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class RowVectors(NamedTuple):
    """A unit vector for each row of an attribute table, in compressed sparse row form. A missing value is empty."""

    offsets: np.ndarray  # int64 [rows + 1]
    dimension: np.ndarray  # uint32 [entries]
    weight: np.ndarray  # float32 [entries]
    dimension_count: int
    density: np.ndarray  # float32 [rows]: the mean similarity to the rows that were fitted
    components: np.ndarray  # float32 [rows, components]; 0 for a missing value
    dimension_key: np.ndarray  # uint64 [dimension_count]: identifies each dimension across tables


def fit_vectorizer(values: pl.Series, encoding: Encoding) -> LearnedArrays | None:
    """Fit the arrays that `compute_row_vectors` needs, or return None if the `values` have no structure to compare.

    Returns:
        For a numeric vector, "mean" [length] and "basis" [length, dimensions]. For tokens, their ascending hashes
        "keys" [tokens], "idf" [tokens + 1] whose last entry is for other tokens, the mean unit vector "centroid"
        [tokens], and "basis" [tokens, components].
    """
    if get_attribute_type(encoding) == "vector":
        return _fit_projection(parse_vectors(values.gather_every(len(values) // MAX_FITTED_VECTORS + 1), encoding))
    return _fit_token_weights(values.gather_every(len(values) // MAX_FITTED_ROWS + 1), encoding)


def count_components(encoding: Encoding) -> int:
    """Return the number of columns of `RowVectors.components`."""
    return min(encoding["arrays"]["basis"].shape[1], MAX_COMPONENTS) if "arrays" in encoding else 0


def compute_row_vectors(cells: pl.Series, encoding: Encoding) -> RowVectors:
    """Vectorize a column with `encoding["arrays"]`. The similarity of two rows depends on no other row."""
    if get_attribute_type(encoding) == "vector":
        return _project_vectors(cells, encoding)
    return _weight_tokens(cells, encoding)


def merge_row_vectors(parts: list[RowVectors], order: np.ndarray) -> RowVectors:
    """Return the rows `order` of the concatenated `parts`."""
    keys, dimensions = np.unique(np.concatenate([part.dimension_key for part in parts]), return_inverse=True)
    dimension_maps = np.split(dimensions.astype(np.uint32), np.cumsum([part.dimension_count for part in parts]))
    sizes = np.concatenate([np.diff(part.offsets) for part in parts])
    columns = [
        np.concatenate([indices[part.dimension] for indices, part in zip(dimension_maps, parts, strict=False)]),
        np.concatenate([part.weight for part in parts]),
    ]
    offsets, (dimension, weight) = pack_rows(RowLayout(np.append(0, sizes.cumsum())), columns, order)
    density = merge_row_arrays([part.density for part in parts], order)
    components = merge_row_arrays([part.components for part in parts], order)
    return RowVectors(offsets, dimension, weight, len(keys), density, components, keys)


def _fit_projection(vectors: np.ndarray) -> LearnedArrays | None:
    from sklearn.decomposition import PCA

    vectors = vectors[~np.isnan(vectors[:, 0])]
    if not (vectors != vectors[:1]).any():
        return None
    pca = PCA(min(MAX_DIMENSIONS, len(vectors) - 1, vectors.shape[1]), random_state=0).fit(vectors)
    has_variance = pca.explained_variance_ > 1e-10 * pca.explained_variance_[0]
    basis = pca.components_[has_variance].T / np.sqrt(pca.explained_variance_[0])
    return LearnedArrays(mean=pca.mean_, basis=np.ascontiguousarray(basis))


def _project_vectors(cells: pl.Series, encoding: Encoding) -> RowVectors:
    arrays = encoding["arrays"]
    dimension_count = arrays["basis"].shape[1]
    projected = np.empty((len(cells), dimension_count), np.float32)
    for start in range(0, len(cells), BATCH_ROWS):
        vectors = parse_vectors(cells[start : start + BATCH_ROWS], encoding)
        projected[start : start + BATCH_ROWS] = (vectors - arrays["mean"]) @ arrays["basis"]
    has_value = np.isfinite(projected).all(1)
    projected[~has_value] = 0
    norms = np.linalg.norm(projected[has_value], axis=1, keepdims=True)
    return RowVectors(
        offsets=np.append(0, np.cumsum(has_value * dimension_count)),
        dimension=np.tile(np.arange(dimension_count, dtype=np.uint32), len(norms)),
        weight=(projected[has_value] / np.maximum(norms, np.float32(1e-20))).ravel(),
        dimension_count=dimension_count,
        density=np.zeros(len(cells), np.float32),  # the vectors are centered
        components=projected[:, :MAX_COMPONENTS].copy(),
        dimension_key=np.arange(dimension_count, dtype=np.uint64),
    )


def _index_tokens(cells: pl.Series, encoding: Encoding) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and the token index of each (row, token) pair, and the hash of each token index."""
    pairs = split_tokens(cells, encoding)
    vocabulary = Vocabulary(pairs["token"])
    return pairs["row"].to_numpy().astype(np.int64), vocabulary.get_indices(pairs["token"]), vocabulary.keys


def _fit_token_weights(values: pl.Series, encoding: Encoding) -> LearnedArrays | None:
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.utils.extmath import randomized_svd

    rows, tokens, keys = _index_tokens(values, encoding)
    row_counts = np.bincount(tokens, minlength=len(keys))
    frequent = np.argsort(-row_counts, kind="stable")[: min(MAX_VOCABULARY_SIZE, (row_counts > 1).sum())]
    if not len(frequent) or row_counts.min() == len(values):
        return None  # no two rows share a token, or all rows are equal
    frequent = frequent[np.argsort(keys[frequent])]
    counts = csr_array((np.ones(len(rows)), (rows, tokens)), shape=(len(values), len(keys)))
    transformer = TfidfTransformer().fit(counts)
    matrix = transformer.transform(counts)[:, frequent]
    basis = np.empty((len(frequent), 0))
    if get_attribute_type(encoding) != "category":  # its frequent values are one-hot encoded instead
        _, singular_values, components = randomized_svd(matrix, min(MAX_COMPONENTS, *matrix.shape), random_state=0)
        basis = components[singular_values > 1e-5 * singular_values[0]].T
    return LearnedArrays(
        keys=keys[frequent],
        idf=np.append(transformer.idf_[frequent], transformer.idf_.max()).astype(np.float32),
        centroid=np.asarray(matrix.mean(0), np.float32).ravel(),
        basis=np.ascontiguousarray(basis, np.float32),
    )


def _weight_tokens(cells: pl.Series, encoding: Encoding) -> RowVectors:
    arrays = encoding["arrays"]
    rows, tokens, keys = _index_tokens(cells, encoding)
    fitted_count = len(arrays["keys"])
    indices = np.searchsorted(arrays["keys"], keys).clip(max=fitted_count - 1)
    fitted_index = np.where(arrays["keys"][indices] == keys, indices, fitted_count)[tokens]

    # A long row keeps its fitted tokens before the others, and the rarest of those first.
    order = np.lexsort([tokens, -arrays["idf"][fitted_index], fitted_index == fitted_count, rows])
    ranks = np.arange(len(rows)) - compute_row_offsets(rows, len(cells))[rows[order]]
    order = order[ranks < MAX_ROW_TOKENS]
    rows = rows[order]
    fitted_index = fitted_index[order]
    weight = arrays["idf"][fitted_index].astype(np.float64)
    weight /= np.sqrt(np.bincount(rows, weight**2))[rows]

    def multiply_rows(vector: np.ndarray) -> np.ndarray:
        """Return each row's dot product with a `vector` over the fitted tokens."""
        return np.bincount(rows, weight * np.append(vector, 0)[fitted_index], len(cells)).astype(np.float32)

    components = np.empty((len(cells), arrays["basis"].shape[1]), np.float32)
    for index, vector in enumerate(arrays["basis"].T):
        components[:, index] = multiply_rows(vector)
    return RowVectors(
        offsets=compute_row_offsets(rows, len(cells)),
        dimension=tokens[order].astype(np.uint32),
        weight=weight.astype(np.float32),
        dimension_count=len(keys),
        density=multiply_rows(arrays["centroid"]),
        components=components,
        dimension_key=keys,
    )
