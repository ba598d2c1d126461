"""The checks that every op makes of its tensors."""

from collections.abc import Mapping

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from twofold.common.device import require_cuda


def refuse_gradients(op: str, tensors: Mapping[str, torch.Tensor]) -> None:
    if torch.is_grad_enabled():
        for name, x in tensors.items():
            if x.requires_grad:
                raise RuntimeError(
                    f"{op} has no backward pass, but {name} requires a gradient: "
                    f"call it under torch.no_grad(), or pass {name}.detach()"
                )


def refuse_transforms(op: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuses torch.func's wrappers and forward-mode AD, whose tangent a kernel would lose."""
    for name, x in tensors.items():
        if _functorch.is_batchedtensor(x) or _functorch.is_gradtrackingtensor(x):
            raise RuntimeError(
                f"twofold's {op} does not work under torch.func's transforms, such as vmap, grad "
                f"and jvp, but {name} comes from one: pass a batch as a leading dimension, or "
                "leave the layer in float with skip="
            )
    refuse_tangents(op, tensors)


def refuse_tangents(op: str, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, x in tensors.items():
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(
                f"twofold's {op} has no forward-mode derivative, but {name} has a tangent: "
                f"use a backward pass, or pass {name}.detach()"
            )


def cuda_device(op: str, tensors: Mapping[str, torch.Tensor]) -> int:
    """The index of the CUDA device that holds them all."""
    require_cuda(op)
    return common_device(tensors)


def common_device(tensors: Mapping[str, torch.Tensor]) -> int:
    (first, device), *others = ((name, x.device) for name, x in tensors.items())
    if device.type != "cuda":
        raise ValueError(f"{first} must be on a CUDA device; it is on {device}")
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}")
    return device.index


def refuse_freed(tensors: Mapping[str, torch.Tensor]) -> None:
    """A kernel would take such a tensor's address for that of one that was left out, or fault."""
    for name, x in tensors.items():
        if x.numel() and x.data_ptr() == x.storage_offset() * x.element_size():
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but its storage has been freed, as FSDP does "
                "with a parameter that is not gathered"
            )


def version_of(x: torch.Tensor | None) -> int | None:
    """How often it has been written to, which an inference tensor does not count."""
    return None if x is None or x.is_inference() else x._version
