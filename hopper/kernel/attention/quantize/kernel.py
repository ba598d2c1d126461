"""The quantising kernel: tiles of Q and K to INT8, and of V to transposed FP8.

Each CTA holds one tile in registers, and writes it in the swizzled layout that wgmma reads.
For causal attention it writes K and V a second time, with scales for each key: see diagonal.py.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.amax import amax_of
from twofold.common.dsl.utils import WARP_SIZE, unsigned_divmod
from twofold.hopper.kernel.attention.config import (
    Q_TILE,
    TILE,
    AttentionConfig,
)
from twofold.hopper.kernel.attention.params import AttentionShape, Heads, Masks, Workspace
from twofold.hopper.kernel.attention.quantize.rows import RowQuantizer
from twofold.hopper.kernel.attention.quantize.source import MaskedTile, Source, SourceTile
from twofold.hopper.kernel.attention.quantize.values import ValueQuantizer
from twofold.hopper.kernel.attention.smoothing import smoothing_of


@dataclass(frozen=True)
class KvTile:
    """A tile of K or V, and its addresses in the workspace."""

    source: Source
    number: Int32
    target: Int64
    diagonal: Int64
    has_diagonal: Boolean  # Keys before the first query's tile are on no diagonal.


@dataclass(frozen=True)
class Quantizer:
    """For each KV head there is a CTA for every tile of V, of K, and of its group's Q."""

    config: Constexpr[AttentionConfig]

    def ctas(self, shape: AttentionShape) -> Int32:
        return shape.all_kv_heads * (
            shape.kv_tiles + self.key_ctas(shape) + shape.group * shape.q_blocks
        )

    def key_ctas(self, shape: AttentionShape) -> Int32:
        """For each KV head. One more is for the first diagonal tile, which is smoothed apart."""
        return shape.kv_tiles + int(self.config.is_causal)

    @cute.kernel
    def kernel(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        masks: Masks,
        workspace: Workspace,
        shape: AttentionShape,
    ) -> None:
        """The inputs were ready before the smoothing began, so V's CTAs run first, beside it."""
        cta, value_ctas = cute.arch.block_idx()[0], shape.all_kv_heads * shape.kv_tiles
        sAmax = cutlass.memory.SmemAllocator().allocate_tensor(
            Float32, self.config.quantizer_threads // WARP_SIZE
        )
        cute.arch.griddepcontrol_launch_dependents()
        if cta < value_ctas:
            kv_head, tile = unsigned_divmod(cta, shape.kv_tiles)
            self.value_cta(self.kv_tile(value, masks, workspace, shape, kv_head, tile), sAmax)
        else:
            key_ctas = self.key_ctas(shape)
            kv_head, index = unsigned_divmod(
                cta - value_ctas, key_ctas + shape.group * shape.q_blocks
            )
            if index < key_ctas:
                is_extra = index == shape.kv_tiles
                place = self.kv_tile(
                    key, masks, workspace, shape, kv_head, index * Int32(index < shape.kv_tiles)
                )
                self.key_cta(
                    place,
                    smoothing_of(workspace.smoothing, kv_head, is_extra, self.config),
                    is_extra,
                    sAmax,
                )
            else:
                self.query_cta(query, workspace, shape, kv_head, index - key_ctas)

    def kv_tile(
        self,
        x: Heads,
        masks: Masks,
        workspace: Workspace,
        shape: AttentionShape,
        kv_head: Int32,
        tile: Int32,
    ) -> KvTile:
        config = self.config
        source = SourceTile(x, *unsigned_divmod(kv_head, shape.kv_heads), tile * TILE, shape.keys)
        diagonal = Int64(kv_head * shape.diagonals + tile - shape.first_diagonal)
        return KvTile(
            MaskedTile.of(source, masks) if config.has_key_mask else source,
            tile,
            workspace.kv_tiles + Int64(kv_head * shape.kv_tiles + tile) * config.kv_tile_bytes,
            workspace.diagonal_tiles + diagonal * config.diagonal_tile_bytes,
            has_diagonal=tile >= shape.first_diagonal,
        )

    @cute.jit
    def value_cta(self, tile: KvTile, sAmax: cute.Tensor) -> None:
        quantizer = ValueQuantizer(self.config)
        values = quantizer.load_v(tile.source)
        amaxes = [amax_of(channels) for channels in values]
        quantizer.quantize_v(tile.source, values, amax_of(amaxes), tile.target, sAmax)
        if cutlass.const_expr(self.config.is_causal):
            if tile.has_diagonal:
                quantizer.quantize_diagonal_v(values, amaxes, tile.diagonal)

    @cute.jit
    def key_cta(
        self, tile: KvTile, gSmoothing: cute.Tensor, is_extra: Boolean, sAmax: cute.Tensor
    ) -> None:
        quantizer = RowQuantizer(self.config)
        keys = quantizer.smoothed_keys(tile.source, gSmoothing)
        if not is_extra:
            first_key = cutlass.select_(tile.source.is_empty(), Int32(-1), tile.number * TILE)
            quantizer.quantize_k(keys, Int32(first_key), tile.target, sAmax)
        if cutlass.const_expr(self.config.is_causal):
            if (is_extra | (tile.number > 0)) & tile.has_diagonal:
                quantizer.quantize_diagonal_k(keys, tile.diagonal)

    def query_cta(
        self,
        query: Heads,
        workspace: Workspace,
        shape: AttentionShape,
        kv_head: Int32,
        index: Int32,
    ) -> None:
        config, (member, block) = self.config, unsigned_divmod(index, shape.q_blocks)
        q_tile = (kv_head * shape.group + member) * shape.q_tiles + block * (TILE // Q_TILE)
        batch, head = shape.batch_and_head(kv_head, member)
        RowQuantizer(config).quantize_q(
            SourceTile(query, batch, head, block * TILE - shape.lead, shape.queries),
            smoothing_of(workspace.smoothing, kv_head, shape.diagonal_of(block) == 0, config),
            workspace.q_tiles + Int64(q_tile) * config.q_tile_bytes,
        )
