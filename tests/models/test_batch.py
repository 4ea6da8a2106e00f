"""`EgoBatch`, the input of custom models, as built by the compiled kernel and by plain torch (`TorchBatch`).

An instance is an ego network: a user (the ego, in the last slot) and sampled neighbors, padded to a fixed size.
"""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from influence.errors import InputError
from influence.models.batch import EgoBatch
from tests.helpers.ego_inputs import TorchBatch, build_full_batch, sample_ego_inputs
from tests.helpers.networks import require_dgl

CUSTOM_MODELS_PAGE = Path(__file__).parents[2] / "docs" / "custom-models.md"


def unpack_adjacency(packed_rows):
    """Return the 0/1 matrix of an adjacency whose rows are bit sets of 64-bit words."""
    size = len(packed_rows)
    return [[(int(words[slot // 64]) >> (slot % 64)) & 1 for slot in range(size)] for words in packed_rows]


@pytest.mark.parametrize("batch_class", [EgoBatch, TorchBatch])
@pytest.mark.parametrize("instance_norm", [True, False])
@pytest.mark.parametrize(("size", "embedding_dim", "feature_count"), [(20, 6, 3), (70, 0, 2), (5, 4, 0)])
def test_tensors_match_their_definition(batch_class, instance_norm, size, embedding_dim, feature_count):
    inputs = sample_ego_inputs(24, size, embedding_dim, feature_count)
    rows = np.array([5, 0, 23, 5, 7])
    batch = batch_class(inputs, rows, instance_norm)
    egos = inputs.egos
    ego_slot = size - 1
    for instance, row in enumerate(rows):
        slots = [slot for slot in range(size) if egos.nodes[row, slot] >= 0 or slot == ego_slot]
        nodes = egos.nodes[row, slots]
        is_known = (nodes >= 0)[:, None]
        embedding = inputs.embedding[nodes] * is_known
        features = inputs.features[nodes] * is_known
        if instance_norm:
            embedding = (embedding - embedding.mean(0)) / np.sqrt(embedding.var(0) + 1e-5)
        expected_x = np.zeros((size, inputs.input_width))
        expected_x[slots] = np.column_stack([egos.active[row, slots], np.equal(slots, ego_slot), embedding, features])
        np.testing.assert_allclose(batch.x[instance], expected_x, atol=2e-5)
        assert batch.mask[instance].nonzero()[:, 0].tolist() == slots
        assert batch.adjacency[instance].tolist() == unpack_adjacency(egos.adjacency[row])


@pytest.mark.parametrize("self_loops", [False, True])
def test_the_edge_index_holds_the_unpadded_nodes_and_their_edges(self_loops):
    batch = build_full_batch(sample_ego_inputs())
    x, edges, ego_nodes, node_instances = batch.to_edge_index(self_loops)
    node_count = len(x)
    blocks = [adjacency[mask][:, mask] for adjacency, mask in zip(batch.adjacency, batch.mask, strict=True)]
    expected = torch.block_diag(*blocks)
    if self_loops:
        expected += torch.eye(node_count)
    actual = torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (node_count, node_count), check_invariants=True)
    assert torch.equal(actual.to_dense(), expected)
    assert torch.equal(x[ego_nodes], batch.x[:, -1])
    assert node_instances.tolist() == [instance for instance, block in enumerate(blocks) for _ in block]


def test_the_dgl_graph_unbatches_into_the_instances():
    dgl = require_dgl()
    batch = build_full_batch(sample_ego_inputs())
    graph, ego_nodes = batch.to_dgl()
    assert torch.equal(graph.ndata["x"][ego_nodes], batch.x[:, -1])
    for subgraph, x, adjacency, mask in zip(dgl.unbatch(graph), batch.x, batch.adjacency, batch.mask, strict=True):
        sources, destinations = subgraph.edges()
        assert torch.equal(subgraph.ndata["x"], x[mask])
        assert torch.equal(torch.stack([destinations, sources], 1), adjacency[mask][:, mask].nonzero())


def test_to_dgl_reports_the_install_command_if_dgl_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(InputError, match=r'pip install "\.\[dgl\]"'):
        build_full_batch(sample_ego_inputs()).to_dgl()


def test_the_torch_path_copies_inputs_to_the_device_once():
    inputs = sample_ego_inputs()
    first_x = build_full_batch(inputs, TorchBatch).x
    inputs.embedding[:] = 0
    assert torch.equal(build_full_batch(inputs, TorchBatch).x, first_x)


@pytest.mark.parametrize("row", [-1, 24])
def test_out_of_range_rows_are_rejected(row):
    with pytest.raises(IndexError):
        EgoBatch(sample_ego_inputs(24), np.array([0, row]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_builds_the_same_batch_as_the_cpu():
    inputs = sample_ego_inputs(size=70)
    cpu_batch = build_full_batch(inputs)
    cuda_batch = build_full_batch(inputs, device="cuda")
    for name in ("x", "adjacency", "mask"):
        assert getattr(cuda_batch, name).is_cuda
        torch.testing.assert_close(getattr(cuda_batch, name).cpu(), getattr(cpu_batch, name), atol=1e-4, rtol=1e-4)


def test_the_documented_model_averages_the_egos_neighbors():
    first_code_block = CUSTOM_MODELS_PAGE.read_text().split("```python")[1].split("```")[0]
    namespace = {}
    exec(first_code_block, namespace)
    batch = build_full_batch(sample_ego_inputs())
    model = namespace["MeanOfNeighbors"](batch.inputs.input_width)
    instance = batch.adjacency[:, -1].sum(1).argmax()  # the ego with the most neighbors
    x = batch.x[instance]
    is_neighbor = batch.adjacency[instance, -1] > 0
    expected = model.out(torch.cat([x[-1], x[is_neighbor].mean(0)]))
    assert model(batch).shape == (len(batch),)
    torch.testing.assert_close(model(batch)[instance], expected[0])
