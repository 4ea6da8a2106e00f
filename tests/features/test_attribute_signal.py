"""Each attribute type improves forecasts for new users and items if it carries signal, and costs nothing otherwise.

In the simulated world each user and item has one of four topics, and users mostly adopt items of their own topic.
"""

import logging
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from scipy.stats import rankdata
from sklearn.metrics import log_loss, roc_auc_score

from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.features.encodings import fit_attribute_encodings
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from influence.models.base import Examples
from influence.models.registry import create_model
from influence.options import Options
from influence.tasks.instances import Split
from influence.tasks.registry import build_task

OPTIONS = Options.from_arguments({"horizon": "1d", "max_instances": 12_000, "model": "gbdt"})
TOPIC_COUNT = 4
COUNTS = {"user": 800, "item": 400}
NEW_COUNT = 60  # the last users and items, which have no actions
END = START + 40 * DAY
TYPES = ("text", "tags", "vector", "category", "date")


def get_topics(indices):
    return np.asarray(indices) % TOPIC_COUNT


@cache
def simulate_log():
    """Return random edges, which carry no signal, and the actions. Each item is adopted for a few days."""
    rng = np.random.default_rng(0)
    user_count, item_count = (count - NEW_COUNT for count in COUNTS.values())
    follows = pl.DataFrame({"follower": np.arange(3 * user_count) // 3})
    follows = follows.with_columns(followee=rng.integers(user_count, size=len(follows)))
    user, item = np.divmod(np.arange(user_count * item_count), item_count)
    time = rng.integers(START, END, item_count)[item] + rng.exponential(DAY, len(item)).astype(int)
    is_adopted = rng.random(len(item)) < np.where(get_topics(user) == get_topics(item), 0.08, 0.002)
    return follows, pl.DataFrame({"user": user, "item": item, "time": time}).filter(is_adopted & (time <= END))


def generate_cell(attribute_type, topic, rng):
    """Return a noisy value of `topic`."""
    if attribute_type == "text":
        words = [f"topic{topic}word{number}" for number in rng.zipf(1.7, 3)]
        return " ".join(words + [f"word{number}" for number in rng.zipf(1.3, 3)])
    if attribute_type == "tags":
        return f"{topic}-{rng.zipf(2)}|{topic}-{rng.zipf(2)}|other{rng.integers(30)}"
    if attribute_type == "vector":
        return str((np.eye(12)[topic] + rng.normal(0, 0.25, 12)).round(3).tolist())
    if attribute_type == "category":
        return f"c{topic}-{rng.integers(12)}"
    return str(np.datetime64("1960-01-01") + int(3650 * (topic + rng.random())))


def build_attributes(entity, attribute_types, has_signal):
    rng = np.random.default_rng(COUNTS[entity])
    ids = np.arange(COUNTS[entity])
    columns = {entity: ids}
    for attribute_type in attribute_types:
        topics = get_topics(ids if has_signal else rng.permutation(ids))
        columns[attribute_type] = [generate_cell(attribute_type, topic, rng) for topic in topics]
    return pl.DataFrame(columns)


def read_attribute_tables(attribute_types, has_signal):
    return read_tables(*simulate_log(), *(build_attributes(entity, attribute_types, has_signal) for entity in COUNTS))


@cache
def get_task():
    return build_task(read_attribute_tables((), False), OPTIONS)


@cache
def evaluate_attributes(attribute_types, has_signal):
    """Train on the same instances with these attributes. Return the test loss, and the AUCs of new users and items."""
    instances = get_task().instances
    tables = read_attribute_tables(attribute_types, has_signal)
    plan = FeaturePlan.from_tables(tables, get_task().horizon)
    for entity in COUNTS:
        encodings = plan.settings.get_attribute_encodings(entity)
        assert [encoding["type"] for encoding in encodings.values()] == sorted(attribute_types)

    def build_examples(*splits):
        rows = np.flatnonzero(np.isin(instances.split, splits))
        inputs = build_history_inputs(tables, instances.queries.take(rows), plan)
        offset = get_task().compute_offsets(rows, instances.get_split_rows(Split.TRAIN))
        return Examples(inputs, instances.label[rows], np.ones(len(rows)), offset)

    model = create_model(OPTIONS, "cpu")
    model.fit(build_examples(Split.TRAIN), build_examples(Split.VALID), None)

    def measure_topic_auc(user_ids, item_ids):
        """Return the AUC with which the users' ranks for an item identify those of its topic."""
        user, item = (ids.ravel() for ids in np.meshgrid(user_ids, item_ids))
        queries = Queries.from_arrays(
            tables.users.get_indices(pl.Series(user).cast(str)),
            tables.items.get_indices(pl.Series(item).cast(str)),
            END * 10**6,
        )
        logits = model.predict_logits(build_history_inputs(tables, queries, plan)).reshape(len(item_ids), -1)
        return roc_auc_score(get_topics(user) == get_topics(item), rankdata(logits, axis=1).ravel())

    new_users, new_items = (np.arange(count - NEW_COUNT, count) for count in COUNTS.values())
    recent_items = simulate_log()[1].filter(pl.col("time") > END - DAY)["item"].unique()
    test_examples = build_examples(Split.TEST, Split.CALIBRATION)
    return {
        "loss": log_loss(test_examples.label, expit(model.predict_logits(test_examples.inputs) + test_examples.offset)),
        "new users": measure_topic_auc(new_users, recent_items),
        "new items": measure_topic_auc(np.arange(60), new_items),
    }


@pytest.mark.parametrize("attribute_type", TYPES)
def test_attribute_with_signal_lowers_the_loss_and_ranks_new_users_and_items(attribute_type):
    baseline = evaluate_attributes((), False)
    result = evaluate_attributes((attribute_type,), True)
    assert result["loss"] < 0.985 * baseline["loss"]
    for name in ("new users", "new items"):
        assert baseline[name] == pytest.approx(0.5, abs=0.02)
        assert result[name] > 0.6


def test_attributes_without_signal_do_not_raise_the_loss():
    assert evaluate_attributes(TYPES, False)["loss"] < 1.015 * evaluate_attributes((), False)["loss"]


def test_screening_drops_unrelated_vectors_and_keeps_those_that_predict_only_popularity(caplog):
    follows, actions = simulate_log()
    rng = np.random.default_rng(0)
    items = build_attributes("item", ("text", "tags", "vector"), has_signal=False)
    appeal = rng.normal(size=len(items))
    items = items.with_columns(appeal=pl.Series([f"[{value}, {rng.normal()}]" for value in appeal]))
    actions = actions.filter(rng.random(len(actions)) < expit(appeal[actions["item"]]))
    with caplog.at_level(logging.INFO, "influence"):
        encodings = fit_attribute_encodings(read_tables(follows, actions, items=items), "item")
    assert [name for name, encoding in encodings.items() if "arrays" in encoding] == ["appeal"]
    assert "'appeal' (vector), 'tags' (tags, unrelated to the actions)" in caplog.text
