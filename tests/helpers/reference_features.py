"""Slow reference implementations of the history features, in pure Python on lists of rows.

Each function takes a `LogSnapshot` (the rows up to a time), a user and an item, and returns one feature group's raw
values by column name. Ages are in horizons (lengths of the prediction window). An adoption is a user's first action on
an item. A followee that has adopted the item is active, and exposes the user to it. A stream is the actions of certain
types. The loop limits are imported from the modules of `influence.features`, which also describe each column.
"""

import math
from statistics import fmean, geometric_mean

import numpy as np

from influence.features import (
    affinity,
    co_adoption,
    exposures,
    followee_activity,
    followee_values,
    items,
    network_position,
    two_hop,
    users,
    values,
)
from influence.features.base import MAX_AGE, MIN_AGE, TRAILING_WINDOWS, UNDATED_EDGE_AGE
from tests.helpers.reference_attributes import compute_similarity_features, parse_date, vectorize_cell
from tests.helpers.reference_repeat_features import EVENT_REFERENCE_FUNCTIONS


class LogSnapshot:
    """The rows up to a time. Edges are (follower, followee, start time or None, weight, relation)."""

    def __init__(self, edges, actions, time, horizon, day, relations, directed, repeats=False):
        self.time = time
        self.horizon = horizon
        self.day = day
        self.relations = relations
        self.directed = directed
        self.adoption_times = {}
        for user, item, action_time in sorted(actions, key=lambda row: (row[2], *row[:2])):
            if action_time <= time:
                self.adoption_times.setdefault((user, item), action_time)
        events = {row for row in actions if row[2] <= time}
        if not repeats:
            events = {(*pair, adoption_time) for pair, adoption_time in self.adoption_times.items()}
        self.events = sorted(events, key=lambda row: (row[2], *row[:2]))
        if not directed:
            edges = edges + [(followee, follower, *rest) for follower, followee, *rest in edges]
        oldest_first = sorted(edges, key=lambda edge: (-math.inf if edge[2] is None else edge[2], edge[0], edge[1]))
        self.edges = {
            (follower, followee): (start_time, weight, relation)
            for follower, followee, start_time, weight, relation in oldest_first
            if start_time is None or start_time <= time
        }

    def get_user_adoptions(self, user):
        return [(item, time) for (row_user, item), time in self.adoption_times.items() if row_user == user]

    def get_item_adoptions(self, item):
        return [(user, time) for (user, adopted_item), time in self.adoption_times.items() if adopted_item == item]

    def get_followees(self, user):
        return [followee for follower, followee in self.edges if follower == user]

    def get_followers(self, user):
        return [follower for follower, followee in self.edges if followee == user]

    def compute_age(self, event_time):
        return min((self.time - event_time) / self.horizon, MAX_AGE)

    def compute_decay(self, event_time):
        return 1 / (1 + (self.time - event_time) / self.horizon)

    def count_within(self, times, span):
        return sum(self.time - time < span * self.horizon for time in times)

    def compute_edge_age(self, user, followee):
        start_time = self.edges[user, followee][0]
        return UNDATED_EDGE_AGE if start_time is None else (self.time - start_time) / self.horizon

    def was_exposed(self, user, item):
        """Whether the user followed an adopter of the item strictly before adopting it."""
        adoption_time = self.adoption_times[user, item]
        return any(
            (self.edges[user, followee][0] or -math.inf) < adoption_time
            and self.adoption_times.get((followee, item), math.inf) < adoption_time
            for followee in self.get_followees(user)
        )


def sample_evenly(values, max_count):
    """Return at most `max_count` evenly spaced elements."""
    if len(values) <= max_count:
        return values
    return [values[index * len(values) // max_count] for index in range(max_count)]


def compute_mean(values, default=0):
    return fmean(values) if values else default


def compute_geometric_mean(values, default=1):
    return geometric_mean(values) if values else default


def compute_user_features(snapshot, user, item):
    history = snapshot.get_user_adoptions(user)
    horizon = snapshot.horizon
    day = snapshot.day
    times = [time for _, time in history]
    # An adoption counts as a full session if it is at least half a horizon after the previous one.
    session_weights = [
        1 if index == 0 else min(1, 2 * (time - times[index - 1]) / horizon) for index, time in enumerate(times)
    ]
    sessions = list(zip(times, session_weights, strict=True))[-users.MAX_USER_ITEMS :]
    session_count = sum(weight for _, weight in sessions)
    decays = {time: 1 / (1 + (snapshot.time - time) / horizon / 2) for time in times}
    window_middle = snapshot.time + horizon // 2
    same_hour_sessions = sum(
        weight * math.exp(6 * (math.cos(2 * math.pi * (window_middle - time) / day) - 1))
        for time, weight in sessions
        if day and snapshot.time - time > day // 2
    )
    # For each recent adoption: its time, and the item's adoption times up to and including it.
    cascades = [
        (time, [other_time for _, other_time in snapshot.get_item_adoptions(adopted_item) if other_time <= time])
        for adopted_item, time in history[-users.MAX_PROFILED_ITEMS :]
    ]
    ranks = {"last": 1, "second_last": 2, "fourth_last": 4, "first": max(len(times), 1)}
    return {
        "adoptions": len(history),
        **{f"within_{name}": snapshot.count_within(times, span) for name, span in TRAILING_WINDOWS.items()},
        **{
            f"since_{name}": snapshot.compute_age(times[-rank]) if len(times) >= rank else MAX_AGE
            for name, rank in ranks.items()
        },
        "sessions": session_count,
        "recent_sessions": sum(weight * decays[time] for time, weight in sessions),
        "recent_adoptions": sum(decays[time] ** 2 for time, _ in sessions),
        "sessions_at_this_hour": same_hour_sessions,
        "share_at_this_hour": same_hour_sessions / (session_count + 1),
        "usual_item_age": compute_geometric_mean(
            [min((time - cascade[0]) / horizon, MAX_AGE) + MIN_AGE for time, cascade in cascades]
        ),
        "usual_item_size": compute_geometric_mean([len(cascade) for _, cascade in cascades]),
        "usual_item_pace": compute_geometric_mean(
            [sum(time - other_time < horizon for other_time in cascade) for time, cascade in cascades]
        ),
    }


def compute_item_features(snapshot, user, item):
    adopters = snapshot.get_item_adoptions(item)
    history = snapshot.get_user_adoptions(user)
    times = [time for _, time in adopters]
    adoption_times = times or [snapshot.time]  # an item with no adopter is launched at the snapshot time
    launch_time = adoption_times[0]
    median_time = adoption_times[len(adoption_times) // 2]
    window_counts = {name: snapshot.count_within(times, span) for name, span in TRAILING_WINDOWS.items()}
    prior_adoption_counts = [
        sum(other_time < time for _, other_time in snapshot.get_user_adoptions(adopter))
        for adopter, time in adopters[-items.MAX_ADOPTERS :]
    ]
    user_launch_times = [
        snapshot.get_item_adoptions(adopted_item)[0][1] for adopted_item, _ in history[-items.MAX_USER_ITEMS :]
    ]
    launch_gaps = [
        min(abs(other_time - launch_time) / snapshot.horizon + MIN_AGE, MAX_AGE) for other_time in user_launch_times
    ]
    event_times = {
        "last": adoption_times[-1],
        "fourth_last": adoption_times[-4:][0],
        "sixteenth_last": adoption_times[-16:][0],
    }
    return {
        "adopters": len(times),
        **{f"within_{name}": count for name, count in window_counts.items()},
        **{
            f"since_{name}": snapshot.compute_age(time)
            for name, time in (event_times | {"median": median_time, "first": launch_time}).items()
        },
        **{
            f"share_within_{name}": (window_counts[name] + 1)
            / (snapshot.count_within(snapshot.adoption_times.values(), TRAILING_WINDOWS[name]) + 1)
            for name in ("quarter", "1", "4")
        },
        "quick_trend": (window_counts["quarter"] + 1) / (window_counts["1"] + 1),
        "slow_trend": (window_counts["1"] + 1) / (window_counts["4"] + 1),
        "first_timers": compute_mean([count == 0 for count in prior_adoption_counts]),
        "adopters_experience": compute_geometric_mean([1 + count for count in prior_adoption_counts]),
        "adopters_since_user_acted": compute_mean([time > history[-1][1] for time in times], 1) if history else 1,
        "user_adoptions_since_launch": sum(time > launch_time for _, time in history),
        "user_adoptions_since_median": sum(time > median_time for _, time in history),
        "usual_launch_gap": compute_geometric_mean(launch_gaps, MAX_AGE),
        "least_launch_gap": min(launch_gaps, default=MAX_AGE),
    }


def compute_ratios_features(snapshot, user, item):
    user_features = compute_user_features(snapshot, user, item)
    item_features = compute_item_features(snapshot, user, item)
    return {
        "age": math.log((item_features["since_first"] + MIN_AGE) / user_features["usual_item_age"]),
        "size": math.log((item_features["adopters"] + 1) / user_features["usual_item_size"]),
        "pace": math.log((item_features["within_1"] + 1) / user_features["usual_item_pace"]),
        "experience": math.log((user_features["adoptions"] + 1) / item_features["adopters_experience"]),
    }


def compute_co_adoption_features(snapshot, user, item):
    """Score the user's and the followees' items by their similarity to `item`, measured by shared adopters."""
    adopters = snapshot.get_item_adoptions(item)[-co_adoption.MAX_ADOPTERS :]
    base_similarity = {}
    recent_adopter_similarity = {}
    sequence_similarity = {}
    normalizers = {}
    for later_count, (adopter, adoption_time) in enumerate(reversed(adopters)):
        adopter_history = snapshot.get_user_adoptions(adopter)
        item_index = sum(time < adoption_time for _, time in adopter_history)
        for index, (other_item, time) in list(enumerate(adopter_history))[-co_adoption.MAX_USER_ITEMS :]:
            if other_item != item:
                adopter_count = len(snapshot.get_item_adoptions(other_item))
                normalizers[other_item] = 1 / math.sqrt(adopter_count * len(adopters))
                base_similarity[other_item] = base_similarity.get(other_item, 0) + normalizers[other_item] / math.sqrt(
                    len(adopter_history)
                )
                recency_weight = 16 / (16 + later_count)
                contribution = recency_weight / math.sqrt(len(adopter_history) * adopter_count)
                recent_adopter_similarity[other_item] = recent_adopter_similarity.get(other_item, 0) + contribution
                proximity = 1 / (1 + abs(time - adoption_time) / snapshot.horizon) / (1 + abs(index - item_index))
                order_weight = 1 if index < item_index else 0.5
                sequence_similarity[other_item] = (
                    sequence_similarity.get(other_item, 0) + proximity * normalizers[other_item] * order_weight
                )
    history = [row[1:] for row in snapshot.events if row[0] == user][-co_adoption.MAX_USER_ITEMS :]

    def get_scores(similarities):
        return [similarities.get(adopted_item, 0) for adopted_item, _ in history]

    def sum_decayed(similarities):
        return sum(similarities.get(adopted_item, 0) * snapshot.compute_decay(time) for adopted_item, time in history)

    followee_scores = [
        compute_mean(
            [
                base_similarity.get(adopted_item, 0)
                for adopted_item, _ in snapshot.get_user_adoptions(followee)[-co_adoption.MAX_FOLLOWEE_ITEMS :]
            ]
        )
        for followee in sample_evenly(snapshot.get_followees(user), co_adoption.MAX_FOLLOWEES)
    ]
    return {
        "likeness_sum": sum(get_scores(base_similarity)),
        "likeness_mean": compute_mean(get_scores(base_similarity)),
        "likeness_recent": sum_decayed(base_similarity),
        "likeness_max": max(get_scores(base_similarity), default=0),
        "likeness_last": sum(get_scores(base_similarity)[-1:]),
        "likeness_lift": compute_mean(
            [
                similarity * normalizer
                for similarity, normalizer in zip(get_scores(base_similarity), get_scores(normalizers), strict=True)
            ]
        ),
        "late_mean": compute_mean(get_scores(recent_adopter_similarity)),
        "late_recent": sum_decayed(recent_adopter_similarity),
        "sequence_recent": sum_decayed(sequence_similarity),
        "sequence_last": sum(get_scores(sequence_similarity)[-1:]),
        "followees_sum": compute_mean(followee_scores) * len(snapshot.get_followees(user)),
        "followees_mean": compute_mean(followee_scores),
    }


def compute_two_hop_features(snapshot, user, item):
    """Weight the paths through a followee to an adopter that it follows ("paths") or is followed by ("shared")."""
    adopters = snapshot.get_item_adoptions(item)[-two_hop.MAX_ADOPTERS :]
    followees = snapshot.get_followees(user)
    path_weights = []
    decayed_path_weights = []
    shared_followee_weights = []
    for intermediate in sample_evenly(followees, two_hop.MAX_FOLLOWEES):
        out_degree = 1 + len(snapshot.get_followees(intermediate))
        in_degree = 1 + len(snapshot.get_followers(intermediate))
        followed_adopters = [
            (adopter, time)
            for adopter, time in adopters
            if intermediate in sample_evenly(snapshot.get_followers(adopter), two_hop.MAX_ADOPTER_NEIGHBORS)
        ]
        weights = [
            (1 / math.sqrt(out_degree * (1 + len(snapshot.get_followers(adopter)))), time)
            for adopter, time in followed_adopters
        ]
        path_weights.append(sum(weight for weight, _ in weights))
        decayed_path_weights.append(sum(weight * snapshot.compute_decay(time) for weight, time in weights))
        adopting_followers = [
            adopter
            for adopter, _ in adopters
            if snapshot.directed
            and intermediate in sample_evenly(snapshot.get_followees(adopter), two_hop.MAX_ADOPTER_NEIGHBORS)
        ]
        shared_followee_weights.append(
            sum(1 / math.sqrt(in_degree * (1 + len(snapshot.get_followees(adopter)))) for adopter in adopting_followers)
        )
    recent_adopters = [adopter for adopter, _ in adopters[-two_hop.MAX_PROFILED_ADOPTERS :]]
    normalizer = math.sqrt(max(len(adopters), 1))
    return {
        "adopters_followers": compute_geometric_mean(
            [1 + len(snapshot.get_followers(adopter)) for adopter in recent_adopters]
        ),
        "adopters_exposed": compute_mean([snapshot.was_exposed(adopter, item) for adopter in recent_adopters]),
        "paths_sum": compute_mean(path_weights) * len(followees),
        "paths_mean": compute_mean(path_weights) / normalizer,
        "paths_recent": compute_mean(decayed_path_weights),
        "paths_max": max(path_weights, default=0),
        "paths_share": compute_mean([weight > 0 for weight in path_weights]),
        "shared_sum": compute_mean(shared_followee_weights) * len(followees),
        "shared_mean": compute_mean(shared_followee_weights) / normalizer,
    }


def compute_circle_features(snapshot, user, item):
    """Describe the user's neighborhood in the graph, independently of the item."""
    followees = snapshot.get_followees(user)
    sampled_followees = sample_evenly(followees, network_position.MAX_FOLLOWEES)
    followee_histories = [snapshot.get_user_adoptions(followee) for followee in sampled_followees]
    exposure_flags = [
        snapshot.was_exposed(user, adopted_item)
        for adopted_item, _ in snapshot.get_user_adoptions(user)[-network_position.MAX_USER_ITEMS :]
    ]
    return {
        "followees": len(followees),
        "followers": len(snapshot.get_followers(user)),
        "followees_adoptions": compute_mean([len(history) for history in followee_histories]) * len(followees),
        "followees_usual_adoptions": compute_geometric_mean([1 + len(history) for history in followee_histories]),
        "followees_recency": compute_mean(
            [snapshot.compute_decay(history[-1][1]) if history else 0 for history in followee_histories]
        ),
        "followees_followers": compute_geometric_mean(
            [1 + len(snapshot.get_followers(followee)) for followee in sampled_followees]
        ),
        "adoptions_after_exposure": sum(exposure_flags),
        "share_after_exposure": sum(exposure_flags) / (len(exposure_flags) + 1),
        "since_newest_tie": min(
            (snapshot.compute_edge_age(user, followee) for followee in followees), default=UNDATED_EDGE_AGE
        ),
    }


def compute_followee_rows(snapshot, user, item):
    """Return a row of features for each active followee, latest adoption first."""
    history = snapshot.get_user_adoptions(user)
    followees = snapshot.get_followees(user)
    rows = []
    for followee, adoption_time in reversed(snapshot.get_item_adoptions(item)):
        if followee not in followees:
            continue
        followee_history = dict(snapshot.get_user_adoptions(followee))
        _, weight, relation = snapshot.edges[user, followee]
        delays = [
            time - followee_history[adopted_item]
            for adopted_item, time in history[-exposures.MAX_USER_ITEMS :]
            if adopted_item in followee_history
        ]
        positive_delays = [delay / snapshot.horizon for delay in delays if delay > 0]
        sampled_followees = sample_evenly(followees, exposures.FOLLOWEE_SAMPLE_SIZE)
        shared_fraction = compute_mean([sampled in snapshot.get_followees(followee) for sampled in sampled_followees])
        row = {
            "exposure_age": snapshot.compute_age(adoption_time),
            "user_adoptions_since": sum(time > adoption_time for _, time in history),
            "follow_through": len(positive_delays) / (len(followee_history) + 2),
            "quick_follow_through": sum(1 / (1 + delay) for delay in positive_delays)
            / math.sqrt(len(followee_history) + 2),
            "shared_items": len(delays) / math.sqrt((len(followee_history) + 1) * (len(history) + 1)),
            "shared_followees": shared_fraction
            * math.sqrt(len(followees) / (len(snapshot.get_followees(followee)) + 1)),
            "follows_back": (followee, user) in snapshot.edges,
            "weight": weight,
            **{
                f"relation_{rank}": [relation] == snapshot.relations[rank : rank + 1]
                for rank in range(exposures.MAX_RELATIONS)
            },
            "times_followed": len(positive_delays),
            "adoptions": len(followee_history),
            "followers": len(snapshot.get_followers(followee)),
            "since_last": snapshot.compute_age(max(followee_history.values())),
            "tie_age": snapshot.compute_edge_age(user, followee),
        }
        rows.append(row)
    return rows


def compute_exposures_features(snapshot, user, item):
    """Aggregate the rows of `compute_followee_rows`."""
    active_rows = compute_followee_rows(snapshot, user, item)
    rows = active_rows[: exposures.MAX_AGGREGATED_FOLLOWEES]
    ages = [row["exposure_age"] for row in active_rows]
    adopting_followers = [
        follower
        for follower in snapshot.get_followers(user)
        if (follower, item) in snapshot.adoption_times and snapshot.directed
    ]

    def get_column(name):
        return [row[name] for row in rows]

    aggregated_names = ("follow_through", "shared_items", "shared_followees")
    return {
        "active_followees": len(active_rows),
        "active_share": len(active_rows) / max(len(snapshot.get_followees(user)), 1),
        "active_followers": len(adopting_followers),
        **{f"within_{name}": sum(age < TRAILING_WINDOWS[name] for age in ages) for name in ("quarter", "1", "4")},
        "since_last": min(ages, default=MAX_AGE),
        "since_first": max(ages, default=MAX_AGE),
        "user_adoptions_since": sum(get_column("user_adoptions_since")[:1]),
        **{f"{name}_sum": sum(get_column(name)) for name in aggregated_names},
        **{f"{name}_max": max(get_column(name), default=0) for name in aggregated_names},
        "recent_follow_through": sum(row["quick_follow_through"] / (1 + row["exposure_age"]) for row in rows),
        "narrow_exposures": sum(1 / math.sqrt(1 + row["followers"]) for row in rows),
        "choosy_exposures": sum(1 / (1 + row["exposure_age"]) / math.sqrt(1 + row["adoptions"]) for row in rows),
        "newest_tie": min(get_column("tie_age"), default=UNDATED_EDGE_AGE),
        "mutual": sum(get_column("follows_back")),
        "weight": sum(get_column("weight")),
        **{f"relation_{rank}": sum(get_column(f"relation_{rank}")) for rank in range(exposures.MAX_RELATIONS)},
    }


class FullLogSnapshot(LogSnapshot):
    """A snapshot with every optional column.

    Edges also have an end time, actions are (user, item, time, type, value), and attribute tables are lists of dicts.
    """

    def __init__(self, edges, rows, adoption_types, attribute_rows, settings, time, horizon, day, directed):
        first_rows = {}
        self.rows = sorted({row for row in rows if row[2] <= time}, key=lambda row: (row[2], *row[:2], row[3]))
        for row in self.rows:
            if row[3] in adoption_types:
                first_rows.setdefault(row[:2], row)
        self.adoptions = list(first_rows.values())
        self.attribute_rows = attribute_rows
        self.settings = settings
        valid_edges = [edge[:5] for edge in edges if edge[5] is None or time < edge[5]]
        super().__init__(
            valid_edges, [row[:3] for row in self.adoptions], time, horizon, day, settings.relations, directed
        )

    def get_stream_rows(self, spec):
        """Return a stream's rows as (user, item, time, rank of the value), oldest first."""
        rows = [row for row in self.rows if row[3] in spec["types"] and row not in self.adoptions]
        rows = rows if spec["types"] else self.adoptions
        if "levels" not in spec:
            return rows
        return [
            (*row[:3], np.interp(row[4], spec["levels"], spec["ranks"]) - 0.5) for row in rows if row[4] is not None
        ]

    def get_attribute(self, entity_type, entity_id, name):
        """Return a user's or item's current text, a date's Unix time, a number's quantile rank, or None if missing."""
        rows = [
            row
            for row in self.attribute_rows[entity_type]
            if row[entity_type] == entity_id and (row["time"] or 0) <= self.time
        ]
        row = max(rows, key=lambda row: row["time"] or 0, default={name: None})
        value = row[name]
        encoding = self.settings.get_attribute_encodings(entity_type)[name]
        if encoding["type"] == "date" and value is not None:
            return parse_date(value) if row["time"] or parse_date(value) <= self.time else None
        quantiles = encoding.get("quantiles")
        return (
            np.interp(value, quantiles, np.linspace(0, 1, len(quantiles))) if quantiles and value is not None else value
        )

    def group_by_followee(self, rows, user, item):
        """Return each followee's rows for `item`, in descending order of the time of the followee's first row."""
        followee_histories = (
            [row for row in rows if row[:2] == (followee, item)] for followee in self.get_followees(user)
        )
        return sorted(filter(None, followee_histories), key=lambda history: -history[0][2])


def compute_attributes_features(snapshot, entity_type, entity_id):
    features = {}
    for name, spec in snapshot.settings.get_attribute_encodings(entity_type).items():
        value = snapshot.get_attribute(entity_type, entity_id, name)
        if "quantiles" in spec:
            features[f"{name!r} rank"] = 0.5 if value is None else value
        features |= {f"{name!r} is {category!r}": value == category for category in spec.get("categories", ())}
        if spec["type"] == "date":
            age = spec["median_age"] / 10**6 if value is None else snapshot.time - value
            features[f"{name!r} age"] = math.asinh(age / snapshot.horizon)
        if "arrays" in spec:
            _, _, components = vectorize_cell(value, spec["type"], spec["arrays"])
            features |= {f"{name!r} component {index}": component for index, component in enumerate(components)}
        features[f"{name!r} missing"] = value is None
    return features


def compute_affinity_features(snapshot, user, item):
    """Compare each attribute of `item` with the items that the user, the followees and all users adopted recently."""

    def compute_match(name, other_item):
        value = snapshot.get_attribute("item", item, name)
        other_value = snapshot.get_attribute("item", other_item, name)
        if value is None or other_value is None:
            return 0
        if isinstance(value, str):
            return float(value == other_value)
        if quantiles := snapshot.settings.item_attributes[name].get("date_quantiles"):
            value, other_value = np.interp([value, other_value], quantiles, np.linspace(0, 1, len(quantiles)))
        return 1 - abs(value - other_value)

    features = {}
    history = snapshot.get_user_adoptions(user)[-affinity.MAX_USER_ITEMS :]
    for name, spec in snapshot.settings.item_attributes.items():
        if spec["type"] in ("text", "tags", "vector"):
            continue
        matches = [compute_match(name, adopted_item) for adopted_item, _ in history]
        global_mean = compute_mean(
            [
                compute_match(name, adopted_item)
                for _, adopted_item in list(snapshot.adoption_times)[-affinity.MAX_GLOBAL_ITEMS :]
            ]
        )
        share = (sum(matches) + 2 * global_mean) / (len(history) + 2)
        followee_histories = [
            snapshot.get_user_adoptions(followee)[-affinity.MAX_FOLLOWEE_ITEMS :]
            for followee in sample_evenly(snapshot.get_followees(user), affinity.MAX_FOLLOWEES)
        ]
        columns = {
            "matches": sum(matches),
            "recent": sum(
                compute_match(name, adopted_item) * snapshot.compute_decay(time) for adopted_item, time in history
            ),
            "last": sum(matches[-1:]),
            "usual": global_mean,
            "share": share,
            "lift": (share + 0.002) / (global_mean + 0.002),
            "followees": compute_mean(
                [
                    compute_mean([compute_match(name, adopted_item) for adopted_item, _ in followee_history])
                    for followee_history in followee_histories
                ]
            ),
        }
        features |= {f"{name!r} {column}": value for column, value in columns.items()}
    return features


def apply_per_stream(settings_field, compute_stream_features):
    """Return a reference function that applies `compute_stream_features` to each stream of a settings field."""

    def compute_all_streams(snapshot, user, item):
        streams = getattr(snapshot.settings, settings_field).items()
        by_stream = {
            name: compute_stream_features(snapshot, snapshot.get_stream_rows(spec), user, item)
            for name, spec in streams
        }
        return {f"{name} {column}": value for name, columns in by_stream.items() for column, value in columns.items()}

    return compute_all_streams


def split_by_scope(rows, user, item):
    return {
        "user": [row for row in rows if row[0] == user],
        "item": [row for row in rows if row[1] == item],
        "pair": [row for row in rows if row[:2] == (user, item)],
    }


def compute_activity_features(snapshot, rows, user, item):
    features = {}
    for name, history in split_by_scope(rows, user, item).items():
        times = [row[2] for row in history]
        features |= {
            f"{name}_count": len(history),
            f"{name}_since_last": min(map(snapshot.compute_age, times), default=MAX_AGE),
        }
        features |= {f"{name}_within_{span}": snapshot.count_within(times, span) for span in (1, 4)}
    return features


def compute_followee_activity_features(snapshot, rows, user, item):
    followee_histories = snapshot.group_by_followee(rows, user, item)
    ages = [
        snapshot.compute_age(history[-1][2])
        for history in followee_histories[: followee_activity.MAX_AGGREGATED_FOLLOWEES]
    ]
    return {
        "followees": len(followee_histories),
        "share": len(followee_histories) / max(len(snapshot.get_followees(user)), 1),
        "actions": sum(map(len, followee_histories[: followee_activity.MAX_AGGREGATED_FOLLOWEES])),
        "recent": sum(1 / (1 + age) for age in ages),
        "since_last": min(ages, default=MAX_AGE),
    }


def compute_recent_mean(rows, max_count):
    """Return the mean of the last `max_count` centered value ranks, shrunk toward 0 by one pseudo-observation."""
    return fmean([0, *(row[3] for row in rows[-max_count:])])


def compute_values_features(snapshot, rows, user, item):
    rows_by_scope = split_by_scope(rows, user, item)
    return {
        **{
            f"{name}_mean": compute_recent_mean(rows_by_scope[name], values.LONG_WINDOW_VALUES)
            for name in ("user", "item")
        },
        **{
            f"{name}_lately": compute_recent_mean(rows_by_scope[name], values.SHORT_WINDOW_VALUES)
            for name in ("user", "item")
        },
        "pair_last": rows_by_scope["pair"][-1][3] if rows_by_scope["pair"] else 0,
    }


def compute_followee_values_features(snapshot, rows, user, item):
    latest_rows = [
        history[-1]
        for history in snapshot.group_by_followee(rows, user, item)[: followee_values.MAX_AGGREGATED_FOLLOWEES]
    ]
    latest_values = [row[3] for row in latest_rows]
    followee_means = [
        compute_recent_mean(split_by_scope(rows, row[0], item)["user"], followee_values.MAX_FOLLOWEE_VALUES)
        for row in latest_rows
    ]
    return {
        "average": compute_mean(latest_values),
        "least": min(latest_values, default=0),
        "greatest": max(latest_values, default=0),
        "last": sum(latest_values[:1]),
        "above_usual": compute_mean(latest_values) - compute_mean(followee_means),
        "recent_high": sum((0.5 + value) * snapshot.compute_decay(time) for _, _, time, value in latest_rows),
        "recent_low": sum((0.5 - value) * snapshot.compute_decay(time) for _, _, time, value in latest_rows),
    }


REFERENCE_FUNCTIONS = {
    **EVENT_REFERENCE_FUNCTIONS,
    "attributes": lambda snapshot, user, item: compute_attributes_features(snapshot, "user", user),
    "item-attributes": lambda snapshot, user, item: compute_attributes_features(snapshot, "item", item),
    "affinity": compute_affinity_features,
    "user-similarity": lambda snapshot, user, item: compute_similarity_features(snapshot, "user", user, item),
    "item-similarity": lambda snapshot, user, item: compute_similarity_features(snapshot, "item", user, item),
    "activity": apply_per_stream("activity_streams", compute_activity_features),
    "values": apply_per_stream("value_streams", compute_values_features),
    "followee-activity": apply_per_stream("activity_streams", compute_followee_activity_features),
    "followee-values": apply_per_stream("value_streams", compute_followee_values_features),
    "user": compute_user_features,
    "item": compute_item_features,
    "co-adoption": compute_co_adoption_features,
    "ratios": compute_ratios_features,
    "two-hop": compute_two_hop_features,
    "circle": compute_circle_features,
    "exposures": compute_exposures_features,
}
