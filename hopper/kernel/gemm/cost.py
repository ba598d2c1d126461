"""The cost model: how long each of many configs should take on a problem.

Three things can hold a GEMM back, and the estimate is a smooth maximum of them: the busiest SM,
the power limit, and HBM. The constants were fitted to sustained timings of an H200.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import MMAS_PER_STAGE, SCALE_BLOCK, STAGE_K_BYTES
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WGMMA_M, Config
from twofold.hopper.kernel.gemm.tma_load import tail_rows, tails_pay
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
    column_scale_load: float = 3.0  # for each that a warp loads, as the MMAs wait for it
    swap_loss: float = 0.01  # for the narrow rows that a swapped tile stores
    narrow_trio_loss: float = 0.1  # for three consumers whose MMAs are under 128 wide
    exposed_share: float = 0.592
    load_per_row: float = 1.35  # of 128 bytes, into an SM
    load_latency: float = 1130
    least_block: float = 28.6  # the producer warps' own pace
    scale_per_row: float = 1.6
    tile_latency: float = 81.5
    store_per_kib: float = 24.6
    store_per_chunk: float = 94.4
    split_k_per_kib: float = 18.7
    # For FP8 weights of untidy sizes, fitted on an H100.
    straddle_loss: float = 1.5  # for a row that lies in two cache lines
    tail_copy: float = 80  # for each tail box of a ragged last tile of B
    cluster_tail_copy: float = 40  # more, if another CTA waits for that tile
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


class _Facts(NamedTuple):
    """What the estimate needs of a config. In a `CostModel`, each field has a value for each."""

    rows: Array
    columns: Array
    along_m: Array
    along_n: Array
    split_k: Array
    per_sm: Array
    resident: Array
    consumer_rows: Array
    mma_tiles: Array
    mma_n: Array
    stages: Array
    chunk: Array
    scale_columns: Array
    thin: Array
    swap_ab: Array
    scaled_rows: Array
    column_scales: Array
    b_box: Array
    b_tail: Array

    @staticmethod
    def of(traits: KernelTraits, card: DeviceInfo) -> "_Facts":
        config, thin = traits.config, traits.thin
        by_column = config.swap_ab or traits.column_scales
        along_m, along_n = config.cluster[::-1] if config.swap_ab else config.cluster
        return _Facts(
            rows=config.acc_tile[0],
            columns=config.acc_tile[1],
            along_m=along_m,
            along_n=along_n,
            split_k=config.split_k,
            per_sm=config.ctas_per_sm,
            resident=resident_clusters(config, card),
            consumer_rows=traits.consumer_rows,
            mma_tiles=traits.thin_mma_tiles if thin else len(traits.mma_tiles),
            mma_n=WARP_ROWS if thin else traits.mma_n,
            stages=traits.stages + traits.parts.loader.extra_stages,
            chunk=traits.output_chunks[0],
            scale_columns=SCALE_BLOCK if by_column else traits.scale_b_columns,
            thin=thin,
            swap_ab=config.swap_ab,
            scaled_rows=config.tile[0],
            column_scales=traits.column_scales * config.acc_tile[1] // traits.mma_n,
            b_box=traits.output_n,
            b_tail=tail_rows(traits.output_n),
        )


class CostModel:
    """Estimates many configs at once. All share one variant."""

    def __init__(self, all_traits: Sequence[KernelTraits], card: DeviceInfo) -> None:
        self.all_traits, self.card, self.variant = tuple(all_traits), card, all_traits[0].variant
        table = np.array([_Facts.of(traits, card) for traits in all_traits], dtype=float)
        self._facts = _Facts._make(table.T)

    def estimate_us(self, m: Array, n: Array, k: Array, batches: Array, r: Rates = RATES) -> Array:
        """For each config. With a column of Ms, a row of estimates for each."""
        f, variant, blocks = self._facts, self.variant, np.ceil(k / STAGE_K_BYTES)
        row_load, ragged_block = self._load_cycles(n, k, r)
        m, n = np.where(f.swap_ab, n, m), np.where(f.swap_ab, m, n)  # as the MMAs see them
        ctas = f.along_m * f.along_n * f.split_k
        d_bytes = variant.d_dtype.itemsize / variant.n_per_output  # for each row of B
        grid_m, grid_n = np.ceil(m / (f.rows * f.along_m)), np.ceil(n / (f.columns * f.along_n))
        steps = grid_m * grid_n * batches
        rounds = np.ceil(steps / f.resident)
        sharing = np.ceil(np.minimum(steps / f.resident, 1) * f.per_sm)  # CTAs on one SM
        busy_rows = np.ceil(m / f.consumer_rows) * f.consumer_rows

        # The busiest SM
        consumers = np.minimum(f.rows, busy_rows) / f.consumer_rows
        run = MMAS_PER_STAGE * np.maximum(f.mma_n / 2, 16 + np.maximum(f.mma_n, 32) / 4)
        pause = r.mma_latency + r.promotion_per_column * f.mma_n
        pause += variant.block_scaled * r.scaling_latency
        pause += variant.b_blocks * r.scaling_per_group * f.mma_n / f.scale_columns
        pause = pause / (variant.interval / MMAS_PER_STAGE if variant.interval else blocks)
        pause = pause / np.where(f.thin, f.mma_tiles, 1)  # A thin tile's MMAs share one.
        # Only another consumer's MMAs can cover a pause.
        exposed = np.where(sharing * consumers > 1, r.exposed_share, 1)
        scale_loads = sharing * consumers * 4 * f.column_scales * r.column_scale_load
        block = _smooth_max(
            r.sm_sharpness,
            f.mma_tiles * (sharing * consumers * run + exposed * pause) + scale_loads,
            sharing * (np.minimum(f.rows, m) + f.columns) * row_load,
            r.load_latency / (f.stages - 1),
            r.least_block + variant.block_scaled * r.scale_per_row * f.scaled_rows,
        )
        # Over several rounds, fewer of an SM's tiles are the ragged one.
        block += (_smooth_max(r.sm_sharpness, block, sharing * ragged_block) - block) / rounds**0.5
        block *= 1 + r.narrow_trio_loss * ((f.rows == 3 * WGMMA_M) & (f.columns < 128))
        tile_kib = np.minimum(f.rows, np.ceil(m / WARP_ROWS) * WARP_ROWS) * f.columns / 1024
        finish = r.tile_latency + r.store_per_kib * tile_kib * d_bytes
        finish += (
            r.store_per_chunk
            * np.ceil(f.consumer_rows / WGMMA_M)
            * f.columns
            / variant.n_per_output
            / f.chunk
        )
        sm_us = rounds * (np.ceil(blocks / f.split_k) * block + finish) / r.cycles_per_us

        # Power and memory
        gb, padded_n = batches * k / 1e9, grid_n * f.along_n * f.columns
        mma_rows = busy_rows * np.maximum(WGMMA_M / f.consumer_rows, 1)
        thin_reads = busy_rows * f.mma_tiles / f.columns
        a_reads = np.where(f.thin, thin_reads, mma_rows / f.mma_n)  # for each column
        a_gb, b_gb = np.ceil(m / 8) * 8 * grid_n * f.along_n * gb, grid_m * f.along_m * n * gb
        l2_gb = a_gb / f.along_n + b_gb / f.along_m
        hbm_gb = (m + n) * gb + m * n * batches * d_bytes / 1e9
        busy = np.minimum(steps * ctas / (rounds * sharing * self.card.sms), 1)
        power_us = (1 + r.idle_share * (1 / busy - 1)) * (
            (r.tflop_us + r.scaled_tflop_us * variant.block_scaled) * m * n * gb / 500
            + r.a_gb_us * a_reads * padded_n * gb
            + r.smem_gb_us * (a_gb + b_gb)
            + r.l2_gb_us * l2_gb
            + r.hbm_gb_us * hbm_gb
        )
        waste = r.hbm_idle_share * (1 / busy - 1) + r.hbm_split_loss * (f.split_k > 1)
        waste += r.hbm_sharing_loss * (sharing - 1) + r.hbm_twice_loss * (
            np.where(f.swap_ab, grid_n, grid_m) > 1
        )
        memory_us = 1000 * (1 + waste) * hbm_gb / r.hbm_tbs, 1000 * l2_gb / r.l2_tbs

        fixed_us = r.start_us + r.lone_start_us * (sharing == f.per_sm)
        fixed_us += r.cluster_us * ((ctas > f.split_k) + f.split_k - 1)
        exchange_us = r.split_us + r.split_k_per_kib * 4 * tile_kib / r.cycles_per_us
        fixed_us += (f.split_k > 1) * rounds * exchange_us
        total_us = fixed_us + _smooth_max(r.sharpness, sm_us, power_us, *memory_us)
        return total_us * (1 + r.swap_loss * f.swap_ab)

    def _load_cycles(self, n: Array, k: Array, r: Rates) -> tuple[Array, Array]:
        """To load a row of one K tile, and to start its copies in the last tile along N."""
        f, variant = self._facts, self.variant
        if variant.a_dtype.itemsize > 1:
            return r.load_per_row, 0
        straddling = 1 - np.gcd(k, STAGE_K_BYTES) / STAGE_K_BYTES
        tails = np.ceil(n // variant.n_per_output % f.b_box / f.b_tail)
        copies = tails * tails_pay(tails, f.b_tail, f.b_box) * variant.n_per_output
        copy = r.tail_copy + r.cluster_tail_copy * (f.along_m * f.along_n > 1)
        return r.load_per_row * (1 + r.straddle_loss * straddling), copies * copy


def _smooth_max(sharpness: float, *values: Array) -> Array:
    return sum(value**sharpness for value in values) ** (1 / sharpness)
