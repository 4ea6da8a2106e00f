"""A reader of action logs with one cascade per line. A cascade is the users who adopted one item, with their times."""

from collections.abc import Iterator
from typing import IO

import polars as pl

from influence.errors import TableError
from influence.io.cells import RowBatch
from influence.io.files import read_lines


def read_cascades(file: IO[str], source_name: str, suffix: str) -> Iterator[RowBatch]:
    """Read a file with one cascade per line as an action log. Commas count as spaces.

    .cascades: `[item] user time user time ...`. Without an item, the line number is the item.
    .topolstm: `root user time user time ...`. The root gets the time of the next user.
    .casflow: `item root start_time count path:delay ...`. The last user of a path `a/b` adopts at start_time + delay.
    """
    rows: list[tuple[str, str, str, int]] = []
    line_number = 1
    has_items = False
    while line := read_lines(file, 0, source_name, line_number):
        cells = line.replace(",", " ").split()
        item = str(line_number)
        if not rows:  # The first cascade determines this for the whole file.
            has_items = len(cells) % 2 == 1
        try:
            if cells and suffix == ".casflow":
                item = cells[0]
                start_time = int(cells[2])
                adoptions = [cell.split(":") for cell in cells[4:]]
                cells = []
                for path, delay in adoptions:
                    cells += [path.split("/")[-1], str(start_time + int(delay))]
            elif cells and suffix == ".topolstm":
                cells.insert(1, cells[2])
            elif cells and has_items:
                item = cells.pop(0)
            rows += [(user, item, time, line_number) for user, time in zip(cells[::2], cells[1::2], strict=True)]
        except (ValueError, IndexError):
            raise TableError(
                f"{source_name}, line {line_number}: users and times do not pair up: correct or remove it"
            ) from None
        line_number += 1
    frame = pl.DataFrame(rows, ["user", "item", "time", "line"], orient="row")
    by_line = bool(rows) and (suffix == ".topolstm" or (suffix == ".cascades" and not has_items))
    yield RowBatch(
        frame.drop("line"), f"{source_name}, line", frame["line"].to_numpy(), len(frame), items_numbered_by_line=by_line
    )
