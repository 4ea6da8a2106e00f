"""The report's ROC, precision-recall, calibration and learning curves, as SVG images with one line per run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from influence.reporting.descriptions import format_percent
from influence.reporting.drawing import MUTED_COLOR, PALETTE, create_figure, get_color, render_figure

Evaluations = Sequence[dict[str, Any]]  # each run's test metrics, including `curves`
FIGURE_SIZE = (4.4, 3.5)
REFERENCE_LINE_STYLE = {"color": MUTED_COLOR, "linestyle": ":", "linewidth": 1}
LOG_SCALE_PREVALENCE = 0.05  # below this prevalence, rates get a logarithmic axis


def plot_roc(evaluations: Evaluations) -> bytes:
    with create_figure(*FIGURE_SIZE) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
        for index, metrics in enumerate(evaluations):
            curve = metrics["curves"]["ranking"]
            axes.plot([0, *curve["false_positive_rate"]], [0, *curve["recall"]], **_get_line_style(index))
        axes.set(xlabel="false positive rate", ylabel="adopters found (recall)")
        return _render_with_percent_axes(figure, axes)


def plot_precision_recall(evaluations: Evaluations) -> bytes:
    with create_figure(*FIGURE_SIZE) as figure:
        axes = figure.subplots()
        for index, metrics in enumerate(evaluations):
            recall = np.array(metrics["curves"]["ranking"]["recall"])
            precision = np.array(metrics["curves"]["ranking"]["precision"])
            axes.axhline(metrics["prevalence"], **REFERENCE_LINE_STYLE)
            precision = precision[recall > 0]
            recall = recall[recall > 0]
            axes.step(np.append(0, recall), np.append(precision[0], precision), **_get_line_style(index))
        axes.set(
            xlabel="adopters found (recall)",
            ylabel="selected users who adopt (precision)",
            yscale=_choose_axis_scale(evaluations),
        )
        return _render_with_percent_axes(figure, axes)


def plot_calibration(evaluations: Evaluations) -> bytes:
    with create_figure(*FIGURE_SIZE) as figure:
        axes = figure.subplots()
        scale = _choose_axis_scale(evaluations)
        rates = []
        for index, metrics in enumerate(evaluations):
            bins = np.array([metrics["curves"]["reliability"][name] for name in ("forecast", "observed")])
            bins = bins[:, (bins > 0).all(0)] if scale == "log" else bins
            axes.plot(*bins, marker="o", markersize=4, **_get_line_style(index))
            rates += [*bins.ravel(), metrics["prevalence"]]
        axes.plot([min(rates), max(rates)], [min(rates), max(rates)], **REFERENCE_LINE_STYLE)
        axes.set(xlabel="predicted probability", ylabel="fraction that adopted", xscale=scale, yscale=scale)
        return _render_with_percent_axes(figure, axes)


def plot_learning_curves(curves: Sequence[list[list[float]]]) -> bytes:
    """Each curve holds the training and the validation loss of every epoch, and may be empty."""
    with create_figure(*FIGURE_SIZE) as figure:
        axes = figure.subplots()
        for index, curve in enumerate(curves):
            if curve:
                epochs = np.arange(1, len(curve) + 1)
                training, validation = np.array(curve, float).T
                marker_style = {"marker": "o" if len(curve) <= 30 else "", "markersize": 3}
                axes.plot(epochs, training, color=get_color(index), linestyle="--", linewidth=1, **marker_style)
                axes.plot(epochs, validation, **_get_line_style(index), **marker_style)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="epoch", ylabel="loss")
        return render_figure(figure, "svg")


def _get_line_style(index: int) -> dict[str, Any]:
    """Return a run's line style. The first run is drawn on top, and lines are dash-dotted once colors repeat."""
    style = "-" if index < len(PALETTE) else "-."
    return {"color": get_color(index), "linestyle": style, "linewidth": 1.8, "zorder": 3 if index == 0 else 2}


def _choose_axis_scale(evaluations: Evaluations) -> str:
    return "log" if min(metrics["prevalence"] for metrics in evaluations) < LOG_SCALE_PREVALENCE else "linear"


def _render_with_percent_axes(figure: Any, axes: Any) -> bytes:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda fraction, _: format_percent(round(fraction, 12))))
        axis.set_minor_formatter(NullFormatter())
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            if high > 200 * low:
                axis.set_major_locator(LogLocator(subs=(1,)))
            else:  # A narrow range needs more ticks per decade.
                axis.set_major_locator(LogLocator(subs=(1, 3) if high > 10 * low else (1, 2, 5)))
    return render_figure(figure, "svg")
