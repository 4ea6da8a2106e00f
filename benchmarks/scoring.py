"""Scoring a million exposed pairs. The first two rows run the same trees on the same precomputed features.

The third adds the default model's network. Those three are timed on an even sample of the pairs, in the order of a
list. The last is `predict` on every exposed pair, with features, calibration, ranking and writing the file.

A (user, item) pair is exposed if a followee of the user has adopted the item and the user has not.

This is a stage of `python -m benchmarks`. Each function in `IMPLEMENTATIONS` takes the directory of the public data
(None for simulated data) and returns its metrics by name. Its second argument is the directory of a trained run.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import influence
from benchmarks.boosters import convert_to_booster
from benchmarks.ego_work import measure_min_seconds
from benchmarks.trained import BenchmarkData
from influence import runtime
from influence.inference.predictor import QUERY_CHUNK_SIZE, Predictor
from influence.models.base import extract_state
from influence.models.tabular.trees import compute_tree_logits
from influence.persistence.run import CalibratedModel

TOLERANCE = 1e-4  # of a logit: we sum the leaves in float32, and LightGBM in float64


def _load_model_and_inputs(data_directory: Path | None, run: Path) -> tuple[CalibratedModel, Any]:
    """Return the run's model and its inputs for one chunk of `predict`, sampled evenly from the exposed pairs."""
    model = influence.load(run, device="cpu")
    tables = BenchmarkData.load(data_directory).read_training_tables(model)
    scorer = model.run.main_model
    candidates = Predictor(model.run, tables).build_candidates(int(tables.log.time[-1]))
    pairs = np.concatenate(list(candidates.iterate_exposed_pairs()))
    sample = pairs[np.linspace(0, len(pairs) - 1, min(QUERY_CHUNK_SIZE, len(pairs))).astype(np.int64)]
    return scorer, model.run.input_builder.build_inputs(scorer.model.input_type, tables, candidates.to_queries(sample))


def _compute_throughput(seconds: float, pairs: int) -> dict[str, float]:
    """Return the throughput metrics. `seconds` in the result is scaled to one million pairs."""
    return {"seconds": seconds / pairs * 1e6, "per_second": pairs / seconds, "pairs": pairs}


def _measure_scoring(score: Callable[[Any], np.ndarray], inputs: Any) -> dict[str, float]:
    return _compute_throughput(measure_min_seconds(lambda: score(inputs), 1.5), len(inputs))


def measure_trees(data_directory: Path | None, run: Path) -> dict[str, float]:
    scorer, inputs = _load_model_and_inputs(data_directory, run)
    arrays = extract_state(scorer.state, "trees")
    sizes = {"trees": len(arrays["value"]), "features": inputs.x.shape[1]}
    return _measure_scoring(lambda x: compute_tree_logits(arrays, x), inputs.x) | sizes


def measure_lightgbm(data_directory: Path | None, run: Path) -> dict[str, float]:
    scorer, inputs = _load_model_and_inputs(data_directory, run)
    arrays = extract_state(scorer.state, "trees")
    booster = convert_to_booster(arrays)

    def predict_logits(x: np.ndarray) -> np.ndarray:
        return booster.predict(x, raw_score=True, num_threads=runtime.get_thread_count())

    difference = np.abs(predict_logits(inputs.x) - compute_tree_logits(arrays, inputs.x)).max()
    if not difference <= TOLERANCE:
        raise SystemExit(f"LightGBM's logits differ from ours by up to {difference:.3g}")
    return _measure_scoring(predict_logits, inputs.x) | {"largest_difference": difference}


def measure_whole_model(data_directory: Path | None, run: Path) -> dict[str, float]:
    scorer, inputs = _load_model_and_inputs(data_directory, run)
    return _measure_scoring(scorer.model.predict_logits, inputs)


def measure_end_to_end(data_directory: Path | None, run: Path) -> dict[str, float]:
    model = influence.load(run, device="cpu")
    tables = BenchmarkData.load(data_directory).read_training_tables(model)
    query = model.predict(tables, item=tables.items.ids[0], top=1).select("user", "item", "time")
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "scores.csv")
        start_time = time.perf_counter()
        model.predict(tables, among="exposed", out=output_path)
        seconds = time.perf_counter() - start_time
        pairs = pl.scan_csv(output_path).select(pl.len()).collect().item()
    return _compute_throughput(seconds, pairs) | {
        "one_query_ms": 1000 * measure_min_seconds(lambda: model.predict(tables, queries=query), 0.5)
    }


IMPLEMENTATIONS = {
    "influence: trees": measure_trees,
    "LightGBM: trees": measure_lightgbm,
    "influence: whole model": measure_whole_model,
    "influence: whole path": measure_end_to_end,
}
