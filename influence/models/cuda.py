"""CUDA support for ego networks: the check for Triton, and the training step as a CUDA graph."""

import logging
import os
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EgoBatch

logger = logging.getLogger("influence")

MIN_TRITON_CAPABILITY = (8, 0)  # the first with TF32 tensor cores
MAX_TRITON_EGO_SIZE = 64
# The backward kernel for one head of 128 units needs 128 KiB of shared memory. Compute capability 8.6 allows 99 KiB.
MIN_TRITON_HEAD_COUNT = 2
OPT_IN_VARIABLE = "INFLUENCE_EXPERIMENTAL_CUDA"


def is_opted_in() -> bool:
    """Return whether the environment enables the Triton kernels and CUDA graphs."""
    return os.environ.get(OPT_IN_VARIABLE) == "1"


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether Triton kernels run on `device`. Triton is absent on Windows, and it needs a C compiler."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < MIN_TRITON_CAPABILITY:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # compiles Triton's C extension
    except Exception as error:  # the type depends on what is missing: the package, the compiler or a header
        logger.warning("Triton is unavailable (%s): gat uses slower torch operations on %s", error, device)
        return False
    return True


class CapturedBackpropagation:
    """`network.backpropagate_loss` on a GPU as one CUDA graph, which is replayed without synchronizing with the host.

    The network must use fixed shapes, no host data and no buffers, and must score each instance independently:
    a smaller batch is padded with instances of weight 0. Each replay draws from the device's current random state.

    Args:
        network: A network on a CUDA device, in training mode.
        batch: A batch of the maximum size, whose inputs and settings every replay uses.
    """

    def __init__(self, network: nn.Module, batch: EgoBatch) -> None:
        self.network = network
        self.batch = batch
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.rows = torch.zeros(len(batch), dtype=torch.int64, device=batch.device)
        self.targets = torch.zeros(3, len(batch), dtype=torch.float32, device=batch.device)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(batch.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._compute_gradients()  # uploads the inputs and compiles the kernels, which a capture must not do
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.loss, self.gradients = self._compute_gradients()

    def _compute_gradients(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        batch = self.batch.take(slice(None))  # a copy without cached tensors
        batch.device_rows = self.rows
        label, weight, offset = self.targets
        loss = functional.binary_cross_entropy_with_logits(self.network(batch) + offset, label, weight, reduction="sum")
        gradients = torch.autograd.grad(loss, self.parameters)
        return loss.detach().double(), [gradient.contiguous() for gradient in gradients]

    def backpropagate(self, batch: EgoBatch, label: np.ndarray, weight: np.ndarray, offset: np.ndarray) -> torch.Tensor:
        """Set each parameter's `.grad` to the gradient of sum(weight * BCEWithLogits(logit + offset, label)).

        Args:
            batch: Rows of the captured inputs, at most as many as were captured.
            label: float32 [B].
            weight: float32 [B].
            offset: float32 [B].

        Returns:
            The loss, a float64 scalar on the device. The next call overwrites it and the gradients.
        """
        # torch reuses a pinned buffer only after the asynchronous copy from it has finished.
        rows = torch.empty_like(self.rows, device="cpu", pin_memory=True)
        targets = torch.empty_like(self.targets, device="cpu", pin_memory=True)
        for buffer, values in ((rows.numpy(), batch.rows), (targets.numpy(), (label, weight, offset))):
            buffer[..., : len(batch)] = values
            buffer[..., len(batch) :] = 0
        self.rows.copy_(rows, non_blocking=True)
        self.targets.copy_(targets, non_blocking=True)
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return self.loss
