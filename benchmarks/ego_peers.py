"""Baseline implementations of the DeepInf paper's networks in DGL, PyTorch Geometric and dense torch.

The GAT and GCN baselines get their inputs from our compiled batch builder, which is faster than their own. The
libraries' attention layers have no tanh, so they do slightly less work than ours.

An ego network is a sampled subgraph around the ego, the user whose adoption of an item is predicted.
"""

import torch
from torch import nn
from torch.nn import functional

from influence.models.batch import EdgeIndex, EgoBatch, import_dgl
from influence.models.kernels.base import FusedEgoNetwork
from influence.models.kernels.pscn import compute_receptive_fields
from influence.models.kernels.pscn_kernel import FIELD_SIZE, SEQUENCE_LENGTH
from influence.preprocessing.ego import EgoInputs


def _apply_activation(x: torch.Tensor, training: bool) -> torch.Tensor:
    return functional.dropout(functional.elu(x), 0.2, training)


class DGLNetwork(nn.Module):
    """A three-layer GAT (if `attention`) or GCN built from DGL's layers. Returns one logit per ego."""

    def __init__(self, features: int, attention: bool) -> None:
        super().__init__()
        layers = import_dgl().nn
        self.layers = nn.ModuleList(
            layers.GATConv(inputs, width, heads, allow_zero_in_degree=True)
            if attention
            else layers.GraphConv(inputs, width * heads, allow_zero_in_degree=True)
            for inputs, heads, width in ((features, 8, 16), (128, 8, 16), (128, 1, 2))
        )

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        graph, ego = batch.to_dgl(self_loops=True)
        x = graph.ndata["x"]
        for layer in self.layers[:-1]:
            x = _apply_activation(layer(graph, x).flatten(1), self.training)
        logits = self.layers[-1](graph, x).flatten(1)[ego]
        return logits[:, 1] - logits[:, 0]


class PyGNetwork(nn.Module):
    """A three-layer GAT built from PyTorch Geometric's layers. Returns one logit per ego."""

    def __init__(self, features: int) -> None:
        from torch_geometric.nn import GATConv

        super().__init__()
        shapes = (features, 16, 8), (128, 16, 8), (128, 2, 1)
        self.layers = nn.ModuleList(GATConv(*shape, add_self_loops=False) for shape in shapes)

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        return self.score_graph(batch.to_edge_index(self_loops=True))

    def score_graph(self, graph: EdgeIndex) -> torch.Tensor:
        """Compute the egos' logits from a collated batch with self-loops."""
        x, edges, ego, _ = graph
        for layer in self.layers[:-1]:
            x = _apply_activation(layer(x, edges), self.training)
        logits = self.layers[-1](x, edges)[ego]
        return logits[:, 1] - logits[:, 0]


class DenseNetwork(nn.Module):
    """The plain torch form of our GAT or GCN."""

    def __init__(self, network: FusedEgoNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        return self.network.forward_torch(batch)


class _TorchBatch(EgoBatch):
    """A batch that builds its tensors with torch operations instead of the compiled kernels."""

    compiled = False


class DensePSCN(nn.Module):
    """PSCN in plain torch operations. All receptive fields are precomputed outside the timed section."""

    def __init__(self, inputs: EgoInputs) -> None:
        super().__init__()
        self.fields = torch.from_numpy(compute_receptive_fields(inputs.egos)).flatten(1)
        self.first = nn.Conv1d(inputs.input_width, 16, FIELD_SIZE, FIELD_SIZE)
        self.second = nn.Conv1d(16, 8, 1)
        self.out = nn.Linear(8 * SEQUENCE_LENGTH, 2)

    def forward(self, batch: EgoBatch) -> torch.Tensor:
        x = _TorchBatch(batch.inputs, batch.rows).x
        slots = self.fields[batch.rows]
        x = x[torch.arange(len(batch))[:, None], slots] * (slots >= 0)[..., None]
        x = self.second(functional.elu(self.first(x.transpose(1, 2))))
        logits = self.out(_apply_activation(x.flatten(1), self.training))
        return logits[:, 1] - logits[:, 0]
