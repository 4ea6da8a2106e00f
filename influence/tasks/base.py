"""`Task`: the labeled instances that a protocol samples from the tables, with their training/validation/test split.

An instance is a (user, item, time) row with a binary label. The `forecast` protocol asks whether the user adopts the
item within a horizon after that time; the `paper` protocol follows DeepInf. Times are in ticks, the log's integer unit.
"""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from influence.data.log import MAX_TIME
from influence.data.tables import Tables
from influence.features.plan import FeaturePlan
from influence.options import OptionGroup, Options
from influence.preprocessing.ego import EgoInputs
from influence.preprocessing.node_features import NodeFeatures
from influence.tasks.instances import Instances, Split

Metrics = dict[str, Any]  # JSON values; docs/evaluating.md defines each


@dataclass(eq=False)
class Task(ABC):
    """The base class of protocols. Everything that differs between protocols is a member that a subclass overrides."""

    option_group: ClassVar[type[OptionGroup]]
    allows_history: ClassVar[bool] = False  # whether an instance's time is independent of its label
    caveat: ClassVar[str] = ""  # a warning for predictions with a run of this protocol

    options: Options
    instances: Instances
    tables: Tables | None = None  # None for a dataset in the authors' format, which has `ego_inputs` instead
    ego_inputs: EgoInputs | None = None
    node_features: NodeFeatures | None = None  # computed when a model first needs them

    @classmethod
    @abstractmethod
    def from_tables(
        cls, tables: Tables, options: Options, after: int | None = None, horizon: int = 0, until: int = MAX_TIME
    ) -> "Task":
        """Sample the instances.

        Args:
            tables: The data.
            options: The sampling options and the seed.
            after: If given, sample only test instances, after this time. Used to evaluate a run on newer data.
            horizon: That run's horizon in ticks; 0 reads it from `options`.
            until: The log is treated as if it ended at this time.
        """

    @property
    def feature_plan(self) -> FeaturePlan | None:
        """The history features, where the task allows them."""
        return None

    @property
    def horizon(self) -> int:
        """The forecast period in ticks; 0 if the protocol has none, and so no timing or cascade size model."""
        return 0

    def sample_cascades(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return sampled items, ascending forecast times, and each item's adoptions in the following horizon."""
        raise NotImplementedError

    @property
    def end_time(self) -> int | None:
        """The last time of the log."""
        return int(self.tables.events.time[-1]) if self.tables else None

    @property
    def snapshot_time(self) -> int:
        """The time of the graph snapshot from which `node_features` are computed."""
        return MAX_TIME

    def select_training_rows(self, sampling_fractions: tuple[float, float], uses_node_features: bool) -> np.ndarray:
        """Return the indices of the instances, in all splits, that a model may use. See `Model.sampling_fractions`."""
        return self.instances.get_split_rows(Split.TRAIN, Split.VALID, Split.TEST, Split.GAP)

    def compute_offsets(self, rows: np.ndarray, base_rate_rows: np.ndarray) -> np.ndarray:
        """Return the fixed term that training adds to the logits of `rows`. `base_rate_rows` estimate the base rate."""
        return self.instances.offset[rows]

    @property
    def test_rows(self) -> np.ndarray:
        return self.instances.get_split_rows(Split.TEST, Split.SAME_ITEM)

    @property
    def test_forecast_times(self) -> np.ndarray:
        """The forecast times in the test split, at which ranked lists are evaluated."""
        return np.empty(0, np.int64)

    @property
    def refit_calibration_rows(self) -> np.ndarray | None:
        """The instances that calibrate a model refitted on all splits; None if the protocol does not refit."""
        return None

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Hashes of the tables, and of the instances with their split."""
        columns: list[np.ndarray] = list(self.instances)
        if self.ego_inputs is not None:
            columns += [*self.ego_inputs.egos, self.ego_inputs.embedding, self.ego_inputs.features]
        digest = hashlib.sha256()
        for column in columns:
            digest.update(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data)
        return (self.tables.fingerprint if self.tables else {}) | {"instances": digest.hexdigest()}

    @property
    def test_identity(self) -> dict[str, str]:
        """Identifies the test data. The metrics of two runs are comparable only if this is equal."""
        return {name: self.fingerprint[name][:12] for name in ("actions", "instances") if name in self.fingerprint}

    def get_sizes(self) -> dict[str, int]:
        """Return the numbers of users, edges (key `ties`), items, adoptions, instances and positives, where known."""
        labels = self.instances.label[self.instances.get_split_rows(Split.TRAIN, Split.VALID, Split.TEST, Split.GAP)]
        sizes = {"instances": len(labels), "positives": int(labels.sum())}
        if self.tables is None:
            assert self.ego_inputs is not None
            return {"users": len(self.ego_inputs.features)} | sizes
        graph = self.tables.graph
        edge_count = len(graph.followees.user) // (2 if graph.undirected else 1)
        return {
            "users": graph.user_count,
            "ties": edge_count,
            "items": len(self.tables.items),
            "adoptions": len(self.tables.log.time),
        } | sizes
