"""The input rows of a model: each asks whether a user will adopt an item, given the data up to a forecast time."""

from typing import NamedTuple

import numpy as np


class Queries(NamedTuple):
    """Parallel arrays of queries. Users and items are vocabulary indices, with -1 for an unknown id."""

    user: np.ndarray  # int32
    item: np.ndarray  # int32
    time: np.ndarray  # int64 ticks: everything up to and including this time is known
    masked_followee: np.ndarray  # int32: a followee whose adoption of the item is ignored, or -1

    @classmethod
    def from_arrays(cls, user: np.ndarray, item: np.ndarray | int, time: np.ndarray | int) -> "Queries":
        """Build queries with no masked followee. A scalar `item` or `time` is broadcast to all users."""
        count = len(user)
        return cls(
            user=np.full(count, user, np.int32),
            item=np.full(count, item, np.int32),
            time=np.full(count, time, np.int64),
            masked_followee=np.full(count, -1, np.int32),
        )

    @classmethod
    def from_chunks(cls, chunks: list["Queries"]) -> "Queries":
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def take(self, rows: np.ndarray | slice) -> "Queries":
        return Queries(*(column[rows] for column in self))
