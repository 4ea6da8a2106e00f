"""Generates the simulator's directed follower graph, with heavy-tailed degrees, communities and an exact edge count."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from influence import runtime
from influence.kernels import kernel, mix_bits, to_bounded_int, to_unit_float

WITHIN_COMMUNITY_FRACTION = 0.75  # fraction of followees drawn from the follower's own community
RANK_EXPONENT = 2.5  # a draw among n users picks the popularity rank floor(n * x^RANK_EXPONENT), with x uniform
MAX_REJECTIONS = 16  # consecutive rejected draws after which draws are uniform, so that dense graphs can be completed


class SimulatedGraph(NamedTuple):
    """Both edge directions in int32 compressed sparse row form, and each user's community index."""

    followee_offsets: np.ndarray
    followee: np.ndarray
    follower_offsets: np.ndarray
    follower: np.ndarray
    community: np.ndarray


def generate_random_graph(user_count: int, edge_count: int, rng: np.random.Generator) -> SimulatedGraph:
    """Draw log-normal out-degrees, and then each user's followees by a power law of their popularity rank."""
    community_count = max(2, round(math.sqrt(user_count) / 4))
    users_by_rank = rng.permutation(user_count).astype(np.int32)
    community = np.empty(user_count, np.int32)
    community[users_by_rank] = np.arange(user_count) % community_count
    offsets = np.append(0, _draw_out_degrees(user_count, edge_count, rng).cumsum()).astype(np.int32)
    followees = np.empty(edge_count, np.int32)
    seed = rng.integers(2**63, dtype=np.uint64)
    runtime.run_in_parallel(
        _draw_followees, user_count, offsets, users_by_rank, community, community_count, seed, followees
    )
    adjacency = sparse.csr_array((np.ones(edge_count, bool), followees, offsets), shape=(user_count, user_count))
    by_followee = adjacency.tocsc()
    return SimulatedGraph(offsets, followees, by_followee.indptr, by_followee.indices, community)


def _draw_out_degrees(user_count: int, edge_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw degrees that sum to `edge_count`: each at most `user_count - 1`, and at least 1 if the edges suffice."""
    weights = rng.lognormal(size=user_count)
    degrees = np.full(user_count, 1 if edge_count >= user_count else 0)
    while degrees.sum() < edge_count:
        eligible_weights = np.where(degrees < user_count - 1, weights, 0.0)
        increments = rng.multinomial(edge_count - degrees.sum(), eligible_weights / eligible_weights.sum())
        degrees = np.minimum(degrees + increments, user_count - 1)
    return degrees


@kernel
def _draw_followees(
    start: int,
    stop: int,
    offsets: np.ndarray,
    users_by_rank: np.ndarray,
    community: np.ndarray,
    community_count: int,
    seed: np.uint64,
    followees: np.ndarray,
) -> None:
    """Fill `followees` for the users in [start, stop), rejecting self-loops and duplicate edges."""
    user_count = len(users_by_rank)
    last_follower = np.zeros(user_count, np.int32)  # by rank: 1 + the last user who drew it
    for user in range(start, stop):
        bits = mix_bits(seed, user)
        edge = int(offsets[user])
        rejection_count = 0
        community_size = (user_count - community[user] + community_count - 1) // community_count
        while edge < offsets[user + 1]:
            bits = mix_bits(bits, user)
            rank_fraction = to_unit_float(bits) ** RANK_EXPONENT
            if rejection_count >= MAX_REJECTIONS:
                rank = to_bounded_int(bits, user_count)
            elif to_unit_float(mix_bits(bits, user_count)) < WITHIN_COMMUNITY_FRACTION:
                rank = community[user] + community_count * int(community_size * rank_fraction)
            else:
                rank = int(user_count * rank_fraction)
            rejection_count += 1
            if last_follower[rank] != user + 1 and users_by_rank[rank] != user:
                last_follower[rank] = user + 1
                followees[edge] = users_by_rank[rank]
                edge += 1
                rejection_count = 0
