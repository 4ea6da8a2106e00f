"""Entry points that read the user's tables: the follower graph, the action log, attributes, queries and exclusions.

`read_tables` cross-validates the tables and indexes them with shared id vocabularies and one `TimeEncoding`, which
converts times to int64 ticks. An adoption is a user's first action on an item.
"""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from influence.data.action_index import index_actions
from influence.data.graph import Graph, build_graph
from influence.data.log import MAX_TIME
from influence.data.readers import ColumnMapping, ParsedActions, ParsedAttributes, ParsedFollows, ensure_item_column
from influence.data.tables import INTEGER_DTYPES, Tables, cast_ids_to_integers
from influence.data.vocabulary import Vocabulary, merge_id_columns
from influence.errors import TableError, ValidationError
from influence.io.cells import INTEGER_FLOAT_PATTERN, cast_ids_to_text, parse_required_ids, reject_cells, validate_ids
from influence.io.database_url import parse_database_url
from influence.io.ids import IdColumn
from influence.io.paths import resolve_input_paths
from influence.io.sources import TableSource, get_source_name, read_batches
from influence.io.time_encoding import TimeEncoding

logger = logging.getLogger("influence")

# Thresholds on the share of the smaller table's ids that the other table also has.
# In a real sample of Digg it is 0.16.
MIN_ID_OVERLAP = 0.02
WARNING_ID_OVERLAP = 0.1


def read_tables(
    follows: TableSource,
    actions: TableSource,
    users: TableSource | None = None,
    items: TableSource | None = None,
    *,
    action: Sequence[object] = (),
    repeats: bool = False,
    undirected: bool = False,
    columns: ColumnMapping = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    time_encoding: TimeEncoding | None = None,
    is_numeric: Mapping[str, Mapping[str, bool]] | None = None,
) -> Tables:
    """Read, validate and index the tables.

    Each table is a file, a directory or glob pattern of parts, a database URL, a frame or an Arrow table.

    Args:
        follows: The edges, if any. May be a networkx or DGL graph or a scipy matrix, where u -> v means u follows v.
        actions: The action log.
        users: User attributes.
        items: Item attributes.
        action: The action types that count as adoption.
        repeats: Whether a user's later actions on an item are events too.
        undirected: Whether each edge holds in both directions.
        columns: Maps standard column names to the tables' own. An empty name, as in `{"value": ""}`, ignores a column.
        time_unit: The unit of numeric times.
        date_format: The format of text times.
        encoding: The encoding of text files, or None for UTF-8.
        time_encoding: A trained run's encoding, so that these tables get the same ticks.
        is_numeric: `is_numeric[entity][name]` says whether that run read a "user" or "item" attribute as a number or as
            a category. The types of other attributes are inferred.

    Raises:
        TableError: A table cannot be parsed.
        OptionError: `action` does not match the action types.
        ValidationError: The ids or the times of two tables do not match.
        ResourceError: The tables do not fit in memory.
    """
    is_numeric = is_numeric or {}
    parsed_users = None if users is None else ParsedAttributes(users, "user", columns, is_numeric.get("user"), encoding)
    parsed_items = None if items is None else ParsedAttributes(items, "item", columns, is_numeric.get("item"), encoding)
    parsed_actions = ParsedActions(
        actions,
        columns,
        parsed_items.entity_ids.get_unique_ids() if parsed_items else (),
        time_encoding,
        time_unit,
        date_format,
        encoding,
    )
    known_users = parsed_actions.user.get_unique_ids()
    source_names = {"actions": parsed_actions.name}
    parsed_follows = None
    if follows is not None:
        parsed_follows = ParsedFollows(follows, columns, undirected, parsed_actions.time_encoding, encoding=encoding)
        parsed_follows.validate_numbering(parsed_actions)
        _validate_id_overlap(parsed_follows.ids, parsed_follows.name, known_users, parsed_actions.name)
        known_users = merge_id_columns(parsed_follows.ids, known_users)
        source_names["follows"] = parsed_follows.name
    user_ids = _build_vocabulary(known_users, parsed_users)
    item_ids = _build_vocabulary(parsed_actions.item.get_unique_ids(), parsed_items)
    _warn_about_unicode_duplicates(pl.concat([user_ids.ids, item_ids.ids]))
    user_attributes = parsed_users.to_attribute_table(user_ids, parsed_actions.time_encoding) if parsed_users else None
    item_attributes = parsed_items.to_attribute_table(item_ids, parsed_actions.time_encoding) if parsed_items else None
    source_names |= {f"{table.entity}s": table.name for table in (parsed_users, parsed_items) if table}
    id_types = _infer_id_type("user", parsed_actions.user, user_ids) | _infer_id_type(
        "item", parsed_actions.item, item_ids
    )
    adoption_types = [action] if isinstance(action, str) else [str(action_type) for action_type in action]
    adoptions, activity = index_actions(parsed_actions, user_ids, item_ids, adoption_types, keep_repeats=repeats)
    adopting_row_count = len(parsed_actions.time)
    if activity is not None:
        adopting_row_count = int(activity.get_type_mask(activity.adoption_types or activity.action_types).sum())
    if parsed_follows is None:
        graph = build_graph(len(user_ids), np.empty(0, np.int32), np.empty(0, np.int32))
    else:
        graph = parsed_follows.to_graph(user_ids)
        _validate_edge_times(graph, parsed_follows.name, parsed_actions)
    return Tables(
        users=user_ids,
        items=item_ids,
        graph=graph,
        log=adoptions,
        time_encoding=parsed_actions.time_encoding,
        user_attributes=user_attributes,
        item_attributes=item_attributes,
        activity=activity,
        repeats=repeats,
        repeat_fraction=1 - len(adoptions.time) / adopting_row_count,
        source_names=source_names,
        id_types=id_types,
        column_mapping=dict(columns or {}),
        text_encoding=encoding,
        paths=resolve_input_paths(follows, actions, users, items),
        databases=tuple(filter(None, map(parse_database_url, (follows, actions, users, items)))),
    )


def _build_vocabulary(ids: pl.Series, table: ParsedAttributes | None) -> Vocabulary:
    """Build a vocabulary of `ids` and the ids of the users or items `table`, after validating their overlap."""
    if table is None:
        return Vocabulary(ids)
    _validate_id_overlap(
        table.entity_ids.get_unique_ids(), table.name, ids.unique(), "the other tables", f"{table.entity}s"
    )
    return Vocabulary(merge_id_columns(ids, table.entity_ids.get_unique_ids()))


def read_graph(
    follows: TableSource,
    *,
    undirected: bool = False,
    columns: ColumnMapping = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
) -> tuple[Vocabulary, Graph]:
    """Read only the follows table, and return the user vocabulary and the graph of currently valid edges.

    If the latest `end` is also the most common, it is treated as a placeholder for no end, such as 9999-12-31 or the
    export time. The arguments are those of `read_tables`.

    Raises:
        TableError: The table cannot be parsed.
        ValidationError: Nearly all edges have ended.
    """
    parsed_follows = ParsedFollows(follows, columns, undirected, None, time_unit, date_format, encoding)
    users = Vocabulary(parsed_follows.ids)
    graph = parsed_follows.to_graph(users)
    closes = graph.followees.validity_interval["closes"]
    (common_end, common_end_count) = graph.find_most_common_end(MAX_TIME - 1)
    end_is_placeholder = common_end_count > (closes == MAX_TIME).sum() and common_end == closes[closes < MAX_TIME].max()
    now = (parsed_follows.time_encoding.get_current_tick() if len(closes) else None) or MAX_TIME
    graph = graph.snapshot_at(min(common_end - 1, now) if end_is_placeholder else now)
    if not end_is_placeholder and common_end_count > 10 * len(graph.followees.user):
        raise ValidationError(
            f"all or nearly all edges in {parsed_follows.name} have ended: leave `end` empty for a current edge"
        )
    return users, graph


def read_queries(
    source: TableSource,
    time_encoding: TimeEncoding,
    columns: ColumnMapping = None,
    *,
    items: Vocabulary | None = None,
    encoding: str | None = None,
) -> pl.DataFrame:
    """Read queries in their given order: `user` and `item` as text, and `time` in ticks.

    The item column is optional if `items` has only one id.
    """
    frames = []
    for batch in read_batches(source, "queries", columns, encoding):
        with batch.locate_errors() as frame:
            frame = ensure_item_column(frame, items.ids if items else (), get_source_name(source, "queries"))
            time_encoding.validate_unit(frame["time"], get_source_name(source, "queries"), "the action log")
            ids = _parse_pair_ids(frame, get_source_name(source, "queries"))
            frames.append(ids.with_columns(time=time_encoding.parse_column(frame["time"], batch.decimal_comma)))
    if not frames:
        raise TableError(f"{get_source_name(source, 'queries')} is empty: give at least one row of user, item and time")
    return frames[0] if len(frames) == 1 else pl.concat(frames)


def read_seeds(
    source: TableSource, columns: ColumnMapping, items: pl.Series, encoding: str | None = None
) -> pl.DataFrame:
    """Read hypothetical adoptions (`if_adopted`) as distinct `user` and `item` text pairs.

    The item column is optional if `items` has only one id.
    """
    frames = []
    name = get_source_name(source, "if_adopted")
    for batch in read_batches(source, "if_adopted", columns, encoding):
        with batch.locate_errors() as frame:
            frames.append(_parse_pair_ids(ensure_item_column(frame, items, name), name))
    if not frames:
        raise TableError(f"{name} is empty: give at least one row of user and item")
    return pl.concat(frames).unique(maintain_order=True)


def _parse_pair_ids(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    ids = {column: parse_required_ids(frame[column]).cast(pl.String) for column in ("user", "item")}
    validate_ids(pl.concat(ids.values()), name)
    return pl.DataFrame(ids)


def read_exclusions(source: TableSource, columns: ColumnMapping = None, encoding: str | None = None) -> pl.DataFrame:
    """Read the pairs to exclude from predictions: distinct `user` and `item` as text, where null matches every id.

    The column `may_be_unknown` marks rows whose ids need not exist: those of a list that `predict` wrote, and lines
    above the header, which may be a title. A missed exclusion is worse than an extra one, so an id that pandas may have
    rewritten as `12.0` is listed in both spellings.
    """
    frames = [pl.DataFrame(schema={"user": pl.String, "item": pl.String, "may_be_unknown": pl.Boolean})]
    for batch in read_batches(source, "exclude", columns, encoding):
        with batch.locate_errors() as frame:
            null_ids = pl.Series("user", dtype=pl.String).clear(len(frame))
            user = cast_ids_to_text(frame.get_column("user", default=null_ids))
            item = cast_ids_to_text(frame.get_column("item", default=null_ids))
            reject_cells(user.is_null() & item.is_null(), user, "is empty: fill it in or remove the row")
        validate_ids(pl.concat([user, item]), get_source_name(source, "exclude"))
        user_spellings = [user, user.str.replace(INTEGER_FLOAT_PATTERN, "${1}")]
        item_spellings = [item, item.str.replace(INTEGER_FLOAT_PATTERN, "${1}")]
        flags = {"may_be_unknown": "probability" in frame or batch.above_header}
        frames += [
            pl.DataFrame({"user": user_ids, "item": item_ids} | flags)
            for user_ids in user_spellings
            for item_ids in item_spellings
        ]
    return pl.concat(frames).unique(maintain_order=True)


def _validate_id_overlap(
    ids: pl.Series, name: str, other_ids: pl.Series, other_name: str, entity_label: str = "users"
) -> None:
    """Warn if two tables share few of their distinct ids, and raise `ValidationError` if they share almost none."""
    shared_count = int(ids.is_in(other_ids.implode()).sum())
    smaller_count = min(len(ids), len(other_ids))
    if shared_count >= WARNING_ID_OVERLAP * smaller_count:
        return
    examples, other_examples = (", ".join(map(repr, column.bottom_k(2).sort())) for column in (ids, other_ids))
    message = (
        f"the ids in {name} ({len(ids):,} {entity_label}, such as {examples}) and in {other_name} "
        f"({len(other_ids):,}, such as {other_examples}) hardly overlap, with {shared_count:,} in both: "
        "export one kind of id in each, or name its column with `column`"
    )
    if shared_count < MIN_ID_OVERLAP * smaller_count:
        raise ValidationError(message)
    logger.warning(message)


def _validate_edge_times(graph: Graph, name: str, parsed_actions: ParsedActions) -> None:
    if not len(graph.followees.time):
        return
    first_edge_time = graph.followees.time.min()
    last_action_time = parsed_actions.time.max()
    if first_edge_time > last_action_time:
        format_time = parsed_actions.time_encoding.format_time
        raise ValidationError(
            f"the first edge in {name} begins at {format_time(first_edge_time)}, after the last action in "
            f"{parsed_actions.name} ({format_time(last_action_time)}): export both with the same time unit and origin, "
            "or ignore edge times with `column={'follows.time': ''}`"
        )


def _warn_about_unicode_duplicates(ids: pl.Series) -> None:
    """Warn about ids that differ only in Unicode normalization. They stay distinct, but are probably the same id."""
    accented = ids.filter(ids.str.len_bytes() != ids.str.len_chars()).unique().str.normalize("NFC")
    is_duplicate = accented.is_duplicated()
    if is_duplicate.any():
        message = "%r is two different ids, with its accents encoded in two ways: normalize the exports to NFC"
        logger.warning(message, accented.filter(is_duplicate).min())


def _infer_id_type(name: str, column: IdColumn, vocabulary: Vocabulary) -> dict[str, str]:
    """Return `{name: dtype}` with the column's integer dtype, or else Int64, if it holds every id; otherwise `{}`."""
    if str(column.dtype) in INTEGER_DTYPES:
        for dtype_name in (str(column.dtype), "Int64"):
            if cast_ids_to_integers(vocabulary.ids, dtype_name) is not None:
                return {name: dtype_name}
    return {}
