"""transformers' weight converters: those that it lacks, and how a scale follows them.

A converter stacks, joins, splits or permutes the tensors of a checkpoint. To find where it puts
each row, it is run on tensors of row numbers.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
)

from twofold.integrations.checkpoints.files import Stored
from twofold.integrations.checkpoints.scales import by_row, coarsest
from twofold.nn.convert.swapping import projections

# These only move elements. By name, as not every release has them all.
_MOVES = {
    "Chunk",
    "Concatenate",
    "ErnieFuseAndSplitTextVisionExperts",
    "Interleave",
    "MergeModulelist",
    "PermuteForRope",
    "Split",
    "Transpose",
}


def expert_converters(model: torch.nn.Module, transposing: bool = True) -> list[Any]:
    """For experts that are stored one by one, as llm-compressor stores those of every model."""
    stacked = (module for module in model.modules() if len(projections(module)) == 2)
    return list(_stacking(module, transposing)) if (module := next(stacked, None)) else []


def _stacking(experts: Any, transposing: bool) -> Iterator[Any]:
    for stack in projections(experts):
        parts = ("gate_proj", "up_proj") if stack.name == "gate_up_proj" else (stack.name,)
        steps = [MergeModulelist(dim=0)]
        if len(parts) == 2:
            steps.append(Concatenate(dim=1))
            if not getattr(experts, "is_concatenated", True):
                steps.append(Interleave(dim=1, inverse=True))
        last = [Transpose(1, 2)] if stack.transposed and transposing else []
        weights, biases = (
            [rf"\.experts\.*.{part}\.{end}" for part in parts] for end in ("weight", "bias")
        )
        yield WeightConverter(weights, f".experts.{stack.name}", steps + last)
        if stack.bias is not None:
            yield WeightConverter(biases, f".experts.{stack.name}_bias", steps)


def follow(
    converter: Any, target: str, runs: Mapping[str, list[Stored]], model: Any
) -> dict[str, Stored]:
    """The weights that the converter makes of `runs`, which are listed by source pattern."""
    parts = [part for run in runs.values() for part in run]
    first = _common(parts)
    shapes = {pattern: {x.key: x.shape for x in run} for pattern, run in runs.items()}
    table = torch.cat([part.scale.flatten(0, -2) for part in parts])
    numbers = torch.arange(len(table)).split([math.prod(x.scale.shape[:-1]) for x in parts])
    scale_numbers = torch.cat(
        [
            by_row(own.view(*part.scale.shape[:-1], 1), part.shape).flatten()
            for part, own in zip(parts, numbers, strict=True)
        ]
    )
    transposed = isinstance(converter.operations[-1], Transpose)
    found = {}
    for name, rows in moved_rows(converter, target, shapes, model).items():
        shape = *rows.shape, first.shape[-1]
        scale = table[coarsest(scale_numbers[rows, None], first.recipe).squeeze(-1)]
        if scale.shape[-2] == shape[-2]:
            scale = coarsest(scale, first.recipe)
        found[name] = first._replace(shape=shape, scale=scale, transposed=transposed)
    return found


def moved_rows(
    converter: Any, target: str, runs: Mapping[str, Mapping[str, tuple[int, ...]]], model: Any
) -> dict[str, torch.Tensor]:
    """For each weight (..., N, K) that the converter makes, where its rows come from.

    `runs` has the sources' shapes, by pattern and then by key. Their rows are numbered in turn.
    """
    first, start = next(key for run in runs.values() for key in run), 0
    for step in converter.operations:
        if type(step).__name__ not in _MOVES:
            raise _cannot_follow(first, step)
    converter = copy.deepcopy(converter)
    for pattern, run in runs.items():
        for key, (*rows, _) in run.items():
            numbers = torch.arange(start, start := start + math.prod(rows))
            converter.add_tensor(target, key, pattern, numbers.view(*rows, 1))
    try:
        made = converter.convert(target, model=model, config=model.config)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the quantised tensors for {target}, from {first} on, do not fit together ({error}): "
            "a tensor may be missing"
        ) from None
    found, last = {}, converter.operations[-1]
    for name, x in made.items():
        x = x[0] if isinstance(x, list) else x
        x = x.mT if isinstance(last, Transpose) else x
        if x.shape[-1] != 1:  # Columns have moved.
            raise _cannot_follow(first, last)
        found[name] = x.squeeze(-1)
    return found


def _common(parts: list[Stored]) -> Stored:
    """The first of parts that must be alike, with the largest of their static scales."""

    def kind(part: Stored) -> tuple[object, ...]:
        return part.shape[-1], part.dtype, part.recipe, part.input_scale is None

    for part in parts:
        if kind(part) != kind(parts[0]):
            raise ValueError(
                f"{part.key} and {parts[0].key} go into one layer, but differ in shape, type or "
                "scheme"
            )
    static = [part.input_scale for part in parts if part.input_scale is not None]
    return parts[0]._replace(input_scale=torch.stack(static).max() if static else None)


def _cannot_follow(key: str, step: Any) -> ValueError:
    return ValueError(
        f"{key} is quantised, and its scales cannot follow the {type(step).__name__} that "
        "transformers applies to it"
    )
