"""The MoE layer as `MoeOp` sees it."""

from dataclasses import replace
from typing import Any

from twofold.common.device import HOPPER, DeviceInfo, card_at_hand, card_of
from twofold.common.kernel.moe.arguments import describe, meta_layer, operands_of
from twofold.common.kernel.moe.problem import MoeOperands, MoeProblem
from twofold.common.kernel_base import Kernel, listing_for
from twofold.common.program import Program, build
from twofold.hopper.kernel.moe import heuristic
from twofold.hopper.kernel.moe.layer import launch_layer
from twofold.hopper.kernel.moe.plan import MoePlan


class HopperMoe(Kernel):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = [HOPPER]
    recordable = True

    def plan(self, problem: MoeProblem, card: DeviceInfo) -> MoePlan:
        return heuristic.choose(problem, card)

    def programs(self, card: DeviceInfo, *args: Any) -> list[Program]:
        problem, operands = args
        problems = (replace(problem, tokens=slots, top_k=1) for slots in heuristic.SLOTS)
        with listing_for(card) as found:
            for plan in dict.fromkeys(self.plan(each, card) for each in problems):
                launch_layer(problem, plan, operands)
        return list(dict.fromkeys(found))

    def compile(self, arch: int) -> None:
        """For the sizes of Qwen3-30B-A3B, with block scales."""
        self.require_arch(arch)
        layer = meta_layer((128, 2048, 768))
        for program in self.programs(card_at_hand(arch), describe(layer), operands_of(layer)):
            build(program, arch)

    def __call__(self, problem: MoeProblem, operands: MoeOperands) -> None:
        card = card_of(operands.x.get_device())
        self.require_arch(card.arch)
        launch_layer(problem, self.plan(problem, card), operands)
