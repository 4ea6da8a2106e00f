"""`Forecaster`, the public interface of a trained model. It reads arguments and tables, and writes results."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from influence.arguments import Ids, parse_ids, split_table_sources
from influence.campaigns.list_output import ListOutput, TableOutput
from influence.campaigns.list_request import ListRequest, read_exclusion_sources
from influence.data.log import MAX_TIME
from influence.data.reading import read_queries, read_seeds, read_tables
from influence.data.tables import ENTITIES, Tables
from influence.diffusion.seed_selection import SeedSelector, add_seed_effects, resolve_seed_items
from influence.distributed import join_cluster
from influence.errors import MetricBoundsError, OptionError
from influence.evaluation.bounds import (
    METRIC_NAMES,
    BoundValues,
    find_violations,
    flatten_metrics,
    parse_bounds,
    validate_metric_names,
)
from influence.evaluation.holdout import evaluate_run
from influence.inference.adopters import forecast_adopter_counts
from influence.inference.explanation import explain_query
from influence.inference.feature_export import iterate_feature_frames
from influence.inference.lists import build_list_frame, rank_pairs
from influence.inference.predictor import Predictor
from influence.inference.predictor_factory import PredictorFactory
from influence.inference.scoring import predict_query_frame
from influence.inference.shown_attributes import add_attribute_columns, resolve_shown_attributes
from influence.io.output import validate_table_output, write_table
from influence.io.paths import (
    find_model_file,
    resolve_input_paths,
    resolve_output_path,
    resolve_path,
    resolve_table_output,
)
from influence.io.sources import TableSource
from influence.models.registry import validate_savable
from influence.options import (
    FormatOptions,
    ListOptions,
    Options,
    get_option_names,
    normalize_option_value,
    validate_column_mapping,
)
from influence.persistence.run import Run
from influence.persistence.run_store import save_run
from influence.reporting.results import ExplanationResult, MetricsResult
from influence.retrieval.candidates import Candidates, reject_truncated_items
from influence.runtime import use_threads
from influence.tasks.registry import TASK_CLASSES
from influence.tasks.target import FIRST_ADOPTION

logger = logging.getLogger("influence")
StrPath = str | Path

Timestamp = str | float | date
Duration = str | float | timedelta
ColumnOption = Mapping[str, str] | Sequence[str]
DEFAULT_SEED_COUNT = 50


class Forecaster:
    """A trained model, as `fit` and `load` return it.

    Its methods take the tables `follows`, `actions`, `users` and `items` as `fit` does, or the result of `read` in
    place of all four. They return polars frames, with ids of the caller's type.

    Every method that takes tables also takes these keywords, which apply to that call only: `column`, `time_unit`,
    `date_format` and `encoding` override the run's, and `model`, `device` and `threads` override those of `load`.
    """

    def __init__(self, run: Run, threads: int | None = None, trained_on: tuple[Path, ...] = ()) -> None:
        self.run = run
        self.threads = threads
        self.training_paths = trained_on  # the paths that training read
        self.predictors = PredictorFactory(run)

    def __repr__(self) -> str:
        run = self.run
        fields = [run.options.model, f"horizon {run.options.horizon}" if run.horizon else "paper protocol"]
        if run.options.repeats:
            fields.append("repeats")
        if run.time_encoding and run.training_sample and run.end_time is not None:
            times = map(run.time_encoding.format_time, (run.training_sample.time[0], run.end_time))
            fields.append("data from " + " to ".join(map(run.time_encoding.format_readable_time, times)))
        return f"Forecaster({', '.join(fields)}, test AUC {run.evaluation['auc']:.3f})"

    @property
    def options(self) -> Options:
        return self.run.options

    @property
    def input_paths(self) -> tuple[Path, ...]:
        """The paths that no output may overlap: the run's directory, its training inputs and a user's model file."""
        return resolve_input_paths(self.run.directory, *self.training_paths, find_model_file(self.options.model))

    def save(self, folder: StrPath) -> None:
        """Write the run to the directory `folder`, atomically.

        Raises:
            InputError: If `folder` overlaps an input, or contains anything but a run, or the model is a scikit-learn
                classifier.
        """
        if self.run.is_model_trusted:
            validate_savable(self.options)
        input_paths = list(self.input_paths)
        if self.run.directory is not None and resolve_path(folder) == resolve_path(self.run.directory):
            input_paths.remove(resolve_path(folder))  # A run may replace its own directory.
        save_run(self.run, resolve_output_path(folder, *input_paths))

    def configure(
        self, *, model: str | None = None, device: str | None = None, threads: int | None = None
    ) -> "Forecaster":
        """Return a forecaster of the same run with other arguments of `load`. None keeps the current value."""
        run = self.run
        if model == self.options.model and not run.is_model_trusted:
            run = replace(run, is_model_trusted=True)
        if device is not None and device != run.main_model.device:
            main_model = replace(run.main_model, device=device, _model=None)
            no_graph_model = run.no_graph_model and replace(run.no_graph_model, device=device, _model=None)
            run = replace(run, main_model=main_model, no_graph_model=no_graph_model)
        configured = Forecaster(run, self.threads if threads is None else threads, self.training_paths)
        if run is self.run:
            configured.predictors = self.predictors
        return configured

    def read(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> Tables:
        """Read, index and validate tables once, for many calls.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.

        Returns:
            Immutable tables, which the other methods take as their first argument. Their `append` adds rows.

        Raises:
            TableError: If a table cannot be read.
            ValidationError: If the tables do not continue the run's training data.
        """
        forecaster = self.configure(model=model, device=device, threads=threads)
        run = forecaster.run
        run.validate_usable()
        validate_column_mapping(column)
        with use_threads(forecaster.threads):
            overrides = {"column": column, "time_unit": time_unit, "date_format": date_format, "encoding": encoding}
            if isinstance(follows, Tables):
                if any(argument is not None for argument in (actions, users, items, *overrides.values())):
                    raise OptionError("tables that have been read stand alone: add further rows with their append()")
                tables = follows
            elif actions is None:
                raise OptionError("the action log is missing: give `actions`")
            elif follows is None and run.has_graph:
                raise OptionError("the run was trained with a graph: give `follows`")
            elif follows is not None and not run.has_graph:
                raise OptionError("the run was trained without a graph: drop `follows`, or train again with it")
            else:
                tables = read_tables(follows, actions, users, items, **build_read_arguments(run, overrides))
            # Rows after the training period are judged by the forecast that reads them.
            forecaster.predictors.get_predictor(tables, until=run.get_training_reference().end)
            return tables

    def predict(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        queries: TableSource = None,
        user: Ids = None,
        item: Ids = None,
        eligible_users: TableSource = None,
        eligible_items: TableSource = None,
        exclude: TableSource = None,
        exclude_items: TableSource = None,
        top: int | None = None,
        per_user: int | None = None,
        per_item: int | None = None,
        weight: str | None = None,
        holdout: float | None = None,
        holdout_salt: str | None = None,
        among: str | None = None,
        only: str | None = None,
        exhaustive: bool | None = None,
        at: Timestamp | None = None,
        horizon: Duration | None = None,
        max_staleness: Duration | None = None,
        reasons: bool | None = None,
        show: str | Sequence[str] | None = None,
        out: TableOutput | None = None,
        treatment_out: TableOutput | None = None,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> pl.DataFrame:
        """List the most probable pairs of user and item, or score given queries.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.
            queries: Rows of `user`, `item` and `time` to score in order, instead of making a list.
            user: One or more user ids to limit the list to. They may be new.
            item: One or more item ids to limit the list to. They may be new.
            eligible_users: A table or list of the only users who may be listed. An empty one gives an empty list.
            eligible_items: A table or list of the only items that may be listed, likewise.
            exclude: What to leave out: a table of users, items or pairs, a list of user ids, or a list of such tables
                as `Path` objects and frames.
            exclude_items: Items to leave out for everyone: a table, a list of ids, or a list of tables.
            top: The most rows in the whole list.
            per_user: The most rows for one user.
            per_item: The most rows for one item.
            weight: A numeric column of `items`. The list is ranked by `expected_value`, the probability times that
                number, and leaves out the items for which it is missing or not positive.
            holdout: The fraction of users whose `group` is `control` instead of `treatment`. The limits count both.
            holdout_salt: Text that is hashed with each user's id. Another one draws another control group.
            among: `everyone`, or `exposed` for only the users who follow an adopter of the item.
            only: With a run of repeats, `new` or `repeats` to list only pairs without or with an earlier action.
            exhaustive: Whether to score every pair, instead of searching for the best.
            at: The forecast time. The default is the end of the log. Later rows are ignored.
            horizon: The window after that time, up to the run's own horizon, which is the default.
            max_staleness: Fail if the log ends longer than this before `at`, or before now.
            reasons: Whether to add `followee`, the one whose adoption raised the probability most. By default, a list
                that is limited by `user`, `item`, `top`, `per_user` or `per_item` has it, if there is a graph.
            show: Attributes to add as columns, such as `title`. `users.NAME` selects the users table's.
            out: A .csv, .tsv, .csv.gz or .parquet file, or a database URL, to stream the rows to.
            treatment_out: With `holdout`, a further file or database URL for only the rows to send.

        Returns:
            The columns `user`, `item`, `time`, `probability` and `status`; a list has the best row first. With `out`,
            the frame has no rows.

        Raises:
            InputError: If a table or an option is invalid, or the log cannot support a forecast at that time.
        """
        arguments = dict(locals())
        request = ListRequest.from_keywords(arguments)
        output = ListOutput.from_keywords(arguments)
        if only == "repeats" and not self.options.repeats:
            raise OptionError("this run forecasts only first adoptions: drop `only`, or train with `repeats=True`")
        if caveat := TASK_CLASSES[self.options.protocol].caveat:
            logger.warning(caveat)
        cluster = join_cluster()
        forecaster, tables = read_for_call(self, arguments)
        output = output.resolve_paths(*self.input_paths, *tables.paths, *tables.databases, queries, *request.sources)
        if reasons:
            tables.require_graph("`reasons`")
        with use_threads(forecaster.threads):
            frames: Iterable[pl.DataFrame]
            shown = resolve_shown_attributes(tables, show)
            if queries is None:
                predictor, time = forecaster._prepare_forecast(tables, at, horizon, max_staleness)
                candidates = request.build_candidates(predictor, time, is_log_end=at is None)
                if reasons is None:
                    reasons = tables.has_graph and request.is_limited
                blocks = rank_pairs(predictor, candidates, request.options, cluster, output.spool_directory)
                frames = (build_list_frame(predictor, candidates, rows, reasons) for rows in blocks)
            else:
                if max_staleness is not None:
                    forecaster._prepare_forecast(tables, at, horizon, max_staleness)
                predictor, query_frame = forecaster._prepare_queries(tables, queries, horizon)
                times = query_frame["time"].to_numpy()
                frames = [predict_query_frame(predictor, query_frame, bool(reasons), cluster)]
            frames = (output.add_holdout_columns(rows, predictor.horizon or self.options.horizon) for rows in frames)
            frames = (add_attribute_columns(rows, tables, shown, time if queries is None else times) for rows in frames)
            return output.write_frames(map(tables.restore_id_types, frames), cluster.is_leader)

    def features(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        queries: TableSource,
        labels: bool = False,
        out: TableOutput | None = None,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> pl.DataFrame:
        """Compute the history features that the model reads for each query, from the rows up to that query's time.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.
            queries: Rows of `user`, `item` and `time`.
            labels: Whether to add `label`: whether the user acted on the item within the run's horizon. It is null if
                the pair is no candidate, or the log ends before the horizon does.
            out: A .parquet, .csv, .tsv or .csv.gz file, or a database URL, to stream the rows to.

        Returns:
            A row for each query, in order: `user`, `item`, `time`, `candidate`, any `label`, and a float32 column
            `GROUP.NAME` for each feature. With `out`, the frame has no rows.

        Raises:
            InputError: If a table or an option is invalid, or the model reads no history features.
        """
        output = ListOutput.from_keywords({"out": out, "treatment_out": None})
        forecaster, tables = read_for_call(self, locals())
        output = output.resolve_paths(*self.input_paths, *tables.paths, *tables.databases, queries)
        with use_threads(forecaster.threads):
            predictor, query_frame = forecaster._prepare_queries(tables.compact(), queries)
            frames = iterate_feature_frames(predictor, query_frame, labels)
            return output.write_frames(map(tables.restore_id_types, frames), join_cluster().is_leader)

    def adopters(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        item: Ids = None,
        if_adopted: TableSource = None,
        show: str | Sequence[str] | None = None,
        at: Timestamp | None = None,
        horizon: Duration | None = None,
        out: TableOutput | None = None,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> pl.DataFrame:
        """Forecast each item's number of new adopters within the horizon.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.
            item: One or more item ids to limit the result to. They may be new.
            if_adopted: Rows of `user` and `item` to treat as adopted at the forecast time.
            show: Item attributes to add as columns, such as `title`.
            at: The forecast time. The default is the end of the log. Later rows are ignored.
            horizon: The window after that time, up to the run's own horizon, which is the default.
            out: A table file or database URL to write the result to.

        Returns:
            A row for each item: `adopters` so far, exposed `candidates`, `expected` new adopters with their split by
            user type, and an 80% interval from `low` to `high`. With `if_adopted`, `extra_adopters`, `extra_low` and
            `extra_high` give what those adoptions would cause.

        Raises:
            InputError: If a table or an option is invalid, or the run is of the paper's protocol.
        """
        if out is not None:
            validate_table_output(out)
        forecaster, tables = read_for_call(self, locals())
        if out is not None:
            out = resolve_table_output(out, *self.input_paths, *tables.paths, *tables.databases, if_adopted)
        with use_threads(forecaster.threads):
            predictor, time = forecaster._prepare_forecast(tables.compact(), at, horizon)
            item_ids = parse_ids(item, "item", tables.items)
            shown = resolve_shown_attributes(tables, show, ["item"])
            seeds = None
            if if_adopted is not None:
                seed_source = [if_adopted] if isinstance(if_adopted, int) else if_adopted
                seeds = read_seeds(
                    seed_source,
                    tables.column_mapping,
                    pl.Series(item_ids) if item_ids else tables.items.ids,
                    tables.text_encoding,
                )
                if item_ids:  # A named item may be seeded even if it has no adopter yet.
                    listed = Candidates(predictor.tables, time, items=item_ids, target=self.run.target)
                else:
                    listed = predictor.build_candidates(time)
                seeds, item_ids = resolve_seed_items(seeds, listed, restrict_to_listed=bool(item_ids))
            frame = forecast_adopter_counts(predictor, predictor.build_candidates(time, items=item_ids))
            if seeds is not None:
                frame = add_seed_effects(frame, SeedSelector(predictor, time), seeds)
            frame = tables.restore_id_types(add_attribute_columns(frame, tables, shown, time))
        if out is not None:
            write_table([frame], out)
        return frame

    def influencers(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        item: Ids = None,
        top: int | None = None,
        together: bool = False,
        exclude: TableSource = None,
        at: Timestamp | None = None,
        horizon: Duration | None = None,
        out: TableOutput | None = None,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> pl.DataFrame:
        """Rank users by how many further adoptions their own would cause within the horizon.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.
            item: The id of the item. The default is a new item.
            top: The most rows. The default is every user, or 50 with `together`.
            together: Whether to choose a seed set, in which each row is the gain over the rows above it.
            exclude: Users who must not be listed, in any form that `predict` takes.
            at: The forecast time. The default is the end of the log. Later rows are ignored.
            horizon: The window after that time, up to the run's own horizon, which is the default.
            out: A table file or database URL to write the result to.

        Returns:
            The columns `user` and `extra_adopters`, best first.

        Raises:
            InputError: If a table or an option is invalid, or the run is of the paper's protocol.
        """
        max_count = ListOptions(normalize_option_value("top", top)).top or (DEFAULT_SEED_COUNT if together else 2**31)
        if out is not None:
            validate_table_output(out)
        exclusion_sources = split_table_sources(exclude)
        forecaster, tables = read_for_call(self, locals())
        if out is not None:
            out = resolve_table_output(out, *self.input_paths, *tables.paths, *tables.databases, *exclusion_sources)
        item_ids = parse_ids(item, "item", tables.items)
        if item_ids and len(item_ids) > 1:
            raise OptionError("influencers are ranked for one `item` at a time: give one, or none for a new item")
        with use_threads(forecaster.threads):
            predictor, time = forecaster._prepare_forecast(tables.compact(), at, horizon)
            excluded = read_exclusion_sources(exclusion_sources, [], tables, time, None, item_ids)
            candidates = Candidates(
                predictor.tables,
                time,
                items=item_ids,
                exclude=excluded,
                truncated_items=predictor.truncated_items,
                target=FIRST_ADOPTION,
            )
            if at is None:
                candidates.exclude_later_adoptions()
            item_index = int(predictor.tables.items.get_indices(pl.Series(item_ids))[0]) if item_ids else -1
            eligible_users = candidates.get_eligible_users(candidates.items[0]) if item_ids else candidates.users
            ranking = SeedSelector(predictor, time).rank_influencers(item_index, eligible_users, max_count, together)
            frame = tables.restore_id_types(ranking)
        if out is not None:
            write_table([frame], out)
        return frame

    def explain(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        user: Ids,
        item: Ids = None,
        at: Timestamp | None = None,
        horizon: Duration | None = None,
        out: StrPath | None = None,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> ExplanationResult:
        """Show how much each followee's adoption changes one score.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.
            user: The user's id.
            item: The item's id. It may be left out if the log has only one item.
            at: The forecast time. The default is the end of the log. Later rows are ignored.
            horizon: The window after that time, up to the run's own horizon, which is the default.
            out: A .png, .svg or .pdf file in which to draw the user's ego network.

        Returns:
            The score, and its change for each followee who has adopted.

        Raises:
            InputError: If a table or an option is invalid, or the tables lack the user or the item.
        """
        forecaster, tables = read_for_call(self, locals())
        if out is not None:
            out = resolve_output_path(out, *self.input_paths, *tables.paths)
        with use_threads(forecaster.threads):
            if item is None and len(tables.items) > 1:
                raise OptionError("the log has several items: give `item`")
            (user_id,) = parse_ids([user], "user", tables.users) or []
            (item_id,) = parse_ids([tables.items.ids[0] if item is None else item], "item", tables.items) or []
            predictor, time = forecaster._prepare_forecast(tables.compact(), at, horizon)
            reject_truncated_items(pl.Series([item_id]), predictor.truncated_items)
            explanation = explain_query(predictor, user_id, item_id, time)
        if out is not None:
            from influence.reporting.ego_plot import save_ego_plot

            save_ego_plot(explanation, out)
        return ExplanationResult(**vars(explanation))

    def evaluate(
        self,
        follows: TableSource = None,
        actions: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
        *,
        fail_under: BoundValues | None = None,
        fail_over: BoundValues | None = None,
        column: ColumnOption | None = None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
        model: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> MetricsResult:
        """Return the metrics of the run's own test or, with tables, of everything in them that is newer than the run.

        Args:
            follows: The edges, with the columns `follower` and `followee`, if the run was trained with them.
            actions: The action log, with the columns `user`, `item` and `time`.
            users: Attributes of users, if any.
            items: Attributes of items, if any.
            fail_under: Lower bounds on metrics, as in `fit`.
            fail_over: Upper bounds on metrics, as in `fit`.

        Returns:
            A dict of the metrics by name, as values that JSON can hold. Its `to_frame()` returns them as a frame.

        Raises:
            InputError: If a table or a bound is invalid, or the log ends less than a horizon after the run's data.
            MetricBoundsError: If a metric violates a bound.
        """
        forecaster = self.configure(model=model, device=device, threads=threads)
        run = forecaster.run
        metrics = run.evaluation
        bounds = parse_bounds(fail_under, fail_over)
        # A run of an earlier format has further metrics.
        validate_metric_names(bounds, dict.fromkeys([*METRIC_NAMES[run.options.protocol], *flatten_metrics(metrics)]))
        if any(table is not None for table in (follows, actions, users, items)):
            _, tables = read_for_call(forecaster, locals())
            with use_threads(forecaster.threads):
                predictor = forecaster.predictors.get_predictor(tables.compact())
                task = TASK_CLASSES[run.options.protocol].from_tables(
                    predictor.tables, run.options, run.end_time, run.horizon
                )
                metrics = evaluate_run(predictor, task, (run.end_time or 0) - run.horizon)
        metrics = MetricsResult(metrics, run.options.model)
        if violations := find_violations(metrics, bounds):
            raise MetricBoundsError(violations, metrics, run.options.model)
        return metrics

    def _prepare_forecast(
        self,
        tables: Tables,
        at: Timestamp | None = None,
        horizon: Duration | None = None,
        max_staleness: Duration | None = None,
    ) -> tuple[Predictor, int]:
        """Validate `tables` for a forecast at `at`, and return the predictor and that time in ticks."""
        predictor = self._get_predictor(
            tables, MAX_TIME if at is None else tables.time_encoding.parse_time(at), horizon
        )
        return predictor, predictor.resolve_forecast_time(at, max_staleness)

    def _prepare_queries(
        self, tables: Tables, queries: TableSource, horizon: Duration | None = None
    ) -> tuple[Predictor, pl.DataFrame]:
        """Read `queries`, validate `tables` for their times, and return the predictor and the rows."""
        frame = read_queries(
            queries, tables.time_encoding, tables.column_mapping, items=tables.items, encoding=tables.text_encoding
        )
        times = frame["time"].to_numpy()
        predictor = self._get_predictor(tables, int(times.max()), horizon)
        predictor.validate_queries(frame["item"], times)
        return predictor, frame

    def _get_predictor(self, tables: Tables, until: int, horizon: Duration | None) -> Predictor:
        predictor = self.predictors.get_predictor(tables, until)
        return predictor if horizon is None else replace(predictor, horizon=normalize_option_value("horizon", horizon))


def read_for_call(forecaster: Forecaster, keywords: Mapping[str, Any]) -> tuple[Forecaster, Tables]:
    """Return `forecaster` as configured by one call's `keywords`, and the tables that they name."""
    configured = forecaster.configure(**{name: keywords[name] for name in ("model", "device", "threads")})
    names = ("follows", "actions", "users", "items", *get_option_names(FormatOptions))
    return configured, configured.read(**{name: keywords[name] for name in names})


def build_read_arguments(run: Run, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with which `read_tables` reads later tables as the run's own were read."""
    options = run.options.apply_overrides(overrides)
    # A column that training ignored stays ignored, unless the overrides map it.
    ignored_columns = {name: "" for name, source_name in run.options.column_mapping.items() if not source_name}
    arguments: dict[str, Any] = options.read_arguments | {
        "columns": ignored_columns | options.column_mapping,
        "time_encoding": run.time_encoding,
    }
    feature_plan = run.input_builder.feature_plan
    if feature_plan is not None:
        arguments["is_numeric"] = {}
        for entity in ENTITIES:
            encodings = feature_plan.settings.get_attribute_encodings(entity)
            arguments["is_numeric"][entity] = {name: "quantiles" in encoding for name, encoding in encodings.items()}
    return arguments
