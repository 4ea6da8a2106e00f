"""Indexed tables as plain Python values and dense arrays, for comparison."""

import numpy as np

from influence.data.log import MAX_TIME

SIDES = ("followees", "followers")


def to_dense_times(tables):
    """Return the edge start times [follower, followee] and adoption times [user, item], with MAX_TIME for none."""
    edges = tables.graph.followees
    log = tables.log
    user_count = len(tables.users)
    edge_times = np.full((user_count, user_count), MAX_TIME)
    adoption_times = np.full((user_count, len(tables.items)), MAX_TIME)
    edge_times[edges.rows(), edges.user] = edges.time
    adoption_times[log.user, log.item] = log.time
    return edge_times, adoption_times


def list_graph_edges(users, graph):
    return set(zip(users.ids.gather(graph.followees.rows()), users.ids.gather(graph.followees.user), strict=True))


def list_edges(tables):
    return list_graph_edges(tables.users, tables.graph)


def list_adoptions(tables):
    """Return (user id, item id, time in seconds) for each adoption, in time order."""
    log = tables.log
    return list(zip(tables.users.ids.gather(log.user), tables.items.ids.gather(log.item), log.time / 1e6, strict=True))


def assert_tables_equal(actual, expected):
    actual, expected = actual.compact(), expected.compact()
    assert actual.users.ids.equals(expected.users.ids) and actual.items.ids.equals(expected.items.ids)
    assert actual.graph.relations == expected.graph.relations and actual.fingerprint == expected.fingerprint
    assert actual.users.keys.tolist() == expected.users.keys.tolist()
    for actual_part, expected_part in (
        (actual.log, expected.log),
        (actual.events, expected.events),
        *((getattr(actual.graph, direction), getattr(expected.graph, direction)) for direction in SIDES),
    ):
        for name in actual_part._fields:
            np.testing.assert_array_equal(getattr(actual_part, name), getattr(expected_part, name), name, strict=True)
    for actual_part, expected_part in (
        (actual.user_attributes, expected.user_attributes),
        (actual.item_attributes, expected.item_attributes),
    ):
        assert actual_part is expected_part or (
            actual_part.frame.equals(expected_part.frame) and np.array_equal(actual_part.offsets, expected_part.offsets)
        )
