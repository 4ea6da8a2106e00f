"""Shared code of the converters: argument parsing, reading a public dataset release, and writing the output.

The output directory holds follows.parquet, actions.parquet and paper.toml, the options of the DeepInf paper's
protocol.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import polars as pl

from influence.errors import InputError, TableError, replace_keywords_with_flags
from influence.io.cells import reject_cells
from influence.io.files import open_file
from influence.io.output import write_table
from influence.io.sealed_directory import write_sealed_directory
from influence.io.sources import read_batches
from influence.runtime import track_progress

Frames = Iterable[pl.DataFrame]
BATCH_ROW_COUNT = 1 << 20  # rows per frame written to disk


def read_integer_columns(path: Path, table: str, text_column: str = "", **fields: int) -> Iterator[pl.DataFrame]:
    """Yield batches of a headerless delimited file, given each column's 1-based field number in `fields`.

    All columns except `text_column` are cast to Int64, and other values are rejected. `table` is "follows" or
    "actions".
    """
    for batch in read_batches(path, table, {f"{table}.{column}": str(field) for column, field in fields.items()}):
        with batch.locate_errors() as frame:
            columns = [cells if cells.name == text_column else cells.cast(pl.Int64, strict=False) for cells in frame]
            for column in columns:
                reject_cells(
                    column.is_null(), frame[column.name], "is not an integer: check that this is the release's file"
                )
        yield pl.DataFrame(columns)


def iterate_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (location, line) for each non-blank line. The location is "PATH, line N", for error messages."""
    with open_file(path) as file:
        lines = enumerate(file.decode(), 1)
        yield from ((f"{path}, line {line_number}", line) for line_number, line in lines if line.strip())


def write_dataset(output_directory: Path, follows: Frames, actions: Frames, **settings: int | str) -> None:
    """Atomically write both tables and paper.toml, which holds the `paper` protocol's options and `settings`."""
    file_names = {"follows": "follows.parquet", "actions": "actions.parquet"}
    config: Mapping[str, str | int] = {**file_names, "protocol": "paper", "min_active": 3, **settings}
    row_counts = {}
    with write_sealed_directory(output_directory, "converted release") as directory:
        for table, frames in (("actions", actions), ("follows", follows)):
            row_counts[table] = write_table(track_progress(frames, table), directory / file_names[table])
            if not row_counts[table]:
                raise TableError(f"the files gave no {table}: check that they are the release's, and the options")
        (directory / "paper.toml").write_text(
            "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
        )
    print(
        f"{output_directory}: {row_counts['follows']:,} rows of follows, "
        f"{row_counts['actions']:,} of actions, and paper.toml"
    )


def run_converter(parser: ArgumentParser, convert: Callable[[Namespace], None]) -> None:
    """Add `--out` to `parser` and call `convert`. On invalid input, print one message and exit with status 2."""
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    try:
        convert(parser.parse_args())
    except (InputError, OSError) as error:
        print(f"error: {replace_keywords_with_flags(str(error), ['out'])}", file=sys.stderr)
        sys.exit(2)
