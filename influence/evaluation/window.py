"""One evaluated window: the candidates at a forecast time, and the events that followed. Times are in ticks."""

from typing import NamedTuple

import numpy as np

from influence.evaluation.metrics import compute_count_interval, compute_difference_interval
from influence.inference.predictor import Predictor
from influence.retrieval.candidates import Candidates, pack_pairs
from influence.tasks.base import Metrics


class EvaluationWindow(NamedTuple):
    """What lists are built from, and what they are judged by."""

    candidates: Candidates  # all pairs that a list may contain
    horizon: int
    seed: int
    actual_pairs: np.ndarray  # the distinct packed pairs with an event in the window, ascending

    @classmethod
    def from_predictor(cls, predictor: Predictor, time: int) -> "EvaluationWindow":
        run = predictor.run
        events = run.target.get_events(predictor.tables)
        length = predictor.resolve_window(np.array([time])).length[0]
        rows = slice(*np.searchsorted(events.time, [time, time + length], "right"))
        actual_pairs = np.unique(pack_pairs(events.user[rows], events.item[rows]))
        return cls(predictor.build_candidates(time), run.horizon, run.options.seed, actual_pairs)


def compare_hit_counts(hit_users: dict[str, np.ndarray], model_name: str) -> Metrics:
    """Compare one list's hit count with those of the others.

    Args:
        hit_users: The user of each hit, by the name of the list.
        model_name: The list to evaluate.

    Returns:
        `caught` (the hit count), its 95% `interval`, and `rivals`. That has each other list's `caught` and `lead`, the
        95% interval of the model's hit count minus that list's.
    """
    model_users = hit_users[model_name]
    rivals = {
        name: {"caught": len(users), "lead": compute_difference_interval([model_users], [users])}
        for name, users in hit_users.items()
        if name != model_name
    }
    return {"caught": len(model_users), "interval": compute_count_interval(model_users), "rivals": rivals}
