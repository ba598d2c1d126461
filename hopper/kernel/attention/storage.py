"""Shared memory: a pipeline of Q tiles and one of KV tiles, and views of what a stage holds."""

from dataclasses import dataclass

from cutlass import Constexpr, Float8E4M3FN, Float32, Int8, Int32, cute

from twofold.common.dsl import smem
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.hopper.kernel.attention.config import (
    CHUNK,
    CONSUMER_WARPS,
    KEY_GROUPS,
    Q_TILE,
    TILE,
    TILE_FIRST_KEY,
    TILE_V_SCALE,
    AttentionConfig,
    HeadConfig,
)
from twofold.hopper.kernel.attention.scheduler import WorkTile


def swizzle_of(width: int) -> cute.Swizzle:
    """wgmma's 64- or 128-byte swizzle, whichever is as wide as a row."""
    return cute.make_swizzle({64: 2, 128: 3}[width], 4, 3)


def swizzled_offset(row: Int32, chunk: Int32, width: int) -> Int32:
    """Where a chunk of a row lies in a tile with that swizzle, in bytes."""
    offset = row * width + chunk * CHUNK
    return offset ^ (offset >> 7 & width // CHUNK - 1) * CHUNK


def swizzled_operand(
    sBytes: cute.Tensor, offset: int, dtype: type, rows: int, width: int
) -> cute.Tensor:
    """(rows, width, stage) of 8-bit elements, at that offset in each stage of (byte, stage)."""
    layout = cute.make_layout((rows, width, sBytes.shape[1]), stride=(width, 1, sBytes.stride[1]))
    start = cute.recast_ptr(sBytes.iterator + offset, swizzle_of(width), dtype)
    return cute.make_tensor(start, layout)


def swizzled_panels(
    sBytes: cute.Tensor, dtype: type, rows: int, config: HeadConfig
) -> list[cute.Tensor]:
    """The tile of Q or K that starts each stage."""
    width = config.panel_width
    return [
        swizzled_operand(sBytes, i * rows * width, dtype, rows, width) for i in range(config.panels)
    ]


@dataclass(frozen=True)
class Stages:
    """A pipeline whose stages hold quantised tiles as they are: one of KV, or each consumer's Q."""

    pipeline: Pipeline
    sBytes: cute.Tensor  # (byte, tile, stage)
    sharers: Constexpr[int]  # CTAs that fill each stage together

    def initialize(self) -> None:
        self.pipeline.initialize(1, CONSUMER_WARPS * self.sharers)

    def operand(self, tile: Int32, offset: int, dtype: type, rows: int, width: int) -> cute.Tensor:
        return swizzled_operand(self.sBytes[None, tile, None], offset, dtype, rows, width)

    def panels(self, tile: Int32, dtype: type, rows: int, config: HeadConfig) -> list[cute.Tensor]:
        return swizzled_panels(self.sBytes[None, tile, None], dtype, rows, config)

    def scale(self, tile: Int32, offset: int, index: Int32, state: PipelineState) -> Float32:
        return cute.recast_tensor(self.sBytes, Float32)[offset // 4 + index, tile, state.index]

    def consumer_release(self, state: PipelineState) -> None:
        """From every consumer warp, to each CTA that fills the stage."""
        with cute.arch.elect_one():
            for cta in range(self.sharers) if self.sharers > 1 else [None]:
                cute.arch.mbarrier_arrive(self.pipeline.empty(state), cta)


@dataclass(frozen=True)
class SharedStorage:
    config: Constexpr[AttentionConfig]
    q: Stages
    kv: Stages
    sWork: cute.Tensor  # (field, consumer, stage of Q)

    @staticmethod
    def allocate(config: AttentionConfig) -> "SharedStorage":
        buffers = smem.allocate(config.buffers)

        def stages(name: str, sharers: int) -> Stages:
            return Stages(Pipeline.of(buffers[f"{name} barriers"]), buffers[name], sharers)

        q, kv = stages("q", 1), stages("kv", config.cluster_ctas)
        return SharedStorage(config, q, kv, buffers["work"])

    def write_work(self, consumer: Int32, state: PipelineState, work: WorkTile) -> None:
        for i, value in enumerate(work):
            self.sWork[i, consumer, state.index] = value

    def read_work(self, consumer: Int32, state: PipelineState) -> WorkTile:
        fields = (self.sWork[i, consumer, state.index] for i in range(len(WorkTile._fields)))
        return WorkTile(*map(cute.arch.make_warp_uniform, fields))

    def sQ(self, consumer: Int32) -> list[cute.Tensor]:
        return self.q.panels(consumer, Int8, Q_TILE, self.config)

    def sK(self) -> list[cute.Tensor]:
        return self.kv.panels(0, Int8, TILE, self.config)

    def sV(self, first_row: int, rows: int) -> cute.Tensor:
        """Rows of V^T, which ends in its ones."""
        offset = self.config.operand_bytes + first_row * TILE
        return self.kv.operand(0, offset, Float8E4M3FN, rows, TILE)

    def query_value(self, field: int, consumer: Int32, row: Int32, state: PipelineState) -> Float32:
        return self.q.scale(consumer, self.config.query_field_offset(field), row, state)

    def k_scale(self, state: PipelineState) -> Float32:
        """The scale of the keys whose scores this thread holds."""
        group = cute.arch.thread_idx()[0] % KEY_GROUPS
        return self.kv.scale(0, self.config.kv_scales_offset, group, state)

    def v_scale(self, state: PipelineState) -> Float32:
        return self.kv.scale(0, self.config.kv_scales_offset, TILE_V_SCALE, state)

    def first_key(self, state: PipelineState) -> Int32:
        return self.kv.scale(0, self.config.kv_scales_offset, TILE_FIRST_KEY, state).bitcast(Int32)

    def key_values(self, field: int, state: PipelineState) -> list[Float32]:
        """A field of a diagonal tile, for each key whose scores this thread holds."""
        start = self.kv.sBytes[None, 0, state.index].iterator.toint()
        start += self.config.key_field_offset(field) + cute.arch.thread_idx()[0] % 4 * 8
        pairs = cute.make_ptr(Float32, start, cute.AddressSpace.smem, assumed_align=8)
        values = cute.make_tensor(pairs, cute.make_layout((2, TILE // 8), stride=(1, 8))).load()
        return [values[i] for i in range(TILE // 4)]
