"""Convert the contents of a prepared dataset, and of the tables in it, to the current format."""

from typing import Any

import numpy as np
import polars as pl

from influence.data.constants import MIN_TIME
from influence.data.log import compute_row_offsets
from influence.persistence.serializers import STORED_INTERVAL_DTYPE, Arrays


def migrate_instances(arrays: Arrays) -> None:
    """Convert the contents of instances.npz in place. Format 1 has two strata, stored as the boolean `exposed`."""
    if "exposed" in arrays:
        arrays["stratum"] = arrays.pop("exposed").astype(np.int8)


def migrate_tables(metadata: dict[str, Any], array_groups: dict[str, Arrays], frames: dict[str, pl.DataFrame]) -> None:
    """Convert the contents of a directory of tables in place.

    Args:
        metadata: The contents of tables.json.
        array_groups: The arrays of each GROUP.npz and GROUP.KEY.npy, by group and key.
        frames: The contents of each NAME.parquet, by name.
    """
    metadata.setdefault("columns", {})
    metadata.setdefault("repeats", False)
    for direction in {"followees", "followers"} & array_groups.keys():
        # Edges never end in format 1, so it has no validity intervals.
        array_groups[direction].setdefault("spell", np.empty(0, STORED_INTERVAL_DTYPE))
    if metadata.pop("attributes", False):
        # Format 1 has one undated row for each user, which is all null if the users table does not list the user.
        frame = frames.pop("attributes")
        is_listed = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        start = compute_row_offsets(np.flatnonzero(is_listed), len(is_listed))
        array_groups["user_rows"] = {"start": start, "time": np.full(start[-1], MIN_TIME)}
        frames["user_rows"] = frame.filter(is_listed)
