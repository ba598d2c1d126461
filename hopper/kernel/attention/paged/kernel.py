"""The paged kernels as the op sees them: which serve a call, their workspace and their launch."""

from typing import Any, NamedTuple

import torch

from twofold.common.arith import ceil_div, round_up
from twofold.common.attention.merge import MergeSplits
from twofold.common.attention.operands import KvCache, Requests, token_rows
from twofold.common.attention.params import (
    LONGEST,
    Batch,
    BlockTable,
    PagedParams,
    Partials,
    Results,
)
from twofold.common.attention.seqlens import WORK_TILE_INTS
from twofold.common.attention.stream_k import SLOTS_PER_WARP
from twofold.common.attention.work_list import SplitRule, WorkList, WorkPlanner
from twofold.common.device import HOPPER, DeviceInfo
from twofold.common.jit.replay import apply
from twofold.common.kernel_base import Kernel, launch_program, target_card
from twofold.common.memory import address_of
from twofold.common.program import Program, build
from twofold.hopper.kernel.attention.config import TILE
from twofold.hopper.kernel.attention.paged.config import (
    DECODE_ROWS,
    DECODE_WARPS,
    GROUP_ROWS,
    PREFILL_ROWS,
    DecodeTiling,
    PagedConfig,
)
from twofold.hopper.kernel.attention.paged.decode import PagedDecode
from twofold.hopper.kernel.attention.paged.prefill import PagedPrefill

_MOST_DECODE_ROWS = 2 * max(DECODE_ROWS)  # Each further tile of rows would read the keys again.
_INVARIANT_SPLITS, _INVARIANT_SPLIT_KEYS = 16, 256
_PREFILL_SPLITS_PER_SM, _PREFILL_SPLIT_TILES = 3, 16


class PagedTask(NamedTuple):
    config: PagedConfig
    batch_invariant: bool = False
    scale: float = 1.0
    softcap: float = 0.0
    window: int = LONGEST
    zeroes_padding: bool = False  # the output of tokens that no request owns


class PagedOperands(NamedTuple):
    query: torch.Tensor
    cache: KvCache
    requests: Requests
    sinks: torch.Tensor | None
    output: torch.Tensor
    lse: torch.Tensor | None


class PagedPrograms(NamedTuple):
    prefill: PagedPrefill
    merge: MergeSplits
    plan_prefill: WorkPlanner

    @staticmethod
    def of(task: PagedTask) -> "PagedPrograms":
        config = task.config
        merge = MergeSplits(config.dtype, config.head_dim)
        return PagedPrograms(PagedPrefill(config), merge, WorkPlanner(PREFILL_ROWS, TILE))


def decode_program(task: PagedTask, rows: int) -> PagedDecode:
    return PagedDecode(task.config, DecodeTiling(task.config.head_dim, rows), task.batch_invariant)


def all_programs(task: PagedTask) -> list[Program]:
    decodes = [decode_program(task, rows) for rows in DECODE_ROWS]
    planners = [_planner(each.tiling) for each in decodes if task.batch_invariant]
    return [*decodes, *planners, *PagedPrograms.of(task)]


def _planner(tiling: DecodeTiling) -> WorkPlanner:
    return WorkPlanner(tiling.rows, tiling.keys)


_TYPICAL = PagedTask(PagedConfig(torch.bfloat16, 128))


class HopperPagedAttention(Kernel):
    """The host knows no request's lengths, so each kernel picks out its own requests."""

    supported_archs = [HOPPER]
    recordable = True

    def programs(self, card: DeviceInfo, *args: Any) -> list[Program]:
        return all_programs(args[0])

    def compile(self, arch: int, task: PagedTask = _TYPICAL) -> None:
        self.require_arch(arch)
        for program in all_programs(task):
            build(program, arch, self.fingerprint)

    def __call__(self, task: PagedTask, operands: PagedOperands) -> None:
        """Takes tensors that are not empty, with rows that start on 16 bytes."""
        call = _Call(task, operands, self.fingerprint)
        if task.batch_invariant:
            most = 1
        elif call.tokens <= call.requests:  # Nearly always, each request then has one token.
            most = call.tokens
        else:
            most = max(_MOST_DECODE_ROWS // call.group, 1)
        if call.tokens > most:
            call.prefill(fewest=most + 1)
        call.decode(most)


class _Call:
    def __init__(self, task: PagedTask, operands: PagedOperands, salt: str) -> None:
        self.task, self.operands, self.salt = task, operands, salt
        self.programs, self.device = PagedPrograms.of(task), operands.query.get_device()
        self.sms, self.kv_heads = (
            target_card(self.device).sms,
            int(operands.cache.key_cache.shape[2]),
        )
        self.tokens, self.group = (
            operands.query.shape[0],
            int(operands.query.shape[1]) // self.kv_heads,
        )
        self.requests, width = operands.requests.block_table.shape
        self.most_keys = apply(min, width << operands.cache.page_shift, LONGEST)

    def decode(self, most: int) -> None:
        # More tokens than requests may mean drafts, whose rows would not fit the smaller tile.
        has_drafts = not self.task.batch_invariant and self.tokens > self.requests
        rows = max(DECODE_ROWS) if has_drafts or self.group > GROUP_ROWS else GROUP_ROWS
        program = decode_program(self.task, rows)
        tiling, batch = program.tiling, self.batch(1, most)
        warps = self.sms * DECODE_WARPS
        if self.task.batch_invariant:
            splits = apply(min, ceil_div(self.most_keys, _INVARIANT_SPLIT_KEYS), _INVARIANT_SPLITS)
            slots = self.requests * self.kv_heads * ceil_div(self.group, rows) * splits
            listed, partials = self.workspace(slots, warps, slots, min(self.group, rows))
            rule = SplitRule(splits, _INVARIANT_SPLIT_KEYS // tiling.keys, 0.0)
            self.run(_planner(tiling), batch, rule, listed, partials)
        else:
            teams = max(warps // self.kv_heads, 1)
            warps = teams * self.kv_heads
            listed, partials = self.workspace(0, warps, SLOTS_PER_WARP * warps, rows)
            partials = partials._replace(first_split_shift=teams)
        params = self.params(batch, partials, self.task.zeroes_padding)
        self.run(program, params, listed)
        self.run(self.programs.merge, params)

    def prefill(self, fewest: int) -> None:
        batch, rule, slots = self.batch(fewest, self.tokens), SplitRule(1, 1, 0.0), 0
        if not self.task.batch_invariant and self.most_keys > _PREFILL_SPLIT_TILES * TILE:
            slots = _PREFILL_SPLITS_PER_SM * self.sms
            rule = SplitRule(slots, _PREFILL_SPLIT_TILES, 1 / slots)
        whole = (self.tokens * self.group // PREFILL_ROWS + self.requests) * self.kv_heads
        listed, partials = self.workspace(whole + slots, self.sms, slots, PREFILL_ROWS)
        params = self.params(batch, partials, zeroes_padding=False)
        self.run(self.programs.plan_prefill, batch, rule, listed, partials)
        self.run(self.programs.prefill, params, listed)
        if slots:
            self.run(self.programs.merge, params)

    def run(self, program: Program, *args: Any) -> None:
        launch_program(program, self.device, *args, salt=self.salt)

    def workspace(
        self, capacity: int, workers: int, slots: int, rows: int
    ) -> tuple[WorkList, Partials]:
        """A list of `capacity` work tiles, and that many slots of partial sums."""
        record = 4 * WORK_TILE_INTS
        sizes = record, capacity * record, slots * record, round_up(slots * rows * 8, 16)
        size = sum(sizes) + slots * rows * self.task.config.head_dim * 4
        self.memory = self.operands.query.new_empty((size,), dtype=torch.uint8)
        count, listed, in_slots, statistics, sums = (
            self.memory.data_ptr() + sum(sizes[:i]) for i in range(5)
        )
        partials = Partials(in_slots, statistics, sums, slots, rows, 0)
        return WorkList(count, listed, capacity, workers), partials

    def batch(self, fewest: int, most: int) -> Batch:
        cache, (table, cu_seqlens_q, seq_lens) = self.operands.cache, self.operands.requests
        pages, stride = cache.key_cache.shape[0], 4 * table.stride(0)
        return Batch(
            cu_seqlens_q.data_ptr(),
            seq_lens.data_ptr(),
            BlockTable(table.data_ptr(), stride, self.most_keys, pages, cache.page_shift),
            requests=self.requests,
            tokens=self.tokens,
            kv_heads=self.kv_heads,
            group=self.group,
            window=self.task.window,
            fewest=fewest,
            most=most,
        )

    def params(self, batch: Batch, partials: Partials, zeroes_padding: bool) -> PagedParams:
        query, cache, _, sinks, output, lse = self.operands
        are_fp32 = sinks is not None and sinks.dtype == torch.float32
        results = Results(
            token_rows(output),
            address_of(lse),
            address_of(sinks),
            int(are_fp32),
            int(zeroes_padding),
        )
        return PagedParams(
            token_rows(query),
            *cache.params(),
            batch,
            results,
            partials,
            self.task.scale,
            self.task.softcap,
        )
