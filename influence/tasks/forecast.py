"""The `forecast` protocol: will this user adopt this item within the horizon, given the data up to a forecast time?

Forecast times are sampled independently of the labels and split chronologically. Times are in ticks, the log's integer
unit. An instance is exposed if one of the user's followees has adopted the item.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from influence.data.log import MAX_TIME
from influence.data.tables import Tables
from influence.errors import OptionError, ValidationError
from influence.features.plan import FeaturePlan
from influence.options import ForecastOptions, Options
from influence.tasks.base import Task
from influence.tasks.forecast_times import sample_forecast_times
from influence.tasks.instances import Split, Stratum
from influence.tasks.sampling import InstanceSampler
from influence.tasks.target import FIRST_ADOPTION, get_target
from influence.tasks.windows import ForecastWindows, sample_forecast_instances
from influence.validation.horizons import parse_horizon
from influence.validation.timeline import find_log_span
from influence.validation.validate import validate_tables

MIN_INSTANCES_FOR_SUBSAMPLING = 60_000  # With fewer instances, a model's `sampling_fractions` are scaled up.
CASCADE_SAMPLE_SIZE = 120_000  # (item, time) samples that train the cascade size model


@dataclass(eq=False)
class ForecastTask(Task):
    option_group = ForecastOptions
    allows_history = True

    tables: Tables = field()
    windows: ForecastWindows = field(kw_only=True)
    test_start_time: int | None = field(default=None, kw_only=True)  # where a test of newer data starts
    cutoff_time: int = field(default=MAX_TIME, kw_only=True)  # the log is treated as if it ended here

    @classmethod
    def from_tables(
        cls, tables: Tables, options: Options, after: int | None = None, horizon: int = 0, until: int = MAX_TIME
    ) -> "ForecastTask":
        if options.horizon is None:
            raise OptionError("a forecast needs to know how far ahead to look: give `horizon`, such as 1h or 30d")
        horizon = horizon or parse_horizon(tables, options.horizon)
        tables = validate_tables(tables, horizon).require_valid()
        rng = np.random.default_rng([options.seed, 1])
        times = sample_forecast_times(tables, horizon, after, rng)
        times = times[times <= until - horizon]
        if not len(times):
            raise ValidationError(
                f"no whole horizon ends by {tables.time_encoding.format_time(until)}: give fewer `periods`"
            )
        sampler = InstanceSampler(tables, horizon, get_target(options))
        instances, windows = sample_forecast_instances(sampler, times, options.max_instances, rng, after is not None)
        return cls(options, instances, tables, windows=windows, test_start_time=after, cutoff_time=until)

    @cached_property
    def feature_plan(self) -> FeaturePlan:
        return FeaturePlan.from_tables(self.tables, self.horizon, self.cutoff_time)

    @property
    def horizon(self) -> int:
        return self.windows.horizon

    def sample_cascades(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """See `Task`. An item's sampling probability depends only on its past, so the rows need no weights."""
        item_sampler = InstanceSampler(self.tables, self.horizon, FIRST_ADOPTION).item_sampler
        rng = np.random.default_rng([self.options.seed, 6])
        times = rng.choice(self.windows.time, min(CASCADE_SAMPLE_SIZE, self.options.max_instances))
        items = item_sampler.sample_ids(times, rng)
        is_known = (items >= 0) & (item_sampler.first_seen_time[items] <= times)
        times, items = np.unique(np.column_stack([times, items])[is_known], axis=0).T
        return items, times, item_sampler.count_adoptions(items, times, times + self.horizon)

    @property
    def end_time(self) -> int:
        _, log_end = find_log_span(self.tables, self.horizon, warn=False)
        return min(log_end, self.cutoff_time)

    @property
    def snapshot_time(self) -> int:
        """The first forecast time, unless most edges start during the training period.

        Node features may serve only instances at or after the snapshot. So in that case the snapshot is later, which
        trades a third of the exposed training positives for a graph dense enough to embed.
        """
        instances = self.instances
        edge_start_times = self.tables.graph.followees.time
        first_time = self.windows.time[0]
        is_exposed_positive = (instances.split == Split.TRAIN) & instances.label & instances.exposed_mask
        positive_times = np.sort(instances.time[is_exposed_positive])
        if not len(positive_times):
            return int(first_time)
        initial_edge_count = (edge_start_times <= first_time).sum()
        final_edge_count = (edge_start_times <= positive_times[-1]).sum()
        if 2 * initial_edge_count >= final_edge_count:
            return int(first_time)
        return int(positive_times[len(positive_times) // 3])

    def select_training_rows(self, sampling_fractions: tuple[float, float], uses_node_features: bool) -> np.ndarray:
        rows = super().select_training_rows(sampling_fractions, uses_node_features)
        instances = self.instances
        small_data_factor = max(1, MIN_INSTANCES_FOR_SUBSAMPLING / len(instances.label))
        is_informative = instances.is_in_strata(Stratum.EXPOSED, Stratum.REPEAT)
        probability = np.where(is_informative, *sampling_fractions) * small_data_factor
        is_selected = np.random.default_rng([self.options.seed, 4]).random(len(probability)) < probability
        if uses_node_features:
            is_selected &= instances.time >= self.snapshot_time
        return rows[is_selected[rows]]

    def compute_offsets(self, rows: np.ndarray, base_rate_rows: np.ndarray) -> np.ndarray:
        """Return the sampling correction plus each stratum's base log odds, so that a logit of 0 is the base rate."""
        intercepts = self.instances.take(base_rate_rows).estimate_intercepts()
        return self.instances.offset[rows] + np.take(intercepts, self.instances.stratum[rows])

    @property
    def test_identity(self) -> dict[str, str]:
        """See `Task`. The instances are excluded, since another seed samples the same test period."""
        time_encoding = self.tables.time_encoding
        identity = {name: self.tables.fingerprint[name][:12] for name in ("follows", "actions")}
        identity["horizon"] = time_encoding.format_duration(self.horizon)
        if self.test_start_time is None:
            identity["period"] = "its own test"
        else:
            identity["period"] = f"from {time_encoding.format_time(self.test_start_time)}"
        return identity

    @property
    def test_forecast_times(self) -> np.ndarray:
        return self.windows.time[self.windows.split == Split.TEST]

    @property
    def refit_calibration_rows(self) -> np.ndarray:
        return self.instances.get_split_rows(Split.CALIBRATION)
