"""Convert the contents of a stored run to the current format."""

from typing import Any

import numpy as np

from influence.features.plan import FeaturePlan
from influence.models.base import State
from influence.models.registry import create_model
from influence.persistence.migrations.attention_model import create_attention_model
from influence.persistence.run import ModelFactory
from influence.persistence.serializers import Arrays, deserialize_feature_settings

# Format 1 stores no list of features: every run reads these groups, in this order, at version 1.
FORMAT_1_GROUPS = ("user", "item", "co-adoption", "ratios", "attributes", "two-hop", "circle", "exposures")
# The arrays of landmarks.npz that format 1 lacks. Validation skips the checks whose arrays are empty.
FORMAT_2_SAMPLE_KEYS = (
    "tie_ends",
    "tie_began",
    "tie_one_way",
    "tie_among_several",
    "all_items",
    "launches",
    "history_kind",
    "history_ends",
    "history_time",
    "described_users",
    "described_items",
)


def migrate_run(format_version: int, metadata: dict[str, Any], states: dict[str, State]) -> None:
    """Convert a run's metadata and model states in place.

    Args:
        format_version: The version in the directory's seal.
        metadata: The contents of run.json.
        states: The arrays of each model, under "model" and, if there is one, "reference".
    """
    for name, state in states.items():
        # Without this option, an ego network model reads only the paper's inputs.
        metadata[name]["options"].setdefault("paper_inputs", True)
        # Formats 1 and 2 have one slope for all logits.
        metadata[name]["calibration"] = {"head_start": 0.0, "head_slope": 0.0} | metadata[name]["calibration"]
        _add_ego_model_defaults(state)
        if select_model_factory(state) is create_model:
            # Omitting `attention` has an effect only on the attention network of format 1.
            options = metadata[name]["options"]
            options["omit"] = [component for component in options["omit"] if component != "attention"]
    if format_version == 1:
        _migrate_format_1(metadata, states)


def migrate_evaluation(evaluation: dict[str, Any], manifest: dict[str, Any]) -> None:
    """Add `tested_on` to `evaluation` if it is missing. Format 1 has the data hashes in `manifest` only."""
    evaluation.setdefault("tested_on", {name: digest[:12] for name, digest in manifest["data"].items()})


def migrate_training_sample(arrays: Arrays) -> None:
    """Add an empty array to the contents of landmarks.npz for each missing key."""
    for key in FORMAT_2_SAMPLE_KEYS:
        arrays.setdefault(key, np.empty(0, np.int64))


def migrate_time_to_event(arrays: Arrays) -> None:
    """Complete the contents of a timing file. Formats 1 and 2 have no weekly profile."""
    arrays.setdefault("weekly_profile", np.empty(0))


def select_model_factory(state: State) -> ModelFactory:
    """Return the function that builds the model into which `state` can be restored."""
    # An ego network model's state has `sizes`, and a user's own network may have a layer named `query`.
    has_attention_network = "network.query.weight" in state and "sizes" not in state
    return create_attention_model if has_attention_network else create_model


def _add_ego_model_defaults(state: State) -> None:
    """Complete the state of an ego network model. That of any other model, which has no `sizes`, is unchanged."""
    if "sizes" not in state:
        return
    state.setdefault("dim", np.array([0]))  # Only the authors' networks read it.
    state.setdefault("authors", np.array([False]))  # Format 1 has this package's networks under every recipe.
    # Format 1 has no context columns, and does not scale the embedding.
    state.setdefault("reading.context_mean", np.empty(0, np.float32))
    state.setdefault("reading.context_scale", np.empty(0, np.float32))
    state.setdefault("reading.embedding_scale", np.array([1.0]))
    state.setdefault("reading.embedding_dropout", np.array([0.0]))


def _migrate_format_1(metadata: dict[str, Any], states: dict[str, State]) -> None:
    for name in states:
        # Format 1 scores an item without adopters like any other item to which the user is not exposed.
        calibration = metadata[name]["calibration"]
        calibration["launch"] = calibration["unexposed"]
        # It does not read action types, action values or the times in the users table.
        metadata[name]["options"]["column"] += ["action=", "value=", "users.time="]
    if metadata["plan"] is None:
        return
    settings = metadata["plan"] | {"item_attributes": {}, "activity": {}, "values": {}}
    group_versions = dict.fromkeys(FORMAT_1_GROUPS, 1)
    plan = FeaturePlan.from_group_versions(deserialize_feature_settings(settings, {}), group_versions)
    metadata["plan"] = {"settings": settings, "groups": group_versions, "columns": plan.column_names}
    for name, state in states.items():
        _add_tree_input_width(state, metadata[name]["options"], plan)


def _add_tree_input_width(state: State, options: dict[str, Any], plan: FeaturePlan) -> None:
    """Add the number of input columns to the boosted trees in `state`, if it has any."""
    features = [feature for feature in plan.features if feature.component not in options["omit"]]
    if options["model"] == "no-graph":
        features = [feature for feature in features if not feature.uses_graph]
    for prefix in ("", "trees."):
        if f"{prefix}threshold" in state:
            state[f"{prefix}width"] = np.array([len(features)])
