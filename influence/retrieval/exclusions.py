"""Matching of an exclusion table, such as a list of opt-outs, to the ids of the tables.

Contacting someone who opted out is worse than leaving out too many. So an id also matches those that are spelled
almost alike, and a table whose ids match nothing is an error.
"""

import logging
from typing import NamedTuple

import numpy as np
import polars as pl

from influence.errors import TableError
from influence.io.cells import INTEGER_FLOAT_PATTERN

logger = logging.getLogger("influence")
# These mean every user or every item, unless one has that id.
WILDCARDS = ["*", "all", "all items", "all users", "any", "na", "n/a", "nan", "none", "null", "-"]
LEADING_ID_PATTERN = r"^\s*([^,;|#]*?)\s*[,;|#]"  # captures 7 in `7,8` and `7 # asked by mail`
NUMBERED_ID_PATTERN = r"^\D*0*(\d+)$"  # captures 7 in `7`, `007` and `user_7`
GROUPED_DIGITS_PATTERN = r"^[1-9]\d{0,2}([,.'\u2019\s]\d{3})+$"  # such as `1,057`


class ResolvedExclusions(NamedTuple):
    """One entry for each row of exclusions. An index of -1 is a wildcard or an id that the tables lack."""

    user: np.ndarray
    item: np.ndarray
    is_for_every_user: np.ndarray
    is_for_every_item: np.ndarray


def resolve_exclusions(exclude: pl.DataFrame, users: pl.Series, items: pl.Series) -> ResolvedExclusions:
    """Convert the rows of `read_exclusions` to indices into the ids `users` and `items`.

    Raises:
        TableError: If a row excludes every pair, or the ids are not of the tables' kind.
    """
    user = pl.col("user")
    item = pl.col("item")
    exclude = exclude.with_columns(item=pl.when(~_is_wildcard(item, items)).then(item))
    # Without an item, a marker such as NA is a missing id in a list of users, and matches nobody.
    is_for_every_user = _is_wildcard(user, users) & (item.is_not_null() | (user == "*"))
    exclude = exclude.with_columns(user=pl.when(~is_for_every_user).then(user))
    if len(exclude.filter(user.is_null() & item.is_null())):
        raise TableError("a row of `exclude` stands for every user and every item: give it an id, or remove it")
    exclude = _add_index_column(exclude, "user", users)
    exclude = _add_index_column(exclude, "item", items)
    _validate_matches(exclude, "user", users, "so they would not be left out: use the same ids")
    _validate_matches(
        exclude, "item", items, "so those pairs would not be left out: use the same ids, or no item for a whole user"
    )
    return ResolvedExclusions(
        user=exclude["user_index"].cast(pl.Int64).fill_null(-1).to_numpy(),
        item=exclude["item_index"].cast(pl.Int64).fill_null(-1).to_numpy(),
        is_for_every_user=exclude["user"].is_null().to_numpy(),
        is_for_every_item=exclude["item"].is_null().to_numpy(),
    )


def match_saved_ids(ids: pl.Series, known_ids: pl.Series) -> np.ndarray:
    """Return the index of each of `ids` in `known_ids`, or -1, for a table in which a wrong match is no safe error.

    An unknown id matches a known one only if a spreadsheet may have changed it, and no other fits. Case matters.

    Raises:
        TableError: If an unknown id is a known one with thousands separators.
    """
    known = known_ids.to_frame("id").with_row_index("index")
    rows = ids.to_frame("id").join(known, on="id", how="left", maintain_order="left")
    if rows["index"].has_nulls():
        variants = known.select(key=_normalize_spelling(pl.col("id")), variant="index").unique("key", keep="none")
        rows = rows.with_columns(key=_normalize_spelling(pl.col("id")))
        rows = rows.join(variants, on="key", how="left", maintain_order="left")
        rows = rows.select(pl.coalesce("index", "variant"))
        _reject_thousands_separators(ids.filter(rows["index"].is_null()), known_ids)
    return rows["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def _reject_thousands_separators(unknown_ids: pl.Series, known_ids: pl.Series) -> None:
    """Raise `TableError` for an id such as `1,057` if 1057 is known. It is not matched, since it may be two ids."""
    grouped_ids = unknown_ids.filter(unknown_ids.str.contains(GROUPED_DIGITS_PATTERN))
    grouped_ids = grouped_ids.filter(grouped_ids.str.replace_all(r"\D", "").is_in(known_ids.implode()))
    if len(grouped_ids):
        raise TableError(
            f"the {unknown_ids.name} {grouped_ids[0]!r} has a thousands separator, and would match nothing: "
            "export ids as text"
        )


def _is_wildcard(column: pl.Expr, known_ids: pl.Series) -> pl.Expr:
    return column.str.to_lowercase().is_in(WILDCARDS) & ~column.is_in(known_ids.implode())


def _add_index_column(exclude: pl.DataFrame, entity: str, known_ids: pl.Series) -> pl.DataFrame:
    """Add the column `{entity}_index`. A row with an unknown id is repeated for each known id that normalizes alike."""
    index_column = f"{entity}_index"
    known = known_ids.to_frame("id").with_row_index(index_column)
    exclude = exclude.join(known, left_on=entity, right_on="id", how="left")
    is_unknown = pl.col(index_column).is_null() & pl.col(entity).is_not_null()
    unmatched = exclude.filter(is_unknown).drop(index_column)
    if not len(unmatched):
        return exclude
    rematched = unmatched.join(known, left_on=_normalize_ids(entity), right_on=_normalize_ids("id"), how="left")
    return pl.concat([exclude.filter(~is_unknown), rematched.select(exclude.columns)])


def _normalize_ids(column: str) -> pl.Expr:
    return _normalize_spelling(pl.col(column)).str.to_lowercase().str.strip_chars_start("0")


def _normalize_spelling(ids: pl.Expr) -> pl.Expr:
    """Remove padding, invisible characters, differences in accent encoding, and a number's first zeros and `.0`."""
    stripped = ids.str.normalize("NFC").str.replace_all(r"\p{Cf}", "").str.strip_chars()
    return stripped.str.replace(INTEGER_FLOAT_PATTERN, "${1}").str.replace(r"^0+(\d+)$", "${1}")


def _validate_matches(exclude: pl.DataFrame, entity: str, known_ids: pl.Series, hint: str) -> None:
    """Raise `TableError` if the user or item ids in `exclude` appear to come from another system.

    Unknown ids are normal. It is an error if all are unknown, unless the rows are marked `may_be_unknown` (as an
    earlier list for new users is), if most are known ids with another prefix, or if one is a known id followed
    by a delimiter, as in a list of ids or a comment.
    """
    distinct = exclude.drop_nulls(entity).unique(entity, maintain_order=True)
    unknown_ids = distinct.filter(pl.col(f"{entity}_index").is_null())[entity]
    if not len(unknown_ids):
        return
    if len(unknown_ids) == len(distinct) and not exclude["may_be_unknown"].all():
        raise TableError(f"none of the {entity}s in `exclude` is in the tables, {hint}")
    joined_ids = unknown_ids.filter(unknown_ids.str.extract(LEADING_ID_PATTERN).is_in(known_ids.implode()))
    if len(joined_ids):
        raise TableError(
            f"the {entity} {joined_ids[0]!r} in `exclude` is a known id followed by other text, and would match "
            "nothing: give one id per row, without a comment"
        )
    _reject_thousands_separators(unknown_ids, known_ids)
    known_numbers = known_ids.str.extract(NUMBERED_ID_PATTERN)
    prefixed_ids = unknown_ids.filter(unknown_ids.str.extract(NUMBERED_ID_PATTERN).is_in(known_numbers.implode()))
    if 2 * len(prefixed_ids) > len(distinct):
        raise TableError(
            f"most {entity}s in `exclude`, such as {prefixed_ids[0]!r}, are spelled unlike the tables', {hint}"
        )
    if 2 * len(unknown_ids) > len(distinct):
        logger.warning("most %ss in `exclude`, such as %r, are not in the tables", entity, unknown_ids[0])
    else:
        logger.info("%d %ss in `exclude`, such as %r, are not in the tables", len(unknown_ids), entity, unknown_ids[0])
