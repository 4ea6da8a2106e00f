"""Normalization and validation of the arguments that name ids: `user`, `item` and `exclude`."""

import os
import re
from collections.abc import Iterable
from typing import Any

import polars as pl

from influence.data.vocabulary import Vocabulary
from influence.errors import OptionError
from influence.io.cells import CellError, cast_ids_to_text
from influence.io.database_url import DATABASE_SCHEME_PATTERN, DatabaseTable
from influence.io.sources import TableSource

Ids = Any  # one id, or any collection of ids
TABLE_FILE_PATTERN = re.compile(
    r"\.(csv|tsv|txt|parquet|parq|pq|jsonl|ndjson|json|xls[xmb]?|ods)(\.(gz|bz2|xz|zip))?$", re.I
)
ID_LIST_REMEDY = (
    "give each id as its own `{keyword}` value, or give predict a file of ids as `eligible_{keyword}s` or one of pairs "
    "as `queries`"
)


def parse_ids(value: Ids, keyword: str, vocabulary: Vocabulary) -> list[str] | None:
    """Convert one id or a collection of ids to the strings that the table readers produce.

    Args:
        value: The argument's value, or None if it was not given.
        keyword: The argument's name, for error messages.
        vocabulary: The ids in the tables. Other ids are accepted as new, unless they look like file names.

    Returns:
        The ids, or None if `value` is None.

    Raises:
        OptionError: If there is no id, an id is not a string or an integer, or an unknown id looks like a file name.
    """
    if value is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    remedy = ID_LIST_REMEDY.format(keyword=keyword)
    if any(isinstance(entry, os.PathLike) for entry in entries):
        raise OptionError(f"`{keyword}` takes ids, not the path of a file: {remedy}")
    try:
        ids = [
            entry if isinstance(entry, str) else cast_ids_to_text(pl.Series(keyword, [entry])).item()
            for entry in entries
        ]
    except (CellError, TypeError):
        ids = []
    if not ids or not all(ids):
        raise OptionError(f"`{keyword}` is {value!r:.60}: give one id or a list of them, as text or whole numbers")
    _validate_not_file_names(ids, keyword, vocabulary, remedy)
    return ids


def split_table_sources(value: TableSource) -> list[TableSource]:
    """Return the tables that an argument such as `exclude` stands for.

    A collection that contains a `Path`, a database URL or a frame is a collection of tables, in which a string is a
    path. Any other value is one table, so a list of other strings is a list of ids.
    """
    if value is None:
        return []
    if isinstance(value, list | tuple | set) and any(map(_is_path_or_frame, value)):
        return list(value)
    return [value]


def validate_excluded_ids(source: TableSource, keyword: str, vocabulary: Vocabulary) -> None:
    """Raise `OptionError` if `source` is a collection of ids in which an unknown id looks like a file name."""
    if isinstance(source, list | tuple | set):
        ids = [entry for entry in source if isinstance(entry, str)]
        _validate_not_file_names(ids, keyword, vocabulary, "give a list of pathlib.Path objects for several files")


def _is_path_or_frame(value: Any) -> bool:
    if isinstance(value, str):
        return bool(DATABASE_SCHEME_PATTERN.match(value))
    return isinstance(value, os.PathLike | DatabaseTable | pl.DataFrame | pl.LazyFrame) or hasattr(value, "columns")


def _validate_not_file_names(ids: list[str], keyword: str, vocabulary: Vocabulary, remedy: str) -> None:
    id_series = pl.Series(ids, dtype=pl.String)
    for unknown_id in id_series.filter(vocabulary.get_indices(id_series) < 0):
        if TABLE_FILE_PATTERN.search(unknown_id) or os.path.isfile(os.path.expanduser(unknown_id)):
            raise OptionError(
                f"`{keyword}` has the value {unknown_id!r}, which looks like a file name and is not an id in the "
                f"tables: {remedy}"
            )
