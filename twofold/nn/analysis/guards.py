"""What a module's code depends on besides its input, so that one probe can speak for every call.

A probe shows what code did once. That holds for later calls only if the code is plain arithmetic,
with no branch on a shape, a value or a keyword, and only while all that it read stays the same. So
its source is read, and each call checks what was found there. A trace would not do. torch.fx gives
a plain layer's graph for `y + a if a is not None and b is None else y`, with both keywords or
neither, and for `self.kept.append(y)`. It records a global or a setting as a constant, with no name
by which to guard it.
"""

import ast
import functools
import inspect
import re
import weakref
from collections.abc import Collection, Iterable
from types import EllipsisType, FunctionType, MethodType
from typing import Any

import torch

from twofold.nn.analysis.readers import syntax_of

Path = tuple[str, ...]  # of attributes

LIBRARIES = "torch", "transformers", "kernels"  # whose wrappers keep what a module computes

# Functions and methods of tensors that keep no state, and tell nothing about a size.
_ARITHMETIC = {
    "add", "add_", "mul", "mul_", "div", "pow", "square", "sqrt", "rsqrt", "reciprocal", "mean",
    "sum", "norm", "rms_norm", "clamp", "clamp_", "clip", "clamp_min", "clamp_max", "exp", "erf",
    "tanh", "sigmoid", "silu", "gelu", "relu", "dropout", "chunk", "split", "view", "view_as",
    "reshape", "contiguous", "clone", "float", "to", "type", "type_as", "dtype", "device",
}  # fmt: skip
_STRAIGHT = (
    ast.Assign, ast.AugAssign, ast.Return, ast.Expr, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp,
    ast.Tuple, ast.Constant, ast.Slice, ast.operator, ast.unaryop, ast.expr_context,
)  # fmt: skip
_IN_TESTS = ast.Compare, ast.BoolOp, ast.cmpop, ast.boolop, ast.List
# The one branch on a result that a fused layer takes too.
_FIRST_OF_TUPLE = re.compile(r"if isinstance\((\w+), tuple\):\s+(\(?\1, _\)? = \1|\1 = \1\[0\])")
_CONSTANTS = int | float | str | torch.dtype | None


class Mismatch(Exception):  # noqa: N818
    """Why a module is left unfused."""


class Skippable:
    """A fused pass that has taken a module's `forward` over, and that a larger one may skip."""


class Guard:
    """A module's class, methods and settings as they were.

    Args:
        name: Of the module in its owner, or "" for the owner itself.
        skipped: Whether it is no longer called, and so must have no hook.
    """

    def __init__(self, name: str, kind: Any, skipped: bool, methods: Iterable[str] = ()) -> None:
        self.name, self.kind, self.skipped = name, kind, skipped
        self.methods = tuple((x, getattr(kind, x)) for x in methods)
        self.settings: tuple[tuple[Path, Any], ...] = ()

    def __reduce__(self) -> Any:
        """pickle finds a function by its own name, which an inherited or patched one lacks."""
        same = all(getattr(self.kind, name) is x for name, x in self.methods)
        code = (self.kind, self.skipped, tuple(dict(self.methods))) if same else (None, False)
        return Guard, (self.name, *code), {"settings": self.settings}


def check_guards(guards: Iterable[Guard], owner: torch.nn.Module, kind: Any = None) -> bool:
    """Whether the owner and its children are still as they were when they were probed.

    `kind` stands for the owner's class, where that is known to add nothing to it.
    """
    for guard in guards:
        module: Any = owner._modules.get(guard.name) if guard.name else owner
        if type(module) is not guard.kind and (guard.name or not kind or kind is not guard.kind):
            return False
        if guard.skipped and not is_plain(module):
            return False
        for name, function in guard.methods:
            if getattr(guard.kind, name) is not function:
                return False
            if name != "forward" and name in module.__dict__:
                return False
        for path, value in guard.settings:
            now = module
            for step in path:
                now = getattr(now, step, None)
            if type(now) is not type(value):
                return False
            if now is not value if callable(value) else now != value:
                return False
    return True


def is_plain(module: torch.nn.Module) -> bool:
    """Whether calling `module` just runs its class's forward, so that it may be fused."""
    every, own = torch.nn.modules.module, module.__dict__.get("forward")
    if own is not None and not (
        isinstance(own, MethodType) and isinstance(own.__self__, Skippable)
    ):
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks
        or every._global_forward_hooks or every._global_forward_pre_hooks
    )  # fmt: skip


def has_backward_hooks(module: torch.nn.Module) -> bool:
    every = torch.nn.modules.module
    return bool(
        module._backward_hooks or module._backward_pre_hooks
        or every._global_backward_hooks or every._global_backward_pre_hooks
    )  # fmt: skip


def unchanged(name: str, module: torch.nn.Module, skipped: bool) -> Guard:
    """That the module keeps its class and its forward."""
    if name and type(module).__call__ is not torch.nn.Module.__call__:
        raise Mismatch(f"{name} has a __call__ of its own")
    return Guard(name, type(module), skipped, ["forward"])


def twin_of(module: torch.nn.Module, training: bool | None = None) -> Any:
    """A copy to probe, in that mode, whose children run their classes' forward and no hook."""

    def copied(original: Any) -> Any:  # A parametrized module refuses copy.copy.
        each = object.__new__(type(original))
        vars(each).update(
            vars(original), training=original.training if training is None else training
        )
        vars(each).pop("forward", None)
        # torch calls this in place of all hooks, the global ones too. A cycle would hold weights.
        vars(each)["_compiled_call_impl"] = functools.partial(
            type(each).forward, weakref.proxy(each)
        )
        return each

    twin = copied(module)
    twin._modules = {name: x if x is None else copied(x) for name, x in module._modules.items()}
    return twin


def source_of(function: Any) -> tuple[FunctionType, ast.FunctionDef]:
    """The function inside the decorators that torch and transformers use, and its syntax."""
    while hasattr(function, "__wrapped__"):
        if home_of(function) not in LIBRARIES:
            raise Mismatch(f"{function.__qualname__} has a decorator that may change its input")
        function = function.__wrapped__
    match syntax_of(function) if isinstance(function, FunctionType) else None:
        case ast.Module([ast.If(_, [ast.FunctionDef() as tree])]):
            return function, tree
    raise Mismatch("the source of its code cannot be read")


def home_of(function: Any) -> str:
    """The package in which a function was written, whatever it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def guards_of(
    module: torch.nn.Module, entry: str, opaque: Collection[str] = (), name: str = ""
) -> list[Guard]:
    """The guards for calling the module's attribute `entry`.

    Args:
        opaque: The children and tensors that the caller answers for.
        name: Of the module in its owner, if the owner skips it.
    """
    reader = _Reader(module, name, opaque)
    reader.attribute((entry,), in_test=False)
    return reader.found


class _Reader:
    def __init__(self, module: torch.nn.Module, name: str, opaque: Collection[str]) -> None:
        self.module, self.opaque = module, opaque
        self.own = unchanged(name, module, True) if name else Guard("", type(module), False)
        self.found, self.methods = [self.own], set[str]()

    def attribute(self, path: Path, in_test: bool) -> None:
        """Notes a use of `self.<path>`."""
        name, own, value = ".".join(path), self.own, _at(self.module, path)
        is_child = isinstance(value, torch.nn.Module) and len(path) == 1 and not own.name
        if is_child and in_test:
            self.found.append(Guard(name, type(value), skipped=False))
        elif path[0] in self.opaque and (len(path) == 1 or path[-1] in _ARITHMETIC):
            if in_test:  # The probe has its own, and might take the other branch.
                raise Mismatch(f"it branches on self.{name}")
        elif is_child:
            self.found += guards_of(value, "forward", name=name)
        elif isinstance(method := inspect.getattr_static(self.module, name, None), FunctionType):
            if name in vars(self.module):
                self._setting(path, value)
            elif name not in self.methods:
                self.methods.add(name)
                own.methods = tuple((dict(own.methods) | {name: method}).items())
                function, tree = source_of(method)
                for statement in tree.body:
                    self._visit(statement, function)
        else:
            self._setting(path, value)

    def _setting(self, path: Path, value: Any) -> None:
        found, parts = {path: value}, [value]
        if isinstance(value, functools.partial) and not value.args:
            # By its parts, since to torch's compiler no partial is itself.
            found = {(*path, "func"): value.func, (*path, "keywords"): dict(value.keywords)}
            parts = [value.func, *value.keywords.values()]
        if not all(map(_is_fixed, parts)):
            raise Mismatch(f"it uses self.{'.'.join(path)}, which may change unseen")
        self.own.settings = tuple((dict(self.own.settings) | found).items())

    def _visit(self, node: ast.AST, function: FunctionType, in_test: bool = False) -> None:
        this, *variables = function.__code__.co_varnames
        root, *path = _chain(node) or [""]
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.If() if _FIRST_OF_TUPLE.fullmatch(ast.unparse(node)):
                children = []
            case ast.If(test, taken, other) | ast.IfExp(test, taken, other):
                self._visit(test, function, in_test=True)
                code = compile(ast.Expression(test), "<test>", "eval")
                try:
                    holds = eval(code, function.__globals__, {this: self.module})
                except (AttributeError, TypeError):  # in a mode that the model is never run in
                    raise _refusal(test, function) from None
                branch = taken if holds else other
                children = branch if isinstance(branch, list) else [branch]
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                raise _refusal(node, function)
            case ast.Attribute() if root == this:
                return self.attribute(tuple(path), in_test)
            case ast.Name() if root in variables and not in_test:
                return None
            case ast.Name() | ast.Attribute() if root and root not in variables:
                start = function.__globals__.get(root)
                value = _at(start, path)
                # A number may be assigned to, unless it is math's.
                settled = not isinstance(value, _CONSTANTS) or (path and _is_library(start))
                if not (settled and value is not None and _is_fixed(value)):
                    raise _refusal(node, function)
                return None
            case ast.Attribute(owner, name) if name in _ARITHMETIC:
                children = [owner]
            case ast.Subscript(ast.Attribute(x, "shape"), ast.UnaryOp(ast.USub(), ast.Constant(1))):
                children = [x]  # The last size is the same in every call.
            case ast.Call(ast.Attribute(x, "view" | "reshape"), [ast.Attribute(like, "shape")], []):
                children = [x, like]
            case ast.Subscript(x, ast.Constant(int())):
                children = [x]
            case ast.Subscript(x, ast.Tuple([ast.Constant(EllipsisType()), ast.Slice() as last])):
                children = [x, last]
            case ast.Call(called, _, keywords) if any(x.arg is None for x in keywords):
                if _chain(called) not in ([this, name] for name in self.opaque):
                    raise _refusal(node, function)  # A keyword could reach a parameter.
            case _ if not isinstance(node, _STRAIGHT + _IN_TESTS * in_test):
                raise _refusal(node, function)
        for child in children:
            self._visit(child, function, in_test)
        return None


def _refusal(node: ast.AST, function: FunctionType) -> Mismatch:
    code = ast.unparse(node).partition("\n")[0]
    return Mismatch(f"{function.__qualname__} may differ from call to call, through `{code}`")


def _chain(node: ast.AST) -> list[str]:
    """The names in `a.b.c`, or none for any other expression."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, name) if names := _chain(owner):
            return [*names, name]
    return []


def _at(start: Any, path: Iterable[str]) -> Any:
    return functools.reduce(lambda x, name: getattr(x, name, None), path, start)


def _is_library(module: Any) -> bool:
    return inspect.ismodule(module) and module.__name__.partition(".")[0] in ("torch", "math")


def _is_fixed(value: Any) -> bool:
    """Whether it is a constant, or an arithmetic function of torch's."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    if inspect.isbuiltin(value) or home_of(value) == "torch":
        bound = isinstance(getattr(value, "__self__", None), torch.Tensor | torch.nn.Module)
        return value.__name__ in _ARITHMETIC and not bound
    return isinstance(value, _CONSTANTS)
