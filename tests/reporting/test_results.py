"""Results have short representations, frames and plots, and remain the plain values that programs use."""

import copy
import dataclasses
import json

import pytest

import influence
from influence.data.simulate import DAY, START
from influence.inference.explanation import Explanation
from influence.reporting.results import MetricsResult
from tests.helpers.scenario import build_scenario, train_model


@pytest.fixture(scope="module")
def explanation():
    tables = build_scenario().tables
    user, item = train_model("gbdt").predict(*tables, among="exposed", top=1).row(0)[:2]
    return train_model("gbdt").explain(*tables, user=user, item=item)


def test_representations_are_one_short_line(explanation):
    scenario = build_scenario()
    tables = train_model("gbdt").read(*scenario.tables)
    metrics = train_model("gbdt").evaluate()
    validation = influence.validate(*scenario.tables)
    rows = train_model("gbdt").predict(tables, top=50, at=START + 20 * DAY)
    measurement = influence.measure(rows, scenario.actions, horizon="2d")
    assert repr(measurement) == f"Measurement(rows=50, hits={measurement['hits']})"
    for result in (tables, metrics, validation, explanation, influence.simulate(50, 200, 3)):
        assert len(repr(result)) < 160
        assert "\n" not in repr(result)
    assert f"400 users, 24 items, {len(scenario.actions):,} adoptions, {len(scenario.follows):,} edges" in repr(tables)
    assert f"auc={metrics['auc']:.4f}" in repr(metrics)
    assert "errors: 0" in validation._repr_html_()


def test_metrics_remain_a_dict():
    metrics = train_model("gbdt").evaluate()
    expected = train_model("gbdt").run.evaluation
    assert metrics == json.loads(json.dumps(metrics)) == copy.deepcopy(metrics) == expected
    record = dataclasses.make_dataclass("Record", ["metrics"])(metrics)
    assert dataclasses.asdict(record) == {"metrics": expected}
    assert str(metrics) == f"{metrics}" == str(expected)


def test_metric_frame_has_values_and_intervals():
    metrics = train_model("gbdt").evaluate()
    rows = {metric: values for _, metric, *values in metrics.to_frame().rows()}
    assert rows["auc"] == [metrics["auc"], *metrics["intervals"]["auc"]]
    assert rows["network_lift"] == [metrics["network_lift"][key] for key in ("auc", "low", "high")]
    assert rows["caught_at_100"] == [metrics["lists"][0]["caught"], *metrics["lists"][0]["interval"]]
    assert rows["prevalence"] == [metrics["prevalence"], None, None]


def test_html_escapes_text():
    page = MetricsResult({"auc": 0.5}, "<script>")._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_plot_is_the_figure_that_out_writes(explanation, tmp_path):
    assert isinstance(explanation, Explanation)
    assert list(dataclasses.asdict(explanation)) == [field.name for field in dataclasses.fields(Explanation)]
    path = tmp_path / "ego.png"
    train_model("gbdt").explain(*build_scenario().tables, user=explanation.user, item=explanation.item, out=path)
    assert explanation.plot()._repr_png_()[0] == path.read_bytes()
