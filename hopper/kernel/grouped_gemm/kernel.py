"""The grouped GEMM as `ScaledGroupedMmOp` sees it."""

from dataclasses import replace

from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import GemmType, Problem, Variant
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.grouped_gemm import heuristic


class HopperGroupedGemm(HopperGemm):
    """To choose your own tiles, subclass it and override `plan`."""

    typical = replace(
        HopperGemm.typical, variant=Variant(gemm_type=GemmType.M_GROUPED), groups=8, offsets=True
    )
    recordable = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return heuristic.choose(problem, card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return heuristic.contenders(problem, card)
