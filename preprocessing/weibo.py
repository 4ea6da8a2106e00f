"""Convert AMiner's Weibo release to the plain tables. An item is a post, and an action is a repost.

The output directory holds follows.parquet, actions.parquet and paper.toml, the options of the DeepInf paper's
protocol.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import release

from influence.errors import TableError


def parse_integers(location: str, line: str, count: int | None = None) -> list[int]:
    """Parse a line of whitespace-separated integers, which must number `count` if that is given."""
    try:
        values = list(map(int, line.split()))
    except ValueError:
        raise TableError(f"{location}: expected integers: check that this is the release's file") from None
    if count and len(values) != count:
        raise TableError(
            f"{location}: expected {count} numbers, not {len(values)}: check that this is the release's file"
        )
    return values


def read_edges(path: Path) -> Iterator[np.ndarray]:
    """Yield each user's (follower, followee) rows.

    The header is `user_count edge_count`. Each other line is `user k v1 flag1 ... vk flagk`: the user follows each
    v, and flag 1 marks a mutual edge, which is yielded in both directions.
    """
    lines = release.iterate_lines(path)
    declared_user_count = 0
    listed_user_count = 0
    for location, line in islice(lines, 1):
        declared_user_count, _ = parse_integers(location, line, 2)
    for location, line in lines:
        values = np.array(parse_integers(location, line))
        listed_user_count = listed_user_count + 1
        if len(values) < 2 or len(values) != 2 + 2 * values[1]:
            raise TableError(
                f"{location}: the list of followees does not have its declared length: download the file again"
            )
        pairs = np.column_stack([np.full(values[1], values[0]), values[2::2]])
        yield np.concatenate([pairs, pairs[values[3::2] == 1, ::-1]])
    if listed_user_count < declared_user_count:
        print(
            f"note: {path} announces {declared_user_count:,} users and lists the followees of {listed_user_count:,}",
            file=sys.stderr,
        )


def read_reposts(path: Path) -> Iterator[np.ndarray]:
    """Yield each post's (user, item, time) rows, from a line `post n` followed by n lines `time user`."""
    lines = release.iterate_lines(path)
    for location, line in lines:
        post, count = parse_integers(location, line, 2)
        rows = np.array([parse_integers(*row, 2) for row in islice(lines, max(count, 0))], np.int64).reshape(-1, 2)
        if len(rows) != count:
            raise TableError(
                f"{location}: the post has {len(rows):,} of its {count:,} reposts: download the file again"
            )
        yield np.column_stack([rows[:, 1], np.full(count, post), rows[:, 0]])


def batch_blocks(blocks: Iterable[np.ndarray], columns: list[str]) -> Iterator[pl.DataFrame]:
    """Concatenate row blocks into frames of at least `BATCH_ROW_COUNT` rows. The last frame may be shorter."""
    buffer = []
    row_count = 0
    for block in blocks:
        buffer.append(block)
        row_count += len(block)
        if row_count >= release.BATCH_ROW_COUNT:
            yield pl.DataFrame(np.concatenate(buffer), columns, orient="row")
            buffer = []
            row_count = 0
    if buffer:
        yield pl.DataFrame(np.concatenate(buffer), columns, orient="row")


def convert_release(arguments: Namespace) -> None:
    follows = batch_blocks(read_edges(arguments.network), ["follower", "followee"])
    release.write_dataset(
        arguments.out, follows, batch_blocks(read_reposts(arguments.reposts), ["user", "item", "time"])
    )


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("network", type=Path, help="weibo_network.txt")
    parser.add_argument("reposts", type=Path, help="repost_data.txt")
    release.run_converter(parser, convert_release)
