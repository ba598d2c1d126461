"""How long each of many configs should take on a problem.

Three things can hold a GEMM back, and the estimate is a smooth maximum of them: the busiest SM,
the power limit, and HBM. The constants were fitted to sustained timings of an H200.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import MMAS_PER_STAGE, STAGE_K_BYTES
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WGMMA_M, Config
from twofold.hopper.kernel.gemm.traits import KernelTraits

Array = Any  # of NumPy, or a number


@dataclass(frozen=True)
class Rates:
    """Times are in SM cycles, unless the name says otherwise."""

    cycles_per_us: float = 1690
    start_us: float = 1.4
    lone_start_us: float = 0.159  # more, if the next kernel cannot start beside this one
    cluster_us: float = 0.18
    split_us: float = 0.0962
    mma_latency: float = 35.8  # from the end of one run of MMAs to the start of the next
    promotion_per_column: float = 0.465
    scaling_latency: float = 23.6
    scaling_per_group: float = 4.38  # of columns that share a block scale
    exposed_share: float = 0.592
    load_per_row: float = 1.35  # of 128 bytes, into an SM
    load_latency: float = 1130
    least_block: float = 28.6  # the helper warps' own pace
    scale_per_row: float = 1.6
    tile_latency: float = 81.5
    store_per_kib: float = 24.6
    store_per_chunk: float = 94.4
    split_k_per_kib: float = 18.7
    # What the power limit charges, in microseconds.
    tflop_us: float = 288
    scaled_tflop_us: float = 74.3  # more, with block scales
    a_gb_us: float = 3.36  # read from shared memory by the MMAs
    smem_gb_us: float = 39.4  # written into shared memory
    l2_gb_us: float = 5.59
    hbm_gb_us: float = 10.4
    idle_share: float = 0.08  # of an idle SM's power, how much the others cannot use
    hbm_tbs: float = 4.69
    hbm_idle_share: float = 0.165  # likewise, of its bandwidth
    hbm_split_loss: float = 0.0267
    hbm_sharing_loss: float = 0.0226
    hbm_twice_loss: float = 0.1  # if several clusters read each weight; seen on an H100
    l2_tbs: float = 57.8
    sm_sharpness: float = 5.33
    sharpness: float = 2.55


RATES = Rates()


def resident_clusters(config: Config, card: DeviceInfo) -> int:
    """Clusters cannot span GPCs, so those of over two CTAs leave a tenth of the SMs unused."""
    sms = card.sms if config.ctas <= 2 else card.sms * 10 // 11
    return sms * config.ctas_per_sm // config.ctas


class CostModel:
    """Estimates many budgets at once. All share one variant."""

    def __init__(self, all_traits: Sequence[KernelTraits], card: DeviceInfo) -> None:
        self.all_traits, self.card, self.variant = tuple(all_traits), card, all_traits[0].variant
        facts = [
            (
                *(*b.config.tile, *b.config.cluster, b.config.split_k, b.config.ctas_per_sm),
                *(resident_clusters(b.config, card), b.consumer_rows),
                *((b.swapped_mma_tiles, WARP_ROWS) if b.swap_ab else (len(b.mma_tiles), b.mma_n)),
                *(b.stages + b.raw_stages, b.output_chunks[0], b.scale_b_columns, b.swap_ab),
            )
            for b in all_traits
        ]
        self._facts = np.array(facts, dtype=float).T

    def estimate_us(self, m: Array, n: int, k: Array, batches: Array, r: Rates = RATES) -> Array:
        """For each budget. With a column of Ms, a row of estimates for each."""
        rows, columns, along_m, along_n, split_k, per_sm, resident = self._facts[:7]
        consumer_rows, mma_tiles, mma_n, stages, chunk, scale_columns, swap_ab = self._facts[7:]
        variant, blocks, ctas = (
            self.variant,
            np.ceil(k / STAGE_K_BYTES),
            along_m * along_n * split_k,
        )
        grid_m, grid_n = np.ceil(m / (rows * along_m)), np.ceil(n / (columns * along_n))
        steps = grid_m * grid_n * batches
        rounds = np.ceil(steps / resident)
        sharing = np.ceil(np.minimum(steps / resident, 1) * per_sm)  # CTAs on one SM
        busy_rows = np.ceil(m / consumer_rows) * consumer_rows

        # The busiest SM
        consumers = np.minimum(rows, busy_rows) / consumer_rows
        run = MMAS_PER_STAGE * np.maximum(mma_n / 2, 16 + np.maximum(mma_n, 32) / 4)
        pause = r.mma_latency + r.promotion_per_column * mma_n
        pause += variant.block_scaled * r.scaling_latency
        pause += variant.b_blocks * r.scaling_per_group * mma_n / scale_columns
        pause = pause / (variant.interval / MMAS_PER_STAGE if variant.interval else blocks)
        pause = pause / np.where(swap_ab, mma_tiles, 1)  # Swapped pieces share one.
        # Only another consumer's MMAs can cover a pause.
        exposed = np.where(sharing * consumers > 1, r.exposed_share, 1)
        block = _smooth_max(
            r.sm_sharpness,
            mma_tiles * (sharing * consumers * run + exposed * pause),
            sharing * (np.minimum(rows, m) + columns) * r.load_per_row,
            r.load_latency / (stages - 1),
            r.least_block + variant.block_scaled * r.scale_per_row * rows,
        )
        tile_kib = np.minimum(rows, np.ceil(m / WARP_ROWS) * WARP_ROWS) * columns / 1024
        finish = r.tile_latency + r.store_per_kib * tile_kib * variant.d_dtype.itemsize
        finish += r.store_per_chunk * np.ceil(consumer_rows / WGMMA_M) * columns / chunk
        sm_us = rounds * (np.ceil(blocks / split_k) * block + finish) / r.cycles_per_us

        # Power and memory
        gb, padded_n = batches * k / 1e9, grid_n * along_n * columns
        mma_rows = busy_rows * np.maximum(WGMMA_M / consumer_rows, 1)
        a_reads = np.where(
            swap_ab, busy_rows * mma_tiles / columns, mma_rows / mma_n
        )  # for each column
        a_gb, b_gb = np.ceil(m / 8) * 8 * grid_n * along_n * gb, grid_m * along_m * n * gb
        l2_gb = a_gb / along_n + b_gb / along_m
        hbm_gb = (m + n) * gb + m * n * batches * variant.d_dtype.itemsize / 1e9
        busy = np.minimum(steps * ctas / (rounds * sharing * self.card.sms), 1)
        power_us = (1 + r.idle_share * (1 / busy - 1)) * (
            (r.tflop_us + r.scaled_tflop_us * variant.block_scaled) * m * n * gb / 500
            + r.a_gb_us * a_reads * padded_n * gb
            + r.smem_gb_us * (a_gb + b_gb)
            + r.l2_gb_us * l2_gb
            + r.hbm_gb_us * hbm_gb
        )
        waste = r.hbm_idle_share * (1 / busy - 1) + r.hbm_split_loss * (split_k > 1)
        waste += r.hbm_sharing_loss * (sharing - 1) + r.hbm_twice_loss * (grid_m > 1)
        memory_us = 1000 * (1 + waste) * hbm_gb / r.hbm_tbs, 1000 * l2_gb / r.l2_tbs

        fixed_us = r.start_us + r.lone_start_us * (sharing == per_sm)
        fixed_us += r.cluster_us * ((ctas > split_k) + split_k - 1)
        exchange_us = r.split_us + r.split_k_per_kib * 4 * tile_kib / r.cycles_per_us
        fixed_us += (split_k > 1) * rounds * exchange_us
        return fixed_us + _smooth_max(r.sharpness, sm_us, power_us, *memory_us)


def _smooth_max(sharpness: float, *values: Array) -> Array:
    return sum(value**sharpness for value in values) ** (1 / sharpness)
