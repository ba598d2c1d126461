"""The K-grouped GEMM's kernel and plan: D[g] = A[:, group g] B[:, group g]^T."""

from dataclasses import replace

from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import SCALE_BLOCK, Problem, Variant
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.launch import Plan


class HopperKGroupedGemm(HopperGemm):
    """Its problem has a batch for each group. `Operands.rows` holds their ends along K."""

    typical = Problem.packed(4096, 4096, 8192, 8, Variant(k_grouped=True))

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return super().plan(_as_batches(problem), card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return super().contenders(_as_batches(problem), card)


def _as_batches(p: Problem) -> Problem:
    """With the groups' average K. As a power of two, so that few token counts change the plan."""
    average = max(p.k // p.batches, SCALE_BLOCK)
    return replace(p, k=1 << (average.bit_length() - 1))
