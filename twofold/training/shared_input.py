"""Lets layers with one input, such as q, k and v, quantise and save it once in eager mode.

Under torch.compile, common subexpression elimination does the same.

A result serves each layer once, within one forward pass, and only while the tensor has the same
history and its memory has not been written to.
"""

import weakref
from typing import Any

import torch

from twofold.common.jit import torch_internals
from twofold.nn.writes import is_unwritten, watch
from twofold.ops.quantize_both import Orientations
from twofold.training.operands import Options, quantize_input

Tensor = torch.Tensor

_last: dict[str, Any] = {}  # One entry, which goes when its input does.


def quantize_shared(x: Tensor, rows: Tensor, weight: Tensor, options: Options) -> Orientations:
    """`quantize_input` of `rows`, which is x as a matrix, or the last result if that was of x."""
    for_dw = weight.requires_grad and torch.is_grad_enabled()
    # A leaf may be a buffer that is refilled behind autograd's back, and so may a graph's input.
    if (
        torch.compiler.is_compiling()
        or type(x) is not Tensor  # A subclass may have no address.
        or (maker := x.grad_fn) is None
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return quantize_input(rows.detach(), options, for_dw)
    stream = x.is_cuda and torch_internals.raw_stream(x.get_device())
    unwritten = is_unwritten(x)  # This comes first, as taking the address counts as a write.
    key = x._version, maker._sequence_nr(), x.data_ptr(), rows.shape, options, for_dw, stream
    source, last_key, served, found = _last.pop("entry", (None, None, (), None))
    if not unwritten or last_key != key or source() is not x or id(weight) in served:
        del found  # before the next is allocated
        source, served = weakref.ref(x, lambda _: forget()), ()
        found = quantize_input(rows.detach(), options, for_dw)
    watch(x)
    _last["entry"] = source, key, (*served, id(weight)), found
    result: Orientations = found
    return result


def forget() -> None:
    _last.clear()
