"""The network of `temporal` and `no-graph` in runs of format 1."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from influence.features.history import HistoryInputs
from influence.models.base import State
from influence.models.network import use_torch_seed
from influence.models.neural import compute_network_logits, set_weights

HIDDEN_WIDTH = 128
MESSAGE_WIDTH = 32
TOP_WIDTH = 64

Batch = tuple[torch.Tensor, ...]  # query features [B, F], followee features [M, E], each followee's query index [M]


class AttentionNetwork(nn.Module):
    """A query attends over its latest active followees and one empty slot, so that more of them add up to more.

    For followee j: (s_j, m_j) = W silu(A e_j + Q x), and the message is sum(exp(s_j) m_j) / (1 + sum(exp(s_j))).
    A dense layer reads it beside gated units of the query's own features x, and a linear term in x is added.
    """

    def __init__(self, weights: State) -> None:
        super().__init__()
        # The names of buffers and layers are the stored keys of their weights.
        for key in ("mean", "scale", "followee_mean", "followee_scale"):
            self.register_buffer(key, torch.tensor(weights[key]))
        self.add_module("query", nn.Linear(len(weights["mean"]), 2 * HIDDEN_WIDTH + MESSAGE_WIDTH + 1))
        self.add_module("followee", nn.Linear(len(weights["followee_mean"]), MESSAGE_WIDTH))
        self.add_module("message", nn.Linear(MESSAGE_WIDTH, 1 + MESSAGE_WIDTH))
        self.add_module("top", nn.Linear(HIDDEN_WIDTH + MESSAGE_WIDTH, TOP_WIDTH))
        self.add_module("out", nn.Linear(TOP_WIDTH, 1))

    def forward(self, batch: Batch) -> torch.Tensor:
        x, followees, query_index = batch
        x = ((x - self.mean) * self.scale).clamp_(-6, 6)
        hidden, query, linear_term = self.query(x).split([2 * HIDDEN_WIDTH, MESSAGE_WIDTH, 1], 1)
        message = x.new_zeros(len(x), MESSAGE_WIDTH)
        if len(query_index):
            followees = ((followees - self.followee_mean) * self.followee_scale).clamp_(-6, 6)
            mixed = functional.silu(self.followee(followees) + query.index_select(0, query_index))
            score, content = self.message(mixed).split([1, MESSAGE_WIDTH], 1)
            weight = score.clamp(max=10).exp()  # [M, 1]
            total_weight = x.new_ones(len(x), 1).index_add(0, query_index, weight)  # [B, 1]
            message = message.index_add(0, query_index, weight * content) / total_weight
        hidden = torch.cat([functional.glu(hidden), message], 1)
        return (self.out(functional.silu(self.top(hidden))) + linear_term)[:, 0]


def create_scoring_function(weights: State, device: str) -> Callable[[HistoryInputs], np.ndarray]:
    """Return a function that computes, on `device`, the logits of the network with these `weights`."""
    with use_torch_seed():
        network = AttentionNetwork(weights)
    return partial(compute_network_logits, set_weights(network.to(device), weights), partial(_build_batch, device))


def _build_batch(device: str, inputs: HistoryInputs, rows: np.ndarray) -> Batch:
    start, followee_rows = inputs.get_followee_rows(rows)
    query_index = np.repeat(np.arange(len(rows)), np.diff(start))
    arrays = [inputs.x[rows], inputs.followee_features[followee_rows], query_index]
    return tuple(torch.from_numpy(array).to(device) for array in arrays)
