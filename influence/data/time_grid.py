"""Infers the resolution of a log's timestamps: the regular grid, such as days or months, on which nearly all lie.

Times are int64 ticks, the unit of a `TimeEncoding`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from influence.data.log import is_in_sorted
from influence.io.time_encoding import TimeEncoding

SAMPLE_SIZE = 4000  # rows from which the grid is inferred
MIN_ON_GRID_FRACTION = 0.9  # of the rows
MIN_GRID_POINTS = 4
CALENDAR_CYCLE = np.arange(48)  # the months of one leap-year cycle, which covers every span length


def get_ticks_per_day(time_encoding: TimeEncoding) -> int:
    """Return the number of ticks in a day. Plain numeric times count as seconds, as they do in a duration."""
    return time_encoding.get_ticks_per_day() or 86_400 * 10**6


def compute_month_starts(months: np.ndarray, ticks_per_day: int) -> np.ndarray:
    """Return the first tick of each month. Month 0 is January 1970."""
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) * ticks_per_day


def compute_max_month_span(month_count: int, ticks_per_day: int) -> int:
    """Return the maximum length in ticks of `month_count` consecutive calendar months."""
    return int(
        (
            compute_month_starts(CALENDAR_CYCLE + month_count, ticks_per_day)
            - compute_month_starts(CALENDAR_CYCLE, ticks_per_day)
        ).max()
    )


@dataclass(frozen=True)
class TimeGrid:
    """Indexed grid points, `step` ticks or `step_months` calendar months apart. Each represents the period after it."""

    step: int  # in ticks; for a monthly grid, the longest period
    ticks_per_day: int
    offset: int = 0  # in ticks, from a multiple of `step`, or from the start of the month
    step_months: int = 0
    first_month: int = 0  # such as 2 for quarters that are dated in March
    daylight_saving_shift: int = 0  # the ticks by which daylight saving time moves some grid points

    @classmethod
    def from_times(cls, times: np.ndarray, time_encoding: TimeEncoding) -> "TimeGrid | None":
        """Return the coarsest grid that contains nearly all of the sorted `times`, or None if there is none."""
        sample = times[:: len(times) // SAMPLE_SIZE + 1]
        for grid in sorted(_generate_candidate_grids(sample, time_encoding), key=lambda grid: -grid.step):
            grid = grid._fit_daylight_saving(sample)
            is_on_grid = grid.is_on_grid(sample)
            if is_on_grid.mean() >= MIN_ON_GRID_FRACTION and len(np.unique(sample[is_on_grid])) >= MIN_GRID_POINTS:
                return grid
        return None

    def to_indices(self, times: np.ndarray) -> np.ndarray:
        """Return the index of the period that contains each time. A time just before a grid point rounds up to it."""
        tolerance = min(self.step, self.ticks_per_day) // 12
        shifted_times = times - self.offset + tolerance
        if self.step_months:
            return (_to_month_indices(shifted_times, self.ticks_per_day) - self.first_month) // self.step_months
        return shifted_times // self.step

    def to_nominal_times(self, indices: np.ndarray) -> np.ndarray:
        """Return the times of grid points, ignoring daylight saving time."""
        if self.step_months:
            return compute_month_starts(indices * self.step_months + self.first_month, self.ticks_per_day) + self.offset
        return indices * self.step + self.offset

    def to_observed_times(self, indices: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the times of grid points, with the daylight saving shift where the sorted `times` contain it."""
        nominal_times = self.to_nominal_times(indices)
        return nominal_times + self.daylight_saving_shift * is_in_sorted(
            times, nominal_times + self.daylight_saving_shift
        )

    def is_on_grid(self, times: np.ndarray) -> np.ndarray:
        """Return whether each time equals a grid point, with or without the daylight saving shift."""
        deviations = times - self.to_nominal_times(self.to_indices(times))
        return (deviations == 0) | (deviations == self.daylight_saving_shift)

    def _fit_daylight_saving(self, sample: np.ndarray) -> "TimeGrid":
        """Return the grid with the most common shift of one hour, if there is one.

        Daylight saving time lasts whole seasons, so a shifted time counts only if its unshifted time is absent.
        """
        if self.step < self.ticks_per_day:
            return self
        nominal_times = self.to_nominal_times(self.to_indices(sample))
        deviations = (sample - nominal_times)[~is_in_sorted(sample, nominal_times)]
        hour = self.ticks_per_day // 24
        shifts = deviations[np.abs(deviations) == hour]
        return replace(self, daylight_saving_shift=_find_mode(shifts)) if len(shifts) else self


def may_have_coarser_grid(times: np.ndarray, step: int) -> bool:
    """Return False if `TimeGrid.from_times` cannot find a grid whose step exceeds `step`. This is much faster."""
    span = int(times[-1]) - int(times[0])
    if span < step // 2:
        return False
    sample = times[:: len(times) // SAMPLE_SIZE + 1]
    row_counts = np.diff(np.flatnonzero(np.append(True, sample[1:] != sample[:-1])), append=len(sample))
    max_point_count = 3 * (span // step + 2)  # with short months, and a second time for daylight saving
    return bool(np.sort(row_counts)[-max_point_count:].sum() / len(sample) >= MIN_ON_GRID_FRACTION)


def _generate_candidate_grids(sample: np.ndarray, time_encoding: TimeEncoding) -> Iterator[TimeGrid]:
    """Yield monthly grids, grids of standard time units, and grids of the most common interval in `sample`."""
    ticks_per_day = get_ticks_per_day(time_encoding)
    hour = ticks_per_day // 24
    # Every grid of whole hours, days or months has one offset within the hour.
    is_hourly = np.unique(sample % hour, return_counts=True)[1].max() / len(sample) >= MIN_ON_GRID_FRACTION
    if is_hourly and time_encoding.get_current_tick() is not None:
        # Adding 3 days gives the last day of every month the same (negative) offset.
        month = _to_month_indices(sample + 3 * ticks_per_day, ticks_per_day)
        offset = _find_mode(sample - compute_month_starts(month, ticks_per_day))
        for month_count in (12, 6, 3, 1):
            yield TimeGrid(
                compute_max_month_span(month_count, ticks_per_day),
                ticks_per_day,
                offset,
                month_count,
                _find_mode(month % month_count),
            )
    # A week, a day, an hour, a minute and a second.
    steps = {7 * ticks_per_day, ticks_per_day, hour} if is_hourly else set()
    steps |= {ticks_per_day // (24 * 60), ticks_per_day // 86_400}
    distinct, row_counts = np.unique(sample, return_counts=True)
    for points in (
        distinct,
        distinct[row_counts > 1],
    ):  # off-grid rows may outnumber the grid points, but seldom share a time
        if len(points) > 1:
            steps.add(_find_mode(np.diff(points)))
    for step in sorted(steps):
        yield TimeGrid(step, ticks_per_day, _find_mode(sample % step))


def _to_month_indices(times: np.ndarray, ticks_per_day: int) -> np.ndarray:
    return (times // ticks_per_day).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)


def _find_mode(values: np.ndarray) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
