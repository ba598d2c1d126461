"""`compare`: checks a function against a reference, and tells rounding from a bug."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from twofold.common.memory import extent
from twofold.measure.checks import require_callables, require_count
from twofold.measure.order_shuffles import Shuffle
from twofold.measure.verdict import (
    BAND_WIDTHS,
    Tolerance,
    Verdict,
    judge,
    largest_change,
    outputs_of,
)

Function = Callable[..., Any]
_ALIGNMENT = 64  # elements; a copy starts as far past such a boundary as its original


def compare(
    ref: Function,
    cand: Function,
    gen: Callable[[int], Sequence[Any]],
    trials: int = 5,
    max_ulp: int = 4,
    atol: float | None = None,
    rtol: float | None = None,
    order_shuffle: Shuffle | None = None,
    order_trials: int = 4,
) -> dict[str, Any]:
    """Holds `cand` against `ref` on the arguments `gen(0)`, `gen(1)`...

    An element passes if it is within `max_ulp` steps; or within atol + rtol * |reference|; or
    within 4 times the most that `order_shuffle(args, i)` moves any element of the reference.
    """
    require_callables(ref=ref, cand=cand, gen=gen)
    if order_shuffle is not None:
        require_callables(order_shuffle=order_shuffle)
    require_count("trials", trials, 1)
    require_count("order_trials", order_trials, 0 if order_shuffle is None else 1)
    tolerance = Tolerance(max_ulp, atol, rtol)

    def trial(number: int) -> Verdict:
        args = outputs_of(gen(number))
        expected, got = both_results(ref, cand, args)
        bands = [0.0] * len(expected)
        for i in range(order_trials * number, order_trials * (number + 1)):
            if order_shuffle is not None:
                changes = map(largest_change, expected, _call(ref, order_shuffle(_copy(args), i)))
                bands = list(map(max, bands, changes))
        return judge(expected, got, tolerance, bands)

    verdicts = [trial(number) for number in range(trials)]
    worst = max(verdicts, key=lambda each: (each.failed, each.fault is not None, each.max_ulp))
    histogram = sum((verdict.histogram for verdict in verdicts), Counter[int]())
    criterion = str(tolerance)
    if order_shuffle is not None:
        criterion += f", or within {BAND_WIDTHS} x the reference's own change with the order"
    return {
        "pass": not worst.failed,
        "criterion": worst.fault or criterion,
        "max_abs": max(verdict.max_abs for verdict in verdicts),
        "ulp_hist_log2": [histogram[length] for length in range(max(histogram, default=0) + 1)],
        "worst_trial": {
            "trial": verdicts.index(worst),
            "max_ulp": worst.max_ulp,
            "first_divergent_index": worst.first,
            "output": worst.output,
        },
    }


def both_results(ref: Function, cand: Function, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The outputs of `ref` and of `cand`, each from its own copy of `args`."""
    # The candidate goes first, so that it cannot inherit right values from freed memory. Its
    # outputs are copied, since both may write to one buffer.
    got = [x.clone() if isinstance(x, torch.Tensor) else x for x in _call(cand, _copy(args))]
    return _call(ref, _copy(args)), got


def _call(function: Function, args: Sequence[Any]) -> list[Any]:
    return outputs_of(function(*args))


def _copy(x: Any) -> Any:
    """A deep copy whose tensors keep their strides and alignment."""
    if type(x) in (tuple, list):
        return type(x)(map(_copy, x))
    if type(x) is dict:
        return {key: _copy(value) for key, value in x.items()}
    if not isinstance(x, torch.Tensor):
        return x
    before = int(x.storage_offset()) % _ALIGNMENT
    span = before + extent(x) // x.itemsize
    storage = x.detach().as_strided((span,), (1,), x.storage_offset() - before).clone()
    return storage.as_strided(x.shape, x.stride(), before).requires_grad_(x.requires_grad)
