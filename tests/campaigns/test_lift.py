"""The intervals of rates and of the lift, against published values and on simulated campaigns."""

import polars as pl
import pytest
from scipy.stats import binomtest

from benchmarks.lift_coverage import Campaign, measure_coverage
from influence.campaigns.lift import estimate_lift, estimate_rate


def build_rows(treatment, control, time=0):
    """Return one row for each user, from each group's (hits, rows)."""
    groups = {"treatment": treatment, "control": control}
    rows = [(name, index < hits) for name, (hits, count) in groups.items() for index in range(count)]
    frame = pl.DataFrame(rows, ["group", "is_hit"], orient="row")
    return frame.with_columns(user=pl.int_range(pl.len()) + 10_000 * time, source=0, time=time)


@pytest.mark.parametrize("hits", [0, 1, 17, 40])
def test_rate_of_independent_rows_has_the_wilson_interval(hits):
    rows = build_rows((hits, 40), (0, 0)).with_columns(weight=1.0)
    expected = (hits / 40, *binomtest(hits, 40).proportion_ci(method="wilson"))
    assert estimate_rate(rows) == pytest.approx(expected)
    assert estimate_rate(pl.concat([rows] * 5)) == pytest.approx(expected), "a user's identical rows add no evidence"


@pytest.mark.parametrize(
    ("treatment", "control", "expected"),
    [
        ((56, 70), (48, 80), [0.0524, 0.3339]),
        ((5, 56), (0, 29), [-0.0381, 0.1926]),
        ((0, 10), (0, 20), [-0.1611, 0.2775]),
    ],
)
def test_difference_has_the_hybrid_score_interval_of_newcombe(treatment, control, expected):
    lift = estimate_lift(build_rows(treatment, control))
    assert lift["interval"] == pytest.approx(expected, abs=1e-4)
    assert (lift["relative_interval"][0] > 0) == (expected[0] > 0)
    assert (lift["relative"] is None) == (lift["relative_interval"][1] is None) == (control[0] == 0)


def test_lists_with_different_holdouts_do_not_create_a_lift():
    lift = estimate_lift(pl.concat([build_rows((50, 100), (50, 100)), build_rows((90, 900), (10, 100), time=1)]))
    assert lift["absolute"] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("effect", [0, 0.4])
def test_intervals_cover_the_planted_effect(effect):
    assert measure_coverage(Campaign(500, 9, 0.15, 0.3), effect, 200) == pytest.approx(0.95, abs=0.035)
