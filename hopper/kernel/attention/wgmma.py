"""The two products of a tile, and the orders of keys and channels that make them shuffle-free.

A consumer thread holds 2 rows of each result. Of every 8 columns, lane q of a quad holds 2q and
2q + 1. Fragments here have the shape (column of the pair, row, group of 8 columns).
"""

from dataclasses import dataclass

from cutlass import Float8E4M3FN, Float32, Int8, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.attention.config import Q_TILE, TILE
from twofold.hopper.kernel.attention.storage import SharedStorage

# Of 16 keys, lane q has the scores of 2q, 2q + 1, 2q + 8 and 2q + 9, but wgmma takes its four bytes
# of P as columns 4q to 4q + 3. So V's keys are stored in this order, and P stays where it is.
KEY_ORDER = [2 * q + i for q in range(4) for i in (0, 1, 8, 9)]

_K_MAJOR = OperandMajorMode.K, OperandMajorMode.K


def v_row_of(channel: Int32) -> Int32:
    """A channel's row in V^T. Of every 32 output channels, lane q then holds 8q to 8q + 7."""
    return channel // 32 * 32 + channel % 8 // 2 * 8 + channel // 8 % 4 * 2 + channel % 2


def pack_fp8(values: list[Float32]) -> list[Int32]:
    """Rounds to E4M3, four values to a word."""
    ptx = """{ .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0};
    cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2};
    mov.b32 {$w0}, {low, high}; }"""
    return [
        cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=values[i : i + 4])
        for i in range(0, len(values), 4)
    ]


def _qk_op() -> warpgroup.MmaOp:
    shape, source = (Q_TILE, TILE, 32), warpgroup.OperandSource.SMEM
    return warpgroup.MmaI8Op(Int8, Int8, Int32, shape, source, *_K_MAJOR)


def _pv_op(columns: int) -> warpgroup.MmaOp:
    shape, source = (Q_TILE, columns, 32), warpgroup.OperandSource.RMEM
    return warpgroup.MmaF8Op(Float8E4M3FN, Float8E4M3FN, Float32, shape, source, *_K_MAJOR)


@dataclass(frozen=True)
class Wgmma:
    """One consumer warpgroup's MMAs. Each call starts a product and commits it as one group."""

    storage: SharedStorage
    consumer: Int32

    def qk(self, scores: cute.Tensor, q_state: PipelineState, kv_state: PipelineState) -> None:
        mma = cute.make_tiled_mma(_qk_op())
        # (MMA, 1, K step, stage) of descriptors
        tSrQ = mma.make_fragment_A(mma.get_slice(0).partition_A(self.storage.sQ(self.consumer)))
        tSrK = mma.make_fragment_B(mma.get_slice(0).partition_B(self.storage.sK()))
        a, b = tSrQ[None, 0, None, q_state.index], tSrK[None, 0, None, kv_state.index]
        _gemm(mma.op, scores, a, b, accumulate=False)

    def pv(
        self,
        acc: cute.Tensor,
        p: cute.Tensor,
        state: PipelineState,
        first_column: int = 0,
        accumulate: bool = False,
    ) -> None:
        """P times as many columns of V as `acc` has. `p` is 16 words, four for each K step."""
        columns = 8 * acc.shape[2]
        mma = cute.make_tiled_mma(_pv_op(columns))
        fp8 = cute.recast_ptr(p.iterator, dtype=Float8E4M3FN)
        tOrP = cute.make_tensor(fp8, ((4, 2, 2), TILE // 32))
        sV = self.storage.sV(first_column, columns)
        tOrV = mma.make_fragment_B(mma.get_slice(0).partition_B(sV))
        _gemm(mma.op, acc, tOrP, tOrV[None, 0, None, state.index], accumulate)


def _gemm(
    op: warpgroup.MmaOp, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: bool
) -> None:
    """`a` and `b` are (MMA, K step)."""
    atom, c = cute.make_mma_atom(op), cute.make_tensor(acc.iterator, (acc.shape, 1, 1))
    warpgroup.fence()
    for k in range(cute.size(a, mode=[1])):
        atom.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
        operands = (cute.append_ones(x[None, k], 2) for x in (a, b))
        cute.gemm(atom, c, *operands, c)
    warpgroup.commit_group()
