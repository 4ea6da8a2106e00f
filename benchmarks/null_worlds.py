"""Simulated logs without influence, in which an adopter's delay depends on a trait of that user alone.

They satisfy the null hypothesis of the shuffle test, so any influence detected in them is a false positive.
"""

import numpy as np
import polars as pl

from influence.data.simulate import DAY, START

TRAITS = ("none", "followers", "followees", "activity", "tenure", "mixed")
COHORT_SIZE = 50  # consecutive users, who have similar tenure


def simulate_null_world(
    seed: int, trait: str, user_count: int = 1500, item_count: int = 60, *, homophily: bool = False,
    dated: bool = False, day_stamps: bool = False,
) -> tuple[pl.DataFrame, pl.DataFrame]:  # fmt: skip
    """Simulate 10 edges and 6 adoptions per user, where older and more active users have more edges.

    Args:
        seed: Seeds every draw.
        trait: What shortens the delay from an item's launch, one of `TRAITS`. No table holds a user's tenure.
        user_count: The number of users, a multiple of 50.
        item_count: The number of items.
        homophily: Whether cohorts of 50 users with similar tenure share 70% of their edges and half of their items.
        dated: Whether edges have start times, half of them within the log.
        day_stamps: Whether adoption times are rounded down to days.

    Returns:
        The follows table and the actions table.
    """
    rng = np.random.default_rng(seed)
    tenure = np.linspace(1, 0, user_count)
    activity = rng.lognormal(tenure, 0.8)
    popularity = (rng.pareto(1.2, user_count) + 1) * activity

    def draw_users(weight: np.ndarray, cohort: np.ndarray, within_rate: float) -> np.ndarray:
        """Draw users in proportion to `weight`: from `cohort` with probability `within_rate`, or else from all."""
        cumulative = np.append(0, weight.cumsum())
        is_within = rng.random(len(cohort)) < within_rate * homophily
        lower_bound = np.where(is_within, cumulative[COHORT_SIZE * cohort], 0)
        upper_bound = np.where(is_within, cumulative[COHORT_SIZE * (cohort + 1)], cumulative[-1])
        return np.searchsorted(cumulative, rng.uniform(lower_bound, upper_bound), "right") - 1

    follower = rng.choice(user_count, 10 * user_count, p=activity / activity.sum())
    followee = draw_users(popularity, follower // COHORT_SIZE, 0.7)
    item = rng.integers(item_count, size=6 * user_count)
    cohorts = rng.integers(user_count // COHORT_SIZE, size=(item_count, max(user_count // 300, 1)))
    user = draw_users(activity, cohorts[item, rng.integers(cohorts.shape[1], size=len(item))], 0.5)
    speeds = {
        "none": np.ones(user_count),
        "followers": 1 + 0.05 * np.bincount(followee, minlength=user_count),
        "followees": 1 + 0.2 * np.bincount(follower, minlength=user_count),
        "activity": activity,
        "tenure": 1 + 5 * tenure,
    }
    speeds["mixed"] = np.prod(list(speeds.values()), axis=0) ** 0.5
    delay = rng.exponential(3 * DAY, len(user)) / speeds[trait][user]
    time = (START + rng.uniform(0, 25 * DAY, item_count)[item] + delay).astype(np.int64)
    actions = pl.DataFrame({"user": user, "item": item, "time": time // DAY * DAY if day_stamps else time})
    follows = pl.DataFrame({"follower": follower, "followee": followee}).filter(follower != followee)
    if dated:
        follows = follows.with_columns(time=START + rng.integers(-30 * DAY, 30 * DAY, len(follows)))
    adoptions = actions.unique(["user", "item"], keep="first", maintain_order=True)
    return follows, adoptions.filter(pl.col("time") < START + 30 * DAY)
