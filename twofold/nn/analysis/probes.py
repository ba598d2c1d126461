"""Checks that a model's own modules compute what a fused kernel would.

Each module's real `forward` runs on a probe, on the CPU, with stubs for its children. No FP8
rounding is involved, so even a small difference shows: a scaled residual, a clamp, an offset.
"""

import ast
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from twofold.nn.analysis.gating import Gating, recognise
from twofold.nn.analysis.guards import Guard, Mismatch, guards_of, source_of, twin_of, unchanged

Test = Callable[[object], bool]

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_METADATA = ("shape", "size", "dtype", "device")
# Code in these may run later, or again, than its place in the source says.
_REPEATED = (
    ast.For, ast.While, ast.Lambda, ast.FunctionDef,
    ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp,
)  # fmt: skip


class NormForm(NamedTuple):
    eps_name: str  # of the norm's attribute
    weight_offset: float


class MlpForm(NamedTuple):
    inputs: tuple[str, ...]  # the names of gate and up, or of the layer that holds both
    down: str
    gating: Gating


class AttentionForm(NamedTuple):
    argument: str  # the name of its input
    inputs: tuple[str, ...]  # the names of the FP8 layers that are given that input
    exclusive: bool  # whether nothing else reads the input's values
    takes_views: bool  # whether the layers' results may be slices of a wider tensor


class LayerForm(NamedTuple):
    """Names of children: x += post_attention(attention(norm(x))), and likewise for the MLP."""

    norm: str
    attention: str
    post_attention: str | None
    mlp_norm: str
    mlp: str
    post_mlp: str | None
    parameters: tuple[str, ...]  # of the layer's forward
    unused: tuple[str, ...]  # those that the attention is not given
    defaults: dict[str, Any]  # what the attention is given where the layer is given nothing


def _values(*shape: int, dtype: torch.dtype = torch.float64, seed: int = 0) -> torch.Tensor:
    """Random values of all sizes, far beyond those of fp16, so that any clamp is met."""
    rng = torch.Generator().manual_seed(seed)
    x, wide = (torch.randn(shape, generator=rng, dtype=torch.float64, device="cpu") for _ in "xw")
    most = min(torch.finfo(dtype).max, 1e12)
    return (x * (8 * wide).exp()).clamp(-most, most).to(dtype)


def _same(x: object, y: torch.Tensor) -> bool:
    alike = isinstance(x, torch.Tensor) and (x.shape, x.dtype) == (y.shape, y.dtype)
    return alike and torch.allclose(x, y, 0, 0, equal_nan=True)  # type: ignore[arg-type]


def _forward_of(module: Any, training: bool, stubs: Mapping[str, Any]) -> Callable[..., Any]:
    """The forward of a copy of the module, in that mode, with those stubs and no hooks."""
    twin = twin_of(module, training)
    twin._modules |= stubs
    return partial(type(module).forward, twin)


def norm_form(name: str, norm: torch.nn.Module) -> tuple[NormForm, list[Guard]]:
    """How the layer's child of that name is an RMSNorm."""
    other = Mismatch(f"on a probe, {name} is not an RMSNorm")
    tensors = dict(itertools.chain(norm.named_parameters(), norm.named_buffers()))
    if list(tensors) != ["weight"] or norm._buffers or tensors["weight"].dim() != 1:
        raise other
    twin, width = twin_of(norm, False), len(tensors["weight"])
    guards = guards_of(twin, "forward", ["weight"], name)
    settings = dict(guards[0].settings)
    eps_name = next((x for x in _EPS_NAMES if isinstance(settings.get((x,)), float)), None)
    if eps_name is None:
        raise other
    sizes = torch.logspace(-5, 12, 18, device="cpu")[:, None]  # Small rows show where eps goes.
    x = (_values(1, 18, width).clamp(-9, 9) + 0.5).float() * sizes
    x[0, 8, 0] = 1e9  # which makes the largest value that a norm can give
    weight = _values(width, seed=1).float()
    twin._parameters = {**norm._parameters, "weight": weight}
    try:
        found = type(norm).forward(twin, x.clone())
    except Exception:
        raise other from None
    unit = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + getattr(norm, eps_name))
    for offset in (0.0, 1.0):
        alike = isinstance(found, torch.Tensor) and found.shape == x.shape
        if alike and torch.allclose(found.float(), unit * (weight + offset), 1e-4, 1e-7):
            return NormForm(eps_name, offset), guards
    raise other


def mlp_form(mlp: torch.nn.Module, training: bool, is_fp8: Test) -> tuple[MlpForm, list[Guard]]:
    """How the module is down(activation(gate(x)) * up(x)), with layers that pass `is_fp8`."""
    layers: dict[str, Any] = {name: x for name, x in mlp._modules.items() if is_fp8(x)}
    held = {id(x) for layer in layers.values() for x in layer.parameters()}
    if len(layers) not in (2, 3) or any(id(x) not in held for x in mlp.parameters()):
        raise Mismatch("its weights are not those of two or three FP8 layers, with no adapter")
    if len(inspect.signature(type(mlp).forward).parameters) != 2:
        raise Mismatch("it takes more than one input")
    guards = guards_of(twin_of(mlp, training), "forward", layers)
    guards += [unchanged(name, layer, skipped=True) for name, layer in layers.items()]
    constants = torch.nn.Module()
    vars(constants).update({k: x for k, x in vars(mlp).items() if isinstance(x, int | float)})
    for *inputs, down in itertools.permutations(layers):
        hidden, width = layers[down].out_features, 2 * layers[down].in_features
        sizes = {(layers[name].out_features, layers[name].in_features) for name in inputs}
        if sizes == {(width // len(inputs), hidden)}:
            function = partial(_between, mlp, training, inputs, down, hidden)
            gating = recognise(function, constants, width)
            if gating and gating.gate == "stacked" and gating.activation != "relu2":
                return MlpForm(tuple(inputs), down, gating), guards
    raise Mismatch("on a probe, it is not down(activation(gate) * up) with a known activation")


def is_linear(module: object) -> bool:
    """Also one in float, or one that an adapter wraps."""
    return isinstance(getattr(module, "base_layer", module), torch.nn.Linear)


def _between(
    mlp: Any, training: bool, inputs: list[str], down: str, hidden: int, both: torch.Tensor
) -> torch.Tensor:
    """What `down` is given when gate and up give `both`. The rest of the MLP must do nothing."""
    x, y, seen = _values(1, len(both), hidden), _values(1, len(both), hidden, seed=1), []

    def projection(result: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        if not _same(given, x):
            raise Mismatch
        return result[None].clone()

    def last(given: torch.Tensor) -> torch.Tensor:
        seen.append(given[0])
        return y.clone()

    halves = zip(inputs, both.chunk(len(inputs), -1), strict=True)
    stubs = {name: partial(projection, half) for name, half in halves} | {down: last}
    if not _same(_forward_of(mlp, training, stubs)(x.clone()), y) or len(seen) != 1:
        raise Mismatch
    return seen[0]


def attention_form(attention: torch.nn.Module, is_fp8: Test) -> tuple[AttentionForm, list[Guard]]:
    """Which of the layers that pass `is_fp8` the module's input goes to.

    Attention is not replaced, only handed those layers' results. So what must hold is a fact about
    its source, on every branch: that each is called once, on the input, before anything that
    could change the input.
    """
    function, tree = source_of(type(attention).forward)
    if function.__code__.co_argcount < 2:
        raise Mismatch("its forward names no input")
    this, argument = function.__code__.co_varnames[:2]
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    fed: dict[str, Any] = {}  # the calls of children on the input
    readers: list[ast.AST] = []  # the other uses of the input's values
    otherwise_used, takes_views = set(), True
    for node, parent in parents.items():
        match node, parent:
            case ast.Name("super"), _:
                raise Mismatch("its forward calls that of a base class")
            case ast.Name(name, ast.Store()), _ if name == argument:
                raise Mismatch("it changes its input")
            case ast.Attribute(ast.Name(name), _, ast.Store()), _ if name == this:
                raise Mismatch("it keeps state between calls")
            case ast.Attribute(ast.Name(name), child), ast.Call(called, [ast.Name(given)], []) if (
                name == this and called is node and given == argument
            ):
                repeated = any(isinstance(x, _REPEATED) for x in _around(node, parents)[:-1])
                if repeated or child in fed:
                    otherwise_used.add(child)
                fed[child] = node
                found = getattr(attention, child, None)
                if found is not None and not is_linear(found):
                    readers.append(node)
            case ast.Attribute(ast.Name(name), child), _ if name == this:
                if not isinstance(parent, ast.Compare):
                    otherwise_used.add(child)
            case ast.Name(name), ast.Attribute(_, use) if name == argument:
                if use not in _METADATA:
                    readers.append(node)
            case ast.Name(name), ast.Call(ast.Attribute(ast.Name(owner)), [_], []) if (
                name == argument and owner == this
            ):
                pass  # The call is in `fed`.
            case ast.Name(name), _ if name == argument:
                readers.append(node)
            case ast.Call(ast.Attribute(_, "view"), [ast.UnaryOp() | ast.BinOp(), *_]), _:
                takes_views = False  # as in view(-1, head_dim), which merges rows with heads
    statements = (next(x for x in _around(y, parents) if isinstance(x, ast.stmt)) for y in readers)
    first_read = min((x.lineno for x in statements), default=math.inf)
    order = sorted(fed, key=lambda name: (fed[name].lineno, fed[name].col_offset))
    present = [name for name in order if getattr(attention, name, None) is not None]
    inputs = tuple(
        name
        for name in present
        if is_fp8(attention._modules.get(name))
        and name not in otherwise_used
        and fed[name].lineno < first_read
    )
    if not inputs:
        raise Mismatch("its input goes straight to no FP8 layer that is free of an adapter")
    own = unchanged("", attention, skipped=False)
    own.settings = tuple(((name,), None) for name in fed if name not in present)
    layers = (unchanged(name, getattr(attention, name), skipped=True) for name in inputs)
    exclusive = not readers and len(inputs) == len(present)
    return AttentionForm(argument, inputs, exclusive, takes_views), [own, *layers]


def _around(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> list[ast.AST]:
    """The nodes that hold this one, from the inside out."""
    return [parents[node], *_around(parents[node], parents)] if node in parents else []


class _Token:
    """Stands for an argument that the layer may only pass on."""

    def __bool__(self) -> bool:
        raise Mismatch


def layer_form(layer: Any, training: bool, dtype: torch.dtype) -> tuple[LayerForm, list[Guard]]:
    """How the module is a pre-norm decoder layer, which hands its arguments to its attention."""
    guards = guards_of(twin_of(layer, training), "forward", _active(layer))
    for mlp_gives_tuple in (False, True):
        try:
            form = _layer_form(layer, training, dtype, mlp_gives_tuple)
        except Exception:  # Its code may meet the stubs in any way.
            continue
        attention = unchanged(form.attention, layer._modules[form.attention], skipped=False)
        return form, [*guards, attention]
    raise Mismatch("on a probe, it is not x += attention(norm(x)) and then x += mlp(norm(x))")


def _active(layer: torch.nn.Module) -> list[str]:
    """The children that get stubs."""
    passive = torch.nn.Dropout | torch.nn.Identity | None
    return [name for name, child in layer._modules.items() if not isinstance(child, passive)]


def _layer_form(layer: Any, training: bool, dtype: torch.dtype, mlp_gives_tuple: bool) -> LayerForm:
    _, first, *others = inspect.signature(type(layer).forward).parameters.values()
    named = [each for each in others if each.kind is each.POSITIONAL_OR_KEYWORD]
    tokens = {each.name: _Token() for each in others}  # That for **kwargs is one more keyword.
    order, received = _run_layer(layer, training, (dtype, dtype), mlp_gives_tuple, tokens)
    unused = tuple(each.name for each in named if each.name not in received)
    if received != {name: token for name, token in tokens.items() if name not in unused}:
        raise Mismatch
    required = {each.name: tokens[each.name] for each in named if each.default is each.empty}
    # This time the children's results are wider than the input, so that a cast shows.
    again, plain = _run_layer(layer, training, (dtype, torch.float64), mlp_gives_tuple, required)
    defaults = {each.name: each.default for each in named if each.name not in (*required, *unused)}
    if again != order or plain != defaults | {k: x for k, x in required.items() if k not in unused}:
        raise Mismatch
    own = inspect.signature(type(layer.get_submodule(order[1])).forward).parameters
    needed = {k: x for k, x in defaults.items() if k not in own or own[k].default is not x}
    return LayerForm._make((*order, (first.name, *(each.name for each in named)), unused, needed))


def _run_layer(
    layer: Any,
    training: bool,
    dtypes: tuple[torch.dtype, torch.dtype],
    mlp_gives_tuple: bool,
    given: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """The children by role, and the attention's other arguments. `dtypes` are of x and stubs."""
    calls: list[tuple[str, Any, torch.Tensor]] = []
    received: dict[str, Any] = {}

    def stub(name: str, *args: Any, **kwargs: Any) -> Any:
        y = _values(*x.shape, dtype=dtypes[1], seed=len(calls) + 1)
        if is_attention := len(calls) == 1:
            names = list(inspect.signature(type(layer._modules[name]).forward).parameters)[1:]
            received.update(zip(names, args, strict=False), **kwargs)
        elif kwargs:
            raise Mismatch  # A fused layer passes no keyword, and a hook would notice.
        (source,) = [received.pop(names[0])] if is_attention else args
        calls.append((name, source.clone(), y))
        # A norm has no children but for a fused pass, which has no weights.
        is_mlp = any(True for x in layer._modules[name].children() for _ in x.parameters())
        return (y.clone(), None) if is_attention or (is_mlp and mlp_gives_tuple) else y.clone()

    x = _values(3, 5, 64, dtype=dtypes[0])
    stubs = {name: partial(stub, name) for name in _active(layer)}
    result = _forward_of(layer, training, stubs)(x.clone(), **given)
    if len(calls) not in (4, 6):
        raise Mismatch
    order: list[str | None] = []
    for half in (calls[: len(calls) // 2], calls[len(calls) // 2 :]):
        y = x
        for _, source, output in half:
            if not _same(source, y):
                raise Mismatch
            y = output
        x = x + y
        order += [name for name, _, _ in half] + [None] * (3 - len(half))
    if not _same(result, x):
        raise Mismatch
    return tuple(order), received
