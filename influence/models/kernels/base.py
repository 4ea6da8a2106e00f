"""The base class of ego networks' models whose forward and backward passes are fused into one CPU kernel.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from influence.models.batch import EgoBatch
from influence.models.network import CompiledNetwork
from influence.preprocessing.ego import EgoInputs
from influence.runtime import run_in_parallel


class FusedEgoNetwork(CompiledNetwork):
    """A network that packs its parameters into one array for its kernel, and falls back to plain torch."""

    micro_batch_size = 64
    fused = True

    def __init__(self, features: int, dropout: float) -> None:
        super().__init__()
        self.feature_count = features
        self.dropout = dropout

    def allocate_packed(self) -> np.ndarray:
        """Allocate zeros for all parameters, or their gradients, in the kernel's layout."""
        raise NotImplementedError

    def get_parameter_views(self, packed: np.ndarray) -> Iterable[tuple[torch.Tensor, np.ndarray]]:
        """Pair each parameter, or differentiable function of parameters, with its view in `packed`."""
        raise NotImplementedError

    def pack_parameters(self) -> np.ndarray:
        """Copy the current parameters into a new packed array."""
        packed = self.allocate_packed()
        for parameter, view in self.get_parameter_views(packed):
            view[:] = parameter.detach().numpy()
        return packed

    def make_worker(self, inputs: EgoInputs, packed: np.ndarray, gradient: np.ndarray) -> Callable[..., None]:
        """Bind the kernel to a new workspace, for one thread.

        Args:
            inputs: The data, whose shapes size the workspace.
            packed: The packed parameters.
            gradient: The packed array that accumulates the gradient of the loss.

        Returns:
            `worker(batch_arrays, start, stop, dropout, seeds, targets, logits)`, which writes `logits[start:stop]`.
            `seeds` holds each instance's dropout seed. Unless `targets` (label, weight and logit offset, [B, 3]) is
            empty, it also adds to `gradient`.
        """
        raise NotImplementedError

    def sum_gradients(self, partial_gradients: list[np.ndarray]) -> Iterable[tuple[torch.Tensor, np.ndarray]]:
        """Sum the threads' packed gradients into the first, and pair each parameter with its gradient."""
        total = partial_gradients[0]
        for gradient in partial_gradients[1:]:
            total += gradient
        return self.get_parameter_views(total)

    def can_use_kernel(self, batch: EgoBatch) -> bool:
        width_matches = batch.inputs.input_width == self.feature_count  # kernels do not check bounds
        is_float32 = next(self.parameters()).dtype == torch.float32
        return self.fused and batch.compiled and width_matches and is_float32

    def run_kernel(self, batch: EgoBatch, targets: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the logits and each thread's packed gradient, which is zero if `targets` is empty."""
        packed = self.pack_parameters()
        logits = np.empty(len(batch), np.float32)
        dropout = float(self.dropout) if self.training else 0.0
        seeds = torch.randint(2**62, (len(batch),)).numpy() if dropout else np.zeros(len(batch), np.int64)
        batch_arrays = batch.source

        def process_range(start: int, stop: int) -> np.ndarray:
            gradient = self.allocate_packed()
            worker = self.make_worker(batch.inputs, packed, gradient)
            worker(batch_arrays, start, stop, dropout, seeds.view(np.uint64), targets, logits)
            return gradient

        return logits, run_in_parallel(process_range, len(batch), min_chunk_size=16, chunks_per_thread=1)
