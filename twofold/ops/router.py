"""All that lies between attention and a layer's experts, as one op: the norm and the router."""

import torch

from twofold.common.dtypes import require_tensor
from twofold.common.jit.replay import apply
from twofold.common.kernel.moe import router as kernel
from twofold.common.kernel.moe.arguments import X_TYPES
from twofold.common.memory import aligned
from twofold.ops.operator import Operator, launch

Tensor = torch.Tensor


def is_supported(hidden: int, experts: int, top_k: int) -> bool:
    has_width = 0 < hidden <= kernel.MAX_HIDDEN and hidden % kernel.VECTOR == 0
    return (
        has_width and experts <= kernel.MAX_EXPERTS and 0 < top_k <= min(experts, kernel.MAX_TOP_K)
    )


def _run(
    _: None,
    x: Tensor,
    residual: Tensor,
    norm_weight: Tensor,
    eps: float,
    gate: Tensor,
    top_k: int,
    renormalize: bool,
    is_padding: Tensor | None,
) -> list[Tensor]:
    """RMSNorm of x + residual, that sum, and each token's experts and their weights.

    The weights are a softmax of the fp32 logits: over the chosen experts if `renormalize`, or else
    over all. A token that `is_padding` marks gets ids of -1.
    """
    _check(x, residual, norm_weight, gate, top_k, is_padding)
    results = _results(x, top_k)
    if x.shape[0]:
        task = kernel.RouterTask(x.dtype, int(x.shape[1]), int(gate.shape[0]), top_k, renormalize)
        inputs = (aligned(each.contiguous()) for each in (x, residual, norm_weight, gate))
        mask = None if is_padding is None else is_padding.contiguous()
        operands = kernel.RouterOperands._make((*inputs, mask, *results))
        launch(kernel.Router(), task, operands, apply(float, eps))
    return results


def _results(x: Tensor, top_k: int) -> list[Tensor]:
    choices = (
        x.new_empty((x.shape[0], top_k), dtype=each) for each in (torch.int32, torch.float32)
    )
    return [x.new_empty(x.shape), x.new_empty(x.shape), *choices]


def _check(
    x: Tensor, residual: Tensor, weight: Tensor, gate: Tensor, top_k: int, is_padding: Tensor | None
) -> None:
    require_tensor("x", x, X_TYPES)
    for name, each in (("residual", residual), ("norm_weight", weight), ("gate", gate)):
        require_tensor(name, each, (x.dtype,))
    row = x.shape[1:]
    if x.dim() != 2 or (residual.shape, weight.shape, gate.shape[1:]) != (x.shape, row, row):
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, residual, weight, gate))
        raise ValueError(
            "x, residual, norm_weight and gate must be (T, H), (T, H), (H,) and (E, H); "
            f"got {shapes}"
        )
    if not is_supported(int(x.shape[1]), int(gate.shape[0]), top_k):
        raise ValueError(
            f"H must be a multiple of {kernel.VECTOR} up to {kernel.MAX_HIDDEN}, E at most "
            f"{kernel.MAX_EXPERTS}, and top_k from 1 to E and at most {kernel.MAX_TOP_K}; "
            f"got H={x.shape[1]}, E={gate.shape[0]}, top_k={top_k}"
        )
    if is_padding is not None:
        require_tensor("is_padding", is_padding, (torch.bool,))
        if is_padding.dim() != 1 or is_padding.shape[0] < x.shape[0]:
            raise ValueError(f"is_padding must cover {x.shape[0]} tokens; got {is_padding.shape}")


norm_route = Operator("norm_route", None, _run, _results, weights=("gate",))
