"""The layout of delimited text: its header is the first line that names the required columns, under any separator.

Without such a line, the fields are named by their 1-based numbers, which the `column` option can map.
"""

import csv
import re
from dataclasses import dataclass

from influence.errors import TableError
from influence.io.columns import ID_LIST_TABLES, ColumnResolver

SEPARATORS = ",;\t|"  # Runs of spaces are tried separately.
# A comment, a Markdown code fence, or a border or row count that a database shell prints.
COMMENT_PATTERN = re.compile(r"[#%]+(\s|$)|```\w*$|[+|: ]*---[-+|: ]*$|\(\d+ rows?\)$")
CASCADE_FORMAT_HINT = "For one cascade a line, end the file's name in .cascades, .topolstm or .casflow"


@dataclass
class TextLayout:
    """The parameters for parsing one delimited text file."""

    separator: str  # A space stands for any run of spaces and tabs.
    header: list[str]  # One name for each field.
    skip_lines: int  # The number of lines before the first data row.
    has_header: bool = True
    is_numeric: bool = False  # Whether the file has no header and its first two fields are integers.
    keep_possible_ids: bool = False  # Whether a line such as `#tag` is a row even if it has too few fields.

    def is_comment(self, line: str) -> bool:
        """Return whether a line is a comment. A line that could be a row with an id such as `#tag` is not."""
        is_marked = bool(COMMENT_PATTERN.match(line))
        if not line.startswith(("#", "%")) or (self.keep_possible_ids and not is_marked):
            return is_marked
        if is_marked and (not self.has_header or self.separator == " "):
            return True
        cells = split_line(line, self.separator)
        if self.is_numeric:
            return len(cells) != len(self.header) or cells[0].endswith(":") or not cells[1].isdigit()
        return len(cells) == 1 and len(self.header) > 1


def find_layout(first_lines: list[str], source_name: str, resolver: ColumnResolver) -> TextLayout | None:
    """Return the layout, or None if `first_lines` contains only blank lines and comments.

    Raises:
        TableError: If the header follows data rows, or a mandatory column cannot be identified.
    """
    for separators in (SEPARATORS, " "):  # Spaces are tried last, because a title may mention the column names.
        for line_index, line in enumerate(first_lines):
            for separator in separators:
                header = split_line(line, separator)
                if line.startswith("#") and (separator == " " or not resolver.is_header(header)):
                    header = split_line(line.lstrip("# "), separator)
                if not resolver.is_header(header):
                    continue
                counts = [_count_cells(other_line, separator) for other_line in first_lines]
                counts_above = counts[:line_index]
                counts_below = set(counts[line_index + 1 :]) - {0}
                is_unrelated_comment = line.startswith("#") and len(header) not in counts_below
                if separator == " " and counts_below and (counts_below == {1} or is_unrelated_comment):
                    continue
                if len(header) in counts_above[-1:] or counts_above.count(len(header)) > 2:
                    cause = "the header stands below rows of data: move it to the top"
                    raise TableError(f"{source_name}, line {line_index + 1}: {cause}")
                if "list_of" in header[-1]:  # A name such as `list_of_features` covers all remaining fields.
                    header += [""] * (max(counts) - len(header))
                return TextLayout(separator, header, line_index + 1)
    lines = [line for line in first_lines if line.strip(SEPARATORS + ' "') and not COMMENT_PATTERN.match(line)]
    if not lines:
        return None
    layout = _build_numbered_layout([line for line in lines if line[0] not in "#%"] or lines, source_name, resolver)
    layout.skip_lines += first_lines.index(lines[0])
    return layout


def _build_numbered_layout(lines: list[str], source_name: str, resolver: ColumnResolver) -> TextLayout:
    """Return the layout of text in which no line names the required columns."""
    line_counts = {separator: sum(separator in line for line in lines) for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda candidate: (line_counts[candidate], -lines[0].find(candidate)))
    is_rare = separator not in lines[0] if separator == "\t" else 2 * line_counts[separator] <= len(lines)
    is_id_list = resolver.table in (*ID_LIST_TABLES, "if_adopted")  # In one column, a space may be part of an id.
    if is_rare and (not is_id_list or all(re.search(r"\S +\d", line) for line in lines)):
        separator = " "
    rows = [split_line(line, separator) for line in lines]
    if resolver.table == "follows" and len(rows) > 1 and not rows[0][0] and rows[0][1:2] == rows[1][:1]:
        return TextLayout(separator, rows[0], 1)  # An adjacency matrix with labels.
    max_field_count = max((index + 1 for row in rows for index, cell in enumerate(row) if cell), default=1)
    header = [str(number) for number in range(1, max_field_count + 1)]
    fields = resolver.match_header(header)
    # A row may omit only fields that are read. The parser rejects longer rows, with their line number.
    used_count = max([len(resolver.required), *(index + 1 for indices in fields.values() for index in indices)])
    header = header[: max(min(map(len, rows)), used_count)]
    if resolver.table == "if_adopted" and len(header) == 1:
        header = ["user"]
    elif resolver.table in ("follows", *ID_LIST_TABLES) and (fields or len(header) == len(resolver.required)):
        for index, column in enumerate(resolver.required[: len(header)]):
            if column not in fields:
                header[index] = column
    if missing_columns := resolver.list_missing_columns(header, resolver.mandatory_columns):
        likely_header = max(rows[:20], key=lambda row: (len(resolver.match_header(row).keys() - fields), len(row)))
        numbers = {f"{resolver.table}.{column}": "N" for column in missing_columns}
        hint = f". {CASCADE_FORMAT_HINT}" if resolver.table == "actions" else ""
        raise TableError(
            f"{resolver.build_missing_column_error(likely_header, source_name)}. If it has no header, add one, or give "
            f"`column={numbers}`, where N is each field's number from 1{hint}"
        )
    used_indices = {index for indices in resolver.match_header(header).values() for index in indices}
    if resolver.table in ("users", "items") and len(used_indices) < len(header):
        raise TableError(f"{source_name} has attributes, but no header that names them: add one")
    is_numeric = len(header) > 1 and not is_id_list and all(cell.isdigit() for row in rows for cell in row[:2])
    return TextLayout(separator, header, 0, has_header=False, is_numeric=is_numeric)


def split_line(line: str, separator: str) -> list[str]:
    """Return the stripped cells of one of a file's first lines."""
    if separator == " ":
        line = line.replace("\t", " ").strip()
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _count_cells(line: str, separator: str) -> int:
    return 0 if COMMENT_PATTERN.match(line) else sum(map(bool, split_line(line, separator)))
