"""`program_for` as Dynamo can trace it. It stands apart, as importing it imports Dynamo."""

from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from twofold.nn.fusion.blocks.programs import Program, Structure, log_once, program_for

# By attribute, since Dynamo would guard on the length of a list or dict that later grows.
_compiled = SimpleNamespace()
_names: list[str] = []


def traced_program(block: torch.nn.Module, structure: Structure, inputs: list[Any]) -> Any:
    """The function to run, or None. Checking its reads here makes them Dynamo's guards."""
    comptime(_find)
    program: Program = getattr(_compiled, _latest_name())
    return program.run if program.holds(block) else None


def _find(context: Any) -> None:
    """Runs while Dynamo traces its caller, and reads that function's arguments."""

    def variable(name: str) -> Any:
        return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()

    block, structure = variable("block").value, variable("structure").as_python_constant()
    fakes = [
        x.as_python_constant()
        if x.is_python_constant()
        else x.as_proxy().node.meta["example_value"]
        for x in variable("inputs").items
    ]
    # The sizes of this call serve as examples, and int() would make Dynamo fix them.
    sizes = (x.shape if isinstance(x, torch.Tensor) else [x] for x in fakes)
    shapes = [tuple(n if isinstance(n, int) else n.node.hint for n in each) for each in sizes]
    program = program_for(block, structure, fakes, shapes)
    if program.run is None:
        log_once(block, program.why)
    _names.append(f"program_{len(_names)}")
    setattr(_compiled, _names[-1], program)


@torch.compiler.assume_constant_result
def _latest_name() -> str:
    return _names[-1]
