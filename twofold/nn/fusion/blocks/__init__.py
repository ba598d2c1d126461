"""Fused transformer blocks of image and video models.

A block's own code is traced for each kind of call (`tracing`), and the formulas that our kernels
compute are replaced in that graph (`rewrites`). The rest of the graph runs as it was recorded.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from twofold.nn.analysis.guards import Mismatch
from twofold.nn.analysis.twins import on_meta
from twofold.nn.fusion import require_own_forward
from twofold.nn.fusion.blocks.programs import Input, Program, log_once, program_for, structure_of
from twofold.nn.fusion.modules import difference
from twofold.nn.fusion.override import Override, place_end_to_end
from twofold.nn.linear import Linear
from twofold.ops.base import is_replaced
from twofold.ops.quantize import QuantizeOp
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor

# Integrations add their own: from a module and its dtype to the keywords, on "meta", of the calls
# that it may take. A module for which there are none is no block.
EXAMPLES: list[Callable[[torch.nn.Module, torch.dtype], Iterable[dict[str, Any]]]] = []


class FusedBlock(Override):
    """Runs the graph for each call, or the block's own code where there is none.

    Args:
        groups: The paths of the layers that share each GEMM, whose weights lie end to end.
    """

    def __init__(self, owner: torch.nn.Module, groups: Sequence[tuple[str, ...]]) -> None:
        super().__init__(owner, {False: ()})
        self.paths = tuple(groups)
        self.groups: Any = tuple(tuple(map(owner.get_submodule, paths)) for paths in groups)
        self._settle()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        inputs: list[Input] = []
        structure, run = structure_of((args, kwargs), inputs), None
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not (tensors and _is_inference(owner, tensors)):
            pass
        elif torch.compiler.is_dynamo_compiling():
            from twofold.nn.fusion.blocks.compiling import traced_program

            run = traced_program(owner, structure, inputs)
        elif (run := (program := program_for(owner, structure, inputs)).run) is None:
            log_once(owner, program.why)
        if run is None:
            return type(owner).forward(owner, *args, **kwargs)
        return run(None, owner, *inputs)

    def _settle(self) -> None:
        for layers in (group for group in self.groups if difference(group) is None):
            for name in ("weight", "weight_scale", "bias"):
                if getattr(layers[0], name) is not None:
                    place_end_to_end([getattr(x, name) for x in layers])

    def extra_repr(self) -> str:
        return ", ".join(" + ".join(paths) for paths in self.paths)


def _is_inference(owner: torch.nn.Module, tensors: list[Tensor]) -> bool:
    """Whether the call needs no gradient, no autocast and no kernel of the user's."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors, *owner.parameters())):
        return False
    autocast = torch.is_autocast_enabled("cpu" if tensors[0].is_cpu else "cuda")
    return not (autocast or is_replaced(QuantizeOp, ScaledMmOp))


def example_calls(block: Any, dtype: torch.dtype) -> Iterator[tuple[Program, list[Input]]]:
    """The program and the inputs of each example, for a block whose tensors are on "meta"."""
    for keywords in (each for examples in EXAMPLES for each in examples(block, dtype)):
        inputs: list[Input] = []
        structure = structure_of(((), keywords), inputs)
        yield program_for(block, structure, inputs, is_guess=True), inputs


def block_pass(dtype: torch.dtype, module: Any, _: dict[str, str]) -> FusedBlock | None:
    """A `Finder` for blocks with FP8 layers. One of the examples must be traceable."""
    is_block = any(True for examples in EXAMPLES for _ in examples(module, dtype))
    if not (is_block and any(isinstance(x, Linear) for x in module.modules())):
        return None
    require_own_forward(module)
    failures = []
    for program, _tensors in example_calls(on_meta(module), dtype):
        if program.run is not None:
            return FusedBlock(module, program.joined)
        failures.append(program)
    raise Mismatch(f"with the usual arguments, {max(failures, key=lambda x: x.progress).why}")
