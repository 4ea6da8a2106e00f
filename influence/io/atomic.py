"""Atomic replacement of files and directories, and consistent reads of a directory that is being replaced."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from influence.errors import StorageError
from influence.io.locking import create_file_lock
from influence.io.paths import is_stream, resolve_path

Result = TypeVar("Result")
# Entries of a writer's staging directory.
LOCK_FILE_NAME = "lock"
CONTENT_DIRECTORY_NAME = "work"
# Arguments of Linux's renameat2.
AT_FDCWD = -100
RENAME_EXCHANGE = 2


@contextmanager
def write_file_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. A pipe or device is yielded as it is.

    Raises:
        StorageError: If `path` is a directory, or its parent is not writable.
    """
    if is_stream(Path(path)):
        yield Path(path)
        return
    target = resolve_path(path)
    if target.is_dir():
        raise StorageError(f"{path} is a directory: give the name of a file")
    with _create_staging_path(target) as temporary:
        yield temporary
        _flush_to_disk(temporary)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.replace(target)
        _flush_to_disk(target.parent)


@contextmanager
def write_directory_atomically(path: str | Path, validate_target: Callable[[], None]) -> Iterator[Path]:
    """Yield an empty temporary directory that replaces `path` if the block succeeds.

    Args:
        path: The directory to create or replace.
        validate_target: Raises if `path` must not be replaced. It is called before the block and again just before the
            replacement, since the block may run for hours.
    """
    target = resolve_path(path)
    validate_target()
    with _create_staging_path(target) as temporary:
        temporary.mkdir()
        yield temporary
        for entry in (*temporary.rglob("*"), temporary):
            _flush_to_disk(entry)
        validate_target()
        target.parent.mkdir(parents=True, exist_ok=True)
        _replace_directory(temporary, target)
        _flush_to_disk(target.parent)


def read_directory(path: str | Path, read: Callable[[Path], Result]) -> Result:
    """Call `read` on one version of a directory that another process may replace at any time.

    If the directory is replaced during a call, its result or exception is discarded and `read` is called again. The
    reader takes no lock and needs no write access.

    Args:
        path: The directory. `~` and symbolic links are resolved.
        read: Takes the resolved directory, which may not exist. It must not write there, and must have read, opened or
            memory-mapped every file that its result uses before it returns.

    Returns:
        The result of the first call during which the directory was not replaced.
    """
    while True:
        directory = _locate_directory(path)
        with ExitStack() as stack:
            with suppress(OSError):  # While the directory is open, no replacement can reuse its inode number.
                stack.callback(os.close, os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
            version = _get_directory_version(directory)
            try:
                result = read(directory)
            except Exception:
                if _is_current_version(path, directory, version):
                    raise
            else:
                if _is_current_version(path, directory, version):
                    return result


def find_writable_parent(target: Path) -> Path:
    """Return the nearest existing ancestor of `target`, or raise `StorageError` if it is not a writable directory."""
    parent = next((parent for parent in target.parents if parent.exists()), target)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise StorageError(f"{target} cannot be written, as {parent} is not a writable directory: choose another `out`")
    return parent


def _locate_directory(path: str | Path) -> Path:
    """Return the resolved `path`, or its backup if a writer is between the two renames of `_replace_directory`."""
    target = resolve_path(path)
    backup = _get_backup_path(target)
    return backup if not target.exists() and backup.is_dir() else target


def _get_directory_version(directory: Path) -> tuple[int, int, int] | None:
    """Return a value that changes when `directory` is replaced, renamed or loses an entry; None if it is missing."""
    try:
        status = directory.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns


def _is_current_version(path: str | Path, directory: Path, version: tuple[int, int, int] | None) -> bool:
    return _locate_directory(path) == directory and _get_directory_version(directory) == version


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _create_staging_path(target: Path) -> Iterator[Path]:
    """Yield a path with the name of `target`, in a hidden directory on its file system that is locked while in use."""
    parent = find_writable_parent(target)
    prefix = f".{target.name[:48]}.partial-"
    _remove_abandoned_directories(parent, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as staging_directory, ExitStack() as stack:
        with suppress(OSError):  # On a file system without locks, abandoned directories are never removed.
            stack.enter_context(create_file_lock(Path(staging_directory, LOCK_FILE_NAME)))
        content_directory = Path(staging_directory, CONTENT_DIRECTORY_NAME)
        content_directory.mkdir()
        yield content_directory / target.name


def _remove_abandoned_directories(parent: Path, prefix: str) -> None:
    """Remove the staging directories of killed writers, which are those whose lock is free."""
    for staging_directory in [entry for entry in parent.iterdir() if entry.name.startswith(prefix)]:
        content_directory = staging_directory / CONTENT_DIRECTORY_NAME
        with suppress(OSError):
            if content_directory.exists():  # A writer creates it only after it has acquired the lock.
                with create_file_lock(staging_directory / LOCK_FILE_NAME):
                    shutil.rmtree(content_directory, ignore_errors=True)
                shutil.rmtree(staging_directory)  # NFS cannot remove an open file, so the lock is released first.


def _get_backup_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.earlier")


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories in one system call, and return whether the system and the file system support that."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0


def _replace_directory(source: Path, target: Path) -> None:
    """Move `source` to `target`. Where that takes two renames, `read_directory` reads the backup between them."""
    backup = _get_backup_path(target)
    if not target.exists():
        source.rename(target)
    elif not _exchange_directories(source, target):
        shutil.rmtree(backup, ignore_errors=True)
        try:
            target.rename(backup)
            source.rename(target)
        finally:
            if not target.exists():
                backup.rename(target)
    shutil.rmtree(backup, ignore_errors=True)
