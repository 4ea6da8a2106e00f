"""Compare k-means on embeddings with networkx's community detection: python -m examples.communities GRAPH GROUPS

GROUPS holds the true communities: a CSV file with the columns `user, group`, or a .mat file whose `group` is a
[users, groups] matrix. k-means is given the true group count. Normalized mutual information (NMI) is computed over
the users who belong to exactly one group.
"""

import sys

import networkx as nx
import numpy as np
import polars as pl
from scipy.io import loadmat
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

import influence
from influence.data.reading import read_graph


def read_groups(path: str) -> dict[str, str]:
    """Return the group id by user id, for the users who belong to exactly one group."""
    if path.endswith(".mat"):
        users, groups = loadmat(path)["group"].nonzero()
        table = pl.DataFrame({"user": users, "group": groups}).cast(pl.String)
    else:
        table = pl.read_csv(path, columns=["user", "group"], infer_schema=False).drop_nulls().unique()
    return dict(table.filter(pl.col("user").is_unique()).select("user", "group").rows())


def main(path: str, groups_path: str) -> None:
    """Print the community count, NMI and modularity of each method on the graph at `path`."""
    groups = read_groups(groups_path)
    ids, vectors = influence.embed(path)
    labels = KMeans(len(set(groups.values())), n_init=3, random_state=0).fit_predict(vectors)

    edges = read_graph(path, undirected=True)[1].mutual  # its users are numbered as the rows of `vectors`
    weights = edges.weight if len(edges.weight) else np.ones(len(edges.user))
    graph = nx.empty_graph(len(ids))
    graph.add_weighted_edges_from(zip(edges.rows().tolist(), edges.user.tolist(), weights.tolist(), strict=True))
    communities_by_method = {
        "k-means on vectors": [set(np.flatnonzero(labels == label).tolist()) for label in np.unique(labels)],
        "Louvain": nx.community.louvain_communities(graph, seed=0),
        "label propagation": list(nx.community.fast_label_propagation_communities(graph, weight="weight", seed=0)),
    }

    labeled_users = [user for user in graph if ids[user] in groups]
    print(f"{'':<20}{'communities':>12}{'NMI':>8}{'modularity':>12}")
    for name, communities in communities_by_method.items():
        community_by_user = {
            user: community_index for community_index, members in enumerate(communities) for user in members
        }
        predicted = [community_by_user[user] for user in labeled_users]
        nmi = normalized_mutual_info_score([groups[ids[user]] for user in labeled_users], predicted)
        print(f"{name:<20}{len(communities):>12}{nmi:>8.3f}{nx.community.modularity(graph, communities):>12.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
