"""Stored rows count exactly once, across retries, restarts, newer exports and replaced runs."""

import json
import shutil
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import polars as pl
import pytest

import influence
from benchmarks.load import EventGenerator, ServerProcess, measure_durability, wait_until
from influence.data.simulate import DAY, START
from influence.serving import deployment, replay, service
from influence.serving.snapshot import RecommendationQuery
from tests.helpers.http_server import predict_items, start_server
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, train_model

HOUR = 3600
TIME = pl.col("time")
EXPORT_END = START + 22 * DAY
COLUMNS = {"actions.user": "account", "actions.time": "at", "action": "kind"}


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(deployment, "REVALIDATION_SECONDS", 0)


def convert_to_export(actions):
    """Return `actions` with a shop's own headers, and its times as dates."""
    return actions.select(account="user", item="item", at=pl.from_epoch("time"), kind="action")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A simulated log of repeated views and purchases with integer ids, and a run of repeats up to `EXPORT_END`."""
    purchases = influence.simulate(400, 4000, 24, seed=2).actions[["user", "item", "time"]]
    purchases = pl.concat([purchases, purchases.with_columns(TIME + 2 * DAY + 77)])
    views = purchases.with_columns(TIME + 600, item=(pl.col("item") + 1) % 24, action=pl.lit("view"))
    actions = pl.concat([purchases.with_columns(action=pl.lit("buy")), views]).sort("time")
    export = actions.filter(TIME <= EXPORT_END)
    run = tmp_path_factory.mktemp("shop") / "run"
    options = {"repeats": True, "action": "buy", "column": COLUMNS, "model": "gbdt", "out": run}
    model = influence.fit(actions=convert_to_export(export), **options, **FAST_OPTIONS)
    return SimpleNamespace(actions=actions, export=export, run=run, model=model)


def select_hours(shop, start, end):
    return shop.actions.filter(TIME.is_between(EXPORT_END + start * HOUR, EXPORT_END + end * HOUR, "right"))


def start_shop(shop, state, *later_actions):
    return start_server(shop.run, None, convert_to_export(pl.concat([shop.export, *later_actions])), state=state)


def predict_shop_items(shop, user, *later_actions):
    return predict_items(shop.model, [None, convert_to_export(pl.concat([shop.export, *later_actions]))], user)


def test_repeats_count_once_across_retries_restarts_and_a_newer_export(shop, tmp_path):
    events = select_hours(shop, 0, 6)
    user = events["user"][0]
    rows = events.to_dicts()
    expected = predict_shop_items(shop, user, events)
    assert expected != predict_shop_items(shop, user)
    key = {"Idempotency-Key": "first"}
    with start_shop(shop, tmp_path) as client:
        assert client.post("/actions", rows, key) == (200, {"rows": len(rows), "duplicate": False})
        assert client.recommend_items(user) == expected
    with start_shop(shop, tmp_path) as client:
        assert client.recommend_items(user) == expected
        assert client.post("/actions", rows, key)[1]["duplicate"]
        assert client.post("/actions", events.with_columns(TIME + 1).to_dicts(), key)[0] == 409
        # The same rows under the export's headers, in another order and without a key.
        body = convert_to_export(events).reverse().write_json()
        assert [client.send_request("POST", "/actions", body)[1]["duplicate"] for _ in range(2)] == [False, True]
        assert client.recommend_items(user) == expected
    with start_shop(shop, tmp_path, events.head(len(events) // 2)) as client:
        response = client.get(f"/users/{user}/recommendations")[1]
        assert response["items"] == expected
        forecast_time = datetime.fromisoformat(response["time"]).replace(tzinfo=UTC)
        assert forecast_time.timestamp() == events["time"].max()


@pytest.mark.parametrize("rounding", [0, 1])
def test_newer_export_with_rounded_times_does_not_double_repeats(shop, tmp_path, rounding):
    events = select_hours(shop, 0, 6)
    with start_shop(shop, tmp_path) as client:
        assert client.post("/actions", events.with_columns(TIME + 0.75).to_dicts())[0] == 200
    exported = events.with_columns(TIME + rounding)
    with start_shop(shop, tmp_path, exported) as client:
        assert client.recommend_items(events["user"][0]) == predict_shop_items(shop, events["user"][0], exported)


def test_posted_actions_that_the_export_has_rounded_count_once(shop, tmp_path):
    exported = select_hours(shop, 0, 6)
    later = select_hours(shop, 6, 7)
    rows = exported.with_columns(TIME + 0.25).to_dicts()
    user = exported["user"][0]
    with start_shop(shop, tmp_path, exported) as client:
        assert client.post("/actions", rows)[0] == 200
        assert client.recommend_items(user) == predict_shop_items(shop, user, exported)
        assert client.post("/actions", [*rows, later.row(0, named=True) | {"item": "x" * 2000}])[1]["row"] > len(rows)
        assert client.post("/actions", rows + later.to_dicts())[0] == 200
        assert client.recommend_items(user) == predict_shop_items(shop, user, exported, later)


def test_batched_query_resolves_the_float_form_of_an_id(shop, tmp_path):
    with start_shop(shop, tmp_path) as client:
        queries = [RecommendationQuery("5.0", 10), RecommendationQuery("6", 10)]
        assert client.service._recommend_items(queries)[0]["items"] == client.recommend_items(5)


def test_restarted_edge_survives_a_restart(files, tmp_path):
    follows, actions, users = build_scenario().tables
    end_time = actions["time"].max()
    edge = {"follower": "a", "followee": actions["user"][-1], "time": end_time - 9 * HOUR}
    edges = [edge, edge | {"end": end_time - 5 * HOUR}, edge | {"time": end_time - HOUR}]
    all_follows = pl.concat([follows, pl.DataFrame(edges)], how="diagonal")
    expected = predict_items(train_model(), [all_follows, actions, users], "a")
    for rows in (edges, []):
        with start_server(files.run, follows, actions, users, state=tmp_path) as client:
            assert all(client.post("/follows", [row])[0] == 200 for row in rows)
            assert client.recommend_items("a") == expected


@pytest.mark.parametrize("gap_hours", [8, 72])
def test_stale_export_accepts_later_actions(shop, tmp_path, gap_hours):
    events = select_hours(shop, gap_hours, gap_hours + 24)
    with start_shop(shop, tmp_path) as client:
        for batch in events.iter_slices(len(events) // 6):
            assert client.post("/actions", batch.to_dicts())[0] == 200
            assert len(client.recommend_items(5)) == 10
        assert client.recommend_items(5) == predict_shop_items(shop, 5, events)
        health = client.get("/health")[1]
    assert health["status"] == "ok"
    assert datetime.fromisoformat(health["time"]).replace(tzinfo=UTC).timestamp() == events["time"].max()


def test_incomplete_rows_degrade_the_service_until_the_rest_arrive(shop, tmp_path):
    events = select_hours(shop, 0, 72)
    views = events.filter(action="view")
    with start_shop(shop, tmp_path) as client:
        assert client.post("/actions", views.to_dicts())[0] == 200
        assert client.recommend_items(5) == predict_shop_items(shop, 5)
    with start_shop(shop, tmp_path) as client:
        assert len(client.recommend_items(5)) == 10
        assert "adoptions" in client.get("/health")[1]["problems"]["forecast"]
        assert client.post("/actions", events.filter(action="buy").to_dicts())[0] == 200
        assert client.recommend_items(5) == predict_shop_items(shop, 5, events)
        assert client.get("/health")[1]["status"] == "ok"


def test_retention_window_accepts_actions(files, tmp_path):
    follows, actions, users = build_scenario().tables
    with start_server(files.run, follows, actions.filter(TIME > START + 12 * DAY), users, state=tmp_path) as client:
        assert client.post("/actions", actions.tail(1).with_columns(TIME + 1, user=7).to_dicts())[0] == 200
        assert client.recommend_items(7)
        status, body = client.get(f"/items/{actions['item'][0]}/audience")
        assert status == 422
        assert "lacks the earlier adopters" in body["error"]


def test_newer_export_overrides_stored_attributes(files, tmp_path):
    follows, actions, users = build_scenario().tables
    posted = pl.DataFrame({"user": ["a", "b"], "age": [20, 70], "plan": "free"})
    with start_server(files.run, follows, actions, users, state=tmp_path) as client:
        assert client.post("/users", posted.to_dicts())[0] == 200
    users = users.vstack(posted.head(1).with_columns(plan=pl.lit("paid")))
    with start_server(files.run, follows, actions, users, state=tmp_path) as client:
        assert client.get("/health")[1]["status"] == "ok"
        for user in "ab":
            expected = predict_items(train_model(), [follows, actions, users.vstack(posted.tail(1))], user)
            assert client.recommend_items(user) == expected


def test_stored_row_that_no_longer_fits_does_not_prevent_a_restart(shop, tmp_path):
    events = select_hours(shop, 0, 6)
    rows = events.to_dicts()
    with start_shop(shop, tmp_path) as client:
        body = json.dumps([rows[0] | {"time": "soon"}, *rows]).encode()
        client.service.journal.append_entries([service.JournalEntry.from_request("actions", body, None)])
    with start_shop(shop, tmp_path) as client:
        assert client.get("/health")[1]["problems"]["journal"].startswith("1 stored row")
        assert client.recommend_items(5) == predict_shop_items(shop, 5, events)


def test_requests_that_fail_as_one_batch_are_replayed(files, tmp_path, monkeypatch):
    """The readers take `guest` for a missing id only if it has many rows."""
    monkeypatch.setattr(replay, "MAX_FAILURES", 0)
    rows = [{"user": "guest", "item": f"i{index}", "time": START + 29 * DAY} for index in range(12)]
    with start_server(files.run, *files.flags[1::2], state=tmp_path) as client:
        assert [client.post("/actions", part)[0] for part in (rows[:6], rows[6:])] == [200, 200]
    with start_server(files.run, *files.flags[1::2], state=tmp_path) as client:
        assert [row["status"] for row in client.post("/scores", rows)[1]["scores"]] == ["adopted"] * 12


def test_only_a_usable_replacement_is_served(files, shop, tmp_path):
    follows, actions, users = build_scenario().tables
    run = shutil.copytree(files.run, tmp_path / "run")
    actions.write_csv(tmp_path / "actions.csv")
    events = actions.tail(2).with_columns(TIME + 1, user=pl.lit("a"), item=pl.Series(["i1", "i2"]))
    with start_server(run, follows, tmp_path / "actions.csv", users, state=tmp_path / "state") as client:
        assert client.post("/actions", events.head(1).to_dicts())[0] == 200
        before = client.recommend_items("a")

        def wait_for_problem(text):
            wait_until(lambda: text in client.get("/health")[1]["problems"].get("reload", ""))
            assert 'influence_problem{kind="reload"} 1.0' in client.get("/metrics")[1]
            assert client.recommend_items("a") == before

        (run / "run.json").write_text("{}")
        wait_for_problem("run.json")
        shop.model.save(run)
        wait_for_problem("without a graph")

        actions.vstack(events.tail(1)).write_csv(tmp_path / "actions.csv")
        train_model("gbdt").save(run)
        wait_until(lambda: client.get("/health")[1]["status"] == "ok")
        expected = predict_items(train_model("gbdt"), [follows, actions.vstack(events), users], "a")
        assert client.recommend_items("a") == expected != before


def test_no_event_is_lost_or_doubled_by_a_replaced_run_and_a_kill(files, tmp_path):
    train_model("gbdt").save(tmp_path / "trained")
    with closing(ServerProcess(tmp_path / "trained", files.flags, tmp_path)) as server:
        server.start()
        counts = measure_durability(server, EventGenerator(build_scenario().actions), min_requests=32)
    assert counts.pop("acknowledged") >= 3 * 32 * 2
    assert counts == {"lost": 0, "doubled": 0, "4xx": 0, "5xx": 0, "dropped": 0}
