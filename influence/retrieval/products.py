"""The exact best pairs for a score that is a user's factor times an item's, as the baselines have."""

import numpy as np

from influence.data.log import is_in_sorted
from influence.retrieval.candidates import USER_MASK, Candidates, pack_pairs
from influence.retrieval.top_k import build_scored_pairs, select_top_k


def retrieve_top_products(
    user_factors: np.ndarray, item_factors: np.ndarray, candidates: Candidates, top: int, per_user: int | None
) -> np.ndarray:
    """Return the best `top` pairs, at most `per_user` for each user, as rows of `SCORED_PAIR_DTYPE`, best first.

    Users and items are sorted by their positive factors, so a user's best pairs are with the first items. Each user's
    prefix of the items grows until the pair after it cannot enter the list.
    """
    users = candidates.users[np.argsort(-user_factors[candidates.users], kind="stable")]
    items = candidates.items[np.argsort(-item_factors[candidates.items], kind="stable")]
    next_item_factors = np.append(item_factors[items], 0)
    # At most `top` pairs have a product of ranks under `top`, so this holds the list unless pairs are left out.
    lengths = np.minimum(top // np.arange(1, len(users) + 1), min(per_user or top, len(items)))
    previous_lengths = np.zeros(len(users), np.int64)
    rows = select_top_k([], top, per_user)
    while (counts := lengths - previous_lengths).any():
        item_ranks = np.arange(counts.sum()) + np.repeat(lengths - counts.cumsum(), counts)
        pairs = pack_pairs(np.repeat(users, counts), items[item_ranks])
        is_candidate = candidates.target.filter_candidates(candidates.tables, candidates.to_queries(pairs))
        pairs = pairs[is_candidate & ~is_in_sorted(candidates.excluded_pairs, pairs)]
        scores = user_factors[pairs & USER_MASK] * item_factors[pairs >> 32]
        rows = select_top_k([rows, build_scored_pairs(pairs, scores)], top, per_user)
        is_open = user_factors[users] * next_item_factors[lengths] > (-rows["cost"][-1] if len(rows) == top else 0)
        is_open &= np.bincount(rows["pair"] & USER_MASK, minlength=len(user_factors))[users] < (per_user or top)
        previous_lengths = lengths
        lengths = np.where(is_open, np.minimum(2 * lengths + 1, len(items)), lengths)
    return rows
