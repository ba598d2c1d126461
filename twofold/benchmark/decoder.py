"""The set `layer`: a decoder layer under torch.compile, in bf16, on torch's FP8 and on ours.

All contenders start from the same module, and convert it in their own way.
"""

import copy
import importlib.util
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

import twofold
from twofold.benchmark import layers
from twofold.benchmark.report import Row, weight_bytes
from twofold.common import reference
from twofold.common.dtypes import E4M3
from twofold.common.gemm.random_inputs import generator

_LIMIT = 0.12  # of the error in what a layer adds to its input: each FP8 GEMM has nearly 4%
_PREFILL_WINDOWS = 4  # At the power limit, one window leaves ratios 10% apart between runs.


class Sizes(NamedTuple):
    hidden: int
    inner: int
    kv_heads: int
    head: int


class Step(NamedTuple):
    sequences: int
    tokens: int  # new ones, in each
    cached: int


LLAMA_3_70B = Sizes(8192, 28672, 8, 128)
STEPS = {
    "decode 1": Step(1, 1, 1024),
    "decode 16": Step(16, 1, 1024),
    "prefill 4096": Step(1, 4096, 0),
}


_linear = partial(nn.Linear, bias=False)


class Attention(nn.Module):
    """Llama's, with a cache that is just long enough, so that it needs no mask."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, _, kv_heads, self.head = sizes
        self.q, self.o = _linear(hidden, hidden), _linear(hidden, hidden)
        self.k, self.v = (_linear(hidden, kv_heads * self.head) for _ in range(2))

    def forward(self, x: torch.Tensor, context: tuple[torch.Tensor, ...]) -> Any:
        cos, sin, positions, keys, values = context
        projected = self.q(x), self.k(x), self.v(x)
        q, k, v = (each.unflatten(-1, (-1, self.head)).transpose(1, 2) for each in projected)

        def rotated(heads: torch.Tensor) -> torch.Tensor:
            low, high = heads.chunk(2, -1)
            return heads * cos + torch.cat((-high, low), -1) * sin

        keys.index_copy_(2, positions, rotated(k))
        values.index_copy_(2, positions, v)
        mixed = functional.scaled_dot_product_attention(
            rotated(q), keys, values, is_causal=len(positions) > 1, enable_gqa=True
        )
        return self.o(mixed.transpose(1, 2).flatten(2)), None


class Mlp(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = _linear(hidden, inner), _linear(hidden, inner)
        self.down = _linear(inner, hidden)

    def forward(self, x: torch.Tensor) -> Any:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class DecoderLayer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm_1, self.norm_2 = (nn.RMSNorm(sizes.hidden, 1e-5) for _ in range(2))
        self.attention, self.mlp = Attention(sizes), Mlp(sizes.hidden, sizes.inner)

    def forward(self, x: torch.Tensor, context: tuple[torch.Tensor, ...]) -> Any:
        x = x + self.attention(self.norm_1(x), context)[0]
        return x + self.mlp(self.norm_2(x))


class TorchLinear(nn.Module):
    """The row recipe on `torch._scaled_mm`. Inductor fuses its quantiser with what comes before."""

    def __init__(self, layer: nn.Linear, fast: bool) -> None:
        super().__init__()
        data, scale = self.quantize(layer.weight)
        self.weight, self.scale, self.fast = nn.Buffer(data), nn.Buffer(scale), fast

    @staticmethod
    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(E4M3).max
        return (x.float() / scale).to(E4M3), scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        data, scale = self.quantize(x.flatten(0, -2))
        y = torch._scaled_mm(
            data, self.weight.t(), scale, self.scale.t(),
            out_dtype=x.dtype, use_fast_accum=self.fast,
        )  # fmt: skip
        return y.view(*x.shape[:-1], -1)


def _on_torch(layer: nn.Module, fast: bool) -> None:
    for name, child in list(layer.named_modules()):
        if isinstance(child, nn.Linear):
            layer.set_submodule(name, TorchLinear(child, fast))


def _on_torchao(layer: nn.Module) -> None:
    ao = importlib.import_module("torchao.quantization")
    ao.quantize_(layer, ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()))


def _fused(layer: nn.Module, recipe: str) -> None:
    twofold.convert(layer, recipe)
    twofold.fuse(layer)


def contenders(recipes: Collection[str]) -> dict[str, Callable[[nn.Module], object]]:
    """What each does to a copy of the bf16 layer."""
    field: dict[str, Callable[[nn.Module], object]] = {"bf16": lambda layer: None}
    if "row" in recipes:
        field["torch row"] = partial(_on_torch, fast=False)
        field["torch row fast"] = partial(_on_torch, fast=True)
        if importlib.util.find_spec("torchao"):
            field["torchao row"] = _on_torchao
    for name in recipes:
        field[f"twofold {name}"] = partial(twofold.convert, recipe=name)
        field[f"twofold {name} fused"] = partial(_fused, recipe=name)
    return field


@torch.no_grad()
def race(case: str, settings: layers.Settings) -> list[Row]:
    step, sizes, rng = STEPS[case], LLAMA_3_70B, generator()
    source, inputs = _random_layer(sizes, rng), _inputs(step, sizes, rng)
    expected = (source(*inputs) - inputs[0]).double()
    torch.compiler.reset()

    def prepare(change: Callable[[nn.Module], object]) -> layers.Ready:
        change(layer := copy.deepcopy(source))
        call = partial(torch.compile(layer, fullgraph=True, dynamic=False), *inputs)
        # Every contender compiles one function again, and Dynamo limits that.
        with torch._dynamo.config.patch(recompile_limit=64):
            error = reference.relative_error(call() - inputs[0], expected)
        return layers.Ready([call], error, weight_bytes(layer))

    if step.tokens > 1:
        settings = settings._replace(window_ms=_PREFILL_WINDOWS * settings.window_ms)
    field = {name: partial(prepare, how) for name, how in contenders(settings.recipes).items()}
    return layers.race(case, field, settings, tokens=step.sequences * step.tokens, max_error=_LIMIT)


def _random_layer(sizes: Sizes, rng: torch.Generator) -> nn.Module:
    with torch.device("meta"):
        layer = DecoderLayer(sizes).bfloat16()
    for x in layer.to_empty(device=rng.device).parameters():
        x.normal_(std=x.shape[1] ** -0.5, generator=rng) if x.dim() == 2 else x.fill_(1)
    return layer


def _inputs(step: Step, sizes: Sizes, rng: torch.Generator) -> tuple[torch.Tensor, Any]:
    gaussian = partial(torch.randn, dtype=torch.bfloat16, device=rng.device, generator=rng)
    length = step.cached + step.tokens
    positions = torch.arange(step.cached, length, device=rng.device)
    rates = 500_000 ** -(torch.arange(0, sizes.head, 2, device=rng.device) / sizes.head)
    angles = positions[:, None] * rates.repeat(2)
    cache = (gaussian(step.sequences, sizes.kv_heads, length, sizes.head) for _ in range(2))
    x = gaussian(step.sequences, step.tokens, sizes.hidden)
    return x, (angles.cos().bfloat16(), angles.sin().bfloat16(), positions, *cache)
