"""`twofold compile`."""

import copy
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

import twofold
from twofold.cli.console import choice, out, refusals, sizes
from twofold.common.device import CARDS, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.common.jit import cache
from twofold.common.program import Program
from twofold.integrations.pretrained import require_transformers
from twofold.nn.layer import Layer
from twofold.nn.weights import float_dtype
from twofold.precompile.pool import build_all, missing
from twofold.precompile.programs import (
    model_programs,
    moe_programs,
    programs_for,
    recipes_for,
    weight_quantizer,
)

_FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_OUTPUTS = {**_FLOATS, "e4m3": E4M3}


def compile_ahead(
    gpu: Annotated[str, typer.Option(help=f"The server's card: {', '.join(CARDS)}.")],
    weight: Annotated[
        list[str] | None,
        typer.Option(help="A weight's shape N,K, or G,N,K for experts. May be repeated."),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help="tensor, row, block or, on Blackwell, mx. May be repeated; by default all."
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="Of what is quantised, and of the bias: bf16, fp16 or fp32. "
            "By default the model's own, or bf16."
        ),
    ] = None,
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
    model: Annotated[
        str | None,
        typer.Option(
            help="A model's name or folder: all that it needs after twofold.convert or, if it "
            "is a quantised checkpoint, after twofold.from_pretrained."
        ),
    ] = None,
    experts: Annotated[
        list[str] | None,
        typer.Option(help="E,H,I of SwiGLU experts, for twofold.moe. May be repeated."),
    ] = None,
    fuse: Annotated[
        bool, typer.Option("--fuse", help="With --model: also what it needs after twofold.fuse.")
    ] = False,
    training: Annotated[
        bool,
        typer.Option(
            "--training",
            help="With --model: what it needs after twofold.convert_for_training instead or, if "
            "it is an FP8 checkpoint, also for the backward pass.",
        ),
    ] = False,
) -> None:
    """Fill the cache with the kernels for a model or some weights, at every M. Needs no GPU."""
    with refusals():
        card = CARDS[choice("--gpu", gpu, CARDS)]
        if not (weight or model or experts):
            raise ValueError("give --model or --weight, or --experts")
        if (fuse or training) and not model:
            raise ValueError(f"{'--fuse' if fuse else '--training'} needs --model")
        shapes = [sizes("--weight", text, "N,K or G,N,K") for text in weight or ()]
        known = recipes_for(card) if model is None else RECIPES
        recipes = [choice("--recipe", name, known) for name in recipe or known]
        given = None if dtype is None else _FLOATS[choice("--dtype", dtype, _FLOATS)]
        options = {
            "out_dtype": _OUTPUTS[choice("--out-dtype", out_dtype or dtype or "bf16", _OUTPUTS)],
            "use_fast_accum": fast_accum,
            "promotion_interval": promotion_interval,
            "batch_invariant": batch_invariant,
        }
        groups = [
            programs_for(card, shape, name, given or torch.bfloat16, bias, static, **options)
            for shape in shapes
            for name in recipes
        ]
        for text in experts or ():
            layer = sizes("--experts", text, "E,H,I"), given or torch.bfloat16, bias, static
            groups += [moe_programs(card, name, *layer, batch_invariant) for name in recipes]
        if model is not None:
            flags = static, batch_invariant, fuse, training
            groups.append(_for_model(model, card, recipes, given, *flags))
        programs = list(dict.fromkeys(program for group in groups for program in group))
        if wanted := missing(programs, card.arch):
            cache.require_writable()
        build_all(wanted, card.arch, jobs, lines=True)
        if lost := missing(programs, card.arch):
            raise OSError(f"{len(lost)} kernels could not be saved in {cache.cache_dir()}")
    out.print(
        f"{len(programs)} kernels are in {cache.cache_dir()}; {len(wanted)} were compiled now.",
        soft_wrap=True,
    )


def _for_model(
    source: str,
    card: DeviceInfo,
    recipes: list[str],
    dtype: torch.dtype | None,
    static: bool,
    batch_invariant: bool,
    fuse: bool,
    training: bool,
) -> Iterator[Program]:
    """Of a float model only the config is read. An FP8 checkpoint is loaded on the CPU."""
    require_transformers("--model")
    import transformers

    from twofold.integrations.checkpoints.source import Source

    found = Source(source, {"trust_remote_code": False})
    if found.quantization_config():
        loaded = twofold.from_pretrained(
            source, batch_invariant=batch_invariant, dtype=dtype or "auto"
        )
        if fuse:
            twofold.fuse(loaded)
        yield from model_programs(loaded.to("meta"), card, float_dtype(loaded), training)
        return
    config = found.config
    dtype = dtype or config.dtype or torch.bfloat16
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    empty = found.skeleton(next(filter(None, named), transformers.AutoModel), dtype=dtype)
    for recipe in recipes:
        if batch_invariant and recipe == "tensor" and not static and len(recipes) > 1:
            continue  # `convert` refuses this one.
        twin = copy.deepcopy(empty)
        convert = twofold.convert_for_training if training else twofold.convert
        convert(twin, recipe, batch_invariant=batch_invariant and not static)
        for layer in (x for x in twin.modules() if isinstance(x, Layer)):
            if static:  # as calibration would leave it
                layer.input_scale, layer.batch_invariant = (
                    layer.weight_scale.new_empty(()),
                    batch_invariant,
                )
            yield weight_quantizer(layer, dtype)
        if fuse:
            twofold.fuse(twin)
        yield from model_programs(twin, card, dtype)
