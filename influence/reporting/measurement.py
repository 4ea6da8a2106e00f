"""The HTML page of `measure`: conversion by group, and expected against actual hits over time."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from influence.io.time_encoding import TimeEncoding
from influence.reporting import measurement_text
from influence.reporting.drawing import MUTED_COLOR, PALETTE, TEXT_COLOR, create_figure, render_figure
from influence.reporting.report import render_page

GROUP_COLORS = {"treatment": PALETTE[0], "control": MUTED_COLOR, "all": PALETTE[0]}


def write_measurement(result: dict[str, Any], time_encoding: TimeEncoding, path: str | Path) -> None:
    """Write the page for the result of `measure`."""
    context = {
        "runs": [{"name": "campaign results"}],  # the page's title
        "result": result,
        "formats": measurement_text,
        "format_time": time_encoding.format_readable_time,
        "rates_image": plot_conversion_rates(result["groups"]) if len(result["groups"]) > 1 else None,
        "drift_image": plot_hits_over_time(result["periods"], time_encoding) if len(result["periods"]) > 1 else None,
    }
    render_page("measurement.html", context, path)


def plot_conversion_rates(groups: dict[str, dict[str, Any]]) -> bytes:
    """Return an SVG image of each group's conversion rate and its interval."""
    with create_figure(6.5, 1.7) as figure:
        axes = figure.subplots()
        for name, summary in groups.items():
            axes.barh(name, summary["conversion_rate"], height=0.6, color=GROUP_COLORS[name], alpha=0.75)
            axes.plot(summary["conversion_interval"], [name, name], "|-", color=TEXT_COLOR)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="conversion rate", xlim=(0, None))
        axes.invert_yaxis()
        axes.grid(axis="y", visible=False)
        return render_figure(figure, "svg")


def plot_hits_over_time(periods: list[dict[str, Any]], encoding: TimeEncoding) -> bytes:
    """Return an SVG image of each list's expected and actual hits, in a panel per group if all lists have two."""
    ticks = np.array([encoding.parse_time(period["time"]) for period in periods])
    ticks_per_day = encoding.get_ticks_per_day() if encoding.get_current_tick() is not None else None
    times = ticks / ticks_per_day if ticks_per_day else encoding.decode_ticks(ticks).to_numpy()
    panels = {"all": periods}
    if all(len(period["groups"]) == 2 for period in periods):
        panels = {name: [period["groups"][name] for period in periods] for name in periods[0]["groups"]}
    with create_figure(7, 0.6 + 2.1 * len(panels)) as figure:
        all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (name, summaries) in zip(all_axes, panels.items(), strict=True):
            bounds = np.array([np.multiply(summary["conversion_interval"], summary["rows"]) for summary in summaries])
            axes.vlines(times, *bounds.T, color=PALETTE[0], alpha=0.35, linewidth=4)
            axes.plot(times, [summary["hits"] for summary in summaries], "o-", color=PALETTE[0], label="actual")
            expected = np.array([summary["expected_hits"] for summary in summaries], float)
            axes.plot(times, expected, "s--", color=PALETTE[1], markersize=4, label="expected")
            axes.set(ylabel="hits" if name == "all" else f"hits, {name}", ylim=(0, None))
        if ticks_per_day:
            locator = AutoDateLocator()
            axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
        figure.legend(handles=axes.get_lines(), loc="outside upper right", ncols=2)
        return render_figure(figure, "svg")
