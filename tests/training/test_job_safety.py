"""Output paths, concurrent replacement, resuming after damage, and bounds on a new run's metrics."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.simulate import DAY, START
from influence.evaluation.bounds import METRIC_NAMES, find_violations, flatten_metrics, parse_bounds
from influence.io.paths import find_model_file
from influence.persistence import dataset_store, run_store
from influence.training import stages
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, train_model

PAPER_OPTIONS = {"protocol": "paper", "model": "count"}


def fit_paper_model(**options):
    return influence.fit(*build_scenario().tables[:2], **PAPER_OPTIONS | options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and ".cache" not in path.parts}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home directory with tables and a run, and an empty working directory beside it."""
    home = tmp_path / "home"
    (home / "data").mkdir(parents=True)
    (tmp_path / "cwd").mkdir()
    for name in ("follows", "actions"):
        getattr(build_scenario(), name).write_csv(home / f"data/{name}.csv")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path / "cwd")
    fit_paper_model(out="~/run")
    return home


TABLES = "--follows ~/data/follows.csv --actions ~/data/actions.csv"


@pytest.mark.parametrize(
    "command",
    [
        f"train {TABLES} --protocol paper --model count --out ~/missing/../data",
        f"prepare {TABLES} --protocol paper --out ~/missing/../data",
        f"predict ~/run {TABLES} --out ~/missing/../data/actions.csv",
        f"adopters ~/run {TABLES} --out ~/missing/../run/list.csv",
        f"influencers ~/run {TABLES} --out ~/missing/../data/follows.csv",
        f"explain ~/run {TABLES} --user u1 --item i1 --out ~/missing/../run/ego.png",
        "report ~/run --out ~/missing/../run/report.html",
        "embed --follows ~/data/follows.csv --out ~/missing/../data/follows.csv",
        "reproduce ~/data --out ~/missing/../data/tables",
        "backtest --follows ~/data/follows.csv --actions ~/data --horizon 1d --out ~/missing/../data/page.html",
    ],
    ids=lambda command: command.split()[0],
)
def test_output_that_resolves_to_an_input_is_rejected(command, cli, home):
    expected = read_files(home)
    result = cli(*command.split())
    assert result.code == 2
    assert "input" in result.err
    assert read_files(home) == expected


def test_home_directory_is_expanded_in_every_path(cli, home):
    lines = ['dataset = "~/dataset"', 'out = "~/trained"', 'embedding = "~/vectors.npz"', 'model = "lr"']
    (home / "job.toml").write_text("\n".join(lines))
    for command in (
        "simulate --users 50 --ties 300 --items 2 --out ~/simulated",
        "embed --follows ~/data/follows.csv --dim 4 --out ~/vectors.npz",
        f"prepare {TABLES} --protocol paper --embedding ~/vectors.npz --out ~/dataset",
        "train --config ~/job.toml",
        f"predict ~/run {TABLES} --top 1 --out ~/list.csv",
    ):
        result = cli(*command.split())
        assert result.code == 0, result.err
    influence.load("~/trained").save("~/copy")
    assert {"simulated", "vectors.npz", "dataset", "trained", "list.csv", "copy"} < {
        path.name for path in home.iterdir()
    }
    assert not any(Path.cwd().iterdir())


def test_run_may_replace_its_directory_but_not_write_inside_it(tmp_path):
    model = fit_paper_model(out=tmp_path / "run")
    model.save(tmp_path / "run")
    with pytest.raises(influence.InputError, match="inside the input"):
        model.save(tmp_path / "run/copy")


def test_checkpoint_directory_must_not_contain_an_input(tmp_path):
    embedding = tmp_path / "run.checkpoint/vectors.npz"
    embedding.parent.mkdir()
    embedding.write_text("vectors")
    with pytest.raises(influence.InputError, match="input"):
        fit_paper_model(model="lr", embedding=embedding, out=tmp_path / "run")


def test_model_file_is_found_without_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unimported_model.py").write_text("raise SystemExit")
    (tmp_path / "page.html").symlink_to("unimported_model.py")
    assert find_model_file("unimported_model:Net") == tmp_path / "unimported_model.py"
    with pytest.raises(influence.InputError, match="input"):
        influence.backtest(*build_scenario().tables, horizon="1d", model="unimported_model:Net", out="page.html")


def replace_after_first_read(monkeypatch, module, replace_directory):
    """Make `replace_directory` run once, just after `module` has read its first JSON file."""
    read_json = module.read_json

    def read_and_replace(path):
        value = read_json(path)
        monkeypatch.setattr(module, "read_json", read_json)
        replace_directory()
        return value

    monkeypatch.setattr(module, "read_json", read_and_replace)


def test_load_during_save_returns_one_run(tmp_path, monkeypatch):
    fit_paper_model(out=tmp_path / "run")
    new_model = fit_paper_model(seed=1)
    replace_after_first_read(monkeypatch, run_store, lambda: new_model.save(tmp_path / "run"))
    loaded = influence.load(tmp_path / "run")
    assert (loaded.options.seed, loaded.run.manifest["seed"]) == (1, 1)


def test_load_during_prepare_returns_one_dataset(tmp_path, monkeypatch):
    def prepare_dataset(seed):
        influence.prepare(
            *build_scenario().tables[:2], protocol="paper", embedding="none", seed=seed, out=tmp_path / "data"
        )

    prepare_dataset(0)
    replace_after_first_read(monkeypatch, dataset_store, lambda: prepare_dataset(1))
    task = dataset_store.load_task(tmp_path / "data", {})
    shutil.rmtree(tmp_path / "data")
    assert task.options.seed == 1
    assert len(task.tables.log.time.tolist()) == len(build_scenario().actions)


@pytest.mark.parametrize("name", ["evaluation.json", "manifest.json", "model.safetensors", "influence.json"])
def test_resume_replaces_a_truncated_run(name, tmp_path, caplog):
    expected = fit_paper_model(out=tmp_path / "run").evaluate()
    (tmp_path / "run" / name).write_text("{")
    fit_paper_model(out=tmp_path / "run", resume=True)
    assert "training again" in caplog.text
    assert influence.load(tmp_path / "run").evaluate() == expected


def test_run_with_damaged_checksum_file_and_unrelated_file_is_not_replaced(tmp_path):
    fit_paper_model(out=tmp_path / "run")
    (tmp_path / "run/influence.json").write_text("{")
    (tmp_path / "run/notes.txt").write_text("notes")
    with pytest.raises(influence.InputError, match="not empty"):
        fit_paper_model(out=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.npz", lambda content: content[:-30]),
        ("*.npz", lambda content: b""),
        ("*.npz", lambda content: content.replace(b"'shape'", b"'shope'")),
        ("*.json", lambda content: content[:20]),
        ("*.json", lambda content: b"[]"),
    ],
)
def test_resume_repeats_stage_with_damaged_checkpoint(pattern, damage, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stages, "evaluate_fitted_run", lambda *_: 1 / 0)
        fit_paper_model(out=tmp_path / "run")
    for path in (tmp_path / "run.checkpoint").glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    resumed = fit_paper_model(out=tmp_path / "run", resume=True)
    assert "is damaged" in caplog.text
    assert resumed.evaluate() == fit_paper_model().evaluate()


def test_rejected_run_preserves_previous_run_and_does_not_block_resume(cli, home):
    expected = read_files(home / "run")
    command = f"train {TABLES} --protocol paper --model count --out ~/run --resume".split()
    for seed in (0, 1, 1, 2):  # the finished run, a new run, its checkpoints, and other options
        result = cli(*command, "--seed", seed, "--fail-under", 0.9999, "--fail-over", "f1=0")
        assert result.code == 3
        assert "AUC" in result.out
        assert "under 0.9999" in result.err
        assert "over 0.0" in result.err
        assert read_files(home / "run") == expected
    assert cli(*command, "--seed", 2, "--fail-under", 0.01).code == 0
    assert influence.load(home / "run").options.seed == 2
    assert not (home / "run.checkpoint").exists()


def test_fit_without_out_raises_metric_bounds_error():
    with pytest.raises(influence.MetricBoundsError, match=r"auc is 0\.\d+, over 0\.01") as raised:
        fit_paper_model(fail_over={"auc": 0.01})
    assert raised.value.metrics["auc"] > 0.01


@pytest.mark.parametrize("bound", ["auc=high", "auc=nan", "auc=", "", "luck=1", "caught_at_100=1", True])
def test_invalid_bound_is_rejected_before_tables_are_read(bound):
    with pytest.raises(influence.InputError, match="`fail_under`"):
        influence.fit("missing.csv", "missing.csv", **PAPER_OPTIONS, fail_under=bound)


def test_undefined_metric_violates_its_bound():
    evaluation = {"auc": None, "calibration": float("nan"), "lists": [{"top": 100, "caught": 0, "promised": 0.5}]}
    bounds = parse_bounds([0, "coverage=0"], {"calibration": 9, "promise_at_100": 9})
    violations = find_violations(evaluation, bounds)
    assert len(violations) == 4
    assert all("undefined" in violation for violation in violations)


def test_metric_names_match_the_metrics_of_new_runs():
    assert set(METRIC_NAMES["forecast"]) == flatten_metrics(train_model("count").evaluate()).keys()
    assert set(METRIC_NAMES["paper"]) == flatten_metrics(fit_paper_model().evaluate()).keys()


def test_list_bounds_reject_damaged_log_that_auc_accepts(cli, tmp_path):
    """In the damaged simulated log, 80% of the last 14 days' actions have a session id as their user id."""
    follows, actions, _ = build_scenario().tables
    follows.write_parquet(tmp_path / "follows.parquet")
    options = FAST_OPTIONS | {"follows": "follows.parquet", "actions": "actions.parquet", "out": "run", "model": "gbdt"}
    lines = [f"{name} = {json.dumps(value)}" for name, value in options.items()]
    (tmp_path / "job.toml").write_text("\n".join([*lines, "fail_under = { auc = 0.6, caught_at_100 = 14 }"]))
    command = ("train", "--config", tmp_path / "job.toml", "--resume")

    actions.write_parquet(tmp_path / "actions.parquet")
    result = cli(*command)
    assert result.code == 0, result.err
    expected = read_files(tmp_path / "run")

    is_recent = pl.col("time") > START + 16 * DAY
    is_lost = pl.Series(np.random.default_rng(0).random(len(actions)) < 0.8)
    session_id = pl.format("session{}", pl.int_range(pl.len()))
    damaged = actions.with_columns(user=pl.when(is_recent & is_lost).then(session_id).otherwise("user"))
    damaged.write_parquet(tmp_path / "actions.parquet")
    result = cli(*command)
    assert result.code == 3, result.out + result.err
    assert "caught_at_100 is" in result.err, result.out + result.err
    assert "auc is" not in result.err, result.out + result.err
    assert read_files(tmp_path / "run") == expected
