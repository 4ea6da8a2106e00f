"""The endpoints give the results of `predict`, and reject invalid requests without storing them."""

import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

from influence.data.simulate import DAY
from influence.serving.app import MAX_BODY_BYTES
from influence.serving.journal import JournalEntry
from influence.serving.service import WriteRequest
from influence.serving.snapshot import RecommendationQuery
from tests.helpers.http_server import predict_items, start_server
from tests.helpers.scenario import build_scenario, train_model

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def unchanged_client(files, tmp_path_factory):
    """A server on which no test stores a row."""
    with start_server(files.run, *files.flags[1::2], state=tmp_path_factory.mktemp("state")) as client:
        yield client


@pytest.fixture
def client(files, tmp_path):
    with start_server(files.run, *files.flags[1::2], state=tmp_path) as client:
        yield client


def make_action(**fields):
    return {"user": "u1", "item": "i1", "time": build_scenario().actions["time"].max() + 1} | fields


def test_concurrent_rows_and_queries_match_a_fresh_read(client):
    follows, actions, users = build_scenario().tables
    end_time = actions["time"].max()
    names = ["a/b", "x y\nz", "zoë?#%", "a/recommendations", "notes.csv"]
    events = [{"user": names[index % 5], "item": f"i{index}", "time": end_time + index} for index in range(12)]
    edge = {"follower": "a/b", "followee": "u3", "time": end_time, "weight": 2, "relation": "fan"}
    profile = {"user": "a/b", "age": 30, "plan": "paid"}
    catalog = [{"item": "i1"}, {"item": "un/released"}]

    def post_and_query(request):
        return client.post(*request), len(client.recommend_items("u1", top=3))

    requests = [("/actions", [event]) for event in events] + [("/follows", [edge]), ("/users", [profile])]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(post_and_query, requests)) == [((200, {"rows": 1, "duplicate": False}), 3)] * 14
    assert client.post("/items", catalog)[0] == 200
    model = train_model()
    tables = model.read(
        follows.vstack(pl.DataFrame([edge])),
        actions.vstack(pl.DataFrame(events)),
        users.vstack(pl.DataFrame([profile])),
        catalog,
    )
    for user in [*names, "u1", "nobody"]:
        assert client.recommend_items(user) == predict_items(model, [tables], user)
    audience = model.predict(tables, item="un/released", top=5)[["user", "probability"]].to_dicts()
    assert client.get("/items/un/released/audience?top=5") == (200, {"time": end_time + 11, "users": audience})
    pairs = [{"user": user, "item": item} for user in ("a/b", "u7", "nobody") for item in ("i0", "i23", "nothing")]
    scores = model.predict(tables, queries=pl.DataFrame(pairs).with_columns(time=end_time + 11)).drop("time")
    assert client.post("/scores", pairs)[1]["scores"] == scores.to_dicts()
    assert client.post("/scores", [])[1]["scores"] == []


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_documented_requests_succeed(client):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    commands = re.findall(r"^\$ curl (.*)", page.replace("localhost:8000", f"127.0.0.1:{client.port}"), re.M)
    receipt, body = (
        subprocess.check_output(["bash", "-c", f"curl -sf --noproxy '*' {command}"], text=True) for command in commands
    )
    assert f"\n{receipt}\n" in page
    assert json.loads(body)["items"] == client.recommend_items(7, top=2)


def test_batched_recommendations_equal_single_ones(unchanged_client):
    snapshot = unchanged_client.service.deployment.snapshot
    queries = [RecommendationQuery(*query) for query in [("u1", 3), ("nobody", 1000), ("u1", 5), ("u2", 1)]]
    assert snapshot.recommend_items(queries) == [snapshot.recommend_items([query])[0] for query in queries]


def test_invalid_request_does_not_affect_others_in_its_commit(client):
    bodies = [[make_action(user="a")], [make_action(), make_action(time="soon")], [make_action(user="b")]]
    requests = [
        WriteRequest(JournalEntry.from_request("actions", json.dumps(rows).encode(), None), rows) for rows in bodies
    ]
    first, invalid, second, retry, invalid_retry = client.service._write_batch([*requests, *requests[:2]])
    assert (first, second, retry) == (False, False, True)
    assert invalid.row_number == invalid_retry.row_number == 2
    assert client.get("/health")[1]["stored_requests"] == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"user": None}, "user is empty"),
        ({"user": ["u1", "u2"]}, "lists"),
        ({"user": False}, "user is false"),
        ({"user": "NULL"}, "missing value"),
        ({"item": "x" * 2000}, "over the limit"),
        ({"time": None}, "time is empty"),
        ({"time": "soon"}, "soon"),
        ({"time": "2999-01-01"}, "in the future"),
        ({"time": 1_706_659_200_000}, "another unit"),
        ({"time": 1e300}, "1e+300"),
        ({"time": 0}, "too far from the log"),
        ({"time": "2025-06-01"}, "too far from the log"),
        ({"value": "much"}, "not a finite number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_action_is_named_and_nothing_is_stored(unchanged_client, fields, cause):
    state = unchanged_client.service.deployment.state
    status, body = unchanged_client.post(
        "/actions", [make_action(), make_action(), make_action(**fields), make_action()]
    )
    assert (status, body["row"]) == (422, 3)
    assert cause in body["error"]
    assert unchanged_client.service.deployment.state is state
    assert unchanged_client.get("/health")[1]["stored_requests"] == 0


@pytest.mark.parametrize(
    ("path", "rows", "cause"),
    [
        ("/follows", [{"follower": "u1", "followee": "u2"}, {"follower": "u1"}], "followee is empty"),
        ("/follows", [{"follower": 1, "followee": 2}, {"follower": 1, "followee": 3, "weight": -1}], "above 0"),
        ("/users", [{"user": "a", "age": 1}, {"user": "u1", "age": 1}], "listed again"),
        ("/users", [{"user": "a", "age": 1}, {}], "not an object with fields"),
        ("/users", [{"user": "a", "age": 1}, {"name": "b"}], "user is empty"),
        ("/scores", [{"user": 1, "item": 2}, {"user": 1}], "item is empty"),
        ("/scores", [{"user": 1, "item": 2}, {"user": {}, "item": 2}], "not an id"),
    ],
)
def test_invalid_row_of_other_tables_is_named(unchanged_client, path, rows, cause):
    status, body = unchanged_client.post(path, rows)
    assert (status, body["row"]) == (422, 2)
    assert cause in body["error"]


def test_rows_that_would_invalidate_the_tables_are_rejected(unchanged_client):
    rows = [{"user": f"n{index}", "age": 1000 * (index + 20)} for index in range(2000)]
    status, body = unchanged_client.post("/users", rows)
    assert status == 422
    assert "another unit" in body["error"]


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "expected"),
    [
        ("POST", "/actions", '"a.csv"', {}, 400),
        ("POST", "/actions", "[" * 10_000, {}, 400),
        ("POST", "/actions", b'["\xff"]', {}, 400),
        ("POST", "/actions", None, {"Content-Length": "-1"}, 400),
        ("POST", "/actions", None, {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413),
        ("POST", "/actions", [b" " * MAX_BODY_BYTES, b"[]"], {}, 413),  # A list is sent in chunks.
        ("POST", "/actions", "[]", {"Content-Type": "text/plain"}, 415),
        ("POST", "/actions", "[]", {"Origin": "http://localhost:3000"}, 403),
        ("POST", "/scores", json.dumps([{"user": 1, "item": 1}] * 10_001), {}, 422),
        ("GET", "/users/u1/recommendations", None, {"Host": "shop.invalid"}, 403),
        ("GET", "/health", None, {"Host": "localhost.shop.invalid:8000"}, 403),
        ("GET", "/metrics", None, {"Sec-Fetch-Site": "cross-site"}, 403),
        ("GET", "/health", None, {"Host": "[::1]:8000"}, 200),
        ("GET", "/users/u1/recommendations?top=1001", None, {}, 422),
        ("GET", "/items/i1/audience?top=0", None, {}, 422),
        ("GET", "/users//recommendations", None, {}, 422),
        ("GET", "/", None, {}, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_status_of_unusual_request(unchanged_client, method, path, body, headers, expected):
    assert unchanged_client.send_request(method, path, body, headers)[0] == expected


def test_stray_action_does_not_move_the_forecast_time(client):
    before = client.get("/users/u1/recommendations")
    assert client.post("/actions", [make_action(user="u2", time=before[1]["time"] + 5 * DAY)])[0] == 200
    assert client.post("/actions", [make_action(user="u3", time=int(time.time()))])[0] == 200
    assert client.get("/users/u1/recommendations") == before


def test_failed_commit_is_not_acknowledged_or_visible(client):
    connection = client.service.journal._connection
    connection.execute("PRAGMA query_only = ON")
    assert client.post("/actions", [make_action(user="a")])[0] == 503
    assert client.post("/scores", [make_action(user="a")])[1]["scores"][0]["status"] == "unexposed"
    connection.execute("PRAGMA query_only = OFF")
    assert client.post("/actions", [make_action(user="a")]) == (200, {"rows": 1, "duplicate": False})
    assert client.post("/scores", [make_action(user="a")])[1]["scores"][0]["status"] == "adopted"


def test_metric_labels_do_not_hold_ids(unchanged_client):
    unchanged_client.recommend_items("private-id")
    unchanged_client.get("/private-path")
    status, text = unchanged_client.get("/metrics")
    assert status == 200
    assert 'influence_requests_total{endpoint="recommend_items",status="200"}' in text
    assert 'influence_requests_total{endpoint="other",status="404"}' in text
    assert "private" not in text


def test_openapi_describes_requests_and_responses(unchanged_client):
    document = unchanged_client.get("/openapi.json")[1]
    assert {"/users/{user}/recommendations", "/items/{item}/audience", "/scores", "/items"} < document["paths"].keys()
    body_schema = document["paths"]["/actions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert body_schema["items"]["required"] == ["user", "item", "time"]
    for name, path in [("Recommendations", "/users/u1/recommendations"), ("Health", "/health")]:
        assert document["components"]["schemas"][name]["properties"].keys() == unchanged_client.get(path)[1].keys()


def test_token_guards_everything_but_the_health_status(files, tmp_path):
    with start_server(files.run, *files.flags[1::2], state=tmp_path, token=TOKEN) as client:
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}0"}, {"Authorization": "Bearer é"}):
            assert client.post("/actions", [make_action()], headers)[0] == 401
            assert [client.get(path, headers)[0] for path in ("/metrics", "/users/u1/recommendations")] == [401, 401]
            assert client.get("/health", headers) == (200, {"status": "ok"})
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "shop.invalid"}
        assert client.post("/actions", [make_action()], headers)[0] == 200
        assert client.get("/health", headers)[1]["stored_requests"] == 1


def test_command_rejects_unsafe_options_before_serving(cli, files, unchanged_client, tmp_path, monkeypatch):
    monkeypatch.delenv("INFLUENCE_TOKEN", raising=False)
    (tmp_path / "token").write_text("short\n")
    for flags, message in [
        (["--state", tmp_path, "--host", "0.0.0.0"], "set INFLUENCE_TOKEN or --token-file"),
        (["--state", tmp_path, "--port", 0, "--token-file", tmp_path / "token"], "at least 16"),
        (["--state", tmp_path, "--port", unchanged_client.port], "another --host or --port"),
        (["--state", files.run / "state", "--port", 0], "inside the input"),
        (["--state", unchanged_client.service.journal.path.parent, "--port", 0], "in use by another server"),
    ]:
        result = cli("serve", files.run, *files.flags, *flags)
        assert result.code == 2
        assert message in result.err


def test_command_names_the_missing_extra(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "influence.serving")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    result = cli("serve", "run", "--state", "state")
    assert result.code == 2
    assert "[serve]" in result.err
