"""The fused graphs that have been made, and finding the one for a call.

A graph holds no module and no tensor, so all the blocks of a class share it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten

from twofold.common.jit.memo import Memo
from twofold.nn.analysis.guards import Mismatch
from twofold.nn.fusion.blocks.rewrites import rewrite
from twofold.nn.fusion.blocks.segments import gather_steps
from twofold.nn.fusion.blocks.tracing import Tracer

log = logging.getLogger("twofold")

Tensor = torch.Tensor
Input = Tensor | int  # what may change between the calls that share a graph
Shapes = Sequence[tuple[int, ...]]  # An integer has itself in its place.
Structure = tuple[Any, ...]  # of a call's arguments, without its inputs

_MOST_PROGRAMS = 16  # for one class and kind of call; the oldest is then dropped


class Program(NamedTuple):
    holds: Callable[[torch.nn.Module], bool]  # whether a block is as the traced one was
    run: Callable[..., Any] | None  # called with None, the block and the call's inputs
    joined: Sequence[tuple[str, ...]] = ()  # the paths of the layers that share each GEMM
    why: str = ""  # If there is nothing to run: the reason,
    shapes: Shapes | None = None  # the shapes, which may be to blame,
    progress: int = 0  # and how many operations were traced.


_programs: Memo[object, tuple[Program, ...]] = Memo(limit=256)
_logged: set[str] = set()


def structure_of(x: Any, inputs: list[Any]) -> Structure:
    """Also gathers the inputs."""
    if x is None or isinstance(x, bool | str):
        return "constant", x
    if type(x) is Tensor or isinstance(x, int):
        inputs.append(x)
        return ("input",)
    if type(x) not in (tuple, list, dict):
        return "other", type(x).__name__
    parts = tuple([structure_of(each, inputs) for each in (x.values() if type(x) is dict else x)])
    return ("dict", parts, tuple(x)) if type(x) is dict else (type(x).__name__, parts)


def _filled(structure: Structure, inputs: Iterator[Any]) -> Any:
    kind, *rest = structure
    if kind == "other":
        raise Mismatch(f"it is given a {rest[0]}")
    if kind in ("input", "constant"):
        return rest[0] if rest else next(inputs)
    parts = [_filled(part, inputs) for part in rest[0]]
    if kind == "dict":
        return dict(zip(rest[1], parts, strict=True))
    return tuple(parts) if kind == "tuple" else parts


def program_for(
    block: torch.nn.Module,
    structure: Structure,
    inputs: Sequence[Input],
    shapes: Shapes | None = None,
    is_guess: bool = False,
) -> Program:
    """Traces the block, unless an earlier trace holds. Sizes of 1 broadcast, so they are fixed.

    Args:
        is_guess: Whether the shapes may not fit the block, which only a trace of their own shows.
    """
    shapes = shapes or [tuple(x.shape) if isinstance(x, Tensor) else (x,) for x in inputs]
    types = tuple((x.dtype, x.device) if isinstance(x, Tensor) else int for x in inputs)
    sizes = tuple(shape if is_guess else tuple(n == 1 for n in shape) for shape in shapes)
    key = type(block), structure, types, sizes, is_guess
    known = _programs.get(key, ())
    for program in known:
        if program.shapes in (None, shapes) and program.holds(block):
            return program
    program = _traced(block, structure, inputs, shapes)
    _programs.keep(key, (program, *known[: _MOST_PROGRAMS - 1]))
    return program


def log_once(block: torch.nn.Module, why: str) -> None:
    if (line := f"{type(block).__name__} runs unfused: {why}") not in _logged:
        _logged.add(line)
        log.warning(line)


def _traced(
    block: torch.nn.Module, structure: Structure, inputs: Sequence[Input], shapes: Shapes
) -> Program:
    device, *others = {x.device for x in inputs if isinstance(x, Tensor)}
    tracer = Tracer(block, device)
    try:
        if others:
            raise Mismatch("its arguments are on several devices")
        with torch.inference_mode(False), torch.no_grad(), _disable_current_modes():
            call = _filled(structure, map(tracer.stand_in, inputs, shapes))
            before = _layout(call)
            tracer.trace(*call)
            if _layout(call) != before:
                raise Mismatch("it changes a list or dict that it is given")
        joined = rewrite(tracer.recorder.graph)
        graph = gather_steps(tracer.recorder.graph)
    except Exception as error:  # If the call is at fault, the block's own code will say so.
        cause = str(error).partition("\n")[0]
        why = cause if isinstance(error, Mismatch) else f"it cannot be traced: {cause}"
        progress = len(tracer.recorder.graph.nodes)
        return Program(tracer.reads.check(), None, (), why, shapes, progress)
    run = type(torch.fx.GraphModule(torch.nn.Module(), graph)).forward
    return Program(tracer.reads.check(), run, joined)


def _layout(call: Any) -> object:
    leaves, tree = tree_flatten(call)
    return [id(x) for x in leaves], tree
