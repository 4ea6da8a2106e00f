"""Save and load prepared datasets, and load precomputed ego networks in the DeepInf authors' file format.

A prepared dataset stores a `Task`: the indexed tables, the sampled instances with their split, and the node features
(each user's embedding and vertex features). Its directory has a seal, a file with the hashes of the other files.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from influence.data.queries import Queries
from influence.errors import OptionError
from influence.io.atomic import read_directory
from influence.io.sealed_directory import read_sealed_directory, write_sealed_directory
from influence.io.serialization import load_arrays, read_json, save_arrays, write_json
from influence.options import DatasetOptions, Options, get_option_names
from influence.persistence import serializers
from influence.persistence.migrations.datasets import migrate_instances
from influence.persistence.table_store import load_tables, save_tables
from influence.preprocessing.deepinf import is_deepinf_directory, read_deepinf
from influence.tasks.base import Task
from influence.tasks.forecast import ForecastTask
from influence.tasks.instances import Instances
from influence.tasks.paper import PaperTask, assign_splits

logger = logging.getLogger("influence")
DATASET_KIND = "dataset"
DEEPINF_KIND = "deepinf dataset"
FORMAT_VERSION = 3
NODE_FEATURE_OPTIONS = {"embedding", "dim", "recipe"}  # Changing one of these recomputes the node features.


def save_task(task: Task, directory: str | Path) -> None:
    """Write a prepared dataset atomically."""
    assert task.tables is not None
    with write_sealed_directory(directory, DATASET_KIND, FORMAT_VERSION) as staging_directory:
        save_tables(task.tables, staging_directory / "tables")
        write_json(staging_directory / "options.json", task.options.to_json(DatasetOptions))
        save_arrays(staging_directory / "instances.npz", serializers.serialize_instances(task.instances))
        if task.node_features is not None:
            save_arrays(staging_directory / "profiles.npz", serializers.serialize_node_features(task.node_features))
        if isinstance(task, ForecastTask):
            save_arrays(staging_directory / "windows.npz", serializers.serialize_windows(task.windows))


def load_task(directory: str | Path, arguments: dict[str, Any]) -> Task:
    """Load a prepared dataset, or a directory in the DeepInf format.

    Args:
        directory: The dataset.
        arguments: The user's options. They may change the seed, the embedding and the recipe, but not the instances.

    Raises:
        OptionError: If an argument conflicts with the dataset.
        StorageError: If the dataset is damaged or of a newer format.
    """
    if read_directory(directory, is_deepinf_directory):  # The authors' own directories have no seal.
        return read_directory(directory, lambda path: _load_deepinf(path, arguments))
    return read_sealed_directory(directory, DATASET_KIND, FORMAT_VERSION, lambda path, _: _read_task(path, arguments))


def _read_task(path: Path, arguments: dict[str, Any]) -> Task:
    prepared = Options.from_arguments(read_json(path / "options.json"))
    options = prepared.apply_overrides(arguments)
    changed = {name for name in get_option_names(DatasetOptions) if getattr(options, name) != getattr(prepared, name)}
    conflicts = changed - {"seed", *NODE_FEATURE_OPTIONS}
    if conflicts:
        name = min(conflicts)
        value = getattr(prepared, name)
        raise OptionError(f"{path} was prepared with `{name}={value!r}`: leave it out, or prepare again")
    instance_arrays = load_arrays(path / "instances.npz")
    migrate_instances(instance_arrays)
    instances = serializers.deserialize_instances(instance_arrays)
    tables = load_tables(path / "tables")
    if "recipe" in changed and len(tables.graph.followees.time):
        logger.warning("%s keeps its edge dates, which the authors ignore: prepare it with `recipe='paper'` too", path)
    node_features = None
    if tables.has_graph and not changed & NODE_FEATURE_OPTIONS:
        node_features = serializers.deserialize_node_features(load_arrays(path / "profiles.npz"))
    if not (path / "windows.npz").exists():
        return PaperTask(options, instances, tables, node_features=node_features)
    windows = serializers.deserialize_windows(load_arrays(path / "windows.npz"))
    return ForecastTask(options, instances, tables, node_features=node_features, windows=windows)


def _load_deepinf(directory: Path, arguments: dict[str, Any]) -> Task:
    options = Options.from_arguments({"protocol": "paper", "split": "position", "embedding": "deepwalk"} | arguments)
    fixed = {*get_option_names(DatasetOptions), "ego_size", "restart", "hops"} - {"seed", "recipe", "undirected"}
    allowed = {"protocol": ["paper"], "split": ["position", "random", "user"], "embedding": ["deepwalk", "none"]}
    for name in sorted(fixed & set(arguments)):
        if arguments[name] not in allowed.get(name, []):
            raise OptionError(
                f"{directory} holds ready-made ego networks with no times, items or graph, so "
                f"`{name}={arguments[name]!r}` cannot apply: leave it out, or prepare from the tables"
            )
    egos, label = read_deepinf(directory)
    queries = Queries.from_arrays(egos.egos.nodes[:, -1], np.arange(len(label)), 0)
    instances = Instances.from_queries(queries, label, assign_splits(queries, options))
    instances.validate_label_counts(str(directory), "Give more instances, or `split='random'`")
    return PaperTask(options, instances, ego_inputs=egos)
