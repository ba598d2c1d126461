"""The bf16, fp16 and fp32 GEMM as `MatmulOp` sees it."""

import torch

from twofold.common.device import CARDS, HOPPER, DeviceInfo
from twofold.common.gemm.kernel import GemmKernel, Launch
from twofold.common.gemm.problem import Extras, Operands, Problem, variant_of
from twofold.common.kernel.repack import Repack
from twofold.common.memory import empty_aligned
from twofold.hopper.kernel.gemm import launch
from twofold.hopper.kernel.matmul import heuristic
from twofold.hopper.kernel.matmul.plan import MatmulPlan


class HopperMatmul(GemmKernel[MatmulPlan]):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = [HOPPER]
    usual_card = CARDS["H100"]
    typical = Problem.packed(4096, 4096, 4096, 1, variant_of(torch.bfloat16, 4096, False, True))

    def plan(self, problem: Problem, card: DeviceInfo) -> MatmulPlan:
        return heuristic.choose(problem, card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[MatmulPlan]:
        return heuristic.contenders(problem, card)

    def compile(
        self, arch: int, problem: Problem | None = None, card: DeviceInfo | None = None
    ) -> None:
        super().compile(arch, problem, card)
        if problem and self.plan(problem, card or self.usual_card).slices > 1:
            Repack().compile(arch, problem.variant.d_dtype, sums=True)

    def bind(self, problem: Problem, plan: MatmulPlan, device: int) -> Launch:
        multiply = launch.bind(plan.launched(problem), plan, device, self.fingerprint)
        if plan.slices == 1:
            return multiply
        shape, add = (problem.batches, plan.slices, problem.m, problem.n), Repack()

        def in_slices(operands: Operands, extras: Extras | None = None) -> None:
            # From torch's allocator, which keeps streams and captured graphs apart.
            acc = empty_aligned(shape, torch.float32, operands.d.device)
            multiply(operands._replace(d=acc))
            add(acc, operands.d)

        return in_slices
