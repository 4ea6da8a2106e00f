"""`Tables`, the immutable, indexed form of all input data: ids, the follower graph, the action log and attributes.

Users and items are indices into two vocabularies, and all times are int64 ticks of one `TimeEncoding`. An adoption is a
user's first action on an item, among the action types that count as adoption. Build instances with
`reading.read_tables`.

Freshly read tables are compact: their ids are sorted, and their rows are contiguous. `Tables.append` keeps every index
and shares memory with its parent, so its result is not. Only the history features and validation read such tables; any
other code needs `Tables.compact` first.
"""

import hashlib
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeVar
from uuid import UUID, uuid4

import numpy as np
import polars as pl

from influence.data.action_appending import append_activity, compute_adoption_edits, index_activity
from influence.data.action_index import encode_actions
from influence.data.activity import ActivityLog, RowSelection
from influence.data.attributes import AttributeTable
from influence.data.compaction import compact_activity, compact_adjacency, compact_log
from influence.data.derived import MaintainedValues, TableChange
from influence.data.edge_appending import apply_edge_change, merge_edges, reserve_graph_rows
from influence.data.first_times import find_first_action_times, find_first_edge_times
from influence.data.graph import MIN_TIME, EdgeList, Graph
from influence.data.lineage import Ancestor
from influence.data.log import MAX_TIME, EventLog, IdRanks, build_log
from influence.data.readers import EmptyTableError, ParsedActions, ParsedAttributes, ParsedFollows, encode_ids
from influence.data.splicing import LogEdits, reserve_log_rows, splice_log
from influence.data.vocabulary import Vocabulary
from influence.errors import OptionError
from influence.io.database_url import DatabaseTable, parse_database_url
from influence.io.ids import BLOCK_ROWS
from influence.io.paths import resolve_input_paths
from influence.io.sources import TableSource
from influence.io.time_encoding import TimeEncoding
from influence.runtime import reject_forked_process

INTEGER_DTYPES = {f"{sign}Int{bits}": getattr(pl, f"{sign}Int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)}
Entity = Literal["user", "item"]
ENTITIES: tuple[Entity, Entity] = ("user", "item")
T = TypeVar("T")
MAX_ANCESTORS = 128  # how many earlier versions appended tables keep a record of
# An append compacts the tables once the unsorted ids exceed both this count and this fraction of the sorted ones.
MAX_ADDED_IDS = 1 << 15
MAX_ADDED_ID_FRACTION = 1 / 8


@dataclass(frozen=True, eq=False)
class Tables:
    """All input data, indexed. Instances are immutable; methods return modified copies."""

    users: Vocabulary  # the user ids of all tables
    items: Vocabulary
    graph: Graph  # it has no edges if there is no follows table
    log: EventLog  # the adoptions
    time_encoding: TimeEncoding
    user_attributes: AttributeTable | None = None  # the users table
    source_names: dict[str, str] = field(default_factory=dict)  # each table's name in messages, by keys like "follows"
    id_types: dict[str, str] = field(default_factory=dict)  # the caller's integer type for "user" and "item"
    column_mapping: dict[str, str] = field(default_factory=dict)  # the `column` option that they were read with
    item_attributes: AttributeTable | None = None  # the items table
    activity: ActivityLog | None = None  # only if the actions have types or values, or with `repeats`
    repeats: bool = False  # whether a user's later actions on an item are events too
    repeat_fraction: float = 0.0  # of the rows of an adoption type that were first read, those that are no adoption
    paths: tuple[Path, ...] = ()  # the input files and directories, which outputs must not overwrite
    databases: tuple[DatabaseTable, ...] = ()  # likewise, the input tables and queries in databases
    text_encoding: str | None = None  # the `encoding` option that they were read with
    ancestors: tuple[Ancestor, ...] = field(default=(), repr=False)  # the most recent first
    is_compact: bool = True
    version: UUID = field(default_factory=uuid4, init=False, repr=False)  # identifies the rows, and outlives the object
    maintained: MaintainedValues = field(default_factory=MaintainedValues, init=False, repr=False)

    def __repr__(self) -> str:
        tables = self.compact()  # The arrays of appended tables have unused slots.
        counts = {"users": len(tables.users), "items": len(tables.items), "adoptions": len(tables.log.time)}
        if self.has_graph:
            counts["edges"] = len(tables.graph.followees.user) // (2 if self.graph.undirected else 1)
        sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        return f"Tables({sizes}, until {self.time_encoding.format_time(self.last_action_time)})"

    @property
    def has_graph(self) -> bool:
        return len(self.graph.followees.user) > 0

    def require_graph(self, subject: str) -> None:
        """Raise `OptionError` if there is no graph. `subject` names what needs one, such as "`explain`"."""
        if not self.has_graph:
            raise OptionError(f"{subject} needs a graph, and there is none: give `follows`, in training too")

    @property
    def events(self) -> EventLog:
        """The rows that are forecast: the adoptions, and with `repeats` every later action of an adoption type."""
        if not self.repeats or self.activity is None:
            return self.log
        return index_activity(self, RowSelection(with_repeats=True)).log

    @property
    def id_ranks(self) -> IdRanks:
        return None if self.users.is_sorted and self.items.is_sorted else (self.users.ranks, self.items.ranks)

    @cached_property
    def last_action_time(self) -> int:
        """The latest time of an action of any type."""
        return int(self.log.time[-1] if self.activity is None else self.activity.time.max())

    def get_vocabulary(self, entity: str) -> Vocabulary:
        """Return the vocabulary of `entity`, which is "user" or "item"."""
        return self.users if entity == "user" else self.items

    def get_attributes(self, entity: str) -> AttributeTable | None:
        """Return the attribute table of `entity`, which is "user" or "item", if there is one."""
        return self.user_attributes if entity == "user" else self.item_attributes

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """A hash of each table's content, independent of its file format, its row order and the other tables."""
        if not self.is_compact:
            return self.compact().fingerprint
        edges = self.graph.followees
        log = self.log
        degree = np.diff(edges.start)
        adoption_counts = np.diff(log.user_offsets)
        is_connected = self.graph.get_connected_mask()
        user_rank = np.cumsum(is_connected, dtype=np.int32)
        is_adopted = np.diff(log.item_offsets) > 0
        item_rank = np.cumsum(is_adopted, dtype=np.int32) - np.int32(1)
        hashes = {
            "follows": _hash_columns(
                [
                    self.users.ids.filter(is_connected),
                    pl.Series(self.graph.relations, dtype=pl.String),
                    degree[is_connected],
                ],
                (
                    user_rank.take(edges.user[start : start + BLOCK_ROWS])
                    for start in range(0, len(edges.user), BLOCK_ROWS)
                ),
                [edges.time, edges.weight, edges.relation],
                [edges.validity_interval["closes"]] if len(edges.validity_interval) else [],
            ),
            "actions": _hash_columns(
                [
                    self.users.ids.filter(adoption_counts > 0),
                    self.items.ids.filter(is_adopted),
                    adoption_counts[adoption_counts > 0],
                ],
                [item_rank[log.lookup_item], log.lookup_time],
                self._list_activity_columns(),
            ),
        }
        for entity in ENTITIES:
            table = self.get_attributes(entity)
            if table is not None and (table.frame.width or table.has_timestamps or entity == "item"):
                hashes[f"{entity}s"] = _hash_attributes(
                    table, self.get_vocabulary(entity).ids, entity == "item" or table.has_timestamps
                )
        return hashes

    def _list_activity_columns(self) -> list[pl.Series | np.ndarray]:
        activity = self.activity
        if activity is None:
            return []
        return [
            self.users.keys[activity.user],
            self.items.keys[activity.item],
            activity.time,
            activity.action_type,
            np.nan_to_num(activity.value, nan=np.inf),
            activity.adoption_mask,
            pl.Series(activity.action_types),
        ]

    def append(
        self,
        actions: TableSource = None,
        follows: TableSource = None,
        users: TableSource = None,
        items: TableSource = None,
    ) -> "Tables":
        """Return new tables with more rows. They give the same scores as reading all rows again.

        The rows are parsed like the original ones, and may contain new users and items, duplicates and earlier times.
        The cost depends on the new rows, not on the log, and these tables stay valid and unchanged.

        Args:
            actions: New actions.
            follows: New edges. To end an edge, repeat its row with an `end`, no later than any row that restarts it.
            users: New rows of user attributes.
            items: New rows of item attributes.

        Raises:
            InputError: The rows cannot be parsed, or conflict with the existing rows.
        """
        reject_forked_process()
        read_rows = partial(_read_optional_rows, encoding=self.text_encoding)
        user_rows = read_rows(ParsedAttributes, users, "user", self.column_mapping)
        item_rows = read_rows(ParsedAttributes, items, "item", self.column_mapping)
        user_ids = [user_rows.entity_ids.get_unique_ids()] if user_rows else []
        known_items = self.items.append_ids(item_rows.entity_ids.get_unique_ids()) if item_rows else self.items
        action_rows = read_rows(ParsedActions, actions, self.column_mapping, known_items.ids, self.time_encoding)
        edge_rows = read_rows(ParsedFollows, follows, self.column_mapping, self.graph.undirected, self.time_encoding)
        all_items = known_items
        if action_rows:
            user_ids.append(action_rows.user.get_unique_ids())
            item_ids = [item_rows.entity_ids.get_unique_ids()] if item_rows else []
            all_items = self.items.append_ids(*item_ids, action_rows.item.get_unique_ids())
        if edge_rows:
            user_ids.append(edge_rows.ids)
        all_users = self.users.append_ids(*user_ids)

        parent = self
        columns: list[np.ndarray] = []
        action_types: tuple[str, ...] = ()
        if action_rows and self.activity is None and not action_rows.has_types_or_values:
            columns = [
                encode_ids(action_rows.user, all_users),
                encode_ids(action_rows.item, all_items),
                action_rows.time,
            ]
        elif action_rows:
            activity = self.activity or _convert_to_activity(self.log)
            parent = self if self.activity else replace(self, activity=activity)
            columns, action_types, _ = encode_actions(
                action_rows, all_users, all_items, activity.adoption_types, activity.action_types
            )
        edges = edge_rows.to_edge_list(all_users) if edge_rows else None
        first_action_time = int(action_rows.time.min()) if action_rows else MAX_TIME
        first_times = [first_action_time]
        if edges is not None:
            first_times.append(MIN_TIME if edges.time is None else int(edges.time.min()))
        attribute_tables: dict[str, Any] = {}
        for entity, rows, vocabulary in (("user", user_rows, all_users), ("item", item_rows, all_items)):
            table = self.get_attributes(entity)
            table = table and table.reserve_entities(len(vocabulary))
            if rows:
                table = rows.to_attribute_table(vocabulary, self.time_encoding, table)
                first_times.append(self._find_first_attribute_use(entity, rows.row_entities, rows.row_times))
            attribute_tables[f"{entity}_attributes"] = table

        summary = Ancestor(
            self.version, first_action_time, min(first_times), bool(edge_rows), bool(user_rows or item_rows)
        )
        sources = (actions, follows, users, items)
        tables = parent.append_encoded_rows(
            all_users,
            all_items,
            columns,
            action_types,
            edges,
            **attribute_tables,
            source_names={f"{rows.entity}s": rows.name for rows in (user_rows, item_rows) if rows} | self.source_names,
            paths=tuple(dict.fromkeys(self.paths + resolve_input_paths(*sources))),
            databases=tuple(dict.fromkeys([*self.databases, *filter(None, map(parse_database_url, sources))])),
            ancestors=(summary, *(ancestor.extend_with(summary) for ancestor in self.ancestors[: MAX_ANCESTORS - 1])),
        )
        has_many_added_ids = any(
            len(vocabulary.added_sort_keys) > max(MAX_ADDED_IDS, MAX_ADDED_ID_FRACTION * vocabulary.sorted_count)
            for vocabulary in (all_users, all_items)
        )
        return tables.compact() if has_many_added_ids else tables

    def _find_first_attribute_use(self, entity: str, indices: np.ndarray, times: np.ndarray) -> int:
        """Return the first time at which one of these new attribute rows describes a user or item of these tables.

        That is a dated row's own time. An undated row counts from the first action or edge of its user or item.
        """
        indices = indices[(times == MIN_TIME) & (indices < len(self.get_vocabulary(entity)))]
        first_times = [times[times > MIN_TIME], find_first_action_times(self, entity, indices)]
        if entity == "user":
            first_times.append(find_first_edge_times(self.graph, indices))
        return int(np.concatenate(first_times).min(initial=MAX_TIME))

    def append_encoded_rows(
        self,
        users: Vocabulary,
        items: Vocabulary,
        action_columns: list[np.ndarray],
        action_types: tuple[str, ...] = (),
        edges: EdgeList | None = None,
        **fields: Any,
    ) -> "Tables":
        """Return new tables with more rows, which are indexed by `users` and `items`.

        Args:
            users: A vocabulary that was appended from `self.users`.
            items: Likewise for `self.items`.
            action_columns: No columns, or [user, item, time], with [action_type, value] if there is an `activity`.
            action_types: The types that `action_type` indexes, which include the earlier ones.
            edges: New edges.
            **fields: Other fields to replace.
        """
        log = reserve_log_rows(self.log, len(users), len(items))
        activity = self.activity
        activity_change = None
        edits = LogEdits.create_empty()
        if action_columns and activity is None:
            edits = compute_adoption_edits(log, *action_columns)
        elif action_columns and activity is not None:
            activity, activity_change = append_activity(activity, action_columns, action_types, len(users))
            edits = activity_change.compute_edits(RowSelection())
        log, _ = splice_log(log, [], edits, users, items)
        graph = reserve_graph_rows(self.graph, len(users))
        edge_change = None if edges is None else merge_edges(graph, edges, users)
        has_new_columns = False
        if edge_change is not None:
            graph = apply_edge_change(graph, edge_change, users)
            has_new_columns = graph.followees.column_names != self.graph.followees.column_names
        fields = {"graph": graph} | fields
        tables = replace(self, users=users, items=items, log=log, activity=activity, is_compact=False, **fields)
        change = TableChange(self, tables, activity_change, edge_change)
        tables.maintained.inherit_values(self.maintained, self, change, has_new_columns)
        return tables

    def compact(self) -> "Tables":
        """Return the tables that a fresh read of the same rows gives. After an append, the first call copies them."""
        return self if self.is_compact else self._compact_copy

    @cached_property
    def _compact_copy(self) -> "Tables":
        users = self.users
        items = self.items
        tables = replace(
            self,
            users=users.sort_ids(),
            items=items.sort_ids(),
            graph=self.graph.map_directions(partial(compact_adjacency, users=users)),
            log=compact_log(self.log, users, items),
            activity=self.activity and compact_activity(self.activity, users, items),
            user_attributes=self.user_attributes and self.user_attributes.reorder_entities(users.sort_order),
            item_attributes=self.item_attributes and self.item_attributes.reorder_entities(items.sort_order),
            is_compact=True,
        )
        object.__setattr__(tables, "version", self.version)
        return tables

    def copy_with_graph(self, graph: Graph) -> "Tables":
        """Return tables that share the maintained values of these. `graph` must have the same edges and end times."""
        tables = replace(self, graph=graph)
        object.__setattr__(tables, "maintained", self.maintained)
        return tables

    def truncate_at(self, time: int) -> "Tables":
        """Return the tables as of `time`: no later action or attribute row, and only valid edges. All ids are kept."""
        if not self.is_compact:
            return self.compact().truncate_at(time)
        return replace(
            self.drop_actions_after(time),
            graph=self.graph.snapshot_at(time),
            user_attributes=self.user_attributes and self.user_attributes.truncate_at(time),
            item_attributes=self.item_attributes and self.item_attributes.truncate_at(time),
        )

    def drop_actions_after(self, time: int) -> "Tables":
        """Return these tables without the actions after `time`. The ids, the edges and the attributes stay."""
        times = (self.activity or self.log).time
        return self.replace_action_times(np.where(times <= time, times, MAX_TIME))

    def replace_action_times(self, time: np.ndarray) -> "Tables":
        """Replace the time of each row of `activity`, or of `log` if that is None, dropping rows at `MAX_TIME`."""
        keep = time < MAX_TIME
        sizes = (len(self.users), len(self.items))
        rows = self.activity
        if rows is None:
            log = build_log(*sizes, self.log.user[keep], self.log.item[keep], time[keep], self.id_ranks)
            return replace(self, ancestors=(), log=log)
        columns = [column[keep] for column in (rows.user, rows.item, time, rows.action_type, rows.value)]
        activity = ActivityLog.from_columns(columns, rows.action_types, rows.adoption_types)
        return replace(self, ancestors=(), log=activity.build_adoption_log(*sizes, self.id_ranks), activity=activity)

    def restore_id_types(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Cast the id columns of `frame` to the integer dtype of the input tables, unless that would change an id."""
        for column, entity in (("user", "user"), ("follower", "user"), ("followee", "user"), ("item", "item")):
            dtype_name = self.id_types.get(entity) if column in frame else None
            ids = cast_ids_to_integers(frame[column].cast(pl.String), dtype_name) if dtype_name else None
            if ids is not None:
                frame = frame.clone().replace_column(frame.get_column_index(column), ids)
        return frame


def _read_optional_rows(reader: Callable[..., T], source: TableSource, *arguments: Any, **keywords: Any) -> T | None:
    """Return `reader(source, ...)`, or None if `source` has no rows that pass the table's filters."""
    if source is None or (isinstance(source, Sized) and not len(source)):
        return None
    try:
        return reader(source, *arguments, **keywords)
    except EmptyTableError:
        return None


def _convert_to_activity(log: EventLog) -> ActivityLog:
    """Return the adoptions as actions without types or values."""
    columns = [log.user, log.item, log.time, np.zeros(len(log.time)), np.full(len(log.time), np.nan)]
    return ActivityLog.from_columns(columns, [""], [])


def cast_ids_to_integers(ids: pl.Series, dtype_name: str) -> pl.Series | None:
    """Cast text ids to an integer dtype, or return None if any id would not convert back to the same text."""
    numbers = ids.cast(INTEGER_DTYPES[dtype_name], strict=False)
    return numbers if numbers.cast(pl.String).equals(ids) else None


def _hash_attributes(table: AttributeTable, ids: pl.Series, include_all_rows: bool) -> str:
    """Hash an attribute table. Without `include_all_rows`, times and all-null rows are omitted."""
    frame = table.frame[sorted(table.frame.columns)]
    ids = ids.gather(table.get_row_entities())
    if not include_all_rows:
        has_value = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        frame = frame.filter(has_value)
        ids = ids.filter(has_value)
    values = (column if column.dtype == pl.String else column.fill_null(np.inf).to_numpy() for column in frame)
    return _hash_columns(
        [ids, pl.Series(frame.columns, dtype=pl.String)], values, [table.time] if include_all_rows else []
    )


def _hash_columns(*groups: Iterable[pl.Series | np.ndarray]) -> str:
    """Return the SHA-256 of arrays and text columns, each prefixed by its length so that boundaries are unambiguous."""
    digest = hashlib.sha256()
    for part in (part for group in groups for part in group):
        digest.update(len(part).to_bytes(8, "little"))
        if isinstance(part, pl.Series):
            digest.update(part.str.len_bytes().cast(pl.Int64).fill_null(-1).to_numpy().tobytes())
            digest.update(part.str.join("").item().encode())
        else:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()
