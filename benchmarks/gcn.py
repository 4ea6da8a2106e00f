"""One training epoch of the paper's GCN on 8,192 ego networks.

An ego network is a sampled subgraph around the ego, the user whose adoption of an item is predicted. The paper is
DeepInf.

This is a stage of `python -m benchmarks`. Each function in `IMPLEMENTATIONS` takes the directory of the public data
(None for simulated data) and returns its metrics by name.
"""

from pathlib import Path

from benchmarks.ego_peers import DenseNetwork, DGLNetwork
from benchmarks.ego_work import DEFAULT_BATCH_SIZES, create_ego_inputs, time_epoch
from influence.models.graph.gcn import GCN


def measure_influence(data_directory: Path | None) -> dict[str, float]:
    inputs = create_ego_inputs(data_directory)
    return time_epoch(GCN(inputs.input_width), inputs, DEFAULT_BATCH_SIZES)


def measure_dgl(data_directory: Path | None) -> dict[str, float]:
    inputs = create_ego_inputs(data_directory)
    return time_epoch(DGLNetwork(inputs.input_width, attention=False), inputs)


def measure_dense_torch(data_directory: Path | None) -> dict[str, float]:
    inputs = create_ego_inputs(data_directory)
    return time_epoch(DenseNetwork(GCN(inputs.input_width)), inputs)


IMPLEMENTATIONS = {"influence": measure_influence, "DGL": measure_dgl, "dense torch": measure_dense_torch}
