"""The Blackwell GEMM as `ScaledMmOp` sees it."""

from twofold.blackwell.kernel.dense_gemm import heuristic
from twofold.blackwell.kernel.dense_gemm.first_use import checked_launcher
from twofold.blackwell.kernel.dense_gemm.launch import Plan
from twofold.common.device import BLACKWELLS, CARDS, DeviceInfo
from twofold.common.gemm.kernel import GemmKernel, Launcher
from twofold.common.gemm.problem import Problem


class BlackwellGemm(GemmKernel[Plan]):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = list(BLACKWELLS)
    usual_card = CARDS["B200"]
    recordable = supports_epilogues = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return heuristic.choose(problem, card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return heuristic.contenders(problem)

    def launcher(self, problem: Problem, plan: Plan, device: int) -> Launcher:
        return checked_launcher(problem, plan, device, self.fingerprint)
