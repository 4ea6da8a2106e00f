"""`reproduce` runs the DeepInf paper's studies and writes their result tables; tested on small simulated data."""

import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

import influence
from influence.cli import main
from influence.data.simulate import simulate
from influence.errors import InputError
from influence.experiments import dataset_study
from influence.experiments.reproduce import run_reproduction
from influence.experiments.studies import STUDIES
from influence.preprocessing import netmf, node_features
from influence.reporting.comparison import ResultRow, ResultTable
from influence.tasks.instances import Split

ROOT = Path(__file__).parents[2]
EXAMPLE_MODEL = "examples.my_model:NeighbourMean"
TASK_OPTIONS = {"min_active": 2, "dim": 8}
TRAINING_OPTIONS = {"epochs": 1, "batch_size": 128}
SMALL_OPTIONS = TASK_OPTIONS | TRAINING_OPTIONS | {"ego_size": 16}


def write_tables(directory, seed=0):
    directory.mkdir(exist_ok=True)
    simulate(300, 2500, 25, seed=seed).write(directory)
    return directory


def prepare_dataset(table_directory, output_directory, **options):
    influence.prepare(
        table_directory / "follows.parquet", table_directory / "actions.parquet", out=output_directory, **options
    )
    return output_directory


def read_results(output_directory):
    return [json.loads(path.read_text()) for path in sorted((output_directory / "results").glob("*.json"))]


def run_small_reproduction(
    datasets, output_directory, studies=("instance-norm",), arguments=SMALL_OPTIONS, **overrides
):
    return run_reproduction(
        datasets, output_directory, studies=studies, arguments=arguments, **{"seeds": 1} | overrides
    )


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("data") / "toy")


@pytest.fixture(scope="module")
def reproduction(table_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("tables")
    return output_directory, run_reproduction(
        [table_directory],
        output_directory,
        models=[EXAMPLE_MODEL],
        quick=True,
        arguments=SMALL_OPTIONS | {"split": None},
    )


@pytest.fixture
def trained_options(monkeypatch):
    """Record the options of every run that the test trains."""
    calls = []
    train_run = dataset_study.Fitter.train_run

    def record_and_train(fitter, options):
        calls.append(options)
        return train_run(fitter, options)

    monkeypatch.setattr(dataset_study.Fitter, "train_run", record_and_train)
    return calls


def test_every_study_is_written_in_every_format(reproduction):
    output_directory, main_table = reproduction
    assert main_table == (output_directory / "models.md").read_text()
    assert "Quick preset" in main_table
    for study in STUDIES:
        assert (output_directory / f"{study.name}.png").read_bytes().startswith(b"\x89PNG")
        assert (output_directory / f"{study.name}.md").read_text() in (output_directory / "tables.md").read_text()
        row_count = len(pl.read_csv(output_directory / f"{study.name}.csv"))
        assert row_count >= 2
        assert (output_directory / f"{study.name}.tex").read_text().count("\ntoy & ") == row_count
    assert pl.read_csv(output_directory / "models.csv")["model"].to_list() == [
        *("memory", "count", "LR", "SVM", "PSCN", "GCN", "GAT"),
        EXAMPLE_MODEL,
    ]
    assert "Left out for toy (netmf, deepwalk): the quick preset" in (output_directory / "embedding.md").read_text()


def test_every_studied_option_changes_auc(reproduction):
    for study in STUDIES[1:]:
        assert pl.read_csv(reproduction[0] / f"{study.name}.csv")["AUC"].n_unique() == 2, study.name


def test_result_row_matches_fit_on_same_split(reproduction, table_directory):
    output_directory = reproduction[0]
    tables = (table_directory / "follows.parquet", table_directory / "actions.parquet")
    example_results = [
        result for result in read_results(output_directory) if result["identity"]["options"]["model"] == EXAMPLE_MODEL
    ]
    auc = {result["identity"]["options"]["seed"]: result["figures"]["auc"] for result in example_results}
    reference = influence.fit(*tables, protocol="paper", model=EXAMPLE_MODEL, **SMALL_OPTIONS).run
    assert auc[0] == pytest.approx(reference.evaluation["auc"], abs=1e-3)
    assert auc[0] != auc[1]
    assert all(result["identity"]["data"] == reference.manifest["data"] for result in example_results)
    row = pl.read_csv(output_directory / "models.csv").row(-1, named=True)
    assert (row["AUC"], row["AUC sd"]) == pytest.approx((statistics.mean(auc.values()), statistics.stdev(auc.values())))


def test_memory_baseline_and_statistics_match_direct_computation(reproduction, table_directory):
    instances = dataset_study.open_dataset(table_directory, TASK_OPTIONS).instances
    train, test = (instances.take(instances.split == split) for split in (Split.TRAIN, Split.TEST))
    rate = {user: train.label[train.user == user].mean() for user in set(train.user)}
    score = [rate.get(user, train.label.mean()) for user in test.user]
    assert pl.read_csv(reproduction[0] / "models.csv")["AUC"][0] == pytest.approx(roc_auc_score(test.label, score))
    statistics_row = pl.read_csv(reproduction[0] / "statistics.csv").row(0, named=True)
    assert statistics_row["share with an ego seen in training"] == pytest.approx(
        np.mean([user in rate for user in test.user])
    )
    assert statistics_row["adoptions"] == len(
        pl.read_parquet(table_directory / "actions.parquet").unique(["user", "item"])
    )


def test_reproduction_resumes_and_reuses_cached_stages(
    reproduction, table_directory, tmp_path, trained_options, monkeypatch
):
    output_directory = shutil.copytree(reproduction[0], tmp_path / "out")
    assert (
        len(read_results(output_directory)) == 2 + 2 * 6 + 2 * 7
    )  # two baselines; six models; one new row in each other study
    assert len(list((output_directory / "stages").iterdir())) == 1
    deleted_result = next(
        path for path in (output_directory / "results").iterdir() if '"model": "svm"' in path.read_text()
    )
    deleted_result.unlink()
    monkeypatch.setattr(node_features, "embed", None)
    resumed_table = run_reproduction(
        [table_directory],
        output_directory,
        models=[EXAMPLE_MODEL],
        quick=True,
        studies=["models", "heads"],
        arguments=SMALL_OPTIONS,
    )
    assert resumed_table == reproduction[1]
    assert [options.model for options in trained_options] == ["svm"]


def test_changed_data_or_split_is_rejected(tmp_path):
    directory = write_tables(tmp_path / "toy")
    output_directory = tmp_path / "out"
    before = run_small_reproduction([directory], output_directory)
    with pytest.raises(InputError, match="instances or split have changed"):
        run_small_reproduction([directory], output_directory, arguments=SMALL_OPTIONS | {"split": "user"})
    first_result, second_result = (output_directory / "results").iterdir()
    shutil.copy(first_result, second_result)
    with pytest.raises(InputError, match="other data, split or options"):
        run_small_reproduction([directory], output_directory)
    with pytest.raises(InputError, match="follows have changed"):
        run_small_reproduction([write_tables(directory, seed=1)], output_directory)
    assert (output_directory / "instance-norm.md").read_text() == before


def test_unrelated_and_edited_files_are_preserved(reproduction, table_directory, tmp_path, trained_options):
    (tmp_path / "tables.md").write_text("mine")
    with pytest.raises(InputError, match="not an influence reproduction"):
        run_small_reproduction([table_directory], tmp_path)
    output_directory = shutil.copytree(reproduction[0], tmp_path / "out")
    for name in ("notes.txt", "models.tex"):
        (output_directory / name).write_text("mine")
    with pytest.raises(InputError, match=r"models\.tex is not as reproduce wrote it"):
        run_small_reproduction([table_directory], output_directory, ["models"])
    run_small_reproduction([table_directory], output_directory)
    assert {
        path.read_text()
        for path in (tmp_path / "tables.md", output_directory / "notes.txt", output_directory / "models.tex")
    } == {"mine"}
    assert not trained_options


def test_deepinf_directory_reports_unsupported_studies(table_directory, tmp_path):
    directory = prepare_dataset(
        table_directory, tmp_path / "theirs", format="deepinf", protocol="paper", ego_size=16, **TASK_OPTIONS
    )
    table = run_small_reproduction(
        [directory], tmp_path / "out", ["models", "embedding", "restart"], TRAINING_OPTIONS, models=["ica"]
    )
    assert "--split position" in table
    assert "Left out for theirs (ica): ica reads the whole graph" in table
    assert pl.read_csv(tmp_path / "out/embedding.csv")["embedding"].to_list() == ["deepwalk", "none"]
    assert "no graph to draw others from" in (tmp_path / "out/restart.md").read_text()


def test_unavailable_embedding_is_skipped(table_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(netmf, "MAX_USERS", 10)
    for name in ("gensim", "gensim.models"):
        monkeypatch.setitem(sys.modules, name, None)
    table = run_small_reproduction([table_directory], tmp_path / "out", ["embedding"])
    assert "(netmf): netmf builds a dense matrix" in table
    assert "(deepwalk): " in table
    assert pl.read_csv(tmp_path / "out/embedding.csv")["embedding"].to_list() == ["netsmf", "none"]
    with pytest.raises(InputError, match="dense matrix"):
        run_small_reproduction([table_directory], tmp_path / "out", arguments=SMALL_OPTIONS | {"embedding": "netmf"})


def test_prepared_and_converted_directories_give_same_metrics(table_directory, tmp_path):
    prepared = prepare_dataset(table_directory, tmp_path / "a/toy", protocol="paper", **TASK_OPTIONS)
    converted = tmp_path / "b/toy"
    shutil.copytree(table_directory, converted)
    (converted / "actions.parquet").rename(converted / "votes.parquet")
    (converted / "paper.toml").write_text('actions = "votes.parquet"\nprotocol = "paper"\nmin_active = 2\ndim = 8\n')
    run_small_reproduction([prepared, converted], tmp_path / "out", arguments=TRAINING_OPTIONS)
    table = pl.read_csv(tmp_path / "out/instance-norm.csv")
    assert table["data set"].to_list() == [str(prepared)] * 2 + [str(converted)] * 2
    assert table["AUC"][:2].to_list() == pytest.approx(table["AUC"][2:].to_list(), abs=1e-3)


def test_edited_model_is_retrained(table_directory, tmp_path, trained_options, monkeypatch):
    source = Path(shutil.copy(ROOT / "examples/my_model.py", tmp_path / "edited_model.py"))
    monkeypatch.syspath_prepend(tmp_path)
    run_small_reproduction([table_directory], tmp_path / "out", ["models"], models=["edited_model:NeighbourMean"])
    trained_options.clear()
    source.write_text(source.read_text().replace("32", "16"))
    del sys.modules["edited_model"]
    run_small_reproduction([table_directory], tmp_path / "out", ["models"], models=["edited_model:NeighbourMean"])
    assert [options.model for options in trained_options] == ["edited_model:NeighbourMean"]


def test_invalid_input_writes_nothing(table_directory, tmp_path):
    forecast = prepare_dataset(table_directory, tmp_path / "forecast", horizon="2d", max_instances=1000, dim=8)
    empty_directory = tmp_path / "empty"
    empty_directory.mkdir()
    for message, datasets, overrides in [
        ("prepared for forecast", [forecast], {"arguments": {}}),
        ("drop `protocol`", [table_directory], {"arguments": {"protocol": "forecast"}}),
        ("has no follows table", [empty_directory], {}),
        ("is inside the input", [tmp_path], {}),
        ("is not a directory", [tmp_path / "absent"], {}),
        ("given twice", [table_directory, table_directory], {}),
        ("no study 'head'", [table_directory], {"studies": ["head"]}),
        ("no model 'gta'", [table_directory], {"studies": [], "models": ["gta"]}),
        ("would leak", [table_directory], {"studies": [], "models": ["temporal"]}),
        ("ask for that study too", [table_directory], {"models": ["ica"]}),
        ("`seeds` is 0", [table_directory], {"seeds": 0}),
    ]:
        with pytest.raises(InputError, match=message):
            run_small_reproduction(datasets, tmp_path / "out", **overrides)
    assert not (tmp_path / "out").exists()


def test_names_are_escaped_in_every_format():
    metrics = dict.fromkeys(dataset_study.METRIC_LABELS, 0.5)
    table = ResultTable.from_results("Title", "model", [ResultRow("=1+1", "<script>a_b|c%", [metrics])], ["50% of <b>"])
    assert "&lt;script&gt;a\\_b\\|c%" in table.to_markdown()
    assert "<" not in table.to_markdown()
    assert r"\textless{}script\textgreater{}a\_b\textbar{}c\%" in table.to_latex()
    assert r"50\% of" in table.to_latex()
    assert table.to_csv().splitlines()[1].startswith(b"'=1+1,")


def test_example_model_learns_through_train_command(table_directory, tmp_path):
    tables = ["--follows", table_directory / "follows.parquet", "--actions", table_directory / "actions.parquet"]
    options = [
        "--protocol",
        "paper",
        "--min-active",
        1,
        "--epochs",
        4,
        "--model",
        EXAMPLE_MODEL,
        "--out",
        tmp_path / "run",
    ]
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, ["train", *tables, *options])))
    assert exit_info.value.code == 0
    assert influence.load(tmp_path / "run").evaluate()["auc"] > 0.6


def test_two_workers_split_runs_evenly(reproduction, table_directory, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys\nfrom influence.experiments.reproduce import run_reproduction\n"
        f"print(run_reproduction(sys.argv[1:2], sys.argv[2], studies=['instance-norm'], seeds=2, "
        f"arguments={SMALL_OPTIONS}), end='')"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    output_directory = tmp_path / "out"
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, table_directory, output_directory]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count((output_directory / "instance-norm.md").read_text()) == 1
    assert sorted(result["worker"] for result in read_results(output_directory)) == [0, 0, 1, 1]
    distributed, reference = (
        pl.read_csv(directory / "instance-norm.csv")["AUC"].to_list()
        for directory in (output_directory, reproduction[0])
    )
    assert distributed == pytest.approx(reference, abs=2e-3)


def test_classifiers_read_the_features_of_lr_and_only_named_ones_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("influence.experiments.studies.STUDIES", (replace(STUDIES[0], values=("lr",)),))
    tables = write_tables(tmp_path / "tables")
    name = "examples.my_classifier:create_classifier"

    def reproduce_aucs(classifier):
        markdown = run_small_reproduction([tables], tmp_path / "out", ["models"], models=[name, classifier])
        assert "same features as LR and SVM" in markdown
        return {run["identity"]["options"]["model"]: run["figures"]["auc"] for run in read_results(tmp_path / "out")}

    first = reproduce_aucs(DecisionTreeClassifier(max_depth=1))
    second = reproduce_aucs(DecisionTreeClassifier(max_depth=4))
    assert first[name] == second[name] == pytest.approx(first["lr"], abs=0.02)
    assert first["DecisionTreeClassifier"] != second["DecisionTreeClassifier"]
