"""Tests of reading and writing embedding files in every format, and of fold-in.

An embedding is a pair of user ids and float32 vectors. Fold-in extends a saved embedding without retraining: each new
user gets the mean vector of its already embedded neighbors.
"""

import gzip
import io

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest

import influence
from influence import InputError
from influence.preprocessing import vectors as vectors_module
from influence.preprocessing.vectors import VECTOR_SUFFIXES, read_vectors, write_vectors

IDS = ["007", "7", "=x"]  # two are equal as numbers, and spreadsheets parse the third as a formula
VECTORS = np.array([[0.5, -1.25], [0.125, 2], [-3, 0.001]], np.float32)
KARATE_EDGES = [(f"u{source}", f"u{target}") for source, target in nx.karate_club_graph().edges]


def assert_embedding_equal(actual, expected_ids, expected_vectors):
    """Assert that the (ids, vectors) pair `actual` has the expected ids and bitwise equal float32 vectors."""
    ids, vectors = actual
    assert list(ids) == list(expected_ids)
    assert vectors.dtype == np.float32
    assert vectors.shape == expected_vectors.shape
    assert vectors.tobytes() == expected_vectors.tobytes()


def write_file(path, content):
    """Write a data frame as Parquet, a dict as .npz, or text or bytes verbatim, and return `path`."""
    if isinstance(content, pl.DataFrame):
        content.write_parquet(path)
    elif isinstance(content, dict):
        np.savez(path, **content)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("suffix", [*VECTOR_SUFFIXES, ".CSV"])
def test_round_trip_is_exact_in_every_format(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(vectors_module, "BLOCK_VALUES", 40)
    ids = [*IDS, "'=x", "-5", "+1", "@a", "NA", "#tag", "é", '"q', "a,b", "a;b", "user", "1.5"]
    ids += [] if suffix in vectors_module.WORD2VEC_SUFFIXES else ["a b", " padded", "two\nlines"]
    vectors = np.random.default_rng(0).normal(size=(len(ids), 12)).astype(np.float32) ** 9
    vectors[0, 0] = -0.0
    write_vectors(tmp_path / f"v{suffix}", pl.Series(ids), vectors)
    assert_embedding_equal(read_vectors(tmp_path / f"v{suffix}"), ids, vectors)


def test_written_files_are_readable_by_other_libraries(tmp_path):
    for name in ("v.csv", "v.tsv.gz", "v.parquet", "v.vec", "v.npz"):
        write_vectors(tmp_path / name, pl.Series(IDS), VECTORS)
    expected_csv = "user,v0,v1\n007,0.5,-1.25\n7,0.125,2.0\n'=x,-3.0,0.001\n"
    assert (tmp_path / "v.csv").read_text() == expected_csv
    assert gzip.decompress((tmp_path / "v.tsv.gz").read_bytes()).decode() == expected_csv.replace(",", "\t")
    assert (tmp_path / "v.vec").read_text() == "3 2\n007 0.5 -1.25\n7 0.125 2.0\n=x -3.0 0.001\n"
    frame = pd.read_parquet(tmp_path / "v.parquet")
    assert_embedding_equal((frame["user"], frame[["v0", "v1"]].to_numpy()), IDS, VECTORS)
    with np.load(tmp_path / "v.npz") as arrays:
        assert_embedding_equal((arrays["ids"], arrays["vectors"]), IDS, VECTORS)


def test_failed_write_preserves_the_existing_file(tmp_path, monkeypatch):
    def write_partially_and_fail(path, *_):
        path.write_text("partial")
        raise OSError

    monkeypatch.setattr(vectors_module, "write_word2vec", write_partially_and_fail)
    with pytest.raises(OSError):
        write_vectors(write_file(tmp_path / "v.txt", "original"), pl.Series(IDS), VECTORS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def to_parquet_bytes(pandas_frame):
    buffer = io.BytesIO()
    pandas_frame.to_parquet(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.csv", "\ufeffUser;x;y\r\n007;0,5;-1,25\r\n7;0,125;2\r\n;;\r\n'=x;-3;1,0E-03\r\n"),
        ("v.csv", "My vectors,,\n\nv10,id,v2\n-1.25,007,0.5\n2,7,0.125\n0.001,=x,-3\n"),
        ("v.csv", pd.DataFrame(VECTORS, IDS).to_csv()),
        ("v.tsv", pd.DataFrame(VECTORS, IDS).to_csv(sep="\t")),
        ("v.csv", pd.DataFrame(VECTORS).assign(user=IDS).to_csv()),
        ("v.parquet", to_parquet_bytes(pd.DataFrame(VECTORS, IDS, ["a", "b"]))),
        ("v.parquet", to_parquet_bytes(pd.DataFrame({"vector": list(VECTORS)}, IDS))),
        ("v.parquet", pl.DataFrame({"node": IDS, "degree": [1, 2, 3], "vector": VECTORS})),
        ("v.parquet", pl.DataFrame({"vector": VECTORS.tolist(), "id": pl.Series(IDS, dtype=pl.Categorical)})),
        ("v.npz", {"ids": np.array(IDS, "S"), "vectors": VECTORS.astype(np.float64)}),
        ("deepwalk.emb_64", "3 2\n007 0.5 -1.25\n7 0.125 2\n=x -3 1e-3\n"),
    ],
    ids=lambda value: value if str(value).startswith(("v.", "deep")) else "",
)
def test_files_exported_by_spreadsheets_and_other_libraries_are_read(tmp_path, name, content):
    assert_embedding_equal(read_vectors(write_file(tmp_path / name, content)), IDS, VECTORS)


@pytest.mark.parametrize("ids", [[12, 2**53 + 1, -3], [12.0, 5.0, 3.0]])
def test_numeric_ids_are_converted_to_integer_strings(tmp_path, ids):
    frame = pl.DataFrame({"user": ids, "x": VECTORS[:, 0], "y": VECTORS[:, 1]})
    contents = {"v.parquet": frame, "v.csv": frame.write_csv(), "v.npz": {"ids": ids, "vectors": VECTORS}}
    for name, content in contents.items():
        assert_embedding_equal(
            read_vectors(write_file(tmp_path / name, content)), [str(int(user)) for user in ids], VECTORS
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.csv", "", "holds no vectors"),
        ("v.csv", "user,v0\n", "holds no vectors"),
        ("v.txt", "0 4\n", "holds no vectors"),
        ("v.csv", "a,0.5,1.5\nuser,0.5,1.5\nb,2.5,1.5\n", "no header"),
        ("v.csv", "0,1\n0.5,1.5\n", "no header"),
        ("v.csv", "1 2\na 0.5 1\n", "word2vec's text, end its name in .txt"),
        ("v.csv", "user,v0\na,1\nb,x\n", "line 3: column v0 'x' is not a number"),
        ("v.csv", "user,v0,v1\na,1,2\nb,1\n", "line 3: column v1 is empty"),
        ("v.csv", "user,v0\na,nan\n", "line 2: .* not a finite"),
        ("v.csv", "user,v0\na,1e39\n", "line 2: .* not a finite"),
        ("v.csv", "user,v0\na,1\n\nb,1\na,1\n", "line 5: user 'a' repeats"),
        ("v.csv", "user,v0\n,1\n", "line 2: user is empty"),
        ("v.csv", "user,v0\n1.23457E+18,1\n", "rounded number"),
        ("v.csv", "user,v0,V0\na,1,2\n", "two columns named 'v0'"),
        ("v.csv", "user,v0,,v2\na,1,2,3\n", "no name for column 3"),
        ("v.csv", "user,v0,v1,cluster\na,1,2,3\n", "'cluster' beside"),
        ("v.csv", ",account,0,1\n0,517,0.5,1.5\n", "'account' beside"),
        ("v.parquet", "user,v0\na,1\n", "cannot be read as Parquet"),
        ("v.parquet", pl.DataFrame({"v0": [0.5], "v1": [1.5]}), "no column of ids"),
        ("v.parquet", pl.DataFrame({"user": ["a"]}), "holds no vectors"),
        ("v.parquet", pl.DataFrame({"user": ["a", "b"], "v": [[1, 2], [1]]}), "row 2: the length '1'"),
        ("v.parquet", pl.DataFrame({"user": ["a", "b"], "v": [None, [1]]}), "row 1: v is empty"),
        ("v.parquet", pl.DataFrame({"user": ["a"], "v": [[1, None]]}), "row 1: column v1 is empty"),
        ("v.parquet", pl.DataFrame({"user": ["a"], "v": [[1]], "w": [[1]]}), "one column of lists"),
        ("v.npz", "text", "cannot be read as plain arrays"),
        ("v.npz", {"ids": np.array(IDS, object), "vectors": VECTORS}, "cannot be read as plain arrays"),
        ("v.npz", {"arr_0": VECTORS}, "holds arr_0"),
        ("v.npz", {"ids": IDS[:2], "vectors": VECTORS}, r"2 ids, and vectors of shape \(3, 2\)"),
        ("v.npz", {"ids": ["a", "b", "a"], "vectors": VECTORS}, "row 3: user 'a' repeats"),
        ("v.npz", {"ids": IDS, "vectors": VECTORS * np.inf}, "row 1: .* not a finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_file_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_vectors(write_file(tmp_path / name, content))


def test_fold_in_propagates_neighbor_means_in_breadth_first_order(caplog):
    saved_ids = ["removed", "b", "a", "zero"]
    saved_vectors = np.array([[9, 9], [0, 4], [2, 0], [0, 0]], np.float32)
    edges = [("n1", "a"), ("b", "n1"), ("n2", "a"), ("n1", "n2"), ("m", "n1"), ("m", "n2"), ("far", "m")]
    edges += [("n2", "zero"), ("x", "y")]
    actual = influence.embed(edges, embedding=(saved_ids, saved_vectors))
    new_vectors = {"far": [1.5, 1], "m": [1.5, 1], "n1": [1, 2], "n2": [2, 0], "x": [0, 0], "y": [0, 0]}
    expected_vectors = np.vstack([saved_vectors, np.float32(list(new_vectors.values()))])
    assert_embedding_equal(actual, [*saved_ids, *new_vectors], expected_vectors)
    assert "3 users with edges have zero vectors" in caplog.text


def test_fold_in_normalizes_new_vectors_if_saved_vectors_have_unit_norm():
    saved_embedding = (["a", "b", "c", "zero"], [[1, 0], [0, 1], [-1, 0], [0, 0]])
    edges = [("n", "a"), ("n", "b"), ("zero_mean", "a"), ("zero_mean", "c")]
    _, vectors = influence.embed(edges, embedding=saved_embedding)
    np.testing.assert_allclose(vectors[4:], [[0.5**0.5, 0.5**0.5], [0, 0]], rtol=1e-6)


def test_fold_in_ignores_expired_edges():
    edges = {"follower": ["n", "n", "a"], "followee": ["a", "b", "b"], "time": ["2020-01-01"] * 3}
    _, vectors = influence.embed(edges | {"end": [None, "2021-01-01", None]}, embedding=(["a", "b"], [[2], [4]]))
    assert vectors.tolist() == [[2], [4], [2]]


def test_cli_fold_in_matches_python_api(cli, tmp_path):
    saved_path = tmp_path / "saved.parquet"
    extended_path = tmp_path / "extended.csv"
    saved_embedding = influence.embed(KARATE_EDGES, dim=4, out=saved_path)
    updated_edges = pl.DataFrame([*KARATE_EDGES[20:], ("new", "u3")], ["follower", "followee"], orient="row")
    follows_path = write_file(tmp_path / "follows.parquet", updated_edges)
    result = cli("embed", "--follows", follows_path, "--embedding", saved_path, "--out", extended_path)
    assert result.code == 0

    extended_embedding = influence.embed(updated_edges, embedding=saved_embedding)
    assert_embedding_equal(read_vectors(extended_path), *extended_embedding)
    saved_ids, saved_vectors = saved_embedding
    extended_ids, extended_vectors = extended_embedding
    assert_embedding_equal((extended_ids[:-1], extended_vectors[:-1]), saved_ids, saved_vectors)
    np.testing.assert_allclose(extended_vectors[-1:], saved_vectors[saved_ids == "u3"], atol=1e-6)
    assert_embedding_equal(
        influence.embed(updated_edges, embedding=extended_embedding), *extended_embedding
    )  # idempotent


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "v.xlsx"}, "does not name a format"),
        ({"out": "v"}, "does not name a format"),
        ({"window": 0}, "`window` is 0"),
        ({"embedding": "v.csv", "method": "netsmf"}, "`method` would be ignored"),
        ({"embedding": "v.csv", "dim": 64}, "`dim` would be ignored"),
        ({"embedding": "v.csv", "window": 10}, "`window` would be ignored"),
        ({"embedding": "v.csv", "seed": 0}, "`seed` would be ignored"),
        ({"embedding": "v.csv", "out": "v.csv"}, "also an input"),
        ({"embedding": "absent.csv"}, "absent.csv is not a file"),
        ({"embedding": "netmf"}, "give `method='netmf'`"),
        ({"embedding": VECTORS}, "a pair of ids and vectors"),
        ({"embedding": (VECTORS, IDS)}, "a row of numbers for each id"),
        ({"embedding": (IDS, [[1], [1, 2], [3]])}, "vectors of one length"),
    ],
)
def test_invalid_options_are_rejected_before_the_graph_is_read(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "v.csv", "user,v0\na,1\n")
    with pytest.raises(InputError, match=message):
        influence.embed("no-such-graph.csv", **options)


def test_embedding_without_matching_ids_is_rejected():
    with pytest.raises(InputError, match="only 0 ids"):
        influence.embed(KARATE_EDGES, embedding=(IDS, VECTORS))


def test_ids_invalid_in_word2vec_format_are_rejected_before_embedding(tmp_path, monkeypatch):
    monkeypatch.setattr("influence.preprocessing.embedding.embed", None)
    with pytest.raises(InputError, match=rf"{tmp_path}/v\.txt.*'a b'"):
        influence.embed([("a b", "c")], out=tmp_path / "v.txt")
