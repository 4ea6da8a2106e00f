"""The log's weekly cycle of activity, which says how much of a horizon's events a shorter window holds.

A profile has the relative rate of events in each hour of the week, counted from the tick 0. Times are in ticks.
"""

import numpy as np

HOURS_PER_DAY = 24
HOURS_PER_WEEK = 168
MIN_CYCLES = 4
MIN_AGREEMENT = 0.5  # the fraction of a profile's variance that must recur in both halves of the log
MIN_RELATIVE_RATE = 0.01


def fit_weekly_profile(times: np.ndarray, ticks_per_day: int) -> np.ndarray:
    """Return float64 [HOURS_PER_WEEK] for the sorted event `times`, or an empty array if they have no clear cycle.

    A daily and a weekly profile are each estimated from the even and from the odd cycles. The covariance of the two
    estimates is the variance that recurs. The profile with more of it is used, shrunk by the share that does not recur.
    """
    hours = times // (ticks_per_day // HOURS_PER_DAY)
    profile = np.empty(0)
    best_variance = 0.0
    for period in (HOURS_PER_DAY, HOURS_PER_WEEK):
        cycle_count = (hours[-1] - hours[0]) // (2 * period) * 2
        if cycle_count < MIN_CYCLES:
            continue
        whole_cycles = hours[hours > hours[-1] - cycle_count * period]
        counts = np.bincount(whole_cycles % (2 * period), minlength=2 * period).reshape(2, period) + 1e-9
        deviations = counts / counts.mean(1, keepdims=True) - 1  # [even and odd cycles, hours]
        recurring_variance = (deviations[0] * deviations[1]).mean()
        agreement = recurring_variance / max(np.square(deviations.mean(0)).mean(), 1e-12)
        if agreement >= MIN_AGREEMENT and agreement * recurring_variance > best_variance:
            best_variance = agreement * recurring_variance
            profile = np.tile(1 + agreement * deviations.mean(0), HOURS_PER_WEEK // period).clip(MIN_RELATIVE_RATE)
    return profile


def convert_to_activity_time(
    profile: np.ndarray, ticks_per_day: int, times: np.ndarray, durations: np.ndarray, horizon: int
) -> np.ndarray:
    """Return `horizon` times the share of the activity in (time, time + horizon] that falls within each duration."""
    if not len(profile):
        return durations
    cumulative_profile = np.append(0, profile.cumsum())
    start_hours = times % (7 * ticks_per_day) * (HOURS_PER_DAY / ticks_per_day)

    def integrate_profile(ticks: np.ndarray | int) -> np.ndarray:
        weeks, hours = np.divmod(start_hours + ticks * (HOURS_PER_DAY / ticks_per_day), HOURS_PER_WEEK)
        return weeks * cumulative_profile[-1] + np.interp(hours, np.arange(HOURS_PER_WEEK + 1), cumulative_profile)

    origin = integrate_profile(0)
    fractions = (integrate_profile(durations) - origin) / (integrate_profile(horizon) - origin)
    return (fractions * horizon).round().astype(np.int64)
