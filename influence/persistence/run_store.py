"""Save a `Run` as a sealed directory, and load it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.numpy import load_file, save

from influence.calibration.time_to_event import TimeToEventModel
from influence.errors import StorageError
from influence.io.sealed_directory import read_sealed_directory, write_sealed_directory
from influence.io.serialization import load_arrays, read_json, save_arrays, write_json
from influence.models.base import State
from influence.models.inputs import InputBuilder
from influence.options import Options, is_custom_model
from influence.persistence import serializers
from influence.persistence.formats import FORMAT_VERSION, RUN_FILE_NAMES, RUN_KIND
from influence.persistence.migrations.runs import (
    migrate_evaluation,
    migrate_run,
    migrate_time_to_event,
    migrate_training_sample,
    select_model_factory,
)
from influence.persistence.run import CalibratedModel, Run
from influence.persistence.serializers import Arrays
from influence.validation.training_sample import TrainingSample

T = TypeVar("T")


def save_run(run: Run, directory: str | Path) -> None:
    """Write a run atomically, in the current format.

    Args:
        run: The run to save.
        directory: The output directory. An earlier run in it is replaced.

    Raises:
        StorageError: If `directory` holds anything other than a run.
    """
    metadata: dict[str, Any] = {
        "threshold": run.threshold,
        "end": run.end_time,
        "clock": serializers.serialize_time_encoding(run.time_encoding) if run.time_encoding else None,
        "plan": serializers.serialize_feature_plan(run.input_builder.feature_plan)
        if run.input_builder.feature_plan
        else None,
    }
    with write_sealed_directory(directory, RUN_KIND, FORMAT_VERSION, RUN_FILE_NAMES) as path:
        metadata["model"] = _write_model(run.main_model, path, "model")
        if run.no_graph_model:
            metadata["reference"] = _write_model(run.no_graph_model, path, "reference")
        if run.input_builder.node_features:
            save_arrays(path / "profiles.npz", serializers.serialize_node_features(run.input_builder.node_features))
        feature_plan = run.input_builder.feature_plan
        if feature_plan and (encoding_arrays := serializers.serialize_encoding_arrays(feature_plan.settings)):
            save_arrays(path / "attributes.npz", encoding_arrays)
        if run.training_sample:
            save_arrays(path / "landmarks.npz", serializers.serialize_training_sample(run.training_sample))
        if run.cascade_size_model:
            save_arrays(path / "sizes.npz", serializers.serialize_size_model(run.cascade_size_model))
        write_json(path / "run.json", metadata)
        write_json(path / "manifest.json", run.manifest)
        write_json(path / "evaluation.json", run.evaluation)


def load_run(directory: str | Path, model: str | None = None, device: str = "auto") -> Run:
    """Read a run of the current format or an earlier one.

    Args:
        directory: The directory that `save_run` wrote.
        model: The `module:Class` of a user's own model. A run may import that class only if it is named here.
        device: The device to score on.

    Returns:
        The run. Its models are built when they are first used.

    Raises:
        StorageError: If `directory` is not an intact run, or needs a newer format or unknown features.
    """
    return read_sealed_directory(
        directory, RUN_KIND, FORMAT_VERSION, lambda path, version: _read_run(path, version, model, device)
    )


def _write_model(calibrated_model: CalibratedModel, directory: Path, name: str) -> dict[str, Any]:
    """Write the calibrated model's arrays to files that start with `name`, and return its entry for run.json."""
    arrays = {key: np.array(array, order="C") for key, array in calibrated_model.state.items()}
    (directory / f"{name}.safetensors").write_bytes(save(arrays))
    if calibrated_model.time_to_event:
        save_arrays(
            directory / f"{name}-timing.npz", serializers.serialize_time_to_event(calibrated_model.time_to_event)
        )
    return {
        "options": calibrated_model.options.to_json(),
        "calibration": serializers.serialize_calibration(calibrated_model.calibration),
    }


def _read_run(directory: Path, format_version: int, trusted_model: str | None, device: str) -> Run:
    metadata = read_json(directory / "run.json")
    manifest = read_json(directory / "manifest.json")
    evaluation = read_json(directory / "evaluation.json")
    states = {name: load_file(directory / f"{name}.safetensors") for name in ("model", "reference") if name in metadata}
    migrate_run(format_version, metadata, states)
    migrate_evaluation(evaluation, manifest)

    calibrated_model = _read_model(metadata["model"], states["model"], directory / "model-timing.npz", device)
    model_name = calibrated_model.options.model
    trained_name = manifest["options"]["model"]
    if trained_name != model_name:
        raise StorageError(f"{directory} was trained as {trained_name} but says {model_name}: copy it again")
    reference = None
    if "reference" in metadata:
        metadata["reference"]["options"]["model"] = "no-graph"  # An edited file must not name a class to import.
        reference = _read_model(metadata["reference"], states["reference"], directory / "reference-timing.npz", device)

    encoding_arrays = _read_optional(directory / "attributes.npz", dict) or {}
    plan = serializers.deserialize_feature_plan(metadata["plan"], encoding_arrays) if metadata["plan"] else None
    node_features = _read_optional(directory / "profiles.npz", serializers.deserialize_node_features)
    return Run(
        input_builder=InputBuilder(calibrated_model.options, plan, node_features),
        main_model=calibrated_model,
        no_graph_model=reference,
        threshold=metadata["threshold"],
        manifest=manifest,
        evaluation=evaluation,
        time_encoding=serializers.deserialize_time_encoding(metadata["clock"]) if metadata["clock"] else None,
        end_time=metadata["end"],
        training_sample=_read_optional(directory / "landmarks.npz", _convert_training_sample),
        cascade_size_model=_read_optional(directory / "sizes.npz", serializers.deserialize_size_model),
        is_model_trusted=not is_custom_model(model_name) or model_name == trusted_model,
        directory=directory,
    )


def _read_model(entry: dict[str, Any], state: State, time_to_event_path: Path, device: str) -> CalibratedModel:
    """Build a model from its `entry` in run.json, its `state`, and its time-to-event file if that exists."""
    return CalibratedModel(
        options=Options.from_arguments(entry["options"]),
        state=state,
        calibration=serializers.deserialize_calibration(entry["calibration"]),
        device=device,
        time_to_event=_read_optional(time_to_event_path, _convert_time_to_event),
        model_factory=select_model_factory(state),
    )


def _read_optional(path: Path, deserialize: Callable[[Arrays], T]) -> T | None:
    """Return the object in an .npz file, or None if the file does not exist."""
    return deserialize(load_arrays(path)) if path.exists() else None


def _convert_time_to_event(arrays: Arrays) -> TimeToEventModel:
    migrate_time_to_event(arrays)
    return serializers.deserialize_time_to_event(arrays)


def _convert_training_sample(arrays: Arrays) -> TrainingSample:
    migrate_training_sample(arrays)
    return serializers.deserialize_training_sample(arrays)
