"""Batched inference with a torch module, and conversion of its weights to and from numpy arrays."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from influence.errors import StorageError
from influence.models.base import BatchBuilder, State
from influence.models.network import use_torch_threads

INFERENCE_BATCH_SIZES = {"cpu": 2048, "cuda": 32768}
FUSED_INFERENCE_BATCH_SIZE = 32768  # A compiled kernel splits its batch into cache-sized blocks itself.


def compute_network_logits(network: Any, build_batch: BatchBuilder, inputs: Any) -> np.ndarray:
    """Put `network` in evaluation mode and return its logit for each row of `inputs`, float32 [N]."""
    device = next(network.eval().parameters()).device
    row_count = len(inputs)
    fused = getattr(network, "fused", False)
    batch_size = FUSED_INFERENCE_BATCH_SIZE if fused else INFERENCE_BATCH_SIZES[device.type]
    batch_logits = []
    with torch.no_grad(), nullcontext() if fused else use_torch_threads(network, device):
        for start in range(0, row_count, batch_size):
            rows = np.arange(start, min(start + batch_size, row_count))
            batch_logits.append(network(build_batch(inputs, rows)))
    if not batch_logits:
        return np.empty(0, np.float32)
    return np.concatenate([logits.cpu().numpy() for logits in batch_logits])


def get_weights(network: Any) -> State:
    """Return a copy of the network's `state_dict` as numpy arrays."""
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in network.state_dict().items()}


def set_weights(network: Any, state: State) -> Any:
    """Load `state` into `network` and return the network. Raise `StorageError` if a name or shape differs."""
    try:
        network.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise StorageError(f"the saved weights do not fit {type(network).__name__} ({cause}): train it again") from None
    return network
