"""Lower and upper bounds on metrics, for jobs that must fail when a model has degraded.

The command line imports this module at start-up, so it imports no numerical library.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from influence.errors import OptionError
from influence.evaluation.best_baseline import compute_lead

BoundValues = str | float | Mapping[str, float] | Sequence[str | float]
# The metrics that a newly trained run has, by protocol.
METRIC_NAMES = {
    "forecast": (
        *("auc", "calibration", "prevalence", "same_item_auc", "no_graph_auc", "network_lift", "coverage"),
        "candidates",
        *(f"{name}_at_{fraction}" for name in ("recall", "precision") for fraction in ("0.1pct", "1pct", "10pct")),
        *(f"{name}_at_{list_size}" for name in ("caught", "promise", "lead") for list_size in (100, 1000, 10_000)),
        *("recall_at_10", "ndcg_at_10", "recall_lead_at_10"),
        *(f"new_{entity}_{name}" for entity in ("user", "item") for name in ("caught", "lead")),
    ),
    "paper": ("auc", "calibration", "prevalence", "precision", "recall", "f1", "average_precision", "threshold"),
}


@dataclass(frozen=True)
class Bound:
    """An inclusive limit on one metric."""

    metric: str
    limit: float
    side: str  # "under" fails values below `limit`, and "over" fails values above it

    def is_satisfied_by(self, value: float) -> bool:
        """Return whether `value` is within the limit."""
        return value >= self.limit if self.side == "under" else value <= self.limit


def parse_bounds(fail_under: BoundValues | None, fail_over: BoundValues | None) -> list[Bound]:
    """Parse the values of the options `fail_under` and `fail_over`.

    Args:
        fail_under: Lower bounds: "METRIC=VALUE", a number for the AUC, a list of those, or limits by metric.
        fail_over: Upper bounds, in the same forms.

    Returns:
        Every bound, lower bounds first.

    Raises:
        OptionError: If a limit is not a finite number.
    """
    bounds = []
    for side, values in (("under", fail_under), ("over", fail_over)):
        for text in _convert_to_strings(values):
            metric, _, number = text.rpartition("=")
            try:
                limit = float(number)
            except ValueError:
                limit = math.nan
            if not math.isfinite(limit):
                raise OptionError(f"`fail_{side}` is {text!r}: give an AUC, or METRIC=VALUE with a finite number")
            bounds.append(Bound(metric.strip() or "auc", limit, side))
    return bounds


def validate_metric_names(bounds: Iterable[Bound], metric_names: Collection[str]) -> None:
    """Raise `OptionError` if a bound is on a metric that is not in `metric_names`."""
    for bound in bounds:
        if bound.metric not in metric_names:
            raise OptionError(
                f"`fail_{bound.side}` names the unknown metric {bound.metric!r}: give one of {', '.join(metric_names)}"
            )


def flatten_metrics(evaluation: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the scalar metrics of an evaluation by name, with None for an undefined metric.

    For each list size K, `caught_at_K` is the number of hits, and `promise_at_K` is expected hits divided by hits.
    A name with `lead` is the model's value minus the best baseline's.
    """
    metrics = {name: value for name, value in evaluation.items() if isinstance(value, float | None)}
    if evaluation.get("network_lift"):
        metrics["network_lift"] = evaluation["network_lift"]["auc"]
    for result in evaluation.get("lists", ()):
        hit_count = result["caught"]
        metrics[f"caught_at_{result['top']}"] = hit_count
        metrics[f"promise_at_{result['top']}"] = result["promised"] / hit_count if hit_count else None
        metrics[f"lead_at_{result['top']}"] = compute_lead(result)
    if result := evaluation.get("user_lists"):
        metrics |= {f"{name}_at_{result['top']}": result[name] for name in ("recall", "ndcg")}
        metrics[f"recall_lead_at_{result['top']}"] = compute_lead(result, "recall")
    for entity in ("user", "item"):
        if result := evaluation.get(f"new_{entity}_lists"):
            metrics[f"new_{entity}_caught"] = result["caught"] if result["arrivals"] else None
            metrics[f"new_{entity}_lead"] = compute_lead(result) if result["arrivals"] else None
    return metrics


def find_violations(evaluation: Mapping[str, Any], bounds: Iterable[Bound]) -> list[str]:
    """Return a message for each bound that `evaluation` violates. A missing or undefined metric violates its bound."""
    metrics = flatten_metrics(evaluation)
    violations = []
    for bound in bounds:
        value = metrics.get(bound.metric)
        if value is None or math.isnan(value):
            violations.append(f"{bound.metric} is undefined, and must not be {bound.side} {bound.limit}")
        elif not bound.is_satisfied_by(value):
            violations.append(f"{bound.metric} is {round(value, 4)}, {bound.side} {bound.limit}")
    return violations


def _convert_to_strings(values: BoundValues | None) -> list[str]:
    if values is None:
        return []
    if isinstance(values, Mapping):
        return [f"{metric}={limit}" for metric, limit in values.items()]
    if isinstance(values, list | tuple | set):
        return [str(value) for value in values]
    return [str(values)]
