"""What can be worked out with no card: budgets, barrier counts, masks and layouts."""

import contextlib
import itertools
from collections import Counter

import cutlass
import pytest
import torch
from cutlass import Constexpr, Int32, cute
from cutlass.cute.nvgpu import cpasync

from tests.support import BLOCK, MX, ROW, WGRAD, label, to_blocked
from twofold.blackwell.kernel.dense_gemm import config as limits
from twofold.blackwell.kernel.dense_gemm import heuristic
from twofold.blackwell.kernel.dense_gemm.config import Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.loader import OperandLayout, mx_layout
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format
from twofold.common.gemm.problem import GemmType, Variant, variant_of
from twofold.common.gemm.schedulers.grouped import GroupedTileScheduler

CONFIGS = []
for *tile, cluster in itertools.product(limits.TILE_ROWS, limits.TILE_COLUMNS, limits.CLUSTERS):
    with contextlib.suppress(ValueError):
        CONFIGS.append(Config(tuple(tile), cluster))
SCALES = [{}, ROW, {"a": BLOCK["a"]}, MX, BLOCK, WGRAD]
VARIANTS = [
    Variant(d=Format(dtype), bias_dtype=bias, **scales)
    for dtype in (E4M3, torch.bfloat16, torch.float32)
    for bias in (None, torch.float32)
    for scales in SCALES
]
every_cluster = pytest.mark.parametrize(
    "config", [config for config in CONFIGS if config.tile[1] == 256], ids=label
)


def members(mask):
    return {rank for rank in range(16) if mask >> rank & 1}


def on_the_cpu(function, *arguments):
    """Compiles a function whose last argument is a matrix of int32."""
    shape, stride = (cute.sym_int(), cute.sym_int()), (cute.sym_int(), 1)
    table = cute.runtime.make_fake_tensor(Int32, shape, stride, memspace=cute.AddressSpace.generic)
    return cute.compile(function, *arguments, table, options="--enable-tvm-ffi")


@pytest.mark.parametrize("variant", VARIANTS)
def test_memory_budgets(variant):
    capacity = cutlass.memory.get_smem_capacity_in_bytes("sm_100")
    all_traits = heuristic.fitting(CONFIGS, variant)
    assert len(all_traits) >= 20
    for traits in all_traits:
        assert capacity // 2 + 1024 < traits.smem_bytes <= capacity
        assert traits.stages >= 3
        assert traits.tmem_columns in (256, 512)
        assert traits.acc_columns + sum(traits.mx_columns) <= traits.tmem_columns
        assert traits.acc_stages >= (2 if variant.block_scaled else 1)


@every_cluster
@pytest.mark.parametrize("variant", [Variant(), Variant(**MX)], ids=["plain", "mx"])
def test_a_stage_fills_with_the_right_parts_and_empties_when_all_have_read(config, variant):
    """Plays one stage through the cluster."""
    traits, ranks = KernelTraits.fit(config, variant), range(config.tiling.ctas)
    columns, pair = config.tile[1], config.tile[0] // 128
    sizes = [128 * 128, columns // pair * 128, 128 * 4, columns * 4]

    def needs(rank):
        down, across, _ = config.tiling.place(rank)
        return [down, (across, down % pair), down, across]

    arrived, writers = Counter(), {rank: set() for rank in ranks}
    for i, operand in enumerate(OperandLayout.all(traits)):
        parts = {rank: [] for rank in ranks}
        for sender in ranks:
            part, mask = operand.share(sender)
            for receiver in members(mask):
                assert needs(receiver)[i] == needs(sender)[i]
                parts[receiver].append(part)
                arrived[config.leader(receiver)] += sizes[i] // operand.sharers
                writers[receiver].add(sender)
        assert all(sorted(each) == list(range(operand.sharers)) for each in parts.values())

    leaders = ranks[::pair]
    assert arrived == dict.fromkeys(leaders, traits.expected_bytes)
    releases = Counter()
    for leader in leaders:
        readers = members(config.mma_mask(leader))
        assert readers == set(range(leader, leader + pair))
        assert config.acc_releases == 4 * len(readers)
        assert members(config.release_mask(leader)) == set().union(*map(writers.get, readers))
        releases.update(members(config.release_mask(leader)))
    assert releases == dict.fromkeys(ranks, config.stage_releases)


@cute.jit
def list_masks(config: Constexpr, out: cute.Tensor):
    whole = cute.make_layout((*config.cluster, 1))
    paired, single = cute.tiled_divide(whole, (config.mma_ctas,)), cute.tiled_divide(whole, (1,))
    for rank in cutlass.range(config.tiling.ctas):
        for i, (cluster, mode) in enumerate([(paired, 2), (paired, 1), (single, 1)]):
            place = cluster.get_flat_coord(rank)
            out[rank, i] = Int32(cpasync.create_tma_multicast_mask(cluster, place, mode))


@every_cluster
def test_masks_are_those_of_the_dsl(config):
    theirs = torch.empty(config.tiling.ctas, 3, dtype=torch.int32)
    on_the_cpu(list_masks, config)(theirs)
    ours = config.row_mask, config.b_mask, config.column_mask
    assert theirs.tolist() == [[mask(rank) for mask in ours] for rank in range(len(theirs))]


@cute.jit
def list_places(rows: Int32, k: Int32, batch: Int32, out: cute.Tensor):
    layout = mx_layout(rows, k, batch + 1)
    for row in cutlass.range(rows):
        for column in cutlass.range(k):
            out[row, column] = layout((row, column, batch))


def test_tma_finds_mx_scales_where_torch_puts_them():
    compiled = on_the_cpu(list_places, Int32(0), Int32(0), Int32(0))
    for rows, k in ((1, 16), (128, 128), (300, 1040)):
        runs = torch.arange(1, 1 + 2 * rows * -(-k // 32)).view(2, rows, -1)
        places = torch.empty(rows, k, dtype=torch.int32)
        compiled(rows, k, 1, places)
        found = torch.cat([to_blocked(each) for each in runs])[places]
        assert torch.equal(found, runs[1].repeat_interleave(32, 1)[:, :k])


def test_intervals_share_a_binary():
    all_traits = {KernelTraits.fit(CONFIGS[0], Variant(interval=each)) for each in (None, 4, 16)}
    assert len(all_traits) == 1


def test_tiles_that_end_before_the_matrix_are_refused():
    with pytest.raises(ValueError, match="only whole, aligned tiles"):
        KernelTraits(CONFIGS[0], Variant(), GroupedTileScheduler)


@pytest.mark.parametrize(
    "variant",
    [
        Variant(gemm_type=GemmType.M_GROUPED),
        Variant(gemm_type=GemmType.K_GROUPED),
        variant_of(torch.bfloat16, 64, False, False),
    ],
)
def test_a_variant_that_it_would_treat_as_dense_fp8_is_refused(variant):
    with pytest.raises(ValueError, match="no grouped GEMM for Blackwell"):
        KernelTraits.fit(CONFIGS[0], variant)
