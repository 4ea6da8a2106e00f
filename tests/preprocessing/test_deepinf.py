"""Tests of reading and writing the dataset directory format of DeepInf, on small synthetic directories.

A directory holds labeled ego networks (fixed-size subgraphs around one user, the ego) as .npy arrays, and an embedding
in word2vec text format. `influence_feature` has two flags per node: whether it is active, and whether it is the ego.
"""

import numpy as np
import pytest
import torch

from influence.errors import InputError
from influence.preprocessing import deepinf
from influence.preprocessing.deepinf import is_deepinf_directory, read_deepinf, write_deepinf
from tests.helpers.ego_inputs import build_full_batch, sample_ego_inputs


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(deepinf, "CHUNK_ENTRIES", 150)


@pytest.fixture
def arrays():
    """The arrays by file stem: 11 networks of 6 nodes out of 9 vertices. The last vertex feature is constant."""
    rng = np.random.default_rng(0)
    upper_triangle = np.triu(rng.random((11, 6, 6)) < 0.5, 1)
    flags = np.zeros((11, 6, 2))
    flags[:, :-1, 0] = rng.random((11, 5)) < 0.4
    flags[:, -1, 1] = 1
    return {
        "adjacency_matrix": (upper_triangle | upper_triangle.transpose(0, 2, 1)).astype(np.int8),
        "influence_feature": flags,
        "label": rng.integers(0, 2, 11),
        "vertex_id": np.array([rng.permutation(9)[:6] for _ in range(11)]),
        "vertex_feature": np.column_stack([rng.random((9, 6)), np.full(9, 0.1)]),
    }


def write_directory(directory, arrays, embedding_text="2 3\n7 1 2 3\n0 -1 0.5 4\n"):
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    (directory / "deepwalk.emb_64").write_text(embedding_text)
    return directory


def assert_networks_match(inputs, arrays):
    np.testing.assert_array_equal(inputs.egos.nodes, arrays["vertex_id"])
    np.testing.assert_array_equal(inputs.egos.to_dense_adjacency(), arrays["adjacency_matrix"] != 0)
    np.testing.assert_array_equal(inputs.egos.active, arrays["influence_feature"][..., 0] != 0)


@pytest.mark.parametrize("dtype", ["bool", "int8", ">i4", "float64"])
@pytest.mark.parametrize("memory_order", ["C", "F"])
def test_directory_is_read_with_any_dtype_and_memory_order(tmp_path, arrays, dtype, memory_order):
    arrays["adjacency_matrix"] = arrays["adjacency_matrix"].astype(dtype, memory_order)
    assert not is_deepinf_directory(tmp_path)
    write_directory(tmp_path, arrays)
    assert is_deepinf_directory(tmp_path)

    inputs, labels = read_deepinf(tmp_path)
    assert_networks_match(inputs, arrays)
    np.testing.assert_array_equal(labels, arrays["label"])
    assert inputs.embedding.tolist() == [[-1, 0.5, 4], *[[0, 0, 0]] * 6, [1, 2, 3], [0, 0, 0]]
    varying_features = arrays["vertex_feature"][:, :6]
    standardized = (varying_features - varying_features.mean(0)) / varying_features.std(0)
    np.testing.assert_allclose(inputs.features[:, :6], standardized, atol=1e-6)
    assert not inputs.features[:, 6].any()


def test_flagged_ego_is_moved_to_the_last_slot(tmp_path, arrays):
    permuted = {name: array.copy() for name, array in arrays.items()}
    for row, order in ((2, [5, 0, 1, 2, 3, 4]), (9, [0, 1, 5, 2, 3, 4])):
        for name in ("influence_feature", "vertex_id"):
            permuted[name][row] = arrays[name][row][order]
        permuted["adjacency_matrix"][row] = arrays["adjacency_matrix"][row][order][:, order]
    inputs, _ = read_deepinf(write_directory(tmp_path, permuted))
    assert_networks_match(inputs, arrays)


def test_asymmetric_edges_self_loops_and_active_egos_are_normalized(tmp_path, arrays, caplog):
    flags = arrays["influence_feature"].copy()
    flags[:, -1, 0] = arrays["label"]
    overrides = {"adjacency_matrix": np.triu(arrays["adjacency_matrix"]) + np.eye(6), "influence_feature": flags}
    inputs, _ = read_deepinf(write_directory(tmp_path, arrays | overrides))
    assert_networks_match(inputs, arrays)
    assert "not symmetric" in caplog.text
    assert "egos as active" in caplog.text


@pytest.mark.parametrize(("size", "dim", "feature_count"), [(20, 6, 7), (70, 64, 7), (5, 0, 0)])
def test_round_trip_preserves_the_batch(tmp_path, size, dim, feature_count):
    inputs = sample_ego_inputs(24, size, dim, feature_count)
    inputs.features = (inputs.features - inputs.features.mean(0)) / inputs.features.std(0)
    labels = np.arange(24) % 3 == 0
    write_deepinf(tmp_path, inputs, labels)
    loaded_inputs, loaded_labels = read_deepinf(tmp_path)
    np.testing.assert_array_equal(loaded_labels, labels)
    for actual, expected in zip(loaded_inputs.egos, inputs.egos, strict=True):
        np.testing.assert_array_equal(actual, expected)
    torch.testing.assert_close(build_full_batch(loaded_inputs).x, build_full_batch(inputs).x)


def test_padding_is_written_as_a_valid_index_of_a_zero_row(tmp_path):
    inputs = sample_ego_inputs(24, 20, 64, 7)
    write_deepinf(tmp_path, inputs, np.zeros(24))
    vertex_ids = np.load(tmp_path / "vertex_id.npy")
    is_padding = inputs.egos.nodes < 0
    embedding_rows = np.loadtxt(tmp_path / "deepwalk.emb_64", skiprows=1)
    assert vertex_ids.min() >= 0
    assert embedding_rows[:, 0].tolist() == list(range(201))
    for table in (np.load(tmp_path / "vertex_feature.npy"), embedding_rows[:, 1:]):
        np.testing.assert_array_equal(table[vertex_ids].any(-1), ~is_padding)
    assert np.load(tmp_path / "influence_feature.npy")[..., 1].tolist() == [[0] * 19 + [1]] * 24


@pytest.mark.parametrize(
    ("name", "corrupt_array", "message"),
    [
        ("adjacency_matrix", lambda array: array[:10], r"shape \(10, 6, 6\) where \(11, 6, 6\)"),
        ("influence_feature", lambda array: array[..., 0], "shape"),
        ("influence_feature", lambda array: array * (np.arange(11) != 9)[:, None, None], "instance 9 has 0 ego flags"),
        ("label", lambda array: 2 * array - 1, "other than 0 and 1"),
        ("label", lambda array: array.astype(object), "numeric"),
        ("label", lambda array: array.astype(str), "as numbers"),
        ("vertex_id", lambda array: array + 1, "the id 9"),
        ("vertex_id", lambda array: array - 1, "the id -1"),
        ("vertex_id", lambda array: array[:0], "empty"),
        ("vertex_feature", lambda array: array * np.nan, "NaN"),
    ],
)
def test_invalid_array_error_names_the_file(tmp_path, arrays, name, corrupt_array, message):
    write_directory(tmp_path, arrays | {name: corrupt_array(arrays[name])})
    with pytest.raises(InputError, match=f"{name}.npy.*{message}"):
        read_deepinf(tmp_path)


def test_mismatched_truncated_or_missing_file_error_names_the_file(tmp_path, arrays):
    write_directory(tmp_path, arrays, embedding_text="1 2\nann 1 2\n")
    with pytest.raises(InputError, match=r"emb_64 has a vector for 'ann'"):
        read_deepinf(tmp_path)

    path = write_directory(tmp_path, arrays) / "adjacency_matrix.npy"
    for truncated_content in (path.read_bytes()[:-5], b""):
        path.write_bytes(truncated_content)
        with pytest.raises(InputError, match=r"adjacency_matrix\.npy is not a complete"):
            read_deepinf(tmp_path)

    path.unlink()
    with pytest.raises(InputError, match=r"adjacency_matrix\.npy is missing"):
        read_deepinf(tmp_path)
