"""Read and write user embedding vectors. The file suffix selects the format: a table, word2vec text or numpy .npz."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from influence.errors import InputError, OptionError, TableError
from influence.io.atomic import write_file_atomically
from influence.io.cells import (
    RowBatch,
    cast_ids_to_text,
    parse_floats_strict,
    parse_required_ids,
    reject_cells,
    validate_ids,
)
from influence.io.columns import ColumnResolver, FieldIndices
from influence.io.database_url import is_url
from influence.io.files import open_file
from influence.io.frames import read_frame_batches
from influence.io.ids import IdColumn
from influence.io.output import TABLE_SUFFIXES, write_table
from influence.io.paths import is_stream
from influence.io.serialization import load_arrays, save_arrays
from influence.io.text import read_text_batches
from influence.preprocessing.word2vec import read_word2vec, validate_word2vec_ids, write_word2vec
from influence.runtime import reject_forked_process

WORD2VEC_SUFFIXES = (".txt", ".vec", ".emb")
VECTOR_SUFFIXES = (*TABLE_SUFFIXES, *WORD2VEC_SUFFIXES, ".npz")
ID_NAMES = ("user", "user_id", "id", "node", "node_id")  # accepted names of the id column, in order of preference
INDEX_NAMES = ("index", "__index_level_0__", "unnamed: 0", "")  # names that pandas gives to an unnamed index
BLOCK_VALUES = 1 << 21  # numbers written at a time


def validate_vector_output(path: str | Path, ids: pl.Series | None = None) -> None:
    """Raise `OptionError` if `path` has no known suffix or its format cannot hold `ids`. Call it before long work."""
    suffix = _get_suffix(path)
    if is_url(path):
        raise OptionError("vectors cannot be written to a URL: give a file as `out`")
    if suffix is None and not is_stream(Path(path)):
        raise OptionError(f"{path} does not name a format for vectors: end it in one of {', '.join(VECTOR_SUFFIXES)}")
    if suffix in WORD2VEC_SUFFIXES and ids is not None:
        validate_word2vec_ids(path, ids)


def write_vectors(path: str | Path, ids: pl.Series, vectors: np.ndarray) -> None:
    """Write string ids and float32 [ids, dim] atomically. A table has the columns `user, v0, v1, ...`."""
    validate_vector_output(path, ids)
    suffix = _get_suffix(path)
    if suffix == ".npz":
        save_arrays(path, {"ids": ids.to_numpy().astype(str), "vectors": vectors})
    elif suffix in WORD2VEC_SUFFIXES:
        with write_file_atomically(path) as temporary_path:
            write_word2vec(temporary_path, ids, vectors)
    else:
        write_table(_iterate_frames(ids, vectors), path)


def _iterate_frames(ids: pl.Series, vectors: np.ndarray) -> Iterator[pl.DataFrame]:
    """Yield the output table in frames of about `BLOCK_VALUES` numbers."""
    rows_per_frame = BLOCK_VALUES // vectors.shape[1] + 1
    for start in range(0, len(ids), rows_per_frame):
        stop = start + rows_per_frame
        yield _build_frame(ids[start:stop], vectors[start:stop])


def _build_frame(ids: pl.Series, vectors: np.ndarray) -> pl.DataFrame:
    frame = pl.from_numpy(vectors, _list_column_names(vectors.shape[1]), orient="row")
    return frame.insert_column(0, ids.rename("user"))


def _list_column_names(dim: int) -> list[str]:
    return [f"v{index}" for index in range(dim)]


def read_vectors(path: str | Path) -> tuple[pl.Series, np.ndarray]:
    """Read a file of vectors. A file with an unknown suffix is read as word2vec text.

    Returns:
        The unique ids as strings, and finite float32 [ids, dim], in file order.

    Raises:
        TableError: The file is missing, empty or malformed, repeats an id or holds a non-finite value.
    """
    reject_forked_process()
    if is_url(path):
        raise TableError("vectors cannot be read from a URL: give a file, such as `influence embed` writes")
    suffix = _get_suffix(path)
    path = Path(path).expanduser()
    name = str(path)
    if not path.is_file():
        raise TableError(f"{path} is not a file: give one file of vectors, such as `influence embed` writes")
    if suffix == ".npz":
        return _read_npz(path)
    if suffix == ".parquet":
        return _parse_batches(_read_parquet_batches(path), name)
    if suffix in TABLE_SUFFIXES:
        with open_file(path) as file:
            return _parse_batches(read_text_batches(file.decode(), name, VectorColumnResolver(name)), name)
    ids, vectors = read_word2vec(path)
    if not len(ids):
        raise _build_empty_error(name)
    return ids, vectors


def validate_vectors(ids: Any, vectors: Any, name: str) -> tuple[pl.Series, np.ndarray]:
    """Validate and convert in-memory ids and vectors as `read_vectors` does. Error messages refer to them as `name`."""
    try:
        ids = ids if isinstance(ids, pl.Series) else pl.Series(np.asarray(ids).tolist())
        vectors = np.asarray(vectors)
    except (TypeError, ValueError, OverflowError):
        raise TableError(f"{name} does not hold ids of one type and vectors of one length: convert them") from None
    if vectors.ndim != 2 or len(vectors) != len(ids) or vectors.dtype.kind not in "fiu":
        raise TableError(
            f"{name} has {len(ids):,} ids, and vectors of shape {vectors.shape} and type {vectors.dtype}: "
            "give a row of numbers for each id"
        )
    if not vectors.size:
        raise _build_empty_error(name)
    batch = RowBatch(_build_frame(ids, vectors), f"{name}, row", range(1, len(ids) + 1))
    return _parse_batches([batch], name)


def _get_suffix(path: str | Path) -> str | None:
    return next((suffix for suffix in VECTOR_SUFFIXES if str(path).lower().endswith(suffix)), None)


def _build_empty_error(name: str) -> TableError:
    return TableError(f"{name} holds no vectors: give at least one id with its numbers")


def _read_npz(path: Path) -> tuple[pl.Series, np.ndarray]:
    hint = "save two arrays, `ids` of text or integers and `vectors` of numbers"
    try:
        arrays = load_arrays(path)
    except InputError as error:
        raise TableError(f"{error}, or {hint}") from None
    except zlib.error as error:
        raise TableError(f"{path} is damaged ({error}): restore the file") from None
    if not {"ids", "vectors"} <= arrays.keys():
        raise TableError(f"{path} holds {', '.join(list(arrays)[:12]) or 'nothing'}: {hint}")
    return validate_vectors(arrays["ids"], arrays["vectors"], str(path))


class VectorColumnResolver(ColumnResolver):
    """Maps the header of a vector table, called `name` in errors, to the field `user` and one field per dimension."""

    def __init__(self, name: str) -> None:
        super().__init__("users", None)
        self.name = name

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row names an id column and at least one other column, and holds no decimal number."""
        columns = [cell.casefold() for cell in cells]
        value_columns = [column for column in columns if column not in ID_NAMES + INDEX_NAMES]
        has_named_ids = any(column and column in ID_NAMES + INDEX_NAMES for column in columns)
        has_unnamed_index = columns[:1] == [""] and all(columns[1:])
        has_decimal = any(re.fullmatch(r"-?\d*[.,]\d+(e.\d+)?", column) for column in value_columns)
        return (has_named_ids or has_unnamed_index) and bool(value_columns) and not has_decimal

    def match_header(self, header: Sequence[object]) -> FieldIndices:
        """Raise `TableError`: this is called only for a file without a header, and vector tables require one."""
        raise TableError(
            f"{self.name} has no header with a column of ids named user: add one, such as user,v0,v1, or rename that "
            f"column. If it is word2vec's text, end its name in {WORD2VEC_SUFFIXES[0]}"
        )

    def build_missing_column_error(self, header: Sequence[object], name: str) -> TableError:
        preview = ", ".join(str(cell)[:40] for cell in header[:12])
        return TableError(f"{name} has no column of ids (it has: {preview}): add one, or rename it to user")

    def find_id_column(self, header: Sequence[object]) -> int:
        """Return the index of the id column, or raise `TableError`."""
        columns = [str(cell).strip().casefold() for cell in header]
        for candidate in ID_NAMES + INDEX_NAMES:
            if candidate in columns:
                return columns.index(candidate)
        raise self.build_missing_column_error(header, self.name)

    def resolve_fields(self, header: Sequence[object], name: str) -> FieldIndices:
        """Map `user` and each dimension to its column index. A pandas index is ignored if there is an id column."""
        columns = [str(cell).strip().casefold() for cell in header]
        id_index = self.find_id_column(header)
        duplicates = [column for column, count in Counter(columns).items() if column and count > 1]
        if duplicates:
            raise TableError(f"{name} has two columns named {duplicates[0]!r}: rename or remove one")
        if "" in columns[1:]:
            unnamed_index = columns.index("", 1)
            if any(columns[unnamed_index:]):  # trailing unnamed columns are ignored
                raise TableError(f"{name} has no name for column {unnamed_index + 1}: name or remove it")
        indices = {
            column: index for index, column in enumerate(columns) if index != id_index and column not in INDEX_NAMES
        }
        if not indices:
            raise _build_empty_error(name)
        return {"user": [id_index]} | {column: [indices[column]] for column in _sort_dimensions(list(indices), name)}


def _sort_dimensions(columns: list[str], name: str) -> list[str]:
    """Sort numbered columns such as v0, v1, ... by number, or keep the order if no column is numbered.

    Any other column next to numbered ones is rejected, because it is probably a label or an id.
    """
    prefixes = {column: match[1] for column in columns if (match := re.fullmatch(r"(\D*)\d{1,9}", column))}
    if not prefixes:
        return columns
    prefix, _ = Counter(prefixes.values()).most_common(1)[0]
    unexpected_columns = [column for column in columns if prefixes.get(column) != prefix]
    if unexpected_columns:
        raise TableError(
            f"{name} has the column {unexpected_columns[0][:40]!r} beside its numbered ones: remove it, or rename it "
            "to user if it holds the ids"
        )
    return sorted(columns, key=lambda column: int(column.removeprefix(prefix)))


def _read_parquet_batches(path: Path) -> Iterator[RowBatch]:
    """Read a Parquet file. If it has a list column, that holds the vectors, and other non-id columns are ignored."""
    name = str(path)
    resolver = VectorColumnResolver(name)
    try:
        frame = pl.read_parquet(path.absolute(), glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise TableError(f"{path} cannot be read as Parquet ({cause}): export it again, or rename it") from None
    if not len(frame):
        raise _build_empty_error(name)
    nested_columns = [column for column in frame if column.dtype.is_nested()]
    if nested_columns:
        dtype = nested_columns[0].dtype
        if len(nested_columns) > 1 or not isinstance(dtype, pl.List | pl.Array) or not dtype.inner.is_numeric():
            preview = ", ".join(f"{column.name} ({column.dtype})" for column in nested_columns[:3])
            raise TableError(f"{name} has {preview}: give one column of lists of numbers, or a column for each number")
        ids = frame[:, resolver.find_id_column(frame.columns)].rename("user")
        with RowBatch(frame, f"{name}, row", range(1, len(frame) + 1)).locate_errors():
            frame = _expand_lists(nested_columns[0]).insert_column(0, ids)
    return read_frame_batches(frame, name, resolver)


def _expand_lists(lists: pl.Series) -> pl.DataFrame:
    """Convert non-empty lists of equal length to one column per element."""
    lists = lists.cast(pl.List(pl.Float64))
    lengths = lists.list.len().fill_null(0)
    dim = lengths[0]
    reject_cells(lengths == 0, lists.list.first(), "is empty: fill it in or remove the row")
    reject_cells(lengths != dim, lengths.rename("the length"), f"is not the first row's {dim}: correct the row")
    return lists.list.to_array(dim).arr.to_struct(_list_column_names(dim)).struct.unnest()


def _parse_batches(batches: Iterable[RowBatch], name: str) -> tuple[pl.Series, np.ndarray]:
    """Validate and concatenate batches whose first column is `user`, and return the ids and the vectors."""
    id_column = IdColumn()
    vector_blocks = []
    row_numbers = []
    location = name
    for batch in batches:
        if len(batch.frame):
            with batch.locate_errors() as frame:
                id_column.append_ids(cast_ids_to_text(parse_required_ids(frame["user"])))
                columns = [_parse_finite_floats(cells, batch.decimal_comma) for cells in frame[:, 1:]]
                vector_blocks.append(np.column_stack(columns))
                del columns  # a second copy of the block
            location = batch.location
            row_numbers.append(np.asarray(batch.row_numbers))
    if not vector_blocks:
        raise _build_empty_error(name)
    unique_ids = id_column.get_unique_ids()
    validate_ids(unique_ids, name)
    ids = unique_ids.gather(id_column.map_to_indices(np.arange(len(unique_ids)))).rename("user")
    with RowBatch(ids.to_frame(), location, np.concatenate(row_numbers)).locate_errors():
        reject_cells(~ids.is_first_distinct(), ids, "repeats an earlier id: keep one row for each user")
    return ids.rename("id"), np.concatenate(vector_blocks)


def _parse_finite_floats(cells: pl.Series, decimal_comma: bool) -> np.ndarray:
    """Parse a column as float32, and reject empty, non-numeric and non-finite cells."""
    cells = cells.rename(f"column {cells.name}")
    cause = "is not a number: give the ids in a column named user, and one number per cell in the others"
    values = parse_floats_strict(cells, decimal_comma, cause).cast(pl.Float32).to_numpy()
    reject_cells(~np.isfinite(values), cells, "is empty or not a finite number: correct it or remove the row")
    return values
