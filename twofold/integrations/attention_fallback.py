"""Which of a library's attention calls `twofold.attention` cannot take, and telling the user."""

import logging

import torch
from torch.distributed.tensor import DTensor
from torch.nn import functional

from twofold.hopper.kernel.attention.config import DTYPES, HEAD_DIMS

MIN_TOKENS = 2048  # With fewer queries or keys, quantising costs about what it saves.

log = logging.getLogger("twofold")
_logged: set[tuple[str, str]] = set()


def obstacle_in(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str | None:
    """Why a call with these tensors goes to torch, whatever its options and lengths."""
    tensors = query, key, value
    if not _on_hopper(query):
        return "tensors that are not on a Hopper GPU"
    if query.dtype not in DTYPES or not query.dtype == key.dtype == value.dtype:
        return "tensors that are not all bfloat16 or all float16"
    if query.shape[-1] not in HEAD_DIMS or value.shape[-1] != query.shape[-1]:
        return "head sizes other than 64, 128 and 256"
    if query.shape[0] != key.shape[0] or key.shape != value.shape:
        return "tensors that are broadcast"
    if _sdpa_is_intercepted(tensors):
        return "calls that other code intercepts, as context parallelism does"
    if _may_be_recomputed() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return "calls that need gradients; for inference, use torch.no_grad()"
    return None


@torch.compiler.assume_constant_result  # It then runs while tracing, and breaks no graph.
def log_once(setting: str, obstacle: str) -> None:
    if (setting, obstacle) not in _logged:
        _logged.add((setting, obstacle))
        log.warning("%s uses torch's attention for %s", setting, obstacle)


def _sdpa_is_intercepted(tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether torch's function would do more than attend to these tensors, such as gather keys."""
    if functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return True
    return any(isinstance(x, DTensor) for x in tensors) or _has_function_mode()


@torch.compiler.assume_constant_result  # Dynamo guards on the stack of modes by itself.
def _has_function_mode() -> bool:
    """A mode that is not one of torch's own, which only set a default device or trace."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


@torch.compiler.assume_constant_result
def _may_be_recomputed() -> bool:
    """Whether this is inside an autograd function's forward pass, as in reentrant checkpointing.

    That pass runs without gradients, but its backward pass runs the same code with them, and the
    two must agree. Only it and inference mode switch forward-mode AD off.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _on_hopper(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)
