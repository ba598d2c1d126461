"""Random operands with their scales, for timing and testing."""

import itertools
import random
from collections.abc import Callable, Sequence

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E8M0, FP8
from twofold.common.formats import SCALE_BLOCK, Granularity, scale_shape
from twofold.common.gemm.epilogue_ops import new_outputs
from twofold.common.gemm.problem import (
    Extras,
    GemmType,
    Problem,
    TileInput,
)
from twofold.common.memory import aligned_copy

Draw = Callable[[Sequence[int], torch.dtype, torch.Generator], torch.Tensor]


def generator(seed: int = 0, device: str = "cuda") -> torch.Generator:
    """Our own stream of random numbers, so that the user's is left as it was."""
    return torch.Generator(device).manual_seed(seed)


def gaussian(shape: Sequence[int], dtype: torch.dtype, rng: torch.Generator) -> torch.Tensor:
    """FP8 fills its range, as quantised data does. Zeros and small integers would run faster."""
    top, drawn = (torch.finfo(dtype).max, torch.bfloat16) if dtype in FP8 else (4.0, dtype)
    x = torch.randn(*shape, dtype=drawn, device=rng.device, generator=rng)
    return aligned_copy(x.mul_(top / 4).clamp_(-top, top).to(dtype))


def small_integers(shape: Sequence[int], dtype: torch.dtype, rng: torch.Generator) -> torch.Tensor:
    """Their sums are exact, so any difference from the reference is a fault."""
    x = torch.randint(-2, 3, tuple(shape), dtype=torch.float16, device=rng.device, generator=rng)
    return aligned_copy(x.to(dtype))


def operands_of(p: Problem, draw: Draw, rng: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """A as (L, M, K) and B as (weights, N, K), laid out as in `Problem.packed`."""
    v = p.variant
    sides = (p.batches, p.m, v.a.dtype, v.a_transposed), (p.weights, p.n, v.b.dtype, v.b_transposed)
    a, b = (
        draw((count, p.k, rows), dtype, rng).mT
        if transposed
        else draw((count, rows, p.k), dtype, rng)
        for count, rows, dtype, transposed in sides
    )
    if v.gemm_type.triangular:
        for x in (a, b.mT):
            x.triu_() if v.gemm_type is GemmType.UPPER else x.tril_()
    return a, b


def extras_of(p: Problem, rng: torch.Generator) -> Extras:
    """Tensors for all that a fused variant reads or writes."""
    v, n = p.variant, p.n // p.variant.n_per_output

    def tile_input(form: TileInput) -> torch.Tensor:
        shape = p.batches, p.m if form.by_row else 1, n if form.by_column else 1
        return small_integers(shape, form.dtype, rng)

    scale_d = index = None
    if v.d.block_scaled:
        shape = p.batches, ceil_div(n, SCALE_BLOCK), p.m
        scale_d = torch.zeros(shape, dtype=torch.float32, device=rng.device).mT
    if v.gather_a:
        index = torch.randint(p.m, (p.m,), dtype=torch.int32, device=rng.device, generator=rng)
    residual = None if v.residual is None else tile_input(v.residual)
    outputs = (
        new_outputs(v.op.op, torch.empty(0, device=rng.device), (p.batches, p.m, n)) if v.op else {}
    )
    return Extras(
        tuple(map(tile_input, v.op_inputs)), residual, scale_d, index, (*outputs.items(),)
    )


def random_scale(shape: Sequence[int], rng: torch.Generator) -> torch.Tensor:
    """Brings Gaussian E4M3 data back to about 1."""
    return (0.5 + torch.rand(tuple(shape), device=rng.device, generator=rng)) / 100


def random_mx_scale(shape: Sequence[int], rng: torch.Generator) -> torch.Tensor:
    """1/2, 1 or 2 for each run of an operand of that shape."""
    size = scale_shape(shape, Granularity.MX)
    exponents = torch.randint(126, 129, size, dtype=torch.uint8, device=rng.device, generator=rng)
    return exponents.view(E8M0)


def uneven_sizes(groups: int, rows: int, seed: int = 0) -> list[int]:
    """Routing as it is in practice: a group's share is the square of a uniform random number."""
    rng = random.Random(seed)
    shares = list(itertools.accumulate(rng.random() ** 2 for _ in range(groups)))
    ends = [round(rows * share / shares[-1]) for share in shares]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def ends_of(sizes: Sequence[int], device: torch.device | str) -> torch.Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
