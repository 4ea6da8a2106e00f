"""Checkpoints: finished training stages and the epoch in progress, stored in `<out>.checkpoint` until the run is saved.

A marker file holds the job's identity (its options and the hashes of its inputs), so that only the same job resumes.
Under torchrun the leader, the worker of rank 0, writes and all workers read.
"""

import logging
import shutil
import signal
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from influence.distributed import SINGLE_PROCESS, Cluster
from influence.errors import InputError, MetricBoundsError, OptionError, StorageError
from influence.io.locking import create_file_lock
from influence.io.paths import resolve_path
from influence.io.serialization import load_arrays, read_json, save_arrays, write_json
from influence.models.base import State

logger = logging.getLogger("influence")
IDENTITY_FILE = "influence-checkpoint.json"


class CheckpointStore:
    """Named dicts of arrays in a directory. If the directory is None, nothing is stored."""

    def __init__(self, directory: Path | None = None, cluster: Cluster = SINGLE_PROCESS) -> None:
        self.directory = directory
        self.cluster = cluster

    def load_state(self, name: str) -> State | None:
        """Return the state saved under `name`, or None if it is missing or damaged."""
        self.cluster.wait_for_workers()  # Barriers on both sides make every worker read the same file.
        path = self.directory / f"{name}.npz" if self.directory else None
        state = _read_checkpoint(path) if path and path.exists() else None
        self.cluster.wait_for_workers()
        return state

    def save_state(self, name: str, state: State) -> None:
        if self.directory and self.cluster.is_leader:
            save_arrays(self.directory / f"{name}.npz", state)

    def load_or_compute(self, name: str, compute: Callable[[], State]) -> State:
        """Return the state saved under `name`, computing and saving it first if there is none."""
        state = self.load_state(name)
        if state is None:
            state = compute()
            self.save_state(name, state)
        return state


def _read_checkpoint(path: Path) -> State | None:
    """Return the arrays in a checkpoint file, or None with a warning if the file is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            # numpy skips the checksum of an array whose damaged header declares fewer bytes than it has.
            if damaged_member := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged_member} has a wrong checksum")
        return load_arrays(path)
    except MemoryError:
        raise
    except Exception as error:  # The type of zipfile's exception depends on which byte is damaged.
        logger.warning("the checkpoint %s is damaged (%s): repeating its stage", path, error)
        return None


def get_checkpoint_directory(out: str | Path) -> Path:
    """Return the resolved checkpoint directory of the run at `out`."""
    return resolve_path(f"{resolve_path(out)}.checkpoint")


def find_changed_input(previous: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Return the name of a table or other input file whose hash differs between two job identities, if any."""
    previous_hashes = previous["data"] | previous.get("files", {})
    current_hashes = current["data"] | current.get("files", {})
    for name in previous_hashes | current_hashes:
        if name != "instances" and previous_hashes.get(name) != current_hashes.get(name):
            return name
    return None


def find_changed_option(previous: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Return the name of an option whose value differs between two job identities, if any."""
    return next((name for name, value in previous["options"].items() if current["options"].get(name) != value), None)


def _read_marker(marker: Path) -> dict[str, Any] | None:
    """Return the identity of the job that wrote the checkpoints, or None if the marker file is damaged."""
    try:
        identity = read_json(marker)
    except InputError:
        return None
    match identity:
        case {"options": dict(), "data": dict()} if isinstance(identity.get("files", {}), dict):
            return identity
    return None


def _is_resumable(marker: Path, identity: dict[str, Any]) -> bool:
    """Return whether the checkpoints beside `marker` belong to the job with this identity.

    Raises:
        OptionError: If an interrupted job had the same inputs and other options, which is probably a mistake.
    """
    directory = marker.parent
    saved_identity = _read_marker(marker)
    if saved_identity is None:
        logger.warning("%s is damaged: starting again", marker)
        return False
    input_name = find_changed_input(saved_identity, identity)
    option_name = find_changed_option(saved_identity, identity)
    if option_name and not input_name:
        if saved_identity.get("rejected"):
            return False
        raise OptionError(
            f"{directory} was made with `{option_name}={saved_identity['options'][option_name]!r}`, not "
            f"{identity['options'].get(option_name)}: restore that, or drop `resume` to start again"
        )
    if input_name or saved_identity["data"] != identity["data"]:
        logger.warning("the %s changed since %s was made: starting again", input_name or "instances", directory)
        return False
    return True


@contextmanager
def open_checkpoints(
    out: str | Path, identity: dict[str, Any], resume: bool, cluster: Cluster
) -> Iterator[CheckpointStore]:
    """Lock and yield the checkpoint store of the run at `out`.

    The checkpoints are removed on success, and on an `InputError` in a job that did not resume.
    Other failures keep them.

    Args:
        out: The run's directory.
        identity: The job's options and input hashes.
        resume: Reuse existing checkpoints with the same identity.
        cluster: The workers, all of which must enter the block.

    Raises:
        StorageError: If the directory holds other files, another job has locked it, or a worker cannot see it.
    """
    directory = get_checkpoint_directory(out)
    marker = directory / IDENTITY_FILE
    if not cluster.is_leader:
        cluster.wait_for_workers()
        if not marker.exists():
            raise StorageError(
                f"worker {cluster.rank} cannot see {directory}: put `out` on a file system that all share"
            )
        yield CheckpointStore(directory, cluster)
        return
    unrelated_files = [
        p for p in directory.glob("*") if p != marker and p.suffix != ".npz" and not p.name.startswith(".")
    ]
    if directory.is_file() or unrelated_files or (not marker.exists() and any(directory.glob("*.npz"))):
        raise StorageError(f"{directory} is needed for checkpoints and holds something else: move it or change `out`")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory, f"another job is training into {out}: wait for it, or choose another `out`"):
        directory.mkdir(exist_ok=True)
        resuming = resume and marker.exists() and _is_resumable(marker, identity)
        if not resuming:
            _remove_checkpoint_files(directory)
            write_json(marker, identity)
        cluster.wait_for_workers()
        try:
            yield CheckpointStore(directory, cluster)
        except MetricBoundsError:
            # The checkpoints stay, so that a restart by torchrun or a rerun with other bounds does not train again.
            write_json(marker, identity | {"rejected": True})
            raise
        except InputError:
            if not resuming:
                _remove_checkpoint_directory(directory)
            raise
        _remove_checkpoint_directory(directory)


def _remove_checkpoint_files(directory: Path) -> None:
    for path in directory.glob("*.npz"):
        path.unlink()


def _remove_checkpoint_directory(directory: Path) -> None:
    """Remove the checkpoints before their marker, as checkpoints with no marker are treated as a user's files."""
    _remove_checkpoint_files(directory)
    shutil.rmtree(directory)


@contextmanager
def _lock_directory(directory: Path, conflict_message: str) -> Iterator[None]:
    """Keep other jobs out of a directory, on any host.

    NFS locks only files that are open for writing, and cannot remove a directory that holds an open file. So the lock
    is a file beside the directory.
    """
    path = directory.with_name(f".{directory.name}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(create_file_lock(path))
        except Timeout:
            raise StorageError(conflict_message) from None
        except OSError as error:
            if not path.exists():
                raise
            logger.warning("%s cannot be locked (%s): start no other job with this `out`", path, error.strerror)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def defer_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets, and raise the signal again when the block exits. Main thread only."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)
