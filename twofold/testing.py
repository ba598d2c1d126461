"""Checks of what the compiler made of a kernel, for your own tests. None needs a GPU."""

import inspect
from collections.abc import Iterable
from typing import Any

from twofold.blackwell.kernel.dense_gemm.kernel import BlackwellGemm
from twofold.common.device import CARDS, HOPPER
from twofold.common.inspection import inspect_program
from twofold.common.program import Program
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import EpilogueOp
from twofold.ops.gemm.dense import Arguments, describe
from twofold.ops.gemm.epilogue import name_of
from twofold.ops.scaled_mm import scaled_mm

__all__ = ["assert_compiles_cleanly", "scaled_mm_program"]


def assert_compiles_cleanly(
    program: Program, arch: int = HOPPER, instructions: Iterable[str] = ()
) -> str:
    """Compiles `program` afresh, and returns its SASS.

    Raises an AssertionError for register spills, wgmmas that ptxas serialised or had to repair,
    shuffles in a diverged warp, and any of `instructions` (such as "QGMMA") that is missing.
    """
    if not isinstance(program, Program):
        raise TypeError(f"program must be a Program; got {type(program).__name__}")
    found = inspect_program(program, arch)
    sass = found.sass()
    wanted = [instructions] if isinstance(instructions, str) else instructions
    faults = [f"its SASS has no {name}" for name in wanted if name not in sass]
    faults += [f"ptxas warns {warning}" for warning in found.warnings]
    if found.local_bytes:
        faults.append(f"it keeps {found.local_bytes} bytes a thread in local memory")
    if "BRA.DIV" in sass:
        faults.append("it may shuffle in a diverged warp, which is slow (BRA.DIV)")
    if faults:
        raise AssertionError(f"{'; '.join(faults)}. The program is {program!r}")
    return sass


def scaled_mm_program(
    *args: Any, gpu: str = "H100", activation: str | EpilogueOp | None = None, **options: Any
) -> Program:
    """The GEMM that `twofold.scaled_mm` would launch on that card. Tensors may be on any device."""
    if gpu not in CARDS:
        raise ValueError(f"gpu must be one of {', '.join(CARDS)}; got {gpu!r}")
    card, given = CARDS[gpu], inspect.signature(scaled_mm).bind(*args, **options).arguments
    problem = describe(Arguments(**given, activation=name_of(activation))).problem
    kernel = HopperGemm() if card.arch == HOPPER else BlackwellGemm()
    return kernel.plan(problem, card).program(problem)
