"""Device selection and seeding with mock GPUs, and kernels, CUDA graphs and training on a real one."""

import copy
import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import influence
from influence.distributed import Cluster
from influence.errors import InputError
from influence.models.batch import EgoBatch, dgl_supports
from influence.models.cuda import OPT_IN_VARIABLE, CapturedBackpropagation, supports_triton
from influence.models.graph.gat import GAT, PaperGAT
from influence.models.graph.gcn import GCN
from influence.models.network import backpropagate_loss, use_torch_seed
from influence.models.registry import create_model
from influence.options import Options
from influence.preprocessing.ego import InputTransform
from influence.training.trainer import TrainingLoop
from tests.helpers.ego_inputs import TorchBatch, build_full_batch, sample_ego_inputs
from tests.helpers.networks import assert_same_gradients, build_network, compute_logits, require_dgl, sample_targets
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, sample_queries

GPU = torch.device("cuda:0")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_triton = pytest.mark.skipif(
    not (torch.cuda.is_available() and supports_triton(GPU)), reason="needs a CUDA GPU and Triton"
)


@pytest.fixture(autouse=True)
def enable_experimental_cuda(monkeypatch):
    monkeypatch.setenv(OPT_IN_VARIABLE, "1")


class EgoLinear(torch.nn.Module):
    """A custom model, with a data-dependent shape that a CUDA graph cannot capture."""

    def __init__(self, features):
        super().__init__()
        self.out = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(features, 1))

    def forward(self, batch):
        graph = batch.to_edge_index()
        return self.out(graph.x[graph.ego])[:, 0]


def create_inputs(count=37, size=50, dim=64, features=7, context_width=19, embedding_dropout=0.0):
    """Return random ego networks with quantized int8 context features and a random transform of them."""
    rng = np.random.default_rng(2)
    context = rng.integers(-127, 128, (count, size, context_width), np.int8)
    transform = InputTransform(rng.normal(size=context_width), rng.random(context_width) / 50, 0.25, embedding_dropout)
    return replace(sample_ego_inputs(count, size, dim, features), context=context, input_transform=transform)


def predict_probabilities(forecaster):
    return forecaster.predict(*build_scenario().tables, queries=sample_queries())["probability"].to_numpy()


def test_use_torch_seed_seeds_the_cpu_and_the_requested_gpu(monkeypatch):
    current_devices = [GPU]
    gpu_seeds = {}

    @contextmanager
    def select_device(device):
        current_devices.append(device)
        yield
        current_devices.pop()

    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda seed: gpu_seeds.update({str(current_devices[-1]): seed}))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    cpu_state = torch.get_rng_state()
    with use_torch_seed(11, torch.device("cuda:1")):
        assert torch.initial_seed() == 11
    assert gpu_seeds == {"cuda:1": 11}
    assert torch.equal(torch.get_rng_state(), cpu_state)


@pytest.mark.parametrize(
    ("gpu_count", "name", "expected"),
    [(2, "auto", "cuda:1"), (2, "cuda", "cuda:1"), (1, "auto", "cpu"), (1, "cuda", None), (2, "cuda:0", None)],
)
def test_two_workers_never_share_a_gpu(gpu_count, name, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    if expected:
        assert Cluster(1, 2).resolve_device(name) == expected
    else:
        with pytest.raises(InputError, match="2 workers on this machine would share cuda:0"):
            Cluster(1, 2).resolve_device(name)


def test_dgl_without_cuda_support_runs_on_the_cpu():
    require_dgl()
    if dgl_supports(GPU):
        pytest.skip("this DGL build supports CUDA")
    assert create_model(Options(model="sage"), "cuda:0").device == "cpu"
    with pytest.raises(InputError, match="DGL does not support cuda:0"):
        build_full_batch(sample_ego_inputs(), device=GPU).to_dgl()


def test_missing_triton_is_reported_and_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    monkeypatch.setattr("influence.models.cuda.logger.handlers", [caplog.handler])
    assert not supports_triton.__wrapped__(GPU)
    assert "Triton is unavailable" in caplog.text


@needs_triton
@pytest.mark.parametrize("instance_norm", [True, False])
@pytest.mark.parametrize("shape", [(50, 64, 7, 19), (2, 0, 0, 0), (64, 70, 33, 1)])
def test_triton_builds_the_node_inputs(shape, instance_norm):
    from influence.models.kernels.gat_triton import build_node_inputs

    inputs = create_inputs(37, *shape)
    rows = np.array([5, 0, 36, 5, 7])
    actual = build_node_inputs(EgoBatch(inputs, rows, instance_norm, GPU))
    torch.testing.assert_close(actual.cpu(), TorchBatch(inputs, rows, instance_norm).x, atol=1e-5, rtol=1e-5)


@needs_triton
@pytest.mark.parametrize(
    ("network_class", "heads", "size"),
    [
        *[(GAT, 8, size) for size in (2, 50, 64, 65)],
        *[(GAT, heads, 33) for heads in (1, 2, 3)],
        (PaperGAT, 32, 50),
    ],
)
def test_triton_matches_plain_torch(network_class, heads, size):
    inputs = create_inputs(size=size)
    oracle = build_network(network_class, inputs, heads=heads)
    network = copy.deepcopy(oracle).to(GPU)
    batch = build_full_batch(inputs, device=GPU)
    oracle_batch = build_full_batch(inputs, TorchBatch)
    torch.testing.assert_close(
        compute_logits(network, batch).cpu(), compute_logits(oracle, oracle_batch), atol=2e-5, rtol=2e-5
    )
    expected_loss = backpropagate_loss(oracle, oracle_batch, *sample_targets(37))
    assert network.backpropagate(batch, *sample_targets(37)) == pytest.approx(expected_loss, rel=1e-5)
    assert_same_gradients(network, oracle)


@needs_triton
def test_triton_dropout_has_the_distribution_of_torch_dropout():
    inputs = create_inputs(size=6)
    network = build_network(GAT, inputs, dropout=0.3).to(GPU).train()
    highest_degree_row = inputs.egos.to_dense_adjacency()[:, -1].sum(1).argmax()
    batch = EgoBatch(inputs, np.full(20_000, highest_degree_row), device=GPU)
    actual = network(batch)
    expected = network.forward_torch(batch)
    assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.03)
    assert abs(actual.mean() - expected.mean()) < 0.04 * expected.std()


@needs_triton
def test_triton_gradients_under_dropout_match_finite_differences():
    inputs = create_inputs(64, 20)
    network = build_network(GAT, inputs, dropout=0.3).to(GPU).train()

    def compute_loss():
        with use_torch_seed(0, GPU):
            return network.backpropagate(build_full_batch(inputs, device=GPU), *sample_targets(64))

    compute_loss()
    gradients = [parameter.grad.clone() for parameter in network.parameters()]
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        step = 3e-3 * gradient / gradient.norm()
        parameter.data += step
        upper_loss = compute_loss()
        parameter.data -= 2 * step
        lower_loss = compute_loss()
        parameter.data += step
        assert (upper_loss - lower_loss) / 6e-3 == pytest.approx(gradient.norm().item(), rel=0.02, abs=3e-3)


@needs_gpu
@pytest.mark.parametrize(("network_class", "size"), [(GAT, 50), (GAT, 70), (GCN, 50)])
def test_a_captured_step_matches_the_cpu_on_full_and_partial_batches(network_class, size):
    inputs = create_inputs(size=size)
    oracle = build_network(network_class, inputs, dropout=0).train()
    network = copy.deepcopy(oracle).to(GPU)
    captured = CapturedBackpropagation(network, EgoBatch(inputs, np.arange(16), device=GPU))
    for rows in (np.arange(20, 36), np.array([3, 1, 9])):
        oracle.zero_grad()
        expected_loss = oracle.backpropagate(EgoBatch(inputs, rows), *sample_targets(len(rows)))
        loss = captured.backpropagate(EgoBatch(inputs, rows, device=GPU), *sample_targets(len(rows)))
        assert loss.item() == pytest.approx(expected_loss, rel=1e-4)
        assert_same_gradients(network, oracle)


@needs_gpu
@pytest.mark.parametrize(("dropout", "embedding_dropout"), [(0.2, 0), (0, 0.5)])
def test_a_captured_step_draws_from_the_seed_of_each_replay(dropout, embedding_dropout):
    inputs = create_inputs(embedding_dropout=embedding_dropout)
    batch = build_full_batch(inputs, device=GPU)
    captured = CapturedBackpropagation(build_network(GAT, inputs, dropout=dropout).to(GPU).train(), batch)
    losses = []
    for seed in (1, 2, 1):
        with use_torch_seed(seed, GPU):
            losses.append(captured.backpropagate(batch, *sample_targets(37)).item())
    assert losses[0] == losses[2] != losses[1]


@needs_gpu
@pytest.mark.parametrize("model", ["gat", "gcn", "pscn", "tests.models.test_cuda:EgoLinear"])
def test_a_job_resumed_within_an_epoch_repeats_the_uninterrupted_run(model, tmp_path, monkeypatch):
    options = FAST_OPTIONS | {"model": model, "device": "cuda"}
    expected = predict_probabilities(influence.fit(*build_scenario().tables, **options))
    train_step = TrainingLoop._train_step
    gpu_step_count = 0

    def train_step_and_terminate(loop, learner, *arguments):
        nonlocal gpu_step_count
        train_step(loop, learner, *arguments)
        if loop.name in (model, "model") and learner.device.type == "cuda":
            gpu_step_count += 1
        if gpu_step_count == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(TrainingLoop, "_train_step", train_step_and_terminate)
            influence.fit(*build_scenario().tables, **options, out=tmp_path / "run")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    resumed = influence.fit(*build_scenario().tables, **options, out=tmp_path / "run", resume=True)
    np.testing.assert_array_equal(predict_probabilities(resumed), expected)


@needs_gpu
def test_the_papers_recipe_trains_on_a_gpu_as_on_the_cpu():
    options = {"recipe": "paper", "embedding": "none", "dropout": 0, "epochs": 3, "min_active": 1, "batch_size": 256}
    follows, actions, _ = build_scenario().tables
    gpu_run = influence.fit(follows, actions, **options, device="cuda").run
    cpu_run = influence.fit(follows, actions, **options, device="cpu").run
    np.testing.assert_allclose(gpu_run.manifest["learning_curve"], cpu_run.manifest["learning_curve"], rtol=0.02)


@needs_gpu
def test_sage_trains_on_a_gpu_machine_with_any_dgl_build():
    require_dgl()
    forecaster = influence.fit(*build_scenario().tables, **FAST_OPTIONS, model="sage", ego_size=10)
    assert np.isfinite(predict_probabilities(forecaster)).all()
