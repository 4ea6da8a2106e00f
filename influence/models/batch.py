"""`EgoBatch`: the input of every graph neural network, including user-defined ones.

An ego network is a sampled subgraph around the user to be scored (the ego), stored in a fixed number of slots and
padded if smaller. A node is active if it has adopted the item. Shapes: B instances, S slots, D embedding dimensions,
C context columns (a node's history at the forecast time) and F vertex features.
"""

import os
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from influence.errors import ResourceError
from influence.kernels import kernel
from influence.models.kernels.ego_graph import EPSILON, EgoBatchArrays, fill_node_inputs
from influence.preprocessing.ego import EgoInputs, EgoNetworks
from influence.runtime import run_in_parallel


def import_dgl() -> Any:
    """Return the `dgl` package, or raise `ResourceError` with the installation command."""
    os.environ.setdefault("DGLBACKEND", "pytorch")  # otherwise DGL prints to stdout and writes to the home directory
    try:
        import dgl
        import dgl.nn
    except ImportError as error:
        raise ResourceError(f'this model needs DGL ({error}): install it with pip install ".[dgl]"') from None
    return dgl


def dgl_supports(device: str | torch.device) -> bool:
    """Return whether the installed DGL build runs on `device`. The wheels on PyPI have no CUDA support."""
    return torch.device(device).type == "cpu" or bool(import_dgl().ndarray.gpu(0).exist)


class EdgeIndex(NamedTuple):
    """A batch as one graph of its M real nodes, laid out as PyTorch Geometric expects."""

    x: torch.Tensor  # float32 [M, 2 + D + C + F]
    edge_index: torch.Tensor  # int64 [2, E]: senders, then receivers; every edge appears in both directions
    ego: torch.Tensor  # int64 [B], each instance's ego among the nodes
    instance: torch.Tensor  # int64 [M], each node's instance, ascending


class EgoBatch:
    """B ego networks of S slots, with the ego in the last slot. Each tensor is built when it is first read.

    On a GPU the compact arrays and tables of `inputs` are uploaded once, and every batch is built there.
    """

    def __init__(
        self, inputs: EgoInputs, rows: np.ndarray, instance_norm: bool = True, device: str | torch.device = "cpu"
    ) -> None:
        self.inputs = inputs
        self.rows = np.ascontiguousarray(rows, np.int64)
        self.instance_norm = instance_norm
        self.device = torch.device(device)
        if len(self.rows) and not 0 <= self.rows.min() <= self.rows.max() < len(inputs):  # kernels check no bounds
            raise IndexError(f"rows must be from 0 to {len(inputs) - 1}")

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray | slice) -> "EgoBatch":
        """Return the batch of the instances at `rows` of this one."""
        return type(self)(self.inputs, self.rows[rows], self.instance_norm, self.device)

    @property
    def compiled(self) -> bool:
        """Whether compiled kernels build and read this batch; otherwise torch operations do."""
        return self.device.type == "cpu"

    @cached_property
    def egos(self) -> EgoNetworks:
        """These instances as compact numpy arrays."""
        return self.inputs.egos.take(self.rows)

    @cached_property
    def x(self) -> torch.Tensor:
        """float32 [B, S, 2 + D + C + F]: the active and ego flags, the embedding, the context, the vertex features.

        Padding is all zeros. With `instance_norm`, each embedding column becomes (e - mean) / sqrt(variance + 1e-5),
        both taken over the instance's real nodes.
        """
        if self.compiled:
            x = torch.empty(len(self), self.inputs.egos.nodes.shape[1], self.inputs.input_width, dtype=torch.float32)
            run_in_parallel(
                _fill_batch_inputs, len(self), self.source, x.numpy(), min_chunk_size=256, chunks_per_thread=1
            )
            return x
        nodes = self._gather_rows("nodes").long()
        real = self.mask[..., None].float()  # [B, S, 1]
        embedding = self.resident["embedding"][nodes]
        features = self.resident["features"][nodes]
        if self.instance_norm:
            count = real.sum(1, keepdim=True)
            embedding = (embedding - embedding.sum(1, keepdim=True) / count) * real
            embedding = embedding * (embedding.square().sum(1, keepdim=True) / count + EPSILON).rsqrt()
        ego = torch.zeros_like(real)
        ego[:, -1] = 1
        context = self._gather_rows("context").float()
        if context.shape[-1]:
            mean, scale = self.resident["context_scales"]
            context = (context - mean) * scale * real
        embedding = embedding * self.device_gain[:, None, None]
        return torch.cat([self._gather_rows("active")[..., None] * real, ego, embedding, context, features], -1)

    @property
    def source(self) -> EgoBatchArrays:
        """These instances as kernels read them."""
        inputs = self.inputs
        tables = inputs.context, self._context_scales, inputs.embedding, inputs.features
        return EgoBatchArrays(self.rows, *inputs.egos, *tables, self.instance_norm, self._gain)

    @cached_property
    def _gain(self) -> np.ndarray:
        """As `device_gain`, for the CPU kernels."""
        transform = self.inputs.input_transform
        gain = np.full(len(self), transform.embedding_scale, np.float32)
        if transform.embedding_dropout:
            gain *= torch.rand(len(self), dtype=torch.float32).numpy() >= transform.embedding_dropout
        return gain

    @cached_property
    def device_gain(self) -> torch.Tensor:
        """float32 [B] on the device: the factor of each instance's embedding, which is 0 where it is dropped."""
        transform = self.inputs.input_transform
        gain = torch.full((len(self),), transform.embedding_scale, dtype=torch.float32, device=self.device)
        if transform.embedding_dropout:
            gain *= torch.rand_like(gain) >= transform.embedding_dropout
        return gain

    @property
    def _context_scales(self) -> np.ndarray:
        scales = np.empty((2, self.inputs.context.shape[2]), np.float32)
        scales[0] = self.inputs.input_transform.context_mean
        scales[1] = self.inputs.input_transform.context_scale
        return scales

    @cached_property
    def adjacency(self) -> torch.Tensor:
        """float32 [B, S, S]: 1 where two slots share an edge. Symmetric, with no self-loops."""
        if self.compiled:
            return torch.from_numpy(self.egos.to_dense_adjacency()).float()
        packed_bytes = self._gather_rows("adjacency")  # [B, S, 8 * words]
        bits = packed_bytes[..., None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        return bits.flatten(2)[..., : packed_bytes.shape[1]].float()

    @cached_property
    def mask(self) -> torch.Tensor:
        """bool [B, S]: true for real nodes, false for padding."""
        if self.compiled:
            return torch.from_numpy(self.egos.get_node_mask())
        mask = self._gather_rows("nodes") >= 0
        mask[:, -1].fill_(True)
        return mask

    def to_edge_index(self, self_loops: bool = False) -> EdgeIndex:
        """Return the real nodes and their edges as one sparse graph."""
        adjacency = self.adjacency + torch.diag_embed(self.mask.float()) if self_loops else self.adjacency
        node_index = self.mask.flatten().cumsum(0).view_as(self.mask) - 1  # [B, S]
        instance, receiver, sender = adjacency.nonzero(as_tuple=True)
        edges = torch.stack([node_index[instance, sender], node_index[instance, receiver]])
        return EdgeIndex(self.x[self.mask], edges, node_index[:, -1], self.mask.nonzero()[:, 0])

    def to_dgl(self, self_loops: bool = False) -> tuple[Any, torch.Tensor]:
        """Return a batched DGL graph of the real nodes, with inputs in `ndata["x"]`, and each ego's node index."""
        if not dgl_supports(self.device):
            raise ResourceError(
                f"the installed DGL does not support {self.device}: give `device='cpu'` or a CUDA build"
            )
        x, edges, ego, instance = self.to_edge_index(self_loops)
        graph = import_dgl().graph((edges[0], edges[1]), num_nodes=len(x))
        graph.set_batch_num_nodes(self.mask.sum(1))
        graph.set_batch_num_edges(torch.bincount(instance[edges[1]], minlength=len(self)))
        graph.ndata["x"] = x
        return graph, ego

    @property
    def resident(self) -> dict[str, torch.Tensor]:
        """The arrays of `inputs` as contiguous tensors on the device, uploaded on first use."""
        inputs = self.inputs
        if self.device not in inputs.device_cache:
            arrays = inputs.egos._asdict() | {"context": inputs.context, "context_scales": self._context_scales}
            arrays["adjacency"] = np.ascontiguousarray(inputs.egos.adjacency, "<u8").view(np.uint8)
            for name in ("embedding", "features"):
                arrays[name] = np.pad(getattr(inputs, name), ((0, 1), (0, 0)))  # so that row -1 is zeros
            inputs.device_cache[self.device] = {
                name: torch.tensor(array, device=self.device).contiguous() for name, array in arrays.items()
            }
        return inputs.device_cache[self.device]

    @cached_property
    def device_rows(self) -> torch.Tensor:
        """int64 [B]: `rows` on the device."""
        return torch.tensor(self.rows, device=self.device)

    def _gather_rows(self, name: str) -> torch.Tensor:
        return self.resident[name][self.device_rows]


@kernel
def _fill_batch_inputs(start: int, stop: int, source: EgoBatchArrays, x: np.ndarray) -> None:
    moments = np.empty((2, source.embedding.shape[1]), np.float32)
    for instance in range(start, stop):
        fill_node_inputs(source, instance, moments, x[instance])
