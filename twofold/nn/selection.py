"""Which of a model's layers `convert` takes, and why it leaves the others."""

import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from twofold.common.dtypes import FLOATS
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.nn.experts import Experts
from twofold.nn.linear import Linear
from twofold.nn.swapping import projections

Patterns = str | Iterable[str]

_HEADS = ("head", "output", "classifier", "score")  # at the top; "lm_head" counts anywhere
_ROUTERS = ("gate", "router", "shared_expert_gate")  # beside "experts"
# These pass their layers' weights to fused kernels of their own.
_READERS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


def select(
    model: torch.nn.Module, skip: Patterns, include: Patterns
) -> tuple[list[list[str]], dict[str, str]]:
    """All the names of each layer to convert, and the reason for each name that is left.

    Only names are returned, so that nothing here keeps a float weight alive.
    """
    names: dict[torch.nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    every = [name for aliases in names.values() for name in aliases]
    unwanted, wanted = _matches("skip", skip, every), _matches("include", include, every)
    tied, hooked = set(_tied(model)), any(hasattr(module, "_hf_hook") for module in names)

    def reason(name: str, module: torch.nn.Module) -> str | None:
        if name in unwanted:
            return f"it matches {unwanted[name]!r} in skip"
        parent = model.get_submodule(name.rpartition(".")[0])
        if found := _obstacle(module, parent, hooked):
            return found
        if name in wanted:
            return None
        found = _role(model, name, module, parent)
        return found or ("its weight is tied to another" if module in tied else None)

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
    """Each name that has a pattern as a run of its dotted parts, and that pattern."""
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    found: dict[str, str] = {}
    for pattern in patterns if many else [patterns]:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must be names or patterns of modules; got {pattern!r}")
        hits = [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not hits:
            warnings.warn(f"{pattern!r} in {argument} matches no module", stacklevel=4)
        found |= dict.fromkeys(hits, pattern)
    return found


def _multiplies(module: torch.nn.Module, name: str) -> bool:
    """Whether a user would look for it in the report."""
    stacked = name.endswith("experts") and bool(module._parameters)
    known = isinstance(module, torch.nn.Linear | Linear | Experts)
    return known or stacked or bool(projections(module))


def _obstacle(module: torch.nn.Module, parent: torch.nn.Module, hooked: bool) -> str | None:
    """Why it cannot be converted."""
    if isinstance(module, Linear | Experts):
        return "it is FP8 already"
    if isinstance(parent, _READERS):
        return f"{type(parent).__name__} reads its weight directly"
    if not (found := projections(module)):
        return f"what a {type(module).__name__} does with its weight is not known"
    for weight in (each.parameter for each in found):
        if type(weight) is not torch.nn.Parameter:
            return f"its weight is a {type(weight).__name__}, not a plain parameter"
        if weight.dtype not in FLOATS:
            return f"its weight is {weight.dtype}"
        if weight.is_meta and hooked:
            return "its weight is offloaded"
        if weight.dim() == 3 and len(weight) > MAX_GROUPS:
            return f"it has more than {MAX_GROUPS} experts"
    return None


def _role(model: Any, name: str, module: torch.nn.Module, parent: torch.nn.Module) -> str | None:
    """Why it is better left alone."""
    parts = name.split(".")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if module is head or parts[-1] == "lm_head" or name in _HEADS:
        return "it is the output head"
    if parts[-1] in _ROUTERS and hasattr(parent, "experts"):
        return "it is a router"
    if set(parts) & set(getattr(model, "_keep_in_fp32_modules", None) or ()):
        return "the model asks for it in fp32"
    return None


def _tied(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    holders: dict[object, set[torch.nn.Module]] = defaultdict(set)
    for module in model.modules():
        for x in module.parameters(recurse=False):
            if x.dim() > 1 and type(x) is torch.nn.Parameter:
                holders[x.device, x.data_ptr() or id(x)].add(module)
    return (module for modules in holders.values() if len(modules) > 1 for module in modules)
