"""The baseline for recommendation lists: implicit's alternating least squares (ALS) with recency weights."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from influence import runtime


class ALSSettings(NamedTuple):
    """The hyperparameters of `ALS`."""

    half_life: float  # of an adoption's confidence, in horizons
    alpha: float  # the confidence of an adoption of age 0; an unadopted pair has confidence 1
    regularization: float
    factors: int


class ALS:
    """A matrix factorization of `actions`, fitted on construction. implicit requires single-threaded BLAS.

    An adoption is a user's first action on an item. Its weight is 0.5 ** (age / horizon / half_life).
    """

    def __init__(self, actions: pl.DataFrame, horizon: int, settings: ALSSettings) -> None:
        from implicit.cpu.als import AlternatingLeastSquares

        adoptions = actions.group_by("user", "item").agg(pl.col("time").min())
        self.users, row = np.unique(adoptions["user"].to_numpy(), return_inverse=True)
        self.items, column = np.unique(adoptions["item"].to_numpy(), return_inverse=True)
        times = adoptions["time"].to_numpy()
        weight = 0.5 ** ((times.max() - times) / horizon / settings.half_life)
        self.adopted = sparse.csr_matrix((np.maximum(weight, 1e-6).astype(np.float32), (row, column)))  # no denormals
        self.model = AlternatingLeastSquares(
            settings.factors,
            settings.regularization,
            settings.alpha,
            num_threads=runtime.get_thread_count(),
            random_state=0,
        )
        self.model.fit(self.adopted, show_progress=False)

    def recommend_per_user(self, count: int, users: np.ndarray) -> pl.DataFrame:
        """Return `count` (user, item) rows per user. Those in `users` without adoptions get recently popular items."""
        rows = np.arange(len(self.users))
        columns, _ = self.model.recommend(rows, self.adopted, N=count, filter_already_liked_items=True)
        popular_items = self.items[np.argsort(-np.ravel(self.adopted.sum(axis=0)))[:count]]
        cold_start_pairs = pl.DataFrame({"user": np.setdiff1d(users, self.users)}).join(
            pl.DataFrame({"item": popular_items}), how="cross"
        )
        return pl.concat([self._to_id_pairs(rows.repeat(count), columns.ravel()), cold_start_pairs])

    def recommend_overall(self, count: int) -> pl.DataFrame:
        """Return the `count` highest-scoring unadopted pairs in descending order, from the product of the factors."""
        scores = self.model.user_factors @ self.model.item_factors.T
        scores[self.adopted.nonzero()] = -np.inf
        min_score = np.partition(scores.ravel(), -count)[-count]
        rows, columns = np.divmod(np.flatnonzero(scores >= min_score), len(self.items))
        order = pl.Series(scores[rows, columns]).arg_sort(descending=True).head(count).to_numpy()
        return self._to_id_pairs(rows[order], columns[order])

    def _to_id_pairs(self, rows: np.ndarray, columns: np.ndarray) -> pl.DataFrame:
        return pl.DataFrame({"user": self.users[rows], "item": self.items[columns]})
