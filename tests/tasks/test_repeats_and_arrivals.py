"""Instances of repeats and of new users, checked against an enumeration of every (user, item, time)."""

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.reading import read_tables
from influence.options import Options
from influence.tasks.forecast import ForecastTask
from influence.tasks.instances import ARRIVAL_STRATA, UNCONDITIONAL_STRATA, Split, Stratum

USER_COUNT = 200
ITEM_COUNT = 16


@pytest.fixture(scope="module")
def task():
    """A task with repeats and no graph, in which the users table lists every user without a date."""
    actions = influence.simulate(USER_COUNT, 1500, ITEM_COUNT, seed=2, repeats=0.7).actions
    users = pl.DataFrame({"user": range(USER_COUNT), "age": np.arange(USER_COUNT) % 50})
    tables = read_tables(None, actions, users, repeats=True)
    return ForecastTask.from_tables(tables, Options(horizon="2d", repeats=True, max_instances=100_000))


def mark_pairs(tables, start, end):
    """Return bool [users, items]: whether the pair has an action in (start, end]."""
    activity = tables.activity
    is_marked = np.zeros((len(tables.users), len(tables.items)), bool)
    in_period = (activity.time > start) & (activity.time <= end)
    is_marked[activity.user[in_period], activity.item[in_period]] = True
    return is_marked


def test_labels_strata_and_weights_match_a_full_enumeration(task):
    true_counts = np.zeros((len(Stratum), 2))  # [stratum, label]; both strata of arrivals count as the first
    weighted_counts = np.zeros((len(Stratum), 2))
    for time in task.windows.time:
        has_acted = mark_pairs(task.tables, 0, time)
        labels = mark_pairs(task.tables, time, time + task.horizon)
        is_new_user = ~has_acted.any(1, keepdims=True)
        conditions = np.broadcast_arrays(is_new_user, ~has_acted.any(0), has_acted)
        strata = np.select(conditions, [Stratum.ANONYMOUS_ARRIVAL, Stratum.LAUNCH, Stratum.REPEAT], Stratum.UNEXPOSED)
        is_candidate = (has_acted | labels).any(1, keepdims=True) & (has_acted | labels).any(0)
        np.add.at(true_counts, (strata[is_candidate], labels[is_candidate].astype(int)), 1)

        instances = task.instances.take((task.instances.time == time) & (task.instances.split <= Split.GAP))
        pairs = (instances.user, instances.item)
        sampled_strata = np.minimum(instances.stratum, Stratum.ANONYMOUS_ARRIVAL)
        assert len(set(zip(*pairs, strict=True))) == len(instances.label)  # a pair counts once in a window
        assert is_candidate[pairs].all()
        assert (instances.label == labels[pairs]).all()
        assert (sampled_strata == strata[pairs]).all()
        np.add.at(weighted_counts, (sampled_strata, instances.label.astype(int)), instances.weight)
    assert true_counts[[Stratum.REPEAT, Stratum.ANONYMOUS_ARRIVAL]].min() > 300
    np.testing.assert_allclose(weighted_counts, true_counts, rtol=0.05)


def test_only_anonymous_arrivals_hide_their_user(task):
    instances = task.instances
    for stratum in (*ARRIVAL_STRATA, *UNCONDITIONAL_STRATA[::2]):
        is_hidden = instances.queries.user[instances.stratum == stratum] == -1
        assert set(is_hidden) == {stratum == Stratum.ANONYMOUS_ARRIVAL}
