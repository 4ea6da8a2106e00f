"""The `similarity` baseline: item-to-item collaborative filtering, blended with decayed user and item counts.

    logit(user, item) = weights . (log user counts, log item counts, log similarities, log own count) + intercept

The similarity is that of RP3 (Paudel et al., 2017): the weight of the walks user -> item -> other user -> item, which
favors the user's latest items and the other users' recent events. The own count is the pair's decayed event count,
which is 0 without repeats. The walk's decay times and the weights are tuned on windows that end by the evaluated time.

Work is bounded by the constants below, apart from linear passes over the log. Times are in ticks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, softmax

from influence.data.log import argsort_keys, is_in_sorted
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.models.base import Examples
from influence.models.graph.linear import fit_logistic_regression
from influence.retrieval.candidates import USER_MASK, pack_pairs
from influence.retrieval.heuristics import PAIR_DECAY_HORIZONS
from influence.retrieval.top_k import build_scored_pairs, select_top_k
from influence.runtime import use_single_blas_thread
from influence.tasks.target import Target

MAX_EVENT_COUNT = 500_000  # the latest events, from which the counts and the walks are computed
MAX_PROFILE_EVENTS = 64  # a user's latest events, from which their walks start
MAX_WALK_EVENTS = 64  # a user's latest events, through which other users' walks pass
MAX_ITEM_COUNT = 2000  # the most popular items, which may be listed
BLOCK_PAIR_COUNT = 2_000_000  # pairs that are scored at once; a global list is chosen from at least this many
COUNT_DECAY_HORIZONS = (0.25, 1, 4, 16, 256)
COUNT_SMOOTHING = 0.02  # added to a decayed count before its logarithm
SIMILARITY_SMOOTHING = 0.01  # likewise for a similarity
TUNING_OFFSETS = (1, 2, 4)  # the horizons by which the tuning windows start before the evaluated time
TUNING_USER_COUNT = 2000  # the most active users, whose pairs are sampled
TUNING_PAIR_COUNT = 5000  # in each window: the most positives, and the most draws of negatives
DRAWS_PER_POSITIVE = 16
L2_PENALTY = 1.0
WHITENING_RIDGE = 0.1
UNTUNED_WEIGHT = 0.1


class Walk(NamedTuple):
    """The hyperparameters of the similarity. A weight falls by a factor of e over each."""

    decay_events: float  # the first step, in later events of the same user
    decay_horizons: float  # the last step, in the age of the event


WALK_GRID = (Walk(3, 2), Walk(3, 32), Walk(64, 32))


class HistorySnapshot:
    """The counts and the sparse matrices of the events up to one forecast time.

    Attributes:
        users: The indices of the users with a recent event, the most active first.
        items: The indices of the items that may be listed, the most popular first.
        item_columns: [all items]: each item's index in `items`, or -1.
        user_counts: float32 [all users, decay times]: log decayed event counts.
        item_counts: float32 [items, decay times], likewise.
    """

    def __init__(
        self, tables: Tables, target: Target, time: int, horizon: int, allowed_items: np.ndarray | None = None
    ) -> None:
        self.tables = tables
        self.target = target
        self.time = time
        self.horizon = horizon
        self.events = target.get_events(tables)
        stop = int(np.searchsorted(self.events.time, time, "right"))
        rows = slice(max(stop - MAX_EVENT_COUNT, 0), stop)
        user = self.events.user[rows]
        item = self.events.item[rows]
        age = (time - self.events.time[rows]) / horizon
        decayed = [np.exp(-age / decay) for decay in COUNT_DECAY_HORIZONS]
        self.user_counts = _compute_log_counts(user, decayed, len(tables.users))
        item_counts = _compute_log_counts(item, decayed, len(tables.items))
        self.users = _sort_by_counts(np.unique(user), self.user_counts)
        items = np.unique(item) if allowed_items is None else np.intersect1d(item, allowed_items)
        self.items = _sort_by_counts(items, item_counts)[:MAX_ITEM_COUNT]
        self.item_counts = item_counts[self.items]
        self.item_columns = np.full(len(tables.items), -1)
        self.item_columns[self.items] = np.arange(len(self.items))
        self._history_ends = self.events.user_offsets[1:] - np.bincount(
            self.events.user[stop:], None, len(tables.users)
        )

        by_user = argsort_keys(user)
        later_counts = np.cumsum(np.bincount(user))[user[by_user]] - 1 - np.arange(len(user))
        walk_rows = by_user[later_counts < MAX_WALK_EVENTS]
        self._walk_events = (user[walk_rows], item[walk_rows], age[walk_rows])
        self._similarities: dict[float, sp.csr_array] = {}

    def get_item_similarity(self, decay_horizons: float) -> sp.csr_array:
        """Return [all items, items]: the weight of the walks item -> user -> item."""
        if decay_horizons not in self._similarities:
            user, item, age = self._walk_events
            user_count = len(self.tables.users)
            item_count = len(self.tables.items)
            to_user = _build_matrix(np.bincount(item)[item] ** -0.5, item, user, (item_count, user_count))
            weight = np.exp(-age / decay_horizons) / np.bincount(user)[user]
            to_item = _build_matrix(weight, user, self.item_columns[item], (user_count, len(self.items)))
            self._similarities[decay_horizons] = to_user @ to_item
        return self._similarities[decay_horizons]

    def build_profiles(self, users: np.ndarray, decay_events: float) -> sp.csr_array:
        """Return [users, all items]: the weight of each user's latest items, as the first step of a walk."""
        user_row, event_row = self._find_history_rows(users, MAX_PROFILE_EVENTS)
        later_counts = self._history_ends[users][user_row] - 1 - event_row
        shape = (len(users), len(self.tables.items))
        return _build_matrix(np.exp(-later_counts / decay_events), user_row, self.events.user_item[event_row], shape)

    def compute_own_counts(self, users: np.ndarray) -> sp.csr_array:
        """Return [users, items]: each pair's decayed event count, or -1 if its events make the pair no candidate."""
        user_row, event_row = self._find_history_rows(users, len(self.events.time))
        column = self.item_columns[self.events.user_item[event_row]]
        weight = np.exp((self.events.user_time[event_row] - self.time) / (PAIR_DECAY_HORIZONS * self.horizon))
        matrix = _build_matrix(weight, user_row, column, (len(users), len(self.items)))
        queries = Queries.from_arrays(np.repeat(users, np.diff(matrix.indptr)), self.items[matrix.indices], self.time)
        matrix.data[~self.target.filter_candidates(self.tables, queries)] = -1
        return matrix

    def _find_history_rows(self, users: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each user's latest `max_count` events, the index into `users` and into `events.user_item`."""
        ends = self._history_ends[users]
        counts = np.minimum(ends - self.events.user_offsets[users], max_count)
        user_row = np.repeat(np.arange(len(users)), counts)
        return user_row, np.arange(len(user_row)) + (ends - np.cumsum(counts))[user_row]


@dataclass(frozen=True)
class SimilarityModel:
    """The tuned baseline.

    Attributes:
        walk: The hyperparameters of the similarity.
        weights: Those of the user counts, the item counts and `_compute_pair_features`, and then the intercept.
    """

    walk: Walk
    weights: np.ndarray

    @classmethod
    def tune(cls, tables: Tables, target: Target, time: int, horizon: int, seed: int) -> "SimilarityModel":
        """Fit each walk's weights on the events up to `time`, and keep the lowest loss.

        If no tuning window has a positive pair, all features get equal weights.
        """
        rng = np.random.default_rng([seed, 8])
        samples = []
        for offset in TUNING_OFFSETS:
            snapshot = HistorySnapshot(tables, target, time - offset * horizon, horizon)
            if len(snapshot.users):
                samples.append(_sample_examples(snapshot, rng))
        if not any(sample.label.any() for sample in samples):
            return cls(WALK_GRID[-1], np.full(2 * len(COUNT_DECAY_HORIZONS) + 4, UNTUNED_WEIGHT, np.float32))
        label = np.concatenate([sample.label for sample in samples])
        offset_logits = np.concatenate([sample.offset for sample in samples])
        models = []
        losses = []
        with use_single_blas_thread():
            for walk in WALK_GRID:
                features = np.concatenate([sample.features[walk] for sample in samples])
                weights, loss = _fit_weights(features, label, offset_logits)
                models.append(cls(walk, weights))
                losses.append(loss)
        return models[int(np.argmin(losses))]

    def rank_pairs(self, snapshot: HistorySnapshot, users: np.ndarray, top: int, per_user: int | None) -> np.ndarray:
        """Return the best `top` pairs of `users` and `snapshot.items` as rows of `SCORED_PAIR_DTYPE`, best first."""
        best = select_top_k([], top, None)
        for block_users, logits in self._iterate_logits(snapshot, users):
            is_kept = logits > -np.inf
            if per_user is not None and per_user < logits.shape[1]:
                is_kept &= logits >= np.partition(logits, -per_user, axis=1)[:, [-per_user]]
            kept_logits = logits[is_kept]
            if len(kept_logits) > top and per_user is None:
                is_kept &= logits >= np.partition(kept_logits, -top)[-top]
            row, column = np.nonzero(is_kept)
            pairs = pack_pairs(block_users[row], snapshot.items[column])
            best = select_top_k(
                [best, build_scored_pairs(pairs, expit(logits[row, column], dtype=float))], top, per_user
            )
        return best

    def retrieve_top_pairs(self, snapshot: HistorySnapshot, top: int, per_user: int | None) -> np.ndarray:
        """Return `rank_pairs` of the most active users: one block of them, or enough to fill the list twice."""
        item_count = max(len(snapshot.items), 1)
        user_count = max(BLOCK_PAIR_COUNT // item_count, 2 * top // min(per_user or item_count, item_count))
        return self.rank_pairs(snapshot, snapshot.users[:user_count], top, per_user)

    def _iterate_logits(self, snapshot: HistorySnapshot, users: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of `users` with their logits [users, items], which are -inf where a pair is no candidate."""
        count = len(COUNT_DECAY_HORIZONS)
        user_weights, item_weights, pair_weights, intercept = np.split(self.weights, [count, 2 * count, -1])
        item_terms = (snapshot.item_counts * item_weights).sum(1) + intercept
        block_size = BLOCK_PAIR_COUNT // max(len(snapshot.items), 1)
        for start in range(0, len(users) if len(snapshot.items) else 0, block_size):
            block_users = users[start : start + block_size]
            own_counts = snapshot.compute_own_counts(block_users).toarray()
            profiles = snapshot.build_profiles(block_users, self.walk.decay_events)
            similarity = (profiles @ snapshot.get_item_similarity(self.walk.decay_horizons)).toarray()
            logits = (snapshot.user_counts[block_users] * user_weights).sum(1)[:, None] + item_terms
            features = _compute_pair_features(similarity, similarity.mean(1, keepdims=True), own_counts)
            for weight, feature in zip(pair_weights, features, strict=True):
                logits += weight * feature
            logits[own_counts < 0] = -np.inf
            yield block_users, logits


class _TuningSample(NamedTuple):
    features: dict[Walk, np.ndarray]  # [pairs, features]
    label: np.ndarray
    offset: np.ndarray  # added to the logits, to correct for the sampling


def _sample_examples(snapshot: HistorySnapshot, rng: np.random.Generator) -> _TuningSample:
    """Sample the positive pairs of the window after `snapshot`, and negatives of active users and popular items."""
    user_rates = np.zeros(len(snapshot.user_counts))
    users = snapshot.users[:TUNING_USER_COUNT]
    user_rates[users] = softmax(snapshot.user_counts[users].mean(1, dtype=float))
    item_rates = softmax(snapshot.item_counts.mean(1, dtype=float))
    events = snapshot.events
    rows = slice(*np.searchsorted(events.time, [snapshot.time, snapshot.time + snapshot.horizon], "right"))
    # These pairs hold an index into `snapshot.items` in place of the item.
    positives = np.unique(pack_pairs(events.user[rows], snapshot.item_columns[events.item[rows]]))
    positives = positives[(positives >= 0) & (user_rates[positives & USER_MASK] > 0)]
    draw_count = min(DRAWS_PER_POSITIVE * (len(positives) + 1), TUNING_PAIR_COUNT)
    draws = pack_pairs(*(rng.choice(len(rates), draw_count, p=rates) for rates in (user_rates, item_rates)))
    positive_rate = min(TUNING_PAIR_COUNT / max(len(positives), 1), 1)
    pairs = np.append(positives[rng.random(len(positives)) < positive_rate], draws[~is_in_sorted(positives, draws)])
    user = pairs & USER_MASK
    column = pairs >> 32

    distinct_users, user_row = np.unique(user, return_inverse=True)
    own_counts = snapshot.compute_own_counts(distinct_users)[user_row, column]
    is_candidate = own_counts >= 0
    features = {}
    for walk in WALK_GRID:
        item_similarity = snapshot.get_item_similarity(walk.decay_horizons)
        item_similarity.sort_indices()  # for binary search
        profiles = snapshot.build_profiles(user, walk.decay_events)
        steps = profiles.tocoo()
        similarity = np.bincount(steps.row, steps.data * item_similarity[steps.col, column[steps.row]], len(pairs))
        pair_features = _compute_pair_features(similarity, profiles @ item_similarity.mean(1), own_counts)
        columns = [snapshot.user_counts[user], snapshot.item_counts[column], *pair_features]
        features[walk] = np.column_stack(columns)[is_candidate]
    offset = np.log(positive_rate / (draw_count * user_rates[user] * item_rates[column]))
    return _TuningSample(features, is_in_sorted(positives, pairs)[is_candidate], offset[is_candidate])


def _compute_pair_features(
    similarity: np.ndarray, user_mean: np.ndarray, own_counts: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the log similarity, its log ratio to the user's mean similarity, and the log own count."""
    yield np.log1p(similarity / SIMILARITY_SMOOTHING)
    yield np.log1p(similarity / (user_mean + 1e-6))
    yield np.log1p(np.maximum(own_counts, 0) / COUNT_SMOOTHING)


def _fit_weights(features: np.ndarray, label: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the float32 weights of a logistic regression, with the intercept last, and its summed log loss."""
    means = features.mean(0, dtype=float)
    centered = features - means
    # The counts are highly correlated. Whitening them shortens the optimization severalfold.
    whitening = np.linalg.inv(
        np.linalg.cholesky(centered.T @ centered / len(label) + WHITENING_RIDGE * np.eye(len(means)))
    ).T
    design = np.column_stack([centered @ whitening, np.ones(len(label))])
    initial_values = np.append(np.zeros(len(means)), np.log(label.mean()) - offset.mean())
    examples = Examples(design, label, np.ones(len(label)), offset)
    weights = fit_logistic_regression(examples, L2_PENALTY, initial_values)
    loss = np.logaddexp(0, np.where(label, -1, 1) * (design @ weights + offset)).sum()
    weights[:-1] = whitening @ weights[:-1]
    weights[-1] -= means @ weights[:-1]
    return weights.astype(np.float32), float(loss)


def _compute_log_counts(indices: np.ndarray, decayed: list[np.ndarray], index_count: int) -> np.ndarray:
    counts = np.column_stack([np.bincount(indices, weight, index_count) for weight in decayed])
    return np.log(counts + COUNT_SMOOTHING).astype(np.float32)


def _sort_by_counts(indices: np.ndarray, log_counts: np.ndarray) -> np.ndarray:
    return indices[np.argsort(-log_counts[indices].sum(1), kind="stable")]


def _build_matrix(weight: np.ndarray, row: np.ndarray, column: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """Return a float32 matrix that sums the weights of equal entries. Entries in column -1 are dropped."""
    is_kept = column >= 0
    return sp.csr_array((weight[is_kept].astype(np.float32), (row[is_kept], column[is_kept])), shape)
