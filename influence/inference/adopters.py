"""Forecasts of how many users will adopt each item within the horizon.

The total is split among three kinds of user: the exposed, who follow an adopter of the item; the unexposed; and
newcomers, whom the tables do not know yet. A run of repeats adds the earlier adopters who will act again.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from influence.data.exposure import count_active_followees, find_exposed_users
from influence.data.first_seen import compute_listing_times, compute_user_first_seen_times
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.errors import OptionError
from influence.inference.predictor import Predictor
from influence.models.tabular.cascade_size import CascadeSizeModel, build_cascade_size_inputs
from influence.retrieval.candidates import BLOCK_PAIRS, USER_MASK, Candidates, pack_pairs
from influence.retrieval.heuristics import compute_decayed_counts
from influence.runtime import track_progress
from influence.tasks.instances import Stratum
from influence.tasks.target import ANY_ACTION, FIRST_ADOPTION

# An item's exposed and unexposed users are sampled separately, in proportion to its recent adopters.
SAMPLES_PER_ADOPTER = 300
MIN_SAMPLE_SIZE = 8
# The largest samples have this relative standard error, as far as the range of their size allows.
MAX_SAMPLING_ERROR = 0.06
MAX_SAMPLE_SIZE_RANGE = (250, 2000)
PILOT_ITEM_COUNT = 8
PILOT_SAMPLE_SIZE = 500
UNLAUNCHED_SAMPLE_SIZE = 100  # for an item that nobody has acted on
TRAILING_HORIZONS = 4  # over which the newcomers' share and an item's mean repeats are measured
DISPERSION_HORIZONS = 14  # over which the dispersion of repeats is measured
MIN_DISPERSION = 1e-3
PAIR_SUM_WEIGHT = 0.5  # of the sum over pairs, in its geometric mean with the cascade size model


class _ProbabilitySums(NamedTuple):
    """Estimated sums over each item's candidates. Every array is indexed by item."""

    exposed_count: np.ndarray  # this one is exact
    exposed: np.ndarray  # of the probabilities for the requested window
    unexposed: np.ndarray
    full_horizon: np.ndarray  # of both kinds' probabilities for the run's whole horizon


def forecast_adopter_counts(predictor: Predictor, candidates: Candidates) -> pl.DataFrame:
    """Return a row for each candidate item, highest expectation first.

    `expected` is the geometric mean of two forecasts: the sum of the item's pair probabilities, estimated from a
    weighted sample, and the run's `CascadeSizeModel`, which reads only the item's counts. The first also splits the
    total among the kinds of user, and scales it to a shorter window.

    Returns:
        The columns `item`, `adopters` (so far), `candidates` (exposed users), `expected`, `from_exposed`,
        `from_unexposed`, `from_newcomers`, and `low` and `high`, an 80% interval that is null without a size model.
        A run of repeats also has `from_repeats`.

    Raises:
        OptionError: For a run of the paper's protocol.
    """
    run = predictor.run
    feature_plan = run.input_builder.feature_plan
    if feature_plan is None:
        raise OptionError("a run of `protocol='paper'` has no horizon or true prevalence: train under forecast")
    log = predictor.tables.log
    item_count = len(candidates.item_ids)
    past_rows = slice(np.searchsorted(log.time, candidates.time, "right"))
    adopter_counts = np.bincount(log.item[past_rows], minlength=item_count)
    complete_until = int(predictor.resolve_window(np.array([candidates.time])).complete_until[0])
    sums = _estimate_probability_sums(predictor, candidates)
    history = predictor.history.get_tables(complete_until)
    newcomer_ratio = _compute_newcomer_ratio(predictor, history, complete_until)
    parts = np.vstack([sums.exposed, sums.unexposed, (sums.exposed + sums.unexposed) * newcomer_ratio])
    repeat_counts = _sum_repeat_probabilities(predictor, candidates)
    interval = {name: pl.Series([None] * item_count, dtype=pl.Int64) for name in ("low", "high")}
    if run.cascade_size_model is not None:
        adopted_items = candidates.items[adopter_counts[candidates.items] > 0]
        size_inputs = build_cascade_size_inputs(history, adopted_items, complete_until, feature_plan)
        size_forecast = run.cascade_size_model.predict_mean(size_inputs)
        size_forecast *= predictor.history.get_levels(np.array([complete_until]))
        pair_forecast = sums.full_horizon[adopted_items] * (1 + newcomer_ratio)
        parts[:, adopted_items] *= (size_forecast / np.maximum(pair_forecast, 1e-300)) ** (1 - PAIR_SUM_WEIGHT)
        low, high = _predict_interval(predictor, candidates.time, parts.sum(0) + repeat_counts, repeat_counts)
        interval = {"low": pl.Series(low), "high": pl.Series(high)}
    frame = pl.DataFrame(
        {
            "item": candidates.item_ids,
            "adopters": adopter_counts,
            "candidates": sums.exposed_count,
            "expected": parts.sum(0) + repeat_counts,
            "from_exposed": parts[0],
            "from_unexposed": parts[1],
            "from_newcomers": parts[2],
            **({"from_repeats": repeat_counts} if candidates.includes_repeats else {}),
            **interval,
        }
    )
    return frame[candidates.items].sort("expected", "item", descending=[True, False])


def remove_adopters(
    frame: pl.DataFrame, predictor: Predictor, time: int, adopters: dict[str, np.ndarray]
) -> pl.DataFrame:
    """Take users who are assumed to have adopted out of a forecast, since they cannot adopt again.

    `from_exposed` and `from_unexposed` each keep the share of their summed probability that belongs to other users.

    Args:
        frame: The result of `forecast_adopter_counts`.
        predictor: The predictor that gave it.
        time: Its forecast time, in ticks.
        adopters: For some of its item ids, the indices of the users to remove.

    Returns:
        The same rows, with `candidates`, `expected`, its parts, `low` and `high` for the remaining users.
    """
    tables = predictor.tables
    known_users = Candidates(tables, time, target=predictor.run.target).users
    item_indices = tables.items.get_indices(frame["item"]).tolist()
    parts = frame.select("from_exposed", "from_unexposed").to_numpy(writable=True)
    removed_counts = np.zeros(len(frame), np.int64)
    reductions = np.zeros(len(frame))
    for row, (item_id, item) in enumerate(zip(frame["item"], item_indices, strict=True)):
        if item_id not in adopters:
            continue
        is_removed = np.isin(known_users, adopters[item_id])
        is_exposed = np.isin(known_users, find_exposed_users(tables, item, time) if item >= 0 else [])
        removed_counts[row] = (is_removed & is_exposed).sum()
        for column, is_in_part in enumerate((is_exposed, ~is_exposed)):
            removed_sum = _sum_probabilities(predictor, known_users[is_in_part & is_removed], item, time)
            if removed_sum > 0:
                remaining = known_users[is_in_part & ~is_removed]
                sample = remaining[np.argsort(tables.users.keys[remaining])[: MAX_SAMPLE_SIZE_RANGE[1]]]  # by hash
                remaining_sum = _sum_probabilities(predictor, sample, item, time) * len(remaining) / max(len(sample), 1)
                reduction = parts[row, column] * (removed_sum / (removed_sum + remaining_sum))
                parts[row, column] -= reduction
                reductions[row] += reduction
    frame = frame.with_columns(
        candidates=pl.col("candidates") - removed_counts,
        expected=(pl.col("expected") - reductions).clip(0),
        from_exposed=parts[:, 0],
        from_unexposed=parts[:, 1],
    )
    if predictor.run.cascade_size_model is None:
        return frame
    repeat_counts = frame["from_repeats"].to_numpy() if "from_repeats" in frame else np.zeros(len(frame))
    low, high = _predict_interval(predictor, time, frame["expected"].to_numpy(), repeat_counts)
    return frame.with_columns(low=low, high=high)


def _predict_interval(
    predictor: Predictor, time: int, expected: np.ndarray, repeat_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the interval of each `expected` count, of which `repeat_counts` are repeats.

    The run's dispersion is that of first adoptions. Repeats get their own if it is lower, and the relative errors of
    the two means are taken to be perfectly correlated.
    """
    model = predictor.run.cascade_size_model
    assert model is not None
    if repeat_counts.any():
        complete_until = int(predictor.resolve_window(np.array([time])).complete_until[0])
        history = predictor.history.get_tables(complete_until)
        dispersion = model.state["dispersion"][0]
        repeat_dispersion = min(_estimate_repeat_dispersion(history, complete_until, predictor.run.horizon), dispersion)
        repeat_shares = repeat_counts / np.maximum(expected, 1e-300)
        deviations = (1 - repeat_shares) * np.sqrt(dispersion) + repeat_shares * np.sqrt(repeat_dispersion)
        model = CascadeSizeModel(dispersion=deviations[None] ** 2)  # [1, items]
    return model.predict_interval(expected)


def _estimate_repeat_dispersion(history: Tables, time: int, horizon: int) -> float:
    """Return the d for which an item's count of repeating users has the variance m + d * m ** 2, or inf without any.

    It is a moment estimate from the windows before `time`. Each window's m is the mean of those before it.
    """
    events = history.events
    window_count = DISPERSION_HORIZONS + TRAILING_HORIZONS
    counts = np.zeros((window_count, len(history.items)))
    for window in range(window_count):
        start = time - (window_count - window) * horizon
        rows = slice(*np.searchsorted(events.time, [start, start + horizon], "right"))
        pairs = np.unique(pack_pairs(events.user[rows], events.item[rows]))
        queries = Queries.from_arrays(pairs & USER_MASK, pairs >> 32, start)
        counts[window] = np.bincount(queries.item, ANY_ACTION.find_repeats(history, queries), len(history.items))
    means = sliding_window_view(counts[:-1], TRAILING_HORIZONS, axis=0).mean(-1)  # [DISPERSION_HORIZONS, items]
    mean_variances = means / TRAILING_HORIZONS  # the Poisson noise of the means themselves
    excess_variance = ((counts[TRAILING_HORIZONS:] - means) ** 2 - means - mean_variances).sum()
    squared_mean = (means**2 - mean_variances).sum()
    return max(excess_variance / squared_mean, MIN_DISPERSION) if squared_mean > 0 else np.inf


def _sum_repeat_probabilities(predictor: Predictor, candidates: Candidates) -> np.ndarray:
    """Return each item's expected number of earlier adopters who act again. It is 0 unless repeats are forecast."""
    sums = np.zeros(len(candidates.item_ids))
    if candidates.includes_repeats:
        for pairs in candidates.iterate_adopted_pairs():
            probability = predictor.predict_queries(candidates.to_queries(pairs)).probability
            sums += np.bincount(pairs >> 32, probability, len(sums))
    return sums


def _sum_probabilities(predictor: Predictor, users: np.ndarray, item: int, time: int) -> float:
    """Return the expected number of first adoptions by `users`. Repeats are not counted."""
    queries = Queries.from_arrays(users, item, time)
    is_new_pair = FIRST_ADOPTION.filter_candidates(predictor.tables, queries)
    return predictor.predict_queries(queries.take(is_new_pair)).probability.sum()


def _estimate_probability_sums(predictor: Predictor, candidates: Candidates) -> _ProbabilitySums:
    """Estimate each item's sums by importance sampling: active users are drawn more often, and weighted down."""
    tables = predictor.tables
    item_count = len(candidates.item_ids)
    user_counts, item_counts = compute_decayed_counts(candidates, predictor.run.horizon)
    activity = np.sqrt(user_counts[candidates.users])
    user_rates = np.bincount(candidates.users, (1 + activity / activity.mean()) / 2, len(candidates.user_ids))
    exposed_sizes, unexposed_sizes = (
        np.clip(SAMPLES_PER_ADOPTER * item_counts, MIN_SAMPLE_SIZE, max_size).astype(np.int64)
        for max_size in _choose_max_sample_sizes(predictor, candidates, user_rates, item_counts)
    )
    unexposed_sizes[~candidates.is_launched] = UNLAUNCHED_SAMPLE_SIZE
    phases = np.append(tables.items.keys / 2.0**64, np.zeros(item_count - len(tables.items)))
    phases[~candidates.is_launched] = 0.5  # so that new items with equal attributes get equal forecasts
    sums = _ProbabilitySums(np.zeros(item_count, np.int64), *np.zeros((3, item_count)))

    def add_sample(pairs: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> None:
        """Score sampled pairs that have not been adopted, and add them to `totals` and to `sums.full_horizon`."""
        probability, full_horizon = predictor.score_candidates(candidates.to_queries(pairs))
        totals[:] += np.bincount(pairs >> 32, probability * weights, item_count)
        sums.full_horizon[:] += np.bincount(pairs >> 32, full_horizon * weights, item_count)

    pending_pairs: list[np.ndarray] = []  # sampled exposed pairs, until there are enough to score at once
    pending_weights: list[np.ndarray] = []
    for pairs in candidates.iterate_exposed_pairs():
        if sum(map(len, pending_pairs)) >= BLOCK_PAIRS // 2:
            add_sample(np.concatenate(pending_pairs), np.concatenate(pending_weights), sums.exposed)
            pending_pairs = []
            pending_weights = []
        sums.exposed_count[:] += np.bincount(pairs >> 32, minlength=item_count)
        items, starts = np.unique(pairs >> 32, return_index=True)
        stops = np.append(starts[1:], len(pairs))[: len(starts)]
        cumulative_rates = np.append(0, np.cumsum(user_rates[pairs & USER_MASK]))
        _, rows, weights = _sample_ranges(cumulative_rates, starts, stops, exposed_sizes[items], phases[items])
        pending_pairs.append(pairs[rows])
        pending_weights.append(weights)
    add_sample(np.concatenate(pending_pairs), np.concatenate(pending_weights), sums.exposed)

    # The unexposed are sampled among all users, so the sample is multiplied if most draws would fall on adopters.
    cumulative_rates = np.append(0, np.cumsum(user_rates[candidates.users]))
    past_rows = slice(np.searchsorted(tables.log.time, candidates.time, "right"))
    adopter_rates = np.bincount(tables.log.item[past_rows], user_rates[tables.log.user[past_rows]], item_count)
    non_adopter_shares = np.maximum(1 - adopter_rates / cumulative_rates[-1], 1 / len(candidates.user_ids))
    sample_sizes = np.minimum(unexposed_sizes * (1 / non_adopter_shares).astype(np.int64), len(candidates.users))
    chunk_count = sample_sizes[candidates.items].sum() // BLOCK_PAIRS + 1
    for items in track_progress(np.array_split(candidates.items, chunk_count), "unexposed"):
        starts = np.zeros(len(items), np.int64)
        stops = np.full(len(items), len(candidates.users))
        ranges, rows, weights = _sample_ranges(cumulative_rates, starts, stops, sample_sizes[items], phases[items])
        pairs = pack_pairs(candidates.users[rows], items[ranges])
        queries = candidates.to_queries(pairs)
        is_unexposed = count_active_followees(tables, queries, max_count=1) == 0
        is_unexposed &= FIRST_ADOPTION.filter_candidates(tables, queries)
        add_sample(pairs[is_unexposed], weights[is_unexposed], sums.unexposed)
    return sums


def _choose_max_sample_sizes(
    predictor: Predictor, candidates: Candidates, user_rates: np.ndarray, item_counts: np.ndarray
) -> np.ndarray:
    """Return the sizes of an item's exposed and unexposed samples that give `MAX_SAMPLING_ERROR`.

    The variances come from the most active items of the tables, so they do not depend on which items are requested.
    """
    tables = predictor.tables
    user_sets = []
    items = np.argsort(-item_counts[: len(tables.items)], kind="stable")[:PILOT_ITEM_COUNT]
    for item in items.tolist():
        is_exposed = np.zeros(len(candidates.user_ids), bool)
        is_exposed[find_exposed_users(tables, item, candidates.time)] = True
        user_sets += [candidates.users[is_exposed[candidates.users] == value] for value in (True, False)]
    samples = []
    for users in user_sets:
        bounds = (np.array([0]), np.array([len(users)]), np.array([PILOT_SAMPLE_SIZE]), np.array([0.5]))
        cumulative_rates = np.append(0, np.cumsum(user_rates[users]))
        samples.append(users[_sample_ranges(cumulative_rates, *bounds)[1]] if len(users) else users)
    set_indices = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    queries = candidates.to_queries(pack_pairs(np.concatenate(samples), items[set_indices // 2]))
    is_new_pair = FIRST_ADOPTION.filter_candidates(tables, queries)
    values = np.zeros(len(set_indices))
    values[is_new_pair] = predictor.score_candidates(queries.take(is_new_pair))[0]
    values /= user_rates[np.concatenate(samples)]
    counts, sums, squares = (np.bincount(set_indices, values**power, len(samples)) for power in range(3))
    relative_variances = counts * squares / np.maximum(sums**2, 1e-300) - 1
    return np.clip(relative_variances.reshape(-1, 2).mean(0) / MAX_SAMPLING_ERROR**2, *MAX_SAMPLE_SIZE_RANGE)


def _sample_ranges(
    cumulative_rates: np.ndarray, starts: np.ndarray, stops: np.ndarray, sizes: np.ndarray, phases: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw a systematic sample from each range of rows, with probability proportional to each row's rate.

    Range k gives `sizes[k]` draws at equal steps of `cumulative_rates`, offset by the fraction `phases[k]` of a step.
    A range with no more rows than that is taken whole.

    Returns:
        For each draw: its range, its row, and its weight, the number of rows that it stands for.
    """
    sizes = np.minimum(sizes, stops - starts)
    ranges = np.repeat(np.arange(len(sizes)), sizes)
    draw_numbers = np.arange(len(ranges)) - (sizes.cumsum() - sizes)[ranges]
    steps = ((cumulative_rates[stops] - cumulative_rates[starts]) / sizes)[ranges]
    points = cumulative_rates[starts[ranges]] + (draw_numbers + phases[ranges]) * steps
    rows = (np.searchsorted(cumulative_rates, points, "right") - 1).clip(max=stops[ranges] - 1)
    is_whole = (sizes == stops - starts)[ranges]
    weights = np.where(is_whole, 1, steps / np.diff(cumulative_rates)[rows])
    return ranges, np.where(is_whole, starts[ranges] + draw_numbers, rows), weights


def _compute_newcomer_ratio(predictor: Predictor, history: Tables, time: int) -> float:
    """Return newcomers' adoptions per adoption by a known user, in the windows of one horizon before `time`."""
    log = history.log
    horizon = predictor.run.horizon
    recent_rows = slice(*np.searchsorted(log.time, [time - TRAILING_HORIZONS * horizon, time], "right"))
    window_starts = time - ((time - log.time[recent_rows]) // horizon + 1) * horizon
    known_since = compute_user_first_seen_times(history)
    if Stratum.ANONYMOUS_ARRIVAL in predictor.calibrated_model.calibration.intercepts:
        # The sums over candidates hold the arrivals of listed users.
        known_since = np.minimum(known_since, compute_listing_times(predictor.tables, "user"))
    is_newcomer = known_since[log.user[recent_rows]] > window_starts
    return is_newcomer.sum() / max((~is_newcomer).sum(), 1)
