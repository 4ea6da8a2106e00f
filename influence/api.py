"""The Python API. Every command of the CLI is one of these functions or a method of `Forecaster`.

A keyword that is left at None takes its default. `influence.options` defines the defaults of the training options.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from influence.campaigns.measurement import measure_lists
from influence.campaigns.saved_lists import read_lists, split_list_sources
from influence.data.reading import read_tables
from influence.data.simulate import Simulation
from influence.data.simulate import simulate as simulate_tables
from influence.diffusion.shuffle_test import run_shuffle_test_on_tables
from influence.distributed import SINGLE_PROCESS
from influence.errors import OptionError
from influence.evaluation.bounds import BoundValues
from influence.forecaster import ColumnOption, Duration, Forecaster, StrPath, Timestamp, read_for_call
from influence.io.paths import find_model_file, resolve_output_path
from influence.io.sealed_directory import validate_output_directory, write_sealed_directory
from influence.io.sources import TableSource
from influence.models.registry import reject_unused_options, resolve_model_name, resolve_model_names, validate_savable
from influence.options import ListOptions, Options, ReadingOptions, normalize_option_value, validate_column_mapping
from influence.persistence.run_store import load_run
from influence.preprocessing.embedding import EmbeddingSource, embed_follows
from influence.reporting.measurement_text import describe_measurement
from influence.reporting.results import BacktestResult, MeasurementResult
from influence.runtime import use_threads
from influence.training.job import Job

DEFAULT_BACKTEST_PERIODS = 4
DEFAULT_BACKTEST_LIST_SIZES = (1000, 10_000)


def fit(
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    dataset: StrPath | None = None,
    out: StrPath | None = None,
    resume: bool | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    threads: int | None = None,
    fail_under: BoundValues | None = None,
    fail_over: BoundValues | None = None,
    undirected: bool | None = None,
    action: str | Sequence[str] | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    model: Any = None,
    protocol: str | None = None,
    seed: int | None = None,
    horizon: Duration | None = None,
    repeats: bool | None = None,
    max_instances: int | None = None,
    recipe: str | None = None,
    split: str | None = None,
    negative_ratio: int | None = None,
    min_active: int | None = None,
    min_cascade: int | None = None,
    max_cascade: int | None = None,
    min_degree: int | None = None,
    max_degree: int | None = None,
    embedding: StrPath | None = None,
    dim: int | None = None,
    ego_size: int | None = None,
    restart: float | None = None,
    hops: int | None = None,
    vertex_features: bool | None = None,
    instance_norm: bool | None = None,
    heads: int | None = None,
    paper_inputs: bool | None = None,
    embedding_dropout: float | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    balanced: bool | None = None,
    omit: str | Sequence[str] | None = None,
    adsorption: bool | None = None,
) -> Forecaster:
    """Train a model on tables or on a prepared dataset, test it, and optionally save it.

    A table is a path, a polars or pandas frame, or a list of rows. `follows` may also be a graph or a sparse matrix.

    Args:
        follows: The edges, if any, with the columns `follower` and `followee`.
        actions: The action log, with the columns `user`, `item` and `time`.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        dataset: A directory that `prepare` wrote, or one in the DeepInf authors' format, instead of tables.
        out: The directory in which to save the run. Checkpoints are kept beside it during training.
        resume: Whether to continue from those checkpoints.
        config: A TOML file of further options. Keywords override it.
        device: `auto`, `cpu` or `cuda[:N]`.
        threads: The number of threads. The default is the number of usable cores.
        fail_under: Lower bounds on the new run's metrics, such as `{"caught_at_1000": 5}`. A number bounds the AUC.
        fail_over: Upper bounds, likewise. Both are checked before the run replaces `out`.
        undirected: Whether every edge is mutual.
        action: The action types that count as adoption. Other types are read as history.
        column: Maps this package's column names to the tables' own, such as `{"user": "account_id"}`.
        time_unit: What numeric times count: `s`, `ms`, `us` or `ns`.
        date_format: A strftime pattern for times that are text.
        encoding: The encoding of text tables, such as `cp1252`. The default is UTF-8.
        model: A model's name, `module:Class`, or a scikit-learn classifier, which cannot be saved. The default is
            `temporal`, and `gat` under the paper's protocol.
        protocol: `forecast` predicts a window of the future. `paper` draws instances as the DeepInf paper does.
        seed: The seed of every random choice.
        horizon: The longest window that the run forecasts, such as `1h`, `30d` or `1mo`. `forecast` requires it.
        repeats: Whether to forecast every action, instead of only a user's first on an item.
        max_instances: About how many instances to draw at most, under `forecast`.
        recipe: `paper` makes the authors' settings the defaults.
        split: How the paper's protocol splits instances: `random`, `position`, `item` or `user`.
        negative_ratio: The negatives drawn for each adopter, under the paper's protocol.
        min_active: The fewest neighbors of an instance who have adopted, under the paper's protocol.
        min_cascade: The fewest adopters of an item, likewise.
        max_cascade: The most adopters of an item, likewise.
        min_degree: The fewest edges of an instance's user, likewise.
        max_degree: The most edges of an instance's user, likewise.
        embedding: `netsmf`, `netmf`, `deepwalk`, `none`, or a file of vectors.
        dim: The embedding's dimension.
        ego_size: The number of users in an ego network.
        restart: The restart probability of the random walk that samples an ego network.
        hops: How many edges from the user that walk may go. 0 is no limit.
        vertex_features: Whether ego network models read the seven vertex features.
        instance_norm: Whether to normalize the embedding within each ego network.
        heads: The number of attention heads of `gat`.
        paper_inputs: Whether ego network models read only the paper's inputs under `forecast`.
        embedding_dropout: The fraction of training instances whose embedding is zeroed.
        epochs: The most passes over the training instances.
        patience: Stop after this many epochs without improvement on validation. 0 never stops early.
        batch_size: The instances in each step.
        optimizer: `adamw` or `adagrad`.
        learning_rate: The optimizer's learning rate.
        weight_decay: The optimizer's weight decay.
        dropout: The network's dropout rate.
        balanced: Whether to give positives and negatives the same total weight.
        omit: Feature groups or components that `temporal` leaves out, for ablations.
        adsorption: Whether `propagation` uses adsorption.

    Returns:
        The trained model.

    Raises:
        InputError: If a table, an option or a bound is invalid, or the model or protocol would ignore an option.
        MetricBoundsError: If the run violates a bound. `out` is then unchanged.
    """
    model = resolve_model_name(model)
    job = Job.from_keywords(locals())
    if job.out is not None:
        validate_savable(Options.from_arguments(job.arguments))
    return Forecaster(job.run_training(), job.threads, job.input_paths)


def load(folder: StrPath, *, model: str | None = None, device: str = "auto", threads: int | None = None) -> Forecaster:
    """Open a saved run.

    Args:
        folder: The run's directory.
        model: For a run of a user's own model, its `module:Class`. That code is imported only if it is named here.
        device: `auto`, `cpu` or `cuda[:N]`.
        threads: The number of threads for later calls. The default is the number of usable cores.

    Returns:
        The trained model.

    Raises:
        StorageError: If the directory is not a run, is damaged, or has a newer format.
    """
    with use_threads(threads):
        return Forecaster(load_run(folder, model, device), threads)


def prepare(
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    out: StrPath | None = None,
    format: str | None = None,
    config: StrPath | None = None,
    threads: int | None = None,
    undirected: bool | None = None,
    action: str | Sequence[str] | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    protocol: str | None = None,
    seed: int | None = None,
    horizon: Duration | None = None,
    repeats: bool | None = None,
    max_instances: int | None = None,
    recipe: str | None = None,
    split: str | None = None,
    negative_ratio: int | None = None,
    min_active: int | None = None,
    min_cascade: int | None = None,
    max_cascade: int | None = None,
    min_degree: int | None = None,
    max_degree: int | None = None,
    embedding: StrPath | None = None,
    dim: int | None = None,
    ego_size: int | None = None,
    restart: float | None = None,
    hops: int | None = None,
) -> dict[str, int]:
    """Index the tables, draw the instances and embed the graph once, for many calls of `fit(dataset=...)`.

    The keywords that are not listed here are those of `fit`.

    Args:
        follows: The edges, if any, with the columns `follower` and `followee`.
        actions: The action log, with the columns `user`, `item` and `time`.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        out: The dataset's directory.
        format: `influence`, or `deepinf` for the authors' format. Only that takes `ego_size`, `restart` and `hops`.

    Returns:
        The numbers of users, edges (`ties`), items, adoptions, instances and positives.

    Raises:
        InputError: If a table or an option is invalid.
    """
    return Job.from_keywords(locals()).prepare_dataset()


def embed(
    follows: TableSource,
    *,
    embedding: EmbeddingSource | None = None,
    out: StrPath | None = None,
    threads: int | None = None,
    method: str | None = None,
    window: int | None = None,
    dim: int | None = None,
    seed: int | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute a vector for each user of a graph. Every edge is taken as mutual.

    `threads`, `column`, `time_unit`, `date_format` and `encoding` are as in `fit`.

    Args:
        follows: The edges, with the columns `follower`, `followee` and optionally `weight`.
        embedding: Earlier vectors, as a file or as this function's result. They are kept, and the users that they lack
            are folded in after them.
        out: A file to write. Its extension selects a table, word2vec text (.txt, .vec, .emb) or .npz.
        method: `netsmf` (the default), `netmf` or `deepwalk`.
        window: The number of random walk steps within which users count as close.
        dim: The vectors' dimension.
        seed: The seed of every random choice.

    Returns:
        The user ids as text, and their vectors as float32 [users, dim].

    Raises:
        InputError: If the graph, the earlier vectors or an option is invalid.
    """
    validate_column_mapping(column)
    method_options = {"method": method, "window": window, "dim": dim, "seed": seed}
    format_options = {"column": column, "time_unit": time_unit, "date_format": date_format, "encoding": encoding}
    with use_threads(threads):
        return embed_follows(follows, embedding, out, method_options, format_options)


def simulate(
    users: int,
    ties: int,
    items: int,
    *,
    out: StrPath | None = None,
    threads: int | None = None,
    seed: int = 0,
    influence: float = 1.0,
    homophily: float = 1.0,
    variety: float = 1.0,
    persuasion: float = 0.0,
    repeats: float = 0.0,
    browsing: float | None = None,
    ratings: float | None = None,
    unfollowing: float | None = None,
    pausing: float | None = None,
    attributes: bool = False,
    hindsight: bool = False,
) -> Simulation:
    """Simulate a follower graph and 30 days of adoptions on it, with known causes.

    Args:
        users: The number of users.
        ties: The number of edges.
        items: The number of items.
        out: A directory in which to write the tables as Parquet files.
        threads: The number of threads. The result does not depend on it.
        seed: The seed of every random choice.
        influence: The strength of peer influence. 0 is none.
        homophily: How much communities differ in preferences.
        variety: How much users differ in activity, and items in appeal, launch time and decay.
        persuasion: How much users differ in the influence that they exert.
        repeats: Adds repeated actions: the fraction of the actions that repeat an adoption, up to 0.95.
        browsing: Adds views: the fraction of adoptions that a view precedes.
        ratings: Adds ratings: how much they scale an adopter's influence, from 0 to 1.
        unfollowing: The fraction of edges that end.
        pausing: Adds a dated user status: the fraction of a user's hazard that a pause removes.
        attributes: Whether to add the users' and items' true traits as attributes.
        hindsight: Whether to add summaries of the whole log as attributes, which leak the future.

    Returns:
        The tables, and the true probabilities behind them.

    Raises:
        InputError: If an argument is out of range, or `out` holds something else.
    """
    parameters = {name: value for name, value in locals().items() if name not in ("out", "threads")}
    if out is not None:
        out = resolve_output_path(out)
        validate_output_directory(out, "simulation")
    with use_threads(threads):
        simulation = simulate_tables(**parameters)
    if out is not None:
        with write_sealed_directory(out, "simulation") as directory:
            simulation.write(directory)
    return simulation


def report(
    models: Forecaster | StrPath | Sequence[Forecaster | StrPath],
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    out: StrPath,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> None:
    """Write one self-contained HTML page on a run, or on several side by side.

    With tables, the page also shows the fastest-growing items and explains some scores. The keywords after `out` are
    those of `Forecaster.read`.

    Args:
        models: One or more trained models or run directories.
        follows: The edges, if any, with the columns `follower` and `followee`.
        actions: The action log, with the columns `user`, `item` and `time`.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        out: The .html file.

    Raises:
        InputError: If a run cannot be loaded, or the tables are invalid for the first run.
    """
    from influence.reporting.report import write_report

    forecasters: dict[str, Forecaster] = {}
    for entry in [models] if isinstance(models, Forecaster | StrPath) else models:
        forecaster = entry if isinstance(entry, Forecaster) else load(entry)
        name = forecaster.options.model
        if name in forecasters:
            name = f"{name} ({len(forecasters) + 1})"
        forecasters[name] = forecaster.configure(model=model, device=device, threads=threads)
    if not forecasters:
        raise OptionError("there is nothing to report on: give at least one run")
    first = next(iter(forecasters.values()))
    input_paths = [path for forecaster in forecasters.values() for path in forecaster.input_paths]
    tables = None
    if any(table is not None for table in (follows, actions, users, items)):
        _, tables = read_for_call(first, locals())
        input_paths += tables.paths
    out = resolve_output_path(out, *input_paths)
    with use_threads(first.threads):
        write_report({name: forecaster.run for name, forecaster in forecasters.items()}, tables, out)


def measure(
    lists: TableSource,
    actions: TableSource,
    *,
    horizon: Duration,
    at: Timestamp | None = None,
    action: str | Sequence[str] | None = None,
    out: StrPath | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    threads: int | None = None,
) -> MeasurementResult:
    """Compare lists with what then happened: hits, expected hits and, if there is a control group, the lift.

    A row is a hit if its user acts on its item within the horizon after its `time`. The keywords that are not listed
    here are those of `fit`.

    Args:
        lists: A result of `predict` as any table, or a list of several. Only `user` and `item` are required.
        actions: The action log, from before the first list until a horizon after it, at least.
        horizon: The window that the lists were made for, such as `7d`.
        at: The start of the window, instead of the lists' `time`.
        out: An .html file for a report.

    Returns:
        `rows`, `hits`, `expected_hits` and `conversion_rate`, in all and under `groups` and `periods`; `lift` with its
        95% intervals; and a summary `sentence`. JSON can hold all values.

    Raises:
        InputError: If a table or an option is invalid, the ids do not match, or the log covers no list's window.
    """
    validate_column_mapping(column)
    options = ReadingOptions.from_keywords(locals())
    sources = split_list_sources(lists)
    if horizon is None or actions is None:
        raise OptionError("give `actions`, the log since the list, and `horizon`, the window that it was made for")
    if out is not None:
        from influence.reporting.measurement import write_measurement
        from influence.reporting.report import validate_report_path

        out = resolve_output_path(out, actions, *sources)
        validate_report_path(out)
    with use_threads(threads):
        tables = read_tables(None, actions, repeats=True, **options.read_arguments)
        result = measure_lists(read_lists(sources, tables, at), tables, normalize_option_value("horizon", horizon))
    result["sentence"] = describe_measurement(result)
    if out is not None:
        write_measurement(result, tables.time_encoding, out)
    return MeasurementResult(result)


def backtest(
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    horizon: Duration | None = None,
    model: Any = None,
    periods: int | None = None,
    top: int | Sequence[int] | None = None,
    per_user: int | None = None,
    out: StrPath | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> BacktestResult:
    """Evaluate on several consecutive periods at the end of the log, training anew on the past of each.

    Args:
        follows: The edges, if any, with the columns `follower` and `followee`.
        actions: The action log, with the columns `user`, `item` and `time`.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        horizon: The window to forecast, such as `1d`.
        model: One or more models as in `fit`, to compare with each other and the baselines. The default is `temporal`.
        periods: The number of periods. The default is 4.
        top: One or more list sizes. The default is 1,000 and 10,000.
        per_user: The most rows that one user may have in a list.
        out: An .html file for a report.
        config: A TOML file of further options.
        device: `auto`, `cpu` or `cuda[:N]`.
        threads: The number of threads.
        **options: Options of `fit`. Each applies to the models that read it.

    Returns:
        The first model's metrics, with every model's under `models`.

    Raises:
        InputError: If a table or an option is invalid, or the log is too short for the periods.
    """
    from influence.experiments.backtest import run_backtest
    from influence.reporting.report import validate_report_path, write_backtest

    sources = {"follows": follows, "actions": actions, "users": users, "items": items}
    settings = {"horizon": horizon, "config": config, "device": device, "threads": threads}
    job = Job.from_keywords(options | sources | settings)
    model_names = resolve_model_names(() if model is None else model)
    model_names = model_names or resolve_model_names(job.arguments.get("model", "temporal"))
    if out is not None:
        out = resolve_output_path(out, *job.input_paths, *map(find_model_file, model_names))
        validate_report_path(out)
    per_user = normalize_option_value("per_user", per_user)
    requested_sizes = np.ravel(DEFAULT_BACKTEST_LIST_SIZES if top is None else top)
    limits = [ListOptions(normalize_option_value("top", size), per_user) for size in requested_sizes]
    if not limits:
        raise OptionError("`top` is empty: give at least one size of list")
    if unsupported := sorted(options.keys() & {"dataset", "resume", "format", "fail_under", "fail_over"}):
        raise OptionError(f"a backtest trains afresh from the tables: drop `{unsupported[0]}`")
    period_count = DEFAULT_BACKTEST_PERIODS if periods is None else periods
    if not isinstance(period_count, Integral) or period_count < 1:
        raise OptionError(f"`periods` is {periods!r}: give a whole number of 1 or more")
    requested_options = Options.from_arguments(job.arguments)
    if requested_options.protocol != "forecast":
        raise OptionError("a backtest forecasts what came later: drop `protocol` and `recipe`")
    reject_unused_options(requested_options, job.arguments, model_names)
    with use_threads(job.threads):
        tables, shared_options = job.load_tables()
        model_options = [shared_options.apply_overrides({"model": name}) for name in model_names]
        list_sizes = sorted({limit.top for limit in limits if limit.top})
        device = SINGLE_PROCESS.resolve_device(job.device)
        metrics = run_backtest(tables, model_options, int(period_count), list_sizes, per_user, device)
    if out is not None:
        write_backtest(metrics, tables.time_encoding, out)
    return BacktestResult(metrics)


def shuffle_test(
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    horizon: Duration | None = None,
    seed: int | None = None,
    threads: int | None = None,
    undirected: bool | None = None,
    action: str | Sequence[str] | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Test whether users adopt soon after their followees more often than similarity, activity and trends explain.

    The keywords that are not listed here are those of `fit`.

    Args:
        follows: The edges, with the columns `follower` and `followee`.
        actions: The action log, with the columns `user`, `item` and `time`.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        horizon: How soon after a followee's adoption a user's must come, such as `1d`.

    Returns:
        `found`, `p_value`, `effect` with its 95% `interval`, the counts behind them, and a summary `sentence`.

    Raises:
        InputError: If a table or an option is invalid.
    """
    job = Job.from_keywords(locals())
    if "horizon" not in job.arguments:
        raise OptionError("the test needs to know how long influence lasts: give `horizon`, such as 1h or 30d")
    with use_threads(threads):
        tables, options = job.load_tables()
        tables.require_graph("the shuffle test")
        return run_shuffle_test_on_tables(tables, str(options.horizon), options.seed).to_json()


def reproduce(
    datasets: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    models: Any = (),
    seeds: int | None = None,
    quick: bool = False,
    studies: Sequence[str] = (),
    config: StrPath | None = None,
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> str:
    """Produce the DeepInf paper's tables and plots for some datasets.

    Args:
        datasets: Prepared datasets, or directories of tables.
        out: The directory for the results. Runs that are already finished in it are reused.
        models: Further models to add as rows, as in `fit`.
        seeds: The number of seeds to average over.
        quick: Whether to use a small preset.
        studies: The tables and plots to produce. The default is all.
        config: A TOML file of further options.
        device: `auto`, `cpu` or `cuda[:N]`.
        threads: The number of threads.
        **options: Options of `fit`. Each applies to the rows that read it.

    Returns:
        The main table as Markdown.

    Raises:
        InputError: If a dataset or an option is invalid, or `out` holds results for other data.
    """
    from influence.experiments.reproduce import run_reproduction

    job = Job.from_keywords(options | {"config": config, "device": device, "threads": threads})
    if unsupported := sorted(options.keys() & {"fail_under", "fail_over"}):
        raise OptionError(f"reproduce checks no bounds: drop `{unsupported[0]}`")
    directories = [datasets] if isinstance(datasets, StrPath) else list(datasets)
    with use_threads(job.threads):
        return run_reproduction(
            directories,
            out,
            models=models,
            seeds=seeds,
            quick=quick,
            studies=studies,
            arguments=job.arguments,
            device=job.device,
            input_paths=job.input_paths,
        )
