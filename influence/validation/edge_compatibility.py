"""Checks that a follower graph continues the one that a run (a trained model) was trained on.

Each check looks up the edges or users of a `TrainingSample` in the new graph. Users may leave and some may unfollow.
The other edges must still be present, with the same direction. An edge points from a follower to a followee.
"""

import numpy as np

from influence.data.derived import TableChange, maintain_across_appends
from influence.data.edge_appending import apply_edge_change, reserve_graph_rows
from influence.data.graph import AdjacencyIndex, Graph
from influence.data.point_in_time import find_last_edge
from influence.data.tables import Tables
from influence.errors import ValidationError
from influence.kernels import kernel
from influence.validation.reference import TrainingReference
from influence.validation.training_sample import TrainingSample

EDGE_COLUMNS = ("time", "weight", "relation")
MIN_USER_OVERLAP = 0.2  # of the users who had edges in training
MAX_UNFOLLOWED_FRACTION = 0.35  # of the sampled edges whose users remain
MIN_CHECKED_DEGREE = 5  # users with this many followees, or followers, rarely lose them all
MAX_EMPTIED_FRACTION = 0.05  # of the sampled edges, whose follower or followee did lose them all
MAX_NEWLY_MUTUAL_EDGES = 5  # this many sampled one-way edges may always become mutual


def validate_user_overlap(sample: TrainingSample, tables: Tables) -> None:
    """Raise `ValidationError` unless the graph holds enough of the users who had edges in training, if any did."""
    if not len(sample.connected_users):
        if tables.has_graph:
            raise ValidationError("the run was trained without a graph: drop `follows`, or train again with it")
        return
    if not tables.has_graph:
        raise ValidationError("the run was trained with a graph: give `follows`")
    overlap = tables.graph.is_connected(tables.users.find_keys(sample.connected_users)).mean()
    if overlap < MIN_USER_OVERLAP:
        raise ValidationError(
            f"the ids in {tables.source_names['follows']} hardly overlap with the run's: it has {overlap:.0%} of the "
            "run's users. Export every edge, with the same id format as for training, or train a new run"
        )


def requires_compact_graph(reference: TrainingReference, graph: Graph) -> bool:
    """Return whether `conform_graph` has to build a new graph from all edges, for which it must be compact."""
    has_extra_times = len(graph.followees.time) > 0 and not reference.sample.edge_columns[0]
    return (reference.undirected and not graph.undirected) or (reference.ignores_edge_times and has_extra_times)


def _update_undated_graph(graph: Graph, change: TableChange) -> Graph:
    graph = reserve_graph_rows(graph, len(change.after.users))
    if change.edges is None:
        return graph
    return apply_edge_change(
        graph, change.edges._replace(graph=change.edges.graph.hide_edge_ages()), change.after.users
    )


@maintain_across_appends(_update_undated_graph)
def _hide_edge_ages(tables: Tables) -> Graph:
    return tables.graph.hide_edge_ages()


def conform_graph(sample: TrainingSample, tables: Tables, undirected: bool, ignores_edge_times: bool) -> Graph:
    """Return the graph with the edge columns that training had and no others, and mutual if `undirected`.

    Start times that training did not have are hidden from the features. Unless `ignores_edge_times`, an edge still
    does not exist before its start.

    Raises:
        ValidationError: If a column that training had is missing.
    """
    graph = tables.graph
    if not tables.has_graph:
        return graph
    column_mask = get_edge_column_mask(graph)
    for name, was_present, is_present in zip(EDGE_COLUMNS, sample.edge_columns, column_mask, strict=True):
        if was_present and not is_present:
            source = tables.source_names["follows"]
            raise ValidationError(f"{source} has no {name} column, which the run was trained with: export it too")
        if is_present and not was_present:
            graph = _hide_edge_ages(tables) if name == "time" and not ignores_edge_times else graph.drop_columns(name)
    if undirected and not graph.undirected:
        return Graph(graph.mutual, graph.mutual, graph.relations)
    return graph


def validate_sampled_edges(sample: TrainingSample, tables: Tables, end: int) -> None:
    """Raise `ValidationError` if too many sampled edges that start by time `end` are reversed, mutual or missing."""
    if not sample.edge_endpoints.size:
        return
    source = tables.source_names["follows"]
    graph = tables.graph
    endpoints = tables.users.find_keys(sample.edge_endpoints)  # [2, edges]
    followers, followees = endpoints
    is_found = has_edges(graph.followees, followers, followees)
    is_reverse_found = has_edges(graph.followees, followees, followers)
    has_started = sample.edge_start_time <= end

    was_one_way = has_started & sample.edge_is_one_way
    unchanged_count = (was_one_way & is_found & ~is_reverse_found).sum()
    mutual_count = (was_one_way & is_found & is_reverse_found).sum()
    reversed_count = (was_one_way & ~is_found & is_reverse_found).sum()
    if reversed_count > max(unchanged_count + mutual_count, was_one_way.sum() / 4):
        raise ValidationError(
            f"the edges in {source} point the other way than in training: swap follower and followee, as with "
            "`column={'follower': 'followee', 'followee': 'follower'}`"
        )
    if mutual_count and (graph.undirected or mutual_count > max(4 * unchanged_count, MAX_NEWLY_MUTUAL_EDGES)):
        raise ValidationError(
            f"the edges in {source} are mutual, and the run was trained on directed ones: give them with their "
            "direction, or train a new run with `undirected=True`"
        )

    is_connected = graph.is_connected(endpoints)
    endpoint_remains = is_connected | (tables.log.get_layout("user").get_sizes(endpoints) > 0)
    is_expected = has_started & endpoint_remains.all(0)
    expected_count = is_expected.sum()
    lost_all_edges = sample.edge_has_min_degree & is_connected & (get_endpoint_degrees(graph, endpoints) == 0)
    missing_count = (is_expected & ~is_found).sum()
    emptied_count = (is_expected & lost_all_edges.any(0)).sum()
    if (
        missing_count > MAX_UNFOLLOWED_FRACTION * expected_count
        or emptied_count > MAX_EMPTIED_FRACTION * expected_count
    ):
        raise ValidationError(
            f"{source} does not continue the run's edges: it lacks {1 - is_found[has_started].mean():.0%} of those "
            "seen in training, so rows were cut or users renumbered. Export every edge with the same ids, "
            "or train a new run"
        )


def get_edge_column_mask(graph: Graph) -> np.ndarray:
    """Return whether the graph has each of `EDGE_COLUMNS`."""
    return np.array([len(getattr(graph.followees, name)) > 0 for name in EDGE_COLUMNS])


def get_endpoint_degrees(graph: Graph, endpoints: np.ndarray) -> np.ndarray:
    """Return the out-degree of each edge's follower and the in-degree of its followee. Both shapes are [2, edges]."""
    out_degrees = graph.followees.layout.get_sizes(endpoints[0])
    in_degrees = graph.followers.layout.get_sizes(endpoints[1])
    return np.stack([out_degrees, in_degrees])


@kernel
def has_edges(adjacency: AdjacencyIndex, followers: np.ndarray, followees: np.ndarray) -> np.ndarray:
    """Return whether `adjacency` lists each edge, even if it has ended. A user index of -1 matches no edge."""
    is_found = np.zeros(len(followers), np.bool_)
    for edge in range(len(followers)):
        if followers[edge] >= 0:
            is_found[edge] = find_last_edge(adjacency, followers[edge], followees[edge]) >= 0
    return is_found
