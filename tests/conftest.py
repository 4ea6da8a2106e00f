"""Small simulated tables, models trained on them once, and the CLI run in this process."""

import os
import signal
from types import SimpleNamespace

import pytest

from influence.cli import main
from tests.helpers.scenario import build_scenario, train_model


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The directory of the CSV tables (`folder`), the CLI `flags` that name them, and the default model's `run`."""
    directory = tmp_path_factory.mktemp("scenario")
    flags = []
    for name in ("follows", "actions", "users"):
        getattr(build_scenario(), name).write_csv(directory / f"{name}.csv")
        flags += [f"--{name}", str(directory / f"{name}.csv")]
    train_model().save(directory / "run")
    return SimpleNamespace(folder=directory, flags=flags, run=directory / "run")


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process and returns its exit `code`, stdout (`out`) and stderr (`err`)."""

    def run_command(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        environment = dict(os.environ)
        with pytest.raises(SystemExit) as exit_info:
            main([str(word) for word in arguments])
        signal.signal(signal.SIGTERM, handler)
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)
        captured = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code, out=captured.out, err=captured.err)

    return run_command
