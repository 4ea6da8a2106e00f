"""The history that a model reads after an anomaly: the log as it would have been with its usual traffic.

Spikes and promotions are downsampled to their expected row counts. A gap is removed by moving all earlier rows forward,
so the forecast time and the rows after the gap keep their clock times. Only features read this history: candidates,
statuses and labels come from the real tables. A recent change of level, such as a decline, is adjusted in the same way,
and the forecast is then scaled to the new level. All times are in ticks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from influence.data.constants import MAX_TIME
from influence.data.first_seen import compute_user_first_seen_times, find_first_seen_times
from influence.data.first_times import find_first_action_times
from influence.data.lineage import Ancestor, InheritedResults
from influence.data.queries import Queries
from influence.data.row_counts import count_rows_between
from influence.data.tables import Tables
from influence.data.time_grid import get_ticks_per_day
from influence.data.traffic_changes import Detection, TrafficChange
from influence.validation.anomalies import DetectionState, update_detections

LOOKBACK_HORIZONS = 8  # a run was calibrated with the anomalies that ended longer than this before its data did
GAP_EXPIRY_RATIO = 8  # a gap is restored after this many times its length, and with it the weekdays of earlier rows
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
MAX_QUIET_FRACTION = 1 / 8  # of a day's rows, in hours that count as a night


@dataclass(frozen=True)
class AdjustedHistory:
    """The adjusted versions of some tables. The version for a forecast time depends on no later row.

    Attributes:
        tables: The real tables.
        horizon: The run's horizon; 0 disables the adjustment.
        training_end: The last time of the run's training data.
        cache: Holds the detections and the latest versions, and derives them from those before an append.
    """

    tables: Tables
    horizon: int
    training_end: int
    cache: InheritedResults

    @cached_property
    def detections(self) -> list[Detection]:
        """The anomalies and the new levels that the run has not been calibrated with."""
        if not self.horizon:
            return []
        since = self.training_end - LOOKBACK_HORIZONS * self.horizon

        def update_result(previous: tuple[list[Detection], DetectionState] | None, ancestor: Ancestor) -> Any:
            state = previous[1] if previous else {}
            return update_detections(self.tables, self.horizon, since, state, ancestor.first_action_time)

        detections, _ = self.cache.get_or_update(self.tables.items.base, update_result)
        return [
            found
            for found in detections
            if found.change.level == 1
            or (found.change.action_type is None and found.change.start > self.training_end - self.horizon)
        ]

    def get_changes(self, time: int) -> tuple[TrafficChange, ...]:
        """Return the changes that are adjusted for a forecast at `time`."""
        return tuple(
            change
            for known_from, known_until, change in self.detections
            if known_from <= time < min(known_until, _get_expiry_time(change))
        )

    def get_tables(self, time: int, include_ongoing: bool = True) -> Tables:
        """Return the version for a forecast at `time`: the real tables if there is nothing to adjust."""
        changes = tuple(change for change in self.get_changes(time) if include_ongoing or not change.is_ongoing)
        if not changes:
            return self.tables
        tables = self.tables
        key = (changes, tables.users.base, tables.items.base)
        update = partial(_update_adjusted_tables, tables, changes)
        return self.cache.get_or_update(key, update, inherit=not tables.is_compact)[0]

    def compute_user_weights(self, history: Tables, queries: Queries) -> np.ndarray:
        """Return the factor of each query's probability, for queries that read the version `history`.

        It is 1, except for a user who is known only from rows that were dropped. The model has seen no such user, so
        their probability is scaled by the fraction of the spikes' new users who were kept or have acted again.
        """
        weights = np.ones(len(queries.user))
        if history is self.tables:
            return weights
        is_known = find_first_seen_times(self.tables, "user", queries.user) <= queries.time
        rows = np.flatnonzero(is_known & (find_first_seen_times(history, "user", queries.user) > queries.time))
        if not len(rows):
            return weights
        times = queries.time[rows]
        real_times = np.sort(compute_user_first_seen_times(self.tables))
        adjusted_times = compute_user_first_seen_times(history)
        hidden_counts = real_times.searchsorted(times, "right") - np.sort(adjusted_times).searchsorted(times, "right")
        new_counts = np.zeros(len(rows))
        for change in self.get_changes(int(times[0])):
            if change.kind == "spike" and change.action_type is None:
                new_counts += count_rows_between(real_times, np.array(change.start), np.minimum(times, change.end))
        weights[rows] = (np.maximum(new_counts - hidden_counts, 0) + 1) / (new_counts + 1)
        return weights

    def get_levels(self, times: np.ndarray) -> np.ndarray:
        """Return the factor from a forecast that reads the adjusted history to one for the real traffic."""
        levels = np.ones(len(times))
        for known_from, known_until, change in self.detections:
            if change.level != 1:
                levels[(known_from <= times) & (times < known_until)] = change.level
        return levels

    def split_times(self, times: np.ndarray) -> Iterator[tuple[Tables, np.ndarray]]:
        """Yield each version that `times` need, with the indices of the times that need it."""
        bounds = [(found.known_from, found.known_until, _get_expiry_time(found.change)) for found in self.detections]
        versions = np.searchsorted(np.unique(np.array(bounds, np.int64)), times, "right")
        for version in np.unique(versions):
            rows = np.flatnonzero(versions == version)
            yield self.get_tables(int(times[rows[0]])), rows


def adjust_tables(tables: Tables, changes: tuple[TrafficChange, ...]) -> Tables:
    """Return `tables` without the excess rows of the spikes and promotions among `changes`, and without the gaps."""
    return tables.replace_action_times(_adjust_times(tables, changes, slice(None)))


def _update_adjusted_tables(
    tables: Tables, changes: tuple[TrafficChange, ...], previous: tuple[Tables, int] | None, ancestor: Ancestor
) -> tuple[Tables, int]:
    """Return the result of `adjust_tables` and the last real action time, given the same two for `ancestor` if any."""
    first_time = ancestor.first_action_time
    activity = tables.activity
    if (
        previous is None
        or (previous[0].activity is None) != (activity is None)
        or any(first_time <= change.end or (change.is_ongoing and first_time < previous[1]) for change in changes)
    ):
        return adjust_tables(tables, changes), tables.last_action_time
    log = tables.log
    rows = (
        np.flatnonzero(activity.time >= first_time)
        if activity
        else np.arange(log.time.searchsorted(first_time), len(log.time))
    )
    rows = rows[_adjust_times(tables, changes, rows) < MAX_TIME]  # A row after every change keeps its time.
    columns = activity.columns if activity else [log.user, log.item, log.time]
    adjusted = previous[0].append_encoded_rows(
        tables.users,
        tables.items,
        [column[rows] for column in columns] if len(rows) else [],
        activity.action_types if activity else (),
        graph=tables.graph,
        user_attributes=tables.user_attributes,
        item_attributes=tables.item_attributes,
    )
    return adjusted, tables.last_action_time


def _adjust_times(tables: Tables, changes: tuple[TrafficChange, ...], rows: np.ndarray | slice) -> np.ndarray:
    """Return the adjusted time of some rows of `tables.activity` or `tables.log`, or `MAX_TIME` to drop one."""
    actions = tables.activity or tables.log
    user, item, time = (column[rows] for column in (actions.user, actions.item, actions.time))
    keep_probability = np.ones(len(time))
    shifts = np.zeros(len(time), np.int64)
    closures = [change for change in changes if change.kind == "gap" and change.action_type is None]
    for change in changes:
        is_selected = np.ones(len(time), bool) if change.item < 0 else item == change.item
        if tables.activity is not None and change.action_type is not None:
            is_selected = tables.activity.action_type[rows] == tables.activity.action_types.index(change.action_type)
        if change.kind != "gap":
            is_selected &= (time > change.start) & (change.is_ongoing | (time <= change.end))
            if is_selected.any():
                probability = _compute_keep_probability(tables, change, user[is_selected])
                keep_probability[is_selected] = np.minimum(keep_probability[is_selected], probability)
        elif change in closures or not any(gap.overlaps(change) for gap in closures):
            fractions = ((change.end - time[is_selected]) / (change.end - change.start)).clip(0, 1)
            shifts[is_selected] += (fractions * _compute_removed_duration(tables, change)).astype(np.int64)

    # A hash of user and time keeps baskets whole, and chooses alike in every export. An item keeps its launch.
    sampled = np.flatnonzero(keep_probability < 1)
    keys = (tables.users.keys[user[sampled]] ^ time[sampled].astype(np.uint64)) * HASH_MULTIPLIER
    is_launch = time[sampled] == find_first_action_times(tables, "item", item[sampled], any_type=False)
    adjusted_times = time + shifts
    adjusted_times[sampled[(keys / 2.0**64 >= keep_probability[sampled]) & ~is_launch]] = MAX_TIME
    return adjusted_times


def _get_expiry_time(change: TrafficChange) -> int:
    """Return the first forecast time for which a change is no longer adjusted."""
    if change.kind != "gap":
        return MAX_TIME
    return min(change.end + GAP_EXPIRY_RATIO * (change.end - change.start), MAX_TIME)


def _compute_keep_probability(tables: Tables, spike: TrafficChange, users: np.ndarray) -> np.ndarray:
    """Return the probability of keeping a row of `spike`, for each of `users`.

    Users who first act in the spike keep only their usual share of the rows, so that a wave of sign-ups does not
    displace the rows of the others.
    """
    if spike.item >= 0 or spike.action_type is not None:
        return np.full(len(users), 1 / spike.ratio)
    events = tables.events
    find_first_times = partial(find_first_action_times, tables, "user", any_type=False)
    start, stop = np.searchsorted(events.time, [spike.start, spike.end], "right")
    earlier_start = max(start - int(spike.expected_count) - 1, 0)
    usual_new_share = float(np.mean(find_first_times(events.user[earlier_start:start]) >= events.time[earlier_start]))
    known_count = int(np.sum(find_first_times(events.user[start:stop]) <= spike.start))
    kept_known_count = min(known_count, spike.expected_count * (1 - usual_new_share))
    new_probability = (spike.expected_count - kept_known_count) / max(spike.row_count - known_count, 1)
    return np.where(find_first_times(users) > spike.start, new_probability, kept_known_count / max(known_count, 1))


def _compute_removed_duration(tables: Tables, gap: TrafficChange) -> int:
    """Return how much shorter a gap becomes: by whole days if the remainder is a night, to keep the times of day."""
    duration = int((gap.end - gap.start) * (1 - gap.ratio))
    day = get_ticks_per_day(tables.time_encoding)
    remainder = duration % day
    previous_day = np.array(gap.start - day)
    remainder_count, day_count = count_rows_between(
        tables.events.time, previous_day, previous_day + np.array([remainder, day])
    )
    return duration - remainder if duration > day and remainder_count <= MAX_QUIET_FRACTION * day_count else duration
