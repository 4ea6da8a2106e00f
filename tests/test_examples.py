"""Tests that the examples recover the structure of a planted-partition graph, and find none in a random graph."""

import re

import networkx as nx
import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from examples import communities, link_prediction, new_users

GROUP_COUNT = 6
GROUP_SIZE = 40


def write_planted_graph(directory, within_probability, between_probability):
    """Write a planted-partition graph and its groups as CSV files, and return both paths."""
    graph = nx.planted_partition_graph(GROUP_COUNT, GROUP_SIZE, within_probability, between_probability, seed=0)
    (directory / "edges.csv").write_text("follower,followee\n" + "".join(f"u{a},u{b}\n" for a, b in graph.edges))
    (directory / "groups.csv").write_text(
        "user,group\n" + "".join(f"u{user},g{user // GROUP_SIZE}\n" for user in graph)
    )
    return str(directory / "edges.csv"), str(directory / "groups.csv")


def parse_output(capsys):
    """Return the numbers of the printed table by row name."""
    rows = (re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()[1:])
    return {name: [float(cell) for cell in cells] for name, *cells in rows}


def test_links_are_predicted_inside_planted_groups(tmp_path, capsys):
    link_prediction.main(write_planted_graph(tmp_path, 0.4, 0.005)[0])
    auc = parse_output(capsys)
    assert min(auc["vectors (cosine)"] + auc["Adamic-Adar"] + auc["both rules and vectors"]) > 0.85
    assert max(auc["preferential attachment"]) < 0.6


def test_held_out_edges_do_not_leak_into_any_score(tmp_path, capsys):
    link_prediction.main(write_planted_graph(tmp_path, 0.08, 0.08)[0])
    auc = parse_output(capsys)
    assert len(auc) == 5 and np.max(list(auc.values())) < 0.6


def test_planted_communities_are_found(tmp_path, capsys):
    communities.main(*write_planted_graph(tmp_path, 0.4, 0.005))
    metrics = parse_output(capsys)
    for name in ("k-means on vectors", "Louvain"):
        count, nmi, modularity = metrics[name]
        assert count == GROUP_COUNT and nmi > 0.95 and modularity == pytest.approx(0.94 - 1 / GROUP_COUNT, abs=0.03)


def test_a_random_graph_shows_no_groups(tmp_path, capsys):
    communities.main(*write_planted_graph(tmp_path, 0.08, 0.08))
    assert parse_output(capsys)["k-means on vectors"][1] < 0.1


def test_only_users_in_one_group_are_labeled(tmp_path):
    savemat(tmp_path / "g.mat", {"group": sparse.csc_array([[0, 1.0], [1, 1], [0, 0], [1, 0]])})
    assert communities.read_groups(str(tmp_path / "g.mat")) == {"0": "1", "3": "0"}


def test_folded_in_users_are_classified_correctly(tmp_path, capsys):
    new_users.main(*write_planted_graph(tmp_path, 0.4, 0.005))
    folded, fresh, majority_accuracy = parse_output(capsys)["30%"]
    assert min(folded, fresh) > 0.95 and majority_accuracy < 0.35
