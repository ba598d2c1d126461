"""The dense FP8 GEMM with an epilogue op that has named outputs or row reductions."""

from collections.abc import Mapping

import torch

from twofold.common.gemm.epilogue_ops import EpilogueOp, new_outputs
from twofold.ops.gemm.dense import Arguments, result_of
from twofold.ops.gemm.epilogue import name_of, op_named
from twofold.ops.operator import Operator
from twofold.ops.scaled_mm import ScaledMmOp
from twofold.ops.schema import Scale


def scaled_mm_with_outputs(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: Scale,
    scale_b: Scale,
    op: EpilogueOp,
    inputs: Mapping[str, torch.Tensor] | None = None,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """As `twofold.scaled_mm` with `activation=op`, and also what the op declares, by name.

    An output has the result's shape. A row reduction is fp32, with a value for each 128 columns
    of a row: reduce its last dimension in the same way to finish it.

    Args:
        inputs: A tensor that broadcasts to the result for each of the op's parameters after `acc`.
    """
    if not isinstance(op, EpilogueOp):
        raise TypeError(f"op must be an EpilogueOp; got {op!r}")
    kind, given = type(op), {} if inputs is None else inputs
    if not isinstance(given, Mapping) or sorted(given) != sorted(kind.input_names):
        raise ValueError(f"inputs must be a dict with the keys {list(kind.input_names)}")
    args = Arguments(
        a, b, scale_a, scale_b, bias, out_dtype, batch_invariant=batch_invariant,
        activation=name_of(op), activation_inputs=[given[name] for name in kind.input_names],
    )  # fmt: skip
    result, *outputs = operator(None, args)
    return result, dict(zip([*kind.outputs, *kind.row_reductions], outputs, strict=True))


def _new_outputs(args: Arguments) -> dict[str, torch.Tensor]:
    return new_outputs(op_named(args.activation, rough=False), args.a, result_of(args)[0])


def _run(op: ScaledMmOp, args: Arguments) -> list[torch.Tensor]:
    outputs = _new_outputs(args)
    return [op.multiply(args._replace(op_outputs=(*outputs.items(),))), *outputs.values()]


def _fake(args: Arguments) -> list[torch.Tensor]:
    shape, dtype = result_of(args)
    return [args.a.new_empty(shape, dtype=dtype), *_new_outputs(args).values()]


operator = Operator("scaled_mm_with_outputs", ScaledMmOp, _run, _fake, ("b", "scale_b", "bias"))
