"""Checks of what the compiler made of a kernel, for your own tests. None needs a GPU."""

from collections.abc import Iterable

from twofold.common.device import HOPPER
from twofold.common.inspection import inspect_program
from twofold.common.program import Program

__all__ = ["assert_compiles_cleanly"]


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
