"""Build a model's input from tables and queries. Training, evaluation and prediction all use this one path.

A query is a (user, item, time) row. History features summarize the log before that time. An ego network is a sampled
subgraph around the query's user.
"""

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.features.history import HistoryInputs, build_history_inputs
from influence.features.plan import FeaturePlan
from influence.features.user_cache import UserFeatureCache
from influence.options import Options
from influence.preprocessing.context import compute_ego_context
from influence.preprocessing.ego import EgoInputs, sample_ego_networks
from influence.preprocessing.node_features import NodeFeatures
from influence.preprocessing.vertex import VERTEX_FEATURE_NAMES


class InputType(Enum):
    """The kind of input that a model reads."""

    HISTORY_WITHOUT_GRAPH = "the user's and the item's history"
    HISTORY = "history and graph features"
    HISTORY_AND_FOLLOWEES = "history, graph features and a row for each active followee"
    EGOS = "ego networks"
    EGOS_AND_HISTORY = "ego networks with each node's context, and the user's and the item's history"
    GRAPH = "the whole graph"

    @property
    def uses_history(self) -> bool:
        return self not in (InputType.EGOS, InputType.GRAPH)

    @property
    def uses_ego_networks(self) -> bool:
        return self in (InputType.EGOS, InputType.EGOS_AND_HISTORY)


@dataclass(frozen=True)
class GraphInputs:
    """The input of a model that traverses the graph itself."""

    tables: Tables
    queries: Queries

    def __len__(self) -> int:
        return len(self.queries.user)

    def take(self, rows: np.ndarray) -> "GraphInputs":
        return GraphInputs(self.tables, self.queries.take(rows))


ModelInputs = HistoryInputs | EgoInputs | GraphInputs


def get_history_inputs(inputs: ModelInputs) -> HistoryInputs | None:
    """Return the history features in `inputs`, or None if it has none."""
    if isinstance(inputs, EgoInputs):
        return inputs.history
    return inputs if isinstance(inputs, HistoryInputs) else None


@dataclass(frozen=True)
class InputBuilder:
    """The fitted preprocessing of a run: its options, history feature plan, and per-user embedding and features."""

    options: Options
    feature_plan: FeaturePlan | None = None
    node_features: NodeFeatures | None = None

    def build_inputs(
        self,
        input_type: InputType,
        tables: Tables,
        queries: Queries,
        training: bool = False,
        user_cache: UserFeatureCache | None = None,
    ) -> ModelInputs:
        """Return the input for `queries`.

        Args:
            input_type: What the model reads.
            tables: The data. Only rows up to each query's time are read.
            queries: The rows to score.
            training: Treat some known users as new, so that an ego network model learns to score new users.
            user_cache: Reuses per-user features between calls.
        """
        if input_type is InputType.GRAPH:
            return GraphInputs(tables, queries)
        if input_type.uses_ego_networks:
            return self._build_ego_inputs(input_type, tables, queries, training, user_cache)
        assert self.feature_plan is not None
        use_graph = input_type is not InputType.HISTORY_WITHOUT_GRAPH
        use_followees = input_type is InputType.HISTORY_AND_FOLLOWEES
        return build_history_inputs(tables, queries, self.feature_plan, use_graph, use_followees, user_cache)

    def _build_ego_inputs(
        self,
        input_type: InputType,
        tables: Tables,
        queries: Queries,
        training: bool,
        user_cache: UserFeatureCache | None,
    ) -> EgoInputs:
        assert self.node_features is not None
        options = self.options
        egos = sample_ego_networks(
            tables.graph,
            tables.log,
            tables.users.keys,
            tables.items.keys,
            queries,
            size=options.ego_size,
            restart=options.restart,
            hops=options.hops or None,
            seed=options.seed,
        )
        # Only the forecast protocol has a feature plan, and only there can users join after the embedding is fitted.
        has_new_users = self.feature_plan is not None
        inputs = self.node_features.build_ego_inputs(
            tables, egos, queries.time, flag_new_users=has_new_users, simulate_new_users=training and has_new_users
        )
        inputs = self.drop_disabled_features(inputs)
        if not input_type.uses_history:
            return inputs
        assert self.feature_plan is not None
        context = compute_ego_context(tables, queries, egos, self.feature_plan.settings)
        history = build_history_inputs(tables, queries, self.feature_plan, use_graph=False, user_cache=user_cache)
        return replace(inputs, context=context, history=history)

    def drop_disabled_features(self, inputs: EgoInputs) -> EgoInputs:
        """Return `inputs` without the vertex features or the embedding, if the options disable them."""
        if not self.options.vertex_features:
            inputs = replace(inputs, features=inputs.features[:, len(VERTEX_FEATURE_NAMES) :])
        if self.options.embedding == "none":
            inputs = replace(inputs, embedding=inputs.embedding[:, :0])
        return inputs
