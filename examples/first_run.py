"""What `make run` runs: the GEMM beside cuBLASLt or, with no Hopper GPU, what it compiles to."""

from twofold.cli import app
from twofold.common.device import CARDS, HOPPER, get_sm_version
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.inspection import inspect_program
from twofold.hopper.kernel.dense_gemm import heuristic

SIZE = 4096


def compile_only() -> None:
    problem = Problem.packed(SIZE, SIZE, SIZE, 1, Variant())
    plan = heuristic.choose(problem, CARDS["H100"])
    program = plan.program(problem)
    traits, found = program.traits, inspect_program(program, HOPPER)
    print(f"Compiled the {SIZE}x{SIZE}x{SIZE} FP8 GEMM for an H100.")
    print(f"  config         {plan}")
    print(f"  registers      {found.registers} a thread at launch", end="")
    print(f", then {traits.consumer_registers} for each of {traits.consumers} consumer warpgroups")
    print(f"  spills         {found.local_bytes} bytes")
    print(f"  shared memory  {traits.smem_bytes} bytes")
    print(f"  stages         {traits.stages}")
    print("Nothing was run, since this machine has no Hopper GPU.")


if __name__ == "__main__":
    if get_sm_version() == HOPPER:
        app(["bench", "--mnk", f"{SIZE},{SIZE},{SIZE}", "--recipe", "tensor"])
    else:
        compile_only()
