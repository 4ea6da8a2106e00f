"""Variants of a table yield identical results, and invalid tables raise an error that names the cause."""

import csv
import gzip
import io
import os
import random
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest

from influence import runtime
from influence.data.graph import MIN_TIME
from influence.data.reading import read_exclusions, read_graph, read_queries, read_tables
from influence.errors import InputError
from influence.io import frames, text
from influence.io.output import write_table
from influence.io.time_encoding import TimeEncoding
from influence.persistence.table_store import load_tables, save_tables
from tests.helpers.tables import list_adoptions, list_edges, list_graph_edges

NOON = 1_709_294_400  # 2024-03-01 12:00:00 UTC
FOLLOWS = "follower,followee,weight\nb,a,1.5\nc,a,2\nc,b,0.25\nd,c,1\n"
ACTIONS = f"user,item,time\na,x,{NOON}\nb,x,{NOON + 60}\nc,y,{NOON + 86_400 * 20}\n"
EDGES = {("b", "a"), ("c", "a"), ("c", "b"), ("d", "c")}
ADOPTIONS = [("a", "x", NOON), ("b", "x", NOON + 60), ("c", "y", NOON + 86_400 * 20)]


@pytest.fixture
def read_inputs(tmp_path):
    """Return a wrapper of `read_tables` that first writes string and bytes arguments to files."""

    def write_and_read(follows=FOLLOWS, actions=ACTIONS, users=None, **options):
        arguments = {"follows": follows, "actions": actions, "users": users}
        for name, content in arguments.items():
            if isinstance(content, str | bytes):
                arguments[name] = tmp_path / f"{name}.csv"
                arguments[name].write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tables(**arguments, **options)

    return write_and_read


def transform_lines(transform):
    return lambda table: "".join(transform(line) + "\n" for line in table.splitlines())


def transform_header(transform):
    return lambda table: transform(table.split("\n", 1)[0]) + "\n" + table.split("\n", 1)[1]


TEXT_VARIANTS = {
    "commas": lambda table: table,
    "semicolons with decimal commas": lambda table: table.replace(",", ";").replace(".", ","),
    "tabs": lambda table: table.replace(",", "\t"),
    "bars": lambda table: table.replace(",", "|"),
    "spaces": lambda table: table.replace(",", " "),
    "aligned": transform_lines(lambda line: "  " + line.replace(",", " \t  ") + " "),
    "bom": lambda table: "\ufeff" + table,
    "crlf": lambda table: table.replace("\n", "\r\n"),
    "bare cr": lambda table: table.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "gzip": lambda table: gzip.compress(table.encode()),
    "header case": transform_header(str.upper),
    "header padded": transform_header(lambda line: " " + line.replace(",", " , ")),
    "cells padded": lambda table: table.replace(",", " , "),
    "quoted": transform_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "quoted and padded": transform_lines(lambda line: '"' + line.replace(",", '" , "') + '"'),
    "title": lambda table: "Export,,\n,,\n" + table,
    "title naming columns": lambda table: "Each user item time and follower followee pair\n\n" + table,
    "separator line": lambda table: "sep=;\n" + table.replace(",", ";"),
    "comments": lambda table: "# made up\n" + table + "# the end\n",
    "commented header": lambda table: "# " + table.replace(",", " "),
    "empty rows": lambda table: table.replace("\n", "\n\n,,\n  \n"),
    "extra columns": transform_lines(lambda line: "extra," + line + ',"more, and ""more"""'),
    "line breaks in an extra column": lambda table: transform_header(lambda line: line + ",note")(
        table.split("\n", 1)[0]
        + "\n"
        + transform_lines(lambda line: line + ',"one\n# two\n\nthree"')(table.split("\n", 1)[1])
    ),
    "stray quotes in an extra column": transform_lines(lambda line: line + ',5" disk'),
    "trailing separators": lambda table: table.replace("\n", ",,\n").replace(",,\n", "\n", 1),
    "two exports joined": lambda table: table + "\ufeff" + table,
}


@pytest.mark.parametrize("form", TEXT_VARIANTS)
def test_text_variants_give_identical_tables(read_inputs, form):
    tables = read_inputs(TEXT_VARIANTS[form](FOLLOWS), TEXT_VARIANTS[form](ACTIONS))
    assert (list_edges(tables), list_adoptions(tables)) == (EDGES, ADOPTIONS)
    assert tables.graph.followees.weight.tolist() == [1.5, 2, 0.25, 1]
    assert tables.fingerprint == read_inputs().fingerprint


@pytest.mark.parametrize("note", ["plain", '"two\nlines"', '5" disk'])
def test_chunks_change_neither_rows_nor_line_numbers(read_inputs, monkeypatch, note):
    rows = "".join(
        f"{'abc'[index % 3]},{index},{NOON + index},{note}\n" + "\n" * (index % 7 == 0) for index in range(60)
    )
    table = "user,item,time,note\n" + rows
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 150)
    assert list_adoptions(read_inputs(actions=table)) == [
        ("abc"[index % 3], str(index), NOON + index) for index in range(60)
    ]
    with pytest.raises(InputError, match=f"line {table.count(chr(10)) + 1}: time 'soon'"):
        read_inputs(actions=table + "a,x,soon,\n")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n# more\n2\t3\n", {("1", "2"), ("2", "3")}),
        ("#Nodes: 3\n#source target\n1 2\n% note\n2 3\n", {("1", "2"), ("2", "3")}),
        ("1,2\n3,4\n", {("1", "2"), ("3", "4")}),
        ("1 2\n#tag 2\n", {("1", "2"), ("#tag", "2")}),
        ("# a list\n#tag ann\nann bo\n", {("#tag", "ann"), ("ann", "bo")}),
        ("ann,bo\nbo,cy\n", {("ann", "bo"), ("bo", "cy")}),
    ],
)
def test_edge_lists_need_no_header(tmp_path, content, expected):
    (tmp_path / "edges.txt").write_text(content)
    assert list_graph_edges(*read_graph(tmp_path / "edges.txt")) == expected


@pytest.mark.parametrize("seed", range(24))
def test_csv_module_output_round_trips(read_inputs, monkeypatch, seed):
    rng = random.Random(seed)
    table = io.StringIO()
    letters = ["ab#%,;|\"'é", "ab#,\t ", 'ab"\n'][seed % 3]
    items = [rng.choice("x#") + "".join(rng.choices(letters, k=rng.randrange(4))) + "y" for _ in range(40)]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(table, delimiter=rng.choice(",;\t|"), quoting=quoting)
    writer.writerows([("item", "user", "time"), *((item, "a", index) for index, item in enumerate(items))])
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", rng.choice([60, 10**6]))
    expected = [("a", item, items.index(item)) for item in dict.fromkeys(items)]
    assert list_adoptions(read_inputs(actions=table.getvalue())) == expected


def test_a_pipe_is_read():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, FOLLOWS.encode())
    os.close(write_descriptor)
    assert list_graph_edges(*read_graph(f"/dev/fd/{read_descriptor}")) == EDGES
    os.close(read_descriptor)


def test_other_names_are_mapped(read_inputs):
    follows = f"Fan,Idol,since,time\nb,a,{NOON},junk\n"
    columns = {"follower": "fan", "followee": "idol", "user": "Account", "follows.time": "since"}
    tables = read_inputs(follows, ACTIONS.replace("user", "account"), columns=columns)
    assert (list_edges(tables), list_adoptions(tables)) == ({("b", "a")}, ADOPTIONS)
    assert tables.graph.followees.time.tolist() == [NOON * 10**6]
    assert list_edges(read_inputs(columns={"follower": "followee", "followee": "follower"})) == {
        edge[::-1] for edge in EDGES
    }
    assert not len(read_inputs(columns={"weight": ""}).graph.followees.weight)


def test_fields_are_numbered_without_a_header(read_inputs):
    columns = {"follows.weight": "3", "actions.time": "1", "actions.user": "2", "actions.item": "3"}
    tables = read_inputs("b a 2\nc a\n", f"{NOON},a,x\n", columns=columns)
    assert (tables.graph.followees.weight.tolist(), list_adoptions(tables)) == ([2, 1], ADOPTIONS[:1])


def test_parquet_files_parts_and_frames_agree(read_inputs, tmp_path, monkeypatch):
    clean = read_inputs().fingerprint
    follows, actions = (pl.read_csv(table.encode()) for table in (FOLLOWS, ACTIONS))
    monkeypatch.setattr(frames, "BATCH_ROWS", 2)
    parts = tmp_path / "parts [1]"
    by_item = tmp_path / "by item"
    parts.mkdir()
    follows[:3].write_parquet(parts / "part-0.parquet")
    follows[3:].select(reversed(follows.columns)).write_parquet(parts / "part-1.parquet")
    (parts / "_SUCCESS").touch()
    for item in "xy":
        (by_item / f"item={item}").mkdir(parents=True)
        actions.filter(item=item).drop("item").write_parquet(by_item / f"item={item}" / "0.parquet")
    actions.write_parquet(tmp_path / "actions.data")
    dated = actions.with_columns(pl.from_epoch("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"))
    for pair in [
        (parts, by_item),
        (follows.lazy(), tmp_path / "actions.data"),
        (follows.reverse().cast({"follower": pl.Categorical}), dated),
        (follows.to_pandas().astype({"followee": object}), dated.to_pandas().set_index("user")),
        (follows.to_dict(as_series=False), actions.to_dicts()),
    ]:
        assert read_tables(*pair).fingerprint == clean


def test_graphs_keep_direction_attributes_and_isolated_nodes(read_inputs):
    graph = nx.DiGraph([("b", "a", {"weight": 2, "time": NOON, "relation": "fan"}), ("c", "a", {"weight": 0.5})])
    graph.add_node(9)
    tables = read_inputs(graph)
    followees = tables.graph.followees
    assert (list_edges(tables), tables.users.ids.to_list()) == ({("b", "a"), ("c", "a")}, ["9", "a", "b", "c"])
    assert (followees.weight.tolist(), followees.time.tolist()) == ([2, 0.5], [NOON * 10**6, MIN_TIME])
    assert (followees.relation.tolist(), tables.graph.relations) == ([0, -1], ("fan",))
    assert list_edges(read_inputs(nx.Graph([("a", "b")]))) == {("a", "b"), ("b", "a")}


def test_dgl_graphs(monkeypatch):
    monkeypatch.setenv("DGLBACKEND", "pytorch")
    dgl = pytest.importorskip("dgl")
    torch = pytest.importorskip("torch")
    source = dgl.graph(([1, 2], [0, 0]), num_nodes=4)
    source.edata["weight"] = torch.tensor([[2.0], [3.0]])
    users, graph = read_graph(source)
    assert (list_graph_edges(users, graph), len(users), graph.followees.weight.tolist()) == (
        {("1", "0"), ("2", "0")},
        4,
        [2, 3],
    )


@pytest.mark.parametrize(
    "times",
    [
        [f"{NOON}.0", f"{NOON + 60}.000", f"{NOON + 86_400 * 20}"],
        ["1.7092944e+9", "1.70929446E9", "1.7110224e+09"],
        ['"1,709,294,400"', "1 709 294 460", "1.711.022.400"],
        ["2024-03-01T13:00:00+01:00", "2024-03-01T12:01:00.000Z", "2024-03-21 07:00:00-05"],
        ["2024-03-01 12:00:00 UTC", "2024-03-01 12:01:00 UTC", "2024-03-21 12:00:00 UTC"],
        ["2024-03-01 12:00", "2024/03/01 12:01:00", f"{NOON + 86_400 * 20}"],
        ["01/03/2024 12:00", "01.03.2024 12:01", "21/03/2024 12:00"],
        ["3/1/2024 12:00 PM", "3/1/2024 12:01:00 PM", "3/21/2024 12:00 PM"],
        ["1 Mar 2024 12:00", "Fri Mar 01 12:01:00 +0000 2024", '"Thu, 21 Mar 2024 12:00:00 GMT"'],
    ],
)
def test_time_formats_give_identical_adoptions(read_inputs, times):
    rows = "".join(f"{user},{item},{time}\n" for (user, item, _), time in zip(ADOPTIONS, times, strict=True))
    assert list_adoptions(read_inputs(actions="user,item,time\n" + rows)) == ADOPTIONS


def test_pandas_offsets_and_periods(read_inputs):
    for time in (pd.to_datetime(["2024-03-01T17:30+05:30"]), pd.period_range("2024-03-01 12:00", periods=1, freq="h")):
        assert (
            list_adoptions(read_inputs(actions=pd.DataFrame({"user": "a", "item": "x", "time": time}))) == ADOPTIONS[:1]
        )


def test_edge_times_use_the_action_time_encoding(read_inputs):
    tables = read_inputs("follower,followee,time\nb,a,2024-03-01 12:00:00\nc,a,\nd,a,NULL\ne,a,0\n")
    assert tables.graph.followees.time.tolist() == [NOON * 10**6, MIN_TIME, MIN_TIME, 0]
    assert not len(read_inputs("follower,followee,time\nb,a,\n").graph.followees.time)


def test_date_format_resolves_ambiguous_dates(read_inputs):
    for cell, form in [("01/03/2024 12:00", "%d/%m/%Y %H:%M"), ("202403011200", "%Y%m%d%H%M")]:
        with pytest.raises(InputError, match=r"actions.csv, line 2: .*`date_format"):
            read_inputs(actions=f"user,item,time\na,x,{cell}\n")
        tables = read_inputs(f"follower,followee,time\nb,a,{cell}\n", f"user,item,time\na,x,{cell}\n", date_format=form)
        assert (list_adoptions(tables), tables.graph.followees.time[0]) == (ADOPTIONS[:1], NOON * 10**6)


def test_encoding_keeps_the_order_of_day_and_month(read_inputs):
    encoding = read_inputs(actions="user,item,time\na,x,21/03/2024\n").time_encoding
    assert (
        list_adoptions(read_inputs(actions="user,item,time\na,x,01/03/2024 12:00\n", time_encoding=encoding))
        == ADOPTIONS[:1]
    )


def test_different_time_unit_is_rejected(read_inputs):
    encoding = read_inputs().time_encoding
    for power, unit in [(3, "ms"), (9, "ns")]:
        finer = "user,item,time\n" + "".join(f"{user},{item},{time * 10**power}\n" for user, item, time in ADOPTIONS)
        with pytest.raises(InputError, match=f"actions.csv has another time unit.*`time_unit='{unit}'`"):
            read_inputs(actions=finer, time_encoding=encoding)
        assert list_adoptions(read_inputs(actions=finer, time_encoding=encoding, time_unit=unit)) == ADOPTIONS
    periods = "user,item,time\na,x,3\nb,x,4\n"
    dates = "user,item,time\na,x,2024-03-01 12:00\n"
    for trained in (encoding, read_inputs(actions=dates).time_encoding):
        with pytest.raises(InputError, match="another time unit"):
            read_inputs(actions=periods, time_encoding=trained)
    with pytest.raises(InputError, match="is a date, but"):
        read_inputs(actions=dates, time_encoding=read_inputs(actions=periods).time_encoding)
    assert list_adoptions(read_inputs(actions=dates, time_encoding=encoding)) == ADOPTIONS[:1]


def test_ids_are_preserved_exactly(read_inputs):
    ids = ["007", "7", "+7", "NA", "null", "#tag", "zoë", "1e5", "1234567890123456789", "1234567890123456788", "7.0"]
    follows = "follower,followee\n" + "".join(f"{user},7\n" for user in ids)
    tables = read_inputs(
        follows, "user,item,time\n" + "".join(f"{user},{user},{index}\n" for index, user in enumerate(ids))
    )
    assert tables.users.ids.to_list() == tables.items.ids.to_list() == sorted(ids)
    assert list_adoptions(tables) == [(user, user, index) for index, user in enumerate(ids)]
    assert read_inputs("follower,followee\n07,7\n7,+7\n", "user,item,time\n7,1,1\n").users.ids.to_list() == [
        "+7",
        "07",
        "7",
    ]


def test_ids_that_differ_only_in_the_encoding_of_accents_get_a_warning(read_inputs, caplog):
    assert len(read_inputs(FOLLOWS + "zo\u00eb,zoe\u0308\n").users) == 6
    assert "accents" in caplog.text


@pytest.mark.parametrize(
    "actions",
    [
        "user,item,time\n12,x,1\n3,x,2\n",
        "user,item,time\n12.0,x,1\n3.0,x,2\n",
        pl.DataFrame({"user": [12.0, 3.0], "item": "x", "time": [1, 2]}),
        pd.DataFrame({"user": [12, "3"], "item": "x", "time": [1, 2]}),
    ],
)
def test_integers_match_text_and_whole_floats(read_inputs, actions):
    tables = read_inputs(pl.DataFrame({"follower": [3], "followee": [12]}), actions)
    assert (tables.users.ids.to_list(), list_adoptions(tables)) == (["12", "3"], [("12", "x", 1), ("3", "x", 2)])
    for copies in (1, 20):
        assert (
            tables.users.get_indices(pl.Series(["3.0", "12", "5.0", None] * copies)).tolist() == [1, 0, -1, -1] * copies
        )


def test_ids_come_back_in_the_callers_type(read_inputs):
    actions = pl.DataFrame({"user": pl.Series([1, 2], dtype=pl.Int32), "item": ["5", "5"], "time": [1, 2]})
    tables = read_inputs("follower,followee\n1,2\n", actions)
    scores = pl.DataFrame({"user": ["2"], "item": ["5"], "followee": pl.Series([None], dtype=pl.String)})
    assert tables.restore_id_types(scores).schema == {"user": pl.Int32, "item": pl.String, "followee": pl.Int32}
    assert tables.restore_id_types(scores).row(0) == (2, "5", None)
    assert tables.restore_id_types(pl.DataFrame({"user": ["007"]})).item() == "007"
    assert read_inputs("follower,followee\n1,2\n1,x\n", actions).restore_id_types(scores).equals(scores)


def test_attribute_types_are_inferred(read_inputs):
    users = "User;Age;Plan;Zip;Paid\nb;1,5;pro;01234;True\nz;NA;;20000;false\nb;1,5;pro;01234;True\n"
    tables = read_inputs(users=users)
    assert tables.users.ids.to_list() == ["a", "b", "c", "d", "z"]
    assert tables.user_attributes.get_row_entities().tolist() == [1, 4]
    assert tables.user_attributes.frame.to_dict(as_series=False) == {
        "age": [1.5, None],
        "plan": ["pro", None],
        "zip": ["01234", "20000"],
        "paid": ["true", "false"],
    }
    assert read_inputs(users="user\na\nz\n").user_attributes.frame.is_empty()


def test_text_in_numeric_attribute_is_reported(read_inputs, caplog):
    assert read_inputs(users="user,age\na,30\nb,31\nc,old\n").user_attributes.frame["age"].to_list() == [30, 31, None]
    assert "'old'" in caplog.text


INVALID_INPUTS = [
    ({"actions": "user,thing,time\na,x,1\n"}, r"actions.csv has no column 'item'.*thing.*`column={'item'"),
    ({"follows": "source,target\na,b\n"}, r"follows.csv has no column 'follower'"),
    ({"follows": "fan,idol\n1,2\n"}, r"follows.csv has no column 'follower'"),
    ({"follows": "fan idol\n1 2\n"}, r"follows.csv has no column 'follower'"),
    ({"follows": "1 2 3\n2 3 4\n"}, r"it has: 1, 2, 3.*no header.*`column="),
    ({"follows": "1 2\n2 3\n3 4 5\n"}, r"line 3: the row has more than 2 fields"),
    ({"follows": "a,b\nb,c\nc,d\nfollower,followee\nd,a\n"}, r"line 4: the header stands below"),
    ({"follows": "follower,followee\na,a\n"}, r"has no edges"),
    ({"follows": pl.DataFrame({"a": [1]})}, r"the follows frame has no column 'follower'"),
    ({"follows": np.arange(20).reshape(2, 10)}, r"rows of more than 2 values"),
    (
        {"actions": "user,item,time\na,x,01/04/2024\nb,x,13/04/2024\n", "date_format": "%m/%d/%Y"},
        r"line 3.*does not match `date_format`",
    ),
    ({"actions": "user,item,time\na,x,04/13/2024\nb,x,13/04/2024\n"}, r"line 2.*`date_format`"),
    ({"actions": pl.DataFrame({"user": "a", "item": "x", "time": [20240301.0]})}, r"`date_format='%Y%m%d'`"),
    ({"follows": 7}, r"give a path"),
    ({"follows": Path("absent.csv")}, r"absent.csv cannot be opened"),
    ({"columns": {"follows.time": "since"}}, r"has no column 'since'"),
    ({"columns": {"person": "user"}}, r"`column` has no name 'person'"),
    ({"actions": "user,item,time,Time\na,x,1,2\n"}, r"two columns named 'time'"),
    ({"actions": ""}, r"actions.csv is empty"),
    ({"follows": "follower,followee\n"}, r"follows.csv is empty"),
    ({"actions": ACTIONS + "\nd,x,soon\n"}, r"actions.csv, line 6: time 'soon' is not a number or a date"),
    ({"actions": ACTIONS + "d,x,2024-02-30\n"}, r"line 5: time '2024-02-30'"),
    ({"actions": ACTIONS + "d,x,2024-03-01 12:00:00 EST\n"}, r"line 5: time '2024-03-01 12:00:00 EST'"),
    ({"actions": ACTIONS + "d,x,1e18\n"}, r"line 5: time '1e18' is far beyond"),
    ({"actions": ACTIONS + "d,x,inf\n"}, r"line 5: time 'inf'"),
    ({"actions": ACTIONS + "d,x,\n"}, r"line 5: time is empty"),
    ({"actions": ACTIONS + "d,x\n"}, r"line 5: time is empty"),
    ({"actions": ACTIONS + f'"",x,{NOON}\n'}, r"line 5: user is empty"),
    ({"actions": ACTIONS + f"d,x,y,{NOON}\n"}, r"line 5: the row has more than 3 fields"),
    ({"actions": ACTIONS + f'd,"x,{NOON}\ne,x,{NOON}\n'}, r"line 5: the row's quotes"),
    ({"actions": "user,item,time\na,x,03/04/2024\nb,x,04/05/2024\n"}, r"line 2.*day and month.*`date_format`"),
    ({"actions": "user,item,time\na,x,13/04/24\n"}, r"line 2.*`date_format`"),
    ({"actions": "user,item,time\na,x,2024-03-01\nb,x,2024-03-02\nc,x,17\n"}, r"line 4: time '17'"),
    ({"actions": pl.DataFrame({"user": ["a", None], "item": "x", "time": 1})}, r"actions frame, row 2: user is empty"),
    ({"actions": pl.DataFrame({"user": "a", "item": 2.0**60, "time": 1})}, r"row 1: item .* too large to be exact"),
    ({"actions": pl.DataFrame({"user": "a", "item": "x", "time": [1.0, np.inf]})}, r"row 2: time 'inf'"),
    ({"actions": pl.DataFrame({"user": "a", "item": "x", "time": [timedelta(1)]})}, r"row 1: time holds"),
    ({"actions": pl.DataFrame({"user": "a", "item": "x", "time": [[1]]})}, r"frame: time holds"),
    ({"actions": (ACTIONS + "zoë,x,1\n").encode("latin-1")}, r"line 5: this is not UTF-8"),
    ({"actions": ACTIONS.encode("utf-16")}, r"not UTF-8"),
    ({"actions": ACTIONS.encode("utf-16-le")}, r"not UTF-8"),
    ({"actions": gzip.compress(ACTIONS.encode())[:-9]}, r"cannot be decompressed"),
    ({"actions": b"PAR1 and nothing else"}, r"cannot be read as Parquet"),
    ({"actions": b"PK\x03\x04"}, r"workbook"),
    ({"follows": FOLLOWS + "d,a,0\n"}, r"follows.csv, line 6: weight '0' is not a finite number above 0"),
    ({"follows": FOLLOWS + "d,a,heavy\n"}, r"line 6: weight 'heavy'"),
    ({"follows": FOLLOWS + 'd,a,"1,234"\n'}, r"line 6: weight '1,234'"),
    ({"follows": f"follower,followee,time\nb,a,{NOON}000\n"}, r"follows.csv has another time unit"),
    ({"follows": "follower,followee\nu1,u2\n"}, r"follows.csv .*'u1'.*actions.csv .*'a'.* hardly overlap"),
    ({"users": "user,age\nq,1\n"}, r"users.csv .* hardly overlap"),
    ({"users": "user,age\na,1\nb,2\na,3\n"}, r"users.csv, line 4: user 'a' is listed again"),
    ({"users": 'user,age\na,1\nb,"1,200"\n'}, r"users.csv, line 3: age '1,200' may have"),
    ({"time_unit": "days"}, r"`time_unit` is 'days'"),
]


@pytest.mark.parametrize(("arguments", "message"), INVALID_INPUTS)
def test_invalid_input_error_names_the_cause(read_inputs, arguments, message):
    with pytest.raises(InputError, match=message):
        read_inputs(**arguments)


def test_users_in_only_one_table_are_accepted(read_inputs):
    follows = pl.DataFrame({"follower": range(100), "followee": range(1, 101)})
    assert len(read_inputs(follows, pl.DataFrame({"user": range(88, 188), "item": 0, "time": 1})).users) == 188


def test_table_over_memory_limit_is_rejected(read_inputs, monkeypatch):
    monkeypatch.setattr(runtime, "get_memory_limit", lambda: 10_000)
    with pytest.raises(InputError, match=r"1,000 edges .* needs about"):
        read_inputs(pl.DataFrame({"follower": range(1000), "followee": 0}))


def test_fingerprints_depend_only_on_content(read_inputs):
    clean = read_inputs(users="user,age\na,1\nb,2\n").fingerprint
    header, *rows = FOLLOWS.splitlines()
    random.Random(0).shuffle(rows)
    assert read_inputs("\n".join([header, *rows, *rows]), users="age,user\n2.0,b\n1,a\n").fingerprint == clean
    for table, content in [
        ("follows", FOLLOWS + "0,a,1\n"),
        ("follows", FOLLOWS.replace("1.5", "1.6")),
        ("actions", ACTIONS + f"0,x,{NOON}\n"),
        ("actions", ACTIONS.replace(f"{NOON + 60}", f"{NOON + 61}")),
        ("users", "user,age\na,1\nb,3\n"),
    ]:
        changed = read_inputs(**{"users": "user,age\na,1\nb,2\n", table: content}).fingerprint
        assert [name for name in clean if changed[name] != clean[name]] == [table]


@pytest.mark.parametrize("undirected", [False, True])
def test_the_example_tables_save_and_load(tmp_path, undirected):
    directory = Path(__file__).parents[2] / "data"
    tables = read_tables(
        *(directory / f"{name}.csv" for name in ("follows", "actions", "users")), undirected=undirected
    )
    save_tables(tables, tmp_path / "tables")
    loaded = load_tables(tmp_path / "tables")
    assert (loaded.time_encoding, loaded.source_names, loaded.graph.undirected) == (
        tables.time_encoding,
        tables.source_names,
        undirected,
    )
    assert loaded.user_attributes.frame.equals(tables.user_attributes.frame)
    for original_array, loaded_array in zip(
        (*tables.log[:11], *tables.graph.followers[:8]), (*loaded.log[:11], *loaded.graph.followers[:8]), strict=True
    ):
        assert type(loaded_array) is np.ndarray and loaded_array.flags.writeable and original_array.flags.writeable
        np.testing.assert_array_equal(original_array, loaded_array, strict=True)
    del vars(loaded)["fingerprint"]  # Discard the stored value, so that it is recomputed.
    assert loaded.fingerprint == tables.fingerprint


def test_queries_keep_their_order(tmp_path):
    encoding = TimeEncoding(is_datetime=True, median_tick=NOON * 10**6)
    (tmp_path / "q.csv").write_text(
        f"label,user,item,time\n1,b,007,{NOON}\n0,a,x,2024-03-01T12:00:01\n1,b,007,{NOON}\n"
    )
    expected = [("b", "007", NOON * 10**6), ("a", "x", (NOON + 1) * 10**6), ("b", "007", NOON * 10**6)]
    assert read_queries(tmp_path / "q.csv", encoding).rows() == expected
    noon = datetime.fromtimestamp(NOON, UTC)
    for time in (noon, noon.astimezone(timezone(timedelta(hours=2))), noon.replace(tzinfo=None), NOON, float(NOON)):
        assert read_queries([(5, "x", time)], encoding).rows() == [("5", "x", NOON * 10**6)]
    with pytest.raises(InputError, match="the queries frame has another time unit"):
        read_queries([("a", "x", NOON * 1000)], encoding)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", []),
        ("user,item\n", []),
        ("ann\n12\n#tag\nBo Li\n", [("ann", None), ("12", None), ("#tag", None), ("Bo Li", None)]),
        ("User\nann\n", [("ann", None)]),
        ("item;user\nx;ann\n;bo\n", [("ann", "x"), ("bo", None)]),
        ("user\n12.0\n", [("12.0", None), ("12", None)]),
    ],
)
def test_exclusion_files_are_parsed(tmp_path, content, expected):
    (tmp_path / "exclude.csv").write_text(content)
    assert read_exclusions(tmp_path / "exclude.csv")[:, :2].rows() == expected


def test_exclusions_from_python():
    assert read_exclusions([1, 2])[:, :2].rows() == [("1", None), ("2", None)]
    assert read_exclusions([("a", "x"), "b"])[:, :2].rows() == [("a", "x"), ("b", None)]
    assert read_exclusions([]).is_empty()


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".parquet"])
def test_output_table_excludes_the_original_ids(tmp_path, suffix):
    ids = ["=1+1", "'=1+1", "@ann", "-5", "-x", "\tx", "a,b", 'say "hi"', "#tag", "o'k", "two\nlines"]
    sent = pl.DataFrame({"user": ids, "item": ids[::-1], "probability": 0.5})
    write_table([sent], tmp_path / f"sent{suffix}")
    assert set(read_exclusions(tmp_path / f"sent{suffix}")[:, :2].rows()) >= set(sent.select("user", "item").rows())
