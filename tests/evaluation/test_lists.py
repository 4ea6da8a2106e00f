"""List metrics and baselines, recomputed from the lists of `predict` and the rows of simulated logs."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import ndcg_score

from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.evaluation import similarity, user_lists
from influence.evaluation.activity import summarize_activity
from influence.evaluation.bounds import flatten_metrics
from influence.evaluation.list_evaluation import evaluate_windows, summarize_windows
from influence.evaluation.similarity import HistorySnapshot, SimilarityModel
from influence.retrieval.candidates import USER_MASK, pack_pairs
from influence.tasks.target import FIRST_ADOPTION
from tests.evaluation.repeat_scenario import simulate_repeats, train_repeat_model

TICKS_PER_SECOND = 10**6
HORIZON = 2 * DAY
FORECAST_TIME = START + 10 * DAY
PAIR = ["user", "item"]
UNKNOWN_ID = 10**6


@cache
def read_repeat_tables():
    return train_repeat_model().read(actions=simulate_repeats().actions)


def evaluate_window():
    predictor = train_repeat_model().predictors.get_predictor(read_repeat_tables())
    return evaluate_windows({"model": predictor}, [FORECAST_TIME * TICKS_PER_SECOND], 200)


@cache
def compute_metrics():
    return summarize_windows(evaluate_window(), "model", [200], seed=0)


def predict_list(**arguments):
    return train_repeat_model().predict(read_repeat_tables(), at=FORECAST_TIME, **arguments)


def split_actions():
    """Return the rows up to the forecast time, and the distinct pairs of the window."""
    actions = simulate_repeats().actions.select(*PAIR, "time").unique()
    future = actions.filter(pl.col("time").is_between(FORECAST_TIME, FORECAST_TIME + HORIZON, "right"))
    return actions.filter(pl.col("time") <= FORECAST_TIME), future.select(PAIR).unique()


def rank_by_decayed_count(rows, keys, decay_horizons):
    count = ((pl.col("time") - FORECAST_TIME) / (decay_horizons * HORIZON)).exp().sum()
    return rows.group_by(keys).agg(count=count).sort("count", descending=True)


def count_hits(listed, actual):
    keys = [key for key in PAIR if key in listed.columns]
    return len(actual.join(listed.select(keys), keys, "semi"))


def test_recall_and_ndcg_match_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.random((20, 30))
    labels = rng.random(scores.shape) < np.linspace(0, 0.8, 20)[:, None]
    labels[:, 0] = True
    users, items = np.nonzero(scores >= np.sort(scores)[:, [-10]])
    listed = pack_pairs(users, items)[np.argsort(-scores[users, items])]
    actual = np.sort(pack_pairs(*np.nonzero(labels)))
    recall, ndcg = user_lists.compute_recall_and_ndcg(listed, actual, np.arange(20)).T
    np.testing.assert_allclose(recall, labels[users, items].reshape(20, 10).sum(1) / labels.sum(1))
    np.testing.assert_allclose(
        ndcg, [ndcg_score([row], [score], k=10) for row, score in zip(labels, scores, strict=True)]
    )


def test_user_recall_is_that_of_predicted_lists(monkeypatch):
    monkeypatch.setattr(user_lists, "SAMPLED_USER_COUNT", 1000)
    monkeypatch.setattr(user_lists, "SAMPLED_NEW_USER_COUNT", 1000)
    result = summarize_windows(evaluate_window(), "model", [200], seed=0)["user_lists"]
    history, actual = split_actions()

    def compute_recalls(listed):
        rows = (
            actual.join(listed.select(*PAIR, hit=1), PAIR, "left")
            .group_by("user")
            .agg(recall=pl.col("hit").fill_null(0).mean())
        )
        return rows.join(history.group_by("user").len(), "user", "left").fill_null(0)

    recalls = compute_recalls(predict_list(per_user=10, user=actual["user"].unique().to_list()))
    groups = result["by_history"]
    for entry, low, high in ((result, 1, 1e9), (groups["0"], 0, 0), (groups["1-3"], 1, 3), (groups["4+"], 4, 1e9)):
        expected = recalls.filter(pl.col("len").is_between(low, high))["recall"]
        assert entry["users"] == len(expected) > 0
        assert entry["recall"] == pytest.approx(expected.mean())
    for name, listed in {
        "frequency": rank_by_decayed_count(history, PAIR, 16).group_by("user", maintain_order=True).head(10),
        "trending": actual.select("user").unique().join(rank_by_decayed_count(history, "item", 1)[:10], how="cross"),
    }.items():
        expected = compute_recalls(listed).filter(pl.col("len") > 0)["recall"].mean()
        assert result["rivals"][name]["recall"] == pytest.approx(expected)


def test_user_sample_is_bounded_and_repeatable(monkeypatch):
    monkeypatch.setattr(user_lists, "SAMPLED_USER_COUNT", 15)
    monkeypatch.setattr(user_lists, "SAMPLED_NEW_USER_COUNT", 2)
    first, second = (evaluate_window()[0].user_lists for _ in range(2))
    assert ((first.history_length > 0).sum(), (first.history_length == 0).sum()) == (15, 2)
    np.testing.assert_array_equal(first.user, second.user)


def test_global_lists_count_each_pair_once_and_by_item_age():
    (result,) = compute_metrics()["lists"]
    history, actual = split_actions()
    listed = predict_list(top=200)
    assert (result["caught"], result["adoptions"]) == (count_hits(listed, actual), len(actual))
    assert result["rivals"]["frequency"]["caught"] == count_hits(rank_by_decayed_count(history, PAIR, 16)[:200], actual)
    ages = history.group_by("item").agg(age=(FORECAST_TIME - pl.min("time")) / HORIZON)
    actual = actual.join(ages, "item", "left").fill_null(-1)
    for group, (low, high) in {"unlaunched": (-1, 0), "0-1": (0, 1), "1-4": (1, 4), "4+": (4, 1e9)}.items():
        rows = actual.filter(pl.col("age").is_between(low, high, "left"))
        entry = result["by_item_age"][group]
        assert (entry["caught"], entry["adoptions"]) == (count_hits(listed, rows), len(rows))


@pytest.mark.parametrize(
    ("entity", "listed_entity", "size", "popular_name", "decay", "early_name"),
    [
        ("user", "item", 10, "trending", 1, "earlier_new_users"),
        ("item", "user", 200, "active_users", 4, "early_adopters"),
    ],
)
def test_cold_start_lists_are_judged_by_arrivals(entity, listed_entity, size, popular_name, decay, early_name):
    result = compute_metrics()[f"new_{entity}_lists"]
    history, actual = split_actions()
    actual = actual.join(history, entity, "anti")
    assert (result["arrivals"], result["adoptions"]) == (actual[entity].n_unique(), len(actual))
    listed = predict_list(**{entity: UNKNOWN_ID}, top=size).select(listed_entity)
    assert result["caught"] == count_hits(listed, actual) > 0
    early = history.filter(pl.col("time") <= pl.min("time").over(entity) + HORIZON)
    baseline_hits = {
        popular_name: count_hits(rank_by_decayed_count(history, listed_entity, decay)[:size], actual),
        early_name: count_hits(rank_by_decayed_count(early, listed_entity, 4)[:size], actual),
    }
    assert {name: entry["caught"] for name, entry in result["rivals"].items()} == baseline_hits
    assert flatten_metrics(compute_metrics())[f"new_{entity}_lead"] == result["caught"] - max(baseline_hits.values())


@cache
def simulate_tastes():
    """Return 3,000 actions in 100 time units. Each of 300 users picks among the 10 items of their group, of 100."""
    rng = np.random.default_rng(0)
    user = rng.integers(300, size=3000)
    item = user % 10 * 10 + rng.integers(10, size=len(user))
    return pl.DataFrame({"user": user, "item": item, "time": rng.integers(100, size=len(user))})


def build_similarity_list(actions, time=60, top=900, per_user=3):
    tables = read_tables(None, actions)
    ticks = [tables.time_encoding.parse_time(value) for value in (time, 10)]
    model = SimilarityModel.tune(tables, FIRST_ADOPTION, *ticks, seed=0)
    pairs = model.retrieve_top_pairs(HistorySnapshot(tables, FIRST_ADOPTION, *ticks), top, per_user)["pair"]
    columns = {"user": tables.users.ids.gather(pairs & USER_MASK), "item": tables.items.ids.gather(pairs >> 32)}
    return pl.DataFrame(columns).cast(pl.Int64)


def test_similarity_finds_planted_tastes_and_lists_no_adopted_pair():
    listed = build_similarity_list(simulate_tastes())
    history = simulate_tastes().filter(pl.col("time") <= 60)
    assert len(listed) == 3 * history["user"].n_unique()
    assert (listed["item"] // 10 == listed["user"] % 10).mean() > 0.9
    assert count_hits(listed, history) == 0


def test_similarity_ignores_later_rows():
    actions = simulate_tastes()
    assert build_similarity_list(actions).equals(build_similarity_list(actions.filter(pl.col("time") <= 60)))


@pytest.mark.parametrize("per_user", [None, 2])
def test_similarity_list_does_not_depend_on_the_block_size(monkeypatch, per_user):
    expected = build_similarity_list(simulate_tastes(), top=15_000, per_user=per_user)
    monkeypatch.setattr(similarity, "BLOCK_PAIR_COUNT", 3000)
    assert build_similarity_list(simulate_tastes(), top=15_000, per_user=per_user).equals(expected)


def test_similarity_makes_a_list_without_a_tuning_window():
    assert len(build_similarity_list(simulate_tastes(), time=5, top=50)) == 50


def test_activity_counts_every_event_and_finds_a_spike():
    rng = np.random.default_rng(0)
    days = np.append(rng.uniform(0, 120, 6000), rng.uniform(80, 81, 1500))
    actions = pl.DataFrame({"user": np.arange(len(days)), "item": rng.integers(50, size=len(days))})
    tables = read_tables(None, actions.with_columns(time=START + (days * DAY).astype(int)))
    activity = summarize_activity(tables, DAY * TICKS_PER_SECOND)
    assert (activity["bin"], sum(activity["counts"])) == ("1d", len(days))
    assert np.argmax(activity["counts"]) == 80
    (anomaly,) = activity["anomalies"]
    start, end = (tables.time_encoding.parse_time(anomaly[key]) / TICKS_PER_SECOND for key in ("start", "end"))
    assert anomaly["code"] == "spike"
    assert start < START + 80.5 * DAY < end


def test_activity_of_monthly_timestamps_has_one_bin_per_month():
    times = [f"{2020 + month // 12}-{month % 12 + 1:02}-01" for month in range(30) for _ in range(5)]
    tables = read_tables(None, pl.DataFrame({"user": range(len(times)), "item": 0, "time": times}))
    assert summarize_activity(tables, 31 * DAY * TICKS_PER_SECOND)["counts"] == [5] * 30
