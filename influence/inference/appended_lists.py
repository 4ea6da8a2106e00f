"""Lists from tables that are not compact, whose indices do not have the order of the ids.

A list breaks ties by index, so it is selected among indices that have that order, and then translated back.
"""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from influence.data.vocabulary import Vocabulary
from influence.retrieval.candidates import USER_MASK, Candidates, pack_pairs
from influence.retrieval.top_k import SCORED_PAIR_DTYPE, select_top_k


def rank_all_pairs(
    score_pairs: Callable[[np.ndarray], np.ndarray], candidates: Candidates, top: int | None, per_user: int | None
) -> np.ndarray:
    """Score every pair without compacting the tables, and return the list as rows of `SCORED_PAIR_DTYPE`."""
    rows = np.concatenate([np.empty(0, SCORED_PAIR_DTYPE), *map(score_pairs, candidates.iterate_all_pairs())])
    users, user_ranks = _rank_indices(rows["pair"] & USER_MASK, candidates.tables.users)
    items, item_ranks = _rank_indices(rows["pair"] >> 32, candidates.tables.items)
    rows["pair"] = pack_pairs(user_ranks, item_ranks)
    rows = select_top_k([rows], top, per_user)
    rows["pair"] = _map_pairs(rows["pair"], users, items)
    return rows


def rank_compacted_pairs(
    rank_candidates: Callable[[Candidates], Iterator[np.ndarray]], candidates: Candidates
) -> Iterator[np.ndarray]:
    """Yield the blocks of `rank_candidates` for the same pairs in the compact tables, with the original indices."""
    tables = candidates.tables
    # An id that the tables lack keeps its index, which is after theirs.
    user_order, item_order, user_ranks, item_ranks = (
        np.append(getattr(vocabulary, name), np.arange(len(vocabulary), len(ids)))
        for name in ("sort_order", "ranks")
        for vocabulary, ids in ((tables.users, candidates.user_ids), (tables.items, candidates.item_ids))
    )
    compacted = copy.copy(candidates)
    compacted.tables = tables.compact()
    compacted.user_ids = pl.concat([compacted.tables.users.ids, candidates.user_ids[len(tables.users) :]])
    compacted.item_ids = pl.concat([compacted.tables.items.ids, candidates.item_ids[len(tables.items) :]])
    compacted.users = np.sort(user_ranks[candidates.users]).astype(candidates.users.dtype)
    compacted.items = np.sort(item_ranks[candidates.items]).astype(candidates.items.dtype)
    compacted.is_launched = candidates.is_launched[item_order]
    compacted.item_weights = None if candidates.item_weights is None else candidates.item_weights[item_order]
    compacted.excluded_pairs = np.sort(_map_pairs(candidates.excluded_pairs, user_ranks, item_ranks))
    for rows in rank_candidates(compacted):
        rows = rows.copy()
        rows["pair"] = _map_pairs(rows["pair"], user_order, item_order)
        yield rows


def _rank_indices(indices: np.ndarray, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `indices` in the order of their ids, unknown ids last, and each index's rank among them."""
    keys = indices << 32 | USER_MASK
    is_known = indices < len(vocabulary)
    keys[is_known] = vocabulary.get_sort_keys(indices[is_known])
    _, first_rows, ranks = np.unique(keys, return_index=True, return_inverse=True)
    return indices[first_rows], ranks


def _map_pairs(pairs: np.ndarray, user_map: np.ndarray, item_map: np.ndarray) -> np.ndarray:
    return pack_pairs(user_map[pairs & USER_MASK], item_map[pairs >> 32])
