"""Sealed directories: directories with a seal file that lists their kind, format version and each file's checksum.

The seal detects damage, and distinguishes a directory that this package wrote, which may be replaced, from any other.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from influence.errors import StorageError
from influence.io.atomic import find_writable_parent, read_directory, write_directory_atomically
from influence.io.paths import resolve_path
from influence.io.serialization import read_json, write_json

Result = TypeVar("Result")
SEAL_FILE_NAME = "influence.json"
DESKTOP_METADATA_FILE_NAMES = {".DS_Store", "Thumbs.db"}


class DamagedSealError(StorageError):
    """The seal file exists but cannot be parsed."""


@contextmanager
def write_sealed_directory(
    path: str | Path, kind: str, format_version: int = 1, known_file_names: Collection[str] = ()
) -> Iterator[Path]:
    """Yield an empty temporary directory, which is sealed and atomically replaces `path` if the block succeeds.

    Args:
        path: The directory to create or replace.
        kind: What the directory contains, such as "run".
        format_version: The format version to record in the seal.
        known_file_names: See `validate_output_directory`.

    Raises:
        StorageError: If `validate_output_directory` rejects `path`.
    """
    target = resolve_path(path)
    with write_directory_atomically(
        target, lambda: validate_output_directory(target, kind, known_file_names)
    ) as directory:
        yield directory
        files = {name: _describe_file(directory / name) for name in _list_files(directory) if name != SEAL_FILE_NAME}
        write_json(directory / SEAL_FILE_NAME, {"kind": kind, "format": format_version, "files": files})


def read_sealed_directory(
    path: str | Path, kind: str, max_format_version: int, read: Callable[[Path, int], Result]
) -> Result:
    """Verify a sealed directory and deserialize one version of it, even while another process replaces it.

    Args:
        path: The directory. `~` and symbolic links are resolved.
        kind: What the directory must contain, such as "run".
        max_format_version: The newest format version that `read` supports.
        read: Takes the verified directory and its format version. It may be called several times, and must have read,
            opened or memory-mapped every file that its result uses before it returns.

    Returns:
        The result of `read`.

    Raises:
        StorageError: If the directory is missing, damaged, of another kind or of a newer format.
    """

    def verify_and_read(directory: Path) -> Result:
        seal = _read_seal(directory, kind)
        if seal["format"] > max_format_version:
            raise StorageError(
                f"{path} is a {kind} of format {seal['format']}, newer than this release reads "
                f"({max_format_version}): upgrade social-influence"
            )
        for name, expected in seal["files"].items():
            if damage := _describe_damage(directory / name, expected):
                raise StorageError(f"{path} is damaged, as {name} {damage}: copy the {kind} again or make it again")
        return read(directory, seal["format"])

    return read_directory(path, verify_and_read)


def validate_output_directory(path: str | Path, kind: str, known_file_names: Collection[str] = ()) -> None:
    """Check that `path` is missing, empty, or contains only the files of an earlier sealed directory of this kind.

    Args:
        path: The directory that is to be created or replaced.
        kind: What the directory will contain, such as "run".
        known_file_names: Every file name that a directory of this kind can contain. A directory whose seal is damaged
            may be replaced if it contains no other file.

    Raises:
        StorageError: If `path` is not writable, or replacing it would delete any other file.
    """
    target = resolve_path(path)
    find_writable_parent(target)
    if os.path.ismount(target) or target == Path.cwd():
        raise StorageError(f"{path} is the current directory or a mount point: give `out` a new directory inside it")
    if target.exists() and not target.is_dir():
        raise StorageError(f"{path} is a file, and a {kind} is a directory: choose another `out`")

    def validate_contents(directory: Path) -> None:
        names = {name for name in _list_files(directory) if Path(name).name not in DESKTOP_METADATA_FILE_NAMES}
        if not names:
            return
        names.discard(SEAL_FILE_NAME)
        try:
            sealed_names = _read_seal(directory, kind)["files"].keys()
        except StorageError as error:
            if isinstance(error, DamagedSealError) and names and names.issubset(known_file_names):
                return
            raise StorageError(f"{path} is not empty and is not an influence {kind}: choose another `out`") from None
        if unsealed_names := names - sealed_names:
            raise StorageError(
                f"{path} contains {min(unsealed_names)}, which is no part of the {kind} and would be lost: "
                "move it, or choose another `out`"
            )

    read_directory(target, validate_contents)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file as a hexadecimal string."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_seal(directory: Path, kind: str) -> dict[str, Any]:
    if not directory.exists():
        raise StorageError(f"{directory} does not exist: give the directory of a {kind}")
    if not (directory / SEAL_FILE_NAME).is_file():
        raise StorageError(
            f"{directory} is not an influence {kind}, as it has no {SEAL_FILE_NAME}: "
            "give the directory that `out` wrote"
        )
    try:
        seal = read_json(directory / SEAL_FILE_NAME)
    except StorageError as error:
        raise DamagedSealError(str(error)) from None
    match seal:
        case {"kind": str(actual_kind)} if actual_kind != kind:
            raise StorageError(f"{directory} is a {actual_kind}, not a {kind}: give the directory of a {kind}")
        case {"kind": str(), "format": int(), "files": dict(files)} if all(
            isinstance(entry, dict) and isinstance(entry.get("size"), int) for entry in files.values()
        ):
            return seal
    raise DamagedSealError(
        f"{directory} is damaged, as {SEAL_FILE_NAME} was altered: copy the {kind} again or make it again"
    )


def _describe_damage(path: Path, expected: dict[str, Any]) -> str | None:
    """Return how a file differs from its entry in the seal, or None if it matches."""
    if not path.is_file():
        return "is missing"
    size = path.stat().st_size
    if size < expected["size"]:
        return f"is truncated ({size:,} of {expected['size']:,} bytes)"
    return None if _describe_file(path) == expected else "was altered"


def _describe_file(path: Path) -> dict[str, Any]:
    return {"size": path.stat().st_size, "sha256": compute_file_digest(path)}


def _list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files and symbolic links below `directory`."""
    entries = (entry for entry in directory.rglob("*") if entry.is_symlink() or not entry.is_dir())
    return sorted(entry.relative_to(directory).as_posix() for entry in entries)
