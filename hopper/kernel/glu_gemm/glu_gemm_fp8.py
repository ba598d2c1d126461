"""A training MLP's GEMMs on Hopper, with the gate or its gradient, and the casts, in the epilogue.

python hopper/kernel/glu_gemm/glu_gemm_fp8.py --mnk 8192,12288,4096 --backward --iterations 10
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common import reference
from twofold.common.arith import ceil_div
from twofold.common.device import HOPPER
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import check_sizes
from twofold.common.gemm.scales import spread
from twofold.common.harness import (
    Script,
    Trial,
    integers,
    require_choice,
    require_integer,
    require_integers,
)
from twofold.common.kernel.quantize.prologues import SIGMOID_GATES
from twofold.common.kernel.quantize.transposing import empty_data
from twofold.hopper.kernel.glu_gemm.kernel import GluGemm, GluInputs, GluTask, glu_reference

Tensor = torch.Tensor

_TRIAL = Trial(tolerance=0.002)


def run(
    mnk: tuple[int, int, int],
    backward: bool = False,
    experts: int = 0,
    activation: str = "silu",
    trial: Trial = _TRIAL,
) -> float:
    """Checks every output for M rows and an inner width of N, and returns microseconds a launch.

    With `experts`, the rows are gathered, weighted and cut into random groups. The tolerance is a
    share of the largest value, beyond FP8's rounding.
    """
    m, n, k = require_integers("mnk", mnk, 3)
    check_sizes(m, 2 * n, k, 1)
    require_integer("experts", experts, least=0)
    require_choice("activation", activation, SIGMOID_GATES)
    if n % SCALE_BLOCK:
        raise ValueError(f"N must be a multiple of {SCALE_BLOCK}; got {n}")
    kernel = GluGemm()

    def task(device: str = "cuda") -> GluTask:
        inputs = random_inputs((m, n, k), backward, experts, device)
        return GluTask.allocate(inputs._replace(activation=activation), True, True)

    def check(tolerance: float) -> None:
        kernel(found := task())
        compare(found, tolerance)

    def build() -> None:
        kernel.compile(HOPPER, task("meta").problem)

    return trial.run(HOPPER, build, check, lambda: partial(kernel, task()))


def random_inputs(
    mnk: tuple[int, int, int], backward: bool, experts: int, device: str
) -> GluInputs:
    """With products near 1. Groups leave the last rows out."""
    (m, n, k), lead = mnk, [experts] * bool(experts)
    rng = None if device == "meta" else torch.Generator(device).manual_seed(0)
    options: Any = {"device": device, "generator": rng}

    def operand(*shape: int, band: int) -> tuple[Tensor, Tensor]:
        data = torch.randn(shape, **options)
        blocks = *shape[:-2], ceil_div(shape[-2], band), ceil_div(k, SCALE_BLOCK)
        scale = (0.5 + torch.rand(blocks, **options)) * k**-0.25
        return empty_data(data, shape, E4M3).copy_(data), scale

    of_b = operand(*lead, n if backward else 2 * n, k, band=SCALE_BLOCK)
    saved = torch.randn(m, 2 * n, **options).bfloat16() if backward else None
    inputs = GluInputs(*operand(m, k, band=1), *of_b, "silu", saved)
    if not experts:
        return inputs
    offs = torch.randint(m + 1, lead, **options, dtype=torch.int32).sort().values
    sizes = offs.diff(prepend=offs.new_zeros(1))
    return inputs._replace(
        offs=offs,
        offs_t=(sizes + -sizes % SCALE_BLOCK).cumsum(0, dtype=torch.int32),
        a_index=torch.randint(m, (m,), **options, dtype=torch.int32),
        row_weights=torch.rand(m, 1, **options),
    )


def compare(task: GluTask, tolerance: float) -> None:
    """Raises an AssertionError unless a launch's outputs match the reference."""
    exact, others = glu_reference(task.inputs), task.others
    result = exact.pop("result").float()
    _compare_cast(task.data[: len(result)], task.scale[: len(result)], result, tolerance)
    if "data_t" in others:
        if task.inputs.offs is not None:
            groups = result.tensor_split(task.inputs.offs.tolist())
            paddings = (x.new_zeros(-len(x) % SCALE_BLOCK, x.shape[1]) for x in groups)
            result = torch.cat([x for pair in zip(groups, paddings, strict=True) for x in pair])
        scale = others["scale_t"][:, : ceil_div(len(result), SCALE_BLOCK)]
        _compare_cast(others["data_t"][:, : len(result)], scale, result.T, tolerance)
    for name in exact.keys() & others.keys():
        x = exact[name].float()
        reference.assert_close(others[name][: len(x)], x, tolerance * float(x.abs().max()), 2**-7)


def _compare_cast(data: Tensor, scale: Tensor, exact: Tensor, tolerance: float) -> None:
    largest = torch.finfo(E4M3).max
    expected = reference.amax(exact, "1x128") / largest
    reference.assert_close(scale, expected, tolerance * float(expected.max()), rtol=2**-6)
    found = data.float() * spread(scale, data.shape)
    reference.assert_close(found, exact, tolerance * float(exact.abs().max()), rtol=2**-4 + 2**-7)


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    us = run(flags.mnk, flags.backward, flags.experts, flags.activation, trial)
    if trial.iterations:
        print(f"time:    {us:.1f} us (median of single launches)")


if __name__ == "__main__":
    script = Script(__doc__, tolerance=_TRIAL.tolerance)
    script.add_argument("--mnk", type=integers, default=(4096, 12288, 4096))
    script.add_argument("--backward", action="store_true")
    script.add_argument("--experts", type=int, default=0)
    script.add_argument("--activation", choices=SIGMOID_GATES, default="silu")
    script.main(_main)
