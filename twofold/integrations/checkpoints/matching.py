"""Matching a checkpoint's FP8 weights to the model's parameters, as transformers will load them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from twofold.integrations.checkpoints.converters import follow
from twofold.integrations.checkpoints.files import Files, Stored
from twofold.nn.convert.swapping import projections

Sources = dict[
    str, dict[Any, list[str]]
]  # keys by parameter, then by a converter's pattern or None


def match(model: Any, files: Files, transforms: Sequence[Any]) -> dict[str, Stored]:
    """An entry for each parameter that is stored in FP8."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    owners = {pattern: each for each in converters for pattern in each.source_patterns}
    sources = _sources(model, files, transforms)
    found = {}
    for target, keys in sources.items():
        shape, transposed = tuple(parameters[target].shape), is_transposed(model, target)
        runs = {pattern: run for pattern, run in keys.items() if pattern is not None}
        converter = owners.get(next(iter(runs), None))
        pieces = [key for run in runs.values() for key in run]
        if converter is None:
            found[target] = files.stored(keys[None][0], transposed)._replace(transposed=transposed)
        elif None in keys:
            found[target] = files.stored_apart(keys[None][0], pieces, shape)
        elif [type(step) for step in converter.operations] == [Transpose]:
            # With `check_dims`, either layout may be on disk. A square stack does not show which,
            # and transformers leaves it as it is; but of two stacks, at most one is square.
            moves = not converter.operations[0].check_dims or files.shape(pieces[0]) != shape
            flipped = moves or _any_is_flipped(model, files, sources, target.rpartition(".")[0])
            stored = files.stored(pieces[0], transposed != flipped)
            found[target] = stored._replace(transposed=(transposed != flipped) != moves)
        else:
            parts = {pattern: list(map(files.stored, run)) for pattern, run in runs.items()}
            found |= follow(converter, target, parts, model)
    for target, stored in found.items():
        *experts, n, k = parameters[target].shape
        shape = (*experts, k, n) if is_transposed(model, target) else (*experts, n, k)
        if stored.shape != shape:
            raise ValueError(
                f"{target} must have shape {shape}, but the FP8 tensors for it, from {stored.key} "
                f"on, make {stored.shape}: a tensor may be missing"
            )
    return found


def is_transposed(model: Any, target: str) -> bool:
    """Whether the float module holds this parameter as (..., K, N)."""
    module, _, name = target.rpartition(".")
    return any(x.transposed for x in projections(model.get_submodule(module)) if x.name == name)


def _sources(model: Any, files: Files, transforms: Sequence[Any]) -> Sources:
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    sources: Sources = defaultdict(lambda: defaultdict(list))
    for key in sorted(files.weights(), key=dot_natural_key):
        target, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, parameters
        )
        if target not in parameters and key in parameters:
            target, pattern = key, None
        if target in parameters:  # A checkpoint may hold more, such as layers for drafting.
            sources[target][pattern].append(key)
    return sources


def _any_is_flipped(model: Any, files: Files, sources: Sources, module: str) -> bool:
    return any(
        files.shape(key) != each.parameter.shape
        for each in projections(model.get_submodule(module))
        for run in sources.get(f"{module}.{each.name}", {}).values()
        for key in run
    )
