"""y = a v, for a (M, K). The kernel itself is in passes.py.

python common/kernel/stream/matvec.py --shape 8192,28672 --iterations 20 --use_cold_l2
"""

import sys
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.harness import Trial, require_integers
from twofold.common.kernel.stream.task import FACTOR, Task
from twofold.common.kernel.stream.trial import (
    TRIAL,
    Case,
    Shape,
    report,
    require_input,
    stream_script,
)


def run(shape: Shape, dtype: torch.dtype, trial: Trial = TRIAL) -> float:
    """Checks the kernel against torch in float64, and returns microseconds a launch."""
    m, k = require_integers("shape", require_input(shape, dtype), 2)
    task = Task("sum", dtype, m, k, weights=FACTOR)
    return Case.of(task, [(m, k), (k,), (m,)], torch.mv).run(trial)


if __name__ == "__main__":
    stream_script(__doc__, (8192, 28672)).main(partial(report, run))
