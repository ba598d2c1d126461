"""The quantisers as `QuantizeOp` sees them: shapes of scales, and the choice of a program."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import tvm_ffi

from twofold.common.arith import ceil_div
from twofold.common.device import ARCHS, card_of, current_stream, empty
from twofold.common.dtypes import E4M3, E8M0
from twofold.common.gemm import mx
from twofold.common.gemm.problem import SCALE_BLOCK
from twofold.common.kernel.quantize.mx_program import QuantizeMxProgram
from twofold.common.kernel.quantize.program import (
    MAX_PARTIALS,
    VECTOR,
    QuantizeParams,
    QuantizeProgram,
)
from twofold.common.kernel_base import Kernel
from twofold.common.memo import Memo
from twofold.common.program import build, load

GRANULARITIES = ("tensor", "row", "1x128", "128x128")  # those with fp32 scales; "mx" is the other
_NARROW = 1024  # the longest row that one warp holds


class Task(NamedTuple):
    """All about a quantisation but where its tensors start."""

    granularity: str
    x_dtype: torch.dtype
    dtype: torch.dtype
    given_scale: bool
    aligned: bool  # whether every row of x starts on 16 bytes
    layout: QuantizeParams

    @staticmethod
    def packed(
        granularity: str, rows: int, width: int, x_dtype: torch.dtype, given_scale: bool = False
    ) -> "Task":
        layout = QuantizeParams(1, rows, width, (0, width), (0, 0, 0))
        return Task(granularity, x_dtype, E4M3, given_scale, True, layout)


def empty_scale(x: torch.Tensor, granularity: str) -> torch.Tensor:
    """As the GEMM reads it fastest: the 1x128 scales of one block of K are neighbours."""
    if granularity == "tensor":
        return x.new_empty((), dtype=torch.float32)
    if granularity == "mx":
        return x.new_empty(mx.shape_for(x.shape), dtype=E8M0)
    if granularity == "row":
        return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    blocks = ceil_div(x.shape[-1], SCALE_BLOCK)
    if granularity == "1x128":
        return x.new_empty((blocks, *x.shape[:-1]), dtype=torch.float32).movedim(0, -1)
    return x.new_empty(
        (*x.shape[:-2], ceil_div(x.shape[-2], SCALE_BLOCK), blocks), dtype=torch.float32
    )


_TYPICAL = Task.packed("row", 4096, 4096, torch.bfloat16)
Launch = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
_launchers: Memo[tuple[object, ...], Launch] = Memo()


class Quantize(Kernel):
    supported_archs = list(ARCHS)

    def program(self, task: Task) -> QuantizeProgram:
        width = task.layout.width
        aligned = task.aligned and width % VECTOR == 0
        narrow = task.granularity in ("tensor", "row") and width <= _NARROW
        kind = QuantizeMxProgram if task.granularity == "mx" else QuantizeProgram
        return kind(*task[:4], aligned, narrow)

    def compile(self, arch: int, task: Task = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.program(task), arch, self.fingerprint)

    def __call__(
        self, task: Task, x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor
    ) -> None:
        """Fills `data`, and `scale` too unless it is given."""
        if (launch := _launchers.get(key := (self, task, x.get_device()))) is None:
            launch = _launchers.keep(key, self.bind(task, key[2]))
        launch(x, data, scale)

    def bind(self, task: Task, device: int) -> Launch:
        """A launcher for `task`. `device` must be current when it is called."""
        kernel = load(self.program(task), card_of(device).arch, self.fingerprint)
        layout = tvm_ffi.convert(task.layout)
        needs_amax = task.granularity == "tensor" and not task.given_scale

        def launch(x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor) -> None:
            partials = empty((MAX_PARTIALS,), (1,), torch.float32) if needs_amax else scale
            addresses = x.data_ptr(), data.data_ptr(), scale.data_ptr(), partials.data_ptr()
            kernel(*addresses, layout, current_stream(device))

        return launch
