"""Which of a model's layers `convert` takes, and why it leaves the others."""

import fnmatch
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from twofold.common.dtypes import FLOATS
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.nn.analysis.guards import LIBRARIES, home_of
from twofold.nn.analysis.readers import weights_read
from twofold.nn.convert.swapping import ClassTest, float_class, projections
from twofold.nn.experts import Experts
from twofold.nn.linear import Linear, is_placeholder

Patterns = str | Iterable[str]

HEAD = "it is the output head"
_HEADS = ("head", "output", "classifier", "score")  # at the top; "lm_head" counts anywhere
_GATES = ("gate", "gating", "shared_expert_gate")  # These are routers if they stand beside experts.
_ROUTER_CLASS = re.compile("Router$|Top[Kk]Gat(e|ing)$")
# These pass their layers' weights to fused kernels of their own.
_READERS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)

# Integrations add their own obstacles: functions from a model to a reason for each module.
OBSTACLES: list[Callable[[torch.nn.Module], dict[torch.nn.Module, str]]] = []
# Likewise for the layers that are better left in float, but which `include` may still name.
SENSITIVE: list[Callable[[torch.nn.Module], dict[torch.nn.Module, str]]] = []


def select(
    model: torch.nn.Module, skip: Patterns, include: Patterns, is_linear: ClassTest | None = None
) -> tuple[list[list[str]], dict[str, str]]:
    """All the names of each layer to convert, and the reason for each name that is left.

    Only names are returned, so that nothing here keeps a float weight alive. `is_linear` admits
    subclasses of `torch.nn.Linear`, for a caller that keeps their other members.
    """
    names: dict[torch.nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    every = [name for aliases in names.values() for name in aliases]
    unwanted, wanted = _matches("skip", skip, every), _matches("include", include, every)
    tied, hooked = set(_tied(model)), any(hasattr(module, "_hf_hook") for module in names)
    outside = {module: why for find in OBSTACLES for module, why in find(model).items()}
    sensitive = {module: why for find in SENSITIVE for module, why in find(model).items()}
    read, in_fp32 = _read(model), _kept_in_fp32(model)

    def reason(name: str, module: torch.nn.Module) -> str | None:
        if name in unwanted:
            return f"it matches {unwanted[name]!r} in skip"
        if isinstance(module, Linear | Experts):
            return "it is FP8 already"
        parent = model.get_submodule(name.rpartition(".")[0])
        if found := outside.get(module) or _obstacle(module, parent, hooked, is_linear):
            return found
        return (None if name in wanted else role(name, module)) or read.get(module)

    def role(name: str, module: torch.nn.Module) -> str | None:
        """Why the module is better left alone, unless the user includes it."""
        if _is_head(model, name):
            return HEAD
        if _is_router(model, name):
            return "it is a router"
        if any(_has_run(f"{name}.weight", pattern) for pattern in in_fp32):
            return "the model asks for it in fp32"
        return "its weight is tied to another" if module in tied else sensitive.get(module)

    chosen = []
    skipped: dict[str, str] = {}
    for module, aliases in names.items():
        if _multiplies(module, aliases[0]):
            if why := next(filter(None, (reason(name, module) for name in aliases)), None):
                skipped |= dict.fromkeys(aliases, why)
            else:
                chosen.append(aliases)
    return chosen, skipped


def _matches(argument: str, patterns: Patterns, names: list[str]) -> dict[str, str]:
    """Each name that matches one of a user's patterns, and that pattern."""
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    found: dict[str, str] = {}
    for pattern in patterns if many else [patterns]:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must be names or patterns of modules; got {pattern!r}")
        hits = [name for name in names if _has_run(name, pattern)]
        if not hits:
            warnings.warn(f"{pattern!r} in {argument} matches no module", stacklevel=4)
        found |= dict.fromkeys(hits, pattern)
    return found


def _has_run(name: str, pattern: str) -> bool:
    """Whether the pattern matches a run of the name's dotted parts."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _multiplies(module: torch.nn.Module, name: str) -> bool:
    """Whether the module is a linear layer or experts, and so belongs in the report."""
    stacked = name.endswith("experts") and bool(module._parameters)
    known = isinstance(module, torch.nn.Linear | Linear | Experts)
    return known or stacked or bool(projections(module))


def _obstacle(
    module: torch.nn.Module, parent: torch.nn.Module, hooked: bool, is_linear: ClassTest | None
) -> str | None:
    """Why the module cannot be converted, going by itself and its parent."""
    if isinstance(parent, _READERS):
        return f"{type(parent).__name__} reads its weight directly"
    if not (found := projections(module, is_linear)):
        return f"what a {float_class(module).__name__} does with its weight is not known"
    if _has_users_forward(module, is_linear):
        return "its forward method has been replaced"
    for weight in (each.parameter for each in found):
        if type(weight) is not torch.nn.Parameter:
            return f"its weight is a {type(weight).__name__}, not a plain parameter"
        if weight.dtype not in FLOATS:
            return f"its weight is {weight.dtype}"
        if (weight.is_meta and hooked) or is_placeholder(weight):
            return "its weight is offloaded or sharded"
        if weight.dim() == 3 and len(weight) > MAX_GROUPS:
            return f"it has more than {MAX_GROUPS} experts"
    return None


def _has_users_forward(module: torch.nn.Module, is_linear: ClassTest | None) -> bool:
    """Whether a subclass or a patch decides what it computes, which an FP8 layer would not run."""
    kind, held = float_class(module), vars(module)
    own = held.get("_old_forward" if "_hf_hook" in held else "forward")  # inside accelerate's
    if own and getattr(own, "__func__", None) not in (kind.forward, type(module).forward):
        return True
    if is_linear and is_linear(kind):  # The caller replaces a method that it knows.
        return False
    writers = [x for x in kind.__mro__ if "forward" in vars(x) and x is not torch.nn.Module]
    standard = any(x.__module__.startswith("transformers.") for x in writers)
    return (standard or len(writers) > 1) and home_of(kind.forward) not in LIBRARIES


def _read(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The layers whose weight the model's own code reads."""
    layers = {module: found for module in model.modules() if (found := projections(module))}
    readers = weights_read(model, layers)
    return {
        module: f"{readers[module, each.name]} reads its weight directly"
        for module, found in layers.items()
        for each in found
        if (module, each.name) in readers
    }


def _is_head(model: Any, name: str) -> bool:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    inside = [] if head is None else head.modules()  # An adapter may wrap it.
    return model.get_submodule(name) in inside or name.split(".")[-1] == "lm_head" or name in _HEADS


def _is_router(model: torch.nn.Module, name: str) -> bool:
    """Whether the layer is a router or lies in one. Rounding there would pick other experts."""
    holder = model
    for part in name.split("."):
        beside_experts = any("expert" in sibling for sibling in holder._modules if sibling != part)
        holder = holder.get_submodule(part)
        named = "router" in part.split("_") or (part in _GATES and beside_experts)
        if named or _ROUTER_CLASS.search(type(holder).__name__):
            return not any("expert" in inner for inner in holder._modules)
    return False


def _kept_in_fp32(model: torch.nn.Module) -> set[str]:
    """The patterns of the parameters that a model of transformers, or a part, keeps in fp32."""
    lists = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    found = (getattr(module, key, None) or () for module in model.modules() for key in lists)
    return {pattern for patterns in found for pattern in patterns}


def _tied(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    holders: dict[object, set[torch.nn.Module]] = defaultdict(set)
    for module in model.modules():
        for x in module.parameters(recurse=False):
            if x.dim() > 1 and type(x) is torch.nn.Parameter:
                holders[x.device, x.data_ptr() or id(x)].add(module)
    return (module for modules in holders.values() if len(modules) > 1 for module in modules)
