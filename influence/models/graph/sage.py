"""GraphSAGE (Hamilton et al., NeurIPS 2017) on ego networks, built from DGL's layers.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EgoBatch, import_dgl
from influence.models.network import Network

HIDDEN_UNITS = 128


class SAGE(Network):
    """Two mean-aggregating layers of 128 units with ELU and dropout, then one of 2 classes, read at the ego."""

    micro_batch_size = 128

    def __init__(self, features: int, dropout: float = 0.2) -> None:
        super().__init__()
        layer_class = import_dgl().nn.SAGEConv
        self.dropout = dropout
        shapes = ((features, HIDDEN_UNITS), (HIDDEN_UNITS, HIDDEN_UNITS), (HIDDEN_UNITS, 2))
        self.layers = nn.ModuleList(layer_class(*shape, "mean") for shape in shapes)

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        graph, ego_nodes = batch.to_dgl()
        x = graph.ndata["x"]
        for layer in self.layers[:-1]:
            x = functional.dropout(functional.elu(layer(graph, x)), self.dropout, self.training)
        class_scores = self.layers[-1](graph, x)[ego_nodes]
        return class_scores[:, 1] - class_scores[:, 0]
