"""The cost model: how long each of many configs should take on a problem.

A wave of tiles takes a smooth maximum of its SM's time, HBM's and L2's. The whole GEMM takes a
smooth maximum of its waves and of what the power limit allows. The constants were fitted to drawn
shapes on an H100 and an H200; docs/benchmarks.md has the method.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.dtypes import FP8
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import FP8_TILE_K, MMAS_PER_STAGE, Variant
from twofold.common.gemm.schedulers.stream_k import LastWave
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WGMMA_M, Config
from twofold.hopper.kernel.gemm.traits import KernelTraits

Array = Any  # of NumPy, or a number


@dataclass(frozen=True)
class Rates:
    """Times are in SM cycles, unless the name says otherwise."""

    # Once for each launch
    start_us: float = 1.41
    lone_start_us: float = 0.159  # more, if the next kernel cannot start beside this one
    restart_us: float = 1.2  # for each further wave if K is split, as such CTAs are not persistent
    cluster_us: float = 0.221
    first_load_per_row: float = 0.121
    last_store_per_kib: float = 24.8
    # For each K tile
    mma_latency: float = 43.8  # from the end of one run of MMAs to the start of the next
    promotion_per_column: float = 0.566
    scaling_per_group: float = 6.13  # of columns that share a block scale
    scaling_loss: float = (
        0.0806  # with one partial accumulator, as the others cannot cover all of it
    )
    column_scale_load: float = 0.848  # for each that a warp loads, as the MMAs wait for it
    column_scale_pause: float = 5.48  # for each, and each factor of its scale
    load_per_row: float = 0.135  # of 128 bytes, into an SM
    straddle_per_row: float = 0.211  # more, to ask for an FP8 row that lies in two cache lines
    misaligned_per_row: float = 0.252  # more again, if it starts inside a sector of 32 bytes
    load_latency: float = 1450
    scale_per_row: float = 2.5  # the scale load warp's own pace
    multicast_latency: float = 43.6  # as CTAs that share an operand wait for each other
    # Of the whole
    swap_loss: float = 0.0171  # It settles ties.
    shared_a_loss: float = 0.0199  # in one wave, as each CTA then waits for its partner's weights
    uneven_loss: float = 0.583  # if some SMs have two CTAs, for the share of places left empty
    thin_gain: float = 0.0196  # as it takes less power, which short runs do not show
    padding_loss: float = 0.0101  # for each doubling of the tile's M beyond A's
    # For each work tile
    tile_latency: float = 285
    transpose_latency: float = 418  # of a thin tile
    store_per_kib: float = 21.4
    unbuffered_per_kib: float = 9.65  # more, for what must wait for a free buffer
    store_per_chunk: float = 50.1
    split_k_latency: float = 211  # for each CTA that splits K
    split_k_per_kib: float = 35.6
    stream_k_per_kib: float = 20.6
    stream_k_wait: float = 1250
    # Memory
    hbm_tbs: float = 4.51
    hbm_idle_share: float = 0.113  # of an idle SM's bandwidth, how much the others cannot use
    hbm_twice_loss: float = 0.156  # if several clusters read each weight
    l2_tbs: float = 18.4
    l2_straddle_loss: float = 0.756
    l2_crowding_loss: float = 0.493  # for each misaligned row of A, which every SM asks for at once
    l2_misaligned_loss: float = 0.796
    # What the power limit charges, in microseconds
    tflop_us: float = 908
    scaled_tflop_us: float = 85.8  # more, for each multiplication by a block scale
    a_gb_us: float = 10.6  # read from shared memory by the MMAs
    smem_gb_us: float = 17.7  # written into shared memory
    l2_gb_us: float = 20
    hbm_gb_us: float = 79.2
    slice_gb_us: float = 1190  # handed over by stream K
    throttling: float = (
        0.524  # the power of the excess by which the clock falls, as the voltage does too
    )
    # Of the smooth maxima
    sm_sharpness: float = 3.49
    wave_sharpness: float = 2.79
    power_sharpness: float = 6.31


RATES = Rates()
_BOOST_GHZ = 1.98


def resident_clusters(config: Config, card: DeviceInfo) -> int:
    """Clusters cannot span GPCs, so those of over two CTAs leave a tenth of the SMs unused."""
    sms = card.sms if config.ctas <= 2 else card.sms * 10 // 11
    return sms * config.ctas_per_sm // config.ctas


class Candidate(NamedTuple):
    """A kernel, and the run-time choices of a `Plan` for it."""

    traits: KernelTraits
    tile_m: int | None = None
    k_slices: int = 1


class _Facts(NamedTuple):
    """What the estimate needs of a candidate. In a `CostModel`, each field has a value for each."""

    rows: Array
    columns: Array
    along_m: Array
    along_n: Array
    shares_a: Array
    split_k: Array
    per_sm: Array
    resident: Array
    consumer_rows: Array
    mma_tiles: Array
    mma_n: Array
    stages: Array
    chunks: Array  # that a warp stores
    buffers: Array
    scale_columns: Array
    transposes: Array  # whether the MMAs are swapped and the accumulator is not, as in a thin tile
    partial_accs: Array
    swap_ab: Array
    tile_m: Array
    column_scales: Array
    k_slices: Array

    @staticmethod
    def of(candidate: Candidate, card: DeviceInfo) -> "_Facts":
        kernel, tile_m, k_slices = candidate
        traits = kernel if tile_m is None else kernel.at_height(tile_m)
        config, acc, mma = traits.config, traits.acc, traits.mma
        by_column = acc.swap_ab or traits.column_scales
        along_m, along_n = config.cluster[::-1] if acc.swap_ab else config.cluster
        return _Facts(
            rows=acc.rows,
            columns=acc.columns,
            along_m=along_m,
            along_n=along_n,
            shares_a=config.cluster[1] > 1,
            split_k=config.split_k,
            per_sm=config.ctas_per_sm,
            resident=resident_clusters(config, card),
            consumer_rows=acc.consumer_rows,
            mma_tiles=len(mma.mma_tiles),
            mma_n=mma.mma_n,
            stages=kernel.stages + traits.parts.loader.extra_stages,
            chunks=ceil_div(traits.warp_columns, kernel.output_chunks[0]),
            buffers=kernel.output_chunks[1],
            scale_columns=SCALE_BLOCK if by_column else traits.scale_b_columns,
            transposes=mma.swap_ab != acc.swap_ab,
            partial_accs=traits.parts.mainloop.partial_accs,
            swap_ab=acc.swap_ab,
            tile_m=config.tile[0],
            column_scales=traits.column_scales * acc.columns // acc.mma_n,
            k_slices=k_slices,
        )


class CostModel:
    """Estimates many candidates at once. All share one variant."""

    def __init__(self, candidates: Sequence[Candidate], card: DeviceInfo) -> None:
        self.candidates, self.card = tuple(candidates), card
        self.variant = candidates[0].traits.variant
        table = np.array([_Facts.of(each, card) for each in candidates], dtype=float)
        self._facts = _Facts._make(table.T)

    def estimate_us(
        self, m: Array, n: Array, k: Array, batches: Array, r: Rates = RATES, ghz: Array = None
    ) -> Array:
        """For each candidate, and each M of a column of them. `k` counts FP8 elements.

        The time is at a clock of `ghz`, or else at the one that the power limit allows.
        """
        mhz = 1000 * (_BOOST_GHZ if ghz is None else ghz)
        estimate = _Estimate(self._facts, self.variant, self.card, r, mhz, m, n, k, batches)
        us = estimate.total_us()
        if ghz is not None:
            return us
        return us * _smooth_max(r.power_sharpness, 1, estimate.power_us() / us) ** r.throttling


class _Estimate:
    """The configs on one problem. M and N are as the MMAs see them."""

    def __init__(
        self, f: _Facts, variant: Variant, card: DeviceInfo, r: Rates, mhz: Array, *sizes: Array
    ) -> None:
        self.f, self.variant, self.sms, self.r, self.mhz = f, variant, card.sms, r, mhz
        m, n, k, batches = sizes
        self.padding = np.maximum(np.log2(f.tile_m / _round_up(m, WARP_ROWS)), 0)
        m, n = np.where(f.swap_ab, n, m), np.where(f.swap_ab, m, n)
        grid_m, grid_n = np.ceil(m / (f.rows * f.along_m)), np.ceil(n / (f.columns * f.along_n))
        self.k_tiles, self.steps = np.ceil(k / FP8_TILE_K), grid_m * grid_n * batches
        self.waves, self.multicasts = np.ceil(self.steps / f.resident), f.along_m * f.along_n > 1
        self.reads_twice = np.where(f.swap_ab, grid_n, grid_m) > 1
        self.last = LastWave.of(self.steps, f.resident, self.k_tiles, f.k_slices - 1, np.minimum)
        self.straddling = self.misaligned = 0  # shares of the rows
        if variant.a.dtype in FP8:
            self.straddling = 1 - np.gcd(k, FP8_TILE_K) / FP8_TILE_K
            self.misaligned = k % 32 > 0

        # A tile
        busy_rows = np.ceil(m / f.consumer_rows) * f.consumer_rows
        self.rows, self.columns = np.minimum(f.rows, m), np.minimum(f.columns, n)
        self.consumers = np.minimum(f.rows, busy_rows) / f.consumer_rows
        self.acc_kib = 4 * _round_up(self.rows, WARP_ROWS) * f.columns / 1024
        d_bytes = variant.d.dtype.itemsize / variant.n_per_output  # for each row of B
        self.stored_kib = self.acc_kib / 4 * d_bytes / f.split_k

        # Traffic
        gb = batches * k / 1e9  # in a row of each batch
        a_gb = _round_up(m, 8) * grid_n * f.along_n * gb
        b_gb = _round_up(n, 8) * grid_m * f.along_m * gb
        mma_rows = busy_rows * np.maximum(WGMMA_M / f.consumer_rows, 1)
        a_reads = np.where(f.transposes, busy_rows * f.mma_tiles / f.columns, mma_rows / f.mma_n)
        self.tflop, self.mma_a_gb = m * n * gb / 500, a_reads * grid_n * f.along_n * f.columns * gb
        self.smem_gb, self.l2_gb = a_gb + b_gb, a_gb / f.along_n + b_gb / f.along_m
        self.a_share = np.where(f.swap_ab, b_gb / f.along_m, a_gb / f.along_n) / self.l2_gb
        self.hbm_gb = (m + n) * gb + m * n * batches * d_bytes / 1e9

    def total_us(self) -> Array:
        f, r = self.f, self.r
        waves_us = (self.waves - 1) * self._wave_us(f.resident) + self._last_wave_us()
        sharing, _ = self._occupancy(np.minimum(self.steps, f.resident))
        fixed_us = r.start_us + r.lone_start_us * (sharing == f.per_sm)
        fixed_us = fixed_us + r.cluster_us * self.multicasts
        fixed_us = fixed_us + r.restart_us * (f.split_k > 1) * (self.waves - 1)
        ends = r.first_load_per_row * (self.rows + self.columns) * sharing
        fixed_us += (ends + r.last_store_per_kib * self.stored_kib) / self.mhz
        total_us = fixed_us + waves_us
        losses = (
            r.swap_loss * f.swap_ab + r.padding_loss * self.padding - r.thin_gain * f.transposes
        )
        return total_us * (1 + losses + r.shared_a_loss * f.shares_a * (self.waves == 1))

    def _occupancy(self, clusters: Array) -> tuple[Array, Array]:
        """With that many at work: the CTAs on the busiest SM, and how full the card is."""
        f = self.f
        sharing = np.ceil(clusters / f.resident * f.per_sm)
        ctas = clusters * f.along_m * f.along_n * f.split_k
        return sharing, np.minimum(ctas / (sharing * self.sms), 1)

    def _last_wave_us(self) -> Array:
        r, last, tiles = self.r, self.last, self.steps - (self.waves - 1) * self.f.resident
        adding = last.slices * r.stream_k_per_kib * self.acc_kib
        adding = adding + (last.slices > 0) * r.stream_k_wait
        return self._wave_us(tiles, last.helpers, last.slices * last.length) + adding / self.mhz

    def _wave_us(self, tiles: Array, helpers: Array = 0, helped: Array = 0) -> Array:
        """`helped` counts the K tiles that stream K takes off each tile's owner."""
        f, r, (sharing, busy) = self.f, self.r, self._occupancy(tiles + helpers)
        k_tiles, share = np.ceil((self.k_tiles - helped) / f.split_k), tiles / self.steps
        waste = r.hbm_idle_share * (1 - busy) + r.hbm_twice_loss * self.reads_twice
        misaligned = r.l2_misaligned_loss + r.l2_crowding_loss * self.a_share
        l2_waste = r.l2_straddle_loss * self.straddling + misaligned * self.misaligned
        mainloop_us = _smooth_max(
            r.wave_sharpness,
            k_tiles * self._k_tile_cycles(sharing) / self.mhz,
            1000 * share * self.hbm_gb * (1 + waste) / r.hbm_tbs,
            1000 * share * self.l2_gb * (1 + l2_waste) / r.l2_tbs,
        )
        mainloop_us = mainloop_us * (1 + r.uneven_loss * (sharing - 1) * (1 - busy))
        return mainloop_us + self._finish_cycles() / self.mhz

    def _k_tile_cycles(self, sharing: Array) -> Array:
        f, r, variant = self.f, self.r, self.variant
        run = MMAS_PER_STAGE * np.maximum(f.mma_n / 2, 16 + np.maximum(f.mma_n, 32) / 4)
        pause = r.mma_latency + r.promotion_per_column * f.mma_n
        pause += r.column_scale_pause * f.column_scales * (1 + variant.b.per_row)
        pause += variant.b.block_scaled * r.scaling_per_group * f.mma_n / f.scale_columns
        pause = pause / (variant.interval / MMAS_PER_STAGE if variant.interval else self.k_tiles)
        pause = pause / np.where(f.transposes, f.mma_tiles, 1)  # A thin tile's MMAs share one.
        pause = pause * (f.partial_accs < 2)  # A second partial accumulator hides it.
        consumers = sharing * self.consumers
        scale_loads = consumers * 4 * f.column_scales * r.column_scale_load
        asked = self.rows / f.along_n + self.columns / f.along_m  # The others come by multicast.
        load = r.load_per_row * (self.rows + self.columns)
        load += asked * (
            r.straddle_per_row * self.straddling + r.misaligned_per_row * self.misaligned
        )
        cycles = _smooth_max(
            r.sm_sharpness,
            f.mma_tiles * consumers * run + scale_loads,  # the tensor cores
            f.mma_tiles * (run + pause),  # one consumer
            sharing * load,
            r.load_latency / (f.stages - 1),
            variant.block_scaled * r.scale_per_row * f.tile_m,
        )
        cycles *= 1 + r.scaling_loss * variant.block_scaled * (f.partial_accs < 2)
        return cycles + r.multicast_latency * self.multicasts

    def _finish_cycles(self) -> Array:
        """From the end of a tile's mainloop to the start of the next."""
        f, r = self.f, self.r
        per_kib = r.store_per_kib + r.unbuffered_per_kib * np.maximum(1 - f.buffers / f.chunks, 0)
        store = r.store_per_chunk * f.chunks + per_kib * self.stored_kib
        exchange = r.split_k_latency * f.split_k + r.split_k_per_kib * self.acc_kib
        return (
            r.tile_latency + r.transpose_latency * f.transposes + store + (f.split_k > 1) * exchange
        )

    def power_us(self) -> Array:
        f, r, last = self.f, self.r, self.last
        slice_gb = last.tiles * last.slices * f.along_m * f.along_n * self.acc_kib / 1e6
        scalings = self.variant.block_scaled * (1 + self.variant.b.per_row)
        return (
            (r.tflop_us + r.scaled_tflop_us * scalings) * self.tflop
            + r.a_gb_us * self.mma_a_gb
            + r.smem_gb_us * self.smem_gb
            + r.l2_gb_us * self.l2_gb
            + r.hbm_gb_us * self.hbm_gb
            + r.slice_gb_us * slice_gb
        )


def _smooth_max(sharpness: float, *values: Array) -> Array:
    return sum(value**sharpness for value in values) ** (1 / sharpness)


def _round_up(values: Array, step: int) -> Array:
    return np.ceil(values / step) * step
