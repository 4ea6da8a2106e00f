"""The graph networks: torch references against DGL and networkx, and compiled kernels against the torch references."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import influence
from influence.errors import InputError
from influence.models.batch import EgoBatch
from influence.models.graph.gat import GAT, PaperGAT
from influence.models.graph.gcn import GCN
from influence.models.graph.pscn import PSCN, PaperPSCN
from influence.models.kernels.pscn import compute_receptive_fields
from influence.models.network import backpropagate_loss, use_torch_threads
from influence.preprocessing.ego import EgoInputs, EgoNetworks, pack_bits
from influence.runtime import use_threads
from tests.helpers.ego_inputs import TorchBatch, build_full_batch, sample_ego_inputs
from tests.helpers.networks import (
    DGL_NETWORKS,
    FUSED_NETWORKS,
    assert_same_gradients,
    build_network,
    compute_logits,
    require_dgl,
    sample_targets,
)
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, sample_queries, train_model


def apply_dgl_layers(layers, batch):
    """Apply DGL-style layers with ELU between them, and return the egos' logits."""
    graph, ego = batch.to_dgl(self_loops=True)
    x = graph.ndata["x"]
    for layer in layers[:-1]:
        x = functional.elu(layer(graph, x).flatten(1))
    output = layers[-1](graph, x).flatten(1)[ego]
    return output[:, 1] - output[:, 0]


def test_gcn_matches_dgl():
    dgl = require_dgl()
    inputs = sample_ego_inputs()
    network = build_network(GCN, inputs)
    layers = [dgl.nn.GraphConv(*layer.weight.shape) for layer in network.layers]
    for dgl_layer, layer in zip(layers, network.layers, strict=True):
        dgl_layer.load_state_dict(layer.state_dict())
    torch.testing.assert_close(
        network(build_full_batch(inputs)), apply_dgl_layers(layers, build_full_batch(inputs)), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("heads", [8, 3])
def test_gat_matches_dgl_message_passing(heads):
    """DGL's GATConv has no tanh, so the reference is built from the operations that it uses."""
    dgl = require_dgl()
    inputs = sample_ego_inputs()
    network = build_network(GAT, inputs, heads=heads)

    def apply_attention(layer, graph, x):
        z = (x @ layer.weight).view(len(x), -1, layer.heads)  # [nodes, width, heads]
        sender_scores = (z.tanh() * layer.sender.view(-1, layer.heads)).sum(1, True)
        receiver_scores = (z.tanh() * layer.receiver.view(-1, layer.heads)).sum(1, True)
        attention = dgl.ops.edge_softmax(
            graph, functional.leaky_relu(dgl.ops.u_add_v(graph, sender_scores, receiver_scores), 0.2)
        )
        return dgl.ops.u_mul_e_sum(graph, z, attention).flatten(1) + layer.bias

    layers = [partial(apply_attention, layer) for layer in network.layers]
    torch.testing.assert_close(
        network(build_full_batch(inputs)), apply_dgl_layers(layers, build_full_batch(inputs)), atol=1e-5, rtol=1e-5
    )


def test_attention_scores_the_tanh_of_the_projection():
    inputs = sample_ego_inputs()
    layer = build_network(GAT, inputs).layers[0]
    x = build_full_batch(inputs).x[1]
    z = (x @ layer.weight)[:, 3::8]  # head 3
    score = functional.leaky_relu(z[-1].tanh() @ layer.receiver[3::8] + z.tanh() @ layer.sender[3::8], 0.2)
    output = layer(x[None], torch.zeros(1, 1, len(x), dtype=torch.bool))
    torch.testing.assert_close(output[0, 0, 3::8], score.softmax(0) @ z + layer.bias[3::8])


@pytest.mark.parametrize("size", [3, 30, 70])
def test_receptive_fields_are_breadth_first_with_active_users_first(size):
    egos = sample_ego_inputs(size=size).egos
    for fields, adjacency, active in zip(
        compute_receptive_fields(egos), egos.to_dense_adjacency(), egos.active, strict=True
    ):
        graph = nx.from_numpy_array(adjacency)

        def find_nearest_slots(root, count, graph=graph, active=active):
            distance = nx.single_source_shortest_path_length(graph, root) if root >= 0 else {}
            return (sorted(distance, key=lambda slot: (distance[slot], not active[slot], slot)) + [-1] * count)[:count]

        assert fields.tolist() == [find_nearest_slots(root, 5) for root in find_nearest_slots(size - 1, 16)]


@pytest.mark.parametrize("size", [3, 30, 70])
def test_paper_fields_use_discovery_order_with_active_users_first_only_in_the_sequence(size):
    egos = sample_ego_inputs(size=size).egos
    for fields, adjacency, active in zip(
        compute_receptive_fields(egos, paper_variant=True), egos.to_dense_adjacency(), egos.active, strict=True
    ):
        graph = nx.from_numpy_array(adjacency)

        def list_discovered_slots(root, graph=graph):
            return [root, *(slot for _, slot in nx.bfs_edges(graph, root, sort_neighbors=sorted))] if root >= 0 else []

        distance = nx.single_source_shortest_path_length(graph, size - 1)
        sequence = sorted(list_discovered_slots(size - 1), key=lambda slot: (distance[slot], not active[slot]))
        assert fields.tolist() == [(list_discovered_slots(root) + [-1] * 5)[:5] for root in (sequence + [-1] * 16)[:16]]


def test_paper_pscn_applies_relu_to_a_scaled_and_shifted_embedding():
    inputs = sample_ego_inputs()
    network = build_network(PaperPSCN, inputs, normalized_dim=6)
    x = build_full_batch(inputs).x
    slots = compute_receptive_fields(inputs.egos, paper_variant=True).reshape(len(inputs), -1)
    x = torch.stack(
        [rows[instance_slots] for rows, instance_slots in zip(functional.pad(x, (0, 0, 0, 1)), slots, strict=True)]
    )
    x[..., 2:8] = x[..., 2:8] * network.scale + network.shift
    output = network.out(network.second(network.first(x.view(len(x), 16, -1)).relu()).relu().flatten(1))
    torch.testing.assert_close(compute_logits(network, build_full_batch(inputs)), output[:, 1] - output[:, 0])


def test_paper_gat_shares_bias_among_heads_and_uses_per_head_xavier_initialization():
    layer = PaperGAT(73).layers[0]
    expected = nn.init.xavier_uniform_(torch.empty(8, 73, 16))
    assert layer.weight.std().item() == pytest.approx(expected.std().item(), rel=0.03)
    layer.bias.data = torch.arange(16.0)
    output = layer(torch.zeros(1, 1, 73), torch.zeros(1, 1, 1, dtype=torch.bool))
    assert all(output[0, 0, head::8].equal(layer.bias) for head in range(8))


def test_pscn_is_two_convolutions():
    inputs = sample_ego_inputs()
    network = build_network(PSCN, inputs)
    batch = build_full_batch(inputs)
    padded = functional.pad(batch.x, (0, 0, 0, 1))
    slots = compute_receptive_fields(inputs.egos).reshape(len(inputs), -1)
    x = torch.stack(
        [rows[instance_slots].T for rows, instance_slots in zip(padded, slots, strict=True)]
    )  # [B, features, 80]
    x = functional.conv1d(x, network.first.weight.view(16, 5, -1).transpose(1, 2), network.first.bias, stride=5)
    x = functional.conv1d(functional.elu(x), network.second.weight[..., None], network.second.bias)
    output = network.out(functional.elu(x).transpose(1, 2).flatten(1))
    torch.testing.assert_close(network(batch), output[:, 1] - output[:, 0])


@pytest.mark.parametrize("shape", [(50, 64, 7), (2, 0, 0), (70, 140, 1)])
@pytest.mark.parametrize(
    "network_class", [*FUSED_NETWORKS, PaperGAT, *(partial(GAT, heads=heads) for heads in (1, 2, 4, 16, 32))]
)
def test_kernels_match_the_torch_reference(network_class, shape):
    inputs = sample_ego_inputs(37, *shape)
    network = build_network(network_class, inputs)
    reference = copy.deepcopy(network)
    torch.testing.assert_close(
        compute_logits(network, build_full_batch(inputs)),
        reference(build_full_batch(inputs, TorchBatch)),
        atol=1e-5,
        rtol=1e-5,
    )
    for _ in range(2):  # the second pass adds to the first
        loss = network.backpropagate(build_full_batch(inputs), *sample_targets(37))
        assert loss == pytest.approx(
            backpropagate_loss(reference, build_full_batch(inputs, TorchBatch), *sample_targets(37)), rel=1e-5
        )
        assert_same_gradients(network, reference)


def test_the_kernel_trains_the_scale_and_shift_of_paper_pscn():
    inputs = sample_ego_inputs(37)
    network = build_network(PaperPSCN, inputs, normalized_dim=6)
    reference = copy.deepcopy(network)
    loss = network.backpropagate(build_full_batch(inputs), *sample_targets(37))
    assert loss == pytest.approx(
        backpropagate_loss(reference, build_full_batch(inputs, TorchBatch), *sample_targets(37)), rel=1e-5
    )
    assert_same_gradients(network, reference)


@pytest.mark.parametrize("network_class", FUSED_NETWORKS)
def test_kernels_are_accurate_and_finite_on_large_inputs(network_class):
    inputs = sample_ego_inputs()
    inputs.features *= 1000
    network = build_network(network_class, inputs)
    torch.testing.assert_close(
        compute_logits(network, build_full_batch(inputs)), network(build_full_batch(inputs)), atol=1e-2, rtol=1e-3
    )
    assert np.isfinite(network.backpropagate(build_full_batch(inputs), *sample_targets(len(inputs))))
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("network_class", FUSED_NETWORKS)
def test_gradients_under_dropout_match_finite_differences(network_class):
    inputs = sample_ego_inputs(64)
    network = build_network(network_class, inputs, dropout=0.3).train()

    def compute_loss(seed, threads=1):
        torch.manual_seed(seed)
        with use_threads(threads):
            return network.backpropagate(build_full_batch(inputs), *sample_targets(64))

    initial_loss = compute_loss(0)
    gradients = [parameter.grad.clone() for parameter in network.parameters()]
    assert compute_loss(0, threads=3) == initial_loss != compute_loss(1)
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        step = 3e-3 * gradient / gradient.norm()
        parameter.data += step
        upper_loss = compute_loss(0)
        parameter.data -= 2 * step
        lower_loss = compute_loss(0)
        parameter.data += step
        assert (upper_loss - lower_loss) / 6e-3 == pytest.approx(gradient.norm().item(), rel=0.02, abs=3e-3)


@pytest.mark.parametrize("network_class", FUSED_NETWORKS)
def test_dropout_in_kernels_matches_torch_distribution(network_class):
    inputs = sample_ego_inputs(size=6)
    network = build_network(network_class, inputs, dropout=0.3).train()
    batch = EgoBatch(inputs, np.full(4000, inputs.egos.to_dense_adjacency()[:, -1].sum(1).argmax()))
    actual = compute_logits(network, batch).numpy()
    expected = network(batch).detach().numpy()
    assert actual.std() == pytest.approx(expected.std(), rel=0.06)
    assert abs(actual.mean() - expected.mean()) < 0.08 * expected.std()


@pytest.mark.parametrize("network_class", FUSED_NETWORKS + DGL_NETWORKS)
def test_logits_are_independent_of_padding_batch_and_thread_count(network_class):
    inputs = sample_ego_inputs(70)
    network = build_network(network_class, inputs)
    egos = inputs.egos
    with use_threads(1):
        expected = compute_logits(network, build_full_batch(inputs))
    nodes = np.pad(egos.nodes, ((0, 0), (50, 0)), constant_values=-1)
    adjacency = np.pad(egos.to_dense_adjacency(), ((0, 0), (50, 0), (50, 0)))
    padded = EgoInputs(
        EgoNetworks(nodes, pack_bits(adjacency), np.pad(egos.active, ((0, 0), (50, 0)))),
        inputs.embedding,
        inputs.features,
    )
    with use_threads(3):
        torch.testing.assert_close(compute_logits(network, build_full_batch(padded)), expected, atol=1e-5, rtol=1e-5)
    for rows in ([0], [9], [30, 2, 30]):
        torch.testing.assert_close(
            compute_logits(network, EgoBatch(inputs, rows)), expected[rows], atol=1e-5, rtol=1e-5
        )


@pytest.mark.parametrize("network_class", FUSED_NETWORKS + DGL_NETWORKS)
def test_networks_learn_whether_a_neighbor_is_active(network_class):
    inputs = sample_ego_inputs(768, 6, 0, 0)
    label = (inputs.egos.to_dense_adjacency()[:, -1] & inputs.egos.active).any(1).astype(np.float32)
    network = build_network(network_class, inputs).train()
    weight = np.full(128, 1 / 128, np.float32)
    optimizer = torch.optim.Adam(network.parameters(), 0.01, fused=True)
    with use_threads(1), use_torch_threads(network):
        for step in range(60):
            rows = np.arange(128) + 128 * (step % 4)
            optimizer.zero_grad()
            network.backpropagate(EgoBatch(inputs, rows), label[rows], weight, 0 * weight)
            optimizer.step()
        predicted = compute_logits(network.eval(), EgoBatch(inputs, np.arange(512, 768))).numpy() > 0
    assert 0.3 < label.mean() < 0.7 and (predicted == label[512:]).mean() > 0.9


def test_micro_batches_add_up_to_the_batch():
    inputs = sample_ego_inputs(150, 8)
    network = build_network(GAT, inputs, heads=3)
    reference = copy.deepcopy(network)
    label, weight, offset = torch.from_numpy(sample_targets(150))
    probability = (reference(build_full_batch(inputs)) + offset).sigmoid()
    loss = -(weight * torch.where(label == 1, probability, 1 - probability).log()).sum()
    loss.backward()
    assert network.backpropagate(build_full_batch(inputs), *sample_targets(150)) == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(network, reference)


def test_wrong_output_shape_raises_input_error():
    class TwoColumnNetwork(nn.Module):
        def forward(self, batch):
            return batch.x[:, -1, :2]

    with pytest.raises(InputError, match=r"TwoColumnNetwork.forward returned shape \(24, 2\)"):
        backpropagate_loss(TwoColumnNetwork(), build_full_batch(sample_ego_inputs(24)), *sample_targets(24))


@pytest.mark.parametrize("network_class", FUSED_NETWORKS)
def test_wrong_input_width_is_rejected_before_the_kernel(network_class):
    with pytest.raises(RuntimeError, match="shapes"):
        compute_logits(network_class(500), build_full_batch(sample_ego_inputs()))


@pytest.mark.parametrize("network_class", DGL_NETWORKS)
def test_missing_dgl_error_gives_install_command(network_class, monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(InputError, match=r'pip install "\.\[dgl\]"'):
        network_class(5)


def test_torch_uses_one_thread_only_with_cpu_kernels():
    original_count = torch.get_num_threads()
    for network, device, expected in ((GCN(3), "cpu", 1), (GCN(3), "cuda", 3), (GAT(3, heads=32), "cpu", 3)):
        with use_threads(3), use_torch_threads(network, device):
            assert torch.get_num_threads() == expected
        assert torch.get_num_threads() == original_count


def test_torch_threads_restores_the_count_when_threads_overlap():
    original_count = torch.get_num_threads()
    entered = threading.Event()
    released = threading.Event()

    def hold_block():
        with use_threads(original_count + 2), use_torch_threads(nn.Identity()):
            entered.set()
            assert released.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with use_threads(original_count + 1), use_torch_threads(nn.Identity()):
            future = pool.submit(hold_block)
            assert entered.wait(60)
        released.set()
        future.result()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == original_count


@pytest.mark.parametrize("model", ["temporal", "gat"])
def test_results_do_not_depend_on_the_default_dtype(model):
    expected = train_model(model).predict(*build_scenario().tables, queries=sample_queries())
    torch.set_default_dtype(torch.float64)
    try:
        forecaster = influence.fit(*build_scenario().tables, model=model, **FAST_OPTIONS)
        actual = forecaster.predict(*build_scenario().tables, queries=sample_queries())
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(actual["probability"], expected["probability"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("network_class", FUSED_NETWORKS)
def test_cuda_matches_the_cpu(network_class):
    inputs = sample_ego_inputs(37, 50, 64, 7)
    cpu = build_network(network_class, inputs)
    cuda = copy.deepcopy(cpu).cuda()
    batch = build_full_batch(inputs, device="cuda")
    torch.testing.assert_close(
        compute_logits(cuda, batch).cpu(), compute_logits(cpu, build_full_batch(inputs)), atol=1e-4, rtol=1e-4
    )
    assert cuda.backpropagate(batch, *sample_targets(37)) == pytest.approx(
        cpu.backpropagate(build_full_batch(inputs), *sample_targets(37)), 1e-4
    )
    assert_same_gradients(cuda, cpu)
