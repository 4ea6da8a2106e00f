"""The one path from a trained run and validated tables to probabilities.

A query asks whether a user will adopt an item within a window after a forecast time. Times are integer ticks, and the
horizon is the longest window that the run was trained for. The model's score becomes a probability in four steps:
calibration, a correction for drift since training, scaling to the requested window, and, for an item that nobody has
acted on, multiplication by the probability of its launch. After an anomaly, the model reads an adjusted history.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from influence.cache import BoundedCache
from influence.calibration.drift_correction import DriftCorrection
from influence.calibration.launch_probability import LaunchModel
from influence.calibration.seasonality import convert_to_activity_time
from influence.data.constants import MIN_TIME
from influence.data.exposure import count_active_followees, find_adoption_times
from influence.data.lineage import InheritedResults
from influence.data.queries import Queries
from influence.data.tables import Entity, Tables
from influence.data.time_grid import get_ticks_per_day
from influence.distributed import SINGLE_PROCESS, Cluster
from influence.errors import OptionError
from influence.features.history import HistoryInputs
from influence.features.plan import Feature
from influence.features.user_cache import UserFeatureCache
from influence.inference.adjusted_history import AdjustedHistory
from influence.models.inputs import ModelInputs
from influence.persistence.run import CalibratedModel, Run
from influence.retrieval.candidates import Candidates, reject_truncated_items
from influence.tasks.instances import ARRIVAL_STRATA, Instances, Stratum
from influence.tasks.sampling import InstanceSampler
from influence.tasks.target import FIRST_ADOPTION
from influence.validation.forecast_time import resolve_forecast_time, validate_query_times
from influence.validation.horizons import compute_window_lengths
from influence.validation.report import ValidationReport
from influence.validation.timeline import find_complete_until, floor_to_grid

QUERY_CHUNK_SIZE = 200_000  # queries whose inputs are in memory at once
EXPOSURE_FEATURE = Feature("exposures.active_followees", "exposures", uses_graph=True)  # log(1 + their count)
MAX_DRIFT_WINDOWS = 4096
MAX_HISTORY_RESULTS = 3  # the detected anomalies, and two adjusted versions of the tables
# The status of a query.
UNEXPOSED = 0
EXPOSED = 1  # the user follows someone who has adopted the item
ADOPTED = 2  # and so no candidate
REPEAT = 3  # adopted, in a run that forecasts repeats


class Predictions(NamedTuple):
    probability: np.ndarray  # float64 [queries]
    status: np.ndarray


class Window(NamedTuple):
    """The forecast window of each of several forecast times. Both arrays are in ticks."""

    complete_until: np.ndarray  # the time of the features: earlier than the forecast time if the export is late
    length: np.ndarray  # of the requested window


@dataclass
class PredictorCaches:
    """Results that a predictor reuses between calls. Each is bounded, whatever is asked.

    Attributes:
        drift_totals: Actual and expected adoptions in windows after the training data.
        checked_times: Forecast times that have passed validation.
        windows: The `Window` of single forecast times.
        derived: Large objects built from the tables, such as the sampler and the fitted diffusion model.
        histories: The tables as the model reads them after anomalies.
        user_features: The features of single users, for the latest forecast time.
    """

    drift_totals: InheritedResults = field(default_factory=lambda: InheritedResults(MAX_DRIFT_WINDOWS))
    checked_times: BoundedCache = field(default_factory=lambda: BoundedCache(1024))
    windows: BoundedCache = field(default_factory=lambda: BoundedCache(64))
    derived: BoundedCache = field(default_factory=lambda: BoundedCache(6))
    histories: InheritedResults = field(default_factory=lambda: InheritedResults(MAX_HISTORY_RESULTS))
    user_features: UserFeatureCache = field(default_factory=dict)


@dataclass(frozen=True)
class Predictor:
    """A run applied to some tables. Copies made with `dataclasses.replace` share their caches.

    Attributes:
        run: The trained run.
        tables: The tables, as validation returned them.
        horizon: The requested window, such as `3h`. None is the run's horizon.
        use_no_graph_model: Whether to score with the run's `no-graph` model instead of its main one.
        report: The result of validating `tables` against the run. None for the run's own training tables.
        caches: Results that are reused between calls.
    """

    run: Run
    tables: Tables
    horizon: str | None = None
    use_no_graph_model: bool = False
    report: ValidationReport | None = None
    caches: PredictorCaches = field(default_factory=PredictorCaches)

    @property
    def calibrated_model(self) -> CalibratedModel:
        return self.run.no_graph_model if self.use_no_graph_model and self.run.no_graph_model else self.run.main_model

    @property
    def truncated_items(self) -> frozenset[str]:
        """Ids of the items whose earlier adopters the log lacks."""
        return self.report.truncated_items if self.report else frozenset()

    @cached_property
    def history(self) -> AdjustedHistory:
        return AdjustedHistory(self.tables, self.run.horizon, self.run.end_time or 0, self.caches.histories)

    def compact(self) -> "Predictor":
        """Return the predictor of `tables.compact()`."""
        if self.tables.is_compact:
            return self
        caches = self.caches.derived.get_or_compute(
            PredictorCaches, lambda: PredictorCaches(drift_totals=self.caches.drift_totals)
        )
        return replace(self, tables=self.tables.compact(), caches=caches)

    def resolve_forecast_time(self, at: Any = None, max_staleness: Any = None) -> int:
        """Return `at` in ticks, or the end of the log. Raises `InputError` if no forecast is possible then."""
        assert self.report is not None
        return resolve_forecast_time(self.run.get_training_reference(), self.report, at, max_staleness)

    def validate_queries(self, items: pl.Series, times: np.ndarray) -> None:
        """Raise `InputError` if a list would be rejected for any of these item ids or forecast times."""
        report = self.report
        assert report is not None
        reject_truncated_items(items, report.truncated_items)
        reference = self.run.get_training_reference()
        if times.min() < times.max():
            validate_query_times(reference, report, times)
        else:
            self.caches.checked_times.get_or_compute(times[0], lambda: validate_query_times(reference, report, times))

    def build_candidates(
        self,
        time: int,
        users: list[str] | None = None,
        items: list[str] | None = None,
        exclude: pl.DataFrame | None = None,
        only_new: bool = False,
    ) -> Candidates:
        """Return the pairs that this run can rank at `time`, with `only_new` none that has been adopted.

        The other arguments are those of `Candidates`.
        """
        has_learned_launches = self.calibrated_model.time_to_event is not None
        return Candidates(
            self.tables,
            time,
            users,
            items,
            exclude,
            include_unlaunched=has_learned_launches,
            truncated_items=self.truncated_items,
            target=FIRST_ADOPTION if only_new else self.run.target,
        )

    def predict_queries(self, queries: Queries, cluster: Cluster = SINGLE_PROCESS) -> Predictions:
        """Return each query's probability and status. The probability is 0 if the pair is no candidate."""
        is_candidate = self.run.target.filter_candidates(self.tables, queries)
        probability = np.zeros(len(is_candidate))
        probability[is_candidate] = self.score_distributed(queries.take(is_candidate), cluster)
        return Predictions(probability, np.where(is_candidate, self.compute_status(queries), ADOPTED))

    def compute_status(self, queries: Queries) -> np.ndarray:
        """Return the status of each query, which must be a candidate of the run's target."""
        is_repeat = self.run.target.find_repeats(self.tables, queries)
        return np.select([is_repeat, _is_exposed(self.tables, queries)], [REPEAT, EXPOSED], UNEXPOSED)

    def score_distributed(self, queries: Queries, cluster: Cluster) -> np.ndarray:
        """Split queries that are candidates among the workers of `cluster`, and return all probabilities on each."""
        if cluster.world_size == 1:
            return self.score_candidates(queries)[0]
        import torch

        count = len(queries.user)
        local_rows = slice(count * cluster.rank // cluster.world_size, count * (cluster.rank + 1) // cluster.world_size)
        probability = torch.zeros(count, dtype=torch.float64)
        probability.numpy()[local_rows] = self.score_candidates(queries.take(local_rows))[0]
        cluster.all_reduce_sum(probability)
        return probability.numpy()

    def score_candidates(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities for the requested window, and those for one whole horizon after `complete_until`.

        Every query must be a candidate of the run's target.
        """
        in_window = np.zeros(len(queries.user))
        in_horizon = np.zeros(len(queries.user))
        for history, history_rows in self.split_by_history(queries.time):
            for start in range(0, len(history_rows), QUERY_CHUNK_SIZE):
                rows = history_rows[start : start + QUERY_CHUNK_SIZE]
                in_window[rows], in_horizon[rows] = self._compute_probabilities(history, queries.take(rows))
        return in_window, in_horizon

    def resolve_window(self, times: np.ndarray) -> Window:
        """Return the window for each forecast time.

        Raises:
            OptionError: If the run cannot forecast for the requested `horizon`.
        """
        if len(times) != 1:
            return self._compute_window(times)
        key = (int(times[0]), self.horizon, self.use_no_graph_model)
        return self.caches.windows.get_or_compute(key, lambda: self._compute_window(times.copy()))

    def _compute_window(self, times: np.ndarray) -> Window:
        run = self.run
        trained_horizon = run.options.horizon
        times = floor_to_grid(self.tables, run.horizon, times)
        if self.calibrated_model.time_to_event is None:
            lengths = np.full(len(times), run.horizon)
            if self.horizon is not None and (compute_window_lengths(self.tables, self.horizon, times) != lengths).any():
                raise OptionError(
                    f"this run answers no `horizon` but its own ({trained_horizon or 'none'}): train a new one"
                )
            return Window(times, lengths)
        lengths = compute_window_lengths(self.tables, self.horizon or str(trained_horizon), times)
        if (lengths > run.horizon).any():
            raise OptionError(
                f"`horizon` is {self.horizon}, and the run answers up to {trained_horizon}: train a longer one"
            )
        if (lengths < run.time_step).any():
            step = self.tables.time_encoding.format_duration(run.time_step)
            raise OptionError(f"the run's log has times {step} apart, and `horizon` is shorter: give at least that")
        return Window(find_complete_until(self.tables, run.horizon, times), lengths)

    def split_by_history(self, times: np.ndarray) -> Iterable[tuple[Tables, np.ndarray]]:
        """Return the tables that the model reads at the forecast `times`, each with the indices of its times."""
        if not len(times) or not self.history.detections:
            return [(self.tables, np.arange(len(times)))]
        distinct_times, time_indices = _factorize_times(times)
        return self.history.split_times(self.resolve_window(distinct_times).complete_until[time_indices])

    def _compute_probabilities(self, history: Tables, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities for the requested window, and those for one whole horizon."""
        run = self.run
        calibrated = self.calibrated_model
        times, time_indices = _factorize_times(queries.time)
        window = self.resolve_window(times)
        queries = queries._replace(time=window.complete_until[time_indices])
        inputs = run.input_builder.build_inputs(
            calibrated.model.input_type, history, queries, user_cache=self.caches.user_features
        )
        scores = calibrated.model.predict_logits(inputs)
        is_exposed = _is_exposed(history, queries, inputs)
        if calibrated.time_to_event is None:  # Such a run knows neither other windows nor launches.
            probability = expit(calibrated.calibration.compute_logits(scores, is_exposed.astype(np.int8)))
            return probability, probability

        strata, launch_probability = self._assign_strata(history, queries, is_exposed)
        logits = calibrated.calibration.compute_logits(scores, strata)
        drift_shifts = self._create_drift_correction().compute_logit_shifts(
            window.complete_until, time_indices, logits, strata == Stratum.REPEAT
        )
        drift_shifts += np.log(self.history.get_levels(window.complete_until))[time_indices]
        # An arrival is known to act, so the overall level of activity says nothing about it.
        in_horizon = expit(logits + np.where(np.isin(strata, ARRIVAL_STRATA), 0, drift_shifts))
        in_window = in_horizon
        delays = floor_to_grid(self.tables, run.horizon, times) - window.complete_until
        if delays.any() or (window.length != run.horizon).any():
            profile = calibrated.time_to_event.weekly_profile
            ticks_per_day = get_ticks_per_day(self.tables.time_encoding)
            starts, ends = (
                convert_to_activity_time(profile, ticks_per_day, window.complete_until, ticks, run.horizon)[
                    time_indices
                ]
                for ticks in (delays, delays + window.length)
            )
            in_window = calibrated.time_to_event.compute_window_probability(in_horizon, inputs, starts, ends)
        return in_window * launch_probability, in_horizon * launch_probability

    def _assign_strata(
        self, history: Tables, queries: Queries, is_exposed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's `Stratum`, and the probability of the first actions that its score is conditional on."""
        launches = self._get_launch_model("item")
        is_new_item = launches.is_new(queries)
        strata = Stratum.from_masks(is_exposed, is_new_item, self.run.target.find_repeats(history, queries))
        probability = self.history.compute_user_weights(history, queries)
        probability[is_new_item] *= launches.compute_launch_probability(queries.take(is_new_item))
        intercepts = self.calibrated_model.calibration.intercepts
        if Stratum.ANONYMOUS_ARRIVAL in intercepts:
            arrivals = self._get_launch_model("user")
            is_new_user = arrivals.is_new(queries)
            strata[is_new_user] = Stratum.ANONYMOUS_ARRIVAL
            if Stratum.LISTED_ARRIVAL in intercepts:
                strata[is_new_user & arrivals.is_listed(queries)] = Stratum.LISTED_ARRIVAL
            probability[is_new_user] *= arrivals.compute_launch_probability(queries.take(is_new_user))
        return strata, probability

    def _get_launch_model(self, entity: Entity) -> LaunchModel:
        return self.caches.derived.get_or_compute(entity, lambda: LaunchModel(self.tables, self.run.horizon, entity))

    def _get_sampler(self) -> InstanceSampler:
        return self.caches.derived.get_or_compute(
            InstanceSampler, lambda: InstanceSampler(self.tables, self.run.horizon, self.run.target)
        )

    def _compute_uncorrected_probabilities(self, instances: Instances) -> np.ndarray:
        calibrated = self.calibrated_model
        # The instances share one time. A window that starts within a change counts only if the change has lasted.
        history = self.history.get_tables(int(instances.time.max(initial=MIN_TIME)), include_ongoing=False)
        strata = instances.stratum
        weights = np.ones(len(strata))
        if history is not self.tables:
            strata, weights = self._assign_strata(history, instances.queries, _is_exposed(history, instances.queries))
        inputs = self.run.input_builder.build_inputs(calibrated.model.input_type, history, instances.queries)
        return weights * expit(calibrated.calibration.compute_logits(calibrated.model.predict_logits(inputs), strata))

    def _create_drift_correction(self) -> DriftCorrection:
        run = self.run
        calibrated = self.calibrated_model
        assert run.end_time is not None

        return DriftCorrection(
            lambda: self.compact()._get_sampler(),
            lambda instances: self.compact()._compute_uncorrected_probabilities(instances),
            self.history.detections,
            model="no-graph" if calibrated is run.no_graph_model else "main",
            start_time=run.end_time,
            horizon=run.horizon,
            step=run.time_step,
            seed=run.options.seed,
            totals=self.caches.drift_totals,
        )


def _factorize_times(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times, and each time's index into them. A list has one time, which needs no sorting."""
    if times.min() == times.max():
        return times[:1], np.zeros(len(times), np.intp)
    return np.unique(times, return_inverse=True)


def _is_exposed(tables: Tables, queries: Queries, inputs: ModelInputs | None = None) -> np.ndarray:
    """Return bool [queries]: whether a followee other than the masked one has adopted the item.

    It is read from the queries' `inputs` if they have that feature.
    """
    if isinstance(inputs, HistoryInputs) and EXPOSURE_FEATURE in inputs.features:
        return inputs.x[:, inputs.features.index(EXPOSURE_FEATURE)] > 0
    active_counts = count_active_followees(tables, queries, max_count=2)
    masked_counts = np.zeros(len(active_counts), np.int32)
    rows = np.flatnonzero(queries.masked_followee >= 0)
    # An adjusted history may lack the masked adoption.
    masked_adoptions = Queries.from_arrays(queries.masked_followee[rows], queries.item[rows], queries.time[rows])
    masked_counts[rows] = find_adoption_times(tables, masked_adoptions) <= queries.time[rows]
    return active_counts > masked_counts
