"""The reductions that an epilogue op may ask for along the rows of D. A NaN always wins."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from cutlass import Float32, cute

from twofold.common.dsl.amax import nan_max
from twofold.common.dsl.math import choose, exp


class RowReduction(NamedTuple):
    of: Callable[[Sequence[Float32]], Float32]  # in the DSL; its results can be reduced again
    identity: float
    reference: Callable[[torch.Tensor, int], torch.Tensor]  # in torch, along a dimension


_sum, _max = (functools.partial(functools.reduce, step) for step in (operator.add, nan_max))


def _logsumexp(values: Sequence[Float32]) -> Float32:
    largest = _max(values)
    shift = choose(cute.math.absf(largest) < math.inf, largest, 0.0)  # or inf - inf would be NaN
    return shift + cute.math.log(_sum([exp(x - shift) for x in values]), fastmath=True)


ROW_REDUCTIONS = {
    "sum": RowReduction(_sum, 0.0, torch.sum),
    "max": RowReduction(_max, -math.inf, torch.amax),
    "logsumexp": RowReduction(_logsumexp, -math.inf, torch.logsumexp),
}
