"""The GEMMs of weight gradients, dense and K-grouped. Their K is a count of tokens."""

from dataclasses import replace

from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import GemmType, Problem, Variant
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.launch import Plan


class HopperKGroupedGemm(HopperGemm):
    """The problem has a batch for each group, and `Operands.rows` holds their ends along K.

    A dense variant has just one group.
    """

    recordable = True
    typical = Problem.packed(4096, 4096, 8192, 8, Variant(gemm_type=GemmType.K_GROUPED))

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return super().plan(_as_batches(problem), card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return super().contenders(_as_batches(problem), card)


def _as_batches(p: Problem) -> Problem:
    """With the groups' average K as a power of two, since a plan for a new K takes milliseconds."""
    return replace(p, k=1 << max(p.k // p.batches, 1).bit_length() - 1)
