"""Compare embeddings with heuristics on link prediction: python -m examples.link_prediction GRAPH

10% of the edges are held out before anything is computed. Each score is evaluated by its AUC for separating them
from equally many unconnected pairs. Edge directions and weights are ignored.
"""

import sys

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import influence
from influence.data.reading import read_graph


def sample_non_edges(edges: np.ndarray, endpoints: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw up to `count` pairs of `endpoints` that are not in `edges`, as rows with the lower user index first."""
    pairs = np.sort(rng.choice(endpoints, (10 * count, 2)))
    user_count = endpoints.max() + 1
    is_connected = np.isin(pairs[:, 0] * user_count + pairs[:, 1], edges[:, 0] * user_count + edges[:, 1])
    return pairs[~is_connected & (pairs[:, 0] != pairs[:, 1])][:count]


def compute_aucs(
    adjacency: sparse.csr_array, vectors: np.ndarray, held_out: np.ndarray, non_edges: np.ndarray
) -> dict[str, float]:
    """Return the AUC of each score on half of the pairs. The other half trains the regressions that combine scores."""
    source, target = np.concatenate([held_out, non_edges]).T
    is_edge = np.arange(len(source)) < len(held_out)
    degree = adjacency.sum(axis=1)
    cosine = (vectors[source] * vectors[target]).sum(axis=1)  # the vectors have length 1
    adamic_adar = np.log1p(adjacency[source].multiply(adjacency[target]) @ (1 / np.log(np.maximum(degree, 2))))
    attachment = np.log1p(degree[source] * degree[target])
    scores = {"vectors (cosine)": cosine, "Adamic-Adar": adamic_adar, "preferential attachment": attachment}

    train, test = train_test_split(np.arange(len(source)), test_size=0.5, stratify=is_edge, random_state=0)
    heuristics = [adamic_adar, attachment]
    for name, columns in {"both rules": heuristics, "both rules and vectors": [*heuristics, cosine]}.items():
        features = np.column_stack(columns)
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(features[train], is_edge[train])
        scores[name] = model.decision_function(features)
    return {name: roc_auc_score(is_edge[test], score[test]) for name, score in scores.items()}


def main(path: str) -> None:
    """Hold out 10% of the edges of the graph at `path`, embed the rest, and print the AUCs."""
    users, graph = read_graph(path, undirected=True)
    rng = np.random.default_rng(0)
    edges = np.column_stack([graph.mutual.rows(), graph.mutual.user]).astype(np.int64)
    edges = rng.permutation(edges[edges[:, 0] < edges[:, 1]])
    held_out, training_edges = np.split(edges, [len(edges) // 10])
    adjacency = sparse.csr_array(
        (np.ones(len(training_edges), np.float32), training_edges.T), shape=(len(users), len(users))
    )
    adjacency = adjacency + adjacency.T

    ids, vectors = influence.embed(adjacency)
    vectors = vectors[np.argsort(ids.astype(int))]  # a matrix's ids are its row numbers, as text

    # Degree alone separates edges from uniform pairs. Sampling pairs in proportion to degree removes that signal.
    uniform_aucs, degree_aucs = (
        compute_aucs(adjacency, vectors, held_out, sample_non_edges(edges, endpoints, len(held_out), rng))
        for endpoints in (np.arange(len(users)), edges.ravel())
    )
    print(f"{'AUC against pairs drawn':<26}{'uniformly':>11}{'by degree':>11}")
    for name in uniform_aucs:
        print(f"{name:<26}{uniform_aucs[name]:>11.3f}{degree_aucs[name]:>11.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
