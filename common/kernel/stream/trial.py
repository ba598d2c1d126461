"""What the entry points of these kernels share."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from twofold.common.device import HOPPER
from twofold.common.dtypes import FLOATS, require_dtype
from twofold.common.gemm.random_inputs import generator
from twofold.common.harness import Script, Trial, integers, require_integer
from twofold.common.kernel.stream.reduction import Reduction
from twofold.common.kernel.stream.task import Operands, Task
from twofold.common.reference import assert_close

Shape = tuple[int, ...]

TRIAL = Trial(tolerance=1e-5)
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


def require_input(shape: Sequence[int], dtype: torch.dtype, least: int = 1) -> Shape:
    require_dtype("dtype", dtype, FLOATS)
    if not isinstance(shape, tuple | list) or len(shape) < least:
        raise ValueError(f"shape must have {least} or more sizes; got {shape!r}")
    return tuple(require_integer("each size of shape", size) for size in shape)


@dataclass(frozen=True)
class Case:
    """A kernel beside its definition."""

    dtype: torch.dtype
    shapes: Sequence[Shape]  # of the inputs, and then of the output
    definition: Callable[..., torch.Tensor]  # takes the inputs in float64
    compile: Callable[[int], None]
    launch: Callable[..., None]  # takes the inputs and the output

    @staticmethod
    def of(task: Task, shapes: Sequence[Shape], definition: Callable[..., torch.Tensor]) -> "Case":
        kernel = Reduction()

        def launch(x: torch.Tensor, *rest: torch.Tensor) -> None:
            kernel(task, Operands(x, rest[-1], *rest[:-1]))

        return Case(task.dtype, shapes, definition, partial(kernel.compile, task=task), launch)

    def run(self, trial: Trial) -> float:
        """Microseconds a launch, after a check on Gaussian data."""
        build = partial(self.compile, HOPPER)
        return trial.run(HOPPER, build, self._check, lambda: partial(self.launch, *self._tensors()))

    def _tensors(self) -> list[torch.Tensor]:
        rng = generator()
        tensors = [torch.empty(shape, dtype=self.dtype, device="cuda") for shape in self.shapes]
        return [x.normal_(std=3, generator=rng) for x in tensors]

    def _check(self, tolerance: float) -> None:
        """Beyond the output's rounding, the error may be tolerance x (|exact| + its RMS)."""
        *inputs, y = self._tensors()
        self.launch(*inputs, y.fill_(torch.nan))
        exact, kind = self.definition(*(x.double() for x in inputs)), torch.finfo(self.dtype)
        atol = tolerance * float(exact.square().mean().sqrt()) + kind.eps * kind.tiny
        assert_close(y, exact, atol=atol, rtol=tolerance + kind.eps)


def stream_script(
    description: str | None, shape: Shape, tolerance: float = TRIAL.tolerance
) -> Script:
    script = Script(description, tolerance)
    script.add_argument("--shape", type=integers, default=shape)
    script.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    return script


def report(run: Callable[..., float], flags: argparse.Namespace, trial: Trial, *rest: Any) -> None:
    us = run(flags.shape, _DTYPES[flags.dtype], *rest, trial=trial)
    print(
        f"{flags.shape} in {flags.dtype}: " + (f"{us:.1f} us" if trial.iterations else "not timed")
    )
