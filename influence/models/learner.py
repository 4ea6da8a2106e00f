"""The interface between the training loop and a network with its optimizer, which need not use torch."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from influence.distributed import Cluster


class TrainingStep(NamedTuple):
    """One worker's part of a batch, which may be empty."""

    inputs: Any  # of all training examples
    rows: np.ndarray  # indices into `inputs`
    targets: tuple[np.ndarray, np.ndarray, np.ndarray]  # the label, weight and offset of each of `rows`
    seed: int  # of the dropout
    average_fraction: float  # how far the averaged weights move towards the updated ones


class Learner(Protocol):
    """A network, its optimizer, and the exponential moving average of its weights."""

    def train_step(self, step: TrainingStep, cluster: Cluster) -> Any:
        """Update the weights by the gradient summed over the workers. Return the summed loss, a float or a tensor."""
        ...

    def compute_logits(self, inputs: Any) -> np.ndarray:
        """Return the logit of each row of `inputs` under the averaged weights, without dropout."""
        ...

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the averaged weights."""
        ...

    def get_state(self) -> dict[str, np.ndarray]:
        """Return all that `load_state` needs to continue the training exactly."""
        ...

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Restore the result of `get_state`."""
        ...
