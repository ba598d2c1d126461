"""`scaled_grouped_mm` with groups along K, and the weight gradients of training."""

from dataclasses import replace
from typing import Any

import torch

from twofold.common.dtypes import FP8, require_tensor
from twofold.common.gemm.problem import GemmType, check_sizes
from twofold.common.gemm.scales import ScaleForm, scale_form
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.common.kernel.k_groups import FillKGroups, PadKGroups
from twofold.common.kernel.quantize.groups import padded_rows
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.grouped_gemm.kernel import HopperKGroupedGemm
from twofold.ops.base import KernelMap, shared_op
from twofold.ops.gemm.dense import Arguments, Call, assemble, output_type
from twofold.ops.gemm.op import GemmOp, Result, claim
from twofold.ops.operator import Operator, launch
from twofold.ops.quantize_both import k_major_fp8
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor


def cuts_k(args: Arguments) -> bool:
    matrices = all(isinstance(x, Tensor) and x.dim() == 2 for x in (args.a, args.b))
    return matrices and args.b_layout is None


def result_of(args: Arguments) -> Result:
    a, b, offs = args.a, args.b, args.offs
    require_tensor("a", a, FP8)
    require_tensor("b", b, FP8)
    shapes = f"got a of shape {tuple(a.shape)} and b of shape {tuple(b.shape)}"
    if offs is None:
        raise ValueError(f"a (M, K) and b (K, N) need offs, which cuts K; {shapes}")
    require_tensor("offs", offs, (torch.int32,))
    if offs.dim() != 1 or offs.shape[0] > MAX_GROUPS:
        raise ValueError(
            f"offs must be (G,), with at most {MAX_GROUPS} groups; got shape {tuple(offs.shape)}"
        )
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"a (M, K) and b (K, N) must agree on K; {shapes}")
    for name in ("bias", "live_rows", "activation", "residual"):
        if getattr(args, name) is not None:
            raise ValueError(f"groups that cut K take no {name}")
    return (offs.shape[0], a.shape[0], b.shape[1]), output_type(args.out_dtype, args.out)


class KGroupedMmOp(GemmOp):
    """Its `multiply` takes groups that start on multiples of 128."""

    default_kernel_map = {"gemm": HopperKGroupedGemm, "pad": PadKGroups, "fill": FillKGroups}

    def describe(self, args: Arguments) -> Call:
        shape, dtype = result_of(args)
        check_sizes(shape[1], shape[2], padded_rows(args.a.shape[1], shape[0]), shape[0])
        call = assemble(args, shape, dtype, *_scale_forms(args, shape))
        variant = replace(call.problem.variant, gemm_type=GemmType.K_GROUPED)
        return replace(call, problem=replace(call.problem, variant=variant))

    def multiply_any(self, args: Arguments) -> Tensor:
        """For groups of any size. With block scales, the caller must have padded them."""
        call = self.describe(args)
        if 0 in call.shape:
            return self.multiply(args)
        assert args.offs is not None
        a, b, offs = k_major_fp8(args.a), k_major_fp8(args.b.mT), args.offs.contiguous()
        if a.shape[1] and not call.problem.variant.block_scaled:
            if args.out is not None:
                claim(args.out, args)
            (a, _), (b, offs) = self._padded(a, offs), self._padded(b, offs)
        d = self.multiply(args._replace(a=a, b=b.mT, offs=offs))
        launch(self.kernels["fill"], d, offs, a.shape[1])
        return d

    def _padded(self, x: Tensor, offs: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, K) with zeros after each group, up to a multiple of 128, and the new ends."""
        x = x if x.stride(1) == 1 else x.contiguous()
        padded = x.new_empty(x.shape[0], padded_rows(x.shape[1], offs.shape[0]))
        ends = offs.new_empty(2, offs.shape[0])
        launch(self.kernels["pad"], x, padded, offs, ends)
        return padded, ends[1]


def _scale_forms(args: Arguments, shape: tuple[int, ...]) -> tuple[ScaleForm, ScaleForm]:
    (groups, m, n), k = shape, args.a.shape[1]
    of_a = _by_group(args.scale_a, (groups, m, 1))
    of_b = _by_group(args.scale_b, (groups, 1, n))
    return (
        scale_form("scale_a", of_a, groups, m, k, k_first=False, batched=False),
        scale_form("scale_b", of_b, groups, n, k, k_first=True, batched=False),
    )


def _by_group(scale: Any, shape: tuple[int, int, int]) -> Any:
    """torch's row scales are flat: all of one group's, then all of the next one's."""
    is_torchs = isinstance(scale, Tensor) and scale.shape == (shape[0] * shape[1] * shape[2],)
    return scale.view(shape) if is_torchs else scale


class WeightGradientOp(ScaledMmOp):
    """The dense GEMM, with plans that change little from one K to the next."""

    @property
    def default_kernel_map(self) -> KernelMap:
        dense = super().default_kernel_map
        return {"gemm": HopperKGroupedGemm} if dense["gemm"] is HopperGemm else dense


def _weight_gradient(
    _: None,
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    offs: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    scale_b = scale_b.mT if scale_b.dim() else scale_b
    args = Arguments(a, b.mT, scale_a, scale_b, out_dtype=dtype, out=out, offs=offs)
    return shared_op(WeightGradientOp if offs is None else KGroupedMmOp, a).multiply(args)


def _empty_gradient(a: Tensor, b: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
    return a.new_empty((*(() if offs is None else offs.shape), a.shape[0], b.shape[0]), dtype=dtype)


# a b^T for the transposed outputs of `quantize_both`, and their `offs_t`. Unlike the public GEMMs,
# it is recorded once for all K, which here is the number of tokens.
weight_gradient = Operator("weight_gradient", None, _weight_gradient, _empty_gradient)
