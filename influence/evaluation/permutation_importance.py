"""Permutation importance: how much a model's AUC depends on each group of its tabular features."""

from dataclasses import replace

import numpy as np

from influence.evaluation.metrics import Ranking
from influence.features.history import HistoryInputs
from influence.models.base import Model
from influence.tasks.instances import Instances


def compute_permutation_importance(
    model: Model[HistoryInputs], inputs: HistoryInputs, instances: Instances
) -> dict[str, float]:
    """Measure the AUC that is lost when one feature group's values are replaced by those of random instances.

    The donor instances are drawn with replacement, in proportion to their weights, so that they represent the
    population and not the sample. All groups use the same donors.

    Args:
        model: A trained model.
        inputs: The features of `instances`. A group is the features that have the same `component`.
        instances: The labels and the weights.

    Returns:
        The decrease in weighted AUC by group name, largest first.
    """
    original_auc = Ranking(model.predict_logits(inputs), instances).compute_auc()
    draw_probability = instances.weight / instances.weight.sum()
    donor_rows = np.random.default_rng(0).choice(len(inputs), len(inputs), p=draw_probability)
    donor_values = inputs.x[donor_rows]
    auc_decreases = {}
    for component in dict.fromkeys(feature.component for feature in inputs.features):
        is_replaced = [feature.component == component for feature in inputs.features]
        permuted_inputs = replace(inputs, x=np.where(is_replaced, donor_values, inputs.x))
        permuted_auc = Ranking(model.predict_logits(permuted_inputs), instances).compute_auc()
        auc_decreases[component] = original_auc - permuted_auc
    return dict(sorted(auc_decreases.items(), key=lambda entry: -entry[1]))
