"""The gated network as a torch module, which scores on a GPU and is the test oracle of the CPU kernel."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from influence.models.base import State
from influence.models.network import use_torch_seed
from influence.models.neural import compute_network_logits, set_weights


class GatedNetwork(nn.Module):
    """logit = out(SiLU(top(GLU(gates(x))))) + direct(x), where x is the standardized features clipped to [-6, 6].

    Args:
        weights: The `state_dict` as arrays. `mean` and `scale` are each feature's mean and 1 / standard deviation.
        dropout: The dropout probability of the gated units.
    """

    def __init__(self, weights: State, dropout: float = 0) -> None:
        super().__init__()
        feature_count = len(weights["mean"])
        top_units, gated_units = weights["top.weight"].shape
        self.dropout = dropout
        with use_torch_seed():
            self.register_buffer("mean", torch.empty(feature_count))
            self.register_buffer("scale", torch.empty(feature_count))
            self.gates = nn.Linear(feature_count, 2 * gated_units)
            self.direct = nn.Linear(feature_count, 1)
            self.top = nn.Linear(gated_units, top_units)
            self.out = nn.Linear(top_units, 1, bias=False)
        set_weights(self, weights)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        x = ((features - self.mean) * self.scale).clamp_(-6, 6)
        hidden = functional.dropout(functional.glu(self.gates(x)), self.dropout, self.training)  # [B, units]
        return (self.out(functional.silu(self.top(hidden))) + self.direct(x))[:, 0]


def make_torch_scorer(weights: State, device: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that computes the logit of each row of a feature matrix on `device`."""
    return partial(compute_network_logits, GatedNetwork(weights).to(device), partial(_build_batch, device))


def _build_batch(device: str, x: np.ndarray, rows: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(x[rows]).to(device)
