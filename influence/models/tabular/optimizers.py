"""Optimizers of numpy arrays, for the networks that train without torch. Each instance updates one array in place."""

import numpy as np

from influence.models.base import State

MOMENTUM = 0.9
VARIANCE_DECAY = 0.999


class AdamW:
    """As `torch.optim.AdamW` with its default betas and epsilon. `state` is all that a checkpoint needs."""

    def __init__(self, parameter: np.ndarray, weight_decay: float) -> None:
        self.parameter = parameter
        self.weight_decay = weight_decay
        self.state: State = {"momentum": np.zeros_like(parameter), "variance": np.zeros_like(parameter)}

    def apply_gradient(self, gradient: np.ndarray, learning_rate: float, step: int) -> None:
        """Update the parameter. `step` counts from 1."""
        momentum = self.state["momentum"]
        variance = self.state["variance"]
        momentum += (1 - MOMENTUM) * (gradient - momentum)
        variance += (1 - VARIANCE_DECAY) * (np.square(gradient) - variance)
        deviation = np.sqrt(variance / (1 - VARIANCE_DECAY**step))
        self.parameter *= 1 - learning_rate * self.weight_decay
        self.parameter -= learning_rate / (1 - MOMENTUM**step) * momentum / (deviation + 1e-8)


class Adagrad:
    """As `torch.optim.Adagrad` with its defaults."""

    def __init__(self, parameter: np.ndarray, weight_decay: float) -> None:
        self.parameter = parameter
        self.weight_decay = weight_decay
        self.state: State = {"square_sum": np.zeros_like(parameter)}

    def apply_gradient(self, gradient: np.ndarray, learning_rate: float, step: int) -> None:
        """Update the parameter."""
        gradient = gradient + self.weight_decay * self.parameter
        self.state["square_sum"] += np.square(gradient)
        self.parameter -= learning_rate * gradient / (np.sqrt(self.state["square_sum"]) + 1e-10)


OPTIMIZER_CLASSES: dict[str, type[AdamW | Adagrad]] = {"adamw": AdamW, "adagrad": Adagrad}  # by the option `optimizer`
