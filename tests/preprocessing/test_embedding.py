"""Tests of the graph embeddings (NetSMF, NetMF and DeepWalk) and of the word2vec text format.

NetMF factorizes the matrix of `compute_reference_matrix`, NetSMF factorizes a sparse estimate of it from random walks,
and DeepWalk trains word2vec on random walks. `window` is the maximum number of steps between co-occurring users.
"""

import importlib.util
import sys

import networkx as nx
import numpy as np
import polars as pl
import pytest
from scipy import sparse

from influence import runtime
from influence.data.graph import build_graph
from influence.errors import InputError
from influence.preprocessing import netmf
from influence.preprocessing.deepwalk import WalkCorpus
from influence.preprocessing.embedding import average_neighbor_rows, embed
from influence.preprocessing.matrices import CsrMatrix, build_adjacency_matrix
from influence.preprocessing.netsmf import build_sampled_matrix, count_short_window_walks, count_uniform_walks
from influence.preprocessing.word2vec import read_word2vec, write_word2vec
from tests.helpers.graphs import build_adjacency_index, compute_user_keys

requires_gensim = pytest.mark.skipif(not importlib.util.find_spec("gensim"), reason="needs the deepwalk extra")
parametrize_methods = pytest.mark.parametrize(
    "options",
    [{}, {"window": 10}, {"method": "netmf"}, pytest.param({"method": "deepwalk"}, marks=requires_gensim)],
    ids=str,
)
parametrize_karate_graphs = pytest.mark.parametrize(
    "graph", [nx.karate_club_graph(), nx.Graph(list(nx.karate_club_graph().edges))], ids=["weighted", "unweighted"]
)
COMMUNITY_GRAPH = nx.planted_partition_graph(4, 50, 0.3, 0.01, seed=0)  # user u is in community u // 50


def embed_graph(graph, **options):
    return embed(build_adjacency_index(graph), compute_user_keys(graph), **options)


def build_sparse_adjacency(graph):
    _, adjacency = build_adjacency_matrix(build_adjacency_index(graph))
    return adjacency


def compute_reference_matrix(graph, window):
    """Return log(max(1, volume * mean(P^1, ..., P^window) / degree)), where P is the transition matrix."""
    adjacency = nx.to_numpy_array(graph, sorted(graph))
    degrees = adjacency.sum(axis=1)
    transition = adjacency / degrees[:, None]
    mean_transition = sum(np.linalg.matrix_power(transition, steps) for steps in range(1, window + 1)) / window
    return np.log(np.maximum(1, degrees.sum() * mean_transition / degrees))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@parametrize_karate_graphs
@pytest.mark.parametrize("window", [1, 2, 10])
def test_sampled_and_exact_matrices_match_reference(graph, window):
    expected = compute_reference_matrix(graph, window)
    adjacency = build_sparse_adjacency(graph)
    np.testing.assert_allclose(netmf.build_exact_matrix(adjacency, window), expected, atol=1e-5)
    walk_counts = 100_000 + 1000 * np.arange(len(graph))
    sampled_matrix = build_sampled_matrix(adjacency, compute_user_keys(graph), walk_counts, window)
    assert compute_relative_error(sampled_matrix.toarray(), expected) < 0.015


@pytest.mark.parametrize(("options", "tolerance"), [({"method": "netmf"}, 1e-3), ({"window": 10}, 0.15)])
def test_embedding_matches_truncated_svd(options, tolerance):
    """The embedding is U sqrt(S) up to a rotation, so its Gram matrix is U S U^T."""
    left_vectors, singular_values, _ = np.linalg.svd(compute_reference_matrix(COMMUNITY_GRAPH, 10))
    expected_gram = left_vectors[:, :4] * singular_values[:4] @ left_vectors[:, :4].T
    vectors = embed_graph(COMMUNITY_GRAPH, dim=4, **options)
    assert compute_relative_error(vectors @ vectors.T, expected_gram) < tolerance


@parametrize_karate_graphs
def test_transition_probability_is_proportional_to_edge_weight(graph):
    walks = np.array(list(WalkCorpus(build_sparse_adjacency(graph), compute_user_keys(graph))))
    transition_counts = np.zeros((len(graph), len(graph)))
    np.add.at(transition_counts, (walks[:, :-1], walks[:, 1:]), 1)
    weights = nx.to_numpy_array(graph, sorted(graph))
    expected = transition_counts.sum(axis=1, keepdims=True) * weights / weights.sum(axis=1, keepdims=True)
    assert not transition_counts[weights == 0].any()
    assert (abs(transition_counts - expected) <= 4 * np.sqrt(expected)).all()


@parametrize_methods
def test_nearest_neighbor_is_in_the_same_community(options):
    vectors = embed_graph(COMMUNITY_GRAPH, dim=8, **options)
    distance = np.linalg.norm(vectors[:, None] - vectors, axis=2) + np.diag(np.full(200, np.inf))
    assert np.mean(distance.argmin(axis=1) // 50 == np.arange(200) // 50) > 0.97


@parametrize_methods
def test_embedding_depends_on_seed_but_not_on_isolated_users_or_thread_count(options):
    if options in ({}, {"method": "netmf"}):
        user_count = 2100  # spans several blocks of 1,024 rows
    elif "window" in options:
        user_count = 600
    else:
        user_count = 150
    graph = nx.relabel_nodes(nx.barabasi_albert_graph(user_count, 3, seed=0), lambda user: 2 * user)
    with runtime.use_threads(1):
        expected = embed_graph(graph, dim=8, **options)
    assert not np.array_equal(embed_graph(graph, dim=8, seed=1, **options), expected)
    graph.add_nodes_from(range(2 * user_count))
    with runtime.use_threads(3):
        vectors = embed_graph(graph, dim=8, **options)
    np.testing.assert_array_equal(vectors[::2], expected)
    assert not vectors[1::2].any()


@parametrize_methods
@pytest.mark.parametrize(
    "graph", [nx.empty_graph(0), nx.empty_graph(3), nx.path_graph(2), nx.star_graph(20), nx.complete_graph(5)], ids=str
)
def test_degenerate_graphs_yield_finite_vectors(graph, options):
    vectors = embed_graph(graph, **options)
    assert vectors.shape == (len(graph), 64)
    assert vectors.dtype == np.float32
    assert np.isfinite(vectors).all()


def test_many_small_components_keep_vectors_finite_and_communities_separated():
    graph = nx.disjoint_union_all([COMMUNITY_GRAPH] + [nx.path_graph(2)] * 300)
    vectors = embed_graph(graph, dim=8)
    assert np.isfinite(vectors).all()
    similarity = vectors[:200] @ vectors[:200].T - 2 * np.eye(200)
    assert np.mean(similarity.argmax(axis=1) // 50 == np.arange(200) // 50) > 0.97


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**120])
def test_embedding_is_invariant_to_weight_scale(scale):
    graph = nx.karate_club_graph()
    adjacency = build_adjacency_index(graph)
    scaled_adjacency = adjacency._replace(weight=adjacency.weight * scale)
    np.testing.assert_array_equal(embed(scaled_adjacency, compute_user_keys(graph)), embed_graph(graph))


def test_invalid_options_and_missing_resources_are_rejected(monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim.models", None)
    monkeypatch.setattr(netmf, "MAX_USERS", 100)
    monkeypatch.setattr(runtime, "get_memory_limit", lambda: 100_000)
    for options, message in [
        ({"method": "line"}, "choose from"),
        ({"dim": 0}, "`dim`"),
        ({"window": 0}, "`window`"),
        ({"method": "netmf"}, "use netsmf"),
        ({"method": "deepwalk"}, r'pip install "\.\[deepwalk\]"'),
        ({}, "memory"),
    ]:
        with pytest.raises(InputError, match=message):
            embed_graph(COMMUNITY_GRAPH, **options)


@pytest.mark.parametrize("has_times", [True, False])
def test_average_neighbor_rows_uses_embedded_neighbors_at_each_query_time(has_times):
    rng = np.random.default_rng(0)
    edges = np.array(nx.gnm_random_graph(40, 90, seed=0).edges)
    start_times = rng.integers(10, size=90)
    adjacency = build_graph(40, *edges.T, start_times if has_times else None, undirected=True).mutual
    row_by_user = (rng.permutation(40) - 15).clip(-1)  # -1 for the 15 users without an embedding row
    embedding = rng.normal(size=(25, 3)).astype(np.float32)
    users = rng.integers(-1, 40, 600)
    times = rng.integers(10, size=600)
    averages = average_neighbor_rows(adjacency, users, times, row_by_user, embedding)
    for user, time, actual in zip(users, times, averages, strict=True):
        current_edges = edges[start_times <= time] if has_times else edges
        neighbors = current_edges[:, ::-1][current_edges == user]
        rows = row_by_user[neighbors]
        rows = rows[rows >= 0]
        np.testing.assert_allclose(actual, embedding[rows].sum(axis=0) / max(len(rows), 1), atol=1e-6)


@pytest.mark.parametrize("ids", [["007", "NA", "#tag", "é", '"q', "a,b"], ["one"], []])
@requires_gensim
def test_word2vec_round_trips_and_agrees_with_gensim(tmp_path, ids):
    from gensim.models import KeyedVectors

    vectors = np.random.default_rng(0).normal(size=(len(ids), 6)).astype(np.float32) ** 9
    write_word2vec(tmp_path / "original", pl.Series(ids, dtype=pl.String), vectors)
    gensim_vectors = KeyedVectors.load_word2vec_format(tmp_path / "original")
    np.testing.assert_array_equal(gensim_vectors.vectors, vectors)
    gensim_vectors.save_word2vec_format(tmp_path / "resaved")
    for file_name in ("original", "resaved"):
        loaded_ids, loaded_vectors = read_word2vec(tmp_path / file_name)
        assert loaded_ids.to_list() == ids
        np.testing.assert_array_equal(loaded_vectors, vectors, strict=True)


def test_word2vec_reader_accepts_trailing_spaces_tabs_and_blank_lines(tmp_path):
    (tmp_path / "v").write_bytes(b"2 2\r\na 1 2e-1 \r\n\r\nb\t-3\t4")
    ids, vectors = read_word2vec(tmp_path / "v")
    assert ids.to_list() == ["a", "b"]
    np.testing.assert_allclose(vectors, [[1, 0.2], [-3, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"1 2\na \xff\xfe", "cannot be read"),
        (b"", "does not start"),
        (b"a 1 2\n", "does not start"),
        (b"2 2\na 1 2\n\nb 1\n", "line 4 does not hold"),
        (b"1 2\na 1 x\n", "line 2 .* not a finite"),
        (b"1 2\na 1 nan\n", "line 2 .* not a finite"),
        (b"2 1\na 1\na 2\n", "line 3 repeats"),
        (b"3 1\na 1\n", "declares 3"),
    ],
)
def test_invalid_word2vec_file_error_names_the_file_and_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "v.emb").write_bytes(content)
    with pytest.raises(InputError, match=rf"v\.emb.*{message}"):
        read_word2vec(tmp_path / "v.emb")


def test_word2vec_writer_rejects_ids_with_spaces(tmp_path):
    with pytest.raises(InputError, match="'a b'"):
        write_word2vec(tmp_path / "v", pl.Series(["a b"]), np.ones((1, 2)))
    assert not (tmp_path / "v").exists()


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("column_count", [1, 7, 80])
def test_sparse_dense_product_matches_scipy(weighted, column_count):
    scipy_matrix = sparse.random_array((600, 600), density=0.01, format="csr", dtype=np.float32, rng=0)
    dense = np.random.default_rng(0).normal(size=(600, column_count)).astype(np.float32)
    values = scipy_matrix.data if weighted else scipy_matrix.data[:0]  # no values means that all entries are 1
    matrix = CsrMatrix(scipy_matrix.indptr.astype(np.int64), scipy_matrix.indices, values)
    expected = (scipy_matrix if weighted else scipy_matrix > 0) @ dense
    np.testing.assert_allclose(matrix.multiply_dense(dense), expected, atol=1e-5)


def test_walk_counts_are_bounded_for_a_graph_with_a_hub():
    adjacency = build_sparse_adjacency(nx.star_graph(70_000))
    walk_counts = count_short_window_walks(adjacency)
    assert walk_counts.min() >= 32
    assert walk_counts.max() < 20_000
    assert walk_counts.mean() <= 65
    window = 10
    assert count_uniform_walks(adjacency, window).sum() * window == pytest.approx(2**27, rel=0.03)
