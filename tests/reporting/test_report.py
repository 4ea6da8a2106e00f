"""The HTML report and the plot of an ego network (a user and their neighbors), on simulated data."""

import base64
import os
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import numpy as np
import polars as pl
import pytest

import influence
from influence.data.reading import read_tables
from influence.data.simulate import simulate
from influence.errors import InputError
from influence.inference.explanation import Explanation
from influence.options import Options
from influence.persistence.dataset_store import load_task
from influence.persistence.run_store import load_run, save_run
from influence.reporting import descriptions
from influence.reporting.activity_plot import ANOMALY_COLOR
from influence.reporting.drawing import format_label
from influence.reporting.ego_plot import DECREASE_COLOR, INCREASE_COLOR, save_ego_plot
from influence.reporting.report import write_report
from influence.reporting.text import CAUSALITY_CAVEAT, format_comparison
from influence.tasks.registry import build_task
from influence.training.fitting import Fitter
from tests.evaluation.repeat_scenario import simulate_repeats, train_repeat_model
from tests.helpers.html_page import HtmlPage
from tests.helpers.stored_runs import FORMAT_1_DIRECTORY

SCRIPT_TAG = "<script>"


def render_report(runs, tables, directory):
    write_report(runs, tables, directory / "report.html")
    return HtmlPage(directory / "report.html")


@pytest.fixture(scope="module")
def tables():
    """Simulated tables with ids that would be markup in HTML and mathtext in matplotlib."""
    simulation = simulate(400, 4000, 40)
    markup_ids = [
        pl.format(SCRIPT_TAG + '{}"$\\x$', name).alias(name) for name in ("follower", "followee", "user", "item")
    ]
    return read_tables(
        simulation.follows.select(markup_ids[:2]), simulation.actions.with_columns(markup_ids[2:]), undirected=True
    )


@pytest.fixture(scope="module")
def forecast_runs(tables):
    options = Options.from_arguments({"horizon": "1d", "max_instances": 3000, "epochs": 2, "undirected": True})
    dataset = build_task(tables, options)
    return {
        name: Fitter(dataset).train_run(options.apply_overrides({"model": name}), refit=False)
        for name in ("temporal", "count")
    }


@pytest.fixture(scope="module")
def paper_task(tables):
    return build_task(tables, Options.from_arguments({"protocol": "paper", "model": "lr", "min_active": 1, "dim": 8}))


def test_comparison_report_is_self_contained_and_escapes_ids(forecast_runs, tables, tmp_path):
    page = render_report(
        {f"{SCRIPT_TAG}run": forecast_runs["temporal"], "rule": forecast_runs["count"]}, tables, tmp_path
    )
    assert not page.tags & {"script", "link", "iframe", "object", "a"}
    for link in page.links:
        header, _, content = link.partition(",")
        assert header == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")
    assert {"ROC", "Calibration", "Learning"} < set(page.images)
    assert "Embedding map" not in page.text  # neither model reads an embedding
    assert sum(name.startswith(f"Ego network of user {SCRIPT_TAG}") for name in page.images) == 4
    assert f"{SCRIPT_TAG}run" in page.text
    assert f"item {SCRIPT_TAG}" in page.text
    assert page.text.count(CAUSALITY_CAVEAT) == 1
    order = ["What a list catches", "Items about to grow", "What drives the scores", "Metrics among exposed users"]
    assert sorted(order, key=page.text.index) == order
    assert f"adopted a new item {SCRIPT_TAG}" in page.text
    assert "The order of adoptions points to influence" in page.text
    assert "No learning curve for rule" in page.text
    assert "do not compare" not in page.text
    for run in forecast_runs.values():
        assert f"{run.evaluation['auc']:.4f}" in page.text
        assert f"{run.evaluation['slices']['with_history']['auc']:.4f}" in page.text


def test_report_without_tables_names_the_flags_that_add_them(forecast_runs, tmp_path):
    save_run(forecast_runs["count"], tmp_path / "run")
    run = load_run(tmp_path / "run")
    run.evaluation["lists"][1] |= {
        "caught": 4321,
        "moments": 3,
        "rivals": {
            "rule": {"caught": 1000, "lead": [3000, 3642]},
            "similarity": {"caught": 4000, "lead": [-9, 651]},
            "no-graph": {"caught": 4300, "lead": [-50, 92]},
        },
    }
    page = render_report({"rule": run}, None, tmp_path)
    assert "4,321 Caught by 3 lists of 1,000" in page.text
    assert "+321 No clear lead over the best baseline That is item similarity" in page.text
    assert set(page.images) == {"ROC", "Calibration", "Activity over time"}
    assert page.text.count("--follows FOLLOWS --actions ACTIONS") == 1
    assert page.text.count(CAUSALITY_CAVEAT) == 1


def test_run_of_repeats_without_a_graph_mentions_no_network(tmp_path):
    model = train_repeat_model()
    page = render_report({"run": model.run}, model.read(actions=simulate_repeats().actions), tmp_path)
    recall = model.evaluate()["user_lists"]["recall"]
    assert f"{descriptions.format_percent(recall)} Recall at 10 per user" in page.text
    assert "Items about to grow" in page.text
    assert set(page.images) == {"ROC", "Calibration", "Activity over time"}
    table = format_comparison(["run"], [model.evaluate()])
    assert re.search(f"recall at 10 per user +{recall:.4f}", table)
    assert "of all actions" in table
    for output in (page.text, render_report({"run": model.run}, None, tmp_path).text, table):
        assert not re.search("network|graph|exposed|edges|follow(s|ee| each)|influencers", output)


def test_run_without_newer_metrics_is_shown_beside_a_current_run(forecast_runs, tmp_path):
    current = forecast_runs["count"]
    newer_keys = ("user_lists", "new_user_lists", "new_item_lists", "activity")
    evaluation = {key: value for key, value in current.evaluation.items() if key not in newer_keys}
    evaluation["lists"] = [
        {key: value for key, value in entry.items() if key != "by_item_age"}
        | {"rivals": {"rule": entry["rivals"]["rule"]}}
        for entry in evaluation["lists"]
    ]
    stored = replace(current, evaluation=evaluation)
    page = render_report({"stored": stored, "current": current}, None, tmp_path)
    assert "That is the rule" in page.text
    assert "items for each user" not in page.text
    recall = current.evaluation["user_lists"]["recall"]
    assert f"{recall:.4f}" in render_report({"current": current, "stored": stored}, None, tmp_path).text
    table = format_comparison(["stored", "current"], [evaluation, current.evaluation])
    assert re.search(f"recall at 10 per user +- +{recall:.4f}", table)


def test_anomalies_are_marked_and_their_messages_escaped(forecast_runs, tmp_path):
    run = forecast_runs["count"]
    start, end = run.evaluation["period"]
    spike = {"code": "spike", "message": f"a spike of {SCRIPT_TAG}", "start": start, "end": end}
    for anomalies in ([], [spike]):
        evaluation = run.evaluation | {"activity": run.evaluation["activity"] | {"anomalies": anomalies}}
        page = render_report({"run": replace(run, evaluation=evaluation)}, None, tmp_path)
        svg = base64.b64decode(page.images["Activity over time"].partition(",")[2]).decode()
        assert (ANOMALY_COLOR in svg) == (spike["message"] in page.text) == bool(anomalies)
        assert "script" not in page.tags


@pytest.mark.parametrize(
    ("lift", "expected_title"),
    [
        ((0.02, 0.01, 0.03), "The network helps to predict"),
        ((0.02, -0.001, 0.04), "No clear gain"),
        ((-0.02, -0.04, 0.001), "No clear gain"),
        ((-0.02, -0.03, -0.01), "History alone did better"),
        ((0.02, None, None), "Too few users"),
    ],
)
def test_network_finding_depends_on_lift_interval(lift, expected_title):
    metrics = {"auc": 0.9, "no_graph_auc": 0.88, "network_lift": dict(zip(("auc", "low", "high"), lift, strict=True))}
    assert descriptions.build_network_finding("temporal", metrics).title.startswith(expected_title)


def test_network_lift_is_reported_with_causality_caveat():
    metrics = {"network_lift": {"auc": 0.02, "low": 0.01, "high": 0.03}}
    assert "no evidence of influence" in descriptions.build_network_finding("temporal", metrics).detail


def test_format_1_runs_support_report_and_evaluate(cli, tmp_path):
    assert (
        cli("report", FORMAT_1_DIRECTORY / "temporal", FORMAT_1_DIRECTORY / "gat", "--out", tmp_path / "r.html").code
        == 0
    )
    assert "saved without metrics for real lists" in HtmlPage(tmp_path / "r.html").text
    assert (
        cli("evaluate", FORMAT_1_DIRECTORY / "temporal", FORMAT_1_DIRECTORY / "gat").out.count("average precision") == 1
    )


def test_runs_on_different_instances_are_flagged(forecast_runs, paper_task, tables, tmp_path):
    page = render_report(
        {"theirs": Fitter(paper_task).train_run(paper_task.options), "ours": forecast_runs["count"]}, tables, tmp_path
    )
    assert "do not compare" in page.text
    assert "not real-world rates" in page.text
    assert "the embedding that the model reads" in page.text


def test_report_supports_run_on_deepinf_directory(tmp_path):
    simulation = simulate(400, 4000, 40)
    task = {"protocol": "paper", "min_active": 1, "dim": 8}
    influence.prepare(simulation.follows, simulation.actions, **task, format="deepinf", out=tmp_path / "dataset")
    dataset = load_task(tmp_path / "dataset", {"model": "lr", "split": "random"})
    run = Fitter(dataset).train_run(dataset.options)
    page = render_report({"lr": run}, None, tmp_path)
    assert f"{run.evaluation['f1']:.3f} F1" in page.text
    assert "ready-made ego networks" in page.text
    assert "--follows FOLLOWS" not in page.text


def test_untrusted_model_is_not_imported(forecast_runs, tables, tmp_path, monkeypatch):
    run = forecast_runs["count"]
    input_builder = replace(run.input_builder, options=run.options.apply_overrides({"model": "absent:Model"}))
    page = render_report({"run": replace(run, input_builder=input_builder, is_model_trusted=False)}, tables, tmp_path)
    assert "give --model absent:Model" in page.text


def test_invalid_input_writes_nothing(forecast_runs, tmp_path):
    other_simulation = simulate(300, 2000, 20)
    with pytest.raises(InputError, match=r"end it in \.html"):
        write_report(forecast_runs, None, tmp_path / "report.pdf")
    with pytest.raises(InputError, match="at least one run"):
        influence.report([], out=tmp_path / "report.html")
    with pytest.raises(InputError):
        write_report(
            forecast_runs,
            read_tables(other_simulation.follows, other_simulation.actions, undirected=True),
            tmp_path / "report.html",
        )
    with pytest.raises(InputError, match=r"\.png, \.svg or \.pdf"):
        save_ego_plot(build_explanation({}), tmp_path / "ego.jpg")
    assert not list(tmp_path.iterdir())


def build_explanation(changes, inactive_nodes=("bystander", "another")):
    followees = pl.DataFrame(
        {"followee": list(changes), "change": list(changes.values())}, {"followee": pl.String, "change": pl.Float64}
    )
    nodes = [*list(changes)[:20], *inactive_nodes, "ego"]
    edges = [(index, len(nodes) - 1) for index in range(len(nodes) - 1)]
    return Explanation(
        "ego", "$\\x$", "0", 0.1, "exposed", followees, nodes, [node in changes for node in nodes], edges
    )


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("SVG", b"<?xml"), ("pdf", b"%PDF")])
@pytest.mark.filterwarnings("error")
def test_ego_plot_renders_any_id_without_warnings(tmp_path, suffix, magic):
    ids = ["$\\frac$", "用户\U0001f9ec", "a\nb\x00", "x" * 500, SCRIPT_TAG, *map(str, range(40))]
    with matplotlib.rc_context({"text.usetex": True}):
        save_ego_plot(
            build_explanation({name: 0.01 / index for index, name in enumerate(ids, 1)}), tmp_path / f"ego.{suffix}"
        )
        assert matplotlib.rcParams["text.usetex"]
    assert (tmp_path / f"ego.{suffix}").read_bytes().startswith(magic)


def test_truncated_labels_keep_prefix_and_suffix():
    assert format_label("José") == "José"
    assert format_label("用") == "\\u7528"
    assert format_label("account-" + "0" * 50 + "17", 14) == "account…000017"


def test_color_depends_on_sign_of_change(tmp_path):
    def count_colored_pixels(changes, **options):
        save_ego_plot(build_explanation(changes, **options), tmp_path / "ego.png")
        pixels = matplotlib.image.imread(tmp_path / "ego.png")[..., :3]
        return [
            (np.abs(pixels - matplotlib.colors.to_rgb(color)).max(-1) < 0.02).sum()
            for color in (INCREASE_COLOR, DECREASE_COLOR)
        ]

    increase_counts = count_colored_pixels({"a": 0.05, "b": -0.001})
    decrease_counts = count_colored_pixels({"a": -0.05, "b": 0.001})
    assert increase_counts[0] > 3 * increase_counts[1]
    assert decrease_counts[1] > 3 * decrease_counts[0]
    assert count_colored_pixels({}, inactive_nodes=()) == [0, 0]


def test_ego_plot_needs_no_writable_home_and_no_pyplot(tmp_path):
    home = tmp_path / "home"
    home.touch()  # no entry can be created under a regular file, even by root
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "MPL"))}
    code = (
        "import sys, polars as pl; from influence.reporting.ego_plot import Explanation, save_ego_plot;"
        "none = pl.DataFrame({'followee': [], 'change': []});"
        "save_ego_plot(Explanation('u', 'i', '0', 0.1, 'unexposed', none, ['u'], [False], []), sys.argv[1]);"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "ego.png"], env=environment | {"HOME": str(home)}, check=True
    )
    assert (tmp_path / "ego.png").stat().st_size
