"""Stored runs and datasets of format 3 keep their results."""

import numpy as np
import polars as pl
import pytest

import influence
from tests.helpers.stored_runs import FORMAT_3_DIRECTORY


@pytest.mark.parametrize(
    ("name", "table_names"), [("repeats", ("actions", "users", "items")), ("graph", ("follows", "actions"))]
)
def test_run_keeps_its_probabilities(name, table_names):
    expected = pl.read_parquet(FORMAT_3_DIRECTORY / "probabilities.parquet").filter(run=name)
    tables = {table_name: FORMAT_3_DIRECTORY / f"{table_name}.parquet" for table_name in table_names}
    model = influence.load(FORMAT_3_DIRECTORY / "runs" / name)
    actual = model.predict(**tables, queries=expected.select("user", "item", "time"))
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-5)


def test_dataset_trains_the_run_that_its_tables_did():
    expected = influence.load(FORMAT_3_DIRECTORY / "runs" / "repeats")
    model = influence.fit(dataset=FORMAT_3_DIRECTORY / "datasets" / "repeats", epochs=2)
    assert model.run.manifest["data"] == expected.run.manifest["data"]
    assert model.options.repeats
