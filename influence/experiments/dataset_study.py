"""One data set in a reproduction of the paper's tables: opening it, caching its embeddings, and training runs on it.

A task holds the data set's labeled instances and their split, which stay fixed across runs. Node features are each
user's embedding and vertex features. The ego of an instance is the user whom it is about.
"""

import hashlib
import json
import logging
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from influence.data.reading import read_tables
from influence.errors import OptionError
from influence.evaluation.metrics import compute_summary_metrics, compute_threshold_metrics, find_best_threshold
from influence.experiments.studies import MEMORY_BASELINE
from influence.io.paths import resolve_path
from influence.io.sealed_directory import SEAL_FILE_NAME, compute_file_digest
from influence.io.serialization import load_arrays, read_json, save_arrays
from influence.models.registry import is_sklearn_model
from influence.options import Options, is_custom_model, is_embedding_file, read_config
from influence.persistence.dataset_store import DATASET_KIND, load_task
from influence.persistence.serializers import deserialize_node_features, serialize_node_features
from influence.preprocessing.deepinf import is_deepinf_directory
from influence.preprocessing.node_features import NodeFeatures
from influence.reporting.comparison import METRIC_LABELS
from influence.tasks.base import Task
from influence.tasks.instances import Instances, Split
from influence.tasks.registry import build_task
from influence.training.fitting import Fitter
from influence.training.manifest import build_job_identity
from influence.version import __version__

logger = logging.getLogger("influence")
PAPER_ONLY_MESSAGE = "reproduce makes the paper's tables, under `protocol='paper'`"


@dataclass(eq=False)
class StudyDataset:
    """A named task, with the node features that its runs share."""

    name: str
    task: Task
    cache_directory: Path  # where node features are stored
    _file_digests: dict[str, str] = field(default_factory=dict)
    _cached_variant: tuple[Any, Task] | None = None  # the last result of `_get_task_variant`, with its key

    def get_run_identity(self, options: Options) -> dict[str, Any]:
        """Return everything that a run's result depends on, including a user's model code and embedding file."""
        identity = build_job_identity(self.task, options) | self._get_embedding_identity(options)
        if is_sklearn_model(options.model):
            identity["scikit-learn"] = version("scikit-learn")
        if is_custom_model(options.model):
            module = sys.modules[options.model.partition(":")[0]]
            identity["code"] = self._get_file_digest(getattr(module, "__file__", None) or "")
        return identity

    def get_node_features_path(self, options: Options) -> Path | None:
        """Return the cache file of a run's node features; None if the task has them already, or the run needs none."""
        embedding = self._resolve_embedding(options)
        is_prepared = self.task.node_features is not None and embedding == self.task.options.embedding
        if is_prepared or self.task.tables is None or options.model == MEMORY_BASELINE:
            return None
        identity = {"data": self.task.tables.fingerprint, "embedding": embedding, "dim": self.task.options.dim}
        return self.cache_directory / f"{hash_metadata(identity | self._get_embedding_identity(options))}.npz"

    def load_node_features(self, options: Options) -> NodeFeatures | None:
        """Return a run's node features, computing and caching them if necessary."""
        path = self.get_node_features_path(options)
        if path is None:
            return self.task.node_features
        if not path.exists():
            assert self.task.tables is not None
            embedding_options = replace(self.task.options, embedding=self._resolve_embedding(options))
            logger.info("%s: embedding the graph with %s", self.name, embedding_options.embedding)
            node_features = NodeFeatures.from_tables(self.task.tables, self.task.snapshot_time, embedding_options)
            save_arrays(path, serialize_node_features(node_features))
        return deserialize_node_features(load_arrays(path))

    def train_and_evaluate(self, options: Options, device: str) -> dict[str, Any]:
        """Train and test one model on this worker alone. Return its metrics (stored key `figures`) and `seconds`."""
        start_time = time.perf_counter()
        if options.model == MEMORY_BASELINE:
            metrics = evaluate_memory_baseline(self.task.instances)
        else:
            metrics = Fitter(self._get_task_variant(options), device).train_run(options).evaluation
        return {"figures": {name: metrics[name] for name in METRIC_LABELS}, "seconds": time.perf_counter() - start_time}

    def compute_statistics(self) -> dict[str, int | float | None]:
        """Return the data set's row of the statistics table, by column name."""
        instances = self.task.instances
        sizes = self.task.get_sizes()
        test_users = instances.user[instances.split == Split.TEST]
        is_seen = np.isin(test_users, instances.user[instances.split == Split.TRAIN])
        counts = {name: sizes.get(name) for name in ("users", "ties", "items", "adoptions", "instances", "positives")}
        return {**counts, "test instances": len(is_seen), "share with an ego seen in training": float(is_seen.mean())}

    def _get_task_variant(self, options: Options) -> Task:
        """Return the task with a run's embedding and negative ratio. The run's seed does not affect the split."""
        task = self.task
        if task.tables is None:
            return task
        key = (self.get_node_features_path(options), options.negative_ratio)
        if self._cached_variant is None or self._cached_variant[0] != key:
            if options.negative_ratio != task.options.negative_ratio:
                task = build_task(task.tables, replace(task.options, negative_ratio=options.negative_ratio))
            self._cached_variant = (key, replace(task, node_features=self.load_node_features(options)))
        return self._cached_variant[1]

    def _resolve_embedding(self, options: Options) -> str:
        """Return the embedding to compute. A run with none reuses the vertex features stored with the task's."""
        return self.task.options.embedding if options.embedding == "none" else options.embedding

    def _get_embedding_identity(self, options: Options) -> dict[str, Any]:
        identity = {"version": __version__, "data seed": self.task.options.seed}
        if not is_embedding_file(options.embedding):
            return identity
        if self.task.node_features is None:
            return identity | {"vectors": self._get_file_digest(options.embedding)}
        return identity | {"vectors": hashlib.sha256(self.task.node_features.embedding.data).hexdigest()}

    def _get_file_digest(self, path: str) -> str:
        """Return a file's hash as of the first call, the version that this process uses; "" if it is missing."""
        if path not in self._file_digests and Path(path).is_file():
            self._file_digests[path] = compute_file_digest(Path(path))
        return self._file_digests.setdefault(path, "")


def hash_metadata(metadata: dict[str, Any]) -> str:
    """Return a short hash of JSON values, for use as a file name."""
    return hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()[:24]


def evaluate_memory_baseline(instances: Instances) -> dict[str, float]:
    """Return the test metrics of scoring each user by their positive rate in training, or else by the overall rate."""
    _, user_index = np.unique(instances.user, return_inverse=True)
    is_train = instances.split == Split.TRAIN
    train_counts = np.bincount(user_index, is_train)
    positive_counts = np.bincount(user_index, is_train & instances.label)
    overall_rate = instances.label[is_train].mean()
    score = np.where(train_counts > 0, positive_counts / np.maximum(train_counts, 1), overall_rate)[user_index]
    valid_rows = instances.get_split_rows(Split.VALID)
    threshold = find_best_threshold(score[valid_rows], instances.take(valid_rows))
    test_rows = instances.get_split_rows(Split.TEST)
    test = instances.take(test_rows)
    metrics = compute_summary_metrics(score[test_rows], test, seed=0)
    return metrics | compute_threshold_metrics(score[test_rows], test, threshold)


def get_dataset_names(directories: Sequence[Path]) -> list[str]:
    """Return each directory's name, or its path if the name is not unique. Raise `OptionError` for a repeat or none."""
    if not directories:
        raise OptionError("there is no data set to reproduce the tables on: give at least one directory")
    paths = [resolve_path(directory) for directory in directories]
    for directory, path in zip(directories, paths, strict=True):
        if paths.count(path) > 1:
            raise OptionError(f"{directory} is given twice: give each data set once")
    names = [path.name for path in paths]
    return [name if names.count(name) == 1 else str(path) for name, path in zip(names, directories, strict=True)]


def open_dataset(directory: Path, arguments: dict[str, Any]) -> Task:
    """Return the paper-protocol task of a prepared dataset, a dataset in the authors' format, or a directory of tables.

    Raises:
        OptionError: If `directory` is none of these, or if it or `arguments` use another protocol.
    """
    if not directory.is_dir():
        raise OptionError(
            f"{directory} is not a directory: give a prepared dataset, or a directory with follows and actions tables"
        )
    if arguments.get("protocol", "paper") != "paper":
        raise OptionError(f"{PAPER_ONLY_MESSAGE}: drop `protocol`")
    seal_path = directory / SEAL_FILE_NAME
    seal = read_json(seal_path) if seal_path.is_file() else None
    if is_deepinf_directory(directory) or (isinstance(seal, dict) and seal.get("kind") == DATASET_KIND):
        task = load_task(directory, arguments)
        if task.options.protocol != "paper":
            raise OptionError(
                f"{PAPER_ONLY_MESSAGE}, and {directory} was prepared for forecast: prepare it again, or give the "
                "directory of its tables"
            )
        return task
    config = read_dataset_config(directory)
    follows = config.pop("follows", None) or _find_table(directory, "follows")
    actions = config.pop("actions", None) or _find_table(directory, "actions")
    options = Options.from_arguments(config | arguments | {"protocol": "paper"})
    return build_task(read_tables(follows, actions, **options.read_arguments), options)


def read_dataset_config(directory: Path) -> dict[str, Any]:
    """Return the options in the `paper.toml` of a directory of tables, or none if it has no such file."""
    path = directory / "paper.toml"
    return read_config(path) if path.exists() else {}


def _find_table(directory: Path, name: str) -> Path:
    """Return the one file in `directory` called `name` with any suffix."""
    paths = sorted(path for path in directory.iterdir() if path.name.lower().partition(".")[0] == name)
    if not paths:
        raise OptionError(
            f"{directory} is not a prepared dataset and has no {name} table: "
            f"add one such as {name}.csv, or give the directory that prepare wrote"
        )
    if len(paths) > 1:
        raise OptionError(
            f"{directory} has both {paths[0].name} and {paths[1].name}: keep one, or name it in paper.toml"
        )
    return paths[0]
