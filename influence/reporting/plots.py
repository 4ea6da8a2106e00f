"""Plot a study (runs that differ in one option) as a PNG image, with a panel per metric and a color per data set."""

import textwrap
from collections.abc import Sequence

import numpy as np

from influence.reporting.comparison import METRIC_LABELS, ResultRow
from influence.reporting.drawing import MUTED_COLOR, create_figure, format_label, get_color, render_figure


def plot_study(title: str, sweep: str | None, results: Sequence[ResultRow], notes: Sequence[str]) -> bytes:
    """Return a plot of each result's mean, with error bars of one standard deviation.

    Args:
        title: The plot's title.
        sweep: The x-axis label if the row labels are numbers, which are plotted as curves. None gives a dot plot.
        results: The results.
        notes: Printed below the plot.
    """
    datasets = list(dict.fromkeys(result.dataset for result in results))
    labels = list(dict.fromkeys(result.label for result in results))
    footer_lines = [part for note in notes for part in textwrap.wrap(format_label(note, 1000), 170)]
    height = 3.4 if sweep else 1.5 + len(labels) * (0.22 + 0.08 * len(datasets))
    footer_height = 0.15 * len(footer_lines) + 0.1
    with create_figure(11, height + footer_height) as figure:
        figure.suptitle(title, weight="bold")
        figure.supxlabel("\n".join(footer_lines), x=0.01, ha="left", fontsize=8, color=MUTED_COLOR)
        if not results:
            figure.set_figheight(footer_height + 0.5)
            return render_figure(figure, "png")
        panels = figure.subplots(1, len(METRIC_LABELS), sharey=not sweep)
        for axes, (metric, name) in zip(panels, METRIC_LABELS.items(), strict=True):
            for index, dataset in enumerate(datasets):
                dataset_results = [result for result in results if result.dataset == dataset]
                summaries = np.array([result.summarize_metric(metric) for result in dataset_results], float)
                mean, std = np.nan_to_num(summaries).T  # A single run has no standard deviation.
                style = {"color": get_color(index), "marker": "o", "markersize": 4.5, "capsize": 2, "linewidth": 1.3}
                if sweep:
                    axes.errorbar([float(result.label) for result in dataset_results], mean, std, **style)
                else:
                    y_offset = 0.6 * ((index + 0.5) / len(datasets) - 0.5)
                    y_values = [labels.index(result.label) + y_offset for result in dataset_results]
                    axes.errorbar(mean, y_values, xerr=std, linestyle="", **style)
            axes.set_title(name)
            if sweep:
                axes.set_xticks(list(map(float, labels)), labels)
                axes.set_xlabel(sweep)
            else:
                axes.set_yticks(range(len(labels)), list(map(format_label, labels)))
                axes.set_ylim(len(labels) - 0.5, -0.5)
                axes.locator_params(axis="x", nbins=4)
        figure.legend(panels[0].containers, list(map(format_label, datasets)), loc="outside right center")
        return render_figure(figure, "png")
