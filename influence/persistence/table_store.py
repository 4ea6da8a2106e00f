"""Save indexed `Tables` as a directory of plain files, and load them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from influence.data.attributes import AttributeTable
from influence.data.graph import Graph
from influence.data.tables import ENTITIES, Tables
from influence.data.vocabulary import Vocabulary
from influence.io.output import write_table
from influence.io.serialization import load_arrays, read_json, save_arrays, write_json
from influence.persistence import serializers
from influence.persistence.migrations.datasets import migrate_tables
from influence.persistence.serializers import Arrays


def save_tables(tables: Tables, directory: str | Path) -> None:
    """Write the tables' files. The caller makes the write atomic.

    Args:
        tables: The tables to save.
        directory: The output directory, which is created if it does not exist. It must hold no other tables.
    """
    tables = tables.compact()
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    metadata: dict[str, Any] = {
        "undirected": tables.graph.undirected,
        "relations": tables.graph.relations,
        "clock": serializers.serialize_time_encoding(tables.time_encoding),
        "names": tables.source_names,
        "id_types": tables.id_types,
        "columns": tables.column_mapping,
        "repeats": tables.repeats,
    }
    _write_array_group(directory, "log", serializers.serialize_log(tables.log))
    _write_array_group(directory, "followees", serializers.serialize_adjacency(tables.graph.followees))
    if not tables.graph.undirected:
        _write_array_group(directory, "followers", serializers.serialize_adjacency(tables.graph.followers))
    if tables.activity is not None:
        _write_array_group(directory, "activity", serializers.serialize_activity(tables.activity))
        metadata["kinds"] = tables.activity.action_types
        metadata["adopting"] = tables.activity.adoption_types
    for side in ENTITIES:
        write_table([tables.get_vocabulary(side).ids.to_frame("id")], directory / f"{side}s.parquet")
        attributes = tables.get_attributes(side)
        if attributes is not None:
            save_arrays(directory / f"{side}_rows.npz", serializers.serialize_attributes(attributes))
            if attributes.frame.width:
                write_table([attributes.frame], directory / f"{side}_rows.parquet")
    metadata["fingerprint"] = tables.fingerprint
    write_json(directory / "tables.json", metadata)


def load_tables(directory: str | Path) -> Tables:
    """Read tables of the current format or an earlier one.

    Args:
        directory: The directory that `save_tables` wrote. The caller verifies that it is complete.

    Returns:
        The tables. Their large arrays are memory-mapped, and paged in on use.

    Raises:
        InputError: If tables.json or an .npz file is malformed.
    """
    directory = Path(directory)
    metadata = read_json(directory / "tables.json")
    array_groups = _read_array_groups(directory)
    frames = {path.stem: pl.read_parquet(path.read_bytes()) for path in directory.glob("[!.]*.parquet")}
    migrate_tables(metadata, array_groups, frames)

    followees = serializers.deserialize_adjacency(array_groups["followees"])
    followers = followees if metadata["undirected"] else serializers.deserialize_adjacency(array_groups["followers"])
    activity = None
    if "kinds" in metadata:
        activity = serializers.deserialize_activity(array_groups["activity"], metadata["kinds"], metadata["adopting"])
    tables = Tables(
        users=Vocabulary(frames["users"]["id"]),
        items=Vocabulary(frames["items"]["id"]),
        graph=Graph(followees=followees, followers=followers, relations=tuple(metadata["relations"])),
        log=serializers.deserialize_log(array_groups["log"]),
        time_encoding=serializers.deserialize_time_encoding(metadata["clock"]),
        user_attributes=_build_attributes(array_groups, frames, "user_rows"),
        source_names=metadata["names"],
        id_types=metadata["id_types"],
        column_mapping=metadata["columns"],
        item_attributes=_build_attributes(array_groups, frames, "item_rows"),
        activity=activity,
        repeats=metadata["repeats"],
    )
    # Fill the cached property, because computing it would page in every array.
    object.__setattr__(tables, Tables.fingerprint.func.__name__, metadata["fingerprint"])  # type: ignore[attr-defined]
    return tables


def _write_array_group(directory: Path, group: str, arrays: Arrays) -> None:
    """Write each array to its own GROUP.KEY.npy, so that it can be memory-mapped."""
    for key, array in arrays.items():
        np.save(directory / f"{group}.{key}.npy", array, allow_pickle=False)


def _read_array_groups(directory: Path) -> dict[str, Arrays]:
    """Return the arrays of each GROUP.npz and GROUP.KEY.npy by group and key. Hidden files are ignored."""
    groups: dict[str, Arrays] = defaultdict(dict)
    for path in directory.glob("[!.]*.npz"):
        groups[path.stem] = load_arrays(path)
    for path in directory.glob("[!.]*.npy"):
        group, _, key = path.stem.partition(".")
        # A copy-on-write map is writable, so it has the array type that the kernels are compiled for.
        groups[group][key] = np.asarray(np.load(path, mmap_mode="c", allow_pickle=False))
    return dict(groups)


def _build_attributes(
    array_groups: dict[str, Arrays], frames: dict[str, pl.DataFrame], name: str
) -> AttributeTable | None:
    """Return the users or items table that is stored under `name`, or None if there is none."""
    if name not in array_groups:
        return None
    return serializers.deserialize_attributes(array_groups[name], frames.get(name, pl.DataFrame()))
