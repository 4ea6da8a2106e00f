"""The scan that evaluates a surrogate model for some users against the items, and keeps each user's best items.

    pair term = item term + user vector . item vector + (user weights + item weights) . signals

The signals are log2(1 + x) of sums over the user's history and the followees' histories, which are sparse:

| signal | x is proportional to |
|---|---|
| 0 | the mean co-adoption similarity of the item to the user's items |
| 1 to 3 | the sums of the three kinds of similarity, with each of the user's items weighted by 1 / (1 + age) |
| 4 | the number of followees who have adopted the item |
| 5 | the same, with each weighted by 1 / (1 + age) |
| 6 | signal 5's weights, divided by the square root of the followee's number of adoptions |
| 7 to 9 | the three kinds of two-hop path weight, per followee |

Ages are in horizons. The logarithm is read from the bits of the float, so it is linear between powers of two.
"""

import math
from typing import NamedTuple

import numpy as np

from influence.data.constants import USER_MASK
from influence.data.graph import AdjacencyIndex
from influence.data.log import EventLog
from influence.data.point_in_time import find_user_range, prefetch_rows, sample_neighbors
from influence.kernels import bare_kernel, find_upper_bound, inner_kernel
from influence.retrieval.item_tiles import ItemTile, ItemTiles
from influence.runtime import run_in_parallel

SIGNAL_COUNT = 10
MAX_USER_ITEMS = 128  # latest items of the user, and of each followee
MAX_FOLLOWEES = 512
MAX_PATH_FOLLOWEES = 64  # evenly spaced among those
ONE_BITS = 0x3F800000  # of the float32 1.0
LOG2_PER_BIT = 2.0**-23
# The scan ends when the tiles that are left would add under this fraction to the kept items' summed estimate.
MAX_SKIPPED_SHARE = 0.03


class ItemTerms(NamedTuple):
    """The items' part of the pair term, by rank."""

    terms: np.ndarray  # float32 [items]
    vectors: np.ndarray  # float32 [factors, items]
    weights: np.ndarray  # float32 [SIGNAL_COUNT, items]
    prices: np.ndarray  # float64 [items]: a pair's key is its pair term less log(1 + price / the user's threshold)


class UserTerms(NamedTuple):
    """The scanned users' part of the pair term."""

    users: np.ndarray  # int64 [users]
    vectors: np.ndarray  # float32 [users, factors]
    weights: np.ndarray  # float32 [users, SIGNAL_COUNT]
    thresholds: np.ndarray  # float64 [users], positive


class Heaps(NamedTuple):
    """Each scanned user's best items, as a min-heap in `offsets[user]:offsets[user + 1]`."""

    offsets: np.ndarray  # int64 [users + 1]
    keys: np.ndarray  # float32; -inf in an empty slot
    pair_terms: np.ndarray  # float32
    ranks: np.ndarray  # int32: the item's rank


class _ScanContext(NamedTuple):
    log: EventLog
    events: EventLog
    followees: AdjacencyIndex
    time: int
    horizon: int
    known_user_count: int  # higher indices are users that the tables lack
    item_ranks: np.ndarray


class _Workspace(NamedTuple):
    sums: np.ndarray  # float32 [SIGNAL_COUNT, tile size]: 1 + x, and all ones between users
    sum_bits: np.ndarray  # the same memory as int32
    pair_terms: np.ndarray  # float32 [tile size]
    followees: np.ndarray  # int32 [MAX_FOLLOWEES]


def scan_items(
    tiles: ItemTiles, item_terms: ItemTerms, user_terms: UserTerms, quotas: np.ndarray, skipped_pairs: np.ndarray
) -> Heaps:
    """Return the `quotas[k]` items with the highest keys for each user k, without adopted items and `skipped_pairs`."""
    offsets = np.append(0, np.cumsum(quotas))
    keys = np.full(offsets[-1], -np.inf, np.float32)
    heaps = Heaps(offsets, keys, np.zeros(offsets[-1], np.float32), np.full(offsets[-1], -1, np.int32))
    skipped_ranks = tiles.ranks[skipped_pairs >> 32]
    skipped = np.sort(((skipped_pairs & USER_MASK) << 32 | skipped_ranks)[skipped_ranks >= 0])
    context = _create_context(tiles)

    def scan_chunk(start: int, stop: int, tile: ItemTile, tile_terms: ItemTerms) -> None:
        _scan_tile(start, stop, context, tile, tile_terms, user_terms, skipped, _create_workspace(tile.size), heaps)

    for index in range(len(tiles)):
        tile = tiles.get_tile(index)
        ranks = slice(tile.first_rank, tile.first_rank + tile.size)
        tile_terms = ItemTerms(*(np.ascontiguousarray(array[..., ranks]) for array in item_terms))
        run_in_parallel(scan_chunk, len(quotas), tile, tile_terms, min_chunk_size=16)
        remaining_count = len(tiles) - index - 1
        if remaining_count and keys.min() > -np.inf:
            # The tiles' shares are taken to fall like 1 / rank ** 2, so the rest add up to `index + 1` times this one.
            estimates = np.exp(keys - keys.max())
            share = estimates[heaps.ranks >= tile.first_rank].sum() / estimates.sum()
            if share * min(index + 1, remaining_count) < MAX_SKIPPED_SHARE:
                break
    return heaps


def compute_signals(tiles: ItemTiles, pairs: np.ndarray, tile_count: int) -> np.ndarray:
    """Return float32 [pairs, SIGNAL_COUNT]. A pair whose item is not in the first `tile_count` tiles gets zeros."""
    signals = np.zeros((len(pairs), SIGNAL_COUNT), np.float32)
    users = pairs & USER_MASK
    ranks = tiles.ranks[pairs >> 32]
    context = _create_context(tiles)
    order = np.argsort(users, kind="stable")

    def read_chunk(start: int, stop: int, tile: ItemTile, rows: np.ndarray) -> None:
        _read_signals(context, tile, rows[start:stop], users, ranks, _create_workspace(tile.size), signals)

    for index in range(tile_count):
        rows = order[ranks[order] // tiles.size == index]
        run_in_parallel(read_chunk, len(rows), tiles.get_tile(index), rows, min_chunk_size=512)
    return signals


def _create_context(tiles: ItemTiles) -> _ScanContext:
    tables = tiles.candidates.tables
    time = tiles.candidates.time
    followees = tables.graph.followees
    return _ScanContext(tables.log, tables.events, followees, time, tiles.horizon, len(tables.users), tiles.ranks)


def _create_workspace(size: int) -> _Workspace:
    sums = np.ones((SIGNAL_COUNT, size + 16), np.float32)  # The padding puts the rows in different cache sets.
    return _Workspace(sums, sums.view(np.int32), np.empty(size, np.float32), np.empty(MAX_FOLLOWEES, np.int32))


@inner_kernel
def _accumulate_sums(context: _ScanContext, tile: ItemTile, user: int, workspace: _Workspace) -> None:
    """Add one user's sums to `workspace.sums`. Each is scaled so that 1 is about the least that matters."""
    if user >= context.known_user_count:
        return
    log = context.log
    events = context.events
    time = context.time
    horizon = context.horizon
    sums = workspace.sums
    similar_items = tile.similar_items
    paths = tile.paths
    followees = workspace.followees[: sample_neighbors(context.followees, user, time, workspace.followees)]
    prefetch_rows(log.user_offsets, log.user_time, followees)
    prefetch_rows(log.user_offsets, log.user_item, followees)
    prefetch_rows(paths.offsets, paths.entries, followees)

    start, stop = find_user_range(events, user, time)
    start = max(start, stop - MAX_USER_ITEMS)
    mean_weight = np.float32(1e3 / max(stop - start, 1))
    for row in range(start, stop):
        item = events.user_item[row]
        decay = np.float32(1e4 * horizon / (horizon + time - events.user_time[row]))
        for entry in similar_items.entries[similar_items.offsets[item] : similar_items.offsets[item + 1]]:
            position = np.uint32(entry.position)
            base, recent_adopter, sequence = entry.sums[0], entry.sums[1], entry.sums[2]
            sums[0, position] += mean_weight * base
            sums[1, position] += decay * base
            sums[2, position] += decay * recent_adopter
            sums[3, position] += decay * sequence

    path_followees = followees[:: len(followees) // MAX_PATH_FOLLOWEES + 1]
    path_weight = np.float32(1e4 / max(len(path_followees), 1))
    for followee in path_followees:
        for entry in paths.entries[paths.offsets[followee] : paths.offsets[followee + 1]]:
            position = np.uint32(entry.position)
            path, recent, shared = entry.sums[0], entry.sums[1], entry.sums[2]
            sums[7, position] += path_weight * path
            sums[8, position] += np.float32(10) * path_weight * recent
            sums[9, position] += path_weight * shared

    for followee in followees:
        start, stop = find_user_range(log, followee, time)
        selectivity = np.float32(50 / math.sqrt(stop - start + 1))
        for row in range(max(start, stop - MAX_USER_ITEMS), stop):
            position = np.uint32(context.item_ranks[log.user_item[row]] - tile.first_rank)
            if position < tile.size:
                decay = np.float32(horizon / (horizon + time - log.user_time[row]))
                sums[4, position] += np.float32(1)
                sums[5, position] += np.float32(20) * decay
                sums[6, position] += selectivity * decay


@bare_kernel
def _read_signals(
    context: _ScanContext,
    tile: ItemTile,
    rows: np.ndarray,
    users: np.ndarray,
    ranks: np.ndarray,
    workspace: _Workspace,
    signals: np.ndarray,
) -> None:
    """Fill `signals[rows]`. The rows are sorted by user."""
    user = -1
    for row in rows:
        if users[row] != user:
            user = users[row]
            for signal in range(SIGNAL_COUNT):
                for position in range(tile.size):
                    workspace.sums[signal, position] = 1
            _accumulate_sums(context, tile, user, workspace)
        for signal in range(SIGNAL_COUNT):
            signals[row, signal] = (workspace.sum_bits[signal, ranks[row] - tile.first_rank] - ONE_BITS) * LOG2_PER_BIT


@bare_kernel
def _scan_tile(
    start: int,
    stop: int,
    context: _ScanContext,
    tile: ItemTile,
    item_terms: ItemTerms,
    user_terms: UserTerms,
    skipped: np.ndarray,
    workspace: _Workspace,
    heaps: Heaps,
) -> None:
    """Offer one tile's items to the heaps of the users `start:stop`. `skipped` is `user << 32 | rank`, ascending."""
    pair_terms = workspace.pair_terms
    size = np.uint64(tile.size)
    for index in range(start, stop):
        user = user_terms.users[index]
        _accumulate_sums(context, tile, user, workspace)
        for position in range(size):
            pair_terms[position] = item_terms.terms[position]
        for factor in range(len(item_terms.vectors)):
            user_value = user_terms.vectors[index, factor]
            item_values = item_terms.vectors[factor]
            for position in range(size):
                pair_terms[position] += user_value * item_values[position]
        for signal in range(SIGNAL_COUNT):
            user_value = user_terms.weights[index, signal]
            item_values = item_terms.weights[signal]
            bits = workspace.sum_bits[signal]
            for position in range(size):
                logarithm = np.float32(np.int32(bits[position] - ONE_BITS)) * np.float32(LOG2_PER_BIT)
                pair_terms[position] += (user_value + item_values[position]) * logarithm
                bits[position] = ONE_BITS

        first_row, last_row = find_user_range(
            context.log, user if user < context.known_user_count else -1, context.time
        )
        for item in context.log.user_item[first_row:last_row]:
            adopted_position = np.uint32(context.item_ranks[item] - tile.first_rank)
            if adopted_position < size:
                pair_terms[adopted_position] = -np.inf
        first_key = (user << 32) + tile.first_rank
        row = find_upper_bound(skipped, 0, len(skipped), first_key - 1)
        while row < len(skipped) and skipped[row] < first_key + tile.size:
            pair_terms[skipped[row] - first_key] = -np.inf
            row += 1

        root = heaps.offsets[index]
        min_key = heaps.keys[root]
        for position in range(size):
            key = pair_terms[position]
            if key > min_key:
                if item_terms.prices[position] > 0:
                    key -= math.log1p(item_terms.prices[position] / user_terms.thresholds[index])
                if key > min_key:
                    slot = _sift_down(heaps, root, heaps.offsets[index + 1], key)
                    heaps.keys[slot] = key
                    heaps.pair_terms[slot] = pair_terms[position]
                    heaps.ranks[slot] = tile.first_rank + np.int64(position)
                    min_key = heaps.keys[root]


@inner_kernel
def _sift_down(heaps: Heaps, root: int, stop: int, key: float) -> int:
    """Remove the root of a heap, and return the slot that is left free for an entry with `key`."""
    slot = root
    while True:
        child = 2 * slot - root + 1
        if child + 1 < stop:
            child += heaps.keys[child + 1] < heaps.keys[child]
        if child >= stop or heaps.keys[child] >= key:
            return slot
        heaps.keys[slot] = heaps.keys[child]
        heaps.pair_terms[slot] = heaps.pair_terms[child]
        heaps.ranks[slot] = heaps.ranks[child]
        slot = child
