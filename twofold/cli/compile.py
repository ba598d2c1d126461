"""`twofold compile`."""

import os
from typing import Annotated

import torch
import typer

from twofold import precompile
from twofold.cli.console import choice, out, refusals, sizes
from twofold.common import cache
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3

_FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_OUTPUTS = {**_FLOATS, "e4m3": E4M3}
_MOST_JOBS = 16  # unless more are asked for: each loads its own compiler


def compile_ahead(
    gpu: Annotated[str, typer.Option(help=f"The server's card: {', '.join(CARDS)}.")],
    weight: Annotated[
        list[str], typer.Option(help="A weight's shape N,K, or G,N,K for experts. May be repeated.")
    ],
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help="tensor, row, block or, on Blackwell, mx. May be repeated; by default all."
        ),
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="Of what is quantised, and of the bias: bf16, fp16 or fp32.")
    ] = "bf16",
    out_dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16, fp32 or e4m3. By default, --dtype.")
    ] = None,
    bias: Annotated[bool, typer.Option("--bias", help="The layers have a bias.")] = False,
    static: Annotated[
        bool, typer.Option("--static", help="Activations have static scales.")
    ] = False,
    fast_accum: Annotated[
        bool, typer.Option("--fast-accum", help="As use_fast_accum=True.")
    ] = False,
    promotion_interval: int = 4,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant")] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes. By default one a core, up to 16.")
    ] = None,
) -> None:
    """Fill the cache with the kernels for some weights, at every M. Needs no GPU."""
    with refusals():
        card = CARDS[choice("--gpu", gpu, CARDS)]
        shapes = [sizes("--weight", text, "N,K or G,N,K") for text in weight]
        known = precompile.recipes_for(card)
        recipes = [choice("--recipe", name, known) for name in recipe or known]
        model_dtype = _FLOATS[choice("--dtype", dtype, _FLOATS)]
        options = {
            "out_dtype": _OUTPUTS[choice("--out-dtype", out_dtype or dtype, _OUTPUTS)],
            "use_fast_accum": fast_accum,
            "promotion_interval": promotion_interval,
            "batch_invariant": batch_invariant,
        }
        groups = (
            precompile.programs_for(card, shape, name, model_dtype, bias, static, **options)
            for shape in shapes
            for name in recipes
        )
        programs = list(dict.fromkeys(program for group in groups for program in group))
        if wanted := precompile.missing(programs, card.arch):
            cache.require_writable()
        precompile.build_all(
            wanted, card.arch, jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS)
        )
        if lost := precompile.missing(programs, card.arch):
            raise OSError(f"{len(lost)} kernels could not be saved in {cache.cache_dir()}")
    out.print(
        f"{len(programs)} kernels are in {cache.cache_dir()}; {len(wanted)} were compiled now.",
        soft_wrap=True,
    )
