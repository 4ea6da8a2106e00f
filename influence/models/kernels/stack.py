"""The base class of GAT and GCN: three graph layers, and their parameter layout for the CPU kernels.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.

The packed array is [4, rows, 128]. Entries 0 to 2 are the layers: a bias row, two rows of attention vectors (GAT only),
and the weight matrix, which layer 2 stores transposed, with one row per class. Entry 3 holds the transposed weight of
layer 1 for the backward pass.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from influence.kernels import allocate_aligned
from influence.models.batch import EgoBatch
from influence.models.kernels import gat_kernel, gcn_kernel
from influence.models.kernels.base import FusedEgoNetwork
from influence.models.kernels.simd import (
    BIAS_ROW,
    HIDDEN_UNITS,
    LANES,
    PADDING_ROWS,
    RECEIVER_ROW,
    SENDER_ROW,
    WEIGHT_ROW,
)
from influence.preprocessing.ego import EgoInputs


class GraphLayerStack(FusedEgoNetwork):
    """Two layers of 128 units with ELU and dropout, then one of 2 classes, whose difference at the ego is the logit.

    `heads` is the number of attention heads, or 0 for graph convolutions.
    """

    def __init__(self, layers: list[nn.Module], dropout: float, heads: int = 0) -> None:
        super().__init__(len(layers[0].weight), dropout)
        self.layers = nn.ModuleList(layers)
        self.heads = heads
        self.fused = not heads or LANES % heads == 0  # the kernel tiles the heads over a vector's lanes

    def transform_adjacency(self, adjacency: torch.Tensor) -> torch.Tensor:
        """Convert the adjacency matrices with self-loops, [B, S, S], to the layers' second argument."""
        raise NotImplementedError

    def forward_torch(self, batch: EgoBatch) -> torch.Tensor:
        x = batch.x
        adjacency = batch.adjacency
        self_loops = torch.eye(adjacency.shape[1], dtype=adjacency.dtype, device=adjacency.device)
        connectivity = self.transform_adjacency(adjacency + self_loops)
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            x = functional.dropout(functional.elu(layer(x, connectivity)), self.dropout, self.training)
        class_scores = output_layer(x, connectivity[:, -1:])  # [B, 1, 2]
        return class_scores[:, 0, 1] - class_scores[:, 0, 0]

    def allocate_packed(self) -> np.ndarray:
        return allocate_aligned(4, WEIGHT_ROW + max(self.feature_count, HIDDEN_UNITS) + PADDING_ROWS, HIDDEN_UNITS)

    def get_parameter_views(self, packed: np.ndarray) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        output_layer = self.layers[-1]
        for layer, rows in zip(self.layers, packed[:3], strict=True):
            input_width, output_width = layer.weight.shape
            if layer is output_layer:
                yield layer.weight, rows[WEIGHT_ROW : WEIGHT_ROW + output_width].T
            else:
                yield layer.weight, rows[WEIGHT_ROW : WEIGHT_ROW + input_width]
            bias = layer.get_unit_biases() if self.heads else layer.bias
            yield bias, rows[BIAS_ROW, :output_width]
            if self.heads:
                yield layer.sender, rows[SENDER_ROW, :output_width]
                yield layer.receiver, rows[RECEIVER_ROW, :output_width]

    def pack_parameters(self) -> np.ndarray:
        packed = super().pack_parameters()
        weight_rows = slice(WEIGHT_ROW, WEIGHT_ROW + HIDDEN_UNITS)
        packed[3, weight_rows] = packed[1, weight_rows].T
        return packed

    def make_worker(self, inputs: EgoInputs, packed: np.ndarray, gradient: np.ndarray) -> Callable[..., None]:
        slot_count = inputs.egos.nodes.shape[1]
        embedding_dim = inputs.embedding.shape[1]
        if self.heads:
            gat_workspace = gat_kernel.GatWorkspace.allocate_buffers(slot_count, self.feature_count, embedding_dim)
            return partial(gat_kernel.run_gat, packed, gradient, self.heads, gat_workspace)
        gcn_workspace = gcn_kernel.GcnWorkspace.allocate_buffers(slot_count, self.feature_count, embedding_dim)
        return partial(gcn_kernel.run_gcn, packed, gradient, self.feature_count, gcn_workspace)
