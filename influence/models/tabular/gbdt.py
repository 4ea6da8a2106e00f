"""`gbdt`: boosted trees on history and neighborhood features."""

from typing import Any

import numpy as np

from influence.errors import StorageError
from influence.features.history import HistoryInputs
from influence.models.base import Examples, Model, State, Trainer
from influence.models.inputs import InputType
from influence.models.tabular.trees import compute_tree_logits, train_trees


class BoostedTreesModel(Model[HistoryInputs]):
    """Its state is the arrays of `train_trees`, plus `width`: the number of input features."""

    input_type = InputType.HISTORY
    parameter_overrides: dict[str, Any] | None = None  # replaces entries of `trees.LIGHTGBM_PARAMETERS`

    def fit(self, train: Examples[HistoryInputs], valid: Examples[HistoryInputs] | None, trainer: Trainer) -> None:
        stopping_rule = valid.replace_inputs(valid.inputs.x) if valid else len(self.trees["value"])
        train_matrix = train.replace_inputs(train.inputs.x)
        self.trees: State = train_trees(train_matrix, stopping_rule, self.options.seed, self.parameter_overrides)
        self.trees["width"] = np.array([train.inputs.x.shape[1]])

    def predict_logits(self, inputs: HistoryInputs) -> np.ndarray:
        expected_count = int(self.trees["width"][0])
        actual_count = inputs.x.shape[1]
        if actual_count != expected_count:
            raise StorageError(f"the trees were trained on {expected_count} features, not {actual_count}: train again")
        return compute_tree_logits(self.trees, inputs.x)

    def get_state(self) -> State:
        return self.trees

    def load_state(self, state: State) -> None:
        self.trees = state
