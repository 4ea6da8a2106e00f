"""The receptive fields of PATCHY-SAN (PSCN), and its parameter layout for the CPU kernel.

An ego network is a sample of the graph around one user, the ego. A batch has B of them, each in S slots with the ego
in the last one. The network returns one logit per ego: the log odds that they adopt the item.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from influence.kernels import allocate_aligned
from influence.models.kernels.base import FusedEgoNetwork
from influence.models.kernels.pscn_kernel import (
    BIAS_ROW,
    FIELD_SIZE,
    FIRST_LAYER_ROW,
    OUTPUT_LAYER_ROW,
    SECOND_CHANNELS,
    SECOND_LAYER_ROW,
    SEQUENCE_LENGTH,
    TRANSPOSED_LAYER_ROW,
    BfsWorkspace,
    PscnWorkspace,
    run_pscn,
    select_receptive_fields,
)
from influence.models.kernels.simd import LANES, PADDING_ROWS
from influence.preprocessing.ego import EgoInputs, EgoNetworks


def compute_receptive_fields(egos: EgoNetworks, paper_variant: bool = False) -> np.ndarray:
    """Return slot indices, int64 [N, 16, 5]: the 16 nodes nearest to the ego, and the 5 nearest to each of those.

    Nearest means breadth-first, starting with the node itself; -1 pads the result. Within a level, active users (who
    have adopted the item) come first, then lower slots. With `paper_variant`, as in the DeepInf authors' code, a level
    is in discovery order, and active users come first only among the 16.
    """
    fields = np.empty((len(egos.nodes), SEQUENCE_LENGTH, FIELD_SIZE), np.int64)
    workspace = BfsWorkspace.allocate_buffers(egos.nodes.shape[1])
    select_receptive_fields(egos.adjacency, egos.active, paper_variant, workspace, fields)
    return fields


class ReceptiveFieldNetwork(FusedEgoNetwork):
    """Packs three linear layers for `run_pscn`. Subclasses define `get_first_layer()`, `second` and `out`."""

    paper_variant = False  # whether it has the DeepInf authors' fields, and ReLU in place of ELU

    def get_first_layer(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight, [16, 5 * features], and the bias."""
        raise NotImplementedError

    def allocate_packed(self) -> np.ndarray:
        return allocate_aligned(FIRST_LAYER_ROW + FIELD_SIZE * self.feature_count + PADDING_ROWS, LANES)

    def get_parameter_views(self, packed: np.ndarray) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        weight, first_bias = self.get_first_layer()
        yield weight, packed[FIRST_LAYER_ROW:-PADDING_ROWS].T
        yield self.second.weight, packed[SECOND_LAYER_ROW:TRANSPOSED_LAYER_ROW, :SECOND_CHANNELS].T
        yield self.out.weight, packed[OUTPUT_LAYER_ROW:FIRST_LAYER_ROW].reshape(2, -1)
        for layer_index, bias in enumerate((first_bias, self.second.bias, self.out.bias)):
            yield bias, packed[BIAS_ROW + layer_index, : len(bias)]

    def pack_parameters(self) -> np.ndarray:
        packed = super().pack_parameters()
        packed[TRANSPOSED_LAYER_ROW:OUTPUT_LAYER_ROW] = packed[SECOND_LAYER_ROW:TRANSPOSED_LAYER_ROW].T
        return packed

    def make_worker(self, inputs: EgoInputs, packed: np.ndarray, gradient: np.ndarray) -> Callable[..., None]:
        slot_count = inputs.egos.nodes.shape[1]
        workspace = PscnWorkspace.allocate_buffers(slot_count, self.feature_count, inputs.embedding.shape[1])
        return partial(run_pscn, packed, gradient, self.paper_variant, workspace)
