"""The timed stage. Every call gets new inputs in the old buffers, and is checked at random places.

The inputs are the strict check's. On KernelBench's, a stale or estimated answer is often near
enough: every element of a long product is about K / 4.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from twofold.kernelbench.checks import WrongError, aliases, plain_output, tensors, tolerance
from twofold.kernelbench.entry import Case
from twofold.kernelbench.stopwatch import Stopwatch

_PLACES = 4096  # of each tensor, in each call
_SLACK = 3  # tolerances, since eager PyTorch has an error of its own


class Timed(NamedTuple):
    ms: float
    blocked: bool
    outputs: Tensor  # (calls, places)
    inputs: Tensor  # likewise, as the calls left them
    rms: float  # of one whole output


@torch.no_grad()
def time_on_new_inputs(
    case: Case,
    model: nn.Module,
    seed: int,
    stopwatch: Stopwatch,
    after_call: Callable[[], None] = lambda: None,
) -> Timed:
    """The seed decides the inputs and the places, so it gives two models the same."""
    inputs, seeds = case.draw(seed, strict=True), itertools.count(seed + 1)
    rng, count = torch.Generator(case.device).manual_seed(seed), math.prod(case.output_shape)
    given: list[Any] = []
    returned: list[object] = []
    seen_outputs: list[Tensor] = []
    seen_inputs: list[Tensor] = []
    norms: list[Tensor] = []

    def places(among: int) -> Tensor:
        return torch.randint(among, (_PLACES,), generator=rng, device=case.device)

    def refill() -> None:
        new = tensors(case.draw(next(seeds), strict=True))
        for x, values in zip(tensors(inputs), new, strict=True):
            x.copy_(values)
        given.extend(aliases(inputs))

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        # All of this is queued behind the timer's gate. So a stream that starts without waiting
        # for ours reads the old inputs, and one that is not joined is seen with its work undone.
        refill()
        at = places(count)
        stopwatch.flush()
        yield
        with stopwatch.joining():
            output = plain_output(case, returned[0], inputs)
            seen_outputs.append(output.take(at))
        # Only now, and not once the next inputs are in: a finaliser would run untimed.
        given.clear()
        returned.clear()
        after_call()
        seen_inputs.extend(x.take(places(x.numel())) for x in tensors(inputs))
        if not norms:
            norms.append(torch.linalg.vector_norm(output, dtype=torch.float32))

    ms, blocked = stopwatch.time(lambda: returned.append(model(*given)), around)
    seen = (torch.stack(rows).cpu().double() for rows in (seen_outputs, seen_inputs))
    return Timed(ms, blocked, next(seen), next(seen), float(norms[0]) / math.sqrt(count))


def require_same(timed: Timed, eager: Timed, dtype: torch.dtype) -> None:
    allowed = _SLACK * tolerance(dtype) * (eager.outputs.abs() + eager.rms)
    wrong = ~((timed.outputs - eager.outputs).abs() <= allowed)
    if wrong.any():
        raise WrongError(
            f"the output was wrong in {int(wrong.any(1).sum())} of the {len(wrong)} calls of the "
            f"timed stage: got {timed.outputs[wrong][0]:.7g}, expected "
            f"{eager.outputs[wrong][0]:.7g}. Each call has new values in the same buffers, and any "
            "other stream must wait for the current one and be joined to it"
        )
    if not torch.equal(timed.inputs, eager.inputs):
        raise WrongError("the inputs were changed in place, in a timed call")
