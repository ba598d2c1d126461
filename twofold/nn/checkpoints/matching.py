"""Which of a model's parameters each stored weight goes to, and the scales that it then has.

transformers renames a checkpoint's keys, and stacks and joins its experts. The scales follow.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from twofold.common.gemm.problem import SCALE_BLOCK
from twofold.nn.checkpoints.files import Files, Stored
from twofold.nn.swapping import projections


def match(model: Any, files: Files, transforms: Sequence[Any]) -> dict[str, list[Stored]]:
    """For each module that is stored in FP8, one entry for each of its projections."""
    found = _by_parameter(model, files, transforms)
    modules: dict[str, list[Stored]] = {}
    for target, first in found.items():
        name = target.rpartition(".")[0]
        module = model.get_submodule(name)
        wanted = {f"{name}.{each.name}": each for each in projections(module)}
        if target not in wanted or wanted[target].transposed:
            raise ValueError(
                f"{first.key} is FP8, but twofold has no layer for a {type(module).__name__}"
            )
        if lacking := wanted.keys() - found.keys():
            raise ValueError(f"{first.key} is FP8, so {min(lacking)} must be too")
        if first.shape != (shape := tuple(wanted[target].parameter.shape)):
            raise ValueError(
                f"{target} must have shape {shape}, but the FP8 tensors for it, from {first.key} "
                f"on, make {first.shape}"
            )
        modules[name] = [found[each] for each in wanted]
    return modules


def _by_parameter(model: Any, files: Files, transforms: Sequence[Any]) -> dict[str, Stored]:
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    sources: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted({*files.weights(), *files.scaled()}, key=dot_natural_key):
        target, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, parameters
        )
        if target not in parameters and key in parameters:
            target, pattern = key, None
        if target in parameters:  # A checkpoint may hold more, such as layers for drafting.
            sources[target][pattern].append(key)

    owners = {pattern: each for each in converters for pattern in each.source_patterns}
    found = {}
    for target, keys in sources.items():
        whole = keys.pop(None, None)  # the key that needs no conversion
        if whole and keys:
            pieces = [key for run in keys.values() for key in run]
            found[target] = files.stored_apart(whole[0], pieces, tuple(parameters[target].shape))
        elif whole:
            found[target] = files.stored(whole[0])
        else:
            converter = owners[next(iter(keys))]
            runs = [keys[pattern] for pattern in converter.source_patterns if pattern in keys]
            parts = [[files.stored(key) for key in run] for run in runs]
            found[target] = _converted(converter.operations, parts)
    return found


def _converted(steps: Sequence[Any], runs: list[list[Stored]]) -> Stored:
    for step in steps:
        first = runs[0][0]
        if type(step) is MergeModulelist and step.dim == 0:
            runs = [[_stacked(run)] for run in runs]
        elif type(step) is Concatenate and step.dim in (-2, len(first.shape) - 2):
            runs = [[_joined([part for run in runs for part in run])]]
        else:
            raise ValueError(
                f"{first.key} is FP8, and its scales cannot follow the {type(step).__name__} "
                "that transformers applies to it"
            )
    return runs[0][0]


def _stacked(parts: list[Stored]) -> Stored:
    """Experts, one after another."""
    first = _common(parts, lambda part: part.shape)
    scale = torch.stack([part.scale for part in parts])
    return first._replace(shape=(len(parts), *first.shape), scale=scale)


def _joined(parts: list[Stored]) -> Stored:
    """Weights with one input, such as gate and up. Where blocks do not line up, rows get scales."""
    first = _common(parts, lambda part: (part.shape[:-2], part.shape[-1]))
    scales, counts = [part.scale for part in parts], [part.shape[-2] for part in parts]
    if first.recipe == "tensor" or (
        first.recipe == "block" and any(n % SCALE_BLOCK for n in counts)
    ):
        rows = max(counts) if first.recipe == "tensor" else SCALE_BLOCK
        pairs = zip(scales, counts, strict=True)
        scales = [scale.index_select(-2, torch.arange(n) // rows) for scale, n in pairs]
    shape = *first.shape[:-2], sum(counts), first.shape[-1]
    return first._replace(shape=shape, scale=torch.cat(scales, -2))


def _common(parts: list[Stored], sizes: Any) -> Stored:
    """The first of parts that must be alike, with the largest of their static scales."""

    def kind(part: Stored) -> tuple[object, ...]:
        return sizes(part), part.dtype, part.recipe, part.input_scale is None

    for part in parts:
        if kind(part) != kind(parts[0]):
            raise ValueError(
                f"{part.key} and {parts[0].key} go into one layer, but differ in shape, type or "
                "scheme: a tensor may be missing"
            )
    static = [part.input_scale for part in parts if part.input_scale is not None]
    return parts[0]._replace(input_scale=torch.stack(static).max() if static else None)
