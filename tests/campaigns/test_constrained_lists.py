"""Eligibility, item limits, weights and holdouts, from `predict`'s arguments to its output."""

import hashlib
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import influence
from influence.campaigns.groups import assign_groups
from influence.retrieval.candidates import pack_pairs
from influence.retrieval.constraints import ListLimits
from influence.retrieval.exclusions import match_saved_ids, resolve_exclusions
from influence.retrieval.top_k import build_scored_pairs
from tests.helpers.scenario import build_scenario, train_model
from tests.retrieval.test_constraints import compute_optimum

USERS = [f"u{index}" for index in range(40)]


@cache
def read_scenario():
    return train_model().read(*build_scenario().tables)


def predict(**keywords):
    return train_model().predict(read_scenario(), reasons=False, **keywords)


def predict_with_items(items, **keywords):
    return train_model().predict(*build_scenario().tables, items, user=USERS, reasons=False, **keywords)


def build_prices():
    items = build_scenario().actions["item"].unique().sort()
    return pl.DataFrame({"item": items, "Price": np.random.default_rng(0).lognormal(2, 1, len(items))})


@pytest.mark.parametrize("among", ["everyone", "exposed"])
def test_weighted_list_is_near_the_optimum_and_keeps_the_probabilities(among):
    every_pair = predict(user=USERS, among=among).join(build_prices(), "item")
    listed = predict_with_items(build_prices(), among=among, top=30, per_user=1, per_item=3, weight="Price")
    assert listed["user"].is_unique().all() and listed["item"].unique_counts().max() == 3
    assert listed["expected_value"].is_sorted(descending=True)
    joined = listed.join(every_pair, ["user", "item"])
    assert len(joined) == 30
    np.testing.assert_allclose(joined["probability"], joined["probability_right"], rtol=1e-12)
    np.testing.assert_allclose(joined["expected_value"], joined["probability"] * joined["Price"], rtol=1e-12)
    pairs = pack_pairs(*(every_pair[name].rank("dense").to_numpy() for name in ("user", "item")))
    pool = build_scored_pairs(pairs, (every_pair["probability"] * every_pair["Price"]).to_numpy())
    assert listed["expected_value"].sum() == pytest.approx(compute_optimum(pool, ListLimits(30, 1, 3)), rel=0.01)


def test_per_item_alone_gives_each_item_its_best_users():
    expected = predict(user=USERS).filter(pl.int_range(pl.len()).over("item") < 2)
    assert predict(user=USERS, per_item=2).equals(expected)


def test_weight_is_the_value_at_the_forecast_time_and_must_be_positive(caplog):
    end = build_scenario().actions["time"].max()
    rows = [("i1", end - 9, 5.0), ("i1", end - 1, 7.0), ("i1", end + 1, 9.0), ("i2", end + 1, 9.0)]
    rows += [("i3", end - 1, None), ("i4", end - 1, -2.0), ("i5", end - 1, 0.0)]
    items = pl.DataFrame(rows, ["item", "time", "margin"], orient="row")
    listed = predict_with_items(items, weight="margin")
    assert set(listed["item"]) == {"i1"}
    np.testing.assert_allclose(listed["expected_value"], 7 * listed["probability"])
    assert "2 item(s), such as 'i4', are left out, because their margin is 0 or negative" in caplog.text
    assert "their margin is missing" in caplog.text
    with pytest.raises(influence.TableError, match="no item that may be listed has a positive margin"):
        predict_with_items(items, weight="margin", item="i4")


def test_invalid_weight_is_an_error():
    with pytest.raises(influence.OptionError, match="give `items`"):
        predict(weight="price")
    with pytest.raises(influence.OptionError, match=r"give a column of .* \(price\)"):
        predict_with_items(build_prices(), weight="cost")
    with pytest.raises(influence.TableError, match=r"needs numbers.*'\$"):
        predict_with_items(build_prices().with_columns(Price=pl.format("${}", "Price")), weight="price")


@pytest.mark.parametrize(
    "content",
    [
        "user\nu3\nu7\n",
        "u3\r\nu7",
        "\ufeffUser;email\n u3 ;a@example.com\nu7;b@example.com\n;c@example.com\n",
        "customer_id\nu3\n\nu7\nu7\nunknown\n",
    ],
)
def test_eligible_users_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "users.csv").write_bytes(content.encode())
    assert predict(eligible_users=tmp_path / "users.csv", per_user=2).equals(predict(user=["u3", "u7"], per_user=2))


def test_restrictions_intersect(tmp_path):
    (tmp_path / "sold-out.txt").write_text("i2\n")
    titled_items = pl.DataFrame({"item": ["i3"], "title": ["Lamp"]})
    listed = predict(
        user=["u3", "u7", "u9"],
        eligible_users=["u3", "u7", "u8"],
        exclude=["u7"],
        eligible_items=["i1", "i2", "i3", "i4"],
        exclude_items=[tmp_path / "sold-out.txt", titled_items],
    )
    assert len(listed) and listed.equals(predict(user="u3", item=["i1", "i4"]))


@pytest.mark.parametrize("keyword", ["eligible_users", "eligible_items"])
def test_empty_eligibility_table_means_nobody(keyword, tmp_path):
    (tmp_path / "empty.csv").write_text("")
    for source, limits in ((tmp_path / "empty.csv", {"top": 5}), ([], {"per_item": 1, "holdout": 0.5})):
        assert predict(**{keyword: source}, **limits).is_empty()
    assert len(predict(exclude_items=tmp_path / "empty.csv", user="u3", top=5)) == 5


@pytest.mark.parametrize("keyword", ["eligible_users", "eligible_items", "exclude_items"])
def test_ids_of_another_kind_are_an_error(keyword):
    with pytest.raises(influence.TableError, match=f"none of the .*`{keyword}`"):
        predict(**{keyword: ["ann@example.com"]})


def test_saved_ids_match_only_unambiguous_changes_of_a_spreadsheet():
    known_ids = pl.Series(["007", "12", "05", "005", "Ann", "0x"])
    ids = pl.Series(["7", "12.0", "5", "05", "ann", "Ann\u200b", "x"])
    assert match_saved_ids(ids, known_ids).tolist() == [0, 1, -1, 2, -1, 4, -1]


@pytest.mark.parametrize("saved_id", ["1,057", "1.057", "1\u202f057"])
def test_id_with_a_thousands_separator_is_an_error(saved_id):
    known_ids = pl.Series(["7", "1057"])
    rows = pl.DataFrame({"user": ["7", saved_id], "item": "7", "may_be_unknown": False})
    with pytest.raises(influence.TableError, match="thousands separator"):
        match_saved_ids(rows["user"], known_ids)
    with pytest.raises(influence.TableError, match="thousands separator"):
        resolve_exclusions(rows, known_ids, known_ids)
    assert match_saved_ids(rows["user"], known_ids[:1]).tolist() == [0, -1]


def test_groups_follow_the_documented_hash():
    ids = pl.Series(range(2000))
    expected = [int(hashlib.sha256(f"june:{user}".encode()).hexdigest()[:8], 16) < 0.2 * 2**32 for user in ids]
    assert (assign_groups(ids, 0.2, "june") == "control").to_list() == expected
    assert 350 < sum(expected) < 450


def test_holdout_labels_the_same_list_by_user():
    listed = predict(user=USERS, per_user=2, holdout=0.3)
    assert listed.drop("horizon", "group").equals(predict(user=USERS, per_user=2))
    assert set(listed["horizon"]) == {"2d"}
    assert set(predict(user=USERS, per_user=2, holdout=0.3, horizon="1d")["horizon"]) == {"1d"}
    assert listed["group"].equals(assign_groups(listed["user"], 0.3, ""))
    assert predict(queries=listed, holdout=0.3)["group"].equals(listed["group"])
    assert not predict(user=USERS, per_user=2, holdout=0.3, holdout_salt=2)["group"].equals(listed["group"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"holdout": 10}, "such as 0.1"),
        ({"holdout": 0}, "above 0"),
        ({"holdout_salt": "june"}, "give `holdout` too"),
        ({"treatment_out": "send.csv"}, "give `holdout` too"),
        ({"holdout": 0.1, "out": "a.csv", "treatment_out": "./a.csv"}, "two destinations"),
        ({"queries": [], "per_item": 1}, "drop `per_item`"),
        ({"queries": [], "eligible_users": []}, "drop `eligible_users`"),
    ],
)
def test_conflicting_options_are_an_error(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(influence.OptionError, match=message):
        predict(**keywords)


def test_command_writes_the_rows_to_send_separately(cli, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("crm.db")) as connection, connection:
        connection.execute("CREATE TABLE subscribers (user TEXT)")
        connection.executemany("INSERT INTO subscribers VALUES (?)", zip(USERS))
    Path("stock.txt").write_text("i1\ni2\ni3\n")
    command = ["predict", files.run, *files.flags, "--out", "list.csv"]
    limits = ["--eligible-users", "sqlite:///crm.db?table=subscribers", "--eligible-items", "stock.txt"]
    limits += ["--per-item", 8, "--holdout", 0.3]
    assert "list.csv includes the control group" in cli(*command, *limits).err
    assert "control group" not in cli(*command, *limits, "--treatment-out", "send.csv").err
    listed = pl.read_csv("list.csv")
    assert len(listed) == 24 and set(listed["user"]) <= set(USERS) and set(listed["group"]) == {"treatment", "control"}
    assert pl.read_csv("send.csv").equals(listed.filter(group="treatment"))
    assert "another --treatment-out" in cli(*command, *limits, "--treatment-out", files.folder / "users.csv").err
    assert "--eligible-users" in cli(*command, "--user", "stock.txt").err


def test_repr_names_the_model_the_horizon_and_the_training_period():
    start, end = (pl.from_epoch(build_scenario().actions["time"].sort())[index] for index in (0, -1))
    period = f"data from {start:%Y-%m-%d %H:%M} UTC to {end:%Y-%m-%d %H:%M} UTC"
    assert repr(train_model()).startswith(f"Forecaster(temporal, horizon 2d, {period}, test AUC 0.")
