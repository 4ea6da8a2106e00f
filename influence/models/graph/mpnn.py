"""A message passing neural network (Gilmer et al., ICML 2017) on ego networks, built from DGL's layers.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EgoBatch, import_dgl
from influence.models.network import Network

HIDDEN_UNITS = 64


class MPNN(Network):
    """Two rounds of linear messages with a GRU update on 64 units, read out from the ego's first and last states.

    Edges in an ego network carry no features, so the edge network is one matrix: the gated form of Li et al. (2016).
    """

    micro_batch_size = 128

    def __init__(self, features: int, dropout: float = 0.2) -> None:
        super().__init__()
        self.passing = import_dgl().nn.GatedGraphConv(HIDDEN_UNITS, HIDDEN_UNITS, n_steps=2, n_etypes=1)
        self.encode = nn.Linear(features, HIDDEN_UNITS)
        self.out = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(2 * HIDDEN_UNITS, HIDDEN_UNITS), nn.ELU(), nn.Linear(HIDDEN_UNITS, 2)
        )

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        graph, ego_nodes = batch.to_dgl()
        initial_state = functional.elu(self.encode(graph.ndata["x"]))
        ego_states = torch.cat([initial_state[ego_nodes], self.passing(graph, initial_state)[ego_nodes]], 1)
        class_scores = self.out(ego_states)
        return class_scores[:, 1] - class_scores[:, 0]
