"""Resolution of input and output paths, and the check that an output overlaps no input."""

import glob
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from influence.errors import OptionError, StorageError
from influence.io.database_url import DatabaseTable, is_url, parse_database_url
from influence.options import is_custom_model


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path with `~`, symbolic links and `..` resolved. No component needs to exist."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_glob(path: Path) -> bool:
    """Return whether `path` is a glob pattern: it has a wildcard, and no file has that name."""
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def expand_glob(path: Path) -> tuple[Path, list[Path]]:
    """Return the directory before the first wildcard of `path` and the matches, or else `path` and `[path]`."""
    if not is_glob(path):
        return path, [path]
    root = next(parent for parent in path.parents if not is_glob(parent))
    return root, [root / match for match in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]


def resolve_input_paths(*sources: Any) -> tuple[Path, ...]:
    """Return the resolved files and directories of sources that are paths, glob patterns or database files."""
    paths = []
    for source in sources:
        if database := parse_database_url(source):
            paths += [database.path] if database.path else []
        elif isinstance(source, str | os.PathLike):
            paths += expand_glob(Path(os.path.expanduser(source)))[1]
    return tuple(map(resolve_path, paths))


def resolve_table_output(out: Any, *inputs: Any) -> Path | DatabaseTable:
    """Resolve an output table as `resolve_output_path` does. It may also be a table in a database that is read."""
    database = parse_database_url(out)
    if database is None:
        return resolve_output_path(out, *inputs)
    if any(database.is_same_table(parse_database_url(source)) for source in inputs):
        raise StorageError(f"{database} is also an input, which would be lost: choose another `out`")
    if database.path:
        other_paths = set(resolve_input_paths(*inputs)) - {resolve_path(database.path)}
        resolve_output_path(database.path, *other_paths)
    return database


def resolve_output_path(out: str | os.PathLike[str], *inputs: Any) -> Path:
    """Resolve an output path and check it against the inputs. The caller must write to the returned path.

    Args:
        out: The output file or directory, as the user gave it.
        inputs: Everything that the operation reads. Values that are not paths are skipped.

    Returns:
        The resolved path. A pipe or device keeps its name. So does a symbolic link whose file extension differs from
        its target's, because the extension selects the output format.

    Raises:
        OptionError: If `out` is not a path.
        StorageError: If `out` is an input, contains an input or is inside one.
    """
    if is_url(out):
        raise OptionError("`out` is a URL, which only the lists of predict, adopters and influencers take: give a path")
    if not isinstance(out, str | os.PathLike):
        raise OptionError(f"`out` is {out!r:.60}: give a path")
    requested = Path(os.path.expanduser(out))
    if is_stream(requested):
        return requested
    target = resolve_path(requested)
    unresolved_name = resolve_path(requested.parent) / requested.name
    written_ids = _get_file_ids([target, *target.rglob("*")])
    ancestor_ids = _get_file_ids([*target.parents, *_list_link_ancestors(unresolved_name)])
    for source in resolve_input_paths(*inputs):
        source_ids = _get_file_ids([source, *source.rglob("*")])
        if source_ids & written_ids:
            raise StorageError(
                f"{out} is also an input or contains one ({source}), which would be lost: choose another `out`"
            )
        if source_ids & ancestor_ids:
            raise StorageError(f"{out} is inside the input {source}, and would change it: choose another `out`")
    if requested.suffix and requested.suffixes != target.suffixes:
        return unresolved_name
    return target


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, which can be written to but must not be replaced."""
    return path.is_fifo() or path.is_char_device() or path == Path("/dev/stdout")


def find_model_file(model: Any) -> Path | None:
    """Return the source file of a `module:Class` model without importing it, or None for any other value."""
    if not isinstance(model, str) or not is_custom_model(model):
        return None
    module_name = model.partition(":")[0]
    if imported_file := getattr(sys.modules.get(module_name), "__file__", None):
        return Path(imported_file)
    for directory in (*sys.path, os.getcwd()):
        stem = Path(directory, *module_name.split("."))
        for candidate in (stem / "__init__.py", Path(f"{stem}.py")):
            if os.path.isfile(candidate):
                return candidate
    return None


def _list_link_ancestors(path: Path) -> list[Path]:
    """Return the directories that contain `path` if it is a symbolic link: writing through it changes them too."""
    return list(path.parents) if path.is_symlink() else []


def _get_file_ids(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Return the device and inode of each existing path, which identify a file under any link."""
    file_ids = set()
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            continue
        file_ids.add((status.st_dev, status.st_ino))
    return file_ids
