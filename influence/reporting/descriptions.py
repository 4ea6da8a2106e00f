"""The three headline findings of a report, written from a run's test metrics (see docs/evaluating.md for the keys).

A user is exposed to an item if one of their followees has adopted it.
"""

from typing import Any, NamedTuple

import numpy as np

from influence.reporting.labels import get_best_baseline, get_event_noun


class Finding(NamedTuple):
    """One card of the report: a large number, its title and an explanation."""

    value: str
    title: str
    detail: str


def format_percent(fraction: float, sign: bool = False) -> str:
    """Return a percentage with three significant digits and no exponent."""
    return np.format_float_positional(100 * fraction, 3, fractional=False, trim="-", sign=sign) + "%"


def format_percentage_points(change: float) -> str:
    """Return a difference of two probabilities in percentage points."""
    return np.format_float_positional(100 * change, 2, fractional=False, trim="-", sign=change != 0) + " pts"


def build_findings(model: str, metrics: dict[str, Any]) -> list[Finding]:
    """Return up to three findings for a run of `model`. Which depends on the protocol, and on having a graph."""
    if "lists" in metrics:
        findings = _build_list_findings(metrics)
        if "network_lift" in metrics:
            findings.append(build_network_finding(model, metrics))
        elif metrics["user_lists"]["users"]:
            findings.append(_build_recall_finding(metrics["user_lists"]))
        return findings
    if "network_lift" not in metrics:
        return _build_paper_findings(metrics)
    coverage = format_percent(metrics["coverage"])
    auc_detail = f"{_describe_auc(metrics['auc'])} This is among exposed users, who made {coverage} of the adoptions."
    lists_detail = "This run was saved without metrics for real lists. Train it again, or evaluate it on newer tables."
    return [
        Finding(f"{metrics['auc']:.3f}", "AUC", auc_detail),
        build_network_finding(model, metrics),
        Finding("n/a", "Lists", lists_detail),
    ]


def _describe_auc(auc: float) -> str:
    return f"A random adopter outscores a random non-adopter {format_percent(auc)} of the time; chance is 50%."


def _build_paper_findings(metrics: dict[str, Any]) -> list[Finding]:
    f1_detail = (
        f"Of those it selects, {format_percent(metrics['precision'])} adopted, and it finds "
        f"{format_percent(metrics['recall'])} of the adopters. Selecting everyone would be right "
        f"{format_percent(metrics['prevalence'])} of the time."
    )
    sampling_detail = (
        "The paper protocol compares adopters with sampled neighbors who never adopt. It does not measure what "
        "a real list catches, or what the network adds: --protocol forecast does."
    )
    return [
        Finding(f"{metrics['auc']:.3f}", "AUC on the test instances", _describe_auc(metrics["auc"])),
        Finding(f"{metrics['f1']:.3f}", "F1 at the chosen threshold", f1_detail),
        Finding(f"{metrics['instances']:,}", "Test instances, not real-world rates", sampling_detail),
    ]


def describe_lead(result: dict[str, Any], metric: str = "caught") -> str:
    """Return how a model compares with the best baseline in `metric`, judged by the interval of the difference."""
    low, high = get_best_baseline(result, metric)[1]["lead"] or (0, 0)
    if low > 0:
        return "Ahead of the best baseline"
    return "Behind the best baseline" if high < 0 else "No clear lead over the best baseline"


def _build_recall_finding(result: dict[str, Any]) -> Finding:
    label, baseline = get_best_baseline(result, "recall")
    detail = (
        f"The share of a user's next items that their own list held, over {result['users']:,} sampled users. "
        f"{describe_lead(result, 'recall')}: {label} found {format_percent(baseline['recall'])}."
    )
    return Finding(format_percent(result["recall"]), f"Recall at {result['top']} per user", detail)


def _build_list_findings(evaluation: dict[str, Any]) -> list[Finding]:
    """Return the hits of the lists whose size is closest to 1,000, and their lead over the best baseline."""
    metrics = min(evaluation["lists"], key=lambda entry: abs(entry["top"] - 1000))
    caught = metrics["caught"]
    low, high = metrics["interval"]
    list_count = metrics["moments"]
    lists = f"{list_count} lists of {metrics['top']:,}" if list_count > 1 else f"a list of {metrics['top']:,}"
    recall = format_percent(caught / max(metrics["adoptions"], 1))
    caught_detail = (
        f"That is {recall} of all {metrics['adoptions']:,} {get_event_noun(evaluation)} that followed; "
        f"the 95% interval is {low:,.0f} to {high:,.0f}. Their probabilities promised {metrics['promised']:,.0f}."
    )

    label, baseline = get_best_baseline(metrics)
    lead_low, lead_high = baseline["lead"]
    lead_detail = (
        f"That is {label}, which caught {baseline['caught']:,}. "
        f"The 95% interval of the difference is {lead_low:+,.0f} to {lead_high:+,.0f}."
    )
    return [
        Finding(f"{caught:,}", f"Caught by {lists}", caught_detail),
        Finding(f"{caught - baseline['caught']:+,}", describe_lead(metrics), lead_detail),
    ]


def build_network_finding(model: str, metrics: dict[str, Any]) -> Finding:
    """Return whether the graph improved the AUC, judged by the confidence interval rather than the estimate."""
    lift = metrics["network_lift"]
    if model == "no-graph":
        return Finding("n/a", "The network is not used", "This model is the baseline for what the network adds.")
    if None in lift.values():
        return Finding("n/a", "Too few users to tell whether the network helped", "Test on more data.")
    population = "Among all pairs" if metrics.get("repeats") else "Among exposed users"
    detail = (
        f"{population}, this is the AUC gained over a model that sees history but no graph. "
        f"The 95% interval is {lift['low']:+.4f} to {lift['high']:+.4f}"
    )
    if lift["low"] > 0:
        title = "The network helps to predict"
        detail += ". That is no evidence of influence: edges also predict when friends merely have the same tastes"
    elif lift["high"] < 0:
        title = "History alone did better"
    else:
        title = "No clear gain from the network"
        detail += ", which includes zero"
    return Finding(f"{lift['auc']:+.4f}", title, detail + ".")
