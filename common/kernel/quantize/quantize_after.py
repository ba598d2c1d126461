"""Quantises the result of one of prologues.py's functions in both orientations.

python common/kernel/quantize/quantize_after.py --prologue scale --shape 8192,4096 --iterations 20
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common import reference
from twofold.common.arith import ceil_div
from twofold.common.device import HOPPER, get_sm_version
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.scales import spread
from twofold.common.harness import Script, Trial, integers, require_choice, require_integers
from twofold.common.kernel.quantize import GRANULARITIES
from twofold.common.kernel.quantize.prologues import PROLOGUES, Dequantize, Glu
from twofold.common.kernel.quantize.quantize_both import empty_output
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel.quantize.transposing import QuantizeTransposing, TransposingTask

_TRIAL = Trial(tolerance=0.005)


def run(
    shape: tuple[int, int],
    prologue: str = "scale",
    granularity: str = "1x128",
    trial: Trial = _TRIAL,
) -> float:
    """Checks both outputs for an x of that shape, and returns microseconds a launch.

    The tolerance is that of the relative error, against the same cast of the exact result.
    """
    shape = require_integers("shape", shape, 2)
    require_choice("prologue", prologue, PROLOGUES)
    require_choice("granularity", granularity, GRANULARITIES)
    if isinstance(PROLOGUES[prologue], Glu) and shape[1] % (2 * VECTOR):
        raise ValueError(f"with a gate, the width must be a multiple of {2 * VECTOR}; got {shape}")
    kernel, arch = QuantizeTransposing(), get_sm_version() or HOPPER
    task_on = partial(random_task, shape, prologue, granularity)

    def check(tolerance: float) -> None:
        kernel(task := task_on("cuda"))
        compare(task, tolerance)

    build = partial(kernel.compile, arch, task_on("meta"))
    return trial.run(arch, build, check, lambda: partial(kernel, task_on("cuda")))


def random_task(
    shape: tuple[int, int], name: str, granularity: str, device: str
) -> TransposingTask:
    (rows, width), prologue = shape, PROLOGUES[name]
    rng = None if device == "meta" else torch.Generator(device).manual_seed(0)
    gaussian = partial(torch.randn, device=device, generator=rng)
    x, inputs = 2 * gaussian(shape).bfloat16(), []
    if isinstance(prologue, Dequantize):
        x, scale = (
            (50 * x.abs()).clamp(max=448).to(E4M3),
            gaussian(rows, ceil_div(width, SCALE_BLOCK)).abs(),
        )
        inputs = [scale, *[scale, scale.new_full((1, 1), 0.2)] * ("capped" in name)]
    elif name == "center":
        x, inputs = x + 5, [gaussian(1, width) + 5]
    elif name == "scale":
        inputs = [gaussian(rows, 1), gaussian(1, width)]
    elif "backward" in name:
        inputs = [gaussian(rows, width // 2).bfloat16()]
    like = x.new_empty(1, rows, prologue.width(width))
    outputs = empty_output(like, granularity), empty_output(like.mT, granularity)
    return TransposingTask(granularity, x[None], *outputs, prologue=prologue, inputs=tuple(inputs))


def compare(task: TransposingTask, tolerance: float) -> None:
    """Raises an AssertionError unless a launch's outputs match the reference."""
    assert task.prologue is not None
    operands = (each.float() for each in (task.x[0], *task.inputs))
    exact = task.prologue.reference(*operands).bfloat16().float()[None]
    for x, output in ((exact, task.plain), (exact.mT, task.transposed)):
        assert output is not None and output.scale is not None
        scale = reference.amax(x, task.granularity) / torch.finfo(E4M3).max
        reference.assert_close(output.scale, scale.expand_as(output.scale), atol=1e-7, rtol=0.01)
        scale = spread(scale.clamp(min=torch.finfo().tiny), x.shape)
        expected = reference.saturate(x / scale, E4M3).double() * scale
        found = output.data.float() * spread(output.scale, x.shape)
        if not (error := reference.relative_error(found, expected)) <= tolerance:
            raise AssertionError(f"the relative error is {error:.1e}, over {tolerance}")


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    us = run(flags.shape, flags.prologue, flags.granularity, trial)
    if trial.iterations:
        print(f"time:    {us:.1f} us (median of single launches)")


if __name__ == "__main__":
    script = Script(__doc__, tolerance=_TRIAL.tolerance)
    script.add_argument("--shape", type=integers, default=(8192, 8192))
    script.add_argument("--prologue", choices=PROLOGUES, default="scale")
    script.add_argument("--granularity", choices=GRANULARITIES, default="1x128")
    script.main(_main)
