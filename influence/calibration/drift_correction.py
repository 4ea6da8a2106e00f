"""Correction of a model's probabilities, from how its forecasts have done since it was trained.

The time after the training data is cut into windows of one horizon. For each finished window, a small weighted sample
estimates the actual adoptions and those that the model expected. A query's logit is shifted by the log of their ratio
over the latest windows that had ended by its time, so the correction depends on no later row. A window with a spike
or a gap says nothing about the model, so an earlier one replaces it.

The head of a list can drift apart from the rest, and repeats apart from new pairs. So the shift is a piecewise linear
function of the logit, one for each of those two kinds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from influence.data.lineage import Ancestor, InheritedResults
from influence.data.traffic_changes import Detection
from influence.tasks.instances import Instances, Stratum
from influence.tasks.sampling import InstanceSampler, SamplingBudget
from influence.validation.timeline import find_complete_until

WINDOW_WEIGHTS = np.array([1, 0.6, 0.35])  # of the latest windows, the latest first
MAX_WINDOW_AGE = 16  # windows among which those without an anomaly are chosen
POSITIVE_SAMPLE_SIZE = 1000  # per window
NEGATIVE_SAMPLE_SIZE = 5000
PRIOR_ADOPTION_COUNT = 50.0  # added to both totals, which shrinks their ratio toward 1
MAX_LOGIT_SHIFT = np.log(4)
LOGIT_KNOTS = np.arange(-12, 3, 1.0)
KNOT_VARIANCE = 0.17**2  # the prior variance of the difference between the shifts at adjacent knots
MAX_KNOT_STEP = 0.7  # bounds that difference below the knots' spacing, so that the correction keeps the ranking
# A window's actual events, expected events, variance of their difference, and weight of a sampled positive. Each is
# given for new pairs and for repeats, at each knot.
TOTALS_SHAPE = (4, 2, len(LOGIT_KNOTS))


class WindowKey(NamedTuple):
    """The key of one window's totals in a cache. They depend on no row after `end`."""

    model: str
    end: int


@dataclass(frozen=True)
class DriftCorrection:
    """The drift correction of one model on some tables.

    Attributes:
        get_sampler: Returns the sampler of instances from those tables. It is called only if a window is not cached.
        compute_probabilities: Returns the model's uncorrected probabilities for instances.
        detections: The anomalies of those tables.
        model: A name that tells this model's entries in `totals` from another's.
        start_time: The last tick of the training log, where the first window starts.
        horizon: The length of a window, in ticks.
        step: The training log's time resolution, in ticks.
        seed: The seed of the samples.
        totals: Caches each window's actual and expected adoptions by its `WindowKey`.
    """

    get_sampler: Callable[[], InstanceSampler]
    compute_probabilities: Callable[[Instances], np.ndarray]
    detections: list[Detection]
    model: str
    start_time: int
    horizon: int
    step: int
    seed: int
    totals: InheritedResults

    @property
    def stride(self) -> int:
        """The horizon, rounded up so that windows start on the log's time grid."""
        return -(-self.horizon // self.step) * self.step

    def compute_logit_shifts(
        self, times: np.ndarray, time_indices: np.ndarray, logits: np.ndarray, is_repeat: np.ndarray
    ) -> np.ndarray:
        """Return what to add to each query's logit.

        Args:
            times: The distinct forecast times.
            time_indices: Each query's index into `times`.
            logits: Each query's uncorrected logit.
            is_repeat: Whether each query is a repeat.
        """
        windows, rows = np.unique(self._select_windows(times), axis=0, return_inverse=True)
        knot_shifts = np.array([_estimate_shifts(list(map(self._get_totals, row))) for row in windows.tolist()])
        knot_shifts = knot_shifts.reshape(len(windows), -1)
        rows = rows[time_indices]
        cells, fractions = _locate_cells(logits, is_repeat)
        return (1 - fractions) * knot_shifts[rows, cells] + fractions * knot_shifts[rows, cells + 1]

    def _select_windows(self, times: np.ndarray) -> np.ndarray:
        """Return [times, weights]: the latest finished windows without an anomaly known at each time, or -1."""
        latest_windows = (times - self.horizon - self.start_time) // self.stride
        windows = np.maximum(latest_windows[:, None] - np.arange(MAX_WINDOW_AGE), -1)
        first_time, last_time = int(times.min()), int(times.max())
        for known_from, known_until, change in self.detections:
            if known_from <= last_time and first_time < known_until and change.is_large(self.horizon):
                rows = np.flatnonzero((known_from <= times) & (times < known_until))
                starts = self.start_time + windows[rows] * self.stride
                windows[rows] = np.where(
                    (starts < change.end) & (starts + self.horizon > change.start), -1, windows[rows]
                )
        return -np.sort(-windows)[:, : len(WINDOW_WEIGHTS)]

    def _get_totals(self, window: int) -> np.ndarray:
        """Return the array of `TOTALS_SHAPE` for the window of this number, or zeros before the first."""
        if window < 0:
            return np.zeros(TOTALS_SHAPE)
        key = WindowKey(self.model, self.start_time + window * self.stride + self.horizon)
        is_adjusted = any(detection.known_from <= key.end for detection in self.detections)

        def update_totals(totals: np.ndarray | None, ancestor: Ancestor) -> np.ndarray:
            # In an adjusted history some users and items look new, and their launch rates count every undated row.
            is_stale = ancestor.first_change_time <= key.end or (is_adjusted and ancestor.has_new_attributes)
            return self._measure_window(window) if totals is None or is_stale else totals

        return self.totals.get_or_update(key, update_totals)

    def _measure_window(self, window: int) -> np.ndarray:
        sampler = self.get_sampler()
        times = np.array([self.start_time + window * self.stride])
        quarter_times = times + np.arange(5) * (self.horizon // self.step) // 4 * self.step
        if (find_complete_until(sampler.tables, self.horizon, quarter_times) < quarter_times).any():
            return np.zeros(TOTALS_SHAPE)  # The window holds a gap that is too short to be an anomaly.
        rng = np.random.default_rng([self.seed, 5, window])
        positives, fraction = sampler.sample_positives(times, POSITIVE_SAMPLE_SIZE, rng)
        budget = SamplingBudget(times, exposure_draws=0, activity_draws=NEGATIVE_SAMPLE_SIZE)
        instances = sampler.sample_instances(budget, positives, np.full(len(Stratum), fraction), rng)
        instances = instances.take(instances.stratum != Stratum.LAUNCH)
        return _sum_by_knot(instances, self.compute_probabilities(instances), positive_weight=1 / fraction)


def _locate_cells(logits: np.ndarray, is_repeat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's flat index of the (is repeat, knot) at or below its logit, and its fraction to the next."""
    positions = np.interp(logits, LOGIT_KNOTS, np.arange(len(LOGIT_KNOTS)))
    knots = np.minimum(positions.astype(np.int64), len(LOGIT_KNOTS) - 2)
    return knots + len(LOGIT_KNOTS) * is_repeat, positions - knots


def _sum_by_knot(instances: Instances, probability: np.ndarray, positive_weight: float) -> np.ndarray:
    """Return an array of `TOTALS_SHAPE`. Each instance is shared between the two knots around its logit."""
    cells, fractions = _locate_cells(logit(probability), instances.stratum == Stratum.REPEAT)
    users, user_indices = np.unique(instances.user, return_inverse=True)
    sums = np.zeros((2, 2 * len(LOGIT_KNOTS), len(users)))  # actual and expected, by cell and user
    for index, values in enumerate((instances.label, probability)):
        np.add.at(sums[index], (cells, user_indices), instances.weight * values * (1 - fractions))
        np.add.at(sums[index], (cells + 1, user_indices), instances.weight * values * fractions)
    # One user's actions come together, so users are the independent units.
    variance = np.square(sums[0] - sums[1]).sum(1)
    return np.array([*sums.sum(2), variance, np.full(len(variance), positive_weight)]).reshape(TOTALS_SHAPE)


def _estimate_shifts(window_totals: list[np.ndarray]) -> np.ndarray:
    """Return the shifts [is repeat, knots] from the totals of the latest windows.

    The lowest knot starts from the overall log ratio, and each other from the knot below. It moves toward its own log
    ratio by the gain of a Kalman filter, so a knot with few or noisy rows follows its neighbor.
    """
    actual, expected, variance, positive_weight = np.stack(window_totals, -1)  # each [is repeat, knots, windows]
    actual = actual @ WINDOW_WEIGHTS
    expected = expected @ WINDOW_WEIGHTS
    overall_ratio = (actual.sum() + PRIOR_ADOPTION_COUNT) / (expected.sum() + PRIOR_ADOPTION_COUNT)
    shift = np.full(2, np.log(overall_ratio))
    prior_count = max(positive_weight.max(), 1.0)  # one sampled positive
    variance = (variance @ WINDOW_WEIGHTS**2 + prior_count**2) / ((actual + expected) / 2 + prior_count) ** 2
    gains = KNOT_VARIANCE / (KNOT_VARIANCE + variance)
    shifts = np.empty(actual.shape)
    for knot in range(len(LOGIT_KNOTS)):
        error = np.log((actual[:, knot] + prior_count) / (expected[:, knot] * np.exp(shift) + prior_count))
        shift = shift + (gains[:, knot] * error).clip(-MAX_KNOT_STEP, MAX_KNOT_STEP)
        shifts[:, knot] = shift
    return shifts.clip(-MAX_LOGIT_SHIFT, MAX_LOGIT_SHIFT)
