"""The models `temporal` and `no-graph` of format 1. Their weights cannot be converted, so they have their own class."""

import numpy as np

from influence.features.history import HistoryInputs
from influence.models.base import Examples, Model, State, Trainer, extract_state, flatten_states
from influence.models.inputs import InputType
from influence.models.kernels.gated import validate_feature_count
from influence.models.tabular.gbdt import BoostedTreesModel
from influence.options import Options


class AttentionModel(Model[HistoryInputs]):
    """The mean of the logits of an attention network and of boosted trees, which were trained independently."""

    def __init__(self, options: Options, device: str = "cpu") -> None:
        super().__init__(options, device)
        self.input_type = (
            InputType.HISTORY_WITHOUT_GRAPH if options.model == "no-graph" else InputType.HISTORY_AND_FOLLOWEES
        )
        self.trees = None if "trees" in options.omit else BoostedTreesModel(options)

    def fit(self, train: Examples[HistoryInputs], valid: Examples[HistoryInputs] | None, trainer: Trainer) -> None:
        raise NotImplementedError("a model of format 1 can be restored, but not trained")

    def predict_logits(self, inputs: HistoryInputs) -> np.ndarray:
        inputs = inputs.drop_components(self.options.omit)
        logits = [self.trees.predict_logits(inputs)] if self.trees else []
        validate_feature_count(self.weights, inputs.x)
        logits.append(self._score_with_network(inputs))
        return np.mean(logits, 0)

    def get_state(self) -> State:
        trees = self.trees.get_state() if self.trees else {}
        return flatten_states(trees=trees, network=self.weights) | {"epochs": self.epochs}

    def load_state(self, state: State) -> None:
        from influence.persistence.migrations.attention_network import create_scoring_function  # It imports torch.

        self.epochs = state["epochs"]
        self.weights = extract_state(state, "network")
        self._score_with_network = create_scoring_function(self.weights, self.device)
        if self.trees:
            self.trees.load_state(extract_state(state, "trees"))


def create_attention_model(options: Options, device: str) -> Model:
    """Return an `AttentionModel` on `device`, into which a stored state can be restored."""
    return AttentionModel(options, device)
