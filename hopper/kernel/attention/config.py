"""The attention kernel's compile-time choices, and the sizes that follow from them."""

from dataclasses import dataclass

import torch

from twofold.common.arith import round_up
from twofold.common.dsl.smem import SWIZZLE_ALIGNMENT, Buffer, barriers

DTYPES = (torch.bfloat16, torch.float16)
HEAD_DIMS = (64, 128, 256)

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
KEY_GROUPS = 4  # scales in a tile of K: one for the keys whose scores each lane of a quad holds
TILE_V_SCALE, TILE_FIRST_KEY = KEY_GROUPS, KEY_GROUPS + 1  # the words that follow those scales
KEY_FIELDS = K_SCALE, V_SCALE, BIAS = range(3)  # that a diagonal tile has for each key
QUERY_FIELDS = Q_SCALE, Q_SHIFT = range(2)  # that a Q tile has for each query
WORK_TILE_INTS = 8


@dataclass(frozen=True)
class HeadConfig:
    """Tiles of Q and K lie in panels of up to 128 channels, which is the widest swizzle."""

    dtype: torch.dtype
    head_dim: int

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise TypeError(f"attention takes bfloat16 or float16; got {self.dtype}")
        if self.head_dim not in HEAD_DIMS:
            raise ValueError(f"attention takes head sizes 64, 128 and 256; got {self.head_dim}")

    @property
    def chunks(self) -> int:
        return self.head_dim // CHUNK

    @property
    def panel_width(self) -> int:
        return min(self.head_dim, 128)

    @property
    def panels(self) -> int:
        return self.head_dim // self.panel_width


@dataclass(frozen=True)
class AttentionConfig(HeadConfig):
    """The quantiser writes each tile as it will lie in shared memory, so one copy fills a stage.

    Q tile    INT8 (Q_TILE, D) | fp32 (QUERY_FIELDS, Q_TILE)
    KV tile   INT8 K (TILE, D) | FP8 V^T (D + ONES_ROWS, TILE) | K's KEY_GROUPS scales, V's scale,
              and the number of its first key, or -1 if all its keys are masked

    A diagonal tile (see diagonal.py) is a KV tile that goes on with fp32 (KEY_FIELDS, TILE).
    """

    is_causal: bool = False
    promote: bool = True  # False leaves the whole sum to the tensor cores, to show the drift
    has_window: bool = False
    has_key_mask: bool = False
    has_block_mask: bool = False
    has_lse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.promote and self.panels > 1:
            raise ValueError(f"heads of {self.head_dim} are always promoted")
        if self.has_window and not self.is_causal:
            raise ValueError("a window needs is_causal=True")
        if self.has_key_mask and self.is_causal:
            raise ValueError(
                "key_mask needs is_causal=False; for padded causal sequences, pass a slice of each"
            )

    @property
    def is_sparse(self) -> bool:
        """Whether neighbouring queries may skip different KV tiles, so that CTAs work alone."""
        return self.has_window or self.has_key_mask or self.has_block_mask

    @property
    def cluster_ctas(self) -> int:
        return 1 if self.is_sparse else CLUSTER_CTAS

    @property
    def quantizer_threads(self) -> int:
        return 2 * self.head_dim  # Each holds 64 elements.

    @property
    def operand_bytes(self) -> int:
        """The size of a tile of K, or of V without its ones."""
        return TILE * self.head_dim

    @property
    def q_tile_bytes(self) -> int:
        """Only the log-sum-exp needs the shift."""
        return self.query_field_offset(Q_SHIFT + self.has_lse)

    def query_field_offset(self, field: int) -> int:
        return Q_TILE * (self.head_dim + 4 * field)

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
        q_stages, kv_stages = 2, 5 // self.panels  # as many as fit
        return [
            _tiles("q", self.q_tile_bytes, CONSUMERS, q_stages),
            _tiles("kv", kv_stage_bytes, 1, kv_stages),
            Buffer("work", torch.int32, (WORK_TILE_INTS, CONSUMERS, q_stages)),
            barriers("q barriers", q_stages),
            barriers("kv barriers", kv_stages),
        ]


def _tiles(name: str, tile_bytes: int, count: int, stages: int) -> Buffer:
    shape = round_up(tile_bytes, SWIZZLE_ALIGNMENT), count, stages
    return Buffer(name, torch.uint8, shape, SWIZZLE_ALIGNMENT)
