"""The results of the Python API, with their short representations, frames and plots for notebooks."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from influence.evaluation.bounds import flatten_metrics
from influence.inference.explanation import Explanation
from influence.reporting.text import build_metric_rows, build_profile_rows, format_cell, format_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUMMARY_METRICS = ("auc", "calibration", "caught_at_1000", "recall_at_10", "f1")
HEADLINE_METRIC_PATTERN = r"^(auc|calibration|network_lift|f1|(caught|lead|recall)_at_\d+)$"
METRIC_SCHEMA = {"model": pl.String, "metric": pl.String, "value": pl.Float64, "low": pl.Float64, "high": pl.Float64}


class JsonResult(dict[str, Any]):
    """A dict of JSON values with a short `repr`. `str` and `print` give all of it."""

    def __str__(self) -> str:
        return dict.__repr__(self)


class MetricsResult(JsonResult):
    """A dict of one model's metrics, which a notebook shows as a table."""

    def __init__(self, metrics: Mapping[str, Any], model: str = "model") -> None:
        """`model` has a default because `dataclasses.asdict` copies a dict as `type(value)(items)`."""
        super().__init__(metrics)
        self._model = str(model)

    def __repr__(self) -> str:
        metrics = flatten_metrics(self)
        values = [f"{name}={format_cell(metrics[name])}" for name in SUMMARY_METRICS if name in metrics]
        return f"Metrics({', '.join([self._model, *values])})"

    def _repr_html_(self) -> str:
        return format_metrics_html({self._model: self})

    def to_frame(self) -> pl.DataFrame:
        """Return a row for each scalar metric, under the name that `fail_under` takes.

        Returns:
            The columns `model`, `metric`, `value`, and `low` and `high` for any 95% interval.
        """
        return build_metric_frame(self._model, self)


class BacktestResult(JsonResult):
    """A dict of the first model's metrics, with every model's under `models`."""

    def __repr__(self) -> str:
        models = [f"{name}: auc={format_cell(metrics['auc'])}" for name, metrics in self["models"].items()]
        return f"Backtest(periods={len(self['periods'])}, {', '.join(models)})"

    def _repr_html_(self) -> str:
        return format_metrics_html(self["models"])

    def to_frame(self, by_period: bool = False) -> pl.DataFrame:
        """Return a row for each model and scalar metric.

        Args:
            by_period: Whether to give each period's metrics, numbered from 1 in a further column `period`.

        Returns:
            The columns `model`, `metric`, `value`, and `low` and `high` for any 95% interval.
        """
        if not by_period:
            return pl.concat(build_metric_frame(name, metrics) for name, metrics in self["models"].items())
        return pl.concat(
            build_metric_frame(name, period).insert_column(1, pl.lit(number).alias("period"))
            for name, metrics in self["models"].items()
            for number, period in enumerate(metrics["periods"], 1)
        )


class ValidationResult(JsonResult):
    """The dict that `validate` returns, which a notebook shows as a table of its messages."""

    def __repr__(self) -> str:
        error_codes = [error["code"] for error in self["errors"]]
        return f"Validation(errors={error_codes}, anomalies={len(self['anomalies'])})"

    def _repr_html_(self) -> str:
        rows = [["error", finding["message"]] for finding in self["errors"]]
        rows += [["anomaly", finding["message"]] for finding in self["anomalies"]]
        rows += [["advice", message] for message in self["advice"]]
        summary = f"errors: {len(self['errors'])}, anomalies: {len(self['anomalies'])}"
        return format_html_table(["", summary], [*rows, *build_profile_rows(self["profile"])])


class MeasurementResult(JsonResult):
    """The dict that `measure` returns, which a notebook shows as its summary sentence."""

    def __repr__(self) -> str:
        return f"Measurement(rows={self['rows']}, hits={self['hits']})"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self['sentence'])}</p>"


@dataclass(frozen=True, repr=False)
class ExplanationResult(Explanation):
    """An `Explanation` that can draw itself. The two are separate because `inference` cannot import `reporting`."""

    def plot(self) -> "Figure":
        """Draw the user's ego network, with each followee's effect on the score.

        Returns:
            A matplotlib figure, which a notebook shows and `savefig` writes. It is not registered with pyplot.
        """
        from influence.reporting.ego_plot import draw_ego_network

        return draw_ego_network(self)


def build_metric_frame(model: str, metrics: Mapping[str, Any]) -> pl.DataFrame:
    """Return the scalar metrics of an evaluation, a backtest or one of its periods, with their intervals."""
    intervals = dict(metrics.get("intervals", {}))
    for result in metrics.get("lists", ()):
        intervals[f"caught_at_{result['top']}"] = result["interval"]
    if result := metrics.get("user_lists"):
        intervals |= {f"{name}_at_{result['top']}": interval for name, interval in result["intervals"].items()}
    for entity in ("user", "item"):
        if (result := metrics.get(f"new_{entity}_lists")) and result["arrivals"]:
            intervals[f"new_{entity}_caught"] = result["interval"]
    lift = metrics.get("network_lift")
    if isinstance(lift, float):  # as in a period of a backtest
        metrics = {**metrics, "network_lift": {"auc": lift}}
    values = flatten_metrics(metrics)
    values.pop("per_user", None)  # a setting of a backtest
    rows = [(model, name, value, *(intervals.get(name) or (None, None))) for name, value in values.items()]
    return pl.DataFrame(rows, METRIC_SCHEMA, orient="row")


def format_metrics_html(evaluations: Mapping[str, dict[str, Any]]) -> str:
    """Return a table of the main metrics with a column for each model, and a collapsed table of all metrics."""
    header = ["", *evaluations]
    cells: dict[str, dict[str, str]] = {}  # by metric and model
    for model, metrics in evaluations.items():
        frame = build_metric_frame(model, metrics).filter(pl.col("metric").str.contains(HEADLINE_METRIC_PATTERN))
        for _, name, value, *interval in frame.drop_nulls("value").rows():
            format_spec = ",.0f" if name.startswith(("caught", "lead")) else ".3f"
            cells.setdefault(name, {})[model] = f"{value:{format_spec}}{format_interval(interval, format_spec)}"
    headline = format_html_table(header, [[name, *map(row.get, evaluations)] for name, row in cells.items()])
    details = format_html_table(header, build_metric_rows(list(evaluations.values())))
    return f"{headline}<details><summary>All metrics and baselines</summary>{details}</details>"


def format_html_table(header: list[str], rows: list[list[Any]]) -> str:
    """Return a left-aligned table of escaped text. A notebook must not read a dollar sign in it as mathematics."""

    def format_row(tag: str, values: list[Any]) -> str:
        styles = ["text-align: left; white-space: pre", *["text-align: left"] * (len(values) - 1)]
        cells = zip(styles, map(format_cell, values), strict=True)
        return "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for style, cell in cells)

    body = "".join(f"<tr>{format_row('td', row)}</tr>" for row in rows)
    head = f"<tr>{format_row('th', header)}</tr>"
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'
