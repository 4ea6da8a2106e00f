"""Which of the lists that a model is compared with are baselines, and which baseline is the best.

The command line imports this module at start-up, so it imports no numerical library.
"""

from collections.abc import Mapping
from typing import Any

# The lists that need no trained run. The other keys of `rivals` are models, such as `no-graph`.
BASELINE_NAMES = ("similarity", "frequency", "rule", "trending", "earlier_new_users", "active_users", "early_adopters")


def find_best_baseline(result: Mapping[str, Any], metric: str = "caught") -> str | None:
    """Return the baseline in `result["rivals"]` with the highest value of `metric`, or None if none has a value."""
    rivals = result.get("rivals", {})
    names = [name for name in BASELINE_NAMES if rivals.get(name, {}).get(metric) is not None]
    return max(names, key=lambda name: rivals[name][metric], default=None)


def compute_lead(result: Mapping[str, Any], metric: str = "caught") -> float | None:
    """Return the model's value of `metric` minus the best baseline's, or None if there is no baseline."""
    name = find_best_baseline(result, metric)
    return None if name is None else result[metric] - result["rivals"][name][metric]
