"""The queries of the service, on one validated version of the tables. They give the results of `Forecaster.predict`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from influence.data.constants import MAX_TIME
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.forecaster import Forecaster
from influence.inference.lists import build_list_frame, rank_pairs
from influence.inference.scoring import STATUS_LABELS
from influence.io.time_encoding import SECONDS_PER_UNIT
from influence.options import ListOptions
from influence.runtime import get_thread_count, use_threads

MAX_BATCH_PAIRS = 50_000  # users times items, in one call that serves several users


class RecommendationQuery(NamedTuple):
    user: str
    top: int


class Snapshot:
    """A run's predictor on immutable tables at one forecast time. Each query returns the body of its response.

    Args:
        forecaster: The run.
        tables: The tables.
        until: The tick after which rows are ignored. By default, the forecast time is the end of the log.

    Raises:
        InputError: If the tables do not support a forecast.
    """

    def __init__(self, forecaster: Forecaster, tables: Tables, until: int = MAX_TIME) -> None:
        self.tables = tables
        self._threads = forecaster.threads
        with use_threads(self._threads):
            self._predictor = forecaster.predictors.get_predictor(tables, until)
            at = None if until == MAX_TIME else tables.time_encoding.format_time(until)
            self._forecast_tick = self._predictor.resolve_forecast_time(at)
        self.forecast_time = tables.time_encoding.decode_ticks(np.array([self._forecast_tick])).item()

    def recommend_items(self, queries: Sequence[RecommendationQuery]) -> list[dict[str, Any]]:
        """Return each user's most probable items. Users share a call of the model if the catalog is small."""
        batch_size = MAX_BATCH_PAIRS // len(self.tables.items)
        if len(queries) > 1 and batch_size > 1:
            queries = self._resolve_user_ids(queries)
            users = list(dict.fromkeys(query.user for query in queries))
            frames: dict[str, pl.DataFrame] = {}
            # The search for one user scores every item of so small a catalog too.
            options = ListOptions(per_user=max(query.top for query in queries), exhaustive=True)
            for start in range(0, len(users), batch_size):
                frame = self._rank_pairs(options, users=users[start : start + batch_size])
                frames |= {key[0]: rows for key, rows in frame.partition_by("user", as_dict=True).items()}
            lists = [frames.get(query.user, frame.clear()).head(query.top) for query in queries]
        else:
            lists = [self._rank_pairs(ListOptions(top=query.top), users=[query.user]) for query in queries]
        return [self._build_body("items", rows[["item", "probability"]]) for rows in lists]

    def find_audience(self, item: str, top: int) -> dict[str, Any]:
        """Return the `top` most probable users of `item`."""
        # Each thread count has its own pool, so the long chunks of this query do not delay the others.
        thread_count = max((self._threads or get_thread_count()) - 1, 1)
        frame = self._rank_pairs(ListOptions(top=top), items=[item], thread_count=thread_count)
        return self._build_body("users", frame[["user", "probability"]])

    def score_pairs(self, pairs: pl.DataFrame) -> dict[str, Any]:
        """Return the probability and the status of each row of text ids, in order. An unknown id is taken as new."""
        if len(pairs):
            tables = self._predictor.tables
            queries = Queries.from_arrays(
                tables.users.get_indices(pairs["user"]), tables.items.get_indices(pairs["item"]), self._forecast_tick
            )
            with use_threads(self._threads):
                self._predictor.validate_queries(pairs["item"], queries.time)
                probability, status = self._predictor.predict_queries(queries)
            pairs = pairs.with_columns(probability=probability, status=STATUS_LABELS.gather(status))
        return self._build_body("scores", pairs)

    def get_lag_seconds(self) -> float | None:
        """Return how far the forecast time is behind the present, or None if times are not calendar times."""
        encoding = self.tables.time_encoding
        now = encoding.get_current_tick()
        day = encoding.get_ticks_per_day()
        return None if now is None or day is None else (now - self._forecast_tick) / day * SECONDS_PER_UNIT["d"]

    def warm_up(self, include_audience: bool = False) -> None:
        """Run queries, which load the kernels and fill the caches of this forecast time."""
        log = self.tables.log
        users = self.tables.users.ids.gather(log.user[[0, -1]]).to_list()
        (body,) = self.recommend_items([RecommendationQuery(users[1], 1)])
        if include_audience:
            self.recommend_items([RecommendationQuery(user, 1) for user in users])
            for row in body["items"]:
                self.find_audience(str(row["item"]), 1)
                self.score_pairs(pl.DataFrame({"user": users[0], "item": str(row["item"])}))

    def _resolve_user_ids(self, queries: Sequence[RecommendationQuery]) -> list[RecommendationQuery]:
        """Return `queries` with each known id as the tables spell it, such as `7` for `7.0`."""
        users = self.tables.users
        indices = users.get_indices(pl.Series([query.user for query in queries])).tolist()
        return [
            query if index < 0 else query._replace(user=users.ids[index])
            for query, index in zip(queries, indices, strict=True)
        ]

    def _rank_pairs(
        self,
        options: ListOptions,
        users: list[str] | None = None,
        items: list[str] | None = None,
        thread_count: int | None = None,
    ) -> pl.DataFrame:
        with use_threads(thread_count or self._threads):
            candidates = self._predictor.build_candidates(self._forecast_tick, users, items)
            candidates.exclude_later_adoptions()
            rows = np.concatenate(list(rank_pairs(self._predictor, candidates, options)))
            return build_list_frame(self._predictor, candidates, rows, reasons=False)

    def _build_body(self, key: str, frame: pl.DataFrame) -> dict[str, Any]:
        return {"time": self.forecast_time, key: self.tables.restore_id_types(frame).to_dicts()}
