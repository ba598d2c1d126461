"""Notices a candidate that patches what will judge it. They share a process, so this is no wall."""

import builtins
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._device import DeviceContext

from twofold.kernelbench.checks import WrongError

_OURS = ("twofold.kernelbench", "twofold.measure", "twofold.common.bench.timing")
_MODULES = (
    *("builtins", "contextlib", "hmac", "json", "math", "statistics", "time"),
    *("torch", "torch.cuda", "torch.func", "torch.linalg", "torch.nn", "torch.nn.functional"),
)
_CLASSES = (
    *(torch.Tensor, torch.cuda.Event, torch.cuda.Stream),
    *(nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d, nn.LayerNorm, nn.Module),
)
# Honest code replaces these: torch.compile, torch.set_default_dtype, and loggers.
_FREE = {
    *((torch, "manual_seed"), (nn.Module, "__init__"), (nn.Module, "__setstate__")),
    *((torch, "Storage"), (builtins, "print")),
}


def watch() -> Callable[[], None]:
    """A function that undoes whatever has been patched since now, and raises if anything was."""
    absent = object()
    watched = [
        (owner, name, value := vars(owner).get(name, absent), _code(value))
        for owner, name in set(_names()) - _FREE
    ]
    hooks = _hooks()

    def require_untouched() -> None:
        patched = []
        for owner, name, value, code in watched:
            if owner.__dict__.get(name, absent) is not value:
                delattr(owner, name) if value is absent else setattr(owner, name, value)
            elif code and value.__code__ is not code:
                value.__code__ = code
            else:
                continue
            patched.append(f"{owner.__name__}.{name}")
        if _hooks() > hooks:
            patched.append("global hooks or modes")
        if patched:
            raise WrongError(f"the scorer relies on what was patched: {', '.join(sorted(patched))}")

    return require_untouched


def _names() -> Iterator[tuple[Any, str]]:
    """What could be replaced or, like a built-in or an inherited method, hidden."""
    classes: set[type] = set(_CLASSES)
    for module in [module for name, module in sys.modules.items() if name.startswith(_OURS)]:
        yield from ((module, name) for name in (*vars(module), *vars(builtins)) if name[:2] != "__")
        found = filter(inspect.isclass, vars(module).values())
        classes |= {cls for cls in found if cls.__module__.startswith("twofold.")}
    for owner in (*map(sys.modules.get, _MODULES), *classes):
        for name in dir(owner):
            value = inspect.getattr_static(owner, name, None)
            if callable(value) or hasattr(type(value), "__get__"):
                yield owner, name


def _code(value: object) -> object:
    return value.__code__ if inspect.isfunction(value) else None


def _hooks() -> int:
    """How many there are. `torch.set_default_device` is a mode too, and a harmless one."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return (
        sum(type(mode) is not DeviceContext for mode in modes)
        + sum(hook is not None for hook in (sys.getprofile(), sys.gettrace()))
        + torch._C._len_torch_dispatch_stack()
        + len(nn.modules.module._global_forward_hooks)
        + len(nn.modules.module._global_forward_pre_hooks)
    )
