"""The Hopper attention kernels as the op sees them: their workspace, and their launch."""

import itertools
from typing import NamedTuple

import torch

from twofold.common.device import HOPPER
from twofold.common.dsl.vectors import LINE
from twofold.common.jit.replay import apply
from twofold.common.kernel_base import Kernel, target_card
from twofold.common.program import build
from twofold.hopper.kernel.attention.config import AttentionConfig
from twofold.hopper.kernel.attention.driver import Attention
from twofold.hopper.kernel.attention.params import AttentionShape, Heads, Masks, Results, Workspace
from twofold.hopper.kernel.attention.scheduler import SchedulerParams, steps_per_head
from twofold.hopper.kernel.attention.smoothing import FIELDS

# K and V that the CTAs work on at one time. Each half of L2 keeps its own copy of what it reads.
_SECTION_BYTES = 20 << 20


class Task(NamedTuple):
    config: AttentionConfig
    scale: float = 1.0
    window: int = 0
    query_offset: int = 0


class Operands(NamedTuple):
    """Not empty, with rows that start on 16 bytes. The masks' rows are contiguous."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    output: torch.Tensor
    lse: torch.Tensor | None = None
    key_mask: torch.Tensor | None = None
    block_mask: torch.Tensor | None = None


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

    def __call__(self, task: Task, operands: Operands) -> None:
        config, query, key = task.config, operands.query, operands.key
        (batches, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
        if config.is_causal:  # Keys that no query sees may hold anything, as in a static cache.
            keys = apply(min, keys, task.query_offset + queries)
        shape = AttentionShape(
            batches, kv_heads, heads // kv_heads, queries, keys, task.query_offset
        )
        device = query.get_device()

        *starts, size = itertools.accumulate(_workspace_sizes(config, shape), initial=0)
        workspace = query.new_empty((size,), dtype=torch.uint8)
        fitting = apply(max, _SECTION_BYTES // (shape.kv_tiles * config.kv_tile_bytes), 1)
        steps = shape.group * shape.q_blocks if config.is_sparse else steps_per_head(shape)
        clusters = apply(
            min, shape.all_kv_heads * steps, target_card(device).sms // config.cluster_ctas
        )
        self._launch(
            self.program(task),
            device,
            *map(_heads, (query, key, operands.value)),
            Results(_heads(operands.output), _heads(operands.lse)),
            Workspace(*(workspace.data_ptr() + start for start in starts)),
            shape,
            SchedulerParams(apply(min, fitting, shape.all_kv_heads), clusters),
            task.scale,
            Masks(_heads(operands.block_mask), _heads(operands.key_mask), task.window),
        )


def _workspace_sizes(config: AttentionConfig, shape: AttentionShape) -> Workspace:
    heads, diagonals = shape.all_kv_heads, shape.diagonals if config.is_causal else 0
    return Workspace(
        queue=LINE,
        smoothing=heads * config.smoothings * len(FIELDS) * config.head_dim * 4,
        q_tiles=heads * shape.group * shape.q_tiles * config.q_tile_bytes,
        kv_tiles=heads * shape.kv_tiles * config.kv_tile_bytes,
        diagonal_tiles=heads * diagonals * config.diagonal_tile_bytes,
    )


def _heads(x: torch.Tensor | None) -> Heads:
    if x is None:
        return Heads(0, 0, 0, 0)
    return Heads(x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3]))
