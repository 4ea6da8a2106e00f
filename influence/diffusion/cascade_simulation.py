"""Monte Carlo simulation of the adoption cascade that some seed users start in the follower graph.

The seeds adopt at time 0. Each adopter sends each follower a Poisson number of activations, each with a random delay,
and a user adopts at the first activation that arrives within the horizon (the length of the forecast window). The
*spread* of a seed set is the summed `adoption_value` of the other users who adopt.

A user's random draws depend only on the user's key and the simulation index. Within one simulation, the users that
several seeds reach are therefore the union of those that each reaches alone. The cost of a cascade is proportional to
the number of activations, not to the number of edges.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from influence.data.graph import AdjacencyIndex
from influence.kernels import bare_kernel, find_upper_bound, kernel, mix_bits, to_unit_float
from influence.runtime import get_scratch_array, run_in_parallel

DELAY_QUANTILE_COUNT = 1024  # the size of the lookup table from which delays are sampled
HORIZON_STEPS = 2**20  # simulated time is an integer, and the horizon is this many steps
UNLIMITED = 2**31  # an adopter limit that no cascade reaches
USER_BITS = 31  # an activation is packed as (time << USER_BITS | user), so that activations sort by time
USER_MASK = 2**USER_BITS - 1


class DiffusionParameters(NamedTuple):
    """An adoption by v sends follower u an expected `rate[v] * susceptibility[u]` activations within one horizon."""

    followers: AdjacencyIndex
    cumulative_susceptibility: np.ndarray  # float32 [edges]: see `compute_cumulative_susceptibility`
    rate: np.ndarray  # [users]
    log_rate_std: np.ndarray  # [users]: the standard deviation of log(rate) between simulations
    delay_quantiles: np.ndarray  # int64 [DELAY_QUANTILE_COUNT]: in steps, from 1 to HORIZON_STEPS
    user_keys: np.ndarray  # uint64 [users]: the seed of each user's random stream
    adoption_value: np.ndarray  # [users]: the weight of the user's adoption; negative if the user has already adopted


class CascadeWorkspace(NamedTuple):
    """One thread's reusable buffers. `activation_time` is all zeros before and after each cascade."""

    activation_time: np.ndarray  # [users]: 1 + the time of the earliest activation, or 0 if there is none
    reached_users: np.ndarray  # [users]: a prefix lists the users that the cascade reached, seeds first


def compute_cumulative_susceptibility(followers: AdjacencyIndex, susceptibility: np.ndarray) -> np.ndarray:
    """Return the prefix sums of `susceptibility` [users] over each user's follower list, as float32 [edges]."""
    prefix_sums = np.empty(len(followers.user), np.float32)
    run_in_parallel(_fill_prefix_sums, len(susceptibility), followers, susceptibility, prefix_sums)
    return prefix_sums


def simulate_seed_set(
    parameters: DiffusionParameters, seeds: np.ndarray, simulation_count: int, covered: np.ndarray | None = None
) -> np.ndarray:
    """Simulate the cascades of one seed set.

    Args:
        parameters: The diffusion model.
        seeds: The indices of distinct users.
        simulation_count: The number of cascades to simulate.
        covered: An optional output, bool [simulation_count, users], set to True for each reached user who is not a
            seed. If it has a single row, that row receives the union over all simulations.

    Returns:
        The spread in each simulation, [simulation_count].
    """
    spreads = np.zeros(simulation_count)
    coverage = np.empty((0, 0), bool) if covered is None else covered
    seeds = np.asarray(seeds, np.int64)

    def process_chunk(start: int, stop: int) -> None:
        _fill_seed_set_spreads(start, stop, parameters, _get_workspace(parameters), seeds, coverage, spreads)

    run_in_parallel(process_chunk, simulation_count, min_chunk_size=8)
    return spreads


def estimate_individual_spread(
    parameters: DiffusionParameters, users: np.ndarray, simulation_count: int, max_indirect_count: int = UNLIMITED
) -> np.ndarray:
    """Estimate each user's expected spread as the only seed: in closed form for the first hop, and simulated beyond it.

    Args:
        parameters: The diffusion model.
        users: The indices of the users to evaluate.
        simulation_count: The number of cascades to simulate for each user.
        max_indirect_count: A cascade stops once it has this many adopters beyond the first hop.

    Returns:
        The expected spreads, [len(users)]; 0 for a user who has already adopted or has no followers.
    """
    spreads = np.zeros(len(users))
    users = np.asarray(users, np.int64)

    def process_chunk(start: int, stop: int) -> None:
        workspace = _get_workspace(parameters)
        _fill_individual_spreads(
            parameters, workspace, users[start:stop], simulation_count, max_indirect_count, spreads[start:stop]
        )

    run_in_parallel(process_chunk, len(users), min_chunk_size=1, chunks_per_thread=32)
    return spreads


def estimate_uncovered_fraction(parameters: DiffusionParameters, user: int, covered: np.ndarray) -> float:
    """Return the fraction of the spread of `user` that other seeds do not already reach, or 1 if the spread is 0.

    `covered`, bool [simulations, users], marks the users that the other seeds reach in each simulation.
    """

    def process_chunk(start: int, stop: int) -> np.ndarray:
        return _compute_uncovered_spreads(start, stop, parameters, _get_workspace(parameters), user, covered)

    chunks = run_in_parallel(process_chunk, len(covered), min_chunk_size=32)
    uncovered_spread, total_spread = np.concatenate(chunks).sum(0)
    return uncovered_spread / total_spread if total_spread else 1.0


def _get_workspace(parameters: DiffusionParameters) -> CascadeWorkspace:
    """Return the calling thread's buffers."""
    user_count = len(parameters.rate)
    return CascadeWorkspace(
        activation_time=get_scratch_array("activation time", user_count, np.int32),
        reached_users=get_scratch_array("listed users", user_count, np.int32),
    )


@bare_kernel
def _fill_prefix_sums(
    start: int, stop: int, followers: AdjacencyIndex, susceptibility: np.ndarray, prefix_sums: np.ndarray
) -> None:
    """Fill `prefix_sums` for the follower lists of the users in [start, stop)."""
    for user in range(start, stop):
        total = 0.0
        for edge in range(followers.start[user], followers.start[user + 1]):
            total += susceptibility[followers.user[edge]]
            prefix_sums[edge] = total


@kernel
def _simulate_cascade(
    parameters: DiffusionParameters, workspace: CascadeWorkspace, heap: list, seeds: np.ndarray, simulation: int,
    max_indirect_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Simulate one cascade in order of activation time, as in Dijkstra's algorithm.

    `heap` holds the pending packed activations, and is empty before and after the call.

    Returns:
        (direct_stop, reached_count). `workspace.reached_users` lists the seeds, then the users whom a seed activated
        up to index `direct_stop`, and then all other adopters up to index `reached_count`.
    """
    followers, cumulative_susceptibility, rates, log_rate_std, delay_quantiles, user_keys, adoption_value = parameters
    activation_time, reached_users = workspace
    reached_count = len(seeds)
    direct_stop = len(seeds)
    for index in range(len(seeds)):
        activation_time[seeds[index]] = 1
        reached_users[index] = seeds[index]
        heapq.heappush(heap, seeds[index])  # packed with time 0
    while len(heap):
        activation = heapq.heappop(heap)
        user = activation & USER_MASK
        time = activation >> USER_BITS
        edge = followers.start[user]
        edge_stop = followers.start[user + 1]
        if time + 1 != activation_time[user]:  # superseded by an earlier activation
            continue
        if edge == edge_stop or adoption_value[user] < 0 or reached_count - direct_stop >= max_indirect_count:
            continue
        random_bits = mix_bits(user_keys[user], simulation)
        rate = rates[user]
        if log_rate_std[user]:
            # Multiply by a log-normal factor with mean 1, using the Box-Muller transform.
            radius = math.sqrt(-2 * math.log(1 - to_unit_float(mix_bits(random_bits, 1))))
            normal = radius * math.cos(2 * math.pi * to_unit_float(mix_bits(random_bits, 2)))
            rate *= math.exp(log_rate_std[user] * (normal - log_rate_std[user] / 2))
        # Activations are a Poisson process along the cumulative susceptibility: take exponential steps, and find
        # the follower at each offset by binary search.
        offset = -math.log(1 - to_unit_float(random_bits)) / rate
        while offset < cumulative_susceptibility[edge_stop - 1]:
            edge = find_upper_bound(cumulative_susceptibility, edge, edge_stop, offset)
            random_bits = mix_bits(random_bits, 3)
            follower = np.int64(followers.user[edge])
            arrival_time = time + delay_quantiles[random_bits % np.uint64(DELAY_QUANTILE_COUNT)]
            if (
                arrival_time <= HORIZON_STEPS
                and adoption_value[follower] >= 0
                and not 0 < activation_time[follower] <= arrival_time + 1
            ):
                if not activation_time[follower]:
                    reached_users[reached_count] = follower
                    reached_count += 1
                activation_time[follower] = arrival_time + 1
                heapq.heappush(heap, arrival_time << USER_BITS | follower)
            offset -= math.log(1 - to_unit_float(random_bits)) / rate
        if time == 0:  # `user` is a seed
            direct_stop = reached_count
    for index in range(reached_count):
        activation_time[reached_users[index]] = 0
    return direct_stop, reached_count


@kernel
def _fill_seed_set_spreads(
    start: int, stop: int, parameters: DiffusionParameters, workspace: CascadeWorkspace, seeds: np.ndarray,
    covered: np.ndarray, spreads: np.ndarray,
) -> None:  # fmt: skip
    """Fill `spreads[start:stop]`, and mark the reached users in `covered` unless it is empty."""
    heap = [np.int64(0) for _ in range(0)]  # an empty list whose element type numba can infer
    for simulation in range(start, stop):
        _, reached_count = _simulate_cascade(parameters, workspace, heap, seeds, simulation, np.int64(UNLIMITED))
        for user in workspace.reached_users[len(seeds) : reached_count]:
            spreads[simulation] += parameters.adoption_value[user]
            if len(covered):
                covered[simulation % len(covered), user] = True


@kernel
def _fill_individual_spreads(
    parameters: DiffusionParameters, workspace: CascadeWorkspace, users: np.ndarray, simulation_count: int,
    max_indirect_count: int, spreads: np.ndarray,
) -> None:  # fmt: skip
    """Fill `spreads` with the expected spread of each of `users` as the only seed."""
    heap = [np.int64(0) for _ in range(0)]
    followers = parameters.followers
    for index in range(len(users)):
        user = users[index]
        if parameters.adoption_value[user] < 0 or followers.start[user] == followers.start[user + 1]:
            continue
        spread = 0.0
        previous_sum = np.float32(0)
        for edge in range(followers.start[user], followers.start[user + 1]):
            susceptibility = parameters.cumulative_susceptibility[edge] - previous_sum
            probability = -math.expm1(-parameters.rate[user] * susceptibility)  # of at least one activation
            spread += probability * max(parameters.adoption_value[followers.user[edge]], 0)
            previous_sum = parameters.cumulative_susceptibility[edge]
        for simulation in range(simulation_count):
            direct_stop, reached_count = _simulate_cascade(
                parameters, workspace, heap, users[index : index + 1], simulation, max_indirect_count
            )
            for reached_index in range(direct_stop, reached_count):
                spread += parameters.adoption_value[workspace.reached_users[reached_index]] / simulation_count
        spreads[index] = spread


@kernel
def _compute_uncovered_spreads(
    start: int, stop: int, parameters: DiffusionParameters, workspace: CascadeWorkspace, user: int, covered: np.ndarray
) -> np.ndarray:
    """Return (spread outside `covered`, total spread) of `user` for each simulation in [start, stop)."""
    heap = [np.int64(0) for _ in range(0)]
    seeds = np.array([user])
    spreads = np.zeros((stop - start, 2))
    for simulation in range(start, stop):
        _, reached_count = _simulate_cascade(parameters, workspace, heap, seeds, simulation, np.int64(UNLIMITED))
        for adopter in workspace.reached_users[1:reached_count]:
            spreads[simulation - start, 0] += 0 if covered[simulation, adopter] else parameters.adoption_value[adopter]
            spreads[simulation - start, 1] += parameters.adoption_value[adopter]
    return spreads
