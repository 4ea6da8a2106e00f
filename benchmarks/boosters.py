"""Convert a run's trees to a LightGBM `Booster`, so that both libraries can be timed on the same trees.

This is the inverse of `influence.models.tabular.trees.convert_booster_to_arrays`.
"""

from typing import Any

import numpy as np

from influence.models.base import State

NUMERICAL_DECISION_TYPE = 2  # LightGBM's `decision_type` for a numerical split with no missing values


def convert_to_booster(trees: State) -> Any:
    """Build a `lightgbm.Booster` from the tree arrays of a run, through LightGBM's text model format."""
    import lightgbm

    feature_count = int(trees["width"][0])
    header: dict[str, list[Any]] = {
        "num_class": [1],
        "label_index": [0],
        "max_feature_idx": [feature_count - 1],
        "feature_names": [f"x{column}" for column in range(feature_count)],
        "feature_infos": ["none"] * feature_count,
    }
    tree_arrays = zip(trees["leaf"], trees["feature"], trees["threshold"], trees["value"], strict=True)
    blocks = [
        f"Tree={tree_index}\n{_format_fields(_convert_tree(*arrays))}" for tree_index, arrays in enumerate(tree_arrays)
    ]
    return lightgbm.Booster(model_str="\n".join([f"tree\n{_format_fields(header)}", *blocks, "end of trees\n"]))


def _convert_tree(
    leaf: np.ndarray, feature: np.ndarray, threshold: np.ndarray, value: np.ndarray
) -> dict[str, list[Any]]:
    """Return one tree's LightGBM fields, without padding. A child is a split's index, or ~k for leaf k."""
    split_count = int(np.isfinite(threshold).sum())
    children = np.zeros((split_count, 2), np.int64)
    for split in range(split_count):
        children[children == ~leaf[split]] = split
        children[split] = ~leaf[split], ~(split + 1)
    return {
        "num_leaves": [split_count + 1],
        "num_cat": [0],
        "split_feature": feature[:split_count].tolist(),
        "threshold": threshold[:split_count].tolist(),
        "decision_type": [NUMERICAL_DECISION_TYPE] * split_count,
        "left_child": children[:, 0].tolist(),
        "right_child": children[:, 1].tolist(),
        "leaf_value": value[: split_count + 1].tolist(),
    }


def _format_fields(fields: dict[str, list[Any]]) -> str:
    """Format `fields` as lines of `name=value value ...`."""
    return "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in fields.items())
