"""`temporal`, the default model: a gated network plus boosted trees fitted to its residuals.

Both read history features, which summarize the log and the graph up to the forecast time. The logit is their sum.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
from scipy.special import expit

from influence.errors import OptionError
from influence.features.history import HistoryInputs
from influence.features.plan import FEATURE_GROUPS
from influence.models.base import Examples, Model, State, Trainer, TrainingDefaults, extract_state, flatten_states
from influence.models.inputs import InputType
from influence.models.kernels.gated import compute_gated_logits, validate_feature_count
from influence.models.tabular.gated_learner import GatedLearner, create_initial_weights
from influence.models.tabular.gbdt import BoostedTreesModel
from influence.options import NetworkOptions, OptionGroup, Options, TemporalOptions

# For trees that start from the network's logits.
RESIDUAL_TREE_PARAMETERS = {
    "learning_rate": 0.12,
    "num_iterations": 40,
    "early_stopping_round": 6,
    "max_bin": 31,
    "bin_construct_sample_cnt": 20_000,
}
MAX_TREE_ROWS = 50_000
DEFAULT_DROPOUT = 0.1
MIN_STEPS_PER_EPOCH = 128
# What `omit` can remove: either learner, or a group of features.
COMPONENTS = ("trees", "net", "followee-tastes", *(group.name for group in FEATURE_GROUPS))


class TemporalModel(Model[HistoryInputs]):
    input_type = InputType.HISTORY
    option_groups: ClassVar[tuple[type[OptionGroup], ...]] = (TemporalOptions,)

    def __init__(self, options: Options, device: str = "cpu") -> None:
        super().__init__(options, device)
        if set(options.omit) - set(COMPONENTS) or {"trees", "net"} <= set(options.omit):
            raise OptionError(
                f"`omit` is {', '.join(options.omit)}: give some of {', '.join(COMPONENTS)}, keeping trees or net"
            )
        self.trees = None if "trees" in options.omit else BoostedTreesModel(options)
        self.weights: State = {}  # of the network
        self.torch_scorer: Callable[[np.ndarray], np.ndarray] | None = None  # set only on a GPU
        self.epochs = 0

    def _set_network_weights(self, weights: State) -> None:
        """Store `weights`. On a CPU the kernel reads them without torch, whose import outlasts most predictions."""
        self.weights = weights
        self.torch_scorer = None
        if weights and self.device != "cpu":
            from influence.models.tabular.gated import make_torch_scorer

            self.torch_scorer = make_torch_scorer(weights, self.device)

    def fit(self, train: Examples[HistoryInputs], valid: Examples[HistoryInputs] | None, trainer: Trainer) -> None:
        """Train the network and then the trees. A refit starts anew, with as many epochs and trees as the fit."""
        train = train.replace_inputs(train.inputs.drop_components(self.options.omit))
        valid = valid.replace_inputs(valid.inputs.drop_components(self.options.omit)) if valid else None
        if "net" in self.options.omit:
            assert self.trees is not None
            self.trees.fit(train, valid, trainer)
            return
        self.epochs = self._train_network(train, _get_matrix_examples(valid) if valid else self.epochs, trainer)
        if self.trees:
            self.trees.parameter_overrides = RESIDUAL_TREE_PARAMETERS
            residual_examples = sample_by_residual(self._add_network_offsets(train), self.options.seed)
            self.trees.fit(residual_examples, self._add_network_offsets(valid) if valid else None, trainer)

    def _train_network(self, train: Examples[HistoryInputs], stopping_rule: Examples | int, trainer: Trainer) -> int:
        """Set the network's weights by `Trainer.fit_learner`, and return the number of epochs that produced them."""
        dropout = DEFAULT_DROPOUT if self.options.dropout is None else self.options.dropout
        weights, epoch_count = trainer.fit_learner(
            partial(GatedLearner, create_initial_weights(train.inputs.x, self.options.seed), dropout=dropout),
            _choose_training_defaults(len(train.label)),
            _get_matrix_examples(train),
            stopping_rule,
        )
        self._set_network_weights(weights)
        return epoch_count

    def _add_network_offsets(self, examples: Examples[HistoryInputs]) -> Examples[HistoryInputs]:
        return examples._replace(offset=examples.offset + self._compute_network_logits(examples.inputs))

    def _compute_network_logits(self, inputs: HistoryInputs) -> np.ndarray:
        validate_feature_count(self.weights, inputs.x)
        return self.torch_scorer(inputs.x) if self.torch_scorer else compute_gated_logits(self.weights, inputs.x)

    def predict_logits(self, inputs: HistoryInputs) -> np.ndarray:
        inputs = inputs.drop_components(self.options.omit)
        logits = [self.trees.predict_logits(inputs)] if self.trees else []
        if self.weights:
            logits.append(self._compute_network_logits(inputs))
        return np.sum(logits, 0)

    def get_state(self) -> State:
        trees = self.trees.get_state() if self.trees else {}
        return flatten_states(trees=trees, network=self.weights) | {"epochs": np.array([self.epochs])}

    def load_state(self, state: State) -> None:
        self.epochs = state["epochs"].item()
        self._set_network_weights(extract_state(state, "network"))
        if self.trees:
            self.trees.load_state(extract_state(state, "trees"))


class NoGraphModel(TemporalModel):
    """`no-graph`: the same learner without graph features. The difference in metrics is what the graph adds."""

    input_type = InputType.HISTORY_WITHOUT_GRAPH
    option_groups = (NetworkOptions,)


def sample_by_residual(examples: Examples[HistoryInputs], seed: int) -> Examples[HistoryInputs]:
    """Keep about `MAX_TREE_ROWS` examples at most, each with a probability proportional to its absolute gradient.

    The weights are divided by that probability, so sums of gradients and Hessians stay unbiased.
    """
    if len(examples.label) <= MAX_TREE_ROWS:
        return examples
    gradients = examples.weight * np.abs(examples.label - expit(examples.offset)) + 1e-12
    probability = np.minimum(gradients * (MAX_TREE_ROWS / gradients.sum()), 1)
    rows = np.flatnonzero(np.random.default_rng([seed, 11]).random(len(probability)) < probability)
    weight = examples.weight[rows] / probability[rows]
    return Examples(examples.inputs.take(rows), examples.label[rows], weight, examples.offset[rows])


def _choose_training_defaults(row_count: int) -> TrainingDefaults:
    batch_size = int(np.clip(row_count // MIN_STEPS_PER_EPOCH, 64, 1536))
    return TrainingDefaults(batch_size, 7e-3 if batch_size >= 1024 else 4e-3, weight_decay=0.1)


def _get_matrix_examples(examples: Examples[HistoryInputs]) -> Examples[np.ndarray]:
    return examples.replace_inputs(np.ascontiguousarray(examples.inputs.x))
