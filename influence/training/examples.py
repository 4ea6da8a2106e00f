"""Build model inputs and labeled examples from a task's instances, and cache their history features."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from influence.errors import ValidationError
from influence.features.history import HistoryInputs
from influence.models.base import Examples, Model
from influence.models.inputs import InputBuilder, InputType, ModelInputs
from influence.preprocessing import context
from influence.runtime import require_memory
from influence.tasks.base import Task


def get_input_type(task: Task, model: Model) -> InputType:
    """Return the type of input that `model` receives on `task`.

    Args:
        task: The task. One without tables has only precomputed ego networks, which `count` can also use.
        model: The model.

    Raises:
        InputError: If the model needs tables and the task has none.
    """
    if task.tables is not None:
        if model.input_type not in (InputType.HISTORY, InputType.HISTORY_WITHOUT_GRAPH):
            task.tables.require_graph(f"the model {model.options.model}")
        return model.input_type
    if not model.input_type.uses_ego_networks and model.options.model != "count":
        raise ValidationError(
            f"{model.options.model} reads {model.input_type.value}, and this dataset holds only ego networks: "
            "prepare it from the tables, or choose a model such as gat"
        )
    return InputType.EGOS


def require_training_memory(task: Task, input_type: InputType, ego_size: int) -> None:
    """Check that the inputs of all instances fit in memory.

    Args:
        task: The task whose instances are counted.
        input_type: The type of input that the model receives.
        ego_size: The number of nodes in an ego network.

    Raises:
        InputError: If the estimated peak memory exceeds the available memory.
    """
    bytes_per_instance = 200
    if input_type.uses_ego_networks:
        context_bytes = len(context.COLUMNS) if input_type.uses_history else 0
        adjacency_bytes = 8 * ((ego_size + 63) // 64)  # one bit per node, in 64-bit words
        bytes_per_instance += 3 * ego_size * (5 + context_bytes + adjacency_bytes)
    if task.feature_plan:  # Every forecast task also trains `no-graph`, which reads history features.
        bytes_per_instance += 1400 + 20 * len(task.feature_plan.features)
    remedy = "lower `max_instances`, `negative_ratio` or `ego_size`, or give fewer attributes"
    require_memory(bytes_per_instance * len(task.instances.label), "Training", remedy)


class HistoryFeatureCache:
    """The history features of all of a task's instances, which every model and stage on that task shares.

    Args:
        task: The task whose instances the features describe.

    Attributes:
        include_graph_features: Whether to build the graph features even for a model that does not read them, so that
            one matrix serves both that model and one that does.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._features: dict[InputType, HistoryInputs] = {}
        self.include_graph_features = False

    def get_or_build(self, input_builder: InputBuilder, input_type: InputType) -> HistoryInputs:
        """Return the features of all instances. The call that builds them must not overlap another call.

        Args:
            input_builder: Builds the features if they are not cached.
            input_type: `InputType.HISTORY`, or `InputType.HISTORY_WITHOUT_GRAPH` for no graph features.
        """
        tables = self._task.tables
        assert tables is not None
        built_type = InputType.HISTORY if self.include_graph_features else input_type
        if built_type not in self._features:
            features = input_builder.build_inputs(built_type, tables, self._task.instances.queries)
            self._features[built_type] = cast(HistoryInputs, features)
        features = self._features[built_type]
        return features.drop_graph_features() if input_type is InputType.HISTORY_WITHOUT_GRAPH else features


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds what a model is trained and evaluated on, for any subset of a task's instances."""

    task: Task
    input_builder: InputBuilder
    feature_cache: HistoryFeatureCache

    def build_inputs(self, model: Model, rows: np.ndarray, training: bool = False) -> ModelInputs:
        """Build a model's inputs.

        Args:
            model: The model that reads the inputs.
            rows: Indices into the task's instances.
            training: Whether to apply the training-time augmentation of ego networks.

        Returns:
            The inputs, in the order of `rows`.
        """
        task = self.task
        input_type = get_input_type(task, model)
        if task.tables is None:
            assert task.ego_inputs is not None
            return self.input_builder.drop_disabled_features(task.ego_inputs.take(rows))
        if input_type.uses_ego_networks or not input_type.uses_history:
            return self.input_builder.build_inputs(input_type, task.tables, task.instances.queries.take(rows), training)
        return self.feature_cache.get_or_build(self.input_builder, input_type).take(rows)

    def build_examples(self, model: Model, rows: np.ndarray, base_rate_rows: np.ndarray, training: bool) -> Examples:
        """Build a model's inputs with their labels, loss weights and logit offsets.

        Args:
            model: The model. With the option `balanced`, positives and negatives get the same total weight.
            rows: Indices into the task's instances.
            base_rate_rows: Indices of the instances whose base rate the offsets include.
            training: Whether to apply the training-time augmentation of ego networks.

        Returns:
            The examples, in the order of `rows`.
        """
        labels = self.task.instances.label[rows]
        weights = np.ones(len(rows))
        if model.options.balanced:
            positive_rate = labels.mean()
            weights = np.where(labels, 0.5 / positive_rate, 0.5 / (1 - positive_rate))
        offsets = self.task.compute_offsets(rows, base_rate_rows)
        inputs = self.build_inputs(model, rows, training)
        return Examples(inputs, labels.astype(np.float32), weights.astype(np.float32), offsets.astype(np.float32))
