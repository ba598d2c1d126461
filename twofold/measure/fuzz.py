"""`fuzz_shapes`: checks an op on the shapes and layouts that tend to break kernels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from twofold.measure.checks import listed, require_callables, require_count
from twofold.measure.comparison import Function, both_results
from twofold.measure.verdict import Tolerance, judge, outputs_of

SHAPES = (
    *((0,), (1,), (7,), (127,), (129,), (1023,), (1025,), (4099,)),
    *((0, 8), (1, 1), (3, 5), (31, 33), (127, 129), (257, 13)),
)
VARIANTS = ("contig", "transposed", "strided_rows", "offset_slice", "overflow_expand")


def fuzz_shapes(
    op: Function,
    ref: Function,
    make: Callable[..., Any],
    shapes: Sequence[Sequence[int]] | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    variants: Sequence[str] | None = None,
    **tolerance: Any,
) -> dict[str, Any]:
    """Holds `op` against `ref` for each shape, dtype and layout of the tensors from `make`.

    `tolerance` takes `compare`'s max_ulp, atol and rtol.
    """
    require_callables(op=op, ref=ref, make=make)
    if unknown := tolerance.keys() - {"max_ulp", "atol", "rtol"}:
        raise ValueError(f"a tolerance must be max_ulp, atol or rtol; got {', '.join(unknown)}")
    rule = Tolerance(**tolerance)
    grid = itertools.product(
        [_shape(shape) for shape in listed("shapes", SHAPES if shapes is None else shapes)],
        [None] if dtypes is None else [_dtype(dtype) for dtype in listed("dtypes", dtypes)],
        [_variant(name) for name in listed("variants", VARIANTS if variants is None else variants)],
    )

    def outcome(shape: tuple[int, ...], dtype: Any, variant: str, case: dict[str, Any]) -> str:
        args = outputs_of(make(shape) if dtype is None else make(shape, dtype=dtype))
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        case["dtype"] = str(dtype or tensors[0].dtype)
        if 0 in shape and variant != "contig":
            return "skipped_empty"
        if variant == "overflow_expand" and not any(x.is_cuda for x in tensors):
            return "skipped_vram"
        args = [_laid_out(x, variant, shape) if isinstance(x, torch.Tensor) else x for x in args]
        verdict = judge(*both_results(ref, op, args), rule)
        if verdict.failed:
            case["detail"] = verdict.fault or f"output {verdict.output}, element {verdict.first}"
        return "mismatch" if verdict.failed else "ok"

    cases, lost = [], False
    for shape, dtype, variant in grid:
        elements = torch.Size(shape).numel() * (_repeats(shape) if variant == VARIANTS[-1] else 1)
        case: dict[str, Any] = {"shape": list(shape), "dtype": dtype and str(dtype)}
        case |= {"variant": variant, "logical_elems": elements}
        cases.append(case)
        try:
            case["status"] = "not_run" if lost else outcome(shape, dtype, variant, case)
        except torch.OutOfMemoryError:
            case["status"] = "skipped_vram"
        except Exception as error:
            case |= {"status": "error", "detail": f"{type(error).__name__}: {error}"}
        if not lost and (fault := _fatal_fault()):
            lost = True
            case |= {"status": "error", "detail": fault}
    failed = sum(case["status"] in ("mismatch", "error") for case in cases)
    return {"cases": cases, "failed": failed, "context_lost": lost}


def _laid_out(x: torch.Tensor, variant: str, shape: tuple[int, ...]) -> torch.Tensor:
    x = x.contiguous()
    if variant == "overflow_expand":
        return x.expand(_repeats(shape), *x.shape)
    if variant == "offset_slice":
        return _junk(x, x.numel() + 1)[1:].view(x.shape).copy_(x)
    if variant == "transposed":
        backwards = list(reversed(range(x.dim())))
        return x.permute(backwards).contiguous().permute(backwards)
    if variant == "strided_rows" and x.dim():
        return _junk(x, 2 * x.numel()).view(2 * len(x), *x.shape[1:])[::2].copy_(x)
    return x


def _junk(like: torch.Tensor, count: int) -> torch.Tensor:
    """Large values, not NaNs: an op that reads them by mistake may drop a NaN."""
    return like.new_full((count * like.itemsize,), 0x7B, dtype=torch.uint8).view(like.dtype)


def _repeats(shape: tuple[int, ...]) -> int:
    return 2**31 // max(torch.Size(shape).numel(), 1) + 1


def _fatal_fault() -> str | None:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def _shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise ValueError(f"shapes must hold tuples of sizes; got {shape!r}")
    for size in shape:
        require_count("each size in shapes", size, 0)
    return tuple(map(int, shape))


def _dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtypes must hold torch dtypes; got {dtype!r}")
    return dtype


def _variant(name: str) -> str:
    if name not in VARIANTS:
        raise ValueError(f"variants must be among {', '.join(VARIANTS)}; got {name!r}")
    return name
