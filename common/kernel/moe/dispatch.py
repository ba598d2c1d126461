"""The dispatch: a copy of each quantised token, and of its scales, for each of its sorted rows."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import (
    WARP_SIZE,
    element,
    float_at,
    global_pointer,
    pdl_wait_and_launch,
)
from twofold.common.kernel.moe.sort import Sorted
from twofold.common.kernel_base import launch_program
from twofold.common.memory import ALIGNMENT
from twofold.common.program import Program

_WARPS = 8
_ROWS = 8  # that a CTA copies. Their scales for one block of K fill a sector of 32 bytes.


def dispatch(
    data: torch.Tensor, scale: torch.Tensor, routing: Sorted
) -> tuple[torch.Tensor, torch.Tensor]:
    """`data` is FP8. It and its scale, (tokens, blocks) or one value, are contiguous."""
    device, slots, width = data.get_device(), routing.tokens.shape[0], data.shape[1]
    blocks = scale.shape[1] if scale.dim() else 0
    rows, scales = (
        data.new_empty(slots, width),
        scale.new_empty(blocks, slots).mT if blocks else scale,
    )
    tensors = data, scale, routing.tokens, routing.ends[-1], rows, scales
    params = *(x.data_ptr() for x in tensors), slots, width, blocks
    launch_program(DispatchProgram(), device, params)
    return rows, scales


class DispatchParams(NamedTuple):
    data: Int64
    scale: Int64
    tokens: Int64
    used: Int64  # the address of the count of rows that have a slot
    rows: Int64
    row_scales: Int64
    slots: Int32
    width: Int32
    blocks: Int32


@dataclass(frozen=True)
class DispatchProgram(Program):
    @cute.jit
    def __call__(self, p: DispatchParams, stream: CUstream) -> None:
        self.kernel(p).launch(
            grid=(ceil_div(p.slots, _ROWS), 1, 1),
            block=(_WARPS * WARP_SIZE, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, p: DispatchParams) -> None:
        thread, first = cute.arch.thread_idx()[0], cute.arch.block_idx()[0] * _ROWS
        threads = _WARPS * WARP_SIZE
        pdl_wait_and_launch()
        tokens = [
            element(torch.int32, p.tokens, min(first + i, p.slots - 1))[0] for i in range(_ROWS)
        ]
        used = element(torch.int32, p.used, 0)[0]
        values = cute.make_rmem_tensor((ALIGNMENT // 4, _ROWS), Int32)
        if first < used:
            for column in cutlass.range(thread * ALIGNMENT, p.width, threads * ALIGNMENT, unroll=1):
                for i in cutlass.range_constexpr(_ROWS):
                    cute.autovec_copy(
                        _vector(p.data + Int64(tokens[i]) * p.width + column), values[None, i]
                    )
                for i in cutlass.range_constexpr(_ROWS):
                    if first + i < used:
                        cute.autovec_copy(
                            values[None, i], _vector(p.rows + Int64(first + i) * p.width + column)
                        )
        row = first + thread % _ROWS
        if row < used:
            start = Int64(element(torch.int32, p.tokens, row)[0]) * p.blocks
            for block in cutlass.range(thread // _ROWS, p.blocks, threads // _ROWS, unroll=1):
                float_at(p.row_scales, Int64(block) * p.slots + row)[0] = float_at(
                    p.scale, start + block
                )[0]


def _vector(address: Int64) -> cute.Tensor:
    return cute.make_tensor(global_pointer(torch.int32, address, ALIGNMENT), ALIGNMENT // 4)
