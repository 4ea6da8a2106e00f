"""Inputs that could be misread without an error: exclusions, ids, event types, attributes and file formats."""

import multiprocessing
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xlsxwriter

import influence
from influence.data.reading import read_exclusions, read_graph, read_tables
from influence.data.simulate import DAY, START
from influence.errors import InputError
from influence.retrieval.candidates import USER_MASK, Candidates
from influence.tasks.target import FIRST_ADOPTION
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, train_model

NOON = datetime(2024, 3, 1, 12)
FOLLOWS = [(1, 2), (2, 3)]
ACTIONS = pl.DataFrame({"user": [1, 2, 3], "item": ["x", "y", "x"], "time": [1, 5, 9]})


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write_content


def list_allowed_pairs(source):
    tables = read_tables(FOLLOWS, ACTIONS)
    candidates = Candidates(tables, int(tables.log.time[-1]), target=FIRST_ADOPTION, exclude=read_exclusions(source))
    pairs = [pair for block in candidates.iterate_all_pairs() for pair in block.tolist()]
    return " ".join(sorted(tables.users.ids[pair & USER_MASK] + tables.items.ids[pair >> 32] for pair in pairs))


def count_valid_edges(source, time, actions=ACTIONS):
    tables = read_tables(source, actions)
    return len(tables.graph.snapshot_at(tables.time_encoding.parse_time(time)).followees.user)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("user,item\n*,x\n", "1y 2y 3y"),
        ("user,item\n,x\n1,\n", "2y 3y"),
        ("item\nx\n", "1y 2y 3y"),
        ("item\nx\ny\n", ""),
        ("user\nNA\n1\n", "2x 2y 3x 3y"),
        ("1\n2\n3\nitem,user\n", ""),
        ("1\nuser,item\n2,x\n", "2y 3x 3y"),
        ("Opt-outs\n# March\nuser,item\n", "1x 1y 2x 2y 3x 3y"),
    ],
)
def test_exclusion_rows_are_applied(write_file, content, expected):
    assert list_allowed_pairs(write_file("exclude.csv", content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item\n*,*\n", "every user and every item"),
        ("customer,item\n1,x\n", "no column 'user'"),
        ("1,x\n2\nuser,item\n3,\n", "line 1 stands above the header"),
    ],
)
def test_ambiguous_exclusions_are_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        list_allowed_pairs(write_file("exclude.csv", content))


def test_short_exclusion_row_is_not_a_comment(write_file):
    assert read_exclusions(write_file("exclude.csv", "user,item\n#tag\n%off\n"))["user"].to_list() == ["#tag", "%off"]


def test_item_excluded_for_every_user_is_in_no_list():
    model = train_model("gbdt")
    tables = model.read(*build_scenario().tables)
    item = model.predict(tables, top=1)["item"][0]
    exclude = [("*", item)]
    listed_items = model.predict(tables, top=50, exclude=exclude)["item"]
    assert len(listed_items) == 50 and item not in listed_items
    assert model.predict(tables, top=5, item=item, exclude=exclude).is_empty()
    assert model.influencers(tables, item=item, top=5, exclude=exclude).is_empty()
    assert len(model.influencers(tables, top=5, exclude=exclude)) == 5


def test_float_formatted_ids_match_integer_ids(write_file, tmp_path):
    write_file("0.csv", "user,item,time\n1,x,1\n2,x,2\n")
    write_file("1.csv", "user,item,time\n2.0,y,3\n4.0,y,4\n")
    assert read_tables(FOLLOWS, tmp_path).users.ids.to_list() == ["1", "2", "3", "4"]
    write_file("2.csv", "user,item,time\nguest,y,5\n4,y,6\n")
    assert read_tables(FOLLOWS, tmp_path).users.ids.to_list() == ["1", "2", "3", "4", "guest"]
    tables = read_tables(FOLLOWS, [("1", "1.5", 1), ("2.0", "2.0", 2), ("guest", "2.0", 3)])
    assert tables.users.ids.to_list() == ["1", "2", "3", "guest"]
    appended = tables.append(actions=[("7.0", "2.0", 4), ("guest", "2.0", 5)], follows=[("7", "1.0")])
    assert appended.compact().users.ids.to_list() == ["1", "2", "3", "7", "guest"]
    assert appended.items.ids.to_list() == ["1.5", "2.0"]


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("header", "values"),
    [("Event Type", ["a", "b", "a"]), ("behavior", [1, 2, 1]), ("type", ["Page View", "order", "order"])],
)
def test_unmapped_event_types_are_rejected_in_every_read(write_file, header, values, as_file):
    actions = ACTIONS.with_columns(pl.Series(header, values))
    actions = write_file("actions.csv", actions.write_csv()) if as_file else actions
    with pytest.raises(InputError, match=f"{header.lower()}.*'action': ''"):
        read_tables(FOLLOWS, actions)
    tables = read_tables(FOLLOWS, actions, columns={"action": ""})
    with pytest.raises(InputError, match="keep only the rows that are adoptions"):
        read_tables(FOLLOWS, actions, time_encoding=tables.time_encoding)
    with pytest.raises(InputError, match="keep only the rows that are adoptions"):
        read_tables(FOLLOWS, ACTIONS).append(actions=actions)
    assert tables.append(actions=actions).log.time.tolist() == tables.log.time.tolist()
    assert len(read_tables(FOLLOWS, actions, columns={"action": header}, action=values[:1]).activity.action_types) == 2


@pytest.mark.parametrize("values", [["viewed_product", "placed_order"], ["seen", "bought"], ["Ad Click", "sale"]])
def test_passive_event_names_in_a_generic_column_are_rejected(values):
    with pytest.raises(InputError, match="holds types of event"):
        read_tables(FOLLOWS, ACTIONS.with_columns(type=pl.Series([*values, values[0]])))


@pytest.mark.parametrize(
    "extra",
    [
        {"type": ["watch", "book", "hat"]},
        {"type": ["review", "interview", "clicker"]},
        {"device": ["a", "b", "a"]},
        {"event": ["buy"] * 3},
        {"event": [[1], [2], []]},
    ],
)
def test_other_extra_columns_are_ignored(extra):
    assert len(read_tables(FOLLOWS, ACTIONS.to_dict(as_series=False) | extra).log.time) == 3


def test_text_cells_in_a_numeric_attribute_are_null(caplog):
    users = {"user": [1, 2, 3], "age": ["20", "unknown", "40"]}
    tables = read_tables(FOLLOWS, ACTIONS, users)
    assert tables.user_attributes.frame["age"].to_list() == [20, None, 40]
    assert "'unknown'" in caplog.text
    assert tables.append(users={"user": [4], "age": ["?"]}).user_attributes.frame["age"].to_list() == [
        20,
        None,
        40,
        None,
    ]
    as_category = read_tables(FOLLOWS, ACTIONS, users, is_numeric={"user": {"age": False}})
    assert as_category.user_attributes.frame["age"].to_list() == users["age"]


def test_append_accepts_batches_without_usable_rows(write_file):
    follows = pl.DataFrame({"follower": [1], "followee": [2], "rating": [1]})
    columns = {"actions.positive": "rating", "follows.positive": "rating"}
    tables = read_tables(follows, ACTIONS.with_columns(rating=1), columns=columns)
    for batch in (
        {"actions": ACTIONS.with_columns(user=7, rating=0)},
        {"follows": follows.with_columns(follower=7, rating=0)},
        {"follows": follows.with_columns(follower=2)},
        {"users": write_file("users.csv", "user,age\n"), "items": {"item": []}},
    ):
        assert tables.append(**batch).fingerprint == tables.fingerprint


def test_readers_raise_in_a_forked_process():
    tables = read_tables(FOLLOWS, ACTIONS)
    calls = [(tables.append, [ACTIONS]), (read_graph, [FOLLOWS]), (tables.users.get_indices, [tables.users.ids])]

    def call_readers():
        for function, arguments in calls:
            with pytest.raises(InputError, match="forked"):
                function(*arguments)

    child = multiprocessing.get_context("fork").Process(target=call_readers)
    child.start()
    child.join(60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def test_typed_times_are_read_or_rejected_with_the_cause(tmp_path):
    path = tmp_path / "table.parquet"
    pair = {"user": [1], "item": ["x"]}
    pd.DataFrame(pair | {"time": pd.to_datetime(["2024-03-01T17:45+05:45"])}).to_parquet(path)
    for actions in (path, pair | {"time": np.array([NOON], "datetime64[m]")}):
        tables = read_tables(FOLLOWS, actions)
        assert tables.log.time[0] == tables.time_encoding.parse_time(NOON)
    pd.DataFrame(pair | {"time": pd.period_range("2024-03", periods=1, freq="D")}).to_parquet(path)
    with pytest.raises(InputError, match="periods"):
        read_tables(FOLLOWS, path)
    follows = pd.DataFrame({"follower": [1], "followee": [2], "time": np.array(["1000-01-01"], "datetime64[us]")})
    follows.to_parquet(path, use_deprecated_int96_timestamps=True, store_schema=False)
    with pytest.raises(InputError, match="before 1677"):
        read_graph(path)


def test_backslash_escaped_quotes_are_rejected(write_file):
    with pytest.raises(InputError, match=r"line 2.*backslash"):
        read_graph(write_file("f.csv", 'follower,followee,a,b,time\n1,2,"x\\" y","z\\" y",8\n'))
    assert len(read_graph(write_file("f.csv", 'follower,followee,path\n1,2,"C:\\"\n'))[0]) == 2


def test_gexf_times_follow_the_specification(write_file):
    def write_gexf(graph_attributes, edge_attributes):
        nodes = '<nodes><node id="1"/><node id="2"/></nodes>'
        edges = f'<edges><edge source="1" target="2" {edge_attributes}/></edges>'
        graph = f'<graph defaultedgetype="directed" {graph_attributes}>{nodes}{edges}</graph>'
        return write_file("f.gexf", f'<gexf xmlns="http://gexf.net/1.3">{graph}</gexf>')

    path = write_gexf("", 'start="4" end="6.0"')
    assert [count_valid_edges(path, time) for time in (3, 4, 6, 7)] == [0, 1, 1, 0]
    path = write_gexf('timeformat="dateTime"', 'start="2024-03-01T06:00:00"')
    assert [count_valid_edges(path, time, [(1, "x", NOON)]) for time in ("2024-03-01", NOON)] == [0, 1]
    with pytest.raises(InputError, match="timestamp"):
        read_graph(write_gexf("", 'timestamp="4"'))


def test_graph_formats_keep_their_ids_and_weights(write_file):
    assert read_graph(write_file("f.adjlist", "a #b # a comment\n"))[0].ids.to_list() == ["#b", "a"]
    nodes = 'node [ id 1 label "a 1e5" ] node [ id 2 label "b" ]'
    users, graph = read_graph(
        write_file("f.gml", f"graph [ directed 1 {nodes} edge [ source 1 target 2 weight 2E+3 ] ]")
    )
    assert users.ids.to_list() == ["a 1e5", "b"] and graph.followees.weight.tolist() == [2000]
    matrix = scipy.sparse.csr_array(([2.0, 4.0], [1, 1], [0, 2, 2]), shape=(2, 2))
    assert read_graph(matrix)[1].followees.weight.tolist() == [6]
    assert matrix.nnz == 2


def test_merged_cell_applies_to_each_of_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "f.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("B1:D1", "Edges")
        for row_index, row in enumerate([("follower", "followee", "time"), (1, 2), (2, 3), (3, 1)], 1):
            sheet.write_row(row_index, 1, row)
        sheet.merge_range("D3:D4", 6)
    assert [count_valid_edges(tmp_path / "f.xlsx", time) for time in (5, 6)] == [1, 3]


def test_later_attributes_keep_the_type_from_training():
    follows, actions, users = build_scenario().tables
    codes = pl.Series("code", ["1", "2", "A", "B"] * 100)
    model = influence.fit(follows, actions, users.with_columns(codes), model="gbdt", **FAST_OPTIONS)
    ages = users["age"].cast(pl.String).scatter(range(40), ["unknown", "?"] * 20)
    frame = model.read(follows, actions, users.with_columns(codes.replace("B", "A"), ages)).user_attributes.frame
    assert frame["code"].dtype == pl.String
    assert frame["age"].null_count() == 40


def test_action_type_that_begins_after_training_is_accepted():
    actions = build_scenario().actions.with_columns(action=pl.lit("buy"))
    model = influence.fit(
        build_scenario().follows, actions.filter(pl.col("time") < START + 20 * DAY), model="count", **FAST_OPTIONS
    )
    shares = actions.with_columns(time=(pl.col("time") - START) // 10 + START + 26 * DAY)
    later_actions = pl.concat([actions, shares.with_columns(action=pl.lit("share"))])
    assert len(model.read(build_scenario().follows, later_actions).activity.action_types) == 2
