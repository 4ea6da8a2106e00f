"""Read and write the word2vec text format: a header line `count dim`, then an id and `dim` numbers on each line."""

from pathlib import Path

import numpy as np
import polars as pl

from influence.errors import OptionError, TableError
from influence.runtime import reject_forked_process

BLOCK_CHARACTERS = 1 << 24  # parsed at a time, because the text is much larger than the vectors
FORMAT_HINT = "give a UTF-8 file in word2vec's text format: a line `count dim`, then `id number ...` on each line"


def read_word2vec(path: str | Path) -> tuple[pl.Series, np.ndarray]:
    """Read a UTF-8 file whose fields are separated by one space or tab. Blank lines are skipped.

    Returns:
        The ids as strings, and float32 [ids, dim], in file order.

    Raises:
        TableError: The file is unreadable or malformed, repeats an id or holds a non-finite value.
    """
    reject_forked_process()
    try:
        with open(path, encoding="utf-8-sig") as file:
            header = file.readline().split()
            if len(header) != 2 or not all(field.isdecimal() for field in header) or not int(header[1]):
                raise TableError(f"{path} does not start with the number of vectors and their length: {FORMAT_HINT}")
            declared_count = int(header[0])
            dim = int(header[1])
            line_number = 2
            blocks = [_parse_lines(path, [], line_number, dim)]  # sets the shapes if the file has no vectors
            while lines := file.readlines(BLOCK_CHARACTERS):
                blocks.append(_parse_lines(path, lines, line_number, dim))
                line_number += len(lines)
    except (OSError, UnicodeDecodeError) as error:
        raise TableError(f"{path} cannot be read ({error}): {FORMAT_HINT}") from None
    rows = pl.concat([block_rows for block_rows, _ in blocks])
    _reject_lines(path, rows, ~pl.col("id").is_first_distinct(), "repeats an earlier id")
    if len(rows) != declared_count:
        raise TableError(
            f"{path} declares {declared_count} vectors and holds {len(rows)}: copy it again, or correct line 1"
        )
    return rows["id"], np.concatenate([vectors for _, vectors in blocks])


def _parse_lines(
    path: str | Path, lines: list[str], first_line_number: int, dim: int
) -> tuple[pl.DataFrame, np.ndarray]:
    """Return a frame with the `line` number and `id` of each non-blank line, and the vectors as float32 [rows, dim]."""
    fields = pl.col("text").str.strip_chars(" \t\n").str.replace_all("\t", " ", literal=True).str.split(" ")
    rows = (
        pl.LazyFrame({"text": lines}, {"text": pl.String})
        .with_row_index("line", offset=first_line_number)
        .filter(pl.col("text").str.contains(r"\S"))
        .select("line", id=fields.list.first(), vector=fields.list.slice(1).cast(pl.List(pl.Float32), strict=False))
        .collect(engine="streaming")
    )
    has_wrong_length = pl.col("vector").list.len() != dim
    is_finite = pl.col("vector").list.eval(pl.element().is_finite().fill_null(False)).list.all()
    _reject_lines(path, rows, has_wrong_length, f"does not hold an id and {dim} numbers, one space apart")
    _reject_lines(path, rows, ~is_finite, "holds a value that is not a finite number")
    ids = pl.Series("id", rows["id"].to_list(), pl.String)  # a copy, so that the block's text can be freed
    return rows.select("line", ids), rows["vector"].list.to_array(dim).to_numpy().reshape(len(rows), dim)


def _reject_lines(path: str | Path, rows: pl.DataFrame, is_invalid: pl.Expr, cause: str) -> None:
    """Raise `TableError` for the first row where `is_invalid` is true."""
    invalid_lines = rows.select(pl.col("line").filter(is_invalid))
    if len(invalid_lines):
        raise TableError(f"{path}, line {invalid_lines[0, 0]} {cause}: correct or remove that line")


def validate_word2vec_ids(path: str | Path, ids: pl.Series) -> None:
    """Raise `OptionError` if an id is empty or contains a space, tab or line break. `path` is used in the message."""
    invalid_ids = ids.filter(ids.str.contains(r"^$|[ \t\r\n]"))
    if len(invalid_ids):
        raise OptionError(
            f"{path}: word2vec's format cannot hold the id {invalid_ids[0]!r}: use ids without spaces, or write a table"
        )


def write_word2vec(path: str | Path, ids: pl.Series, vectors: np.ndarray) -> None:
    """Write `vectors` [ids, dim] with enough digits to read back the same float32 values.

    Raises:
        OptionError: An id is empty or contains whitespace. No file is created.
    """
    ids = ids.cast(pl.String)
    validate_word2vec_ids(path, ids)
    table = pl.from_numpy(vectors.astype(np.float32, copy=False), orient="row").insert_column(0, ids.rename("id"))
    with open(path, "wb") as file:
        file.write(f"{len(ids)} {vectors.shape[1]}\n".encode())
        table.write_csv(file, separator=" ", include_header=False, quote_style="never")
