"""JSON and .npz files, written atomically and read without unpickling."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from influence.errors import StorageError
from influence.io.atomic import write_file_atomically


def read_json(path: str | Path) -> Any:
    """Return the value in a JSON file, or raise `StorageError` if the file is missing or malformed."""
    try:
        return json.loads(Path(path).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise StorageError(f"{path} cannot be read as JSON ({error}): restore the file") from None


def write_json(path: str | Path, value: Any) -> None:
    """Write JSON atomically. numpy's scalars and arrays become numbers and lists, and paths become strings."""
    text = json.dumps(value, indent=1, default=_convert_to_json)
    with write_file_atomically(path) as temporary:
        temporary.write_text(text + "\n")


def save_arrays(path: str | Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write named arrays atomically in the .npz format, under exactly this file name."""
    with write_file_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def load_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file by name, or raise `StorageError` if it is missing, malformed or pickled."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(f"{path} cannot be read as plain arrays ({error}): restore the file") from None


def _convert_to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
