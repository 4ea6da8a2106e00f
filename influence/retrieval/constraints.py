"""Selection of the list with the highest summed value within limits on its length and its rows per user and per item.

A row's value is its negated `cost`: the probability times the item's weight. With at most one of `per_user` and
`per_item`, taking the best rows in order is optimal. With both, that can lose half of the value, so an auction decides.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from influence.data.constants import USER_MASK
from influence.data.log import is_in_sorted
from influence.retrieval.auction import run_auction
from influence.retrieval.top_k import SCORED_PAIR_DTYPE

MIN_VALUE = 1e-300  # A row of no value still fills a free slot.
# The auction's bound on the relative loss grows with the pool, which keeps the number of bids nearly constant.
TOLERANCE_PER_ROW = 1e-8
TOLERANCE_RANGE = (1e-4, 0.01)
MAX_OMITTED_GAIN = 0.005  # the bound on the relative loss from the rows that a pool leaves on disk
MIN_SAMPLE_ROWS = 2_000_000  # how many rows on disk may join the pool in one pass
SPOOL_BLOCK_ROWS = 1_000_000


class ListLimits(NamedTuple):
    """The maximum number of rows in a list: in all, for each user and for each item. None is no limit."""

    top: int | None = None
    per_user: int | None = None
    per_item: int | None = None

    def compute_max_rows(self, user_count: int, item_count: int) -> int:
        """Return an upper bound on the length of a list over this many users and items."""
        row_count = min(
            user_count * min(self.per_user or item_count, item_count),
            item_count * min(self.per_item or user_count, user_count),
        )
        return min(self.top or row_count, row_count)


class ListSolution(NamedTuple):
    """A list, and the dual variables of its limits.

    A row outside the pool can improve the list only if its value exceeds its item's price plus its user's threshold.

    Attributes:
        rows: The list, best first.
        item_prices: float64 [items]: the value of one more row for the item. 0 unless it has `per_item` rows.
        user_thresholds: float64 [users]: the lowest value less price among the user's rows if the user has `per_user`
            rows, else that of the whole list if it has `top` rows, else 0.
    """

    rows: np.ndarray
    item_prices: np.ndarray
    user_thresholds: np.ndarray

    def compute_gains(self, rows: np.ndarray) -> np.ndarray:
        """Return an upper bound on what each of these unlisted rows would add to the list's value, if positive."""
        prices = self.item_prices[rows["pair"] >> 32] + self.user_thresholds[rows["pair"] & USER_MASK]
        return _get_values(rows) - prices


def select_list(rows: np.ndarray, limits: ListLimits) -> np.ndarray:
    """Return the list for a pool of distinct `SCORED_PAIR_DTYPE` rows, best first.

    The result does not depend on the pool's order. Its summed value is within 1% of the optimum for the pool, and is
    the optimum unless both `per_user` and `per_item` bind.
    """
    return _select_rows(rows, limits)[0]


def solve_list(rows: np.ndarray, limits: ListLimits, user_count: int, item_count: int) -> ListSolution:
    """Return the result of `select_list` with prices for the indices below `user_count` and `item_count`."""
    listed, pool_prices = _select_rows(rows, limits)
    item_prices = np.pad(pool_prices, (0, item_count - len(pool_prices)))
    profits = np.maximum(_get_values(listed) - item_prices[listed["pair"] >> 32], 0)
    list_price = profits.min() if len(listed) == limits.top else 0.0
    users = listed["pair"] & USER_MASK
    user_thresholds = _compute_lowest_values(users, profits, limits.per_user, user_count, list_price)
    return ListSolution(listed, item_prices, user_thresholds)


def select_list_from_blocks(
    blocks: Iterable[np.ndarray], limits: ListLimits, user_count: int, item_count: int, spool_directory: Path | None
) -> np.ndarray:
    """Do what `select_list` does, to within 1.5%, for more rows than fit in memory.

    The rows are written to a temporary file in `spool_directory`. Each pass over it adds to a pool a sample of the rows
    with a gain at the current prices, in proportion to that gain (column generation), until their sum is negligible.
    """
    pool = np.empty(0, SCORED_PAIR_DTYPE)
    solution = solve_list(pool, limits, user_count, item_count)
    generator = np.random.default_rng(0)
    with tempfile.TemporaryFile(dir=spool_directory) as spool:
        for block in blocks:
            spool.write(block.tobytes())
        while True:
            sample_size = max(MIN_SAMPLE_ROWS, 2 * len(solution.rows))
            sample = np.empty(0, SCORED_PAIR_DTYPE)
            priorities = np.empty(0)
            total_gain = 0.0
            has_free_slot = False
            for block in _read_other_rows(spool, np.sort(pool["pair"])):
                gains = solution.compute_gains(block)
                has_free_slot |= bool((gains == _get_values(block)).any())
                sample = np.concatenate([sample, block[gains > 0]])
                gains = gains[gains > 0]
                total_gain += gains.sum()
                priorities = np.concatenate([priorities, gains / (1 - generator.random(len(gains)))])
                if len(sample) > sample_size:
                    kept = np.argpartition(priorities, -sample_size)[-sample_size:]
                    sample = sample[kept]
                    priorities = priorities[kept]
            if not has_free_slot and total_gain <= MAX_OMITTED_GAIN * _get_values(solution.rows).sum():
                return solution.rows
            pool = np.concatenate([pool, sample])
            solution = solve_list(pool, limits, user_count, item_count)


def _read_other_rows(spool: IO[bytes], sorted_pairs: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows in `spool` whose pair is not in `sorted_pairs`."""
    spool.seek(0)
    while content := spool.read(SPOOL_BLOCK_ROWS * SCORED_PAIR_DTYPE.itemsize):
        block = np.frombuffer(content, SCORED_PAIR_DTYPE)
        yield block[~is_in_sorted(sorted_pairs, block["pair"])]


def _get_values(rows: np.ndarray) -> np.ndarray:
    return np.maximum(-rows["cost"], MIN_VALUE)


def _select_rows(rows: np.ndarray, limits: ListLimits) -> tuple[np.ndarray, np.ndarray]:
    """Return the list, and the prices of the first items. Later items have the price 0."""
    rows = rows.take(pl.DataFrame(rows).select(pl.arg_sort_by("cost", "pair")).to_series().to_numpy())
    users = rows["pair"] & USER_MASK
    items = rows["pair"] >> 32
    selected = _select_first_rows(users, limits.per_user)[: limits.top]
    if limits.per_item is None or np.bincount(items[selected]).max(initial=0) <= limits.per_item:
        return rows[selected], np.empty(0)
    values = _get_values(rows)
    selected = _select_first_rows(items, limits.per_item)[: limits.top]
    if limits.per_user is None or np.bincount(users[selected]).max() <= limits.per_user:
        list_price = values[selected[-1]] if len(selected) == limits.top else 0.0
        lowest = _compute_lowest_values(items[selected], values[selected], limits.per_item, items.max() + 1, list_price)
        return rows[selected], lowest - list_price
    tolerance = float(np.clip(TOLERANCE_PER_ROW * len(rows), *TOLERANCE_RANGE))
    selected, item_prices = run_auction(
        users, items, values, limits.top or len(rows), limits.per_user, limits.per_item, tolerance
    )
    return rows[selected], item_prices


def _select_first_rows(groups: np.ndarray, limit: int | None) -> np.ndarray:
    """Return the indices of the first `limit` rows of each group, ascending."""
    if limit is None:
        return np.arange(len(groups))
    ranks = pl.DataFrame({"group": groups}).select(pl.int_range(pl.len()).over("group")).to_series()
    return np.flatnonzero(ranks.to_numpy() < limit)


def _compute_lowest_values(
    groups: np.ndarray, values: np.ndarray, limit: int | None, group_count: int, default: float
) -> np.ndarray:
    """Return float64 [group_count]: the lowest value of each group that has `limit` rows, and `default` for others."""
    lowest_values = np.full(group_count, np.inf)
    np.minimum.at(lowest_values, groups, values)
    return np.where(np.bincount(groups, minlength=group_count) == limit, lowest_values, default)
