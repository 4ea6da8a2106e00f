"""The entry point for reading a table from any source, as `RowBatch` objects with this package's column names.

A source is a file, a directory or glob pattern of part files, a database URL or an in-memory object. A file's extension
selects its format, and the default is delimited text.
"""

import csv
import io
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import polars as pl

from influence.errors import InputError, TableError
from influence.io.cascades import read_cascades
from influence.io.cells import RowBatch, normalize_missing_values, parse_floats_strict
from influence.io.columns import UNMAPPED, ColumnResolver
from influence.io.database_url import parse_database_url
from influence.io.databases import read_database_batches
from influence.io.files import InputFile, list_part_files, open_file, read_all_lines
from influence.io.frames import is_from_package, read_frame_batches
from influence.io.graph_files import read_graph_file, read_matrix_file
from influence.io.graphs import read_graph_batches
from influence.io.paths import is_glob
from influence.io.text import CHUNK_CHARACTERS, HEAD_LINES, read_text_batches
from influence.runtime import reject_forked_process

TableSource = Any  # a path, a database URL, a frame, an Arrow table, a dict of columns, a list of rows, or a graph
GRAPH_PACKAGES = ("networkx", "dgl", "scipy")
CASCADE_PATTERN = rb"(\d+ )?\d+ [\d.]+,\d+ [\d.]+[,\s]|(\S+\t){4}(\w+:0|[\w/]+:\d+ [\w/]+:\d+)\s"
FILE_FORMATS = {  # Each format's extensions and signature, which keeps a misnamed file from being parsed as CSV.
    "Parquet": (".parquet .pq .parq", rb"PAR1"),
    "Arrow": (".arrow .feather .ipc", rb"ARROW1"),
    "JSON Lines": (".jsonl .ndjson .json", rb'[\[\s]*\{\s*"'),
    "a workbook": (".xlsx .xlsm .xlsb .xls .ods", rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    "one cascade a line": (".cascades .topolstm .casflow", CASCADE_PATTERN),
    "a matrix": (".mtx .mat .npz", rb"%%MatrixMarket|MATLAB \d"),
    "a graph": (".graphml .gml .gexf .adjlist .net", rb"(?i)<(\?xml|graphml|gexf)|graph\s*\[|\*(vertices|network) "),
}
NETWORKX_EDGE_PATTERN = rb"(#.*\n)*[^\s,;]+ [^\s,;]+ \{['}]"  # `write_edgelist` has no extension of its own.
OTHER_SIGNATURES = {
    rb"SQLite format 3\0": "is a SQLite database: give the URL sqlite:///{path}?table=NAME",
    rb"(?s).{8}DUCK.{2}\0": "is a DuckDB database: give the URL duckdb:///{path}?table=NAME",
    rb"(?s)\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar": "is a zstd, 7z, rar or tar archive: decompress it",
}


def get_source_name(source: TableSource, table: str) -> str:
    """Return the name of a source for messages: its path, its URL without secrets, or such as "the actions frame"."""
    if database := parse_database_url(source):
        return str(database)
    kind = "graph" if is_from_package(source, *GRAPH_PACKAGES) else "frame"
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {table} {kind}"


def read_batches(
    source: TableSource,
    table: str,
    columns: Mapping[str, str] | None,
    encoding: str | None = None,
    probe_event_types: bool = False,
) -> Iterator[RowBatch]:
    """Yield the nonempty batches of a table in order, without the rows that its filter columns exclude.

    Args:
        source: A file, a directory or glob pattern of part files, a database URL, or an in-memory table or graph.
        table: A key of `columns.TABLE_SCHEMAS`, such as "actions".
        columns: The user's `column` option; see `ColumnResolver`.
        encoding: The encoding of text files, or None for UTF-8. XML declares its own.
        probe_event_types: Whether to include an action log's `UNMAPPED` columns, which may hold event types.

    Raises:
        TableError: If the source is unreadable or malformed.
        OptionError: If `columns` or `encoding` is invalid.
    """
    reject_forked_process()
    # Otherwise polars panics on a zone such as +05:30. Parquet and Arrow store instants in UTC, so none is needed.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    source_name = get_source_name(source, table)
    resolver = ColumnResolver(table, columns, probe_event_types)
    if database := parse_database_url(source):
        batches = read_database_batches(database, resolver)
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        batches = (_read_parts if path.is_dir() or is_glob(path) else _read_file)(path, resolver, encoding)
    elif is_from_package(source, *GRAPH_PACKAGES) and table == "follows":
        batches = read_graph_batches(source, source_name, resolver)
    else:
        batches = read_frame_batches(
            source.collect() if isinstance(source, pl.LazyFrame) else source, source_name, resolver
        )
    for batch in batches:
        if "present" in resolver.mandatory_columns:
            batch = batch.filter_rows(normalize_missing_values(batch.frame["present"]).is_not_null())
        if "positive" in resolver.mandatory_columns:
            with batch.locate_errors() as frame:
                values = parse_floats_strict(frame["positive"], batch.decimal_comma, "is not a number: correct it")
            batch = batch.filter_rows(values > 0)
        if len(batch.frame):
            yield batch


def _read_parts(path: Path, resolver: ColumnResolver, encoding: str | None) -> Iterator[RowBatch]:
    """Read the parts of a table in order. A subdirectory such as `column=value` supplies that column to its parts."""
    parts = list_part_files(path)
    total_size = sum(part.stat().st_size for part in parts)

    def iterate_batches() -> Iterator[tuple[Path, RowBatch]]:
        for part, partition_values in parts.items():
            resolver.partition_values = partition_values
            yield from ((part, batch) for batch in _read_file(part, resolver, encoding))

    batches: Any = iterate_batches()
    if all({*FILE_FORMATS["JSON Lines"][0].split()}.intersection(part.suffixes) for part in parts):
        batches = list(batches)  # JSON omits null fields, so a part may lack a column.
        all_columns = {column for _, batch in batches for column in batch.frame.columns}
        for _, batch in batches:
            batch.frame = batch.frame.with_columns(**dict.fromkeys(sorted(all_columns - {*batch.frame.columns})))
    expected_schema = None
    for part, batch in batches:
        mapped_columns = {column for column in batch.frame.columns if not column.startswith(UNMAPPED)}
        schema = (mapped_columns, batch.has_header, batch.undirected)
        expected_schema = expected_schema or schema
        if schema != expected_schema:
            raise TableError(f"{part} has other columns than the parts before it: export all parts alike")
        if batch.items_numbered_by_line and len(parts) > 1:
            raise TableError(f"{part} numbers its items by line, from 1 in every part: join the parts in one file")
        batch.estimated_total_rows = batch.estimated_total_rows * total_size // max(part.stat().st_size, 1)
        yield batch


def _read_file(path: Path, resolver: ColumnResolver, encoding: str | None) -> Iterator[RowBatch]:
    """Read one file in the format of its extension. Parquet and networkx edge lists are known by their signature."""
    with open_file(path) as file:
        first_bytes = file.content.peek(512).removeprefix(BOM_UTF8)
        for signature, message in OTHER_SIGNATURES.items():
            if re.match(signature, first_bytes):
                raise TableError(f"{path} {message.format(path=path)}")
        kind = next((kind for kind, (suffixes, _) in FILE_FORMATS.items() if file.suffix in suffixes.split()), None)
        detected = next((kind for kind, (_, pattern) in FILE_FORMATS.items() if re.match(pattern, first_bytes)), None)
        if detected == "Parquet":
            kind = detected
        elif not kind and resolver.table == "follows" and re.match(NETWORKX_EDGE_PATTERN, first_bytes):
            kind = "a graph"
        if kind:
            try:
                yield from _read_format(kind, file, resolver, encoding)
            except (InputError, MemoryError):
                raise
            except Exception as error:  # On a damaged file, the libraries raise arbitrary exception types.
                cause = str(error).partition("\n")[0][:200]
                raise TableError(f"{path} cannot be read as {kind} ({cause}): export it again, or rename it") from None
        elif detected:
            other_fix = ", or in .zip for an archive" if first_bytes.startswith(b"PK") else ""
            suffixes = FILE_FORMATS[detected][0]
            raise TableError(f"{path} looks like {detected}: end its name in one of {suffixes}{other_fix}")
        else:
            row_count = 0
            file_size = path.stat().st_size
            text = file.decode(encoding)
            for batch in read_text_batches(text, str(path), resolver):
                row_count += len(batch.frame)
                is_large = file_size > CHUNK_CHARACTERS
                batch.estimated_total_rows = row_count * file_size // file.raw.tell() if is_large else row_count
                yield batch


def _read_format(kind: str, file: InputFile, resolver: ColumnResolver, encoding: str | None) -> Iterator[RowBatch]:
    """Dispatch a file to the reader of `kind`, a key of `FILE_FORMATS`."""
    name = str(file.path)
    if kind in ("Parquet", "Arrow"):
        scan: Any = pl.scan_parquet if kind == "Parquet" else pl.scan_ipc
        source = file.path.absolute() if file.content is file.raw else file.content.read()
        return read_frame_batches(scan(source, glob=False, hive_partitioning=False), name, resolver)
    if kind == "JSON Lines":
        return read_frame_batches(_read_json(read_all_lines(file.decode(encoding), name)), name, resolver)
    if kind == "a workbook":
        return read_text_batches(_read_sheet(file, resolver), name, resolver)
    if resolver.table != ("actions" if kind == "one cascade a line" else "follows"):
        raise ValueError(f"that cannot hold the {resolver.table} table")
    if kind == "one cascade a line":
        return read_cascades(file.decode(encoding), name, file.suffix)
    return read_matrix_file(file, resolver) if kind == "a matrix" else read_graph_file(file, resolver, encoding)


def _read_json(text: str) -> pl.DataFrame | list[Any]:
    """Read JSON Lines or a JSON array of objects, as a frame or else as a list of dicts."""
    is_array = bool(re.match(r"\s*\[", text))
    try:
        read: Any = pl.read_json if is_array else pl.read_ndjson
        return read(text.encode(), infer_schema_length=None) if text else []
    except pl.exceptions.PolarsError:  # polars needs one type even for a field that is not read. Dicts are slower.
        # All lines are parsed as one array, so that an error has the right line number.
        return json.loads(text if is_array else "[" + ",\n".join(row.strip() or "{}" for row in text.split("\n")) + "]")


def _read_sheet(file: InputFile, resolver: ColumnResolver) -> IO[str]:
    """Return the sheet named after the table, or else the only one with its columns, as CSV."""
    has_merges = file.suffix != ".ods"  # calamine cannot report the merged ranges of that format.
    calamine = import_module("python_calamine")
    with calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.content.read())) as book:
        titles = [title for title in book.sheet_names if title.strip().lower() == resolver.table]
        chosen = (book.get_sheet_by_name(title, load_merged_cells=has_merges) for title in titles or book.sheet_names)
        sheets = [sheet for sheet in chosen if sheet.height]
    matching = [
        sheet
        for sheet in sheets
        if any(resolver.is_header(list(map(str, row))) for row in sheet.to_python(nrows=HEAD_LINES))
    ]
    if len(sheets) > 1 and len(matching) != 1:
        raise TableError(f"{file.path} has {len(sheets)} sheets: name the right one {resolver.table!r}")

    def format_cell(cell: Any) -> Any:
        if isinstance(cell, float):
            return f"{cell:.15g}"  # A spreadsheet has 15 significant digits.
        return cell.value if isinstance(cell, calamine.CellError) else cell

    text = io.StringIO(newline=None)
    for sheet in matching or sheets:
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
            for row in rows[top + 1 : bottom + 1]:  # calamine gives a merged range's value in its first cell only.
                if left < len(row) and any(cell != "" for cell in row):
                    row[left] = rows[top][left]
        csv.writer(text).writerows(map(format_cell, row) for row in rows)
    text.seek(0)
    return text
