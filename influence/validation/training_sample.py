"""The sample of training data that a run (a trained model) stores, to check that later tables extend that data.

The sample holds keys, which are hashes of user and item ids, and never the ids themselves. Its events are rows of
`Tables.events`, and times are in ticks, the log's integer unit. `table_compatibility` builds it.
"""

import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TrainingSample:
    """A sample of the training data. A check is skipped if its arrays are empty.

    Attributes:
        connected_users: Keys of users with edges.
        user: [events] The user keys of the sampled events, in time order.
        item: [events] Their item keys.
        time: [events] Their times.
        edge_columns: Whether the graph had each of `EDGE_COLUMNS`.
        edge_endpoints: [2, edges] The follower keys and the followee keys of the sampled edges.
        edge_start_time: [edges] Their start times, or `MIN_TIME` if the graph had none.
        edge_is_one_way: [edges] Whether the reverse edge was absent.
        edge_has_min_degree: [2, edges] Whether that endpoint had at least `MIN_CHECKED_DEGREE` edges in that role.
        all_items: [items] The low 32 bits of every item's key.
        launch_times: [items] The time of each item's first adoption.
        activity_type: [rows] The hashed action types of the sampled non-adoption rows.
        activity_pairs: [2, rows] Their user keys and item keys.
        activity_time: [rows] Their times, ascending within each type.
        users_with_attributes: Keys of users with a row in the users table.
        items_with_attributes: Keys of items with a row in the items table.
    """

    connected_users: np.ndarray
    user: np.ndarray
    item: np.ndarray
    time: np.ndarray
    edge_columns: np.ndarray
    edge_endpoints: np.ndarray
    edge_start_time: np.ndarray
    edge_is_one_way: np.ndarray
    edge_has_min_degree: np.ndarray
    all_items: np.ndarray
    launch_times: np.ndarray
    activity_type: np.ndarray
    activity_pairs: np.ndarray
    activity_time: np.ndarray
    users_with_attributes: np.ndarray
    items_with_attributes: np.ndarray

    def get_activity_mask(self, action_type: str) -> np.ndarray:
        """Return which sampled non-adoption rows have this type. None do if it was rare in training."""
        return self.activity_type == hash_action_type(action_type)

    def get_activity_times(self, action_type: str) -> np.ndarray:
        """Return the sampled times of an action type in ascending order; empty if it was rare in training."""
        return self.activity_time[self.get_activity_mask(action_type)]


def hash_action_type(action_type: str) -> int:
    return zlib.crc32(action_type.encode())
