"""Exact sampling of simulated cascades, and the true adoption probabilities under the same model.

A cascade is the sequence of users who adopt (act on) one item. Times are seconds from the start of the simulation.
From the launch of item i, the hazard (instantaneous adoption rate) of user u is

    hazard(t) = share[topic(i), u] * (steady_rate(i) + burst_size(i) * exp(-(t - launch(i)) / decay(i)) / decay(i))
              + sum over followees v who adopted at t_v < t of effect(v, u) * exp(-(t - t_v) / DECAY_TIME) / DECAY_TIME

A followee's term is scaled by the followee's rating and stops when the edge ends. A pause scales all terms. Each term
is a Poisson process of triggers, and a user adopts at the first trigger, rounded up to a whole second. Random numbers
are hashes (`mix_bits`) of a seed and of what they decide, so results do not depend on the thread count.
"""

import heapq
import math
from typing import Any, NamedTuple

import numpy as np

from influence.data.simulate.random_graph import SimulatedGraph
from influence.kernels import find_upper_bound, kernel, mix_bits, to_bounded_int, to_unit_float

DAY = 86_400
START = 1_704_067_200  # 2024-01-01 00:00:00 UTC
DURATION = 30 * DAY
DECAY_TIME = 86_400.0  # time constant of peer influence
# An edge is strong or weak at random, with a mean weight of 1.
STRONG_EDGE_FRACTION = 0.2
STRONG_EDGE_WEIGHT = 4.0
WEAK_EDGE_WEIGHT = 0.25
RATING_MULTIPLIERS = (0.0, 0.0, 0.5, 1.5, 3.0)  # peer effect of ratings 1 to 5 when `ratings` is 1; the mean is 1
MAX_TIME = 2**63 - 1  # the time of an event that never occurs
USER_BITS = 31  # a trigger is encoded as (seconds after the window's start) << USER_BITS | user


class HazardParameters(NamedTuple):
    """The parameters of the hazard. effect(v, u) = susceptibility[u] * persuasion[v] * edge weight * rating factor."""

    cumulative_share: np.ndarray  # [topics, users + 1]: cumulative distribution of external triggers over users
    susceptibility: np.ndarray  # [users]
    persuasion: np.ndarray  # [users]
    max_peer_effect: float  # upper bound of effect(v, u) / persuasion[v]
    edge_seed: np.uint64  # determines edge weights, edge end times and ratings
    topic: np.ndarray  # [items]
    launch_time: np.ndarray  # [items]
    burst_decay_time: np.ndarray  # [items]
    steady_rate: np.ndarray  # [items]: external triggers per second, over all users
    burst_size: np.ndarray  # [items]: expected external triggers in the launch burst, over all users
    ratings: float  # from 0 to 1: how strongly an adopter's rating scales the peer effect
    unfollowing: float  # fraction of edges that end
    pausing: float  # fraction of triggers that a paused user ignores
    pause_interval: np.ndarray  # [users, 2]: each user is paused during (first time, second time]


@kernel
def _compute_rating(parameters: HazardParameters, user: int, item: int) -> int:
    """Return the user's pseudorandom rating of the item, from 1 to 5."""
    return 1 + to_bounded_int(mix_bits(mix_bits(parameters.edge_seed, -1 - item), user), 5)


@kernel
def _compute_edge_end_time(parameters: HazardParameters, followee: int, user: int) -> int:
    """Return the time at which `user` unfollows `followee`, or `MAX_TIME`."""
    bits = mix_bits(mix_bits(parameters.edge_seed, (followee << 32) + user), followee)
    if to_unit_float(bits) < parameters.unfollowing:
        return 1 + to_bounded_int(mix_bits(bits, user), DURATION)
    return MAX_TIME


@kernel
def compute_edge_end_times(parameters: HazardParameters, followees: np.ndarray, followers: np.ndarray) -> np.ndarray:
    """Return the end time of each (followee, follower) edge, or `MAX_TIME` for one that does not end."""
    end_times = np.empty(len(followees), np.int64)
    for i in range(len(end_times)):
        end_times[i] = _compute_edge_end_time(parameters, np.int64(followees[i]), np.int64(followers[i]))
    return end_times


@kernel
def compute_ratings(parameters: HazardParameters, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the rating, from 1 to 5, of each (user, item) pair."""
    ratings = np.empty(len(users), np.int64)
    for i in range(len(ratings)):
        ratings[i] = _compute_rating(parameters, np.int64(users[i]), np.int64(items[i]))
    return ratings


@kernel
def _compute_peer_effect(parameters: HazardParameters, followee: int, user: int, item: int) -> float:
    """Return effect(followee, user) for an item, without the factor `persuasion[followee]`."""
    is_strong = to_unit_float(mix_bits(parameters.edge_seed, (followee << 32) + user)) < STRONG_EDGE_FRACTION
    rating_factor = 1 + parameters.ratings * (RATING_MULTIPLIERS[_compute_rating(parameters, followee, item) - 1] - 1)
    return parameters.susceptibility[user] * (STRONG_EDGE_WEIGHT if is_strong else WEAK_EDGE_WEIGHT) * rating_factor


@kernel
def _draw_exponential(bits: np.uint64) -> float:
    """Convert random bits to an exponential variate with mean 1."""
    return -math.log(1.0 - to_unit_float(bits))


@kernel
def _integrate_external_rate(parameters: HazardParameters, item: int, start: int, stop: int) -> tuple[float, float]:
    """Return the expected numbers of steady triggers and of burst triggers in (start, stop], over all users."""
    start_age = max(start - parameters.launch_time[item], 0)
    stop_age = max(stop - parameters.launch_time[item], 0)
    decay_time = parameters.burst_decay_time[item]
    burst_fraction = math.exp(-start_age / decay_time) - math.exp(-stop_age / decay_time)
    return parameters.steady_rate[item] * (stop_age - start_age), parameters.burst_size[item] * burst_fraction


@kernel
def simulate_cascade(
    graph: SimulatedGraph,
    parameters: HazardParameters,
    item: int,
    past_adopters: np.ndarray,
    start: int,
    stop: int,
    seed: np.uint64,
    excluded_user: int,
    adoption_times: np.ndarray,
    new_adopters: np.ndarray,
) -> int:
    """Continue an item's cascade over the window (start, stop].

    Args:
        graph: The follower graph.
        parameters: The hazard's parameters.
        item: The item's index.
        past_adopters: The users who adopted up to `start`.
        start: The window's exclusive start.
        stop: The window's inclusive end.
        seed: The random seed. Draws are keyed on the adopter who causes them, so excluding a user changes only the
            consequences of that user's adoption.
        excluded_user: A user who cannot adopt, or -1.
        adoption_times: [users], with the times of `past_adopters` and `MAX_TIME` elsewhere. Receives the new times.
        new_adopters: Receives the new adopters in time order.

    Returns:
        The number of new adopters.
    """
    triggers = [MAX_TIME]  # a min-heap of encoded triggers, with one sentinel

    # External triggers: a unit-rate Poisson process, mapped to times by the inverse cumulative intensity.
    cumulative_share = parameters.cumulative_share[parameters.topic[item]]
    decay_time = parameters.burst_decay_time[item]
    first_time = max(start, parameters.launch_time[item])
    steady_mass, burst_mass = _integrate_external_rate(parameters, item, start, stop)
    bits = mix_bits(seed, len(adoption_times))
    mass = _draw_exponential(bits)
    while mass < steady_mass + burst_mass:
        if mass < steady_mass:
            delay = (stop - first_time) * mass / steady_mass
        else:
            burst_quantile = (mass - steady_mass) / burst_mass
            delay = -decay_time * math.log(1.0 - burst_quantile * (1.0 - math.exp((first_time - stop) / decay_time)))
        bits = mix_bits(bits, item)
        user: Any = find_upper_bound(cumulative_share, np.int64(0), len(adoption_times), to_unit_float(bits)) - 1
        heapq.heappush(triggers, (min(first_time + 1 + int(delay), stop) - start) << USER_BITS | user)
        bits = mix_bits(bits, item)
        mass += _draw_exponential(bits)

    # Peer triggers: first from the past adopters, and then from each new adopter in time order.
    new_count = 0
    replayed_count = 0
    while replayed_count < len(past_adopters) or len(triggers) > 1:
        if replayed_count < len(past_adopters):
            adopter: Any = np.int64(past_adopters[replayed_count])
            replayed_count += 1
        else:
            trigger = heapq.heappop(triggers)
            adopter = trigger & (2**USER_BITS - 1)
            if adoption_times[adopter] != MAX_TIME or adopter == excluded_user:
                continue
            trigger_time = start + (trigger >> USER_BITS)
            is_paused = parameters.pause_interval[adopter, 0] < trigger_time <= parameters.pause_interval[adopter, 1]
            if is_paused and to_unit_float(mix_bits(seed, -trigger)) < parameters.pausing:
                continue
            adoption_times[adopter] = trigger_time
            new_adopters[new_count] = adopter
            new_count += 1
        # Poisson thinning: step along the follower list at the maximum rate and reject some steps, so that the cost
        # is proportional to the number of triggers instead of the number of edges.
        current_time = max(start, adoption_times[adopter])
        remaining_fraction = math.exp((adoption_times[adopter] - current_time) / DECAY_TIME)
        max_rate = parameters.max_peer_effect * parameters.persuasion[adopter] * remaining_fraction
        bits = mix_bits(seed, adopter)
        offset = graph.follower_offsets[adopter] + _draw_exponential(bits) / max_rate
        while offset < graph.follower_offsets[adopter + 1]:
            user = np.int64(graph.follower[int(offset)])
            acceptance_bits = mix_bits(bits, item)
            delay_bits = mix_bits(acceptance_bits, item)
            bits = mix_bits(delay_bits, item)
            threshold = to_unit_float(acceptance_bits) * parameters.max_peer_effect
            if threshold < _compute_peer_effect(parameters, adopter, user, item):
                time = current_time + 1 + int(DECAY_TIME * _draw_exponential(delay_bits))
                if time <= min(stop, _compute_edge_end_time(parameters, adopter, user)):
                    heapq.heappush(triggers, (time - start) << USER_BITS | user)
            offset += _draw_exponential(bits) / max_rate
    return new_count


@kernel
def _integrate_hazard(
    graph: SimulatedGraph, parameters: HazardParameters, item: int, user: int, start: int, stop: int, times: np.ndarray
) -> tuple[float, int]:
    """Return the user's hazard integrated over (start, stop], and the latest adoption time among the followees.

    `times` holds every user's adoption time. The returned time is at least `start`.
    """
    total, latest_time = _integrate_unpaused_hazard(graph, parameters, item, user, start, stop, times)
    pause_start = max(start, parameters.pause_interval[user, 0])
    pause_stop = min(stop, parameters.pause_interval[user, 1])
    if parameters.pausing and pause_start < pause_stop:
        paused_total = _integrate_unpaused_hazard(graph, parameters, item, user, pause_start, pause_stop, times)[0]
        total -= parameters.pausing * paused_total
    return max(total, 0.0), latest_time


@kernel
def _integrate_unpaused_hazard(
    graph: SimulatedGraph, parameters: HazardParameters, item: int, user: int, start: int, stop: int, times: np.ndarray
) -> tuple[float, int]:
    """Compute `_integrate_hazard` as if the user never paused."""
    steady_mass, burst_mass = _integrate_external_rate(parameters, item, start, stop)
    cumulative_share = parameters.cumulative_share[parameters.topic[item]]
    total = (steady_mass + burst_mass) * (cumulative_share[user + 1] - cumulative_share[user])
    latest_time = start
    for edge in range(graph.followee_offsets[user], graph.followee_offsets[user + 1]):
        followee = np.int64(graph.followee[edge])
        time = times[followee]
        if time != MAX_TIME:
            edge_stop = min(stop, _compute_edge_end_time(parameters, followee, user))
            fraction = math.exp(min(time - start, 0) / DECAY_TIME) - math.exp(min(time - edge_stop, 0) / DECAY_TIME)
            effect = _compute_peer_effect(parameters, followee, user, item) * parameters.persuasion[followee]
            total += effect * max(fraction, 0.0)
            latest_time = max(latest_time, time)
    return total, latest_time


@kernel
def estimate_adoption_probabilities(
    graph: SimulatedGraph,
    parameters: HazardParameters,
    item: int,
    past_adopters: np.ndarray,
    start: int,
    stop: int,
    seed: np.uint64,
    continuation_count: int,
    users: np.ndarray,
    adoption_times: np.ndarray,
    new_adopters: np.ndarray,
) -> np.ndarray:
    """Return, for each of `users`, the mean of 1 - exp(-integrated hazard) over continuations without that user.

    One simulated continuation of the cascade serves all users. It is repeated with a user excluded only if that user's
    adoption may have caused a followee's. `adoption_times` and `new_adopters` have the shape [2, all users]: row 0 is
    for the shared continuation and row 1 for the repeats. `adoption_times` is restored before returning. The other
    arguments are those of `simulate_cascade`.
    """
    probabilities = np.zeros(len(users))
    shared_times = adoption_times[0]
    repeat_times = adoption_times[1]
    for continuation in range(continuation_count):
        bits = mix_bits(seed, continuation)
        shared_count = simulate_cascade(
            graph, parameters, item, past_adopters, start, stop, bits, np.int64(-1), shared_times, new_adopters[0]
        )
        for index in range(len(users)):
            user = users[index]
            if shared_times[user] <= start:
                continue
            hazard, latest_time = _integrate_hazard(graph, parameters, item, user, start, stop, shared_times)
            if latest_time > shared_times[user]:
                repeat_count = simulate_cascade(
                    graph, parameters, item, past_adopters, start, stop, bits, user, repeat_times, new_adopters[1]
                )
                hazard, latest_time = _integrate_hazard(graph, parameters, item, user, start, stop, repeat_times)
                for i in range(repeat_count):
                    repeat_times[new_adopters[1, i]] = MAX_TIME
            probabilities[index] -= math.expm1(-hazard) / continuation_count
        for i in range(shared_count):
            shared_times[new_adopters[0, i]] = MAX_TIME
    return probabilities
