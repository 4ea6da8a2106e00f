"""Exports of common tools are read completely, or rejected with an error that names what would be lost."""

import bz2
import gzip
import json
import lzma
import uuid
import zipfile
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import xlsxwriter

from influence.data.readers import ParsedAttributes
from influence.data.reading import read_exclusions, read_graph, read_tables
from influence.errors import InputError
from influence.io.output import write_table
from influence.io.paths import resolve_output_path
from tests.helpers.scenario import build_scenario, train_model
from tests.helpers.tables import list_adoptions, list_graph_edges

ADOPTIONS = [("1", "x", 3), ("2", "y", 6), ("3", "z", 9)]
LOG = pl.DataFrame(ADOPTIONS, ["user", "item", "time"], orient="row")
NOON = datetime(2024, 3, 1, 12)


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content, encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


def read_adoptions(source, **options):
    return list_adoptions(read_tables(None, source, **options))


def read_weights(source, **options):
    users, graph = read_graph(source, **options)
    edges = graph.followees
    pairs = zip(users.ids.gather(edges.rows()), users.ids.gather(edges.user), strict=True)
    return dict(zip(pairs, edges.weight.tolist() or [1] * len(edges.user), strict=True))


@pytest.mark.parametrize("separator", ["\t", "|", "::"])
@pytest.mark.parametrize("titles", [('"Slim" Jim', "b", "c"), ('"Cut', "b", "c"), ('"Cut', '"Whole"', '7" and 9"')])
def test_stray_quotes_in_unquoted_text_lose_no_row(write_file, separator, titles):
    rows = [("user", "item", "time", "title"), *((*row, title) for row, title in zip(ADOPTIONS, titles, strict=True))]
    path = write_file("log.txt", "".join(separator.join(map(str, row)) + "\n" for row in rows))
    assert read_adoptions(path) == ADOPTIONS


@pytest.mark.parametrize("separator", "\t| ")
def test_quotes_that_would_join_rows_are_rejected(write_file, separator):
    path = write_file("log.txt", 'user,item,time,title\n1,x,3,"Cut\n2,y,6,b\n3,z,9,7"\n'.replace(",", separator))
    with pytest.raises(InputError, match="line 2: the row's quotes"):
        read_adoptions(path)


def test_a_field_after_empty_surplus_fields_is_rejected(write_file):
    with pytest.raises(InputError, match="line 4: the row has more than 3 fields"):
        read_adoptions(write_file("log.csv", 'user,item,time\n1,"x,\n",3,,,\n2,y,6,,,lost\n'))


def test_the_first_separator_of_headerless_rows_is_used(write_file):
    columns = {"user": "1", "item": "2", "time": "3"}
    for separator in ("::", "\t", ";"):
        content = "".join(separator.join([*map(str, row), "Hill, The\n"]) for row in ADOPTIONS)
        assert read_adoptions(write_file("log.dat", content), columns=columns) == ADOPTIONS


@pytest.mark.parametrize("header", ["src,dst", "node_1 node_2", "Fan\tIdol"])
def test_an_unknown_header_is_not_an_edge(write_file, header):
    content = f"{header}\nann,bo\nbo,cy\n".replace(",", next(mark for mark in ", \t" if mark in header))
    with pytest.raises(InputError, match="has no column 'follower'"):
        read_graph(write_file("edges.txt", content * 2))


@pytest.mark.parametrize("placeholder", ["(not set)", "N/A", "#VALUE!", "NA", "null", "undefined"])
def test_a_placeholder_among_integer_ids_is_rejected(placeholder):
    for read_placeholder in (
        lambda: read_adoptions([*ADOPTIONS, (placeholder, "x", 5)]),
        lambda: read_graph([(1, 2), (2, 3), (1, placeholder)]),
    ):
        with pytest.raises(InputError, match="marks a missing value") as error:
            read_placeholder()
        assert repr(placeholder) in str(error.value)


@pytest.mark.parametrize("word", ["NA", "None", "unknown", "-1"])
def test_a_word_is_a_placeholder_only_in_bulk(word):
    rows = [(f"user{index}", f"item{index % 4}", index) for index in range(40)]
    assert word in read_tables(None, [*rows, (word, word, 50)]).users.ids
    for column, extra_row in (("user", (word, "item0", 50)), ("item", ("user0", word, 50))):
        with pytest.raises(InputError, match=f"the {column} '{word}', in 12 row"):
            read_adoptions(rows + [extra_row] * 12)


def test_numeric_and_binary_ids_are_exact_or_rejected(tmp_path):
    np.savetxt(tmp_path / "edges.txt", [[0, 123456789012]])
    assert list_graph_edges(*read_graph(tmp_path / "edges.txt")) == {("0", "123456789012")}
    with pytest.raises(InputError, match="may have lost digits"):
        read_graph([(1234567890.1709294401, 1.5)])
    user = uuid.UUID("123e4567-e89b-42d3-a456-426614174000")
    table = pa.table({"follower": pa.array([user.bytes], pa.uuid()), "followee": [b"sixteen letters."]})
    pq.write_table(table, tmp_path / "edges.parquet")
    for source in (table, table.to_reader(), tmp_path / "edges.parquet"):
        assert list_graph_edges(*read_graph(source)) == {(str(user), "sixteen letters.")}


@pytest.mark.parametrize(
    ("times", "date_format", "message"),
    [
        (["2025013123", "2025020100"], None, "`date_format='%Y%m%d%H'`"),
        (["1231", "0101"], "%m%d", "has no year"),
        (["1231", "0101"], "%Y-%m-%d", "does not match `date_format`"),
        (["2025013123", "2025013199"], "%Y%m%d%H", "row 2: .*does not match `date_format`"),
        (["2025-01-02", "2025-01-13"], "%Y-%d-%m", "row 2: .*does not match `date_format`"),
        (["2024-03-04 12:00", "2024-03-05 12:00"], "%Y-%d-%m", "row 1: .*does not match `date_format`"),
        (["2024/03/04", "2024/03/05"], "%Y-%d-%m %H:%M", "row 1: .*does not match `date_format`"),
        (["20240304T120000", "20240305T120000"], "%Y%d%m", "row 1: .*does not match `date_format`"),
    ],
)
def test_times_are_not_read_in_another_format(times, date_format, message):
    with pytest.raises(InputError, match=message):
        read_adoptions({"user": [1, 2], "item": ["x", "x"], "time": times}, date_format=date_format)


@pytest.mark.parametrize(("time", "date_format"), [(2024030112, "%Y%m%d%H"), ("1.3.2024 12 PM", "%d.%m.%Y %I %p")])
def test_date_format_may_have_hours_without_minutes(time, date_format):
    assert read_adoptions([(1, "x", time)], date_format=date_format)[0][2] == NOON.replace(tzinfo=UTC).timestamp()


def test_naive_datetimes_are_utc_beside_zoned_ones(tmp_path):
    times = [datetime(2024, 3, 1, 21, tzinfo=ZoneInfo("Asia/Tokyo")), NOON, NOON.replace(tzinfo=UTC)]
    rows = [(user, "x", time) for user, time in enumerate(times)]
    for row in rows:
        pl.DataFrame([row], ["user", "item", "time"], orient="row").write_parquet(tmp_path / f"{row[0]}.parquet")
    for source in (rows, rows[::-1], rows[1:], tmp_path):
        assert {time for *_, time in read_adoptions(source)} == {times[0].timestamp()}


@pytest.mark.parametrize(
    ("dtype", "text"),
    [
        (pl.Datetime("ms"), "2024-03-01T00:00:00Z"),
        (pl.Datetime("ns", "Asia/Tokyo"), "2024-03-01T00:00:00Z"),
        (pl.Date, "2024-03-01"),
    ],
)
def test_times_come_back_in_the_type_of_the_log(tmp_path, dtype, text):
    times = pl.Series("time", [datetime(2024, 3, 1, tzinfo=UTC)]).cast(dtype)
    trained = read_tables(None, [(1, "x", 1_700_000_000)]).time_encoding
    for time_encoding in (None, trained):
        tables = read_tables(None, LOG[:1].with_columns(times), time_encoding=time_encoding)
        assert tables.time_encoding.decode_ticks(tables.log.time).equals(times, check_dtypes=True)
    write_table([times.to_frame()], tmp_path / "times.csv")
    assert (tmp_path / "times.csv").read_text() == f"time\n{text}\n"
    finer_ticks = tables.log.time + 1
    assert tables.time_encoding.parse_column(tables.time_encoding.decode_ticks(finer_ticks)) == finer_ticks


def test_a_list_joins_a_pandas_log_on_time():
    follows, actions, users = build_scenario().tables
    log = actions.to_pandas()
    log["time"] = pd.to_datetime(log["time"], unit="s", utc=True).dt.tz_convert("Europe/Paris").dt.as_unit("us")
    scores = train_model("gbdt").predict(follows, log, users, queries=log.tail(3)).to_pandas()
    assert scores["time"].dtype == log["time"].dtype
    assert len(scores.merge(log, on=["user", "item", "time"])) == 3


def test_headerless_attributes_are_rejected(write_file):
    with pytest.raises(InputError, match="attributes, but no header"):
        read_tables(None, LOG, write_file("users.txt", "1|20|a\n2|30|b\n"), columns={"users.user": "1"})


def test_typed_attributes_reach_the_parser_intact(tmp_path):
    columns = {"item": ["x", "y"], "tags": [["a"], []], "vector": [[1, 2], [0.5, 3]], "seen": [NOON, None]}
    items = pl.DataFrame(columns, strict=False).with_columns(day=pl.col("seen").dt.date())
    with_array = items.cast({"vector": pl.Array(pl.Float32, 2)})
    with_array.write_parquet(tmp_path / "items.parquet")
    for source, expected in [(tmp_path / "items.parquet", with_array), (columns, items.drop("day"))]:
        frame = ParsedAttributes(source, "item", None).batch.frame
        assert frame.schema == expected.schema and frame.equals(expected)
    assert ParsedAttributes(items.to_pandas(), "item", None).batch.frame["vector"].to_list() == [[1, 2], [0.5, 3]]


@pytest.mark.parametrize(("header", "column"), [("created_at", "time"), ("Timestamp", "time"), ("ended_at", "end")])
def test_an_unmapped_edge_time_is_rejected(write_file, header, column):
    path = write_file("edges.csv", f"follower,followee,{header},location\n1,2,5,here\n")
    with pytest.raises(InputError, match=f"'follows.{column}': '{header.lower()}'"):
        read_tables(path, LOG)
    for name, expected in ((header, [0, 1] if column == "time" else [1, 0]), ("", [1, 1])):
        graph = read_tables(path, LOG, columns={f"follows.{column}": name}).graph
        assert [len(graph.snapshot_at(time * 10**6).followees.user) for time in (4, 6)] == expected


GML = "graph [ directed 1 node [ id 0 {} ] node [ id 1 {} ] {} ]"
GML_EDGE = "edge [ source 0 target 1 {} ]"
GRAPHML = (
    '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
    '<key id="n" for="node" attr.name="name" attr.type="string"/>'
    '<key id="w" for="edge" attr.name="weight" attr.type="double"><default>4</default></key>'
    '<graph edgedefault="directed"><node id="n0"><data key="n">a</data></node>'
    '<node id="n1"><data key="n">b</data></node>'
    '<edge source="n0" target="n1"/></graph></graphml>'
)
GEXF = (
    '<gexf xmlns="http://www.gexf.net/1.3"><graph defaultedgetype="directed">'
    '<nodes><node id="a"/><node id="b"/></nodes>'
    '<edges><edge source="a" target="b" weight="4"/></edges></graph></gexf>'
)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("g.gml", GML.format('name "a"', 'name "b"', GML_EDGE.format("value 4")), {("a", "b"): 4}),
        ("g.gml", GML.format('Out-Degree "1"', "", GML_EDGE.format('label "x-y"') * 2), {("0", "1"): 1}),
        ("g.graphml", GRAPHML, {("a", "b"): 4}),
        ("g.gexf", GEXF, {("a", "b"): 4}),
        ("g.edgelist", "a b {'weight': 4}\nb c#1 {}\n", {("a", "b"): 4, ("b", "c#1"): 1}),
        ("g.csv", '"","a","b"\n"a",0,4\n"b",1,\n', {("a", "b"): 4, ("b", "a"): 1}),
    ],
    ids=range(6),
)
def test_graph_files_keep_their_ids_and_weights(write_file, name, content, expected):
    assert read_weights(write_file(name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("g.net", '*Vertices 2\n1 "1"\n2 "2"\n*Arcs\n1 2 1 [5-9]\n', None, r"time interval \[5-9\]"),
        ("g.txt", "0 1 0 0\n0 0 1 0\n0 0 0 2\n1 0 0 0\n", {"follower": "1", "followee": "2"}, "adjacency matrix"),
        ("g.csv", ",1,2\n1,0,1\n3,1,0\n", None, "line 3: the row label '3' labels no column"),
        ("g.csv.zst", b"\x28\xb5\x2f\xfd\0", None, "zstd.*decompress it"),
    ],
    ids=range(4),
)
def test_unsupported_graph_files_are_rejected(write_file, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read_graph(write_file(name, content), columns=columns)


def test_matrix_market_rejects_a_log_that_is_numbered_from_zero(tmp_path):
    scipy.io.mmwrite(tmp_path / "g.mtx", scipy.sparse.coo_array(nx.to_numpy_array(nx.path_graph(3))))
    assert len(read_tables(tmp_path / "g.mtx", LOG).users) == 3
    with pytest.raises(InputError, match="numbers its users from 1"):
        read_tables(tmp_path / "g.mtx", [*ADOPTIONS, ("0", "x", 4)])


def test_workbook_sheet_is_found_by_its_columns_and_error_cells_are_kept(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "g.xlsx") as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Exported in March")
        sheet = workbook.add_worksheet("Links")
        sheet.write_row(0, 0, ["From", "To", "weight"])
        sheet.write_row(1, 0, [1, 2])
        sheet.write_formula(1, 2, "=1/0", None, "#DIV/0!")
    columns = {"follower": "From", "followee": "To"}
    assert read_weights(tmp_path / "g.xlsx", columns=columns | {"weight": ""}) == {("1", "2"): 1}
    with pytest.raises(InputError, match="line 2: weight '#DIV/0!'"):
        read_graph(tmp_path / "g.xlsx", columns=columns)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_applies_to_every_text_table(write_file, encoding):
    path = write_file("log.csv", "user,item,time\nzoë,café,1\n", encoding)
    with pytest.raises(InputError, match="not UTF-8 text: give its `encoding`"):
        read_adoptions(path)
    tables = read_tables(None, path, path, encoding=encoding)
    appended = tables.append(actions=write_file("new.csv", "user,item,time\nzoë,thé,2\n", encoding))
    assert list_adoptions(appended) == [("zoë", "café", 1), ("zoë", "thé", 2)]
    with pytest.raises(InputError, match="`encoding`"):
        read_exclusions(write_file("exclude.csv", "user\nzoë\n"), encoding=encoding)
    with pytest.raises(InputError, match="`encoding` is 'zip'"):
        read_adoptions(path, encoding="zip")


def test_predict_takes_an_encoding(cli, files, write_file, tmp_path):
    flags = []
    for name in ("follows", "actions", "users"):
        flags += [f"--{name}", write_file(f"{name}.csv", (files.folder / f"{name}.csv").read_text(), "utf-16")]
    queries = write_file("queries.csv", build_scenario().actions.tail(2).write_csv(), "utf-16")
    result = cli(
        "predict", files.run, *flags, "--queries", queries, "--encoding", "utf-16", "--out", tmp_path / "p.csv"
    )
    assert result.code == 0
    assert pl.read_csv(tmp_path / "p.csv")["user"].to_list() == build_scenario().actions["user"].tail(2).to_list()


def test_compressed_files_are_read_in_the_format_of_their_content(write_file, tmp_path):
    contents = {"csv": LOG.write_csv().encode(), "jsonl": LOG.write_ndjson().encode()}
    for extension, content in (contents | {"arrow": LOG.write_ipc(None).getvalue()}).items():
        for suffix, module in (("gz", gzip), ("bz2", bz2), ("xz", lzma)):
            assert read_adoptions(write_file(f"log.{extension}.{suffix}", module.compress(content))) == ADOPTIONS
        with zipfile.ZipFile(tmp_path / "log.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(f"export/log.{extension}", content)
            archive.writestr("__MACOSX/._log", "")
        assert read_adoptions(tmp_path / "log.zip") == ADOPTIONS
    with zipfile.ZipFile(tmp_path / "log.zip", "a") as archive:
        archive.writestr("more.csv", "")
    with pytest.raises(InputError, match="holds 2 files"):
        read_adoptions(tmp_path / "log.zip")


def test_glob_patterns_select_parts(write_file, tmp_path):
    write_file("log/notes.txt", "not a table")
    for user, item, time in ADOPTIONS:
        (tmp_path / f"log/item={item}").mkdir()
        pl.DataFrame({"user": [user], "time": [time]}).write_parquet(tmp_path / f"log/item={item}/0.parquet")
    assert read_adoptions(f"{tmp_path}/log/**/*.parquet") == ADOPTIONS
    assert read_adoptions(tmp_path / "log/item=[xy]") == ADOPTIONS[:2]
    with pytest.raises(InputError, match="matches no file"):
        read_adoptions(tmp_path / "log/*.parquet")
    with pytest.raises(InputError, match="also an input"):
        resolve_output_path(tmp_path / "log/item=x/0.parquet", tmp_path / "log/*/*.parquet")


def test_json_parts_may_omit_null_fields(write_file, tmp_path):
    write_file("0.jsonl", '{"follower": 1, "followee": 2}\n')
    write_file("1.jsonl", '{"follower": 2, "followee": 3, "weight": 5}\n')
    assert read_weights(tmp_path) == {("1", "2"): 1, ("2", "3"): 5}


def test_dotted_paths_select_nested_fields(write_file):
    events = [{"context": {"user": {"id": user}, "at": time}, "item": item} for user, item, time in ADOPTIONS]
    path = write_file("log.jsonl", "\n".join(map(json.dumps, events)))
    for source in (path, events, pl.DataFrame(events), pd.DataFrame(events), pa.Table.from_pylist(events)):
        assert read_adoptions(source, columns={"user": "context.user.id", "time": "context.at"}) == ADOPTIONS
    tables = read_tables(None, LOG, [{"user": 1, "profile": {"age": 30}}])
    assert tables.user_attributes.frame.to_dicts() == [{"profile.age": 30}]


@pytest.mark.parametrize("text", ["user1_id,user2_id\nann,bob\nbob,cy\n", "from_2024,to_2024\n1,2\n2,3\n"])
def test_unknown_header_with_digits_is_not_an_edge(write_file, text):
    with pytest.raises(InputError, match="has no column 'follower'"):
        read_tables(write_file("edges.csv", text), LOG)
