"""Evaluate the lists for a user and for an item that no table has, and compare them with their own baselines.

A user or an item *arrives* with its first action of any type. The new user's list of items is judged by the window's
events of every user who arrives in it, and the new item's list of users by those of every item that arrives in it.
Times are in ticks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from influence.data.first_seen import compute_first_action_times
from influence.data.tables import Entity
from influence.evaluation.metrics import to_json_value
from influence.evaluation.window import EvaluationWindow, compare_hit_counts
from influence.inference.lists import make_pair_scorer
from influence.inference.predictor import Predictor
from influence.retrieval.candidates import USER_MASK, pack_pairs
from influence.retrieval.heuristics import compute_decayed_counts, compute_early_counts
from influence.retrieval.top_k import select_top_k
from influence.tasks.base import Metrics


class ColdStartSetting(NamedTuple):
    """The list for a new user or for a new item."""

    listed_entity: Entity
    list_size: int
    popular_baseline: str  # the name of the list by the decayed count of all events
    early_baseline: str  # the name of the list by the decayed count of the events within one horizon of an arrival


SETTINGS: dict[Entity, ColdStartSetting] = {
    "user": ColdStartSetting("item", 10, "trending", "earlier_new_users"),
    "item": ColdStartSetting("user", 200, "active_users", "early_adopters"),
}


class ColdStartOutcome(NamedTuple):
    """The results of the lists for one new user or one new item in one window."""

    arrival_count: int  # the users or items that arrived and had an event
    adoption_count: int  # their distinct pairs
    hit_users: dict[str, np.ndarray]  # the user of each hit, by the name of the model or baseline


def evaluate_cold_start(predictors: dict[str, Predictor], window: EvaluationWindow, entity: Entity) -> ColdStartOutcome:
    """Build every list for a new user or a new item, as `entity` says, and find its hits."""
    setting = SETTINGS[entity]
    candidates = window.candidates
    tables = candidates.tables
    arrival_times = compute_first_action_times(tables, entity)
    is_arrival = arrival_times[_unpack_pairs(window.actual_pairs)[entity]] > candidates.time
    actual = _unpack_pairs(window.actual_pairs[is_arrival])
    if not len(actual[entity]):
        names = [*predictors, setting.popular_baseline, setting.early_baseline]
        return ColdStartOutcome(0, 0, dict.fromkeys(names, actual["user"]))

    # An index past the vocabulary is an id that the tables lack.
    if entity == "user":
        allowed_indices = candidates.items
        pairs = pack_pairs(np.array([len(tables.users)]), allowed_indices)
    else:
        allowed_indices = candidates.users
        pairs = pack_pairs(allowed_indices, len(tables.items))
    lists = {}
    for name, model in predictors.items():
        rows = select_top_k([make_pair_scorer(model, candidates)(pairs)], setting.list_size, None)
        lists[name] = _unpack_pairs(rows["pair"])[setting.listed_entity]

    user_counts, item_counts = compute_decayed_counts(candidates, window.horizon, candidates.target.get_events(tables))
    for name, counts in (
        (setting.popular_baseline, item_counts if entity == "user" else user_counts),
        (setting.early_baseline, compute_early_counts(candidates, window.horizon, entity)),
    ):
        lists[name] = allowed_indices[np.argsort(-counts[allowed_indices], kind="stable")[: setting.list_size]]

    hit_users = {name: actual["user"][np.isin(actual[setting.listed_entity], listed)] for name, listed in lists.items()}
    return ColdStartOutcome(len(np.unique(actual[entity])), len(actual[entity]), hit_users)


def compute_cold_start_metrics(outcomes: Sequence[ColdStartOutcome], model_name: str, entity: Entity) -> Metrics:
    """Return `compare_hit_counts` over all windows, with `top` (the list size), `arrivals` and their `adoptions`."""
    hit_users = {
        name: np.concatenate([outcome.hit_users[name] for outcome in outcomes]) for name in outcomes[0].hit_users
    }
    totals = {
        "top": SETTINGS[entity].list_size,
        "arrivals": sum(outcome.arrival_count for outcome in outcomes),
        "adoptions": sum(outcome.adoption_count for outcome in outcomes),
    }
    return to_json_value(totals | compare_hit_counts(hit_users, model_name))


def _unpack_pairs(pairs: np.ndarray) -> dict[Entity, np.ndarray]:
    return {"user": pairs & USER_MASK, "item": pairs >> 32}
