"""The transposing quantiser as an op: a tensor in FP8 as it lies, transposed, or both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dsl.cast import TINY
from twofold.common.dtypes import E4M3, FLOATS, FP8, require_dtype, require_tensor
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import MAX_SIZE
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.common.kernel.quantize import GRANULARITIES, empty_scale
from twofold.common.kernel.quantize.groups import padded_rows
from twofold.common.kernel.quantize.prologues import PROLOGUES
from twofold.common.kernel.quantize.transposing import (
    Output,
    QuantizeTransposing,
    TransposingTask,
    empty_data,
)
from twofold.ops.base import shared_op
from twofold.ops.operator import Operator, TraceableOp, launch

Tensor = torch.Tensor

MATRIX = "matrix"  # a granularity for stacks of weights: as "tensor", but each matrix has its own
_ABSENT = None, None


class Orientations(NamedTuple):
    """A tensor and its transpose in FP8, each with contiguous rows and scales of its own."""

    data: Tensor
    scale: Tensor
    data_t: Tensor
    scale_t: Tensor
    offs_t: Tensor  # with groups, the column of `data_t` at which each one's padding ends

    def side(self, transposed: bool) -> tuple[Tensor, Tensor]:
        return (self.data_t, self.scale_t) if transposed else (self.data, self.scale)


class TransposingOp(TraceableOp):
    default_kernel_map = {"quantize": QuantizeTransposing}


class Request(NamedTuple):
    """The arguments of `cast_both`."""

    x: Tensor
    granularity: str
    dtype: torch.dtype
    plain: bool = True
    transposed: bool = True
    offs: Tensor | None = None
    row_index: Tensor | None = None  # int32 and in range: x stands for `x[row_index]`
    prologue: str | None = None  # one of PROLOGUES: x is a matrix, and stands for its result
    inputs: Sequence[Tensor] = ()  # the prologue's, which the caller answers for


def quantize_both(
    x: Tensor,
    granularity: str,
    dtype: torch.dtype = E4M3,
    *,
    offs: Tensor | None = None,
) -> Orientations:
    """`quantize(x)` and `quantize(x.mT)` together, as `data, scale, data_t, scale_t, offs_t`.

    A backward pass needs both. With block scales, x is read once.

    Args:
        granularity: As in `quantize`, but for "mx".
        offs: int32 (G,) on the GPU: the row of x (M, K) at which each group ends. In `data_t`,
            zeros then pad each group to a multiple of 128, and `offs_t` gives the new ends, for
            `scaled_grouped_mm`. With "row", `scale_t` is (G, K, 1).
    """
    require_granularity(granularity)
    return cast_both(x, granularity, dtype, offs=offs)


def cast_both(*args: Any, **options: Any) -> Orientations:
    """Takes the fields of a `Request`. What is not asked for is None."""
    request = Request(*args, **options)
    found: Any = _quantize_both(None, request)
    plain = found[:2] if request.plain else _ABSENT
    transposed = found[2 * request.plain :][:2] if request.transposed else _ABSENT
    offs_t: Any = None if request.offs is None else found[-1][1]  # See `Groups.of`.
    return Orientations._make((*plain, *transposed, offs_t))


def require_granularity(granularity: str, extra: tuple[str, ...] = ()) -> None:
    if granularity not in (*GRANULARITIES, *extra):
        raise ValueError(f"granularity must be one of {GRANULARITIES}; got {granularity!r}")


def run(op: TransposingOp, request: Request) -> list[Tensor]:
    x, granularity, _, plain, transposed, offs, index, prologue, inputs = request
    results = allocate(request)
    pairs = [(results[i], results[i + 1]) for i in range(0, 2 * (plain + transposed), 2)]
    if not x.numel() or (index is not None and not index.shape[0]):
        for _, scale in pairs:
            scale.fill_(TINY)
        if offs is not None:
            results[-1].zero_()
        return results
    x = _as_batches(x)
    outputs = [Output(_as_batches(data), _as_batches(scale, False)) for data, scale in pairs]
    sides = outputs[0] if plain else None, outputs[-1] if transposed else None
    task = TransposingTask(
        "tensor" if granularity == MATRIX else granularity, x, *sides, row_index=index
    )
    if prologue is not None:
        task = task._replace(prologue=PROLOGUES[prologue], inputs=tuple(inputs))
    if offs is not None:
        task = task._replace(offs=offs.contiguous(), ends=results[-1])
    launch(op.kernel, task)
    return results


def allocate(request: Request) -> list[Tensor]:
    x, granularity, dtype, plain, transposed, offs, index, prologue, _ = request
    require_tensor("x", x, FLOATS if prologue is None else FLOATS + FP8)
    _check(x, granularity, dtype, offs)
    *lead, rows, width = x.shape
    width = width if prologue is None else PROLOGUES[prologue].width(width)
    rows = rows if index is None else index.shape[0]
    length = rows if offs is None else padded_rows(rows, offs.shape[0])
    tiles = x.shape[:-2].numel() * ceil_div(length, SCALE_BLOCK) * ceil_div(width, SCALE_BLOCK)
    if length > MAX_SIZE or width > MAX_SIZE or tiles > MAX_SIZE // SCALE_BLOCK:
        raise ValueError(
            f"x of shape {tuple(x.shape)} is too large: each side may be at most {MAX_SIZE}, and "
            f"it may have at most {MAX_SIZE // SCALE_BLOCK} blocks of 128x128"
        )
    results = []
    for wanted, shape, groups in (
        (plain, (rows, width), None),
        (transposed, (width, length), offs),
    ):
        if wanted:
            data = empty_data(x, (*lead, *shape), dtype)
            results += [data, _empty_scale(data, granularity, groups)]
    return results if offs is None else [*results, x.new_empty((2, *offs.shape), dtype=offs.dtype)]


def _empty_scale(data: Tensor, granularity: str, offs: Tensor | None) -> Tensor:
    if granularity == MATRIX:
        return data.new_empty((*data.shape[:-2], 1, 1), dtype=torch.float32)
    if granularity == "row" and offs is not None:  # Each group's part of a row has its own.
        return data.new_empty((offs.shape[0], data.shape[0], 1), dtype=torch.float32)
    return empty_scale(data, granularity)


def _check(x: Tensor, granularity: str, dtype: torch.dtype, offs: Tensor | None) -> None:
    require_dtype("dtype", dtype, FP8)
    require_granularity(granularity, (MATRIX,))
    if x.dim() < 2:
        raise ValueError(f"x must have 2 or more dimensions to be transposed; got {x.dim()}")
    if offs is None:
        return
    require_tensor("offs", offs, (torch.int32,))
    if x.dim() != 2 or offs.dim() != 1 or not 1 <= offs.shape[0] <= MAX_GROUPS:
        raise ValueError(
            f"with groups, x must be (M, K) and offs (G,), for G from 1 to {MAX_GROUPS}; "
            f"got shapes {tuple(x.shape)} and {tuple(offs.shape)}"
        )
    if granularity == "128x128":
        raise ValueError("'128x128' takes no offs, as a block of rows would span two groups")


def _as_batches(x: Tensor, contiguous_rows: bool = True) -> Tensor:
    """With three dimensions. It is a view of any tensor that was allocated here."""
    x = x.reshape(x.shape[:-2].numel(), *(1, 1, *x.shape)[-2:])
    return x.contiguous() if contiguous_rows and x.shape[2] > 1 and x.stride(2) != 1 else x


_quantize_both = Operator("quantize_both", TransposingOp, run, allocate)


def run_again(op: TransposingOp, x: Tensor, scale: Tensor, transposed: bool) -> Tensor:
    """The E4M3 data of a matrix, or of its transpose, by the scale that it was given before."""
    data = empty_data(x, tuple((x.mT if transposed else x).shape), E4M3)
    if x.numel():
        output = Output(_as_batches(data), _as_batches(scale))
        plain, other = (None, output) if transposed else (output, None)
        task = TransposingTask(
            "tensor", _as_batches(x), plain, other, given_scale=True, own_scale=True
        )
        launch(op.kernel, task)
    return data


def _apply(op: TransposingOp, x: Tensor, prologue: str, inputs: Sequence[Tensor]) -> Tensor:
    """The prologue's result for a matrix, in bf16."""
    result = _empty_result(x, prologue)
    if x.numel():
        task = TransposingTask("1x128", _as_batches(x), Output(result[None]), None)
        launch(op.kernel, task._replace(prologue=PROLOGUES[prologue], inputs=tuple(inputs)))
    return result


def _empty_result(x: Tensor, prologue: str) -> Tensor:
    return x.new_empty(x.shape[0], PROLOGUES[prologue].width(x.shape[1]), dtype=torch.bfloat16)


apply_prologue = Operator("apply_prologue", TransposingOp, _apply, _empty_result)


def is_transposed_view(x: Tensor) -> bool:
    """Whether x's columns, and not its rows, are contiguous."""
    return x.dim() > 1 and x.stride(-1) != 1 and x.stride(-2) == 1 and 1 not in x.shape[-2:]


def quantize_view(x: Tensor, granularity: str, data: Tensor, scale: Tensor, given: bool) -> None:
    """Inside an operator: fills the outputs of `quantize` for a transposed view."""
    output = Output(_as_batches(data), _as_batches(scale, False).float())
    task = TransposingTask(granularity, _as_batches(x.mT), None, output, given)
    launch(shared_op(TransposingOp, x).kernel, task)


def k_major_fp8(x: Tensor) -> Tensor:
    """Inside an operator: FP8 x with contiguous rows, if it is a transposed view."""
    if not (is_transposed_view(x) and x.numel()):  # CUDA refuses a launch with an empty grid.
        return x
    data = empty_data(x, tuple(x.shape), x.dtype)
    task = TransposingTask("tensor", _as_batches(x.mT), None, Output(_as_batches(data)))
    launch(shared_op(TransposingOp, x).kernel, task)
    return data
