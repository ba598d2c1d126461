"""What the FP8 GEMM ops share: the way from a user's tensors to a kernel's operands."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch

from twofold.common.device import card_of, current_device, empty, require_cuda
from twofold.common.gemm import mx
from twofold.common.gemm.problem import Operands
from twofold.common.memo import Memo
from twofold.common.memory import ALIGNMENT, aligned_copy, empty_aligned, extent, overlap
from twofold.ops.base import KernelMap, shared_op
from twofold.ops.checks import common_device, description, refuse_gradients
from twofold.ops.gemm.dense import Arguments, Call, k_major
from twofold.ops.tracing import TraceableOp, as_tensor, handle_of, op_of, traced

Scale = torch.Tensor | float

_OUT = Arguments._fields.index("out")
_SCALES = ("scale_a", "scale_b", "scale_result")
# That of `Arguments` without `out`, and then the op's handle.
_SCHEMA = (
    "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, Tensor? scale_result, "
    "ScalarType? out_dtype, bool use_fast_accum, bool accumulate, int promotion_interval, "
    "bool batch_invariant, Tensor? offs, Tensor? live_rows, SymInt op"
)


class Rules(NamedTuple):
    """What tells one GEMM op from another."""

    name: str
    describe: Callable[[Arguments], Call]
    result_of: Callable[[Arguments], tuple[tuple[int, ...], torch.dtype]]


class GemmOp(TraceableOp):
    """Its one role is "gemm"."""

    _rules: ClassVar[Rules]
    _nodes: ClassVar[tuple[Callable[..., torch.Tensor], Callable[..., None]]]

    def __init__(self, kernel_map: KernelMap | None = None, tune: bool = False) -> None:
        super().__init__(kernel_map=kernel_map, tune=tune)

    def _run(self, args: Arguments) -> torch.Tensor:
        # Every microsecond here counts, as a small GEMM takes fewer than this function does.
        a, b, of_a, of_b, bias, result, dtype, fast, out, add, interval, same, offs, live = args
        rows = live if offs is None else offs
        key = (
            description(a), description(b), description(of_a), description(of_b),
            bias is None or description(bias),
            result is None or description(result),
            out is None or description(out),
            rows is None or (description(offs), description(live)),
            dtype, fast, add, interval, type(interval), same, self._rules.name,
        )  # fmt: skip
        try:
            known = _known.get(key)
        except TypeError:  # An option that cannot be hashed. The checks will name it.
            known = None
        known = known or _known.keep(key, check(args, self._rules))
        call, device, direct, wants_gradient, strides, extents = known
        if device != current_device():
            with torch.cuda.device(device):
                return self._run(args)
        if wants_gradient:
            refuse_gradients(self._rules.name, args._asdict())
        if out is None:
            out = empty(call.shape, strides, call.problem.variant.d_dtype)
        elif extents:
            _claim(out, args, extents)
        elif out.shape != call.shape:
            return self._run(args._replace(out=out.resize_(call.shape)))
        if direct:
            self.kernels["gemm"](call.problem, Operands(a, b, out, of_a, of_b, bias, result, rows))
        elif _has_work(call):
            self._run_with_copies(call, _normalised(args, call), out)
        return out

    def _run_with_copies(self, call: Call, args: Arguments, out: torch.Tensor) -> None:
        a = aligned_copy(args.a) if call.copy_a else args.a
        b = aligned_copy(k_major(args.b)).mT if call.copy_b else args.b
        d = out
        if call.copy_out:
            d = empty_aligned(call.shape, out.dtype, out.device)
            if args.accumulate or call.problem.variant.grouped:  # which may skip rows
                d.copy_(out)
        rows = args.live_rows if args.offs is None else args.offs
        factors = args.scale_a, args.scale_b, args.bias, args.scale_result
        self.kernels["gemm"](call.problem, Operands(a, b, d, *factors, rows))
        if call.copy_out:
            out.copy_(d)


def multiply(args: Arguments, op_class: type[GemmOp], op: GemmOp | None = None) -> torch.Tensor:
    """Runs `op`, by default the shared one, or adds it to the graph that is being traced."""
    if not traced(args.a, args.b):
        return (op or shared_op(op_class, args.a))._run(args)
    named = dict(zip(Arguments._fields, args, strict=True))
    refuse_gradients(op_class._rules.name, named)
    del named["out"]
    values = [as_tensor(x, args.a) if name in _SCALES else x for name, x in named.items()]
    if args.out is None:
        return op_class._nodes[0](*values, handle_of(op))
    op_class._nodes[1](args.out, *values, handle_of(op))
    return args.out


def register(op_class: type[GemmOp], rules: Rules) -> None:
    """Gives the class its rules, and torch the operators twofold::name and twofold::name_out."""

    def arguments(out: torch.Tensor | None, values: tuple[Any, ...]) -> Arguments:
        return Arguments._make((*values[:_OUT], out, *values[_OUT:-1]))

    def new(*values: Any) -> torch.Tensor:
        return op_of(values[-1], op_class, values[0])._run(arguments(None, values))

    def into(out: torch.Tensor, *values: Any) -> None:
        op_of(values[-1], op_class, values[0])._run(arguments(out, values))

    def fake(*values: Any) -> Any:
        shape, dtype = rules.result_of(arguments(None, values))
        return values[0].new_empty(shape, dtype=dtype)

    define, name = torch.library.custom_op, f"twofold::{rules.name}"
    nodes = (
        define(name, new, mutates_args=(), schema=f"({_SCHEMA}) -> Tensor"),
        define(
            f"{name}_out", into, mutates_args=["out"], schema=f"(Tensor(a!) out, {_SCHEMA}) -> ()"
        ),
    )
    nodes[0].register_fake(fake)
    op_class._rules, op_class._nodes = rules, nodes


class _Known(NamedTuple):
    call: Call
    device: int
    direct: bool  # whether the kernel takes the arguments just as they are
    wants_gradient: bool
    strides: tuple[int, ...]  # of a new result
    extents: tuple[tuple[int, int, int], ...]  # each input's place and bytes, and those of `out`


_known: Memo[object, _Known] = Memo()


def check(args: Arguments, rules: Rules) -> _Known:
    named = args._asdict()
    if isinstance(args.out, torch.Tensor) and args.out.numel() == 0 and not args.accumulate:
        shape, dtype = rules.result_of(args)
        if args.out.shape != shape:  # As in torch, an empty `out` is resized.
            args = args._replace(out=None, out_dtype=dtype)
    given = rules.describe(args)
    require_cuda(rules.name)
    device = common_device(named)
    if given.problem.variant.mx:
        mx.require_support(card_of(device.index).arch)
    normal = _normalised(args, given)
    call = rules.describe(normal)
    copies = call.copy_a or call.copy_b or call.copy_out
    direct = (
        not copies and _has_work(call) and all(x is y for x, y in zip(args, normal, strict=True))
    )
    tensors = {i: x for i, x in enumerate(named.values()) if isinstance(x, torch.Tensor)}
    wants_gradient = any(x.requires_grad for x in tensors.values())
    written = extent(tensors.pop(_OUT)) if _OUT in tensors else 0
    extents = tuple((i, extent(x), written) for i, x in tensors.items() if written)
    strides = torch.empty(call.shape, device="meta").stride()
    return _Known(call, device.index, direct, wants_gradient, strides, extents)


def _has_work(call: Call) -> bool:
    return 0 not in call.shape and (call.problem.groups > 0 or not call.problem.variant.grouped)


def _normalised(args: Arguments, call: Call) -> Arguments:
    """The same product, with fp32 or MX scales, contiguous vectors, and something to sum."""
    if args.a.shape[-1] == 0:
        a = args.a.new_zeros(*args.a.shape[:-1], ALIGNMENT)
        b = args.b.new_zeros(*args.b.shape[:-2], args.b.shape[-1], ALIGNMENT).mT
        args = args._replace(a=a, b=b, scale_a=1.0, scale_b=1.0)
    changes: dict[str, Any] = {
        name: x.float() if name in _SCALES else x.contiguous()
        for name in (*_SCALES, "bias", "offs", "live_rows")
        if isinstance(x := getattr(args, name), torch.Tensor)
    }
    if call.problem.variant.mx:  # These stay E8M0, and TMA reads them.
        for name in ("scale_a", "scale_b"):
            if isinstance(x := getattr(args, name), torch.Tensor):
                changes[name] = x.clone() if x.data_ptr() % ALIGNMENT else x
    return args._replace(**changes)


def _claim(out: torch.Tensor, args: Any, extents: tuple[tuple[int, int, int], ...]) -> None:
    """Refuses an `out` that overlaps an input, and tells autograd that it is about to change."""
    start = out.data_ptr()
    for i, read, written in extents:
        if -read < args[i].data_ptr() - start < written and overlap(out, args[i]):
            raise ValueError(f"out overlaps {args._fields[i]}, which would change while it is read")
    torch.autograd.graph.increment_version(out)
