"""What the FP8 GEMM ops share: the way from a user's tensors to a kernel's operands."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from twofold.common.gemm import mx
from twofold.common.gemm.problem import Extras, GemmType, Operands
from twofold.common.jit.replay import defer
from twofold.common.kernel_base import current_listing, target_card
from twofold.common.memory import ALIGNMENT, aligned_copy, new_aligned, overlap, same_view
from twofold.ops.base import Op
from twofold.ops.gemm import epilogue
from twofold.ops.gemm.dense import Arguments, Call, describe, k_major
from twofold.ops.operator import Operator, TraceableOp, launch

Result = tuple[tuple[int, ...], torch.dtype]  # its shape and type

_SCALES = ("scale_a", "scale_b", "scale_result")


class GemmOp(TraceableOp):
    """Its one role is "gemm"."""

    def describe(self, args: Arguments) -> Call:
        """Checks the arguments, all but their devices. By default, as those of a dense GEMM."""
        return describe(args)

    def multiply(self, args: Arguments) -> torch.Tensor:
        """Checks, copies what the kernel cannot read in place, and launches. Operators call it."""
        if args.source is not None and current_listing():  # More rows come quantised.
            self.multiply(args._replace(source=None))
        call = self.describe(args)
        variant, out = call.problem.variant, args.out
        kernel, grouped = self.kernels["gemm"], variant.gemm_type is GemmType.M_GROUPED
        if variant.output_names and not args.op_outputs:
            raise ValueError(
                f"the op has the outputs {variant.output_names}, which only "
                "scaled_mm_with_outputs returns"
            )
        epilogue.require_support(kernel, variant)
        if variant.mx:
            mx.require_support(target_card(args.a.get_device()).arch)
        if out is None:
            out = args.a.new_empty(call.shape, dtype=variant.d.dtype)
        else:
            claim(out, args)
        if 0 in call.shape or (grouped and call.problem.groups == 0):
            return out

        if (normal := _normalised(args, call)) is not args:
            args, call = normal, self.describe(normal)
        a = aligned_copy(args.a) if call.copy_a else args.a
        b = aligned_copy(k_major(args.b)).mT if call.copy_b else args.b
        d = new_aligned(out, call.shape, out.dtype) if call.copy_out else out
        if call.copy_out and (args.accumulate or grouped):  # which may skip rows
            d.copy_(out)
        rows = args.live_rows if args.offs is None else args.offs
        operands = Operands(a, b, d, args.scale_a, args.scale_b, args.bias, args.scale_result, rows)
        if args.source is not None:
            scale = args.scale_a if args.source.prologue.is_static else 1.0
            operands = operands._replace(a=args.source.x, scale_a=scale)
        extras = [_extras(args, call)] if variant.fused else []
        launch(kernel, call.problem, operands, *extras)
        if call.copy_out:
            out.copy_(d)
        return out


class GemmOperator(Operator[torch.Tensor]):
    """The operator of a `GemmOp` that takes `Arguments` as they are."""

    def __init__(
        self, name: str, op_class: type[GemmOp], result_of: Callable[[Arguments], Result]
    ) -> None:
        def run(op: GemmOp, args: Arguments) -> torch.Tensor:
            return op.multiply(args)

        def fake(args: Arguments) -> torch.Tensor:
            shape, dtype = result_of(args)
            return args.a.new_empty(shape, dtype=dtype)

        super().__init__(name, op_class, run, fake, weights=("b", "scale_b", "bias"))
        self._result_of = result_of
        self._with_out = copy.copy(self)  # Its recordings are kept apart, so fewer are tried.

    def into(self, op: Op | None, args: Arguments) -> torch.Tensor:
        """A call with `out`. As in torch, an empty one is resized, which breaks a graph."""
        out = args.out
        if isinstance(out, torch.Tensor) and out.numel() == 0 and not args.accumulate:
            shape, dtype = self._result_of(args)
            if out.shape != shape:
                result = self(op, args._replace(out=None, out_dtype=dtype))
                if out.device != result.device:
                    raise ValueError(f"out is on {out.device}, but a is on {result.device}")
                return out.resize_(result.shape).copy_(result)
        return self._with_out(op, args)


def _normalised(args: Arguments, call: Call) -> Arguments:
    """The same product, with fp32 or MX scales, contiguous vectors, and something to sum."""
    if args.a.shape[-1] == 0:
        a = args.a.new_zeros(*args.a.shape[:-1], ALIGNMENT)
        b = args.b.new_zeros(*args.b.shape[:-2], args.b.shape[-1], ALIGNMENT).mT
        args = args._replace(a=a, b=b, scale_a=1.0, scale_b=1.0)
    changes: dict[str, Any] = {}
    for name in (*_SCALES, "bias", "offs", "live_rows"):
        if isinstance(x := getattr(args, name), torch.Tensor):
            if call.problem.variant.mx and name in ("scale_a", "scale_b"):
                # These stay E8M0, and TMA reads them.
                normal = x.clone() if x.data_ptr() % ALIGNMENT else x
            else:
                normal = x.float() if name in _SCALES else x.contiguous()
            if normal is not x:
                changes[name] = normal
    inputs = tuple(epilogue.readable(x, call.shape) for x in args.activation_inputs)
    if any(x is not y for x, y in zip(inputs, args.activation_inputs, strict=True)):
        changes["activation_inputs"] = inputs
    if (x := args.residual) is not None and (normal := epilogue.readable(x, call.shape)) is not x:
        changes["residual"] = normal
    return args._replace(**changes) if changes else args


def _extras(args: Arguments, call: Call) -> Extras:
    def by_rows(x: torch.Tensor) -> torch.Tensor:  # D's batches may have become rows.
        return x.view(call.problem.batches, call.problem.m, x.shape[-1])

    def like_d(x: torch.Tensor) -> torch.Tensor:
        return by_rows(x.expand(call.shape))

    residual = None if args.residual is None else like_d(args.residual)
    scale_d = args.scale_d if args.gating is None else args.gating.scale_d
    if scale_d is not None:
        scale_d = by_rows(scale_d)
    outputs = tuple((name, by_rows(x)) for name, x in args.op_outputs)
    inputs = tuple(map(like_d, args.activation_inputs))
    tensors = () if args.source is None else args.source.tensors
    beside = tuple(zip(call.problem.variant.side_tensors, tensors, strict=True))
    return Extras(inputs, residual, scale_d, op_outputs=outputs, side_tensors=beside)


def claim(out: torch.Tensor, args: Arguments) -> None:
    """Refuses an `out` that overlaps an input, and tells autograd that it is about to change."""
    inputs = args._replace(out=None)._asdict()
    inputs.update({f"activation_inputs[{i}]": x for i, x in enumerate(args.activation_inputs)})
    if args.residual is not None and same_view(out, args.residual):
        del inputs["residual"]  # Each element is read just before it is written.
    for name, x in inputs.items():
        if isinstance(x, torch.Tensor) and not x.is_meta and overlap(out, x):
            raise ValueError(f"out overlaps {name}, which would change while it is read")
    defer(torch.autograd.graph.increment_version, out)
