"""The race on one GEMM shape: check every contender, then time those that were right."""

from collections.abc import Sequence
from functools import partial

import torch

from twofold.benchmark.contenders import WGRAD, Contender, Inputs, Multiply
from twofold.benchmark.report import PEER_ERRORS, Row, refusal
from twofold.benchmark.shapes import Shape
from twofold.common import reference
from twofold.common.arith import ceil_div
from twofold.common.bench import timing
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.random_inputs import ends_of, gaussian, generator, random_scale
from twofold.measure import roofline

# The most relative error, by whether a contender promotes: bf16's rounding, or else its drift.
_LIMITS = {True: 5e-3, False: 0.1}


def race(shape: Shape, field: Sequence[Contender], window_ms: float, rounds: int) -> list[Row]:
    """A row for each contender, with the status "ok", "refused" or "wrong"."""
    m, n, k, gap, experts = shape
    rng, stack = generator(), (experts,) * (experts > 0)
    operands = [
        (gaussian((m, k), E4M3, rng), gaussian((*stack, n, k), E4M3, rng).mT)
        for _ in range(timing.cold_copies(shape.nbytes - 2 * m * n))
    ]
    offs = ends_of(shape.sizes, rng.device) if experts else None
    bystander = torch.zeros(4096, device=rng.device)
    rows: dict[str, Row] = {}
    calls: dict[str, list[timing.Call]] = {}
    for recipe in dict.fromkeys(entry.recipe for entry in field):
        scales = _scales(recipe, shape, rng)
        copies = [Inputs(*pair, *scales, offs) for pair in operands]
        exact = reference.exact_product(*copies[0].dense, sizes=shape.sizes if experts else None)
        for entry in (entry for entry in field if entry.recipe == recipe):
            row = _check(entry, copies[0], exact)
            rows[entry.name] = {**shape._asdict(), "name": entry.name, "recipe": recipe, **row}
            if row["status"] == "ok":
                ready = (entry.prepare(inputs, torch.bfloat16) for inputs in copies)
                calls[entry.name] = [
                    partial(_then, call, bystander) if gap else call for call in ready
                ]

    times = timing.sustained(calls, window_ms, rounds)
    flops, nbytes = shape.flops, shape.nbytes
    for entry in (entry for entry in field if entry.name in times):
        us = times[entry.name]
        floor = roofline(flops, nbytes, "fp8", torch.cuda.get_device_name(), t_new_ms=us / 1000)
        rows[entry.name] |= {
            "us": us,
            "tflops": flops / us / 1e6,
            "of_floor": floor and floor["roofline_frac"],
        }
        if peers := [peer for peer in entry.peers if peer in times]:
            peer = min(peers, key=times.__getitem__)
            rows[entry.name] |= {"peer": peer, "ratio": times[peer] / us}
    return list(rows.values())


def _scales(recipe: str, shape: Shape, rng: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    if recipe == "tensor":
        return random_scale((), rng), random_scale((), rng)
    stack = (shape.experts,) * (shape.experts > 0)
    if recipe == "row":
        return random_scale((shape.m, 1), rng), random_scale((*stack, 1, shape.n), rng)
    blocks, bands = ceil_div(shape.k, SCALE_BLOCK), ceil_div(shape.n, SCALE_BLOCK)
    scale_a = random_scale((blocks, shape.m), rng).t()
    if recipe == WGRAD:
        return scale_a, random_scale((blocks, shape.n), rng)
    return scale_a, random_scale((*stack, bands, blocks), rng).mT


def _check(entry: Contender, inputs: Inputs, exact: torch.Tensor) -> Row:
    result = _attempt(entry, inputs, exact, torch.bfloat16)
    if isinstance(result, str):
        return {"status": "refused", "reason": result}
    error, worst = reference.relative_error(result, exact), (result - exact).abs().max()
    limit = _LIMITS[entry.promotes]
    if not (error <= limit and worst <= 2 * limit * exact.abs().max()):
        return {
            "status": "wrong",
            "reason": f"relative error {error:.1e}; one element is off by {worst:.1e}",
        }
    # Rounding to bf16 hides most of the drift, so it is measured again without.
    wide = _attempt(entry, inputs, exact, torch.float32)
    drift = None if isinstance(wide, str) else reference.relative_error(wide, exact)
    return {"status": "ok", "error": error, "fp32_error": drift}


def _attempt(
    entry: Contender, inputs: Inputs, exact: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor | str:
    """The result, or why a peer refuses. Our own failures are not excused."""
    try:
        multiply = entry.prepare(inputs, dtype)
        # The allocator hands this memory out next, so a skipped element cannot inherit a right one.
        torch.full_like(exact, torch.nan, dtype=dtype)
        return multiply()[entry.rows(inputs)]
    except PEER_ERRORS as error:
        if entry.peers:
            raise
        return refusal(error)


def _then(multiply: Multiply, bystander: torch.Tensor) -> None:
    multiply()
    bystander.add_(1)
