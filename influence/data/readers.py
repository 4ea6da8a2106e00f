"""Parsers that read one input table (actions, follows, users or items) in batches, validate it and store it compactly.

Ids become integer codes (`IdColumn`), which `encode_ids` later maps to vocabulary indices. Times become int64 ticks,
the unit that a `TimeEncoding` defines for all tables. `columns` maps standard column names to the table's own. Invalid
input raises `TableError`, naming the table and, where possible, the row.
"""

import logging
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from influence import runtime
from influence.data.attribute_types import convert_lists_to_json
from influence.data.attributes import AttributeTable
from influence.data.graph import MIN_TIME, EdgeList, Graph, build_graph, estimate_graph_bytes
from influence.data.log import MAX_TIME
from influence.data.vocabulary import Vocabulary, merge_id_columns
from influence.errors import TableError
from influence.io.cells import (
    AMBIGUOUS_NUMBER_MESSAGE,
    RowBatch,
    cast_ids_to_text,
    concatenate_frames,
    parse_floats,
    parse_floats_strict,
    parse_required_ids,
    parse_weights,
    reject_cells,
    validate_ids,
)
from influence.io.columns import UNMAPPED
from influence.io.frames import build_nested_column_error
from influence.io.ids import IdColumn
from influence.io.sources import TableSource, get_source_name, read_batches
from influence.io.time_encoding import TimeEncoding

logger = logging.getLogger("influence")

ColumnMapping = Mapping[str, str] | None
BYTES_PER_ACTION = 140  # peak memory per row while reading and indexing; doubled with types or values
MIN_PARALLEL_ROWS = 10_000  # fewer rows are not worth a second thread
UNFOLLOW_PATTERN = r"(?i)un[-_ ]?(follow|friend|subscrib)|remov|delet"
AMOUNT_PATTERN = r"^[-+(]?\p{Sc} ?-?\d[\d., ]*\)?$|^[-+(]?\d[\d.,\s]*[\p{Sc}%)-]$"  # $3.50, 3,50 €, 4%, (3.5) or 3.5-
MAX_TEXT_SHARE = 0.05  # the maximum share of text cells in a numeric attribute, unless they are all equal
MAX_EVENT_TYPES = 500  # a column with more distinct values holds ids
GENERIC_HEADERS = ("type", "kind", "activity")  # these hold event types only if a value matches EVENT_TYPE
EVENT_TYPE = re.compile(
    r"(add_?to_?|(page|product|item)_?)?(view|pv|click|impression|purchase|buy|cart|checkout|transaction|adopt|like"
    r"|favou?rite|share|retweet|comment|skip)(s|e?d|ped)?(_?item)?"
)
PASSIVE_EVENT_WORD = re.compile(r"(^|_)((view|click|impression)(s|ed)?|seen)(_|$)")  # as in viewed_product


class EmptyTableError(TableError):
    """A table has no rows, or none that pass its filters."""


def _read_nonempty_batches(
    source: TableSource, table: str, columns: ColumnMapping, encoding: str | None
) -> Iterator[RowBatch]:
    """Yield a table's batches with a progress bar, and raise `EmptyTableError` if there are none."""
    name = get_source_name(source, table)
    is_empty = True
    batches = read_batches(source, table, columns, encoding, probe_event_types=table == "actions")
    for batch in runtime.track_progress(batches, f"reading {name}"):
        is_empty = False
        yield batch
    if is_empty:
        raise EmptyTableError(f"{name} is empty: the {table} table needs at least one row")


def _append_id_columns(frame: pl.DataFrame, **columns: IdColumn) -> None:
    """Append each named column of `frame` to its `IdColumn`, one thread each, since id lookup dominates run time."""
    jobs = [(column, parse_required_ids(frame[name])) for name, column in columns.items()]

    def append_columns(start: int, stop: int) -> None:
        for column, ids in jobs[start:stop]:
            column.append_ids(ids)

    runtime.run_in_parallel(
        append_columns, len(jobs), min_chunk_size=1 if len(frame) >= MIN_PARALLEL_ROWS else len(jobs)
    )


def _parse_optional_times(
    cells: pl.Series, time_encoding: TimeEncoding, name: str, decimal_comma: bool, null_value: int
) -> np.ndarray:
    """Parse a time column into ticks, with `null_value` for empty cells."""
    time_encoding.validate_unit(cells.gather_every(len(cells) // 10_000 + 1), name, "the action log")
    if null_value == MIN_TIME and cells.dtype == pl.Datetime("ns"):
        # polars reads a Parquet INT96 timestamp outside the nanosecond range as the maximum int64.
        cause = "stands for a time before 1677 or after 2262: leave it empty, or write Parquet with TIMESTAMP_MICROS"
        reject_cells(cells.to_physical() == np.iinfo(np.int64).max, cells, cause)
    return time_encoding.parse_column(cells, decimal_comma, null_value=null_value)


def _collect_unmapped_values(frame: pl.DataFrame, values_by_header: dict[str, set[str]]) -> None:
    """Add the distinct values of each `UNMAPPED` column, up to just over `MAX_EVENT_TYPES` for each."""
    for column in frame:
        if column.name.startswith(UNMAPPED):
            values = values_by_header.setdefault(column.name.removeprefix(UNMAPPED), set())
            if len(values) <= MAX_EVENT_TYPES:
                values.update(map(str, column.drop_nulls().unique().head(MAX_EVENT_TYPES + 1)))


def _validate_unmapped_values(values_by_header: dict[str, set[str]], name: str, is_first_read: bool) -> None:
    """Reject a column of event types that is not mapped to `action`, since every row would count as an adoption."""
    for header, values in values_by_header.items():
        labels = [re.sub("[- ]", "_", value.lower()) for value in values]
        has_event_type = any(EVENT_TYPE.fullmatch(label) or PASSIVE_EVENT_WORD.search(label) for label in labels)
        if 1 < len(values) <= MAX_EVENT_TYPES and (has_event_type or header not in GENERIC_HEADERS):
            examples = ", ".join(repr(value[:40]) for value in sorted(values)[:5])
            remedy = "keep only the rows that are adoptions"  # The run or the earlier rows have no action types.
            if is_first_read:
                remedy = f"give `column={ {'action': header} }` and name the types that count as adoption with `action`"
            raise TableError(
                f"the column {header!r} of {name} holds types of event, such as {examples}: {remedy}, or give "
                "`column={'action': ''}` to count every row"
            )


def ensure_item_column(frame: pl.DataFrame, items: Sequence[str] | pl.Series, name: str) -> pl.DataFrame:
    """Return `frame`, adding a missing item column with the only id in `items`, or with "item" if `items` is empty.

    Raises:
        TableError: The column is missing and there are several `items`.
    """
    if "item" not in frame and len(items) > 1:
        fix = "add it, or name it with `column={'item': 'NAME'}`"
        raise TableError(f"{name} has no column 'item', and there are {len(items):,} items: {fix}")
    return frame if "item" in frame else frame.with_columns(item=pl.lit([*items, "item"][0]))


class ParsedActions:
    """The parsed actions table.

    Args:
        source: A path or an in-memory table.
        columns: The column mapping.
        items: The item ids known from other tables, for a table without an item column.
        time_encoding: A trained run's encoding, or None to infer one from the time column.
        time_unit: The unit of numeric times.
        date_format: The format of text times.
        encoding: The encoding of text files, or None for UTF-8.
    """

    def __init__(
        self,
        source: TableSource,
        columns: ColumnMapping,
        items: Sequence[str] | pl.Series,
        time_encoding: TimeEncoding | None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.name = get_source_name(source, "actions")
        self.user = IdColumn()
        self.item = IdColumn()
        self.action_type = IdColumn()
        self.value = array("d")
        batches: list[RowBatch] = []
        unmapped_values: dict[str, set[str]] = {}
        for batch in _read_nonempty_batches(source, "actions", columns, encoding):
            _collect_unmapped_values(batch.frame, unmapped_values)
            description = f"reading about {batch.estimated_total_rows:,} actions from {self.name}"
            bytes_per_row = BYTES_PER_ACTION * (2 if "action" in batch.frame or "value" in batch.frame else 1)
            runtime.require_memory(
                batch.estimated_total_rows * bytes_per_row, description, "keep fewer items, or use a larger machine"
            )
            with batch.locate_errors() as frame:
                _append_id_columns(ensure_item_column(frame, items, self.name), user=self.user, item=self.item)
                if "action" in frame:
                    self.action_type.append_ids(parse_required_ids(frame["action"]))
                if "value" in frame:
                    cause = "is not a finite number: correct it, or ignore the column with `column={'value': ''}`"
                    values = parse_floats_strict(frame["value"], batch.decimal_comma, cause)
                    reject_cells(values.is_infinite(), frame["value"], cause)
                    self.value.frombytes(values.to_numpy().tobytes())
            batches.append(replace(batch, frame=frame.select("time")))

        _validate_unmapped_values(unmapped_values, self.name, is_first_read=time_encoding is None)
        validate_ids(pl.concat([self.user.get_unique_ids(), self.item.get_unique_ids()]), self.name)
        self.user.reject_placeholders("user", self.name)
        self.item.reject_placeholders("item", self.name)
        self._parse_times(batches, time_encoding, time_unit, date_format)

    @property
    def has_types_or_values(self) -> bool:
        return self.action_type.dtype is not None or not np.isnan(self.value).all()

    def _parse_times(
        self,
        batches: list[RowBatch],
        time_encoding: TimeEncoding | None,
        time_unit: str | None,
        date_format: str | None,
    ) -> None:
        """Set `self.time_encoding`, inferring it if none is given, and parse the time column into `self.time`."""
        cells = concatenate_frames([batch.frame for batch in batches])["time"]
        with batches[0].locate_errors():
            if time_encoding is None:
                self.time_encoding = TimeEncoding.from_column(cells, time_unit, date_format)
            else:
                self.time_encoding = time_encoding.override_format(time_unit, date_format)
                self.time_encoding.validate_unit(cells, self.name, "the run's data", same_span=True)
        times = array("q")
        for batch in batches:
            with batch.locate_errors() as frame:
                times.frombytes(self.time_encoding.parse_column(frame["time"], batch.decimal_comma).view(np.uint8).data)
        self.time = np.asarray(times)
        self.time_encoding = self.time_encoding.fit_output_type(cells)
        if time_encoding is None:
            self.time_encoding = self.time_encoding.fit_median_tick(self.time)


def _validate_no_unfollow_events(frame: pl.DataFrame) -> None:
    """Reject rows marked as unfollow events in a table without `end`, since they would be read as new edges."""
    if "end" in frame:
        return
    for name in ("action", "type"):
        if name in frame:
            is_unfollow = frame[name].cast(pl.String).str.contains(UNFOLLOW_PATTERN)
            fix = f"give that time as the edge's `end`, or ignore this with `column={ {f'follows.{name}': ''} }`"
            reject_cells(is_unfollow, frame[name], f"ends an edge: {fix}")


class ParsedFollows:
    """The parsed follows table, with one edge from follower to followee per row.

    If `time_encoding` is None, it is inferred from the edge times, using `time_unit` and `date_format`.
    """

    def __init__(
        self,
        source: TableSource,
        columns: ColumnMapping,
        undirected: bool,
        time_encoding: TimeEncoding | None,
        time_unit: str | None = None,
        date_format: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.name = get_source_name(source, "follows")
        self.undirected = undirected
        self.follower = IdColumn()
        self.followee = IdColumn()
        self.relation = IdColumn()
        self.time = array("q")
        self.end = array("q")
        self.weight = array("f")
        self.present_columns: set[str] = set()  # the optional columns with a value in some row
        first_row = None
        row_count = 0
        edge_types = set()
        nodes = []
        for batch in _read_nonempty_batches(source, "follows", columns, encoding):
            first_row = first_row or replace(batch, frame=batch.frame[:1])
            row_count += len(batch.frame)
            if "type" in batch.frame:
                edge_types |= {str(value).lower() for value in batch.frame["type"].unique()}
            self.undirected |= batch.undirected or "undirected" in edge_types
            runtime.require_memory(
                estimate_graph_bytes(batch.estimated_total_rows, self.undirected, batch.frame.columns),
                f"indexing about {batch.estimated_total_rows:,} edges from {self.name}",
                "leave out a column (as in `column={'follows.time': ''}`), keep fewer edges, or use a larger machine",
            )
            with batch.locate_errors() as frame:
                _append_id_columns(frame, follower=self.follower, followee=self.followee)
                if batch.nodes is not None:
                    nodes.append(cast_ids_to_text(batch.nodes).drop_nulls())
                _validate_no_unfollow_events(frame)
                for name in ("time", "end"):
                    if time_encoding is None and name in frame and frame[name].count():
                        time_encoding = TimeEncoding.from_column(frame[name], time_unit, date_format)
                self._append_times(frame, time_encoding or TimeEncoding(), batch.decimal_comma, batch.inclusive_end)
                if "weight" in frame:
                    self.weight.frombytes(parse_weights(frame["weight"], batch.decimal_comma).view(np.uint8).data)
                    if frame["weight"].count():
                        self.present_columns.add("weight")
                if "relation" in frame:
                    self.relation.append_ids(cast_ids_to_text(frame["relation"]))
        if "undirected" in edge_types and len(edge_types) > 1 and not undirected:
            fix = "write those edges both ways as Directed, or give `undirected=True` to make all mutual"
            raise TableError(f"{self.name} has the type Undirected in only some rows: {fix}")
        assert first_row
        self.is_one_based = first_row.is_one_based
        self.time_encoding = time_encoding or TimeEncoding()
        endpoint_ids = [self.follower.get_unique_ids(), self.followee.get_unique_ids()]
        self.ids = merge_id_columns(*endpoint_ids, *nodes).unique()
        validate_ids(self.ids, self.name)
        self.follower.reject_placeholders("follower", self.name)
        self.followee.reject_placeholders("followee", self.name)
        self._validate_single_ids(*endpoint_ids)
        self._validate_single_ids(*reversed(endpoint_ids))
        self._validate_first_row(first_row, row_count)

    def validate_numbering(self, actions: ParsedActions) -> None:
        """Reject a matrix that is numbered from 1 beside a log that has the user 0, since all ids would be off by 1."""
        if self.is_one_based and "0" in actions.user.get_unique_ids():
            raise TableError(
                f"{self.name} numbers its users from 1, but {actions.name} has the user 0: number both alike, or give "
                "the matrix as .npz, which is numbered from 0"
            )

    def _validate_single_ids(self, ids: pl.Series, other_ids: pl.Series) -> None:
        """Reject cells that hold lists of ids: many `ids` that consist of one of `other_ids`, a delimiter and more."""
        delimited_ids = ids.filter(ids.str.contains(r"[,;|]|\d \d"))
        starts_with_id = delimited_ids.str.extract(r"^([^,;| ]+)").is_in(other_ids.implode())
        id_lists = delimited_ids.filter(starts_with_id & ~delimited_ids.is_in(other_ids.implode()))
        if len(id_lists) > max(1, len(ids) // 20):
            raise TableError(f"{self.name} holds lists of ids, such as {id_lists[0][:60]!r}: give one edge per row")

    def _validate_first_row(self, first_row: RowBatch, row_count: int) -> None:
        """Reject a headerless first row that holds the user count and the edge count instead of an edge."""
        user_count, edge_count = (str(first_row.frame[column][0]) for column in ("follower", "followee"))
        if (
            not first_row.has_header
            and row_count > 3
            and user_count.isdecimal()
            and edge_count in (str(row_count - 1), f"{(row_count - 1) / 2:.15g}")
        ):
            numeric_ids = self.ids.filter(self.ids != edge_count).cast(pl.Int64, strict=False)
            if (numeric_ids <= int(user_count)).all(ignore_nulls=False):
                fix = "remove it, or add a header if it is an edge"
                raise TableError(
                    f"{first_row.location} {first_row.row_numbers[0]} looks like a count of users and edges: {fix}"
                )

    def _append_times(
        self, frame: pl.DataFrame, time_encoding: TimeEncoding, decimal_comma: bool, inclusive_end: bool
    ) -> None:
        """Parse, store and validate a batch's start and end times."""
        ticks = {"time": np.array(MIN_TIME)}
        for name, null_value in (("time", MIN_TIME), ("end", MAX_TIME)):
            if name in frame:
                ticks[name] = _parse_optional_times(frame[name], time_encoding, self.name, decimal_comma, null_value)
                stored = ticks[name]
                if name == "end" and inclusive_end:
                    stored = stored + (stored != MAX_TIME)  # one tick later, as stored ends are exclusive
                getattr(self, name).frombytes(stored.tobytes())
                if (ticks[name] != null_value).any():
                    self.present_columns.add(name)
        if "end" in frame:
            fix = "leave it empty for an edge that has not ended"
            reject_cells(ticks["end"] < ticks["time"], frame["end"], f"is before the edge's time: correct it, or {fix}")
            reject_cells((ticks["end"] == 0) & (ticks["end"].max() < MAX_TIME), frame["end"], f"may mean no end: {fix}")

    def to_graph(self, users: Vocabulary) -> Graph:
        """Index the edges with the vocabulary `users`.

        Raises:
            TableError: There are too many relations, or only self-loops.
        """
        graph = build_graph(len(users), undirected=self.undirected, **self.to_edge_list(users)._asdict())
        if not len(graph.followees.user):
            raise TableError(f"{self.name} has no edges, as every row is a self-loop: check which columns it holds")
        return graph

    def to_edge_list(self, users: Vocabulary) -> EdgeList:
        """Encode the edges with the vocabulary `users`. Raises `TableError` if there are too many relations."""
        relations = Vocabulary(self.relation.get_unique_ids())
        if len(relations) > np.iinfo(np.int16).max:
            raise TableError(
                f"{self.name} has {len(relations):,} different relations, too many for a category: "
                "group them, or leave the column out with `column={'relation': ''}`"
            )
        return EdgeList(
            encode_ids(self.follower, users),
            encode_ids(self.followee, users),
            np.asarray(self.time) if "time" in self.present_columns else None,
            np.asarray(self.weight) if "weight" in self.present_columns else None,
            encode_ids(self.relation, relations) if len(relations) else None,
            tuple(relations.ids),
            np.asarray(self.end) if "end" in self.present_columns else None,
        )


class ParsedAttributes:
    """The parsed users table (`entity="user"`) or items table (`entity="item"`).

    `is_numeric` maps attribute names to the types that a trained run has fixed; other types are inferred.
    """

    def __init__(
        self,
        source: TableSource,
        entity: str,
        columns: ColumnMapping,
        is_numeric: Mapping[str, bool] | None = None,
        encoding: str | None = None,
    ) -> None:
        self.is_numeric = dict(is_numeric or {})
        self.name = get_source_name(source, f"{entity}s")
        self.entity = entity
        self.entity_ids = IdColumn()
        batches = list(_read_nonempty_batches(source, f"{entity}s", columns, encoding))
        frame = concatenate_frames([batch.frame for batch in batches])
        self.batch = replace(
            batches[0], frame=frame, row_numbers=np.concatenate([batch.row_numbers for batch in batches])
        )
        self.batch.location = (
            batches[0].location if batches[0].location == batches[-1].location else f"{self.name}, a part's row"
        )
        self.has_timestamps = "time" in frame and (columns or {}).get(f"{entity}s.time") != ""
        for batch in batches:
            with batch.locate_errors() as frame:
                self.entity_ids.append_ids(parse_required_ids(frame[entity]))
        validate_ids(self.entity_ids.get_unique_ids(), self.name)
        self.entity_ids.reject_placeholders(entity, self.name)

    def to_attribute_table(
        self, ids: Vocabulary, time_encoding: TimeEncoding, earlier: AttributeTable | None = None
    ) -> AttributeTable:
        """Parse the attributes and index them, merged with any `earlier` rows, whose attributes keep their types.

        This also sets `row_entities` and `row_times`, the index and the time of each parsed row.
        """
        decimal_comma = self.batch.decimal_comma
        earlier_columns = [column for column in earlier.frame if column.count()] if earlier else []
        earlier_counts = {column.name: column.count() for column in earlier_columns}
        is_numeric = self.is_numeric | {column.name: column.dtype.is_numeric() for column in earlier_columns}
        with self.batch.locate_errors() as raw_frame:
            time = (
                _parse_optional_times(raw_frame["time"], time_encoding, self.name, decimal_comma, MIN_TIME)
                if self.has_timestamps
                else np.full(len(raw_frame), MIN_TIME)
            )
            attributes = raw_frame.drop([self.entity, "time"] if self.has_timestamps else [self.entity])
            for column, dtype in attributes.schema.items():
                if dtype == pl.Struct:
                    raise build_nested_column_error(self.name, f"{self.entity}s", column, dtype)
            has_thousands_dots = any(_has_decimal_commas(cells, decimal_comma) for cells in attributes)
            parsed = [
                _parse_attribute(
                    convert_lists_to_json(cells),
                    decimal_comma,
                    has_thousands_dots,
                    is_numeric.get(cells.name),
                    earlier_counts.get(cells.name, 0),
                )
                for cells in attributes
            ]
            frame = pl.DataFrame(parsed)
            self.row_entities = encode_ids(self.entity_ids, ids)
            self.row_times = time
            build_table = earlier.append_rows if earlier else AttributeTable.from_rows
            return build_table(ids.ids.alias(self.entity), self.row_entities, time, frame)


def _has_decimal_commas(cells: pl.Series, decimal_comma: bool) -> bool:
    """Return whether a text column holds only numbers, some of them with a decimal comma."""
    has_commas = cells.dtype == pl.String and cells.str.contains(r"^[-+]?[\d.]+,\d+$").any()
    return has_commas and not parse_floats(cells, decimal_comma)[1].any()


def _parse_attribute(
    cells: pl.Series, decimal_comma: bool, has_thousands_dots: bool, is_numeric: bool | None, earlier_count: int
) -> pl.Series:
    """Return a column as Float64 if it holds numbers and at most a few text cells, which become null; else as String.

    With `has_thousands_dots`, 1.500 is 1500, unless the column has other points such as 2.5. `is_numeric` is
    the type that a run or `earlier_count` earlier values have fixed, or None.
    """
    categorical = is_numeric is False
    if categorical or not cells.dtype.is_numeric():
        categorical = categorical or cells.dtype in (pl.Categorical, pl.Enum)
        cells = cast_ids_to_text(cells)
        if cells.str.contains(r"(?i)^(true|false)$").all() and cells.count():
            return cells.str.to_lowercase()
        if categorical or cells.str.contains(r"^0\d").any():  # codes such as 01234 are not quantities
            return cells
    values, is_unparsed = parse_floats(cells, decimal_comma)
    if is_unparsed.any():
        text_cells = cells.filter(is_unparsed)
        reject_cells(
            is_unparsed & text_cells.str.contains(r"^[-+]?\d{1,3},\d{3}$").all(), cells, AMBIGUOUS_NUMBER_MESSAGE
        )
        is_sparse_text = is_numeric or text_cells.n_unique() == 1 or len(text_cells) <= MAX_TEXT_SHARE * cells.count()
        if not is_sparse_text or len(text_cells) >= values.count() + earlier_count:
            word_count = (~text_cells.str.contains(AMOUNT_PATTERN)).sum()
            number_like_count = values.count() + len(text_cells) - word_count
            if word_count < number_like_count:
                message = "the attribute %r is taken as a category, as %r is not a plain number"
                logger.warning(message, cells.name, text_cells[0])
            return cells
        message = "the numeric attribute %r has %d text value(s), such as %r, which are read as empty"
        logger.warning(message, cells.name, len(text_cells), text_cells[0][:60])
        cells = cells.set(is_unparsed, None)
    if (
        has_thousands_dots
        and cells.dtype == pl.String
        and cells.str.contains(r"^[^.]*$|^[-+]?[1-9]\d{0,2}\.\d{3}$").all()
    ):
        values, _ = parse_floats(cells.str.replace(".", "", literal=True), decimal_comma)
    reject_cells(values.is_infinite(), cells, "is not finite: correct it or leave it empty")
    return values


def encode_ids(column: IdColumn, vocabulary: Vocabulary) -> np.ndarray:
    """Return each row's index in `vocabulary`."""
    return column.map_to_indices(vocabulary.get_indices(column.get_unique_ids()))
