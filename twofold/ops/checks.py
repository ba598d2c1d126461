"""The checks that every op makes of its tensors."""

from collections.abc import Mapping

import torch

from twofold.common.device import require_cuda


def refuse_gradients(op: str, tensors: Mapping[str, torch.Tensor]) -> None:
    if torch.is_grad_enabled():
        for name, x in tensors.items():
            if x.requires_grad:
                raise RuntimeError(
                    f"{op} has no backward pass, but {name} requires a gradient: "
                    f"call it under torch.no_grad(), or pass {name}.detach()"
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
