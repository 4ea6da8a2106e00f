"""Simulates the repeated actions that follow each adoption. They affect neither the adoptions nor each other.

After an action at time s, a pair acts again with the hazard affinity * exp(-(t - s) / DECAY_TIME) / DECAY_TIME, so with
probability 1 - exp(-affinity) in total. A pair with a habit continues with the same probability, but after its
interval.
"""

import numpy as np
import polars as pl

from influence.data.simulate.cascades import DAY, DURATION, START

MAX_REPEAT_FRACTION = 0.95
DECAY_TIME = 4 * DAY
AFFINITY_SIGMA = 0.6  # of each log-normal factor of the affinity: the user's, the item's and the pair's
HABIT_FRACTION = 0.25  # of the pairs
HABIT_INTERVALS = (DAY, 3 * DAY, 7 * DAY)
HABIT_JITTER = 3600  # the standard deviation of a habitual interval, in seconds
LOG_SCALE_BOUNDS = (-12.0, 8.0)
BISECTION_STEPS = 16


def simulate_repeats(
    adoptions: pl.DataFrame, repeat_fraction: float, rng: np.random.Generator
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Simulate repeats of `adoptions`, with the affinities scaled so that they are about `repeat_fraction` of both.

    Returns:
        The repeats, which are rows of `adoptions` with a later `time`, and each pair's `affinity` and `interval`. The
        interval is in seconds, and null for a pair without a habit.
    """
    pair_count = len(adoptions)
    log_affinity = rng.normal(0, AFFINITY_SIGMA, pair_count)
    for entity in ("user", "item"):
        ids = adoptions[entity].to_numpy()
        log_affinity += rng.normal(0, AFFINITY_SIGMA, ids.max(initial=0) + 1)[ids]
    interval = rng.choice(HABIT_INTERVALS, pair_count) * (rng.random(pair_count) < HABIT_FRACTION)
    adoption_time = adoptions["time"].to_numpy()
    max_count = round(pair_count * repeat_fraction / (1 - repeat_fraction))
    seed = int(rng.integers(2**63))

    # Bisect for the largest scale that gives at most `max_count` repeats.
    lower, upper = LOG_SCALE_BOUNDS
    affinity = np.zeros(pair_count)
    pair_index = time = np.empty(0, np.int64)
    for _ in range(BISECTION_STEPS if max_count else 0):
        log_scale = (lower + upper) / 2
        scaled_affinity = np.exp(log_affinity + log_scale)
        drawn = _draw_repeat_times(adoption_time, scaled_affinity, interval, max_count, np.random.default_rng(seed))
        if drawn is None:
            upper = log_scale
        else:
            lower = log_scale
            affinity = scaled_affinity
            pair_index, time = drawn
    parameters = adoptions.select("user", "item", affinity=affinity, interval=pl.Series(interval).replace(0, None))
    return adoptions[pair_index].with_columns(time=time), parameters


def _draw_repeat_times(
    adoption_time: np.ndarray, affinity: np.ndarray, interval: np.ndarray, max_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the pair index and the time of every repeat, or None if there are more than `max_count`."""
    pair_index = np.arange(len(adoption_time))
    time = adoption_time
    pair_indices = []
    times = []
    repeat_count = 0
    while len(pair_index):
        # Inverse transform sampling: the next action comes when the integrated hazard reaches an exponential variate.
        hazard_fraction = rng.exponential(size=len(pair_index)) / affinity[pair_index]
        continues = hazard_fraction < 1
        pair_index = pair_index[continues]
        delay = np.where(
            interval[pair_index] > 0,
            rng.normal(interval[pair_index], HABIT_JITTER),
            -DECAY_TIME * np.log1p(-hazard_fraction[continues]),
        )
        time = time[continues] + 1 + delay.astype(np.int64)
        is_observed = time <= START + DURATION
        pair_index = pair_index[is_observed]
        time = time[is_observed]
        repeat_count += len(time)
        if repeat_count > max_count:
            return None
        pair_indices.append(pair_index)
        times.append(time)
    return np.concatenate(pair_indices), np.concatenate(times)
