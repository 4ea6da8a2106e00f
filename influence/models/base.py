"""The interface that every model implements, and the types that models share with the training code.

An instance is one (user, item, time) row with a binary label. A model maps its inputs to one logit per instance.
A model's state is a flat dict of numpy arrays, which is what runs and checkpoints store.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from influence.models.inputs import InputType
from influence.models.learner import Learner
from influence.options import LossOptions, OptionGroup, Options, get_option_names

InputsT = TypeVar("InputsT")  # one of `inputs.ModelInputs`, or a plain matrix
State = dict[str, np.ndarray]
BatchBuilder = Callable[[Any, np.ndarray], Any]  # (inputs, rows) to what a network's `forward` takes


class Examples(NamedTuple, Generic[InputsT]):
    """The inputs and targets of N instances. The loss is the weighted mean of BCE(logit + offset, label)."""

    inputs: InputsT
    label: np.ndarray  # float32 [N]
    weight: np.ndarray  # float32 [N]
    offset: np.ndarray  # float32 [N], added to the logit: the base rate's log odds, corrected for negative sampling

    def replace_inputs(self, inputs: Any) -> "Examples[Any]":
        """Return the same instances with other inputs."""
        return Examples(inputs, self.label, self.weight, self.offset)

    def compute_loss(self, logit: np.ndarray) -> float:
        """Return the weighted mean binary cross-entropy of `logit` + `offset`."""
        total_logit = logit.astype(np.float64) + self.offset
        return float(np.average(np.logaddexp(0, total_logit) - self.label * total_logit, weights=self.weight))


@dataclass(frozen=True)
class TrainingDefaults:
    """A network's training hyperparameters, which the user's options override."""

    batch_size: int
    learning_rate: float
    weight_decay: float
    min_improvement: float = 1e-3  # the relative decrease in validation loss that counts as an improvement
    capturable: bool = False  # whether a step can run as a CUDA graph; see `cuda.CapturedBackpropagation`


class Trainer(Protocol):
    """The loop that trains networks, with checkpoints and across workers."""

    def fit_network(
        self,
        build_network: Callable[[], Any],
        build_batch: BatchBuilder,
        defaults: TrainingDefaults,
        train: Examples,
        stopping_rule: Examples | int,
    ) -> tuple[Any, int]:
        """Train a network.

        Args:
            build_network: Returns a new torch module. It is called under the job's seed.
            build_batch: Maps (inputs, row indices) to the argument of the module's `forward`.
            defaults: The hyperparameters that the options do not set.
            train: The training examples.
            stopping_rule: Validation examples for early stopping, or a fixed number of epochs.

        Returns:
            The trained network, and the number of epochs that produced its weights.
        """
        ...

    def fit_learner(
        self,
        build_learner: Callable[[Options, TrainingDefaults], Learner],
        defaults: TrainingDefaults,
        train: Examples,
        stopping_rule: Examples | int,
    ) -> tuple[State, int]:
        """As `fit_network`, for a network with its own optimizer. Return the weights instead of a torch module.

        `build_learner` receives the job's options, and `defaults` with the options' overrides.
        """
        ...


class Model(ABC, Generic[InputsT]):
    """A trainable scorer of instances. Offsets include the base rate, so initial logits should be near 0."""

    input_type: InputType
    option_groups: ClassVar[tuple[type[OptionGroup], ...]] = (LossOptions,)  # Other model options are rejected.
    # The fractions of exposed instances (a followee has adopted the item) and of unexposed ones used in training.
    sampling_fractions: tuple[float, float] = (1, 1)

    def __init__(self, options: Options, device: str = "cpu") -> None:
        self.options = options
        self.device = device

    def get_option_names(self) -> set[str]:
        """Return the names of the options that this model reads."""
        return get_option_names(*self.option_groups)

    def set_no_graph_state(self, state: State) -> None:
        """Receive the state of the `no-graph` baseline, which reads only history and was trained on the same rows.

        Training calls this before `fit` if `input_type` is `EGOS_AND_HISTORY`. The default does nothing.
        """

    @abstractmethod
    def fit(self, train: Examples[InputsT], valid: Examples[InputsT] | None, trainer: Trainer) -> None:
        """Train with early stopping on `valid`. If it is None, refit with the previous fit's epoch or tree count."""

    @abstractmethod
    def predict_logits(self, inputs: InputsT) -> np.ndarray:
        """Return one uncalibrated logit per instance, without its offset and independent of the other instances."""

    @abstractmethod
    def get_state(self) -> State:
        """Return all learned parameters."""

    @abstractmethod
    def load_state(self, state: State) -> None:
        """Restore the parameters that `get_state` returned."""


def flatten_states(**states: State) -> State:
    """Merge several states into one, prefixing each key with the keyword and a dot."""
    return {f"{prefix}.{name}": array for prefix, state in states.items() for name, array in state.items()}


def extract_state(state: State, prefix: str) -> State:
    """Return the state that `flatten_states` stored under `prefix`."""
    return {name.removeprefix(prefix + "."): array for name, array in state.items() if name.startswith(prefix + ".")}


def fit_standardization(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and 1 / standard deviation as float32. The scale is 0 if std <= 1e-5."""
    if not len(x):
        return np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    blocks = np.array_split(x, len(x) // 512 + 1)  # Each fits in cache, and is short enough to sum in float32.
    # Subtracting the first row keeps the float32 sums accurate for columns with a large mean.
    mean = x[0] + sum((block - x[0]).sum(0).astype(np.float64) for block in blocks) / len(x)
    squared_deviation = sum(np.square(block - mean.astype(x.dtype)).sum(0).astype(np.float64) for block in blocks)
    std = np.sqrt(squared_deviation / len(x))
    scale = np.where(std > 1e-5, 1 / np.maximum(std, 1e-5), 0)
    return mean.astype(np.float32), scale.astype(np.float32)
