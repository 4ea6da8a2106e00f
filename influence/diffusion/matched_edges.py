"""The shuffle test's statistic: edges between an item's adopters, against the same edges with their followees swapped.

For two edges a -> b and c -> d, the contrast is k(a, b) + k(c, d) - k(a, d) - k(c, b), where k is 1 if the follower
adopts within a horizon after the followee. Every adopter keeps its timestamp and is on both sides of the contrast, so
a user who is early or late, for any reason, cancels. What can remain is assortativity: edges that join early users to
early users. It cancels too where a resembles c or b resembles d, so edges are matched on both users' expected delay.

An adoption is a user's first action on an item, and the horizon is the longest lag that counts as following another
adoption. A *window* is a time range of one item, and a *block* is a few matched edges in one window.
"""

from typing import NamedTuple

import numpy as np

from influence.data.log import compute_row_offsets
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.kernels import bare_kernel, find_sorted_index, inner_kernel
from influence.runtime import run_in_parallel

WINDOW_HORIZONS = 8  # the length of the windows into which each item's adoptions are divided
BLOCK_SIZE = 8  # the maximum number of edges that swap followees with each other


class Contrasts(NamedTuple):
    """The observed statistic, and its excess over the swapped edges."""

    followed_count: int  # adoptions within a horizon after a followee's
    excess: np.ndarray  # [blocks]: each block's part of that count minus its part after swaps; mean 0 without influence


class _Edges(NamedTuple):
    """Edges as indices of adoptions, sorted by block. A mutual pair of edges is one row, in a random direction."""

    follower: np.ndarray
    followee: np.ndarray
    is_mutual: np.ndarray
    block_start: np.ndarray  # [blocks + 1]


def compute_contrasts(
    pairs: CoadoptionPairs, time: np.ndarray, expected_rank: np.ndarray, horizon: int, rng: np.random.Generator
) -> Contrasts:
    """Compare the edges that were valid throughout a window with swapped edges, in blocks of similar edges.

    Args:
        pairs: The adoptions, and the edges between adopters of the same item.
        time: A timestamp for each adoption: `pairs.time`, or a permutation of it within items.
        expected_rank: For each adoption, the score on which users are matched.
        horizon: The longest lag that counts, in ticks.
        rng: Orders equal scores and directs mutual edges.

    Returns:
        The count of adoptions that follow a followee's, and each block's excess.
    """
    adoption_count = len(time)
    window, window_start, window_length = _assign_windows(pairs, time, horizon)
    # An edge that began or ended within the window may have done so because of the adoptions.
    start = window_start[pairs.follower_row]
    is_valid = (pairs.valid_from < start) & (pairs.valid_until - window_length >= start)
    is_kept = is_valid & (window[pairs.follower_row] == window[pairs.followee_row])
    keys = np.unique(pairs.follower_row[is_kept] * adoption_count + pairs.followee_row[is_kept])
    follower, followee = np.divmod(keys, adoption_count)
    lag = time[follower] - time[followee]
    is_followed = (lag > 0) & (lag <= horizon)

    # An adoption counts once, so an edge's weight is the probability that no other edge of the adoption counts.
    followee_start = compute_row_offsets(follower, adoption_count)
    miss_rate = 1 - is_followed.sum() / max(len(keys), 1)
    weight = miss_rate ** (np.diff(followee_start) - 1).clip(0)

    is_mutual = np.isin(followee * adoption_count + follower, keys, assume_unique=True)
    edges = _match_edges(follower, followee, is_mutual, window, expected_rank, rng)
    excess = np.zeros(len(edges.block_start) - 1)
    run_in_parallel(_sum_contrasts, len(excess), edges, followee_start, followee, time, weight, horizon, excess)
    return Contrasts(len(np.unique(follower[is_followed])), excess)


def _assign_windows(pairs: CoadoptionPairs, time: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each adoption's window index and window start, and the windows' length. No two items share a window."""
    length = min(WINDOW_HORIZONS * horizon, 2**62)
    item_start = np.searchsorted(pairs.item, pairs.item)
    launch_time = pairs.time[item_start]
    window_number = (time - launch_time) // length
    window = np.unique(item_start * (window_number.max() + 1) + window_number, return_inverse=True)[1]
    return window, launch_time + window_number * length, length


def _match_edges(
    follower: np.ndarray, followee: np.ndarray, is_mutual: np.ndarray, window: np.ndarray, expected_rank: np.ndarray,
    rng: np.random.Generator,
) -> _Edges:  # fmt: skip
    """Divide each window's edges into strata by the followee's score, and each stratum into blocks by the follower's.

    A window with n blocks has about sqrt(n) strata, so both matches get closer as the log grows. Swapping followees
    within a block changes neither division.
    """
    is_listed = ~is_mutual | (follower < followee)
    is_reversed = is_mutual & (rng.random(len(follower)) < 0.5)
    source = np.where(is_reversed, followee, follower)[is_listed]
    target = np.where(is_reversed, follower, followee)[is_listed]
    is_mutual = is_mutual[is_listed]

    group = 2 * window[source] + is_mutual  # mutual and one-way edges are never matched with each other
    order, index, size = _sort_within_groups(group, expected_rank[target], rng)
    stratum = np.empty_like(order)
    stratum[order] = np.cumsum(_mark_part_starts(index, size, np.sqrt(size / BLOCK_SIZE).round().clip(1)))
    order, index, size = _sort_within_groups(stratum, expected_rank[source], rng)
    block_start = np.flatnonzero(_mark_part_starts(index, size, np.ceil(size / BLOCK_SIZE)))
    return _Edges(source[order], target[order], is_mutual[order], np.append(block_start, len(order)))


def _sort_within_groups(
    group: np.ndarray, score: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort rows by `group` and then by `score`, with equal scores in random order.

    Returns:
        The sort order, each sorted row's index within its group, and the size of each sorted row's group.
    """
    order = rng.permutation(len(group))
    order = order[np.lexsort([score[order], group[order]])]
    sizes = np.bincount(group)
    sorted_group = group[order]
    return order, np.arange(len(order)) - (sizes.cumsum() - sizes)[sorted_group], sizes[sorted_group]


def _mark_part_starts(index: np.ndarray, size: np.ndarray, part_count: np.ndarray) -> np.ndarray:
    """Return whether each row begins a part, where a group of `size` rows is cut into `part_count` equal parts."""
    return index * part_count % size < part_count


@inner_kernel
def _are_adjacent(followee_start: np.ndarray, followees: np.ndarray, row: int, other_row: int) -> bool:
    """Return whether two adoptions are the same or have an edge in either direction."""
    return (
        row == other_row
        or find_sorted_index(followees, followee_start[row], followee_start[row + 1], other_row) >= 0
        or find_sorted_index(followees, followee_start[other_row], followee_start[other_row + 1], row) >= 0
    )


@inner_kernel
def _score_edge(
    time: np.ndarray, weight: np.ndarray, horizon: int, follower: int, followee: int, is_mutual: bool
) -> float:
    """Return the later adoption's weight if it is a follower's and within `horizon` of the other, or else 0."""
    lag = time[follower] - time[followee]
    if 0 < lag <= horizon:
        return weight[follower]
    return weight[followee] if is_mutual and 0 < -lag <= horizon else 0.0


@bare_kernel
def _sum_contrasts(
    first_block: int, stop_block: int, edges: _Edges, followee_start: np.ndarray, followees: np.ndarray,
    time: np.ndarray, weight: np.ndarray, horizon: int, excess: np.ndarray,
) -> None:  # fmt: skip
    """Fill `excess[first_block:stop_block]` from the contrasts of each block's pairs of edges a -> b and c -> d.

    A swap that would make a self-loop or repeat an edge is skipped, as its inverse is.
    """
    for block in range(first_block, stop_block):
        start = edges.block_start[block]
        stop = edges.block_start[block + 1]
        is_mutual = edges.is_mutual[start]
        for first in range(start, stop):
            a = edges.follower[first]
            b = edges.followee[first]
            for second in range(start, first):
                c = edges.follower[second]
                d = edges.followee[second]
                if _are_adjacent(followee_start, followees, a, d) or _are_adjacent(followee_start, followees, c, b):
                    continue
                observed = _score_edge(time, weight, horizon, a, b, is_mutual)
                observed += _score_edge(time, weight, horizon, c, d, is_mutual)
                swapped = _score_edge(time, weight, horizon, a, d, is_mutual)
                swapped += _score_edge(time, weight, horizon, c, b, is_mutual)
                excess[block] += (observed - swapped) / (stop - start - 1)
