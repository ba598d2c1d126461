"""An elementwise function of x. The kernel itself is in mapping.py.

python common/kernel/stream/elementwise.py --function gelu --shape 4096,65536 --iterations 20
"""

import sys
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.dsl.math import FUNCTIONS, require_function
from twofold.common.harness import Trial
from twofold.common.kernel.stream.mapping import Elementwise, MapTask
from twofold.common.kernel.stream.trial import (
    TRIAL,
    Case,
    Shape,
    report,
    require_input,
    stream_script,
)

_FACTOR = 3.14


def run(shape: Shape, dtype: torch.dtype, function: str = "relu", trial: Trial = TRIAL) -> float:
    """Checks the kernel against torch in float64, and returns microseconds a launch."""
    shape, kernel = require_input(shape, dtype), Elementwise(require_function(function))
    task, operand = MapTask(dtype, aligned=True), FUNCTIONS[function].default or _FACTOR
    definition = getattr(torch.nn.functional, function, partial(torch.mul, other=_FACTOR))
    launch = partial(kernel, task, operand=operand)
    return Case(dtype, [shape] * 2, definition, partial(kernel.compile, task=task), launch).run(
        trial
    )


if __name__ == "__main__":
    script = stream_script(__doc__, (4096, 65536))
    script.add_argument("--function", choices=FUNCTIONS, default="relu")
    script.main(lambda flags, trial: report(run, flags, trial, flags.function))
