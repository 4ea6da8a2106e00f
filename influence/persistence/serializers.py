"""The mapping between stored keys and the fields of the objects in a run, a checkpoint or a prepared dataset.

Every stored key is a string literal here, and every field is a constructor keyword or an attribute access. Renaming a
field therefore cannot change a file. Changing a key changes the format, and needs a function in `migrations`.

Each `serialize_*` function takes an object and returns JSON values or arrays by key. Its `deserialize_*` counterpart
takes that mapping and returns the object. It requires the current format, and raises `KeyError` for a missing key.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from influence.calibration.scaling import Calibration
from influence.calibration.time_to_event import TimeToEventModel
from influence.data.activity import ActivityLog
from influence.data.attributes import AttributeTable
from influence.data.graph import VALIDITY_INTERVAL_DTYPE, AdjacencyIndex
from influence.data.log import EventLog
from influence.features.base import FeatureSettings
from influence.features.plan import FeaturePlan
from influence.features.vectorizers import LearnedArrays
from influence.io.time_encoding import TimeEncoding
from influence.models.tabular.cascade_size import CascadeSizeModel
from influence.preprocessing.node_features import NodeFeatures
from influence.tasks.instances import Instances, Stratum
from influence.tasks.windows import ForecastWindows
from influence.validation.training_sample import TrainingSample

Arrays = dict[str, np.ndarray]

STRATUM_KEYS = {
    Stratum.UNEXPOSED: "unexposed",
    Stratum.EXPOSED: "exposed",
    Stratum.LAUNCH: "launch",
    Stratum.REPEAT: "repeat",
    Stratum.ANONYMOUS_ARRIVAL: "anonymous_arrival",
    Stratum.LISTED_ARRIVAL: "listed_arrival",
}
# A .npy file stores the field names of a record type. They match `VALIDITY_INTERVAL_DTYPE` in order.
STORED_INTERVAL_DTYPE = np.dtype(
    [("opens", np.int64), ("closes", np.int64), ("sorted_opens", np.int64), ("sorted_closes", np.int64)]
)


def serialize_calibration(calibration: Calibration) -> dict[str, float]:
    """Return the slope and the intercept of each stratum."""
    intercepts = {STRATUM_KEYS[stratum]: intercept for stratum, intercept in calibration.intercepts.items()}
    head = {"head_start": calibration.head_start, "head_slope": calibration.head_slope}
    return {"slope": calibration.slope} | head | intercepts


def deserialize_calibration(stored: Mapping[str, Any]) -> Calibration:
    """Invert `serialize_calibration`."""
    intercepts = {stratum: float(stored[key]) for stratum, key in STRATUM_KEYS.items() if key in stored}
    return Calibration(
        slope=float(stored["slope"]),
        intercepts=intercepts,
        head_start=float(stored["head_start"]),
        head_slope=float(stored["head_slope"]),
    )


def serialize_time_to_event(model: TimeToEventModel) -> Arrays:
    """Return the arrays of a run's model-timing.npz or reference-timing.npz."""
    return {
        "edges": model.bin_edges,
        "delays": model.delay_quantiles,
        "tick": model.time_step,
        "mean": model.mean,
        "scale": model.scale,
        "weight": model.weight,
        "bias": model.bias,
        "weekly_profile": model.weekly_profile,
    }


def deserialize_time_to_event(stored: Arrays) -> TimeToEventModel:
    """Invert `serialize_time_to_event`."""
    return TimeToEventModel(
        bin_edges=stored["edges"],
        delay_quantiles=stored["delays"],
        time_step=stored["tick"],
        mean=stored["mean"],
        scale=stored["scale"],
        weight=stored["weight"],
        bias=stored["bias"],
        weekly_profile=stored["weekly_profile"],
    )


def serialize_node_features(node_features: NodeFeatures) -> Arrays:
    """Return the arrays of profiles.npz."""
    return {
        "keys": node_features.user_keys,
        "embedding": node_features.embedding,
        "features": node_features.features,
        "floor": node_features.log_offset,
        "mean": node_features.mean,
        "spread": node_features.std,
    }


def deserialize_node_features(stored: Arrays) -> NodeFeatures:
    """Invert `serialize_node_features`."""
    return NodeFeatures(
        user_keys=stored["keys"],
        embedding=stored["embedding"],
        features=stored["features"],
        log_offset=stored["floor"],
        mean=stored["mean"],
        std=stored["spread"],
    )


def serialize_size_model(model: CascadeSizeModel) -> Arrays:
    """Return the arrays of a run's sizes.npz. The model's state is already a mapping with literal keys."""
    return dict(model.state)


def deserialize_size_model(stored: Arrays) -> CascadeSizeModel:
    """Invert `serialize_size_model`."""
    return CascadeSizeModel(**stored)


def serialize_training_sample(sample: TrainingSample) -> Arrays:
    """Return the arrays of a run's landmarks.npz."""
    return {
        "tied": sample.connected_users,
        "user": sample.user,
        "item": sample.item,
        "time": sample.time,
        "tie_columns": sample.edge_columns,
        "tie_ends": sample.edge_endpoints,
        "tie_began": sample.edge_start_time,
        "tie_one_way": sample.edge_is_one_way,
        "tie_among_several": sample.edge_has_min_degree,
        "all_items": sample.all_items,
        "launches": sample.launch_times,
        "history_kind": sample.activity_type,
        "history_ends": sample.activity_pairs,
        "history_time": sample.activity_time,
        "described_users": sample.users_with_attributes,
        "described_items": sample.items_with_attributes,
    }


def deserialize_training_sample(stored: Arrays) -> TrainingSample:
    """Invert `serialize_training_sample`."""
    return TrainingSample(
        connected_users=stored["tied"],
        user=stored["user"],
        item=stored["item"],
        time=stored["time"],
        edge_columns=stored["tie_columns"],
        edge_endpoints=stored["tie_ends"],
        edge_start_time=stored["tie_began"],
        edge_is_one_way=stored["tie_one_way"],
        edge_has_min_degree=stored["tie_among_several"],
        all_items=stored["all_items"],
        launch_times=stored["launches"],
        activity_type=stored["history_kind"],
        activity_pairs=stored["history_ends"],
        activity_time=stored["history_time"],
        users_with_attributes=stored["described_users"],
        items_with_attributes=stored["described_items"],
    )


def serialize_time_encoding(encoding: TimeEncoding) -> dict[str, Any]:
    """Return the JSON object under `clock` in run.json and tables.json."""
    stored = {
        "dates": encoding.is_datetime,
        "decimals": encoding.decimals,
        "unit": encoding.unit,
        "typical": encoding.median_tick,
        "date_format": encoding.date_format,
        "day_first": encoding.day_first,
    }
    if encoding.date_serials:  # The key is optional, because some readers of this format reject it.
        stored["date_serials"] = True
    return stored


def deserialize_time_encoding(stored: dict[str, Any]) -> TimeEncoding:
    """Invert `serialize_time_encoding`."""
    return TimeEncoding(
        is_datetime=stored["dates"],
        decimals=stored["decimals"],
        unit=stored["unit"],
        median_tick=stored["typical"],
        date_format=stored["date_format"],
        day_first=stored["day_first"],
        date_serials=stored.get("date_serials", False),
    )


def serialize_encoding_arrays(settings: FeatureSettings) -> Arrays:
    """Return the arrays of a run's attributes.npz, as SIDE.INDEX.KEY, where INDEX is the attribute's position."""
    return {
        f"{side}.{index}.{key}": array
        for side, encodings in (("user", settings.user_attributes), ("item", settings.item_attributes))
        for index, encoding in enumerate(encodings.values())
        if "arrays" in encoding
        for key, array in encoding["arrays"].by_name.items()
    }


def _serialize_encodings(encodings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the attribute encodings with the keys of their learned arrays in place of the arrays."""
    return {
        name: encoding | {"arrays": list(encoding["arrays"].by_name)} if "arrays" in encoding else encoding
        for name, encoding in encodings.items()
    }


def _deserialize_encodings(stored: dict[str, dict[str, Any]], side: str, arrays: Arrays) -> dict[str, dict[str, Any]]:
    """Invert `_serialize_encodings`, given the result of `serialize_encoding_arrays`."""
    encodings = {name: dict(encoding) for name, encoding in stored.items()}
    for index, encoding in enumerate(encodings.values()):
        if "arrays" in encoding:
            encoding["arrays"] = LearnedArrays(**{key: arrays[f"{side}.{index}.{key}"] for key in encoding["arrays"]})
    return encodings


def serialize_feature_settings(settings: FeatureSettings) -> dict[str, Any]:
    """Return the JSON object under `plan.settings` in run.json."""
    return {
        "horizon": settings.horizon,
        "day": settings.ticks_per_day,
        "relations": settings.relations,
        "attributes": _serialize_encodings(settings.user_attributes),
        "item_attributes": _serialize_encodings(settings.item_attributes),
        "activity": settings.activity_streams,
        "values": settings.value_streams,
    }


def deserialize_feature_settings(stored: dict[str, Any], arrays: Arrays) -> FeatureSettings:
    """Invert `serialize_feature_settings`, given the result of `serialize_encoding_arrays`."""
    return FeatureSettings(
        horizon=stored["horizon"],
        ticks_per_day=stored["day"],
        relations=stored["relations"],
        user_attributes=_deserialize_encodings(stored["attributes"], "user", arrays),
        item_attributes=_deserialize_encodings(stored["item_attributes"], "item", arrays),
        activity_streams=stored["activity"],
        value_streams=stored["values"],
    )


def serialize_feature_plan(plan: FeaturePlan) -> dict[str, Any]:
    """Return the JSON object under `plan` in run.json."""
    return {
        "settings": serialize_feature_settings(plan.settings),
        "groups": plan.group_versions,
        "columns": plan.column_names,
    }


def deserialize_feature_plan(stored: dict[str, Any], arrays: Arrays) -> FeaturePlan:
    """Invert `serialize_feature_plan`, or raise `StorageError` if this release would compute other features."""
    plan = FeaturePlan.from_group_versions(deserialize_feature_settings(stored["settings"], arrays), stored["groups"])
    plan.validate_column_names(stored["columns"])
    return plan


def serialize_instances(instances: Instances) -> Arrays:
    """Return the arrays of a dataset's instances.npz."""
    return {
        "user": instances.user,
        "item": instances.item,
        "time": instances.time,
        "label": instances.label,
        "stratum": instances.stratum,
        "weight": instances.weight,
        "offset": instances.offset,
        "part": instances.split,
    }


def deserialize_instances(stored: Arrays) -> Instances:
    """Invert `serialize_instances`."""
    return Instances(
        user=stored["user"],
        item=stored["item"],
        time=stored["time"],
        label=stored["label"],
        stratum=stored["stratum"],
        weight=stored["weight"],
        offset=stored["offset"],
        split=stored["part"],
    )


def serialize_windows(windows: ForecastWindows) -> Arrays:
    """Return the arrays of a dataset's windows.npz."""
    return {
        "time": windows.time,
        "part": windows.split,
        "horizon": np.array(windows.horizon),
    }


def deserialize_windows(stored: Arrays) -> ForecastWindows:
    """Invert `serialize_windows`."""
    return ForecastWindows(
        time=stored["time"],
        split=stored["part"],
        horizon=int(stored["horizon"]),
    )


def serialize_log(log: EventLog) -> Arrays:
    """Return the arrays that are stored as log.KEY.npy."""
    return {
        "user_start": log.user_offsets,
        "user_item": log.user_item,
        "user_time": log.user_time,
        "lookup_item": log.lookup_item,
        "lookup_time": log.lookup_time,
        "item_start": log.item_offsets,
        "item_user": log.item_user,
        "item_time": log.item_time,
        "user": log.user,
        "item": log.item,
        "time": log.time,
    }


def deserialize_log(stored: Arrays) -> EventLog:
    """Invert `serialize_log`."""
    return EventLog(
        user_offsets=stored["user_start"],
        user_item=stored["user_item"],
        user_time=stored["user_time"],
        lookup_item=stored["lookup_item"],
        lookup_time=stored["lookup_time"],
        item_offsets=stored["item_start"],
        item_user=stored["item_user"],
        item_time=stored["item_time"],
        user=stored["user"],
        item=stored["item"],
        time=stored["time"],
    )


def serialize_adjacency(adjacency: AdjacencyIndex) -> Arrays:
    """Return the arrays that are stored as followees.KEY.npy or followers.KEY.npy."""
    return {
        "start": adjacency.start,
        "user": adjacency.user,
        "time": adjacency.time,
        "weight": adjacency.weight,
        "relation": adjacency.relation,
        "by_time": adjacency.time_order,
        "sorted_time": adjacency.sorted_time,
        "spell": adjacency.validity_interval.view(STORED_INTERVAL_DTYPE),
    }


def deserialize_adjacency(stored: Arrays) -> AdjacencyIndex:
    """Invert `serialize_adjacency`."""
    return AdjacencyIndex(
        start=stored["start"],
        user=stored["user"],
        time=stored["time"],
        weight=stored["weight"],
        relation=stored["relation"],
        time_order=stored["by_time"],
        sorted_time=stored["sorted_time"],
        validity_interval=stored["spell"].view(VALIDITY_INTERVAL_DTYPE),
    )


def serialize_activity(activity: ActivityLog) -> Arrays:
    """Return the arrays that are stored as activity.KEY.npy. The names of the action types are in tables.json."""
    return {
        "user": activity.user,
        "item": activity.item,
        "time": activity.time,
        "kind": activity.action_type,
        "value": activity.value,
    }


def deserialize_activity(stored: Arrays, action_types: list[str], adopting_types: list[str]) -> ActivityLog:
    """Invert `serialize_activity`, given the names of all action types and of those that count as adoption."""
    columns = [stored["user"], stored["item"], stored["time"], stored["kind"], stored["value"]]
    return ActivityLog.from_columns(columns, action_types, adopting_types)


def serialize_attributes(attributes: AttributeTable) -> Arrays:
    """Return the arrays of user_rows.npz or item_rows.npz. The attribute values are in a Parquet file."""
    return {"start": attributes.offsets, "time": attributes.time}


def deserialize_attributes(stored: Arrays, values: pl.DataFrame) -> AttributeTable:
    """Invert `serialize_attributes`, given the attribute values of each row."""
    return AttributeTable(offsets=stored["start"], time=stored["time"], frame=values)
