"""Each optional input lowers the test loss on simulated data where it carries signal, and has no effect otherwise."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from influence.data.exposure import count_active_followees
from influence.data.reading import read_tables
from influence.data.simulate import simulate
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from influence.models.base import Examples
from influence.models.tabular.trees import compute_tree_logits, train_trees
from influence.options import Options
from influence.tasks.instances import ARRIVAL_STRATA, Split
from influence.tasks.registry import build_task

OPTIONS = Options.from_arguments({"horizon": "1d", "max_instances": 30_000, "model": "gbdt"})
INFLUENCE_ONLY = {"influence": 3, "homophily": 0, "variety": 0}
# For each input, the simulator parameters with which it carries signal, and those with which it is present as noise.
CASES = {
    "action types": ({"browsing": 0.8}, {"browsing": 0}),
    "values": (INFLUENCE_ONLY | {"ratings": 1}, INFLUENCE_ONLY | {"ratings": 0}),
    "edge end times": (INFLUENCE_ONLY | {"unfollowing": 0.9}, {"influence": 0, "homophily": 0, "unfollowing": 0.9}),
    "dated attributes": ({"pausing": 1}, {"pausing": 0}),
    "users": ({"variety": 2, "attributes": True}, {"variety": 0, "homophily": 0, "attributes": True}),
    "items": ({"homophily": 3, "influence": 0, "attributes": True}, {"homophily": 0, "attributes": True}),
}


def compute_loss_reduction(input_name, simulator_parameters):
    """Return 1 - (test loss with the input) / (test loss without it), on the same instances."""
    item_count = 150 if input_name == "items" else 50
    simulation = simulate(2000, 12_000, item_count, seed=2, **simulator_parameters)
    adoptions = simulation.actions
    target_actions = []
    if "action" in simulation.actions:
        adoptions = simulation.actions.filter(action="adopt")
        target_actions = ["adopt"]
    users = simulation.users
    items = None
    if input_name == "items":
        users = None
        items = simulation.items.drop("appeal").filter(pl.col("item").is_in(adoptions["item"].implode()))

    minimal_tables = read_tables(simulation.follows[:, :2], adoptions.select("user", "item", "time"))
    full_tables = read_tables(simulation.follows, simulation.actions, users, items, action=target_actions)
    assert full_tables.users.ids.equals(minimal_tables.users.ids)
    assert full_tables.items.ids.equals(minimal_tables.items.ids)
    task = build_task(minimal_tables, OPTIONS)
    return 1 - compute_test_loss(task, full_tables) / compute_test_loss(task, minimal_tables)


def compute_test_loss(task, tables):
    """Return the test log loss of boosted trees trained on the instances of `task` with features from `tables`."""
    instances = task.instances.take(~task.instances.is_in_strata(*ARRIVAL_STRATA))
    plan = FeaturePlan.from_tables(tables, task.windows.horizon)

    # Boosting starts from the log odds of the exposed and of the unexposed instances, according to `tables`.
    exposure_group = (count_active_followees(tables, instances.queries) > 0).astype(int)
    positive_weight = np.bincount(exposure_group, instances.weight * instances.label)
    negative_weight = np.bincount(exposure_group, instances.weight * ~instances.label)
    offset = instances.offset + np.log(positive_weight / negative_weight)[exposure_group]

    def build_examples(split):
        rows = instances.get_split_rows(split)
        features = build_history_inputs(tables, instances.queries.take(rows), plan).x
        return Examples(features, instances.label[rows], np.ones(len(rows)), offset[rows])

    trees = train_trees(build_examples(Split.TRAIN), build_examples(Split.VALID), 0)
    test_examples = build_examples(Split.TEST)
    logits = compute_tree_logits(trees, test_examples.inputs) + test_examples.offset
    return log_loss(test_examples.label, expit(logits))


@pytest.mark.parametrize("input_name", CASES)
def test_an_input_with_signal_lowers_the_loss(input_name):
    signal_parameters, _ = CASES[input_name]
    assert compute_loss_reduction(input_name, signal_parameters) > 0.015


@pytest.mark.parametrize("input_name", CASES)
def test_an_input_without_signal_does_not_change_the_loss(input_name):
    _, noise_parameters = CASES[input_name]
    assert abs(compute_loss_reduction(input_name, noise_parameters)) < 0.015
