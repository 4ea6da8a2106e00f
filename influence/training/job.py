"""`Job`: one call of `fit` or `prepare`, from argument validation to the saved run or dataset.

A task is the set of labeled instances sampled from the tables. A prepared dataset is a stored task.
"""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from influence.data.reading import read_tables
from influence.data.tables import Tables
from influence.distributed import Cluster, join_cluster, was_restarted
from influence.errors import InputError, MetricBoundsError, OptionError
from influence.evaluation.bounds import (
    METRIC_NAMES,
    Bound,
    BoundValues,
    find_violations,
    parse_bounds,
    validate_metric_names,
)
from influence.io.paths import find_model_file, resolve_input_paths, resolve_output_path, resolve_path
from influence.io.sealed_directory import compute_file_digest, validate_output_directory, write_sealed_directory
from influence.io.sources import TableSource
from influence.models.inputs import InputType
from influence.models.registry import create_model, reject_unused_options
from influence.options import (
    EgoOptions,
    Options,
    get_option_names,
    is_embedding_file,
    read_config,
    validate_column_mapping,
)
from influence.persistence import dataset_store, formats
from influence.persistence.run import Run
from influence.persistence.run_store import load_run, save_run
from influence.preprocessing.deepinf import write_deepinf
from influence.preprocessing.ego import EgoInputs
from influence.runtime import use_threads
from influence.tasks.base import Task
from influence.tasks.registry import build_task
from influence.training.checkpoints import (
    CheckpointStore,
    find_changed_input,
    find_changed_option,
    get_checkpoint_directory,
    open_checkpoints,
)
from influence.training.fitting import Fitter
from influence.training.manifest import build_job_identity

logger = logging.getLogger("influence")


@dataclass(frozen=True)
class Job:
    """A job's inputs, output and hardware. The fields after the first two are keywords of `influence.fit`."""

    arguments: dict[str, Any]  # the options that were given as keywords or in the config file
    keyword_names: set[str]  # those given as keywords; `prepare` ignores a config file's training options
    follows: TableSource = None
    actions: TableSource = None
    users: TableSource = None
    items: TableSource = None
    dataset: str | Path | None = None
    config: str | Path | None = None
    out: Path | None = None  # resolved, and checked against `input_paths`
    format: str = "influence"
    resume: bool = False
    device: str = "auto"
    threads: int | None = None
    fail_under: BoundValues | None = None
    fail_over: BoundValues | None = None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Job":
        """Return the job for a call's keywords, which override its `config` file. None counts as omitted."""
        keywords = {name: value for name, value in keywords.items() if value is not None}
        config = read_config(keywords["config"]) if "config" in keywords else {}
        arguments = config | keywords
        job_fields = {field.name: arguments.pop(field.name) for field in fields(cls)[2:] if field.name in arguments}
        validate_column_mapping(arguments.get("column"))
        job = cls(arguments, arguments.keys() & keywords.keys(), **job_fields)
        if job.out is None:
            return job
        return replace(job, out=resolve_output_path(job.out, *job.input_paths))

    @property
    def input_paths(self) -> tuple[Path, ...]:
        """The resolved path of every file and directory that the job reads."""
        embedding = self.arguments.get("embedding")
        embedding_file = embedding if is_embedding_file(embedding) else None
        model_file = find_model_file(self.arguments.get("model"))
        tables = (self.follows, self.actions, self.users, self.items)
        return resolve_input_paths(*tables, self.dataset, self.config, embedding_file, model_file)

    def run_training(self) -> Run:
        """Train a run, check its metrics against the bounds, and save it to `out` if that is given.

        Raises:
            InputError: If an input, an option or a bound is invalid.
            MetricBoundsError: If the run violates a bound. `out` is then unchanged.
        """
        out = self.out
        cluster = join_cluster()
        bounds = parse_bounds(self.fail_under, self.fail_over)
        if self.dataset is None:  # A dataset determines the protocol, so its bounds are validated after loading it.
            validate_metric_names(bounds, METRIC_NAMES[Options.from_arguments(self.arguments).protocol])
        if out is not None:
            validate_output_directory(out, formats.RUN_KIND, formats.RUN_FILE_NAMES)
            resolve_output_path(get_checkpoint_directory(out), *self.input_paths)
        elif self.resume:
            raise OptionError("`resume` looks for checkpoints beside `out`: give it")
        with use_threads(self.threads):
            # `auto` needs the model, so it is resolved later. Any other device is checked before the tables are read.
            device = self.device if self.device == "auto" else cluster.resolve_device(self.device)
            task = self._load_task()
            validate_metric_names(bounds, METRIC_NAMES[task.options.protocol])
            if device == "auto":  # Only ego network models train on a GPU, and detecting one imports torch.
                uses_gpu = create_model(task.options).input_type.uses_ego_networks
                device = cluster.resolve_device("auto" if uses_gpu else "cpu")
            if out is None:
                run = Fitter(task, device, CheckpointStore(None, cluster)).train_run(task.options)
                _enforce_bounds(run, bounds, cluster)
                return run
            job_identity = build_job_identity(task, task.options) | {"files": _hash_other_inputs(task, self.dataset)}
            if cluster.all_reduce_any(self.resume and cluster.is_leader and _is_finished(out, job_identity)):
                logger.info("%s is finished already", out)
                run = load_run(out, task.options.model, device)
                _enforce_bounds(run, bounds, cluster)
                return run
            with open_checkpoints(out, job_identity, self.resume or was_restarted(), cluster) as checkpoints:
                run = Fitter(task, device, checkpoints).train_run(task.options)
                run.manifest |= job_identity
                _enforce_bounds(run, bounds, cluster)
                if cluster.is_leader:
                    save_run(run, out)
            cluster.wait_for_workers()
            run.directory = out
            return run

    def load_tables(self) -> tuple[Tables, Options]:
        """Read the tables, and return them with the options, updated with the action type and direction found."""
        if self.actions is None:
            raise OptionError("the action log is missing: give `actions`, or train on a `dataset`")
        options = Options.from_arguments(self.arguments)
        tables = read_tables(self.follows, self.actions, self.users, self.items, **options.read_arguments)
        sizes = len(tables.users), len(tables.items), len(tables.log.time)
        logger.info("read {:,} users, {:,} items and {:,} adoptions".format(*sizes))
        if tables.repeat_fraction:
            consequence = "they are forecast too" if tables.repeats else "give `repeats=True` to forecast them too"
            logger.info("%.1f%% of the rows are repeats: %s", 100 * tables.repeat_fraction, consequence)
        if tables.activity is not None and not options.action and tables.activity.action_types != ("",):
            # Record the log's only action type, in case later logs have more.
            options = replace(options, action=tables.activity.action_types)
        return tables, replace(options, undirected=tables.graph.undirected)

    def prepare_dataset(self) -> dict[str, int]:
        """Sample the instances, compute the node features, write the dataset to `out` and return its sizes."""
        is_deepinf = self.format == "deepinf"
        if self.out is None:
            raise OptionError("there is nowhere to write the dataset: give `out`")
        if self.format not in ("influence", "deepinf"):
            raise OptionError(f"`format` is {self.format!r}: give influence or deepinf")
        if is_deepinf and Options.from_arguments(self.arguments).protocol != "paper":
            raise OptionError("the authors' format has no times or weights to forecast with: give `protocol='paper'`")
        ego_option_names = self.keyword_names & get_option_names(EgoOptions)
        if ego_option_names and not is_deepinf:
            raise OptionError(
                f"ego networks are drawn in training, unless `format='deepinf'`: give `{min(ego_option_names)}` there"
            )
        validate_output_directory(self.out, dataset_store.DEEPINF_KIND if is_deepinf else dataset_store.DATASET_KIND)
        reject_unused_options(Options.from_arguments(self.arguments | {"model": "lr"}), self.keyword_names)
        with use_threads(self.threads):
            task = build_task(*self.load_tables())
            assert task.tables is not None
            input_type = InputType.EGOS if task.tables.has_graph else InputType.HISTORY
            builder = Fitter(task).create_input_builder(task.options, input_type)
            if is_deepinf:
                # In this order, the authors' split by position is as close as possible to this task's split.
                instances = task.instances.take(np.argsort(task.instances.split, kind="stable"))
                egos = builder.build_inputs(InputType.EGOS, task.tables, instances.queries)
                assert isinstance(egos, EgoInputs)
                with write_sealed_directory(self.out, dataset_store.DEEPINF_KIND) as directory:
                    write_deepinf(directory, egos, instances.label)
            else:
                dataset_store.save_task(task, self.out)
        return task.get_sizes()

    def _load_task(self) -> Task:
        if self.dataset is None:
            reject_unused_options(Options.from_arguments(self.arguments), self.arguments)
            return build_task(*self.load_tables())
        if any(table is not None for table in (self.follows, self.actions, self.users, self.items)):
            raise OptionError("`dataset` holds its own tables: drop `follows`, `actions`, `users` and `items`")
        task = dataset_store.load_task(self.dataset, self.arguments)
        reject_unused_options(task.options, self.arguments)
        return task


def _enforce_bounds(run: Run, bounds: list[Bound], cluster: Cluster) -> None:
    """Raise `MetricBoundsError` on every worker if the leader's metrics, which are those saved, violate a bound."""
    violations = find_violations(run.evaluation, bounds)
    if cluster.all_reduce_any(cluster.is_leader and bool(violations)):
        raise MetricBoundsError(violations or ["worker 0's metrics violate a bound"], run.evaluation, run.options.model)


def _hash_other_inputs(task: Task, dataset: str | Path | None) -> dict[str, str]:
    """Return the hashes of the inputs other than the tables: an embedding file, and a user's model file."""
    paths = {}
    if dataset is not None and task.node_features is not None:
        paths["embedding"] = resolve_path(dataset) / "profiles.npz"
    elif is_embedding_file(task.options.embedding):
        paths["embedding"] = Path(task.options.embedding)
    if model_file := find_model_file(task.options.model):
        paths["model's code"] = model_file
    return {name: compute_file_digest(path) for name, path in paths.items() if path.is_file()}


def _is_finished(out: Path, job_identity: dict[str, Any]) -> bool:
    """Return whether `out` contains an undamaged run with the inputs and options of `job_identity`."""
    if not any(out.glob("*")) or get_checkpoint_directory(out).exists():
        return False
    try:
        manifest = load_run(out).manifest
    except InputError as error:
        logger.warning("training again, because the run in %s cannot be loaded (%s)", out, error)
        return False
    if manifest["data"] != job_identity["data"]:
        return False
    return not find_changed_input(manifest, job_identity) and not find_changed_option(manifest, job_identity)
