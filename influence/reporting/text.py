"""Format metrics, backtests and explanations as plain text tables for a terminal.

An evaluation is one run's dict of test metrics; docs/evaluating.md defines its keys. Its `lists` entry has one dict per
list size, in which `moments` is the number of lists and `rivals` holds the results of baselines and other models.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from influence.reporting.labels import (
    HISTORY_LABELS,
    ITEM_AGE_LABELS,
    RIVAL_LABELS,
    get_best_baseline,
    get_event_noun,
)

if TYPE_CHECKING:
    from influence.inference.explanation import Explanation

CAUSALITY_CAVEAT = "This is prediction, not proof of cause: people who follow each other also share tastes and news."
BACKTEST_NOTE = (
    "In brackets: 95% intervals for the sampling error over users within these periods.\n"
    "They do not cover other periods: see how much the periods differ."
)
METRIC_LABELS = {
    "auc": "AUC",
    "same_item_auc": "same-item AUC",
    "average_precision": "average precision",
    "recall_at_1pct": "recall, top 1%",
    "precision_at_1pct": "precision, top 1%",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "calibration": "calibration",
    "coverage": "coverage",
}
SLICE_LABELS = {
    "new_users": "new users",
    "no_history": "no history",
    "with_history": "with history",
    "arrivals": "arriving users",
    "new_items": "new items",
    "repeats": "repeats",
    "new_pairs": "new pairs",
    "unexposed": "unexposed",
}
DIFFERENCE_LABELS = {
    "follows": "other data",
    "actions": "other data",
    "horizon": "other horizons",
    "period": "other periods",
    "instances": "other instances",
    "repeats": "other targets",
}
MIN_POSITIVES_WITHOUT_INTERVAL = 1000  # A metric based on fewer positives is shown with its interval.


def format_cell(value: Any) -> str:
    """Return a table cell. Control characters are escaped, so that an id cannot send terminal escape sequences."""
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.0005 else f"{value:.1e}"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_interval(interval: Sequence[float | None] | None, format_spec: str) -> str:
    """Return " (low to high)", or "" if a bound is missing."""
    if not interval or None in interval:
        return ""
    return f" ({interval[0]:{format_spec}} to {interval[1]:{format_spec}})"


def _format_metric(metrics: dict[str, Any], key: str) -> str | None:
    """Return a metric, with its 95% interval if it is based on few positives. None if it is missing."""
    value = metrics.get(key)
    if value is None:
        return None
    if metrics.get("positives", 0) >= MIN_POSITIVES_WITHOUT_INTERVAL:
        return format_cell(value)
    return format_cell(value) + format_interval(metrics.get("intervals", {}).get(key), "#.3g")


def _format_hits(result: dict[str, Any]) -> str:
    return f"{result['caught']:,}{format_interval(result['interval'], ',.0f')}"


def _iterate_rival_cells(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, label in RIVAL_LABELS.items():
        if name in result.get("rivals", {}):
            yield f"  by {label}", f"{result['rivals'][name]['caught']:,}"


def _iterate_list_blocks(metrics: dict[str, Any]) -> Iterator[list[tuple[str, str]]]:
    """Yield blocks of (row label, cell) about one run's lists. The label of a block's first row identifies it."""
    noun = get_event_noun(metrics)
    lists = metrics.get("lists", ())
    for entry in lists:
        yield [
            (f"caught by the top {entry['top']:,}", _format_hits(entry)),
            ("  promised", f"{entry['promised']:,.0f}"),
            *_iterate_rival_cells(entry),
        ]
    if lists:
        yield [(f"of all {noun}", f"{lists[0]['adoptions']:,} in {lists[0]['moments']} windows")]
        longest = max(lists, key=lambda entry: entry["top"])
        if "by_item_age" in longest:
            yield [(f"top {longest['top']:,} by item age", "caught / best baseline"), *_iterate_item_age_cells(longest)]

    if (result := metrics.get("user_lists")) and result["users"]:
        for key, name in (("recall", "recall"), ("ndcg", "NDCG")):
            label, baseline = get_best_baseline(result, key)
            value = format_cell(result[key]) + format_interval(result["intervals"][key], "#.3g")
            yield [
                (f"{name} at {result['top']} per user", value),
                ("  by the best baseline", f"{format_cell(baseline[key])} ({label})"),
            ]
        yield [(f"recall at {result['top']} by history", "recall / best baseline"), *_iterate_history_cells(result)]

    for entity in ("user", "item"):
        if (result := metrics.get(f"new_{entity}_lists")) and result["arrivals"]:
            yield [
                (f"caught for new {entity}s, top {result['top']}", _format_hits(result)),
                *_iterate_rival_cells(result),
                (f"  of their {noun}", f"{result['adoptions']:,}"),
            ]


def _iterate_item_age_cells(entry: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, label in ITEM_AGE_LABELS.items():
        group = entry["by_item_age"][key]
        if group["adoptions"]:
            best_count = get_best_baseline(group)[1]["caught"]
            yield f"  {label}", f"{group['caught']:,} / {best_count:,} of {group['adoptions']:,}"


def _iterate_history_cells(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, label in HISTORY_LABELS.items():
        group = result["by_history"][key]
        if group["users"]:
            best_recall = get_best_baseline(group, "recall")[1]["recall"]
            yield f"  {label}", f"{group['recall']:.3f} / {best_recall:.3f}, {group['users']:,} user(s)"


def _build_list_rows(evaluations: Sequence[dict[str, Any]]) -> list[list[Any]]:
    """Return the rows about lists, with None for a run that lacks one."""
    blocks: dict[str, dict[str, list[str | None]]] = {}
    for column, metrics in enumerate(evaluations):
        for block in _iterate_list_blocks(metrics):
            rows = blocks.setdefault(block[0][0], {})
            for label, cell in block:
                rows.setdefault(label, [None] * len(evaluations))[column] = cell
    return [[label, *cells] for rows in blocks.values() for label, cells in rows.items()]


def _format_network_lift(lift: dict[str, float] | None) -> str | None:
    if not lift:
        return None
    return f"{lift['auc']:+.4f}{format_interval([lift['low'], lift['high']], '+.4f')}"


def format_metric_table(names: Sequence[str], evaluations: Sequence[dict[str, Any]]) -> str:
    """Return a table with a column per run and a row for each metric that any run has."""
    return format_table(["", *names], build_metric_rows(evaluations))


def build_metric_rows(evaluations: Sequence[dict[str, Any]]) -> list[list[Any]]:
    """Return a row for each metric that any run has: its label, and then each run's text or None."""
    rows = _build_list_rows(evaluations)
    for key, label in METRIC_LABELS.items():
        rows.append([label, *(_format_metric(metrics, key) for metrics in evaluations)])
    for key, label in SLICE_LABELS.items():
        slices = [metrics.get("slices", {}).get(key, {}) for metrics in evaluations]
        rows.append([f"AUC, {label}", *(_format_metric(metrics, "auc") for metrics in slices)])
    rows.append(["network lift", *(_format_network_lift(metrics.get("network_lift")) for metrics in evaluations)])
    return [row for row in rows if any(value is not None for value in row[1:])]


def format_comparison(names: Sequence[str], evaluations: Sequence[dict[str, Any]]) -> str:
    """Return one metric table for each group of runs with the same test data, since others are not comparable."""
    groups: dict[str, list[int]] = {}
    for index, metrics in enumerate(evaluations):
        groups.setdefault(json.dumps([metrics.get("tested_on", index), metrics.get("repeats")]), []).append(index)
    tables = [
        format_metric_table([names[index] for index in group], [evaluations[index] for index in group])
        for group in groups.values()
    ]
    if len(tables) == 1:
        return tables[0]
    differences = describe_test_differences(evaluations)
    warning = f"These runs were tested on {differences}, so the metrics of different tables do not compare."
    return "\n\n".join([warning, *tables])


def format_summary(names: Sequence[str], evaluations: Sequence[dict[str, Any]]) -> str:
    """Return three metrics per model, and the adoptions caught by the first model's lists of the median size."""
    keys = ("auc", "same_item_auc", "recall_at_1pct")
    rows = [[name, *(f"{metrics[key]:.3f}" for key in keys)] for name, metrics in zip(names, evaluations, strict=True)]
    lists = evaluations[0]["lists"]
    entry = lists[len(lists) // 2]
    label, baseline = get_best_baseline(entry)
    return (
        f"{format_table(['model', *(METRIC_LABELS[key] for key in keys)], rows)}\n\n"
        f"{entry['moments']} lists of {entry['top']:,} by {names[0]} caught {entry['caught']:,} "
        f"{get_event_noun(evaluations[0])}. The best baseline, {label}, caught {baseline['caught']:,}."
    )


def describe_test_differences(evaluations: Sequence[dict[str, Any]]) -> str:
    """Return how the runs' tests differ, such as "other data and other periods", or "" if they do not."""
    identities = [metrics.get("tested_on", {}) | {"repeats": metrics.get("repeats")} for metrics in evaluations]
    labels = [label for key, label in DIFFERENCE_LABELS.items() if len({test.get(key) for test in identities}) > 1]
    return " and ".join(dict.fromkeys(labels))


def format_backtest(results: dict[str, Any]) -> str:
    """Return three tables: metrics over all periods, the first model's lead over each other list, and each period."""
    lead_rows = [
        [
            f"{entry['top']:,}",
            RIVAL_LABELS.get(name, name),
            f"{entry['caught'] - baseline['caught']:+,}{format_interval(baseline['lead'], '+,.0f')}",
            _format_lead_range([period["lists"][index] for period in results["periods"]], name),
        ]
        for index, entry in enumerate(results["lists"])
        for name, baseline in entry["rivals"].items()
    ]
    period_rows = []
    for (start, _), period in zip(results["spans"], results["periods"], strict=True):
        counts = [f"{entry['caught']:,} / {get_best_baseline(entry)[1]['caught']:,}" for entry in period["lists"]]
        period_rows.append([start, *counts, period["auc"]])
    count_headers = [f"top {entry['top']:,} / best baseline" for entry in results["lists"]]
    tables = [
        format_metric_table(list(results["models"]), list(results["models"].values())),
        format_table(["top", "compared with", f"lead of {results['model']}", "range over periods"], lead_rows),
        format_table(["period from", *count_headers, "AUC"], period_rows),
    ]
    return "\n\n".join([*tables, BACKTEST_NOTE])


def _format_lead_range(lists: Sequence[dict[str, Any]], baseline_name: str) -> str:
    """Return the lowest and the highest lead over a baseline, given each period's list metrics for one size."""
    leads = [metrics["caught"] - metrics["rivals"][baseline_name]["caught"] for metrics in lists]
    return f"{min(leads):+,} to {max(leads):+,}"


def build_profile_rows(profile: dict[str, Any]) -> list[list[str]]:
    """Return the label and the text of each entry of `validate`'s profile that has a value."""
    entries = [(key, value) for key, value in profile.items() if value not in (None, {})]
    return [[key.replace("_", " "), _format_profile_value(key, value)] for key, value in entries]


def _format_profile_value(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} ({column_type})" for name, column_type in value.items())
    if isinstance(value, str) or key in ("start", "end"):
        return str(value)
    return f"{value:.1%}" if key.endswith("_fraction") else f"{round(value, 1):,}"


def format_explanation(explanation: "Explanation") -> str:
    """Return the query with its probability, and the probability without each followee's adoption."""
    columns = ["user", "item", "time", "probability", "status"]
    blocks = [format_table(columns, [[getattr(explanation, name) for name in columns]])]
    followees = explanation.followees
    if len(followees):
        blocks.append(f"Leaving out each followee's adoption:\n{format_table(followees.columns, followees.rows())}")
    return "\n\n".join([*blocks, CAUSALITY_CAVEAT])
