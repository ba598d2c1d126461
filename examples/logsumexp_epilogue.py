"""A GEMM epilogue with an output and a row reduction: log-probabilities in one pass over logits."""

from typing import Any

import torch

import twofold
from twofold.ops import EpilogueOp, scaled_mm_with_outputs


class Tempered(EpilogueOp):
    """Logits over a temperature. It also keeps the raw ones, and finds each row's log-sum-exp."""

    outputs = {"raw": torch.bfloat16}
    row_reductions = {"lse": "logsumexp"}

    def __call__(self, acc: Any, inverse_temperature: Any) -> tuple[Any, dict[str, Any]]:
        logit = acc * inverse_temperature
        return logit, {"raw": acc, "lse": logit}

    reference = __call__  # The same code serves the DSL and torch.


def main() -> None:
    x, weight = torch.randn(300, 1024, device="cuda"), torch.randn(5001, 1024, device="cuda") / 32
    (a, scale_a), (b, scale_b) = twofold.quantize(x, "row"), twofold.quantize(weight, "row")
    inputs = {"inverse_temperature": 0.5 + torch.rand(300, 1, device="cuda")}
    logits, named = scaled_mm_with_outputs(a, b.t(), scale_a, scale_b.t(), Tempered(), inputs)
    log_probabilities = logits - named["lse"].logsumexp(-1, keepdim=True)

    product = twofold.dequantize(a, scale_a).double() @ twofold.dequantize(b, scale_b).double().t()
    exact = Tempered().reference(product, **inputs)[0].log_softmax(-1)
    print(f"relative error: {(log_probabilities - exact).norm() / exact.norm():.1e}")


if __name__ == "__main__":
    main()
