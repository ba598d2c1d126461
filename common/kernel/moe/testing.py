"""Random MoE layers, and the float64 reference that their results are held against."""

from typing import Any

import torch

from twofold.common.dsl.cast import TINY
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES, scale_shape
from twofold.common.gemm.scales import spread
from twofold.common.kernel.moe.arguments import MoeArguments, activation_of, by_expert, describe
from twofold.common.kernel.moe.problem import Projection
from twofold.common.packing.base import PackedFormat
from twofold.common.packing.testing import random_weight
from twofold.common.packing.weight import LAYOUTS, PackedWeight
from twofold.common.reference import amax, saturate

_LARGEST = torch.finfo(E4M3).max


def random_layer(
    experts: int,
    hidden: int,
    inner: int,
    recipe: str = "block",
    dtype: torch.dtype = torch.bfloat16,
    biased: bool = False,
    device: str = "cuda",
    **options: Any,
) -> MoeArguments:
    """With no tokens yet. Its scales all differ, and its activations are of about unit size.

    `recipe` may also be the layout of packed weights, which then come in their parts.
    """
    if recipe in LAYOUTS:
        options |= {"layout_up": recipe, "layout_down": recipe}

    def projection(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        bias = torch.randn(experts, n, dtype=dtype, device=device) if biased else None
        if recipe in LAYOUTS:
            packed = random_weight((experts, n, k), LAYOUTS[recipe], device, size=k**-0.5)
            return packed.data, packed.scale, bias
        weight = torch.empty(experts, n, k, dtype=E4M3, device=device)
        for some in weight.split(max(1, (1 << 26) // (n * k))):
            some.copy_(saturate(100 * torch.randn(some.shape, device=device), E4M3))
        shape = scale_shape((n, k), RECIPES[recipe].weights) or (1, 1)
        scale = (0.5 + torch.rand(experts, *shape, device=device)) / (100 * k**0.5)
        return weight, scale, bias

    rows = inner * (2 if options.get("gate", "stacked") else 1)
    w_up, scale_up, options["bias_up"] = projection(rows, hidden)
    w_down, scale_down, options["bias_down"] = projection(hidden, inner)
    x = torch.empty(0, hidden, dtype=dtype, device=device)
    ids = x.new_empty(0, 1, dtype=torch.int64)
    return MoeArguments(x, w_up, w_down, scale_up, scale_down, ids, ids.float(), **options)


def with_tokens(layer: MoeArguments, tokens: int, top_k: int) -> MoeArguments:
    """Gaussian tokens, routed evenly at random."""
    x = layer.x.new_empty(tokens, layer.x.shape[1]).normal_()
    choices = len(layer.w_up if layer.expert_map is None else layer.expert_map)
    logits, ids = torch.randn(tokens, choices, device=x.device).topk(top_k)
    return layer._replace(x=x, topk_ids=ids, topk_weights=logits.softmax(-1))


def exact_moe(args: MoeArguments, rounds: tuple[torch.dtype, ...] = ()) -> torch.Tensor:
    """The layer in float64, on its dequantised weights.

    With FP8 in `rounds`, both GEMMs' inputs are quantised as the kernels do it. With x's type too,
    the second one's is first rounded to that, as when it is quantised by a pass of its own.
    """
    args = args.unwrapped()
    p, ids, x = describe(args), args.topk_ids.long(), args.x.double()
    if args.expert_map is not None:
        table = torch.cat([args.expert_map.long(), ids.new_full((1,), -1)])
        ids = table[ids.where((ids >= 0) & (ids < len(args.expert_map)), -1)]
    tokens, choices = ((ids >= 0) & (ids < p.experts)).nonzero(as_tuple=True)
    experts = ids[tokens, choices]
    if E4M3 in rounds:
        x = _quantized(x, p.up.granularity, args.input_scale_up)
    h = _project(x[tokens], experts, p.up, args.w_up, args.scale_up, args.bias_up)
    halves = {None: (h,), "stacked": h.chunk(2, 1), "interleaved": (h[:, ::2], h[:, 1::2])}
    h = activation_of(args).reference(*halves[args.gate])
    if args.x.dtype in rounds:
        h = h.to(args.x.dtype).double()
    if E4M3 in rounds and len(h):
        h = _quantized(h, p.down.granularity, args.input_scale_down)
    y = _project(h, experts, p.down, args.w_down, args.scale_down, args.bias_down)
    return torch.zeros_like(x).index_add_(0, tokens, y * args.topk_weights[tokens, choices, None])


def _project(
    x: torch.Tensor,
    experts: torch.Tensor,
    p: Projection,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: Any,
) -> torch.Tensor:
    y, scale = x.new_empty(len(x), p.n), by_expert(scale).expand(len(weight), -1, -1)
    order, (used, counts) = experts.argsort(), experts.unique(return_counts=True)
    for expert, rows in zip(used.tolist(), order.split(counts.tolist()), strict=False):
        if isinstance(form := p.variant.b, PackedFormat):
            exact = PackedWeight(weight[expert], scale[expert], form.name, p.k).dequantize(x.dtype)
        else:
            exact = weight[expert].double() * spread(scale[expert].double(), weight.shape[1:])
        y[rows] = x[rows] @ exact.T
    return y if bias is None else y + bias[experts]


def _quantized(x: torch.Tensor, granularity: str, static: Any) -> torch.Tensor:
    # In float64: torch's fp32 would multiply by 1 / 448, and so round many ties the other way.
    found = (amax(x, granularity) / _LARGEST).float().clamp(min=TINY)
    scale = spread(found, x.shape) if static is None else static
    return saturate(x / scale, E4M3).double() * scale


def token_errors(result: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Each token's relative error. A NaN, or anything but 0 in place of 0, is infinitely wrong."""
    errors: torch.Tensor = (result.double() - exact).norm(dim=1)
    errors = (errors / exact.norm(dim=1)).where(errors != 0, 0)
    return errors.nan_to_num(torch.inf, torch.inf)
