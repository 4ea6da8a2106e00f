"""Indexes parsed action rows and validates their action types (such as "view" and "buy").

An adoption is a user's first action on an item, among the actions whose type is an adoption type. All other actions are
history: models use them as inputs but do not predict them.
"""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from influence.data.activity import ActivityLog
from influence.data.log import EventLog, build_log
from influence.data.readers import ParsedActions, encode_ids
from influence.data.vocabulary import Vocabulary
from influence.errors import OptionError, TableError
from influence.io.cells import INTEGER_FLOAT_PATTERN, NULL_TOKEN_PATTERN

MAX_LISTED_TYPES = 20  # the maximum number of action types that an error message lists


def index_actions(
    rows: ParsedActions,
    users: Vocabulary,
    items: Vocabulary,
    adoption_types: Sequence[str],
    keep_repeats: bool = False,
) -> tuple[EventLog, ActivityLog | None]:
    """Index parsed actions.

    Args:
        rows: The parsed actions.
        users: The vocabulary of user ids.
        items: The vocabulary of item ids.
        adoption_types: The action types that count as adoption. May be empty if there is at most one type.
        keep_repeats: Whether to return all actions even if none has a type or a value.

    Returns:
        The adoptions, and all actions, or None if no action has a type or a value.

    Raises:
        OptionError: `adoption_types` is required but empty, or names a type that does not occur.
        TableError: The action column is missing from rows that need it, or has misspelled or missing types.
    """
    if not (keep_repeats or adoption_types or rows.has_types_or_values):
        user, item = encode_ids(rows.user, users), encode_ids(rows.item, items)
        return build_log(len(users), len(items), user, item, rows.time), None
    activity = ActivityLog.from_columns(*encode_actions(rows, users, items, adoption_types))
    return activity.build_adoption_log(len(users), len(items)), activity


def encode_actions(
    rows: ParsedActions,
    users: Vocabulary,
    items: Vocabulary,
    adoption_types: Sequence[str],
    earlier_types: tuple[str, ...] = (),
) -> tuple[list[np.ndarray], tuple[str, ...], list[str]]:
    """Return the arguments of `ActivityLog.from_columns`. The action types include `earlier_types`, of earlier rows.

    The other arguments and the errors are those of `index_actions`.
    """
    has_types = len(rows.action_type.get_unique_ids()) > 0
    if earlier_types and has_types != (earlier_types != ("",)):
        raise TableError(f"only some of the rows have an action column, with {rows.name}: give it in all or none")
    if adoption_types and not has_types:
        fix = "name it with `column={'action': 'NAME'}`"
        raise TableError(f"{rows.name} has no action column, in which to find the types that `action` names: {fix}")
    known_types = pl.Series(earlier_types if has_types else ("",), dtype=pl.String)
    types = Vocabulary(pl.concat([known_types, rows.action_type.get_unique_ids()]))
    adoption_types = [name if name in types.ids else _normalize_action_type(name) for name in adoption_types]
    _validate_action_types(types.ids.to_list(), adoption_types, rows.name)
    columns = [
        encode_ids(rows.user, users),
        encode_ids(rows.item, items),
        rows.time,
        encode_ids(rows.action_type, types) if has_types else np.zeros(len(rows.time), np.int32),
        np.asarray(rows.value) if len(rows.value) else np.full(len(rows.time), np.nan),
    ]
    return columns, tuple(types.ids), adoption_types


def _normalize_action_type(action_type: str) -> str:
    """Convert Python's `True` or `1.0` to the text that a boolean or float column is read as ("true", "1")."""
    return (
        action_type.lower() if action_type in ("True", "False") else re.sub(INTEGER_FLOAT_PATTERN, r"\1", action_type)
    )


def _validate_action_types(action_types: list[str], adoption_types: Sequence[str], name: str) -> None:
    """Reject missing or unknown adoption types, types that differ only in case or padding, and null markers."""
    listing = ", ".join(repr(action_type[:40]) for action_type in action_types[:MAX_LISTED_TYPES])
    if len(action_types) > MAX_LISTED_TYPES:
        listing += ", ..."
    if len(action_types) > 1 and not adoption_types:
        raise OptionError(
            f"{name} has {len(action_types):,} types of action ({listing}): name those that count as adoption with "
            "`action`, and the others are history. To count them all alike, give `column={'action': ''}`"
        )
    missing_types = set(adoption_types) - set(action_types)
    if missing_types:
        raise OptionError(f"{name} has no action of type {min(missing_types)!r} (it has: {listing}): check `action`")
    spellings = {action_type.strip().casefold(): action_type for action_type in adoption_types}
    for action_type in sorted(set(action_types) - set(adoption_types)):
        variant = spellings.get(action_type.strip().casefold())
        if variant:
            fix = "spell them alike, or name both in `action`"
            raise TableError(f"{name} has the types {variant!r} and {action_type!r}: {fix}")
        if re.search(NULL_TOKEN_PATTERN, action_type):
            fix = "fill it in or remove its rows"
            raise TableError(f"{name}: the action {action_type!r} marks a missing value: {fix}")
