"""Convert SNAP's Higgs Twitter release to the plain tables. There is one item, and an action is a retweet.

The output directory holds follows.parquet, actions.parquet and paper.toml, the options of the DeepInf paper's
protocol.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import release

from influence.errors import OptionError


def read_retweets(path: Path) -> Iterator[pl.DataFrame]:
    """Yield the retweets among rows `A B time kind`, where A retweets (RT), mentions (MT) or replies to (RE) B."""
    for frame in release.read_integer_columns(path, "actions", text_column="item", user=1, time=3, item=4):
        yield frame.filter(item="RT").with_columns(item=pl.lit("higgs"))


def convert_release(arguments: Namespace) -> None:
    if any(f"{kind}_network" in arguments.network.name for kind in ("retweet", "mention", "reply")):
        raise OptionError(
            f"{arguments.network} summarizes the activity, so as a graph it would leak the labels: "
            "give higgs-social_network.edgelist"
        )
    follows = release.read_integer_columns(arguments.network, "follows", follower=1, followee=2)
    release.write_dataset(arguments.out, follows, read_retweets(arguments.activity))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("network", type=Path, help="higgs-social_network.edgelist")
    parser.add_argument("activity", type=Path, help="higgs-activity_time.txt")
    release.run_converter(parser, convert_release)
