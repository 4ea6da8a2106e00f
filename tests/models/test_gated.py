"""The gated network's kernel and its numpy optimizers, against torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from influence.distributed import SINGLE_PROCESS
from influence.errors import StorageError
from influence.features.history import HistoryInputs
from influence.models.base import Examples, TrainingDefaults
from influence.models.kernels.gated import GatedWeights, compute_gated_logits, run_gated
from influence.models.learner import TrainingStep
from influence.models.tabular import optimizers, temporal
from influence.models.tabular.gated import GatedNetwork, make_torch_scorer
from influence.models.tabular.gated_learner import GatedLearner, create_initial_weights
from influence.options import Options

SETTINGS = TrainingDefaults(batch_size=64, learning_rate=0.01, weight_decay=0.1)


def build_case(feature_count, row_count):
    """Return seeded weights, and a step on heavy-tailed features."""
    rng = np.random.default_rng(0)
    features = rng.standard_t(2, (400, feature_count)).astype(np.float32)
    columns = (rng.random(row_count) < 0.3, rng.random(row_count), rng.normal(size=row_count))
    targets = tuple(column.astype(np.float32) for column in columns)
    step = TrainingStep(features, rng.integers(400, size=row_count), targets, seed=0, average_fraction=0.5)
    return create_initial_weights(features, seed=0), step


@pytest.mark.parametrize("is_poisson", [False, True])
@pytest.mark.parametrize(("feature_count", "row_count"), [(1, 1), (7, 66), (103, 515)])
def test_the_kernel_matches_plain_torch(feature_count, row_count, is_poisson):
    weights, step = build_case(feature_count, row_count)
    oracle = GatedNetwork(weights)
    logits = oracle(torch.from_numpy(step.inputs[step.rows]))
    np.testing.assert_allclose(compute_gated_logits(weights, step.inputs[step.rows]), logits.detach(), 1e-5, 1e-5)

    label, weight, offset = map(torch.from_numpy, step.targets)
    compute_losses = functional.poisson_nll_loss if is_poisson else functional.binary_cross_entropy_with_logits
    expected_loss = weight @ compute_losses(logits + offset, label, reduction="none")
    expected_loss.backward()
    learner = GatedLearner(weights, Options(), SETTINGS, is_poisson=is_poisson)
    loss, gradients = learner.compute_gradients(step)
    assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
    expected = GatedWeights.from_state(weights | {name: p.grad.numpy() for name, p in oracle.named_parameters()})
    for actual_gradient, expected_gradient in zip(gradients, expected.drop_padding(), strict=True):
        np.testing.assert_allclose(actual_gradient, expected_gradient, 1e-4, 5e-4)


def test_the_kernels_dropout_has_the_distribution_of_torch_dropout():
    weights, step = build_case(7, 1)
    rows = np.zeros(20_000, np.int64)
    no_targets = np.empty((0, 3), np.float32)
    actual, _ = run_gated(
        GatedWeights.from_state(weights), step.inputs, rows, weights["mean"], weights["scale"], no_targets, 0.4, 1
    )
    with torch.no_grad():
        expected = GatedNetwork(weights, dropout=0.4)(torch.from_numpy(step.inputs[rows])).numpy()
    assert actual.std() == pytest.approx(expected.std(), rel=0.05)
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.05 * float(expected.std()))


def test_the_kernel_scores_a_narrower_stored_network():
    weights, step = build_case(7, 1)
    weights |= {name: weights[name][:64] for name in ("gates.weight", "gates.bias")}
    weights |= {"top.weight": weights["top.weight"][:16, :32], "top.bias": weights["top.bias"][:16]}
    weights["out.weight"] = weights["out.weight"][:, :16]
    expected = make_torch_scorer(weights, "cpu")(step.inputs)
    np.testing.assert_allclose(compute_gated_logits(weights, step.inputs), expected, 1e-5, 1e-5)
    with pytest.raises(StorageError, match="7 features, not 6"):
        compute_gated_logits(weights, step.inputs[:, :6])


@pytest.mark.parametrize(("name", "oracle_class"), [("adamw", torch.optim.AdamW), ("adagrad", torch.optim.Adagrad)])
def test_optimizers_match_torch(name, oracle_class):
    rng = np.random.default_rng(0)
    parameter = rng.normal(size=(5, 3)).astype(np.float32)
    expected = torch.tensor(parameter, requires_grad=True)
    oracle = oracle_class([expected], lr=0.1, weight_decay=0.2)
    optimizer = optimizers.OPTIMIZER_CLASSES[name](parameter, weight_decay=0.2)
    for step in range(1, 21):
        gradient = rng.normal(size=parameter.shape).astype(np.float32)
        expected.grad = torch.tensor(gradient)
        oracle.step()
        optimizer.apply_gradient(gradient, 0.1, step)
    np.testing.assert_allclose(parameter, expected.detach(), 1e-4, 1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
def test_a_restored_learner_continues_identically_and_lowers_the_loss(optimizer):
    weights, step = build_case(7, 66)
    original, restored = (GatedLearner(weights, Options(optimizer=optimizer), SETTINGS, 0.1) for _ in range(2))
    losses = [original.train_step(step, SINGLE_PROCESS) for _ in range(10)]
    restored.load_state(original.get_state())
    for _ in range(10):
        losses.append(original.train_step(step, SINGLE_PROCESS))
        assert restored.train_step(step, SINGLE_PROCESS) == losses[-1]
    np.testing.assert_array_equal(restored.compute_logits(step.inputs), original.compute_logits(step.inputs))
    assert losses[-1] < 0.9 * losses[0]


def test_sampling_by_residual_keeps_the_sums_of_gradients_and_weights(monkeypatch):
    monkeypatch.setattr(temporal, "MAX_TREE_ROWS", 10_000)
    rng = np.random.default_rng(0)
    row_count = 50_000
    offset = rng.normal(-1, 1, row_count)
    inputs = HistoryInputs(offset[:, None], [], np.zeros(row_count + 1, np.int64), np.empty((0, 1)))
    examples = Examples(inputs, (rng.random(row_count) < 0.1).astype(float), rng.uniform(1, 2, row_count), offset)
    sample = temporal.sample_by_residual(examples, seed=0)

    def sum_gradients(part):
        return part.weight @ (1 / (1 + np.exp(-part.offset)) - part.label)

    assert len(sample.label) == pytest.approx(10_000, rel=0.05)
    np.testing.assert_array_equal(sample.inputs.x[:, 0], sample.offset)
    assert sum_gradients(sample) == pytest.approx(sum_gradients(examples), rel=0.05)
    assert sample.weight.sum() == pytest.approx(examples.weight.sum(), rel=0.05)
