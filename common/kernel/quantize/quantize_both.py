"""Quantises a matrix in both orientations. The kernel is in transposing_program.py.

python common/kernel/quantize/quantize_both.py --shape 8192,8192 --granularity 1x128 --iterations 20
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common import reference
from twofold.common.device import HOPPER, get_sm_version
from twofold.common.dtypes import E4M3, FLOATS, require_dtype
from twofold.common.gemm.random_inputs import gaussian, generator
from twofold.common.gemm.scales import spread
from twofold.common.harness import Trial, require_choice, require_integers
from twofold.common.kernel.quantize import GRANULARITIES, empty_scale
from twofold.common.kernel.quantize.transposing import (
    Output,
    QuantizeTransposing,
    TransposingTask,
    empty_data,
)
from twofold.common.kernel.stream.trial import stream_script

_TRIAL = Trial(tolerance=0)


def run(
    shape: tuple[int, int],
    granularity: str = "1x128",
    dtype: torch.dtype = torch.bfloat16,
    trial: Trial = _TRIAL,
) -> float:
    """Checks both outputs against the definition, and returns microseconds a launch."""
    shape = require_integers("shape", shape, 2)
    require_dtype("dtype", dtype, FLOATS)
    require_choice("granularity", granularity, GRANULARITIES)
    kernel, arch = QuantizeTransposing(), get_sm_version() or HOPPER

    def task_for(x: torch.Tensor) -> TransposingTask:
        return TransposingTask(
            granularity, x, empty_output(x, granularity), empty_output(x.mT, granularity)
        )

    def random_task() -> TransposingTask:
        return task_for(gaussian((1, *shape), dtype, generator()).contiguous())

    def check(tolerance: float) -> None:
        kernel(task := random_task())
        for x, output in ((task.x, task.plain), (task.x.mT, task.transposed)):
            assert output is not None and output.scale is not None
            largest = x.new_full((), torch.finfo(E4M3).max).float()  # By a float, torch multiplies.
            scale = reference.amax(x.float(), granularity) / largest
            data = reference.saturate(x.float() / spread(scale, x.shape), E4M3)
            reference.assert_close(output.scale, scale, atol=0, rtol=0)
            reference.assert_close(output.data, data, tolerance, rtol=0)

    stand_in = task_for(torch.empty(1, *shape, dtype=dtype, device="meta"))
    build = partial(kernel.compile, arch, stand_in)
    return trial.run(arch, build, check, lambda: partial(kernel, random_task()))


def empty_output(x: torch.Tensor, granularity: str) -> Output:
    scale = empty_scale(x, granularity)
    return Output(empty_data(x, x.shape, E4M3), scale if scale.dim() else scale.view(1, 1, 1))


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    dtype = getattr(torch, flags.dtype)
    us = run(flags.shape, flags.granularity, dtype, trial)
    if trial.iterations:
        moved = flags.shape[0] * flags.shape[1] * (dtype.itemsize + 2)
        print(f"time:    {us:.1f} us (median of single launches), {moved / us / 1e3:.0f} GB/s")


if __name__ == "__main__":
    script = stream_script(__doc__, (8192, 8192), tolerance=0)
    script.add_argument("--granularity", choices=GRANULARITIES, default="1x128")
    script.main(_main)
