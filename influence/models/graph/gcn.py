"""DeepInf's graph convolutional network (Qiu et al., KDD 2018; Kipf and Welling, ICLR 2017).

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

import torch
from torch import nn

from influence.models.kernels.simd import HIDDEN_UNITS
from influence.models.kernels.stack import GraphLayerStack


class GraphConvolution(nn.Module):
    """out = D^-1/2 (A + I) D^-1/2 x weight + bias, where D holds the row sums of A + I."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features, width)))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: torch.Tensor, normalized_adjacency: torch.Tensor) -> torch.Tensor:
        """Map x [B, S, features] and T rows of the normalized adjacency, [B, T, S], to [B, T, width]."""
        return normalized_adjacency @ (x @ self.weight) + self.bias


class GCN(GraphLayerStack):
    """Two convolutions of 128 units, then one of 2 classes."""

    def __init__(self, features: int, dropout: float = 0.2) -> None:
        shapes = (features, HIDDEN_UNITS), (HIDDEN_UNITS, HIDDEN_UNITS), (HIDDEN_UNITS, 2)
        super().__init__([GraphConvolution(*shape) for shape in shapes], dropout)

    def transform_adjacency(self, adjacency: torch.Tensor) -> torch.Tensor:
        degree_scale = adjacency.sum(-1).rsqrt()
        return degree_scale[:, :, None] * adjacency * degree_scale[:, None, :]
