"""The `paper` protocol: the instances of DeepInf (Qiu et al., KDD 2018).

A positive is a user just before they adopt an item. Its negatives are random neighbors of that user who never adopt the
item, at the same time. Only users with at least `min_active` neighbors who have already adopted are kept.
"""

import math
from dataclasses import replace

import numpy as np

from influence.data.exposure import count_active_followees
from influence.data.graph import AdjacencyIndex
from influence.data.log import MAX_TIME, EventLog
from influence.data.point_in_time import (
    count_ended_edges,
    count_started_edges,
    find_adoption_time,
    get_nth_edge,
    is_edge_valid,
)
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.kernels import bare_kernel, inner_kernel, mix_bits, to_bounded_int
from influence.options import Options, PaperOptions
from influence.runtime import require_memory, run_in_parallel
from influence.tasks.base import Task
from influence.tasks.instances import Instances, Split

BYTES_PER_INSTANCE = 100
TOO_FEW_INSTANCES_HINT = (
    "Lower `min_active`, widen the cascade and degree limits, choose another `split` or give more data"
)


class PaperTask(Task):
    """An instance's time depends on its label here, so no model may read history features."""

    option_group = PaperOptions
    caveat = "this run is of `protocol='paper'`: its scores rank users, but are not real-world rates"

    @classmethod
    def from_tables(
        cls, tables: Tables, options: Options, after: int | None = None, horizon: int = 0, until: int = MAX_TIME
    ) -> "PaperTask":
        # The authors ignore edge dates. With `after`, validation has already removed them.
        if options.recipe == "paper" and after is None:
            tables = replace(tables, graph=tables.graph.drop_columns("time"))
        return cls(options, sample_paper_instances(tables, options, after), tables)


def sample_paper_instances(tables: Tables, options: PaperOptions, after: int | None = None) -> Instances:
    """Return the instances in the order of the log.

    Args:
        tables: The graph and the adoptions.
        options: The limits on cascades, degrees and active neighbors, the number of negatives, and the split.
        after: If given, only adoptions after this tick are used, and every instance is in the test split.

    Raises:
        InputError: If the instances would not fit in memory, or a split has too few positives or negatives.
    """
    log = tables.log
    edges = tables.graph.followees
    has_edges = np.diff(edges.start)[log.user] > 0
    cascade_sizes = np.bincount(log.item[has_edges], minlength=len(tables.items))[log.item]  # [adoptions]
    is_selected = (cascade_sizes >= options.min_cascade) & (cascade_sizes <= (options.max_cascade or math.inf))
    if after is not None:
        is_selected &= log.time > after
    log_rows = np.flatnonzero(is_selected)
    group_size = 1 + options.negative_ratio
    require_memory(BYTES_PER_INSTANCE * len(log_rows) * group_size, "Drawing the instances", "lower `negative_ratio`")

    users = np.full((len(log_rows), group_size), -1, np.int32)  # each adopter, then their negatives; -1 is none
    users[:, 0] = log.user[log_rows]
    pair_keys = tables.users.keys[users[:, 0]] ^ tables.items.keys[log.item[log_rows]] * np.uint64(3)
    degree_range = (options.min_degree, min(options.max_degree or MAX_TIME, MAX_TIME))
    run_in_parallel(
        _sample_negatives, len(log_rows), edges, log, log_rows, pair_keys, options.seed, degree_range, users
    )
    groups, slots = np.nonzero(users >= 0)
    times = log.time[log_rows[groups]] - 1  # A neighbor counts as active only strictly before the adoption.
    queries = Queries.from_arrays(users[groups, slots], log.item[log_rows[groups]], times)

    has_active_neighbors = count_active_followees(tables, queries) >= options.min_active
    queries = queries.take(has_active_neighbors)
    splits = assign_splits(queries, options) if after is None else Split.TEST
    instances = Instances.from_queries(queries, slots[has_active_neighbors] == 0, splits)
    source = f"{tables.source_names.get('actions')} under `protocol='paper'`"
    instances.validate_label_counts(source, TOO_FEW_INSTANCES_HINT, only_test=after is not None)
    return instances


def assign_splits(queries: Queries, options: PaperOptions) -> np.ndarray:
    """Return each query's `Split`, in the proportions 75 : 12.5 : 12.5.

    `options.split` orders the queries at random, by their position, or at random with each item or user kept whole.
    """
    count = len(queries.user)
    rng = np.random.default_rng([options.seed, 2])
    if options.split in ("item", "user"):
        _, groups = np.unique(queries.item if options.split == "item" else queries.user, return_inverse=True)
        groups = rng.permutation(count)[groups]
        ranks = np.searchsorted(np.sort(groups), groups)  # of the group's first query, among the shuffled groups
    elif options.split == "position":
        ranks = np.arange(count)
    else:
        ranks = rng.permutation(count)
    return np.select([ranks < int(0.75 * count), ranks < int(0.875 * count)], [Split.TRAIN, Split.VALID], Split.TEST)


@inner_kernel
def _is_degree_in_range(edges: AdjacencyIndex, user: int, time: int, degree_range: tuple[int, int]) -> bool:
    """Edges that begin after `time` count, as in the authors' static graph. Those that have ended do not."""
    degree = edges.start[user + 1] - edges.start[user] - count_ended_edges(edges, user, time)
    return degree_range[0] <= degree <= degree_range[1]


@bare_kernel
def _sample_negatives(
    start: int,
    stop: int,
    edges: AdjacencyIndex,
    log: EventLog,
    log_rows: np.ndarray,
    pair_keys: np.ndarray,
    seed: int,
    degree_range: tuple[int, int],
    users: np.ndarray,
) -> None:
    """Fill `users[start:stop, 1:]` with distinct neighbors who never adopt, by reservoir sampling.

    Neighbors outside `degree_range` are skipped. An adopter outside it is replaced by -1, and keeps their negatives.
    """
    negative_count = users.shape[1] - 1
    for group in range(start, stop):
        adopter = users[group, 0]
        item = log.item[log_rows[group]]
        time = log.time[log_rows[group]] - 1
        random_state = mix_bits(pair_keys[group], seed)
        seen_count = 0
        for edge_number in range(count_started_edges(edges, adopter, time)):
            edge = get_nth_edge(edges, adopter, edge_number)
            neighbor = edges.user[edge]
            is_eligible = is_edge_valid(edges, edge, time) and _is_degree_in_range(edges, neighbor, time, degree_range)
            if is_eligible and find_adoption_time(log, neighbor, item) == MAX_TIME:
                slot = seen_count
                if seen_count >= negative_count:
                    slot = to_bounded_int(mix_bits(random_state, seen_count), seen_count + 1)
                if slot < negative_count:
                    users[group, 1 + slot] = neighbor
                seen_count += 1
        if not _is_degree_in_range(edges, adopter, time, degree_range):
            users[group, 0] = -1
