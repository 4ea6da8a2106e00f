"""Tests of the graph, log and vocabulary indexes against plain Python reference implementations."""

import numpy as np
import polars as pl
import pytest

from influence.data import graph as graph_module
from influence.data.graph import MIN_TIME, build_graph
from influence.data.log import MAX_TIME, build_log
from influence.data.vocabulary import Vocabulary
from influence.io.ids import IdColumn

USER_COUNT = 12


def assert_adjacency_equal(adjacency, rows, has_column):
    """`rows` are (row, other, time, weight, relation); `has_column` says which of the last three the graph has."""
    expected_edges = {}
    for row, other, *attributes in sorted(rows, key=lambda edge: (edge[2], -edge[3], edge[4])):
        if row != other:
            expected_edges.setdefault((row, other), attributes)
    pairs = sorted(expected_edges)
    assert list(zip(adjacency.rows(), adjacency.user, strict=True)) == pairs
    for k, column in enumerate((adjacency.time, adjacency.weight, adjacency.relation)):
        assert column.tolist() == ([expected_edges[pair][k] for pair in pairs] if has_column[k] else [])
    assert [column.dtype.str[1:] for column in adjacency[:8]] == ["i8", "i4", "i8", "f4", "i2", "i4", "i8", "V32"]
    if has_column[0]:
        oldest = sorted((row, expected_edges[row, other][0], other) for row, other in pairs)
        others = adjacency.user[adjacency.start[adjacency.rows()] + adjacency.time_order]
        assert list(zip(adjacency.rows(), adjacency.sorted_time, others, strict=True)) == oldest


@pytest.mark.parametrize("seed", range(48))
def test_graph_matches_reference(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    count = seed * 5
    has_column = [seed & bit for bit in (1, 2, 4)]
    undirected = bool(seed & 8)
    monkeypatch.setattr(graph_module, "MIN_PARTITION_EDGES", 10 if seed % 3 else 10**6)
    endpoints = rng.integers(0, USER_COUNT, (2, count)) ** 2 // USER_COUNT
    columns = [rng.choice(values, count) for values in ([MIN_TIME, 1, 2, 3], [1, 2], [-1, 0, 1])]
    graph = build_graph(
        USER_COUNT,
        *endpoints,
        *(column if is_present else None for column, is_present in zip(columns, has_column, strict=True)),
        (),
        undirected,
    )
    rows = list(
        zip(
            *endpoints,
            *(column if is_present else 0 * column for column, is_present in zip(columns, has_column, strict=True)),
            strict=True,
        )
    )
    reversed_rows = [(other, row, *attributes) for row, other, *attributes in rows]
    forward, backward = (rows + reversed_rows, rows + reversed_rows) if undirected else (rows, reversed_rows)
    assert_adjacency_equal(graph.followees, forward, has_column)
    assert_adjacency_equal(graph.followers, backward, has_column)
    assert_adjacency_equal(graph.mutual, rows + reversed_rows, has_column)
    snapshot = graph.snapshot_at(1)
    assert snapshot.undirected == undirected
    assert_adjacency_equal(snapshot.followees, [edge for edge in forward if edge[2] <= 1], has_column)
    assert_adjacency_equal(snapshot.followers, [edge for edge in backward if edge[2] <= 1], has_column)


@pytest.mark.parametrize("seed", range(16))
def test_snapshot_of_graph_with_end_times_has_exactly_the_valid_edges(seed):
    rng = np.random.default_rng(seed)
    has_column = [seed & bit for bit in (1, 2, 4)]
    undirected = bool(seed & 8)
    count = 200
    endpoints = rng.integers(0, USER_COUNT, (2, count))
    columns = [rng.choice(values, count) for values in ([MIN_TIME, 1, 2, 3, 4], [1, 2], [-1, 0, 1])]
    end = np.where(rng.random(count) < 0.3, MAX_TIME, columns[0].clip(0) + rng.integers(4, size=count))
    optional_columns = [column if is_present else None for column, is_present in zip(columns, has_column, strict=True)]
    graph = build_graph(USER_COUNT, *endpoints, *optional_columns, (), undirected, end)
    rows = list(
        zip(
            *endpoints,
            *(column if is_present else 0 * column for column, is_present in zip(columns, has_column, strict=True)),
            strict=True,
        )
    )
    edge_keys = [(frozenset(row[:2]) if undirected else row[:2], row[2]) for row in rows]
    earliest_end = {edge_key: end[[other == edge_key for other in edge_keys]].min() for edge_key in edge_keys}
    for time in range(8):
        valid_rows = [
            row for row, edge_key in zip(rows, edge_keys, strict=True) if row[2] <= time < earliest_end[edge_key]
        ]
        reversed_rows = [(other, row, *attributes) for row, other, *attributes in valid_rows]
        assert_adjacency_equal(
            graph.snapshot_at(time).followees, valid_rows + reversed_rows if undirected else valid_rows, has_column
        )
        assert_adjacency_equal(
            graph.snapshot_at(time).followers, valid_rows + reversed_rows if undirected else reversed_rows, has_column
        )
        assert_adjacency_equal(
            graph_module.Graph(graph.mutual, graph.mutual).snapshot_at(time).followees,
            valid_rows + reversed_rows,
            has_column,
        )
        adjacency = graph.followees
        assert adjacency.is_valid_at(np.arange(len(adjacency.user)), np.full(len(adjacency.user), time)).sum() == len(
            graph.snapshot_at(time).followees.user
        )


@pytest.mark.parametrize("count", [0, 1, 300])
def test_log_matches_reference(count):
    user, item, time = np.random.default_rng(count).integers(0, USER_COUNT, (3, count))
    log = build_log(USER_COUNT, USER_COUNT, user, item, time - 5)
    first_times = {}
    for adoption_time, *pair in sorted(zip(time - 5, user, item, strict=True)):
        first_times.setdefault(tuple(pair), adoption_time)
    users, items = (
        np.repeat(np.arange(USER_COUNT), np.diff(offsets)) for offsets in (log.user_offsets, log.item_offsets)
    )
    for columns, order in [
        ((log.time, log.user, log.item), lambda u, i, t: (t, u, i)),
        ((users, log.user_time, log.user_item), lambda u, i, t: (u, t, i)),
        ((users, log.lookup_item, log.lookup_time), lambda u, i, t: (u, i, t)),
        ((items, log.item_time, log.item_user), lambda u, i, t: (i, t, u)),
    ]:
        assert list(zip(*columns, strict=True)) == sorted(
            order(*pair, adoption_time) for pair, adoption_time in first_times.items()
        )


@pytest.mark.parametrize("count", [0, 3, 20, 500])
def test_vocabulary_matches_reference(count):
    rng = np.random.default_rng(count)
    known, requested = (
        [f"{rng.choice(['', 'é', 'Z', '字'])}{rng.integers(200)}" for _ in range(size)] for size in (600, count)
    )
    expected_indices = {name: k for k, name in enumerate(sorted(set(known)))}
    indices = Vocabulary(pl.Series(known)).get_indices(pl.Series(requested, dtype=pl.String))
    assert (indices.tolist(), indices.dtype) == ([expected_indices.get(name, -1) for name in requested], np.int32)


def test_batches_of_integers_and_text_share_codes():
    parts = [[3, 1, 3], ["1", "x", "03"], ["3", "40"], [2**62, -1, 40], ["3", "03"], [40, 2]]
    column = IdColumn()
    for part in parts:
        column.append_ids(pl.Series(part))
    vocabulary = Vocabulary(column.get_unique_ids())
    rows = column.map_to_indices(vocabulary.get_indices(column.get_unique_ids()))
    assert vocabulary.ids.gather(rows).to_list() == [str(name) for part in parts for name in part]
