"""The output directory of `reproduce`: cached run results, the generated tables, and a manifest.

The manifest records each data set's fingerprint, so that results on different data are never mixed, and the hash of
each generated file, so that a file that the user edited or added is never overwritten.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from influence.errors import StorageError
from influence.experiments.dataset_study import hash_metadata
from influence.io.atomic import write_file_atomically
from influence.io.serialization import read_json, write_json

MANIFEST_FILE = "influence-reproduction.json"
FORMAT_VERSION = 1


class ResultStore:
    """Any worker may save a result. Only the leader (rank 0) registers data sets and writes outputs."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest_path = directory / MANIFEST_FILE
        self.cache_directory = directory / "stages"

    def validate_outputs(self, file_names: Iterable[str]) -> dict[str, Any]:
        """Return the manifest, or raise `StorageError` if writing `file_names` could destroy a user's files."""
        if not self.manifest_path.exists():
            has_visible_files = any(not entry.name.startswith(".") for entry in self.directory.glob("*"))
            if self.directory.is_file() or has_visible_files:
                raise StorageError(
                    f"{self.directory} is not empty and is not an influence reproduction: choose another `out`"
                )
            return {"format": FORMAT_VERSION, "data": {}, "files": {}}
        manifest = read_json(self.manifest_path)
        match manifest:
            case {"format": int(version), "data": dict(), "files": dict(known_hashes)} if version <= FORMAT_VERSION:
                pass
            case _:
                raise StorageError(f"{self.manifest_path} was altered or is of a newer format: choose another `out`")
        for name in file_names:
            path = self.directory / name
            if path.exists() and not (path.is_file() and _hash_bytes(path.read_bytes()) in known_hashes.get(name, [])):
                raise StorageError(f"{path} is not as reproduce wrote it, and would be lost: move it, or change `out`")
        return manifest

    def register_datasets(self, fingerprints: Mapping[str, dict[str, str]]) -> None:
        """Record each data set's fingerprint by name, or raise `StorageError` if it differs from the recorded one."""
        manifest = self.validate_outputs([])
        for name, current in fingerprints.items():
            recorded = manifest["data"].setdefault(name, current)
            if recorded != current:
                tables = [table for table in current if table != "instances" and current[table] != recorded.get(table)]
                changed_part = tables[0] if tables else "instances or split"
                raise StorageError(
                    f"{self.directory} holds runs on {name}, whose {changed_part} have changed since, and one table "
                    "cannot mix the two: restore that, or choose another `out`"
                )
        write_json(self.manifest_path, manifest)

    def load_result(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """Return the metrics of the run with this identity (its data and options), or None if it has not finished."""
        path = self._get_result_path(identity)
        if not path.exists():
            return None
        match read_json(path):
            case {"identity": stored_identity, "figures": dict(metrics)} if stored_identity == identity:
                return metrics
        raise StorageError(f"{path} is a run with other data, split or options than its name says: delete it")

    def save_result(self, identity: dict[str, Any], result: dict[str, Any]) -> None:
        write_json(self._get_result_path(identity), result | {"identity": identity})

    def write_outputs(self, files: Mapping[str, bytes]) -> None:
        """Write `files`. Meanwhile the manifest lists both the old and the new hashes, so an interruption is safe."""
        manifest = self.validate_outputs(files)
        for name, content in files.items():
            manifest["files"].setdefault(name, []).append(_hash_bytes(content))
        write_json(self.manifest_path, manifest)
        for name, content in files.items():
            with write_file_atomically(self.directory / name) as temporary_path:
                temporary_path.write_bytes(content)
            manifest["files"][name] = [_hash_bytes(content)]
        write_json(self.manifest_path, manifest)

    def _get_result_path(self, identity: dict[str, Any]) -> Path:
        return self.directory / "results" / f"{hash_metadata(identity)}.json"


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
