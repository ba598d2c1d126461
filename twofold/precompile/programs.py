"""The programs that a weight or a model can need, at any number of rows. Needs no GPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from twofold.blackwell.kernel.dense_gemm import heuristic as blackwell_heuristic
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.common.device import BLACKWELLS, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.common.kernel.moe.arguments import X_TYPES
from twofold.common.kernel.moe.routing import ID_TYPES
from twofold.common.kernel.moe.testing import random_layer
from twofold.common.kernel.quantize import Quantize, Task, empty_scale
from twofold.common.program import Program
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.grouped_gemm import heuristic as grouped_heuristic
from twofold.nn.experts import Experts
from twofold.nn.fusion.modules import NAME, NO_NORM, FusedAttention, FusedLayer, FusedMlp
from twofold.nn.layer import Layer
from twofold.ops import moe
from twofold.ops.fused import gated_mlp, norm_linear
from twofold.ops.gemm import grouped
from twofold.ops.gemm.dense import Arguments, describe


def recipes_for(card: DeviceInfo) -> dict[str, tuple[str, str]]:
    return RECIPES | ({"mx": ("mx", "mx")} if card.arch in BLACKWELLS else {})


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
    weight = torch.empty(*weight_shape, dtype=E4M3, device="meta")
    of_x, of_weight = recipes_for(card)[recipe]
    if static and recipe != "mx":
        of_x = "tensor"
    biases = weight.new_empty(weight.shape[:-1], dtype=dtype) if bias else None
    yield from gemm_programs(card, of_x, weight, empty_scale(weight, of_weight), biases, **options)
    tasks = [Task.packed(each, 1, weight.shape[-1], dtype) for each in (of_x, of_weight)]
    if of_x == "tensor":
        tasks.append(tasks[0]._replace(given_scale=True))
    yield from map(Quantize().program, tasks)


def gemm_programs(
    card: DeviceInfo,
    granularity: str,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    **options: Any,
) -> Iterator[Program]:
    """The GEMMs of a weight and its scale, on any device, with activations of that granularity."""
    *experts, _, k = weight.shape
    if experts and card.arch in BLACKWELLS:
        raise ValueError("there is no grouped GEMM for Blackwell, so a weight must be N,K")
    x = torch.empty(1, k, dtype=E4M3, device="meta")
    scales = empty_scale(x, granularity), scale.mT if scale.dim() > 1 else scale
    if experts and scales[0].dim() == 2:  # So it has one reading, whatever G is.
        scales = scales[0][None], scales[1]
    args = Arguments(x, weight.mT, *scales, bias, **options)
    if experts:
        offs = torch.empty(experts, dtype=torch.int32, device="meta")
        args = args._replace(offs=offs, use_fast_accum=False, promotion_interval=MMAS_PER_STAGE)
        yield from map(Gemm, grouped_heuristic.menu(grouped.describe(args).problem.variant))
    elif card.arch in BLACKWELLS:
        yield from map(Tcgen05Gemm, blackwell_heuristic.menu(describe(args).problem.variant))
    else:
        yield from map(Gemm, heuristic.menu(describe(args).problem, card).all_traits)


def moe_programs(
    card: DeviceInfo,
    recipe: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    bias: bool = False,
    static: bool = False,
    batch_invariant: bool = False,
) -> Iterator[Program]:
    """For `twofold.moe` on SwiGLU experts of sizes (E, H, I), with any type of routing."""
    if card.arch in BLACKWELLS:
        raise ValueError("twofold.moe does not run on Blackwell")
    experts, hidden, inner = sizes
    layer = random_layer(experts, hidden, inner, recipe, dtype, bias, "meta")
    scale = 1.0 if static else None
    layer = layer._replace(
        input_scale_up=scale, input_scale_down=scale, batch_invariant=batch_invariant
    )
    for of_ids, of_weights in itertools.product(ID_TYPES, (dtype, torch.float32)):
        ids, weights = layer.topk_ids.to(of_ids), layer.topk_weights.to(of_weights)
        yield from moe.programs(card, *layer._replace(topk_ids=ids, topk_weights=weights))


def weight_quantizer(layer: Layer, dtype: torch.dtype) -> Program:
    """The program with which `convert` makes the layer's weight from one of that dtype."""
    granularity, width = RECIPES[layer.recipe][1], layer.in_features
    if layer.recipe == "tensor" and layer.weight.dim() == 3:  # Each expert is one long row.
        granularity, width = "row", width * layer.out_features
    return Quantize().program(Task.packed(granularity, 1, width, dtype))


def model_programs(model: torch.nn.Module, card: DeviceInfo, dtype: torch.dtype) -> list[Program]:
    """For a model on any device, "meta" too, whose activations have that dtype."""
    groups = (module_programs(module, card, dtype) for module in model.modules())
    return list(dict.fromkeys(program for group in groups for program in group))


@functools.singledispatch
def module_programs(module: Any, card: DeviceInfo, dtype: torch.dtype) -> Iterator[Program]:
    """The programs that a module launches itself, and not through its children.

    A new kind of module registers a function below. `warm_up` and `twofold compile --model` follow.
    """
    yield from ()


@module_programs.register
def _(layer: Layer, card: DeviceInfo, dtype: torch.dtype) -> Iterator[Program]:
    static = layer.input_scale is not None
    granularity = "tensor" if static else RECIPES[layer.recipe][0]
    yield from gemm_programs(
        card, granularity, layer.weight, layer.weight_scale, layer.bias,
        out_dtype=dtype, batch_invariant=layer.batch_invariant,
    )  # fmt: skip
    task = Task.packed(granularity, 1, layer.in_features, dtype, static)
    for aligned in (True, False):  # The input may be a slice, whose rows start anywhere.
        yield Quantize().program(task._replace(aligned=aligned))


@module_programs.register
def _(experts: Experts, card: DeviceInfo, dtype: torch.dtype) -> Iterator[Program]:
    if (arguments := experts.moe_arguments()) is not None and dtype in X_TYPES:
        x = torch.empty(1, experts.up.in_features, dtype=dtype, device="meta")
        ids = x.new_empty(1, 1, dtype=torch.int64)
        for kind in (dtype, torch.float32):  # Routers give their weights in either.
            yield from moe.programs(card, x, topk_ids=ids, topk_weights=ids.to(kind), **arguments)


@module_programs.register
def _(fused: FusedAttention, card: DeviceInfo, dtype: torch.dtype) -> Iterator[Program]:
    yield from norm_linear.programs(card, None, *fused.arguments(_input(fused, dtype), NO_NORM))


@module_programs.register
def _(fused: FusedMlp, card: DeviceInfo, dtype: torch.dtype) -> Iterator[Program]:
    if card.arch not in BLACKWELLS:
        arguments = fused.arguments(_input(fused, dtype), None, NO_NORM, False)
        yield from gated_mlp.programs(card, None, *arguments)


@module_programs.register
def _(fused: FusedLayer, card: DeviceInfo, dtype: torch.dtype) -> Iterator[Program]:
    norm, attention, _, mlp_norm, mlp, post_mlp = fused.children_of(fused.owner())
    if fused.norms[0] and (part := attention._modules.get(NAME)):
        arguments = part.arguments(_input(part, dtype), fused.norm(0, norm))
        yield from norm_linear.programs(card, None, *arguments)
    if fused.norms[1] and (part := mlp._modules.get(NAME)) and card.arch not in BLACKWELLS:
        x = _input(part, dtype)
        arguments = part.arguments(x, x, fused.norm(1, mlp_norm), post_mlp is None)
        yield from gated_mlp.programs(card, None, *arguments)


def _input(fused: FusedAttention | FusedMlp, dtype: torch.dtype) -> torch.Tensor:
    layer = fused.joined[0]
    return layer.weight.new_empty(2, layer.in_features, dtype=dtype)
