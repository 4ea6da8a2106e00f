"""The disk cache of compiled kernels: one immutable file for each kernel and signature, named by a hash of its inputs.

numba's own cache is read only if it is writable, depends on the installation's path, and has an index file that
concurrent processes overwrite.
"""

import hashlib
import logging
import os
import pickle
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from influence.compilation.signatures import get_import_name
from influence.compilation.workers import start_workers

logger = logging.getLogger("influence")
LOCK_TIMEOUT_SECONDS = 30  # after this, a process compiles a kernel that another one is still compiling
_TOOL_VERSIONS = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)


def get_cache_directory() -> Path:
    """Return the directory of the compiled kernels. It may not exist."""
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "influence").absolute()


@cache
def hash_source(path: Path) -> str | None:
    """Return the SHA-256 of a source file as it was when first requested, or None if it cannot be read."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _describe_type(argument_type: Any) -> Any:
    """Return a numba type's name, with the modules and field names of NamedTuples, which the name omits."""
    if not isinstance(argument_type, numba.types.BaseNamedTuple | numba.types.BaseAnonymousTuple):
        return str(argument_type)
    tuple_class = getattr(argument_type, "instance_class", tuple)
    fields = getattr(argument_type, "fields", ())
    return tuple_class.__module__, tuple_class.__qualname__, fields, [_describe_type(item) for item in argument_type]


@cache
def _log_write_failure(directory: Path, reason: str | None) -> None:
    logger.info("cannot cache compiled kernels in %s (%s), so each process compiles them again", directory, reason)


def _is_trusted(path: Path, owner_id: int) -> bool:
    """Return False if another user than root owns the entry, and any user could have created a directory above it."""
    if sys.platform == "win32" or owner_id in (0, os.geteuid()):
        return True
    return not any(directory.stat().st_mode & stat.S_IWOTH for directory in (*path.parents, *path.resolve().parents))


def _read_entry(path: Path) -> bytes | None:
    """Return the payload of an entry, or None if the file is unreadable, untrusted or unlike its leading checksum."""
    try:
        with path.open("rb") as file:
            if not _is_trusted(path, os.fstat(file.fileno()).st_uid):
                return None
            contents = file.read()
    except OSError:
        return None
    checksum_size = hashlib.sha256().digest_size
    payload = contents[checksum_size:]
    return payload if hashlib.sha256(payload).digest() == contents[:checksum_size] else None


def _write_entry(path: Path, compiled: CompileResult) -> None:
    """Write an entry atomically, with the permissions that the umask allows."""
    payload = dumps(compiled._replace(type_annotation=None)._reduce())
    temporary_path = path.with_name(f".{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


class KernelCache(NullCache):
    """One kernel's cache entries. A missing or damaged entry is a miss, and a failed write is only logged."""

    def __init__(self, function: Any, source_hashes: list[str | None]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._import_name = get_import_name(function)
        closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
        self._key = (source_hashes, function.__qualname__, function.__code__.co_firstlineno, closure_values)

    def _get_path(self, argument_types: Any, codegen: Any) -> Path:
        target = (codegen.magic_tuple(), int(numba.config.OPT), numba.config.BOUNDSCHECK)
        key = (self._key, _TOOL_VERSIONS, target, [_describe_type(item) for item in argument_types])
        return get_cache_directory() / f"{self._name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.nbc"

    def load_overload(self, argument_types: Any, target_context: Any) -> CompileResult | None:
        target_context.refresh()
        payload = _read_entry(self._get_path(argument_types, target_context.codegen()))
        return CompileResult._rebuild(target_context, *pickle.loads(payload)) if payload else None

    def save_overload(self, argument_types: Any, compiled: CompileResult) -> None:
        if compiled.library.has_dynamic_globals:  # addresses that are valid only in this process
            return
        path = self._get_path(argument_types, compiled.codegen)
        try:
            _write_entry(path, compiled)
        except OSError as error:
            _log_write_failure(path.parent, error.strerror)

    def require_entry(self, compiled: CompileResult) -> None:
        """Raise `OSError` unless the entry of `compiled` is in the cache directory."""
        path = self._get_path(compiled.signature.args, compiled.codegen)
        if not _read_entry(path):
            raise OSError(f"cannot write {path}: free some space, or set NUMBA_CACHE_DIR before starting Python")

    @contextmanager
    def lock_missing_entry(self, argument_types: Any, codegen: Any) -> Iterator[None]:
        """If an entry is missing from a writable cache, start the workers, and keep other processes from compiling it.

        The lock only saves work, so the block also runs without it.
        """
        path = self._get_path(argument_types, codegen)
        with ExitStack() as stack:
            with suppress(OSError):  # includes `filelock.Timeout`
                if not path.exists():
                    from filelock import FileLock

                    path.parent.mkdir(parents=True, exist_ok=True)
                    lock_path = path.with_suffix(".lock")
                    stack.enter_context(FileLock(lock_path, LOCK_TIMEOUT_SECONDS, fallback_to_soft=False))
                    stack.callback(_remove_lock_file, lock_path)
                    start_workers(self._import_name)
            yield
