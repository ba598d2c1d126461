"""The set `attention`: `twofold.attention` from bf16 tensors, beside attention in bf16."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import twofold
from twofold.benchmark import layers
from twofold.benchmark.report import Row
from twofold.common.gemm.random_inputs import generator
from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention import testing


class Case(NamedTuple):
    heads: int
    kv_heads: int
    tokens: int
    head_dim: int
    is_causal: bool

    def __str__(self) -> str:
        mask = "causal" if self.is_causal else "full"
        return f"{self.tokens} {mask}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


_CASES = [Case(32, 8, tokens, 128, True) for tokens in (2048, 4096, 8192, 32768)]
_CASES += [Case(24, 24, 16384, 128, False), Case(48, 48, 16384, 64, False)]
CASES = {str(case): case for case in _CASES}


def race(name: str, settings: layers.Settings) -> list[Row]:
    case, rng = CASES[name], generator()
    qkv = [
        testing.gaussian_heads((1, heads, case.tokens, case.head_dim), torch.bfloat16, rng)
        for heads in (case.heads, case.kv_heads, case.kv_heads)
    ]
    rows = testing.checked_rows(case.tokens, rng.device, most=256)
    exact = testing.exact_attention(*qkv, is_causal=case.is_causal, rows=rows)

    def prepare(attend: Callable[..., torch.Tensor]) -> layers.Ready:
        call = partial(attend, *qkv, is_causal=case.is_causal, enable_gqa=True)
        return layers.Ready([call], relative_error(call()[:, :, rows], exact))

    field: dict[str, Callable[..., torch.Tensor]] = {
        "bf16 cuDNN": partial(_torchs, SDPBackend.CUDNN_ATTENTION),
        "bf16 FlashAttention-4": _flash_attention_4,
        "twofold": twofold.attention,
    }
    each = testing.flops_per_head((case.tokens, case.tokens), case.head_dim, case.is_causal)
    return layers.race(
        name,
        {contender: partial(prepare, attend) for contender, attend in field.items()},
        settings,
        tokens=case.tokens,
        max_error=testing.MAX_ERROR,
        flops=case.heads * each,
    )


def _torchs(backend: SDPBackend, *qkv: Any, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, **options)


def _flash_attention_4(*qkv: torch.Tensor, is_causal: bool, enable_gqa: bool) -> Any:
    flash = importlib.import_module("flash_attn.cute")  # Without it, this contender is "refused".
    output, _ = flash.flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=is_causal)
    return output.transpose(1, 2)
