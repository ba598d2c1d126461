"""A plan for an MoE layer, and the two GEMMs that follow from it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from twofold.common.dtypes import E4M3
from twofold.common.formats import Format, Granularity
from twofold.common.gemm.problem import Variant
from twofold.common.kernel.moe.problem import MoeProblem
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.parts import Parts
from twofold.hopper.kernel.moe.parts import (
    ExpertL2Policy,
    Int64SlotTileScheduler,
    PrefetchingL2Policy,
    SlotTileScheduler,
    SortedTileScheduler,
)


class Step(NamedTuple):
    """One GEMM of a plan, as `fit` takes it."""

    config: Config
    variant: Variant
    parts: Parts


@dataclass(frozen=True)
class MoePlan:
    up: Config
    down: Config
    sorts: bool = True  # or else each slot has tiles of its own
    quantizes: bool = True  # whether the first GEMM does, or else a pass of its own
    gathers: bool = True  # whether it gathers sorted rows itself, or else a pass copies them

    def __str__(self) -> str:
        order = "not sorted" if not self.sorts else "gathered" if self.gathers else "dispatched"
        return f"{order}; up {self.up}{', quantising' * self.quantizes}; down {self.down}"

    def up_step(self, p: MoeProblem) -> Step:
        variant = replace(p.up.variant, gather_a=self.sorts and self.gathers)
        if self.quantizes:
            if not can_quantize(p):
                raise ValueError(f"a GEMM cannot find {p.down.granularity!r} scales of its result")
            variant = replace(variant, d=Format(E4M3, p.down.granularity))
        return self._step(self.up, variant, p)

    def down_step(self, p: MoeProblem) -> Step:
        return self._step(self.down, p.down.variant, p)

    def _step(self, config: Config, variant: Variant, p: MoeProblem) -> Step:
        if p.mapped and not self.sorts:
            raise ValueError("only the sort reads an expert map")
        unsorted = Int64SlotTileScheduler if p.id_dtype == torch.int64 else SlotTileScheduler
        parts = Parts.of(variant)._replace(
            scheduler=SortedTileScheduler if self.sorts else unsorted,
            l2_policy=PrefetchingL2Policy if self.sorts else ExpertL2Policy,
        )
        return Step(config, variant, parts)


def can_quantize(p: MoeProblem) -> bool:
    """Whether a tile of the first GEMM sees all that the second one's input scales depend on.

    With a packed weight it does, but no one warp does.
    """
    return p.down.static or (
        p.down.granularity == Granularity.ROW_BLOCK and not p.up.variant.packed
    )
