"""Base classes of the neural networks, and control of torch's global seed and thread count.

The training loop needs two things from a network: one logit per instance, and the gradient of the loss. `Network`
gets the gradient from autograd. `CompiledNetwork` gets it from a numba kernel that fuses both passes on the CPU.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from influence.errors import OptionError
from influence.runtime import get_thread_count, shorten_openmp_waits

_random_state_lock = threading.RLock()
_thread_count_lock = threading.Lock()
# For each open `use_torch_threads` block: its thread id and the count to restore.
_saved_thread_counts: list[tuple[int, int]] = []


@contextmanager
def use_torch_seed(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device`, and make float32 the default dtype; restore both on exit.

    That state is global to the process, so the block holds a lock.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _random_state_lock, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)


def backpropagate_loss(
    module: nn.Module, batch: Any, label: np.ndarray, weight: np.ndarray, offset: np.ndarray
) -> float:
    """Add the gradient of sum(weight * BCEWithLogits(module(batch) + offset, label)) to `.grad`; return that loss.

    It goes through autograd, so it serves any module and any kind of batch. The three arrays are float32 [B].
    """
    logit = module(batch)
    if logit.shape != (len(label),):
        raise OptionError(
            f"{type(module).__name__}.forward returned shape {tuple(logit.shape)} for {len(label)} instances: "
            f"return one logit per instance, shape ({len(label)},)"
        )
    labels, weights, offsets = torch.from_numpy(np.stack([label, weight, offset])).to(logit)
    loss = functional.binary_cross_entropy_with_logits(logit + offsets, labels, weights, reduction="sum")
    loss.backward()
    return loss.item()


class Network(nn.Module):
    """`forward(batch)` returns each instance's logit, float32 [B]."""

    micro_batch_size: int | None = None  # on the CPU, take this many instances at a time so that they stay in cache
    fused = False  # whether, on the CPU, compiled kernels do the work on threads of their own

    def backpropagate(self, batch: Any, label: np.ndarray, weight: np.ndarray, offset: np.ndarray) -> float:
        """As the function `backpropagate_loss`. A model with a faster way overrides it."""
        if self.micro_batch_size is None or batch.device.type != "cpu":
            return backpropagate_loss(self, batch, label, weight, offset)
        loss = 0.0
        for start in range(0, len(batch), self.micro_batch_size):
            rows = slice(start, start + self.micro_batch_size)
            loss += backpropagate_loss(self, batch.take(rows), label[rows], weight[rows], offset[rows])
        return loss


class CompiledNetwork(Network):
    """A network defined by `forward_torch`. `backpropagate`, and `forward` under `no_grad`, prefer a kernel."""

    def forward_torch(self, batch: Any) -> torch.Tensor:
        """Return the logits by torch operations, on any device and with autograd."""
        raise NotImplementedError

    def can_use_kernel(self, batch: Any) -> bool:
        """Return whether the kernel supports `batch`. Kernels check no bounds, so other shapes must go to torch."""
        raise NotImplementedError

    def run_kernel(self, batch: Any, targets: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """Return the logits and per-thread gradients. `targets` is [B, 3]: label, weight, offset; or [0, 3]."""
        raise NotImplementedError

    def sum_gradients(self, thread_gradients: list[Any]) -> Iterable[tuple[torch.Tensor, np.ndarray]]:
        """Yield each parameter, or tensor derived from parameters, with its gradient summed over the threads."""
        raise NotImplementedError

    def forward(self, batch: Any) -> torch.Tensor:
        if torch.is_grad_enabled() or not self.can_use_kernel(batch):
            return self.forward_torch(batch)
        return torch.from_numpy(self.run_kernel(batch, np.empty((0, 3), np.float32))[0])

    def backpropagate(self, batch: Any, label: np.ndarray, weight: np.ndarray, offset: np.ndarray) -> float:
        if not self.can_use_kernel(batch):
            return super().backpropagate(batch, label, weight, offset)
        targets = np.empty((len(label), 3), np.float32)
        targets[:, 0] = label
        targets[:, 1] = weight
        targets[:, 2] = offset
        logit, thread_gradients = self.run_kernel(batch, targets)
        for parameter, gradient in self.sum_gradients(thread_gradients):
            if not parameter.is_leaf:
                parameter.backward(torch.from_numpy(gradient.copy()), retain_graph=True)
            elif parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.from_numpy(gradient.copy())
            elif parameter.requires_grad:
                parameter.grad += torch.from_numpy(gradient)
        score = logit.astype(np.float64) + offset
        return float(np.sum(weight * (np.logaddexp(0, score) - score * label)))


@contextmanager
def use_torch_threads(module: nn.Module, device: str | torch.device = "cpu") -> Iterator[None]:
    """Set torch's thread count while `module` trains or scores, and restore it on exit.

    With a fused network torch only runs the optimizer, so it gets one thread, which leaves the cores to the kernels.
    Blocks may overlap between threads: each thread's outermost block restores the count from before the first one.
    """
    shorten_openmp_waits()
    fused = isinstance(module, Network) and module.fused
    thread_id = threading.get_ident()
    with _thread_count_lock:
        previous_count = torch.get_num_threads()  # in a new thread, this is the count that any thread set last
        if _saved_thread_counts and thread_id not in dict(_saved_thread_counts):
            previous_count = _saved_thread_counts[0][1]
        _saved_thread_counts.append((thread_id, previous_count))
        torch.set_num_threads(1 if fused and torch.device(device).type == "cpu" else get_thread_count())
    try:
        yield
    finally:
        with _thread_count_lock:
            _saved_thread_counts.remove((thread_id, previous_count))
            torch.set_num_threads(previous_count)
