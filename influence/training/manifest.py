"""The record of how a run was trained: its options, data hashes, library versions and learning curve."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from influence.options import Options
from influence.tasks.base import Task
from influence.version import __version__

RECORDED_LIBRARIES = ("numpy", "scipy", "numba", "polars", "torch", "lightgbm", "scikit-learn", "dgl", "gensim")


def build_job_identity(task: Task, options: Options) -> dict[str, Any]:
    """Describe what must be unchanged for a training job to be resumed.

    Args:
        task: The task that the job trains on.
        options: The job's options.

    Returns:
        A JSON object with the `options` and, under `data`, the hashes of the task's tables and instances.
    """
    return {"options": options.to_json(), "data": task.fingerprint}


def build_manifest(task: Task, options: Options, learning_curve: list[list[float]]) -> dict[str, Any]:
    """Build the contents of a run's manifest.json.

    Args:
        task: The task that the run was trained on.
        options: The run's options.
        learning_curve: The training and validation loss of each epoch.

    Returns:
        The job's identity, with the seed, installed versions, data sizes, learning curve and source names.
    """
    versions = {"influence": __version__, "python": platform.python_version()}
    for library in RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return build_job_identity(task, options) | {
        "seed": options.seed,
        "versions": versions,
        "sizes": task.get_sizes(),
        "learning_curve": learning_curve,
        "sources": task.tables.source_names if task.tables else {},
    }
