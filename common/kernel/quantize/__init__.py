"""The quantisers as `QuantizeOp` sees them: their scales' layout, and the choice of a program."""

from typing import NamedTuple

import torch

from twofold.common.device import ARCHS
from twofold.common.dtypes import E4M3, E8M0
from twofold.common.formats import Granularity, scale_shape
from twofold.common.kernel.quantize.mx_program import QuantizeMxProgram
from twofold.common.kernel.quantize.program import (
    MAX_PARTIALS,
    QuantizeParams,
    QuantizeProgram,
)
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel_base import Kernel
from twofold.common.program import build

GRANULARITIES = tuple(x.value for x in Granularity if x != Granularity.MX)  # with fp32 scales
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
    shape = scale_shape(x.shape, granularity)
    if granularity == Granularity.ROW_BLOCK:
        return x.new_empty((shape[-1], *shape[:-1]), dtype=torch.float32).movedim(0, -1)
    return x.new_empty(shape, dtype=E8M0 if granularity == Granularity.MX else torch.float32)


_TYPICAL = Task.packed(Granularity.ROW, 4096, 4096, torch.bfloat16)


class Quantize(Kernel):
    supported_archs = list(ARCHS)
    recordable = True

    def program(self, task: Task) -> QuantizeProgram:
        width = task.layout.width
        aligned = task.aligned and width % VECTOR == 0
        narrow = task.granularity in (Granularity.TENSOR, Granularity.ROW) and width <= _NARROW
        kind = QuantizeMxProgram if task.granularity == Granularity.MX else QuantizeProgram
        return kind(task.granularity, task.x_dtype, task.dtype, task.given_scale, aligned, narrow)

    def compile(self, arch: int, task: Task = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.program(task), arch, self.fingerprint)

    def __call__(
        self, task: Task, x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor
    ) -> None:
        """Fills `data`, and `scale` too unless it is given."""
        device = x.get_device()
        needs_amax = task.granularity == Granularity.TENSOR and not task.given_scale
        partials = x.new_empty(MAX_PARTIALS, dtype=torch.float32) if needs_amax else scale
        addresses = x.data_ptr(), data.data_ptr(), scale.data_ptr(), partials.data_ptr()
        self._launch(self.program(task), device, *addresses, task.layout)
