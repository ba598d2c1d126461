"""The transposing quantiser's host side: its outputs, and the choice and launch of a program."""

from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div, round_up
from twofold.common.dtypes import E4M3, FP8
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.kernel.quantize import Quantize
from twofold.common.kernel.quantize.column_program import ColumnProgram
from twofold.common.kernel.quantize.groups import Groups, padded_rows
from twofold.common.kernel.quantize.prologues import Prologue
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel.quantize.transposing_program import (
    MAX_INPUTS,
    PLAIN,
    TRANSPOSED,
    TransposingProgram,
)
from twofold.common.kernel.quantize.uncast_program import UncastProgram
from twofold.common.kernel_base import Kernel
from twofold.common.memory import ALIGNMENT, address_of
from twofold.common.program import build

_TYPICAL = TransposingProgram(Granularity.ROW_BLOCK, torch.bfloat16, E4M3, (PLAIN, TRANSPOSED))


class Output(NamedTuple):
    """FP8 (batches, lines, length) data, and its fp32 scale, whose three dimensions may be 1."""

    data: torch.Tensor
    scale: torch.Tensor | None = None  # None if x is FP8 already, or `data` is bf16


class TransposingTask(NamedTuple):
    """One launch of the transposing quantiser."""

    granularity: str
    x: torch.Tensor  # (batches, rows, width), with contiguous rows
    plain: Output | None
    transposed: Output | None
    given_scale: bool = False
    row_index: torch.Tensor | None = None  # int32: the rows of x to take in place of all of them
    offs: torch.Tensor | None = None  # int32 (G,): groups of rows, to pad in the transposed output
    ends: torch.Tensor | None = None  # with `offs`, as for `Groups.of`
    own_scale: bool = False  # as in the program
    prologue: Prologue | None = None  # of x, which then has one batch, and of the inputs
    inputs: tuple[torch.Tensor, ...] = ()  # matrices


def empty_data(x: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Its rows start on 16 bytes whatever their length, so that TMA reads it in place."""
    return x.new_empty((*shape[:-1], round_up(shape[-1], ALIGNMENT)), dtype=dtype)[..., : shape[-1]]


class QuantizeTransposing(Kernel):
    supported_archs = Quantize.supported_archs
    recordable = True

    def program(self, task: TransposingTask) -> TransposingProgram:
        x, outputs = task.x, {PLAIN: task.plain, TRANSPOSED: task.transposed}
        datas = {side: output.data for side, output in outputs.items() if output is not None}
        read = task.prologue.vectors(x, [t[None] for t in task.inputs]) if task.prologue else [x]
        aligned = all(in_vectors(t, t.shape[2]) for t in read) and all(
            # A last vector may reach into the padding that `empty_data` leaves.
            in_vectors(data, data.stride(1))
            for data in datas.values()
        )
        dtype = next(iter(datas.values())).dtype
        flags = task.given_scale, task.offs is not None, task.row_index is not None, task.own_scale
        by_columns = task.granularity == Granularity.ROW and task.plain is None and not any(flags)
        kind = ColumnProgram if by_columns and not task.prologue else TransposingProgram
        kind = kind if dtype in FP8 else UncastProgram
        return kind(task.granularity, x.dtype, dtype, tuple(datas), aligned, *flags, task.prologue)

    def compile(self, arch: int, task: TransposingTask | None = None) -> None:
        self.require_arch(arch)
        build(_TYPICAL if task is None else self.program(task), arch, self.fingerprint)

    def __call__(self, task: TransposingTask) -> None:
        x, index, device = task.x, task.row_index, task.x.get_device()
        batches, rows, width = x.shape
        width = task.prologue.width(width) if task.prologue else width
        rows = rows if index is None else index.shape[0]
        bands, groups = ceil_div(rows, SCALE_BLOCK), (0, 0, 0, 0)
        if task.offs is not None and task.ends is not None:
            bands = padded_rows(rows, task.offs.shape[0]) // SCALE_BLOCK
            groups = Groups.of(task.offs, task.ends)
        picks = address_of(index)
        inputs = [(t.data_ptr(), t.stride()) for t in task.inputs] + [(0, (0, 0))] * MAX_INPUTS
        shape = batches, rows, width
        source = x.data_ptr(), shape, x.stride()[:2], picks, bands, tuple(inputs[:MAX_INPUTS])
        outputs = _describe(task.plain), _describe(task.transposed)
        program = self.program(task)
        arguments: list[object] = [source, outputs, groups]
        if isinstance(program, ColumnProgram):
            counts = x.new_empty(batches * ceil_div(width, SCALE_BLOCK), dtype=torch.int32)
            arguments.append(counts.data_ptr())
        self._launch(program, device, *arguments)


def in_vectors(t: torch.Tensor, length: int) -> bool:
    """Whether each row of t is aligned for vector moves, and `length` is whole vectors."""
    alignment = min(VECTOR * t.element_size(), ALIGNMENT)
    steps = (t.stride(dim) * t.element_size() for dim in (0, 1) if t.shape[dim] > 1)
    return length % VECTOR == 0 and all(start % alignment == 0 for start in (t.data_ptr(), *steps))


def _describe(output: Output | None) -> tuple[object, ...]:
    """As the program's `Output`."""
    data, scale = output or (None, None)
    of_data = (0, (0, 0)) if data is None else (data.data_ptr(), data.stride()[:2])
    if scale is None:
        return *of_data, 0, (0, 0, 0), 0
    strides = tuple(s * (size > 1) for size, s in zip(scale.shape, scale.stride(), strict=True))
    return *of_data, scale.data_ptr(), strides, scale.numel()
