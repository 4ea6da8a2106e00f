"""The CLI commands' outputs, validation errors and exit codes (2: invalid input, 3: a violated metric bound)."""

import inspect
import json
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import influence
from influence import runtime
from influence.data.simulate import DAY, START
from influence.options import DatasetOptions, Options, get_option_names
from influence.training.trainer import TrainingLoop
from tests.helpers.scenario import FAST_FLAGS, FAST_OPTIONS, build_scenario, sample_queries, train_model


def test_the_default_model_predicts_without_importing_torch(files):
    call = f"influence.load({str(files.run)!r}).predict(*{files.flags[1::2]}, top=3)"
    code = f"import sys, influence; {call}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_help_does_not_import_large_dependencies():
    code = "import sys, influence.cli; print(*{'numpy', 'torch', 'polars', 'numba', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_training_on_files_dataset_or_dataframes_gives_identical_metrics(cli, files, tmp_path):
    assert cli("prepare", *files.flags, *FAST_FLAGS[:4], "--out", tmp_path / "data").code == 0
    assert cli("train", "--dataset", tmp_path / "data", "--epochs", 2, "--out", tmp_path / "a").code == 0
    assert "network lift" in cli("train", *files.flags, *FAST_FLAGS, "--out", tmp_path / "b").out
    evaluations = [
        json.loads(line) for line in cli("evaluate", tmp_path / "a", tmp_path / "b", "--json").out.splitlines()
    ]
    assert [metrics["auc"] for metrics in evaluations] == [train_model().evaluate()["auc"]] * 2
    assert {"lists", "intervals", "same_item_auc", "recall_at_1pct"} < set(evaluations[0])
    assert {"precision_at_1pct", "calibration", "coverage", "slices", "network_lift"} < set(evaluations[0])
    rejected = cli("train", "--dataset", tmp_path / "data", "--horizon", "1d", "--out", tmp_path / "c")
    assert rejected.code == 2
    assert "prepared with --horizon 2d" in rejected.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "data"]


def test_exported_deepinf_dataset_is_trainable(cli, files, tmp_path):
    result = cli("prepare", *files.flags, "--protocol", "paper", "--format", "deepinf", "--out", tmp_path / "data")
    assert result.code == 0
    assert np.load(tmp_path / "data/adjacency_matrix.npy").shape[1:] == (50, 50)
    for model in ("gat", "lr", "count"):
        arguments = ("--epochs", 1) if model == "gat" else ()
        result = cli("train", "--dataset", tmp_path / "data", "--model", model, *arguments, "--out", tmp_path / "run")
        assert result.code == 0
        assert influence.load(tmp_path / "run").options.split == "position"
    assert (
        "only ego networks"
        in cli("train", "--dataset", tmp_path / "data", "--model", "ica", "--out", tmp_path / "x").err
    )
    assert "train on tables" in cli("predict", tmp_path / "run", *files.flags, "--out", tmp_path / "s.csv").err


def test_predict_adopters_embed_and_simulate_write_their_files(cli, files, tmp_path):
    sample_queries().write_csv(tmp_path / "q.csv")
    result = cli("predict", files.run, *files.flags, "--queries", tmp_path / "q.csv", "--out", tmp_path / "s.csv")
    assert (result.code, result.out) == (0, "")
    assert pl.read_csv(tmp_path / "s.csv").equals(
        train_model().predict(*build_scenario().tables, queries=sample_queries())
    )
    assert cli("adopters", files.run, *files.flags, "--out", tmp_path / "e.csv").code == 0
    assert len(pl.read_csv(tmp_path / "e.csv")) == 24

    assert cli("simulate", "--users", 50, "--ties", 300, "--items", 2, "--out", tmp_path / "sim").code == 0
    assert (
        cli("embed", "--follows", tmp_path / "sim/follows.parquet", "--dim", 8, "--out", tmp_path / "emb.npz").code == 0
    )
    with np.load(tmp_path / "emb.npz") as saved:
        assert sorted(saved["ids"]) == sorted(map(str, range(50)))
        assert saved["vectors"].shape == (50, 8)


@pytest.mark.parametrize(
    ("transform_actions", "flags", "expected_message"),
    [
        (lambda actions: actions.rename({"item": "film"}), (), "item"),
        (
            lambda actions: actions.with_columns(
                pl.col("time").cast(pl.String).replace(str(actions["time"][5]), "soon")
            ),
            (),
            "soon",
        ),
        (lambda actions: actions.clear(), (), "empty|no rows"),
        (lambda actions: actions.with_columns(user="x" + pl.col("user")), (), "hardly overlap"),
        (lambda actions: actions, ("--horizon", "20d"), "too few positives"),
        (lambda actions: actions[::20], ("--horizon", "1h"), "too few positives|no positives"),
        (lambda actions: actions.with_columns(pl.col("time") * 1000), (), "time-unit"),
    ],
)
def test_invalid_tables_exit_2_with_one_message_and_write_nothing(
    transform_actions, flags, expected_message, cli, files, tmp_path
):
    transform_actions(build_scenario().actions).write_csv(tmp_path / "log.csv")
    build_scenario().follows.drop("time").write_csv(tmp_path / "follows.csv")
    tables = "--follows", tmp_path / "follows.csv", "--actions", tmp_path / "log.csv"
    horizon_flags = flags or FAST_FLAGS[:2]
    result = cli("-q", "train", *tables, *horizon_flags, *FAST_FLAGS[2:], "--out", tmp_path / "runs/new")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert any(phrase in result.err for phrase in expected_message.split("|"))
    assert "log.csv" in result.err or expected_message == "time-unit"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ((), "give --horizon"),
        (("--horizon", "soon"), "not a duration"),
        (("--horizon", "2d", "--model", "gta"), "there is no model 'gta'"),
        (("--horizon", "2d", "--model", "missing:Net"), "cannot be imported"),
        (("--horizon", "2d", "--model", "json:JSONDecoder"), "not a torch.nn.Module"),
        (("--horizon", "2d", "--epochs", "0"), "--epochs is 0"),
        (("--horizon", "2d", "--split", "item"), "belongs to --protocol paper"),
        (("--horizon", "2d", "--model", "gbdt", "--heads", "3"), "gbdt does not read --heads"),
        (("--horizon", "2d", "--model", "gbdt", "--embedding", "netsfm"), "gbdt does not read --embedding"),
        (("--horizon", "2d", "--model", "gcn", "--heads", "4"), "gcn does not read --heads"),
        (("--horizon", "2d", "--model", "count", "--balanced"), "count does not read --balanced"),
        (("--horizon", "2d", "--ego-size", "9"), "temporal does not read --ego-size"),
        (("--protocol", "paper", "--model", "lr", "--epochs", "3"), "lr does not read --epochs"),
        (("--protocol", "paper", "--horizon", "2d"), "--horizon belongs to --protocol forecast"),
        (("--horizon", "2d", "--device", "cuda:99"), "--device"),
        (("--horizon", "2d", "--threads", "0"), "--threads"),
        (("--horizon", "2d", "--model", "gat", "--embedding", "netsfm"), "--embedding"),
        (("--protocol", "paper", "--model", "gbdt"), "leak"),
    ],
)
def test_invalid_options_exit_2_and_write_nothing(flags, expected_message, cli, files, tmp_path):
    result = cli("train", *files.flags, *flags, "--out", tmp_path / "run")
    assert result.code == 2
    assert expected_message in result.err
    assert not any(tmp_path.iterdir())


def test_job_exceeding_memory_limit_is_rejected_with_an_estimate(cli, files, tmp_path, monkeypatch):
    tables = train_model().read(*build_scenario().tables)
    monkeypatch.setattr("influence.training.job.read_tables", lambda *_, **__: tables)
    monkeypatch.setattr(runtime, "get_memory_limit", lambda: 1e6)
    result = cli("train", *files.flags, *FAST_FLAGS, "--out", tmp_path / "run")
    assert result.code == 2
    assert "GB of memory" in result.err
    assert "--max-instances" in result.err


def test_toml_options_are_recorded_in_the_manifest(cli, tmp_path):
    build_scenario().follows.write_csv(tmp_path / "follows.csv")
    build_scenario().actions.rename({"user": "account"}).write_csv(tmp_path / "log.csv")
    lines = 'follows = "follows.csv"', 'actions = "log.csv"', 'out = "run"', 'horizon = "2d"', "max-instances = 3000"
    (tmp_path / "job.toml").write_text("\n".join([*lines, "seed = 4", "epochs = 9", 'column = { user = "account" }']))
    assert cli("train", "--config", tmp_path / "job.toml", "--epochs", 1).code == 0
    manifest = json.loads((tmp_path / "run/manifest.json").read_text())
    assert (manifest["seed"], manifest["options"]["epochs"], manifest["options"]["max_instances"]) == (4, 1, 3000)
    assert manifest["versions"]["influence"] == influence.__version__
    assert "torch" in manifest["versions"]
    assert manifest["data"]["actions"] == train_model().run.manifest["data"]["actions"]
    for line, expected_message in (("epoks = 1", "try epochs"), ('epochs = "many"', "a whole number"), ("[", "TOML")):
        (tmp_path / "job.toml").write_text("\n".join([*lines, line]))
        assert expected_message in cli("train", "--config", tmp_path / "job.toml").err


def test_explicit_options_override_paper_recipe_defaults():
    options = Options.from_arguments({"recipe": "paper", "epochs": 3})
    assert (options.model, options.embedding, options.optimizer) == ("gat", "deepwalk", "adagrad")
    assert (options.epochs, options.hops, options.undirected) == (3, 0, True)
    model = influence.fit(*build_scenario().tables[:2], recipe="paper", epochs=3, embedding="netmf")
    assert len(model.run.manifest["learning_curve"]) == 3


@pytest.mark.parametrize(("name", "network"), [("gat", "PaperGAT"), ("pscn", "PaperPSCN")])
def test_paper_recipe_uses_fixed_batches_and_saves_the_paper_networks(name, network, tmp_path, monkeypatch):
    batches = []
    train_step = TrainingLoop._train_step

    def record_batch(*arguments):
        batches.append(arguments[3].tolist())
        return train_step(*arguments)

    monkeypatch.setattr(TrainingLoop, "_train_step", record_batch)
    options = {"recipe": "paper", "epochs": 2, "embedding": "netmf", "batch_size": 100}
    model = influence.fit(*build_scenario().tables[:2], model=name, out=tmp_path / "run", **options)
    assert batches[0] == list(range(100))
    assert batches[: len(batches) // 2] * 2 == batches
    loaded = influence.load(tmp_path / "run")
    assert type(loaded.run.main_model.model.network).__name__ == network
    assert loaded.predict(*build_scenario().tables[:2], item="i1").equals(
        model.predict(*build_scenario().tables[:2], item="i1")
    )


def test_word2vec_file_is_loaded_as_embedding(tmp_path):
    rows = [f"u{index} {index} {-index}" for index in range(400)]
    (tmp_path / "own.emb").write_text("\n".join(["400 2", *rows]))
    model = influence.fit(*build_scenario().tables[:2], protocol="paper", model="lr", embedding=tmp_path / "own.emb")
    assert sorted(model.run.input_builder.node_features.embedding[:, 0]) == list(range(400))


def test_fail_under_has_its_own_exit_code(cli, files):
    assert cli("evaluate", files.run, "--fail-under", 0.5).code == 0
    result = cli("evaluate", files.run, "--fail-under", 0.5, "--fail-under", "recall_at_1pct=0.999")
    assert result.code == 3
    assert "recall_at_1pct" in result.err
    assert "AUC" in result.out
    assert cli("evaluate", files.run, "--fail-under", "luck=1").code == 2


def test_fail_over_sets_upper_bounds_on_metrics(cli, files):
    top = train_model().evaluate()["lists"][0]
    satisfied_bounds = ["--fail-over", "calibration=9", "--fail-under", f"caught_at_100={top['caught']}"]
    assert cli("evaluate", files.run, *satisfied_bounds).code == 0
    result = cli("evaluate", files.run, "--fail-over", "promise_at_100=0.01")
    assert result.code == 3
    assert f"promise_at_100 is {round(top['promised'] / top['caught'], 4)}, over 0.01" in result.err


def test_only_runs_with_the_same_test_set_share_a_table(cli, files, tmp_path):
    train_model("count").save(tmp_path / "alike")
    influence.fit(*build_scenario().tables, **FAST_OPTIONS | {"horizon": "1d"}, model="count", out=tmp_path / "other")
    comparable_output, incomparable_output = (
        cli("evaluate", files.run, tmp_path / name).out for name in ("alike", "other")
    )
    assert comparable_output.count("network lift") == 1
    assert "do not compare" not in comparable_output
    assert incomparable_output.count("network lift") == 2
    assert "tested on other horizons" in incomparable_output


def test_evaluation_without_new_actions_is_rejected(cli, files):
    result = cli("evaluate", files.run, *files.flags)
    assert result.code == 2
    assert "newer log" in result.err


@pytest.mark.parametrize(
    ("size", "time", "horizon"),
    [
        ((3000, 30_000, 1), pl.col("time"), "1d"),  # one item
        ((100, 800, 12), pl.col("time"), "2d"),  # a hundred users
        ((300, 3000, 20), pl.from_epoch("time").dt.date(), "1d"),  # whole days
        ((300, 3000, 20), (pl.col("time") - START) // (2 * DAY), 1),  # period numbers with many equal timestamps
    ],
)
def test_small_logs_and_coarse_timestamps_are_supported(size, time, horizon):
    simulation = influence.simulate(*size)
    actions = simulation.actions.with_columns(time=time)
    model = influence.fit(simulation.follows, actions, **FAST_OPTIONS | {"horizon": horizon})
    assert 0.55 < model.evaluate()["auc"] < 0.98
    assert model.predict(simulation.follows, actions, top=5)["probability"].is_between(0, 1, closed="none").sum() == 5


def test_log_with_one_timestamp_is_rejected():
    with pytest.raises(influence.InputError, match="too few positives"):
        influence.fit(build_scenario().follows.drop("time"), build_scenario().actions.with_columns(time=1), horizon=1)


@pytest.mark.parametrize(
    ("limits", "expected_cores"),
    [
        ({"cpu.max": "100000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_core_count_respects_cgroup_cpu_quota(limits, expected_cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in limits.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(runtime, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert runtime.count_usable_cores() == expected_cores


def test_report_formats_unix_times_as_dates(cli, files, tmp_path):
    assert cli("report", files.run, "--out", tmp_path / "report.html").code == 0
    start = datetime.fromisoformat(train_model().evaluate()["period"][0].removesuffix(" UTC"))
    assert f"from {start:%Y-%m-%d %H:%M} UTC to 2024-01-" in (tmp_path / "report.html").read_text()


def test_api_signatures_list_every_option():
    assert get_option_names(Options) < set(inspect.signature(influence.fit).parameters)
    assert get_option_names(DatasetOptions) < set(inspect.signature(influence.prepare).parameters)


def test_an_error_names_keywords_in_python_and_flags_on_the_command_line(cli, files, tmp_path):
    with pytest.raises(influence.InputError, match="`min_active` belongs to `protocol='paper'`"):
        influence.fit(*build_scenario().tables, horizon="2d", min_active=2)
    result = cli("train", *files.flags, "--horizon", "2d", "--min-active", 2, "--out", tmp_path / "run")
    assert "--min-active belongs to --protocol paper" in result.err


def test_no_message_of_the_library_names_a_flag():
    for path in Path(influence.__file__).parent.rglob("*.py"):
        if path.parent.name not in ("cli", "reporting"):  # pages and tables show commands
            assert set(re.findall(r"(?<![-\w])--[a-z][-a-z]+", path.read_text())) <= {"--help"}, path


def test_commands_support_action_types_values_edge_end_times_and_item_attributes(cli, tmp_path):
    simulation_flags = "--browsing", 0.7, "--ratings", 1, "--unfollowing", 0.2, "--pausing", 0.9, "--attributes"
    assert (
        cli(
            "simulate", "--users", 300, "--ties", 3000, "--items", 20, *simulation_flags, "--out", tmp_path / "sim"
        ).code
        == 0
    )
    names = ("follows", "actions", "users", "items")
    tables = [word for name in names for word in (f"--{name}", tmp_path / f"sim/{name}.parquet")]
    train_arguments = "train", *tables, *FAST_FLAGS, "--model", "gbdt", "--out", tmp_path / "run"
    rejected = cli(*train_arguments)
    assert rejected.code == 2
    assert all(word in rejected.err for word in ("adopt", "view", "--action"))
    assert cli(*train_arguments, "--action", "adopt").code == 0
    assert {"activity", "values", "item-attributes"} < influence.load(tmp_path / "run").evaluate()["drivers"].keys()
    assert "give --items" in cli("predict", tmp_path / "run", *tables[:6], "--out", tmp_path / "s.csv").err

    assert cli("predict", tmp_path / "run", *tables, "--reasons", "--out", tmp_path / "s.csv").code == 0
    predictions = pl.read_csv(tmp_path / "s.csv")
    log = pl.read_parquet(tmp_path / "sim/actions.parquet")
    assert set(predictions["time"]) == {log["time"].max()}
    assert set(predictions.join(log, ["user", "item"])["action"]) == {"view"}
    follows = pl.read_parquet(tmp_path / "sim/follows.parquet")
    cited_edges = predictions.join(follows, left_on=["user", "followee"], right_on=["follower", "followee"])
    assert len(cited_edges) > 50
    assert not (cited_edges["end"] <= cited_edges["time"]).any()
