"""A reader of delimited text, which yields one `RowBatch` of string columns per chunk of whole rows.

polars parses every chunk. It joins fields or rows without an error if quotes are irregular, and does not know
comments that could be ids, so such a chunk is first rewritten as standard CSV with the same line numbers.
"""

import csv
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
import polars as pl

from influence.errors import TableError
from influence.io.cells import RowBatch
from influence.io.columns import ColumnResolver
from influence.io.files import MAX_LINE_LENGTH, read_lines
from influence.io.graphs import convert_adjacency_table, validate_headerless_edges
from influence.io.layout import CASCADE_FORMAT_HINT, COMMENT_PATTERN, SEPARATORS, TextLayout, find_layout, split_line
from influence.io.output import unescape_cells

CHUNK_CHARACTERS = 1 << 24
HEAD_LINES = 200  # The number of lines in which the header is searched.
TOTAL_ROW_PATTERN = re.compile(r"(Grand total|(Grand )?Totals?|(GRAND )?TOTALS?):?")
QUOTING_SEPARATORS = ",;"  # With other separators, files often have no quoting, so a stray quote is text.
csv.field_size_limit(max(MAX_LINE_LENGTH, csv.field_size_limit()))


def read_text_batches(file: IO[str], source_name: str, resolver: ColumnResolver) -> Iterator[RowBatch]:
    """Yield the columns that `resolver` selects, as stripped strings. Empty rows and comments are skipped.

    Raises:
        TableError: If the text is malformed, lacks a column, is a bipartite edge list or ends with a row of totals.
    """
    chunk = read_lines(file, CHUNK_CHARACTERS, source_name, 1)
    has_double_colons = re.match(r"[^,;\t\n]*::[^,;\t\n]*(::|\n)", chunk)  # polars needs a one-byte separator.
    first_lines = (chunk.replace("::", "\t") if has_double_colons else chunk).split("\n", HEAD_LINES)[:HEAD_LINES]
    layout = find_layout(first_lines, source_name, resolver)
    if layout is None:
        return
    if resolver.table in ("exclude", "exclude_items"):
        layout.keep_possible_ids = True
        yield from _read_ids_above_header(first_lines, layout, source_name, resolver)
    # The KONECT and SNAP collections declare the type of a graph in a leading comment.
    if resolver.table == "follows" and re.match(r"% *bip\b", chunk):
        raise TableError(
            f"{source_name} is marked `% bip` (bipartite), so its two fields number different things: "
            "give edges between users"
        )
    undirected = any(re.match(r"(?i)% *sym\b|# *undirected\b", line) for line in first_lines[:5])
    is_matrix = resolver.table == "follows" and layout.has_header and not resolver.is_header(layout.header)
    selection = [pl.all()] if is_matrix else resolver.build_selection(layout.header, source_name)

    chunk = chunk.split("\n", layout.skip_lines)[-1] or "\n"
    line_number = layout.skip_lines + 1
    while chunk:
        chunk = chunk.replace("::", "\t") if has_double_colons else chunk
        if not _is_standard_csv(chunk, layout.separator):
            rest = _read_rest_of_row(file, chunk, layout.separator, source_name, line_number)
            chunk += rest.replace("::", "\t") if has_double_colons else rest
            chunk = _standardize_chunk(chunk, line_number, layout, source_name)
        elif layout.separator == " ":
            chunk = _collapse_spaces(chunk)
        rows, line_numbers, line_count = _parse_chunk(chunk, line_number, layout, source_name)
        is_contiguous = len(line_numbers) > 0 and line_numbers[-1] - line_numbers[0] + 1 == len(line_numbers)
        batch = RowBatch(
            rows.select(selection),
            f"{source_name}, line",
            range(line_numbers[0], line_numbers[-1] + 1) if is_contiguous else line_numbers,
            decimal_comma=layout.separator == ";",
            has_header=layout.has_header,
            undirected=undirected,
        )
        if resolver.table == "follows" and not layout.has_header and line_number == layout.skip_lines + 1:
            validate_headerless_edges(rows, batch.frame, source_name, resolver)
        yield convert_adjacency_table(batch, layout.header[1:]) if is_matrix else batch
        line_number += line_count
        chunk = read_lines(file, CHUNK_CHARACTERS, source_name, line_number)
    label = rows[:, 0].last()
    is_total = TOTAL_ROW_PATTERN.fullmatch(str(label)) and (rows[:, 0] == label).sum() == 1
    if is_total and resolver.table not in ("exclude", "queries", "if_adopted"):
        fix = "remove the row, or move it up if it is data"
        raise TableError(f"{source_name}, line {line_numbers[-1]}: {label!r} looks like a sum: {fix}")


def _read_ids_above_header(
    first_lines: list[str], layout: TextLayout, source_name: str, resolver: ColumnResolver
) -> Iterator[RowBatch]:
    """Yield the lines above an exclusion file's header, since they may be ids rather than a title."""
    id_column = "user" if "user" in resolver.match_header(layout.header) else "item"
    for line_number, line in enumerate(first_lines[: max(layout.skip_lines - 1, 0)], 1):
        cells = [cell for cell in split_line(line, layout.separator) if cell]
        if not cells or COMMENT_PATTERN.match(line) or line.startswith("sep="):
            continue
        if len(cells) > 1 or re.search(f"[{SEPARATORS}]", cells[0]):
            fix = "move it below the header, or begin it with '# ' if it is a title"
            raise TableError(f"{source_name}, line {line_number} stands above the header and may be a row: {fix}")
        frame = pl.DataFrame({id_column: cells}).select(unescape_cells(pl.all()))
        yield RowBatch(frame, f"{source_name}, line", [line_number], above_header=True)


def _matches_pattern(text: str, pattern: str) -> bool:
    """Search with the regex engine of polars, which takes linear time and is many times faster than `re`."""
    return pl.Series([text]).str.contains(pattern).item()


def _is_standard_csv(chunk: str, separator: str) -> bool:
    """Return whether `chunk` has no line that may be a comment, and only quotes that enclose a whole cell."""
    markers = "#%`-(" if separator == "|" else "#%`"
    if any(marker in chunk for marker in markers) and _matches_pattern(chunk, f"(?m)^([#%]|{COMMENT_PATTERN.pattern})"):
        return False
    quoted = '"([^"]|"")*"' if separator in QUOTING_SEPARATORS else rf'"([^"\n]|"")*"|"([^"{separator}]|"")*"'
    rows_pattern = rf'\A(({quoted}|[^"{separator}\n]*)[{separator}\n])*\z'
    return '"' not in chunk or (separator != " " and _matches_pattern(chunk, rows_pattern))


def _collapse_spaces(chunk: str) -> str:
    """Return `chunk`, which has no quotes, with one space between cells and none before the first."""
    chunk = chunk.replace("\t", " ")
    if _matches_pattern(chunk, "  |\n "):
        chunk = pl.Series([chunk]).str.replace_all("  +", " ").item().replace("\n ", "\n")
    return chunk.removeprefix(" ")


def _read_rest_of_row(file: IO[str], chunk: str, separator: str, source_name: str, first_line_number: int) -> str:
    """If `chunk` ends inside a quoted cell, return the further lines of that row, up to `MAX_LINE_LENGTH`."""
    field = rf' *"([^"]|"")*"([^"{separator}\n][^{separator}\n]*)?| *([^ "{separator}\n][^{separator}\n]*)?'
    if '"' not in chunk or not _matches_pattern(chunk, rf'\A(({field})[{separator}\n])* *"([^"]|"")*\z'):
        return ""
    lines: list[str] = []
    length = 0
    line_number = first_line_number + chunk.count("\n")
    while length < MAX_LINE_LENGTH and (line := read_lines(file, 0, source_name, line_number + len(lines))):
        lines.append(line)
        length += len(line)
        if line.count('"') % 2:
            break
    return "".join(lines)


def _standardize_chunk(chunk: str, first_line_number: int, layout: TextLayout, source_name: str) -> str:
    """Return `chunk` with comments as empty lines, no padding around quoted cells, and stray quotes escaped."""
    separator = layout.separator
    delimiters = " \t" if separator == " " else separator

    def rewrite_cell(match: re.Match[str]) -> str:
        text = match["quoted"] or match["stray"]
        if text is None:  # Spaces between cells, or at the start of a line.
            return "" if match.start() == 0 or chunk[match.start() - 1] == "\n" else " "
        if match["quoted"] and (separator in QUOTING_SEPARATORS or "\n" not in text or separator not in text):
            return text
        if match["stray"] and (separator not in QUOTING_SEPARATORS or not text.startswith('"')):
            return '"' + text.replace('"', '""') + '"'
        line_number = first_line_number + chunk.count("\n", 0, match.start())
        fix = "close the quote, and double any quote inside a value instead of escaping it with a backslash"
        raise TableError(f"{source_name}, line {line_number}: the row's quotes are unbalanced: {fix}")

    padding = "" if separator == " " else " *+"
    quoted_cell = rf'(?<![^{delimiters}\n]){padding}(?P<quoted>"(?:[^"]|"")*+"){padding}(?=[{delimiters}\n])'
    chunk = re.sub(  # Matching quoted cells skips the lines inside them.
        rf"(?m)^(?P<line>(?=[#%]|{COMMENT_PATTERN.pattern}).*)" + (f"|{quoted_cell}" if '"' in chunk else ""),
        lambda match: "" if match["line"] and layout.is_comment(match["line"]) else match[0],
        chunk,
    )
    if '"' not in chunk:
        return _collapse_spaces(chunk) if separator == " " else chunk
    stray_cell = rf'(?<![^{delimiters}\n]){padding}(?P<stray>[^"{delimiters}\n]*+"[^{delimiters}\n]*+)'
    spaces = r"|[ \t]+" if separator == " " else ""
    return re.sub(f"{quoted_cell}|{stray_cell}{spaces}", rewrite_cell, chunk)


def _parse_chunk(
    chunk: str, first_line_number: int, layout: TextLayout, source_name: str
) -> tuple[pl.DataFrame, np.ndarray, int]:
    """Return a chunk's rows, their line numbers and the chunk's line count. Empty rows and headers are dropped."""
    separator = layout.separator
    field_count = len(layout.header)
    names = separator.join(map(str, range(field_count + 1))) + "\n"  # The additional column must stay empty.
    try:
        frame = pl.read_csv((names + chunk).encode(), separator=separator, infer_schema=False)
    except pl.exceptions.ComputeError:  # Remove empty fields beyond the header's, so that any other is the next one.
        cell = rf'(?:"(?:[^"]|"")*+"|[^{separator}\n]*+)'
        row = rf'((?:{cell}[{separator}]){{0,{field_count}}}+)(?:(?:""| *)[{separator}])*+({cell}).*'
        data = (names + re.sub(row, r"\1\2", chunk)).encode()
        frame = pl.read_csv(data, separator=separator, infer_schema=False)
    line_numbers = np.arange(first_line_number, first_line_number + len(frame))
    line_count = chunk.count("\n") if '"' in chunk else len(frame)
    if line_count > len(frame):
        line_breaks = frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n"))).to_series().to_numpy()
        line_numbers += (np.cumsum(line_breaks) - line_breaks).astype(np.int64)
    has_empty_quotes = '"' in chunk and _matches_pattern(chunk, '""')
    if has_empty_quotes or any(character in chunk for character in " \t'" if character != separator):
        cells = unescape_cells(pl.all()) if "'" in chunk else pl.all().str.strip_chars(" \t")
        frame = frame.select(cells.replace("", None))
    if frame[:, -1].count():
        line_number = line_numbers[frame[:, -1].is_not_null().arg_true()[0]]
        fix = f"put quotes around any value that contains {separator!r}"
        fix = fix if layout.has_header else f"give all rows the same fields, under a header. {CASCADE_FORMAT_HINT}"
        raise TableError(f"{source_name}, line {line_number}: the row has more than {field_count} fields: {fix}")
    frame = frame[:, :-1]
    is_kept = pl.any_horizontal(pl.all().is_not_null())
    names_by_index = {index: name for index, name in enumerate(layout.header) if name and layout.has_header}
    if len(names_by_index) > 1 and (frame[:, max(names_by_index)] == names_by_index[max(names_by_index)]).any():
        # Concatenated exports repeat the header, and may repeat the byte order mark.
        is_kept &= pl.any_horizontal(
            pl.nth(index).str.strip_prefix("\ufeff").str.strip_chars('"').ne_missing(name)
            for index, name in names_by_index.items()
        )
    mask = frame.select(is_kept).to_series()
    return frame.filter(mask), line_numbers if mask.all() else line_numbers[mask.to_numpy()], line_count
