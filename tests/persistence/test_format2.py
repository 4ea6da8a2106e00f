"""Runs and datasets that commit 88d8323 wrote from simulated tables load and reproduce their stored results."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr

import influence
from tests.helpers.scenario import DGL_MODELS
from tests.helpers.stored_runs import FORMAT_2_DIRECTORY

PROBABILITIES = pl.read_parquet(FORMAT_2_DIRECTORY / "probabilities.parquet")
DATASETS = json.loads((FORMAT_2_DIRECTORY / "datasets.json").read_text())
TRAINING_END = 1_704_067_200 + 22 * 86_400


def read_log(name, truncated):
    tables = {path.stem: pl.read_parquet(path) for path in (FORMAT_2_DIRECTORY / "logs" / name).iterdir()}
    if truncated:
        tables["actions"] = tables["actions"].filter(pl.col("time") <= TRAINING_END)
    return tables


@pytest.mark.parametrize("name", PROBABILITIES["run"].unique().sort())
def test_run_gives_stored_probabilities_also_when_saved_again(name, tmp_path):
    if name in DGL_MODELS:
        pytest.importorskip("dgl")
    original = influence.load(FORMAT_2_DIRECTORY / "runs" / name)
    original.save(tmp_path / "copy")
    cases = PROBABILITIES.filter(run=name).partition_by("case", as_dict=True)
    for model in (original, influence.load(tmp_path / "copy")):
        assert model.evaluate() == json.loads((FORMAT_2_DIRECTORY / "runs" / name / "evaluation.json").read_text())
        for (case,), expected in cases.items():
            if model is not original and case != "short_horizon":  # that one case reads every stored part
                continue
            tables = read_log(expected["log"][0], truncated=case == "late_export")
            horizon = "1d" if case == "short_horizon" else None
            actual = model.predict(**tables, queries=expected.select("user", "item", "time"), horizon=horizon)
            assert expected["probability"].n_unique() > 2
            if case == "drift":  # later than one horizon after the run's data, only the ranking is guaranteed
                assert spearmanr(actual["probability"], expected["probability"]).statistic > 0.99
            else:
                np.testing.assert_allclose(actual["probability"], expected["probability"], rtol=1e-5, err_msg=case)


@pytest.mark.parametrize("name", ["temporal", "typed", "daily"])
def test_run_gives_stored_expected_adopters(name):
    expected = pl.read_parquet(FORMAT_2_DIRECTORY / "adopters.parquet").filter(run=name).sort("item")
    tables = read_log(expected["log"][0], truncated=True)
    actual = influence.load(FORMAT_2_DIRECTORY / "runs" / name).adopters(**tables).sort("item")
    np.testing.assert_allclose(actual["expected"], expected["expected"], rtol=1e-5)
    assert actual.select("item", "low", "high").equals(expected.select("item", "low", "high"))


@pytest.mark.parametrize("name", DATASETS)
def test_dataset_holds_stored_tables_and_instances(name):
    model = influence.fit(dataset=FORMAT_2_DIRECTORY / "datasets" / name, model="lr")
    assert model.run.manifest["data"] == DATASETS[name]["data"]
    assert model.run.manifest["sizes"] == DATASETS[name]["sizes"]
    assert model.evaluate()["auc"] == pytest.approx(DATASETS[name]["lr_auc"], abs=0.01)  # drift is estimated anew
