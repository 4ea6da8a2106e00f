"""How often the 95% intervals of `measure` cover a planted effect: `python -m benchmarks.lift_coverage`.

In each simulated campaign a quarter of the users make all hits, so that a user's rows are correlated.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from influence.campaigns.lift import estimate_lift

SEED_COUNT = 1000


class Campaign(NamedTuple):
    user_count: int
    max_rows: int  # for one user
    rate: float  # of conversion, without treatment
    holdout: float


CAMPAIGNS = [
    Campaign(5000, 1, 0.05, 0.1),
    Campaign(2000, 9, 0.15, 0.1),
    Campaign(500, 9, 0.1, 0.2),
    Campaign(1000, 5, 0.01, 0.1),
    Campaign(200, 3, 0.005, 0.1),
]


def simulate_rows(campaign: Campaign, effect: float, seed: int) -> pl.DataFrame:
    """Return the input of `estimate_lift` for a treatment that multiplies the rate by `1 + effect`."""
    generator = np.random.default_rng(seed)
    user_count = campaign.user_count
    users = np.repeat(np.arange(user_count), generator.integers(1, campaign.max_rows + 1, user_count))
    is_control = (generator.random(user_count) < campaign.holdout)[users]
    is_buyer = (generator.random(user_count) < 0.25)[users]
    is_hit = generator.random(len(users)) < 4 * campaign.rate * is_buyer * np.where(is_control, 1, 1 + effect)
    groups = pl.Series(["treatment", "control"]).gather(is_control.astype(int))
    return pl.DataFrame({"user": users, "is_hit": is_hit, "group": groups}).with_columns(source=0, time=0)


def measure_coverage(campaign: Campaign, effect: float, seed_count: int) -> np.ndarray:
    """Return the fractions of seeds in which the absolute and the relative interval cover the truth."""
    is_covered = []
    for seed in range(seed_count):
        lift = estimate_lift(simulate_rows(campaign, effect, seed))
        assert lift is not None
        cases = ((lift["interval"], campaign.rate * effect), (lift["relative_interval"], effect))
        is_covered.append([low <= truth and (high is None or truth <= high) for (low, high), truth in cases])
    return np.mean(is_covered, axis=0)


if __name__ == "__main__":
    for campaign in CAMPAIGNS:
        for effect in (0, 0.4):
            print(campaign, f"effect {effect}:", measure_coverage(campaign, effect, SEED_COUNT), flush=True)
