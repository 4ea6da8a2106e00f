"""Atomic writes, sealed directories, file locks, output path checks and escaping of output."""

import csv
import fcntl
import gzip
import json
import os
import stat
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from filelock import Timeout

from influence.errors import InputError
from influence.io import atomic
from influence.io.atomic import write_file_atomically
from influence.io.locking import create_file_lock
from influence.io.output import escape_latex, escape_markdown, write_table
from influence.io.paths import resolve_output_path
from influence.io.sealed_directory import read_sealed_directory, validate_output_directory, write_sealed_directory
from influence.io.serialization import load_arrays, save_arrays


def save_directory(path, text, kind="run", version=1):
    with write_sealed_directory(path, kind, version) as directory:
        (directory / "part").mkdir()
        (directory / "part" / "a.txt").write_text(text)


def read_saved_text(path):
    return read_sealed_directory(path, "run", 1, lambda directory, _: (directory / "part" / "a.txt").read_text())


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("exchange", [True, False])
def test_directory_is_replaced_atomically(tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(atomic, "_exchange_directories", lambda *_: False)
    (tmp_path / "run").mkdir()
    for text in ("old", "new"):
        save_directory(tmp_path / "run", text)
        assert (read_saved_text(tmp_path / "run"), os.listdir(tmp_path)) == (text, ["run"])


def test_failed_write_leaves_no_files(tmp_path):
    save_directory(tmp_path / "run", "old")
    (tmp_path / "list.csv").write_text("old")
    for name in ("run", "new/deep/run"):
        with pytest.raises(KeyboardInterrupt), write_sealed_directory(tmp_path / name, "run") as directory:
            (directory / "a.txt").write_text("new")
            raise KeyboardInterrupt
    with pytest.raises(OSError), write_file_atomically(tmp_path / "list.csv") as file:
        file.write_text("new")
        raise OSError
    assert sorted(os.listdir(tmp_path)) == ["list.csv", "run"]
    assert read_saved_text(tmp_path / "run") == (tmp_path / "list.csv").read_text() == "old"


KILLED_WRITER_SCRIPT = """
import os, sys
from pathlib import Path
from influence.io import atomic
from influence.io.sealed_directory import write_sealed_directory
if sys.argv[2] == "between renames":
    atomic._exchange_directories, rename = lambda *_: False, Path.rename
    Path.rename = lambda *paths: rename(*paths) and os._exit(9)
with write_sealed_directory(sys.argv[1], "run") as directory:
    (directory / "a.txt").write_text("new")
    if sys.argv[2] == "while writing":
        os._exit(9)
"""


@pytest.mark.parametrize("kill_point", ["while writing", "between renames"])
def test_killed_writer_keeps_old_directory_and_next_write_cleans_up(tmp_path, kill_point):
    save_directory(tmp_path / "run", "old")
    assert run_python(KILLED_WRITER_SCRIPT, tmp_path / "run", kill_point).returncode == 9
    assert read_saved_text(tmp_path / "run") == "old"
    save_directory(tmp_path / "run", "newer")
    assert (read_saved_text(tmp_path / "run"), os.listdir(tmp_path)) == ("newer", ["run"])


def test_cleanup_skips_active_writer(tmp_path):
    with write_file_atomically(tmp_path / "a") as slow:
        slow.write_text("slow")
        with write_file_atomically(tmp_path / "a") as quick:
            quick.write_text("quick")
    assert (tmp_path / "a").read_text() == "slow"


FULL_DISK_SCRIPT = """
import resource, sys
import numpy as np, polars as pl
from influence.io.output import write_table
frames = [pl.DataFrame({"x": np.random.default_rng(k).random(2000)}) for k in range(20)]
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for path in sys.argv[1:]:
    try:
        write_table(frames, path)
    except OSError:
        print("failed")
"""


def test_a_full_disk_keeps_the_earlier_table(tmp_path):
    paths = [tmp_path / f"list{suffix}" for suffix in (".csv", ".csv.gz", ".parquet")]
    for path in paths:
        path.write_text("old")
    assert run_python(FULL_DISK_SCRIPT, *paths).stdout.split() == ["failed"] * 3
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"] * 3


def test_unrelated_files_are_never_replaced(tmp_path):
    save_directory(tmp_path / "annotated", "old")
    save_directory(tmp_path / "dataset", "old", "dataset")
    (tmp_path / "unrelated").mkdir()
    user_files = [
        tmp_path / "annotated" / "part" / "notes.txt",
        tmp_path / "unrelated" / "thesis.tex",
        tmp_path / "file",
    ]
    for path in user_files:
        path.write_text("mine")
    for name in ("annotated", "dataset", "unrelated", "file", "file/run"):
        with pytest.raises(InputError, match="`out`"):
            validate_output_directory(tmp_path / name, "run")
    save_directory(tmp_path / "run", "old")
    with pytest.raises(InputError, match=r"late\.txt"), write_sealed_directory(tmp_path / "run", "run"):
        user_files.append(tmp_path / "run" / "late.txt")
        user_files[-1].write_text("mine")
    assert {path.read_text() for path in user_files} == {"mine"}
    assert read_saved_text(tmp_path / "annotated") == "old"


def test_links_and_permissions_stay_as_expected(tmp_path):
    save_directory(tmp_path / "run", "old")
    (tmp_path / "latest").symlink_to("run")
    save_directory(tmp_path / "latest", "new")
    (tmp_path / "plain").mkdir()
    assert (tmp_path / "latest").is_symlink() and read_saved_text(tmp_path / "run") == "new"
    assert (tmp_path / "run").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "part/a.txt").unlink(), "a.txt is missing"),
        (lambda run: (run / "part/a.txt").write_text("ol"), "a.txt is truncated"),
        (lambda run: (run / "part/a.txt").write_text("odd"), "a.txt was altered"),
        (lambda run: (run / "influence.json").unlink(), "not an influence run"),
        (lambda run: (run / "influence.json").write_text('{"kind": "ru'), "cannot be read as JSON"),
        (lambda run: (run / "influence.json").write_text(json.dumps({"kind": "run"})), "was altered"),
        (lambda run: save_directory(run, "new", version=2), "format 2, newer"),
        (lambda run: run.rename(run.with_name("moved")), "does not exist"),
    ],
)
def test_error_describes_damage(tmp_path, damage, message):
    save_directory(tmp_path / "run", "old")
    damage(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        read_saved_text(tmp_path / "run")


def test_error_names_wrong_directory_kind(tmp_path):
    save_directory(tmp_path / "x", "old", "dataset")
    with pytest.raises(InputError, match="is a dataset, not a run"):
        read_saved_text(tmp_path / "x")


def test_arrays_never_pickle(tmp_path):
    save_arrays(tmp_path / "a", {"file": np.arange(3), "ids": np.array(["007"])})
    assert {k: v.tolist() for k, v in load_arrays(tmp_path / "a").items()} == {"file": [0, 1, 2], "ids": ["007"]}
    np.savez(tmp_path / "b.npz", x=np.array([{}]))
    with pytest.raises(InputError, match="plain arrays"):
        load_arrays(tmp_path / "b.npz")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz"])
def test_formulas_are_escaped(tmp_path, suffix):
    unsafe = ["=1+1", "+x", "@x", "-1+2", "\tx", " =1", "'=1"]
    safe = ["-5", "-0.5", "007", "a=b", "<script>", "'tis"]
    frame = pl.DataFrame({"user": unsafe + safe, "score": -1.5, "time": datetime(2024, 3, 1, 12, tzinfo=UTC)})
    assert write_table(frame.iter_slices(4), tmp_path / f"list{suffix}") == len(frame)
    with (gzip.open if suffix.endswith("gz") else open)(tmp_path / f"list{suffix}", "rt", newline="") as file:
        header, *rows = csv.reader(file, delimiter="\t" if suffix == ".tsv" else ",")
    assert header == frame.columns
    assert rows == [[user, "-1.5", "2024-03-01T12:00:00Z"] for user in ["'" + user for user in unsafe] + safe]


def test_parquet_is_exact(tmp_path):
    frame = pl.DataFrame({"user": ["=1+1", "<script>", None], "score": [0.1, 0.2, 0.3]})
    write_table([frame.clear(), *frame.iter_slices(2)], tmp_path / "list.parquet")
    assert pl.read_parquet(tmp_path / "list.parquet").equals(frame)


def test_empty_table_keeps_its_schema(tmp_path):
    frame = pl.DataFrame(schema={"user": pl.String, "score": pl.Float64})
    for name in ("list.csv", "list.parquet"):
        write_table([frame], tmp_path / name)
    assert (tmp_path / "list.csv").read_text() == "user,score\n"
    assert pl.read_parquet(tmp_path / "list.parquet").schema == frame.schema
    with pytest.raises(InputError, match=r"\.parquet"):
        write_table([frame], tmp_path / "list.xlsx")


def test_latex_and_markdown_are_escaped():
    assert escape_latex(r"\input{a_b} 5% <x>") == r"\textbackslash{}input\{a\_b\} 5\% \textless{}x\textgreater{}"
    assert escape_markdown("<script>a|b\n[c](d) *e*") == r"&lt;script&gt;a\|b \[c\](d) \*e\*"


def test_output_overlapping_an_input_is_rejected(tmp_path):
    parts = tmp_path / "data" / "parts"
    parts.mkdir(parents=True)
    (parts / "0.csv").write_text("rows")
    (tmp_path / "soft").symlink_to(parts)
    (tmp_path / "hard.csv").hardlink_to(parts / "0.csv")
    for out in ("data/parts", "data/parts/0.csv", "data/parts/new/next.csv", "soft/next.csv", "hard.csv", "data"):
        with pytest.raises(InputError, match="input"):
            resolve_output_path(tmp_path / out, None, pl.DataFrame(), parts)
    for out in ("data/parts.csv", "data/parts/../next.csv"):
        resolve_output_path(tmp_path / out, parts, parts / "0.csv")


def test_locks_are_on_files_open_for_writing_as_nfs_needs(tmp_path, monkeypatch):
    locks = []

    def record_lock(descriptor, _):
        is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        locks.append((stat.S_ISREG(os.fstat(descriptor).st_mode), is_writable))

    monkeypatch.setattr(fcntl, "flock", record_lock)
    save_directory(tmp_path / "run", "old")
    assert set(locks) == {(True, True)}


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.rename(path, f"{path}.nfs")], ids=["local", "nfs"])
def test_lock_on_removed_file_is_not_acquired(remove, tmp_path, monkeypatch):
    path = tmp_path / "lock"
    monkeypatch.setattr(fcntl, "flock", lambda *_: path.exists() and remove(path))
    with pytest.raises(Timeout), create_file_lock(path):
        pass


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("first_call_fails", [True, False])
def test_read_is_repeated_when_directory_is_replaced(can_exchange, first_call_fails, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange_directories", lambda *_: False)
    save_directory(tmp_path / "run", "old")

    def read_twice(directory, _):
        first_text = (directory / "part/a.txt").read_text()
        if first_text == "old":
            for _ in range(2):  # The second replacement could reuse the first directory's inode number.
                save_directory(tmp_path / "run", "new")
            if first_call_fails:
                raise KeyError("mixed versions")
        return first_text, (directory / "part/a.txt").read_text()

    assert read_sealed_directory(tmp_path / "run", "run", 1, read_twice) == ("new", "new")


def test_output_path_is_resolved_before_it_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/parts").mkdir(parents=True)
    (tmp_path / "data/log.csv").write_text("rows")
    (tmp_path / "link").symlink_to("data/parts")
    (tmp_path / "list.tsv").symlink_to("data/log.csv")
    for out in ("missing/../data", "~/a/b/../../data/log.csv", "link/../log.csv", "missing/../link/..", "list.tsv"):
        with pytest.raises(InputError, match="input"):
            resolve_output_path(out, "~/data/log.csv")
    assert resolve_output_path("~/missing/../link/list.csv", "data/log.csv") == tmp_path / "data/parts/list.csv"


def test_name_of_output_link_selects_the_format(tmp_path):
    (tmp_path / "latest.csv").symlink_to("blob")
    write_table([pl.DataFrame({"user": [1]})], resolve_output_path(tmp_path / "latest.csv"))
    assert (tmp_path / "blob").read_text() == "user\n1\n"
