"""The lists that a model's global and per-user lists are compared with. docs/evaluating.md defines each."""

import numpy as np

from influence.evaluation.similarity import HistorySnapshot, SimilarityModel
from influence.evaluation.window import EvaluationWindow
from influence.retrieval.candidates import Candidates
from influence.retrieval.heuristics import compute_baseline_factors, compute_decayed_pair_counts, compute_early_counts
from influence.retrieval.products import retrieve_top_products
from influence.retrieval.top_k import build_scored_pairs, select_top_k


class Baselines:
    """Builds every baseline's lists at one forecast time, as rows of `SCORED_PAIR_DTYPE` by the baseline's name."""

    def __init__(self, window: EvaluationWindow, similarity_model: SimilarityModel) -> None:
        candidates = window.candidates
        self.window = window
        self.similarity_model = similarity_model
        self.factors = compute_baseline_factors(candidates, window.horizon)
        self.snapshot = HistorySnapshot(
            candidates.tables, candidates.target, candidates.time, window.horizon, candidates.items
        )

    def build_global_lists(self, top: int, per_user: int | None) -> dict[str, np.ndarray]:
        """Return the best `top` pairs of all users, with at most `per_user` for each."""
        candidates = self.window.candidates
        lists = {"similarity": self.similarity_model.retrieve_top_pairs(self.snapshot, top, per_user)}
        lists |= self._build_frequency_list(candidates, top, per_user)
        for name, factors in self.factors.items():
            lists[name] = retrieve_top_products(*factors, candidates, top, per_user)
        return lists

    def build_user_lists(self, candidates: Candidates, per_user: int) -> dict[str, np.ndarray]:
        """Return `per_user` items for each of `candidates.users`. `rule` is omitted, since it equals `trending`."""
        top = per_user * len(candidates.users)
        horizon = self.window.horizon
        lists = {"similarity": self.similarity_model.rank_pairs(self.snapshot, candidates.users, top, per_user)}
        lists |= self._build_frequency_list(candidates, top, per_user)
        user_factors, item_counts = self.factors["trending"]
        early_counts = compute_early_counts(candidates, horizon, "user")
        for name, item_factors in (("trending", item_counts), ("earlier_new_users", early_counts)):
            lists[name] = retrieve_top_products(user_factors, item_factors, candidates, top, per_user)
        return lists

    def _build_frequency_list(self, candidates: Candidates, top: int, per_user: int | None) -> dict[str, np.ndarray]:
        """Return the `frequency` list, or no list if a pair cannot have a second event."""
        if not candidates.includes_repeats:
            return {}
        rows = build_scored_pairs(*compute_decayed_pair_counts(candidates, self.window.horizon))
        return {"frequency": select_top_k([rows], top, per_user)}
