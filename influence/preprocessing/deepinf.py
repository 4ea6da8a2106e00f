"""Read and write the dataset directory format of DeepInf (Qiu et al., KDD 2018), in chunks.

The directory holds N labeled instances. Each is an ego network: S nodes around one user (the ego), each flagged active
if it has adopted the item. Nodes are ids into per-vertex tables of features and embeddings. docs/prepared-folder.md
lists the arrays.
"""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from influence.errors import StorageError
from influence.preprocessing.ego import EgoInputs, EgoNetworks, pack_bits
from influence.preprocessing.word2vec import read_word2vec, write_word2vec
from influence.runtime import track_progress

logger = logging.getLogger("influence")

ADJACENCY_FILE = "adjacency_matrix.npy"  # [N, S, S]
FLAGS_FILE = "influence_feature.npy"  # [N, S, 2]: the active flag and the ego flag
LABEL_FILE = "label.npy"  # [N]
VERTEX_ID_FILE = "vertex_id.npy"  # [N, S]
VERTEX_FEATURE_FILE = "vertex_feature.npy"  # [vertices, features]
REQUIRED_FILES = (ADJACENCY_FILE, FLAGS_FILE, LABEL_FILE, VERTEX_ID_FILE, VERTEX_FEATURE_FILE)
EMBEDDING_FILE_PREFIX = "deepwalk.emb_"  # followed by the dimension
DEFAULT_EMBEDDING_FILE = f"{EMBEDDING_FILE_PREFIX}64"
CHUNK_ENTRIES = 1 << 22  # adjacency entries per chunk


def is_deepinf_directory(directory: str | Path) -> bool:
    """Return whether `directory` holds any array specific to DeepInf. `read_deepinf` reports the missing ones."""
    return any((Path(directory) / name).is_file() for name in (ADJACENCY_FILE, FLAGS_FILE, VERTEX_ID_FILE))


def read_deepinf(directory: str | Path) -> tuple[EgoInputs, np.ndarray]:
    """Read a DeepInf directory. Asymmetric adjacency matrices and active egos are corrected, with a warning.

    Returns:
        The instances in file order, with standardized vertex features, and their labels as bool [N].

    Raises:
        StorageError: An array is missing, damaged or inconsistent with the others.
        TableError: The embedding file is malformed.
    """
    directory = Path(directory)
    instance_count, slot_count = _map_array(directory / VERTEX_ID_FILE, "N", "S").shape
    if instance_count == 0 or slot_count == 0:
        raise StorageError(f"{directory / VERTEX_ID_FILE} is empty: prepare the directory again")
    labels = np.array(_map_array(directory / LABEL_FILE, instance_count))
    if not np.isin(labels, (0, 1)).all():
        raise StorageError(
            f"{directory / LABEL_FILE} holds values other than 0 and 1: use 1 for an adoption and 0 for none"
        )
    features = np.array(_map_array(directory / VERTEX_FEATURE_FILE, "V", "F"), np.float64)
    if not np.isfinite(features).all():
        raise StorageError(f"{directory / VERTEX_FEATURE_FILE} holds NaN or infinite values: replace them with numbers")
    embedding = _read_embedding(directory, len(features))
    is_last_vertex_zero = not features[-1:].any() and not embedding[-1:].any()
    padding_id = len(features) - 1 if is_last_vertex_zero else -1

    egos = EgoNetworks.allocate_empty(instance_count, slot_count)
    warnings: set[str] = set()
    for rows in track_progress(_split_into_chunks(instance_count, slot_count), "reading ego networks"):
        chunk, chunk_warnings = _read_chunk(directory, rows, instance_count, slot_count, len(features), padding_id)
        egos.nodes[rows] = chunk.nodes
        egos.adjacency[rows] = chunk.adjacency
        egos.active[rows] = chunk.active
        warnings |= chunk_warnings
    for warning in sorted(warnings):
        logger.warning("%s: %s", directory, warning)

    if egos.nodes.max() < padding_id:  # no real node uses the padding vertex, so drop it before standardizing
        features = features[:padding_id]
        embedding = embedding[:padding_id]
    if len(features):
        divisor = np.where(np.ptp(features, axis=0) > 0, features.std(0), np.inf)  # constant columns become zero
        features = (features - features.mean(0)) / divisor
    return EgoInputs(egos, embedding, np.ascontiguousarray(features, np.float32)), labels.astype(bool)


def write_deepinf(directory: str | Path, inputs: EgoInputs, labels: np.ndarray) -> None:
    """Write instances and their labels [N] into an existing directory.

    The format has no padding, so padding slots refer to an extra last vertex that is all zeros and has no edges.
    """
    directory = Path(directory)
    padding_id = len(inputs.features)
    instance_count, slot_count = inputs.egos.nodes.shape
    is_ego = np.arange(slot_count) == slot_count - 1

    def write_array(
        name: str, dtype: str, node_shape: tuple[int, ...], build_chunk: Callable[[EgoNetworks], np.ndarray]
    ) -> None:
        """Write a .npy file of shape [N, S, *node_shape] one chunk at a time."""
        shape = (instance_count, slot_count, *node_shape)
        with open(directory / name, "wb") as file:
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for rows in track_progress(_split_into_chunks(instance_count, slot_count), f"writing {name}"):
                file.write(build_chunk(inputs.egos.take(rows)).astype(dtype).tobytes())

    write_array(ADJACENCY_FILE, "int8", (slot_count,), EgoNetworks.to_dense_adjacency)
    write_array(FLAGS_FILE, "float32", (2,), lambda chunk: np.stack(np.broadcast_arrays(chunk.active, is_ego), -1))
    write_array(VERTEX_ID_FILE, "int64", (), lambda chunk: np.where(chunk.nodes >= 0, chunk.nodes, padding_id))
    np.save(directory / LABEL_FILE, np.asarray(labels, np.int64))
    one_extra_row = ((0, 1), (0, 0))
    np.save(directory / VERTEX_FEATURE_FILE, np.pad(inputs.features, one_extra_row))
    dim = inputs.embedding.shape[1]
    if dim:
        ids = pl.Series(np.arange(padding_id + 1)).cast(pl.String)
        write_word2vec(directory / f"{EMBEDDING_FILE_PREFIX}{dim}", ids, np.pad(inputs.embedding, one_extra_row))


def _split_into_chunks(instance_count: int, slot_count: int) -> list[slice]:
    """Return slices of instances with about `CHUNK_ENTRIES` adjacency entries each."""
    chunk_size = max(1, CHUNK_ENTRIES // slot_count**2)
    return [slice(start, start + chunk_size) for start in range(0, instance_count, chunk_size)]


def _map_array(path: Path, *expected_shape: int | str) -> np.ndarray:
    """Memory-map a numeric array and validate its shape. A letter in `expected_shape` matches any length."""
    if not path.is_file():
        raise StorageError(f"{path} is missing: a DeepInf directory needs {', '.join(REQUIRED_FILES)}")
    try:
        array = np.lib.format.open_memmap(path, "r")  # never unpickles
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} is not a complete numeric .npy array ({error}): copy or prepare it again") from None
    if array.dtype.kind not in "biuf":
        raise StorageError(f"{path} holds {array.dtype} values: save it as numbers")
    shape_matches = array.ndim == len(expected_shape) and all(
        isinstance(expected, str) or expected == actual
        for expected, actual in zip(expected_shape, array.shape, strict=True)
    )
    if not shape_matches:
        expected_text = ", ".join(map(str, expected_shape))
        raise StorageError(
            f"{path} has shape {array.shape} where ({expected_text}) is expected: take all arrays from one dataset"
        )
    return array


def _read_chunk(
    directory: Path, rows: slice, instance_count: int, slot_count: int, vertex_count: int, padding_id: int
) -> tuple[EgoNetworks, set[str]]:
    """Read the instances `rows`, and return them with a warning for each type of correction applied.

    The files are mapped again for each chunk, because mapped pages count as resident memory.
    """
    nodes = np.array(_map_array(directory / VERTEX_ID_FILE, instance_count, slot_count)[rows])
    has_edge = np.ascontiguousarray(
        _map_array(directory / ADJACENCY_FILE, instance_count, slot_count, slot_count)[rows] != 0
    )
    flags = _map_array(directory / FLAGS_FILE, instance_count, slot_count, 2)[rows] != 0
    active = flags[..., 0]
    is_ego = flags[..., 1]
    is_valid_id = (nodes >= 0) & (nodes < vertex_count) & (nodes == nodes.round())
    if not is_valid_id.all():
        raise StorageError(
            f"{directory / VERTEX_ID_FILE} holds the id {nodes[~is_valid_id][0]}, which is not one of the "
            f"{vertex_count} rows of {VERTEX_FEATURE_FILE}: number the vertices from 0 and give each a row"
        )
    ego_counts = is_ego.sum(1)
    invalid_rows = np.flatnonzero(ego_counts != 1)
    if len(invalid_rows):
        row = invalid_rows[0]
        raise StorageError(
            f"{directory / FLAGS_FILE}: instance {rows.start + row} has {ego_counts[row]} ego flags: "
            "put the active flag in column 0, and a flag on exactly one node in column 1"
        )

    # Move the ego to the last slot, and keep the other nodes in order.
    nodes = nodes.astype(np.int32)
    reordered = np.flatnonzero(~is_ego[:, -1])
    order = np.argsort(is_ego[reordered], axis=1, kind="stable")
    nodes[reordered] = nodes[reordered[:, None], order]
    active[reordered] = active[reordered[:, None], order]
    has_edge[reordered] = has_edge[reordered[:, None, None], order[:, :, None], order[:, None, :]]

    warnings = set()
    has_edge[:, np.arange(slot_count), np.arange(slot_count)] = False
    symmetric = has_edge | has_edge.transpose(0, 2, 1)
    if not np.array_equal(symmetric, has_edge):
        warnings.add(f"{ADJACENCY_FILE} is not symmetric, so every edge is read as undirected")
    if active[:, -1].any():
        warnings.add(f"{FLAGS_FILE} marks some egos as active, which can leak their labels, so those flags are ignored")
        active[:, -1] = False
    adjacency = pack_bits(symmetric)
    is_padding = (nodes == padding_id) & ~active & ~adjacency.any(-1)
    nodes[is_padding] = -1
    return EgoNetworks(nodes, adjacency, active), warnings


def _read_embedding(directory: Path, vertex_count: int) -> np.ndarray:
    """Read float32 [vertex_count, dim]. Vertices without a vector get zeros, and dim is 0 if there is no file."""
    paths = [
        path
        for path in sorted(directory.glob(f"{EMBEDDING_FILE_PREFIX}*"))
        if path.name.removeprefix(EMBEDDING_FILE_PREFIX).isdigit()
    ]
    if not paths:
        logger.warning("%s has no %s, so models get no embedding", directory, DEFAULT_EMBEDDING_FILE)
        return np.zeros((vertex_count, 0), np.float32)
    default_path = directory / DEFAULT_EMBEDDING_FILE
    path = default_path if default_path in paths else paths[0]
    ids, vectors = read_word2vec(path)
    rows = ids.cast(pl.Int64, strict=False).fill_null(-1).to_numpy()
    invalid_indices = np.flatnonzero((rows < 0) | (rows >= vertex_count))
    if len(invalid_indices):
        raise StorageError(
            f"{path} has a vector for {ids[int(invalid_indices[0])]!r}, which is not one of the {vertex_count} rows "
            f"of {VERTEX_FEATURE_FILE}: take both files from one dataset"
        )
    embedding = np.zeros((vertex_count, vectors.shape[1]), np.float32)
    embedding[rows] = vectors
    return embedding
