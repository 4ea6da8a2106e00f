"""Gradient-boosted trees. LightGBM trains them; they are stored as numpy arrays and scored by a compiled kernel."""

from typing import Any

import numpy as np

from influence.kernels import kernel
from influence.models.base import Examples, State
from influence.runtime import get_thread_count, run_in_parallel, shorten_openmp_waits, track_progress

MAX_LEAVES = 24
BLOCK_ROWS = 128  # rows that the kernel scores together
EARLY_STOPPING_FACTOR = 2.4  # By default, training stops after this / learning rate trees without improvement.
LIGHTGBM_PARAMETERS: dict[str, Any] = {
    "objective": "binary",
    "num_iterations": 400,
    "learning_rate": 0.08,
    "max_depth": 6,
    "num_leaves": MAX_LEAVES,
    "feature_fraction": 0.3,
    "lambda_l2": 50,
    "max_delta_step": 2,
    "max_bin": 63,
    "bin_construct_sample_cnt": 50_000,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


def train_trees(
    train: Examples, stopping_rule: Examples | int, seed: int, parameter_overrides: dict[str, Any] | None = None
) -> State:
    """Train boosted trees.

    Args:
        train: Examples whose `inputs` is a float32 matrix. The offsets are the initial scores.
        stopping_rule: Validation examples for early stopping, or a fixed number of trees.
        seed: The seed of LightGBM's sampling.
        parameter_overrides: Replaces entries of `LIGHTGBM_PARAMETERS`.

    Returns:
        The arrays of `convert_booster_to_arrays`.
    """
    import lightgbm

    shorten_openmp_waits()

    def create_dataset(examples: Examples, reference: Any = None) -> Any:
        x, label, weight, offset = examples
        return lightgbm.Dataset(x, label, reference=reference, weight=weight, init_score=offset)

    parameters = LIGHTGBM_PARAMETERS | (parameter_overrides or {})
    parameters["seed"] = seed
    parameters["num_threads"] = get_thread_count()
    parameters["min_data_in_leaf"] = int(np.clip(len(train.label) // 200, 10, 100))
    max_tree_count = parameters.pop("num_iterations")
    stopping_rounds = parameters.pop("early_stopping_round", round(EARLY_STOPPING_FACTOR / parameters["learning_rate"]))
    train_set = create_dataset(train)
    valid_sets = []
    callbacks = []
    if isinstance(stopping_rule, int):
        max_tree_count = stopping_rule
    else:
        valid_sets.append(create_dataset(stopping_rule, train_set))
        callbacks.append(lightgbm.early_stopping(stopping_rounds, verbose=False))
    progress = track_progress(range(max_tree_count), "trees")
    callbacks.insert(0, lambda _: next(progress))
    booster = lightgbm.train(parameters, train_set, max_tree_count, valid_sets=valid_sets, callbacks=callbacks)
    return convert_booster_to_arrays(booster)


def convert_booster_to_arrays(booster: Any) -> State:
    """Encode each tree as a sequence of splits.

    All rows start in leaf 0. Split s moves the rows of leaf `leaf[tree, s]` with x[`feature[tree, s]`] >
    `threshold[tree, s]` to leaf s + 1. A row's score is `value[tree, final leaf]`. Unused splits have an infinite
    threshold.
    """
    trees = booster.dump_model()["tree_info"]
    split_shape = (len(trees), MAX_LEAVES - 1)
    leaf = np.zeros(split_shape, np.int32)
    feature = np.zeros(split_shape, np.int32)
    threshold = np.full(split_shape, np.inf)
    value = np.zeros((len(trees), MAX_LEAVES), np.float32)
    for tree, info in enumerate(trees):
        stack = [(info["tree_structure"], 0)]
        split = 0
        while stack:
            node, leaf_index = stack.pop()
            if "leaf_value" in node:
                value[tree, leaf_index] = node["leaf_value"]
                continue
            leaf[tree, split] = leaf_index
            feature[tree, split] = node["split_feature"]
            threshold[tree, split] = node["threshold"]
            split += 1
            stack += [(node["left_child"], leaf_index), (node["right_child"], split)]
    # Round down to float32, so that every float32 input compares as it does with the float64 threshold.
    rounded = threshold.astype(np.float32)
    rounded = np.where(rounded > threshold, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return {"leaf": leaf, "feature": feature, "threshold": rounded, "value": value}


def compute_tree_logits(trees: State, x: np.ndarray) -> np.ndarray:
    """Return the sum of the trees' values for each row of `x`, float32 [rows]."""
    logits = np.zeros(len(x), np.float32)
    feature = trees["feature"].clip(0, x.shape[1] - 1)  # The kernel checks no bounds.
    arrays = (trees["leaf"], feature, trees["threshold"], trees["value"])
    run_in_parallel(_score_rows, len(x), np.ascontiguousarray(x), *arrays, logits, min_chunk_size=2048)
    return logits


@kernel
def _score_rows(
    start: int,
    stop: int,
    x: np.ndarray,
    leaf: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    value: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Apply every split to a whole block of rows. That is more comparisons than a traversal, but they vectorize."""
    columns = np.zeros((x.shape[1], BLOCK_ROWS), np.float32)  # the block, transposed
    current_leaf = np.zeros(BLOCK_ROWS, np.int32)
    total = np.zeros(BLOCK_ROWS, np.float32)
    for block_start in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - block_start)
        for row in range(row_count):
            total[row] = 0
            for column in range(x.shape[1]):
                columns[column, row] = x[block_start + row, column]
        for tree in range(len(feature)):
            for split in range(feature.shape[1]):
                split_leaf = leaf[tree, split]
                split_feature = np.uint32(feature[tree, split])  # An unsigned index needs no wraparound check.
                split_threshold = threshold[tree, split]
                for row in range(row_count):
                    goes_right = (current_leaf[row] == split_leaf) & (columns[split_feature, row] > split_threshold)
                    current_leaf[row] = np.int32(split + 1) if goes_right else current_leaf[row]
            for row in range(row_count):
                total[row] += value[tree, np.uint32(current_leaf[row])]
                current_leaf[row] = 0
        for row in range(row_count):
            logits[block_start + row] = total[row]
