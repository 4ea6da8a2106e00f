"""Search for the most valuable pairs of user and item, without scoring every pair.

1. Score a small sample of pairs exactly, and fit a `SurrogateModel` to it.
2. Scan the items for every user, and put the pairs with the highest estimates in a pool.
3. Score the pool's pairs in growing rounds, those most likely to enter the list first, until a round adds almost
   nothing to the list's value. A user whose pairs in the pool run out is scanned again.

The surrogate model does not read a pair's own history. So the pairs with recent actions of other types, such as views,
are scored too, and if repeats are forecast so is every pair that has been adopted.

Every value in the result is exact. Only the choice of pairs is approximate.
"""

from collections.abc import Callable, Iterable

import numpy as np

from influence.features.plan import FeaturePlan
from influence.retrieval.candidate_pool import CandidatePool
from influence.retrieval.candidates import USER_MASK, Candidates, pack_pairs
from influence.retrieval.constraints import ListLimits, select_list, solve_list
from influence.retrieval.heuristics import compute_decayed_counts
from influence.retrieval.surrogate_model import (
    MIN_VALUE,
    SurrogateModel,
    compute_launch_probabilities,
    compute_log_values,
)
from influence.retrieval.top_k import SCORED_PAIR_DTYPE, find_highest, sort_scored_blocks

# Maps packed pairs to rows of `SCORED_PAIR_DTYPE`, dropping the pairs that are no candidates of the target.
PairScorer = Callable[[np.ndarray], np.ndarray]

MAX_EXHAUSTIVE_PAIRS = 50_000  # All pairs are scored if there are at most this many more than a search needs.
BROAD_SAMPLE_SIZE = 1000  # users, and items
BROAD_SAMPLE_PARTNERS = 3  # of each
MIN_SAMPLE_PAIRS = 100
PILOT_USER_RANGE = (150, 250)
PILOT_PAIRS = 5000  # in each of two rounds
MIN_BROWSED_ROWS = 1_000_000  # of the latest actions that are no adoptions, whose pairs are scored
MIN_ROUND_PAIRS = 8000
ROUND_GROWTH = 0.5  # A round scores this fraction of the pairs of all earlier rounds.
MAX_LOSS = 0.0035  # A round has converged if later ones are expected to add under this fraction to the list's value.
GAIN_RATIO_RANGE = (0.3, 0.7)  # of one round's gain to the previous one's
SHORT_LIST_ROWS = 5000  # A shorter list improves irregularly, so it needs two of the smallest rounds.
# With `per_user`: 0 would seek only the most probable pairs overall, and 1 would seek every user's best equally.
USER_NORMALIZATION_EXPONENT = 0.8
EXPLORATION_BONUS = 0.5  # added to the estimates of a user without scored pairs
ITEM_PRIOR_COUNT = 5  # shrinks an item's mean residual toward 0
MAX_RESIDUAL = 3


def retrieve_top_pairs(
    score_pairs: PairScorer, candidates: Candidates, plan: FeaturePlan, limits: ListLimits
) -> np.ndarray:
    """Return the list as rows of `SCORED_PAIR_DTYPE`, best first.

    Args:
        score_pairs: The exact model.
        candidates: The pairs that may be listed.
        plan: The history features, of which the surrogate model reads those of one user or one item.
        limits: The limits on the list. At least one is required.
    """
    user_count = len(candidates.users)
    item_count = len(candidates.items)
    list_size = limits.compute_max_rows(user_count, item_count)
    sample = np.empty(0, SCORED_PAIR_DTYPE)
    if len(candidates) > MAX_EXHAUSTIVE_PAIRS + 3 * (user_count + item_count + list_size):
        sample = score_pairs(_draw_broad_sample(candidates, plan.settings.horizon))
    if len(sample) < MIN_SAMPLE_PAIRS:  # There are few pairs, or nearly all are adopted or excluded.
        return select_list(np.concatenate([sample[:0], *map(score_pairs, candidates.iterate_all_pairs())]), limits)
    search = _Search(score_pairs, candidates, plan, limits, sample)
    converged_count = 0  # of pairs in the latest rounds that have converged
    gain = 0.0
    while converged_count < (2 * MIN_ROUND_PAIRS if list_size < SHORT_LIST_ROWS else 1):
        previous_rows = search.solution.rows
        previous_count = search.scored_count
        if not search.score_round():
            break
        rows = search.solution.rows
        previous_gain = gain
        gain = (previous_rows["cost"].sum() - rows["cost"].sum()) / (MIN_VALUE - rows["cost"].sum())
        has_converged = len(rows) <= len(previous_rows) and _estimate_remaining_gain(gain, previous_gain) < MAX_LOSS
        converged_count = converged_count + search.scored_count - previous_count if has_converged else 0
    return search.solution.rows


def _estimate_remaining_gain(gain: float, previous_gain: float) -> float:
    """Return the sum of all later rounds' gains, if they fall geometrically at about the rate of the last two."""
    ratio = np.clip(gain / previous_gain, *GAIN_RATIO_RANGE) if previous_gain > 0 else GAIN_RATIO_RANGE[1]
    return gain * ratio / (1 - ratio)


class _Search:
    """The state of one search. `solution` is the best list among the pairs that have been scored."""

    def __init__(
        self, score_pairs: PairScorer, candidates: Candidates, plan: FeaturePlan, limits: ListLimits, rows: np.ndarray
    ) -> None:
        """Fit the surrogate model to the scored `rows` of a broad sample and to two pilots, and score its list."""
        self.score_pairs = score_pairs
        self.candidates = candidates
        self.limits = limits
        self.surrogate = SurrogateModel(candidates, plan, rows)
        list_size = limits.compute_max_rows(len(candidates.users), len(candidates.items))
        browsed_pairs = np.setdiff1d(candidates.find_browsed_pairs(max(MIN_BROWSED_ROWS, 5 * list_size)), rows["pair"])
        self.pool = CandidatePool(self.surrogate, limits, np.concatenate([rows["pair"], browsed_pairs]))
        self.scored_count = 0  # of pairs from the pool
        self.scored_rows = rows[:0]  # kept only with `per_item`, under which a row can return to the list
        # For each user or item: the number of scored pairs, and the sum of their residuals.
        self.user_counts, self.user_sums = np.zeros((2, len(candidates.user_ids)))
        self.item_counts, self.item_sums = np.zeros((2, len(candidates.item_ids)))
        self.solution = solve_list(rows[:0], limits, len(candidates.user_ids), len(candidates.item_ids))

        rows = np.concatenate([self._fit_to_pilots(rows), score_pairs(browsed_pairs)])
        if candidates.includes_repeats:
            rows = rows[~candidates.target.find_repeats(candidates.tables, candidates.to_queries(rows["pair"]))]
            blocks: Iterable[np.ndarray] = map(score_pairs, candidates.iterate_adopted_pairs())
            if limits.per_item is None:
                blocks = sort_scored_blocks(blocks, limits.top, limits.per_user, None)
            rows = np.concatenate([rows, *blocks])
        self._add_to_list(np.concatenate([rows, self._score_from_pool(self.pool.fill())]))

    def score_round(self) -> bool:
        """Score the pairs with the highest priority. Return False if there is none."""
        count = max(MIN_ROUND_PAIRS, int(ROUND_GROWTH * self.scored_count))
        users = self.candidates.users
        if self.solution.item_prices.any():
            self.pool.reset_bounds()
        user_priorities = self._compute_user_priorities()
        while True:
            priorities = self._compute_pool_priorities(user_priorities)
            indices = find_highest(priorities, count)
            min_priority = priorities[indices].min() if len(indices) == count else -np.inf
            exhausted_users = users[(self.pool.bounds + user_priorities)[users] > min_priority]
            if not len(exhausted_users):
                break
            self.pool.add_users(exhausted_users, self.solution)
        self._add_to_list(self._score_from_pool(indices))
        return len(indices) > 0

    def _fit_to_pilots(self, rows: np.ndarray) -> np.ndarray:
        """Score the best pairs of users who are drawn by their terms, refit, and repeat. Return all scored rows."""
        users = self.candidates.users
        rng = np.random.default_rng(1)
        exponent = 1 if self.limits.top else 1 - USER_NORMALIZATION_EXPONENT / 2
        first_count = int(np.clip(len(users) // 16, *PILOT_USER_RANGE))
        # A list with fewer rows than users is fitted where it is decided: on the best pairs of many users.
        for user_count in (first_count, PILOT_PAIRS if self.pool.list_size < len(users) else first_count):
            keys = exponent * self.surrogate.user_terms[users] + rng.gumbel(size=len(users))
            pairs = self.pool.take_best_pairs(users[find_highest(keys, user_count)], PILOT_PAIRS)
            rows = np.concatenate([rows, self.score_pairs(pairs)])
            pair_terms = self.surrogate.fit(rows)
        self._add_residuals(rows, pair_terms)
        return rows

    def _compute_user_priorities(self) -> np.ndarray:
        """Return what to add to a key for the pair's priority. It is higher if the user's threshold is lower."""
        terms = self.surrogate.user_terms + self.user_sums / (self.user_counts + 1)
        terms += EXPLORATION_BONUS / np.sqrt(self.user_counts + 1)
        exponent = USER_NORMALIZATION_EXPONENT if self.limits.per_item is None else 1
        return (terms - exponent * np.log(self.solution.user_thresholds + MIN_VALUE)).astype(np.float32)

    def _compute_pool_priorities(self, user_priorities: np.ndarray) -> np.ndarray:
        users = self.pool.pairs & USER_MASK
        items = self.pool.pairs >> 32
        item_shifts = self.item_sums / (self.item_counts + ITEM_PRIOR_COUNT)
        priorities = self.pool.pair_terms + user_priorities[users] + item_shifts.astype(np.float32)[items]
        if self.solution.item_prices.any():
            priorities -= np.log1p(
                self.solution.item_prices[items] / (self.solution.user_thresholds[users] + MIN_VALUE)
            )
        return priorities

    def _score_from_pool(self, indices: np.ndarray) -> np.ndarray:
        pairs, pair_terms = self.pool.pop_pairs(indices)
        rows = self.score_pairs(pairs)
        self._add_residuals(rows, pair_terms)
        self.scored_count += len(rows)
        return rows

    def _add_residuals(self, rows: np.ndarray, pair_terms: np.ndarray) -> None:
        users = rows["pair"] & USER_MASK
        items = rows["pair"] >> 32
        residuals = compute_log_values(rows) - pair_terms - self.surrogate.user_terms[users]
        residuals = residuals.clip(-MAX_RESIDUAL, MAX_RESIDUAL)
        self.user_counts += np.bincount(users, minlength=len(self.user_counts))
        self.user_sums += np.bincount(users, residuals, len(self.user_sums))
        residuals = residuals - (self.user_sums / (self.user_counts + 1))[users]
        self.item_counts += np.bincount(items, minlength=len(self.item_counts))
        self.item_sums += np.bincount(items, residuals, len(self.item_sums))

    def _add_to_list(self, rows: np.ndarray) -> None:
        if self.limits.per_item is None:  # Thresholds only rise, so a row below them never enters the list.
            rows = np.concatenate([self.solution.rows, rows[self.solution.compute_gains(rows) >= 0]])
        else:
            rows = self.scored_rows = np.concatenate([self.scored_rows, rows])
        self.solution = solve_list(rows, self.limits, len(self.user_counts), len(self.item_counts))


def _draw_broad_sample(candidates: Candidates, horizon: int) -> np.ndarray:
    """Return distinct pairs in which active users and items are frequent, and no kind is rare."""
    rng = np.random.default_rng(0)

    def draw_indices(indices: np.ndarray, count: int, *weight_arrays: np.ndarray) -> np.ndarray:
        mixture = sum(weights / weights.sum() for weights in (np.ones(len(indices)), *weight_arrays) if weights.any())
        return rng.choice(indices, count, p=mixture / np.sum(mixture))

    user_counts, item_counts = compute_decayed_counts(candidates, horizon)
    user_counts = user_counts[candidates.users]
    item_counts = item_counts[candidates.items]
    users = draw_indices(candidates.users, BROAD_SAMPLE_SIZE, np.sqrt(user_counts), user_counts)
    launch_weights = (~candidates.is_launched * compute_launch_probabilities(candidates, horizon))[candidates.items]
    items = draw_indices(candidates.items, BROAD_SAMPLE_SIZE, np.sqrt(item_counts), item_counts, launch_weights)
    pairs = [pack_pairs(users, np.roll(items, shift)) for shift in range(BROAD_SAMPLE_PARTNERS)]
    return np.setdiff1d(np.concatenate(pairs), candidates.excluded_pairs)
