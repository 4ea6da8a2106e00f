"""The result of `measure` as a sentence and as table rows, for the terminal and for the HTML page."""

import math
import re
from collections.abc import Sequence
from typing import Any

from influence.reporting.text import format_table

COLUMNS = ("rows", "users", "hits", "expected hits", "conversion rate (95% interval)")
UNIT_NAMES = {"s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month", "y": "year"}


def format_rate(rate: float) -> str:
    """Return a percentage with at least two significant digits."""
    return f"{rate:.{max(1, -1 - math.floor(math.log10(abs(rate)))) if rate else 0}%}"


def format_horizon(horizon: str) -> str:
    """Spell out a duration such as `3d`. Any other form is returned unchanged."""
    match = re.fullmatch(r"(\d+)([a-z]+)", horizon)
    if not match or match[2] not in UNIT_NAMES:
        return horizon
    return f"{match[1]} {UNIT_NAMES[match[2]]}{'' if match[1] == '1' else 's'}"


def format_expected_hits(summary: dict[str, Any]) -> str:
    return "-" if summary["expected_hits"] is None else f"{summary['expected_hits']:,.1f}"


def format_summary_cells(summary: dict[str, Any]) -> list[str]:
    """Return the cells under `COLUMNS`."""
    low, high = map(format_rate, summary["conversion_interval"])
    counts = [f"{summary[key]:,}" for key in ("rows", "users", "hits")]
    return [*counts, format_expected_hits(summary), f"{format_rate(summary['conversion_rate'])} ({low} to {high})"]


def list_summaries(summary: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and summary of each group, and of all rows unless they are one group."""
    groups = list(summary["groups"].items())
    return groups if [group["rows"] for _, group in groups] == [summary["rows"]] else [*groups, ("all", summary)]


def format_count_range(interval: Sequence[float]) -> str:
    """Return an interval of counts, with a decimal where rounding would hide on which side of 0 a bound is."""
    return " to ".join(f"{bound:,.{1 if abs(bound) < 10 else 0}f}" for bound in interval)


def describe_measurement(result: dict[str, Any]) -> str:
    """Return what the campaign achieved, for a reader without statistics."""
    lift = result["lift"]
    horizon = format_horizon(result["horizon"])
    if lift is None:
        expected = "" if result["expected_hits"] is None else f", against {format_expected_hits(result)} expected"
        missing_group = "treatment group" if list(result["groups"]) == ["control"] else "control group"
        if len(result["groups"]) > 1:
            missing_group += " with the same time as a treatment group"
        return (
            f"{result['hits']:,} of {result['rows']:,} recommendations ({format_rate(result['conversion_rate'])}) "
            f"converted within {horizon}{expected}. Without a {missing_group}, this does not show how "
            "many the campaign caused."
        )
    rates = (
        f"{format_rate(lift['treatment_rate'])} of the {lift['rows']:,} recommendations sent converted within "
        f"{horizon}, against {format_rate(lift['control_rate'])} of those held back"
    )
    low, high = lift["extra_hits_interval"]
    if low <= 0 <= high:
        return (
            f"The campaign shows no clear effect: {rates}. With 95% confidence, it caused between {-low:,.0f} fewer "
            f"and {high:,.0f} more conversions."
        )
    verb = "added" if low > 0 else "cost"
    interval = format_count_range(sorted([abs(low), abs(high)]))
    return f"The campaign {verb} about {abs(lift['extra_hits']):,.0f} conversions (95% interval: {interval}): {rates}."


def format_relative_lift(lift: dict[str, Any]) -> str:
    """Return the relative lift's interval, whose upper bound is missing if the control group has no hit."""
    low, high = lift["relative_interval"]
    return f"{low:+.0%} or more" if high is None else f"{low:+.0%} to {high:+.0%}"


def format_measurement(result: dict[str, Any]) -> str:
    """Return the table and the sentence that the command prints."""
    rows = [
        [period["time"], name, *format_summary_cells(summary)]
        for period in result["periods"]
        for name, summary in list_summaries(period)
    ]
    if len(result["periods"]) > 1:
        rows += [["all", name, *format_summary_cells(summary)] for name, summary in list_summaries(result)]
    lines = [format_table(["list", "group", *COLUMNS], rows), ""]
    if (lift := result["lift"]) and lift["relative"] is not None:
        lines.append(f"lift: {lift['relative']:+.0%} ({format_relative_lift(lift)})")
    return "\n".join([*lines, result["sentence"]])
