"""The writer of output tables (CSV, TSV, Parquet, databases), and escaping for spreadsheets, LaTeX and Markdown."""

import gzip
import re
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
import polars.selectors as cs

from influence.errors import OptionError
from influence.io.atomic import write_file_atomically
from influence.io.database_url import DatabaseTable, parse_database_url
from influence.io.databases import validate_database_output, write_database_table
from influence.io.paths import is_stream

TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
# Cells that need an apostrophe as an escape. Those that already look escaped match too, so escaping is reversible.
ESCAPED_CELL_PATTERN = r"(?s:'*([=+\-@\s].*|.*[ \t]))$"
NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?$"
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # LaTeX would parse these as part of a preceding \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
    "\r": " ",
}


def validate_table_output(out: str | Path | DatabaseTable) -> None:
    """Raise `InputError` if `out` names neither a table format nor a database table. Call it before long work."""
    if database := parse_database_url(out):
        validate_database_output(database)
    else:
        _get_table_suffix(str(out))


def _get_table_suffix(path: str | Path) -> str:
    """Return the suffix that selects the output format (`.csv` for a stream), or raise `OptionError` if unknown."""
    for suffix in TABLE_SUFFIXES:
        if str(path).lower().endswith(suffix):
            return suffix
    if is_stream(Path(path)):
        return ".csv"
    raise OptionError(f"{path} does not name a table format: end it in one of {', '.join(TABLE_SUFFIXES)}")


def write_table(frames: Iterable[pl.DataFrame], out: str | Path | DatabaseTable) -> int:
    """Write frames of one schema as one table, atomically and one at a time, and return the number of rows."""
    if database := parse_database_url(out):
        return write_database_table(frames, database)
    suffix = _get_table_suffix(str(out))
    with write_file_atomically(str(out)) as temporary:
        return _write_parquet(frames, temporary) if suffix == ".parquet" else _write_text(frames, temporary, suffix)


def _write_text(frames: Iterable[pl.DataFrame], path: Path, suffix: str) -> int:
    row_count = 0
    separator = "\t" if suffix.startswith(".tsv") else ","
    file: Any = gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) if suffix.endswith(".gz") else path.open("wb")
    with file:
        for frame_index, frame in enumerate(frames):
            frame = frame.with_columns(cs.datetime(time_zone="*").dt.convert_time_zone("UTC"))
            frame = frame.with_columns(map(_escape_cells, frame.select(cs.string(), cs.categorical(), cs.enum())))
            text = frame.write_csv(
                include_header=frame_index == 0, separator=separator, datetime_format="%Y-%m-%dT%H:%M:%S%.fZ"
            )
            file.write(text.encode())
            row_count += len(frame)
    return row_count


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> int:
    """Spool the frames to disk and stream them into one Parquet file, because polars cannot append to one."""
    row_count = 0
    part_paths = []
    with TemporaryDirectory(dir=path.parent) as spool_directory:
        for frame_index, frame in enumerate(frames):
            part_paths.append(Path(spool_directory, str(frame_index)))
            part_paths[-1].write_bytes(frame.write_ipc(None, compression="lz4").getbuffer())
            row_count += len(frame)
        try:
            (pl.scan_ipc(part_paths, glob=False) if part_paths else pl.LazyFrame()).sink_parquet(path)
        except pl.exceptions.ComputeError as error:  # how polars reports a full disk
            raise OSError(f"{path.name} could not be written: {error}") from error
    return row_count


def _escape_cells(text: pl.Series) -> pl.Series:
    """Prefix an apostrophe to cells that a spreadsheet would evaluate as formulas or a reader would strip."""
    text = text.cast(pl.String)
    needs_escape = text.str.contains("^" + ESCAPED_CELL_PATTERN)
    if not needs_escape.any():
        return text
    return ("'" + text).zip_with(needs_escape & ~text.str.contains(NEGATIVE_NUMBER_PATTERN), text).alias(text.name)


def unescape_cells(cells: pl.Expr) -> pl.Expr:
    """Restore the cells that `write_table` escaped, and strip spaces and tabs from the others."""
    return cells.str.replace(f"^'({ESCAPED_CELL_PATTERN})|^[ \t]*((?s:.*?))[ \t]*$", "${1}${3}")


def escape_latex(text: str) -> str:
    """Escape LaTeX's special characters, and replace line breaks by spaces."""
    return text.translate(str.maketrans(LATEX_ESCAPES))


def escape_markdown(text: str) -> str:
    """Escape Markdown and HTML syntax, and replace line breaks by spaces, so that the text fits a table cell."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\r\n]+", " ", re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text))
