"""`backtest` trains on the data before each period and evaluates on that period; tested on simulated data."""

import json
import re

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.reading import read_tables
from influence.features.plan import FeaturePlan
from influence.options import Options
from influence.reporting import text
from influence.tasks.forecast import ForecastTask
from influence.training.fitting import Fitter
from tests.evaluation.repeat_scenario import simulate_repeats
from tests.helpers.html_page import HtmlPage
from tests.helpers.scenario import FAST_FLAGS, FAST_OPTIONS, build_scenario


def test_backtest_compares_models_and_baselines_across_periods(cli, files, tmp_path):
    flags = "--model", "gbdt", "--model", "count", "--periods", 2, "--top", 50, "--top", 500, "--per-user", 2
    result = cli("backtest", *files.flags, *FAST_FLAGS, *flags, "--json", "--out", tmp_path / "page.html")
    metrics = json.loads(result.out)
    assert [list_metrics["top"] for list_metrics in metrics["lists"]] == [50, 500]
    assert len(metrics["periods"]) == 2
    list_metrics = metrics["lists"][1]
    assert set(list_metrics["rivals"]) == {"count", "no-graph", "similarity", "rule", "trending"}
    assert (
        list_metrics["rivals"]["count"]["caught"]
        == metrics["models"]["count"]["lists"][1]["caught"]
        < list_metrics["caught"]
    )
    assert (
        list_metrics["caught"]
        == sum(period["lists"][1]["caught"] for period in metrics["periods"])
        < list_metrics["adoptions"]
    )
    assert list_metrics["interval"][0] < list_metrics["caught"] < list_metrics["interval"][1]
    assert 0.5 < list_metrics["promised"] / list_metrics["caught"] < 2
    assert 0 <= metrics["intervals"]["auc"][0] < metrics["auc"] < metrics["intervals"]["auc"][1] <= 1
    assert (
        f"{list_metrics['caught']:,} Caught by {list_metrics['moments']} lists of 500"
        in HtmlPage(tmp_path / "page.html").text
    )
    assert re.search(f"caught by the top 500 +{list_metrics['caught']} ", text.format_backtest(metrics))

    user_lists = metrics["user_lists"]
    period_lists = [period["user_lists"] for period in metrics["periods"]]
    recalls, user_counts = ([entry[key] for entry in period_lists] for key in ("recall", "users"))
    assert user_lists["recall"] == pytest.approx(np.average(recalls, weights=user_counts))
    assert user_lists["rivals"]["count"]["recall"] == metrics["models"]["count"]["user_lists"]["recall"]
    assert metrics["new_item_lists"]["caught"] == sum(
        period["new_item_lists"]["caught"] for period in metrics["periods"]
    )

    aucs = [period["auc"] for period in metrics["periods"]]
    assert metrics["ranges"]["auc"] == sorted(aucs)
    assert np.ptp(metrics["intervals"]["auc"]) < 0.15
    period_lists = [period["lists"][1] for period in metrics["periods"]]
    leads = sorted(entry["caught"] - entry["rivals"]["rule"]["caught"] for entry in period_lists)
    assert f"  {leads[0]:+} to {leads[1]:+}\n" in text.format_backtest(metrics)

    starts = [start for start, _ in metrics["spans"]]
    assert all(re.fullmatch(r"2024-01-\d\d \d\d:\d\d:\d\d UTC", start) for start in starts)
    assert all(
        start in text.format_backtest(metrics) and start[:16] in HtmlPage(tmp_path / "page.html").text
        for start in starts
    )
    assert not re.search(r"\b170\d{7}\b", result.out + result.err + text.format_backtest(metrics))


def test_backtest_of_repeats_without_a_graph_mentions_no_network(tmp_path):
    options = FAST_OPTIONS | {"model": "gbdt", "repeats": True, "periods": 1, "top": [100]}
    metrics = influence.backtest(actions=simulate_repeats().actions, **options, out=tmp_path / "page.html")
    assert set(metrics["lists"][0]["rivals"]) == {"similarity", "frequency", "rule", "trending"}
    page = HtmlPage(tmp_path / "page.html")
    assert "Activity over time" in page.images
    for output in (page.text, text.format_backtest(metrics)):
        assert "own frequency" in output
        assert not re.search("network|graph|exposed|follow(ee| each)|adoptions", output)


def test_training_ignores_actions_after_period_start():
    follows, actions, _ = build_scenario().tables
    end_time = int(actions["time"].quantile(0.7))
    shuffled = pl.when(pl.col("time") > end_time).then(pl.col("item").shuffle(0)).otherwise("item")
    runs = []
    for log in (
        actions,
        actions.with_columns(item=shuffled).unique(["user", "item"], keep="first", maintain_order=True),
    ):
        tables = read_tables(follows.drop("time"), log)
        options = Options.from_arguments(FAST_OPTIONS | {"model": "gbdt"})
        runs.append(
            Fitter(ForecastTask.from_tables(tables, options, until=end_time * 10**6)).train_run(options, evaluate=False)
        )
    assert runs[0].end_time == end_time * 10**6
    for first, second in (
        (runs[0].main_model.state, runs[1].main_model.state),
        (runs[0].cascade_size_model.state, runs[1].cascade_size_model.state),
    ):
        assert all((first[name] == second[name]).all() for name in first)


def test_period_drops_an_attribute_that_leaks_later_actions():
    simulation = influence.simulate(2000, 20_000, 150)
    times = simulation.actions["time"]
    users = simulation.actions.group_by("user").agg(churned=pl.col("time").max() < times.quantile(0.8))
    tables = read_tables(simulation.follows, simulation.actions, users)
    horizon = tables.time_encoding.parse_duration("1d")
    cutoff_time = int(times.quantile(0.6)) * 10**6
    assert FeaturePlan.from_tables(tables.truncate_at(cutoff_time), horizon).settings.user_attributes
    assert not FeaturePlan.from_tables(tables, horizon, cutoff_time).settings.user_attributes


def test_feature_plan_ignores_rows_after_period_start():
    follows, actions, users = build_scenario().tables
    end_time = int(actions["time"].quantile(0.7))
    actions = actions.with_columns(value=pl.when(pl.col("time") > end_time).then(pl.col("time") % 5))
    users = users.with_columns(time=pl.when(pl.col("age") < 50).then(actions["time"].min()).otherwise(end_time + 1))
    full_tables = read_tables(follows, actions, users)
    past_tables = read_tables(*(table.filter(pl.col("time") <= end_time) for table in (follows, actions, users)))
    options = Options.from_arguments(FAST_OPTIONS)
    plan = ForecastTask.from_tables(full_tables, options, until=end_time * 10**6).feature_plan
    assert (
        plan
        == ForecastTask.from_tables(past_tables, options).feature_plan
        != ForecastTask.from_tables(full_tables, options).feature_plan
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"periods": 40}, "give fewer `periods`"),
        ({"periods": 0}, "`periods` is 0"),
        ({"top": [0]}, "`top` is 0"),
        ({"top": []}, "`top` is empty"),
        ({"dataset": "prepared"}, "drop `dataset`"),
        ({"heads": 2}, "does not read `heads`"),
        ({"protocol": "paper"}, "drop `protocol`"),
        ({"out": "page.pdf"}, "end it in .html"),
    ],
)
def test_invalid_options_are_rejected_before_training(arguments, message):
    with pytest.raises(influence.InputError, match=message):
        influence.backtest(*build_scenario().tables, **FAST_OPTIONS | arguments)
