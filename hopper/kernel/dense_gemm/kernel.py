"""The Hopper GEMM as `ScaledMmOp` sees it."""

import math
from dataclasses import replace

from twofold.common.device import CARDS, HOPPER, DeviceInfo
from twofold.common.gemm.kernel import GemmKernel, Launcher
from twofold.common.gemm.problem import Problem
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.cost import resident_clusters
from twofold.hopper.kernel.gemm.launch import Plan, launcher
from twofold.hopper.kernel.packed_gemm import heuristic as packed

_FEW_ROWS = 128  # up to which the weight's bytes bound a GEMM
_WIDE = 96  # rows of B, with which one CTA can take in all that its SM can


class HopperGemm(GemmKernel[Plan]):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = [HOPPER]
    usual_card = CARDS["H100"]
    recordable = supports_epilogues = supports_outputs = supports_packed = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        v = problem.variant
        if v.prologue:  # One kernel serves its few rows, and sums as the plain one.
            plain = replace(v, prologue=None, side_tensors=())
            problem = replace(problem, m=1, variant=plain, in_layer=True)
        plan = (packed if v.packed else heuristic).choose(problem, card)
        if not problem.in_layer:
            # Between bare calls, a late launch lets the next GEMM's CTAs double up on few SMs.
            return replace(plan, early_launch=not v.packed)
        paced = problem.m <= _FEW_ROWS and not (v.prologue or v.packed)
        return replace(plan, exclusive=_needs_whole_sms(plan, problem, card), paced_prefetch=paced)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return (packed if problem.variant.packed else heuristic).contenders(problem, card)

    def launcher(self, problem: Problem, plan: Plan, device: int) -> Launcher:
        return launcher(problem, plan, device, self.fingerprint)


def _needs_whole_sms(plan: Plan, p: Problem, card: DeviceInfo) -> bool:
    """CTAs that start early go in pairs to the first SMs that are free, and leave the rest idle.

    An SM takes in less than twice its share of HBM's rate. So they are kept apart if they still
    make one wave, or enough of a second.
    """
    config = plan.config
    if config.ctas_per_sm == 1 or p.m > config.tile[0]:
        return False
    room = resident_clusters(replace(config, ctas_per_sm=1), card)
    waves = math.prod(config.grid(p.m, p.n)) * p.batches / room
    return waves <= 1 or (waves >= 1.5 and config.split_k == 1 and config.tile[1] >= _WIDE)
