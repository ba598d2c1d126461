"""Finds the weights that a model's own code reads, as in `x.to(self.proj.weight.dtype)`.

Such code would meet FP8 values without their scales, so those layers must stay in float. No input
is at hand to run the model on, so its source is read: each `forward`, and all that it calls.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

# What a weight still tells truly once it is FP8.
_HARMLESS = {"device", "is_cuda", "is_meta", "shape", "size", "ndim", "dim", "numel"}
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_ITERATORS = ("enumerate", "zip", "reversed", "list", "iter", "next")

Scope = dict[str, list[Any]]  # for each local name, the modules that it may hold
Place = tuple[torch.nn.Module, str]  # a module, and the name of one of its own parameters


def weights_read(model: torch.nn.Module, layers: Iterable[torch.nn.Module]) -> dict[Place, str]:
    """The parameters that code outside `layers` reads, each with the name of a reader."""
    search = _Search(set(layers))
    for module in model.modules():
        for entry in ("forward", "generate", "encode", "decode"):
            search.follow(module, entry, [], {})
        # transformers gives a model the dtype of its first float parameter. So does diffusers,
        # which passes over those that the model keeps in fp32.
        if isinstance(getattr(type(module), "dtype", None), property):
            in_fp32 = getattr(module, "_keep_in_fp32_modules", None) or ()
            for first in _first_parameter(module) + _first_parameter(module, in_fp32):
                search.found.setdefault(first, f"{type(module).__name__}.dtype")
    return search.found


class _Search:
    def __init__(self, layers: set[torch.nn.Module]) -> None:
        self.layers = layers
        self.found: dict[Place, str] = {}
        self._seen: set[object] = set()

    def follow(self, module: Any, method: str, args: list[list[Any]], keywords: Scope) -> None:
        """Reads a method or property of `module`, and those of its bases that it overrides."""
        if module in self.layers:
            return
        for base in type(module).__mro__[:-1]:
            if base is not torch.nn.Module and (member := vars(base).get(method)):
                own = [] if isinstance(member, staticmethod) else [[module]]
                self._read(getattr(member, "fget", member), own + args, keywords)

    def _read(self, function: Any, args: list[list[Any]], keywords: Scope) -> None:
        if not isinstance(function := inspect.unwrap(function), FunctionType):
            return
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        given = dict(zip(names, args, strict=False)) | keywords
        scope = {name: values for name, values in given.items() if values}
        key = function, tuple((name, *map(id, values)) for name, values in scope.items())
        if not scope or key in self._seen:
            return
        self._seen.add(key)
        if tree := syntax_of(function):
            self._visit(tree, scope, function)
        elif "weight" in (mentioned := function.__code__.co_names):
            # With no source, as at a prompt, any layer that the function names may be the one.
            for module in (x for values in scope.values() for x in values):
                for name, child in module.named_modules():
                    if name.rpartition(".")[2] in mentioned:
                        self._note([(child, "weight")], function)

    def _visit(self, node: ast.AST, scope: Scope, function: FunctionType) -> None:
        if isinstance(node, ast.Attribute) and node.attr in _HARMLESS:
            if _parameters(node.value, scope):
                return
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.If(test, _, otherwise) if _never(test, scope):
                children = list(otherwise)
            case ast.Assign([target], value) | ast.NamedExpr(target, value):
                _bind(target, _values(value, scope), scope)
            case ast.For(target, source) | ast.comprehension(target, source):
                _bind(target, _items(_values(source, scope)), scope)
            case ast.ListComp() | ast.GeneratorExp():
                children.reverse()  # The loops bind the names that the element uses.
            case ast.Attribute(owner, name):
                for module in _values(owner, scope):
                    if isinstance(getattr(type(module), name, None), property):
                        self.follow(module, name, [], {})
            case ast.Call():
                self._call(node, scope, function)
        self._note(_parameters(node, scope), function)
        for child in children:
            self._visit(child, scope, function)

    def _call(self, call: ast.Call, scope: Scope, function: FunctionType) -> None:
        args = [_values(each, scope) for each in call.args]
        keywords = {each.arg: _values(each.value, scope) for each in call.keywords if each.arg}
        for module in _values(call.func, scope):
            self.follow(module, "forward", args, keywords)
            self.follow(module, "__call__", args, keywords)
        if isinstance(call.func, ast.Attribute):
            for module in _values(call.func.value, scope):
                self.follow(module, call.func.attr, args, keywords)
                if callable(held := vars(module).get(call.func.attr)):  # as diffusers' processors
                    self._read(held, args, keywords)
                    self._read(type(held).__call__, [[], *args], keywords)
        elif isinstance(call.func, ast.Name):
            self._read(function.__globals__.get(call.func.id), args, keywords)

    def _note(self, places: Iterable[Place], function: FunctionType) -> None:
        for place in places:
            self.found.setdefault(place, function.__qualname__)


def _parameters(node: ast.AST, scope: Scope) -> list[Place]:
    """The parameters that an expression may stand for."""
    match node:
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]
        ):
            return [place for x in _values(owner, scope) for place in _parameter(x, name)]
        case ast.Call(ast.Attribute(owner, "parameters" | "named_parameters")):
            return [place for x in _values(owner, scope) for place in _first_parameter(x)]
        case ast.Call(ast.Name(name), [source, *_]) if name in _ITERATORS:
            return _parameters(source, scope)
    return []


def _parameter(module: torch.nn.Module, name: str) -> list[Place]:
    if name in module._parameters:
        return [(module, name)]
    if name == "weight" and isinstance(getattr(type(module), name, None), property):
        weight = getattr(module, name, None)  # An adapter passes on that of the layer it wraps.
        return [(x, name) for x in module.modules() if x._parameters.get(name, x) is weight]
    return []


def _first_parameter(module: torch.nn.Module, except_in: Iterable[str] = ()) -> list[Place]:
    for name, x in module.named_parameters():
        if x.is_floating_point() and not any(part in name for part in except_in):
            holder, _, own = name.rpartition(".")
            return [(module.get_submodule(holder), own)]
    return []


def _values(node: ast.AST, scope: Scope) -> list[Any]:
    """The modules that an expression may stand for."""
    match node:
        case ast.Name(name):
            return scope.get(name, [])
        case ast.Attribute(owner, name):
            return _members(_values(owner, scope), name)
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
            return _members(_values(owner, scope), name)
        case ast.Subscript(owner, ast.Constant(index)):
            return _members(_containers(owner, scope), str(index))
        case ast.Subscript(owner):
            return _items(_containers(owner, scope))
        case ast.Call(ast.Attribute(owner, "values" | "items")):
            return _containers(owner, scope)
        case ast.Call(ast.Name(name), parts) if name in _ITERATORS:
            return [x for part in parts for x in _values(part, scope)]
        case ast.Tuple(parts) | ast.List(parts):
            return [x for part in parts for x in _values(part, scope)]
        case ast.IfExp(_, one, other):
            return _values(one, scope) + _values(other, scope)
    return []


def _containers(node: ast.AST, scope: Scope) -> list[Any]:
    return [x for x in _values(node, scope) if isinstance(x, _CONTAINERS)]


def _members(owners: Iterable[Any], name: str) -> list[Any]:
    return [x for owner in owners if (x := owner._modules.get(name)) is not None]


def _items(values: Iterable[Any]) -> list[Any]:
    return [y for x in values for y in (x.children() if isinstance(x, _CONTAINERS) else [x])]


def _bind(target: ast.AST, values: list[Any], scope: Scope) -> None:
    for each in target.elts if isinstance(target, ast.Tuple) else [target]:
        if isinstance(each, ast.Name) and values:
            scope[each.id] = list(dict.fromkeys(scope.get(each.id, []) + values))


def _never(test: ast.AST, scope: Scope) -> bool:
    """Whether a branch is switched off by a module's setting. `training` changes, so is none."""
    match test:
        case ast.BoolOp(ast.And(), parts):
            return any(_never(part, scope) for part in parts)
        case ast.Attribute(owner, name) if name != "training":
            owners = _values(owner, scope)
            return bool(owners) and all(vars(x).get(name) is False for x in owners)
    return False


@functools.lru_cache(maxsize=1024)
def syntax_of(function: FunctionType) -> ast.AST | None:
    """The function's syntax tree, or None if its source cannot be found."""
    try:
        source = inspect.getsource(function)
        # dedent fails where a string's lines start left of the `def`, and a block does not.
        return ast.parse(f"if True:\n{textwrap.indent(source, ' ')}")
    except (OSError, SyntaxError):
        return None
