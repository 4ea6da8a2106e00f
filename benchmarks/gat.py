"""One training epoch of the paper's GAT on 8,192 ego networks."""

from pathlib import Path

from benchmarks.ego_peers import Dense, WithDGL, WithPyG
from benchmarks.ego_work import DEFAULT_BATCH, ego_inputs, time_epoch
from influence.models.graph.gat import GAT


def ours(data: Path | None) -> dict[str, float]:
    inputs = ego_inputs(data)
    return time_epoch(GAT(inputs.input_width), inputs, DEFAULT_BATCH)


def dgl(data: Path | None) -> dict[str, float]:
    inputs = ego_inputs(data)
    return time_epoch(WithDGL(inputs.input_width, attention=True), inputs)


def pyg(data: Path | None) -> dict[str, float]:
    inputs = ego_inputs(data)
    return time_epoch(WithPyG(inputs.input_width), inputs)


def dense(data: Path | None) -> dict[str, float]:
    inputs = ego_inputs(data)
    return time_epoch(Dense(GAT(inputs.input_width)), inputs)


CONTENDERS = {"influence": ours, "DGL": dgl, "PyG": pyg, "dense torch": dense}
