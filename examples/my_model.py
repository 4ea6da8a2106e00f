"""A custom model: influence train --dataset DATASET --model examples.my_model:NeighbourMean --out RUN

A batch holds B ego networks: subgraphs of S users around the ego, the user whose adoption is predicted. A user is
active if they have already adopted the item.
"""

import torch
from torch import nn

from influence.models.batch import EgoBatch


class NeighbourMean(nn.Module):
    """Score the ego from its own encoding and the mean encodings of its active and its inactive neighbors."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(features, 32), nn.ELU())
        self.decide = nn.Sequential(nn.Linear(3 * 32, 32), nn.ELU(), nn.Linear(32, 1))

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        hidden = self.encode(batch.x)  # [B, S, 32]; the ego is the last slot
        is_neighbor = batch.adjacency[:, -1]
        is_active = batch.x[..., 0]  # [B, S] each
        groups = torch.stack([is_neighbor * is_active, is_neighbor * (1 - is_active)], 1)  # [B, 2, S]
        means = groups @ hidden / groups.sum(-1, keepdim=True).clamp(min=1)  # [B, 2, 32]
        return self.decide(torch.cat([hidden[:, -1], means.flatten(1)], 1)).squeeze(1)  # one logit per instance, [B]
