"""Conversion of networkx graphs with integer nodes to the library's arrays."""

import networkx as nx
import numpy as np
import polars as pl

from influence.data.graph import build_graph
from influence.data.vocabulary import Vocabulary


def build_adjacency_index(graph):
    """Return the symmetric adjacency index, weighted if `graph` is. A user's index is its rank among the nodes."""
    endpoints = np.searchsorted(sorted(graph), np.array(graph.edges, int).reshape(-1, 2))
    weights = np.array([weight for *_, weight in graph.edges(data="weight")]) if nx.is_weighted(graph) else None
    return build_graph(len(graph), *endpoints.T, weight=weights, undirected=True).mutual


def compute_user_keys(graph):
    """Return the hash of each node's id, which seeds its random stream, in ascending node order."""
    zero_padded_ids = pl.Series([f"{user:07}" for user in graph], dtype=pl.String)
    return Vocabulary(zero_padded_ids).keys
