"""Time `gat` on a CUDA GPU: `python -m benchmarks.gpu [--data DIR] [epochs] [train]`.

`epochs` compares the training loop with PyTorch Geometric at the batch sizes that `train` chooses. `train` compares
whole commands on the GPU and on the CPU. DIR holds the android tables; without it the data are simulated.

An ego network is a sampled subgraph around the ego, the user whose adoption of an item is predicted.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.ego_peers import PyGNetwork
from benchmarks.ego_work import sample_exposed_queries
from benchmarks.processes import describe_hardware, run_cli
from influence.models.base import Examples, TrainingDefaults
from influence.models.batch import EdgeIndex, EgoBatch
from influence.models.cuda import OPT_IN_VARIABLE
from influence.models.graph.ego_model import EMBEDDING_DROPOUT, EMBEDDING_SCALE, choose_batch_size
from influence.models.graph.gat import GAT
from influence.options import Options
from influence.preprocessing.context import COLUMNS
from influence.preprocessing.ego import EgoInputs, InputTransform, sample_ego_networks
from influence.training.checkpoints import CheckpointStore
from influence.training.trainer import TrainingLoop

DEVICE = "cuda:0"
INSTANCE_COUNTS = (25_600, 102_400, 204_800)  # batches of 256, 1,024 and 2,048
EPOCH_COUNT = 4  # the first is a warm-up


def create_examples(data_directory: Path | None, instance_count: int) -> Examples[EgoInputs]:
    """Sample ego networks of 50 users. The 93 input columns of `forecast` and the labels are random."""
    tables, queries = sample_exposed_queries(data_directory, instance_count)
    egos = sample_ego_networks(tables.graph, tables.log, tables.users.keys, tables.items.keys, queries)
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((len(tables.users), 64), np.float32)
    features = rng.standard_normal((len(tables.users), 8), np.float32)
    context = rng.integers(-32, 32, (*egos.nodes.shape, len(COLUMNS)), np.int8)
    input_transform = InputTransform(0.0, 1 / 32, EMBEDDING_SCALE, EMBEDDING_DROPOUT)
    label = (rng.random(instance_count) < 0.25).astype(np.float32)
    inputs = EgoInputs(egos, embedding, features, context, input_transform=input_transform)
    return Examples(inputs, label, np.ones_like(label), np.zeros_like(label))


def time_call(function: Callable[[], Any]) -> float:
    """Return the seconds that `function` and the GPU work that it queues take."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_trainer(examples: Examples[EgoInputs], batch_size: int) -> float:
    """Return the median epoch of the loop that `train` runs, with shuffling, batch building and weight averaging."""
    durations = []

    class TimedLoop(TrainingLoop):
        def _train_epoch(self, *arguments: Any) -> None:
            durations.append(time_call(partial(super()._train_epoch, *arguments)))

    defaults = TrainingDefaults(batch_size, learning_rate=5e-3, weight_decay=0.01, capturable=True)
    loop = TimedLoop(Options(model="gat"), "gat", CheckpointStore())
    batches = partial(EgoBatch, device=DEVICE)
    loop.fit_network(lambda: GAT(examples.inputs.input_width).to(DEVICE), batches, defaults, examples, EPOCH_COUNT)
    return statistics.median(durations[1:])


def time_pyg(examples: Examples[EgoInputs], batch_size: int, precollated: bool) -> float:
    """Return PyG's median epoch with fused AdamW, all data on the GPU and no read of the loss.

    If `precollated`, the batches are built before timing, which no shuffling trainer can do.
    """
    network = PyGNetwork(examples.inputs.input_width).to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), 5e-3, fused=True)
    order = np.random.default_rng(0).permutation(len(examples.label))
    batch_rows = np.split(order, len(order) // batch_size)
    labels = [torch.tensor(examples.label[rows], device=DEVICE) for rows in batch_rows]

    def collate_batch(rows: np.ndarray) -> EdgeIndex:
        return EgoBatch(examples.inputs, rows, device=DEVICE).to_edge_index(self_loops=True)

    graphs = [collate_batch(rows) for rows in batch_rows] if precollated else []

    def train_epoch() -> None:
        for graph, label in zip(graphs or map(collate_batch, batch_rows), labels, strict=True):
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(network.score_graph(graph), label).backward()
            optimizer.step()

    durations = [time_call(train_epoch) for _ in range(EPOCH_COUNT)]
    return statistics.median(durations[1:])


def compare_epochs(data_directory: Path | None) -> None:
    """Print instances per second, and each implementation's time over ours."""
    implementations = {
        "influence": time_trainer,
        "PyG": partial(time_pyg, precollated=False),
        "PyG, precollated": partial(time_pyg, precollated=True),
    }
    for instance_count in INSTANCE_COUNTS:
        examples = create_examples(data_directory, instance_count)
        batch_size = choose_batch_size(instance_count, DEVICE)
        durations = {name: time_epoch(examples, batch_size) for name, time_epoch in implementations.items()}
        for name, seconds in durations.items():
            ratio = seconds / durations["influence"]
            print(f"batch {batch_size:<6}{name:<18}{instance_count / seconds:12,.0f} instances/s {ratio:6.1f}x")


def compare_commands(data_directory: Path | None) -> None:
    """Print the time and test AUC of `train --model gat` by device and thread count, after a warm-up on each device."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if data_directory is None:
            run_cli(
                "simulate",
                "--users",
                45_000,
                "--ties",
                1_250_000,
                "--items",
                500,
                "--out",
                f"{temporary_directory}/tables",
            )
            tables = [f"--{name}={temporary_directory}/tables/{name}.parquet" for name in ("follows", "actions")]
            task = ["--horizon=1d"]
        else:
            tables = [f"--{name}={data_directory}/android/{name}.csv.gz" for name in ("follows", "actions")]
            task = ["--horizon=30d", "--undirected"]
        command = ["train", *tables, *task, "--model=gat", f"--out={temporary_directory}/run"]
        for device in ("cpu", "cuda"):
            run_cli(*command, f"--device={device}", "--max-instances=20000", "--epochs=1")
        for flags in (["--device=cpu", "--threads=4"], ["--device=cuda", "--threads=4"], ["--device=cuda"]):
            seconds = run_cli(*command, *flags).seconds
            metrics = json.loads(run_cli("evaluate", f"{temporary_directory}/run", "--json").output)
            print(f"train {' '.join(flags):<28}{seconds:7.1f} s  AUC {metrics['auc']:.4f}", flush=True)


if __name__ == "__main__":
    comparisons = {"epochs": compare_epochs, "train": compare_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparisons", nargs="+", choices=comparisons)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    os.environ[OPT_IN_VARIABLE] = "1"
    print(f"{torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}; {describe_hardware()}", flush=True)
    for comparison in arguments.comparisons:
        comparisons[comparison](arguments.data)
