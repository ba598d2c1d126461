"""The graph nodes that `fusion.py` inserts: twofold's fused operators, with a first-call step.

A graph may come from vLLM's compile cache, and then no pass has seen it. So it is each node's first
call, in the run with which vLLM warms up, that logs the fusion and compiles its kernels. A node's
first argument, its site, is the same number for all calls that need the same kernels.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from twofold import precompile
from twofold.common.device import card_of
from twofold.integrations.vllm import FUSED, log
from twofold.ops import fused, rope
from twofold.ops.gated_mm import Gate
from twofold.ops.operator import Operator
from twofold.ops.rms_norm_quantize import Norm

Tensor = torch.Tensor

sites_seen: set[Hashable] = set()


def prepare(site: Hashable, operator: Operator[Any], args: Sequence[Any], launches: str) -> None:
    """A site's first call."""
    device = args[0].get_device()
    precompile.load_all(operator.programs(card_of(device), None, *args), device)
    sites_seen.add(site)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        log.info("%s: %s", FUSED, launches)


def _define(operator: Operator[list[Tensor]], launches: Callable[..., str]) -> Any:
    """Defines `torch.ops.twofold.vllm_<name>`. `launches` words a call for the log."""
    name, schema = f"vllm_{operator.name}", operator.schema

    def run(site: int, *values: Any) -> list[Tensor]:
        args = schema.unflatten(values)
        if site not in sites_seen:
            prepare(site, operator, args, schema.apply(launches, values))
        return operator(None, *args, dispatched=True)

    text = "(int site, " + schema.text((), schema.returns).removeprefix("(")
    torch.library.define(f"twofold::{name}", text, tags=[torch.Tag.flexible_layout])
    torch.library.impl(f"twofold::{name}", "default", run)
    torch.library.register_fake(f"twofold::{name}", lambda _, *values: operator.node(*values))
    return getattr(torch.ops.twofold, name).default


def _norm_and_gemm(norm: Norm, layers: fused.Projection) -> str:
    steps = ["add"] * (norm.residual is not None) + ["RMSNorm"] * (norm.weight is not None)
    return f"{' + '.join([*steps, 'quantise'])} | {_gemm(layers)}"


def _mlp(norm: Norm, up: fused.Projection, down: fused.Projection, gate: Gate) -> str:
    joint = "|" if down[0].input_granularity == "row" else "+"
    return f"{_norm_and_gemm(norm, up)} + {gate.activation} gate {joint} quantise | {_gemm(down)}"


def _gemm(layers: fused.Projection) -> str:
    return "GEMM {}x{}".format(*layers[0].shape)


def _rope(q: Tensor, k: Tensor, norms: rope.HeadNorms) -> str:
    norm = "" if norms.q_weight is None else "RMSNorm + "
    return f"{norm}RoPE of {q.shape[1]} and {k.shape[1]} heads of {q.shape[2]}"


NODES = {
    fused.norm_linear: _define(fused.norm_linear, _norm_and_gemm),
    fused.gated_mlp: _define(fused.gated_mlp, _mlp),
    rope.rope: _define(rope.rope, _rope),
}
