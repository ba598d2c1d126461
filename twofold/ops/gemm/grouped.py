"""From the arguments of `scaled_grouped_mm` to a kernel's `Problem`. No value is read."""

from dataclasses import replace
from typing import Any

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.gemm.problem import GemmType, check_sizes
from twofold.common.gemm.scales import scale_form
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.ops.gemm import k_grouped
from twofold.ops.gemm.dense import Arguments, Call, assemble, output_type, shape_of_b


def describe(args: Arguments) -> Call:
    """Checks the arguments, all but their devices."""
    shape, dtype = result_of(args)
    (groups, k, n), m, offsets = shape_of_b(args), shape[-2], args.offs is not None
    if groups > MAX_GROUPS:
        raise ValueError(f"b may have at most {MAX_GROUPS} groups; it has {groups}")
    # Each group may end in a tile of its own.
    check_sizes(*((m + 16 * groups, n, k, 1) if offsets else (m, n, k, groups)))
    for name, x, allowed, wanted in (
        ("offs", args.offs, (torch.int32,), (groups,)),
        ("live_rows", args.live_rows, (torch.int32,), (groups,)),
        ("bias", args.bias, FLOATS, (groups, n)),
    ):
        if x is not None:
            require_tensor(name, x, allowed)
            if x.shape != wanted:
                raise ValueError(
                    f"with G={groups}, {name} must have shape {wanted}; got {tuple(x.shape)}"
                )

    of_a = _torchs_rows(args.scale_a, (m,) if offsets else (groups, m), -1)
    scale_a = scale_form("scale_a", of_a, groups, m, k, k_first=False, batched=not offsets)
    of_b = _torchs_rows(args.scale_b, (groups, n), -2)
    call = assemble(args, shape, dtype, scale_a, scale_form("scale_b", of_b, groups, n, k, True))
    variant = replace(call.problem.variant, gemm_type=GemmType.M_GROUPED)
    return replace(
        call, problem=replace(call.problem, variant=variant, groups=groups, offsets=offsets)
    )


def result_of(args: Arguments) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and type."""
    if k_grouped.cuts_k(args):
        return k_grouped.result_of(args)
    a, b = args.a, shape_of_b(args)
    shapes = f"got a of shape {tuple(a.shape)} and b of shape {b}"
    if args.b_layout and len(b) == 2:
        raise ValueError(f"groups cannot cut a packed weight, so b must be (G, K, N); {shapes}")
    if a.dim() == 3 and len(b) == 2:
        raise ValueError(f"groups that cut N are not supported, so b must be (G, K, N); {shapes}")
    if a.dim() not in (2, 3) or len(b) != 3 or (a.dim() == 3 and a.shape[0] != b[0]):
        raise ValueError(f"a must be (M, K) or (G, M, K), and b (G, K, N); {shapes}")
    if a.shape[-1] != b[1]:
        raise ValueError(f"a and b (G, K, N) must agree on K, so weights need .mT; {shapes}")
    if (a.dim() == 2) != (args.offs is not None):
        raise ValueError(f"a of (M, K) needs offs, and a of (G, M, K) takes none; {shapes}")
    if a.dim() == 2 and args.live_rows is not None:
        raise ValueError("live_rows is for a of (G, M, K); with a of (M, K), offs gives the rows")
    return (*a.shape[:-1], b[-1]), output_type(args.out_dtype, args.out)


def _torchs_rows(scale: Any, shape: tuple[int, ...], k_dim: int) -> Any:
    """torch's row scales have that shape, which leaves out K. They take that reading alone."""
    is_torchs = isinstance(scale, torch.Tensor) and scale.shape == shape
    return scale.unsqueeze(k_dim) if is_torchs else scale
