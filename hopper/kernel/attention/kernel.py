"""The Hopper attention kernels as the op sees them: their workspace, and their launch."""

from typing import NamedTuple

import torch

from twofold.common.device import HOPPER
from twofold.common.jit.replay import apply
from twofold.common.kernel_base import Kernel, target_card
from twofold.common.program import build
from twofold.hopper.kernel.attention.config import CLUSTER_CTAS, AttentionConfig
from twofold.hopper.kernel.attention.driver import Attention
from twofold.hopper.kernel.attention.params import AttentionShape
from twofold.hopper.kernel.attention.scheduler import steps_per_head
from twofold.hopper.kernel.attention.smoothing import FIELDS

# K and V that the CTAs work on at one time. Each half of L2 keeps its own copy of what it reads.
_SECTION_BYTES = 20 << 20


class Task(NamedTuple):
    config: AttentionConfig
    scale: float = 1.0


_TYPICAL = Task(AttentionConfig(torch.bfloat16, 128))


class HopperAttention(Kernel):
    """One binary for each dtype, head size and mask serves all lengths and head counts."""

    supported_archs = [HOPPER]
    recordable = True

    def program(self, task: Task) -> Attention:
        return Attention(task.config)

    def compile(self, arch: int, task: Task = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.program(task), arch, self.fingerprint)

    def __call__(self, task: Task, *tensors: torch.Tensor) -> None:
        """Takes the query, key, value and output: not empty, with rows that start on 16 bytes."""
        config, (query, key, _, _) = task.config, tensors
        (batches, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
        if config.is_causal:  # Keys that no query sees may hold anything, as in a static cache.
            keys = apply(min, keys, queries)
        shape = AttentionShape(batches, kv_heads, heads // kv_heads, queries, keys)
        device = query.get_device()

        kv_head_bytes = shape.kv_tiles * config.kv_tile_bytes
        q_start = shape.all_kv_heads * config.smoothings * len(FIELDS) * config.head_dim * 4
        kv_start = q_start + batches * heads * shape.q_tiles * config.q_tile_bytes
        size = diagonal_start = kv_start + shape.all_kv_heads * kv_head_bytes
        if config.is_causal:
            size += shape.all_kv_heads * shape.kv_tiles * config.diagonal_tile_bytes
        workspace = query.new_empty((size,), dtype=torch.uint8)

        fitting = apply(max, _SECTION_BYTES // kv_head_bytes, 1)
        work = shape.all_kv_heads * steps_per_head(shape)
        clusters = apply(min, work, target_card(device).sms // CLUSTER_CTAS)
        self._launch(
            self.program(task),
            device,
            *map(_heads, tensors),
            tuple(
                workspace.data_ptr() + offset for offset in (0, q_start, kv_start, diagonal_start)
            ),
            shape,
            (apply(min, fitting, shape.all_kv_heads), clusters),
            task.scale,
        )


def _heads(x: torch.Tensor) -> tuple[int, ...]:
    """As the fields of `Heads`."""
    return x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3])
