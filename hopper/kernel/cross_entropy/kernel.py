"""The two kernels of the loss's forward pass, as `BlockSoftmaxOp` sees them."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn import functional

from twofold.common.arith import ceil_div
from twofold.common.device import HOPPER, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK, Format, Granularity
from twofold.common.gemm.epilogue_ops import freeze
from twofold.common.gemm.problem import Problem, TileInput, Variant
from twofold.common.kernel.quantize.prologues import CERTAINTY
from twofold.common.kernel.quantize.transposing import in_vectors
from twofold.common.kernel_base import Kernel
from twofold.common.program import build
from twofold.hopper.kernel.cross_entropy.epilogue import Logits, SoftmaxEpilogue
from twofold.hopper.kernel.cross_entropy.refine import LIKELY, RefineProgram
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.parts import Parts

Tensor = torch.Tensor


def softmax_variant(variant: Variant, softcap: float | None) -> Variant:
    """A GEMM's variant with the softmax epilogue, whose inputs are each row's offset and target."""
    inputs = tuple(TileInput(dtype, by_column=False) for dtype in (torch.float32, torch.int32))
    d = Format(E4M3, Granularity.ROW_BLOCK)
    return replace(variant, d=d, op=freeze(Logits(softcap), 3), op_inputs=inputs)


class HopperSoftmaxGemm(HopperGemm):
    """It fills D with each block's softmax, and `Extras.scale_d` with its log-sum-exp."""

    recordable = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return replace(super().plan(problem, card), parts=Parts(epilogue=SoftmaxEpilogue))

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return []


class RefineTask(NamedTuple):
    """As `RefineParams`."""

    x: Tensor
    weight: Tensor
    softmax: Tensor
    lse: Tensor
    earlier: Tensor
    total: Tensor
    softcap: float | None


class Refine(Kernel):
    supported_archs = [HOPPER]
    recordable = True

    def program(self, t: RefineTask) -> RefineProgram:
        aligned = all(in_vectors(x[None], x.shape[1]) for x in (t.x, t.weight))
        return RefineProgram(t.x.dtype, t.weight.dtype, aligned, t.softcap)

    def compile(self, arch: int, softcap: float | None = None) -> None:
        self.require_arch(arch)
        build(RefineProgram(torch.bfloat16, torch.bfloat16, True, softcap), arch, self.fingerprint)

    def __call__(self, t: RefineTask) -> None:
        matrices = [(x.data_ptr(), x.stride(0)) for x in (t.x, t.weight, t.softmax, t.lse.mT)]
        params = *t.lse.shape, t.x.shape[1], *matrices, t.earlier.data_ptr(), t.total.data_ptr()
        self._launch(self.program(t), t.x.get_device(), params)


def block_softmax_reference(logits: Tensor, target: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The softmaxes in FP8's units, padded to whole blocks, and their log-sum-exps."""
    if target is not None:
        columns = torch.arange(logits.shape[1], device=logits.device)
        logits = logits.masked_fill(columns == target, -math.inf)
    padding = ceil_div(logits.shape[1], SCALE_BLOCK) * SCALE_BLOCK - logits.shape[1]
    blocks = functional.pad(logits, (0, padding), value=-math.inf).unflatten(1, (-1, SCALE_BLOCK))
    lse = blocks.logsumexp(2, keepdim=True)
    return CERTAINTY * (blocks - lse.nan_to_num(neginf=0)).exp().flatten(1), lse[..., 0]


def refine_reference(t: RefineTask) -> None:
    """What `Refine` does, in torch."""
    rough = (t.softmax.float() / CERTAINTY).log() + t.lse.repeat_interleave(SCALE_BLOCK, 1)
    likely = rough > (t.earlier.logaddexp(t.lse.logsumexp(1)) + math.log(LIKELY))[:, None]
    rows, columns = likely.nonzero().unbind(1)
    product = (t.x[rows].float() * t.weight[columns].float()).sum(1)
    rough[rows, columns] = Logits(t.softcap).reference(product, torch.zeros_like(product), None)
    softmax, lse = block_softmax_reference(rough)
    changed = likely.unflatten(1, (-1, SCALE_BLOCK)).any(2)
    t.softmax.copy_(softmax.where(changed.repeat_interleave(SCALE_BLOCK, 1), t.softmax.float()))
    t.lse.copy_(lse.where(changed, t.lse))
    t.total.copy_(t.earlier.logaddexp(t.lse.logsumexp(1)))
