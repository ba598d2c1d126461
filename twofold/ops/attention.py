"""Attention as an op: its checks, its output and workspace, and its launch."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.attention.params import LONGEST
from twofold.common.dtypes import require_tensor
from twofold.common.memory import aligned
from twofold.hopper.kernel.attention.config import DTYPES, TILE, AttentionConfig
from twofold.hopper.kernel.attention.kernel import HopperAttention, Operands, Task
from twofold.ops.operator import Operator, TraceableOp, launch


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    query_offset: int = 0,
    key_mask: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`scaled_dot_product_attention` in 8 bits, on Hopper. It is forward only.

    Q·K is in INT8, softmax in fp32, and P·V in FP8 with promotion. The relative error is about 4%,
    whatever the length. A query that sees no key gives zeros.

    Args:
        query: bf16 or fp16 (B, H, L, D), where D is 64, 128 or 256. It may be a view of
            (B, L, H, D), and then so is the result.
        key, value: (B, KV heads, S, D), of the same dtype.
        is_causal: Query i sees keys 0 to i, as in torch, also when L and S differ.
        scale: Multiplies the logits. By default 1 / sqrt(D).
        enable_gqa: Allows H to be a multiple of the KV heads.
        window: With `is_causal`, how many keys a query sees, its own included.
        query_offset: With `is_causal`, the keys that come before the first query's own.
        key_mask: Without `is_causal`, bool (B or 1, S). Keys that are False may hold anything.
        block_mask: bool (B or 1, H or 1, ⌈L/128⌉, ⌈S/128⌉). Blocks that are False are skipped.
        return_lse: Also returns each row's log-sum-exp, as fp32 (B, H, L).
    """
    require_flags(is_causal=is_causal, enable_gqa=enable_gqa, return_lse=return_lse)
    window = None if window is None else count_of_keys("window", window, least=1)
    query_offset = count_of_keys("query_offset", query_offset, least=0)
    masks = Masks(is_causal, window, query_offset, key_mask, block_mask)
    options = Options(finite_or_none("scale", scale), enable_gqa, return_lse)
    results = operator(None, query, key, value, masks, options)
    return tuple(results) if return_lse else results[0]


class Masks(NamedTuple):
    is_causal: bool
    window: int | None
    query_offset: int
    key_mask: torch.Tensor | None
    block_mask: torch.Tensor | None


class Options(NamedTuple):
    scale: float | None
    enable_gqa: bool
    return_lse: bool


def count_of_keys(name: str, x: object, least: int) -> int:
    """No tensor has more than `LONGEST` keys, so larger counts all mean the same."""
    if not isinstance(x, int | numbers.Integral) or isinstance(x, bool):
        raise TypeError(f"{name} must be an int; got {x!r}")
    if int(x) < least:
        raise ValueError(f"{name} must be at least {least}; got {x}")
    return min(int(x), LONGEST)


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

    default_kernel_map = {"attention": HopperAttention}


def _run(
    op: AttentionOp,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    masks: Masks,
    options: Options,
) -> list[torch.Tensor]:
    results = _results(query, key, value, masks, options)
    output, lse = results[0], results[1] if options.return_lse else None
    if not (output.numel() and key.numel()):
        output.zero_()  # With no keys, torch gives zeros too.
        if lse is not None:
            lse.fill_(-math.inf)
        return results
    config = _config(query, masks, options)
    scale = config.head_dim**-0.5 if options.scale is None else options.scale
    query, key, value = map(aligned, (query, key, value))
    key_mask = _broadcast(masks.key_mask, query.shape[:1])
    operands = Operands(
        query,
        key,
        value,
        output,
        lse,
        None if key_mask is None else key_mask[:, None, None],
        _broadcast(masks.block_mask, query.shape[:2]),
    )
    launch(
        op.kernels["attention"],
        Task(config, scale, masks.window or 0, masks.query_offset),
        operands,
    )
    return results


def _broadcast(mask: torch.Tensor | None, leading: Sequence[int]) -> torch.Tensor | None:
    if mask is None:
        return None
    rows = mask if mask.stride(-1) == 1 else mask.contiguous()
    return rows.expand(*leading, *mask.shape[len(leading) :])


def _config(query: torch.Tensor, masks: Masks, options: Options) -> AttentionConfig:
    """It refuses other head sizes, and masks that do not go together."""
    return AttentionConfig(
        query.dtype,
        int(query.shape[3]),
        masks.is_causal,
        has_window=masks.window is not None,
        has_key_mask=masks.key_mask is not None,
        has_block_mask=masks.block_mask is not None,
        has_lse=options.return_lse,
    )


def _results(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, masks: Masks, options: Options
) -> list[torch.Tensor]:
    """Checks the arguments, and allocates the output with heads and rows in the query's order."""
    _check(query, key, value, options.enable_gqa)
    _config(query, masks, options)
    _check_masks(masks, query, key)
    batches, heads, length, head_dim = query.shape
    if query.stride(1) < query.stride(2):
        output = query.new_empty((batches, length, heads, head_dim)).transpose(1, 2)
    else:
        output = query.new_empty(query.shape)
    if options.return_lse:
        return [output, query.new_empty((batches, heads, length), dtype=torch.float32)]
    return [output]


def _check_masks(masks: Masks, query: torch.Tensor, key: torch.Tensor) -> None:
    (batches, heads, queries, _), keys = query.shape, key.shape[2]
    if masks.query_offset and (not masks.is_causal or masks.block_mask is not None):
        raise ValueError("query_offset needs is_causal=True, and no block_mask")
    if (masks.query_offset or masks.window) and masks.query_offset + queries > keys:
        raise ValueError(
            "with a window or a query_offset, each query's own key must be among the keys; got "
            f"{queries} queries from position {masks.query_offset}, and {keys} keys"
        )
    if masks.key_mask is not None:
        _check_mask("key_mask", masks.key_mask, (batches,), (keys,))
    if masks.block_mask is not None:
        blocks = ceil_div(queries, TILE), ceil_div(keys, TILE)
        _check_mask("block_mask", masks.block_mask, (batches, heads), blocks)


def _check_mask(
    name: str, mask: torch.Tensor, leading: tuple[int, ...], last: tuple[int, ...]
) -> None:
    require_tensor(name, mask, (torch.bool,))
    sizes = zip(mask.shape, leading, strict=False)
    if mask.shape[len(leading) :] != last or any(x != size and x != 1 for x, size in sizes):
        expected = ", ".join([*(f"{size} or 1" for size in leading), *map(str, last)])
        raise ValueError(f"{name} must have shape ({expected}); got {tuple(mask.shape)}")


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


operator = Operator("attention", AttentionOp, _run, _results)
