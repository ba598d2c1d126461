"""The norms, of x (N, C, ...). The kernels are in held.py and passes.py.

"layer" covers all but the first dimension. It, "group", "instance" and "batch" have a weight and a
bias. "rms", "l2" and "mean_abs" divide by that norm along `dim`, or of the whole tensor.

    python common/kernel/stream/norms.py --norm group --shape 16,64,256,256 --iterations 20
"""

import sys
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.harness import Trial, require_choice, require_integer
from twofold.common.kernel.stream import task as tasks
from twofold.common.kernel.stream.trial import (
    TRIAL,
    Case,
    Shape,
    report,
    require_input,
    stream_script,
)

_NAMES = ("layer", "group", "instance", "batch", *tasks.NORMS)
_EPS = 1e-5


def run(
    shape: Shape,
    dtype: torch.dtype,
    norm: str = "layer",
    groups: int = 8,
    dim: int | None = None,
    trial: Trial = TRIAL,
) -> float:
    """Checks the kernel against torch in float64, and returns microseconds a launch."""
    require_choice("norm", norm, _NAMES)
    if norm in tasks.NORMS:
        return _division(require_input(shape, dtype), dtype, norm, dim).run(trial)
    return _affine(require_input(shape, dtype, least=2), dtype, norm, groups).run(trial)


def _division(shape: Shape, dtype: torch.dtype, norm: str, dim: int | None) -> Case:
    def definition(x: torch.Tensor) -> torch.Tensor:
        if norm == "mean_abs":
            return x / x.abs().mean(dim, keepdim=True)
        total = torch.mean if norm == "rms" else torch.sum
        return x / total(x * x, dim, keepdim=True).sqrt()

    return Case.of(tasks.Task(norm, dtype, *tasks.around(shape, dim)), [shape] * 2, definition)


def _affine(shape: Shape, dtype: torch.dtype, norm: str, groups: int) -> Case:
    groups = shape[1] if norm == "instance" else require_integer("groups", groups)

    def definition(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        if norm == "layer":
            return torch.layer_norm(x, shape[1:], weight, bias, _EPS)
        if norm == "batch":
            return torch.batch_norm(x, weight, bias, None, None, True, 0.0, _EPS, False)
        return torch.group_norm(x, groups, weight, bias, _EPS)

    if norm == "layer":
        task, parameter = tasks.layer_norm(shape, dtype, dtype), shape[1:]
    elif norm == "batch":
        task, parameter = tasks.batch_norm(shape, dtype, dtype), shape[1:2]
    else:
        task, parameter = tasks.group_norm(shape, groups, dtype, dtype), shape[1:2]
    return Case.of(task._replace(eps=_EPS), [shape, parameter, parameter, shape], definition)


if __name__ == "__main__":
    script = stream_script(__doc__, (16, 64, 256, 256))
    script.add_argument("--norm", choices=_NAMES, default="layer")
    script.add_argument("--groups", type=int, default=8)
    script.add_argument("--dim", type=int)
    script.main(lambda flags, trial: report(run, flags, trial, flags.norm, flags.groups, flags.dim))
