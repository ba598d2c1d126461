"""Which programs a server will need, and building them in parallel. Needs no GPU."""

import logging
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from twofold.blackwell.kernel.dense_gemm import heuristic as blackwell_heuristic
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.common import cache
from twofold.common.device import BLACKWELL, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.common.gemm.scales import RECIPES
from twofold.common.kernel.quantize import Quantize, Task, empty_scale
from twofold.common.program import Program, build, entry_name
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.grouped_gemm import heuristic as grouped_heuristic
from twofold.ops.gemm import grouped
from twofold.ops.gemm.dense import Arguments, describe


def recipes_for(card: DeviceInfo) -> dict[str, tuple[str, str]]:
    return RECIPES | ({"mx": ("mx", "mx")} if card.arch == BLACKWELL else {})


def programs_for(
    card: DeviceInfo,
    weight_shape: Sequence[int],
    recipe: str,
    dtype: torch.dtype,
    bias: bool = False,
    static: bool = False,
    **options: Any,
) -> Iterator[Program]:
    """For one weight and every M: the GEMMs, and the quantisers of the weight and activations.

    The weight is (N, K), or (G, N, K) for experts. `dtype` is the model's. `options` are those of
    `scaled_mm`. With `static`, activations have one given scale, whatever the recipe.
    """
    *experts, n, k = weight_shape
    x, weight = (torch.empty(shape, dtype=E4M3, device="meta") for shape in ((1, k), weight_shape))
    if experts and card.arch == BLACKWELL:
        raise ValueError("there is no grouped GEMM for Blackwell, so a weight must be N,K")
    of_x, of_weight = recipes_for(card)[recipe]
    if static and recipe != "mx":
        of_x = "tensor"
    scales = empty_scale(x, of_x), empty_scale(weight, of_weight)
    biases = torch.empty(*experts, n, dtype=dtype, device="meta") if bias else None
    args = Arguments(
        x,
        weight.mT,
        scales[0],
        scales[1].mT if scales[1].dim() > 1 else scales[1],
        biases,
        **options,
    )
    if experts:
        offs = torch.empty(experts, dtype=torch.int32, device="meta")
        args = args._replace(offs=offs, use_fast_accum=False, promotion_interval=MMAS_PER_STAGE)
        yield from map(Gemm, grouped_heuristic.menu(grouped.describe(args).problem.variant))
    elif card.arch == BLACKWELL:
        yield from map(Tcgen05Gemm, blackwell_heuristic.menu(describe(args).problem.variant))
    else:
        yield from map(Gemm, heuristic.menu(describe(args).problem, card).all_traits)
    tasks = [Task.packed(granularity, 1, k, dtype) for granularity in (of_x, of_weight)]
    if of_x == "tensor":
        tasks.append(Task.packed(of_x, 1, k, dtype, given_scale=True))
    yield from map(Quantize().program, tasks)


def missing(programs: Sequence[Program], arch: int) -> list[Program]:
    return [program for program in programs if cache.read(entry_name(program, arch)) is None]


def build_all(programs: Sequence[Program], arch: int, jobs: int) -> None:
    """In processes, since the DSL compiles one program at a time. Each logs what it compiles."""
    if programs:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(jobs, len(programs)), context, _log_to_stderr) as pool:
            list(pool.map(partial(build, arch=arch), programs))


def _log_to_stderr() -> None:
    cache.log.addHandler(logging.StreamHandler())
    cache.log.setLevel(logging.INFO)
