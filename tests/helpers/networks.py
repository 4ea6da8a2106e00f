"""Construction and comparison of graph networks."""

import numpy as np
import pytest
import torch

from influence.errors import InputError
from influence.models.batch import import_dgl
from influence.models.graph.cheb import ChebNet
from influence.models.graph.gat import GAT
from influence.models.graph.gcn import GCN
from influence.models.graph.mpnn import MPNN
from influence.models.graph.pscn import PSCN
from influence.models.graph.sage import SAGE

FUSED_NETWORKS = [GAT, GCN, PSCN]
DGL_NETWORKS = [SAGE, ChebNet, MPNN]


def require_dgl():
    try:
        return import_dgl()
    except InputError:
        pytest.skip("needs the dgl extra")


def build_network(network_class, inputs, **options):
    """Build a network in eval mode, and add noise to all parameters so that no bias is zero."""
    if network_class in DGL_NETWORKS:
        require_dgl()
    torch.manual_seed(0)
    network = network_class(inputs.input_width, **options).eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return network


def sample_targets(count):
    """Return random labels, weights and logit offsets, [3, count]."""
    rng = np.random.default_rng(1)
    return np.array([rng.random(count) < 0.4, rng.random(count), rng.normal(size=count)], np.float32)


def compute_logits(network, batch):
    with torch.no_grad():
        return network(batch)


def assert_same_gradients(network, reference):
    for (name, actual), expected in zip(network.named_parameters(), reference.parameters(), strict=True):
        error = (actual.grad.cpu() - expected.grad).abs().max()
        assert error <= 1e-4 * expected.grad.abs().max() + 1e-6, name
