"""The mixture-of-experts layer as an op."""

from typing import Any

import torch

from twofold.common.device import DeviceInfo
from twofold.common.jit.replay import defer
from twofold.common.kernel.moe.arguments import (
    MoeArguments,
    describe,
    operands_of,
    refuse_joined_halves,
)
from twofold.common.memory import overlap, overlaps_itself
from twofold.common.packing.weight import PackedWeight
from twofold.common.program import Program
from twofold.hopper.kernel.moe.kernel import HopperMoe
from twofold.ops.operator import Operator, TraceableOp, launch


class MoeOp(TraceableOp):
    """Called like `twofold.moe`. Its one role is "moe"."""

    default_kernel_map = {"moe": HopperMoe}

    def __call__(self, *args: Any, **options: Any) -> torch.Tensor:
        return operator(self, MoeArguments(*args, **options).unwrapped(), False)


def moe(
    x: torch.Tensor,
    w_up: torch.Tensor | PackedWeight,
    w_down: torch.Tensor | PackedWeight,
    scale_up: torch.Tensor | None,
    scale_down: torch.Tensor | None,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    activation: str = "silu",
    gate: str | None = "stacked",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    bias_up: torch.Tensor | None = None,
    bias_down: torch.Tensor | None = None,
    input_scale_up: torch.Tensor | float | None = None,
    input_scale_down: torch.Tensor | float | None = None,
    granularity: str | None = None,
    expert_map: torch.Tensor | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The routed experts of a layer: for each token, the weighted sum of its experts' MLPs.

    Args:
        x: (T, H), in bf16 or fp16. The result has the same shape and type.
        w_up, w_down: FP8 (E, 2I, H) and (E, H, I). H and I are multiples of 16. Either may
            instead come from `pack`, and its scale is then None.
        scale_up, scale_down: For a weight (E, N, K): (E, N/128, K/128), (E, N, 1) or (E, 1, 1).
        topk_ids: (T, top-k), int32 or int64. An id that is no expert's adds exactly 0.
        topk_weights: (T, top-k), the router's weights.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu2", its square.
        gate: How w_up's rows hold the gate and the up projection: "stacked" (the gate's first) or
            "interleaved". With None there is no gate, and w_up is (E, I, H).
        limit, alpha, up_offset: The gated unit is activation(alpha * gate) / alpha * (up +
            up_offset). A limit first clamps the gate from above, and up on both sides.
        bias_up, bias_down: (E, 2I) and (E, H).
        input_scale_up, input_scale_down: A static scale for that projection's input.
        granularity: Of dynamic activation scales: "1x128", "row" or "tensor". By default, the one
            that goes with the weights' scales.
        expert_map: int32, from an id to an expert of these weights, or to -1.
        batch_invariant: Give each token the same bits whatever else is in the batch.
        out: Where to put the result. It may overlap x, and no other input.
    """
    args = MoeArguments(
        x, w_up, w_down, scale_up, scale_down, topk_ids, topk_weights,  # type: ignore[arg-type]
        activation, gate, limit, alpha, up_offset, bias_up, bias_down,
        input_scale_up, input_scale_down, granularity, expert_map, batch_invariant, out,
    )  # fmt: skip
    return operator(None, args.unwrapped(), False)


def layer_moe(x: torch.Tensor, **arguments: Any) -> torch.Tensor:
    """`moe` for a layer's experts, whose gate and up are known to be quantised as one matrix."""
    return operator(None, MoeArguments(x, **arguments).unwrapped(), True)


def programs(card: DeviceInfo, *args: Any, **options: Any) -> list[Program]:
    """All that `moe` may launch for such arguments, at any T and top-k. Meta tensors will do."""
    return operator.programs(card, None, MoeArguments(*args, **options).unwrapped(), True)


def _run(op: MoeOp, args: MoeArguments, one_matrix: bool) -> torch.Tensor:
    if not one_matrix:
        refuse_joined_halves(args)
    problem, out = describe(args), args.out
    if out is not None:
        _claim(out, args)
    if problem.slots == 0:
        return args.x.new_zeros(args.x.shape) if out is None else out.zero_()
    if (args.scale_up.dtype, args.scale_down.dtype) != (torch.float32, torch.float32):
        args = args._replace(scale_up=args.scale_up.float(), scale_down=args.scale_down.float())
        problem = describe(args)
    operands = operands_of(args)
    launch(op.kernels["moe"], problem, operands)
    return operands.out if out is None or operands.out is out else out.copy_(operands.out)


def _claim(out: torch.Tensor, args: MoeArguments) -> None:
    """Refuses an `out` that overlaps an input, and tells autograd that it is about to change."""
    if overlaps_itself(out):
        raise ValueError("out overlaps itself, as an expanded tensor does")
    for name, x in args._asdict().items():
        # x has been quantised before `out` is first written.
        if name not in ("x", "out") and isinstance(x, torch.Tensor) and overlap(out, x):
            raise ValueError(f"out overlaps {name}, which would change while it is read")
    defer(torch.autograd.graph.increment_version, out)


operator = Operator(
    "moe",
    MoeOp,
    _run,
    lambda args: args.x.new_empty(args.x.shape),
    weights=("w_up", "w_down", "scale_up", "scale_down"),
)
