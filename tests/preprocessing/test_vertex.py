"""Tests of the per-user structural features (centralities, clustering and core number), against networkx."""

import networkx as nx
import numpy as np
import pytest

from influence import runtime
from influence.errors import InputError
from influence.preprocessing import vertex
from influence.preprocessing.vertex import VERTEX_FEATURE_NAMES, vertex_features
from tests.helpers.graphs import build_adjacency_index, compute_user_keys

GRAPHS = {
    "heavy-tailed": nx.powerlaw_cluster_graph(600, 4, 0.5, seed=1),
    "weighted": nx.karate_club_graph(),
    "disconnected": nx.disjoint_union_all([nx.karate_club_graph(), nx.complete_graph(4), nx.path_graph(3)]),
    "identical components": nx.disjoint_union_all([nx.wheel_graph(6)] * 3),
    "bipartite": nx.bipartite.random_graph(12, 40, 0.3, seed=2),
    "star": nx.star_graph(9),
    "path": nx.path_graph(60),
    "regular": nx.cycle_graph(8),
    "single edge": nx.path_graph(2),
    "isolated users": nx.gnm_random_graph(120, 110, seed=3),
}


def compute_features(graph):
    return vertex_features(build_adjacency_index(graph), compute_user_keys(graph))


@pytest.mark.parametrize("graph_name", GRAPHS)
def test_features_match_networkx(graph_name):
    graph = nx.Graph(list(GRAPHS[graph_name].edges))  # drops the weights and the isolated users
    adjacency = nx.to_numpy_array(graph)
    hub = np.ones(len(graph))
    for _ in range(5000):  # Kleinberg's iteration: nx.hits is arbitrary where the top singular value is repeated
        authority = adjacency @ hub / (adjacency @ hub).sum()
        hub = adjacency @ authority / (adjacency @ authority).sum()
    columns = [
        {user: 1 / degree for user, degree in graph.degree},
        nx.clustering(graph),
        nx.pagerank(graph, tol=1e-13, max_iter=1000),
        dict(zip(graph, authority, strict=True)),
        dict(zip(graph, hub, strict=True)),
        nx.eigenvector_centrality(graph, tol=1e-12, max_iter=100_000),
        nx.core_number(graph),
    ]
    expected = [[column.get(user, 0) for column in columns] for user in sorted(GRAPHS[graph_name])]
    np.testing.assert_allclose(compute_features(GRAPHS[graph_name]), expected, rtol=1e-4, atol=1e-6)


def test_hub_and_authority_match_networkx_where_they_are_unique():
    graph = GRAPHS["heavy-tailed"]
    for name, expected in zip(("hub", "authority"), nx.hits(graph), strict=True):
        actual = compute_features(graph)[:, VERTEX_FEATURE_NAMES.index(name)]
        np.testing.assert_allclose(actual, list(expected.values()), rtol=1e-4)


def test_graph_without_edges_has_zero_features():
    np.testing.assert_array_equal(compute_features(nx.empty_graph(3)), np.zeros((3, 7), np.float32), strict=True)


def test_features_do_not_depend_on_isolated_users_or_thread_count():
    graph = nx.relabel_nodes(nx.powerlaw_cluster_graph(4000, 4, 0.5, seed=1), lambda user: 2 * user)
    with runtime.use_threads(1):
        expected = compute_features(graph)
    graph.add_nodes_from(range(8000))
    with runtime.use_threads(3):
        np.testing.assert_array_equal(compute_features(graph)[::2], expected)


def test_sampled_clustering_is_unbiased_and_exact_for_low_degrees(monkeypatch):
    graph = nx.random_geometric_graph(900, 0.17, seed=0)
    clustering_column = 1
    exact = compute_features(graph)[:, clustering_column]
    monkeypatch.setattr(vertex, "MAX_EXACT_LOOKUPS", 0)
    relative_error = compute_features(graph)[:, clustering_column] / exact - 1
    has_low_degree = np.array([degree <= vertex.SAMPLED_NEIGHBOR_COUNT for _, degree in graph.degree])
    assert has_low_degree.any()
    assert not relative_error[has_low_degree].any()
    assert 0 < relative_error[~has_low_degree].std() < 0.08
    assert abs(relative_error[~has_low_degree].mean()) < 0.01


def test_graph_exceeding_the_memory_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(runtime, "get_memory_limit", lambda: 100)
    with pytest.raises(InputError, match="memory"):
        compute_features(GRAPHS["star"])
