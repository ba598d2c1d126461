"""Lets layers with one input, such as q, k and v, quantise and save it once in eager mode.

Under torch.compile, common subexpression elimination does the same.
"""

import weakref
from typing import Any

import torch

from twofold.ops.quantize_both import Orientations
from twofold.training.operands import quantize_input

_last: dict[str, Any] = {}  # One entry, which goes when its input does.


def quantize_shared(x: torch.Tensor, rows: torch.Tensor, recipe: str, for_dw: bool) -> Orientations:
    """`quantize_input` of `rows`, which is x as a matrix, or the last result if that was of x."""
    # A leaf may be a buffer that is refilled behind autograd's back, and so may a graph's input.
    if (
        torch.compiler.is_compiling()
        or x.is_leaf
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return quantize_input(rows.detach(), recipe, for_dw)
    key = x._version, recipe, for_dw, x.is_cuda and torch.cuda.current_stream(x.device).cuda_stream
    source, last_key, found = _last.pop("entry", (None, None, None))
    if last_key != key or source() is not x:
        del found  # before the next is allocated
        source = weakref.ref(x, lambda _: _last.clear())
        found = quantize_input(rows.detach(), recipe, for_dw)
    _last["entry"] = source, key, found
    result: Orientations = found
    return result
