"""The programs that a weight or a model can need, at any number of rows. Needs no GPU.

Nothing here knows which kernels an op launches. It makes the calls on meta tensors, and each
operator that they reach lists its own.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from twofold.common.device import BLACKWELLS, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES, SCALE_BLOCK
from twofold.common.kernel.moe.arguments import X_TYPES, meta_layer
from twofold.common.kernel.moe.routing import ID_TYPES
from twofold.common.kernel.quantize import Quantize, Task
from twofold.common.program import Program
from twofold.functional import quantize, scaled_grouped_mm, scaled_mm
from twofold.nn.analysis.twins import on_meta
from twofold.nn.experts import BatchedExperts, Experts
from twofold.nn.fusion.blocks import FusedBlock, example_calls
from twofold.nn.fusion.modules import NO_NORM, FusedAttention, FusedLayer, FusedMlp
from twofold.nn.fusion.override import NAME
from twofold.nn.layer import Layer
from twofold.nn.routing import route
from twofold.ops import GatedMmOp, MoeOp, ScaledGroupedMmOp, moe
from twofold.ops.fused import gated_mlp, norm_linear
from twofold.ops.kv_cache import write_kv_cache
from twofold.ops.operator import OPERATORS
from twofold.ops.paged_attention import PagedAttentionOp, paged_attention
from twofold.training.fusion import Joining
from twofold.training.modules import Fp8Experts, Fp8Linear, Fp8Module
from twofold.training.norm import Input, Norm

Tensor = torch.Tensor


class Rehearsal(TorchDispatchMode):
    """Gathers the programs behind the calls that are made inside it, whose inputs are on "meta"."""

    def __init__(self, card: DeviceInfo, dtype: torch.dtype, backward: bool = False) -> None:
        """`dtype` is the activations'. `backward` says whether frozen layers pass gradients."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.card, self.dtype, self.backward = card, dtype, backward
        self._found: dict[str, list[Program]] = {}  # by call, as a model repeats its layers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator := OPERATORS.get(func):
            layouts = tree_map_only(Tensor, lambda x: (x.dtype, x.shape, x.stride()), args)
            if (call := repr((func, layouts))) not in self._found:
                self._found[call] = operator.programs(self.card, *operator.arguments_of(args))
        return func(*args, **kwargs or {})

    def programs(self) -> list[Program]:
        return list(dict.fromkeys(itertools.chain(*self._found.values())))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")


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
    (*experts, n, k), (of_x, of_weight) = weight_shape, recipes_for(card)[recipe]
    if experts and not ScaledGroupedMmOp.serves(card):
        raise ValueError("there is no grouped GEMM for Blackwell, so a weight must be N,K")
    of_x = "tensor" if static and recipe != "mx" else of_x
    with Rehearsal(card, dtype) as casts:
        a, scale_a = quantize(casts.empty(2, k), of_x)
        b, scale_b = quantize(casts.empty(*weight_shape), of_weight)
        if of_x == "tensor":
            quantize(casts.empty(2, k), of_x, scale=scale_a)
    with Rehearsal(card, dtype) as gemm:
        operands = a, b.mT, scale_a, scale_b.mT if scale_b.dim() > 1 else scale_b
        biases = gemm.empty(*experts, n) if bias else None
        if experts:
            offs = gemm.empty(*experts, dtype=torch.int32)
            scaled_grouped_mm(*operands, offs, biases, out_dtype=options.get("out_dtype"))
        else:
            scaled_mm(*operands, biases, **options)
    yield from gemm.programs() + casts.programs()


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
    if not MoeOp.serves(card):
        raise ValueError("twofold.moe does not run on Blackwell")
    scale = 1.0 if static else None
    layer = meta_layer(sizes, recipe, dtype, bias)._replace(
        input_scale_up=scale, input_scale_down=scale, batch_invariant=batch_invariant
    )
    for of_ids, of_weights in itertools.product(ID_TYPES, (dtype, torch.float32)):
        ids, weights = layer.topk_ids.to(of_ids), layer.topk_weights.to(of_weights)
        yield from moe.programs(card, *layer._replace(topk_ids=ids, topk_weights=weights))


def paged_programs(card: DeviceInfo, dtype: torch.dtype, head_dim: int) -> list[Program]:
    """For `write_kv_cache`, and for `paged_attention` with any options."""
    if not PagedAttentionOp.serves(card):
        raise ValueError("twofold.paged_attention does not run on Blackwell")
    calls = Rehearsal(card, dtype)
    with calls:
        x, scales = calls.empty(1, 1, head_dim), dict[str, Any](k_scale=1.0, v_scale=1.0)
        # Meta tensors all start at address 0, so slices keep these from seeming to overlap.
        _, k, v = calls.empty(3, 16, 1, head_dim, dtype=E4M3).chunk(3)
        table, starts, lengths = (calls.empty(*n, dtype=torch.int32) for n in ((1, 1), (2,), (1,)))
        for softcap, invariant in itertools.product((None, 1.0), (False, True)):
            batch = table, starts, lengths
            paged_attention(
                x, k, v, *batch, **scales, softcap=softcap, out=x, batch_invariant=invariant
            )
        for of_slots in (torch.int64, torch.int32):
            write_kv_cache(x, x, k, v, calls.empty(1, dtype=of_slots), **scales)
    return calls.programs()


def weight_quantizer(layer: Layer, dtype: torch.dtype) -> Program:
    """The program with which `convert` makes the layer's weight from one of that dtype."""
    granularity, width = RECIPES[layer.recipe].weights, layer.in_features
    if layer.recipe == "tensor" and layer.weight.dim() == 3:  # Each expert is one long row.
        granularity, width = "row", width * layer.out_features
    return Quantize().program(Task.packed(granularity, 1, width, dtype))


def model_programs(
    model: torch.nn.Module, card: DeviceInfo, dtype: torch.dtype, backward: bool = False
) -> list[Program]:
    """For a model on any device. The other arguments are those of `Rehearsal`."""
    calls = Rehearsal(card, dtype, backward)
    with torch.inference_mode(False), torch.no_grad(), calls:
        for module in model.modules():
            rehearse(module, calls)
    return calls.programs()


@functools.singledispatch
def rehearse(module: Any, calls: Rehearsal) -> None:
    """Makes each kind of call that the module makes itself, and not through its children.

    A new kind of module registers a function below. `warm_up` and `twofold compile --model` follow.
    """


@rehearse.register
def _(layer: Layer, calls: Rehearsal) -> None:
    twin, (*experts, _, k) = on_meta(layer), layer.weight_shape
    offs = calls.empty(*experts, dtype=torch.int32) if experts else None
    for x in (calls.empty(2, k), calls.empty(2, k + 1)[:, 1:]):  # A slice's rows start anywhere.
        Layer.forward(twin, x, offs)
    if calls.backward and layer.layout is None:
        train_step(functools.partial(Layer.forward, twin), calls.empty(2, k).requires_grad_(), offs)


@rehearse.register
def _(experts: Experts, calls: Rehearsal) -> None:
    x, ids = calls.empty(2, experts.up.in_features), calls.empty(2, 2, dtype=torch.int64)
    for kind in (calls.dtype, torch.float32):  # Routers give their weights in either.
        if (arguments := experts.moe_arguments()) and x.dtype in X_TYPES:
            moe.layer_moe(x, topk_ids=ids, topk_weights=ids.to(kind), **arguments)
        if not isinstance(experts, BatchedExperts):  # Step by step, around its two layers.
            routing = route(x, ids, ids.to(kind), experts.num_experts, x.shape[1])
            routing.combine(routing.gather(x).to(kind))


@rehearse.register
def _(fused: FusedAttention, calls: Rehearsal) -> None:
    norm_linear(None, *fused.arguments(calls.empty(2, fused.joined[0].in_features), NO_NORM))


@rehearse.register
def _(fused: FusedMlp, calls: Rehearsal) -> None:
    if GatedMmOp.serves(calls.card):
        x = calls.empty(2, fused.joined[0].in_features)
        gated_mlp(None, *fused.arguments(x, None, NO_NORM, False))


@rehearse.register
def _(fused: FusedLayer, calls: Rehearsal) -> None:
    norm, attention, _, mlp_norm, mlp, post_mlp = fused.children_of(fused.owner())
    if fused.norms[0] and (part := attention._modules.get(NAME)):
        norm_linear(None, *part.arguments(calls.empty(2, part.width), fused.norm(0, norm)))
    if fused.norms[1] and (part := mlp._modules.get(NAME)) and GatedMmOp.serves(calls.card):
        x = calls.empty(2, part.width)
        gated_mlp(None, *part.arguments(x, x, fused.norm(1, mlp_norm), post_mlp is None))


@rehearse.register
def _(fused: FusedBlock, calls: Rehearsal) -> None:
    twin = on_meta(fused.owner())  # type: ignore[arg-type]
    for program, inputs in example_calls(twin, calls.dtype):
        if program.run is not None:
            program.run(None, twin, *inputs)


@rehearse.register
def _(module: Fp8Module, calls: Rehearsal) -> None:
    twin = on_meta(module)
    weight = getattr(twin, "weight" if isinstance(twin, Fp8Linear) else twin.parameter_names[0][0])
    width = weight.shape[-2 if twin.transposed_weights else -1]
    # Under autocast, which skips meta tensors, an input may still have the weights' type.
    twin._options = lambda x: module._options(x)._replace(dtype=calls.dtype)
    # The weight gradient sums over the tokens, so one block of them has a variant of its own.
    for dtype, tokens in itertools.product({calls.dtype, weight.dtype}, (2, 2 * SCALE_BLOCK)):
        x = calls.empty(tokens * weight.shape[:-2].numel(), width, dtype=dtype)
        ids = calls.empty(len(x), 2, dtype=torch.int64)
        routings = [(ids, ids.to(kind)) for kind in {calls.dtype, torch.float32}]
        for routing in routings if isinstance(twin, Fp8Experts) else [()]:
            twin.forward(x, *routing)
            for for_dx in (False, True):
                train_step(twin.forward, x.detach().requires_grad_(for_dx), *routing)


@rehearse.register
def _(fused: Joining, calls: Rehearsal) -> None:
    if not all(fused.joined):  # They have been converted since.
        return
    twin, layers = on_meta(fused), list(map(on_meta, fused.joined))
    twin.references, first = list(map(weakref.ref, layers)), layers[0]
    first._options = lambda x: fused.joined[0]._options(x)._replace(dtype=calls.dtype)
    for dtype, tokens in itertools.product({calls.dtype, first.weight.dtype}, (2, 2 * SCALE_BLOCK)):
        x = calls.empty(tokens, first.in_features, dtype=dtype)
        norm = calls.empty(first.in_features, dtype=dtype), Norm(1.0, 0.0)
        for of_norm in ((), norm) if fused.exclusive else [()]:
            twin.run(Input(x, *of_norm))
            for for_dx in (False, True):
                train_step(twin.run, Input(x.detach().requires_grad_(for_dx), *of_norm))


@torch.enable_grad()
def train_step(forward: Any, *inputs: Any) -> None:
    if (y := forward(*inputs)).requires_grad:
        y.backward(torch.empty_like(y))
