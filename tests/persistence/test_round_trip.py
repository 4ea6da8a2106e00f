"""Loading and saving changes no stored key, type or value."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

from influence.io.sealed_directory import SEAL_FILE_NAME
from influence.io.serialization import load_arrays
from influence.io.time_encoding import TimeEncoding
from influence.persistence.dataset_store import load_task, save_task
from influence.persistence.run_store import load_run, save_run
from influence.persistence.serializers import deserialize_time_encoding, serialize_time_encoding
from tests.helpers.scenario import DGL_MODELS
from tests.helpers.stored_runs import FORMAT_2_DIRECTORY, FORMAT_3_DIRECTORY

RUN_NAMES = sorted(path.name for path in (FORMAT_2_DIRECTORY / "runs").iterdir())


def list_stored(kind):
    return [path for root in (FORMAT_2_DIRECTORY, FORMAT_3_DIRECTORY) for path in sorted((root / kind).iterdir())]


def describe_path(path):
    return f"{path.parents[1].name}-{path.name}"


def describe_arrays(arrays):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}


def read_contents(path):
    """Return a file's contents in a form that does not depend on the version of the library that wrote it."""
    if path.name == SEAL_FILE_NAME:
        seal = json.loads(path.read_text())
        return seal["kind"], seal["format"]
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".parquet":
        frame = pl.read_parquet(path)
        return frame.schema, frame.rows()
    if path.suffix == ".npy":
        return describe_arrays({path.stem: np.load(path)})
    return describe_arrays(load_arrays(path) if path.suffix == ".npz" else load_file(path))


def read_all_files(directory):
    return {path.relative_to(directory): read_contents(path) for path in directory.rglob("*") if path.is_file()}


def select_keys(contents, template):
    """Return `contents` with only the keys that `template` has, at every level."""
    if not isinstance(template, dict):
        return contents
    return {key: select_keys(contents[key], value) for key, value in template.items()}


def assert_copy_is_whole(copy, original):
    """A copy of the current format is equal. One of an earlier format has further keys, and a new seal."""
    actual = read_all_files(copy)
    expected = read_all_files(original)
    if FORMAT_3_DIRECTORY not in original.parents:
        del expected[Path(SEAL_FILE_NAME)]
        actual = select_keys(actual, expected)
    assert actual == expected


@pytest.mark.parametrize("original", list_stored("runs"), ids=describe_path)
def test_saved_run_equals_loaded_run(original, tmp_path):
    save_run(load_run(original), tmp_path / "copy")
    assert_copy_is_whole(tmp_path / "copy", original)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_restored_model_returns_stored_state(name):
    if name in DGL_MODELS:
        pytest.importorskip("dgl")
    scorer = load_run(FORMAT_2_DIRECTORY / "runs" / name, device="cpu").main_model
    assert describe_arrays(scorer.model.get_state()) == describe_arrays(scorer.state)


@pytest.mark.parametrize("original", list_stored("datasets"), ids=describe_path)
def test_saved_dataset_equals_loaded_dataset(original, tmp_path):
    save_task(load_task(original, {}), tmp_path / "copy")
    assert_copy_is_whole(tmp_path / "copy", original)


def test_date_serials_is_stored_only_when_true():
    assert "date_serials" not in serialize_time_encoding(TimeEncoding())
    encoding = TimeEncoding(date_serials=True)
    assert deserialize_time_encoding(serialize_time_encoding(encoding)) == encoding
