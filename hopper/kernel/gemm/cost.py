"""The cost model: how long each of many configs should take on a problem.

A wave of tiles takes a smooth maximum of its SM's time, HBM's and L2's. Where the whole GEMM would
draw more than the power limit, the clock falls. `twofold.benchmark.cost_fit` fits the constants to
timings.csv; docs/cache.md has the method.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.dtypes import FP8
from twofold.common.gemm.problem import FP8_TILE_K, MMAS_PER_STAGE, Variant
from twofold.common.gemm.schedulers.stream_k import LastWave
from twofold.hopper.kernel.gemm.config import WARP_ROWS, Config
from twofold.hopper.kernel.gemm.traits import KernelTraits

Array = Any  # of NumPy, or a number


@dataclass(frozen=True)
class Rates:
    """Times are in SM cycles, unless the name says otherwise."""

    # Once for each launch
    start_us: float = 1.39
    lone_start_us: float = 0.223  # more, if the next kernel cannot start beside this one
    restart_us: float = 1.28  # for each further wave if K is split, as such CTAs are not persistent
    cluster_us: float = 0.454
    # For each K tile
    mma_latency: float = 108  # from the end of one run of MMAs to the start of the next
    scaling_loss: float = 0.0249  # with block scales and only one partial accumulator
    scale_product: float = 1.32  # for each that a tile needs, as it straddles B's blocks
    column_scale_load: float = 0.856  # for each that a warp loads, as the MMAs wait for it
    column_scale_pause: float = 6.09  # for each, between a consumer's own MMAs
    second_scale: float = 2.46  # for each column of an MMA tile whose sums take two scales
    load_latency: float = 1560
    issue_latency: float = 126  # the TMA warp's own pace
    ragged_issue: float = 70.2  # more, for a second box of A
    scale_per_row: float = 2.52  # the scale load warp's own pace
    multicast_latency: float = 25.1  # as CTAs that share an operand wait for each other
    # Of the whole
    swap_loss: float = 0.038
    uneven_loss: float = 0.32  # if some SMs have two CTAs, for the share of places left empty
    padding_loss: float = 0.0178  # for each doubling of the tile's M beyond A's
    # For each work tile
    transpose_latency: float = 174  # of a thin tile
    store_per_kib: float = 25.1
    store_per_chunk: float = 34.9
    split_k_latency: float = 172  # for each CTA that splits K
    split_k_per_kib: float = 35.4
    stream_k_per_kib: float = 28  # for each slice that the owner adds
    stream_k_wait: float = 1500
    stream_k_turn: float = 1040  # for each further slice that a helper takes
    # Memory
    hbm_tbs: float = 4.68
    hbm_idle_share: float = 0.547  # of an idle SM's bandwidth, how much the others cannot use
    hbm_twice_loss: float = 0.239  # if several clusters read each weight
    stream_k_hbm: float = 0.0569  # as slices leave the clusters out of step along K
    l2_tbs: float = 13.8
    l2_straddle_loss: float = 0.416  # for an FP8 row that lies in two cache lines
    l2_misaligned_loss: float = 0.673  # more, if K is no multiple of 32
    l2_crowding_loss: float = 4.32  # more again for A, which every SM asks for at once
    # What the power limit charges, in microseconds
    tflop_us: float = 1170
    smem_gb_us: float = 60  # written into shared memory
    l2_gb_us: float = 2.34  # read from there
    hbm_gb_us: float = 25.4
    output_gb_us: float = 108  # more, for the epilogue and the store
    slice_gb_us: float = 129  # handed over by stream K
    throttling: float = 0.306  # the exponent of the excess; under 1, as the voltage falls too
    # Of the smooth maxima
    sm_sharpness: float = 5.42
    wave_sharpness: float = 4.5
    power_sharpness: float = 10.5


RATES = Rates()
_LOADED_GHZ = 1.8  # Even under the power limit, work pulls the clock down from 1.98.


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
    split_k: Array
    per_sm: Array
    resident: Array
    consumer_rows: Array
    mma_tiles: Array
    mma_n: Array
    stages: Array
    chunks: Array  # that a warp stores
    transposes: Array  # whether the MMAs are swapped and the accumulator is not, as in a thin tile
    partial_accs: Array
    swap_ab: Array
    tile_m: Array
    column_scales: Array
    scale_products: Array
    k_slices: Array

    @staticmethod
    def of(candidate: Candidate, card: DeviceInfo) -> "_Facts":
        kernel, tile_m, k_slices = candidate
        traits = kernel if tile_m is None else kernel.at_height(tile_m)
        config, acc, mma = traits.config, traits.acc, traits.mma
        along_m, along_n = config.cluster[::-1] if acc.swap_ab else config.cluster
        return _Facts(
            rows=acc.rows,
            columns=acc.columns,
            along_m=along_m,
            along_n=along_n,
            split_k=config.split_k,
            per_sm=config.ctas_per_sm,
            resident=resident_clusters(config, card),
            consumer_rows=acc.consumer_rows,
            mma_tiles=len(mma.mma_tiles),
            mma_n=mma.mma_n,
            stages=kernel.stages + traits.parts.loader.extra_stages,
            chunks=ceil_div(traits.warp_columns, kernel.output_chunks[0]),
            transposes=mma.swap_ab != acc.swap_ab,
            partial_accs=traits.parts.mainloop.partial_accs,
            swap_ab=acc.swap_ab,
            tile_m=config.tile[0],
            column_scales=traits.column_scales * acc.columns // acc.mma_n,
            scale_products=traits.scale_registers - traits.column_scales,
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
        mhz = 1000 * (_LOADED_GHZ if ghz is None else ghz)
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
        a_rows = m
        self.padding = np.maximum(np.log2(f.tile_m / _round_up(m, WARP_ROWS)), 0)
        self.ragged = (m % f.tile_m > 0) / np.ceil(m / f.tile_m)  # a share of the tiles
        m, n = np.where(f.swap_ab, n, m), np.where(f.swap_ab, m, n)
        grid_m, grid_n = np.ceil(m / (f.rows * f.along_m)), np.ceil(n / (f.columns * f.along_n))
        self.k_tiles, self.steps = np.ceil(k / FP8_TILE_K), grid_m * grid_n * batches
        self.waves, self.multicasts = np.ceil(self.steps / f.resident), f.along_m * f.along_n > 1
        self.ctas_with_rows = np.minimum(f.along_m, np.ceil(m / f.rows)) * f.along_n * f.split_k
        self.reads_twice = np.where(f.swap_ab, grid_n, grid_m) > 1
        self.last = LastWave.of(self.steps, f.resident, self.k_tiles, f.k_slices - 1, np.minimum)
        self.straddling = self.misaligned = 0  # shares of the rows
        if variant.a.dtype in FP8:
            self.straddling = 1 - np.gcd(k, FP8_TILE_K) / FP8_TILE_K
            self.misaligned = k % 32 > 0

        # A tile
        busy_rows = np.ceil(m / f.consumer_rows) * f.consumer_rows
        self.consumers = np.minimum(f.rows, busy_rows) / f.consumer_rows
        self.acc_kib = 4 * _round_up(np.minimum(f.rows, m), WARP_ROWS) * f.columns / 1024
        d_bytes = variant.d.dtype.itemsize / variant.n_per_output  # for each row of B
        self.stored_kib = self.acc_kib / 4 * d_bytes / f.split_k

        # Traffic
        gb = batches * k / 1e9  # in a row of each batch
        a_gb = _round_up(m, 8) * grid_n * f.along_n * gb
        b_gb = _round_up(n, 8) * grid_m * f.along_m * gb
        self.tflop = m * n * gb / 500
        self.smem_gb, self.l2_gb = a_gb + b_gb, a_gb / f.along_n + b_gb / f.along_m
        a_share = np.where(f.swap_ab, b_gb / f.along_m, a_gb / f.along_n) / self.l2_gb
        # More rows of A spread the SMs' requests over more of L2.
        self.crowding = a_share / np.sqrt(np.maximum(a_rows / WARP_ROWS, 1))
        self.output_gb = m * n * batches * d_bytes / 1e9
        self.hbm_gb = (m + n) * gb + self.output_gb

    def total_us(self) -> Array:
        f, r = self.f, self.r
        waves_us = (self.waves - 1) * self._wave_us(f.resident) + self._last_wave_us()
        fixed_us = r.start_us + r.lone_start_us * (2 * self.steps > f.resident)
        fixed_us = fixed_us + r.cluster_us * self.multicasts
        fixed_us = fixed_us + r.restart_us * (f.split_k > 1) * (self.waves - 1)
        return (fixed_us + waves_us) * (1 + r.swap_loss * f.swap_ab + r.padding_loss * self.padding)

    def _occupancy(self, clusters: Array) -> tuple[Array, Array]:
        """With that many at work: the CTAs on the busiest SM, and how full the card is."""
        f = self.f
        sharing = np.ceil(clusters / f.resident * f.per_sm)
        ctas = clusters * self.ctas_with_rows
        return sharing, np.minimum(ctas / (sharing * self.sms), 1)

    def _last_wave_us(self) -> Array:
        r, last, tiles = self.r, self.last, self.steps - (self.waves - 1) * self.f.resident
        adding = last.slices * r.stream_k_per_kib * self.acc_kib
        adding = adding + (last.slices > 0) * (r.stream_k_wait + r.stream_k_turn * (last.turns - 1))
        return self._wave_us(tiles, last.helpers, last.slices * last.length) + adding / self.mhz

    def _wave_us(self, tiles: Array, helpers: Array = 0, helped: Array = 0) -> Array:
        """`helped` counts the K tiles that stream K takes off each tile's owner."""
        f, r, (sharing, busy) = self.f, self.r, self._occupancy(tiles + helpers)
        k_tiles, share = np.ceil((self.k_tiles - helped) / f.split_k), tiles / self.steps
        waste = r.hbm_idle_share * (1 - busy) + r.hbm_twice_loss * self.reads_twice
        waste = waste + r.stream_k_hbm * (helpers > 0)
        misaligned = r.l2_misaligned_loss + r.l2_crowding_loss * self.crowding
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
        pause = r.mma_latency + r.column_scale_pause * f.column_scales
        pause = pause / (variant.interval / MMAS_PER_STAGE if variant.interval else self.k_tiles)
        pause = pause / np.where(f.transposes, f.mma_tiles, 1)  # A thin tile's MMAs share one.
        pause = pause * (f.partial_accs < 2)  # A second partial accumulator hides it.
        consumers = sharing * self.consumers
        mma_columns = consumers * f.mma_tiles * f.mma_n
        scale_loads = consumers * 4 * f.column_scales * r.column_scale_load
        cycles = _smooth_max(
            r.sm_sharpness,
            f.mma_tiles * consumers * run + scale_loads,  # the tensor cores
            f.mma_tiles * (run + pause),  # one consumer
            r.load_latency / (f.stages - 1),
            variant.block_scaled * r.scale_per_row * f.tile_m,
            (variant.b.block_scaled and variant.b.per_row) * r.second_scale * mma_columns,
            r.issue_latency + r.ragged_issue * self.ragged,
        )
        cycles = cycles + r.scale_product * f.scale_products * f.mma_tiles * self.consumers
        cycles *= 1 + r.scaling_loss * variant.block_scaled * (f.partial_accs < 2)
        return cycles + r.multicast_latency * self.multicasts

    def _finish_cycles(self) -> Array:
        """From the end of a tile's mainloop to the start of the next."""
        f, r = self.f, self.r
        store = r.store_per_chunk * f.chunks + r.store_per_kib * self.stored_kib
        exchange = r.split_k_latency * f.split_k + r.split_k_per_kib * self.acc_kib
        return r.transpose_latency * f.transposes + store + (f.split_k > 1) * exchange

    def power_us(self) -> Array:
        """The least time in which the power limit allows this work at the full clock."""
        f, r, last = self.f, self.r, self.last
        slice_gb = last.tiles * last.slices * f.along_m * f.along_n * self.acc_kib / 1e6
        return (
            r.tflop_us * self.tflop
            + r.smem_gb_us * self.smem_gb
            + r.l2_gb_us * self.l2_gb
            + r.hbm_gb_us * self.hbm_gb
            + r.output_gb_us * self.output_gb
            + r.slice_gb_us * slice_gb
        )


def _smooth_max(sharpness: float, *values: Array) -> Array:
    return sum(value**sharpness for value in values) ** (1 / sharpness)


def _round_up(values: Array, step: int) -> Array:
    return np.ceil(values / step) * step
