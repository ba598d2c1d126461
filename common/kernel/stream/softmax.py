"""Softmax or log-softmax along one dimension. The kernels are in held.py and passes.py.

python common/kernel/stream/softmax.py --shape 4096,131072 --log --iterations 20
"""

import sys
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.harness import Trial
from twofold.common.kernel.stream.task import Task, around
from twofold.common.kernel.stream.trial import (
    TRIAL,
    Case,
    Shape,
    report,
    require_input,
    stream_script,
)


def run(
    shape: Shape, dtype: torch.dtype, dim: int = -1, log: bool = False, trial: Trial = TRIAL
) -> float:
    """Checks the kernel against torch in float64, and returns microseconds a launch."""
    shape, name = require_input(shape, dtype), "log_softmax" if log else "softmax"
    task = Task(name, dtype, *around(shape, dim))
    return Case.of(task, [shape] * 2, partial(getattr(torch, name), dim=dim)).run(trial)


if __name__ == "__main__":
    script = stream_script(__doc__, (1024, 131072))
    script.add_argument("--dim", type=int, default=-1)
    script.add_argument("--log", action="store_true")
    script.main(lambda flags, trial: report(run, flags, trial, flags.dim, flags.log))
