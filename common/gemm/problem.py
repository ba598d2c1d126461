"""A GEMM as a kernel sees it: D[l] = (scale_a * A[l]) (scale_b * B[l])^T.

A is M x K and B is N x K. FP8 operands are K-major and scaled; wider ones have no scales.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3, FP8
from twofold.common.formats import RECIPES, Bf16x3, Format, Granularity
from twofold.common.gemm.epilogue_ops import FrozenOp
from twofold.common.memory import pitch_of
from twofold.common.packing.base import PackedFormat

STAGE_K_BYTES = 128  # of each row of A in one pipeline stage: the widest swizzle
FP8_TILE_K = 128  # the elements in those bytes
MMAS_PER_STAGE = 4  # an MMA covers 32 bytes of K
MAX_SIZE = 2**31 - 2**16  # coordinates are 32-bit, and a last tile may overhang
PIECE = 1024  # the columns of a row that one warp quantises in a `Prologue`
PIECES = 8  # in all its rows. With more, a kernel of its own is faster.
_MOST_FLOAT_ROWS = 4  # that one warp copies to a stage at once
TRIANGLES = "upper", "lower"
# The tensor cores cut each addition off at fp32's last bit. Over this much of K, the drift can
# reach half of what rounding to fp16 costs, so longer sums of 16-bit operands are promoted too.
_LONG_K = 2**15
_LONG_INTERVAL = 64


class TileInput(NamedTuple):
    """A tensor that the epilogue reads, and along which of the result's dimensions it changes."""

    dtype: torch.dtype
    by_row: bool = True
    by_column: bool = True


class Prologue(NamedTuple):
    """How a kernel makes A from floats: RMSNorm of x + residual if `norm`, and then the cast."""

    dtype: torch.dtype  # of x, the residual and the norm's weight
    granularity: str  # "row", "1x128", or "tensor" for a scale that is given
    norm: bool = False
    has_residual: bool = False
    eps: float = 0.0
    weight_offset: float = 0.0

    @property
    def is_static(self) -> bool:
        return self.granularity == Granularity.TENSOR

    @property
    def side_tensors(self) -> tuple[str, ...]:
        """Matrices like x, but for the weight's one row. x + residual goes to "total"."""
        return ("weight",) * self.norm + ("residual", "total") * self.has_residual

    @staticmethod
    def most_rows(k: int) -> int:
        return min(PIECES // ceil_div(k, PIECE), _MOST_FLOAT_ROWS)


class GemmType(Enum):
    """Which products one launch computes. Groups' sizes are read on the GPU."""

    DENSE = "dense"
    M_GROUPED = "grouped along M"  # each group of A's rows has a B of its own
    K_GROUPED = "grouped along K"  # each batch of D sums over a range of K of its own
    UPPER = "upper"  # A, B^T and D are zero outside that triangle
    LOWER = "lower"

    @property
    def triangular(self) -> bool:
        return self.value in TRIANGLES


@dataclass(frozen=True)
class Variant:
    """The facts about a GEMM that are compiled in. Everything else is an argument.

    A's and B's granularities are the finest that the kernel applies: `ScaleStrides` may repeat a
    scale. A "tensor" D is divided by `scale_result`, and a "1x128" one by scales that the kernel
    finds.
    """

    a: Format = Format(E4M3, Granularity.ROW)
    b: Format = Format(E4M3, Granularity.TENSOR)
    d: Format = Format(torch.bfloat16)
    interval: int | None = MMAS_PER_STAGE  # MMAs between promotions; None never promotes
    gemm_type: GemmType = GemmType.DENSE
    a_transposed: bool = False  # A is contiguous along M, and not along K
    b_transposed: bool = False  # B is contiguous along N
    bias_dtype: torch.dtype | None = None
    accumulate: bool = False
    # The rest is set only for kernels that have opted in. They get `Extras` beside `Operands`.
    op: FrozenOp | None = None  # applied to the scaled product plus bias
    op_inputs: tuple[TileInput, ...] = ()
    residual: TileInput | None = None  # added to the op's result
    # "stacked" or "interleaved": how B's rows hold a gate and an up projection. The op takes an
    # element of each, and D has N / 2 columns.
    gate: str | None = None
    gather_a: bool = False  # the rows of A and of its scale are those that an index names
    side_tensors: tuple[str, ...] = ()  # by name: those that only a plan's own parts understand
    prologue: Prologue | None = None  # with one, `Operands.a` is the floats that make A

    def __post_init__(self) -> None:
        a, b, d, fp8 = self.a, self.b, self.d, self.a.dtype in FP8
        grouped = self.gemm_type in (GemmType.M_GROUPED, GemmType.K_GROUPED)
        cuts_k = self.gemm_type not in (GemmType.DENSE, GemmType.M_GROUPED)
        faults = {
            "A and B must both be FP8, or have one format": b.dtype not in FP8 if fp8 else a != b,
            "fp32 operands need a SplitFormat": a.mma_dtype == torch.float32,
            "FP8 operands need scales": fp8 and not (a.granularity and b.granularity),
            "A's scales are read by row, even if they repeat": fp8 and not (a.per_row or self.mx),
            "MXFP8 needs its scales on both A and B": self.mx != (b.granularity == Granularity.MX),
            "FP8 operands must be K-major": fp8 and (self.a_transposed or self.b_transposed),
            "block scales need promotion every 4 MMAs": (
                self.block_scaled and self.interval != MMAS_PER_STAGE
            ),
            "a packed weight needs promotion every 4 MMAs, and its own K": (
                self.packed and (self.interval != MMAS_PER_STAGE or cuts_k)
            ),
            "only B can be packed": any(isinstance(x, PackedFormat) for x in (a, d)),
            "groups and gates need FP8 with fp32 scales": (grouped or self.gate) and not a.per_row,
            "a gate and an op's inputs need an op": (self.gate or self.op_inputs) and not self.op,
            'a result is quantised by "tensor" or "1x128" scales': (
                d.granularity not in (None, Granularity.TENSOR, Granularity.ROW_BLOCK)
            ),
            "a quantised result cannot be added to": d.granularity and self.accumulate,
            "a prologue needs a dense GEMM of plain FP8": self.prologue
            and (
                self.gemm_type is not GemmType.DENSE
                or not a.per_row
                or self.packed
                or self.gather_a
            ),
            "a prologue's 1x128 scales must be A's": self.prologue
            and (a.block_scaled != (self.prologue.granularity == Granularity.ROW_BLOCK)),
        }
        for fault, found in faults.items():
            if found:
                raise ValueError(f"{fault}; got {self}")

    def with_recipe(self, recipe: str) -> "Variant":
        """With the scales of "tensor", "row", "block" or "mx" on its FP8 operands."""
        of_a, of_b = RECIPES.get(recipe, (recipe, recipe))
        of_a = Granularity.ROW if of_a == Granularity.TENSOR else of_a
        return replace(self, a=Format(self.a.dtype, of_a), b=Format(self.b.dtype, of_b))

    @property
    def tile_k(self) -> int:
        """The elements of K in one pipeline stage."""
        return 8 * STAGE_K_BYTES // self.a.bits

    @property
    def mx(self) -> bool:
        """Whether the scales are MXFP8's, which the tensor cores apply."""
        return self.a.granularity == Granularity.MX

    @property
    def packed(self) -> bool:
        """Whether B is a packed weight, which the mainloop decodes."""
        return isinstance(self.b, PackedFormat)

    @property
    def block_scaled(self) -> bool:
        """Whether the mainloop applies a scale of A or B."""
        return self.a.block_scaled or self.b.block_scaled

    @property
    def fused(self) -> bool:
        """Whether the kernel must do more than scale the product and add a bias."""
        return bool(
            self.op or self.residual or self.d.granularity or self.gather_a or self.prologue
        )

    @cached_property
    def named_op_inputs(self) -> dict[str, TileInput]:
        """In the order of the op's parameters. Those that it takes as `*inputs` get numbers."""
        names = type(self.op.op).input_names[self.n_per_output - 1 :] if self.op else ()
        named = zip(itertools.chain(names, itertools.count()), self.op_inputs, strict=False)
        return {f"op.{name}": form for name, form in named}

    @cached_property
    def inputs(self) -> dict[str, TileInput]:
        """The extra tensors that the epilogue reads, by name."""
        return self.named_op_inputs | ({"residual": self.residual} if self.residual else {})

    @property
    def outputs(self) -> Mapping[str, torch.dtype]:
        """The op's further tensors of D's shape."""
        return type(self.op.op).outputs if self.op else {}

    @property
    def row_reductions(self) -> Mapping[str, str]:
        """The op's reductions, each of which writes fp32 (..., M, blocks of 128 columns)."""
        return type(self.op.op).row_reductions if self.op else {}

    @property
    def output_names(self) -> list[str]:
        return [*self.outputs, *self.row_reductions]

    @cached_property
    def extra_names(self) -> list[str]:
        """All of the kernel's extra tensors, in the order in which it takes them."""
        others = ["scale_d"] * self.d.block_scaled + ["a_index"] * self.gather_a
        others += self.side_tensors
        return [*self.inputs, *others, *(f"output.{name}" for name in self.output_names)]

    @property
    def reduce_add(self) -> bool:
        """Whether TMA adds the result into D. In 16 bits or fewer, that would round twice."""
        return self.accumulate and self.d.dtype == torch.float32

    @property
    def n_per_output(self) -> int:
        """Rows of B that make one column of D."""
        return 2 if self.gate else 1


class Strides(NamedTuple):
    """Of a matrix whose rows are contiguous, in elements. Of a transposed one, its columns'."""

    batch: int
    row: int

    @staticmethod
    def packed(rows: int, width: int, dtype: torch.dtype, transposed: bool = False) -> "Strides":
        rows, width = (width, rows) if transposed else (rows, width)
        pitch = pitch_of(width, dtype)
        return Strides(rows * pitch, pitch)

    @staticmethod
    def of(x: torch.Tensor) -> "Strides":
        """Torch lets a dimension of 1 have any stride, and TMA does not."""
        rows, width = x.shape[-2:]
        row = x.stride(-2) if rows > 1 else pitch_of(width, x.dtype)
        return Strides(x.stride(0) if x.dim() == 3 and x.shape[0] > 1 else rows * row, row)


class ScaleStrides(NamedTuple):
    """Row r of an operand has the scale at l * batch + (r >> shift) * row + (k // 128) * block."""

    batch: int = 0
    row: int = 0
    block: int = 0
    shift: int = 0


@dataclass(frozen=True)
class Problem:
    """A GEMM's sizes, strides and variant: everything but its tensors' addresses."""

    m: int
    n: int
    k: int
    batches: int
    a: Strides
    b: Strides  # A batch stride of 0 shares one B between the batches. Packed, its bytes'.
    d: Strides
    variant: Variant = field(default_factory=Variant)
    scale_a: ScaleStrides = ScaleStrides()
    scale_b: ScaleStrides = ScaleStrides()
    batch_invariant: bool = False
    groups: int = 0  # of a grouped variant
    offsets: bool = False  # whether they share the rows of one batch, or are a batch each
    in_layer: bool = False  # whether it runs among a model's layers, whose kernels overlap ours

    def __hash__(self) -> int:
        return hash((self.m, self.n, self.k, self.batches, self.groups))  # the rest seldom differ

    @staticmethod
    def packed(m: int, n: int, k: int, batches: int, variant: Variant) -> "Problem":
        """With rows padded just enough for TMA."""
        a = Strides.packed(m, k, variant.a.dtype, variant.a_transposed)
        b = Strides.packed(n, k, variant.b.dtype, variant.b_transposed)
        if isinstance(variant.b, PackedFormat):
            b = Strides.packed(*variant.b.shape_of(n, k), torch.uint8)
        d = Strides.packed(m, n // variant.n_per_output, variant.d.dtype)
        return Problem(m, n, k, batches, a, b, d, variant)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, self.variant.tile_k)

    @property
    def weights(self) -> int:
        """The count of B's matrices."""
        return (self.groups or self.batches) if self.b.batch else 1

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.batches


class Operands(NamedTuple):
    """A problem's tensors. Tensor scales are fp32 or MXFP8's. The bias is contiguous."""

    a: torch.Tensor
    b: torch.Tensor
    d: torch.Tensor
    scale_a: torch.Tensor | float
    scale_b: torch.Tensor | float
    bias: torch.Tensor | None = None
    scale_result: torch.Tensor | float | None = None
    rows: torch.Tensor | None = None  # int32: each group's end with `offsets`, or else its size


class Extras(NamedTuple):
    """The further tensors of a fused variant. `Operands` cannot grow, as kernels unpack it."""

    # These broadcast to D. Their rows are contiguous, and aligned as TMA would need them.
    op_inputs: tuple[torch.Tensor, ...] = ()
    residual: torch.Tensor | None = None
    scale_d: torch.Tensor | None = None  # fp32 (..., M, blocks of 128), with any strides
    a_index: torch.Tensor | None = None  # int32 (M,), contiguous; every entry is a row of A
    # By name. Outputs are laid out as D is, and row reductions may have any strides.
    op_outputs: tuple[tuple[str, torch.Tensor], ...] = ()
    side_tensors: tuple[tuple[str, torch.Tensor], ...] = ()  # by name, with any shape and strides

    def named(self, variant: Variant) -> dict[str, torch.Tensor]:
        """The tensors that the variant declares, as `Variant.extra_names` lists them."""
        given = self._asdict() | dict(zip(variant.named_op_inputs, self.op_inputs, strict=True))
        given |= {f"output.{name}": x for name, x in self.op_outputs} | dict(self.side_tensors)
        return {name: given[name] for name in variant.extra_names}


class Launch(Protocol):
    """A loaded kernel that is bound to one problem."""

    def __call__(self, operands: Operands, extras: Extras | None = None) -> None: ...


def check_interval(name: str, interval: object) -> None:
    if not isinstance(interval, int) or isinstance(interval, bool):
        raise TypeError(f"{name} must be an int, a positive multiple of 4; got {interval!r}")
    if interval <= 0 or interval % MMAS_PER_STAGE:
        raise ValueError(f"{name} must be a positive multiple of 4 (4, 8, 16...); got {interval}")


def check_sizes(m: int, n: int, k: int, batches: int) -> None:
    pieces = batches * ceil_div(m, 16) * ceil_div(n, 32)
    if any(size > MAX_SIZE for size in (m, n, k, batches)) or pieces >= 2**30:
        raise ValueError(
            f"M={m}, N={n}, K={k} in {batches} batches is too large: each may be at most "
            f"{MAX_SIZE}, and the output must be fewer than 2^30 pieces of 16 x 32"
        )


def check_triangle(triangle: object, m: int = 0, n: int = 0, k: int = 0) -> None:
    if triangle not in (None, *TRIANGLES):
        raise ValueError(f'triangle must be None, "upper" or "lower"; got {triangle!r}')
    if triangle and not m == n == k:
        raise ValueError(f"triangular matrices must be square; got M={m}, N={n}, K={k}")


def interval_of(dtype: torch.dtype, k: int) -> int | None:
    """The promotion interval for 16- and 32-bit operands, in a sum of `k` products."""
    return MMAS_PER_STAGE if dtype == torch.float32 else _LONG_INTERVAL if k > _LONG_K else None


def variant_of(
    dtype: torch.dtype, k: int, a_transposed: bool, b_transposed: bool, triangle: str | None = None
) -> Variant:
    """The variant of a product of 16- or 32-bit matrices, whose result has their type."""
    operand = Bf16x3() if dtype == torch.float32 else Format(dtype)
    kind, interval = GemmType(triangle or GemmType.DENSE), interval_of(dtype, k)
    return Variant(operand, operand, Format(dtype), interval, kind, a_transposed, b_transposed)
