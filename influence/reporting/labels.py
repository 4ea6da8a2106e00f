"""The names under which text tables and pages show the keys of an evaluation."""

from typing import Any

from influence.evaluation.best_baseline import find_best_baseline

RIVAL_LABELS = {
    "similarity": "item similarity",
    "frequency": "own frequency",
    "rule": "the rule",
    "trending": "trending items",
    "earlier_new_users": "earlier new users",
    "active_users": "active users",
    "early_adopters": "early adopters",
    "no-graph": "no-graph",
}
HISTORY_LABELS = {"0": "no history", "1-3": "a history of 1 to 3", "4+": "a history of 4 or more"}
ITEM_AGE_LABELS = {
    "unlaunched": "unlaunched items",
    "0-1": "items under 1 horizon old",
    "1-4": "items 1 to 4 horizons old",
    "4+": "older items",
}


def get_event_noun(metrics: dict[str, Any]) -> str:
    """Return the plural noun for the rows that an evaluation counts."""
    return "actions" if metrics.get("repeats") else "adoptions"


def get_best_baseline(result: dict[str, Any], metric: str = "caught") -> tuple[str, dict[str, Any]]:
    """Return the label and the entry in `result["rivals"]` of the baseline with the highest `metric`."""
    name = find_best_baseline(result, metric)
    assert name is not None
    return RIVAL_LABELS[name], result["rivals"][name]
