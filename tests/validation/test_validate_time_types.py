"""`validate` gives times in the form of the log's time column."""

import numpy as np
import polars as pl
import pytest

import influence

TIME = pl.datetime(2024, 1, 1, 9) + pl.duration(hours="hour")


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        (TIME, "2024-01-01T09:00:00"),
        (TIME.dt.cast_time_unit("ns"), "2024-01-01T09:00:00"),
        (TIME.dt.date(), "2024-01-01"),
        (TIME.dt.replace_time_zone("Asia/Tokyo"), "2024-01-01T09:00:00+09:00"),
    ],
)
def test_profile_start_is_iso_text(time, expected):
    hours = np.arange(500)
    actions = pl.DataFrame({"user": hours % 47, "item": hours % 31, "hour": hours}).select("user", "item", time=time)
    assert influence.validate(actions=actions)["profile"]["start"] == expected
