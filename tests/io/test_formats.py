"""Each input format yields the expected edges or adoptions, and ambiguous input is rejected."""

import networkx as nx
import pandas as pd
import polars as pl
import pytest
import scipy.io
import scipy.sparse

from influence.data.reading import read_exclusions, read_graph, read_queries, read_tables
from influence.errors import InputError
from influence.io import files, text
from influence.io.output import write_table
from tests.helpers.tables import list_adoptions, list_edges, list_graph_edges

PATH_EDGES = {("1", "2"), ("2", "3")}
NUMBERED_COLUMNS = {"follower": "1", "followee": "2"}


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write_content


@pytest.mark.parametrize(
    ("name", "content", "columns", "undirected"),
    [
        ("f.jsonl", '{"follower": 1, "followee": "2"}\n{"follower": 2, "followee": 3}\n', None, False),
        ("f.txt", " follower | followee\n---+---\n 1 | 2\n 2 | 3\n(2 rows)\n", None, False),
        ("f.net", '*Vertices 3\n1 "1"\n2 "2"\n3 "3"\n*Arcs\n1 2\n2 3\n', None, False),
        ("f.csv", "follower,followee,r\n1,2,5\n2,3,1\n3,1,-1\n", {"weight": "r", "follows.positive": "r"}, False),
        ("out.f", "% sym unweighted\n1 2\n2 3\n", None, True),
        ("f.csv", "follower,followee,Type\n1,2,Undirected\n2,3,Undirected\n", None, True),
        ("f.mtx", "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 2\n", None, True),
        ("f.gml", "\n".join(nx.generate_gml(nx.Graph(PATH_EDGES))), None, True),
        ("f.graphml", "\n".join(nx.generate_graphml(nx.Graph(PATH_EDGES))), None, True),
        ("f.gexf", "\n".join(nx.generate_gexf(nx.DiGraph(PATH_EDGES))), None, False),
        ("f.adjlist", "1 2\n2 3\n3\n", None, False),
    ],
    ids=range(11),
)
def test_follows_formats_give_the_same_edges(write_file, name, content, columns, undirected):
    users, graph = read_graph(write_file(name, content), columns=columns)
    assert (list_graph_edges(users, graph), graph.undirected) == (
        PATH_EDGES | {edge[::-1] for edge in PATH_EDGES if undirected},
        undirected,
    )


def test_matrices_workbooks_and_parts(tmp_path, write_file):
    matrix = scipy.sparse.csr_array(([1, 1], ([1, 2], [2, 3])), (4, 4))
    scipy.io.savemat(tmp_path / "f.mat", {"network": matrix})
    scipy.sparse.save_npz(tmp_path / "f.npz", matrix)
    pl.DataFrame({"follower": [1, 2], "followee": [2, 3]}).write_excel(tmp_path / "f.xlsx")
    write_file("parts/0.csv", "follower,followee\n1,2\n")
    write_file("parts/1.csv", "followee,follower\n3,2\n")
    for source in (matrix, *(tmp_path / name for name in ("f.mat", "f.npz", "f.xlsx", "parts"))):
        assert list_graph_edges(*read_graph(source)) == PATH_EDGES
    (tmp_path / "parts" / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta"):
        read_graph(tmp_path / "parts")


@pytest.mark.parametrize(
    ("name", "content", "columns", "times"),
    [
        ("a.cascades", "1 1 5,2 9,\n", None, (5, 9)),
        ("a.topolstm", "1 2 9\n", None, (9, 9)),
        ("a.casflow", "1\t1\t5\t2\t1:0 1/2:4\n", None, (5, 9)),
        ("a.dat", "1::1::7::5\n2::1::7::9\n", {"user": "1", "item": "2", "actions.time": "4"}, (5, 9)),
        ("a.csv", "user,item,time,list_of_features\n1,1,5,0,0\n2,1,9,0,0\n", None, (5, 9)),
        ("a.csv", "user,item,time\n1,1,5\n2,1,9\n3,1,NA\n", {"actions.present": "time"}, (5, 9)),
        ("a.csv", "user,item,d,m,y\n1,1,2,1,1970\n2,1,3,1,1970\n", {"time": "y+m+d"}, (86_400, 172_800)),
        ("a.csv", "user,item,time\n1,1,12.500\n2,1,1.234.567\n", None, (12_500, 1_234_567)),
        ("a.csv", 'user,item,time,note\n1,1,5,"a\n' + "word " * 40_000 + '"\n2,1,9,\n', None, (5, 9)),
    ],
    ids=range(9),
)
def test_action_formats_give_the_same_adoptions(write_file, name, content, columns, times):
    tables = read_tables(list(PATH_EDGES), write_file(name, content), columns=columns)
    assert list_adoptions(tables) == [("1", "1", times[0]), ("2", "1", times[1])]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("source,target\n1,2\n", NUMBERED_COLUMNS, "it has: source"),
        ("fan,idol\nann,bo\n", None, "it has: fan"),
        ("1 2 9 3 9\n2 3 9\n", NUMBERED_COLUMNS, "line 1: the row has more than 3 fields"),
        ("1 2 1 1700000000\n", None, "'follows.followee': 'N'}"),
        ("1 2 1 1700000000\n", NUMBERED_COLUMNS | {"follows.time": "3"}, "another time unit"),
        ("follower,followee,time\n1,2,1800000000\n", None, "after the last action"),
        ("3   4\n0\t1\n0\t2\n1\t2\n2\t0\n", None, "line 1 looks like a count"),
        ("follower,followee,type\n1,2,Undirected\n2,3,Directed\n", None, "only some rows"),
        ("1,2\n1,\\N\n", None, "missing value"),
        ("1,2\n1,1.23457E+18\n", None, "rounded"),
        ('follower,followee\n1,"2, 3"\n2,"1, 3"\n', None, "lists of ids"),
        ("1,2\n1," + "x" * 1025, None, "1,024 bytes"),
    ],
    ids=range(12),
)
def test_ambiguous_edge_lists_are_rejected(write_file, content, columns, message):
    with pytest.raises(InputError, match=message):
        read_tables(write_file("f.txt", content), [(1, "x", 1_700_000_000)], columns=columns)


def test_long_line_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 50)
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 50)
    with pytest.raises(InputError, match="line 2 is over the limit"):
        read_graph(write_file("f.csv", "1,2\n" + "x" * 200))


@pytest.mark.parametrize("separator", ",\t ")
def test_an_opt_out_file_of_ids_and_dates_needs_its_field_numbered(write_file, separator):
    path = write_file("out.txt", f"7{separator}2024-01-03\n8{separator}2024-01-04\n")
    with pytest.raises(InputError, match="no header"):
        read_exclusions(path)
    assert read_exclusions(path, {"exclude.user": "1"})[:, :2].rows() == [("7", None), ("8", None)]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("extra_ids", [[], ["two\nlines", 'a" ,b']])
def test_output_table_round_trips(tmp_path, suffix, extra_ids):
    ids = sorted(["+1", "=x", "@a", "-b", "-5", "'c", "'=x", " d", "d ", "' d ", "d", "\te", *extra_ids])
    path = tmp_path / f"t{suffix}"
    others = ids[1:] + ids[:1]
    write_table([pl.DataFrame({"user": ids, "item": ids, "time": 1, "follower": ids, "followee": others})], path)
    tables = read_tables(path, path, path)
    assert tables.users.ids.to_list() == tables.items.ids.to_list() == ids
    assert list_edges(tables) == set(zip(ids, others, strict=True))
    assert read_queries(path, tables.time_encoding)["user"].to_list() == read_exclusions(path)["user"].to_list() == ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.csv", "follower,followee\n1,2\nTotal,1\n\n", "line 3: 'Total' looks like a sum"),
        ("f.txt", "1 2\n2 3\nTOTAL: 2\n", "line 3: 'TOTAL:' looks like a sum"),
        ("f.txt", '{"follower":1,"followee":2}\n', "JSON Lines: end its name in .*jsonl"),
        ("f.txt", "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 1\n2 1\n", "a matrix: .*mtx"),
        ("f.txt", "*Vertices 2\n*Edges\n1 2\n", "a graph: .*net"),
        ("f.txt", "% bip unweighted\n1 1\n1 2\n", "number different things"),
        ("f.txt", "(1, 2)\n(2, 3)\n", "is a list"),
        ("f.adjlist", "1: 2 3\n2: 3\n", "is a list"),
        ("f.net", '*Vertices 3\n1 "a"\n2 "a"\n3 "c"\n*Arcs\n1 3\n2 3\n', "a label of its own"),
        ("f.csv", "follower,followee" + ",x" * 9_999 + "\n1,2\n", "10,001 columns, over the limit of 10,000"),
    ],
    ids=range(10),
)
def test_misleading_follows_files_are_rejected(write_file, name, content, message):
    with pytest.raises(InputError, match=message):
        read_graph(write_file(name, content))


@pytest.mark.parametrize("content", ["1\t1\t5\t2\t1:0 1/2:4\n", "0 1 5,2 9,3 9\n", "1 2 5\n2 3 5 1 9\n"])
def test_cascades_under_another_name_get_the_hint(write_file, content):
    with pytest.raises(InputError, match=r"one cascade a line.*\.topolstm"):
        read_tables(
            list(PATH_EDGES), write_file("a.txt", content), columns={"user": "1", "item": "2", "actions.time": "3"}
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.cascades", "1 5 2 9\n2 5 3\n"), ("a.topolstm", "1 2 9\n3\n"), ("a.casflow", "1 1 5 1 1:0\n2 1 5 2 1:0 1/\n")],
)
def test_truncated_cascade_error_names_the_line(write_file, name, content):
    with pytest.raises(InputError, match="line 2: users and times do not pair up"):
        read_tables(list(PATH_EDGES), write_file(name, content))


def test_unusual_ids_are_not_parsed_as_totals_or_comments(write_file):
    assert list_graph_edges(*read_graph(write_file("f.csv", "follower,followee\nTotal,a\nTotal,b\n"))) == {
        ("Total", index) for index in "ab"
    }
    assert list_graph_edges(*read_graph(write_file("f.adjlist", "# a note\na b#1 b#2\n"))) == {
        ("a", "b#1"),
        ("a", "b#2"),
    }
    assert read_exclusions(write_file("out.txt", "ann\nTotal\n"))["user"].to_list() == ["ann", "Total"]


@pytest.mark.parametrize("table", ["ann\nbo", "user\nann\nbo", "user,item\nann,\nbo,"])
def test_code_fences_are_skipped(write_file, table):
    assert read_exclusions(write_file("out.txt", f"```csv\n{table}\n```\n"))[:, :2].rows() == [
        ("ann", None),
        ("bo", None),
    ]


@pytest.mark.parametrize(
    ("cells", "weights"),
    [(("1.500", "2,125"), [1500, 2.125]), (("1'234.5", "1 234,5"), [1234.5, 1234.5]), (("1.500", "2"), [1.5, 2])],
)
def test_numbers_in_a_file_of_semicolons(write_file, cells, weights):
    _, graph = read_graph(write_file("f.csv", "follower;followee;weight\n1;2;{}\n2;3;{}\n".format(*cells)))
    assert graph.followees.weight.tolist() == weights


@pytest.mark.parametrize(
    ("source", "message"), [(nx.Graph(PATH_EDGES).edges, "the graph itself"), ([(1, pd.NA)], "empty")]
)
def test_unsupported_objects_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        read_graph(source)


ACTIONS = [(1, "x", 5), (2, "x", 9)]


def build_typed_actions(*action_types):
    return pl.DataFrame({"user": [1, 2], "item": "x", "time": [5, 9], "action": action_types})


@pytest.mark.parametrize(("other", "message"), [("Buy", "name both"), ("buy ", "name both"), ("\\N", "missing value")])
def test_ambiguous_action_type_is_rejected(other, message):
    with pytest.raises(InputError, match=message):
        read_tables(list(PATH_EDGES), build_typed_actions("buy", other), action=["buy"])
    assert list_adoptions(read_tables(list(PATH_EDGES), build_typed_actions("buy", other), action=["buy", other])) == [
        ("1", "x", 5),
        ("2", "x", 9),
    ]


@pytest.mark.parametrize("action_types", [(True, False), ("True", "False"), (1.0, 2.0), (1.0, 2.5), ("1.0", "2.0")])
def test_boolean_and_numeric_action_types_are_matched(action_types):
    for action in (action_types[0], str(action_types[0])):
        assert list_adoptions(read_tables(list(PATH_EDGES), build_typed_actions(*action_types), action=[action])) == [
            ("1", "x", 5)
        ]


@pytest.mark.parametrize("target", ["other", "gone.csv"])
def test_no_linked_part_is_skipped(tmp_path, write_file, target):
    write_file("parts/0.csv", "1,2\n")
    (tmp_path / "parts/1.csv").symlink_to(write_file("other/1.csv", "2,3\n"))
    assert list_graph_edges(*read_graph(tmp_path / "parts")) == PATH_EDGES
    (tmp_path / "parts/more").symlink_to(tmp_path / target)
    with pytest.raises(InputError, match="more is a broken link, a link to a directory"):
        read_graph(tmp_path / "parts")


def test_parts_of_cascades_need_named_items(tmp_path, write_file):
    for index, line in enumerate(["x 1 5\n", "y 2 9\n", ""]):
        write_file(f"named/{index}.cascades", line)
        write_file(f"numbered/{index}.cascades", line[2:])
    assert list_adoptions(read_tables(list(PATH_EDGES), tmp_path / "named")) == [("1", "x", 5), ("2", "y", 9)]
    with pytest.raises(InputError, match="join the parts"):
        read_tables(list(PATH_EDGES), tmp_path / "numbered")


def test_every_parts_isolated_nodes_are_kept(tmp_path, write_file):
    write_file("parts/0.adjlist", "1 2\n8\n")
    write_file("parts/1.adjlist", "2 3\n9\n")
    assert read_graph(tmp_path / "parts")[0].ids.to_list() == list("12389")


@pytest.mark.parametrize("other", ["[1]", "5", '"a"', '{"a": [1]}'])
def test_json_types_may_vary_only_in_ignored_fields(write_file, other):
    rows = ['{"follower": 1, "followee": 2, "m": {"a": 1}}', f'{{"follower": 2, "followee": 3, "m": {other}}}', "{}"]
    for content in ("\n".join(rows), f"[{','.join(rows)}]"):
        assert list_graph_edges(*read_graph(write_file("f.json", content))) == PATH_EDGES
    for first in (rows[:1], rows):
        with pytest.raises(InputError, match=r"follower is empty|no column 'follower'"):
            read_graph(write_file("f.jsonl", "\n".join([*first, '{"src": 3, "dst": 4}'])))


def test_gexf_edges_keep_their_times(write_file):
    def read_gexf_graph(edge):
        graph = nx.DiGraph([(1, 2, edge), (2, 3)])
        return read_tables(write_file("f.gexf", "\n".join(nx.generate_gexf(graph))), ACTIONS).graph

    graph = read_gexf_graph({"start": 6, "end": 8})
    assert [len(graph.snapshot_at(time * 10**6).followees.user) for time in (5, 7, 9)] == [1, 2, 1]
    with pytest.raises(InputError, match="spells"):
        read_gexf_graph({"spells": [(6, 8)]})


def test_ids_that_look_like_numbers_or_nulls():
    assert read_graph([("null", "None"), ("nan", "1e18")])[0].ids.to_list() == ["1e18", "None", "nan", "null"]
    with pytest.raises(InputError, match="rounded"):
        read_graph([("1", "1.2345e18")])


@pytest.mark.parametrize("column", ["action", "type"])
def test_unfollow_row_is_rejected(write_file, column):
    path = write_file("f.csv", f"follower,followee,{column}\n1,2,follow\n2,3,follow\n1,2,Unfollow\n")
    with pytest.raises(InputError, match=r"line 4: .* ends an edge.*`end`"):
        read_graph(path, columns={"action": "event"})
    assert list_graph_edges(*read_graph(path, columns={f"follows.{column}": ""})) == PATH_EDGES


def test_an_attribute_can_be_dropped():
    items = {"item": ["x"], "price": [3], "Tags.all": [["a"]]}
    for table in (items, pl.DataFrame(items)):
        with pytest.raises(InputError, match=r"'items\.tags\.all': ''"):
            read_tables(list(PATH_EDGES), ACTIONS, items=table)
        tables = read_tables(list(PATH_EDGES), ACTIONS, items=table, columns={"items.tags.all": ""})
        assert tables.item_attributes.frame.columns == ["price"]


@pytest.mark.parametrize(("other", "price", "expected"), [("0,5", "2", 1500), ("0,5", "2.5", 1.5), ("0.5", "2", 1.5)])
def test_decimal_comma_is_inferred_across_attributes(write_file, other, price, expected):
    items = write_file("i.csv", f"item;price;size\nx;1.500;{other}\ny;{price};1\n")
    assert read_tables(list(PATH_EDGES), ACTIONS, items=items).item_attributes.frame["price"].to_list() == [
        expected,
        float(price),
    ]


@pytest.mark.parametrize("price", ["$3.50", "3,50 €", "(3.5)", "3.5-", "4%", "18-24"])
def test_amounts_that_become_a_category_are_reported(caplog, price):
    read_tables(list(PATH_EDGES), ACTIONS, items={"item": ["x"], "price": [price]})
    assert ("taken as a category" in caplog.text) == (price != "18-24")


@pytest.mark.parametrize("column", ["time", "value"])
def test_a_comma_that_may_group_digits_is_named_as_the_cause(column):
    with pytest.raises(InputError, match=f"{column} '15,000' may have a decimal comma"):
        read_tables(list(PATH_EDGES), {"user": [1], "item": ["x"], "time": [5], column: ["15,000"]})


def test_times_with_three_decimals_after_a_comma(write_file):
    assert list_adoptions(read_tables(list(PATH_EDGES), write_file("a.csv", "user;item;time\n1;x;15,000\n"))) == [
        ("1", "x", 15)
    ]


def test_malformed_json_error_names_the_line(write_file):
    with pytest.raises(InputError, match="line 3"):
        read_graph(write_file("f.jsonl", '{"follower": 1, "followee": 2}\n\n{"follower": 2, "followee": }\n'))
