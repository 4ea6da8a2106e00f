"""Reuse the results of finished stages, from memory or from checkpoints, and compute the others."""

from collections.abc import Callable

import numpy as np

from influence.models.base import State, extract_state, flatten_states
from influence.models.tabular.cascade_size import CascadeSizeModel
from influence.options import Options, is_custom_model
from influence.persistence import serializers
from influence.persistence.run import CalibratedModel
from influence.preprocessing.node_features import NodeFeatures
from influence.tasks.base import Task
from influence.training import stages
from influence.training.checkpoints import CheckpointStore
from influence.training.examples import ExampleBuilder
from influence.training.stages import FitResult
from influence.training.trainer import TrainingLoop


class StageCache:
    """The results of the stages on one task. Each `get_*` method runs its stage only if there is no stored result.

    A computed result is also read back from its serialized form, so that a resumed job equals an uninterrupted one.

    Args:
        task: The task that all stages train on.
        device: The torch device to train on.
        checkpoints: Stores finished stages and the epoch in progress.
    """

    def __init__(self, task: Task, device: str, checkpoints: CheckpointStore) -> None:
        self._task = task
        self._device = device
        self._checkpoints = checkpoints
        self._fit_results: dict[tuple[Options, str], FitResult] = {}
        self._size_model: CascadeSizeModel | None = None

    def get_node_features(self) -> NodeFeatures | None:
        """Return the result of `stages.build_node_features`, which the task keeps, or None if it has no tables."""
        task = self._task
        if task.node_features is None and task.tables is not None:
            state = self._checkpoints.load_or_compute(
                "profiles", lambda: serializers.serialize_node_features(stages.build_node_features(task))
            )
            task.node_features = serializers.deserialize_node_features(state)
        return task.node_features

    def get_size_model(self) -> CascadeSizeModel | None:
        """Return the result of `stages.fit_size_model`, or None if the task has no horizon."""
        task = self._task
        if self._size_model is None and task.horizon:
            trainer = self._create_trainer(Options(seed=task.options.seed), "sizes")
            state = self._checkpoints.load_or_compute(
                "sizes", lambda: serializers.serialize_size_model(stages.fit_size_model(task, trainer))
            )
            self._size_model = serializers.deserialize_size_model(state)
        return self._size_model

    def get_fitted_model(
        self, examples: ExampleBuilder, options: Options, reference: FitResult | None = None
    ) -> FitResult:
        """Return the result of `stages.fit_model`, which documents the arguments."""
        return self._get_fit_result(
            options,
            _get_model_label(options),
            lambda trainer: stages.fit_model(examples, options, self._device, trainer, reference),
        )

    def get_refitted_model(
        self, examples: ExampleBuilder, fitted: FitResult, reference: FitResult | None = None
    ) -> FitResult:
        """Return the result of `stages.refit_model`, or `fitted` if the task has no instances to recalibrate on."""
        if self._task.refit_calibration_rows is None:
            return fitted
        options = fitted.calibrated_model.options
        return self._get_fit_result(
            options,
            f"{_get_model_label(options)} refit",
            lambda trainer: stages.refit_model(examples, fitted, self._device, trainer, reference),
        )

    def _get_fit_result(self, options: Options, name: str, train: Callable[[TrainingLoop], FitResult]) -> FitResult:
        """Return the result of the stage `name` from memory, from its checkpoint, or else from `train`."""
        key = (options, name)
        if key not in self._fit_results:
            state = self._checkpoints.load_or_compute(
                f"{name} result", lambda: _serialize_fit_result(train(self._create_trainer(options, name)))
            )
            self._fit_results[key] = _deserialize_fit_result(state, options, self._device)
        return self._fit_results[key]

    def _create_trainer(self, options: Options, name: str) -> TrainingLoop:
        return TrainingLoop(options, name, self._checkpoints)


def _get_model_label(options: Options) -> str:
    """Return the model's name in checkpoint file names, which cannot hold the colon of `module:Class`."""
    return "model" if is_custom_model(options.model) else options.model


def _serialize_fit_result(result: FitResult) -> State:
    scorer = result.calibrated_model
    calibration = serializers.serialize_calibration(scorer.calibration)
    state = flatten_states(
        model=scorer.state,
        calibration={name: np.array(value) for name, value in calibration.items()},
        time_to_event=serializers.serialize_time_to_event(scorer.time_to_event) if scorer.time_to_event else {},
    )
    return state | {"learning_curve": np.array(result.learning_curve), "threshold": np.array(result.threshold)}


def _deserialize_fit_result(state: State, options: Options, device: str) -> FitResult:
    calibration = serializers.deserialize_calibration(extract_state(state, "calibration"))
    time_to_event_arrays = extract_state(state, "time_to_event")
    time_to_event = serializers.deserialize_time_to_event(time_to_event_arrays) if time_to_event_arrays else None
    scorer = CalibratedModel(options, extract_state(state, "model"), calibration, device, time_to_event)
    return FitResult(scorer, state["learning_curve"].tolist(), float(state["threshold"]))
