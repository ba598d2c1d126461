"""From a grouped problem to a plan. The host knows only the groups' average size."""

import functools
import math

from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import bucketed
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.dense_gemm.heuristic import fitting
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.traits import KernelTraits

# Each with the average size from which it is the best. Uneven routing makes the large groups about
# three times the average, and a tile that holds a whole group reads its weights once.
_LADDER = (
    (0, Config((64, 64), ctas_per_sm=2)),
    (40, Config((128, 128))),
    (96, Config((128, 256), (1, 2))),
)
_OTHERS = Config((32, 128)), Config((64, 128)), Config((128, 128), (1, 2)), Config((128, 256))


def choose(p: Problem, card: DeviceInfo) -> Plan:
    """The largest tile that suits the groups, and still makes two waves."""
    p = bucketed(p)
    rows = p.m // p.groups if p.offsets else p.m
    chosen, *larger = (traits.config for traits in menu(p.variant))
    for least, config in _LADDER:
        ctas = p.groups * math.prod(config.grid(max(rows, 1), p.n)) * config.ctas
        if config in larger and rows >= least and ctas >= 2 * card.sms:
            chosen = config
    return Plan(chosen)


def contenders(p: Problem, card: DeviceInfo) -> list[Plan]:
    return [Plan(each.config) for each in menu(p.variant) + fitting(_OTHERS, p.variant)]


@functools.cache
def menu(variant: Variant) -> tuple[KernelTraits, ...]:
    return fitting((config for _, config in _LADDER), variant)
