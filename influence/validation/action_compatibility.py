"""Checks that an action log and its attribute tables still hold the rows of a run's `TrainingSample`.

Whole items, whole users and the oldest rows may have been deleted. The other rows must still be present, at the same
times. Times and `horizon`, the length of the forecast window, are in ticks, the log's integer unit.
"""

import numpy as np

from influence.data.first_seen import compute_first_action_times, find_listing_times
from influence.data.log import MAX_TIME, EventLog
from influence.data.point_in_time import find_pair_range
from influence.data.tables import ENTITIES, Tables
from influence.errors import ValidationError
from influence.kernels import kernel
from influence.validation.required_inputs import RequiredInputs
from influence.validation.timeline import find_log_span, select_action_type
from influence.validation.training_sample import TrainingSample

OLDEST_EVENT_COUNT = 50  # the first events of the log, which are all in the sample
MIN_FOUND_FRACTION = 0.05  # of the sampled events, however many items and users were deleted
MAX_DELETED_FRACTION = 1 / 3  # of the events, by users who left the log but not the graph; also of attribute rows
MAX_MISSING_FRACTION = 0.1  # of the sampled rows whose user and item remain
MAX_IGNORED_ROWS = 10  # this many sampled non-adoption or attribute rows may always be missing
GAP_WINDOW_SIZE = 10  # consecutive sampled events
MAX_MISSING_IN_WINDOW = 7  # of those
GAP_CONTEXT_ROWS = 24  # on each side of a gap; they give the log's local rate


def validate_sampled_events(sample: TrainingSample, tables: Tables, horizon: int, start: int, end: int) -> bool:
    """Return whether the log, which runs from `start` to `end`, has every sampled event.

    Raises:
        ValidationError: If sampled events were moved or lost.
    """
    source = tables.source_names["actions"]
    format_time = tables.time_encoding.format_time
    users = tables.users.find_keys(sample.user)
    items = tables.items.find_keys(sample.item)
    times = _find_nearest_times(tables.events, users, items, sample.time)
    has_pair = times < MAX_TIME
    is_moved = has_pair & (np.abs(times - sample.time) > horizon // 8)
    is_found = has_pair & ~is_moved if tables.repeats else has_pair
    is_in_span = (sample.time >= start) & ((sample.time < end) | is_found)
    if not is_in_span.any():
        raise ValidationError(
            f"{source} runs from {format_time(start)} to {format_time(end)}, outside the run's log: export rows from "
            f"{format_time(sample.time[-1])} or before, with times as for training, or train a new run"
        )

    is_moved &= is_in_span
    if tables.repeats and len(tables.events.time) == len(tables.log.time) and is_moved.any() and is_found.any():
        raise ValidationError(
            f"{source} has one row for each user and item, and the run forecasts repeats: export every action"
        )
    if is_moved.sum() > max((has_pair & is_in_span).sum() / 2, is_in_span.sum() / 4):
        raise ValidationError(
            f"{source} has another time unit, zone or origin than the run's data: an action that was at "
            f"{format_time(sample.time[is_moved][0])} is now at {format_time(times[is_moved][0])}. "
            "Export times as for training, or train a new run"
        )

    item_remains = is_in_span & _has_adoptions(tables, "item", items)
    is_expected = item_remains & _has_adoptions(tables, "user", users)
    # Only a graph can confirm that a user without actions was deleted.
    is_user_deleted = tables.has_graph & ~tables.graph.is_connected(users)
    found_fraction = is_found[is_in_span].mean()
    if (
        found_fraction < MIN_FOUND_FRACTION
        or (item_remains & ~is_expected & ~is_user_deleted).sum() > MAX_DELETED_FRACTION * item_remains.sum()
        or (is_expected & ~is_found).sum() > MAX_MISSING_FRACTION * is_expected.sum()
    ):
        raise ValidationError(
            f"{source} does not continue the run's log: it lacks {1 - found_fraction:.0%} of the actions seen in "
            "training, so the ids hardly overlap or rows were cut. Export the whole log with the same ids, "
            "or train a new run"
        )

    lost_times = _find_lost_times(tables.events.time, horizon, sample.time[is_expected], ~is_found[is_expected])
    if len(lost_times):
        raise ValidationError(
            f"{source} has a hole: actions that training saw between {format_time(lost_times[0])} and "
            f"{format_time(lost_times[-1])} are missing, though their users and items remain. Export them too, "
            "or train a new run"
        )
    return bool(is_found.all())


def find_truncated_items(sample: TrainingSample, tables: Tables, horizon: int, start: int) -> frozenset[str] | None:
    """Return the ids of the items whose first adoptions precede `start`, or None if the log is not truncated.

    Raises:
        ValidationError: If the log is truncated and the sample, from an old storage format, does not list the items.
    """
    is_earlier = sample.time < start
    users = tables.users.find_keys(sample.user[is_earlier])
    items = tables.items.find_keys(sample.item[is_earlier])
    times = sample.time[is_earlier]
    is_lost = np.abs(_find_nearest_times(tables.events, users, items, times) - times) > horizon // 8
    is_cut_off = is_lost & _has_adoptions(tables, "item", items)
    if len(times) < OLDEST_EVENT_COUNT and not _has_adoptions(tables, "user", users[is_cut_off]).any():
        return None  # at most the very first users were deleted, or the very first items retired
    if tables.repeats:
        return frozenset()  # earlier adopters are candidates too
    if len(sample.all_items):
        was_adopted = np.isin(tables.items.keys.astype(np.uint32), sample.all_items[sample.launch_times < start])
        first_times = compute_first_action_times(tables, "item", any_type=False)
        return frozenset(tables.items.ids.filter(was_adopted & (first_times >= start)))
    if (is_cut_off & (times < start - horizon)).sum() > 0.01 * len(sample.time):
        raise ValidationError(
            f"{tables.source_names['actions']} is cut to a recent window, from "
            f"{tables.time_encoding.format_time(start)}, and this run is too old to know which items had earlier "
            "adopters, who would be listed: export the whole log, or train a new run"
        )
    return frozenset(tables.items.ids.gather(items[is_cut_off]))


def validate_sampled_inputs(sample: TrainingSample, tables: Tables, required: RequiredInputs, horizon: int) -> None:
    """Raise `ValidationError` if many non-adoption or attribute rows that the model reads were lost."""
    for action_type in required.action_types:
        _validate_activity_rows(sample, tables, action_type, horizon)
    for entity, keys in zip(ENTITIES, (sample.users_with_attributes, sample.items_with_attributes), strict=True):
        if not required.attributes[entity]:
            continue
        indices = tables.get_vocabulary(entity).find_keys(keys)
        indices = indices[_has_adoptions(tables, entity, indices)]
        is_lost = find_listing_times(tables, entity, indices) == MAX_TIME
        if is_lost.sum() > max(MAX_DELETED_FRACTION * len(indices), MAX_IGNORED_ROWS):
            raise ValidationError(
                f"{tables.source_names[f'{entity}s']} lacks {is_lost.mean():.0%} of the {entity}s that it had in "
                "training and that are still in the log. Export the whole table, or train a new run"
            )


def _validate_activity_rows(sample: TrainingSample, tables: Tables, action_type: str, horizon: int) -> None:
    """Check the sampled rows of one action type. Lost newest rows are left to `validate_forecast_time`."""
    type_mask = sample.get_activity_mask(action_type)
    typed_tables = select_action_type(tables, action_type)
    if not type_mask.any() or not len(typed_tables.log.time):
        return  # `validate_required_inputs` decides whether any rows were expected
    times = sample.activity_time[type_mask]
    users = tables.users.find_keys(sample.activity_pairs[0, type_mask])
    items = tables.items.find_keys(sample.activity_pairs[1, type_mask])
    start, end = find_log_span(typed_tables, horizon, warn=False)
    is_expected = _has_adoptions(tables, "user", users) & _has_adoptions(tables, "item", items)
    is_expected &= (times >= start) & (times < end)
    is_lost = _find_nearest_times(typed_tables.log, users, items, times)[is_expected] == MAX_TIME
    if is_lost.sum() > max(MAX_MISSING_FRACTION * len(is_lost), MAX_IGNORED_ROWS):
        raise ValidationError(
            f"{typed_tables.source_names['actions']} lacks {is_lost.mean():.0%} of those seen in training, though "
            "their users and items remain. Export them all under the same name, or train a new run"
        )


def _has_adoptions(tables: Tables, entity: str, indices: np.ndarray) -> np.ndarray:
    """Return whether each user or item has adoptions. An index of -1 has none."""
    return tables.log.get_layout(entity).get_sizes(indices) > 0


def _find_lost_times(log_times: np.ndarray, horizon: int, times: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return the missing sampled `times` whose neighbors are mostly missing too, or that lie inside a long gap."""
    if not is_missing.any():
        return times[:0]
    window_counts = np.convolve(is_missing, np.ones(GAP_WINDOW_SIZE))[GAP_WINDOW_SIZE // 2 :][: len(times)]
    row_offsets = np.array([[-GAP_CONTEXT_ROWS], [-1], [0], [GAP_CONTEXT_ROWS - 1]])
    first, previous, following, last = log_times.take(np.searchsorted(log_times, times) + row_offsets, mode="clip")
    context_length = (previous - first) + (last - following)
    is_in_gap = np.minimum(times - previous, following - times) > np.maximum(context_length, horizon // 16)
    return times[is_missing & ((window_counts > MAX_MISSING_IN_WINDOW) | is_in_gap)]


@kernel
def _find_nearest_times(log: EventLog, users: np.ndarray, items: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return each pair's time in `log` that is nearest to its entry of `times`, or `MAX_TIME` if it has no row."""
    nearest_times = np.full(len(users), MAX_TIME)
    for pair in np.flatnonzero(users >= 0):
        start, stop = find_pair_range(log, users[pair], items[pair], MAX_TIME)
        pair_times = log.lookup_time[start:stop]
        if len(pair_times):
            nearest_times[pair] = pair_times[np.abs(pair_times - times[pair]).argmin()]
    return nearest_times
