"""The assignment of users to the treatment group, which receives a list's messages, or to the control group."""

import hashlib

import numpy as np
import polars as pl

TREATMENT = "treatment"
CONTROL = "control"


def assign_groups(user_ids: pl.Series, control_fraction: float, salt: str) -> pl.Series:
    """Return the column `group`. Users' experiments span releases, so this function must never change.

    A user is in the control group if the first 4 bytes of the SHA-256 of `salt:id` in UTF-8, as a big-endian integer,
    are below `control_fraction * 2**32`.
    """
    user_ids = user_ids.cast(pl.String)
    distinct_ids = user_ids.unique()
    digests = b"".join(hashlib.sha256(f"{salt}:{user_id}".encode()).digest()[:4] for user_id in distinct_ids)
    control_ids = distinct_ids.filter(np.frombuffer(digests, ">u4") < control_fraction * 2**32)
    return pl.Series("group", [TREATMENT, CONTROL]).gather(user_ids.is_in(control_ids.implode()).cast(pl.UInt32))
