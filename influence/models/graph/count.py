"""The `count` baseline: the number of active followees. Calibration converts its score to a probability.

A followee is a user whom another user follows, and is active if they have adopted the item by the query's time.
"""

from typing import ClassVar

import numpy as np

from influence.data.exposure import count_active_followees
from influence.models.base import Examples, Model, State, Trainer
from influence.models.inputs import GraphInputs, InputType
from influence.options import OptionGroup
from influence.preprocessing.ego import EgoInputs, compute_neighborhood_statistics


class RuleModel(Model[GraphInputs]):
    """A model on the whole graph that has no parameters to fit or store."""

    input_type = InputType.GRAPH
    option_groups: ClassVar[tuple[type[OptionGroup], ...]] = ()

    def fit(self, train: Examples[GraphInputs], valid: Examples[GraphInputs] | None, trainer: Trainer) -> None:
        pass

    def get_state(self) -> State:
        return {}

    def load_state(self, state: State) -> None:
        pass


class CountModel(RuleModel):
    """Scores a query as log(1 + active followees), without the followee that the query masks, if any."""

    def predict_logits(self, inputs: GraphInputs | EgoInputs) -> np.ndarray:
        if isinstance(inputs, EgoInputs):
            return np.log1p(compute_neighborhood_statistics(inputs.egos)[:, 0])
        active_count = count_active_followees(inputs.tables, inputs.queries)
        masked_count = np.where(inputs.queries.masked_followee >= 0, 1, 0).astype(active_count.dtype)
        return np.log1p(active_count - masked_count)
