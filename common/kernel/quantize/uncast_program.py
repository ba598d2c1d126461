"""A prologue's result in bf16, for where something beside a GEMM reads it."""

from dataclasses import dataclass

import torch
from cutlass import Int32, cute

from twofold.common.dsl.vectors import GLOBAL, Vector
from twofold.common.kernel.quantize.tile import VECTOR, thread_place
from twofold.common.kernel.quantize.transposing_program import (
    PLAIN,
    Outputs,
    TransposingProgram,
    Windows,
)

_VECTOR = Vector(torch.bfloat16, VECTOR)


@dataclass(frozen=True)
class UncastProgram(TransposingProgram):
    """Its one output is the plain one, which has no scales, and rows of whole vectors."""

    def _cast(self, values: cute.Tensor, outputs: Outputs, windows: Windows) -> None:
        output, (_, _, (first, rows), (left, width)) = outputs[PLAIN], windows[PLAIN]
        down, across = thread_place()
        row, column = first + down * VECTOR, left + across * VECTOR
        start = output.data + (row * output.strides[1] + column) * _VECTOR.dtype.itemsize
        words = cute.recast_tensor(values, Int32)
        for i in range(VECTOR):
            address = start + i * output.strides[1] * _VECTOR.dtype.itemsize
            inside = (i < rows - row) & (column < width)
            _VECTOR.store_bits(address, [words[j, i] for j in range(4)], GLOBAL, inside)
