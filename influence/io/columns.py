"""Resolution of a source table's header to the schema columns, the column names that this package uses.

The inputs are a header and the user's `column` option. The outputs are the field index of each schema column and the
polars expressions that select them. `follows` is the edge list, `actions` the action log, and `users` and `items` are
attribute tables. `list` is an output of prediction, and the others are its inputs. Names are matched
case-insensitively, and a dotted path names a field inside a nested one.
"""

import logging
import re
from collections.abc import Mapping, Sequence

import polars as pl

from influence.errors import InputError, OptionError, TableError

logger = logging.getLogger("influence")

# Each table's required and optional columns.
TABLE_SCHEMAS = {
    "follows": (("follower", "followee"), ("time", "weight", "relation", "end", "type", "action")),
    "actions": (("user", "item", "time"), ("action", "value")),
    "users": (("user",), ("time",)),
    "items": (("item",), ("time",)),
    "queries": (("user", "item", "time"), ()),
    "if_adopted": (("user", "item"), ()),
    "exclude": (("user",), ("item", "probability")),  # `probability` identifies an earlier output of this package.
    "eligible_users": (("user",), ()),
    "eligible_items": (("item",), ()),
    "exclude_items": (("item",), ()),
    "list": (("user", "item"), ("time", "probability", "status", "horizon", "group")),
}
ID_LIST_TABLES = ("exclude", "eligible_users", "eligible_items", "exclude_items")  # Bare ids need no header.
FILTER_COLUMNS = ("follows.positive", "actions.positive", "actions.present")  # Their values select the rows to keep.
QUALIFIED_COLUMNS = [
    f"{table}.{column}" for table, (required, optional) in TABLE_SCHEMAS.items() for column in required + optional
]
MAX_COLUMNS = 10_000
# Headers under which an action log may hold event types. `data.readers` decides from the values whether it does.
EVENT_TYPE_HEADER = r"(event|action|activity|interaction|behaviou?r)([-_. ]?(type|name|kind))?|verb|type|kind"
# Headers under which an edge list may hold its `time` or `end`. Ignoring such a column would leak future edges.
EDGE_TIME_HEADERS = {
    "end": r"(.*[-_. ])?(end|ended|until|unfollowed|deleted|removed)([-_. ]?(at|on|date|time|ts))?|valid[-_ ]?to",
    "time": r"(.*[-_. ])?(at|on|ts|date|time|datetime|timestamp|since|start|created)|valid[-_ ]?from|year|day"
    r"|(creat|follow|start|add)(e|ed|ion)?(at|on|date|time)",
}
UNMAPPED = "unmapped:"  # The prefix of such a column's name in a batch.
FieldIndices = dict[str, list[int]]  # Each schema column's field index, or several for a time split over fields.


class ColumnResolver:
    """Finds one table's schema columns in a header, under their own names or those that `column` maps them to.

    `user=account` applies to every table that has such a column, `follows.time=since` to one table, which must have
    it, `follows.time=` ignores a column, `time=3` is a 1-based field number and `time=year+month+day` joins columns.

    Attributes:
        table: A key of `TABLE_SCHEMAS`.
        probe_event_types: Whether to also select unmapped columns that match `EVENT_TYPE_HEADER`.
        required: The required schema columns.
        mandatory_columns: The required columns, and the optional ones that `column` explicitly requests.
        aliases: The header names to try for each schema column, in order of preference.
        partition_values: The values of the `column=value` directories above the current file. They act as additional
            fields after the header's.
    """

    def __init__(self, table: str, columns: Mapping[str, str] | None, probe_event_types: bool = False) -> None:
        self.table = table
        self.probe_event_types = probe_event_types
        self.partition_values: dict[str, str | None] = {}
        self._reported_columns: set[str] = set()
        self.required, optional = TABLE_SCHEMAS[table]

        mapping = {_normalize_name(key): _normalize_name(alias) for key, alias in (columns or {}).items()}
        _validate_mapping(mapping)
        if table == "follows":
            mapping.pop("action", None)  # Unqualified, it refers to the action log's column.
        qualified = {key.split(".", 1)[1]: alias for key, alias in mapping.items() if key.startswith(f"{table}.")}
        # Unqualified, these three may be meant for another table, so they do not become mandatory in this one.
        specific_columns = set(optional) - {"time", "item", "type"}
        table_mapping = {column: mapping[column] for column in mapping.keys() & specific_columns} | qualified
        if table == "actions" and table_mapping.get("item") == "":
            self.required = ("user", "time")
        self.mandatory_columns = [*self.required, *(column for column, alias in table_mapping.items() if alias)]

        schema_columns = self.required + optional
        requested = {column: mapping[column] for column in schema_columns if column in mapping} | table_mapping
        used_aliases = [alias for column, alias in requested.items() if f"{table}.{column}" not in FILTER_COLUMNS]
        self.aliases = {
            column: [requested[column]] if requested.get(column) else [] for column in (*self.required, *requested)
        }
        for column in schema_columns:
            if column not in table_mapping and column not in used_aliases:
                self.aliases.setdefault(column, []).append(column)

    def match_header(self, header: Sequence[object]) -> FieldIndices:
        """Return the field indices of the schema columns in `header`, each under its first alias that is present."""
        field_names = self._list_field_names(header)
        fields = {}
        for column, aliases in self.aliases.items():
            for alias in reversed(aliases):
                components = alias.split("+") if column == "time" and alias not in field_names else [alias]
                if all(component in field_names for component in components):
                    fields[column] = [field_names.index(component) for component in components]
        return fields

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row names the required columns. Cells of digits do not count as names."""
        return not self.list_missing_columns(["" if cell.isdigit() else cell for cell in cells], self.required)

    def resolve_fields(self, header: Sequence[object], name: str) -> FieldIndices:
        """Return the field indices of the columns to read. In an attribute table, these include every attribute.

        Args:
            header: The source's column names.
            name: The source's name, for messages.

        Raises:
            TableError: If a mandatory column is missing, or a selected name occurs twice.
        """
        fields = self.match_header(header)
        field_names = self._list_field_names(header)
        if self.list_missing_columns(header, self.mandatory_columns):
            raise self.build_missing_column_error(header, name)
        for column, indices in fields.items():
            preferred_alias = self.aliases[column][0]
            if self.table == "actions" and field_names[indices[0]] == column and column != preferred_alias:
                if column not in self._reported_columns:
                    logger.warning("%s has no column %r, so its column %r is used", name, preferred_alias, column)
                self._reported_columns.add(column)
        used_names = {field_names[index] for indices in fields.values() for index in indices}
        if self.table in ("users", "items"):
            reserved_names = {"", *self.aliases.keys() - {"time"}, *fields, *used_names}
            fields |= {field: [index] for index, field in enumerate(field_names) if field not in reserved_names}
        header_names = field_names[: len(header)]
        for indices in fields.values():
            field_name = field_names[indices[0]]
            if header_names.count(field_name) > 1:
                raise TableError(f"{name} has two columns named {field_name!r}: rename or remove one")
        if self.table == "follows":
            self._reject_unmapped_times(fields, [field for field in field_names if field not in used_names], name)
        if self.probe_event_types and self.aliases["action"] and "action" not in fields:
            for field_name in sorted(set(field_names) - used_names):
                if re.fullmatch(EVENT_TYPE_HEADER, field_name):
                    fields[UNMAPPED + field_name] = [field_names.index(field_name)]
        return fields

    def _reject_unmapped_times(self, fields: FieldIndices, unused_names: list[str], name: str) -> None:
        for field_name in unused_names:
            column = next((key for key, names in EDGE_TIME_HEADERS.items() if re.fullmatch(names, field_name)), None)
            if column and column not in fields and self.aliases[column] and self.aliases["time"]:
                key = f"follows.{column}"
                raise TableError(
                    f"the column {field_name!r} of {name} may hold each edge's {column}: use it with "
                    f"`column={ {key: field_name} }`, or ignore it with `column={ {key: ''} }`"
                )

    def selects_children(self, field_name: object) -> bool:
        """Return whether the fields inside the nested field `field_name` are read, under dotted paths."""
        name = _normalize_name(field_name)
        is_attribute = self.table in ("users", "items") and name not in self.aliases
        return is_attribute or any(f"+{name}." in f"+{alias}" for aliases in self.aliases.values() for alias in aliases)

    def build_selection(self, header: Sequence[object], name: str) -> list[pl.Expr]:
        """Return the expressions that select the columns to read, under their schema names, from a frame with `header`.

        Raises:
            OptionError: If two schema columns map to the same field.
            TableError: If `header` is invalid or longer than `MAX_COLUMNS`.
        """
        fields = self.resolve_fields(header, name)
        field_count = len(header)
        used = [tuple(indices) for column, indices in fields.items() if f"{self.table}.{column}" not in FILTER_COLUMNS]
        if len(set(used)) < len(used):
            raise OptionError(f"`column` gives one column of {name} two meanings: map each name to a different column")
        if field_count > MAX_COLUMNS:
            raise TableError(f"{name} has {field_count:,} columns, over the limit of {MAX_COLUMNS:,}: export fewer")
        all_fields = [pl.nth(index) for index in range(field_count)]
        all_fields += [pl.lit(value, pl.String) for value in self.partition_values.values()]
        selection = []
        for column, indices in fields.items():
            components = [all_fields[index] for index in indices]
            expression = pl.concat_str(components, separator=" ") if len(components) > 1 else components[0]
            selection.append(expression.alias(column))
        return selection

    def build_missing_column_error(self, header: Sequence[object], name: str) -> InputError:
        """Return an error that names the first mandatory column that `header`, of the source `name`, lacks."""
        missing_columns = self.list_missing_columns(header, self.mandatory_columns)
        column = missing_columns[0] if missing_columns else self.required[0]
        expected_name = (self.aliases[column] or [column])[0]
        actual_names = ", ".join(str(cell)[:40] for cell in header[:12]) or "nothing"
        fix = f"rename the column, or give `column={ {column: 'NAME'} }`"
        if self.table == "actions" and column == "item":
            fix += ", or `column={'actions.item': ''}` for one item"
        return TableError(f"{name} has no column {expected_name!r} (it has: {actual_names}): {fix}")

    def _list_field_names(self, header: Sequence[object]) -> list[str]:
        return [_normalize_name(cell) for cell in (*header, *self.partition_values)]

    def list_missing_columns(self, header: Sequence[object], columns: Sequence[str]) -> list[str]:
        """Return those of `columns` that `header` lacks and may not omit.

        A single-item table may omit `item`, and exclusions of whole items may omit `user`. An action log or exclusion
        table may do so only if it has no unmapped field, which could be that column under another name.
        """
        fields = self.match_header(header)
        mapped_indices = {index for indices in fields.values() for index in indices}
        all_mapped = mapped_indices >= set(range(len(header) + len(self.partition_values)))
        is_single_item_log = self.table == "actions" and all_mapped and self.aliases.get("item") == ["item"]
        omissible_column = None
        if self.table in ("queries", "if_adopted") or is_single_item_log:
            omissible_column = "item"
        elif self.table == "exclude" and "item" in fields and all_mapped and self.mandatory_columns.count("user") == 1:
            omissible_column = "user"  # It would be listed twice if `column` had requested it.
        return [column for column in columns if column not in fields and column != omissible_column]


def _validate_mapping(mapping: Mapping[str, str]) -> None:
    """Reject a key of `column` that is no schema column, filter column or dropped attribute."""
    dropped_attributes = [key for key, alias in mapping.items() if key.startswith(("users.", "items.")) and not alias]
    unqualified_columns = [key.split(".")[1] for key in QUALIFIED_COLUMNS]
    unknown_keys = mapping.keys() - {*QUALIFIED_COLUMNS, *FILTER_COLUMNS, *dropped_attributes, *unqualified_columns}
    if unknown_keys:
        raise OptionError(
            f"`column` has no name {min(unknown_keys)!r}: write NAME=HEADER, where NAME is follower, followee, user, "
            "item, time, end, weight, relation, action or value, or one table's column such as follows.time"
        )


def _normalize_name(name: object) -> str:
    return str(name).strip().casefold()
