"""Finds the shards that start inside a scale block, whose scales would land on the wrong values.

Their shapes can be those of a whole weight, so only their place in memory gives them away.
"""

import torch

from twofold.common.formats import SCALE_BLOCK

_CURES = (
    "give each row its own scales, as scale.repeat_interleave(128, 0)[start:stop]",
    "cut K at multiples of 128",
)


def require_whole_blocks(weight: torch.Tensor, scale: torch.Tensor) -> None:
    starts, scale_starts = _start_of(weight), _start_of(scale)
    for dim, line in enumerate(("row", "column")):
        if scale.shape[dim] == weight.shape[dim]:
            continue
        if starts[dim] % SCALE_BLOCK:
            fault = f"starts at {line} {starts[dim]} of a larger one, inside"
        elif not starts[dim] and scale_starts[dim] and weight.shape[dim] % SCALE_BLOCK:
            fault = (
                f"has {weight.shape[dim]} {line}s and a slice of a scale, so it may start inside"
            )
        else:
            continue
        raise ValueError(
            f"the weight {fault} a scale block of {SCALE_BLOCK}: {_CURES[dim]}. "
            "If its blocks do start where it starts, pass copies of the weight and the scale"
        )


def _start_of(x: torch.Tensor) -> tuple[int, int]:
    """The row and column at which x starts in the matrix that it is a view of, if any."""
    if x.stride(0) < x.stride(1):
        return _start_of(x.t())[::-1]
    pitch, whole = max(x.stride(0), 1), x._base
    row, column = divmod(int(x.storage_offset()), pitch)
    in_rows = x.untyped_storage().nbytes() % (pitch * x.element_size()) == 0
    if not in_rows or column + x.shape[1] > pitch or (whole is not None and whole.dim() < 2):
        return 0, 0  # It lies in a flat buffer.
    return row % whole.shape[-2] if whole is not None and whole.dim() > 2 else row, column
