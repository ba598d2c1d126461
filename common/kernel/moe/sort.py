"""A stable counting sort of the slots by expert, in one launch.

Each warp places one run of slots. To know where, each CTA counts all the slots by itself: the ids
are small and stay in L2, and CTAs then have no need to wait for each other.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.scan import cta_scan
from twofold.common.dsl.utils import WARP_SIZE, global_pointer, pdl_wait_and_launch
from twofold.common.kernel.moe.routing import NO_EXPERT, index_or_none
from twofold.common.kernel_base import launch_program
from twofold.common.program import Program

MAX_EXPERTS = 1024  # A thread sums each expert's counts.
_MAX_CTAS = 64
_IN_FLIGHT = 8  # ids that a thread loads before it counts any


class Sorted(NamedTuple):
    """All int32. Slots with no expert get no row, so the last rows may be unused."""

    ends: torch.Tensor  # (experts,): where each one's rows end, as `offs` of a grouped GEMM
    tokens: torch.Tensor  # (slots,): each row's token, or 0 if the row is unused
    rows: torch.Tensor  # (tokens, top-k): each slot's row, or -1


def sort_by_expert(ids: torch.Tensor, experts: int, expert_map: torch.Tensor | None) -> Sorted:
    """`ids` is (tokens, top-k) and not empty. It and the int32 `expert_map` are contiguous."""
    device, slots = ids.get_device(), ids.numel()
    result = Sorted._make(ids.new_empty(x, dtype=torch.int32) for x in (experts, slots, ids.shape))
    mapping = (0, experts) if expert_map is None else (expert_map.data_ptr(), expert_map.shape[0])
    params = ids.data_ptr(), *mapping, slots, ids.shape[1], experts, *(x.data_ptr() for x in result)
    launch_program(SortProgram(ids.dtype, expert_map is not None), device, params)
    return result


class SortParams(NamedTuple):
    ids: Int64
    expert_map: Int64
    id_count: Int32  # valid ids lie below this
    slots: Int32
    top_k: Int32
    experts: Int32
    ends: Int64
    tokens: Int64
    rows: Int64


@dataclass(frozen=True)
class SortProgram(Program):
    id_dtype: Constexpr[torch.dtype]
    mapped: Constexpr[bool]

    @cute.jit
    def __call__(self, p: SortParams, stream: CUstream) -> None:
        # Each warp adds a step to every expert's sum, so there are no more than the counting needs.
        counters = min(ceil_div(p.slots, _IN_FLIGHT), MAX_EXPERTS)
        warps = ceil_div(max(p.experts, counters), WARP_SIZE)
        run = round_up(ceil_div(p.slots, warps * _MAX_CTAS), WARP_SIZE)
        self.kernel(p, run, cute.fast_divmod_create_divisor_v2(run)).launch(
            grid=(ceil_div(p.slots, warps * run), 1, 1),
            block=(warps * WARP_SIZE, 1, 1),
            smem=4 * (WARP_SIZE + 1 + (warps + 2) * p.experts),
            max_number_threads=(MAX_EXPERTS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, p: SortParams, run: Int32, by_run: cute.FastDivmodDivisorV2) -> None:
        thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        warp, warps = thread // WARP_SIZE, threads // WARP_SIZE
        first_run = cute.arch.block_idx()[0] * warps
        start = cute.arch.get_dyn_smem(Int32)
        sTotals, sUsed = cute.make_tensor(start, WARP_SIZE), cute.make_tensor(start + WARP_SIZE, 1)
        # (expert, part): the parts are the slots before this CTA's, each warp's run, and the rest.
        sCounts = cute.make_tensor(start + WARP_SIZE + 1, cute.make_layout((p.experts, warps + 2)))
        if thread < p.experts:
            for part in cutlass.range(warps + 2):
                sCounts[thread, part] = 0
        cute.arch.sync_threads()
        pdl_wait_and_launch()

        for first in cutlass.range(thread, p.slots, _IN_FLIGHT * threads, unroll=1):
            experts = [self._expert(p, first + i * threads) for i in range(_IN_FLIGHT)]
            for i in cutlass.range_constexpr(_IN_FLIGHT):
                if experts[i] != NO_EXPERT:
                    ours = Int32((first + i * threads) // by_run) - first_run
                    count = sCounts[None, min(max(ours + 1, 0), warps + 1)].iterator + experts[i]
                    cute.arch.atomic_add(count, Int32(1), sem="relaxed", scope="cta")
        cute.arch.sync_threads()
        self._first_rows(p, sCounts, sTotals, sUsed)
        cute.arch.sync_threads()
        self._place(p, (first_run + warp) * run, run, sCounts[None, warp + 1], sUsed[0])

    @cute.jit
    def _first_rows(
        self, p: SortParams, sCounts: cute.Tensor, sTotals: cute.Tensor, sUsed: cute.Tensor
    ) -> None:
        """Turns each count into the row where those slots start, and stores the experts' ends."""
        expert, parts, total = cute.arch.thread_idx()[0], sCounts.shape[1], Int32(0)
        if expert < p.experts:
            for part in cutlass.range(parts):
                total += sCounts[expert, part]
        end = cta_scan("add", total, sTotals)
        if expert < p.experts:
            row = end - total
            for part in cutlass.range(parts):
                count = sCounts[expert, part]
                sCounts[expert, part] = row
                row += count
            if cute.arch.block_idx()[0] == 0:
                _integers(p.ends)[expert] = end
        if expert == p.experts - 1:
            sUsed[0] = end

    @cute.jit
    def _place(
        self, p: SortParams, start: Int32, run: Int32, sNext: cute.Tensor, used: Int32
    ) -> None:
        """Gives a warp's run of slots their rows. `sNext` holds each expert's next free row."""
        for first in cutlass.range(start, min(start + run, p.slots), WARP_SIZE, unroll=1):
            slot = first + cute.arch.lane_idx()
            expert, row = self._expert(p, slot), Int32(NO_EXPERT)
            alike = cute.arch.match_sync(0xFFFFFFFF, expert)
            rank = Int32(cute.arch.popc(alike & cute.arch.lanemask_lt()))
            if expert != NO_EXPERT:
                row = sNext[expert] + rank
                _integers(p.tokens)[row] = slot // p.top_k
            cute.arch.sync_warp()
            if (expert != NO_EXPERT) & (rank == 0):
                sNext[expert] = row + Int32(cute.arch.popc(alike))
            cute.arch.sync_warp()
            if slot < p.slots:
                _integers(p.rows)[slot] = row
                if slot >= used:
                    _integers(p.tokens)[slot] = 0

    @cute.jit
    def _expert(self, p: SortParams, slot: Int32) -> Int32:
        ids = cute.make_tensor(global_pointer(self.id_dtype, p.ids), p.slots)
        expert = index_or_none(ids[min(slot, p.slots - 1)], p.id_count)
        if const_expr(self.mapped):
            if expert != NO_EXPERT:
                expert = index_or_none(_integers(p.expert_map)[expert], p.experts)
        return expert if slot < p.slots else Int32(NO_EXPERT)


def _integers(address: Int64) -> cute.Tensor:
    return cute.make_tensor(global_pointer(torch.int32, address), 2**31 - 1)
