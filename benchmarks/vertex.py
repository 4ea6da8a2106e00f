"""The seven vertex features of Slashdot's graph.

A baseline's graph is built outside the timed section, from the users who have an edge. On an undirected graph that
is not bipartite, authority and hub are the eigenvector rescaled, so the baselines compute it once. Their features
must match ours.

This is a stage of `python -m benchmarks`. Each function in `IMPLEMENTATIONS` takes the directory of the public data
(None for simulated data) and returns its metrics by name.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.ego_work import measure_min_seconds
from benchmarks.graphs import SLASHDOT, compute_user_keys, load_graph
from influence import runtime
from influence.data.graph import AdjacencyIndex
from influence.preprocessing.vertex import DAMPING, VERTEX_FEATURE_NAMES, vertex_features

TOLERANCE = 1e-4  # relative to a feature's largest value


def _to_edge_list(edges: AdjacencyIndex) -> tuple[int, np.ndarray]:
    """Return the number of non-isolated users, and each edge once as a row of two indices among those users."""
    users, endpoints = np.unique(np.column_stack([edges.rows(), edges.user]), return_inverse=True)
    return len(users), endpoints[endpoints[:, 0] < endpoints[:, 1]]


def _stack_features(*columns: Sequence[float]) -> np.ndarray:
    """Stack degree, clustering, PageRank, eigenvector centrality and coreness as `VERTEX_FEATURE_NAMES`."""
    degree, clustering, pagerank, eigenvector, coreness = map(np.array, columns)
    l1_normalized = eigenvector / eigenvector.sum()
    l2_normalized = eigenvector / np.linalg.norm(eigenvector)
    return np.column_stack([1 / degree, clustering, pagerank, l1_normalized, l1_normalized, l2_normalized, coreness])


def _verify_and_measure(edges: AdjacencyIndex, compute_features: Callable[[], np.ndarray]) -> dict[str, float]:
    """Time a baseline's `compute_features`. Exit if its result differs from ours by more than `TOLERANCE`."""
    expected = vertex_features(edges, compute_user_keys(edges))[np.diff(edges.start) > 0]
    differences = np.abs(compute_features() - expected).max(axis=0) / expected.max(axis=0)
    for name, difference in zip(VERTEX_FEATURE_NAMES, differences, strict=True):
        if not difference <= TOLERANCE:
            raise SystemExit(f"the baseline's {name} differs from ours by {difference:.3g} of its largest value")
    return {"seconds": measure_min_seconds(compute_features, 1.5), "largest_difference": differences.max()}


def measure_influence(data_directory: Path | None) -> dict[str, float]:
    edges = load_graph(data_directory, SLASHDOT)[0]
    keys = compute_user_keys(edges)
    vertex_features(edges, keys)
    return {"seconds": measure_min_seconds(lambda: vertex_features(edges, keys), 1.5)}


def measure_igraph(data_directory: Path | None) -> dict[str, float]:
    from igraph import Graph

    edges = load_graph(data_directory, SLASHDOT)[0]
    graph = Graph(*_to_edge_list(edges))

    def compute_features() -> np.ndarray:
        clustering = graph.transitivity_local_undirected(mode="zero")
        pagerank = graph.pagerank(damping=DAMPING)
        return _stack_features(graph.degree(), clustering, pagerank, graph.eigenvector_centrality(), graph.coreness())

    return _verify_and_measure(edges, compute_features)


def measure_networkit(data_directory: Path | None) -> dict[str, float]:
    from networkit import GraphFromCoo, centrality, setNumberOfThreads

    setNumberOfThreads(runtime.get_thread_count())
    edges = load_graph(data_directory, SLASHDOT)[0]
    users, endpoints = _to_edge_list(edges)
    graph = GraphFromCoo(tuple(np.ascontiguousarray(endpoints.T)), n=users)

    def compute_features() -> np.ndarray:
        measures = (
            centrality.DegreeCentrality(graph),
            centrality.LocalClusteringCoefficient(graph, turbo=True),
            centrality.PageRank(graph, damp=DAMPING),
            centrality.EigenvectorCentrality(graph),
            centrality.CoreDecomposition(graph),
        )
        return _stack_features(*(measure.run().scores() for measure in measures))

    return _verify_and_measure(edges, compute_features)


IMPLEMENTATIONS = {"influence": measure_influence, "igraph": measure_igraph, "NetworKit": measure_networkit}
