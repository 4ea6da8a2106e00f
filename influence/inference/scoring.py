"""Scoring of explicit queries, and attribution of a score to the followees who have adopted the item."""

from typing import NamedTuple

import numpy as np
import polars as pl

from influence.data.exposure import list_active_followees
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.distributed import SINGLE_PROCESS, Cluster
from influence.errors import TableError
from influence.inference.predictor import Predictor
from influence.models.inputs import InputType

STATUS_LABELS = pl.Series("status", ["unexposed", "exposed", "adopted", "repeat"])  # indexed by `Predictions.status`
MAX_MASKED_FOLLOWEES = 32  # a list names the most important among this many most recent adopters
MIN_UNKNOWN_IDS_FOR_ERROR = 20  # distinct user or item ids, if the tables have none of them


class LeaveOneOutResult(NamedTuple):
    """One entry for each query and each followee who has adopted its item."""

    query_row: np.ndarray  # ascending
    followee: np.ndarray
    adoption_time: np.ndarray  # the followee's
    probability: np.ndarray  # the query's, with that adoption hidden from the user


def predict_query_frame(
    predictor: Predictor, frame: pl.DataFrame, reasons: bool, cluster: Cluster = SINGLE_PROCESS
) -> pl.DataFrame:
    """Score the rows that `read_queries` returned, in order.

    Returns:
        The columns `user, item, time, probability, status`, and `followee` if `reasons` is true.

    Raises:
        TableError: If the queries' ids do not match the tables'.
    """
    tables = predictor.tables
    queries = index_query_frame(tables, frame)
    probability, status = predictor.predict_queries(queries, cluster)
    columns = [
        frame["user"],
        frame["item"],
        tables.time_encoding.decode_ticks(queries.time),
        pl.Series("probability", probability),
        STATUS_LABELS.gather(status),
    ]
    if reasons:
        columns.append(find_top_followees(predictor, queries, probability))
    return pl.DataFrame(columns)


def index_query_frame(tables: Tables, frame: pl.DataFrame) -> Queries:
    """Return the rows of `read_queries` with indices for ids. Raise `TableError` if the ids do not match `tables`."""
    users = tables.users.get_indices(frame["user"])
    items = tables.items.get_indices(frame["item"])
    _validate_known_ids(frame, has_known_user=bool((users >= 0).any()), has_known_item=bool((items >= 0).any()))
    return Queries.from_arrays(users, items, frame["time"].to_numpy())


def _validate_known_ids(frame: pl.DataFrame, has_known_user: bool, has_known_item: bool) -> None:
    """Reject several queries without any known id, and many distinct users or items of which none is known."""
    is_all_unknown = not has_known_user and not has_known_item and len(frame) > 1
    for entity, other_entity, has_known_id in (("user", "item", has_known_user), ("item", "user", has_known_item)):
        if not has_known_id and (is_all_unknown or frame[entity].n_unique() >= MIN_UNKNOWN_IDS_FOR_ERROR):
            raise TableError(
                f"no {entity} in `queries` is in the tables (the first is {frame[entity][0]!r}): use the tables' ids, "
                f"with {entity} and {other_entity} the right way round. If all are new, name them with `{entity}` "
                "instead"
            )


def predict_leave_one_out(predictor: Predictor, queries: Queries, max_followees: int) -> LeaveOneOutResult:
    """Score each query again for each of its `max_followees` most recent adopting followees, with that one hidden."""
    distinct_times, time_indices = np.unique(queries.time, return_inverse=True)
    complete_until = predictor.resolve_window(distinct_times).complete_until[time_indices]
    rows, followees, adoption_times = list_active_followees(
        predictor.tables, queries._replace(time=complete_until), max_followees
    )
    masked_queries = queries.take(rows)._replace(masked_followee=followees)
    return LeaveOneOutResult(rows, followees, adoption_times, predictor.predict_queries(masked_queries).probability)


def find_top_followees(predictor: Predictor, queries: Queries, probability: np.ndarray) -> pl.Series:
    """Return, for each query, the id of the followee whose adoption raised `probability` most; null if none did."""
    top_followees = np.full(len(queries.user), -1)
    if predictor.calibrated_model.model.input_type is not InputType.HISTORY_WITHOUT_GRAPH:
        masked = predict_leave_one_out(predictor, queries, MAX_MASKED_FOLLOWEES)
        order = np.lexsort([masked.probability, masked.query_row])
        lowest = order[np.diff(masked.query_row[order], prepend=-1) > 0]  # each query's first entry in that order
        lowest = lowest[masked.probability[lowest] < probability[masked.query_row[lowest]]]
        top_followees[masked.query_row[lowest]] = masked.followee[lowest]
    return predictor.tables.users.ids.gather(pl.Series(top_followees).replace(-1, None)).rename("followee")
