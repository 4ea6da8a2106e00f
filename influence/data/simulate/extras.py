"""Builds the simulator's optional columns and tables. No random draw here affects the graph or the adoptions."""

import numpy as np
import polars as pl

from influence.data.simulate.cascades import (
    DAY,
    DURATION,
    MAX_TIME,
    START,
    HazardParameters,
    compute_edge_end_times,
    compute_ratings,
)
from influence.data.simulate.random_graph import SimulatedGraph


def build_end_column(follows: pl.DataFrame, parameters: HazardParameters) -> pl.Series:
    """Return each edge's `end` time in Unix seconds, or null if it does not end."""
    end_times = compute_edge_end_times(parameters, follows["followee"].to_numpy(), follows["follower"].to_numpy())
    return pl.Series("end", end_times).replace(MAX_TIME, None) + START


def build_rating_column(actions: pl.DataFrame, parameters: HazardParameters) -> pl.Series:
    """Return each action's rating from 1 to 5, as the `value` column."""
    return pl.Series("value", compute_ratings(parameters, actions["user"].to_numpy(), actions["item"].to_numpy()))


def add_views(
    actions: pl.DataFrame, user_count: int, item_count: int, viewed_fraction: float, rng: np.random.Generator
) -> pl.DataFrame:
    """Label the rows of `actions` as "adopt" in a new `action` column, and add "view" rows.

    A view precedes `viewed_fraction` of the adoptions, by two days on average. As noise, there is also one view with a
    uniformly random user, item and time for each adoption.
    """
    adoption_count = len(actions)
    lead_times = pl.Series(1 + rng.exponential(2 * DAY, adoption_count).astype(np.int64))
    is_viewed = rng.random(adoption_count) < viewed_fraction
    predictive_views = actions.select("user", "item", pl.col("time") - lead_times).filter(is_viewed)
    random_views = pl.DataFrame(
        {
            "user": rng.integers(user_count, size=adoption_count, dtype=np.int32),
            "item": rng.integers(item_count, size=adoption_count, dtype=np.int32),
            "time": START + 1 + rng.integers(DURATION, size=adoption_count),
        }
    )
    views = pl.concat([predictive_views.filter(pl.col("time") > START), random_views])
    labeled = [actions.with_columns(action=pl.lit("adopt")), views.with_columns(action=pl.lit("view"))]
    return pl.concat(labeled, how="diagonal").sort("time", "item", "user", "action")


def build_user_table(graph: SimulatedGraph, activity: np.ndarray) -> pl.DataFrame:
    """Return each user's true `community` and `activity` multiplier."""
    users = pl.DataFrame({"user": np.arange(len(activity), dtype=np.int32), "community": graph.community})
    return users.with_columns(community=pl.format("c{}", "community"), activity=activity)


def build_item_table(parameters: HazardParameters) -> pl.DataFrame:
    """Return each item's true `topic` and `appeal`, its expected number of external triggers over the full duration."""
    items = pl.DataFrame({"item": np.arange(len(parameters.topic), dtype=np.int32), "topic": parameters.topic})
    appeal = parameters.steady_rate * DURATION + parameters.burst_size
    return items.with_columns(topic=pl.format("t{}", "topic"), appeal=appeal)


def add_leaky_columns(table: pl.DataFrame, actions: pl.DataFrame) -> pl.DataFrame:
    """Add `last_seen`, `lifetime` and `total` to a users or items table. They summarize the whole log, so they leak."""
    key = table.columns[0]
    time = pl.col("time")
    summaries = actions.group_by(key).agg(last_seen=time.max(), lifetime=time.max() - time.min(), total=pl.len())
    return table.join(summaries, key, "left", maintain_order="left").with_columns(pl.col("total").fill_null(0))


def add_pause_rows(users: pl.DataFrame, parameters: HazardParameters) -> pl.DataFrame:
    """Return two rows per user: an undated one with the initial `status`, and a dated one with the opposite status."""
    pause_start = parameters.pause_interval[:, 0]
    pause_stop = parameters.pause_interval[:, 1]
    starts_paused = pause_start == 0
    change_times = START + np.where(starts_paused, pause_stop, pause_start)
    initial_rows = users.with_columns(time=pl.lit(None, pl.Int64), status=np.where(starts_paused, "paused", "active"))
    changed_rows = users.with_columns(time=change_times, status=np.where(starts_paused, "active", "paused"))
    return pl.concat([initial_rows, changed_rows])
