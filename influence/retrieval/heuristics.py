"""Scores of users, items and pairs that need no model: their decayed counts. Retrieval and baselines use them."""

import numpy as np

from influence.data.first_seen import compute_first_action_times
from influence.data.log import EventLog
from influence.data.tables import Entity
from influence.retrieval.candidates import Candidates, pack_pairs

USER_DECAY_HORIZONS = 4
ITEM_DECAY_HORIZONS = 1
PAIR_DECAY_HORIZONS = 16
EARLY_DECAY_HORIZONS = 4
MIN_DECAYED_COUNT = 1e-9  # added to every count, so that it has a logarithm


def compute_decayed_counts(
    candidates: Candidates, horizon: int, log: EventLog | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for every user index and every item index, the sum of exp(-age / decay time) over its adoptions.

    Ages are measured at the forecast time. `horizon` is in ticks; with 0, nothing decays. `log` holds other rows
    to count in place of the adoptions.
    """
    log = candidates.tables.log if log is None else log
    past_rows = slice(np.searchsorted(log.time, candidates.time, "right"))
    ages = (candidates.time - log.time[past_rows]) / (horizon or np.inf)
    user_counts = np.bincount(log.user[past_rows], np.exp(-ages / USER_DECAY_HORIZONS), len(candidates.user_ids))
    item_counts = np.bincount(log.item[past_rows], np.exp(-ages / ITEM_DECAY_HORIZONS), len(candidates.item_ids))
    return user_counts + MIN_DECAYED_COUNT, item_counts + MIN_DECAYED_COUNT


def compute_baseline_factors(candidates: Candidates, horizon: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each baseline's user factors and item factors. A pair's score is their product.

    `rule` multiplies the two decayed event counts. `trending` uses the item's alone, and orders users by a hash.
    """
    user_counts, item_counts = compute_decayed_counts(
        candidates, horizon, candidates.target.get_events(candidates.tables)
    )
    tie_breakers = 1 + candidates.tables.users.keys / 2.0**64 / 1000
    return {"rule": (user_counts, item_counts), "trending": (tie_breakers, item_counts)}


def compute_early_counts(candidates: Candidates, horizon: int, entity: Entity) -> np.ndarray:
    """Return decayed counts of the events within a horizon of the user's or the item's first action, as `entity` says.

    The counts are by the other entity: each item's events by new users, or each user's events on new items.
    """
    events = candidates.target.get_events(candidates.tables)
    past_rows = slice(np.searchsorted(events.time, candidates.time, "right"))
    times = events.time[past_rows]
    first_times = compute_first_action_times(candidates.tables, entity)[getattr(events, entity)[past_rows]]
    weights = np.exp((times - candidates.time) / horizon / EARLY_DECAY_HORIZONS) * (times - first_times <= horizon)
    indices, ids = (events.item, candidates.item_ids) if entity == "user" else (events.user, candidates.user_ids)
    return np.bincount(indices[past_rows], weights, len(ids)) + MIN_DECAYED_COUNT


def compute_decayed_pair_counts(candidates: Candidates, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed pairs of the candidate users and items that have had an event, and their decayed counts."""
    events = candidates.target.get_events(candidates.tables)
    is_counted = (
        (events.time <= candidates.time)
        & np.isin(events.user, candidates.users)
        & np.isin(events.item, candidates.items)
    )
    pairs, pair_indices = np.unique(pack_pairs(events.user[is_counted], events.item[is_counted]), return_inverse=True)
    ages = (candidates.time - events.time[is_counted]) / horizon
    return pairs, np.bincount(pair_indices, np.exp(-ages / PAIR_DECAY_HORIZONS))
