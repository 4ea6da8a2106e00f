"""Matching of hand-edited exclusion rows to the ids of the tables."""

import polars as pl
import pytest

from influence.errors import TableError
from influence.retrieval.exclusions import resolve_exclusions

USERS = pl.Series(["278", "411", "452", "452,x"])
ITEMS = pl.Series(["25", "26"])


def resolve_rows(*rows):
    frame = pl.DataFrame(rows, {"user": pl.String, "item": pl.String}, orient="row")
    return resolve_exclusions(frame.with_columns(may_be_unknown=False), USERS, ITEMS)


@pytest.mark.parametrize("user", ["452 # asked by mail", "452,278", "452;278", "452 | 278"])
def test_known_id_followed_by_other_text_is_rejected(user):
    with pytest.raises(TableError, match="known id followed by other text"):
        resolve_rows(("411", None), ("278", None), (user, None))


def test_known_id_with_a_delimiter_and_unrelated_unknown_id_are_accepted():
    assert sorted(resolve_rows(("411", None), ("452,x", None), ("Doe, J", None)).user) == [-1, 1, 3]


def test_invisible_characters_are_ignored():
    assert sorted(resolve_rows(("278", None), ("411\u200b", None)).user) == [0, 1]


def test_all_items_is_a_wildcard():
    resolved = resolve_rows(("278", "25"), ("452", "ALL ITEMS"))
    assert resolved.user[resolved.is_for_every_item].tolist() == [2]
