"""The candidate scan and the baselines' product search agree with dense computations on small random logs."""

import numpy as np
import polars as pl
import pytest

from influence.data.reading import read_tables
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan
from influence.retrieval import candidate_scan, item_tiles
from influence.retrieval.candidate_scan import SIGNAL_COUNT, ItemTerms, UserTerms, compute_signals, scan_items
from influence.retrieval.candidates import USER_MASK, Candidates
from influence.retrieval.item_tiles import ItemTiles
from influence.retrieval.products import retrieve_top_products
from influence.retrieval.top_k import build_scored_pairs, select_top_k
from influence.tasks.target import FIRST_ADOPTION


def create_candidates(rng):
    """Return 60 users by 40 items, before the end of a random log, with a tenth of the pairs excluded."""
    follows = pl.DataFrame(rng.integers(60, size=(200, 2)), ["follower", "followee"])
    actions = pl.DataFrame(rng.integers([60, 40, 1000], size=(500, 3)), ["user", "item", "time"])
    tables = read_tables(follows, actions)
    candidates = Candidates(tables, int(tables.log.time[-50]), target=FIRST_ADOPTION)
    pairs = np.concatenate(list(candidates.iterate_all_pairs()))
    candidates.excluded_pairs = pairs[rng.random(len(pairs)) < 0.1]
    return candidates


def list_open_pairs(candidates):
    pairs = np.concatenate(list(candidates.iterate_all_pairs()))
    return pairs[FIRST_ADOPTION.filter_candidates(candidates.tables, candidates.to_queries(pairs))]


@pytest.fixture
def tiles(monkeypatch):
    monkeypatch.setattr(item_tiles, "TILE_SIZE", 16)
    monkeypatch.setattr(candidate_scan, "MAX_SKIPPED_SHARE", 0)
    rng = np.random.default_rng(0)
    candidates = create_candidates(rng)
    horizon = candidates.tables.time_encoding.parse_duration(100)
    return ItemTiles(candidates, horizon, rng.random(len(candidates.item_ids)))


def test_signals_are_logarithms_of_the_history_features(tiles):
    candidates = tiles.candidates
    pairs = list_open_pairs(candidates)
    plan = FeaturePlan.from_tables(candidates.tables, tiles.horizon)
    x = build_history_inputs(candidates.tables, candidates.to_queries(pairs), plan).x
    signals = compute_signals(tiles, pairs, len(tiles))
    features = {  # by signal: the feature and its offset
        0: ("co-adoption.likeness_mean", 1e-3),
        1: ("co-adoption.likeness_recent", 1e-4),
        2: ("co-adoption.late_recent", 1e-4),
        3: ("co-adoption.sequence_recent", 1e-4),
        4: ("exposures.active_followees", 1),
        7: ("two-hop.paths_mean", 1e-4),
        8: ("two-hop.paths_recent", 1e-5),
        9: ("two-hop.shared_mean", 1e-4),
    }
    for signal, (name, offset) in features.items():
        expected = (x[:, plan.column_names.index(name)] - np.log(offset)) / np.log(2)
        assert np.ptp(expected) > 1
        np.testing.assert_allclose(signals[:, signal], expected, atol=0.087)  # the error of linear interpolation


@pytest.mark.parametrize("max_price", [0, 5])
def test_scan_keeps_each_users_highest_keys(tiles, max_price):
    rng = np.random.default_rng(1)
    candidates = tiles.candidates
    users = candidates.users
    item_count = len(tiles.items)

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    prices = max_price * rng.random(item_count)
    item_terms = ItemTerms(draw(item_count), draw(3, item_count), draw(SIGNAL_COUNT, item_count) / 10, prices)
    user_terms = UserTerms(users, draw(len(users), 3), draw(len(users), SIGNAL_COUNT) / 10, rng.random(len(users)))
    quotas = rng.integers(1, item_count, len(users))
    heaps = scan_items(tiles, item_terms, user_terms, quotas, candidates.excluded_pairs)

    pairs = list_open_pairs(candidates)
    rows = np.searchsorted(users, pairs & USER_MASK)
    ranks = tiles.ranks[pairs >> 32]
    weights = user_terms.weights[rows] + item_terms.weights.T[ranks]
    keys = item_terms.terms[ranks] + (user_terms.vectors @ item_terms.vectors)[rows, ranks]
    keys += (weights * compute_signals(tiles, pairs, len(tiles))).sum(1)
    keys -= np.log1p(prices[ranks] / user_terms.thresholds[rows])
    for row, quota in enumerate(quotas):
        expected = ranks[rows == row][np.argsort(-keys[rows == row])][:quota]
        actual = heaps.ranks[heaps.offsets[row] : heaps.offsets[row + 1]]
        assert sorted(actual[actual >= 0]) == sorted(expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("top", "per_user"), [(1, None), (100, None), (100, 3), (10_000, 5), (10_000, None)])
def test_product_search_is_exact(seed, top, per_user):
    rng = np.random.default_rng(seed)
    candidates = create_candidates(rng)
    user_factors = rng.lognormal(0, seed / 2 + 0.01, len(candidates.user_ids))
    item_factors = rng.lognormal(0, 1, len(candidates.item_ids))
    pairs = list_open_pairs(candidates)
    scored_pairs = build_scored_pairs(pairs, user_factors[pairs & USER_MASK] * item_factors[pairs >> 32])
    actual = retrieve_top_products(user_factors, item_factors, candidates, top, per_user)
    np.testing.assert_array_equal(actual, select_top_k([scored_pairs], top, per_user))
