"""`measure` on a log whose hits are known."""

import json
from datetime import UTC, datetime

import polars as pl
import pytest

import influence
from influence.io.output import write_table
from tests.helpers.html_page import HtmlPage
from tests.helpers.scenario import build_scenario, train_model

DAY = 86_400
START = 1_709_294_400  # 2024-03-01 12:00 UTC
LIST = pl.DataFrame(
    [
        ("001", "a", 0.5, "treatment"),  # a hit at the end of the window
        ("001", "b", 0.25, "treatment"),  # one second after it
        ("002", "a", 0.25, "treatment"),  # two actions in it, after an earlier one
        ("003", "a", 0.125, "control"),  # an action at its start, which it excludes
        ("004", "=<b>x</b>", 0.125, "control"),  # a hit
        ("005", "b", 0.125, "control"),  # a view only
        ("idle", "unsold", 0.125, "control"),
    ],
    ["user", "item", "probability", "group"],
    orient="row",
).with_columns(time=START)
ACTIONS = pl.DataFrame(
    [
        ("001", "a", START + DAY, "buy"),
        ("001", "b", START + DAY + 1, "buy"),
        *(("002", "a", START + delay, "buy") for delay in (-5, 5, 6)),
        ("003", "a", START, "buy"),
        ("004", "=<b>x</b>", START + 1, "buy"),
        ("005", "b", START + 1, "view"),
        *((f"other{index}", "c", START - DAY + 1013 * index, "buy") for index in range(350)),
    ],
    ["user", "item", "time", "action"],
    orient="row",
)


def measure(lists=LIST, actions=ACTIONS, **keywords):
    return influence.measure(lists, actions, **{"horizon": "1d", "action": "buy"} | keywords)


def test_hits_are_pairs_with_an_adopting_action_in_the_window():
    result = measure()
    keys = ("rows", "users", "hits", "repeat_hits", "expected_hits", "conversion_rate")
    assert [result[key] for key in keys] == [7, 6, 3, 1, 1.5, 3 / 7]
    assert [result["groups"]["treatment"][key] for key in keys] == [3, 2, 2, 1, 1.0, 2 / 3]
    assert result["lift"]["absolute"] == pytest.approx(2 / 3 - 1 / 4)
    assert result["sentence"].startswith("The campaign shows no clear effect: 66.7% of the 3 recommendations sent")
    assert "within 1 day, against 25.0%" in result["sentence"]
    assert measure(action=["buy", "view"])["hits"] == 4
    with pytest.raises(influence.OptionError, match="2 types of action"):
        measure(action=None)


def test_list_of_another_system_needs_only_pairs_and_a_time():
    pairs = LIST.select("user", "item")
    result = measure(pairs, at=datetime.fromtimestamp(START, UTC))
    assert (result["hits"], result["expected_hits"], result["lift"]) == (3, None, None)
    assert "Without a control group" in result["sentence"]
    with pytest.raises(influence.TableError, match="as `at`"):
        measure(pairs)


def test_pair_that_a_run_of_first_adoptions_ruled_out_is_not_measured():
    result = measure(LIST.with_columns(status=pl.when(user="002").then(pl.lit("adopted"))))
    assert (result["rows"], result["hits"]) == (6, 2)


@pytest.mark.parametrize("name", ["list.csv", "list.parquet", "sqlite:///lists.db?table=sent"])
@pytest.mark.parametrize("has_dates", [False, True])
def test_saved_list_gives_the_same_result(name, has_dates, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    time = pl.from_epoch("time").dt.replace_time_zone("UTC") if has_dates else "time"
    write_table([LIST.with_columns(time)], name)
    write_table([ACTIONS.with_columns(time).rename({"user": "customer"})], "actions.csv")
    flags = ["--actions", "actions.csv", "--column", "user=customer", "--action", "buy", "--horizon", "1d", "--json"]
    assert json.loads(cli("measure", name, *flags).out) == measure()


def test_list_that_a_spreadsheet_saved_again_gives_the_same_result(tmp_path):
    changed = LIST.with_columns(pl.col("user").str.strip_chars_start("0"), pl.col("group").str.to_titlecase())
    changed.write_csv(tmp_path / "list.csv", separator=";", decimal_comma=True, include_bom=True)
    assert measure(tmp_path / "list.csv") == measure()


def test_workbook_with_dates_gives_the_same_result(tmp_path):
    LIST.with_columns(pl.from_epoch("time")).filter(pl.col("user") != "004").write_excel(tmp_path / "list.xlsx")
    assert measure(tmp_path / "list.xlsx") == measure(LIST.filter(pl.col("user") != "004"))


def test_groups_in_separate_tables_give_the_same_lift():
    treatment, control = LIST.partition_by("group")
    assert measure([treatment, control])["lift"] == measure()["lift"]
    result = measure([treatment, control.with_columns(time=START + 1)])
    assert result["lift"] is None
    assert "Without a control group with the same time" in result["sentence"]


@pytest.mark.parametrize(("list_horizon", "expected_hits"), [("24h", 1.5), (None, 1.5), ("3d", None), ("soon", None)])
def test_expected_hits_need_the_horizon_of_the_list(list_horizon, expected_hits, caplog):
    result = measure(LIST.with_columns(horizon=pl.lit(list_horizon, pl.String)))
    assert (result["hits"], result["expected_hits"]) == (3, expected_hits)
    assert ("was made for the horizon" in caplog.text) == (expected_hits is None)


def test_copy_of_the_treatment_rows_counts_once():
    assert measure([LIST.filter(group="treatment"), LIST]) == measure()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": pl.format("user-{}", "user")}, "none of the listed users"),
        ({"item": pl.format("sku-{}", "item")}, "none of the listed items"),
        ({"time": START * 1000}, "another time unit"),
        ({"time": pl.lit("1.70929E+12")}, "is a rounded number"),
        ({"time": START - 2 * DAY}, "starts at 2024-02-29 12:00:00 UTC, after the list"),
        ({"time": START + 3 * DAY}, "ends at 2024-03-05 12:00:00 UTC: export the log after"),
        ({"group": pl.lit("B")}, "row 1: group 'B' is neither"),
        ({"group": pl.when(item="a").then(pl.lit("control")).otherwise("group")}, "'001' is in both groups"),
        ({"probability": 50}, "is not a probability"),
    ],
)
def test_list_that_does_not_fit_the_log_is_an_error(changes, message):
    with pytest.raises(influence.InputError, match=message):
        measure(LIST.with_columns(**changes))


def test_log_must_cover_the_window_except_for_a_stray_row():
    assert measure(actions=ACTIONS.filter(pl.col("time") < START + DAY))["hits"] == 2
    with pytest.raises(influence.ValidationError, match="export the log after"):
        busy_log = pl.concat([ACTIONS.with_columns(pl.col("time") + delay) for delay in (0, 300, 600)])
        measure(actions=busy_log.filter(pl.col("time") < START + DAY - 1800))
    stray_row = ACTIONS[-1].with_columns(time=pl.lit(START + 9000 * DAY, pl.Int64))
    with pytest.raises(influence.ValidationError, match="export the log after"):
        measure(actions=pl.concat([ACTIONS.filter(pl.col("time") < START + DAY // 2), stray_row]))


def test_log_of_dates_covers_a_window_that_ends_on_its_last_day():
    actions = ACTIONS.with_columns(pl.from_epoch("time").dt.date()).filter(pl.col("time").dt.day() != 4)
    assert measure(actions=actions, horizon="2d")["hits"] == 2  # the two actions on the day after the list's
    with pytest.raises(influence.ValidationError, match="export the log after"):
        measure(actions=actions, horizon="3d")


def test_page_plots_dated_lists_and_escapes_ids(tmp_path):
    lists = [LIST.with_columns(time=START + days * DAY) for days in (0, 1, 3)]
    result = measure(lists, out=tmp_path / "page.html")
    assert [period["hits"] for period in result["periods"]] == [3, 1]
    assert result["pending"] == ["2024-03-04 12:00:00 UTC"]
    page = HtmlPage(tmp_path / "page.html")
    assert result["sentence"] in page.text and "Left out" in page.text
    assert "=<b>x</b>" in page.text and "b" not in page.tags
    assert set(page.images) == {"Conversion rate by group", "Expected and actual hits over time"}
    assert all(link.startswith("data:") for link in page.links)


@pytest.mark.parametrize(
    ("converting_group", "verb"), [("treatment", "added"), ("control", "cost"), (None, "shows no")]
)
def test_sentence_and_page_give_the_direction_of_the_effect(converting_group, verb, tmp_path):
    rows = pl.DataFrame({"user": [f"other{index}" for index in range(60)], "group": ["treatment", "control"] * 30})
    rows = rows.with_columns(item=pl.lit("a"), time=pl.lit(START, pl.Int64))
    hits = rows.filter(pl.col("group").eq_missing(converting_group))
    hits = hits.select("user", "item", pl.col("time") + 9, action=pl.lit("buy"))
    result = measure(rows, pl.concat([ACTIONS, hits]), out=tmp_path / "page.html")
    assert result["sentence"].startswith(f"The campaign {verb}")
    assert result["lift"]["extra_hits"] == {"treatment": 30, "control": -30, None: 0}[converting_group]
    json.dumps(result, allow_nan=False)


def test_list_of_a_model_has_the_hits_of_a_join():
    actions = build_scenario().actions
    time = actions["time"].max() - 5 * DAY
    listed = train_model().predict(*build_scenario().tables, at=time, top=500, reasons=False)
    hits = listed.join(actions.filter(pl.col("time").is_between(time + 1, time + 2 * DAY)), ["user", "item"], "semi")
    result = influence.measure(listed, actions, horizon="2d")
    assert result["hits"] == len(hits) > 0
    assert result["expected_hits"] == pytest.approx(listed["probability"].sum())
