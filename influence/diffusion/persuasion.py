"""Estimate how strongly adoptions cause adoptions along edges, separately from item trends and homophily.

The input is the adoptions (users' first actions on items) and the co-adoption pairs (a follower and a followee who
adopted the same item). The output, a `PersuasionModel`, parameterizes the cascade simulation. A forecast does not need
to separate the three causes, so this model is independent of the forecasting model. User u adopts item i at time t
with the hazard

    activity_level(u) * [ trend(i, t) * (base_rate(u) + homophily(u) * number of u's followees who have adopted i)
        + susceptibility(u) * virality(i) * sum over those followees v of persuasion(v) * delay_density(t - t_v) ]

Homophily is the similarity of connected users' preferences. It is identifiable because a followee's adoption is
permanent evidence of a preference, whereas its influence decays. Users in the same class of followee count share
`base_rate`, `homophily` and `susceptibility`. Delays are in horizons, the length of the forecast window.

The fit is by expectation-maximization (EM). The E-step divides each adoption among the terms of the hazard. The M-step
sets each factor to its *attributed* count, the adoptions assigned to it, over its *expected* count, the adoptions that
the model predicts with that factor at 1. Pseudo-counts, added to both, shrink the factors of small groups.
"""

from typing import NamedTuple

import numpy as np

from influence.data.graph import AdjacencyIndex
from influence.data.log import argsort_keys
from influence.data.point_in_time import count_started_edges, get_nth_edge, is_edge_valid
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.kernels import bare_kernel
from influence.runtime import run_in_parallel

# The delay density is constant between these boundaries, in horizons, and 0 after the last.
DELAY_BIN_EDGES = np.array([0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4])
ADOPTIONS_PER_SEGMENT = 8  # an item's trend is constant over about this many consecutive adoptions
DEGREE_CLASS_COUNT = 8
EM_ITERATIONS = 30
CLASS_PRIOR_COUNT = 10.0  # the pseudo-count, in adoptions, that shrinks a degree class towards the global rate
ITEM_PRIOR_COUNT = 100.0  # the pseudo-count that shrinks an item's virality towards 1
INITIAL_USER_PRIOR_COUNT = 1e4  # in the first half of the iterations, this keeps each user at the class's persuasion
USER_PRIOR_COUNT_RANGE = (1, 10)  # the limits of the estimated pseudo-count that replaces it in the second half
MIN_AT_RISK_FRACTION = 0.05  # the lower limit on the fraction of all activity that has not yet adopted an item
EPSILON = 1e-30  # prevents division by zero


class PersuasionModel(NamedTuple):
    """The fitted influence term of the hazard.

    When user v adopts item i, follower u receives an expected
    `persuasion[v] * virality[i] * susceptibility[u] * activity_level[u]` activations (events that cause an adoption).
    """

    persuasion: np.ndarray  # [users]
    effective_sample_size: np.ndarray  # [users]: the adoptions attributed to the user, plus the pseudo-count
    virality: np.ndarray  # [items]
    susceptibility: np.ndarray  # [users]
    activity_level: np.ndarray  # [users]: 1 + the adoption count, or 0 for a user with no adoption and no edge yet
    delay_bin_edges: np.ndarray  # [bins + 1], in ticks (the log's integer time unit)
    delay_cdf: np.ndarray  # [bins + 1]: the fraction of activations that arrive by each of those delays


def fit_persuasion(pairs: CoadoptionPairs, item_count: int, horizon: int) -> PersuasionModel:
    """Fit the hazard model by EM.

    Args:
        pairs: The adoptions, and the edges between adopters of the same item.
        item_count: The number of items in the tables, including those without an adoption in `pairs`.
        horizon: The length of the forecast window, in ticks.

    Returns:
        The factors of the influence term, with the delay distribution normalized to a total of 1.
    """
    data = _AdoptionStatistics(pairs, horizon)
    factors = _HazardFactors(data, item_count)
    for iteration in range(EM_ITERATIONS):
        base_share, homophily_share, influence_share = factors.compute_responsibilities()
        if iteration == EM_ITERATIONS // 2:
            factors.user_prior_count = factors.estimate_user_prior_count(influence_share)
        factors.update_background_factors(base_share, homophily_share)
        factors.update_influence_factors(influence_share)
    total_delay_mass = factors.delay_mass.sum() + EPSILON
    return PersuasionModel(
        persuasion=factors.persuasion * total_delay_mass,
        effective_sample_size=factors.effective_sample_size,
        virality=factors.virality,
        susceptibility=factors.susceptibility[data.followee_count_class],
        activity_level=data.activity_level,
        delay_bin_edges=DELAY_BIN_EDGES * horizon,
        delay_cdf=np.append(0, factors.delay_mass.cumsum()) / total_delay_mass,
    )


class _AdoptionStatistics:
    """The statistics of the log that are constant during the fit.

    A *link* joins a *parent* adoption to a *child*: a follower's later adoption of the same item, within the last
    delay bin, over an edge that was valid at the parent's time. A link is a possible case of influence.
    """

    def __init__(self, pairs: CoadoptionPairs, horizon: int) -> None:
        user = pairs.user
        time = pairs.time
        self.user = user  # [adoptions]
        self.item = pairs.item  # [adoptions]
        self.user_count = pairs.graph.user_count
        self.segments = _TrendSegments(pairs, horizon)

        # [users]
        followee_counts, follower_counts = pairs.compute_degrees()
        self.followee_count_class = _classify_degrees(followee_counts)
        self.follower_count_class = _classify_degrees(follower_counts)
        adoption_counts = np.bincount(user, minlength=self.user_count)
        # Any other user first appears after `pairs.end_time`, and must not affect the fit.
        is_known = adoption_counts + self.followee_count_class + self.follower_count_class > 0
        self.activity_level = np.where(is_known, adoption_counts + 1.0, 0.0)

        # [classes]
        self.class_activity = np.bincount(self.followee_count_class, self.activity_level, DEGREE_CLASS_COUNT)

        # [segments]: the fraction of all activity that belongs to users who have not yet adopted the item
        adopted_activity = self.segments.sum_preceding(self.activity_level[user])
        self.at_risk_fraction = (1 - adopted_activity / self.activity_level.sum()).clip(MIN_AT_RISK_FRACTION)

        # [pairs whose edge was valid when the followee adopted]
        is_valid = (pairs.valid_from <= time[pairs.followee_row]) & (time[pairs.followee_row] < pairs.valid_until)
        follower_row = pairs.follower_row[is_valid]
        followee_row = pairs.followee_row[is_valid]
        delay = (time[follower_row] - time[followee_row]) / horizon

        # [links]
        is_link = (delay > 0) & (delay <= DELAY_BIN_EDGES[-1])
        self.child_row = follower_row[is_link]
        self.parent_row = followee_row[is_link]
        self.delay_bin = np.searchsorted(DELAY_BIN_EDGES, delay[is_link]) - 1

        # [adoptions]: the adopter's class, and the number of followees who adopted earlier
        self.adopter_class = self.followee_count_class[user]
        self.exposure_count = np.bincount(follower_row[delay > 0], minlength=len(user))

        # [adoptions, classes]: the summed activity of the adopter's followers who had not yet adopted the item
        self.audience = np.zeros((len(user), DEGREE_CLASS_COUNT))
        run_in_parallel(
            _sum_follower_activity, len(user), pairs.graph.followers, user, time, argsort_keys(user),
            self.activity_level, self.followee_count_class, self.audience,
        )  # fmt: skip
        earlier_row = follower_row[delay <= 0]
        audience_index = (followee_row[delay <= 0], self.adopter_class[earlier_row])
        np.subtract.at(self.audience, audience_index, self.activity_level[user[earlier_row]])

        # [adoptions, bins]: the fraction of each delay bin that lies before the end of the log
        remaining_horizons = (pairs.end_time - time) / horizon
        bin_fraction = (remaining_horizons[:, None] - DELAY_BIN_EDGES[:-1]) / np.diff(DELAY_BIN_EDGES)
        self.observed_bin_fraction = bin_fraction.clip(0, 1)


class _HazardFactors:
    """The current estimates of the hazard's factors, and the EM steps that update them."""

    def __init__(self, data: _AdoptionStatistics, item_count: int) -> None:
        self.data = data
        self.user_prior_count = INITIAL_USER_PRIOR_COUNT
        self.base_rate = np.ones(DEGREE_CLASS_COUNT)
        self.homophily = np.full(DEGREE_CLASS_COUNT, 0.1)
        self.susceptibility = np.ones(DEGREE_CLASS_COUNT)
        self.virality: np.ndarray = np.ones(item_count)
        bin_count = len(DELAY_BIN_EDGES) - 1
        self.delay_mass: np.ndarray = np.full(bin_count, 1 / bin_count)  # the delay density integrated over each bin
        # Start from the assumption that influence caused a third of the children.
        initial_persuasion = len(np.unique(data.child_row)) / 3 / (data.audience.sum() + EPSILON)
        self.persuasion: np.ndarray = np.full(data.user_count, initial_persuasion)
        self.relative_persuasion: np.ndarray = np.ones(data.user_count)  # relative to the user's follower count class
        self.effective_sample_size: np.ndarray = np.ones(data.user_count)
        self.trend_mass = self._estimate_trend_mass(np.ones(len(data.user)))

    def _estimate_trend_mass(self, background_share: np.ndarray) -> np.ndarray:
        """Return the trend integrated over each segment, given each adoption's share that is not due to influence."""
        data = self.data
        expected_base = data.at_risk_fraction * (data.class_activity @ self.base_rate)
        expected_homophily = data.segments.sum_preceding(data.audience @ self.homophily)
        return np.bincount(data.segments.segment_index, background_share) / (expected_base + expected_homophily)

    def compute_responsibilities(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """E-step: return the hazard's shares of the base rate [adoptions], homophily [adoptions] and each link [links].

        An adoption's first two shares and the shares of the links in which it is the child sum to 1.
        """
        data = self.data
        trend = (self.trend_mass / data.segments.duration)[data.segments.segment_index]
        base_hazard = trend * self.base_rate[data.adopter_class]
        homophily_hazard = trend * self.homophily[data.adopter_class] * data.exposure_count
        parent_strength = self.persuasion[data.user[data.parent_row]] * self.virality[data.item[data.parent_row]]
        delay_density = self.delay_mass / np.diff(DELAY_BIN_EDGES)
        link_hazard = parent_strength * self.susceptibility[data.adopter_class[data.child_row]]
        link_hazard *= delay_density[data.delay_bin]
        hazard = base_hazard + homophily_hazard + np.bincount(data.child_row, link_hazard, len(data.user)) + EPSILON
        return base_hazard / hazard, homophily_hazard / hazard, link_hazard / hazard[data.child_row]

    def update_background_factors(self, base_share: np.ndarray, homophily_share: np.ndarray) -> None:
        """M-step for `base_rate`, `homophily` and `trend_mass`."""
        data = self.data
        attributed = np.bincount(data.adopter_class, base_share, DEGREE_CLASS_COUNT)
        expected = data.class_activity * (self.trend_mass @ data.at_risk_fraction)
        self.base_rate = _estimate_class_rates(attributed, expected)

        attributed = np.bincount(data.adopter_class, homophily_share, DEGREE_CLASS_COUNT)
        expected = data.segments.sum_following(self.trend_mass) @ data.audience
        self.homophily = _estimate_class_rates(attributed, expected)

        self.trend_mass = self._estimate_trend_mass(base_share + homophily_share)

    def estimate_user_prior_count(self, influence_share: np.ndarray) -> float:
        """Estimate 1 / the variance of relative persuasion between users, by the method of moments.

        The current fit must treat the users of a class as equal. Only the covariance of the residuals of a user's
        different adoptions counts, because the residual of a single adoption may be noise.
        """
        data = self.data
        user = data.user
        # [adoptions]: the expected number of children, and the attributed number minus that
        reach = data.audience @ self.susceptibility * (data.observed_bin_fraction @ self.delay_mass)
        expected = reach * self.persuasion[user] * self.virality[data.item]
        residual = np.bincount(data.parent_row, influence_share, len(user)) - expected
        # The E-step attributes only this fraction of an influenced child to its true parent, on average.
        attenuation = influence_share @ influence_share / (influence_share.sum() + EPSILON)
        # This gives about equal weight to all users with several expected children.
        user_weight = 1 / (np.bincount(user, expected) + 3) ** 2

        def sum_cross_products(values: np.ndarray) -> float:
            """Return the weighted sum of `values[a] * values[b]` over distinct adoptions a, b by the same user."""
            return float(user_weight @ (np.bincount(user, values) ** 2 - np.bincount(user, values**2)))

        covariance = sum_cross_products(residual)
        covariance_at_unit_variance = sum_cross_products(expected * attenuation)
        return float(np.clip(covariance_at_unit_variance / max(covariance, EPSILON), *USER_PRIOR_COUNT_RANGE))

    def update_influence_factors(self, influence_share: np.ndarray) -> None:
        """M-step for `persuasion`, `virality`, `susceptibility` and `delay_mass`, each using the updates before it."""
        data = self.data
        user = data.user
        item = data.item
        # [adoptions]; `reach` is the expected number of children at a persuasion and a virality of 1
        child_count = np.bincount(data.parent_row, influence_share, len(user))
        observed_delay_mass = data.observed_bin_fraction @ self.delay_mass
        reach = data.audience @ self.susceptibility * observed_delay_mass

        attributed = np.bincount(user, child_count, data.user_count)
        expected = np.bincount(user, reach * self.virality[item], data.user_count)
        class_persuasion = _estimate_class_rates(
            np.bincount(data.follower_count_class, attributed, DEGREE_CLASS_COUNT),
            np.bincount(data.follower_count_class, expected * self.relative_persuasion, DEGREE_CLASS_COUNT),
        )[data.follower_count_class]
        self.effective_sample_size = attributed + self.user_prior_count
        self.relative_persuasion = self.effective_sample_size / (expected * class_persuasion + self.user_prior_count)
        self.persuasion = class_persuasion * self.relative_persuasion

        attributed = np.bincount(item, child_count, len(self.virality))
        expected = np.bincount(item, reach * self.persuasion[user], len(self.virality))
        self.virality = (attributed + ITEM_PRIOR_COUNT) / (expected + ITEM_PRIOR_COUNT)

        strength = self.persuasion[user] * self.virality[item]
        attributed = np.bincount(data.adopter_class[data.child_row], influence_share, DEGREE_CLASS_COUNT)
        expected = (strength * observed_delay_mass) @ data.audience
        self.susceptibility = _estimate_class_rates(attributed, expected)

        attributed = np.bincount(data.delay_bin, influence_share, len(self.delay_mass))
        expected = (strength * (data.audience @ self.susceptibility)) @ data.observed_bin_fraction
        self.delay_mass = attributed / (expected + EPSILON)


class _TrendSegments:
    """A partition of each item's adoptions into consecutive segments, within which the item's trend is constant.

    A segment has about `ADOPTIONS_PER_SEGMENT` adoptions. An item's adoptions with equal timestamps share a segment.
    """

    def __init__(self, pairs: CoadoptionPairs, horizon: int) -> None:
        # [adoptions]
        time = pairs.time
        rows = np.arange(len(time))
        starts_item = np.diff(pairs.item, prepend=-1) != 0
        starts_timestamp = starts_item | (np.diff(time, prepend=0) != 0)
        item_first_row = np.maximum.accumulate(np.where(starts_item, rows, 0))
        timestamp_first_row = np.maximum.accumulate(np.where(starts_timestamp, rows, 0))
        segment_within_item = (timestamp_first_row - item_first_row) // ADOPTIONS_PER_SEGMENT
        starts_segment = starts_item | (np.diff(segment_within_item, prepend=0) != 0)
        self.segment_index = starts_segment.cumsum() - 1

        # [segments]
        first_row = np.flatnonzero(starts_segment)
        row_count = np.diff(first_row, append=len(rows))
        start_time = time[first_row]
        last_time = time[first_row + row_count - 1]
        ends_item = np.append(starts_item[first_row[1:]], True)
        # A segment ends where the next one starts. An item's final segment extends past its last adoption by about its
        # mean gap between adoptions, or by one horizon if it has a single timestamp, but not past the end of the log.
        span = last_time - start_time
        extension = np.where(span, span // row_count.clip(2), horizon)
        final_end_time = np.minimum(last_time + extension, pairs.end_time + 1)
        end_time = np.where(ends_item, np.maximum(final_end_time, last_time + 1), np.roll(start_time, -1))
        self.duration = (end_time - start_time) / horizon
        self.item_first_segment = self.segment_index[item_first_row[first_row]]
        self.item_last_segment = np.flatnonzero(ends_item)[starts_item[first_row].cumsum() - 1]

    def sum_preceding(self, values: np.ndarray) -> np.ndarray:
        """For each segment, sum `values` [adoptions] over the item's earlier segments and half of the segment."""
        segment_sums = np.bincount(self.segment_index, values)
        exclusive_sums = segment_sums.cumsum() - segment_sums
        return (exclusive_sums - exclusive_sums[self.item_first_segment]).clip(0) + segment_sums / 2

    def sum_following(self, values: np.ndarray) -> np.ndarray:
        """For each adoption, sum `values` [segments] over the item's later segments and half of the adoption's own."""
        inclusive_sums = values.cumsum()
        later_sums = (inclusive_sums[self.item_last_segment] - inclusive_sums).clip(0)
        return (later_sums + values / 2)[self.segment_index]


def _classify_degrees(degree: np.ndarray) -> np.ndarray:
    """Return class 0 for degree 0, and otherwise 1 + floor(log3(degree)), up to the last class."""
    return np.searchsorted(3 ** np.arange(DEGREE_CLASS_COUNT - 1), degree, "right")


def _estimate_class_rates(attributed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return `attributed / expected` for each class, shrunk towards the ratio of the totals."""
    pooled_rate = attributed.sum() / (expected.sum() + EPSILON) + EPSILON
    return (attributed + CLASS_PRIOR_COUNT) / (expected * pooled_rate + CLASS_PRIOR_COUNT) * pooled_rate


@bare_kernel
def _sum_follower_activity(
    start: int, stop: int, followers: AdjacencyIndex, users: np.ndarray, times: np.ndarray, rows_by_user: np.ndarray,
    activity_level: np.ndarray, user_class: np.ndarray, sums: np.ndarray,
) -> None:  # fmt: skip
    """For the adoptions `rows_by_user[start:stop]`, sum the activity of the adopter's followers at that time by class.

    `rows_by_user` orders the adoptions by user, so that on a graph without edge times each user is computed once.
    """
    is_static_graph = not len(followers.time) and not len(followers.validity_interval)
    for index in range(start, stop):
        row = rows_by_user[index]
        user = users[row]
        if is_static_graph and index > start and user == users[rows_by_user[index - 1]]:
            for column in range(sums.shape[1]):
                sums[row, column] = sums[rows_by_user[index - 1], column]
            continue
        for edge_number in range(count_started_edges(followers, user, times[row])):
            edge = get_nth_edge(followers, user, edge_number)
            if is_edge_valid(followers, edge, times[row]):
                follower = followers.user[edge]
                sums[row, user_class[follower]] += activity_level[follower]
