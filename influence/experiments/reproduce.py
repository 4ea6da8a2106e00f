"""Reproduce the paper's tables: plan the runs, train those without a stored result, and write tables and plots.

A study is one table, whose rows differ in one option. Each row is trained once per seed on each data set. Under
torchrun the workers divide the runs, and the leader (rank 0) writes the outputs.
"""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from influence.distributed import Cluster, join_cluster
from influence.errors import InputError, OptionError, StorageError, format_flag, replace_keywords_with_flags
from influence.experiments.dataset_study import (
    StudyDataset,
    get_dataset_names,
    hash_metadata,
    open_dataset,
    read_dataset_config,
)
from influence.experiments.result_store import ResultStore
from influence.experiments.studies import (
    MEMORY_BASELINE,
    QUICK_EPOCHS,
    QUICK_SEED_COUNT,
    SEED_COUNT,
    Study,
    StudyRow,
    select_studies,
)
from influence.io.paths import find_model_file, resolve_output_path
from influence.models.registry import EstimatorName, create_model, is_sklearn_model, list_models, resolve_model_names
from influence.options import Options, get_option_names
from influence.reporting.comparison import ResultRow, ResultTable
from influence.reporting.plots import plot_study

logger = logging.getLogger("influence")
SUMMARY_FILE = "tables.md"
STATISTICS_TABLE = "statistics"
TABLE_FORMATS = ("md", "tex", "csv")
CLASSIFIER_NOTE = (
    "A scikit-learn classifier reads the same features as LR and SVM, because history features would leak the label "
    "under this protocol. backtest compares it on history features."
)
DETERMINISTIC_MODELS = (MEMORY_BASELINE, "count")  # One seed is enough for these.


@dataclass(frozen=True)
class PlannedRow:
    """One row of one study on one data set, with a run for each seed."""

    study: Study
    dataset: StudyDataset
    row: StudyRow
    run_options: list[Options]


def run_reproduction(
    datasets: Sequence[str | Path],
    out: str | Path,
    *,
    models: Any = (),
    seeds: int | None = None,
    quick: bool = False,
    studies: Sequence[str] = (),
    arguments: dict[str, Any],
    device: str = "auto",
    input_paths: Sequence[Path] = (),
) -> str:
    """Write each study's table and plot to `out`. A repeated call trains only the missing runs.

    Args:
        datasets: Prepared datasets, or directories of tables.
        out: The output directory.
        models: Additional rows of the model study: names, or scikit-learn classifiers.
        seeds: The number of seeds per row.
        quick: Use fewer epochs, seeds and rows.
        studies: The names of the studies; all if empty.
        arguments: Training options for every run.
        device: auto, cpu or cuda[:N].
        input_paths: Other inputs that `out` must not overlap, such as the config file.

    Returns:
        The first study's table as Markdown on the leader, and "" on other workers.

    Raises:
        InputError: If an argument, a data set or `out` is invalid.
    """
    arguments = dict(arguments)
    models = resolve_model_names([*list_models(models), *list_models(arguments.pop("model", ()))])
    if quick:
        arguments.setdefault("epochs", QUICK_EPOCHS)
    if seeds is None:
        seeds = QUICK_SEED_COUNT if quick else SEED_COUNT
    selected_studies = select_studies(studies)
    directories = [Path(os.path.expanduser(dataset)) for dataset in datasets]
    configs = [read_dataset_config(directory) for directory in directories]
    config_paths = [value for config in configs for value in config.values() if isinstance(value, Path)]
    out = resolve_output_path(out, *directories, *config_paths, *map(find_model_file, models), *input_paths)
    if seeds < 1:
        raise OptionError(f"`seeds` is {seeds}: give 1 or more")
    if models and selected_studies[0].option != "model":
        raise OptionError(f"{models[0]} would be a row of the study named models: ask for that study too")
    for model in ("gat", *models):  # Reject an invalid model or option before any training.
        create_model(Options.from_arguments(arguments | {"protocol": "paper", "model": model}))
    cluster = join_cluster()
    device = cluster.resolve_device(device)
    store = ResultStore(out)
    output_names = [SUMMARY_FILE, *(f"{STATISTICS_TABLE}.{suffix}" for suffix in TABLE_FORMATS)]
    output_names += [f"{study.name}.{suffix}" for study in selected_studies for suffix in (*TABLE_FORMATS, "png")]
    store.validate_outputs(output_names)

    study_datasets = [
        StudyDataset(name, open_dataset(directory, arguments), store.cache_directory)
        for name, directory in zip(get_dataset_names(directories), directories, strict=True)
    ]
    cluster.wait_for_workers()
    if cluster.is_leader:
        store.register_datasets({dataset.name: dataset.task.fingerprint for dataset in study_datasets})
    cluster.wait_for_workers()
    if not store.manifest_path.exists():
        raise StorageError(f"worker {cluster.rank} cannot see {out}: put `out` on a file system that all share")

    plan = [
        PlannedRow(study, dataset, row, _list_seeded_options(row, seeds))
        for dataset in study_datasets
        for study in selected_studies
        for row in study.build_rows(dataset.task, models, quick)
    ]
    failures = _train_missing_runs(plan, store, cluster, device)
    markdown = ""
    if cluster.is_leader:
        markdown = _write_tables(selected_studies, study_datasets, plan, failures, store, quick)
    cluster.wait_for_workers()
    return markdown


def _list_seeded_options(row: StudyRow, seed_count: int) -> list[Options]:
    """Return the options of each of the row's runs."""
    if row.skip_reason:
        return []
    if row.options.model in DETERMINISTIC_MODELS:
        return [row.options]
    return [replace(row.options, seed=row.options.seed + index) for index in range(seed_count)]


def _train_missing_runs(plan: list[PlannedRow], store: ResultStore, cluster: Cluster, device: str) -> dict[str, str]:
    """Divide the missing embeddings, then the missing runs, among the workers.

    Returns:
        On the leader, the error message of each run that raised `InputError`, by the hash of the run's identity.
    """
    distinct_runs = {
        hash_metadata(entry.dataset.get_run_identity(options)): (entry, options)
        for entry in plan
        for options in entry.run_options
    }
    missing_runs = []
    missing_embeddings = {}
    for entry, options in distinct_runs.values():
        # An object has no file whose hash would show a change, so its stored results are never reused.
        identity = entry.dataset.get_run_identity(options)
        if isinstance(options.model, EstimatorName) or store.load_result(identity) is None:
            missing_runs.append((entry, options))
            path = entry.dataset.get_node_features_path(options)
            if path and not path.exists():
                missing_embeddings[path] = (entry.dataset, options)
    logger.info("%d of %d runs are done already", len(distinct_runs) - len(missing_runs), len(distinct_runs))
    cluster.wait_for_workers()  # All workers must list the same missing work before any of it is done.

    for dataset, options in list(missing_embeddings.values())[cluster.rank :: cluster.world_size]:
        try:
            dataset.load_node_features(options)
        except InputError:
            # Only the data set's own embedding is essential. Runs that need another fail below, and are omitted.
            if dataset.get_node_features_path(options) == dataset.get_node_features_path(dataset.task.options):
                raise
    cluster.wait_for_workers()

    failures = {}
    worker_runs = missing_runs[cluster.rank :: cluster.world_size]
    for number, (entry, options) in enumerate(worker_runs, 1):
        identity = entry.dataset.get_run_identity(options)
        description = f"{entry.dataset.name}, {entry.study.heading} {entry.row.label}, seed {options.seed}"
        logger.info("run %d of %d: %s", number, len(worker_runs), description)
        try:
            result = entry.dataset.train_and_evaluate(options, device)
        except InputError as error:
            failures[hash_metadata(identity)] = replace_keywords_with_flags(str(error), get_option_names(Options))
        else:
            store.save_result(identity, result | {"device": device, "worker": cluster.rank})
    messages = cluster.gather_arrays(np.frombuffer(json.dumps(failures).encode(), np.uint8))
    return {key: reason for message in messages for key, reason in json.loads(message.tobytes()).items()}


def _write_tables(
    studies: list[Study],
    datasets: list[StudyDataset],
    plan: list[PlannedRow],
    failures: dict[str, str],
    store: ResultStore,
    quick: bool,
) -> str:
    """Write every table in each format, every plot and the summary file. Return the first study's Markdown."""
    statistics = [dataset.compute_statistics() for dataset in datasets]
    rows = [[dataset.name, *values.values()] for dataset, values in zip(datasets, statistics, strict=True)]
    tables = {STATISTICS_TABLE: ResultTable("Data sets", ["data set", *statistics[0]], rows, [])}
    summary_sections = [tables[STATISTICS_TABLE].to_markdown()]
    method_notes = _describe_method(datasets, quick)
    files = {}
    warnings = []
    for study in studies:
        entries = [entry for entry in plan if entry.study is study]
        results, omissions = _collect_results(entries, failures, store)
        notes = [*method_notes, *filter(None, [study.note])] if results else []
        if any(is_sklearn_model(entry.row.options.model) for entry in entries):
            notes.append(CLASSIFIER_NOTE)
        table = ResultTable.from_results(study.title, study.heading, results, notes + omissions)
        tables[study.name] = table
        sweep_label = study.heading if study.is_sweep else None
        files[f"{study.name}.png"] = plot_study(study.title, sweep_label, results, table.notes)
        summary_sections.append(f"{table.to_markdown()}\n![{study.name}]({study.name}.png)\n")
        warnings += [f"{study.name}: {omission}" for omission in omissions]
    for name, table in tables.items():
        files[f"{name}.md"] = table.to_markdown().encode()
        files[f"{name}.tex"] = table.to_latex().encode()
        files[f"{name}.csv"] = table.to_csv()
    files[SUMMARY_FILE] = "\n".join(summary_sections).encode()
    store.write_outputs(files)
    for warning in warnings:
        logger.warning("%s", warning)
    logger.info("wrote %s, and each table as .md, .tex, .csv and .png beside it", store.directory / SUMMARY_FILE)
    return tables[studies[0].name].to_markdown()


def _collect_results(
    entries: list[PlannedRow], failures: dict[str, str], store: ResultStore
) -> tuple[list[ResultRow], list[str]]:
    """Return a study's results, and notes on its omitted rows. A row with a failed seed is omitted, to avoid bias."""
    results = []
    omitted_labels: dict[tuple[str, str], list[str]] = {}  # by data set and reason
    for entry in entries:
        identities = list(map(entry.dataset.get_run_identity, entry.run_options))
        reasons = [entry.row.skip_reason, *(failures.get(hash_metadata(identity)) for identity in identities)]
        reason = next(filter(None, reasons), None)
        if reason:
            omitted_labels.setdefault((entry.dataset.name, reason), []).append(entry.row.label)
            continue
        run_metrics = [metrics for metrics in map(store.load_result, identities) if metrics]
        if len(run_metrics) < len(identities):
            raise StorageError(f"some results have gone from {store.directory}: run the same command again")
        results.append(ResultRow(entry.dataset.name, entry.row.label, run_metrics))
    notes = [f"Left out for {name} ({', '.join(labels)}): {why}." for (name, why), labels in omitted_labels.items()]
    return results, notes


def _describe_method(datasets: list[StudyDataset], quick: bool) -> list[str]:
    """Return the notes that say how the tables were made."""
    notes = [
        "Test metrics: the mean and standard deviation over seeds, with each data set's instances and split fixed."
    ]
    if quick:
        notes.append("Quick preset: training is cut short, so these metrics are a check and not a result.")
    names_by_flags: dict[str, list[str]] = {}
    for dataset in datasets:
        names_by_flags.setdefault(_format_changed_options(dataset.task.options), []).append(dataset.name)
    return notes + [f"Options for {', '.join(names)}: {flags}." for flags, names in names_by_flags.items()]


def _format_changed_options(options: Options) -> str:
    """Return the flags for the split, the embedding, the recipe, and each option that differs from its default."""
    defaults = Options.from_arguments({"protocol": "paper", "recipe": options.recipe})
    flags = []
    for option in fields(Options):
        name = option.name
        value = getattr(options, name)
        default = None if name == "recipe" else getattr(defaults, name)
        if name == "model" or (value == default and name not in ("split", "embedding")):
            continue
        if isinstance(value, bool):
            flags.append(format_flag(name if value else f"no_{name}"))
        else:
            flags.append(f"{format_flag(name)} {value}")
    return " ".join(flags)
