"""The output head and its loss as one autograd function, with no tensor of logits.

With q the softmax over all of a token's logits but its target's, and `miss` their probability:

    loss = -log(1 - miss)        dlogits = miss * (q - one_hot(target))

q's three GEMMs run in FP8, on one chunk of the vocabulary at a time. The target's terms are taken
from the float operands, since for a token that the model knows well, they are nearly all there is.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from twofold.common.dsl.cast import TINY
from twofold.common.dtypes import E4M3, FLOATS, require_tensor
from twofold.common.formats import SCALE_BLOCK
from twofold.common.harness import require_number
from twofold.common.kernel.quantize.prologues import CERTAINTY
from twofold.functional import quantize, scaled_mm
from twofold.nn.transforms import refuse_transforms
from twofold.ops import block_softmax
from twofold.ops.gemm.k_grouped import weight_gradient
from twofold.ops.linear_backward import refuse_double_backward
from twofold.ops.quantize_both import Orientations, cast_both

Tensor = torch.Tensor

CHUNK_BYTES = 512 << 20  # of a chunk's FP8 probabilities, and of its FP8 weights
KEPT_CHUNKS = 4  # for the backward pass, which computes any others again
_REDUCTIONS = "mean", "sum", "none"


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)` in fp32, with its three GEMMs in FP8.

    Args:
        x: Floats, (..., K).
        weight: Floats, (V, K).
        target: int64 or int32, (...). One outside the vocabulary gives NaN.
        ignore_index: The target of tokens whose loss and gradient are zero.
        reduction: "mean" over the tokens that are not ignored, "sum" or "none".
        softcap: If given, the logits become softcap * tanh(logits / softcap), as in Gemma 2.
    """
    _check(x, weight, target, ignore_index, reduction, softcap)
    refuse_transforms(x=x, weight=weight)
    rows, targets = x.reshape(target.numel(), x.shape[-1]), target.flatten().long()
    counted = targets != ignore_index
    if rows.shape[0]:
        keeps = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        losses: Tensor = _CrossEntropy.apply(rows, weight, targets, counted, softcap, keeps)  # type: ignore[no-untyped-call]
    else:
        losses = (rows * weight[0]).sum(1).float()  # which has no elements, but a graph
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


def _check(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str, softcap: Any
) -> None:
    require_tensor("x", x, FLOATS)
    require_tensor("weight", weight, FLOATS)
    require_tensor("target", target, (torch.int64, torch.int32))
    if weight.dim() != 2 or not weight.numel() or x.shape != (*target.shape, weight.shape[1]):
        raise ValueError(
            "x must be (..., K), weight (V, K) with V and K above 0, and target (...); got "
            f"{tuple(x.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}"
        )
    for name, other in (("weight", weight), ("target", target)):
        if other.device != x.device:
            raise ValueError(f"{name} is on {other.device}, but x is on {x.device}")
    if not isinstance(ignore_index, int) or isinstance(ignore_index, bool):
        raise TypeError(f"ignore_index must be an integer; got {ignore_index!r}")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}; got {reduction!r}")
    if softcap is not None and require_number("softcap", softcap) <= 0:
        raise ValueError(f"softcap must be above 0; got {softcap}")


class _Head(NamedTuple):
    """What both passes need in order to compute a chunk's softmax."""

    x: Tensor  # with zeros for ignored tokens
    x8: Tensor
    x_scale: Tensor
    weight: Tensor
    # A trained head's rows share a large part, which would take most of FP8's three bits. So the
    # weight is quantised about a center, and each token's product with that is added back. It is
    # the mean of the targets' rows: Adam moves those of tokens that never occur far, all one way.
    center: Tensor
    offset: Tensor
    target: Tensor  # within the vocabulary

    @staticmethod
    def of(x: Tensor, weight: Tensor, target: Tensor, counted: Tensor) -> "_Head":
        x, weight = x.where(counted[:, None], 0).contiguous(), weight.contiguous()
        total = weight[target].where(counted[:, None], 0).sum(0, True, dtype=torch.float32)
        center = total / counted.sum().clamp(min=1)
        offset = (x * center).sum(1, keepdim=True)
        return _Head(x, *quantize(x, "row"), weight, center, offset, target)

    def softmax(self, chunk: slice, earlier: Tensor, softcap: float | None) -> list[Tensor]:
        w8 = _cast_weight(self.weight[chunk], self.center, transposed=False)
        operands = block_softmax.HeadOperands(
            self.x, self.weight[chunk], self.x8, self.x_scale, w8.data, w8.scale, self.offset
        )
        column = (self.target - chunk.start).int()[:, None]
        return block_softmax.operator(None, operands, column, earlier, softcap)

    def chunks(self) -> list[slice]:
        """A power of two wide, so that few token counts need a compiled graph of their own."""
        (entries, k), width = self.weight.shape, SCALE_BLOCK
        while width < entries and all(2 * width * n <= CHUNK_BYTES for n in (k, self.x.shape[0])):
            width *= 2
        return [slice(start, min(start + width, entries)) for start in range(0, entries, width)]


class _CrossEntropy(torch.autograd.Function):
    """Each token's loss."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        target: Tensor,
        counted: Tensor,
        softcap: float | None,
        keeps: bool,
    ) -> Tensor:
        known = target.clamp(0, weight.shape[0] - 1)
        head = _Head.of(x, weight, known, counted)
        others, kept = x.new_full(target.shape, -math.inf, dtype=torch.float32), []
        for index, chunk in enumerate(head.chunks()):
            *softmax, total = head.softmax(chunk, others, softcap)
            if keeps and index < KEPT_CHUNKS:
                kept += softmax
                of_kept = total
            others = total
            del softmax  # before the next is allocated
        logit = (head.x.float() * weight[known]).sum(1)
        logit = logit.masked_fill(counted & (known != target), math.nan)
        if softcap is not None:
            logit = softcap * (logit / softcap).tanh()
        if keeps:
            ctx.save_for_backward(counted, logit, others, of_kept, *head, *kept)
            ctx.softcap = softcap
        return functional.softplus(others - logit).where(counted, 0)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> Any:
        refuse_double_backward()
        counted, logit, others, earlier, *saved = ctx.saved_tensors
        head, kept = _Head(*saved[: len(_Head._fields)]), saved[len(_Head._fields) :]
        (for_dx, for_dw), softcap = ctx.needs_input_grad[:2], ctx.softcap
        # The largest factor is applied last, so that no product of scales leaves fp32's range.
        factor = (dloss * (others - logit).sigmoid()).where(counted, 0)[:, None]
        largest = factor.abs().nan_to_num(0, 0).max().clamp(min=TINY)
        factor = factor / largest
        slope = 1 if softcap is None else 1 - (logit[:, None] / softcap) ** 2
        dx = dw = None
        if for_dx:
            # q sums to 1, so the center may come off both terms. A cap's slopes spoil that.
            center = head.center if softcap is None else torch.zeros_like(head.center)
            dx = (center - head.weight[head.target]) * (factor * slope)
        if for_dw:
            dw = head.weight.new_empty(head.weight.shape)
            x8 = cast_both(head.x, "row", E4M3, plain=False)
        for chunk, softmax, lse in _softmaxes(head, kept, earlier, softcap):
            scale = (lse - others.nan_to_num()[:, None]).exp() * (factor / CERTAINTY)
            q8 = _cast_softmax(softmax, scale, lse, softcap, for_dx, for_dw)
            if dx is not None:
                _add_input_gradient(dx, q8, head.weight[chunk], center)
            if dw is not None:
                _fill_weight_gradient(dw[chunk], q8, x8.data_t, x8.scale_t * largest)
            del softmax, q8  # before the next are allocated
        if dw is not None:
            _subtract_rows(dw, head.target, head.x * (factor * slope * largest))
        return None if dx is None else (dx * largest).to(head.x.dtype), dw, None, None, None, None


def _softmaxes(
    head: _Head, kept: Sequence[Tensor], earlier: Tensor, softcap: float | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk with its softmax and log-sum-exps. `earlier` is that of all the kept ones."""
    for index, chunk in enumerate(head.chunks()):
        if 2 * index < len(kept):
            yield chunk, kept[2 * index], kept[2 * index + 1]
        else:
            softmax, lse, earlier = head.softmax(chunk, earlier, softcap)
            yield chunk, softmax, lse
            del softmax


def _cast_weight(weight: Tensor, center: Tensor, transposed: bool) -> Orientations:
    sides = not transposed, transposed
    return cast_both(weight, "128x128", E4M3, *sides, prologue="center", inputs=[center])


def _cast_softmax(
    softmax: Tensor, scale: Tensor, lse: Tensor, softcap: float | None, for_dx: bool, for_dw: bool
) -> Orientations:
    """The logits' gradient, but for the targets'. Without a cap, dx reads the softmax as it is."""
    if softcap is not None:
        inputs = [scale, lse, scale.new_full((1, 1), 1 / softcap)]
        return cast_both(
            softmax, "1x128", E4M3, for_dx, for_dw, prologue="dequantize capped", inputs=inputs
        )
    found: Any = [None] * 3
    if for_dw:
        found = cast_both(softmax, "1x128", E4M3, False, prologue="dequantize", inputs=[scale])[2:]
    return Orientations(softmax, scale, *found)


def _add_input_gradient(dx: Tensor, q8: Orientations, weight: Tensor, center: Tensor) -> None:
    w8 = _cast_weight(weight, center, transposed=True)
    a = q8.data[:, : weight.shape[0]]  # q is padded to whole blocks.
    scaled_mm(a, w8.data_t.mT, q8.scale, w8.scale_t.mT, out=dx, accumulate=True)


def _fill_weight_gradient(dw: Tensor, q8: Orientations, x8_t: Tensor, x_scale_t: Tensor) -> None:
    a, scale_a = q8.data_t[: dw.shape[0]], q8.scale_t[: dw.shape[0]]
    weight_gradient(None, a, scale_a, x8_t, x_scale_t, None, dw.dtype, dw)


def _subtract_rows(dw: Tensor, index: Tensor, rows: Tensor) -> None:
    """dw[index] -= rows, where those of one index are summed in fp32 first, and rounded once."""
    count = index.shape[0]
    tokens = torch.arange(count, device=index.device)
    first = index.new_full(dw.shape[:1], count).scatter_reduce(0, index, tokens, "amin")[index]
    sums = torch.ops.aten.embedding_dense_backward(rows, first, count, -1, False)
    dw[index] = (dw[index] - sums[first]).to(dw.dtype)
