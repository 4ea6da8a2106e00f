"""ChebNet (Defferrard et al., NeurIPS 2016) on ego networks, built from DGL's layers.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EgoBatch, import_dgl
from influence.models.network import Network

HIDDEN_UNITS = 64
TERM_COUNT = 3


class ChebNet(Network):
    """Two filters of 3 Chebyshev terms and 64 units with ELU and dropout, then a linear layer on the ego's row."""

    micro_batch_size = 128

    def __init__(self, features: int, dropout: float = 0.2) -> None:
        super().__init__()
        layer_class = import_dgl().nn.ChebConv
        self.dropout = dropout
        self.layers = nn.ModuleList(
            layer_class(width, HIDDEN_UNITS, TERM_COUNT, activation=functional.elu)
            for width in (features, HIDDEN_UNITS)
        )
        self.out = nn.Linear(HIDDEN_UNITS, 2)

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        graph, ego_nodes = batch.to_dgl()
        x = graph.ndata["x"]
        max_eigenvalues = [2.0] * len(batch)  # no eigenvalue of a normalized Laplacian is larger
        for layer in self.layers:
            x = functional.dropout(layer(graph, x, max_eigenvalues), self.dropout, self.training)
        class_scores = self.out(x[ego_nodes])
        return class_scores[:, 1] - class_scores[:, 0]
