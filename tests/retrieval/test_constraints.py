"""List selection under `top`, `per_user` and `per_item`, against an integer program."""

import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

from influence.retrieval import constraints
from influence.retrieval.candidates import USER_MASK, pack_pairs
from influence.retrieval.constraints import ListLimits, select_list, select_list_from_blocks, solve_list
from influence.retrieval.top_k import build_scored_pairs


def build_pool(values):
    """Return the rows of a matrix [users, items], without its NaN entries."""
    users, items = np.nonzero(~np.isnan(values))
    return build_scored_pairs(pack_pairs(users, items), values[users, items])


def compute_optimum(rows, limits):
    groups = [np.zeros(len(rows), int), rows["pair"] & USER_MASK, rows["pair"] >> 32]
    inequalities = [
        LinearConstraint(group == np.unique(group)[:, None], ub=limit)
        for group, limit in zip(groups, limits, strict=True)
        if limit
    ]
    scale = max(-rows["cost"].min(), 1e-9)
    return -scale * milp(rows["cost"] / scale, constraints=inequalities, integrality=1, bounds=Bounds(0, 1)).fun


def assert_feasible_and_maximal(listed, pool, limits):
    assert np.array_equal(listed, np.unique(listed)) and np.isin(listed, pool).all()
    assert len(listed) <= (limits.top or np.inf)
    has_capacity = ~np.isin(pool["pair"], listed["pair"]) & (len(listed) != limits.top)
    for shift, limit in ((0, limits.per_user), (32, limits.per_item)):
        counts = np.bincount(listed["pair"] >> shift & USER_MASK, minlength=1000)
        assert counts.max() <= (limit or np.inf)
        has_capacity &= counts[pool["pair"] >> shift & USER_MASK] < (limit or np.inf)
    assert not has_capacity.any()


def generate_case(seed):
    generator = np.random.default_rng(seed)
    shape = generator.integers(2, [25, 9])
    product = generator.lognormal(-3, 1.5, (shape[0], 1)) * generator.lognormal(-3, 1.5, shape[1])
    values = [
        generator.random(shape),
        product,
        product * generator.lognormal(0, 0.3, shape),
        generator.integers(0, 3, shape) / 2,
    ][seed % 4]
    values[generator.random(shape) < generator.choice([0, 0.5])] = np.nan
    values[0, 0] = 0.01
    limits = [int(generator.integers(1, stop)) if generator.random() < 0.8 else None for stop in (20, 4, 6)]
    return build_pool(values), ListLimits(*limits)


@pytest.mark.parametrize("tolerance", [1e-4, 0.01])
def test_random_pools_reach_the_optimum_within_the_tolerance(tolerance, monkeypatch):
    monkeypatch.setattr(constraints, "TOLERANCE_RANGE", (tolerance, tolerance))
    for seed in range(60):
        pool, limits = generate_case(seed)
        listed = select_list(pool, limits)
        assert_feasible_and_maximal(listed, pool, limits)
        assert -listed["cost"].sum() * (1 + tolerance) >= compute_optimum(pool, limits), seed
        assert np.array_equal(listed, select_list(np.random.default_rng(seed).permutation(pool), limits))


@pytest.mark.parametrize(("top", "expected"), [(None, 20), (10, 10.1), (15, 15.05)])
def test_pool_on_which_the_best_rows_in_order_give_half_of_the_optimum(top, expected):
    values = np.kron(np.eye(10), [[1.01, 1], [1, 0]])
    listed = select_list(build_pool(np.where(values > 0, values, np.nan)), ListLimits(top, 1, 1))
    assert -listed["cost"].sum() == pytest.approx(expected)


def test_prices_bound_the_gain_from_rows_outside_the_pool():
    for seed in range(60):
        rows, limits = generate_case(seed)
        solution = solve_list(rows[::2], limits, 25, 9)
        bound = -solution.rows["cost"].sum() * 1.0001 + solution.compute_gains(rows[1::2]).clip(0).sum()
        assert bound >= compute_optimum(rows, limits), seed
        unlisted = rows[::2][~np.isin(rows[::2], solution.rows)]
        assert (solution.compute_gains(unlisted) <= 1e-4 * -rows["cost"].min() + 1e-12).all()


def test_rows_on_disk_reach_the_optimum_with_a_small_pool(monkeypatch, tmp_path):
    monkeypatch.setattr(constraints, "MIN_SAMPLE_ROWS", 5)
    monkeypatch.setattr(constraints, "SPOOL_BLOCK_ROWS", 40)
    for seed in range(40):
        pool, limits = generate_case(seed)
        listed = select_list_from_blocks(np.array_split(pool, 3), limits, 25, 9, tmp_path)
        assert_feasible_and_maximal(listed, pool, limits)
        assert -listed["cost"].sum() * 1.0051 >= compute_optimum(pool, limits), seed


def test_empty_pool_gives_an_empty_list():
    pool = build_pool(np.full((1, 1), np.nan))
    assert len(select_list(pool, ListLimits(3, 1, 1))) == 0
    assert len(select_list_from_blocks([pool], ListLimits(3, 1, 1), 0, 0, None)) == 0
