"""Conversion of graph objects, matrices and adjacency tables to batches of the follows table."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from influence.errors import TableError
from influence.io.cells import RowBatch, parse_floats_strict, reject_cells
from influence.io.columns import ColumnResolver
from influence.io.frames import convert_to_series, is_from_package, read_frame_batches

COLUMN_NAME_PATTERN = r"^[^\d@]+[0-2]?$"  # such as `source` or `node_1`


def read_graph_batches(
    graph: Any, source_name: str, resolver: ColumnResolver, first_id: int = 0, undirected: bool = False
) -> Iterator[RowBatch]:
    """Return the edges of a graph as batches of the follows table. Edge u -> v, or entry (u, v), means u follows v.

    Args:
        graph: A networkx graph, a DGL graph or a scipy sparse adjacency matrix.
        source_name: Identifies the source in messages.
        resolver: Selects columns from the edge attributes.
        first_id: The user id of a matrix's first row.
        undirected: Whether the edges are undirected. The type of a networkx graph overrides it.

    Raises:
        TableError: If `graph` is a view, is heterogeneous, or is a matrix that is not square or implausibly sparse.
    """
    if is_from_package(graph, "networkx"):
        edge_list = _convert_networkx_graph(graph, source_name)
        undirected = not graph.is_directed()
    elif is_from_package(graph, "dgl"):
        edge_list = _convert_dgl_graph(graph, source_name)
    else:
        edge_list = _convert_sparse_matrix(graph, source_name, first_id)
    columns = edge_list.attributes | {
        resolver.aliases["follower"][0]: edge_list.followers,
        resolver.aliases["followee"][0]: edge_list.followees,
    }
    node_ids = convert_to_series("node", edge_list.nodes)
    batches = read_frame_batches(columns, source_name, resolver)
    return (replace(batch, nodes=node_ids, undirected=undirected, is_one_based=first_id == 1) for batch in batches)


class _EdgeList(NamedTuple):
    """A graph as lists or arrays: the ids of all nodes, and each edge's endpoints and attributes."""

    nodes: Any
    followers: Any
    followees: Any
    attributes: dict[Any, Any]


def _convert_networkx_graph(graph: Any, source_name: str) -> _EdgeList:
    if not hasattr(graph, "edges"):
        raise TableError(f"{source_name} is only a view ({type(graph).__name__}): give the graph itself")
    defaults = graph.graph.get("edge_default", {})  # networkx leaves the defaults of GraphML and GEXF unapplied.
    edges = [(source, target, defaults | data) for source, target, data in graph.edges(data=True)]
    attribute_names = {name for _, _, data in edges for name in data}
    return _EdgeList(
        nodes=list(graph),
        followers=[source for source, _, _ in edges],
        followees=[target for _, target, _ in edges],
        attributes={name: [data.get(name) for _, _, data in edges] for name in attribute_names},
    )


def _convert_dgl_graph(graph: Any, source_name: str) -> _EdgeList:
    if not graph.is_homogeneous:
        raise TableError(f"{source_name} has several types of node or edge: convert it with dgl.to_homogeneous")
    sources, targets = graph.edges()
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in graph.edata.items()}
    scalar_attributes = {name: array.ravel() for name, array in arrays.items() if array.size == len(array)}
    return _EdgeList(np.arange(graph.num_nodes()), sources.cpu().numpy(), targets.cpu().numpy(), scalar_attributes)


def _convert_sparse_matrix(matrix: Any, source_name: str, first_id: int) -> _EdgeList:
    row_count = matrix.shape[0]
    if matrix.shape != (row_count, row_count) or row_count > 100 * matrix.size + 10**6:
        raise TableError(
            f"{source_name} is a matrix of shape {matrix.shape}: give a square one, with a row for each user"
        )
    matrix = matrix.tocsr(copy=True)
    matrix.sum_duplicates()
    matrix = matrix.tocoo()
    is_edge = matrix.data != 0
    weights = matrix.data[is_edge]
    return _EdgeList(
        nodes=np.arange(row_count) + first_id,
        followers=matrix.row[is_edge] + first_id,
        followees=matrix.col[is_edge] + first_id,
        attributes={} if (weights == 1).all() else {"weight": weights},
    )


def convert_adjacency_table(batch: RowBatch, labels: list[str]) -> RowBatch:
    """Convert rows of a follower's label and one weight for each of `labels` to edges. Zero or empty is no edge."""
    with batch.locate_errors() as frame:
        followers = frame[:, 0].rename("the row label")
        reject_cells(~followers.is_in(labels), followers, "labels no column: give a square adjacency matrix")
        cause = "is not a number: give a weight, or 0 for no edge"
        columns = [parse_floats_strict(cells.rename("the cell"), batch.decimal_comma, cause) for cells in frame[:, 1:]]
    weights = np.column_stack([column.fill_null(0) for column in columns])
    rows, followees = np.nonzero(weights)
    edges = pl.DataFrame({"follower": followers.gather(rows), "followee": pl.Series(labels).gather(followees)})
    edges = edges.with_columns(weight=pl.Series(weights[rows, followees]))
    return replace(batch, frame=edges, row_numbers=np.asarray(batch.row_numbers)[rows], nodes=followers)


def validate_headerless_edges(
    rows: pl.DataFrame, edges: pl.DataFrame, source_name: str, resolver: ColumnResolver
) -> None:
    """Reject the first `rows` of headerless text, read as `edges`, if they are a matrix or have an unknown header."""
    if 3 <= len(rows) <= rows.width and len({rows[index, index] for index in range(len(rows))}) == 1:
        fix = "label its rows and columns, or save it with scipy.sparse.save_npz. If its rows are edges, add a header"
        raise TableError(f"{source_name} looks like a square adjacency matrix: {fix}")
    first_ids = pl.concat([edges[column][:1] for column in ("follower", "followee")])
    if len(edges) > 1 and first_ids.str.contains(COLUMN_NAME_PATTERN).all(ignore_nulls=False):
        is_first_id = pl.col("follower", "followee").is_in(first_ids.implode())
        if edges.filter(pl.sum_horizontal(is_first_id) == 1).is_empty():  # No other edge has one of these ids.
            fix = "give `column={'follower': 'NAME', 'followee': 'NAME'}`, or add a header if that row is an edge"
            names = ", ".join(str(cell)[:40] for cell in rows.row(0)[:12])
            raise TableError(
                f"{source_name} has no column {resolver.aliases['follower'][0]!r} (it has: {names}): {fix}"
            )
