"""Explanation of one score: how it changes when each followee's adoption is hidden from the user."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from influence.data.queries import Queries
from influence.errors import OptionError
from influence.inference.predictor import ADOPTED, Predictor
from influence.inference.scoring import STATUS_LABELS, predict_leave_one_out
from influence.preprocessing.ego import sample_ego_networks

MAX_FOLLOWEES = 1000  # only the most recent adopters among the followees are examined
PLOTTED_NODE_COUNT = 30  # the ego network has up to twice as many nodes if many followees have adopted


@dataclass(frozen=True)
class Explanation:
    """One score, and the followees that affect it.

    Attributes:
        user: The user's id.
        item: The item's id.
        time: The forecast time, as text.
        probability: The probability of adoption within the horizon.
        status: `exposed`, `unexposed` or `adopted`.
        followees: A row for each followee who has adopted, with the largest absolute `change` first. `adopted` is when
            they did, `without` is the probability with that adoption hidden, and `change` is `probability - without`.
        nodes: The user ids in a sampled ego network (the user's neighborhood), to draw. The user is last.
        active: Whether each node had adopted.
        edges: The network's edges, as indices into `nodes`.
    """

    user: str
    item: str
    time: str
    probability: float
    status: str
    followees: pl.DataFrame
    nodes: list[str]
    active: list[bool]
    edges: list[tuple[int, int]]

    def __repr__(self) -> str:
        return (
            f"Explanation(user={self.user!r}, item={self.item!r}, probability={self.probability:.4g}, "
            f"status={self.status!r}, followees={len(self.followees)})"
        )


def explain_query(predictor: Predictor, user: str, item: str, time: int) -> Explanation:
    """Explain the score of a user id and an item id at a forecast time in ticks.

    Raises:
        OptionError: If the tables lack the user or the item.
    """
    tables = predictor.tables
    tables.require_graph("an explanation by followees")
    user_index = tables.users.get_indices(pl.Series([user]))
    item_index = tables.items.get_indices(pl.Series([item]))
    for entity, name, index in (("user", user, user_index[0]), ("item", item, item_index[0])):
        if index < 0:
            raise OptionError(
                f"there is no {entity} {name!r} in the tables, so there is nothing to explain: check `{entity}`"
            )
    query = Queries.from_arrays(user_index, item_index, time)
    predictions = predictor.predict_queries(query)
    probability = predictions.probability[0]
    status = int(predictions.status[0])
    explained_queries = query.take(slice(0)) if status == ADOPTED else query
    masked = predict_leave_one_out(predictor, explained_queries, MAX_FOLLOWEES)
    followees = pl.DataFrame(
        {
            "followee": tables.users.ids.gather(masked.followee),
            "adopted": tables.time_encoding.decode_ticks(masked.adoption_time),
            "without": masked.probability,
            "change": probability - masked.probability,
        }
    )

    size = int(np.clip(len(followees) + PLOTTED_NODE_COUNT // 2, PLOTTED_NODE_COUNT, 2 * PLOTTED_NODE_COUNT))
    network = sample_ego_networks(tables.graph, tables.log, tables.users.keys, tables.items.keys, query, size=size)
    is_node = network.get_node_mask()[0]  # the other slots are padding
    adjacency = network.to_dense_adjacency()[0][np.ix_(is_node, is_node)]
    return Explanation(
        user=user,
        item=item,
        time=tables.time_encoding.format_time(time),
        probability=float(probability),
        status=STATUS_LABELS[status],
        followees=followees.sort(pl.col("change").abs(), descending=True, maintain_order=True),
        nodes=tables.users.ids.gather(network.nodes[0, is_node]).to_list(),
        active=network.active[0, is_node].tolist(),
        edges=[(source, target) for source, target in np.argwhere(np.triu(adjacency)).tolist()],
    )
