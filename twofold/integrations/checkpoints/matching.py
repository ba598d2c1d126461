"""Matching a checkpoint's FP8 weights to the model's parameters, as transformers will load them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from twofold.integrations.checkpoints.converters import follow
from twofold.integrations.checkpoints.files import Files, Stored
from twofold.integrations.checkpoints.weight_files import same_values
from twofold.nn.convert.swapping import Projection, projections

# Keys by parameter, and then by a converter's pattern or None.
Sources = dict[str, dict[Any, list[str]]]


def match(model: Any, files: Files, transforms: Sequence[Any]) -> dict[str, Stored]:
    """An entry for each parameter that is stored in FP8."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    owners = {pattern: each for each in converters for pattern in each.source_patterns}
    sources = sources_of(model, files.weights(), transforms)
    sources = {target: keys for target, keys in sources.items() if target in parameters}
    found = {}
    for target, keys in sources.items():
        shape, transposed = tuple(parameters[target].shape), is_transposed(model, target)
        linear = _projection(model, target) is not None
        runs = {pattern: run for pattern, run in keys.items() if pattern is not None}
        converter = owners.get(next(iter(runs), None))
        pieces = [key for run in runs.values() for key in run]
        if converter is None:
            stored = files.stored(keys[None][0], transposed, linear)
            found[target] = stored._replace(transposed=transposed)
        elif None in keys:
            found[target] = files.stored_apart(keys[None][0], pieces, shape, linear)
        elif [type(step) for step in converter.operations] == [Transpose]:
            # With `check_dims`, either layout may be on disk. A square stack does not show which,
            # and transformers leaves it as it is; but of two stacks, at most one is square.
            moves = not converter.operations[0].check_dims or files.shape(pieces[0]) != shape
            flipped = moves or _any_is_flipped(model, files, sources, target.rpartition(".")[0])
            stored = files.stored(pieces[0], transposed != flipped)
            found[target] = stored._replace(transposed=(transposed != flipped) != moves)
        else:
            parts = {
                pattern: [files.stored(key, linear=linear) for key in run]
                for pattern, run in runs.items()
            }
            found |= follow(converter, target, parts, model)
    for target, stored in found.items():
        require_shape(model, target, parameters[target], stored, "FP8")
    return found


def require_shape(model: Any, target: str, parameter: torch.Tensor, source: Any, kind: str) -> None:
    """`source` has the `shape` that the tensors on disk make, and the first one's `key`."""
    shape = tuple((parameter.mT if is_transposed(model, target) else parameter).shape)
    if source.shape != shape:
        raise ValueError(
            f"{target} must have shape {shape}, but the {kind} tensors for it, from {source.key} "
            f"on, make {source.shape}: a tensor may be missing"
        )


def is_transposed(model: Any, target: str) -> bool:
    """Whether the float module holds this parameter as (..., K, N)."""
    return (found := _projection(model, target)) is not None and found.transposed


def own_name(model: Any, name: str, names: Container[str]) -> str | None:
    """This model's name for a parameter of one that may have had a head or a vision tower."""
    prefix = f"{model.base_model_prefix}."
    forms = name, name.replace("language_model.", "", 1)
    aliases = (x for form in forms for x in (form, form.removeprefix(prefix), prefix + form))
    return next((alias for alias in aliases if alias in names), None)


def _projection(model: Any, target: str) -> Projection | None:
    module, _, name = target.rpartition(".")
    return next((x for x in projections(model.get_submodule(module)) if x.name == name), None)


def sources_of(model: Any, keys: Iterable[str], transforms: Sequence[Any]) -> Sources:
    """The keys that go into the model. A checkpoint may hold more, such as layers for drafting."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    state = model.state_dict()
    sources: Sources = defaultdict(lambda: defaultdict(list))
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if target not in state and key in state:
            target, pattern = key, None
        if target in state:
            sources[target][pattern].append(key)
    return sources


def require_one_version(
    model: Any, tensors: Mapping[str, torch.Tensor], transforms: Sequence[Any]
) -> None:
    """transformers takes several names for a tensor, and would pick one of two that differ."""
    for target, runs in sources_of(model, tensors, transforms).items():
        whole = runs.pop(None, [])
        rivals = [key for key in whole[1:] if not same_values(tensors[key], tensors[whole[0]])]
        rivals += [run[0] for run in runs.values() if whole]
        if rivals:
            raise ValueError(
                f"the checkpoint holds two versions of {target}, as {whole[0]} and {rivals[0]}: "
                "take out the one that is out of date"
            )


def _any_is_flipped(model: Any, files: Files, sources: Sources, module: str) -> bool:
    return any(
        files.shape(key) != each.parameter.shape
        for each in projections(model.get_submodule(module))
        for run in sources.get(f"{module}.{each.name}", {}).values()
        for key in run
    )
