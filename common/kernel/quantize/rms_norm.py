"""RMSNorm of x (M, K), quantised in the same pass. The kernel is in rms_norm_program.py.

python common/kernel/quantize/rms_norm.py --shape 8192,4096 --granularity 1x128 --residual
"""

import sys
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.device import HOPPER, get_sm_version
from twofold.common.dtypes import E4M3
from twofold.common.gemm.random_inputs import generator
from twofold.common.gemm.scales import spread
from twofold.common.harness import Trial, require_choice, require_integers
from twofold.common.kernel.quantize import empty_scale
from twofold.common.kernel.quantize.rms_norm_program import NormOperands, NormTask, RmsNormQuantize
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel.stream.trial import TRIAL, Shape, report, require_input, stream_script
from twofold.common.reference import assert_close

_GRANULARITIES = "row", "1x128"
_EPS = 1e-6


def run(
    shape: Shape,
    dtype: torch.dtype,
    granularity: str = "row",
    residual: bool = False,
    trial: Trial = TRIAL,
) -> float:
    """Checks the kernel against torch in float64, and returns microseconds a launch."""
    rows, width = require_integers("shape", require_input(shape, dtype), 2)
    require_choice("granularity", granularity, _GRANULARITIES)
    aligned = width % VECTOR == 0
    task = NormTask(granularity, dtype, dtype, E4M3, bool(residual), aligned, 0.0, width, _EPS)
    kernel, arch = RmsNormQuantize(), get_sm_version() or HOPPER
    return trial.run(
        arch,
        build=partial(kernel.compile, arch, task),
        check=partial(_check, kernel, task, rows),
        make_call=lambda: partial(kernel, task, _operands(task, rows)),
    )


def _operands(task: NormTask, rows: int) -> NormOperands:
    rng = generator()
    x, residual, total = (
        torch.randn(rows, task.width, dtype=task.x_dtype, device="cuda", generator=rng)
        for _ in range(3)
    )
    data, scale = torch.empty_like(x, dtype=E4M3), empty_scale(x, str(task.granularity))
    operands = NormOperands(x, residual, total[0].clone(), total, data, scale)
    return operands if task.has_residual else operands._replace(residual=None, total=None)


def _check(kernel: RmsNormQuantize, task: NormTask, rows: int, tolerance: float) -> None:
    """Beyond rounding to x's type and to FP8, the relative error may be `tolerance`."""
    x, residual, weight, total, data, scale = operands = _operands(task, rows)
    kernel(task, operands)
    if residual is not None and total is not None:
        x = x + residual
        assert_close(total, x, atol=0, rtol=0)
    exact = torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), _EPS)
    assert scale is not None
    fp8 = torch.finfo(E4M3)
    rtol = fp8.eps / 2 + torch.finfo(x.dtype).eps + tolerance
    assert_close(data.double(), exact / spread(scale, x.shape), fp8.tiny * fp8.eps, rtol)


if __name__ == "__main__":
    script = stream_script(__doc__, (8192, 4096))
    script.add_argument("--granularity", choices=_GRANULARITIES, default="row")
    script.add_argument("--residual", action="store_true")
    script.main(lambda flags, trial: report(run, flags, trial, flags.granularity, flags.residual))
