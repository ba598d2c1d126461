"""The attention kernel's compile-time choices, and the sizes that follow from them."""

from dataclasses import dataclass

import torch

from twofold.common.arith import round_up
from twofold.common.dsl.smem import SWIZZLE_ALIGNMENT, Buffer, barriers

DTYPES = (torch.bfloat16, torch.float16)
HEAD_DIMS = (64, 128)

TILE = 128  # keys in an iteration of the mainloop
CHUNK = 16  # bytes in one load or store, and the unit of the swizzle
Q_TILE = 64  # queries of one consumer warpgroup: wgmma's M

CONSUMERS = 2  # warpgroups. A third would leave too few registers for two accumulators.
CONSUMER_WARPS = 4 * CONSUMERS
THREADS = 128 * (CONSUMERS + 1)  # The load warp has a warpgroup to itself, to give up registers.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 240, 24
CLUSTER_CTAS = 2  # that share their KV tiles by multicast
CLUSTER_CONSUMERS = CLUSTER_CTAS * CONSUMERS

ONES_ROWS = 8  # appended to V^T, so that P·V also sums P's rows. wgmma's N grows in eights.
FOUR_ONES = 0x38383838  # in E4M3
KEY_GROUPS = 4  # scales in a tile of K: one for the keys whose scores each lane of a quad holds
KEY_FIELDS = K_SCALE, V_SCALE, BIAS = range(3)  # that a diagonal tile has for each key
Q_STAGES, KV_STAGES = 2, 5  # as many as fit with heads of 128


@dataclass(frozen=True)
class AttentionConfig:
    """The quantiser writes each tile as it will lie in shared memory, so one copy fills a stage.

    Q tile    INT8 (Q_TILE, D) | fp32 scale of each query
    KV tile   INT8 K (TILE, D) | FP8 V^T (D + ONES_ROWS, TILE) | K's KEY_GROUPS scales, V's scale

    A diagonal tile (see diagonal.py) is a KV tile that goes on with fp32 (KEY_FIELDS, TILE).
    """

    dtype: torch.dtype
    head_dim: int
    is_causal: bool = False
    promote: bool = True  # False leaves the whole sum to the tensor cores, to show the drift

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise TypeError(f"attention takes bfloat16 or float16; got {self.dtype}")
        if self.head_dim not in HEAD_DIMS:
            raise ValueError(f"attention takes head sizes 64 and 128; got {self.head_dim}")

    @property
    def operand_bytes(self) -> int:
        """The size of a tile of K, or of V without its ones."""
        return TILE * self.head_dim

    @property
    def q_tile_bytes(self) -> int:
        return self.q_scales_offset + 4 * Q_TILE

    @property
    def q_scales_offset(self) -> int:
        return Q_TILE * self.head_dim

    @property
    def kv_scales_offset(self) -> int:
        return 2 * self.operand_bytes + ONES_ROWS * TILE

    @property
    def kv_tile_bytes(self) -> int:
        return self.kv_scales_offset + 128  # The scales are padded to a cache line.

    @property
    def diagonal_tile_bytes(self) -> int:
        return self.key_field_offset(len(KEY_FIELDS))

    def key_field_offset(self, field: int) -> int:
        return self.kv_tile_bytes + 4 * TILE * field

    @property
    def smoothings(self) -> int:
        """Sets of statistics for each KV head: see smoothing.py."""
        return 2 if self.is_causal else 1

    @property
    def buffers(self) -> list[Buffer]:
        kv_stage_bytes = self.diagonal_tile_bytes if self.is_causal else self.kv_tile_bytes
        return [
            _tiles("q", self.q_tile_bytes, CONSUMERS, Q_STAGES),
            _tiles("kv", kv_stage_bytes, 1, KV_STAGES),
            barriers("q barriers", Q_STAGES),
            barriers("kv barriers", KV_STAGES),
        ]


def _tiles(name: str, tile_bytes: int, count: int, stages: int) -> Buffer:
    shape = round_up(tile_bytes, SWIZZLE_ALIGNMENT), count, stages
    return Buffer(name, torch.uint8, shape, SWIZZLE_ALIGNMENT)
