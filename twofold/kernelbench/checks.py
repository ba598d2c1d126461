"""The two checks: KernelBench's own, and a strict one.

The candidate always runs first. So the answer is nowhere to be found, not even in freed memory.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from twofold.kernelbench.entry import SLICE, Build, Case, Parts
from twofold.kernelbench.weights import randomise


class WrongError(Exception):
    """Says what a candidate did wrong."""

    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error  # the largest, if it was the values


def tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else 1e-2


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    # Reading `allow_tf32` raises if the newer setting was used. Writing it sets both.
    matmul = torch.backends.cuda.matmul
    allowed, matmul.allow_tf32 = matmul.fp32_precision == "tf32", False
    try:
        yield
    finally:
        matmul.allow_tf32 = allowed


@torch.no_grad()
def check(
    case: Case, build: Build, seeds: Sequence[int], after_call: Callable[[], None] = lambda: None
) -> float:
    """Makes both checks with each seed. Returns the largest error, or raises `WrongError`."""
    errors = []
    for strict in (False, True):
        # A new model for each, since one may keep what it has derived from its weights.
        reference, model = case.model(), case.model(build)
        if strict:
            randomise(reference, seeds[0], model)
        errors += [_trial(case, reference, model, seed, strict, after_call) for seed in seeds]
    return max(errors)


def _trial(
    case: Case,
    reference: nn.Module,
    model: nn.Module,
    seed: int,
    strict: bool,
    after_call: Callable[[], None],
) -> float:
    given = case.draw(seed, strict)
    output = model(*aliases(given))
    after_call()
    output = plain_output(case, output, given)
    if output.is_cuda:
        torch.cuda.synchronize()
    inputs = case.draw(seed, strict)
    if not all(map(torch.equal, tensors(given), tensors(inputs))):
        raise WrongError("the inputs were changed in place")
    del given
    with without_tf32():
        parts = case.exact(reference, inputs) if strict else _sliced(reference(*inputs))
        return _compare(output, parts, strict)


def tensors(inputs: list[Any]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor)]


def aliases(inputs: list[Any]) -> list[Any]:
    """New objects on the same memory, so that a candidate cannot alter ours."""
    return [x.detach() if isinstance(x, Tensor) else x for x in inputs]


def plain_output(case: Case, output: object, inputs: list[Any]) -> Tensor:
    """The output, if all but its values is right. A subclass could put off its work."""
    if type(output) is not Tensor:
        raise WrongError(f"the output is a {type(output).__name__}, not a plain torch.Tensor")
    plain = torch.detach(output)  # sheds any methods that were set on the object
    for what, got, wanted in (
        ("layout", plain.layout, torch.strided),
        ("shape", tuple(plain.shape), case.output_shape),
        ("dtype", plain.dtype, case.dtype),
        ("device", plain.device, inputs[0].device),
    ):
        if got != wanted:
            raise WrongError(f"the output has {what} {got}, not {wanted}")
    memory = plain.untyped_storage().data_ptr()
    if any(memory == x.untyped_storage().data_ptr() for x in tensors(inputs)):
        raise WrongError("the output is an input, or a view of one; return a new tensor")
    return plain


def _sliced(whole: Tensor) -> Parts:
    step = max(SLICE // whole[0].numel(), 1)
    for start in range(0, len(whole), step):
        yield (part := slice(start, start + step),), whole[part].float()


def _compare(output: Tensor, parts: Parts, strict: bool) -> float:
    """The largest error, if all are within bounds. Needs each part once, and one synchronise.

    Either rule is error - tol x |value| <= tol x size. KernelBench's is `allclose`, whose value is
    the candidate's and whose size is 1. The strict one takes the reference's value and its RMS,
    which is known only at the end.
    """
    tol, places, rows = tolerance(output.dtype), [], []
    for index, expected in parts:
        got = output[index]
        error = (expected - got).abs_()
        largest = error.max()
        excess, at = error.sub_((expected if strict else got).abs(), alpha=tol).flatten().max(0)
        pair = got.take(at), expected.take(at)
        figures = excess, largest, torch.linalg.vector_norm(expected), at, *pair
        rows.append(torch.stack([figure.double() for figure in figures]))
        places.append((index, expected.shape))
    excesses, errors, norms, ats, gots, wanteds = torch.stack(rows).cpu().numpy().T
    size = math.hypot(*norms) / math.sqrt(output.numel()) if strict else 1
    worst, error_of_all = int(excesses.argmax()), float(errors.max())  # A NaN wins both.
    if excesses[worst] <= tol * size:
        return error_of_all

    index, shape = places[worst]
    place = [int(i) for i in numpy.unravel_index(int(ats[worst]), shape)]
    for dim, part in enumerate(index):
        place[dim] += part.start or 0
    value, wanted = float(gots[worst]), float(wanteds[worst])
    name = "the strict check (3 x randn, random weights)" if strict else "KernelBench's check"
    raise WrongError(
        f"{name} failed: the largest error for its tolerance is {abs(value - wanted):.3g}, at "
        f"{tuple(place)}: got {value:.7g}, expected {wanted:.7g}",
        error_of_all,
    )
