"""Record the kernel signatures of a default `predict`, for cold starts: `python -m benchmarks.predict_signatures`."""

import json
import tempfile
from pathlib import Path

import influence
from benchmarks.processes import run_cli
from influence.compilation.dispatcher import loaded_signatures
from influence.compilation.signatures import SIGNATURES_PATH, get_import_name, serialize_type


def main(directory: Path) -> None:
    tables = directory / "tables/follows.parquet", directory / "tables/actions.parquet"
    # Other processes prepare the inputs, so that this one loads no kernel before `predict`.
    run_cli("simulate", "--users", 1000, "--ties", 10_000, "--items", 40, "--out", directory / "tables")
    training_flags = "--horizon", "1d", "--max-instances", 5000, "--epochs", 1
    run_cli("train", "--follows", tables[0], "--actions", tables[1], *training_flags, "--out", directory / "run")
    influence.load(directory / "run").predict(*tables, top=100)
    lines = [
        json.dumps([get_import_name(kernel), list(map(serialize_type, argument_types))], separators=(",", ":"))
        for kernel, argument_types in loaded_signatures
    ]
    SIGNATURES_PATH.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
