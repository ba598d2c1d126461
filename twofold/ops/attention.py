"""Attention as an op: its checks, its output and workspace, and its launch."""

import math
import numbers

import torch

from twofold.common.dtypes import require_tensor
from twofold.common.memory import addressable, aligned_copy
from twofold.hopper.kernel.attention.config import DTYPES, AttentionConfig
from twofold.hopper.kernel.attention.kernel import HopperAttention, Task
from twofold.ops.base import KernelMap
from twofold.ops.operator import Operator, TraceableOp, launch


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention` in 8 bits, on Hopper. It is forward only.

    Q·K is in INT8, softmax in fp32, and P·V in FP8 with promotion. The relative error is about 4%,
    whatever the length.

    Args:
        query: bf16 or fp16 (B, H, L, D), where D is 64 or 128. It may be a view of (B, L, H, D),
            and then so is the result.
        key, value: (B, KV heads, S, D), of the same dtype.
        is_causal: Query i sees keys 0 to i, as in torch, also when L and S differ.
        scale: Multiplies the logits. By default 1 / sqrt(D).
        enable_gqa: Allows H to be a multiple of the KV heads.
    """
    require_flags(is_causal=is_causal, enable_gqa=enable_gqa)
    scale = finite_or_none("scale", scale)
    return operator(None, query, key, value, is_causal, scale, enable_gqa)


def require_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool; got {flag!r}")


def finite_or_none(name: str, x: object) -> float | None:
    if x is None:
        return None
    if not isinstance(x, float | numbers.Real) or isinstance(x, bool):
        raise TypeError(f"{name} must be a number or None; got {x!r}")
    if not -math.inf < (number := float(x)) < math.inf:
        raise ValueError(f"{name} must be finite; got {number}")
    return number


class AttentionOp(TraceableOp):
    """The op behind `twofold.attention`. Its one role is "attention"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"attention": HopperAttention}


def _run(
    op: AttentionOp,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    output = _output(query, key, value, enable_gqa)
    if not (output.numel() and key.numel()):
        return output.zero_()  # With no keys, torch gives zeros too.
    config = AttentionConfig(query.dtype, int(query.shape[3]), is_causal)
    task = Task(config, config.head_dim**-0.5 if scale is None else scale)
    inputs = [x if addressable(x) else aligned_copy(x) for x in (query, key, value)]
    launch(op.kernels["attention"], task, *inputs, output)
    return output


def _output(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> torch.Tensor:
    """Checks the tensors, and allocates the result with heads and rows in the query's order."""
    _check(query, key, value, enable_gqa)
    batches, heads, length, head_dim = query.shape
    if query.stride(1) < query.stride(2):
        return query.new_empty((batches, length, heads, head_dim)).transpose(1, 2)
    return query.new_empty(query.shape)


def _check(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, x, DTYPES)
        if x.dim() != 4:
            raise ValueError(
                f"{name} must be (batch, heads, length, head size); got shape {tuple(x.shape)}"
            )
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            "query, key and value must have one dtype; "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    AttentionConfig(query.dtype, int(query.shape[3]))  # It refuses other head sizes.
    if key.shape != value.shape:
        raise ValueError(
            f"key and value must have one shape; got {tuple(key.shape)} and {tuple(value.shape)}"
        )
    if query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3]:
        raise ValueError(
            "query and key must have one batch size and one head size; "
            f"got shapes {tuple(query.shape)} and {tuple(key.shape)}"
        )
    heads, kv_heads = query.shape[1], key.shape[1]
    if heads != kv_heads and not (enable_gqa and kv_heads > 0 and heads % kv_heads == 0):
        need = "must be a multiple of" if enable_gqa else "need enable_gqa=True to differ from"
        raise ValueError(
            f"in (batch, heads, length, head size), the query's {heads} heads {need} "
            f"the key's {kv_heads}"
        )


operator = Operator("attention", AttentionOp, _run, _output)
