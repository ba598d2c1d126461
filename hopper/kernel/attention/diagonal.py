"""The diagonal tile of causal attention, in which a query sees some of the keys and not others.

A scale that those keys shared would let a later token change an earlier row. So the quantiser
writes each KV tile a second time, with scales for each key, and this is the slower loop body that
reads it, once for each work tile.

- A key's K scale multiplies its column of scores.
- Its V scale is a power of two that multiplies its column of P, which leaves P's rounding as it is.
  P's row sums then need an MMA of their own.
- A V that is not finite is stored as zeros, since a masked P of 0 times NaN is NaN. Its key has a
  NaN bias instead, which reaches only the rows that see it.
"""

import functools
import math

from cutlass import Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.attention.mask import Mask
from twofold.common.dsl.math import choose, exp2
from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.config import BIAS, K_SCALE, ONES_ROWS, TILE, V_SCALE
from twofold.hopper.kernel.attention.powers import inverse_power, power_at_least
from twofold.hopper.kernel.attention.softmax import P_EXPONENT, ROWS, Pair, pack_row
from twofold.hopper.kernel.attention.storage import SharedStorage
from twofold.hopper.kernel.attention.wgmma import start_pv


def attend_diagonal(
    storage: SharedStorage,
    state: PipelineState,
    scores: cute.Tensor,
    q_scales: Pair,
    mask: Mask,
    accumulator: Accumulator,
) -> None:
    """Starts `accumulator` from a full stage, whose `scores` are in flight."""
    head_dim = storage.config.head_dim
    p, p_scaled = (cute.make_rmem_tensor(TILE // 8, Int32) for _ in range(2))
    row_sums = cute.make_rmem_tensor((2, 2, ONES_ROWS // 8), Float32)
    product = cute.make_rmem_tensor((2, 2, head_dim // 8), Float32)

    k_scales, biases = (storage.key_values(field, state) for field in (K_SCALE, BIAS))
    window = mask.window if storage.config.has_window else None
    ages = [(end - 1) % TILE - cute.arch.thread_idx()[0] % 4 * 2 for end in mask.ends]
    warpgroup.wait_group(0)
    logits = [_masked_logits(scores, row, k_scales, biases, ages[row], window) for row in ROWS]

    v_scales, offsets, units = storage.key_values(V_SCALE, state), [], []
    for row in ROWS:
        maximum = _row_max(logits[row])
        probabilities = [
            exp2(cute.math.fma(x - maximum, q_scales[row], Float32(P_EXPONENT)))
            for x in logits[row]
        ]
        weighted = [x * scale for x, scale in zip(probabilities, v_scales, strict=True)]
        unit = power_at_least(_row_max(weighted)) * 2**-P_EXPONENT
        pack_row(probabilities, row, p)
        pack_row([x * inverse_power(unit) for x in weighted], row, p_scaled)
        offsets.append(cute.math.fma(maximum, q_scales[row], Float32(-P_EXPONENT)))
        units.append(unit * storage.v_scale(state))

    start_pv(row_sums, p, (storage.sV(head_dim, ONES_ROWS), state.index))
    start_pv(product, p_scaled, (storage.sV(0, head_dim), state.index))
    warpgroup.wait_group(0)
    for row in ROWS:
        accumulator.reference[row], accumulator.row_sum[row] = offsets[row], row_sums[0, row, 0]
        accumulator.acc[None, row, None].store(product[None, row, None].load() * units[row])


def _masked_logits(
    scores: cute.Tensor,
    row: int,
    k_scales: list[Float32],
    biases: list[Float32],
    age: Int32,
    window: Int32 | None,
) -> list[Float32]:
    """This thread's logits of a row, still without the query's scale.

    `age` is how far the thread's first key lies before the row's own.
    """
    logits = []
    for key, (scale, bias) in enumerate(zip(k_scales, biases, strict=True)):
        i, eight = key % 2, key // 2
        logit, step = cute.math.fma(Float32(scores[i, row, eight]), scale, bias), 8 * eight + i
        is_seen = age >= step if window is None else Uint32(age - step) < Uint32(window)
        logits.append(choose(is_seen, logit, -math.inf))
    return logits


def _row_max(values: list[Float32]) -> Float32:
    own = functools.reduce(cute.arch.fmax, values)
    return cute.arch.warp_reduction(own, cute.arch.fmax, threads_in_group=4)
