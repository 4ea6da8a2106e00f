"""Repeated options, id arguments, and the correspondence of options and Python keywords."""

import inspect
from pathlib import Path

import polars as pl
import pytest
import typer
from typer.core import TyperOption

import influence
from influence import runtime
from influence.cli import app
from influence.inference.predictor import Predictor
from tests.helpers.scenario import build_scenario, train_model

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def model():
    return train_model("count")


@pytest.fixture
def command_arguments(model, tmp_path, monkeypatch):
    """The run and table arguments of a command, for files in the working directory."""
    monkeypatch.chdir(tmp_path)
    model.save("run")
    arguments = ["run"]
    for name in ("follows", "actions", "users"):
        getattr(build_scenario(), name).write_csv(f"{name}.csv")
        arguments += [f"--{name}", f"{name}.csv"]
    return arguments


@pytest.mark.parametrize("command", COMMANDS)
def test_repeated_single_valued_option_is_an_error(command, cli):
    for option in COMMANDS[command].params:
        if not isinstance(option, TyperOption) or option.multiple or (option.is_flag and not option.secondary_opts):
            continue
        name = option.opts[0]
        arguments = [name, *option.secondary_opts] if option.is_flag else [name, "1", f"{name}=2"]
        result = cli(command, *arguments)
        assert result.code == 2
        assert name in result.err
        assert "given 2 times" in result.err


def test_repeated_column_key_is_an_error(cli, command_arguments):
    columns = ["--column", "user=a", "--column", "USER=b", "--out", "out.csv"]
    for arguments in (["predict", *command_arguments], ["train", *command_arguments[1:]], ["embed", "--follows", "f"]):
        result = cli(*arguments, *columns)
        assert result.code == 2
        assert "both 'a' and 'b'" in result.err


def test_every_exclusion_source_is_applied(cli, model, command_arguments):
    top_pairs = model.predict(*build_scenario().tables, top=6, per_user=1).select("user", "item")
    top_pairs[:3].select("user").write_csv("users_out.csv")
    top_pairs[3:].write_csv("pairs_out.csv")
    exclusions = ["--exclude", "users_out.csv", "--exclude", "pairs_out.csv"]
    assert cli("predict", *command_arguments, *exclusions, "--top", 6, "--per-user", 1, "--out", "list.csv").code == 0
    from_python = model.predict(
        *build_scenario().tables, top=6, per_user=1, exclude=[Path("users_out.csv"), top_pairs[3:]]
    )
    for predictions in (pl.read_csv("list.csv"), from_python):
        assert len(predictions) == 6
        assert predictions.join(top_pairs, ["user", "item"]).is_empty()
    assert "input" in cli("predict", *command_arguments, *exclusions, "--out", "pairs_out.csv").err

    seeds = model.influencers(*build_scenario().tables, top=2).select("user")
    for exclude in ([seeds[:1], seeds[1:]], seeds["user"].to_list()):
        assert model.influencers(*build_scenario().tables, top=2, exclude=exclude).join(seeds, "user").is_empty()


def test_each_exclusion_source_is_validated(model):
    sources = [pl.DataFrame({"user": ["u1", "u2", "u3"]}), pl.DataFrame({"user": ["ann@example.com"]})]
    with pytest.raises(influence.InputError, match="none of the users"):
        model.predict(*build_scenario().tables, top=1, exclude=sources)
    with pytest.raises(influence.InputError, match=r"pathlib\.Path"):
        model.predict(*build_scenario().tables, top=1, exclude=["u1", "optouts.csv"])


@pytest.mark.parametrize(
    "arguments",
    [
        "predict --user eligible.csv --out list.csv",
        "predict --user u1 --item existing_file --out list.csv",
        "adopters --item items.PARQUET",
        "influencers --item items.csv.gz",
        "explain --user eligible.csv --item i1",
    ],
)
def test_unknown_id_that_looks_like_a_file_is_an_error(arguments, cli, command_arguments):
    Path("existing_file").touch()
    result = cli(*arguments.split(), *command_arguments)
    assert result.code == 2
    assert "looks like a file name" in result.err
    assert "--queries" in result.err


def test_known_id_may_name_a_file(model, command_arguments):
    Path("u1").touch()
    assert set(model.predict(*build_scenario().tables, user=["u1", "newcomer"])["user"]) == {"u1", "newcomer"}


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"demo"}))
def test_every_option_is_a_keyword(command):
    name = {"train": "fit", "compile": "compile_kernels"}.get(command, command.replace("-", "_"))
    keywords = set(inspect.signature(getattr(influence.Forecaster, name, None) or getattr(influence, name)).parameters)
    if "options" in keywords:
        keywords |= set(inspect.signature(influence.fit).parameters)
    options = {option.name for option in COMMANDS[command].params if isinstance(option, TyperOption)}
    assert options - {"as_json"} <= keywords


def test_keywords_apply_to_one_call(model, monkeypatch):
    settings = []
    resolve_forecast_time = Predictor.resolve_forecast_time

    def record_settings(predictor: Predictor, *arguments):
        settings.append((runtime.get_thread_count(), predictor.run.main_model.device))
        return resolve_forecast_time(predictor, *arguments)

    monkeypatch.setattr(Predictor, "resolve_forecast_time", record_settings)
    follows, actions, users = build_scenario().tables
    renamed = actions.rename({"user": "account"})
    actual = model.predict(follows, renamed, users, top=3, column={"actions.user": "account"}, threads=3, device="cpu")
    assert actual.equals(model.predict(follows, actions, users, top=3))
    assert settings == [(3, "cpu"), (runtime.get_thread_count(), model.run.main_model.device)]
