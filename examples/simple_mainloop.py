"""A GEMM mainloop of your own: promotion after every stage, with nothing overlapped."""

import cutlass
import torch
from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

import twofold
from twofold.common.device import DeviceInfo
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.gemm.problem import Problem
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop, promote
from twofold.hopper.kernel.gemm.mainloops.block_scales import BlockScales
from twofold.hopper.kernel.gemm.parts import Parts
from twofold.hopper.kernel.gemm.traits import KernelTraits
from twofold.ops import ScaledMmOp


class SimpleMainloop(Mainloop):
    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        return traits.interval_stages == 1

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        stages, acc_partial = self.stages, cute.make_rmem_tensor_like(acc[None, 0])
        scales = BlockScales.create(stages, self.warp)
        acc.fill(0.0)
        for _ in cutlass.range(k_tiles, unroll=1):
            stages.pipeline.consumer_wait(state)
            scales.load(state)
            for mma_tile in cutlass.range_constexpr(acc.shape[1]):
                self.mma.issue({mma_tile: acc_partial}, state, overwrite=True)
                warpgroup.wait_group(0)
                promote(acc[None, mma_tile], acc_partial, scales.of(mma_tile))
            scales.sync_readers()
            stages.consumer_release(state)
            state = state.next()
        return state


class SimpleGemm(HopperGemm):
    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        return Plan(Config((128, 128)), parts=Parts(mainloop=SimpleMainloop))


def main() -> None:
    x, weight = (torch.randn(rows, 1024, device="cuda") for rows in (300, 4096))
    (a, scale_a), (b, scale_b) = twofold.quantize(x, "1x128"), twofold.quantize(weight, "128x128")
    y = ScaledMmOp({"gemm": SimpleGemm})(a, b.t(), scale_a, scale_b.t(), out_dtype=torch.float32)
    exact = twofold.dequantize(a, scale_a).double() @ twofold.dequantize(b, scale_b).double().t()
    print(f"relative error: {(y - exact).norm() / exact.norm():.1e}")


if __name__ == "__main__":
    main()
