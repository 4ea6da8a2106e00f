"""Train the cascade size model, which forecasts how many users adopt an item within the horizon."""

from functools import partial

import numpy as np

from influence.models.base import Examples, State, Trainer, TrainingDefaults, flatten_states
from influence.models.tabular.cascade_size import build_cascade_size_inputs, fit_dispersion
from influence.models.tabular.gated_learner import GatedLearner, create_initial_weights
from influence.models.tabular.trees import compute_tree_logits, train_trees
from influence.tasks.base import Task

VALIDATION_FRACTION = 0.2  # the latest rows, used for early stopping and to estimate the dispersion
TREE_PARAMETERS = {
    "objective": "poisson",
    "learning_rate": 0.16,
    "num_iterations": 200,
    "early_stopping_round": 30,
    "num_leaves": 12,
    "feature_fraction": 0.5,
    "extra_trees": True,
}
BATCH_SIZE = 256
LEARNING_RATE = 4e-3
WEIGHT_DECAY_PER_EPOCH = 0.06  # A small sample is repeated more often, so it needs more regularization.
TRAINING_STEPS = 1200


def fit_cascade_size_model(task: Task, trainer: Trainer) -> State:
    """Return the state of a `CascadeSizeModel`, trained on the forecast times of all the task's splits."""
    assert task.tables is not None and task.feature_plan is not None
    seed = task.options.seed
    items, times, adopter_counts = task.sample_cascades()
    x = build_cascade_size_inputs(task.tables, items, times, task.feature_plan)
    labels = adopter_counts.astype(np.float32)
    log_baseline = x[:, -1].copy()
    examples = Examples(x, labels, np.ones_like(labels), log_baseline)

    train_count = int(len(times) * (1 - VALIDATION_FRACTION))
    train = Examples(*(column[:train_count] for column in examples))
    valid = Examples(*(column[train_count:] for column in examples))
    validated_trees = train_trees(train, valid, seed, TREE_PARAMETERS)
    valid_mean = np.exp(valid.offset + compute_tree_logits(validated_trees, valid.inputs))
    dispersion = fit_dispersion(valid_mean, valid.label)

    trees = train_trees(examples, len(validated_trees["value"]), seed, TREE_PARAMETERS)
    epochs = int(np.clip(TRAINING_STEPS * BATCH_SIZE // len(x), 1, 30))
    build_learner = partial(GatedLearner, create_initial_weights(x, seed), is_poisson=True)
    defaults = TrainingDefaults(BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY_PER_EPOCH * epochs)
    weights, _ = trainer.fit_learner(build_learner, defaults, examples, epochs)
    return flatten_states(trees=trees, network=weights) | {"dispersion": np.array([dispersion])}
