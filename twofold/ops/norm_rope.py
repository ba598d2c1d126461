"""RMSNorm and a rotary embedding of queries or keys, whose streams of tokens it also joins."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.jit.replay import apply
from twofold.common.kernel.norm_rope import HEAD_DIMS, NormRope, NormRopeOperands, NormRopeTask
from twofold.ops.layer_norm_quantize import fits_cta, in_vectors
from twofold.ops.operator import Operator, TraceableOp, launch

Tensor = torch.Tensor


class NormRopeOp(TraceableOp):
    """Its one role is "norm"."""

    default_kernel_map = {"norm": NormRope}


def fits(heads: int, head_dim: int) -> bool:
    return head_dim in HEAD_DIMS and fits_cta(heads * head_dim)


def _run(
    op: NormRopeOp,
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
        weights: For each stream (D,), or (H * D,) for a norm across all heads.
        cos, sin: For each of the first streams, a table that broadcasts to (B, L, 1, D). The other
            streams are not rotated.
        by_pair: Whether a pair of elements takes cos at its even place and sin at its odd one.
            Otherwise each element takes both at its own.
    """
    out, start = _output(streams), 0
    heads, head_dim = out.shape[2:]
    for i, (x, weight) in enumerate(zip(streams, weights, strict=True)):
        require_tensor("a weight", weight, FLOATS)
        if weight.shape not in ((head_dim,), (heads * head_dim,)):
            raise ValueError(f"a weight must be (D,) or (H * D,); got {tuple(weight.shape)}")
        rows, width = x.shape[:2], heads * head_dim
        target = out[:, start : start + rows[1]].view(*rows, width)
        start += rows[1]
        if not x.numel():
            continue
        tables: list[Tensor | None] = [None, None]
        if table_dtype := cos[i].dtype if i < len(cos) else None:
            require_tensor("cos", cos[i], FLOATS)
            require_tensor("sin", sin[i], (table_dtype,))
            tables = [in_vectors(t[i], *rows, 1, head_dim)[:, :, 0] for t in (cos, sin)]
        task = NormRopeTask(
            int(head_dim), bool(weight.shape[0] != head_dim), x.dtype, weight.dtype, table_dtype,
            by_pair and table_dtype is not None, apply(float, eps),
        )  # fmt: skip
        read = in_vectors(x.reshape(*rows, width), *rows, width), in_vectors(weight, *weight.shape)
        launch(op.kernels["norm"], task, NormRopeOperands(*read, tables[0], tables[1], target))
    return out


def _output(streams: Sequence[Tensor]) -> Tensor:
    first = streams[0]
    require_tensor("a stream", first, FLOATS)
    for x in streams:
        require_tensor("a stream", x, (first.dtype,))
        alike = x.dim() == 4 and (x.shape[0], *x.shape[2:]) == (first.shape[0], *first.shape[2:])
        if not (alike and fits(x.shape[2], x.shape[3])):
            raise ValueError(
                f"the streams must be (B, L, H, D) and differ only in L, with D in {HEAD_DIMS}; "
                f"got {[tuple(x.shape) for x in streams]}"
            )
    return first.new_empty((first.shape[0], sum(x.shape[1] for x in streams), *first.shape[2:]))


norm_rope = Operator("norm_rope", NormRopeOp, _run, _output, tags=[torch.Tag.flexible_layout])
