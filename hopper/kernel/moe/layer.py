"""The launches of an MoE layer.

    sort -> quantise x [-> dispatch] -> up GEMM: gather, gate, quantise -> down GEMM -> combine

No kernel reads a value on the host, so a CUDA graph follows new routing.
"""

from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK, Granularity, QuantizedWeight
from twofold.common.gemm.kernel import run
from twofold.common.gemm.problem import Extras, Operands, Problem, ScaleStrides, Strides
from twofold.common.kernel.moe.combine import combine
from twofold.common.kernel.moe.dispatch import dispatch
from twofold.common.kernel.moe.problem import MoeOperands, MoeProblem, Projection
from twofold.common.kernel.moe.sort import Sorted, sort_by_expert
from twofold.common.kernel.quantize import Quantize, Task, empty_scale
from twofold.common.kernel.quantize.program import QuantizeParams
from twofold.common.kernel_base import current_listing
from twofold.hopper.kernel.gemm.launch import Plan, launcher
from twofold.hopper.kernel.moe.plan import MoePlan, Step


class Quantized(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor

    @property
    def strides(self) -> ScaleStrides:
        if self.scale.dim() < 2:
            return ScaleStrides()
        return ScaleStrides(
            0, self.scale.stride(0), self.scale.stride(1) * (self.scale.shape[1] > 1)
        )


def launch_layer(p: MoeProblem, plan: MoePlan, t: MoeOperands) -> None:
    """Launches on the current stream of the operands' device, which must be current."""
    routing = sort_by_expert(t.ids, p.experts, t.expert_map) if plan.sorts else None
    hidden = _up(p, plan, t, routing)
    y = t.x.new_empty((p.slots, p.down.n))
    _multiply(plan.down_step(p), p.down, hidden, t.down, y, routing.ends if routing else t.ids)
    if routing:
        combine(y, routing.rows, t.weights, t.out)
    else:
        combine(y, t.ids, t.weights, t.out, p.experts)


def _up(p: MoeProblem, plan: MoePlan, t: MoeOperands, routing: Sorted | None) -> Quantized:
    """The second GEMM's input, with a row for each slot."""
    hidden = t.x.new_empty((p.slots, p.down.k), dtype=E4M3 if plan.quantizes else t.x.dtype)
    static = t.down.input_scale
    if p.down.granularity == Granularity.TENSOR and static is None:
        hidden.zero_()  # Rows that no slot writes must not reach the amax.
    found = (
        empty_scale(hidden, Granularity.ROW_BLOCK) if plan.quantizes and static is None else None
    )
    x = _quantize(t.x, p.up, t.up.input_scale, gathered=plan.sorts)
    if routing:
        x, index = (
            (x, routing.tokens) if plan.gathers else (Quantized(*dispatch(*x, routing)), None)
        )
        d, rows, extras = hidden, routing.ends, Extras(scale_d=found, a_index=index)
    else:
        d, rows = _by_choice(hidden, p), t.ids
        extras = Extras(scale_d=None if found is None else _by_choice(found, p))
    _multiply(plan.up_step(p), p.up, x, t.up, d, rows, extras, static)
    scale = static if found is None else found
    if plan.quantizes and scale is not None:
        return Quantized(hidden, scale)
    return _quantize(hidden, p.down, static, gathered=False)


def _by_choice(x: torch.Tensor, p: MoeProblem) -> torch.Tensor:
    """A matrix with a row for each slot, as (top-k, tokens, width)."""
    return x.view(p.tokens, p.top_k, x.shape[1]).transpose(0, 1)


def _quantize(
    x: torch.Tensor, projection: Projection, static: torch.Tensor | None, gathered: bool
) -> Quantized:
    (rows, width), granularity = x.shape, projection.granularity
    if static is not None:
        scale = static
    elif (
        gathered and granularity == Granularity.ROW_BLOCK
    ):  # A row's scales then share a cache line.
        scale = x.new_empty((rows, ceil_div(width, SCALE_BLOCK)), dtype=torch.float32)
    else:
        scale = empty_scale(x, granularity)
    result = Quantized(x.new_empty(x.shape, dtype=E4M3), scale)
    of_scale = result.strides.batch, result.strides.row, result.strides.block
    layout = QuantizeParams(1, rows, width, (0, x.stride(0)), of_scale)
    Quantize()(Task(granularity, x.dtype, E4M3, projection.static, True, layout), x, *result)
    return result


def _multiply(
    step: Step,
    projection: Projection,
    a: Quantized,
    b: QuantizedWeight,
    d: torch.Tensor,
    rows: torch.Tensor,
    extras: Extras | None = None,
    scale_result: torch.Tensor | None = None,
) -> None:
    batches, device = d.shape[0] if d.dim() == 3 else 1, d.get_device()
    problem = Problem(
        d.shape[-2], projection.n, projection.k, batches,
        Strides.of(a.data), Strides.of(b.weight), Strides.of(d),
        step.variant, a.strides, projection.scale, groups=b.weight.shape[0], offsets=True,
    )  # fmt: skip
    operands = Operands(a.data, b.weight, d, a.scale, b.scale, b.bias, scale_result, rows)
    plan = Plan(step.config, parts=step.parts)
    if listing := current_listing():
        listing.programs.append(plan.program(problem))
    else:
        run(launcher(problem, plan, device), problem, device, operands, extras)
