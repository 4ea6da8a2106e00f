"""Runs and datasets that release 0.1.0 wrote from simulated data load and reproduce their stored predictions."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.queries import Queries
from influence.features import plan
from influence.models.inputs import InputType
from influence.models.registry import MODEL_CLASSES
from tests.helpers.scenario import DGL_MODELS
from tests.helpers.stored_runs import FORMAT_1_DIRECTORY, FORMAT_1_TABLES


@pytest.mark.parametrize("name", [*MODEL_CLASSES, "default", "paper"])
def test_run_reproduces_stored_probabilities_before_and_after_saving(name, tmp_path):
    """`default` was trained without naming a model, with the hour of day and with components omitted."""
    if name in DGL_MODELS:
        pytest.importorskip("dgl")
    expected = pl.read_parquet(FORMAT_1_DIRECTORY / "answers.parquet")
    influence.load(FORMAT_1_DIRECTORY / name).save(tmp_path / "copy")
    for model in (influence.load(FORMAT_1_DIRECTORY / name), influence.load(tmp_path / "copy")):
        predictions = model.predict(*FORMAT_1_TABLES, queries=expected.select("user", "item", "time"))
        np.testing.assert_allclose(predictions["probability"], expected[name], rtol=1e-5)
        assert expected[name].n_unique() > 5
        assert 0 < model.evaluate()["auc"] < 1


def test_run_does_not_list_unlaunched_items():
    model = influence.load(FORMAT_1_DIRECTORY / "default")
    items = pl.read_parquet(FORMAT_1_TABLES[1]).select("item").unique()
    catalog = pl.concat([items, pl.DataFrame({"item": ["900"]}).cast(items.schema)])
    assert model.predict(*FORMAT_1_TABLES, catalog, top=100).equals(model.predict(*FORMAT_1_TABLES, top=100))
    assert model.adopters(*FORMAT_1_TABLES, item="900").is_empty()
    assert model.predict(*FORMAT_1_TABLES, item="900").is_empty()


def test_dataset_yields_stored_instances_and_embedding():
    run = influence.fit(dataset=FORMAT_1_DIRECTORY / "dataset", model="lr").run
    stored_run = influence.load(FORMAT_1_DIRECTORY / "gat").run
    assert run.manifest["data"] == stored_run.manifest["data"]
    np.testing.assert_array_equal(
        run.input_builder.node_features.embedding, stored_run.input_builder.node_features.embedding
    )


def test_saved_run_records_model_name_and_feature_plan(tmp_path):
    influence.load(FORMAT_1_DIRECTORY / "default").save(tmp_path / "run")
    metadata = json.loads((tmp_path / "run/run.json").read_text())
    assert metadata["model"]["options"]["model"] == "temporal"
    assert metadata["plan"]["groups"]["two-hop"] == 1
    assert metadata["plan"]["columns"][:2] == ["user.adoptions", "user.within_sixteenth"]


@pytest.mark.parametrize(
    ("modify_group", "message"),
    [
        (lambda group: replace(group, version=99), "version 1 of the features 'user'"),
        (lambda group: replace(group, columns=dict(reversed(group.columns.items()))), "other columns"),
    ],
)
def test_load_rejects_run_whose_feature_group_changed(modify_group, message, tmp_path, monkeypatch):
    influence.load(FORMAT_1_DIRECTORY / "default").save(tmp_path / "run")
    monkeypatch.setattr(plan, "FEATURE_GROUPS", [modify_group(plan.FEATURE_GROUPS[0]), *plan.FEATURE_GROUPS[1:]])
    with pytest.raises(influence.InputError, match=message):
        influence.load(tmp_path / "run")


def test_gbdt_rejects_wrong_feature_count():
    model = influence.load(FORMAT_1_DIRECTORY / "gbdt")
    inputs = model.run.input_builder.build_inputs(
        InputType.HISTORY, model.read(*FORMAT_1_TABLES), Queries.from_arrays(np.arange(3), 0, model.run.end_time)
    )
    with pytest.raises(influence.InputError, match="trained on 105 features, not 87"):
        model.run.main_model.model.predict_logits(inputs.drop_components(["user"]))


def test_run_ignores_action_types_and_values():
    expected = pl.read_parquet(FORMAT_1_DIRECTORY / "answers.parquet")
    (follows, actions, users) = map(pl.read_parquet, FORMAT_1_TABLES)
    actions = actions.with_columns(action=pl.int_range(pl.len()) % 2, value=pl.lit("high")).rename({"user": "who"})
    model = influence.load(FORMAT_1_DIRECTORY / "temporal")
    tables = model.read(follows, actions, users, column={"actions.user": "who"})
    np.testing.assert_allclose(
        model.predict(tables, queries=expected[:, :3])["probability"], expected["temporal"], rtol=1e-5
    )
