"""RMSNorm and a rotary embedding of queries or keys, whose streams of tokens it also joins."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.jit.replay import apply
from twofold.common.kernel.rope import HEAD_SIZES, Entries, Rope, RopeProgram, Stream
from twofold.common.memory import addressable
from twofold.ops.layer_norm_quantize import fits_cta, in_vectors
from twofold.ops.operator import Operator, launch

Tensor = torch.Tensor


def fits(heads: int, head_dim: int) -> bool:
    return head_dim in HEAD_SIZES and fits_cta(heads * head_dim)


def _run(
    _: None,
    streams: Sequence[Tensor],
    weights: Sequence[Tensor],
    cos: Sequence[Tensor],
    sin: Sequence[Tensor],
    eps: float,
    by_pair: bool,
) -> Tensor:
    """The streams, each normalised and then rotated, one after the other along L.

    Args:
        streams: Each (B, L, H, D), with an L of its own.
        weights: For each stream (D,), or (H * D,) for a norm across all heads. With none,
            the streams are only joined.
        cos, sin: For each of the first streams, a table that broadcasts to (B, L, 1, D). The other
            streams are not rotated.
        by_pair: Whether a pair of elements takes cos at its even place and sin at its odd one.
            Otherwise each element takes both at its own.
    """
    out, start = _output(streams), 0
    heads, head_dim = out.shape[2:]
    entries: Entries = "alternate" if by_pair else "column"
    alike: dict[RopeProgram, list[Stream]] = {}
    for weight in weights:
        require_tensor("a weight", weight, FLOATS)
        if weight.shape not in ((head_dim,), (heads * head_dim,)):
            raise ValueError(f"a weight must be (D,) or (H * D,); got {tuple(weight.shape)}")
    gains: list[Tensor | None] = [in_vectors(weight, *weight.shape) for weight in weights]
    for i, (x, gain) in enumerate(zip(streams, gains or [None] * len(streams), strict=True)):
        rows = x.shape[:2]
        target = out[:, start : start + rows[1]]
        start += rows[1]
        if not x.numel():
            continue
        tables: list[Tensor | None] = [None, None]
        if table_dtype := cos[i].dtype if i < len(cos) else None:
            require_tensor("cos", cos[i], FLOATS)
            require_tensor("sin", sin[i], (table_dtype,))
            tables = [in_vectors(t[i], *rows, 1, head_dim)[:, :, 0] for t in (cos, sin)]
        types, size = (x.dtype, table_dtype, None if gain is None else gain.dtype), int(head_dim)
        across_heads = gain is not None and bool(gain.shape[0] != head_dim)
        program = RopeProgram(*types, size, size, entries, True, across_heads=across_heads)
        stream = Stream(in_vectors(x, *x.shape), target, gain, *tables)
        alike.setdefault(program, []).append(stream)
    for program, found in alike.items():
        for first in range(0, len(found), 2):
            launch(Rope(), program, found[first : first + 2], apply(float, eps))
    return out


def copy_rows(source: Tensor, target: Tensor) -> None:
    """Inside an operator: `target.copy_(source)`. torch takes twice as long for a row's part."""
    size = HEAD_SIZES[2]
    in_heads = source.dim() == 3 and source.shape[2] % size == 0 and source.dtype == target.dtype
    if not (in_heads and source.numel() and addressable(source) and addressable(target)):
        target.copy_(source)
        return
    x, out = (each.unflatten(2, (-1, size)) for each in (source, target))
    program = RopeProgram(source.dtype, None, None, size, size, "column", True)
    launch(Rope(), program, [Stream(x, out, None, None, None)], 0.0)


def _output(streams: Sequence[Tensor]) -> Tensor:
    first = streams[0]
    require_tensor("a stream", first, FLOATS)
    for x in streams:
        require_tensor("a stream", x, (first.dtype,))
        alike = x.dim() == 4 and (x.shape[0], *x.shape[2:]) == (first.shape[0], *first.shape[2:])
        if not (alike and fits(x.shape[2], x.shape[3])):
            raise ValueError(
                f"the streams must be (B, L, H, D) and differ only in L, with D in {HEAD_SIZES}; "
                f"got {[tuple(x.shape) for x in streams]}"
            )
    return first.new_empty((first.shape[0], sum(x.shape[1] for x in streams), *first.shape[2:]))


norm_rope = Operator("norm_rope", None, _run, _output, tags=[torch.Tag.flexible_layout])
