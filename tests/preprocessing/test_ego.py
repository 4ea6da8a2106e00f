"""Tests of the ego network sampler and the neighborhood statistics, against Python sets and networkx.

For a (user, item, time) query, the sampler selects `size` nodes: the user (the ego, in the last slot), its active
followees (those that adopted the item by that time), and nodes visited by a random walk with restart. Unused slots
hold -1. Here `follows` is the columns (follower, followee[, start time, weight]) and `actions` is (user, item, time).
"""

import networkx as nx
import numpy as np
import pytest

from influence.data.graph import build_graph
from influence.data.log import MAX_TIME, build_log
from influence.data.queries import Queries
from influence.errors import InputError
from influence.options import EgoOptions
from influence.preprocessing.ego import EgoInputs, compute_neighborhood_statistics, sample_ego_networks
from influence.runtime import use_threads
from tests.helpers.ego_inputs import sample_ego_inputs

USER_COUNT = 150
ITEM_COUNT = 4
ACTION_COUNT = 300
QUERY_COUNT = 80
KEYS = np.random.default_rng(0).integers(0, 2**63, 10**6 + 1).astype(np.uint64)  # substitutes for the hashes of ids


def generate_dataset(seed, edge_count=700):
    """Return random follows, actions and queries. In-degrees are skewed, so that the graph has a few hubs."""
    rng = np.random.default_rng(seed)
    followees = (USER_COUNT * rng.random(edge_count) ** 3).astype(int)
    followers = rng.integers(0, USER_COUNT, edge_count)
    follows = (followers, followees, rng.integers(0, 100, edge_count), rng.random(edge_count) + 0.1)
    items = rng.choice(ITEM_COUNT, ACTION_COUNT, p=[0.7, 0.2, 0.08, 0.02])
    actions = (rng.integers(0, USER_COUNT, ACTION_COUNT), items, rng.integers(0, 100, ACTION_COUNT))
    queries = Queries.from_arrays(
        rng.integers(0, USER_COUNT, QUERY_COUNT),
        rng.integers(0, ITEM_COUNT, QUERY_COUNT),
        rng.integers(0, 110, QUERY_COUNT),
    )
    return follows, actions, queries


def sample_networks(follows, actions, queries, user_count=USER_COUNT, user_keys=KEYS, undirected=False, **options):
    graph = build_graph(user_count, *follows, undirected=undirected)
    log = build_log(user_count, ITEM_COUNT, *actions)
    return sample_ego_networks(graph, log, user_keys[:user_count], KEYS[:ITEM_COUNT], queries, **options)


def to_columns(rows):
    return tuple(np.array(column) for column in zip(*rows, strict=True))


def select_rows(columns, selection):
    return tuple(column[selection] for column in columns)


def assert_networks_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize(
    ("size", "hops", "undirected"), [(3, 2, True), (20, 1, False), (50, 2, False), (130, None, True)]
)
def test_networks_are_induced_subgraphs_at_the_query_time(size, hops, undirected, has_times):
    follows, actions, queries = generate_dataset(seed=size, edge_count=3000 if size > 64 else 700)
    edge_columns = follows if has_times else follows[:2]
    egos = sample_networks(edge_columns, actions, queries, size=size, hops=hops, undirected=undirected)
    adjacencies = egos.to_dense_adjacency()
    for index, (ego, item, query_time, _) in enumerate(zip(*queries, strict=True)):
        graph = nx.Graph() if undirected else nx.DiGraph()
        graph.add_nodes_from(range(USER_COUNT))
        graph.add_edges_from(
            (follower, followee)
            for follower, followee, start_time, _ in zip(*follows, strict=True)
            if follower != followee and (start_time <= query_time or not has_times)
        )
        undirected_graph = graph.to_undirected()
        adopters = {
            user
            for user, action_item, action_time in zip(*actions, strict=True)
            if action_item == item and action_time <= query_time and user != ego
        }
        active_followees = adopters & set(graph[ego])

        nodes = egos.nodes[index]
        node_mask = nodes >= 0
        members = set(nodes[node_mask])
        assert nodes[-1] == ego
        assert len(members) == node_mask.sum()
        assert len(active_followees & members) == min(len(active_followees), size - 1)
        assert members <= set(nx.single_source_shortest_path_length(undirected_graph, ego, hops))
        assert nx.is_connected(undirected_graph.subgraph(members))
        assert egos.active[index].tolist() == [user in adopters for user in nodes]

        adjacency = adjacencies[index]
        expected_adjacency = nx.to_numpy_array(undirected_graph, nodes[node_mask])
        np.testing.assert_array_equal(adjacency[node_mask][:, node_mask], expected_adjacency)
        assert not adjacency[~node_mask].any()
        assert not adjacency[:, ~node_mask].any()
    assert egos.active.any()
    assert (egos.nodes >= 0).all(1).any()


@pytest.mark.parametrize(("hops", "node_count"), [(1, 2), (2, 3), (4, 5), (None, 6)])
def test_walk_reaches_all_nodes_within_the_hop_limit(hops, node_count):
    path_edges = to_columns((user, user + 1) for user in range(5))
    egos = sample_networks(path_edges, to_columns([(1, 0, 0)]), Queries.from_arrays(np.array([0]), 0, 5), hops=hops)
    assert set(egos.nodes[0]) == {-1, *range(node_count)}


def test_restart_probability_one_reaches_only_neighbors_of_ego_and_active_followees():
    follows = to_columns([(0, 1), (0, 2), (1, 3), (2, 4), (3, 5)])
    queries = Queries.from_arrays(np.array([0]), 0, 5)
    egos = sample_networks(follows, to_columns([(1, 0, 0)]), queries, hops=None, restart=1)
    assert set(egos.nodes[0]) == {-1, 0, 1, 2, 3}


def test_transition_probability_is_proportional_to_edge_weight():
    star_edges = to_columns([(0, 1, 3, 1.0), (0, 2, 2, 3.0), (0, 3, 1, 6.0), (0, 4, 10**6, 90.0)])
    queries = Queries.from_arrays(np.zeros(4000), 0, np.arange(10, 4010))  # all before the last edge starts
    egos = sample_networks(star_edges, to_columns([(9, 0, 0)]), queries, size=2)
    frequencies = np.bincount(egos.nodes[:, 0], minlength=5) / 4000
    np.testing.assert_allclose(frequencies, [0, 0.1, 0.3, 0.6, 0], atol=0.025)


def test_active_followees_are_sampled_uniformly_when_they_exceed_the_size():
    star_edges = to_columns((0, followee) for followee in range(1, 9))
    actions = to_columns((followee, 0, followee) for followee in range(1, 9))
    egos = sample_networks(star_edges, actions, Queries.from_arrays(np.zeros(4000), 0, np.arange(10, 4010)), size=3)
    frequencies = np.bincount(egos.nodes[:, :2].ravel())[1:] / 4000
    np.testing.assert_allclose(frequencies, 0.25, atol=0.025)


@pytest.mark.parametrize("seed", range(4))
def test_networks_do_not_depend_on_future_events(seed):
    cutoff_time = 60
    future_item = 3  # adopted only after `cutoff_time`, so it is unknown (-1) in the truncated log
    follows, actions, queries = generate_dataset(seed)
    _, action_items, action_times = actions
    action_times[action_items == future_item] = 99
    queries = queries._replace(time=np.minimum(queries.time, cutoff_time))

    past_follows = select_rows(follows, follows[2] <= cutoff_time)
    past_actions = select_rows(actions, action_times <= cutoff_time)
    past_queries = queries._replace(item=np.where(queries.item == future_item, np.int32(-1), queries.item))
    expected = sample_networks(past_follows, past_actions, past_queries)
    assert_networks_equal(sample_networks(follows, actions, queries), expected)


@pytest.mark.parametrize(
    ("has_times", "weighted", "undirected"),
    [(True, True, False), (True, False, True), (False, True, False), (False, False, False), (True, True, True)],
)
def test_expired_edges_are_equivalent_to_removed_edges(has_times, weighted, undirected):
    edge_count = 1500
    follows, actions, queries = generate_dataset(3, edge_count)
    followers, followees, start_times, weights = follows
    log = build_log(USER_COUNT, ITEM_COUNT, *actions)
    endpoints = np.sort([followers, followees], 0) if undirected else [followers, followees]
    # A pair may have several edges, but only with different start times.
    edge_keys = [*endpoints, start_times] if has_times else endpoints
    _, unique_rows = np.unique(edge_keys, axis=1, return_index=True)
    rng = np.random.default_rng(0)
    end_times = np.where(rng.random(edge_count) < 0.5, start_times + rng.integers(40, size=edge_count), MAX_TIME)

    def sample_from_edges(rows, end, queries):
        graph = build_graph(
            USER_COUNT,
            followers[rows],
            followees[rows],
            start_times[rows] if has_times else None,
            weights[rows] if weighted else None,
            undirected=undirected,
            end=end,
        )
        return sample_ego_networks(graph, log, KEYS[:USER_COUNT], KEYS[:ITEM_COUNT], queries, size=20)

    for time in (30, 60, 100):
        queries_at_time = Queries.from_arrays(queries.user, queries.item, time)
        unexpired_rows = unique_rows[end_times[unique_rows] > time]
        expected = sample_from_edges(unexpired_rows, None, queries_at_time)
        assert_networks_equal(sample_from_edges(unique_rows, end_times[unique_rows], queries_at_time), expected)


def test_networks_do_not_depend_on_user_indices():
    follows, actions, queries = generate_dataset(5)
    expected = sample_networks(follows, actions, queries)
    # Doubling every index inserts an isolated user after each original one.
    reindexed = sample_networks(
        (2 * follows[0], 2 * follows[1], *follows[2:]),
        (2 * actions[0], *actions[1:]),
        queries._replace(user=2 * queries.user),
        user_count=2 * USER_COUNT,
        user_keys=np.repeat(KEYS[:USER_COUNT], 2),
    )
    assert_networks_equal(reindexed._replace(nodes=reindexed.nodes // 2), expected)


def test_networks_depend_on_seed_but_not_on_row_order_batch_or_thread_count():
    follows, actions, queries = generate_dataset(6)
    with use_threads(1):
        egos = sample_networks(follows, actions, queries)
    rows = np.random.default_rng(0).integers(0, QUERY_COUNT, 2000)
    reversed_follows = select_rows(follows, np.s_[::-1])
    reversed_actions = select_rows(actions, np.s_[::-1])
    with use_threads(3):
        assert_networks_equal(sample_networks(reversed_follows, reversed_actions, queries.take(rows)), egos.take(rows))
    assert (egos.nodes != sample_networks(follows, actions, queries, seed=1).nodes).any()


@pytest.mark.parametrize("size", [3, 50])
def test_masking_a_followee_clears_only_its_active_flag(size):
    follows, actions, queries = generate_dataset(7)
    expected = sample_networks(follows, actions, queries, size=size)
    assert expected.active[:, 0].any()
    expected.active[:, 0] = False
    masked_queries = queries._replace(masked_followee=expected.nodes[:, 0].copy())
    assert_networks_equal(sample_networks(follows, actions, masked_queries, size=size), expected)


def test_unknown_user_unknown_item_and_empty_queries_are_supported():
    follows, actions, _ = generate_dataset(8)
    egos = sample_networks(follows, actions, Queries.from_arrays(np.array([-1, 0]), np.array([0, -1]), 100))
    assert egos.get_node_mask().sum(1).tolist() == [1, 50]
    assert egos.nodes[:, -1].tolist() == [-1, 0]
    assert not egos.active.any()
    assert not egos.adjacency[0].any()
    assert sample_networks(follows, actions, Queries.from_arrays(np.empty(0), 0, 0)).adjacency.shape == (0, 50, 1)


def test_hub_with_a_million_edges_yields_star_networks():
    leaves = np.arange(1, 10**6 + 1)
    star_edges = (leaves, np.zeros_like(leaves))
    queries = Queries.from_arrays(np.arange(2000), 0, 5)
    egos = sample_networks(star_edges, to_columns([(0, 0, 1)]), queries, user_count=10**6 + 1, undirected=True)
    assert (egos.nodes >= 0).all()
    np.testing.assert_array_equal(egos.to_dense_adjacency().sum(2), np.where(egos.nodes == 0, 49, 1))


@pytest.mark.parametrize(("name", "value"), [("ego_size", 1), ("ego_size", 5000), ("restart", 1.5), ("hops", -1)])
def test_out_of_range_option_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        EgoOptions(**{name: value})


def test_node_without_an_embedding_row_is_rejected():
    inputs = sample_ego_inputs()
    with pytest.raises(IndexError):
        EgoInputs(inputs.egos, inputs.embedding[:5], inputs.features)


@pytest.mark.parametrize("size", [12, 70])
def test_neighborhood_statistics_match_networkx(size):
    egos = sample_ego_inputs(60, size).egos
    statistics = compute_neighborhood_statistics(egos)
    for actual, adjacency, active in zip(statistics, egos.to_dense_adjacency(), egos.active, strict=True):
        is_neighbor = adjacency[-1]
        active_subgraph = nx.from_numpy_array(adjacency).subgraph(np.flatnonzero(is_neighbor & active))
        expected = (
            len(active_subgraph),
            len(active_subgraph) / max(is_neighbor.sum(), 1),
            nx.density(active_subgraph),
            nx.number_connected_components(active_subgraph),
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
