"""The compiled sampler behind `ego.sample_ego_networks`, which documents the algorithm and its parameters.

An ego network is the subgraph induced by a sample of users (its members) near one user (the ego). Each member has a
slot, and the ego has the last. Members are active if they have adopted the query's item by its time. The seed nodes
are the ego's active followees: they take the first slots, and the random walk restarts from them or from the ego.

The current network's members are kept in a sparsely filled hash table with linear probing, so that no buffer grows with
the number of users. Each bucket holds a user index or -1.
"""

from typing import NamedTuple

import numpy as np

from influence.data.graph import AdjacencyIndex, Graph
from influence.data.log import EventLog
from influence.data.point_in_time import (
    count_started_edges,
    find_active_edges,
    find_adoption_time,
    find_item_range,
    get_degree_at,
    get_nth_edge,
    is_edge_valid,
)
from influence.data.queries import Queries
from influence.kernels import find_upper_bound, inner_kernel, kernel, mix_bits, to_bounded_int, to_unit_float
from influence.runtime import run_in_parallel

MAX_STEPS = 1000  # per random walk
SEARCH_COST = 16  # looking up one adoption takes about as long as scanning this many
MIN_BUCKETS = 4096
BUCKETS_PER_SLOT = 64  # a low load factor, so that nearly all non-members hash to an empty bucket
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio, for Fibonacci hashing
CANDIDATE_BUFFER_SIZE = 1024
SLOT_BITS = 16  # a candidate edge is packed as `edge << SLOT_BITS | slot`
SLOT_MASK = (1 << SLOT_BITS) - 1


class WalkIndex(NamedTuple):
    """Arrays derived from the undirected `Graph.mutual` for sampling.

    The first four fields are a CSR matrix with each edge once, in the row of its lower-degree endpoint, so that even
    hubs have short rows.
    """

    offsets: np.ndarray  # int64 [users + 1]
    neighbor: np.ndarray  # int32 [edges]
    valid_from: np.ndarray  # int64 [edges], or empty if edges have no times
    valid_until: np.ndarray  # int64 [edges], exclusive, or empty if edges never end
    # float64, laid out like the rows of `Graph.mutual`, or empty if unweighted. Each row is summed oldest edge first,
    # so that later edges do not change earlier sums.
    cumulative_weight: np.ndarray


def get_walk_index(graph: Graph) -> WalkIndex:
    """Return the graph's `WalkIndex`, which is built on first use and cached on the graph."""
    if "walk_index" not in vars(graph):
        vars(graph)["walk_index"] = _build_walk_index(graph.mutual, graph.user_count)
    return vars(graph)["walk_index"]


def _build_walk_index(edges: AdjacencyIndex, user_count: int) -> WalkIndex:
    degree = np.diff(edges.start).astype(np.int32)
    offsets = np.zeros(user_count + 1, np.int64)
    run_in_parallel(_count_owned_edges, user_count, edges, degree, offsets[1:], min_chunk_size=4096)
    np.cumsum(offsets, out=offsets)
    edge_count = offsets[-1]
    index = WalkIndex(
        offsets=offsets,
        neighbor=np.empty(edge_count, np.int32),
        valid_from=np.empty(edge_count if len(edges.time) or len(edges.validity_interval) else 0, np.int64),
        valid_until=np.empty(edge_count if len(edges.validity_interval) else 0, np.int64),
        cumulative_weight=np.empty(len(edges.weight)),
    )
    run_in_parallel(_fill_walk_index, user_count, edges, degree, index, min_chunk_size=4096)
    return index


@kernel
def _is_edge_owner(degree: np.ndarray, user: int, neighbor: int) -> bool:
    """Return whether the edge is stored in the row of `user`: the endpoint with the lower (degree, index)."""
    return (degree[user] < degree[neighbor]) | ((degree[user] == degree[neighbor]) & (user < neighbor))


@kernel
def _count_owned_edges(start: int, stop: int, edges: AdjacencyIndex, degree: np.ndarray, counts: np.ndarray) -> None:
    for user in range(start, stop):
        for edge in range(edges.start[user], edges.start[user + 1]):
            counts[user] += _is_edge_owner(degree, user, edges.user[edge])


@kernel
def _fill_walk_index(start: int, stop: int, edges: AdjacencyIndex, degree: np.ndarray, index: WalkIndex) -> None:
    for user in range(start, stop):
        row_start = edges.start[user]
        entry = index.offsets[user]
        total_weight = 0.0
        for edge in range(row_start, edges.start[user + 1]):
            if _is_edge_owner(degree, user, edges.user[edge]):
                index.neighbor[entry] = edges.user[edge]
                if len(edges.validity_interval):
                    index.valid_from[entry] = edges.validity_interval[edge].opens
                    index.valid_until[entry] = edges.validity_interval[edge].closes
                elif len(edges.time):
                    index.valid_from[entry] = edges.time[edge]
                entry += 1
            if len(edges.weight):
                total_weight += edges.weight[row_start + edges.time_order[edge] if len(edges.time) else edge]
                index.cumulative_weight[edge] = total_weight


@kernel
def fill_ego_networks(
    start: int,
    stop: int,
    followees: AdjacencyIndex,
    mutual: AdjacencyIndex,
    index: WalkIndex,
    log: EventLog,
    user_keys: np.ndarray,
    item_keys: np.ndarray,
    queries: Queries,
    restart_probability: float,
    max_hops: int,
    seed: np.uint64,
    nodes: np.ndarray,
    adjacency: np.ndarray,
    active: np.ndarray,
) -> None:
    """Sample queries [start, stop) into `nodes`, `adjacency` and `active`, the arrays of empty `EgoNetworks`."""
    slot_count = nodes.shape[1]
    ego_slot = slot_count - 1
    max_followee_count = 1
    for query in range(start, stop):
        ego = queries.user[query]
        if ego >= 0:
            max_followee_count = max(max_followee_count, followees.start[ego + 1] - followees.start[ego])
    bucket_count = MIN_BUCKETS
    while bucket_count < BUCKETS_PER_SLOT * slot_count:
        bucket_count *= 2
    exposure_buffer = np.empty((2, max_followee_count), np.int64)
    candidates = np.empty(CANDIDATE_BUFFER_SIZE, np.int64)
    table = np.empty(bucket_count, np.int32)
    slot_of_bucket = np.empty(bucket_count, np.int32)
    bucket_of_slot = np.empty(slot_count, np.int64)
    for i in range(bucket_count):
        table[i] = -1

    for query in range(start, stop):
        ego = queries.user[query]
        item = queries.item[query]
        time = queries.time[query]
        members = nodes[query]
        if ego < 0:
            continue
        # An item with no adoptions by `time` must get the same random stream as an unknown item.
        item_start, item_stop = find_item_range(log, item, time)
        item_key = item_keys[item] if item_start < item_stop else np.uint64(0)
        stream = mix_bits(mix_bits(mix_bits(seed, user_keys[ego]), item_key), time)

        members[ego_slot] = ego
        bucket_of_slot[ego_slot] = _find_bucket(table, ego)
        table[bucket_of_slot[ego_slot]] = ego
        slot_of_bucket[bucket_of_slot[ego_slot]] = ego_slot

        # Choose the seed nodes by a partial Fisher-Yates shuffle, so that slot order is independent of user indices.
        active_edge_count = find_active_edges(followees, log, ego, item, time, exposure_buffer)
        active_edges = exposure_buffer[0]
        seed_node_count = min(active_edge_count, ego_slot)
        for slot in range(seed_node_count):
            chosen = slot + to_bounded_int(mix_bits(stream, -1 - slot), active_edge_count - slot)
            members[slot] = followees.user[active_edges[chosen]]
            active_edges[chosen] = active_edges[slot]
            bucket_of_slot[slot] = _find_bucket(table, members[slot])
            table[bucket_of_slot[slot]] = members[slot]
            slot_of_bucket[bucket_of_slot[slot]] = slot

        member_count = seed_node_count  # excludes the ego
        if get_degree_at(mutual, ego, time):
            member_count = _add_members_by_walk(
                mutual,
                index.cumulative_weight,
                time,
                stream,
                restart_probability,
                max_hops,
                members,
                seed_node_count,
                table,
                bucket_of_slot,
            )
        for slot in range(seed_node_count, member_count):
            slot_of_bucket[bucket_of_slot[slot]] = slot

        # Set the active flags by the cheaper method: scan the item's adopters, or look up each member.
        masked_user = queries.masked_followee[query]
        if item_stop - item_start <= SEARCH_COST * member_count:
            for adoption in range(item_start, item_stop):
                bucket = _find_bucket(table, log.item_user[adoption])
                if table[bucket] >= 0:
                    active[query, slot_of_bucket[bucket]] = table[bucket] != ego and table[bucket] != masked_user
        else:
            for slot in range(member_count):
                user = members[slot]
                active[query, slot] = user != masked_user and find_adoption_time(log, user, item) <= time
        _fill_induced_edges(index, time, members, member_count, table, slot_of_bucket, candidates, adjacency[query])

        # Clear the hash table for the next query.
        for slot in range(member_count):
            table[bucket_of_slot[slot]] = -1
        table[bucket_of_slot[ego_slot]] = -1


@kernel
def _hash_user(table: np.ndarray, user: int) -> np.uint64:
    """Return the first bucket to probe for `user`. The length of `table` is a power of two."""
    return (np.uint64(user) * HASH_MULTIPLIER >> np.uint64(40)) & np.uint64(len(table) - 1)


@kernel
def _find_bucket(table: np.ndarray, user: int) -> np.uint64:
    """Return the bucket that holds `user`, or the empty bucket where it would be inserted."""
    bucket = _hash_user(table, user)
    while (table[bucket] ^ user) > 0:  # neither empty (negative) nor this user, in one predictable branch
        bucket = (bucket + np.uint64(1)) & np.uint64(len(table) - 1)
    return bucket


@kernel
def _add_members_by_walk(
    edges: AdjacencyIndex,
    cumulative_weight: np.ndarray,
    time: int,
    stream: np.uint64,
    restart_probability: float,
    max_hops: int,
    members: np.ndarray,
    seed_node_count: int,
    table: np.ndarray,
    bucket_of_slot: np.ndarray,
) -> int:
    """Append the users that a random walk with restart visits, and return the member count without the ego."""
    ego_slot = len(members) - 1
    member_count = seed_node_count
    user = members[ego_slot]
    hop_count = 0
    for step in range(MAX_STEPS):
        if member_count == ego_slot:
            break
        # The low 32 bits decide whether to restart, and the high 32 bits choose where.
        restart_bits = mix_bits(stream, 2 * step)
        if hop_count >= max_hops or to_unit_float(restart_bits << np.uint64(32)) < restart_probability:
            chosen = to_bounded_int(restart_bits, seed_node_count + 1) if max_hops > 1 else seed_node_count
            is_seed_node = chosen < seed_node_count
            user = members[chosen if is_seed_node else ego_slot]
            hop_count = 1 if is_seed_node else 0

        # Sample among the edges that have started by `time`. If edges have times, `entry` indexes the row by time.
        step_bits = mix_bits(stream, 2 * step + 1)
        row_start = edges.start[user]
        row_stop = edges.start[user + 1]
        if len(edges.time):
            row_stop = find_upper_bound(edges.sorted_time, row_start, row_stop, time)
        if len(edges.validity_interval) and get_degree_at(edges, user, time) < row_stop - row_start:
            entry = row_start + _sample_valid_edge(edges, user, time, step_bits)
        elif len(cumulative_weight):
            threshold = to_unit_float(step_bits) * cumulative_weight[row_stop - 1]
            entry = find_upper_bound(cumulative_weight, row_start, row_stop - 1, threshold)
        else:
            entry = row_start + to_bounded_int(step_bits, row_stop - row_start)
        user = edges.user[row_start + edges.time_order[entry] if len(edges.time) else entry]
        hop_count += 1

        # Branchless append: the slot is always written, and kept only if the user is not yet a member.
        bucket = _find_bucket(table, user)
        members[member_count] = user
        bucket_of_slot[member_count] = bucket
        member_count += table[bucket] < 0
        table[bucket] = user
    if member_count < ego_slot:
        members[member_count] = -1
    return member_count


@inner_kernel
def _sample_valid_edge(edges: AdjacencyIndex, user: int, time: int, random_bits: np.uint64) -> int:
    """Return the `get_nth_edge` rank of the edge that `random_bits` would select if ended edges had never existed."""
    started_count = count_started_edges(edges, user, time)
    threshold = float(to_bounded_int(random_bits, get_degree_at(edges, user, time)))
    if len(edges.weight):
        total_weight = 0.0
        for rank in range(started_count):
            edge = get_nth_edge(edges, user, rank)
            total_weight += edges.weight[edge] if is_edge_valid(edges, edge, time) else 0.0
        threshold = total_weight * to_unit_float(random_bits)
    cumulative_weight = 0.0
    selected_rank = 0
    for rank in range(started_count):
        edge = get_nth_edge(edges, user, rank)
        if is_edge_valid(edges, edge, time):
            cumulative_weight += edges.weight[edge] if len(edges.weight) else 1.0
            selected_rank = rank
            if cumulative_weight > threshold:
                break
    return selected_rank


@kernel
def _fill_induced_edges(
    index: WalkIndex,
    time: int,
    members: np.ndarray,
    member_count: int,
    table: np.ndarray,
    slot_of_bucket: np.ndarray,
    candidates: np.ndarray,
    adjacency: np.ndarray,
) -> None:
    """Set the adjacency bits of all edges between members.

    A branchless filter collects the edges whose other endpoint hashes to an occupied bucket. These candidates are then
    verified in batches.
    """
    ego_slot = len(members) - 1
    candidate_count = 0
    for i in range(member_count + 1):
        slot = i if i < member_count else ego_slot
        for edge in range(index.offsets[members[slot]], index.offsets[members[slot] + 1]):
            candidates[np.uint64(candidate_count)] = edge << SLOT_BITS | slot
            candidate_count += table[_hash_user(table, index.neighbor[np.uint64(edge)])] >= 0
            if candidate_count == len(candidates):
                candidate_count = _flush_candidates(
                    index, time, table, slot_of_bucket, candidates, candidate_count, adjacency
                )
    _flush_candidates(index, time, table, slot_of_bucket, candidates, candidate_count, adjacency)


@kernel
def _flush_candidates(
    index: WalkIndex,
    time: int,
    table: np.ndarray,
    slot_of_bucket: np.ndarray,
    candidates: np.ndarray,
    candidate_count: int,
    adjacency: np.ndarray,
) -> int:
    """Set both bits of each candidate edge that joins two members at `time`. Return the new candidate count, 0."""
    word_shift = np.uint64(6)  # 64 bits per adjacency word
    bit_mask = np.uint64(63)
    for i in range(candidate_count):
        edge = np.uint64(candidates[i] >> SLOT_BITS)
        slot = np.uint64(candidates[i] & SLOT_MASK)
        bucket = _find_bucket(table, index.neighbor[edge])
        if table[bucket] < 0 or (len(index.valid_until) and index.valid_until[edge] <= time):
            continue
        if not len(index.valid_from) or index.valid_from[edge] <= time:
            neighbor_slot = np.uint64(slot_of_bucket[bucket])
            adjacency[slot, neighbor_slot >> word_shift] |= np.uint64(1) << (neighbor_slot & bit_mask)
            adjacency[neighbor_slot, slot >> word_shift] |= np.uint64(1) << (slot & bit_mask)
    return 0
