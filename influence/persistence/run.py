"""`Run`: a trained model with everything needed to predict with it. `run_store` saves and loads it.

A run is trained under one of two protocols: `forecast` predicts adoption within a horizon, and `paper` follows the
DeepInf paper and has no horizon. Times are in ticks, the log's integer time unit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from influence.calibration.scaling import Calibration
from influence.calibration.time_to_event import TimeToEventModel
from influence.distributed import SINGLE_PROCESS
from influence.errors import OptionError
from influence.io.time_encoding import TimeEncoding
from influence.models.base import Model, State
from influence.models.inputs import InputBuilder
from influence.models.registry import create_model
from influence.models.tabular.cascade_size import CascadeSizeModel
from influence.options import Options
from influence.tasks.target import Target, get_target
from influence.validation.reference import TrainingReference
from influence.validation.training_sample import TrainingSample

ModelFactory = Callable[[Options, str], Model]  # takes the options and the device


@dataclass(eq=False)
class CalibratedModel:
    """A model's saved state and its calibration. The model itself is built when it is first used."""

    options: Options
    state: State
    calibration: Calibration
    device: str = "auto"
    time_to_event: TimeToEventModel | None = None  # Without it, only the training horizon can be forecast.
    model_factory: ModelFactory = create_model  # builds the model that `state` is restored into
    _model: Model | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """The model is built again after pickling, as between joblib's workers."""
        return vars(replace(self, _model=None))

    @property
    def model(self) -> Model:
        """The model, built on first access. Concurrent first accesses may each build one, which is harmless."""
        if self._model is None:
            # Only ego network models score faster on a GPU, and detecting a GPU requires the slow import of torch.
            on_cpu = self.device == "auto" and not self.model_factory(self.options, "cpu").input_type.uses_ego_networks
            model = self.model_factory(self.options, "cpu" if on_cpu else SINGLE_PROCESS.resolve_device(self.device))
            model.load_state(self.state)
            self._model = model  # Assigned last, so that other threads never see a model without its state.
        return self._model


@dataclass(eq=False)
class Run:
    """The result of training.

    Attributes:
        input_builder: The options and the fitted preprocessing.
        main_model: The model that the user asked for.
        no_graph_model: The baseline without graph features, which measures what the graph adds. None under `paper`.
        threshold: The decision threshold, as a calibrated logit.
        manifest: The options, data hashes, library versions, sizes and learning curve.
        evaluation: The test metrics.
        time_encoding: Converts between timestamps and ticks. This and the next two are None for a run trained on
            precomputed ego networks in the DeepInf file format, which has no ids or times.
        end_time: The last time of the training log.
        training_sample: Sampled training rows, against which later tables are validated.
        cascade_size_model: Forecasts an item's adopter count. None if `main_model.time_to_event` is None.
        is_model_trusted: False only for a loaded run of a user-defined class that the caller has not named, which
            must not be imported. Callers check it through `validate_usable` before they access a model.
        directory: The resolved directory that the run was loaded from or trained into.
    """

    input_builder: InputBuilder
    main_model: CalibratedModel
    no_graph_model: CalibratedModel | None
    threshold: float
    manifest: dict[str, Any]
    evaluation: dict[str, Any]
    time_encoding: TimeEncoding | None = None
    end_time: int | None = None
    training_sample: TrainingSample | None = None
    cascade_size_model: CascadeSizeModel | None = None
    is_model_trusted: bool = True
    directory: Path | None = None

    @property
    def options(self) -> Options:
        return self.input_builder.options

    @property
    def horizon(self) -> int:
        """The forecast period in ticks; 0 under the `paper` protocol."""
        return self.input_builder.feature_plan.settings.horizon if self.input_builder.feature_plan else 0

    @property
    def time_step(self) -> int:
        """The training log's time resolution in ticks, such as a day; 1 if the run did not record it."""
        return int(self.main_model.time_to_event.time_step[0]) if self.main_model.time_to_event else 1

    @property
    def has_graph(self) -> bool:
        """Whether the run was trained with a follows table."""
        return self.training_sample is None or len(self.training_sample.connected_users) > 0

    def validate_usable(self) -> None:
        """Raise `OptionError` if the run cannot predict from tables: it has no ids, or its model is not trusted."""
        if self.training_sample is None:
            raise OptionError("this run was trained on ready-made ego networks, with no ids or times: train on tables")
        if not self.is_model_trusted:
            name = self.options.model
            raise OptionError(
                f"this run's model is {name}, and loading it runs that code: if you trust it, give `model={name!r}`"
            )

    @property
    def target(self) -> Target:
        return get_target(self.options)

    def get_training_reference(self) -> TrainingReference:
        """Return what later tables are validated against."""
        self.validate_usable()
        assert self.training_sample is not None and self.end_time is not None
        required_inputs = None
        if self.input_builder.feature_plan is not None and self.main_model.model.input_type.uses_history:
            required_inputs = self.input_builder.feature_plan.required_inputs
        return TrainingReference(
            self.training_sample,
            self.horizon,
            self.end_time,
            undirected=self.options.undirected,
            ignores_edge_times=self.options.recipe == "paper",
            required_inputs=required_inputs,
        )
