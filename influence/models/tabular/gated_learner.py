"""Trains the gated network of `temporal` and of the cascade size model with its CPU kernel, without torch."""

from functools import reduce

import numpy as np

from influence.distributed import Cluster
from influence.models.base import State, TrainingDefaults, extract_state, fit_standardization, flatten_states
from influence.models.kernels.gated import GATED_UNITS, TOP_UNITS, GatedWeights, compute_gated_logits, run_gated
from influence.models.learner import TrainingStep
from influence.models.tabular.optimizers import OPTIMIZER_CLASSES
from influence.options import Options

WARMUP_STEPS = 10  # the learning rate rises linearly, so that the first noisy steps do not undo a warm start


def create_initial_weights(x: np.ndarray, seed: int) -> State:
    """Return the standardization of the features `x`, and parameters that are uniform within 1 / sqrt(fan-in)."""
    mean, scale = fit_standardization(x)
    rng = np.random.default_rng([seed, 10])
    input_counts = {"gates": len(mean), "direct": len(mean), "top": GATED_UNITS, "out": TOP_UNITS}
    weights = GatedWeights.allocate_zeros(len(mean))
    for name, view in weights.get_parameter_views().items():
        view[:] = rng.uniform(-1, 1, view.shape) / np.sqrt(input_counts[name.split(".")[0]])
    return weights.to_state() | {"mean": mean, "scale": scale}


class GatedLearner:
    """The `Learner` of a gated network, whose inputs are a C-contiguous float32 matrix.

    Args:
        initial_weights: The result of `create_initial_weights` or of an earlier fit.
        options: The job's options, of which it reads `optimizer`.
        settings: The learning rate and the weight decay.
        dropout: The dropout probability of the gated units.
        is_poisson: Whether labels are Poisson counts with the log mean logit + offset. Otherwise they are binary.
    """

    def __init__(
        self,
        initial_weights: State,
        options: Options,
        settings: TrainingDefaults,
        dropout: float = 0,
        is_poisson: bool = False,
    ) -> None:
        self.mean = initial_weights["mean"]
        self.scale = initial_weights["scale"]
        self.dropout = dropout
        self.is_poisson = is_poisson
        self.learning_rate = settings.learning_rate
        self.weights = GatedWeights.from_state(initial_weights)
        self.average = self.weights if options.optimizer == "adagrad" else GatedWeights.from_state(initial_weights)
        self.optimizers = [
            OPTIMIZER_CLASSES[options.optimizer](parameter, settings.weight_decay)
            for parameter in self.weights.drop_padding()
        ]
        self.step_count = 0

    @np.errstate(over="ignore", invalid="ignore")  # The training loop reports a loss that is not finite.
    def train_step(self, step: TrainingStep, cluster: Cluster) -> float:
        loss, gradients = self.compute_gradients(step)
        if cluster.world_size > 1:
            flat = np.concatenate([*(gradient.ravel() for gradient in gradients), [loss]], dtype=np.float32)
            cluster.all_reduce_sum(flat)
            *parts, (loss,) = np.split(flat, np.cumsum([gradient.size for gradient in gradients]))
            gradients = [part.reshape(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]
        self.step_count += 1
        learning_rate = self.learning_rate * min(self.step_count / WARMUP_STEPS, 1)
        for optimizer, gradient in zip(self.optimizers, gradients, strict=True):
            optimizer.apply_gradient(gradient, learning_rate, self.step_count)
        for average, parameter in zip(self.average, self.weights, strict=True):
            average += step.average_fraction * (parameter - average)
        return float(loss)

    def compute_gradients(self, step: TrainingStep) -> tuple[float, list[np.ndarray]]:
        """Return the weighted sum of the batch's losses, and its gradient for each array of `GatedWeights`."""
        label, weight, offset = step.targets
        rows = np.ascontiguousarray(step.rows)
        targets = np.stack(step.targets, 1, dtype=np.float32)
        logits, thread_gradients = run_gated(
            self.weights, step.inputs, rows, self.mean, self.scale, targets, self.dropout, step.seed, self.is_poisson
        )
        scores = logits.astype(np.float64) + offset
        log_partitions = np.exp(scores) if self.is_poisson else np.logaddexp(0, scores)
        gradient = GatedWeights(*(reduce(np.add, arrays) for arrays in zip(*thread_gradients, strict=True)))
        return float(weight @ (log_partitions - label * scores)), list(gradient.drop_padding())

    def compute_logits(self, inputs: np.ndarray) -> np.ndarray:
        return compute_gated_logits(self.get_weights(), inputs)

    def get_weights(self) -> State:
        return self.average.to_state() | {"mean": self.mean, "scale": self.scale}

    def get_state(self) -> State:
        optimizer_states = {f"optimizer{index}": optimizer.state for index, optimizer in enumerate(self.optimizers)}
        state = flatten_states(network=self.weights.to_state(), average=self.average.to_state(), **optimizer_states)
        return state | {"step_count": np.array(self.step_count)}

    def load_state(self, state: State) -> None:
        self.step_count = int(state["step_count"])
        self.weights.load_state(extract_state(state, "network"))
        self.average.load_state(extract_state(state, "average"))
        for index, optimizer in enumerate(self.optimizers):
            optimizer.state = {name: array.copy() for name, array in extract_state(state, f"optimizer{index}").items()}
