"""Recovery from signals, full disks and corrupted files, in a single process and under torchrun."""

import errno
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import polars as pl
import pytest
import torch

import influence
from influence import runtime
from influence.training import examples, stages
from influence.training.trainer import TrainingLoop
from tests.helpers.scenario import FAST_FLAGS, FAST_OPTIONS, build_scenario, sample_queries, train_model

ROOT = Path(__file__).parents[2]
SECOND_EPOCH_STEP = 80  # a training step well inside the second epoch

# Runs the CLI, and signals its own process at the given training step (under torchrun: worker 1, the first time).
SIGNAL_INJECTION_SCRIPT = """
import os, sys
from influence.cli import main
from influence.training.trainer import TrainingLoop
signal_number = int(sys.argv[1])
signal_step = int(sys.argv[2])
original_train_step = TrainingLoop._train_step
steps = []
def train_step(self, *arguments):
    original_train_step(self, *arguments)
    if self.name != "temporal":
        return
    steps.append(arguments)
    if (len(steps), os.getenv("RANK", "1"), os.getenv("TORCHELASTIC_RESTART_COUNT", "0")) == (signal_step, "1", "0"):
        os.kill(os.getpid(), signal_number)
TrainingLoop._train_step = train_step
main(sys.argv[3:])
"""


def run_python(*arguments, **settings):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400, **settings
    )


def run_torchrun(*arguments, expected_code=0):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    loopback_flags = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
    launcher_arguments = "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *loopback_flags
    result = run_python(*launcher_arguments, *arguments, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == expected_code, result.stderr
    return result


def predict_probabilities(model):
    model = model if isinstance(model, influence.Forecaster) else influence.load(model)
    return model.predict(*build_scenario().tables, queries=sample_queries())["probability"].to_numpy()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("signal_number", "code", "resume_point"),
    [(signal.SIGTERM, 143, "epoch 2, step "), (signal.SIGKILL, -9, "epoch 2, step 0")],
)
def test_interrupted_job_preserves_previous_run_and_resumes_to_identical_result(
    signal_number, code, resume_point, cli, files, tmp_path
):
    out = tmp_path / "run"
    train_model("count").save(out)
    expected_files = read_files(out)
    arguments = ("train", *files.flags, *FAST_FLAGS, "--out", out)
    assert (
        run_python("-c", SIGNAL_INJECTION_SCRIPT, int(signal_number), SECOND_EPOCH_STEP, *arguments).returncode == code
    )
    assert read_files(out) == expected_files

    assert "--seed 0, not 1" in cli(*arguments, "--resume", "--seed", 1).err
    result = cli(*arguments, "--resume")
    assert result.code == 0
    assert f"temporal: resuming at {resume_point}" in result.err
    assert ("temporal: resuming at epoch 2, step 0" in result.err) == (signal_number == signal.SIGKILL)
    np.testing.assert_array_equal(predict_probabilities(out), predict_probabilities(train_model()))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run"]
    assert "finished already" in cli(*arguments, "--resume").err


def test_concurrent_stages_and_jobs_match_single_threaded_training():
    with ThreadPoolExecutor(3) as pool:
        models = list(
            pool.map(lambda count: influence.fit(*build_scenario().tables, **FAST_OPTIONS, threads=count), (1, 2, 2))
        )
    for model in models[1:]:
        np.testing.assert_array_equal(predict_probabilities(model), predict_probabilities(models[0]))
        assert model.evaluate() == models[0].evaluate()


def test_failed_fit_cancels_background_stages_and_restores_torch_thread_count(monkeypatch):
    original = TrainingLoop._train_step
    steps = []
    background_started = threading.Event()

    def train_step(self, *arguments):
        if self.name == "temporal":
            assert background_started.wait(60)
            raise KeyboardInterrupt
        if self.name == "sizes" and not background_started.is_set():
            background_started.set()
            assert runtime.cancellation_event.get().wait(60)
        steps.append(self.name)
        original(self, *arguments)

    monkeypatch.setattr(TrainingLoop, "_train_step", train_step)
    original_thread_count = torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        influence.fit(*build_scenario().tables, **FAST_OPTIONS, threads=2)
    assert steps.count("sizes") == 1
    assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == original_thread_count


def test_resume_reuses_finished_stages(tmp_path, monkeypatch):
    options = FAST_OPTIONS | {"model": "gat", "out": tmp_path / "run"}
    original = TrainingLoop.fit_network

    def interrupt_at_stage(stage):
        def fit_network(self, *arguments):
            if self.name == stage:
                raise KeyboardInterrupt
            return original(self, *arguments)

        monkeypatch.setattr(TrainingLoop, "fit_network", fit_network)

    interrupt_at_stage("gat refit")
    with pytest.raises(KeyboardInterrupt):
        influence.fit(*build_scenario().tables, **options)
    interrupt_at_stage("gat")
    with monkeypatch.context() as patch:
        patch.setattr(stages, "build_node_features", None)
        resumed = influence.fit(*build_scenario().tables, **options, resume=True)
    monkeypatch.undo()
    np.testing.assert_array_equal(predict_probabilities(resumed), predict_probabilities(train_model("gat")))


def test_resume_trains_on_new_data_even_after_a_failed_job(tmp_path, monkeypatch):
    follows, actions, _ = build_scenario().tables

    def run_nightly_job(row_count):
        model = influence.fit(
            follows, actions[:row_count], model="count", **FAST_OPTIONS, out=tmp_path / "run", resume=True
        )
        assert model.run.manifest["sizes"]["adoptions"] == row_count

    run_nightly_job(1000)
    run_nightly_job(1050)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stages, "refit_model", lambda *_: 1 / 0)
        run_nightly_job(1100)
    run_nightly_job(1150)


def test_resume_never_returns_a_run_of_another_embedding_file(tmp_path):
    options = {"protocol": "paper", "model": "lr", "embedding": tmp_path / "own.emb", "out": tmp_path / "run"}
    for scale in (1, 2):
        (tmp_path / "own.emb").write_text("\n".join(["400 1", *(f"u{index} {scale * index}" for index in range(400))]))
        model = influence.fit(*build_scenario().tables[:2], **options, resume=True)
        assert model.run.input_builder.node_features.embedding.max() == 399 * scale


def predict_top_three(model, item):
    return model.predict(*build_scenario().tables, item=item, top=3)


@pytest.mark.parametrize("name", ["temporal", "gat"])
def test_model_can_be_sent_to_joblib_workers_after_predicting(name):
    local_results = [predict_top_three(train_model(name), item) for item in ("i3", "i5")]
    worker_results = joblib.Parallel(2)(
        joblib.delayed(predict_top_three)(train_model(name), item) for item in ("i3", "i5")
    )
    for expected, actual in zip(local_results, worker_results, strict=True):
        np.testing.assert_allclose(expected["probability"], actual["probability"], rtol=1e-4)


def test_the_memory_estimate_counts_attributes(monkeypatch):
    estimates = []

    def record_estimate_and_abort(required_bytes, *_):
        estimates.append(required_bytes)
        raise ZeroDivisionError

    monkeypatch.setattr(examples, "require_memory", record_estimate_and_abort)
    wide_users = build_scenario().users.with_columns(pl.col("age").alias(f"c{index}") for index in range(1500))
    for users in (None, wide_users):
        with pytest.raises(ZeroDivisionError):
            influence.fit(*build_scenario().tables[:2], users, model="count", **FAST_OPTIONS)
    assert estimates[1] - estimates[0] > 3000 * 4 * FAST_OPTIONS["max_instances"] > estimates[0]


def test_early_stopping_keeps_the_best_epoch():
    model = influence.fit(
        *build_scenario().tables, **FAST_OPTIONS | {"epochs": 40, "patience": 2, "learning_rate": 0.02}
    )
    losses = [loss for _, loss in model.run.manifest["learning_curve"]]
    best_epoch = model.run.main_model.model.epochs
    assert len(losses) == best_epoch + 2 < 40
    assert losses[best_epoch - 1] <= min(losses) * 1.001


def test_the_default_model_trains_and_predicts_without_torch(files):
    script = (
        "import sys, influence; follows, actions = sys.argv[1:]\n"
        f"model = influence.fit(follows, actions, **{FAST_OPTIONS})\n"
        "model.predict(follows, actions, top=5), model.adopters(follows, actions)\n"
        "assert 'torch' not in sys.modules"
    )
    result = run_python("-c", script, files.folder / "follows.csv", files.folder / "actions.csv")
    assert result.returncode == 0, result.stderr


def test_full_disk_preserves_existing_outputs(cli, files, tmp_path, monkeypatch):
    shutil.copytree(files.run, tmp_path / "run")
    (tmp_path / "s.csv").write_text("previous output")
    expected_files = read_files(tmp_path / "run")

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    result = cli("predict", files.run, *files.flags, "--out", tmp_path / "s.csv")
    assert result.code == 4
    assert "No space" in result.err
    assert (tmp_path / "s.csv").read_text() == "previous output"
    with pytest.raises(OSError, match="No space"):
        train_model("count").save(tmp_path / "run")
    assert read_files(tmp_path / "run") == expected_files
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["mine", "mine.checkpoint"])
def test_out_never_replaces_an_unrelated_directory(name, cli, files, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / "thesis.npz").write_text("user data")
    assert cli("train", *files.flags, *FAST_FLAGS, "--out", tmp_path / "mine").code == 2
    assert read_files(tmp_path / name) == {"thesis.npz": b"user data"}


def test_no_command_writes_inside_an_input_directory(cli, files, tmp_path):
    log_path = tmp_path / "log"
    log_path.mkdir()
    build_scenario().actions.write_parquet(log_path / "part.parquet")
    shutil.copytree(files.run, tmp_path / "run")
    expected_files = read_files(log_path)
    tables = (*files.flags[:2], *files.flags[4:], "--actions", log_path)
    for arguments in (
        ("predict", files.run, *tables, "--out", log_path / "part.parquet"),
        ("predict", tmp_path / "run", *tables, "--out", tmp_path / "run/list.csv"),
        ("adopters", files.run, *tables, "--out", log_path / "new.parquet"),
        ("report", files.run, *tables, "--out", log_path / "report.html"),
        ("train", *tables, *FAST_FLAGS, "--out", log_path / "run"),
        ("backtest", *tables, *FAST_FLAGS, "--out", log_path / "report.html"),
    ):
        result = cli(*arguments)
        assert result.code == 2, arguments
        assert "input" in result.err, arguments
    assert read_files(log_path) == expected_files


def test_out_never_overwrites_an_input(cli, files, tmp_path):
    log_path = Path(shutil.copy(files.folder / "actions.csv", tmp_path))
    result = cli("predict", files.run, *files.flags[:2], *files.flags[4:], "--actions", log_path, "--out", log_path)
    assert result.code == 2
    assert "input" in result.err
    assert log_path.read_bytes() == (files.folder / "actions.csv").read_bytes()


@pytest.mark.parametrize(
    ("name", "damage", "expected_message"),
    [
        ("model.safetensors", lambda data: data[:-9], "truncated"),
        ("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "altered"),
        ("run.json", lambda data: data.replace(b"temporal", b"os:syste"), "altered"),
        ("influence.json", lambda data: re.sub(rb'"format": \d+', b'"format": 99', data), "newer"),
    ],
)
def test_corrupted_or_newer_run_is_rejected(name, damage, expected_message, cli, files, tmp_path):
    shutil.copytree(files.run, tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(damage((tmp_path / "run" / name).read_bytes()))
    result = cli("evaluate", tmp_path / "run")
    assert result.code == 2
    assert expected_message in result.err


def test_loading_imports_a_users_model_only_when_it_is_named(cli, files, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/my_model.py", tmp_path / "private_model.py")
    monkeypatch.chdir(tmp_path)
    name = "private_model:" + (tmp_path / "private_model.py").read_text().split("\nclass ")[1].split("(")[0]
    assert cli("train", *files.flags, *FAST_FLAGS, "--model", name, "--out", "run").code == 0
    del sys.modules["private_model"]
    arguments = "predict", "run", *files.flags, "--top", 3, "--out", "s.csv"
    assert cli("evaluate", "run").code == 0
    assert f"--model {name}" in cli(*arguments).err
    assert "private_model" not in sys.modules
    assert cli(*arguments, "--model", name).code == 0
    assert len(pl.read_csv("s.csv")) == 3


def test_predict_works_with_no_writable_home_or_cache(files, tmp_path):
    (tmp_path / "home").write_text("a file, so that not even root can write below it")
    environment = {
        name: value for name, value in os.environ.items() if name not in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    }
    train_model("count").save(tmp_path / "run")
    original_cache_files = set(ROOT.glob("influence/**/*.nb?"))
    arguments = "-m", "influence", "predict", tmp_path / "run", *files.flags, "--top", 3, "--out", tmp_path / "s.csv"
    result = run_python(*arguments, env=environment | {"HOME": str(tmp_path / "home")})
    assert result.returncode == 0, result.stderr
    assert len(pl.read_csv(tmp_path / "s.csv")) == 3
    assert set(ROOT.glob("influence/**/*.nb?")) == original_cache_files


def test_distributed_predictions_match_single_process(files, tmp_path):
    sample_queries().write_csv(tmp_path / "q.csv")
    for flags, keywords in (((), {}), (("--queries", tmp_path / "q.csv"), {"queries": sample_queries()})):
        run_torchrun("-m", "influence", "predict", files.run, *files.flags, *flags, "--out", tmp_path / "s.csv")
        distributed = pl.read_csv(tmp_path / "s.csv")
        single_process = train_model().predict(*build_scenario().tables, **keywords)
        np.testing.assert_allclose(distributed["probability"], single_process["probability"], rtol=1e-4)
        distributed = distributed.sort("user", "item")
        single_process = single_process.sort("user", "item")
        assert distributed.drop("probability").equals(single_process.drop("probability"))
        np.testing.assert_allclose(distributed["probability"], single_process["probability"], rtol=1e-4)


def test_distributed_training_matches_single_process_after_a_worker_is_killed(files, tmp_path):
    """Without dropout the two halves of a batch add up to the same step, so the scores agree closely."""
    (tmp_path / "inject_signal.py").write_text(SIGNAL_INJECTION_SCRIPT)
    arguments = "train", *files.flags, *FAST_FLAGS, "--dropout", 0, "--out", tmp_path / "run"
    result = run_torchrun(tmp_path / "inject_signal.py", int(signal.SIGKILL), SECOND_EPOCH_STEP, *arguments)
    assert "resuming at epoch 2" in result.stderr
    assert result.stdout.count("network lift") == 1
    single_process_model = influence.fit(*build_scenario().tables, **FAST_OPTIONS, dropout=0)
    np.testing.assert_allclose(
        predict_probabilities(tmp_path / "run"), predict_probabilities(single_process_model), rtol=0.02
    )
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["auc"] == pytest.approx(
        single_process_model.evaluate()["auc"], abs=0.002
    )


def test_two_workers_reject_a_run_and_do_not_train_again_after_restart(files, tmp_path):
    arguments = ["train", *files.flags, "--protocol", "paper", "--model", "count", "--out", tmp_path / "run"]
    result = run_torchrun("-m", "influence", *arguments, "--fail-under", 0.9999, expected_code=1)
    assert result.stderr.count("under 0.9999") == 2
    assert result.stderr.count("count: training on") == 1
    assert re.search(r"exitcode\s*: 3", result.stderr)
    assert not (tmp_path / "run").exists()
