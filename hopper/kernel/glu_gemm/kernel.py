"""The two GEMMs around a training MLP's gate, as `GluGemmOp` sees them, and what they compute."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from twofold.common.device import DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK, Format, Granularity
from twofold.common.gemm.epilogue_ops import Activation, freeze
from twofold.common.gemm.problem import (
    Extras,
    GemmType,
    Operands,
    Problem,
    ScaleStrides,
    Strides,
    Variant,
)
from twofold.common.gemm.scales import spread
from twofold.common.kernel.quantize import empty_scale
from twofold.common.kernel.quantize.groups import padded_rows
from twofold.common.kernel.quantize.prologues import Glu, GluBackward
from twofold.common.kernel.quantize.transposing import empty_data
from twofold.common.program import Program
from twofold.hopper.kernel.dense_gemm.heuristic import tile_order
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.parts import Parts
from twofold.hopper.kernel.glu_gemm.stores import (
    GluBackwardStore,
    GluStore,
    PrefetchingEpilogue,
    shuffled,
)
from twofold.hopper.kernel.glu_gemm.transposing import TILE, SideEpilogue

Tensor = torch.Tensor

_BAND_SHIFT = SCALE_BLOCK.bit_length() - 1


class GluInputs(NamedTuple):
    """E4M3 operands with the "block" recipe's scales and aligned rows. I is a multiple of 128.

    Forward, b is (..., 2 I, K). Backward it is (..., I, K), and `gate_up` is given.
    """

    a: Tensor
    scale_a: Tensor
    b: Tensor
    scale_b: Tensor
    activation: str  # one of SIGMOID_GATES
    gate_up: Tensor | None = None  # bf16 (M, 2 I), as the forward GEMM left it
    batch_invariant: bool = False  # as this kernel always is
    # For experts:
    offs: Tensor | None = None  # int32 (G,): where each one's rows end, rising and within M
    offs_t: Tensor | None = None  # for a transposed output: the same, each padded to 128
    a_index: Tensor | None = None  # int32 (M,): the row of a for each row of the result
    row_weights: Tensor | None = None  # fp32 (M, 1), which multiply the gate's result


class GluTask(NamedTuple):
    """One launch. Forward the result is (M, I), and backward (M, 2 I)."""

    inputs: GluInputs
    data: Tensor
    scale: Tensor
    data_t: Tensor | None = None
    scale_t: Tensor | None = None
    gate_up: Tensor | None = None  # see stores.py for these two
    dots: Tensor | None = None

    @staticmethod
    def allocate(x: GluInputs, transposed: bool, saves: bool) -> "GluTask":
        """With `saves`, the forward GEMM writes "gate_up"."""
        rows, n = (x.a if x.a_index is None else x.a_index).shape[0], x.b.shape[-2]
        width, others = n // 2 if x.gate_up is None else 2 * n, {}
        data = empty_data(x.a, (rows, width), E4M3)
        if transposed:
            length = rows if x.offs is None else padded_rows(rows, x.offs.shape[0])
            others["data_t"] = empty_data(x.a, (width, length), E4M3)
            others["scale_t"] = empty_scale(others["data_t"], Granularity.ROW_BLOCK)
        if x.gate_up is None and saves:
            others["gate_up"] = x.a.new_empty((rows, n), dtype=torch.bfloat16)
        if x.gate_up is not None and x.row_weights is not None:
            others["dots"] = x.a.new_empty((rows, n // SCALE_BLOCK), dtype=torch.float32)
        return GluTask(x, data, empty_scale(data, Granularity.ROW_BLOCK), **others)

    @property
    def others(self) -> dict[str, Tensor]:
        """The outputs that it has, beside `data` and `scale`."""
        return {
            name: x for name, x in zip(self._fields[3:], self[3:], strict=True) if x is not None
        }

    @property
    def side_tensors(self) -> dict[str, Tensor]:
        names = "gate_up", "row_weights", *(("offs", "offs_t") * ("data_t" in self.others))
        given = {name: getattr(self.inputs, name) for name in names}
        return {name: x for name, x in given.items() if x is not None} | self.others

    @property
    def problem(self) -> Problem:
        x, grouped = self.inputs, self.inputs.offs is not None
        variant = replace(
            Variant().with_recipe("block"),
            d=Format(E4M3, Granularity.ROW_BLOCK),
            gemm_type=GemmType.M_GROUPED if grouped else GemmType.DENSE,
            op=freeze(Activation(x.activation)),
            gate="stacked" if x.gate_up is None else None,
            gather_a=x.a_index is not None,
            side_tensors=tuple(self.side_tensors),
        )
        return Problem(
            self.data.shape[0], x.b.shape[-2], x.b.shape[-1], 1,
            Strides.of(x.a), Strides.of(x.b), Strides.of(self.data), variant,
            ScaleStrides(0, *x.scale_a.stride()),
            ScaleStrides._make((0, *x.scale_b.stride(), _BAND_SHIFT)[-4:]),
            groups=x.b.shape[0] if grouped else 0, offsets=grouped,
        )  # fmt: skip


class GluGemm(HopperGemm):
    """It is called with a `GluTask`. Its tile holds whole blocks of the result, in every case."""

    recordable = True

    def plan(self, problem: Problem, card: DeviceInfo) -> Plan:
        v = problem.variant
        # A gathered tile takes the epilogue load warp too.
        epilogue = SideEpilogue if v.gate or v.gather_a else PrefetchingEpilogue
        parts = Parts.of(v)._replace(
            epilogue=epilogue, store=GluStore if v.gate else GluBackwardStore
        )
        if v.gemm_type is GemmType.M_GROUPED:
            return Plan(Config(TILE, (1, 1) if v.gather_a else (1, 2)), parts=parts)
        config = Config(TILE, (2, 1))
        return Plan(config, tile_order(config, problem, card), parts)

    def contenders(self, problem: Problem, card: DeviceInfo) -> list[Plan]:
        return []

    def programs(self, card: DeviceInfo, *args: Any) -> list[Program]:
        return [self.plan(problem := args[0].problem, card).program(problem)]

    def __call__(self, task: GluTask) -> None:  # type: ignore[override]
        x = task.inputs
        operands = Operands(x.a, x.b, task.data, x.scale_a, x.scale_b, rows=x.offs)
        side = tuple(task.side_tensors.items())
        extras = Extras(scale_d=task.scale, a_index=x.a_index, side_tensors=side)
        super().__call__(task.problem, operands, extras)


def glu_reference(x: GluInputs) -> dict[str, Tensor]:
    """In torch, for the rows that are in a group: the "result" in bf16, "gate_up" and "dots"."""
    a, b = (t.float() * spread(scale, t.shape) for t, scale in (x[:2], x[2:4]))
    a = a if x.a_index is None else a[x.a_index]
    ends = [len(a)] if x.offs is None else x.offs.tolist()
    groups = zip(a.tensor_split(ends), b.view(-1, *b.shape[-2:]), strict=False)
    product = torch.cat([rows @ weight.T for rows, weight in groups])
    weights = 1 if x.row_weights is None else x.row_weights[: len(product)]
    if x.gate_up is None:
        result = Glu(x.activation).reference(product) * weights
        return {"result": result.bfloat16(), "gate_up": shuffled(product).bfloat16()}
    both = shuffled(x.gate_up[: len(product)]).float()
    terms = Glu(x.activation).reference(both) * product
    result = GluBackward(x.activation).reference(both, product * weights)
    return {"result": result.bfloat16(), "dots": terms.unflatten(1, (-1, SCALE_BLOCK)).sum(2)}
