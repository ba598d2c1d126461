"""A mixture-of-experts layer as a kernel sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from twofold.common.formats import QuantizedWeight
from twofold.common.gemm.problem import ScaleStrides, Variant


@dataclass(frozen=True)
class Projection:
    """One of the layer's two GEMMs. Each expert's weight is N x K."""

    n: int
    k: int
    variant: Variant  # grouped, with a result in the layer's 16-bit type
    scale: ScaleStrides  # of the weight
    granularity: str  # of its input's scales: "1x128", "row" or "tensor"
    static: bool = False  # whether that one scale is given


@dataclass(frozen=True)
class MoeProblem:
    """Everything but the tensors' addresses."""

    tokens: int
    top_k: int
    experts: int
    up: Projection
    down: Projection
    id_dtype: torch.dtype = torch.int64
    weight_dtype: torch.dtype = torch.float32  # of the router's weights
    mapped: bool = False  # whether ids go through an expert map
    batch_invariant: bool = False

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k


class MoeOperands(NamedTuple):
    """TMA can address x, the weights and `out`. The biases and the routing are contiguous."""

    x: torch.Tensor
    up: QuantizedWeight
    down: QuantizedWeight
    ids: torch.Tensor
    weights: torch.Tensor
    expert_map: torch.Tensor | None  # int32
    out: torch.Tensor
