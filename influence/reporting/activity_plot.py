"""Plot a run's stored `activity`: the events over time, with the anomalies and the test period marked."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import StrMethodFormatter

from influence.io.time_encoding import TimeEncoding
from influence.reporting.drawing import FAINT_COLOR, PALETTE, create_figure, render_figure

ANOMALY_COLOR = PALETTE[1]


def plot_activity(activity: dict[str, Any], test_period: Sequence[str], encoding: TimeEncoding, unit: str) -> bytes:
    """Return an SVG image.

    Args:
        activity: The result of `summarize_activity`.
        test_period: The start and the end of the period to shade.
        encoding: Parses the times.
        unit: The plural noun for an event.
    """
    ticks_per_day = encoding.get_ticks_per_day()
    is_calendar_time = encoding.get_current_tick() is not None

    def to_coordinates(*times: str) -> np.ndarray:
        """Return days since 1970, which are matplotlib's dates, or else numbers in the time column's unit."""
        ticks = np.array([encoding.parse_time(time) for time in times])
        return ticks / ticks_per_day if is_calendar_time and ticks_per_day else encoding.decode_ticks(ticks).to_numpy()

    start, end = to_coordinates(activity["start"], activity["end"])
    with create_figure(10, 2.9) as figure:
        axes = figure.subplots()
        axes.axvspan(*to_coordinates(*test_period), color=FAINT_COLOR, alpha=0.6, linewidth=0, label="tested")
        axes.stairs(activity["counts"], np.linspace(start, end, len(activity["counts"]) + 1), fill=True, zorder=2)
        dated_anomalies = [anomaly for anomaly in activity["anomalies"] if anomaly["start"] and anomaly["end"]]
        for index, anomaly in enumerate(dated_anomalies):
            # The edge line keeps an anomaly visible that is shorter than a pixel.
            style = {"facecolor": (ANOMALY_COLOR, 0.3), "edgecolor": (ANOMALY_COLOR, 0.6), "linewidth": 0.7}
            label = None if index else "anomaly"
            axes.axvspan(*to_coordinates(anomaly["start"], anomaly["end"]), zorder=1.5, label=label, **style)
        if is_calendar_time:
            locator = AutoDateLocator()
            axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axes.set(xlim=(start, end + (end - start) / 200), ylabel=f"{unit} per {activity['bin']}")
        figure.legend(loc="outside upper right", ncols=2)
        return render_figure(figure, "svg")
