"""An operand format of your own: fp32 as two planes of bf16, for half the MMAs of three."""

from dataclasses import replace

import torch
from cutlass import Float32, Uint32

from twofold.common.dsl.vectors import Vector
from twofold.common.formats import SplitFormat
from twofold.common.gemm.problem import Extras, Operands, Problem
from twofold.hopper.kernel.matmul.kernel import HopperMatmul
from twofold.ops import MatmulOp


class Bf16x2(SplitFormat):
    """It keeps 16 bits of a number that is finite in bf16."""

    mma_dtype = torch.bfloat16
    planes = 2

    def split(self, x: Float32, y: Float32) -> list[Uint32]:
        pair = Vector(torch.bfloat16, 2)
        (high,) = pair.pack([x, y])
        x_high, y_high = pair.unpack([high])
        (low,) = pair.pack([x - x_high, y - y_high])
        return [Uint32(high), Uint32(low)]


class Bf16x2Matmul(HopperMatmul):
    def __call__(self, problem: Problem, operands: Operands, extras: Extras | None = None) -> None:
        if problem.variant.a.dtype == torch.float32:
            problem = replace(problem, variant=replace(problem.variant, a=Bf16x2(), b=Bf16x2()))
        super().__call__(problem, operands)


def main() -> None:
    a, b = torch.randn(300, 1024, device="cuda"), torch.randn(1024, 4096, device="cuda")
    y, exact = MatmulOp(kernel_map={"gemm": Bf16x2Matmul})(a, b), a.double() @ b.double()
    print(f"relative error: {(y - exact).norm() / exact.norm():.1e}")


if __name__ == "__main__":
    main()
