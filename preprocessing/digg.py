"""Convert Digg 2009 to the plain tables. An item is a story, and an action is a vote.

The output directory holds follows.parquet, actions.parquet and paper.toml, the options of the DeepInf paper's
protocol.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import release

# The settings of the DeepInf authors' Digg script, with inclusive ranges. That script ignores edge dates.
SETTINGS = {"negative_ratio": 1, "min_cascade": 100, "max_cascade": 1499, "min_degree": 3, "max_degree": 30}
IGNORE_EDGE_TIMES = "follows.time="


def read_listed_edges(path: Path) -> Iterator[pl.DataFrame]:
    """Yield batches of edges from rows `mutual, date, user, friend`. The user follows the friend; date 0 is null."""
    for frame in release.read_integer_columns(path, "follows", relation=1, time=2, follower=3, followee=4):
        yield frame.with_columns(
            pl.col("time").replace(0, None),
            relation=pl.when(pl.col("relation") == 1).then(pl.lit("friend")).otherwise(pl.lit("fan")),
        )


def read_follows(path: Path) -> Iterator[pl.DataFrame]:
    """Yield the listed edges, then the reverse of each mutual edge that has no row of its own, with the same date."""
    reverse_edges = []
    for frame in read_listed_edges(path):
        yield frame
        reverse_edges.append(frame.filter(relation="friend").with_columns(follower="followee", followee="follower"))
    if reverse_edges:
        missing = pl.concat(reverse_edges)
        for frame in read_listed_edges(path):
            missing = missing.join(frame, ["follower", "followee"], "anti", maintain_order="left")
        yield missing


def convert_release(arguments: Namespace) -> None:
    votes = release.read_integer_columns(arguments.votes, "actions", time=1, user=2, item=3)
    release.write_dataset(arguments.out, read_follows(arguments.friends), votes, column=IGNORE_EDGE_TIMES, **SETTINGS)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("friends", type=Path, help="digg_friends.csv")
    parser.add_argument("votes", type=Path, help="digg_votes1.csv")
    release.run_converter(parser, convert_release)
