"""Slow reference implementations of the feature groups on arrivals and on repeats, as in `reference_features`."""

import math
from itertools import pairwise
from statistics import fmean, pstdev

from influence.features import arrivals, repeats
from influence.features.base import MAX_AGE


def sum_decays(snapshot, times, length):
    return sum(math.exp((time - snapshot.time) / snapshot.horizon / length) for time in times)


def compute_arrival_features(snapshot, adoptions, get_partner_adoptions):
    """Summarize `adoptions`, which are (partner, time), by how long before each the partner's first one was."""
    rows = [
        (time, time - get_partner_adoptions(partner)[0][1]) for partner, time in adoptions[-arrivals.MAX_ADOPTIONS :]
    ]
    early_times = [time for time, delay in rows if delay <= snapshot.horizon]
    return {
        **{f"decayed_{length}": sum_decays(snapshot, [time for time, _ in rows], length) for length in (4, 16, 64)},
        **{f"early_{length}": sum_decays(snapshot, early_times, length) for length in (1, 4, 16, 64)},
        "first_16": sum_decays(snapshot, [time for time, delay in rows if delay == 0], 16),
    }


def list_events(snapshot):
    """Return each event as a dict, oldest first, with its user's `step` and `session` and its pair's `visit` number."""
    events = []
    user_states = {}
    pair_states = {}
    for user, item, time in snapshot.events:
        last_time, step, session_start, session = user_states.get(user, (None, -1, -math.inf, -1))
        step += time != last_time
        if time - session_start > snapshot.horizon / 2:
            session_start = time
            session += 1
        user_states[user] = time, step, session_start, session
        last_session, visit_count = pair_states.get((user, item), (None, 0))
        is_visit = session != last_session
        pair_states[user, item] = session, visit_count + is_visit
        visit = visit_count + 1 if is_visit else 0
        events.append({"user": user, "item": item, "time": time, "step": step, "session": session, "visit": visit})
    return events


def get_session_times(events):
    """Return the time of the first of `events` in each session."""
    return sorted({event["session"]: event["time"] for event in reversed(events)}.values())


def compute_phase_lift(snapshot, times, period):
    horizon = snapshot.horizon
    if period < 2 * horizon:
        return 1
    middle = snapshot.time + horizon / 2
    distances = [min(abs(middle - time - count * period) for count in range(100)) / horizon for time in times]
    match_sum = sum(min(max(1.5 - 2 * distance, 0), 1) for distance in distances)
    return (match_sum + 0.5) / (len(times) * horizon / period + 0.5)


def compute_timing_features(snapshot, times):
    intervals = [(later - earlier) / snapshot.horizon for earlier, later in pairwise(times)]
    last_age = (snapshot.time - times[-1]) / snapshot.horizon if times else 0
    longer_intervals = [interval for interval in intervals if interval > last_age]
    return {
        **{f"decayed_{length}": sum_decays(snapshot, times, length) for length in (1, 4, 16, 64)},
        "since_second_last": snapshot.compute_age(times[-2]) if intervals else MAX_AGE,
        "mean_interval": fmean(intervals) if intervals else MAX_AGE,
        "irregularity": pstdev(intervals) / fmean(intervals) if len(intervals) > 1 else 1,
        "overdue": (last_age + 0.5) / fmean(intervals) if intervals else 0,
        "hazard": sum(interval <= last_age + 1 for interval in longer_intervals) / (len(longer_intervals) + 1),
        "daily_phase": compute_phase_lift(snapshot, times, snapshot.day),
        "weekly_phase": compute_phase_lift(snapshot, times, 7 * snapshot.day),
    }


def compute_count_features(snapshot, events):
    def get_times(rows, min_visit):
        return [event["time"] for event in rows if event["visit"] >= min_visit]

    def compute_return_rate(rows):
        return (len(get_times(rows, 2)) + 0.3) / (len(get_times(rows, 1)) + 2)

    visits = [event["visit"] for event in events]
    return {
        "events": len(events),
        "since_last": snapshot.compute_age(events[-1]["time"]) if events else MAX_AGE,
        "events_within_quarter": snapshot.count_within(get_times(events, 0), 0.25),
        **{f"visits_within_{length}": snapshot.count_within(get_times(events, 1), length) for length in (1, 4, 16)},
        "returns_within_4": snapshot.count_within(get_times(events, 2), 4),
        "return_rate": compute_return_rate(events),
        "recent_return_rate": compute_return_rate(events[-repeats.MAX_RECENT_EVENTS :]),
        "retention": (visits.count(2) + 0.3) / (visits.count(1) + 2),
    }


def compute_user_event_features(snapshot, user, item):
    events = [event for event in list_events(snapshot) if event["user"] == user]
    session_times = get_session_times(events)
    return {
        **compute_count_features(snapshot, events),
        "sessions": len(session_times),
        "session_size": sum(event["visit"] > 0 for event in events) / max(len(session_times), 1),
        **compute_timing_features(snapshot, session_times[-repeats.MAX_TIMES :]),
    }


def compute_item_event_features(snapshot, user, item):
    return compute_count_features(snapshot, [event for event in list_events(snapshot) if event["item"] == item])


def compute_pair_features(snapshot, user, item):
    events = list_events(snapshot)
    user_events = [event for event in events if event["user"] == user]
    item_events = [event for event in events if event["item"] == item]
    pair_events = [event for event in user_events if event["item"] == item]
    latest = pair_events[-repeats.MAX_TIMES :]
    features = dict.fromkeys(repeats.PAIR_COLUMNS, 0) | {"since_last": MAX_AGE, "since_first": MAX_AGE}
    features |= compute_timing_features(snapshot, get_session_times(latest))
    if not pair_events:
        return features

    def compute_share(unit, length):
        weights = [math.exp((number - user_events[-1][unit]) / length) for number in range(user_events[-1][unit] + 1)]
        return sum(weights[number] for number in {event[unit] for event in latest}) / sum(weights)

    visit_count = len(get_session_times(latest))
    return features | {
        "events": len(pair_events),
        "visits": visit_count,
        "since_last": snapshot.compute_age(latest[-1]["time"]),
        "since_first": snapshot.compute_age(pair_events[0]["time"]),
        "burst": sum_decays(snapshot, [event["time"] for event in latest], 0.25),
        "steps_since": user_events[-1]["step"] - latest[-1]["step"],
        "sessions_since": user_events[-1]["session"] - latest[-1]["session"],
        "item_events_since": sum(event["time"] > latest[-1]["time"] for event in item_events),
        **{f"step_share_{length}": compute_share("step", length) for length in (2, 8, 32)},
        **{f"session_share_{length}": compute_share("session", length) for length in (4, 16)},
        "loyalty": (visit_count - 1) / (user_events[-1]["session"] - latest[0]["session"] + 1),
        "user_share": len(pair_events) / (len(user_events) + 1),
        "item_share": len(pair_events) / (len(item_events) + 1),
    }


EVENT_REFERENCE_FUNCTIONS = {
    "launches": lambda snapshot, user, item: compute_arrival_features(
        snapshot, snapshot.get_user_adoptions(user), snapshot.get_item_adoptions
    ),
    "newcomers": lambda snapshot, user, item: compute_arrival_features(
        snapshot, snapshot.get_item_adoptions(item), snapshot.get_user_adoptions
    ),
    "pair": compute_pair_features,
    "user-events": compute_user_event_features,
    "item-events": compute_item_event_features,
}
