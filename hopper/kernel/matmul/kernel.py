"""The bf16, fp16 and fp32 GEMM as `MatmulOp` sees it."""

from dataclasses import replace

import torch

from twofold.common.device import CARDS, HOPPER, DeviceInfo
from twofold.common.gemm.kernel import GemmKernel, Launcher, run
from twofold.common.gemm.problem import Extras, Operands, Problem, Strides, variant_of
from twofold.common.jit.replay import derive
from twofold.common.kernel.repack import Repack
from twofold.common.memory import new_aligned
from twofold.hopper.kernel.gemm import launch
from twofold.hopper.kernel.matmul import heuristic
from twofold.hopper.kernel.matmul.plan import MatmulPlan


class HopperMatmul(GemmKernel[MatmulPlan]):
    """To choose your own tiles, subclass it and override `plan`."""

    supported_archs = [HOPPER]
    usual_card = CARDS["H100"]
    typical = Problem.packed(4096, 4096, 4096, 1, variant_of(torch.bfloat16, 4096, False, True))
    recordable = True

    def plan(self, problem: Problem, card: DeviceInfo) -> MatmulPlan:
        return heuristic.choose(problem, card)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[MatmulPlan]:
        return heuristic.contenders(problem, card)

    def compile(
        self, arch: int, problem: Problem | None = None, card: DeviceInfo | None = None
    ) -> None:
        super().compile(arch, problem, card)
        if problem and self.plan(problem, card or self.usual_card).slices > 1:
            Repack().compile(arch, problem.variant.d.dtype, sums=True)

    def launcher(self, problem: Problem, plan: MatmulPlan, device: int) -> Launcher:
        return launch.launcher(plan.launched(problem), plan, device, self.fingerprint)

    def _run(
        self,
        plan: MatmulPlan,
        launcher: Launcher,
        problem: Problem,
        device: int,
        operands: Operands,
        extras: Extras | None = None,
    ) -> None:
        p, slices = problem, derive(getattr, plan, "slices")  # In a replay, the plan varies with M.
        if slices == 1:
            return run(launcher, p, device, operands)
        # From torch's allocator, which keeps streams and captured graphs apart.
        acc = new_aligned(operands.d, (p.batches, slices, p.m, p.n), torch.float32)
        sliced = replace(p, batches=p.batches * slices, d=Strides.packed(p.m, p.n, acc.dtype))
        run(launcher, sliced, device, operands._replace(d=acc))
        Repack()(acc, operands.d)
