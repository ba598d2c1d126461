"""The GEMM contenders. Each gets its scales in its best layout, outside the timing."""

import importlib
import importlib.util
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import twofold
from twofold.common.arith import round_up

WGRAD = "wgrad"  # the recipe of a weight gradient: 1x128 scales on both operands


class Inputs(NamedTuple):
    """The operands of `scaled_mm`, with scales laid out as `quantize` writes them."""

    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor
    scale_b: torch.Tensor
    offs: torch.Tensor | None = None

    @property
    def dense(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.a, self.b, self.scale_a, self.scale_b


Multiply = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Contender:
    name: str
    recipe: str
    prepare: Callable[[Inputs, torch.dtype], Multiply]
    promotes: bool = True
    peers: tuple[str, ...] = ()  # ours are held against the fastest of these
    rows: Callable[[Inputs], Any] = lambda inputs: slice(None)  # those of its result that count


def _ours(inputs: Inputs, dtype: torch.dtype, **options: Any) -> Multiply:
    return partial(twofold.scaled_mm, *inputs.dense, out_dtype=dtype, **options)


def _torch(inputs: Inputs, dtype: torch.dtype, fast: bool = False) -> Multiply:
    return partial(torch._scaled_mm, *inputs.dense, out_dtype=dtype, use_fast_accum=fast)


def _torch_block(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    a, b, scale_a, scale_b, _ = inputs
    blocks = len(scale_b)
    padded = functional.pad(scale_b.t(), (0, round_up(blocks, 4) - blocks)).t()
    kinds = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
    return partial(
        functional.scaled_mm, a, b, scale_a, kinds[0], padded, kinds[1], output_dtype=dtype
    )


def _deep_gemm(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    deep_gemm = importlib.import_module("deep_gemm")
    a, b, scale_a, scale_b, _ = inputs
    sides = (a, deep_gemm.get_mn_major_tma_aligned_tensor(scale_a)), (b.t(), scale_b.t())

    def multiply() -> torch.Tensor:
        d = torch.empty(len(a), b.shape[1], dtype=dtype, device=a.device)
        deep_gemm.fp8_gemm_nt(*sides, d)
        return d

    return multiply


def _torch_wgrad(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    a, b, scale_a, scale_b, _ = inputs
    kind = functional.ScalingType.BlockWise1x128
    return partial(functional.scaled_mm, a, b, scale_a, kind, scale_b.t(), kind, output_dtype=dtype)


def _gradient(inputs: Inputs) -> torch.Tensor:
    return inputs.a.new_zeros(len(inputs.a), inputs.b.shape[1], dtype=torch.float32)


def _ours_accumulating(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    return partial(twofold.scaled_mm, *inputs.dense, out=_gradient(inputs), accumulate=True)


def _deep_gemm_wgrad(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    """On Hopper, DeepGEMM takes these scales only when it accumulates into fp32."""
    deep_gemm = importlib.import_module("deep_gemm")
    a, b, scale_a, scale_b, _ = inputs
    aligned, d = deep_gemm.get_mn_major_tma_aligned_tensor, _gradient(inputs)
    sides = (a, aligned(scale_a)), (b.t(), aligned(scale_b.t()))

    def multiply() -> torch.Tensor:
        deep_gemm.fp8_gemm_nt(*sides, d, c=d, recipe=(1, 1, 128))
        return d

    return multiply


def _ours_grouped(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    return partial(twofold.scaled_grouped_mm, *inputs, out_dtype=dtype)


def _torch_grouped(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    a, b, scale_a, scale_b, offs = inputs
    scales = scale_a.squeeze(1), scale_b.squeeze(1)
    return partial(torch._scaled_grouped_mm, a, b, *scales, offs, out_dtype=dtype)


def _padded_rows(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's group, and its place once every group starts on a multiple of 128."""
    assert inputs.offs is not None
    sizes = inputs.offs.diff(prepend=inputs.offs.new_zeros(1))
    groups, padding = torch.repeat_interleave(sizes), -sizes % 128
    return groups, torch.arange(len(groups), device=sizes.device) + (padding.cumsum(0) - padding)[
        groups
    ]


def _deep_gemm_grouped(inputs: Inputs, dtype: torch.dtype) -> Multiply:
    deep_gemm = importlib.import_module("deep_gemm")
    a, b, scale_a, scale_b, _ = inputs
    groups, places = _padded_rows(inputs)
    rows = round_up(int(places[-1]) + 1, 128)

    def padded(x: torch.Tensor, fill: int) -> torch.Tensor:
        return x.new_full((rows, *x.shape[1:]), fill).index_copy_(0, places, x)

    of_a = (
        padded(a.view(torch.uint8), 0).view(a.dtype),
        deep_gemm.get_mn_major_tma_aligned_tensor(padded(scale_a, 0)),
    )
    layout = padded(groups.int(), -1)

    def multiply() -> torch.Tensor:
        d = torch.empty(rows, b.shape[2], dtype=dtype, device=a.device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(of_a, (b.mT, scale_b.mT), d, layout)
        return d

    return multiply


def grouped_contenders(recipes: Collection[str]) -> list[Contender]:
    """Our grouped GEMM and its peers. Tensor scales are left out, as no peer takes them."""
    field = [
        Contender("twofold row", "row", _ours_grouped, peers=("torch row",)),
        Contender("torch row", "row", _torch_grouped),
        Contender("twofold block", "block", _ours_grouped, peers=("DeepGEMM",)),
    ]
    if importlib.util.find_spec("deep_gemm"):
        field.append(
            Contender(
                "DeepGEMM", "block", _deep_gemm_grouped, rows=lambda inputs: _padded_rows(inputs)[1]
            )
        )
    return [entry for entry in field if entry.recipe in recipes]


def contenders(recipes: Collection[str], intervals: bool = False) -> list[Contender]:
    """Ours for each recipe, and their peers. `intervals` adds ours with rarer or no promotion."""
    accurate = ("cuBLASLt accurate",)  # Row scales are held to this too: torch's own are slow.
    field = [
        Contender("twofold tensor", "tensor", _ours, peers=accurate),
        Contender("cuBLASLt accurate", "tensor", _torch),
        Contender("cuBLASLt fast", "tensor", partial(_torch, fast=True), promotes=False),
        Contender("twofold row", "row", _ours, peers=accurate),
        Contender("torch row", "row", _torch),
        Contender("twofold block", "block", _ours, peers=("DeepGEMM", "torch block")),
        Contender("torch block", "block", _torch_block),
        Contender("twofold wgrad", WGRAD, _ours, peers=("DeepGEMM wgrad +=", "torch wgrad")),
        Contender("torch wgrad", WGRAD, _torch_wgrad),
        Contender("twofold wgrad +=", WGRAD, _ours_accumulating, peers=("DeepGEMM wgrad +=",)),
    ]
    if importlib.util.find_spec("deep_gemm"):
        field.append(Contender("DeepGEMM", "block", _deep_gemm))
        field.append(Contender("DeepGEMM wgrad +=", WGRAD, _deep_gemm_wgrad))
    peers = {peer for entry in field if entry.recipe in recipes for peer in entry.peers}
    field = [entry for entry in field if entry.recipe in recipes or entry.name in peers]
    if intervals:
        for interval in (8, 16):
            prepare = partial(_ours, promotion_interval=interval)
            field.append(
                Contender(f"twofold interval {interval}", "tensor", prepare, peers=accurate)
            )
        prepare = partial(_ours, use_fast_accum=True)
        field.append(
            Contender("twofold no promotion", "tensor", prepare, promotes=False, peers=accurate)
        )
    return field
