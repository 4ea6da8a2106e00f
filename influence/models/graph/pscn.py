"""PATCHY-SAN (Niepert et al., ICML 2016) as DeepInf's baseline: convolutions over breadth-first receptive fields.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EgoBatch
from influence.models.kernels.pscn import ReceptiveFieldNetwork, compute_receptive_fields
from influence.models.kernels.pscn_kernel import FIELD_SIZE, FIRST_CHANNELS, SECOND_CHANNELS, SEQUENCE_LENGTH


class PSCN(ReceptiveFieldNetwork):
    """A convolution of 16 channels with kernel and stride 5, one of 8 with kernel 1, dropout and a linear layer.

    The fields do not overlap, so both convolutions are linear layers applied to each field.
    """

    def __init__(self, features: int, dropout: float = 0.2) -> None:
        super().__init__(features, dropout)
        self.first = nn.Linear(FIELD_SIZE * features, FIRST_CHANNELS)
        self.second = nn.Linear(FIRST_CHANNELS, SECOND_CHANNELS)
        self.out = nn.Linear(SEQUENCE_LENGTH * SECOND_CHANNELS, 2)

    def get_first_layer(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.first.weight, self.first.bias

    def forward_torch(self, batch: EgoBatch) -> torch.Tensor:
        slots = torch.from_numpy(compute_receptive_fields(batch.egos, self.paper_variant)).to(batch.device)
        instance = torch.arange(len(batch), device=batch.device)[:, None, None]
        x = (batch.x[instance, slots] * (slots >= 0)[..., None]).flatten(2)  # [B, 16, 5 * features]
        activation = functional.relu if self.paper_variant else functional.elu
        x = activation(functional.linear(x, *self.get_first_layer()))  # [B, 16, 16]
        x = activation(self.second(x)).flatten(1)  # [B, 16 * 8]
        class_scores = self.out(functional.dropout(x, self.dropout, self.training))
        return class_scores[:, 1] - class_scores[:, 0]


class PaperPSCN(PSCN):
    """As in the DeepInf authors' code: ReLU, their fields, and a learned scale and shift of the normalized embedding.

    `normalized_dim` is the number of the embedding's columns, or 0 without instance normalization.
    """

    paper_variant = True

    def __init__(self, features: int, dropout: float = 0.2, normalized_dim: int = 0) -> None:
        super().__init__(features, dropout)
        self.scale = nn.Parameter(torch.ones(normalized_dim))
        self.shift = nn.Parameter(torch.zeros(normalized_dim))

    def get_first_layer(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Fold the scale and shift into the layer: W (scale * x + shift) + b = (W * scale) x + (W shift + b)."""
        padding = (2, self.feature_count - 2 - len(self.scale))  # the columns before and after the embedding
        scale = functional.pad(self.scale, padding, value=1)
        shift = functional.pad(self.shift, padding)
        weight = self.first.weight * scale.repeat(FIELD_SIZE)
        bias = self.first.weight @ shift.repeat(FIELD_SIZE) + self.first.bias
        return weight, bias
