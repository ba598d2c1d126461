"""The set `four-bit`: GEMMs with MXFP4 and INT4 weights, beside those weights in FP8 and bf16."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import twofold
from twofold.benchmark import layers
from twofold.benchmark.report import Row
from twofold.common import reference
from twofold.common.bench import timing
from twofold.common.gemm.random_inputs import generator
from twofold.common.packing.testing import random_weight
from twofold.common.packing.weight import LAYOUTS

# The tokens, and the weight's shape. Each token goes to one expert, at random.
CASES = {f"dense {m}": (m, (28672, 4096)) for m in (1, 16, 128, 4096)} | {
    f"64 experts {rows}": (64 * rows, (64, 4096, 4096)) for rows in (1, 8, 32, 128, 512)
}
_LAYOUTS = {"mxfp4": "mxfp4", "int4": "int4-128-bfloat16"}
_LIMIT = 5e-3  # of the error against the dequantised operands: rounding to bf16 costs 1.7e-3
_CHECKED = 256  # columns


@torch.no_grad()
def race(case: str, settings: layers.Settings) -> list[Row]:
    (tokens, shape), rng = CASES[case], generator()
    a, scale_a = twofold.quantize(
        torch.randn(tokens, shape[-1], device=rng.device, generator=rng), "1x128"
    )
    x, sizes = twofold.dequantize(a, scale_a), None
    options: dict[str, Any] = {}
    if len(shape) == 3:
        ids = torch.randint(shape[0], (tokens,), device=rng.device, generator=rng)
        sizes = ids.bincount(minlength=shape[0]).tolist()
        options["offs"] = torch.tensor([*itertools.accumulate(sizes)], device=rng.device).int()
    multiply = partial(twofold.scaled_grouped_mm if sizes else twofold.scaled_mm, a, **options)

    def ready(
        call: Callable[..., torch.Tensor], stored: list[torch.Tensor], values: torch.Tensor
    ) -> layers.Ready:
        """`call` takes a copy of the `stored` tensors, which hold those `values`."""
        size = sum(each.nbytes for each in stored)
        copies = ([each.clone() for each in stored] for _ in range(timing.cold_copies(size) - 1))
        calls = [partial(call, *each) for each in (stored, *copies)]
        exact = reference.exact_product(x, values[..., :_CHECKED, :].mT, 1.0, 1.0, sizes)
        return layers.Ready(calls, reference.relative_error(calls[0]()[:, :_CHECKED], exact), size)

    def packed(layout: str) -> layers.Ready:
        w = random_weight(shape, LAYOUTS[layout], rng)

        def call(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
            return multiply(twofold.PackedWeight(data, scale, layout, w.k).mT, scale_a, None)

        return ready(call, [w.data, w.scale], w.dequantize())

    def wide() -> torch.Tensor:
        return random_weight(shape, LAYOUTS["mxfp4"], rng).dequantize(torch.bfloat16)

    def fp8() -> layers.Ready:
        stored = twofold.quantize(wide(), "128x128")
        return ready(
            lambda w, scale: multiply(w.mT, scale_a, scale.mT),
            [*stored],
            twofold.dequantize(*stored),
        )

    def bf16() -> layers.Ready:
        weight, product = (
            wide(),
            partial(functional.grouped_mm if sizes else torch.mm, x.bfloat16(), **options),
        )
        return ready(lambda w: product(w.mT), [weight], weight)

    field: dict[str, Any] = {"bf16": bf16, "twofold block": fp8}
    field |= {f"twofold {name}": partial(packed, layout) for name, layout in _LAYOUTS.items()}
    flops = 2 * tokens * shape[-2] * shape[-1]
    return layers.race(case, field, settings, tokens=tokens, max_error=_LIMIT, flops=flops)
