"""The candidate items in tiles of consecutive ranks, each with sparse matrices that relate them to items and users.

A scan over users reads one tile at a time, so its arrays stay in the CPU cache, and it can stop before the last tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from influence.cache import BoundedCache
from influence.features.base import FeatureContext
from influence.features.co_adoption import list_similar_items
from influence.features.two_hop import list_path_sums
from influence.kernels import bare_kernel
from influence.retrieval.candidates import Candidates
from influence.runtime import run_in_parallel

TILE_SIZE = 2048
MAX_ITEM_ENTRIES = 2048  # in each matrix, so a tile's entries take at most 128 MiB
MAX_CACHED_TILES = 12
BATCH_SIZE = 32  # items whose whole rows are in memory at once, in each thread
ENTRY_DTYPE = np.dtype([("position", np.int32), ("sums", np.float32, 3)])


class SparseMatrix(NamedTuple):
    """Compressed sparse rows, whose columns are the positions of the items in a tile."""

    offsets: np.ndarray  # int64 [rows + 1]
    entries: np.ndarray  # ENTRY_DTYPE


class ItemTile(NamedTuple):
    """What relates the items with the ranks `first_rank:first_rank + size` to all items and users."""

    first_rank: int
    size: int
    similar_items: SparseMatrix  # a row for each item, with the co-adoption similarities
    paths: SparseMatrix  # a row for each user, with the weights of the two-hop paths through that user


class ItemTiles:
    """Builds the tiles on demand.

    Attributes:
        items: The candidate items by rank.
        ranks: int32 [item_ids]: the inverse of `items`, with -1 for an item that is no candidate.
    """

    def __init__(self, candidates: Candidates, horizon: int, item_scores: np.ndarray) -> None:
        """Rank the candidate items by descending `item_scores` [item_ids]. `horizon` is in ticks."""
        self.candidates = candidates
        self.horizon = horizon
        self.size = TILE_SIZE
        self.items = candidates.items[np.argsort(-item_scores[candidates.items], kind="stable")]
        self.ranks = np.full(len(candidates.item_ids), -1, np.int32)
        self.ranks[self.items] = np.arange(len(self.items))
        self._first_tiles = BoundedCache(MAX_CACHED_TILES)

    def __len__(self) -> int:
        return -(-len(self.items) // self.size)

    def get_tile(self, index: int) -> ItemTile:
        if index >= MAX_CACHED_TILES:
            return self._build_tile(index)
        return self._first_tiles.get_or_compute(index, lambda: self._build_tile(index))

    def _build_tile(self, index: int) -> ItemTile:
        tables = self.candidates.tables
        items = self.items[index * self.size : (index + 1) * self.size]
        similar_items = self._build_matrix(list_similar_items, items, len(tables.items))
        path_items = items if tables.has_graph else items[:0]
        paths = self._build_matrix(list_path_sums, path_items, len(tables.users))
        return ItemTile(index * self.size, len(items), similar_items, paths)

    def _build_matrix(self, list_rows: Callable[..., Any], items: np.ndarray, row_count: int) -> SparseMatrix:
        """Return the transpose of the rows that `list_rows` gives for `items`, each cut to its largest entries."""
        tables = self.candidates.tables
        graph = tables.graph
        queries = self.candidates.to_queries(items.astype(np.int64) << 32)

        def list_chunk(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            rows = np.empty((stop - start) * min(row_count, MAX_ITEM_ENTRIES), np.int32)
            entries = np.empty(len(rows), ENTRY_DTYPE)
            count = 0
            for first in range(start, stop, BATCH_SIZE):
                batch = queries.take(slice(first, min(first + BATCH_SIZE, stop)))
                directed = not graph.undirected
                context = FeatureContext(batch, tables.log, graph.followees, graph.followers, directed, self.horizon)
                count = _append_largest(first, *list_rows(tables, context), rows, entries, count)
            return rows[:count], entries[:count]

        chunks = run_in_parallel(list_chunk, len(items), min_chunk_size=BATCH_SIZE)
        offsets = np.zeros(row_count + 1, np.int64)
        np.cumsum(np.bincount(np.concatenate([rows for rows, _ in chunks]), minlength=row_count), out=offsets[1:])
        matrix = SparseMatrix(offsets, np.empty(offsets[-1], ENTRY_DTYPE))
        cursors = offsets.copy()
        for rows, entries in chunks:
            _distribute_entries(rows, entries, cursors, matrix.entries)
        return matrix


@bare_kernel
def _append_largest(
    first_position: int,
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    entries: np.ndarray,
    count: int,
) -> int:
    """Append up to `MAX_ITEM_ENTRIES` of each item's values to `rows` and `entries`, and return the new `count`."""
    for item in range(len(offsets) - 1):
        threshold = 0.0
        kept_count = offsets[item + 1] - offsets[item]
        while kept_count > MAX_ITEM_ENTRIES:
            threshold = max(1.5 * threshold, 1e-3)
            kept_count = 0
            for row in range(offsets[item], offsets[item + 1]):
                kept_count += values[row, 0] + values[row, 2] > threshold
        for row in range(offsets[item], offsets[item + 1]):
            if values[row, 0] + values[row, 2] > threshold:
                rows[count] = indices[row]
                entries[count].position = first_position + item
                for column in range(3):
                    entries[count].sums[column] = values[row, column]
                count += 1
    return count


@bare_kernel
def _distribute_entries(rows: np.ndarray, entries: np.ndarray, cursors: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(rows)):
        out[cursors[rows[index]]] = entries[index]
        cursors[rows[index]] += 1
