"""The `demo` command: train several models on simulated data, and list the most probable next adoptions."""

import logging
from pathlib import Path

import polars as pl

from influence.data.reading import read_tables
from influence.data.simulate import simulate
from influence.distributed import SINGLE_PROCESS
from influence.forecaster import Forecaster
from influence.io.paths import resolve_output_path
from influence.io.sealed_directory import validate_output_directory
from influence.options import Options
from influence.persistence.formats import RUN_FILE_NAMES, RUN_KIND
from influence.runtime import use_threads
from influence.tasks.registry import build_task
from influence.training.fitting import Fitter

logger = logging.getLogger("influence")
USER_COUNT = 3000
EDGE_COUNT = 30_000
ITEM_COUNT = 100
MODEL_NAMES = ("temporal", "gat", "gcn", "pscn", "count")


def run_demo(
    out: Path | None = None, device: str = "auto", threads: int | None = None
) -> tuple[list[Forecaster], pl.DataFrame]:
    """Return a model for each of `MODEL_NAMES`, and the first one's top list. That model is saved to `out`."""
    if out is not None:
        out = resolve_output_path(out)
        validate_output_directory(out, RUN_KIND, RUN_FILE_NAMES)
    with use_threads(threads):
        logger.info("the first run on a machine also compiles its kernels")
        simulation = simulate(USER_COUNT, EDGE_COUNT, ITEM_COUNT)
        tables = read_tables(simulation.follows, simulation.actions)
        options = Options.from_arguments({"horizon": "1d", "max_instances": 30_000, "epochs": 6})
        fitter = Fitter(build_task(tables, options), SINGLE_PROCESS.resolve_device(device))
        models = []
        for name in MODEL_NAMES:
            is_default = name == MODEL_NAMES[0]  # The others are only compared, so they skip the refit and the lists.
            run = fitter.train_run(options.apply_overrides({"model": name}), refit=is_default, with_lists=is_default)
            models.append(Forecaster(run))
        if out is not None:
            models[0].save(out)
        return models, models[0].predict(tables, top=5, per_user=1)
