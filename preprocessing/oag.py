"""Convert the Open Academic Graph to the plain tables.

An item is a paper from the chosen venues, and an action is an author citing it. Edges join the co-authors of those
papers and of the papers that cite them. Times are years.

The output directory holds follows.parquet, actions.parquet and paper.toml, the options of the DeepInf paper's
protocol.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, permutations, product
from pathlib import Path
from typing import NamedTuple

import polars as pl
import release

from influence.errors import OptionError, TableError


class Paper(NamedTuple):
    id: str
    venues: set[str]  # the venue's name and id, in lower case
    year: int | None
    authors: list[str]
    references: list[str]


def parse_paper(line: str) -> Paper:
    """Parse one JSON line. Depending on the version, a venue is a string or an object, and an author may lack an id."""
    record = json.loads(line)
    venue = record.get("venue") or {}
    names = venue.values() if isinstance(venue, dict) else [venue]
    authors = (author.get("id") or author.get("name") for author in record.get("authors") or [])
    return Paper(
        str(record["id"]),
        {str(name).strip().casefold() for name in names},
        int(record["year"]) if record.get("year") else None,
        list(dict.fromkeys(str(author) for author in authors if author)),
        [str(reference) for reference in record.get("references") or []],
    )


def read_papers(paths: list[Path]) -> Iterator[Paper]:
    """Yield the papers of all files, and raise `TableError` at the first malformed line."""
    for location, line in (entry for path in paths for entry in release.iterate_lines(path)):
        try:
            yield parse_paper(line)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TableError(
                f"{location}: not a paper in JSON ({error!r}): unzip the release's files of papers"
            ) from None


def batch_rows(rows: Iterable[tuple[str, str, int]], *id_columns: str) -> Iterator[pl.DataFrame]:
    """Group (id, id, year) rows into frames with the columns `id_columns` and `time`."""
    rows = iter(rows)
    schema = {**dict.fromkeys(id_columns, pl.String), "time": pl.Int64}
    while block := list(islice(rows, release.BATCH_ROW_COUNT)):
        yield pl.DataFrame(block, schema, orient="row")


def convert_release(arguments: Namespace) -> None:
    """Convert in three passes over the files, keeping only the ids of the selected venues' papers in memory."""
    venues = {venue.strip().casefold() for venue in arguments.venue}
    matched_venues = set()
    item_ids = set()
    has_references = False
    for paper in read_papers(arguments.papers):
        has_references = has_references or bool(paper.references)
        if matched := paper.venues & venues:
            matched_venues |= matched
            item_ids.add(paper.id)
    if unknown := sorted(venues - matched_venues):
        raise OptionError(f"no paper has the venue {unknown[0]!r}: give --venue its whole name or id as the files do")
    if not has_references:
        raise TableError("no paper has `references`, as in the MAG papers of OAG version 2: give version 1's files")
    skipped_counts: Counter[str] = Counter()

    def iterate_citations() -> Iterator[tuple[str, str, int]]:
        for paper in read_papers(arguments.papers):
            if paper.year:
                yield from product(paper.authors, filter(item_ids.__contains__, paper.references), [paper.year])

    def iterate_coauthor_edges() -> Iterator[tuple[str, str, int]]:
        for paper in read_papers(arguments.papers):
            if paper.id not in item_ids and item_ids.isdisjoint(paper.references):
                continue
            if not paper.year:
                skipped_counts["have no year, and give no edges or actions"] += 1
            elif len(paper.authors) > arguments.max_authors:
                skipped_counts["have more authors than --max-authors, and give no edges"] += 1
            else:
                yield from ((author, coauthor, paper.year) for author, coauthor in permutations(paper.authors, 2))

    release.write_dataset(
        arguments.out,
        batch_rows(iterate_coauthor_edges(), "follower", "followee"),
        batch_rows(iterate_citations(), "user", "item"),
    )
    for reason, count in skipped_counts.items():
        print(f"note: {count:,} papers {reason}", file=sys.stderr)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("papers", type=Path, nargs="+", help="files of JSON lines, one paper per line")
    parser.add_argument("--venue", action="append", required=True, help="a venue's name or id; repeat for more")
    parser.add_argument(
        "--max-authors", type=int, default=100, help="papers with more authors give no edges (default: 100)"
    )
    release.run_converter(parser, convert_release)
