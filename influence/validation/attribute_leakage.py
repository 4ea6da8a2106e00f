"""Detection of undated user or item attributes that were computed from the action log, and so leak its future.

An entity is a user or an item, and an adoption is a user's first target action on an item. A real trait can determine
an entity's rate of actions, but not the sampling noise around that rate. However predictive it is, entities that share
it still differ by at least the noise of a Poisson process. An attribute derived from the log explains the noise too:

- entities adjacent in its order have closer totals or times than the noise allows (`_has_too_little_noise`);
- it partitions entities by those statistics without error, where noise would misplace some (`_is_exact_partition`);
- it bounds those statistics, as when it summarizes a longer log than this one (`_is_upper_bound`);
- one of its groups has a sharper cutoff in its counts than any Poisson mixture has (`_has_sharp_cutoff`);
- its groups stop acting permanently, one after another (`_has_early_stopping_groups`).
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtr

from influence.data.graph import MIN_TIME
from influence.data.tables import Entity, Tables

MAX_ENTITIES = 50_000  # sampled entities with an undated attribute row, and likewise without one
GROUP_COUNT = 24  # quantile bins into which the rare values of a column are pooled
CUTOFF_QUANTILES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)  # of the action times; the actions after each are counted
MIN_PAIR_COUNT = 12  # for `_has_too_little_noise`
MIN_BOUNDED_ENTITIES = 30  # for `_is_upper_bound`


class LogStatistic(NamedTuple):
    """A statistic of the log, with one array entry per sampled entity."""

    description: str
    value: np.ndarray
    noise_variance: np.ndarray  # a lower bound on its sampling variance; NaN where there is no value


class RankedColumn(NamedTuple):
    """An attribute column's values for the sampled entities."""

    order: np.ndarray  # the indices of the entities with a value, sorted by value
    rank: np.ndarray  # per entity: the rank among the distinct values, or -1 for null
    group: np.ndarray  # like `rank`, but rare values share a group with their neighbors
    numeric_value: np.ndarray  # per entity: the value itself; NaN for a category

    @classmethod
    def from_series(cls, values: pl.Series) -> "RankedColumn":
        """Rank and group `values`, of which at least one must be non-null."""
        is_categorical = values.dtype == pl.String
        ranks = values.rank("dense").fill_null(0).to_numpy().astype(np.int64) - 1
        order = np.argsort(ranks, kind="stable")[values.null_count() :]
        value_counts = np.bincount(ranks[order])
        is_discrete = is_categorical or len(value_counts) <= 4 * GROUP_COUNT
        is_common = value_counts >= len(order) / (4 * GROUP_COUNT if is_discrete else GROUP_COUNT)
        quantile_bins = (np.cumsum(value_counts) - value_counts) * GROUP_COUNT // len(order)
        # Each common value is a group of its own. Otherwise, a group starts with each quantile bin.
        starts_group = is_common | np.roll(is_common, 1) | (np.diff(quantile_bins, prepend=0) > 0)
        rank_groups = np.cumsum(starts_group)
        groups = np.append(rank_groups - rank_groups[0], -1)[ranks]  # rank -1 selects the appended -1
        numeric_values = np.full(len(values), np.nan) if is_categorical else values.to_numpy()
        return cls(order, ranks, groups, numeric_values)


class ActionStatistics:
    """Per-entity statistics of one stream of actions.

    Attributes:
        name: The stream's description, such as "adoptions".
        times: All its action times, sorted.
        count: [entities] The number of actions.
        last_time: [entities] The time of the last action, or NaN.
        first_time: The time of the first action.
        statistics: The statistics that an attribute must not reveal.
        windows: For each cutoff time, two [entities] arrays: the number of actions after it, and whether there is an
            action up to it.
    """

    def __init__(
        self, name: str, entity_count: int, entities: np.ndarray, times: np.ndarray, values: np.ndarray
    ) -> None:
        """`entities`, `times` and `values` have one entry per action. A missing value is NaN."""
        self.name = name
        self.times = np.sort(times)
        self.count = np.bincount(entities, minlength=entity_count)
        first_time = np.full(entity_count, np.nan)
        self.last_time = np.full(entity_count, np.nan)
        np.fmin.at(first_time, entities, times)
        np.fmax.at(self.last_time, entities, times)
        lifetime = self.last_time - first_time

        # A time's noise is the entity's mean interval between actions. Coarse times agree even without leakage.
        resolution = np.gcd.reduce(np.diff(self.times))
        time_variance = np.maximum(lifetime / np.maximum(self.count - 1, 1) - resolution, 0) ** 2
        # A count's noise is binomial between its bounds: a log may omit entities below some minimum count, and a user
        # cannot adopt more items than exist.
        min_count = self.count[self.count > 0].min(initial=len(times))
        count_variance = (self.count - min_count).clip(0) * (1 - self.count / max(self.count.max(), 1))

        has_value = ~np.isnan(values)
        self.first_time = LogStatistic("", first_time, time_variance)
        self.statistics = [
            LogStatistic(
                f"how many {name} the log holds for each", self.count, np.where(self.count > 0, count_variance, np.nan)
            ),
            LogStatistic(f"the time of the last of each one's {name}", self.last_time, time_variance),
            LogStatistic(f"the time from the first of each one's {name} to the last", lifetime, 2 * time_variance),
            *_compute_value_statistics(name, entities[has_value], values[has_value], count_variance),
        ]
        cutoff_rows = (np.array(CUTOFF_QUANTILES) * len(times)).astype(int)
        cutoffs = np.unique(self.times[cutoff_rows]) if len(times) else times
        self.windows = [
            (np.bincount(entities[times > cutoff], minlength=entity_count), first_time <= cutoff) for cutoff in cutoffs
        ]

    def is_first_time_leaked(self, column: RankedColumn) -> bool:
        """Return whether `column` reveals the time of each entity's first action."""
        return _has_too_little_noise(self.first_time, column) or _is_exact_partition(self.first_time, column)


class LeakageDetector:
    """Tests the undated rows of the users or items table against statistics of the whole log."""

    def __init__(self, tables: Tables, side: Entity, action_streams: Mapping[str, Collection[str]]) -> None:
        """Sample the entities and compute their statistics.

        Args:
            tables: The training tables.
            side: "user" or "item": the attribute table to test.
            action_streams: The action types in each stream of actions that the features read.
        """
        table = tables.get_attributes(side)
        assert table is not None
        vocabulary = tables.get_vocabulary(side)
        entity_count = len(vocabulary)
        rows = table.find_rows_at(np.arange(entity_count, dtype=np.int32), np.full(entity_count, MIN_TIME))
        shuffled = np.argsort(vocabulary.keys)  # hash order is effectively random
        # Entities without a row are sampled too, because a missing value can also leak.
        with_row = shuffled[rows[shuffled] >= 0][:MAX_ENTITIES]
        without_row = shuffled[rows[shuffled] < 0][:MAX_ENTITIES]
        self.entities = np.concatenate([with_row, without_row])
        self.rows = pl.Series(rows[self.entities]).replace(-1, None)
        # A user without edges may be in the tables only for having acted, so zero counts are tested among the others.
        self.is_known_without_actions = (
            tables.graph.get_connected_mask()[self.entities] if side == "user" else np.ones(len(self.entities), bool)
        )
        self.counts_inactive = side == "user"  # a catalog often lists only the items that are eventually adopted
        self.sample_index = np.full(entity_count, -1)
        self.sample_index[self.entities] = np.arange(len(self.entities))
        self.action_statistics = self._summarize_streams(tables, side, action_streams)

    def find_leaked_statistic(self, column: pl.Series) -> str | None:
        """Return a description of the log statistic that the attribute `column` reveals, or None."""
        values = column.gather(self.rows)
        if not values.count():
            return None
        ranked = RankedColumn.from_series(values)
        for stream in self.action_statistics:
            for statistic in stream.statistics:
                if (
                    _has_too_little_noise(statistic, ranked)
                    or _is_exact_partition(statistic, ranked)
                    or _is_upper_bound(statistic, ranked)
                ):
                    return statistic.description
            if self._is_count_leaked(stream, ranked):
                return f"how many {stream.name} the log holds for each"
            if _is_late_activity_leaked(stream, ranked):
                return f"whose {stream.name} go on until late in the log"
            if (
                column.dtype != pl.String
                and _has_early_stopping_groups(stream, ranked.group)
                and not stream.is_first_time_leaked(ranked)
            ):
                return f"when the {stream.name} of each come to an end"
        return None

    def find_leaked_event(self, column: pl.Series) -> str | None:
        """Return "adoption" or "action" if `column` reveals an entity's first such event, or else None.

        It can do so by giving the event's time, or by being non-null only for entities that have the event.
        """
        values = column.gather(self.rows)
        if not values.count():
            return None
        ranked = RankedColumn.from_series(values)
        is_known = self.is_known_without_actions
        null_groups = values.is_not_null().to_numpy()[is_known].astype(int)
        for stream, event in zip(self.action_statistics, ("adoption", "action"), strict=False):
            if stream.is_first_time_leaked(ranked) or _has_sharp_cutoff(stream.count[is_known], null_groups):
                return event
        return None

    def _summarize_streams(
        self, tables: Tables, side: Entity, action_streams: Mapping[str, Collection[str]]
    ) -> list[ActionStatistics]:
        """Return the statistics of the adoptions, then, if there are other actions, of all actions and each stream."""
        log = tables.log
        activity = tables.activity
        if activity is None:
            return [self._summarize_actions("adoptions", getattr(log, side), log.time, np.full(len(log.time), np.nan))]
        stream_rows = {"adoptions": activity.select_rows([]), "actions": np.arange(len(activity.time))}
        for name, action_types in action_streams.items():
            stream_rows[f"actions of type {name}"] = np.flatnonzero(activity.get_type_mask(action_types))
        return [
            self._summarize_actions(name, getattr(activity, side)[rows], activity.time[rows], activity.value[rows])
            for name, rows in stream_rows.items()
        ]

    def _summarize_actions(
        self, name: str, entities: np.ndarray, times: np.ndarray, values: np.ndarray
    ) -> ActionStatistics:
        """Return the statistics of those actions that belong to sampled entities."""
        indices = self.sample_index[entities]
        is_sampled = indices >= 0
        return ActionStatistics(name, len(self.entities), indices[is_sampled], times[is_sampled], values[is_sampled])

    def _is_count_leaked(self, stream: ActionStatistics, column: RankedColumn) -> bool:
        """Return whether a group has a sharp cutoff in its action counts, with or without the inactive entities."""
        has_value = column.group >= 0
        is_known = has_value & self.is_known_without_actions
        is_active = has_value & (stream.count > 0)
        counts = stream.count if self.counts_inactive else stream.count.clip(max=1)
        return any(
            _has_sharp_cutoff(counts[is_known], groups[is_known])
            or _has_sharp_cutoff(stream.count[is_active], groups[is_active])
            for groups in (column.group, column.group // 4)  # fine groups, then coarse ones
        )


def _compute_value_statistics(
    name: str, entities: np.ndarray, values: np.ndarray, count_variance: np.ndarray
) -> list[LogStatistic]:
    """Return each entity's total and mean of the actions' `values`; no statistics if there are no values."""
    if not len(values):
        return []
    entity_count = len(count_variance)
    value_counts = np.bincount(entities, minlength=entity_count)
    counts = np.where(value_counts > 0, value_counts, np.nan)
    totals = np.bincount(entities, values, entity_count)
    means = totals / counts
    squared_errors = np.bincount(entities, (values - means[entities]) ** 2, entity_count)
    exceeds_rounding = squared_errors > 1e-12 * totals * means
    variances = np.where(exceeds_rounding, squared_errors, 0) / np.maximum(counts - 1, 1)
    return [
        LogStatistic(f"the total value of each one's {name}", totals, counts * variances + count_variance * means**2),
        LogStatistic(f"the mean value of each one's {name}", means, variances / counts),
    ]


def _is_late_activity_leaked(stream: ActionStatistics, column: RankedColumn) -> bool:
    """Return whether the column's value, or merely having one (a cancellation date), reveals who keeps acting."""
    has_value = column.group >= 0
    for later_counts, has_started in stream.windows:
        mask = has_started & has_value
        if _has_sharp_cutoff(later_counts[mask], column.group[mask]):
            return True
        if _has_sharp_cutoff(later_counts[has_started], has_value[has_started].astype(int)):
            return True
    return False


def _has_too_little_noise(statistic: LogStatistic, column: RankedColumn) -> bool:
    """Return whether neighbors in the column's order differ far less than both the noise and random pairs do."""
    order = column.order[~np.isnan(statistic.noise_variance[column.order])]
    neighbor_distance, pair_count = _compute_neighbor_distance(statistic, order)
    random_distance, _ = _compute_neighbor_distance(statistic, np.sort(order))  # the sample is in random order
    max_distance = min(0.3 - 0.6 / np.sqrt(pair_count), random_distance / 2)
    return pair_count >= MIN_PAIR_COUNT and neighbor_distance < max_distance


def _compute_neighbor_distance(statistic: LogStatistic, entities: np.ndarray) -> tuple[float, int]:
    """Return the mean of min(difference^2 / noise variance, 1) over consecutive `entities`, and the pair count.

    The mean is about 0.5 for a trait that explains everything except the noise.
    """
    variances = statistic.noise_variance[entities[1:]] + statistic.noise_variance[entities[:-1]]
    has_noise = variances > 0
    ratios = np.minimum(np.diff(statistic.value[entities])[has_noise] ** 2 / variances[has_noise], 1)
    pair_count = max(len(ratios), 1)
    return ratios.sum() / pair_count, pair_count


def _is_exact_partition(statistic: LogStatistic, column: RankedColumn) -> bool:
    """Return whether the column's values map to disjoint ranges of the statistic, though noise would mix them."""
    entities = column.order[~np.isnan(statistic.noise_variance[column.order])]
    entities = entities[np.argsort(statistic.value[entities], kind="stable")]
    values = statistic.value[entities]
    ranks = column.rank[entities]
    changes = np.flatnonzero(np.diff(ranks))
    if len(changes) + 1 != len(np.unique(ranks)) or (values[changes] == values[changes + 1]).any():
        return False
    if 5 * len(changes) > len(entities) and len(np.unique(np.sign(np.diff(ranks)[changes]))) > 1:
        return False  # rare values have disjoint ranges anyway, so they must also be monotonic
    boundaries = np.concatenate([[-np.inf], (values[changes] + values[changes + 1]) / 2, [np.inf]])
    upper_indices = np.searchsorted(boundaries, values)
    distances = np.minimum(values - boundaries[upper_indices - 1], boundaries[upper_indices] - values)
    deviations = np.sqrt(statistic.noise_variance[entities])
    z_scores = distances[deviations > 0] / deviations[deviations > 0]
    expected_crossings = ndtr(-z_scores).sum()
    # Traits that differ widely have disjoint ranges too, but few entities near a boundary.
    return expected_crossings > 4 and (z_scores < 0.5).sum() > 0.15 * (z_scores < 2).sum()


def _is_upper_bound(statistic: LogStatistic, column: RankedColumn) -> bool:
    """Return whether a multiple of the column is a bound that entities of all sizes reach and hardly any exceeds."""
    is_noisy = statistic.noise_variance > (0.05 * statistic.value) ** 2
    mask = (column.numeric_value > 0) & (statistic.value > 0) & is_noisy
    if mask.sum() < MIN_BOUNDED_ENTITIES:
        return False
    values = statistic.value[mask]
    ratios = values / column.numeric_value[mask]
    at_bound = values[np.abs(ratios / np.quantile(ratios, 0.98) - 1) < 0.01]
    is_varied = len(np.unique(at_bound)) >= 10 and np.quantile(at_bound, 0.9) > 2 * np.quantile(at_bound, 0.1)
    return is_varied and len(at_bound) > 0.1 * len(values)


def _has_sharp_cutoff(counts: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether some group has far more entities with a count k than those with k - 1 and k + 1 allow.

    In any Poisson mixture, the frequencies satisfy n(k)^2 <= n(k - 1) n(k + 1) (k + 1) / k. Large counts are pooled in
    bins of under one standard deviation. A cutoff that all groups share is not attributed to the column.
    """
    if not len(counts):
        return False
    group_count = groups.max() + 1
    if counts.max() == 1:  # a binary outcome, as with one item: only a near-perfect classification is implausible
        inactive_counts = np.bincount(groups[counts == 0], minlength=group_count)
        active_counts = np.bincount(groups[counts == 1], minlength=group_count)
        error_count = np.minimum(inactive_counts, active_counts).sum()
        return error_count + 1 < 0.03 * min(inactive_counts.sum(), active_counts.sum())
    bins = np.where(counts < 9, counts, 9 + 3 * (np.sqrt(counts) - 3)).astype(int)
    bin_count = bins.max() + 1
    # [groups, bins]
    histogram = np.bincount(groups * bin_count + bins, minlength=group_count * bin_count).reshape(-1, bin_count)
    totals = histogram.sum(0).astype(float)
    overall_ratios = totals[1:-1] ** 2 / np.maximum(totals[:-2] * totals[2:], 1e-9)
    poisson_ratios = 1 + 1 / np.arange(1, bin_count - 1)
    max_ratios = np.maximum(overall_ratios, np.maximum(poisson_ratios, 1.6))
    # The square root of a frequency has a standard error of 0.5. The log term corrects for testing many groups.
    margin = 1.2 + 0.12 * np.log(len(histogram))
    lower = np.maximum(np.sqrt(histogram) - margin, 0) ** 2
    upper = (np.sqrt(histogram) + margin) ** 2
    return bool((lower[:, 1:-1] ** 2 > 1.5 * max_ratios * upper[:, :-2] * upper[:, 2:]).any())


def _has_early_stopping_groups(stream: ActionStatistics, groups: np.ndarray) -> bool:
    """Return whether a third of the groups, and at least four, stop acting long before the log ends."""
    # Entities with the maximum count may have stopped because nothing was left to adopt.
    mask = (stream.count > 0) & (stream.count < stream.count.max()) & (groups >= 0)
    last_times = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(last_times, groups[mask], stream.last_time[mask])
    later_fractions = 1 - np.searchsorted(stream.times, last_times, "right") / max(len(stream.times), 1)
    group_sizes = np.bincount(groups[mask], minlength=len(last_times))
    stops_early = (later_fractions > 0.05) & (later_fractions * group_sizes > 12)
    return stops_early.sum() >= max(4, np.count_nonzero(group_sizes) / 3)
