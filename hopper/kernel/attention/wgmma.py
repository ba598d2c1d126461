"""The two products of a tile, and the orders of keys and channels that make them shuffle-free.

A consumer thread holds 2 rows of each result. Of every 8 columns, lane q of a quad holds 2q and
2q + 1. Fragments here have the shape (column of the pair, row, group of 8 columns).
"""

from cutlass import Float8E4M3FN, Float32, Int8, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from twofold.hopper.kernel.attention.config import Q_TILE, TILE

# Of 16 keys, lane q has the scores of 2q, 2q + 1, 2q + 8 and 2q + 9, but wgmma takes its four bytes
# of P as columns 4q to 4q + 3. So V's keys are stored in this order, and P stays where it is.
KEY_ORDER = [2 * q + i for q in range(4) for i in (0, 1, 8, 9)]

_K_MAJOR = OperandMajorMode.K, OperandMajorMode.K


def v_row_of(channel: Int32) -> Int32:
    """A channel's row in V^T. Of every 32 output channels, lane q then holds 8q to 8q + 7."""
    return channel // 32 * 32 + channel % 8 // 2 * 8 + channel // 8 % 4 * 2 + channel % 2


Operand = tuple[cute.Tensor, Int32]  # (rows, K, stage) in shared memory, and a stage
Panels = tuple[list[cute.Tensor], Int32]  # likewise, with such a tensor for each panel


def start_qk(q: Panels, k: Panels) -> cute.Tensor:
    """In INT8 or E4M3, as the operands are. It commits a group for each panel."""
    (q_panels, q_stage), (k_panels, k_stage) = q, k
    dtype = k_panels[0].element_type
    kind, result = (warpgroup.MmaI8Op, Int32) if dtype is Int8 else (warpgroup.MmaF8Op, Float32)
    shape, source = (Q_TILE, TILE, 32), warpgroup.OperandSource.SMEM
    mma = cute.make_tiled_mma(kind(dtype, dtype, result, shape, source, *_K_MAJOR))
    scores = cute.make_rmem_tensor((2, 2, TILE // 8), result)
    for panel, (sQ, sK) in enumerate(zip(q_panels, k_panels, strict=True)):
        # (MMA, 1, K step, stage) of descriptors
        tSrQ = mma.make_fragment_A(mma.get_slice(0).partition_A(sQ))
        tSrK = mma.make_fragment_B(mma.get_slice(0).partition_B(sK))
        _gemm(mma.op, scores, tSrQ[None, 0, None, q_stage], tSrK[None, 0, None, k_stage], panel > 0)
    return scores


def start_pv(acc: cute.Tensor, p: cute.Tensor, v: Operand, accumulate: bool = False) -> None:
    """`p` is 16 words, four for each K step. `v` has a row of V^T for each column of `acc`."""
    (sV, stage), types = v, (Float8E4M3FN, Float8E4M3FN, Float32)
    shape, source = (Q_TILE, 8 * acc.shape[2], 32), warpgroup.OperandSource.RMEM
    mma = cute.make_tiled_mma(warpgroup.MmaF8Op(*types, shape, source, *_K_MAJOR))
    fp8 = cute.recast_ptr(p.iterator, dtype=Float8E4M3FN)
    tOrP = cute.make_tensor(fp8, ((4, 2, 2), TILE // 32))
    tOrV = mma.make_fragment_B(mma.get_slice(0).partition_B(sV))
    _gemm(mma.op, acc, tOrP, tOrV[None, 0, None, stage], accumulate)


def _gemm(
    op: warpgroup.MmaOp, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: bool
) -> None:
    """`a` and `b` are (MMA, K step)."""
    atom, c = cute.make_mma_atom(op), cute.make_tensor(acc.iterator, (acc.shape, 1, 1))
    warpgroup.fence()
    for k in range(cute.size(a, mode=[1])):
        atom.set(warpgroup.Field.ACCUMULATE, k > 0 or accumulate)
        operands = (cute.append_ones(x[None, k], 2) for x in (a, b))
        cute.gemm(atom, c, *operands, c)
    warpgroup.commit_group()
