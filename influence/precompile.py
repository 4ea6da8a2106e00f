"""Fill the kernel cache, by running every operation on small simulated tables."""

import logging
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from influence import api
from influence.compilation.cache import KernelCache, get_cache_directory
from influence.compilation.dispatcher import loaded_signatures
from influence.data.simulate import DAY, START
from influence.forecaster import Forecaster
from influence.inspection import validate
from influence.models.batch import EgoBatch
from influence.preprocessing.ego import EgoInputs, EgoNetworks
from influence.runtime import use_threads

logger = logging.getLogger("influence")
USER_COUNT = 1200  # with `ITEM_COUNT`, too many pairs for a list to score them all
EDGE_COUNT = 8000
ITEM_COUNT = 150
_TASK_OPTIONS: dict[str, Any] = {"horizon": "2d", "max_instances": 3000}
_PAPER_MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "gcn": {"dim": 4, "epochs": 1},
    "pscn": {"dim": 4, "epochs": 1},
    "lr": {"dim": 4},
    "propagation": {},
}


def compile_kernels(*, threads: int | None = None) -> Path:
    """Compile every kernel into the cache, so that no later call has to, whatever its data.

    Args:
        threads: The number of threads.

    Returns:
        The cache directory: `influence` in `$NUMBA_CACHE_DIR`, or else in `$XDG_CACHE_HOME` or `~/.cache`.

    Raises:
        OSError: If the cache directory is not writable.
    """
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()  # fails before the work, not after it
    logger.info("compiling kernels into %s", directory)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)  # progress and advice would be about the simulated tables
    try:
        with use_threads(threads), tempfile.TemporaryDirectory() as output_directory:
            _run_plain_operations(Path(output_directory))
            _run_optional_input_operations()
            _run_graph_models(Path(output_directory))
    finally:
        logger.setLevel(previous_level)
    for kernel, argument_types in loaded_signatures:
        if isinstance(kernel._cache, KernelCache):
            kernel._cache.require_entry(kernel.overloads[argument_types])
    return directory


def _run_forecasts(model: Forecaster, *tables: Any) -> None:
    """Make each kind of list, and an explanation."""
    top = model.predict(*tables, top=5, reasons=True)
    model.predict(*tables, per_user=2, per_item=5)
    model.explain(*tables, user=top["user"][0], item=top["item"][0])


def _run_appends(model: Forecaster, follows: pl.DataFrame, actions: pl.DataFrame, *attributes: pl.DataFrame) -> None:
    """Append duplicate rows and rows with new ids, then a late action, and forecast from the results."""
    new_actions = actions[-5:].with_columns(user=pl.col("user") + USER_COUNT, item=pl.col("item") + ITEM_COUNT)
    new_edges = follows[-5:].with_columns(follower=pl.col("follower") + USER_COUNT)
    tables = model.read(follows, actions, *attributes)
    tables = tables.append(pl.concat([actions[-5:], new_actions]), pl.concat([follows[-5:], new_edges]))
    model.predict(tables, user=0, top=1)
    tables = tables.append(new_actions.with_columns(pl.col("time") - DAY))  # updates the indexes that `predict` built
    model.predict(tables, user=0, top=1)
    model.adopters(tables, item=0)


def _run_plain_operations(output_directory: Path) -> None:
    """Run the default model's commands on tables with only the required columns."""
    simulation = api.simulate(USER_COUNT, EDGE_COUNT, ITEM_COUNT)
    tables = simulation.follows, simulation.actions
    validate(*tables)
    model = api.fit(*tables, epochs=1, **_TASK_OPTIONS)
    _run_forecasts(model, *tables)
    _run_appends(model, *tables)
    model.adopters(*tables, if_adopted=model.predict(*tables, top=1).select("user", "item"))
    model.influencers(*tables, top=2)
    model.influencers(*tables, top=2, together=True)
    api.report(model, *tables, out=output_directory / "report.html")
    api.shuffle_test(*tables, horizon="2d")
    simulation.probability([0], [0], [START + DAY], DAY)
    simulation.extra_adopters([0], 0, START + DAY, DAY, continuations=2)


def _run_graph_models(output_directory: Path) -> None:
    """Train every other model that has kernels of its own, under both protocols."""
    simulation = api.simulate(400, 4000, 24)
    tables = simulation.follows, simulation.actions
    _run_embeddings(simulation.follows)
    dataset = output_directory / "dataset"
    api.prepare(*tables, out=dataset, dim=4, **_TASK_OPTIONS)
    api.fit(dataset=dataset, model="gat", ego_size=8, epochs=1)
    for name, options in _PAPER_MODEL_OPTIONS.items():
        api.fit(*tables, model=name, protocol="paper", **options)
    # A custom torch model reads `EgoBatch.x`, which the built-in networks do not.
    inputs = EgoInputs(EgoNetworks.allocate_empty(1, 4), np.zeros((1, 2)), np.zeros((1, 2)))
    _ = EgoBatch(inputs, np.zeros(1, np.int64)).x


def _run_embeddings(follows: pl.DataFrame) -> None:
    """Embed with each method, and add users to saved vectors."""
    small_graph = follows.filter(pl.max_horizontal("follower", "followee") < 100).with_columns(
        weight=pl.col("follower") + 1
    )
    api.embed(follows, embedding=api.embed(small_graph, method="netmf", dim=4))
    api.embed(small_graph, dim=4)
    if find_spec("gensim"):
        api.embed(small_graph, method="deepwalk", dim=4)


def _run_optional_input_operations() -> None:
    """Train and predict with repeats, action types, values, attributes of each type and dated edges."""
    simulation = api.simulate(
        USER_COUNT, EDGE_COUNT, ITEM_COUNT, repeats=0.3, browsing=0.5, ratings=0.5, unfollowing=0.1, pausing=0.5,
        persuasion=0.5, attributes=True,
    )  # fmt: skip
    assert simulation.users is not None and simulation.items is not None
    rng = np.random.default_rng(0)

    def add_attributes(table: pl.DataFrame) -> pl.DataFrame:
        topics = rng.integers(4, size=len(table))
        return table.with_columns(
            topic=pl.Series([f"topic{topic}" for topic in topics]),
            tags=pl.Series([[f"tag{topic}", "tag"] for topic in topics], dtype=pl.List(pl.String)),
            vector=pl.Series(rng.normal(size=(len(table), 4)).tolist()),
        )

    follows = simulation.follows.with_columns(
        weight=rng.integers(1, 4, len(simulation.follows)),
        relation=rng.choice(["friend", "fan"], len(simulation.follows)),
    )
    tables = follows, simulation.actions, add_attributes(simulation.users), add_attributes(simulation.items)
    model = api.fit(*tables, action="adopt", repeats=True, epochs=1, **_TASK_OPTIONS)
    _run_forecasts(model, *tables)
    _run_appends(model, *tables)
