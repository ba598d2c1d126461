"""A gate between float tensors, as an autograd function with one kernel in each direction.

torch's own kernels run at half their speed on the two halves of one tensor, and join the gradients
in a further pass.
"""

from typing import Any

import torch

from twofold.ops.linear_backward import refuse_double_backward
from twofold.ops.quantize_both import apply_prologue
from twofold.training.linear import as_rows, unflatten_rows

Tensor = torch.Tensor


def glu(gate_up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, for bf16 (..., 2 I) where I is whole vectors."""
    return unflatten_rows(_Glu.apply(as_rows(gate_up), activation), gate_up)  # type: ignore[no-untyped-call]


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return apply_prologue(None, gate_up, activation, ())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        (gate_up,) = ctx.saved_tensors
        return apply_prologue(None, gate_up, f"{ctx.activation} backward", [dy.contiguous()]), None
