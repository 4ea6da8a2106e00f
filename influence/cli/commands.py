"""The commands. Each passes its flags to the Python API and prints the result. Its docstring is its help text."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import influence
from influence.cli.application import EXIT_OUT_OF_BOUNDS, IS_LEADER, app, logger, print_result, register_command
from influence.cli.flags import (
    BOUND_FLAGS,
    CONFIG_FLAGS,
    FORECAST_TIME_FLAGS,
    FORMAT_FLAGS,
    HARDWARE_FLAGS,
    ITEM_FLAGS,
    JSON_FLAGS,
    LOAD_FLAGS,
    OPTION_FLAGS,
    RUN_FLAGS,
    TABLE_FLAGS,
    TABLE_OUTPUT_FLAGS,
    THREAD_FLAGS,
    RunDirectories,
    RunDirectory,
    make_option_flags,
    make_optional_flag,
    make_table_flag,
    parse_table_location,
)
from influence.errors import MetricBoundsError, OptionError
from influence.options import (
    DatasetOptions,
    ForecastOptions,
    HoldoutOptions,
    ListOptions,
    Options,
    PaperOptions,
    ReadingOptions,
    get_option_names,
    read_config,
)
from influence.reporting import text

__all__ = ["app"]

PRINTED_INFLUENCER_COUNT = 20
PAPER_ONLY_OPTIONS = get_option_names(PaperOptions) - get_option_names(ForecastOptions)


def select_flags(flags: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `flags` whose names are in `group`."""
    return {name: flags[name] for name in group if name in flags}


def load_run_and_tables(
    run: Path, flags: dict[str, Any], tables_required: bool = True
) -> tuple[Any, Any, dict[str, Any]]:
    """Return the run's `Forecaster`, the tables (None if optional and not given), and the flags that neither used."""
    model = influence.load(run, **select_flags(flags, LOAD_FLAGS))
    tables = None
    if tables_required or flags.keys() & TABLE_FLAGS:
        tables = model.read(*map(flags.get, TABLE_FLAGS), **select_flags(flags, FORMAT_FLAGS))
    return model, tables, {name: value for name, value in flags.items() if name not in RUN_FLAGS}


@register_command("demo", HARDWARE_FLAGS, out=make_optional_flag(Path, "Save the default model's run here."))
def show_demo(**flags: Any) -> None:
    """Compare some models on simulated data, and list who acts next."""
    from influence.demo import EDGE_COUNT, ITEM_COUNT, MODEL_NAMES, USER_COUNT, run_demo

    models, top = run_demo(**flags)
    print_result(
        f"These data are simulated: {USER_COUNT:,} users, {EDGE_COUNT:,} edges and {ITEM_COUNT} items over 30 days.\n"
    )
    print_result(text.format_summary(MODEL_NAMES, [model.evaluate() for model in models]))
    print_result(
        f"\nWho acts within the next day, according to {MODEL_NAMES[0]}:\n{text.format_table(top.columns, top.rows())}"
    )


@register_command(
    "prepare",
    TABLE_FLAGS
    | make_option_flags(DatasetOptions)
    | {name: OPTION_FLAGS[name] for name in ("ego_size", "restart", "hops")},
    CONFIG_FLAGS | THREAD_FLAGS,
    out=make_optional_flag(Path, "The output directory."),
    format=make_optional_flag(str, "deepinf writes the DeepInf authors' file format."),
)
def prepare_dataset(**flags: Any) -> None:
    """Index the tables, sample the instances and embed the graph, once for many runs."""
    print_result(", ".join(f"{count:,} {name}" for name, count in influence.prepare(**flags).items()))


@register_command(
    "train",
    TABLE_FLAGS | OPTION_FLAGS | BOUND_FLAGS | CONFIG_FLAGS | HARDWARE_FLAGS,
    out=make_optional_flag(Path, "The output directory of the run."),
    dataset=make_optional_flag(
        Path, "A directory written by prepare, or in the DeepInf authors' format, instead of tables."
    ),
    resume=make_optional_flag(bool, "Continue from the checkpoints beside --out.", "--resume"),
)
def train_model(**flags: Any) -> None:
    """Train a model, test it and save the run. A run that violates a bound does not replace --out."""
    if "out" not in flags and not ("config" in flags and "out" in read_config(flags["config"])):
        raise OptionError("there is nowhere to save the run: give `out`")
    try:
        model = influence.fit(**flags)
    except MetricBoundsError as error:
        from influence.distributed import join_cluster

        print_result(text.format_comparison([error.model], [error.metrics]))
        if IS_LEADER:
            logger.error("%s\nthe run is rejected, and `out` is unchanged", "\n".join(error.violations))
        sys.stdout.flush()
        join_cluster().wait_for_workers()  # torchrun terminates the leader as soon as another worker exits
        raise typer.Exit(EXIT_OUT_OF_BOUNDS) from None
    print_result(text.format_comparison([model.options.model], [model.evaluate()]))


@register_command("evaluate", BOUND_FLAGS | JSON_FLAGS | RUN_FLAGS)
def evaluate_runs(runs: RunDirectories, **flags: Any) -> None:
    """Print runs' test metrics or, with tables, their metrics on data newer than the run."""
    bounds = select_flags(flags, BOUND_FLAGS)
    results = []
    violations = []
    for run in runs:
        model, tables, _ = load_run_and_tables(run, flags, tables_required=False)
        try:
            metrics = model.evaluate(tables, **bounds)
        except MetricBoundsError as error:
            metrics = error.metrics
            violations += [f"{run}: {violation}" for violation in error.violations]
        metrics = {name: value for name, value in metrics.items() if name != "curves"}
        results.append({"run": str(run), "model": model.options.model} | metrics)
    if "as_json" in flags:
        print_result("\n".join(map(json.dumps, results)))
    else:
        print_result(text.format_comparison(list(map(str, runs)), results))
    if violations:
        logger.error("\n".join(violations))
        raise typer.Exit(EXIT_OUT_OF_BOUNDS)


@register_command(
    "predict",
    make_option_flags(ListOptions) | make_option_flags(HoldoutOptions),
    FORECAST_TIME_FLAGS | ITEM_FLAGS | RUN_FLAGS,
    user=make_optional_flag(list[str], "Only this user, who may be new; may be repeated."),
    queries=make_table_flag("Score these user, item, time rows, in order."),
    exclude=make_table_flag("A file of users, or user and item pairs, to exclude; may be repeated.", repeatable=True),
    exclude_items=make_table_flag("A file of items to exclude for everyone; may be repeated.", repeatable=True),
    eligible_users=make_table_flag("A file of the only users who may be listed."),
    eligible_items=make_table_flag("A file of the only items that may be listed."),
    treatment_out=make_table_flag("With --holdout, also write only the rows to send here."),
    max_staleness=make_optional_flag(str, "Fail if the log ends longer ago than this."),
    reasons=make_optional_flag(bool, "Name the followee with the largest effect; on for limited lists."),
    show=make_optional_flag(list[str], "Add this item or user attribute as a column; may be repeated."),
)
def write_predictions(
    run: RunDirectory,
    out: Annotated[
        str,
        Option(
            help="A .csv, .tsv, .csv.gz or .parquet file, or a database URL.",
            parser=parse_table_location,
            metavar="<path|url>",
        ),
    ],
    **flags: Any,
) -> None:
    """List the most probable pairs of user and item, best first, or score given queries."""
    model, tables, arguments = load_run_and_tables(run, flags)
    model.predict(tables, out=out, **arguments)


@register_command(
    "adopters",
    FORECAST_TIME_FLAGS | ITEM_FLAGS | TABLE_OUTPUT_FLAGS | RUN_FLAGS,
    if_adopted=make_table_flag("Treat these user, item rows as adopted now, and add the adoptions that they cause."),
    show=make_optional_flag(list[str], "Add this item attribute as a column; may be repeated."),
)
def forecast_adopters(run: RunDirectory, **flags: Any) -> None:
    """Give each item's expected number of adopters within the horizon, with an 80% interval."""
    model, tables, arguments = load_run_and_tables(run, flags)
    frame = model.adopters(tables, **arguments)
    if "out" not in flags:
        print_result(text.format_table(frame.columns, frame.rows()))


@register_command(
    "influencers",
    FORECAST_TIME_FLAGS | TABLE_OUTPUT_FLAGS | RUN_FLAGS,
    item=make_optional_flag(list[str], "For this item; a new one if not given."),
    top=make_optional_flag(int, "Only the best K.  [default: all; 50 with --together; 20 if printed]"),
    together=make_optional_flag(bool, "Select a seed set: each row is the gain over those above it.", "--together"),
    exclude=make_table_flag("A file of users who must not be seeds; may be repeated.", repeatable=True),
)
def rank_influencers(run: RunDirectory, **flags: Any) -> None:
    """Rank users by the extra adopters that their adoption would cause through the graph."""
    model, tables, arguments = load_run_and_tables(run, flags)
    if "out" not in flags and "together" not in flags:
        arguments.setdefault("top", PRINTED_INFLUENCER_COUNT)
    frame = model.influencers(tables, **arguments)
    if "out" not in flags:
        print_result(text.format_table(frame.columns, frame.rows()))


@register_command(
    "shuffle-test",
    TABLE_FLAGS | make_option_flags(ReadingOptions) | JSON_FLAGS | THREAD_FLAGS | {"seed": OPTION_FLAGS["seed"]},
    horizon=make_optional_flag(
        str, "How soon after a followee's an adoption must come: 90m, 1h, 30d or a bare number."
    ),
)
def run_shuffle_test(**flags: Any) -> None:
    """Test whether adoptions spread by influence, or connected users are merely similar."""
    as_json = flags.pop("as_json", False)
    result = influence.shuffle_test(**flags)
    print_result(json.dumps(result) if as_json else result["sentence"])


@register_command(
    "explain",
    FORECAST_TIME_FLAGS | RUN_FLAGS,
    out=make_optional_flag(Path, "Draw the ego network to this .png, .svg or .pdf file."),
)
def explain_score(
    run: RunDirectory,
    user: Annotated[str, Option(help="The user's id.")],
    item: Annotated[str | None, Option(help="The item's id, where the log has several.")] = None,
    **flags: Any,
) -> None:
    """Show which followees changed one score, and by how much."""
    model, tables, arguments = load_run_and_tables(run, flags)
    print_result(text.format_explanation(model.explain(tables, user=user, item=item, **arguments)))
    if "out" not in flags:
        logger.info("`out='ego.png'` draws the ego network")


@register_command(
    "embed",
    FORMAT_FLAGS | THREAD_FLAGS | {name: OPTION_FLAGS[name] for name in ("dim", "seed")},
    embedding=make_optional_flag(Path, "Saved vectors: keep them, and fold in the users that they lack."),
    method=make_optional_flag(str, "netsmf, netmf or deepwalk.  [default: netsmf]"),
    window=make_optional_flag(int, "Steps over which users are close; 10 is plain NetSMF."),
)
def embed_graph(
    follows: Annotated[
        str,
        Option(
            help="The graph's edges: follower, followee, and optionally weight.",
            parser=parse_table_location,
            metavar="<path|url>",
        ),
    ],
    out: Annotated[Path, Option(help="A .parquet, .csv, .tsv, .csv.gz, .npz or word2vec (.txt, .vec, .emb) file.")],
    **flags: Any,
) -> None:
    """Embed the users of a graph, with every edge treated as mutual. New users can be folded into saved vectors."""
    ids, _ = influence.embed(follows, out=out, **flags)
    logger.info("wrote %s vectors to %s", f"{len(ids):,}", out)


@register_command(
    "simulate",
    THREAD_FLAGS | {"seed": OPTION_FLAGS["seed"]},
    influence=make_optional_flag(float, "The strength of peer influence; 0 is none.  [default: 1]"),
    homophily=make_optional_flag(float, "How far communities' tastes differ.  [default: 1]"),
    variety=make_optional_flag(float, "How far users and items differ otherwise.  [default: 1]"),
    persuasion=make_optional_flag(float, "How far users differ in the influence that they have.  [default: 0]"),
    repeats=make_optional_flag(float, "The fraction of actions that repeat an adoption, up to 0.95.  [default: 0]"),
    browsing=make_optional_flag(float, "Add views: the fraction of adoptions that one precedes."),
    ratings=make_optional_flag(float, "Add stars: how far they scale an adopter's influence, from 0 to 1."),
    unfollowing=make_optional_flag(float, "The fraction of edges that end."),
    pausing=make_optional_flag(float, "Add a dated status: the fraction of a user's hazard that a pause removes."),
    attributes=make_optional_flag(bool, "Write the users' and items' true traits.", "--attributes"),
    hindsight=make_optional_flag(bool, "Write summaries of the whole log as attributes.", "--hindsight"),
)
def simulate_tables(
    users: Annotated[int, Option(help="How many users.")],
    ties: Annotated[int, Option(help="How many edges.")],
    items: Annotated[int, Option(help="How many items.")],
    out: Annotated[Path, Option(help="The directory for follows.parquet and actions.parquet.")],
    **flags: Any,
) -> None:
    """Write a simulated graph and 30 days of cascades on it."""
    simulation = influence.simulate(users, ties, items, out=out, **flags)
    sizes = f"{len(simulation.follows):,} simulated edges and {len(simulation.actions):,} actions"
    logger.info("wrote %s to %s", sizes, out)


@register_command("report", RUN_FLAGS)
def write_report(runs: RunDirectories, out: Annotated[Path, Option(help="The HTML file.")], **flags: Any) -> None:
    """Write one HTML page on a run or a comparison. Tables add the items about to grow and explained scores."""
    first, tables, _ = load_run_and_tables(runs[0], flags, tables_required=False)
    others = [influence.load(run, **select_flags(flags, LOAD_FLAGS)) for run in runs[1:]]
    influence.report([first, *others], tables, out=out)
    logger.info("wrote %s", out)


@register_command(
    "backtest",
    TABLE_FLAGS | make_option_flags(Options, "model", "protocol", *PAPER_ONLY_OPTIONS),
    JSON_FLAGS | CONFIG_FLAGS | HARDWARE_FLAGS,
    model=make_optional_flag(list[str], "A model to train; may be repeated.  [default: temporal]"),
    periods=make_optional_flag(int, "How many periods.  [default: 4]"),
    top=make_optional_flag(list[int], "A list's size; may be repeated.  [default: 1000, 10000]", metavar="<int>"),
    per_user=make_optional_flag(int, "At most K rows per user."),
    out=make_optional_flag(Path, "Also write an HTML page here."),
)
def run_backtest(**flags: Any) -> None:
    """Train on the past of several periods, and compare the lists of models and heuristic baselines on each."""
    as_json = flags.pop("as_json", False)
    results = influence.backtest(**flags)
    print_result(json.dumps(results) if as_json else text.format_backtest(results))


@register_command(
    "reproduce",
    make_option_flags(Options, "model", "omit", "horizon", "max_instances") | CONFIG_FLAGS | HARDWARE_FLAGS,
    models=make_optional_flag(list[str], "An additional model: a name or module:Class; may be repeated.", "--model"),
    seeds=make_optional_flag(int, "How many seeds to average over."),
    quick=make_optional_flag(bool, "A small preset, for a first look.", "--quick"),
    studies=make_optional_flag(list[str], "Only this table or plot; may be repeated.", "--study"),
)
def reproduce_paper(
    datasets: Annotated[
        list[Path], Argument(metavar="DATASET...", help="Prepared datasets, or directories of tables.")
    ],
    out: Annotated[Path, Option(help="The directory for tables and plots; finished runs in it are reused.")],
    **flags: Any,
) -> None:
    """Make the paper's tables and plots."""
    print_result(influence.reproduce(datasets, out=out, **flags))
