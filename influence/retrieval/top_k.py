"""Sorting of scored pairs, best first, in memory that does not grow with their number."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from influence.data.constants import USER_MASK

# `cost` is the negated probability and `pair` is `item << 32 | user`, so ascending order is best first and total.
SCORED_PAIR_DTYPE = np.dtype([("cost", np.float64), ("pair", np.int64)])
BLOCK_ROWS = 250_000  # about how many rows are sorted in memory at once
PIVOT_STRIDE = 256  # the external sort samples every 256th row of each sorted block


def build_scored_pairs(pairs: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Return packed pairs and their probabilities as rows of `SCORED_PAIR_DTYPE`."""
    rows = np.empty(len(pairs), SCORED_PAIR_DTYPE)
    rows["pair"] = pairs
    rows["cost"] = -probability
    return rows


def sort_scored_blocks(
    blocks: Iterable[np.ndarray], top: int | None, per_user: int | None, spool_directory: Path | None
) -> Iterator[np.ndarray]:
    """Yield the best rows of `blocks` in order, in at least one block.

    Args:
        blocks: Arrays of `SCORED_PAIR_DTYPE`, in any order.
        top: How many rows to keep in all, or None.
        per_user: How many rows to keep for each user before `top` applies, or None.
        spool_directory: Where to put the temporary file that is needed if there is neither limit.
    """
    if top is None and per_user is None:
        yield from _sort_externally(blocks, spool_directory)
        return
    best = np.empty(0, SCORED_PAIR_DTYPE)
    pending = []
    max_cost = np.inf
    for block in blocks:
        pending.append(block[block["cost"] <= max_cost])
        if sum(map(len, pending)) >= max(len(best), min(BLOCK_ROWS, top or BLOCK_ROWS)):
            best = select_top_k([best, *pending], top, per_user)
            pending = []
            max_cost = best["cost"][-1] if len(best) == top else np.inf
    best = select_top_k([best, *pending], top, per_user)
    yield from np.array_split(best, len(best) // BLOCK_ROWS + 1)


def select_top_k(blocks: list[np.ndarray], top: int | None, per_user: int | None) -> np.ndarray:
    """Return each user's best `per_user` rows, and of those the best `top`, best first. None is no limit."""
    rows = _sort_rows(blocks)
    if per_user is not None:
        ranks = pl.DataFrame({"user": rows["pair"] & USER_MASK}).select(pl.int_range(pl.len()).over("user"))
        rows = rows[ranks.to_series().to_numpy() < per_user]
    return rows[:top]


def find_highest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest values, ascending. Among equal values the first win."""
    if len(values) <= count:
        return np.arange(len(values))
    threshold = np.partition(values, -count)[-count]
    is_selected = values > threshold
    is_selected[np.flatnonzero(values == threshold)[: count - is_selected.sum()]] = True
    return np.flatnonzero(is_selected)


def _sort_rows(blocks: list[np.ndarray]) -> np.ndarray:
    rows = np.concatenate([np.empty(0, SCORED_PAIR_DTYPE), *blocks])
    order = pl.DataFrame(rows).select(pl.arg_sort_by("cost", "pair")).to_series()
    return rows.take(order.to_numpy())


def _sort_externally(blocks: Iterable[np.ndarray], spool_directory: Path | None) -> Iterator[np.ndarray]:
    """Sample sort: write each block sorted, cut all at the same pivots, and sort the rows between each two pivots."""
    with tempfile.TemporaryFile(dir=spool_directory) as spool:

        def read_rows(start: int, stop: int) -> np.ndarray:
            spool.seek(start * SCORED_PAIR_DTYPE.itemsize)
            return np.frombuffer(spool.read((stop - start) * SCORED_PAIR_DTYPE.itemsize), SCORED_PAIR_DTYPE)

        block_offsets = [0]
        samples = []
        for block in blocks:
            rows = _sort_rows([block])
            spool.write(rows.tobytes())
            block_offsets.append(block_offsets[-1] + len(rows))
            samples.append(rows[::PIVOT_STRIDE].copy())
        samples_per_pivot = max(BLOCK_ROWS // PIVOT_STRIDE, 1)
        pivots = _sort_rows(samples)[samples_per_pivot::samples_per_pivot]
        # [blocks][pivots + 2]: the row in the file at which each block reaches each pivot
        boundaries = [
            [start, *(start + np.searchsorted(read_rows(start, stop), pivots)), stop]
            for start, stop in pairwise(block_offsets)
        ]
        for partition in range(len(pivots) + 1):
            yield _sort_rows([read_rows(offsets[partition], offsets[partition + 1]) for offsets in boundaries])
