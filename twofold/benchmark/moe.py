"""The set `experts`: a whole MoE layer, in bf16 under torch.compile and on `twofold.moe`."""

from functools import partial

import torch
from torch.nn import functional

from twofold.benchmark import layers
from twofold.benchmark.report import Row
from twofold.common import reference
from twofold.common.formats import RECIPES
from twofold.common.kernel.moe.arguments import MoeArguments
from twofold.common.kernel.moe.testing import exact_moe, random_layer, with_tokens
from twofold.functional import dequantize
from twofold.ops.moe import moe

# (experts, H, I), and top-k
LAYERS = {
    "Qwen3-30B-A3B": ((128, 2048, 768), 8),
    "DeepSeek-V3/8": ((256, 7168, 256), 8),
    "Mixtral-8x7B": ((8, 4096, 14336), 2),
}
CASES = {f"{name} {tokens}": (name, tokens) for name in LAYERS for tokens in (1, 16, 256, 4096)}
_LIMIT = 0.07  # of the error: quantising the two GEMMs' inputs costs nearly 5%
_CHECKED = 16  # tokens


def bf16_moe(*tensors: torch.Tensor) -> torch.Tensor:
    """The usual way in PyTorch: a sort, two grouped GEMMs and a weighted sum."""
    x, w_up, w_down, ids, weights = tensors
    experts, order = ids.flatten().sort()
    every = torch.arange(len(w_up), device=x.device)
    offs = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[order // ids.shape[1]], w_up.mT, offs=offs).chunk(2, -1)
    y = functional.grouped_mm(functional.silu(gate) * up, w_down.mT, offs=offs)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (y[rows.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


@torch.no_grad()
def race(case: str, settings: layers.Settings) -> list[Row]:
    name, tokens = CASES[case]
    (experts, hidden, inner), top_k = LAYERS[name]

    def routings(recipe: str) -> list[MoeArguments]:
        """With few tokens, several take turns, so that no weight is found in L2."""
        torch.manual_seed(0)
        layer = random_layer(experts, hidden, inner, recipe)
        torch.manual_seed(1)
        return [with_tokens(layer, tokens, top_k) for _ in range(8 if tokens < 256 else 1)]

    def ours(recipe: str) -> layers.Ready:
        first, *_ = every = routings(recipe)
        calls = [partial(moe, **args.keywords()) for args in every]
        stored = sum(x.nbytes for x in (first.w_up, first.w_down, first.scale_up, first.scale_down))
        return layers.Ready(calls, _error(calls[0](), first), stored)

    def bf16() -> layers.Ready:
        first, *_ = every = routings("block")
        pairs = (first.w_up, first.scale_up), (first.w_down, first.scale_down)
        stacks = [
            torch.stack([dequantize(*each, torch.bfloat16) for each in zip(*pair, strict=True)])
            for pair in pairs
        ]
        torch.compiler.reset()
        compiled = torch.compile(bf16_moe, fullgraph=True, dynamic=False)
        calls = [partial(compiled, a.x, *stacks, a.topk_ids, a.topk_weights) for a in every]
        return layers.Ready(calls, _error(calls[0](), first), sum(x.nbytes for x in stacks))

    field = {f"twofold {x}": partial(ours, x) for x in settings.recipes if x in RECIPES}
    flops = 6 * tokens * top_k * hidden * inner
    return layers.race(
        case, {"bf16": bf16} | field, settings, tokens=tokens, max_error=_LIMIT, flops=flops
    )


def _error(result: torch.Tensor, args: MoeArguments) -> float:
    x, ids, weights = (each[:_CHECKED] for each in (args.x, args.topk_ids, args.topk_weights))
    exact = exact_moe(args._replace(x=x, topk_ids=ids, topk_weights=weights))
    return reference.relative_error(result[:_CHECKED], exact)
