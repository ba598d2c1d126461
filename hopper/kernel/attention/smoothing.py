"""The smoothing kernel: per-channel statistics that prepare Q and K for INT8.

Two changes leave softmax(Q K^T) as it is, whatever values they use:

- Subtracting one vector from every key shifts each row of logits by a constant. With the keys'
  mean, INT8 spends its range on what tells keys apart.
- Dividing a channel of K by a factor, and multiplying Q's by it, shares an outlier between them.

As any values are correct, they are estimated from a fixed sample of rows. In causal attention
a row must not depend on later tokens, so the sample is the first tile. That tile's own rows get a
second set of statistics, from the first token alone: its key as the mean, and no factors.
"""

import math
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.math import choose
from twofold.common.dsl.utils import element, global_pointer, pdl_wait_and_launch, unsigned_divmod
from twofold.common.dsl.vectors import Vector
from twofold.hopper.kernel.attention.config import TILE, AttentionConfig
from twofold.hopper.kernel.attention.params import AttentionShape, Heads, Masks, Workspace

THREADS = 512
SAMPLES = 256
FIELDS = K_MEAN, K_FACTOR, Q_FACTOR = range(3)


def power_floor(is_causal: bool) -> float:
    """What is added to each channel's power, as a share of the average.

    It keeps a channel that happens to be quiet in the sample from being blown up. A causal sample
    needs more, as RoPE goes on to turn channels that are still constant in the first tile.
    """
    return 1.0 if is_causal else 1 / 16


def smoothing_of(
    address: Int64, kv_head: Int32, first_tile: Boolean, config: AttentionConfig
) -> cute.Tensor:
    """(channel, field) of a KV head, counted through all batches: its set for those queries."""
    head_dim, number = config.head_dim, kv_head
    if config.is_causal:
        number = config.smoothings * kv_head + Int32(first_tile)
    start = address + Int64(number) * (len(FIELDS) * head_dim * 4)
    return cute.make_tensor(global_pointer(torch.float32, start, 16), (head_dim, len(FIELDS)))


@dataclass(frozen=True)
class Smoothing:
    """One CTA for each set of statistics of each KV head."""

    config: Constexpr[AttentionConfig]

    @cute.kernel
    def kernel(
        self,
        query: Heads,
        key: Heads,
        masks: Masks,
        workspace: Workspace,
        shape: AttentionShape,
        scale: Float32,
    ) -> None:
        head_dim = self.config.head_dim
        thread, kv_head = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        first_tile = cute.arch.block_idx()[1] == 1
        if cutlass.const_expr(self.config.is_causal):
            most = Int32(cutlass.select_(first_tile, Int32(1), Int32(TILE)))
            queries = cutlass.min(shape.queries, cutlass.max(most - shape.query_offset, 1))
            shape = shape._replace(queries=queries, keys=cutlass.min(shape.keys, most))
        smem = cutlass.memory.SmemAllocator()
        rows = THREADS * 8 // head_dim
        sSums = smem.allocate_tensor(Float32, cute.make_layout((head_dim, rows, 3)), 16)
        sKept = smem.allocate_tensor(Float32, rows, 16)
        sPower = smem.allocate_tensor(Float32, cute.make_layout((head_dim, 2)), 16)
        pdl_wait_and_launch()
        if thread + kv_head == 0:
            element(torch.int32, workspace.queue, 0)[0] = 0
        self.sum_samples(query, key, masks, shape, sSums, sKept)
        cute.arch.sync_threads()

        channel = thread % head_dim
        kept = _sum(sKept) if cutlass.const_expr(self.config.has_key_mask) else SAMPLES
        k_mean, k_square = [_sum(sSums[channel, None, i]) / kept for i in (0, 1)]
        q_power = _sum(sSums[channel, None, 2]) / SAMPLES
        k_power = cute.arch.fmax(k_square - k_mean * k_mean, 0.0)
        if thread < head_dim:
            sPower[channel, 0], sPower[channel, 1] = k_power, q_power
        cute.arch.sync_threads()
        if thread < head_dim:
            floor = power_floor(self.config.is_causal) / head_dim
            k_power += _sum(sPower[None, 0]) * floor
            q_power += _sum(sPower[None, 1]) * floor
            factor = cute.math.sqrt(cute.math.sqrt(k_power / q_power))
            # Constant keys, or a NaN in the sample, must not spoil the other rows.
            is_usable = (factor > 0.0) & (factor < math.inf) & (shape.keys > 1)
            factor = factor if is_usable else Float32(1)
            gSmoothing = smoothing_of(workspace.smoothing, kv_head, first_tile, self.config)
            gSmoothing[channel, K_MEAN] = k_mean if abs(k_mean) < math.inf else Float32(0)
            gSmoothing[channel, K_FACTOR] = 1 / factor
            # Q also carries the softmax scale, in base 2 for the exponential.
            gSmoothing[channel, Q_FACTOR] = factor * scale * math.log2(math.e)

    def sum_samples(
        self,
        query: Heads,
        key: Heads,
        masks: Masks,
        shape: AttentionShape,
        sSums: cute.Tensor,
        sKept: cute.Tensor,
    ) -> None:
        """Fills `sSums` (channel, row of threads, 3) with partial sums of k, k² and q².

        Masked keys count as zeros, and `sKept` gets each row's count of the others.
        """
        vector, thread = Vector(self.config.dtype, 8), cute.arch.thread_idx()[0]
        lanes, rows = self.config.head_dim // 8, sSums.shape[1]
        batch, head = unsigned_divmod(cute.arch.block_idx()[0], shape.kv_heads)

        def row_of(index: Int32, length: Int32) -> Int32:
            return Int32(Int64(2 * index + 1) * length // (2 * SAMPLES))  # evenly spaced

        def load(x: Heads, head: Int32, row: Int32) -> list[Float32]:
            return vector.load(x.row(batch, head, row) + thread % lanes * vector.size)

        indices = [first + thread // lanes for first in range(0, SAMPLES, rows)]
        keys = [load(key, head, row_of(i, shape.keys)) for i in indices]
        if self.config.has_key_mask:
            kept = [masks.keeps_key(batch, row_of(i, shape.keys)) for i in indices]
            keys = [[choose(keeps, x, 0) for x in k] for keeps, k in zip(kept, keys, strict=True)]
            sKept[thread // lanes] = sum(choose(keeps, 1, 0) for keeps in kept)
        first_head = head * shape.group
        queries = [
            load(query, first_head + i % shape.group, row_of(i, shape.queries)) for i in indices
        ]
        for i in range(8):
            sums = sSums[thread % lanes * 8 + i, thread // lanes, None]
            sums[0] = sum(k[i] for k in keys)
            sums[1] = sum(k[i] * k[i] for k in keys)
            sums[2] = sum(q[i] * q[i] for q in queries)


def _sum(values: cute.Tensor) -> Float32:
    return values.load().reduce(cute.ReductionOp.ADD, 0.0, 0)
