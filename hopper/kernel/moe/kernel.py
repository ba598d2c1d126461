"""The MoE layer as `MoeOp` sees it."""

from dataclasses import replace

import torch

from twofold.common.device import HOPPER, DeviceInfo, card_at_hand, card_of
from twofold.common.formats import Granularity
from twofold.common.gemm.epilogue_ops import Activation, Glu, freeze
from twofold.common.gemm.problem import GemmType, ScaleStrides, Variant
from twofold.common.kernel.moe.combine import CombineProgram
from twofold.common.kernel.moe.dispatch import DispatchProgram
from twofold.common.kernel.moe.problem import MoeOperands, MoeProblem, Projection
from twofold.common.kernel.moe.sort import SortProgram
from twofold.common.kernel.quantize import Quantize, Task
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.moe import heuristic
from twofold.hopper.kernel.moe.layer import launch_layer
from twofold.hopper.kernel.moe.plan import MoePlan


class HopperMoe(Kernel):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = [HOPPER]
    recordable = True

    def plan(self, problem: MoeProblem, card: DeviceInfo) -> MoePlan:
        return heuristic.choose(problem, card)

    def programs(self, problem: MoeProblem, card: DeviceInfo) -> list[Program]:
        """All that the layer may launch, with any number of slots."""
        problems = (replace(problem, tokens=slots, top_k=1) for slots in heuristic.SLOTS)
        plans = dict.fromkeys(self.plan(each, card) for each in problems)
        return list(dict.fromkeys(x for plan in plans for x in programs_of(problem, plan)))

    def compile(self, arch: int, problem: MoeProblem | None = None) -> None:
        """By default, for the sizes of Qwen3-30B-A3B with block scales."""
        self.require_arch(arch)
        problem = problem or _typical()
        for program in self.programs(problem, card_at_hand(arch)):
            build(program, arch)

    def __call__(self, problem: MoeProblem, operands: MoeOperands) -> None:
        card = card_of(operands.x.get_device())
        self.require_arch(card.arch)
        launch_layer(problem, self.plan(problem, card), operands)


def _typical() -> MoeProblem:
    down = Variant(gemm_type=GemmType.M_GROUPED).with_recipe("block")
    up = replace(down, op=freeze(Glu(Activation("silu", rough=True))), gate="stacked")
    scales = ScaleStrides(), Granularity.ROW_BLOCK
    return MoeProblem(
        0, 1, 128, Projection(1536, 2048, up, *scales), Projection(2048, 768, down, *scales)
    )


def programs_of(p: MoeProblem, plan: MoePlan) -> list[Program]:
    dtype = p.down.variant.d.dtype
    passes = [p.up] if plan.quantizes else [p.up, p.down]
    tasks = (Task.packed(x.granularity, 1, x.k, dtype, x.static) for x in passes)
    row_dtype = torch.int32 if plan.sorts else p.id_dtype
    return [
        *[SortProgram(p.id_dtype, p.mapped)] * plan.sorts,
        *[DispatchProgram()] * (plan.sorts and not plan.gathers),
        *map(Quantize().program, tasks),
        *(Gemm(fit(*step)) for step in (plan.up_step(p), plan.down_step(p))),
        CombineProgram(dtype, p.weight_dtype, row_dtype, plan.sorts),
    ]
