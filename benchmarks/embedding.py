"""A 128-d embedding of BlogCatalog, with its Micro-F1 from half the labels.

`python -m benchmarks.embedding DATA [IMPLEMENTATION ...]` also runs POS, and Slashdot with a tenth of its edges held
out. The baseline is the ProNE of the `nodevectors` package, with its default settings. It and our default get the
best of three runs.

This is a stage of `python -m benchmarks`. Each function in `IMPLEMENTATIONS` takes the directory of the public data
(None for simulated data) and returns its metrics by name.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.graphs import (
    BLOGCATALOG,
    POS,
    SLASHDOT,
    build_symmetric_adjacency,
    compute_user_keys,
    load_graph,
    to_sparse_matrix,
)
from influence import runtime
from influence.data.graph import AdjacencyIndex
from influence.preprocessing.embedding import embed

DIMENSION = 128
SPLIT_COUNT = 5
MAX_TEST_EDGES = 20_000


def measure_influence(data_directory: Path | None, graph_name: str = BLOGCATALOG, **options: Any) -> dict[str, float]:
    return _measure_embedding(
        data_directory,
        graph_name,
        lambda edges: partial(embed, edges, compute_user_keys(edges), dim=DIMENSION, **options),
        1 if options else 3,
    )


def measure_prone(data_directory: Path | None, graph_name: str = BLOGCATALOG) -> dict[str, float]:
    from nodevectors import ProNE

    def embed_with_prone(
        matrix: Any,
    ) -> np.ndarray:  # `fit_transform`, without its conversions of the graph and of the result
        baseline = ProNE(DIMENSION)
        vectors = baseline.pre_factorization(matrix, DIMENSION, baseline.exponent)
        return baseline.chebyshev_gaussian(matrix, vectors, DIMENSION, baseline.step, baseline.mu, baseline.theta)

    return _measure_embedding(
        data_directory, graph_name, lambda edges: partial(embed_with_prone, to_sparse_matrix(edges))
    )


def _measure_embedding(
    data_directory: Path | None,
    graph_name: str,
    create_embedder: Callable[[AdjacencyIndex], Callable[[], np.ndarray]],
    repeats: int = 3,
) -> dict[str, float]:
    """Time the function that `create_embedder` returns for the graph, and evaluate its vectors.

    The metric is Micro-F1 if the graph has labels, and otherwise the AUC on 10% held-out edges.
    """
    edges, labels = load_graph(data_directory, graph_name)
    rng = np.random.default_rng(0)
    if labels is None:
        endpoints = rng.permutation(np.column_stack([edges.rows(), edges.user])[edges.rows() < edges.user])
        held_out = endpoints[: len(endpoints) // 10]
        edges = build_symmetric_adjacency(len(edges.start) - 1, endpoints[len(endpoints) // 10 :])
    compute_embedding = create_embedder(edges)
    with threadpool_limits(runtime.get_thread_count()):
        create_embedder(load_graph(None, graph_name)[0])()  # warm-up on a simulated graph
        seconds = np.inf
        for _ in range(repeats):
            start_time = time.perf_counter()
            vectors = compute_embedding()
            seconds = min(seconds, time.perf_counter() - start_time)
    with threadpool_limits(1):
        if labels is None:
            return {"seconds": seconds, "link_auc": compute_link_auc(vectors, edges, held_out, rng)}
        return {
            "seconds": seconds,
            "micro_f1": float(np.mean([compute_micro_f1(vectors, labels, rng) for _ in range(SPLIT_COUNT)])),
        }


def compute_micro_f1(vectors: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> float:
    """Return Micro-F1 in percent for one-vs-rest logistic regression trained on a random half of the users.

    Each test user is assigned its k highest-scoring labels, where k is its true label count.
    """
    train, test = np.array_split(rng.permutation(len(labels)), 2)
    scores = np.full(labels[test].shape, -np.inf)
    for label in np.flatnonzero(labels[train].any(axis=0)):
        model = LogisticRegression(max_iter=1000).fit(vectors[train], labels[train, label])
        scores[:, label] = model.decision_function(vectors[test])
    predicted_labels = (-scores).argsort(axis=1).argsort(axis=1) < labels[test].sum(axis=1, keepdims=True)
    return 100 * f1_score(labels[test], predicted_labels, average="micro")


def compute_link_auc(
    vectors: np.ndarray, edges: AdjacencyIndex, held_out: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the AUC of a logistic regression on elementwise vector products for detecting held-out edges.

    Negatives are the same endpoints paired at random, so degree carries no signal.
    """
    test_edges = held_out[(np.diff(edges.start)[held_out] > 0).all(axis=1)][:MAX_TEST_EDGES]
    pairs = np.concatenate([test_edges, np.column_stack([test_edges[:, 0], rng.permutation(test_edges[:, 1])])])
    products = vectors[pairs[:, 0]] * vectors[pairs[:, 1]]
    is_edge = np.arange(len(pairs)) < len(test_edges)
    products /= products.std()
    model = LogisticRegression(max_iter=1000).fit(products[::2], is_edge[::2])
    return float(roc_auc_score(is_edge[1::2], model.decision_function(products[1::2])))


IMPLEMENTATIONS = {"influence": measure_influence, "ProNE": measure_prone}
VARIANTS = {
    "window=10": partial(measure_influence, window=10),
    "netmf": partial(measure_influence, method="netmf"),
    "deepwalk": partial(measure_influence, method="deepwalk"),
}

if __name__ == "__main__":
    for name in (BLOGCATALOG, POS, SLASHDOT):
        for implementation in sys.argv[2:] or IMPLEMENTATIONS:
            if (implementation, name) != ("netmf", SLASHDOT):  # NetMF's dense matrix is too large for this graph
                metrics = (IMPLEMENTATIONS | VARIANTS)[implementation](Path(sys.argv[1]), name)
                print(
                    name,
                    implementation,
                    *(f"{key} {value:.3f}" for key, value in metrics.items()),
                    sep="  ",
                    flush=True,
                )
