"""Compare folded-in embeddings with recomputed ones: python -m examples.new_users GRAPH GROUPS

Fold-in computes vectors for new users from an existing embedding. A random fraction of the users is treated as new.
A classifier is trained on the vectors and groups of the existing users, and evaluated on the new users. GROUPS has
the format described in examples/communities.py.
"""

import sys

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import influence
from examples.communities import read_groups
from influence.data.reading import read_graph


def compute_accuracy(embedding: tuple[np.ndarray, np.ndarray], group: np.ndarray, is_new: np.ndarray) -> float:
    """Fit a classifier of `group` on the existing users, and return its accuracy on the new users.

    `embedding` is (ids, vectors). An empty string in `group` marks an unlabeled user.
    """
    ids, vectors = embedding
    vectors = vectors[np.argsort(ids.astype(int))]  # a matrix's ids are its row numbers, as text
    train = (group != "") & ~is_new
    test = (group != "") & is_new
    return LogisticRegression(max_iter=500).fit(vectors[train], group[train]).score(vectors[test], group[test])


def main(path: str, groups_path: str) -> None:
    """Print the accuracy of fold-in, of a full embedding and of the majority class, by fraction of new users."""
    users, graph = read_graph(path, undirected=True)
    edges = graph.mutual
    groups = read_groups(groups_path)
    weights = edges.weight if len(edges.weight) else np.ones(len(edges.user))
    arrival_order = np.random.default_rng(0).permutation(len(users))
    matrix = sparse.csr_array((weights, edges.user, edges.start), shape=(len(users), len(users)))[arrival_order][
        :, arrival_order
    ]
    group = np.array([groups.get(user, "") for user in users.ids])[arrival_order]
    full_embedding = influence.embed(matrix)

    print(f"{'new users':<10}{'folded in':>11}{'afresh':>8}{'commonest group':>17}")
    for new_fraction in (0.1, 0.3, 0.5):
        existing_count = round(len(users) * (1 - new_fraction))
        is_new = np.arange(len(users)) >= existing_count
        folded_embedding = influence.embed(matrix, embedding=influence.embed(matrix[:existing_count, :existing_count]))
        group_sizes = np.unique_counts(group[is_new & (group != "")]).counts
        accuracies = (
            compute_accuracy(folded_embedding, group, is_new),
            compute_accuracy(full_embedding, group, is_new),
            group_sizes.max() / group_sizes.sum(),
        )
        print("{:<10.0%}{:>11.3f}{:>8.3f}{:>17.3f}".format(new_fraction, *accuracies))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
