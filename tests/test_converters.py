"""Tests of the scripts in preprocessing/, on small synthetic files in the formats of the public releases."""

import json
import runpy
import tomllib
from pathlib import Path

import polars as pl
import pytest

from influence.data.reading import read_tables

SCRIPT_DIRECTORY = Path(__file__).parent.parent / "preprocessing"


@pytest.fixture
def run_converter(tmp_path, monkeypatch):
    """Return a function that runs a converter on {file name: content} and returns (follows, actions, settings)."""

    def run_script(script, contents, *options):
        for name, content in contents.items():
            (tmp_path / name).write_bytes(content.encode())
        monkeypatch.syspath_prepend(SCRIPT_DIRECTORY)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [script, *contents, *options, "--out", "out"])
        runpy.run_path(str(SCRIPT_DIRECTORY / script), run_name="__main__")
        settings = tomllib.loads(Path("out/paper.toml").read_text())
        follows = Path("out", settings.pop("follows"))
        actions = Path("out", settings.pop("actions"))
        assert len(read_tables(follows, actions).log.time)
        schema = pl.read_parquet_schema(follows)
        follow_columns = [name for name in ("follower", "followee", "time", "relation") if name in schema]
        follow_rows = pl.read_parquet(follows).select(follow_columns).sort(pl.all()).rows()
        action_rows = pl.read_parquet(actions).select("user", "item", "time").sort(pl.all()).rows()
        return follow_rows, action_rows, settings

    return run_script


def test_digg_adds_missing_reverse_edges(run_converter):
    friends = '"1","50","1","2"\r\n"0","0","3","1"\r\n"1","60","3","4"\r\n"1","70","4","3"\r\n'
    follows, actions, settings = run_converter(
        "digg.py", {"friends.csv": friends, "votes.csv": '"200","2","9"\r"100","1","9"\r'}
    )
    mutual = [(1, 2, 50, "friend"), (2, 1, 50, "friend"), (3, 4, 60, "friend"), (4, 3, 70, "friend")]
    assert follows == [*mutual[:2], (3, 1, None, "fan"), *mutual[2:]]
    assert actions == [(1, 9, 100), (2, 9, 200)]
    assert (settings["protocol"], settings["max_cascade"], settings["max_degree"]) == ("paper", 1499, 30)


def test_twitter_keeps_only_retweets(run_converter):
    files = {"social.edgelist": "1 2\n3 2\n", "activity.txt": "1 2 100 RT\n3 2 101 MT\n3 1 102 RE\n3 2 103 RT\n"}
    follows, actions, _ = run_converter("twitter.py", files)
    assert (follows, actions) == ([(1, 2), (3, 2)], [(1, "higgs", 100), (3, "higgs", 103)])


def test_weibo_expands_mutual_edges(run_converter):
    files = {
        "network.txt": "3\t2\n0\t2\t1\t0\t2\t1\t\n1\t0\n2\t0\n",
        "reposts.txt": "0\t2\n100\t1\n101\t0\n1\t0\n2\t1\n102\t2\n",
    }
    follows, actions, _ = run_converter("weibo.py", files)
    assert (follows, actions) == ([(0, 1), (0, 2), (2, 0)], [(0, 0, 101), (1, 0, 100), (2, 2, 102)])


def test_oag_converts_citations_and_coauthors(run_converter, capsys):
    papers = [
        {
            "id": "p2",
            "venue": {"raw": "Other"},
            "year": 2012,
            "authors": [{"id": "b"}, {"id": "c"}],
            "references": ["p1", "p3"],
        },
        {"id": "p1", "venue": "KDD", "year": 2010, "authors": [{"name": "a"}, {"id": "b"}]},
        {"id": "p3", "year": 2011, "authors": [{"id": "x"}, {"id": "y"}]},
        {"id": "p4", "year": 2013, "authors": [{"id": name} for name in "def"], "references": ["p1"]},
    ]
    files = {"papers.txt": "\n".join(map(json.dumps, papers))}
    follows, actions, _ = run_converter("oag.py", files, "--venue", "kdd", "--max-authors", "2")
    assert follows == [("a", "b", 2010), ("b", "a", 2010), ("b", "c", 2012), ("c", "b", 2012)]
    assert actions == [("b", "p1", 2012), ("c", "p1", 2012), *((name, "p1", 2013) for name in "def")]
    assert "1 papers have more authors" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "contents", "options", "message"),
    [
        ("digg.py", {"f": '"1","5","1","2"\n', "v": '"1","1","1"\n"x","1","1"\n'}, [], "v, line 2"),
        ("twitter.py", {"higgs-retweet_network.edgelist": "1 2 1\n", "a": "1 2 3 RT\n"}, [], "leak"),
        ("twitter.py", {"n": "1 2\n", "a": "1 2 3 MT\n"}, [], "no actions"),
        ("weibo.py", {"n": "2 1\n0 2 1 0\n", "r": "0 1\n5 1\n"}, [], "n, line 2"),
        ("weibo.py", {"n": "2 1\n0 1 1 0\n", "r": "0 2\n5 1\n"}, [], "1 of its 2 reposts"),
        ("oag.py", {"p": '{"id": 1, "venue": "A"}\n{"id"'}, ["--venue", "A"], "p, line 2"),
        ("oag.py", {"p": '{"id": 1, "venue": "A"}\n'}, ["--venue", "B"], "no paper has the venue"),
        ("oag.py", {"p": '{"id": 1, "venue": {"raw": "A"}}\n'}, ["--venue", "A"], "version 2"),
    ],
)
def test_bad_input_writes_nothing(run_converter, tmp_path, capsys, script, contents, options, message):
    with pytest.raises(SystemExit, match="2"):
        run_converter(script, contents, *options)
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == set(contents)
