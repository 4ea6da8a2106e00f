"""DeepInf's graph attention network (Qiu et al., KDD 2018; Velickovic et al., ICLR 2018).

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EgoBatch
from influence.models.cuda import MAX_TRITON_EGO_SIZE, MIN_TRITON_HEAD_COUNT, is_opted_in, supports_triton
from influence.models.kernels.gat_kernel import LEAKY_RELU_SLOPE
from influence.models.kernels.simd import HIDDEN_UNITS
from influence.models.kernels.stack import GraphLayerStack


class GraphAttention(nn.Module):
    """out_i = bias + sum_j softmax_j(LeakyReLU(receiver . f(z_i) + sender . f(z_j))) z_j, with z = x weight.

    j runs over i and its neighbors, each head on its own. f is tanh, as in the DeepInf authors' code.
    Column c belongs to head c % heads, which puts the heads side by side in a vector register.
    """

    def __init__(self, features: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        bound = math.sqrt(6 / (features + heads * width))  # Glorot's uniform range
        self.weight = nn.Parameter(torch.empty(features, width * heads).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(width * heads))
        bound = math.sqrt(6 / (width + heads))
        self.sender = nn.Parameter(torch.empty(width * heads).uniform_(-bound, bound))
        self.receiver = nn.Parameter(torch.empty(width * heads).uniform_(-bound, bound))

    def get_unit_biases(self) -> torch.Tensor:
        return self.bias

    def _compute_head_scores(self, key: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
        """Return each head's dot product of `key` with an attention vector, [B, heads, S]."""
        return (key * vector).unflatten(-1, (-1, self.heads)).sum(2).transpose(1, 2)

    def forward(self, x: torch.Tensor, non_edges: torch.Tensor) -> torch.Tensor:
        """Map x [B, S, features] to the outputs of the last T slots, [B, T, width * heads].

        `non_edges`, bool [B, T, S], is true for the pairs of slots that attention excludes.
        """
        z = x @ self.weight
        key = z.tanh()
        sender_scores = self._compute_head_scores(key, self.sender)
        receiver_scores = self._compute_head_scores(key, self.receiver)
        pair_scores = receiver_scores[..., -non_edges.shape[1] :, None] + sender_scores[..., None, :]
        scores = functional.leaky_relu(pair_scores, LEAKY_RELU_SLOPE)
        attention = scores.masked_fill(non_edges[:, None], -math.inf).softmax(-1)  # [B, heads, T, S]
        out = attention @ z.unflatten(-1, (-1, self.heads)).permute(0, 3, 1, 2)  # [B, heads, T, width]
        return out.permute(0, 2, 3, 1).flatten(2) + self.get_unit_biases()


class PaperGraphAttention(GraphAttention):
    """As in the DeepInf authors' code: the heads share one bias, and the initial weights have a smaller range.

    They keep the heads along a first axis, so that torch's Glorot range counts the width into both fans.
    """

    def __init__(self, features: int, heads: int, width: int) -> None:
        super().__init__(features, heads, width)
        self.bias = nn.Parameter(torch.zeros(width))
        bound = math.sqrt(6 / ((features + heads) * width))
        nn.init.uniform_(self.weight, -bound, bound)

    def get_unit_biases(self) -> torch.Tensor:
        return self.bias.repeat_interleave(self.heads)


class GAT(GraphLayerStack):
    """Two attention layers of 128 units shared among `heads`, then one head of 2 classes.

    The CPU kernel supports 1, 2, 4, 8 and 16 heads. The GPU kernels support 2 or more heads and up to 64 slots.
    Everything else runs as plain torch.
    """

    layer_class = GraphAttention

    def __init__(self, features: int, dropout: float = 0.2, heads: int = 8) -> None:
        width = HIDDEN_UNITS // heads
        shapes = (features, heads, width), (heads * width, heads, width), (heads * width, 1, 2)
        layers = [self.layer_class(*shape) for shape in shapes]
        super().__init__(layers, dropout, heads)

    def transform_adjacency(self, adjacency: torch.Tensor) -> torch.Tensor:
        return adjacency == 0

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        is_float32 = self.layers[0].weight.dtype == torch.float32
        ego_size = batch.inputs.egos.nodes.shape[1]
        is_supported_shape = ego_size <= MAX_TRITON_EGO_SIZE and self.heads >= MIN_TRITON_HEAD_COUNT
        if is_opted_in() and is_float32 and is_supported_shape and supports_triton(batch.device):
            from influence.models.kernels.gat_triton import compute_logits

            return compute_logits(self.layers, batch, self.dropout if self.training else 0.0)
        return super().forward(batch)


class PaperGAT(GAT):
    """GAT with the layers of the DeepInf authors' code."""

    layer_class = PaperGraphAttention
