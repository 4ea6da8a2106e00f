"""The `Learner` of any torch module, on the CPU or a GPU."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from influence.distributed import Cluster
from influence.errors import OptionError
from influence.models.base import BatchBuilder, State, TrainingDefaults, extract_state, flatten_states
from influence.models.cuda import CapturedBackpropagation
from influence.models.learner import TrainingStep
from influence.models.network import backpropagate_loss, use_torch_seed
from influence.models.neural import compute_network_logits, get_weights, set_weights
from influence.options import Options


class TorchLearner:
    """Trains with AdamW and averaged weights or, if `options.optimizer` is adagrad, with Adagrad and no average.

    Args:
        build_network: Returns a new torch module. It is called under the job's seed.
        build_batch: Maps (inputs, row indices) to the argument of the module's `forward`.
        options: The job's options.
        settings: The learning rate and the weight decay.

    Raises:
        OptionError: If the module has no trainable parameters.
    """

    def __init__(
        self, build_network: Callable[[], Any], build_batch: BatchBuilder, options: Options, settings: TrainingDefaults
    ) -> None:
        uses_adamw = options.optimizer != "adagrad"
        with use_torch_seed(options.seed):
            self.network = build_network()
        self.build_batch = build_batch
        self.averaged_network = copy.deepcopy(self.network) if uses_adamw else self.network
        self.parameters = [p for p in self.network.parameters() if p.requires_grad]
        if not self.parameters:
            raise OptionError(f"the model {options.model} has no parameters to train: give it some")
        self.device = self.parameters[0].device
        self.averaged_parameters = [p for p in self.averaged_network.parameters() if p.requires_grad]
        optimizer_class = torch.optim.AdamW if uses_adamw else torch.optim.Adagrad
        self.optimizer = optimizer_class(
            self.parameters,
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=uses_adamw or not self.parameters[0].is_cuda,  # Adagrad is fused only on the CPU.
        )
        self.backpropagate = getattr(self.network, "backpropagate", partial(backpropagate_loss, self.network))

    def capture_step(self, inputs: Any, rows: np.ndarray, seed: int) -> None:
        """Record the forward and backward pass of a batch of `len(rows)` as a CUDA graph, which later steps replay."""
        with use_torch_seed(seed, self.device):
            captured = CapturedBackpropagation(self.network.train(), self.build_batch(inputs, rows))
        self.backpropagate = captured.backpropagate

    def train_step(self, step: TrainingStep, cluster: Cluster) -> float | torch.Tensor:
        self.network.train()
        self.optimizer.zero_grad()
        loss = 0.0
        if len(step.rows):
            with use_torch_seed(step.seed, self.device):
                loss = self.backpropagate(self.build_batch(step.inputs, step.rows), *step.targets)
        if cluster.world_size > 1:
            loss = self._all_reduce_gradients(loss, cluster)
        self.optimizer.step()
        if self.averaged_network is not self.network:
            self._update_average(step.average_fraction)
        return loss

    @torch.no_grad()
    def _update_average(self, fraction: float) -> None:
        """Move the averaged parameters `fraction` of the way to the current ones, and copy the buffers."""
        torch._foreach_lerp_(self.averaged_parameters, self.parameters, fraction)
        for averaged_buffer, buffer in zip(self.averaged_network.buffers(), self.network.buffers(), strict=True):
            averaged_buffer.copy_(buffer)

    def _all_reduce_gradients(self, loss: float | torch.Tensor, cluster: Cluster) -> float:
        """Sum the gradients and `loss` over the workers in one operation, and return the summed loss."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        flat = torch.cat([*(gradient.flatten() for gradient in gradients), gradients[0].new_tensor([float(loss)])])
        cluster.all_reduce_sum(flat)
        summed_gradients = flat[:-1].split([p.numel() for p in self.parameters])
        for parameter, gradient in zip(self.parameters, summed_gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return flat[-1].item()

    def compute_logits(self, inputs: Any) -> np.ndarray:
        return compute_network_logits(self.averaged_network, self.build_batch, inputs)

    def get_weights(self) -> State:
        return get_weights(self.averaged_network)

    def get_state(self) -> State:
        optimizer_state = {
            f"{parameter_index}.{name}": value.cpu().numpy()
            for parameter_index, values in self.optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }
        return flatten_states(optimizer=optimizer_state, network=get_weights(self.network), average=self.get_weights())

    def load_state(self, state: State) -> None:
        set_weights(self.network, extract_state(state, "network"))
        set_weights(self.averaged_network, extract_state(state, "average"))
        optimizer_state: dict[int, dict[str, Any]] = {}
        for key, value in extract_state(state, "optimizer").items():
            parameter_index, name = key.split(".")
            optimizer_state.setdefault(int(parameter_index), {})[name] = torch.tensor(value)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
