"""Tables are read from and written to SQLite, DuckDB and a real PostgreSQL server."""

import sqlite3
import sys
import traceback
from contextlib import closing, nullcontext
from datetime import UTC, date, datetime
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from urllib.parse import quote, quote_plus

import polars as pl
import pytest

import influence
from influence.data.reading import read_exclusions, read_graph, read_tables
from influence.errors import InputError
from influence.io import databases
from influence.io.database_url import parse_database_url
from influence.io.output import write_table
from influence.io.paths import resolve_output_path, resolve_table_output
from influence.options import read_config
from tests.helpers.postgresql import PASSWORD, skip_unless, start_postgresql
from tests.helpers.scenario import FAST_OPTIONS, build_scenario
from tests.helpers.tables import list_adoptions, list_graph_edges

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
SCORES = pl.DataFrame({"user": ["007", "=x", 'a,"b"\n', "", None], "item": range(5), "probability": 0.1})


@pytest.fixture(scope="module")
def postgresql_url():
    with start_postgresql() as url:
        yield url


@pytest.fixture(params=["sqlite", "duckdb", "postgresql"])
def database(request, tmp_path):
    """An empty database with its `url`, and `run_sql`, which uses the driver directly and returns any rows."""
    engine = request.param
    skip_unless(engine != "duckdb" or find_spec("duckdb"), "duckdb is not installed (the duckdb extra)")
    url = request.getfixturevalue("postgresql_url") if engine == "postgresql" else f"{engine}:///{tmp_path}/my shop.db"

    def run_sql(statement):
        target = url.replace(PASSWORD, quote(PASSWORD, "")) if engine == "postgresql" else tmp_path / "my shop.db"
        with closing(import_module(databases.DRIVERS[engine]).connect(target)) as connection:
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
            return rows

    if engine == "postgresql":
        run_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    run_sql("CREATE TABLE orders (account TEXT, item BIGINT, time TIMESTAMP, note TEXT)")
    run_sql(
        "INSERT INTO orders VALUES ('007', 9007199254740993, '2024-03-01 12:00:00', NULL), "
        "('7', 2, '2024-03-01 12:00:01', 'a+b & 100%')"
    )
    return SimpleNamespace(url=url, engine=engine, run_sql=run_sql)


def test_tables_and_queries_are_read(database, monkeypatch):
    monkeypatch.setattr(databases, "FETCH_ROWS", 1)
    expected = [("007", "9007199254740993", NOON.timestamp()), ("7", "2", NOON.timestamp() + 1)]
    schema = "public" if database.engine == "postgresql" else "main"
    query = "SELECT * FROM orders WHERE note LIKE 'a+b & 100%' AND item + 1 = 3;"
    for selection, rows in [
        ("table=orders", expected),
        (f"table={schema}.orders", expected),
        (f"query={query}", expected[1:]),
        (f"query={quote_plus(query)}", expected[1:]),
    ]:
        assert list_adoptions(read_tables(None, f"{database.url}?{selection}", columns={"user": "account"})) == rows
    with pytest.raises(InputError, match="table=orders, row 1: item is empty"):
        read_tables(None, f"{database.url}?table=orders", columns={"user": "account", "item": "note"})
    with pytest.raises(InputError, match=r"has no column 'user' \(it has: account"):
        read_tables(None, f"{database.url}?table=orders")


@pytest.mark.parametrize(
    "selection",
    [
        "query=DELETE FROM orders RETURNING account",
        "query=SELECT 1; COMMIT; BEGIN READ WRITE; DELETE FROM orders; COMMIT",
        'table=orders"; DELETE FROM orders; --',
        "table=database",
    ],
)
def test_reading_changes_nothing(database, selection):
    with pytest.raises(InputError, match="cannot be read"):
        read_exclusions(f"{database.url}?{selection}")
    assert database.run_sql("SELECT count(*) FROM orders") == [(2,)]


def test_writing_replaces_the_rows_in_one_transaction(database):
    def fail_after_one_frame():
        yield SCORES[:1]
        raise InputError("interrupted")

    url = f'{database.url}?table=top "list"; --'
    select = 'SELECT * FROM "top ""list""; --" ORDER BY item'
    assert write_table([SCORES[3:]], url) == 2
    assert write_table([SCORES[:2], SCORES[2:]], url) == 5
    assert database.run_sql(select) == SCORES.rows()
    with pytest.raises(InputError, match="interrupted"):
        write_table(fail_after_one_frame(), url)
    assert database.run_sql(select) == SCORES.rows()
    assert write_table([SCORES.clear()], url) == 0
    assert database.run_sql(select) == []


@pytest.mark.parametrize("changed_id", ["007", "+7", " 7"])
def test_integer_column_rejects_an_id_that_it_would_change(database, changed_id):
    database.run_sql("CREATE TABLE list (account BIGINT, item TEXT)")
    url = f"{database.url}?table=list"
    write_table([pl.DataFrame({"account": ["7"], "item": ["007"]})], url)
    frames = [pl.DataFrame({"account": [account], "item": ["x"]}) for account in ("7", changed_id)]
    with pytest.raises(InputError, match=r"column account .* would store"):
        write_table(frames, url)
    assert database.run_sql("SELECT * FROM list") == [(7, "007")]


def test_writing_preserves_other_data(database):
    url = f"{database.url}?table=orders"
    with pytest.raises(InputError, match="has the columns account, item, time, note"):
        write_table([SCORES], url)
    assert database.run_sql("SELECT count(*) FROM orders") == [(2,)]
    with pytest.raises(InputError, match="also an input"):
        resolve_table_output(url, f"{database.url}?table=ORDERS")
    assert resolve_table_output(f"{database.url}?table=scores", url).table == "scores"


@pytest.mark.parametrize(
    ("source", "out", "is_input"),
    [
        ("sqlite:///shop.db?query=SELECT user FROM Sent WHERE item = 1", "sqlite:///shop.db?table=sent", True),
        ('postgresql://a/shop?query=SELECT * FROM crm."sent"', "postgresql://b/shop?table=crm.sent", True),
        ("postgresql://a/shop?table=sent", "postgresql://a/shop?table=crm.sent", True),
        ("postgresql://shop@a?table=sent", "postgresql://a/shop?table=sent", True),
        ("sqlite:///shop.db?query=SELECT user FROM sent_earlier", "sqlite:///shop.db?table=sent", False),
        ("sqlite:///shop.db?query=SELECT user FROM sent", "sqlite:///lists.db?table=sent", False),
        ("sqlite:///shop.db?table=sent", "postgresql://a/shop?table=sent", False),
        ("postgresql://a/shop?table=crm.sent", "postgresql://a/shop?table=lists.sent", False),
        ("postgresql://a/shop?table=sent", "postgresql://a/lists?table=sent", False),
    ],
)
def test_output_may_not_be_a_table_that_an_input_reads(source, out, is_input):
    with pytest.raises(InputError, match="also an input") if is_input else nullcontext():
        resolve_table_output(out, source)


@pytest.mark.parametrize("time", [NOON, NOON.replace(tzinfo=None), date(2024, 3, 1)])
def test_written_times_are_read_back(database, time):
    actions = pl.DataFrame({"user": ["a"], "item": ["x"], "time": [time]})
    write_table([actions], f"{database.url}?table=log")
    assert list_adoptions(read_tables(None, f"{database.url}?table=log")) == list_adoptions(read_tables(None, actions))


def test_postgresql_types_are_read(postgresql_url):
    user = "123e4567-e89b-42d3-a456-426614174000"
    query = (
        f"""SELECT '{user}'::uuid AS user, '{{"song": 5}}'::jsonb AS properties, 2.50::numeric AS value, """
        "'2024-03-01 17:30+05:30'::timestamptz AS time, interval '1 day' AS unused"
    )
    tables = read_tables(None, f"{postgresql_url}?query={query}", columns={"item": "properties.song"})
    assert (list_adoptions(tables), tables.activity.value.tolist()) == ([(user, "5", NOON.timestamp())], [2.5])


def test_no_error_shows_a_password(postgresql_url, tmp_path):
    server = postgresql_url.rpartition("@")[2]
    for url, message in [
        (f"postgresql://tester:x{PASSWORD}@{server}?table=t", "password authentication failed"),
        (f"postgres://tester@{server}?password=xs3cr&table=t", "password authentication failed"),
        (f"postgresql://tester@{server}?password=x&s3cr&table=t", "invalid connection option"),
        (f"{postgresql_url}?table=absent", "does not exist"),
        (f"{postgresql_url}?query=SELECT * FROM absent&password=s3cr", "syntax error"),
        (postgresql_url, "table=NAME"),
        (f"postgresql://tester:s3cr?a=b@{server}?table=t", "malformed"),
        (type(tmp_path)(f"{postgresql_url}?table=t"), "give it as text"),
        (postgresql_url.replace("postgresql", "mysql"), "'mysql' is not supported"),
        (f" {postgresql_url}?table=t", "' postgresql' is not supported"),
        (f'"{postgresql_url}?table=t"', "is not supported"),
    ]:
        for function in (read_graph, lambda out: write_table([SCORES], resolve_output_path(out))):
            with pytest.raises(InputError, match=message if function is read_graph else "is a URL") as error:
                function(url)
            assert "s3cr" not in "".join(traceback.format_exception(error.value, limit=0))


def test_url_given_as_a_run_does_not_show_its_password(cli, tmp_path):
    result = cli("predict", "postgresql://ann:s3cr@localhost/shop?table=log", "--out", tmp_path / "top.csv")
    assert result.code == 2 and "give a path" in result.err and "s3cr" not in result.err


def test_commands_read_and_write_postgresql_without_revealing_the_password(postgresql_url, cli, tmp_path):
    flags = []
    for name in ("follows", "actions"):
        write_table([getattr(build_scenario(), name)], f"{postgresql_url}?table={name}")
        flags += [f"--{name}", f"{postgresql_url}?table={name}"]
    model = influence.fit(*flags[1::2], model="count", out=tmp_path / "run", **FAST_OPTIONS)
    assert "127.0.0.1" in (tmp_path / "run/manifest.json").read_text()
    assert not any(b"s3cr" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    expected = model.predict(build_scenario().follows, build_scenario().actions, top=6)
    write_table([expected[:1]], f"{postgresql_url}?table=sent")
    exclusion = f"{postgresql_url}?query=SELECT * FROM sent"
    out = f"{postgresql_url}?table=top"
    result = cli("predict", tmp_path / "run", *flags, "--top", 5, "--exclude", exclusion, "--out", out)
    assert result.code == 0 and "s3cr" not in result.out + result.err
    assert set(read_exclusions(out)[:, :2].rows()) == set(expected[1:, :2].cast(pl.String).rows())
    result = cli("predict", tmp_path / "run", *flags, "--top", 5, "--exclude", out, "--out", out)
    assert result.code == 2 and "also an input" in result.err and "s3cr" not in result.err
    assert "also an input" in cli("adopters", tmp_path / "run", *flags, "--out", flags[-1]).err
    for arguments in (["validate", out], ["train", "--config", out, "--out", tmp_path / "other"]):
        result = cli(*arguments)
        assert result.code == 2 and "URL" in result.err and "s3cr" not in result.err


def test_sqlite_columns_may_mix_types(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript("CREATE TABLE t (follower, followee); INSERT INTO t VALUES (1, 2.0), ('ann', 1.5)")
    url = f"sqlite:///{tmp_path}/shop.db?table=t"
    assert list_graph_edges(*read_graph(url)) == {("1", "2"), ("ann", "1.5")}
    with pytest.raises(InputError, match=r"SQLite database: give the URL sqlite:///.*shop.db\?table=NAME"):
        read_graph(tmp_path / "shop.db")
    with pytest.raises(InputError, match="also an input or contains one"):
        resolve_output_path(tmp_path, url)


def test_duckdb_relations_are_read(tmp_path):
    skip_unless(find_spec("duckdb"), "duckdb is not installed (the duckdb extra)")
    with import_module("duckdb").connect(tmp_path / "shop.duckdb") as connection:
        relation = connection.sql("SELECT range::HUGEINT AS follower, {'id': range + 1} AS friend FROM range(2)")
        edges = list_graph_edges(*read_graph(relation, columns={"followee": "friend.id"}))
        assert edges == {("0", "1"), ("1", "2")}
    with pytest.raises(InputError, match="DuckDB database: give the URL"):
        read_graph(tmp_path / "shop.duckdb")


def test_duckdb_output_rejects_a_file_that_is_no_database(tmp_path):
    skip_unless(find_spec("duckdb"), "duckdb is not installed (the duckdb extra)")
    SCORES.write_parquet(tmp_path / "top.parquet")
    with pytest.raises(InputError, match="is not a DuckDB database"):
        write_table([SCORES], f"duckdb:///{tmp_path}/top.parquet?table=scores")


def test_missing_file_or_driver_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"absent\.db\?table=t cannot be read"):
        read_graph(f"sqlite:///{tmp_path}/absent.db?table=t")
    assert not list(tmp_path.iterdir())
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(InputError, match="`duckdb` extra"):
        read_graph(f"duckdb:///{tmp_path}/absent.db?table=t")


def test_database_file_in_a_config_is_relative_to_it(tmp_path):
    (tmp_path / "job.toml").write_text('actions = "sqlite:///shop.db?table=orders"')
    assert parse_database_url(read_config(tmp_path / "job.toml")["actions"]).path == tmp_path / "shop.db"
