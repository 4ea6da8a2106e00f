"""Conversion rates and their difference between groups, with 95% intervals that treat users as the sampling units.

A user's rows are correlated, so each rate gets the Wilson interval of its *effective* number of rows: the number of
independent rows that would give the variance that is observed between users. The intervals of the two groups are then
combined by the method of variance estimates recovery (MOVER), which stays valid with few or no hits.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtri

from influence.campaigns.groups import CONTROL, TREATMENT

Z_95 = float(ndtri(0.975))
PRIOR_USER_COUNT = 3  # how many converting users' worth of evidence the assumption of full correlation has


class Rate(NamedTuple):
    value: float
    low: float
    high: float


def estimate_rate(rows: pl.DataFrame) -> Rate:
    """Return the weighted fraction of hits among at least one row of `user`, `is_hit` and `weight`."""
    weight = pl.col("weight")
    users = rows.group_by("user", maintain_order=True).agg(size=weight.sum(), hits=(weight * pl.col("is_hit")).sum())
    sizes = users["size"].to_numpy()
    hits = users["hits"].to_numpy()
    total = sizes.sum()
    rate = float(np.clip(hits.sum() / total, 0, 1))
    # Each variance is a multiple of rate * (1 - rate), and that multiple is the inverse of the effective row count.
    independent = np.square(rows["weight"].to_numpy()).sum() / total**2
    fully_correlated = np.square(sizes).sum() / total**2
    # A few converting users cannot show that a user's rows are independent, so the estimate is shrunk.
    evidence = min(np.count_nonzero(hits), np.count_nonzero(hits < sizes))
    observed = np.square(hits - rate * sizes).sum() / total**2 / (rate * (1 - rate)) if evidence else 0.0
    shrunk = (evidence * observed + PRIOR_USER_COUNT * fully_correlated) / (evidence + PRIOR_USER_COUNT)
    spread = Z_95**2 * float(np.clip(shrunk, independent, fully_correlated))
    center = (rate + spread / 2) / (1 + spread)
    half_width = float(np.sqrt(spread * rate * (1 - rate) + spread**2 / 4)) / (1 + spread)
    return Rate(rate, max(center - half_width, 0.0) if rate else 0.0, min(center + half_width, 1.0))


def estimate_lift(rows: pl.DataFrame) -> dict[str, Any] | None:
    """Compare the groups within the lists that have both, or return None if there is no such list.

    Each list's control rows are weighted to stand for its treatment rows. Otherwise lists with different holdout
    fractions would confound the groups with the lists. Sources that have one group each form one list at each time.

    Args:
        rows: The columns `source` and `time`, which identify a list, and `user`, `group` and `is_hit`.

    Returns:
        The entry `lift` of a measurement, which docs/campaigns.md defines.
    """
    has_both_groups = pl.col("group").drop_nulls().n_unique().over("source", "time") > 1
    rows = rows.with_columns(source=pl.when(has_both_groups).then("source"))
    treatment_count, control_count = (
        (pl.col("group") == name).sum().over("source", "time") for name in (TREATMENT, CONTROL)
    )
    rows = rows.with_columns(weight=treatment_count / control_count).filter(treatment_count > 0, control_count > 0)
    if not len(rows):
        return None
    treatment_rows = rows.filter(group=TREATMENT).with_columns(weight=1.0)
    treatment = estimate_rate(treatment_rows)
    control = estimate_rate(rows.filter(group=CONTROL))
    difference = treatment.value - control.value
    interval = [
        difference - float(np.hypot(treatment.value - treatment.low, control.high - control.value)),
        difference + float(np.hypot(treatment.high - treatment.value, control.value - control.low)),
    ]
    inverse_ratio = _compute_min_ratio(control, treatment)
    return {
        "rows": len(treatment_rows),
        "treatment_rate": treatment.value,
        "control_rate": control.value,
        "absolute": difference,
        "interval": interval,
        "relative": difference / control.value if control.value else None,
        "relative_interval": [
            _compute_min_ratio(treatment, control) - 1,
            1 / inverse_ratio - 1 if inverse_ratio else None,
        ],
        "extra_hits": difference * len(treatment_rows),
        "extra_hits_interval": [bound * len(treatment_rows) for bound in interval],
    }


def _compute_min_ratio(numerator: Rate, denominator: Rate) -> float:
    """Return the ratio r at which the lower MOVER bound of `numerator - r * denominator` is 0."""
    product = numerator.value * denominator.value
    constant = numerator.low * (2 * numerator.value - numerator.low)
    quadratic = denominator.high * (2 * denominator.value - denominator.high)
    return constant / (product + float(np.sqrt(max(product**2 - constant * quadratic, 0)))) if constant else 0.0
