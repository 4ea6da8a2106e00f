"""The history features of explicit queries, as frames with named columns."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from influence.data.queries import Queries
from influence.errors import OptionError
from influence.features.history import HistoryInputs
from influence.inference.predictor import Predictor
from influence.inference.scoring import index_query_frame
from influence.models.inputs import InputType
from influence.persistence.run import Run
from influence.validation.timeline import find_complete_until, find_last_action_time

EXPORT_CHUNK_SIZE = 50_000  # queries whose features are in memory at once


def get_history_input_type(run: Run) -> InputType:
    """Return the input type that builds only the history features of the run's model.

    Raises:
        OptionError: If that model reads none.
    """
    input_type = run.main_model.model.input_type
    if not input_type.uses_history:
        raise OptionError(
            f"this run's model, {run.options.model}, reads {input_type.value} and no history features: train one with "
            "`model='gbdt'` and a `horizon`"
        )
    uses_graph_features = input_type in (InputType.HISTORY, InputType.HISTORY_AND_FOLLOWEES)
    return InputType.HISTORY if uses_graph_features else InputType.HISTORY_WITHOUT_GRAPH


def iterate_feature_frames(predictor: Predictor, frame: pl.DataFrame, with_labels: bool) -> Iterator[pl.DataFrame]:
    """Yield the features of the rows that `read_queries` returned, in order and in chunks.

    Yields:
        The columns `user, item, time, candidate`, then `label` if `with_labels`, then a float32 column per feature.

    Raises:
        InputError: If the model reads no history features, or the queries' ids do not match the tables'.
    """
    tables = predictor.tables
    queries = index_query_frame(tables, frame)
    for start in range(0, len(frame), EXPORT_CHUNK_SIZE):
        rows = slice(start, start + EXPORT_CHUNK_SIZE)
        chunk = queries.take(rows)
        is_candidate = predictor.run.target.filter_candidates(tables, chunk)
        keys = frame[rows].select(
            "user", "item", time=tables.time_encoding.decode_ticks(chunk.time), candidate=pl.Series(is_candidate)
        )
        if with_labels:
            keys = keys.with_columns(label=_compute_labels(predictor, chunk, is_candidate))
        yield keys.hstack(_build_feature_frame(predictor, chunk))


def _build_feature_frame(predictor: Predictor, queries: Queries) -> pl.DataFrame:
    """Compute the features at the time and on the history that the predictor uses for each query."""
    run = predictor.run
    input_type = get_history_input_type(run)
    times, time_indices = np.unique(queries.time, return_inverse=True)
    queries = queries._replace(time=predictor.resolve_window(times).complete_until[time_indices])
    frames = []
    row_groups = []
    for history, rows in predictor.history.split_times(queries.time):
        inputs = run.input_builder.build_inputs(input_type, history, queries.take(rows))
        assert isinstance(inputs, HistoryInputs)
        inputs = inputs.drop_components(run.options.omit)
        frames.append(pl.from_numpy(inputs.x, [feature.name for feature in inputs.features], orient="row"))
        row_groups.append(rows)
    return frames[0] if len(frames) == 1 else pl.concat(frames)[np.argsort(np.concatenate(row_groups))]


def _compute_labels(predictor: Predictor, queries: Queries, is_candidate: np.ndarray) -> pl.Series:
    """Return whether each query has an event within the horizon: null if it is no candidate or the log ends earlier."""
    run = predictor.run
    tables = predictor.tables
    last_time = find_last_action_time(tables, run.horizon, warn=False)
    (log_end,) = find_complete_until(tables, run.horizon, np.array([last_time]))
    is_known = is_candidate & (queries.time + run.horizon <= log_end)
    return pl.Series(run.target.compute_labels(tables, queries, run.horizon)).set(pl.Series(~is_known), None)
