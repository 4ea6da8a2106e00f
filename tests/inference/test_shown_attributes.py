"""Attribute columns beside the ids of a result."""

import numpy as np
import polars as pl
import pytest

from influence.data.reading import read_tables
from influence.errors import OptionError
from influence.inference.shown_attributes import add_attribute_columns, find_item_titles, resolve_shown_attributes
from influence.io.output import write_table
from tests.helpers.scenario import build_scenario, sample_queries, train_model

TICK = 10**6
ACTIONS = {"user": [1, 2], "item": [7, 8], "time": [1, 9]}
USERS = {"user": [1], "Title": ["Dr"], "status": ["gold"], "born": [1995]}
ITEMS = {"item": [7, 7, 8], "time": [None, 5, None], "Title": ["old", "new", "=1+1"]}
RESULT = pl.DataFrame({"user": [1, 2, 3], "item": [7, 8, 99], "status": "exposed"})


@pytest.fixture(scope="module")
def tables():
    return read_tables(None, ACTIONS, USERS, ITEMS)


def test_columns_hold_the_values_at_the_forecast_time_and_replace_no_column(tables):
    attributes = resolve_shown_attributes(tables, ["Title", "users.Title", "status", "born", "items.Title"])
    frame = add_attribute_columns(RESULT, tables, attributes, 4 * TICK)
    assert frame.columns == [*RESULT.columns, "title", "user_title", "user_status", "born"]
    assert frame[:, 3:].rows() == [("old", "Dr", "gold", 1995), ("=1+1", None, None, None), (None,) * 4]
    assert frame["born"].dtype == pl.Int64
    assert add_attribute_columns(RESULT[:0], tables, attributes, 0).schema == frame.schema
    assert add_attribute_columns(RESULT[[0, 0]], tables, attributes, np.array([5, 4]) * TICK)["title"].to_list() == [
        "new",
        "old",
    ]


def test_title_that_resembles_a_formula_is_written_as_text(tables, tmp_path):
    frame = add_attribute_columns(RESULT, tables, resolve_shown_attributes(tables, "Title"), 0)
    write_table([frame], tmp_path / "list.csv")
    assert pl.read_csv(tmp_path / "list.csv")["title"].to_list() == ["old", "'=1+1", None]


def test_unknown_name_is_rejected_with_the_choices(tables):
    with pytest.raises(OptionError, match=r"'born', which is not an attribute in `items`: give one of 'title'$"):
        resolve_shown_attributes(tables, "born", ["item"])
    with pytest.raises(OptionError, match="give that table"):
        resolve_shown_attributes(read_tables(None, ACTIONS), "Title")


def test_titles_are_found_by_column_name(tables):
    assert find_item_titles(tables, ["7", "99"], 5 * TICK) == {"7": "new"}
    assert find_item_titles(read_tables(None, ACTIONS, items={"item": [7], "brand": ["a"]}), ["7"], 0) == {}
    assert find_item_titles(read_tables(None, ACTIONS), ["7"], 0) == {}


def test_lists_adopter_counts_and_the_report_show_titles(cli, files, tmp_path):
    items = pl.DataFrame({"item": [f"i{index}" for index in range(24)]})
    items = items.with_columns(title="<b>" + pl.col("item"), tags=pl.concat_list("item"))
    tables = train_model().read(*build_scenario().tables, items)
    scores = train_model().predict(tables, queries=sample_queries(5), show=["title", "tags", "age"])
    assert scores.columns[-3:] == ["title", "tags", "age"]
    assert (scores["tags"] == '["' + scores["item"] + '"]').all()
    items.write_parquet(tmp_path / "items.parquet")
    flags = [files.run, *files.flags, "--items", tmp_path / "items.parquet", "--show", "title"]
    for command, limit in (("predict", ["--top", 5]), ("adopters", ["--item", "i3"])):
        assert cli(command, *flags, *limit, "--out", tmp_path / f"{command}.csv").code == 0
        result = pl.read_csv(tmp_path / f"{command}.csv")
        assert len(result) and (result["title"] == "<b>" + result["item"]).all()
    listed = pl.read_csv(tmp_path / "predict.csv")
    assert (
        train_model().predict(tables, top=5, exclude=tmp_path / "predict.csv").join(listed, ["user", "item"]).is_empty()
    )
    assert cli("report", *flags[:-2], "--out", tmp_path / "report.html").code == 0
    assert ": &lt;b&gt;i" in (tmp_path / "report.html").read_text()
