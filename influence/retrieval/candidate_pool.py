"""The pairs that a surrogate model has proposed and that have not been scored."""

import numpy as np
import polars as pl

from influence.retrieval.candidates import USER_MASK, pack_pairs
from influence.retrieval.constraints import ListLimits, ListSolution, select_list
from influence.retrieval.surrogate_model import SurrogateModel
from influence.retrieval.top_k import build_scored_pairs, find_highest
from influence.tasks.target import FIRST_ADOPTION

# The first scan of all users adds about this many pairs.
PAIRS_PER_LIST_ROW = 3
EXTRA_PAIRS = 60_000
MIN_QUOTA = 2  # of pairs that one scan adds for a user
QUOTA_GROWTH = 3
FIRST_BATCH_USERS = 32_768
MIN_BATCH_SHARE = 0.0035  # No more users are scanned after a batch that holds under this share of the best pairs.
MIN_PILOT_QUOTA = 8


class CandidatePool:
    """Scans users on demand, and never proposes a pair twice.

    Attributes:
        pairs: The packed pairs in the pool.
        pair_terms: Their pair terms under the surrogate model.
        bounds: float32 [user_ids]: no pair of the user that has not been proposed has a higher key in a scan.
    """

    def __init__(self, surrogate: SurrogateModel, limits: ListLimits, scored_pairs: np.ndarray) -> None:
        candidates = surrogate.candidates
        self.surrogate = surrogate
        self.candidates = candidates
        self.limits = limits
        self.list_size = limits.compute_max_rows(len(candidates.users), len(candidates.items))
        self.pairs = np.empty(0, np.int64)
        self.pair_terms = np.empty(0, np.float32)
        self.bounds = np.full(len(candidates.user_ids), np.inf, np.float32)
        first_quota = (PAIRS_PER_LIST_ROW * self.list_size + EXTRA_PAIRS) // len(candidates.users)
        self._quotas = np.full(len(candidates.user_ids), max(first_quota, MIN_QUOTA))  # for each user's next scan
        self._seen_pairs = [candidates.excluded_pairs, scored_pairs]

    def take_best_pairs(self, users: np.ndarray, count: int) -> np.ndarray:
        """Return up to `count` of the best new pairs of `users`. They do not enter the pool."""
        quotas = np.full(len(users), max(count // len(users), MIN_PILOT_QUOTA))
        pairs, pair_terms, _ = self._scan_users(users, quotas)
        pairs = pairs[find_highest(pair_terms + self.surrogate.user_terms[pairs & USER_MASK], count)]
        self._seen_pairs.append(pairs)
        return pairs

    def fill(self) -> np.ndarray:
        """Fill the empty pool, and return the indices of the pairs that make the best list by their estimates."""
        if self.limits.per_item is None:
            self._add_likely_users()
        else:
            self.add_users(self.candidates.users)
            self._add_matching()
        if self.limits.per_user is None and self.limits.per_item is None:
            return find_highest(self._compute_estimates(), self.list_size)
        order = pl.Series(self.pairs).arg_sort().to_numpy()
        self.pairs = self.pairs[order]
        self.pair_terms = self.pair_terms[order]
        estimated_rows = build_scored_pairs(self.pairs, np.exp(self._compute_estimates(), dtype=np.float64))
        return np.searchsorted(self.pairs, np.sort(select_list(estimated_rows, self.limits)["pair"]))

    def add_users(self, users: np.ndarray, solution: ListSolution | None = None) -> None:
        """Add each user's next best pairs, at the item prices of `solution`. A later scan of the user adds more."""
        pairs, pair_terms, lowest_keys = self._scan_users(users, self._quotas[users], solution)
        self._quotas[users[self.bounds[users] < np.inf]] *= QUOTA_GROWTH
        self.bounds[users] = lowest_keys
        self._append_pairs(pairs, pair_terms)

    def reset_bounds(self) -> None:
        """Forget the bounds of the users who have pairs left, since keys change with the item prices."""
        self.bounds[self.bounds > -np.inf] = np.inf

    def pop_pairs(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Remove the pairs at these indices, and return them with their pair terms."""
        removed = (self.pairs[indices], self.pair_terms[indices])
        self.pairs = np.delete(self.pairs, indices)
        self.pair_terms = np.delete(self.pair_terms, indices)
        return removed

    def _add_likely_users(self) -> None:
        """Add the users by descending term in doubling batches, until a batch holds almost none of the best pairs."""
        users = self._rank_users()
        start = 0
        stop = max(FIRST_BATCH_USERS, 4 * self.list_size)
        while start < len(users):
            first_new_index = len(self.pairs)
            self.add_users(np.sort(users[start:stop]))
            if start:
                best = find_highest(self._compute_estimates(), 2 * self.list_size)
                if len(best) == 2 * self.list_size and np.mean(best >= first_new_index) < MIN_BATCH_SHARE:
                    self.bounds[users[stop:]] = -np.inf
                    return
            start = stop
            stop *= 2

    def _add_matching(self) -> None:
        """Add a full list for `per_item`: the best `per_user` items get the best users, and so on in blocks."""
        candidates = self.candidates
        per_item = min(self.limits.per_item or 0, len(candidates.users))
        users = self._rank_users()
        item_ranks, slots = np.divmod(np.arange(self.list_size), per_item)
        user_ranks = item_ranks // (self.limits.per_user or len(candidates.items)) * per_item + slots
        pairs = pack_pairs(users[user_ranks % len(users)], self.surrogate.tiles.items[item_ranks])
        pairs = np.setdiff1d(pairs, np.concatenate(self._seen_pairs))
        pairs = pairs[FIRST_ADOPTION.filter_candidates(candidates.tables, candidates.to_queries(pairs))]
        self._append_pairs(pairs, self.surrogate.item_terms[pairs >> 32])

    def _scan_users(
        self, users: np.ndarray, quotas: np.ndarray, solution: ListSolution | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each user's best new pairs, their pair terms, and each user's lowest key among them."""
        is_scanned = np.zeros(len(self.bounds), bool)
        is_scanned[users] = True
        skipped_pairs = np.concatenate([pairs[is_scanned[pairs & USER_MASK]] for pairs in self._seen_pairs])
        quotas = np.minimum(quotas, len(self.candidates.items))
        heaps = self.surrogate.find_best_items(users, quotas, skipped_pairs, solution)
        is_filled = heaps.ranks >= 0
        pairs = pack_pairs(np.repeat(users, quotas), self.surrogate.tiles.items[heaps.ranks])
        return pairs[is_filled], heaps.pair_terms[is_filled], heaps.keys[heaps.offsets[:-1]]

    def _append_pairs(self, pairs: np.ndarray, pair_terms: np.ndarray) -> None:
        self._seen_pairs.append(pairs)
        self.pairs = np.concatenate([self.pairs, pairs])
        self.pair_terms = np.concatenate([self.pair_terms, pair_terms])

    def _rank_users(self) -> np.ndarray:
        users = self.candidates.users
        return users[np.argsort(-self.surrogate.user_terms[users], kind="stable")]

    def _compute_estimates(self) -> np.ndarray:
        return self.pair_terms + self.surrogate.user_terms[self.pairs & USER_MASK]
