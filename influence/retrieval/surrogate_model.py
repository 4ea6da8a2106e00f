"""A two-tower model that is distilled from a few thousand exact scores, and estimates the log value of any pair.

    estimate(user, item) = user term + pair term

Each tower is a linear map of the history features that depend on the user alone, or on the item alone. It gives a term,
a vector and weights for the sparse signals, which `candidate_scan` combines into the pair term. The model is fitted for
one list at one forecast time, so it works for every kind of run, and nothing is stored.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from influence.calibration.launch_probability import LaunchModel
from influence.data.queries import Queries
from influence.data.tables import Entity
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from influence.retrieval.candidate_scan import SIGNAL_COUNT, Heaps, ItemTerms, UserTerms, compute_signals, scan_items
from influence.retrieval.candidates import USER_MASK, Candidates, pack_pairs
from influence.retrieval.constraints import ListSolution
from influence.retrieval.item_tiles import ItemTiles

TOWER_GROUPS = {
    "user": ("user", "launches", "user-events", "circle", "attributes"),
    "item": ("item", "newcomers", "item-events", "item-attributes"),
}
MAX_TOWER_FEATURES = 96
TOWER_CHUNK_SIZE = 65_536  # users or items whose features are computed at once
# How many principal components of each tower's features enter the vectors, and how many of those the signal weights.
USER_FACTORS = 5
ITEM_FACTORS = 8
WEIGHT_FACTORS = 3
MAX_FACTOR = 4  # in standard deviations
INITIAL_SIGNAL_WEIGHTS = np.array([0.1, 0.05, 0.05, 0.05, 0.2, 0.1, 0.1, 0.05, 0.05, 0.05], np.float32)
RIDGE = 1e-3  # relative to the total weight of the sample, for standardized features
MIN_FEATURE_DEVIATION = 0.05
# A pair's weight in the fit falls with this power of its value, below the upper quartile of the values.
WEIGHT_EXPONENT = 0.5
MIN_VALUE = 1e-30  # under a logarithm or a division
MAX_LOG_RANGE = 12  # a log value further than this below that quartile is raised


class _Projection(NamedTuple):
    """Maps features to their leading principal components, with unit variance."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, weights: np.ndarray, count: int) -> "_Projection":
        mean = np.average(features, 0, weights).astype(np.float32)
        centered = (features - mean) * np.sqrt(weights / weights.sum())[:, None]
        covariance = centered.T @ centered
        deviations = np.sqrt(np.diag(covariance)) + MIN_FEATURE_DEVIATION
        variances, vectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
        matrix = vectors / np.sqrt(variances.clip(MIN_FEATURE_DEVIATION)) / deviations[:, None]
        return cls(mean, matrix[:, : -count - 1 : -1].astype(np.float32))

    def transform(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.matrix - self.mean @ self.matrix).clip(-MAX_FACTOR, MAX_FACTOR)


class SurrogateModel:
    """Fits the estimate, and finds the items for which it is highest.

    Attributes:
        user_terms: float32 [user_ids].
        item_terms: float32 [item_ids], with the logarithms of the item's weight and launch probability.
    """

    def __init__(self, candidates: Candidates, plan: FeaturePlan, rows: np.ndarray) -> None:
        """Fit only the two terms to scored pairs that cover all kinds of user and item, and rank the items."""
        self.candidates = candidates
        self.user_features = _compute_tower_features(candidates, plan, "user")
        self.item_features = _compute_tower_features(candidates, plan, "item")
        item_weights = np.ones(len(candidates.item_ids)) if candidates.item_weights is None else candidates.item_weights
        # These factors of a pair's value are known, so they are offsets in the regression.
        item_factors = item_weights * compute_launch_probabilities(candidates, plan.settings.horizon)
        self.item_offsets = np.log(item_factors.clip(np.finfo(float).tiny)).astype(np.float32)
        self.user_terms = np.zeros(len(candidates.user_ids), np.float32)
        users, items, log_values, weights = self._prepare_sample(rows)
        coefficients = _fit_regression(
            [self.user_features[users], self.item_features[items]], log_values, weights, users
        )
        self._set_terms(*coefficients)
        self.tiles = ItemTiles(candidates, plan.settings.horizon, self.item_terms)
        self.tile_count = 0  # the number of leading tiles from which a scan has returned items
        self.signals = np.empty((0, SIGNAL_COUNT), np.float32)  # of the pairs of the last fit
        self.user_vectors = np.zeros((len(candidates.user_ids), 0), np.float32)
        self.item_vectors = np.zeros((len(candidates.item_ids), 0), np.float32)
        self.user_signal_weights = np.tile(INITIAL_SIGNAL_WEIGHTS, (len(candidates.user_ids), 1))
        self.item_signal_weights = np.zeros((len(candidates.item_ids), SIGNAL_COUNT), np.float32)

    def fit(self, rows: np.ndarray) -> np.ndarray:
        """Fit all parameters to scored pairs, which start with those of the last call, and return their pair terms."""
        users, items, log_values, weights = self._prepare_sample(rows)
        new_signals = compute_signals(self.tiles, rows["pair"][len(self.signals) :], self.tile_count)
        signals = self.signals = np.concatenate([self.signals, new_signals])
        signal_means = np.average(signals, 0, weights).astype(np.float32)
        user_features = self.user_features[users]
        item_features = self.item_features[items]
        user_factors = _Projection.fit(user_features, weights, USER_FACTORS).transform(self.user_features)
        item_factors = _Projection.fit(item_features, weights, ITEM_FACTORS).transform(self.item_features)
        interactions = [
            (item_factors[items], user_factors[users]),
            (user_factors[users, :WEIGHT_FACTORS], signals - signal_means),
            (item_factors[items, :WEIGHT_FACTORS], signals - signal_means),
        ]
        products = [(left[:, :, None] * right[:, None]).reshape(len(rows), -1) for left, right in interactions]
        *linear, signal_weights, bilinear, by_user, by_item, intercept = _fit_regression(
            [user_features, item_features, signals, *products], log_values, weights, users
        )
        self._set_terms(linear[0], linear[1], intercept)
        self.user_vectors = user_factors
        self.item_vectors = item_factors @ bilinear.reshape(ITEM_FACTORS, USER_FACTORS)
        self.user_signal_weights = user_factors[:, :WEIGHT_FACTORS] @ by_user.reshape(WEIGHT_FACTORS, SIGNAL_COUNT)
        self.item_signal_weights = item_factors[:, :WEIGHT_FACTORS] @ by_item.reshape(WEIGHT_FACTORS, SIGNAL_COUNT)
        self.user_terms -= self.user_signal_weights @ signal_means
        self.item_terms -= self.item_signal_weights @ signal_means
        self.user_signal_weights += signal_weights
        signal_terms = ((self.user_signal_weights[users] + self.item_signal_weights[items]) * signals).sum(1)
        return self.item_terms[items] + (self.user_vectors[users] * self.item_vectors[items]).sum(1) + signal_terms

    def find_best_items(
        self, users: np.ndarray, quotas: np.ndarray, skipped_pairs: np.ndarray, solution: ListSolution | None
    ) -> Heaps:
        """Return `scan_items` for these user indices, at the item prices of `solution`."""
        prices = np.zeros(len(self.item_terms)) if solution is None else solution.item_prices
        thresholds = np.ones(len(users)) if solution is None else solution.user_thresholds[users] + MIN_VALUE
        item_arrays = (self.item_terms, self.item_vectors, self.item_signal_weights, prices)
        item_terms = ItemTerms(*(array.take(self.tiles.items, 0).T for array in item_arrays))
        user_terms = UserTerms(
            users.astype(np.int64), self.user_vectors[users], self.user_signal_weights[users], thresholds
        )
        heaps = scan_items(self.tiles, item_terms, user_terms, quotas, skipped_pairs)
        self.tile_count = max(self.tile_count, int(heaps.ranks.max()) // self.tiles.size + 1)
        return heaps

    def _prepare_sample(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the user, the item, the log value less the item's offset, and the weight of each scored pair."""
        users = rows["pair"] & USER_MASK
        items = rows["pair"] >> 32
        log_values = compute_log_values(rows)
        relative = log_values - self.user_terms[users]
        relative -= np.quantile(relative, 0.75)
        log_values += np.maximum(-MAX_LOG_RANGE - relative, 0) - self.item_offsets[items]
        return users, items, log_values, np.exp(WEIGHT_EXPONENT * relative.clip(-MAX_LOG_RANGE, 0))

    def _set_terms(self, user_coefficients: np.ndarray, item_coefficients: np.ndarray, intercept: np.ndarray) -> None:
        self.user_terms = self.user_features @ user_coefficients
        self.item_terms = self.item_features @ item_coefficients + intercept + self.item_offsets


def compute_log_values(rows: np.ndarray) -> np.ndarray:
    """Return the logarithm of each scored pair's value, as a finite float32."""
    return np.log(np.maximum(-rows["cost"], MIN_VALUE)).astype(np.float32)


def compute_launch_probabilities(candidates: Candidates, horizon: int) -> np.ndarray:
    """Return float64 [item_ids]: the launch probability of each candidate item without an action, and 1 for others."""
    probabilities = np.ones(len(candidates.item_ids))
    items = candidates.items[~candidates.is_launched[candidates.items]]
    queries = candidates.to_queries(pack_pairs(np.zeros(len(items), np.int64), items))
    probabilities[items] = LaunchModel(candidates.tables, horizon).compute_launch_probability(queries)
    return probabilities


def _compute_tower_features(candidates: Candidates, plan: FeaturePlan, entity: Entity) -> np.ndarray:
    """Return float32 [ids, features]: those of each candidate user with an unknown item, or the other way round."""
    tables = candidates.tables
    plan = FeaturePlan(plan.settings, [group for group in plan.groups if group.name in TOWER_GROUPS[entity]])
    ids, indices = (
        (candidates.user_ids, candidates.users) if entity == "user" else (candidates.item_ids, candidates.items)
    )
    features = np.zeros((len(ids), min(len(plan.features) + 1, MAX_TOWER_FEATURES)), np.float32)
    for chunk in np.array_split(indices, len(indices) // TOWER_CHUNK_SIZE + 1):
        unknown = Queries.from_arrays(np.full(len(chunk), -1), -1, candidates.time)
        known_indices = np.where(chunk < len(tables.get_vocabulary(entity)), chunk, -1).astype(np.int32)
        x = build_history_inputs(tables, unknown._replace(**{entity: known_indices}), plan, with_followees=False).x
        features[chunk, 1:] = x[:, : MAX_TOWER_FEATURES - 1]
    features[:, 0] = features[:, 1] > 0  # The first feature is log(1 + adoptions), and having none is special.
    return features


def _fit_regression(
    blocks: list[np.ndarray], targets: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> list[np.ndarray]:
    """Return the float32 coefficients of each block of columns, and the intercept, by weighted ridge regression.

    Each group has a random intercept with the variance of one row's error. Subtracting a part of the group's means from
    its rows makes their errors independent.
    """
    matrix = np.column_stack([*blocks, targets])
    means = (weights @ matrix / weights.sum()).astype(np.float32)
    matrix -= means
    _, groups = np.unique(groups, return_inverse=True)
    group_weights = np.bincount(groups, weights)
    membership = sparse.csr_array((weights, (groups, np.arange(len(groups)))))
    group_sums = membership @ matrix
    group_sums /= np.sqrt(1 + group_weights)[:, None].astype(np.float32)
    matrix *= np.sqrt(weights)[:, None]
    gram = (matrix.T @ matrix).astype(np.float64)
    penalties = RIDGE * (np.diag(gram) + MIN_FEATURE_DEVIATION * weights.sum())
    gram -= group_sums.T @ group_sums
    coefficients = np.linalg.solve((gram + np.diag(penalties))[:-1, :-1], gram[:-1, -1]).astype(np.float32)
    intercept = means[-1] - means[:-1] @ coefficients
    return [*np.split(coefficients, np.cumsum([block.shape[1] for block in blocks[:-1]])), intercept]
