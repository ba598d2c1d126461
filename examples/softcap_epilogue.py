"""A GEMM epilogue of your own: soft-capped logits, with a temperature for each row."""

import torch
from cutlass import Float32, cute

import twofold
from twofold.ops import EpilogueOp


class Softcap(EpilogueOp):
    """cap * tanh(x / cap) / temperature"""

    def __init__(self, cap: float) -> None:
        self.cap = cap  # An attribute is compiled in.

    def __call__(self, acc: Float32, temperature: Float32) -> Float32:
        return self.cap * cute.math.tanh(acc * (1 / self.cap)) * cute.arch.rcp_approx(temperature)

    def reference(self, acc: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
        return self.cap * torch.tanh(acc / self.cap) / temperature


def main() -> None:
    x, weight = (torch.randn(rows, 1024, device="cuda") for rows in (300, 4096))
    (a, scale_a), (b, scale_b) = twofold.quantize(x, "row"), twofold.quantize(weight, "row")
    op, temperature = Softcap(30.0), 0.5 + torch.rand(300, 1, device="cuda")
    logits = twofold.scaled_mm(
        a, b.t(), scale_a, scale_b.t(), activation=op, activation_inputs=[temperature]
    )
    product = twofold.dequantize(a, scale_a).double() @ twofold.dequantize(b, scale_b).double().t()
    exact = op.reference(product, temperature.double())
    print(f"relative error: {(logits - exact).norm() / exact.norm():.1e}")


if __name__ == "__main__":
    main()
