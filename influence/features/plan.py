"""The feature plan: which history features a run reads, in which order, and with which fitted settings.

A feature group computes a few related columns. A run stores each group's name and version, so it keeps its columns
when later releases add or change groups.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from influence.data.constants import MAX_TIME
from influence.data.tables import ENTITIES, Tables
from influence.errors import StorageError
from influence.features import (
    activity,
    affinity,
    arrivals,
    attributes,
    co_adoption,
    encodings,
    exposures,
    followee_activity,
    followee_values,
    items,
    network_position,
    ratios,
    repeats,
    similarity,
    streams,
    two_hop,
    users,
    values,
)
from influence.features.base import FeatureGroup, FeatureSettings
from influence.validation.required_inputs import RequiredInputs

REPEAT_GROUPS = [repeats.PAIR_GROUP, repeats.USER_GROUP, repeats.ITEM_GROUP]  # only if repeats are forecast
# The groups of a new run, in order of computation. A group may use the features of those before it.
FEATURE_GROUPS = [
    users.GROUP,
    items.GROUP,
    arrivals.USER_GROUP,
    arrivals.ITEM_GROUP,
    *REPEAT_GROUPS,
    co_adoption.GROUP,
    ratios.GROUP,
    attributes.GROUP,
    attributes.ITEM_GROUP,
    affinity.GROUP,
    similarity.USER_GROUP,
    similarity.ITEM_GROUP,
    activity.GROUP,
    values.GROUP,
    two_hop.GROUP,
    network_position.GROUP,
    exposures.GROUP,
    followee_activity.GROUP,
    followee_values.GROUP,
]
LEGACY_GROUPS: list[FeatureGroup] = []  # earlier versions, which only saved runs read
MISMATCH_REMEDY = "use the release that made the run, or train it again"


class Feature(NamedTuple):
    name: str  # group.column
    component: str  # the value of `omit` that removes it
    uses_graph: bool


@dataclass(frozen=True)
class FeaturePlan:
    """The feature groups of a run, with the settings that were fitted to its training tables."""

    settings: FeatureSettings
    groups: list[FeatureGroup]
    layouts: dict[bool, Any] = field(default_factory=dict, init=False, repr=False, compare=False)  # for `get_layout`

    @classmethod
    def from_tables(cls, tables: Tables, horizon: int, cutoff_time: int = MAX_TIME) -> "FeaturePlan":
        """Fit the settings to `tables` up to `cutoff_time`, for a forecast period of `horizon`. Both are in ticks.

        Later actions serve only to find the attributes that leak them.
        """
        whole_tables = None
        if cutoff_time < MAX_TIME:
            whole_tables = tables
            tables = tables.truncate_at(cutoff_time)
        ticks_per_day = tables.time_encoding.get_ticks_per_day() or 0
        if horizon > ticks_per_day // 2:
            ticks_per_day = 0  # The time of day says little about a longer period, so its features are disabled.
        edge_counts = np.bincount(tables.graph.followees.relation + 1, minlength=1)[1:]  # -1 is no relation
        most_common = np.argsort(-edge_counts, kind="stable")[: exposures.MAX_RELATIONS]
        relations = [tables.graph.relations[index] for index in most_common]
        user_encodings, item_encodings = (
            encodings.fit_attribute_encodings(tables, entity, whole_tables) for entity in ENTITIES
        )
        activity_streams = streams.select_activity_streams(tables)
        value_encodings = streams.fit_value_encodings(tables, activity_streams)
        settings = FeatureSettings(
            horizon, ticks_per_day, relations, user_encodings, item_encodings, activity_streams, value_encodings
        )
        groups = [
            group
            for group in FEATURE_GROUPS
            if (tables.has_graph or not group.uses_graph) and (tables.repeats or group not in REPEAT_GROUPS)
        ]
        return cls(settings, groups)

    @property
    def uses_graph(self) -> bool:
        return any(group.uses_graph for group in self.groups)

    @cached_property
    def features(self) -> list[Feature]:
        """The columns of a model's input. Those that use the graph come last."""
        features = []
        for group in self.groups:
            for name, column in group.get_columns(self.settings).items():
                component = column.graph_component or group.name
                uses_graph = group.uses_graph or bool(column.graph_component)
                if self.uses_graph or not uses_graph:
                    features.append(Feature(f"{group.name}.{name}", component, uses_graph))
        return sorted(features, key=lambda feature: feature.uses_graph)

    @property
    def group_versions(self) -> dict[str, int]:
        """The version of each group by name, in the order of computation."""
        return {group.name: group.version for group in self.groups}

    @property
    def required_inputs(self) -> RequiredInputs:
        """The attributes, action types and values that later tables must have for these features."""
        attributes = {entity: self.settings.get_attribute_encodings(entity) for entity in ENTITIES}
        return RequiredInputs(attributes, self.settings.activity_streams, has_values=bool(self.settings.value_streams))

    @property
    def column_names(self) -> list[str]:
        """The names of `features`."""
        return [feature.name for feature in self.features]

    @classmethod
    def from_group_versions(cls, settings: FeatureSettings, group_versions: dict[str, int]) -> "FeaturePlan":
        """Build the plan that has these groups.

        Args:
            settings: What training fixed about the features.
            group_versions: The version of each group by name, in the order of computation.

        Returns:
            The plan.

        Raises:
            StorageError: If this release does not have one of the groups at that version.
        """
        known_groups = {(group.name, group.version): group for group in (*FEATURE_GROUPS, *LEGACY_GROUPS)}
        for name, version in group_versions.items():
            if (name, version) not in known_groups:
                raise StorageError(
                    f"the run reads version {version} of the features {name!r}, which is unknown: {MISMATCH_REMEDY}"
                )
        return cls(settings, [known_groups[key] for key in group_versions.items()])

    def validate_column_names(self, expected: list[str]) -> None:
        """Raise `StorageError` unless the plan computes the `expected` columns, in that order."""
        if self.column_names != expected:
            raise StorageError(
                f"the run was trained on other columns than its groups of features now have: {MISMATCH_REMEDY}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is sent to another process names its groups, as a saved one does."""
        return FeaturePlan.from_group_versions, (self.settings, self.group_versions)
