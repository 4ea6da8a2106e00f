"""Top-k retrieval and sampled metrics agree with exhaustive scoring of a simulated log.

Retrieval scores a subset of the (user, item) pairs to find those most likely to be adopted within the horizon.
A pair is exposed if a followee of the user has adopted the item.
"""

from functools import cache

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import influence
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.evaluation import list_evaluation
from influence.evaluation.holdout import evaluate_run
from influence.features.plan import FeaturePlan
from influence.inference.lists import retrieve_list
from influence.inference.predictor import Predictor
from influence.retrieval import candidate_pool, item_tiles, search
from influence.retrieval.candidates import USER_MASK, Candidates, pack_pairs
from influence.retrieval.constraints import ListLimits, select_list
from influence.retrieval.heuristics import compute_decayed_counts
from influence.retrieval.top_k import build_scored_pairs
from influence.tasks.forecast import ForecastTask
from influence.tasks.target import FIRST_ADOPTION
from tests.helpers.large_scenario import read_large_tables, simulate_large_log, train_large_model

FORECAST_TIME = START + 26 * DAY
PAIR_COLUMNS = ["user", "item"]


@pytest.fixture
def scored_pair_counts(monkeypatch):
    """Record the pair count of each scoring call, with the first retrieval round scaled down to this log."""
    monkeypatch.setattr(search, "MAX_EXHAUSTIVE_PAIRS", 0)
    monkeypatch.setattr(search, "MIN_ROUND_PAIRS", 2000)
    monkeypatch.setattr(candidate_pool, "FIRST_BATCH_USERS", 500)
    monkeypatch.setattr(item_tiles, "TILE_SIZE", 64)
    counts = []
    score_candidates = Predictor.score_candidates

    def count_and_predict(self, queries):
        counts.append(len(queries.user))
        return score_candidates(self, queries)

    monkeypatch.setattr(Predictor, "score_candidates", count_and_predict)
    return counts


@cache
def predict_exhaustively(time=FORECAST_TIME):
    return train_large_model().predict(read_large_tables(), at=time, top=10**6, exhaustive=True, reasons=False)


@pytest.mark.parametrize(
    "arguments",
    [
        {"top": 100},
        {"top": 3000},
        {"per_user": 3},
        {"per_user": 1, "top": 400},
        {"top": 500, "item": range(0, 160, 2)},
        {"top": 500, "exclude": "head"},
        {"per_user": 2, "user": range(0, 2500, 3), "exclude": "head"},
    ],
    ids=str,
)
def test_retrieval_recovers_99_percent_of_probability_mass_from_under_half_of_pairs(arguments, scored_pair_counts):
    expected = predict_exhaustively()
    if "exclude" in arguments:  # exclude the top pairs, and all pairs of the top users
        users = expected.select("user").head(30)
        arguments = arguments | {"exclude": pl.concat([expected[:2000].select(PAIR_COLUMNS), users], how="diagonal")}
        expected = expected[2000:].join(users, "user", "anti", maintain_order="left")
    for column in arguments.keys() & set(PAIR_COLUMNS):
        expected = expected.filter(pl.col(column).is_in(list(arguments[column])))
    eligible = expected
    expected = expected.filter(pl.int_range(pl.len()).over("user") < arguments.get("per_user", 160))[
        : arguments.get("top")
    ]
    scored_pair_counts.clear()
    actual = train_large_model().predict(read_large_tables(), at=FORECAST_TIME, reasons=False, **arguments)
    assert (
        len(actual)
        == len(expected)
        == len(actual.join(eligible, PAIR_COLUMNS))
        == actual.select(PAIR_COLUMNS).n_unique()
    )
    assert 0.99 <= actual["probability"].sum() / expected["probability"].sum() <= 1 + 1e-6
    assert sum(scored_pair_counts) < len(eligible) / 2


@pytest.mark.parametrize(("top", "per_user"), [(300, None), (300, 1), (None, 3)])
def test_retrieval_is_accurate_when_the_most_active_are_unrepresentative(top, per_user, scored_pair_counts):
    """Many users already adopted the top item; the most active user adopted many inactive items."""
    rng = np.random.default_rng(0)
    rows = [(0, item, 500) for item in range(100, 200)]
    rows += [(user, 0, 1000) for user in range(600)] + [(user, 60 + user % 40, 0) for user in range(3000)]
    rows += [(user, item, 1000) for item in range(1, 50) for user in rng.choice(range(1, 3000), 100 // item, False)]
    actions = pl.DataFrame(rows, ["user", "item", "time"], orient="row")
    tables = read_tables(pl.DataFrame({"follower": [0], "followee": [1]}), actions)
    candidates = Candidates(tables, int(tables.log.time[-1]), target=FIRST_ADOPTION)
    horizon = tables.time_encoding.parse_duration(100)
    user_activity, item_activity = compute_decayed_counts(candidates, horizon)
    truth = (
        np.outer(item_activity, user_activity + 0.1)
        * rng.lognormal(0, 0.3, (len(item_activity), len(user_activity)))
        / 1e5
    )
    truth[tables.log.item, tables.log.user] = 0

    def score_pairs(pairs):
        return build_scored_pairs(pairs, truth[pairs >> 32, pairs & USER_MASK])

    actual = search.retrieve_top_pairs(
        score_pairs, candidates, FeaturePlan.from_tables(tables, horizon), ListLimits(top, per_user)
    )
    expected = np.sort(np.sort(truth, 0)[::-1][:per_user], None)[::-1][:top]
    assert -actual["cost"].sum() > 0.99 * expected.sum()


@pytest.mark.parametrize("limits", [(300, None, 10), (None, None, 5), (None, 1, 4), (400, 2, 20)], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_retrieval_respects_item_limits_and_weights(limits, is_weighted, scored_pair_counts):
    predictor, time = train_large_model()._prepare_forecast(read_large_tables(), FORECAST_TIME, None, None)
    candidates = predictor.build_candidates(time)
    if is_weighted:
        candidates.item_weights = np.random.default_rng(0).lognormal(3, 1.5, len(candidates.item_ids))
    frame = predict_exhaustively()
    users = predictor.tables.users.get_indices(frame["user"].cast(pl.String))
    pairs = pack_pairs(users, predictor.tables.items.get_indices(frame["item"].cast(pl.String)))
    values = frame["probability"].to_numpy() * candidates.get_weights(pairs)
    expected = select_list(build_scored_pairs(pairs, values), ListLimits(*limits))
    scored_pair_counts.clear()
    actual = retrieve_list(predictor, candidates, ListLimits(*limits))
    assert len(np.unique(actual["pair"])) == len(actual) == len(expected)
    assert np.bincount(actual["pair"] >> 32).max() <= limits[2]
    assert np.bincount(actual["pair"] & USER_MASK).max() <= (limits[1] or np.inf)
    assert actual["cost"].sum() / expected["cost"].sum() == pytest.approx(1, abs=0.01)
    assert sum(scored_pair_counts) < len(pairs) / 2


def test_viewed_pairs_are_retrieved_however_unlikely_they_are_otherwise(scored_pair_counts):
    rng = np.random.default_rng(0)
    adoptions = pl.DataFrame({"user": rng.integers(2000, size=8000), "item": rng.zipf(1.3, 8000) % 200})
    views = pl.DataFrame(rng.integers([2000, 200], size=(50, 2)), ["user", "item"]).join(
        adoptions, PAIR_COLUMNS, "anti"
    )
    actions = pl.concat([adoptions.with_columns(action=pl.lit("buy")), views.with_columns(action=pl.lit("view"))])
    tables = read_tables(None, actions.with_columns(time=rng.integers(1000, size=len(actions))), action=["buy"])
    candidates = Candidates(tables, tables.last_action_time, target=FIRST_ADOPTION)
    users = tables.users.get_indices(views["user"].cast(pl.String))
    viewed_pairs = np.intersect1d(
        pack_pairs(users, tables.items.get_indices(views["item"].cast(pl.String))),
        np.concatenate(list(candidates.iterate_all_pairs())),
    )
    horizon = tables.time_encoding.parse_duration(100)
    item_activity = compute_decayed_counts(candidates, horizon)[1]

    def score_pairs(pairs):
        pairs = pairs[FIRST_ADOPTION.filter_candidates(tables, candidates.to_queries(pairs))]
        return build_scored_pairs(pairs, np.where(np.isin(pairs, viewed_pairs), 0.9, item_activity[pairs >> 32] / 1e5))

    plan = FeaturePlan.from_tables(tables, horizon)
    actual = search.retrieve_top_pairs(score_pairs, candidates, plan, ListLimits(len(viewed_pairs)))
    assert len(viewed_pairs) > 30
    np.testing.assert_array_equal(np.sort(actual["pair"]), viewed_pairs)


def test_list_is_independent_of_thread_count_and_future_rows(scored_pair_counts):
    truncated_tables = train_large_model().read(
        simulate_large_log().follows, simulate_large_log().actions.filter(pl.col("time") <= FORECAST_TIME)
    )
    single_threaded = influence.Forecaster(train_large_model().run, threads=1).predict(
        truncated_tables, at=FORECAST_TIME, top=500
    )
    assert set(single_threaded.select(PAIR_COLUMNS).rows()) == set(
        train_large_model().predict(read_large_tables(), at=FORECAST_TIME, top=500).select(PAIR_COLUMNS).rows()
    )


def compute_labels(frame):
    """Return whether each row's pair was adopted within a day of its time."""
    joined = frame.join(simulate_large_log().actions, PAIR_COLUMNS, "left", maintain_order="left")
    return (joined["time_right"] <= joined["time"] + DAY).fill_null(False).to_numpy()


def test_sampled_metric_intervals_contain_exhaustive_values():
    run = train_large_model().run
    ticks_per_second = 10**6
    task = ForecastTask.from_tables(
        read_large_tables(),
        run.options,
        FORECAST_TIME * ticks_per_second,
        run.horizon,
        (FORECAST_TIME + DAY * 3 // 2) * ticks_per_second,
    )
    metrics = evaluate_run(Predictor(run, task.tables), task, 0)
    times = (task.test_forecast_times // ticks_per_second).tolist()
    lists = [predict_exhaustively(time) for time in times]
    all_pairs = pl.concat(lists).sort("probability", descending=True)
    all_pairs = all_pairs.with_columns(label=compute_labels(all_pairs))

    def compute_exact_metrics(rows):
        label = rows["label"].to_numpy()
        probability = rows["probability"].to_numpy()
        return {"auc": roc_auc_score(label, probability), "calibration": probability.sum() / label.sum()}

    exposed = all_pairs.filter(status="exposed")
    truth = compute_exact_metrics(exposed)
    for name, fraction in (("0.1pct", 0.001), ("1pct", 0.01), ("10pct", 0.1)):
        head = exposed["label"][: round(fraction * len(exposed))]
        truth |= {f"recall_at_{name}": head.sum() / exposed["label"].sum(), f"precision_at_{name}": head.mean()}
    is_negative = ~pl.col("label")
    lower_ranked_share = (is_negative.sum() - is_negative.cum_sum()) / is_negative.sum()
    truth["same_item_auc"] = exposed.select(
        lower_ranked_share.over("item", "time").filter("label").fill_nan(None).mean()
    ).item()
    assert metrics["intervals"].keys() - truth.keys() == {"no_graph_auc", "network_lift"}
    for actual, exact_metrics in (
        (metrics, truth),
        (metrics["slices"]["unexposed"], compute_exact_metrics(all_pairs.filter(status="unexposed"))),
    ):
        for name, value in exact_metrics.items():
            low, high = actual["intervals"][name]
            assert low <= value <= high and (high - low < value or "0.1pct" in name), name
    assert metrics["candidates"] == pytest.approx(len(exposed) / len(times), rel=0.05)

    assert metrics["lists"][0]["moments"] == 1
    for list_metrics in metrics["lists"]:
        head = lists[0][: list_metrics["top"]]
        assert list_metrics["caught"] == pytest.approx(compute_labels(head).sum(), rel=0.02, abs=1)
        assert list_metrics["promised"] == pytest.approx(head["probability"].sum(), rel=0.01)
        assert (
            list_metrics["adoptions"]
            == simulate_large_log().actions["time"].is_between(times[0] + 1, times[0] + DAY).sum()
        )


def test_baselines_match_documented_formulas():
    (evaluation,) = list_evaluation.evaluate_windows(
        {"model": Predictor(train_large_model().run, read_large_tables())}, [FORECAST_TIME * 10**6], 1000
    )
    past = simulate_large_log().actions.filter(pl.col("time") <= FORECAST_TIME)
    users, items = (
        past.group_by(key).agg(
            ((pl.col("time") - FORECAST_TIME) / (decay_days * DAY)).exp().sum().alias(f"{key} activity")
        )
        for key, decay_days in (("user", 4), ("item", 1))
    )
    pairs = users.join(items, how="cross").join(past, PAIR_COLUMNS, "anti").with_columns(time=FORECAST_TIME)
    expected = pairs.sort(pl.col("user activity") * pl.col("item activity"), descending=True)[:1000]
    np.testing.assert_array_equal(evaluation.lists["rule"].is_hit, compute_labels(expected))
    np.testing.assert_allclose(evaluation.lists["trending"].probability, items["item activity"].max(), rtol=2e-3)
    hit_counts = {name: outcome.is_hit.sum() for name, outcome in evaluation.lists.items()}
    assert hit_counts["model"] > hit_counts["rule"] > hit_counts["trending"]


def test_new_user_list_contains_items_adopted_next():
    predictions = train_large_model().predict(read_large_tables(), at=FORECAST_TIME, user="newcomer", top=10)
    assert predictions["user"].to_list() == ["newcomer"] * 10
    assert set(predictions["status"]) == {"unexposed"}
    upcoming = simulate_large_log().actions.filter(pl.col("time").is_between(FORECAST_TIME + 1, FORECAST_TIME + DAY))[
        "item"
    ]
    assert upcoming.is_in(predictions["item"].cast(pl.Int32).implode()).mean() > 4 * 10 / 160


def test_new_item_gets_likely_adopters_and_expected_count():
    predictions = train_large_model().predict(read_large_tables(), at=FORECAST_TIME, item="brand new", top=250)
    launch = (
        simulate_large_log()
        .actions.group_by("item")
        .agg(launch=pl.col("time").min())
        .filter(pl.col("launch") > FORECAST_TIME - 4 * DAY)
    )
    first_day = simulate_large_log().actions.join(launch, "item").filter(pl.col("time") <= pl.col("launch") + DAY)
    assert first_day["user"].is_in(predictions["user"].implode()).mean() > 2 * 250 / 2500
    expected, low, high = (
        train_large_model()
        .adopters(read_large_tables(), at=FORECAST_TIME, item="brand new")
        .select("expected", "low", "high")
        .row(0)
    )
    # The launch comes at any time within the day, so on average it has half a day of adoptions.
    assert 0.25 < expected / (len(first_day) / len(launch)) < 1
    assert low < expected < high


@cache
def read_tables_with_catalog():
    """The items table lists each item within a day before its launch, beside 800 that never launch and a new one."""
    launch = simulate_large_log().actions.group_by("item").agg(pl.col("time").min()).sort("item")
    upcoming = launch.with_columns(pl.col("time") - 1 - pl.int_range(pl.len()) * 7919 % DAY)
    dormant_items = pl.DataFrame({"item": range(1000, 1800), "time": START})
    new_items = pl.DataFrame({"item": [5000], "time": FORECAST_TIME - 1})
    return train_large_model().read(
        simulate_large_log().follows,
        simulate_large_log().actions,
        items=pl.concat([upcoming, dormant_items, new_items], how="vertical_relaxed"),
    )


def test_recently_listed_item_is_retrieved_among_dormant_ones():
    arguments = {"at": FORECAST_TIME, "user": range(150), "per_user": 10, "reasons": False}
    expected = train_large_model().predict(read_tables_with_catalog(), exhaustive=True, **arguments)
    actual = train_large_model().predict(read_tables_with_catalog(), **arguments)
    assert (actual["item"] == 5000).sum() >= 0.9 * (expected["item"] == 5000).sum() > 10
    assert actual["probability"].sum() > 0.99 * expected["probability"].sum()


def test_unadopted_catalog_item_is_weighted_by_historical_launch_rate():
    tables = read_tables_with_catalog()
    launch = simulate_large_log().actions.group_by("item").agg(pl.col("time").min()).sort("item")
    unknown, new, dormant = train_large_model().predict(
        tables, queries=[(7, item, FORECAST_TIME) for item in (9999, 5000, 1000)]
    )["probability"]
    assert new / unknown > 0.9
    assert dormant / unknown < 0.001
    predictions = train_large_model().predict(tables, at=FORECAST_TIME, user=7)["item"]
    assert 5000 in predictions
    assert 1000 in predictions
    assert launch.filter(pl.col("time") > FORECAST_TIME + DAY)["item"][0] not in predictions
