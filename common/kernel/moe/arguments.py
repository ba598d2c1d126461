"""The arguments of `twofold.moe`: their checks, and the problem that they describe."""

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3, FLOATS, FP8, SCALES, require_tensor
from twofold.common.formats import (
    RECIPES,
    SCALE_BLOCK,
    Format,
    Granularity,
    QuantizedWeight,
    scale_shape,
)
from twofold.common.gemm.epilogue_ops import ACTIVATIONS, Activation, Glu, freeze
from twofold.common.gemm.problem import MAX_SIZE, GemmType, ScaleStrides, Variant, check_sizes
from twofold.common.gemm.scales import (
    ScaleForm,
    bands_of_halves,
    joined_halves_error,
    require_scale,
    scale_form,
)
from twofold.common.harness import require_choice
from twofold.common.kernel.moe.problem import MoeOperands, MoeProblem, Projection
from twofold.common.kernel.moe.routing import ID_TYPES
from twofold.common.kernel.moe.sort import MAX_EXPERTS
from twofold.common.memory import ALIGNMENT, addressable, aligned
from twofold.common.packing.weight import LAYOUTS, PackedWeight, shape_of_parts

X_TYPES = torch.bfloat16, torch.float16
GATES = "stacked", "interleaved", None
GRANULARITIES = "1x128", "row", "tensor"


class MoeArguments(NamedTuple):
    x: torch.Tensor
    w_up: torch.Tensor
    w_down: torch.Tensor
    scale_up: torch.Tensor
    scale_down: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    activation: str = "silu"
    gate: str | None = "stacked"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    bias_up: torch.Tensor | None = None
    bias_down: torch.Tensor | None = None
    input_scale_up: torch.Tensor | float | None = None
    input_scale_down: torch.Tensor | float | None = None
    granularity: str | None = None
    expert_map: torch.Tensor | None = None
    batch_invariant: bool = False
    out: torch.Tensor | None = None
    # Where a weight and its scale are the tensors of a `PackedWeight`.
    layout_up: str | None = None
    layout_down: str | None = None

    def unwrapped(self) -> "MoeArguments":
        """With each `PackedWeight` in its parts, as an operator takes it."""
        if not (isinstance(self.w_up, PackedWeight) or isinstance(self.w_down, PackedWeight)):
            return self
        changes: dict[str, Any] = {}
        up, down = (tuple(getattr(w, "shape", ())) for w in (self.w_up, self.w_down))
        for name in ("up", "down"):
            if isinstance(w := getattr(self, f"w_{name}"), PackedWeight):
                if getattr(self, f"scale_{name}") is not None:
                    raise ValueError(f"w_{name} holds its scales, so scale_{name} must be None")
                if w.transposed or len(down) != 3 or up != _shape_of_up(down, self.gate):
                    raise ValueError(
                        f"w_up and w_down must be (E, 2I, H) and (E, H, I), as packed; got {up} "
                        f"and {down} with gate={self.gate!r}"
                    )
                changes[f"w_{name}"], changes[f"scale_{name}"] = w.data, w.scale
                changes[f"layout_{name}"] = w.layout
        return self._replace(**changes)

    def keywords(self) -> dict[str, Any]:
        """As `twofold.moe` takes them, with each `PackedWeight` whole again."""
        given = self._asdict()
        for name, size in (("up", 1), ("down", 2)):
            if layout := given.pop(f"layout_{name}"):
                parts = given[f"w_{name}"], given[f"scale_{name}"], layout, _sizes(self)[size]
                given[f"w_{name}"], given[f"scale_{name}"] = PackedWeight(*parts), None
        return given


def meta_layer(
    sizes: Sequence[int],
    recipe: str = "block",
    dtype: torch.dtype = torch.bfloat16,
    biased: bool = False,
) -> MoeArguments:
    """A token and SwiGLU experts of sizes (E, H, I), with no memory, to list their programs."""
    experts, hidden, inner = sizes
    empty = partial(torch.empty, device="meta")
    arguments: dict[str, Any] = {}
    for name, shape in (("up", (experts, 2 * inner, hidden)), ("down", (experts, hidden, inner))):
        arguments[f"w_{name}"] = empty(shape, dtype=E4M3)
        arguments[f"scale_{name}"] = empty(scale_shape(shape, RECIPES[recipe].weights))
        arguments[f"bias_{name}"] = empty(shape[:2], dtype=dtype) if biased else None
    x, ids = empty(1, hidden, dtype=dtype), empty(1, 1, dtype=torch.int64)
    return MoeArguments(x, topk_ids=ids, topk_weights=ids.float(), **arguments)


def describe(args: MoeArguments) -> MoeProblem:
    """Checks the arguments, all but their devices. Only the count of tokens stays symbolic."""
    _check_options(args)
    experts, hidden, inner = _sizes(args)
    tokens, top_k = _routing_sizes(args)
    rows = inner * (2 if args.gate else 1)
    check_sizes(tokens * top_k, max(rows, hidden), max(hidden, inner), 1)
    up = _form("scale_up", args.scale_up, experts, rows, hidden)
    down = _form("scale_down", args.scale_down, experts, hidden, inner)
    granularity = args.granularity or _granularity_for(up, down, args)
    problem = MoeProblem(
        *(tokens, top_k, experts),
        _projection("up", args, up, (experts, rows, hidden), granularity),
        _projection("down", args, down, (experts, hidden, inner), granularity),
        *(args.topk_ids.dtype, args.topk_weights.dtype),
        *(args.expert_map is not None, bool(args.batch_invariant)),
    )
    dynamic = not (problem.up.static and problem.down.static)
    if args.batch_invariant and granularity == "tensor" and dynamic:
        raise ValueError(
            "batch_invariant=True needs scales that do not depend on the other tokens: pass "
            'granularity="row", or both input scales'
        )
    return problem


def is_supported(experts: int, hidden: int, inner: int) -> bool:
    is_aligned = all(size and size % ALIGNMENT == 0 for size in (hidden, inner))
    return is_aligned and 1 <= experts <= MAX_EXPERTS


def operands_of(args: MoeArguments) -> MoeOperands:
    """Copies of whatever the kernels cannot use in place. The weights' scales must be fp32."""

    granularity = describe(args).up.granularity
    recipe = next(name for name, each in RECIPES.items() if each.activations == granularity)

    def packed(x: Any) -> Any:
        return None if x is None else x.contiguous()

    def weights(w: torch.Tensor, scale: torch.Tensor, bias: Any, static: Any) -> QuantizedWeight:
        if isinstance(static, torch.Tensor):
            static = static.float().reshape(())
        elif static is not None:
            static = w.new_full((), static, dtype=torch.float32)
        return QuantizedWeight(recipe, aligned(w), scale, packed(bias), static)

    x, out = args.x, args.out
    return MoeOperands(
        aligned(x),
        weights(args.w_up, args.scale_up, args.bias_up, args.input_scale_up),
        weights(args.w_down, args.scale_down, args.bias_down, args.input_scale_down),
        *(packed(args.topk_ids), packed(args.topk_weights), packed(args.expert_map)),
        out if out is not None and addressable(out) else x.new_empty(x.shape),
    )


def _check_options(args: MoeArguments) -> None:
    choices = {"activation": (*ACTIVATIONS,), "gate": GATES, "granularity": (*GRANULARITIES, None)}
    for name, allowed in choices.items():
        require_choice(name, getattr(args, name), allowed)
    for name in ("alpha", "up_offset", *["limit"] * (args.limit is not None)):
        value, positive = getattr(args, name), name != "up_offset"
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number; got {type(value).__name__}")
        if not math.isfinite(value) or (positive and value <= 0):
            raise ValueError(f"{name} must be finite{' and positive' * positive}; got {value}")
    if not args.gate and (args.limit, args.alpha, args.up_offset) != (None, 1, 0):
        raise ValueError("limit, alpha and up_offset need a gate, but gate=None")


def _sizes(args: MoeArguments) -> tuple[int, int, int]:
    """The count of experts, H and I."""
    of_up, of_down = ((torch.uint8,) if x else FP8 for x in (args.layout_up, args.layout_down))
    kinds = {"x": (X_TYPES, "T, H"), "w_up": (of_up, "E, 2I, H"), "w_down": (of_down, "E, H, I")}
    for name, (dtypes, dims) in kinds.items():
        require_tensor(name, x := getattr(args, name), dtypes)
        if x.dim() != len(dims.split()):
            raise ValueError(f"{name} must have shape ({dims}); got {tuple(x.shape)}")
    up, down = tuple(args.w_up.shape), tuple(args.w_down.shape)
    if args.layout_up:
        up = shape_of_parts("w_up", args.w_up, args.scale_up, args.layout_up, args.x.shape[1])
    if args.layout_down:
        inner = up[1] // (2 if args.gate else 1)
        down = shape_of_parts("w_down", args.w_down, args.scale_down, args.layout_down, inner)
    experts, hidden, inner = map(int, down)
    source = f"as w_down is (E, H, I) = {(experts, hidden, inner)}"
    if args.x.shape[1] != hidden:
        raise ValueError(f"x must have shape (T, {hidden}), {source}; got {tuple(args.x.shape)}")
    if up != (wanted := _shape_of_up((experts, hidden, inner), args.gate)):
        raise ValueError(
            f"w_up must have shape {wanted}, {source} and gate={args.gate!r}; got {up}"
        )
    if not is_supported(experts, hidden, inner):
        raise ValueError(
            f"there must be 1 to {MAX_EXPERTS} experts, and H and I must be positive multiples of "
            f"{ALIGNMENT}; got E={experts}, H={hidden}, I={inner}"
        )
    if args.out is not None:
        require_tensor("out", args.out, (args.x.dtype,))
        _require_shape("out", args.out, args.x.shape, ", like x")
    return experts, hidden, inner


def _shape_of_up(down: Sequence[int], gate: str | None) -> tuple[int, int, int]:
    experts, hidden, inner = down
    return experts, inner * (2 if gate else 1), hidden


def _routing_sizes(args: MoeArguments) -> tuple[int, int]:
    """The count of tokens, and top-k."""
    ids, tokens = args.topk_ids, args.x.shape[0]
    require_tensor("topk_ids", ids, ID_TYPES)
    require_tensor("topk_weights", args.topk_weights, FLOATS)
    if ids.dim() != 2 or ids.shape[0] != tokens:
        raise ValueError(f"topk_ids must have shape ({tokens}, top-k); got {tuple(ids.shape)}")
    _require_shape("topk_weights", args.topk_weights, ids.shape, ", like topk_ids")
    if (table := args.expert_map) is not None:
        require_tensor("expert_map", table, (torch.int32,))
        if table.dim() != 1 or table.shape[0] > MAX_SIZE:
            raise ValueError(
                f"expert_map must have one entry for each id; got {tuple(table.shape)}"
            )
    return tokens, int(ids.shape[1])


def _require_shape(name: str, x: torch.Tensor, shape: tuple[int, ...], reason: str = "") -> None:
    if tuple(x.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}{reason}; got {tuple(x.shape)}")


def by_expert(scale: torch.Tensor) -> torch.Tensor:
    """A weight's scale with three dimensions. Those that it lacks are its last."""
    return scale[(..., *[None] * (3 - scale.dim()))]


def refuse_joined_halves(args: MoeArguments) -> None:
    """Refuses block scales that could be those of a gate and an up that were quantised apart."""
    inner = _sizes(args)[2]
    require_tensor("scale_up", args.scale_up, SCALES)
    experts, bands, blocks = by_expert(args.scale_up).shape[:3]
    if args.gate == "stacked" and inner % SCALE_BLOCK and bands == bands_of_halves(inner)[1]:
        clear = experts, 2 * inner, blocks
        raise joined_halves_error("scale_up", tuple(args.scale_up.shape), clear)


def _form(name: str, scale: torch.Tensor, experts: int, n: int, k: int) -> ScaleForm:
    require_tensor(name, scale, SCALES)
    if scale.dim() > 3 or (scale.numel() != 1 and scale.shape[0] != experts):
        raise ValueError(
            f"{name} must have shape ({experts}, N/128, K/128), ({experts}, N, 1) or "
            f"({experts}, 1, 1), for a weight of (E, N, K) = {(experts, n, k)}; "
            f"got {tuple(scale.shape)}"
        )
    return scale_form(name, by_expert(scale), experts, n, k, k_first=False)


def _granularity_for(up: ScaleForm, down: ScaleForm, args: MoeArguments) -> str:
    """That of the recipe whose weights have such scales."""
    if args.layout_up or args.layout_down or any(x.blocks or x.per_band for x in (up, down)):
        return "1x128"
    return "row" if up.per_row or down.per_row or args.batch_invariant else "tensor"


def _projection(
    name: str, args: MoeArguments, form: ScaleForm, shape: tuple[int, int, int], granularity: str
) -> Projection:
    experts, n, k = shape
    bias, static = getattr(args, f"bias_{name}"), getattr(args, f"input_scale_{name}")
    if bias is not None:
        require_tensor(f"bias_{name}", bias, FLOATS)
        _require_shape(f"bias_{name}", bias, (experts, n))
    if static is not None:
        require_scale(f"input_scale_{name}", static)
        if isinstance(static, torch.Tensor) and static.numel() != 1:
            raise ValueError(f"input_scale_{name} must be one value; got {tuple(static.shape)}")
        granularity = "tensor"
    gate = args.gate if name == "up" else None
    # Unless the up rows start a block of scales, a tile's columns cannot share one.
    straddles = gate == "stacked" and n // 2 % SCALE_BLOCK != 0
    by_column = form.per_row or (form.per_band and (straddles or not form.blocks))
    dtype, layout = getattr(args, f"w_{name}").dtype, getattr(args, f"layout_{name}")
    variant = Variant(
        Format(E4M3, Granularity.of(True, granularity == Granularity.ROW_BLOCK)),
        LAYOUTS[layout] if layout else Format(dtype, Granularity.of(by_column, form.blocks)),
        Format(args.x.dtype),
        bias_dtype=None if bias is None else bias.dtype,
        gemm_type=GemmType.M_GROUPED,
        op=freeze(activation_of(args)) if name == "up" else None,
        gate=gate,
    )
    strides = ScaleStrides._make(map(int, form.strides))
    return Projection(n, k, variant, strides, granularity, static is not None)


def activation_of(args: MoeArguments) -> Activation | Glu:
    activation = Activation(args.activation, rough=True)
    if not args.gate:
        return activation
    limit = None if args.limit is None else float(args.limit)
    return Glu(activation, limit, float(args.alpha), float(args.up_offset))
