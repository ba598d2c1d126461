"""The GEMMs that are grouped along M and along K, as `ScaledGroupedMmOp` sees them."""

from dataclasses import replace

from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import GemmType, Problem, Variant
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.grouped_gemm import heuristic
from twofold.hopper.kernel.packed_gemm import heuristic as packed

_MOST_TOKENS = 2**18  # in a group. More bring no new config.


class HopperGroupedGemm(HopperGemm):
    """To choose your own tiles, subclass it and override `plan`."""

    typical = replace(
        HopperGemm.typical, variant=Variant(gemm_type=GemmType.M_GROUPED), groups=8, offsets=True
    )
    recordable = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return (packed if problem.variant.packed else heuristic).choose(problem, card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return (packed if problem.variant.packed else heuristic).contenders(problem, card)


class HopperKGroupedGemm(HopperGemm):
    """The GEMM of weight gradients, whose K is a count of tokens.

    The problem has a batch for each group, and `Operands.rows` holds their ends along K. A dense
    variant has just one group.
    """

    recordable = True
    typical = Problem.packed(4096, 4096, 8192, 8, Variant(gemm_type=GemmType.K_GROUPED))

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return super().plan(_as_batches(problem), card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return super().contenders(_as_batches(problem), card)

    def at_every_size(self, problem: Problem) -> list[Problem]:
        """One K tile has a variant of its own, as its scales cannot change along K."""
        sizes = (problem.batches << power for power in range(_MOST_TOKENS.bit_length()))
        problems = [replace(problem, k=k) for k in sizes]
        return [x for x in problems if (x.k_tiles > 1) == (problem.k_tiles > 1)]


def _as_batches(p: Problem) -> Problem:
    """With the groups' average K as a power of two, since a plan for a new K takes milliseconds."""
    return replace(p, k=1 << max(p.k // p.batches, 1).bit_length() - 1)
