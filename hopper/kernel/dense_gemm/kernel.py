"""The Hopper GEMM as `ScaledMmOp` sees it."""

from dataclasses import replace

from twofold.common.device import CARDS, HOPPER, DeviceInfo
from twofold.common.gemm.kernel import GemmKernel, Launcher
from twofold.common.gemm.problem import Problem
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.launch import Plan, launcher
from twofold.hopper.kernel.packed_gemm import heuristic as packed


class HopperGemm(GemmKernel[Plan]):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = [HOPPER]
    usual_card = CARDS["H100"]
    recordable = supports_epilogues = supports_outputs = supports_packed = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        if problem.variant.prologue:  # One kernel serves its few rows, and sums as the plain one.
            plain = replace(problem.variant, prologue=None, side_tensors=())
            problem = replace(problem, m=1, variant=plain)
        return (packed if problem.variant.packed else heuristic).choose(problem, card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return (packed if problem.variant.packed else heuristic).contenders(problem, card)

    def launcher(self, problem: Problem, plan: Plan, device: int) -> Launcher:
        return launcher(problem, plan, device, self.fingerprint)
