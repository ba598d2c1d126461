"""The forward pass of a cross-entropy loss on Hopper: the softmax GEMM, and then its refinement.

python hopper/kernel/cross_entropy/block_softmax_fp8.py --mnk 8192,65536,4096 --iterations 10
"""

import argparse
import copy
import math
import sys
from dataclasses import replace
from pathlib import Path

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common import reference
from twofold.common.arith import ceil_div
from twofold.common.bench import timing
from twofold.common.device import HOPPER
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import Extras, Operands, Problem, Strides, Variant, check_sizes
from twofold.common.harness import Script, Trial, integers, require_integers, require_number
from twofold.common.memory import aligned_copy
from twofold.hopper.kernel.cross_entropy.epilogue import Logits
from twofold.hopper.kernel.cross_entropy.kernel import (
    HopperSoftmaxGemm,
    Refine,
    RefineTask,
    block_softmax_reference,
    refine_reference,
    softmax_variant,
)

_TRIAL = Trial(tolerance=0.02)
_SPREAD = 3.0  # the logits' standard deviation, at which a few hold most of a row's mass


def run(mnk: tuple[int, int, int], softcap: float | None = None, trial: Trial = _TRIAL) -> float:
    """Checks both kernels on M tokens and N entries, and returns their microseconds together.

    The tolerance is that of a log-sum-exp.
    """
    m, n, k = require_integers("mnk", mnk, 3)
    check_sizes(m, n, k, 1)
    if softcap is not None and require_number("softcap", softcap) <= 0:
        raise ValueError(f"softcap must be above 0; got {softcap}")
    variant, blocks = softmax_variant(Variant(), softcap), ceil_div(n, SCALE_BLOCK)
    padded = Strides.packed(m, blocks * SCALE_BLOCK, E4M3)
    problem = replace(Problem.packed(m, n, k, 1, variant), d=padded)
    gemm, refine = HopperSoftmaxGemm(), Refine()

    def random_case() -> tuple[Operands, Extras, RefineTask]:
        rng, scale = torch.Generator("cuda").manual_seed(0), _SPREAD / math.sqrt(k)
        x, w = (torch.randn(rows, k, generator=rng, device="cuda") for rows in (m, n))
        target = torch.randint(n, (m, 1), generator=rng, device="cuda", dtype=torch.int32)
        softmax = x.new_zeros(m, blocks * SCALE_BLOCK, dtype=E4M3)
        lse, earlier = x.new_empty(blocks, m).mT, x.new_full((m,), -math.inf)
        a, b = aligned_copy(x.to(E4M3)), aligned_copy(w.to(E4M3))
        floats = x.bfloat16(), (w * scale).bfloat16()
        task = RefineTask(*floats, softmax, lse, earlier, x.new_empty(m), softcap)
        extras = Extras((x.new_zeros(m, 1), target), scale_d=lse[None])
        return Operands(a, b.mT, softmax[:, :n], 1.0, scale), extras, task

    def check(tolerance: float) -> None:
        operands, extras, task = random_case()
        gemm(problem, operands, extras)
        product = operands.a.float() @ operands.b.float() * operands.scale_b
        logits = Logits(softcap).reference(product, *extras.op_inputs)
        _compare(task, *block_softmax_reference(logits, extras.op_inputs[1]), tolerance)
        exact = copy.deepcopy(task)
        refine(task)
        refine_reference(exact)
        _compare(task, exact.softmax, exact.lse, tolerance)
        reference.assert_close(task.total, exact.total, tolerance, rtol=0)

    def make_call() -> timing.Call:
        operands, extras, task = random_case()

        def call() -> None:
            gemm(problem, operands, extras)
            refine(task)

        return call

    def build() -> None:
        gemm.compile(HOPPER, problem)
        refine.compile(HOPPER, softcap)

    return trial.run(HOPPER, build, check, make_call)


def _compare(task: RefineTask, softmax: torch.Tensor, lse: torch.Tensor, tolerance: float) -> None:
    reference.assert_close(task.lse, lse, tolerance, rtol=0)
    # One step of E4M3, among its subnormals and above them.
    reference.assert_close(task.softmax, softmax.float(), 2**-9, rtol=2**-3)


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    us = run(flags.mnk, flags.softcap, trial)
    if trial.iterations:
        tflops = 2 * math.prod(flags.mnk) / us / 1e6
        print(f"time:    {us:.1f} us (median of single launches), {tflops:.1f} TFLOPS")


if __name__ == "__main__":
    script = Script(__doc__, tolerance=_TRIAL.tolerance)
    script.add_argument("--mnk", type=integers, default=(2048, 65536, 4096))
    script.add_argument("--softcap", type=float)
    script.main(_main)
